//! Makes the node match each user's jobs: keep-alive units, and the limits of the user manager.
//!
//! A pass observes one user, asks `policy::user_plan` what to do, and executes that. It can be
//! repeated at any time, and has a thread of its own, so that a slow account delays no other user.

mod executor;
mod observe;
mod pass;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nrao_protocol::deadline::Deadline;
use nrao_protocol::ids::Uid;
use parking_lot::{Condvar, Mutex};

use self::pass::{Inputs, User};
pub use self::pass::{Pass, ReconcileError};
use crate::context::Context;
use crate::model::{DeviceSet, Job};
use crate::policy::user_plan::UserState;
use crate::state::StateError;
use crate::state::health::PassKind;
use crate::state::job_store::JobRecord;
use crate::system::backoff::Backoff;
use crate::system::events::Events;
use crate::system::timeout::TimedCall;

/// Finds what produces no event: a stopped unit, a new device, a manager that has shrunk.
pub const RESYNC_INTERVAL: Duration = Duration::from_secs(55);
/// A pass that a login waits for is not subject to this limit.
const MAX_CONCURRENT_PASSES: usize = 16;

pub struct UserReconciler {
    pub context: Arc<Context>,
    /// Woken when a user's limits have changed.
    pub limit_events: Arc<Events>,
    users: Mutex<BTreeMap<Uid, UserEntry>>,
    pass_ended: Condvar,
}

struct UserEntry {
    /// As of the end of the last pass. A pass works on a copy.
    user: User,
    has_running_pass: bool,
    /// Incremented when `user.state` changes.
    limits_version: u64,
    /// Those of the last pass. `None` makes the next one due.
    inputs: Option<Inputs>,
    next_pass: Option<Instant>,
    backoff: Backoff,
    last_error: Option<String>,
    /// pam_systemd may have started the manager for a session that was then refused.
    has_refused_session: bool,
}

impl UserEntry {
    fn new(user: User) -> Self {
        Self {
            user,
            has_running_pass: false,
            limits_version: 0,
            inputs: None,
            next_pass: None,
            backoff: Backoff::new(Duration::from_millis(250), Duration::from_secs(8)),
            last_error: None,
            has_refused_session: false,
        }
    }

    fn begin_pass(&mut self, uid: Uid, inputs: Inputs, awaited_job: Option<Job>) -> Pass {
        if self.inputs.replace(inputs.clone()).is_some_and(|previous| previous != inputs) {
            self.backoff.reset();
        }
        self.has_running_pass = true;
        let has_refused_session = std::mem::take(&mut self.has_refused_session);
        Pass::new(uid, self.user.clone(), inputs, awaited_job, has_refused_session)
    }
}

impl UserReconciler {
    pub fn new(context: Arc<Context>) -> Result<Self, StateError> {
        let restore = |uid| (uid, UserEntry::new(User::restore(&context.user_store, uid)));
        let users = Mutex::new(context.user_store.list_users()?.into_iter().map(restore).collect());
        let limit_events = Arc::new(Events::new()?);
        Ok(Self { context, limit_events, users, pass_ended: Condvar::new() })
    }

    /// Returns once the owner's manager has limits that include this job's resources. Only the
    /// first login to a job has to wait, and each login checks that a masked manager is still masked.
    pub fn ensure_limits(
        self: &Arc<Self>,
        job: &Job,
        deadline: Deadline,
    ) -> Result<(), ReconcileError> {
        let node = &self.context.node;
        if self.users.lock().get(&job.owner).is_some_and(|e| !e.user.needs_pass_for(job, node)) {
            return Ok(());
        }
        // The pass continues after the login's deadline, so that the next login finds it done.
        let (reconciler, job) = (Arc::clone(self), job.clone());
        let reconcile = move || reconciler.reconcile_for_login(job, deadline);
        TimedCall::new("user-limits", 1).run(deadline.remaining(), reconcile)?
    }

    fn reconcile_for_login(&self, job: Job, deadline: Deadline) -> Result<(), ReconcileError> {
        let (mut users, node) = (self.users.lock(), &self.context.node);
        let is_busy = |users: &mut BTreeMap<Uid, UserEntry>| {
            let is_needed = |entry: &&UserEntry| entry.user.needs_pass_for(&job, node);
            users.get(&job.owner).filter(is_needed).is_some_and(|entry| entry.has_running_pass)
        };
        self.pass_ended.wait_while_for(&mut users, is_busy, deadline.remaining());
        let entry = users.entry(job.owner).or_insert_with(|| UserEntry::new(User::default()));
        if !entry.user.needs_pass_for(&job, node) {
            return Ok(());
        } else if entry.has_running_pass {
            return Err(ReconcileError::Busy);
        }
        let records = self.context.registry.list_records(|record| record.job.owner == job.owner);
        let inputs = Inputs::new(records, node.config.get(), node.is_audit());
        let pass = entry.begin_pass(job.owner, inputs, Some(job.clone()));
        drop(users);
        let error = self.run_pass(pass);
        let users = self.users.lock();
        let has_limits = users.get(&job.owner).is_some_and(|e| e.user.has_limits_for(&job, node));
        has_limits.then_some(()).ok_or(error.unwrap_or(ReconcileError::JobNotRunning))
    }

