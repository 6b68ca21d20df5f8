//! Migrates processes from the scopes of a user manager back into a job: tmux panes, terminal tabs,
//! `systemd-run --user --scope`, containers. Until then the manager's limits confine them.

mod inspector;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use nrao_protocol::deadline::Deadline;
use nrao_protocol::ids::{JobId, Uid};

use self::inspector::{OpenJob, ProcessInspector, QUERY_TIMEOUT};
use super::Worker;
use super::user_reconciler::UserReconciler;
use crate::action_log::Subject;
use crate::attach::Attachment;
use crate::context::Context;
use crate::policy::migration::{
    Migration, ScopeKind, classify_scope, decide_migration, is_launcher,
};
use crate::system::backoff::Backoff;
use crate::system::cgroup::Cgroup;
use crate::system::interfaces::ScopeWatcher;
use crate::system::timeout::TimedCall;

const LOG_INTERVAL: Duration = Duration::from_secs(1);
const RESYNC_INTERVAL: Duration = Duration::from_secs(3600);
/// How long one user's processes are migrated before the other users'.
const TIME_SLICE: Duration = Duration::from_millis(500);

pub struct ScopeMigrator<'a> {
    reconciler: &'a UserReconciler,
    watcher: Box<dyn ScopeWatcher>,
    users: BTreeMap<Uid, WatchedUser>,
    last_pass_duration: Duration,
}

struct WatchedUser {
    limits_version: u64,
    next_pass: Instant,
    backoff: Backoff,
    /// Where the time slice ended. Processes that must stay could otherwise use up every slice.
    resume_pid: Option<Pid>,
    /// The user's processes can make a read of `/proc/PID/environ` block.
    environment_reader: TimedCall,
    /// Per job, how many processes were moved since the last log line, and the first one's scope.
    unlogged: BTreeMap<JobId, (usize, PathBuf)>,
    next_log: Instant,
}

impl<'a> ScopeMigrator<'a> {
    pub const NAME: &'static str = "scope-migrator";

    pub fn new(reconciler: &'a UserReconciler, watcher: Box<dyn ScopeWatcher>) -> Self {
        Self { reconciler, watcher, users: BTreeMap::new(), last_pass_duration: Duration::ZERO }
    }
}

impl Worker for ScopeMigrator<'_> {
    fn run_pass(&mut self) -> Duration {
        let (context, clock) = (&*self.reconciler.context, &self.reconciler.context.node.clock);
        let (start, changed_users) = (clock.now(), self.watcher.take_changed_users());
        let limited_users = self.reconciler.list_limited_users();
        for (uid, mut user) in self.users.extract_if(.., |uid, _| !limited_users.contains_key(uid))
        {
            log_migrations(context, uid, &mut user);
            self.watcher.unwatch_user(uid);
        }
        for (uid, limits_version) in limited_users {
            let user = self.users.entry(uid).or_insert_with(|| WatchedUser {
                limits_version,
                next_pass: start,
                backoff: Backoff::new(Duration::from_millis(10), Duration::from_secs(5)),
                resume_pid: None,
                environment_reader: TimedCall::new("read-environ", 1),
                unlogged: BTreeMap::new(),
                next_log: start,
            });
            // On cgroup v1, new limits reach the manager's processes only through `watch_user`.
            if std::mem::replace(&mut user.limits_version, limits_version) != limits_version
                || changed_users.as_ref().is_none_or(|changed| changed.contains(&uid))
            {
                user.backoff.reset();
            } else if user.next_pass > start {
                continue;
            }
            context.health.record_progress(Self::NAME);
            let (mut processes, needs_polling) =
                list_escaped(self.reconciler, &mut *self.watcher, uid);
            let resume_pid = user.resume_pid.take();
            let resume_index = processes.iter().position(|&(pid, _)| Some(pid) == resume_pid);
            processes.rotate_left(resume_index.unwrap_or(0));
            if !processes.is_empty() && migrate_processes(self.reconciler, uid, user, &processes) {
                user.backoff.reset();
            }
            // A process that forks during its move produces no event, so one more pass follows.
            let is_done = processes.is_empty() && !needs_polling;
            let delay = if is_done { RESYNC_INTERVAL } else { user.backoff.next_delay() };
            user.next_pass = clock.now() + delay;
            if user.next_log <= clock.now() {
                log_migrations(context, uid, user);
            } else if !user.unlogged.is_empty() {
                user.next_pass = user.next_pass.min(user.next_log);
            }
        }
        self.last_pass_duration = clock.now() - start;
        let next_pass = self.users.values().map(|user| user.next_pass).min();
        next_pass.map_or(RESYNC_INTERVAL, |time| time - clock.now())
    }

    fn wait(&mut self, delay: Duration) {
        // However many events a user causes, this thread does not use a whole CPU.
        let min_delay = self.last_pass_duration.clamp(Duration::from_millis(1), TIME_SLICE / 4);
        std::thread::sleep(min_delay);
        self.reconciler.limit_events.wait(delay.saturating_sub(min_delay));
    }
}

