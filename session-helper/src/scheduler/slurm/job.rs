//! One job id on one node, from its first socket until it has ended for certain.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::completion::{CompletionPoller, SqueueWorker};
use super::handle::SharedState;
use super::host::Host;
use super::layout::{LOGINS_CGROUP, Layout};
use super::run::Run;
use super::step::{Step, StepSocket};
use super::stepd::{Identity, Stepd};
use crate::model::{Job, JobKey, JobUnavailable};
use crate::scheduler::{LoginState, Scan, SchedulerError};
use crate::system::cgroup::Cgroup;
use crate::system::cgroup::membership::read_cgroups;
use crate::system::process::is_alive;

/// How long a scan is incomplete while a new socket's slurmstepd has not responded.
const IDENTITY_TIMEOUT: Duration = Duration::from_secs(1);
/// A socket appears just before its slurmstepd listens, and is removed just before it exits.
const RESCAN_DELAY: Duration = Duration::from_millis(25);
const SUSPENSION_POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct SlurmJob {
    /// `NODE_ID`.
    prefix: String,
    /// Known once a slurmstepd has reported the owner.
    run: Option<Run>,
    /// In the order that a login prefers.
    sockets: Vec<StepSocket>,
    /// The last `sockets` that included a batch step's. They can outlast it while the job ends.
    batch_peers: Vec<StepSocket>,
    sockets_changed_at: Instant,
    /// The most preferred step seen so far that lasts as long as the job.
    spanning_step: Option<Step>,
    /// A slurmstepd that has responded. The job runs while that process does.
    live_stepd: Option<(Pid, Step)>,
    pub pending_query: Option<(Stepd, StepSocket)>,
    /// Set while no slurmstepd runs.
    poller: Option<CompletionPoller>,
    pub shared: Arc<SharedState>,
}

impl SlurmJob {
    pub fn new(prefix: String, run: Option<Run>) -> Self {
        Self {
            prefix,
            run,
            sockets: Vec::new(),
            batch_peers: Vec::new(),
            sockets_changed_at: Instant::now(),
            spanning_step: None,
            live_stepd: None,
            pending_query: None,
            poller: None,
            shared: Arc::default(),
        }
    }

    pub fn set_sockets(&mut self, sockets: Vec<StepSocket>) {
        if sockets != self.sockets {
            let first = sockets.first().map(|socket| socket.step).filter(|s| s.spans_job());
            self.spanning_step = self.spanning_step.into_iter().chain(first).min();
            if sockets.iter().any(|socket| socket.step == Step::Batch) {
                self.batch_peers.clone_from(&sockets);
            }
            (self.sockets, self.sockets_changed_at) = (sockets, Instant::now());
        }
    }

    fn has_active_stepd(&self) -> bool {
        self.live_stepd.is_some() || self.pending_query.is_some()
    }

    /// A known run counts until it has ended, also while its slurmstepd is unreachable.
    pub fn has_later_run(&self, job: &Job) -> bool {
        self.get_run(job).is_none() && (self.run.is_some() || self.has_active_stepd())
    }

    fn get_run(&self, job: &Job) -> Option<&Run> {
        self.run.as_ref().filter(|run| run.job.key == job.key)
    }

    /// The steps that a login to `job` may use, in order of preference.
    pub fn list_login_sockets(
        &self,
        job: &Job,
        is_spool_listed: bool,
    ) -> Result<Vec<StepSocket>, JobUnavailable> {
        self.get_run(job).ok_or(JobUnavailable::Ending)?;
        let is_usable = |socket: &&StepSocket| self.spanning_step.is_none_or(|s| s == socket.step);
        let sockets: Vec<_> = self.sockets.iter().filter(is_usable).cloned().collect();
        match self.spanning_step {
            _ if !sockets.is_empty() => Ok(sockets),
            Some(_) => Err(JobUnavailable::Ending),
            None if !is_spool_listed => {
                Err(SchedulerError::Other("SlurmdSpoolDir could not be listed".into()).into())
            }
            None => Err(JobUnavailable::NotAttachable(
                "has no step running on this node. Start one with srun, \
                 or ask an administrator to set PrologFlags=contain.",
            )),
        }
    }

    /// Whether the slurmstepd at `socket` belongs to the run `job`.
    pub fn has_stepd(
        &self,
        host: &dyn Host,
        job: &Job,
        socket: &StepSocket,
        stepd: &Identity,
    ) -> bool {
        stepd.owner == job.owner
            && self.get_run(job).is_some()
            && !self.is_superseded_by(host, socket, stepd)
    }

    fn is_superseded_by(&self, host: &dyn Host, socket: &StepSocket, stepd: &Identity) -> bool {
        let is_batch_peer = self.batch_peers.contains(socket);
        self.run.as_ref().is_some_and(|run| {
            run.is_superseded_by(socket.step, stepd, is_batch_peer, |starts| host.has_stepd(starts))
        })
    }