    /// sshd keeps a connection whose session was refused, and logind keeps the manager with it.
    pub fn report_refused_session(&self, uid: Uid) {
        let mut users = self.users.lock();
        users.entry(uid).or_insert_with(|| UserEntry::new(User::default())).has_refused_session =
            true;
        self.context.registry.users_changed.notify();
    }

    /// Each user with limits, and a number that changes with them.
    pub fn list_limited_users(&self) -> BTreeMap<Uid, u64> {
        let users = self.users.lock();
        let limited = users.iter().filter(|(_, entry)| entry.user.state.get_applied().is_some());
        limited.map(|(&uid, entry)| (uid, entry.limits_version)).collect()
    }

    /// `None` if the job has not been measured.
    pub fn get_denied_devices(&self, job: &Job) -> Option<DeviceSet> {
        Some(
            self.users.lock().get(&job.owner)?.user.resources.get(&job.key)?.denied_devices.clone(),
        )
    }

    pub fn has_users(&self) -> bool {
        !self.users.lock().is_empty()
    }

    /// Makes a pass due for each user for whom the node has changed without an event.
    pub fn schedule_resync(&self) {
        let node = &self.context.node;
        let has_limits = !self.list_limited_users().is_empty();
        let devices = has_limits.then(|| node.kernel.list_devices(Duration::ZERO).ok()).flatten();
        for (&uid, entry) in self.users.lock().iter_mut() {
            // A running pass may have observed the node before the change.
            if entry.has_running_pass || entry.user.has_drifted(node, uid, devices.as_ref()) {
                entry.inputs = None;
            }
        }
    }

    /// Runs each due pass on a new thread. Returns the time until the next one is due.
    pub fn start_due_passes(self: &Arc<Self>) -> Duration {
        let (passes, mut delay) = self.take_due_passes();
        for pass in passes {
            let (reconciler, uid) = (Arc::clone(self), pass.uid);
            let is_unverified = pass.user.state == UserState::Unverified;
            let builder = thread::Builder::new().name(pass.get_name());
            if let Err(error) = builder.spawn(move || reconciler.run_pass(pass)) {
                log::error!("failed to start a thread for uid {uid}: {error}");
                if let Some(entry) = self.users.lock().get_mut(&uid) {
                    (entry.has_running_pass, entry.inputs) = (false, None);
                    entry.has_refused_session |= is_unverified;
                    delay = delay.min(entry.backoff.next_delay());
                }
                self.pass_ended.notify_all();
            }
        }
        delay
    }

    /// Each pass must be given to `run_pass`.
    pub fn take_due_passes(&self) -> (Vec<Pass>, Duration) {
        let Context { node, registry, .. } = &*self.context;
        let (now, config, is_audit) = (node.clock.now(), node.config.get(), node.is_audit());
        let mut users = self.users.lock();
        // Read under the lock, so that no pass gets older records than the one before it.
        let mut records = BTreeMap::<Uid, Vec<JobRecord>>::new();
        for record in registry.list_records(|_| true) {
            users.entry(record.job.owner).or_insert_with(|| UserEntry::new(User::default()));
            records.entry(record.job.owner).or_default().push(record);
        }
        let running_count = users.values().filter(|entry| entry.has_running_pass).count();
        let (mut passes, mut delay) = (Vec::new(), RESYNC_INTERVAL);
        for (&uid, entry) in users.iter_mut().filter(|(_, entry)| !entry.has_running_pass) {
            let inputs =
                Inputs::new(records.remove(&uid).unwrap_or_default(), config.clone(), is_audit);
            let is_due = entry.has_refused_session
                || entry.inputs.as_ref() != Some(&inputs)
                || entry.next_pass.is_some_and(|time| time <= now);
            if !is_due {
                delay = entry.next_pass.map_or(delay, |time| delay.min(time - now));
            } else if running_count + passes.len() < MAX_CONCURRENT_PASSES {
                passes.push(entry.begin_pass(uid, inputs, None));
            }
        }
        (passes, delay)
    }

    /// Returns the pass's first error.
    pub fn run_pass(&self, mut pass: Pass) -> Option<ReconcileError> {
        let (context, uid) = (&*self.context, pass.uid);
        context.health.track_pass(&pass.get_name(), PassKind::PerUser, || pass.run(context));
        let is_done = pass.is_user_unmanaged(context);

        let (mut users, now) = (self.users.lock(), context.node.clock.now());
        let entry = users.get_mut(&uid)?;
        entry.next_pass = match pass.user.state {
            _ if pass.error.is_some() || pass.needs_retry => Some(now + entry.backoff.next_delay()),
            _ if pass.is_unfinished => Some(now),
            UserState::Releasing { deadline } => Some(deadline),
            _ => None,
        };
        let message = pass.error.as_ref().map(ToString::to_string);
        if let Some(cause) = message.as_ref().filter(|_| message != entry.last_error) {
            log::error!("failed to reconcile uid {uid}: {cause}; retrying");
        }
        if entry.user.state.get_applied() != pass.user.state.get_applied() {
            entry.limits_version += 1;
            self.limit_events.wake();
        }
        (entry.user, entry.last_error, entry.has_running_pass) = (pass.user, message, false);
        if is_done && !entry.has_refused_session {
            users.remove(&uid);
        }
        self.pass_ended.notify_all();
        context.registry.users_changed.notify();
        pass.error
    }
}