/// The processes to migrate with their scopes, and whether more may follow without an event.
fn list_escaped(
    reconciler: &UserReconciler,
    watcher: &mut dyn ScopeWatcher,
    uid: Uid,
) -> (Vec<(Pid, Cgroup)>, bool) {
    let node = &reconciler.context.node;
    let (manager, tree) = (node.systemd.get_manager_cgroup(uid), watcher.watch_user(uid));
    let (mut escaped, mut needs_polling) = (Vec::new(), tree.needs_polling);
    for (cgroup, pids) in tree.cgroups {
        let path = cgroup.path.strip_prefix(&manager.path).ok();
        let Some(kind) = path.and_then(|path| classify_scope(path, manager.is_v2())) else {
            continue;
        };
        let (first_index, mut has_anchor) = (escaped.len(), false);
        for pid in pids {
            match node.kernel.read_program(pid) {
                Some(program) if is_launcher(&program) => needs_polling = true,
                Some(program)
                    if program.ends_with("nrao-session-helper")
                        && node.kernel.read_process(pid).is_some_and(|p| p.real_uid.is_root()) =>
                {
                    has_anchor = true;
                }
                _ => escaped.push((pid, cgroup.clone())),
            }
        }
        if kind == ScopeKind::Container && !has_anchor && escaped.len() > first_index {
            // Without an anchor the container still runs, and in the job.
            let _ = watcher.start_anchor(uid, &cgroup);
        }
    }
    (escaped, needs_polling)
}

/// Returns whether any process was moved.
fn migrate_processes(
    reconciler: &UserReconciler,
    uid: Uid,
    user: &mut WatchedUser,
    processes: &[(Pid, Cgroup)],
) -> bool {
    let context = &*reconciler.context;
    let mut inspector = ProcessInspector::new(reconciler, uid, &user.environment_reader);
    let (mut attachments, mut has_moved) = (BTreeMap::new(), false);
    let slice_end = context.node.clock.now() + TIME_SLICE;
    for (pid, scope) in processes {
        if context.node.clock.now() > slice_end {
            user.resume_pid = Some(*pid);
            break;
        }
        let process = inspector.inspect_process(*pid);
        let Migration::Move { job_index, reason } =
            decide_migration(&process, &inspector.denied_devices)
        else {
            continue;
        };
        let OpenJob { job, handle, .. } = &mut inspector.jobs[job_index];
        let attachment = match attachments.entry((job_index, reason)) {
            Entry::Occupied(entry) => Ok(entry.into_mut()),
            Entry::Vacant(entry) => Attachment::prepare(context, job, handle.as_mut(), reason)
                .map(|new| entry.insert(new)),
        };
        let deadline = Deadline::after(QUERY_TIMEOUT);
        match attachment
            .and_then(|target| target.migrate_process(handle.as_mut(), *pid, scope, deadline))
        {
            Ok(true) => {
                user.unlogged.entry(job.id.clone()).or_insert((0, scope.path.clone())).0 += 1;
                has_moved = true;
            }
            Ok(false) => {}
            Err(error) => log::debug!("failed to migrate process {pid} to {}: {error}", job.id),
        }
    }
    for ((job_index, _), attachment) in attachments {
        let OpenJob { job, handle, .. } = &mut inspector.jobs[job_index];
        if let Err(error) = attachment.commit(handle.as_mut(), Deadline::after(QUERY_TIMEOUT)) {
            log::debug!("failed to complete a migration to {}: {error}", job.id);
        }
    }
    has_moved
}

/// At most one line per job and `LOG_INTERVAL`, so that no user can flood the log.
fn log_migrations(context: &Context, uid: Uid, user: &mut WatchedUser) {
    for (id, (count, path)) in std::mem::take(&mut user.unlogged) {
        let (subject, path) =
            (Subject { uid, jobs: &[id] }, format!("{:.256}", path.to_string_lossy()));
        context.log.write(
            "migrate",
            subject,
            "left-job",
            format_args!("processes={count} from={path:?}"),
        );
        user.next_log = context.node.clock.now() + LOG_INTERVAL;
    }
}