    /// Applies the responses of squeue and slurmstepd that have arrived, so a stopped slurmstepd
    /// delays no other job. Returns the sockets to query next, to find a live slurmstepd and the
    /// run of each new extern or batch socket.
    pub fn poll_responses(&mut self, host: &dyn Host) -> Vec<StepSocket> {
        if self.poller.as_ref().is_some_and(CompletionPoller::has_ended) {
            // A remaining socket may be a later run's.
            self.forget_run();
        }
        self.live_stepd = self.live_stepd.filter(|&(pid, _)| is_alive(pid));
        if let Some((stepd, socket)) = &mut self.pending_query {
            let Some(response) = stepd.poll_identity().transpose() else { return Vec::new() };
            let socket = socket.clone();
            self.pending_query = None;
            // Another query at once would spin on a slurmstepd that closes each connection.
            let Ok(identity) = response else { return Vec::new() };
            self.add_stepd(host, socket, &identity);
        }
        let mut sockets = self.run.as_ref().map_or_default(|r| r.list_unverified(&self.sockets));
        sockets.extend(self.sockets.iter().filter(|_| self.live_stepd.is_none()));
        sockets.into_iter().cloned().collect()
    }

    /// Adds the current run to `scan`. Returns false once there is nothing left to track.
    pub fn report_run(
        &mut self,
        squeue: Option<&SqueueWorker>,
        login_cgroups: &BTreeMap<&JobKey, &[Cgroup]>,
        has_completion_event: bool,
        scan: &mut Scan,
    ) -> bool {
        let is_recent = self.sockets_changed_at.elapsed() < IDENTITY_TIMEOUT;
        let is_unverified = self
            .run
            .as_ref()
            .map_or(!self.sockets.is_empty(), |run| !run.list_unverified(&self.sockets).is_empty());
        scan.is_complete &= !(is_recent && is_unverified);
        if is_recent && (is_unverified || self.live_stepd.is_none() || self.sockets.is_empty()) {
            scan.rescan_within(RESCAN_DELAY);
        }
        let Some(Run { job, .. }) = &self.run else { return !self.sockets.is_empty() };

        let logins = login_cgroups.get(&job.key).copied().unwrap_or_default();
        let has_stepd = self.has_active_stepd();
        if has_stepd && !self.sockets.is_empty() {
            self.poller = None;
            // Slurm suspends only steps, and the helper's cgroup is beside them.
            let can_freeze = |c: &Cgroup| c.is_v2() || c.has_v1_controller("freezer");
            if logins.iter().any(|c| c.get_name() == LOGINS_CGROUP && can_freeze(c)) {
                scan.login_states.extend(self.read_login_state().map(|s| (job.key.clone(), s)));
                scan.rescan_within(SUSPENSION_POLL_INTERVAL);
            }
        } else if !has_stepd && self.has_exited_cleanly(logins) {
            return false;
        } else if let Some(squeue) = squeue
            && (!is_recent || self.spanning_step.is_none())
        {
            let poller =
                self.poller.get_or_insert_with(|| CompletionPoller::new(!logins.is_empty()));
            scan.rescan_within(poller.poll(squeue, &job.key, has_completion_event));
        }
        scan.jobs.push(job.clone());
        true
    }

    /// Keeps the sockets.
    fn forget_run(&mut self) {
        let old = std::mem::replace(self, Self::new(self.prefix.clone(), None));
        self.set_sockets(old.sockets);
    }

    /// The usual end, which needs no controller request: the spanning step has removed its socket.
    /// A job ends with its batch step. After another step, the login cgroups must be empty.
    fn has_exited_cleanly(&self, logins: &[Cgroup]) -> bool {
        let is_empty = |cgroup: &Cgroup| cgroup.is_populated().is_ok_and(|populated| !populated);
        self.sockets.is_empty()
            && self.spanning_step.is_some_and(|s| s == Step::Batch || logins.iter().all(is_empty))
    }

    /// `None` if the slurmstepd has just exited.
    fn read_login_state(&self) -> Option<LoginState> {
        let (pid, step) = self.live_stepd?;
        let freezer = Layout::find(read_cgroups(pid).ok()?, step)?.get_freezer();
        Some(if freezer.is_frozen().ok()? { LoginState::Suspended } else { LoginState::Running })
    }

    fn add_stepd(&mut self, host: &dyn Host, socket: StepSocket, identity: &Identity) {
        let step = socket.step;
        if self.is_superseded_by(host, &socket, identity) {
            self.forget_run();
        }
        self.live_stepd.get_or_insert((identity.pid, step));
        let create_run = || Run::new(&self.prefix, step, identity, &self.sockets);
        self.run.get_or_insert_with(create_run).add_stepd(socket, identity);
    }
}
