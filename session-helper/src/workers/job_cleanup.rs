//! Kills what a scheduler leaves of an ended job's logins, and removes the helper's cgroups.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Worker;
use crate::action_log::Subject;
use crate::context::Context;
use crate::model::JobKey;
use crate::scheduler::LoginState;
use crate::state::job_store::{JobRecord, LoginCgroup};
use crate::system;
use crate::system::backoff::Backoff;

const IDLE_INTERVAL: Duration = Duration::from_secs(3600);

pub struct JobCleanup<'a> {
    context: &'a Context,
    backoff: Backoff,
    /// The jobs of the previous pass, and whether an error was logged. Retries add no line.
    retried_jobs: BTreeMap<JobKey, bool>,
}

impl<'a> JobCleanup<'a> {
    pub const NAME: &'static str = "job-cleanup";

    pub fn new(context: &'a Context) -> Self {
        // Killed processes exit within milliseconds, unless they wait for a dead file server.
        let backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(10));
        Self { context, backoff, retried_jobs: BTreeMap::new() }
    }

    /// Returns whether nothing remains.
    fn clean_up_job(&self, record: &JobRecord, level: log::Level) -> system::Result<bool> {
        let Context { node, registry, .. } = self.context;
        let scheduler = registry.find_scheduler(&record.job);
        let is_requeued = scheduler.is_some_and(|scheduler| scheduler.has_later_run(&record.job));
        // A later run can have its tasks in the very same step cgroup, so that waits for its end.
        let (logins, deferred): (Vec<_>, Vec<_>) = (list_existing_logins(self.context, record)
            .into_iter())
        .partition(|login| login.is_own || !is_requeued);
        if kill_logins(self.context, record, &logins, "job-ended", level)? {
            return Ok(false);
        }
        for login in logins.iter().filter(|login| login.is_own) {
            node.kernel.remove_cgroup(&login.pinned.cgroup)?;
            if let Some(scheduler) = scheduler.filter(|_| !is_requeued) {
                scheduler.remove_parent_cgroup(&login.pinned.cgroup);
            }
        }
        Ok(deferred.is_empty())
    }
}

impl Worker for JobCleanup<'_> {
    fn run_pass(&mut self) -> Duration {
        let mut unfinished = BTreeMap::new();
        for record in self.context.registry.list_records(|record| record.has_ended) {
            self.context.health.record_progress(Self::NAME);
            let is_retry = self.retried_jobs.contains_key(&record.job.key);
            if !is_retry {
                self.backoff.reset();
            }
            let level = if is_retry { log::Level::Debug } else { log::Level::Info };
            let mut has_failed = self.retried_jobs.get(&record.job.key) == Some(&true);
            match self.clean_up_job(&record, level) {
                Ok(true) => self.context.registry.remove_record(&record),
                Err(error) if !std::mem::replace(&mut has_failed, true) => {
                    log::error!("failed to clean up after {}: {error}; retrying", record.job.id);
                }
                _ => {}
            }
            // Also after a removal, which does nothing if a login was recorded meanwhile.
            unfinished.insert(record.job.key, has_failed);
        }
        self.retried_jobs = unfinished;
        if self.retried_jobs.is_empty() { IDLE_INTERVAL } else { self.backoff.next_delay() }
    }

    fn wait(&mut self, delay: Duration) {
        self.context.registry.jobs_ended.wait(delay);
    }
}

/// Does to a running job's logins what its scheduler does only to the job's own tasks.
pub fn apply_login_state(context: &Context, record: &JobRecord, state: LoginState) {
    let logins = list_existing_logins(context, record);
    let result = if state == LoginState::TaskExited {
        let result = kill_logins(context, record, &logins, "task-exited", log::Level::Info);
        if let Some(scheduler) = context.registry.find_scheduler(&record.job) {
            (logins.iter())
                .for_each(|l| scheduler.restore_parent_cgroup(&record.job.key, &l.pinned.cgroup));
        }
        result.map(drop)
    } else {
        let (kernel, is_frozen) = (&context.node.kernel, state == LoginState::Suspended);
        let mut own = logins.iter().filter(|login| login.is_own);
        own.try_for_each(|login| kernel.set_frozen(&login.pinned.cgroup, is_frozen))
    };
    if let Err(error) = result {
        log::warn!("failed to apply {state:?} to the logins of {}: {error}", record.job.id);
    }
}

/// A later cgroup with the same path has another inode, and may be another job's.
fn list_existing_logins<'a>(context: &Context, record: &'a JobRecord) -> Vec<&'a LoginCgroup> {
    record.logins.iter().filter(|login| context.node.kernel.is_unchanged(&login.pinned)).collect()
}

/// Returns whether there was a process to kill.
fn kill_logins(
    context: &Context,
    record: &JobRecord,
    logins: &[&LoginCgroup],
    reason: &str,
    level: log::Level,
) -> system::Result<bool> {
    let (kernel, mut killed) = (&context.node.kernel, None);
    for cgroup in logins.iter().map(|login| &login.pinned.cgroup) {
        if kernel.is_populated(cgroup)? {
            kernel.kill_cgroup(cgroup)?;
            killed = killed.or(Some(&cgroup.path));
        }
    }
    if let Some(path) = killed {
        let subject = Subject::from_job(&record.job);
        context.log.write_at(level, "kill", subject, reason, format_args!("cgroup={path:?}"));
    }
    Ok(killed.is_some())
}
