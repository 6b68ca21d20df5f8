//! Scans one scheduler whenever it reports a change, and updates the registry.

use std::time::Duration;

use nrao_protocol::deadline::Deadline;

use super::{Worker, job_cleanup};
use crate::context::Context;
use crate::scheduler::{KnownJob, Scheduler};
use crate::state::job_store::{JobRecord, NewJobs};
use crate::state::registry::ScanStatus;
use crate::system::backoff::Backoff;

/// Combines the many events of a job's start or end into one scan.
const DEBOUNCE_DELAY: Duration = Duration::from_millis(200);

pub struct JobScanner<'a> {
    context: &'a Context,
    scheduler: &'a dyn Scheduler,
    backoff: Backoff,
    last_failure: Option<String>,
    had_event: bool,
}

impl<'a> JobScanner<'a> {
    pub fn new(context: &'a Context, scheduler: &'a dyn Scheduler) -> Self {
        let backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
        Self { context, scheduler, backoff, last_failure: None, had_event: false }
    }
}

impl Worker for JobScanner<'_> {
    fn run_pass(&mut self) -> Duration {
        let (Context { node, registry, .. }, kind) = (self.context, self.scheduler.get_kind());
        let records = registry.begin_scan(kind);
        let to_known_job = |record: &JobRecord| KnownJob {
            job: record.job.clone(),
            login_cgroups: record.logins.iter().map(|login| login.pinned.cgroup.clone()).collect(),
        };
        let result = self.scheduler.scan(&records.iter().map(to_known_job).collect::<Vec<_>>());

        let failure = result.as_ref().map_or_else(Some, |scan| scan.failure.as_ref());
        let failure = failure.map(ToString::to_string);
        if let Some(cause) = failure.as_ref().filter(|_| failure != self.last_failure) {
            log::error!("failed to scan for {kind} jobs: {cause}");
        }
        self.last_failure.clone_from(&failure);
        let Ok(scan) = result else {
            let status = ScanStatus::Failed(failure.unwrap_or_default());
            registry.end_scan(kind, status, None, NewJobs::None);
            return self.backoff.next_delay();
        };
        let mut delay = scan.next_scan_delay;
        match failure {
            Some(_) => delay = delay.min(self.backoff.next_delay()),
            None => self.backoff.reset(),
        }

        let status = if scan.is_complete { ScanStatus::Complete } else { ScanStatus::Pending };
        let new_jobs = match node.is_draining() {
            false => NewJobs::All,
            true if node.program.exists() => NewJobs::OfKnownOwners,
            true => NewJobs::None,
        };
        log::debug!("scanned {kind}: {} jobs, {status:?}", scan.jobs.len());
        registry.end_scan(
            kind,
            failure.map_or(status, ScanStatus::Failed),
            Some(scan.jobs),
            new_jobs,
        );
        for (key, state) in scan.login_states {
            if let Some(record) = records.iter().find(|record| record.job.key == key) {
                job_cleanup::apply_login_state(self.context, record, state);
            }
        }
        delay
    }

    fn wait(&mut self, delay: Duration) {
        let deadline = Deadline::after(delay);
        // On an idle node the debounce delay would only be one more wake-up.
        if self.had_event || delay < Duration::from_secs(1) {
            self.context.registry.delay_scan(DEBOUNCE_DELAY);
        }
        self.had_event = self.scheduler.get_events().wait(deadline.remaining());
    }
}
