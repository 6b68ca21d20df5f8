//! What the helper needs from a scheduler. Everything specific to one is in its directory.

mod htcondor;
mod slurm;
mod variables;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::unistd::Pid;
use nrao_protocol::deadline::Deadline;
use nrao_protocol::finding::Finding;
use nrao_protocol::ids::SchedulerKind;
use nrao_protocol::limits::Limits;
use nrao_protocol::message::{Connection, Mount, Namespace, SessionOptions};
use parking_lot::{Mutex, MutexGuard};

use crate::config_store::ConfigStore;
use crate::model::{AttachReason, Job, JobKey, JobUnavailable};
use crate::system::SystemError;
use crate::system::cgroup::memory::LoginMemory;
use crate::system::cgroup::{Cgroup, limits};
use crate::system::events::Events;
use crate::system::interfaces::Kernel;

/// The names that `JobHandle::get_job_variable` can return.
pub const JOB_VARIABLES: [&str; 2] = [slurm::JOB_VARIABLE, htcondor::JOB_VARIABLE];
/// How long a scan waits for a call that can block on NFS or NSS.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum SchedulerError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    System(#[from] SystemError),
    #[error("{0}")]
    Other(String),
}

impl SchedulerError {
    fn from_watch(path: &Path, errno: Errno) -> Self {
        Self::Other(format!("failed to watch {}: {errno}", path.display()))
    }
}

impl From<SchedulerError> for JobUnavailable {
    fn from(error: SchedulerError) -> Self {
        Self::Failed(error.into())
    }
}

/// Every scheduler, installed or not.
pub fn create_all(
    config: &Arc<ConfigStore>,
    kernel: &Arc<dyn Kernel>,
) -> Result<Vec<Box<dyn Scheduler>>, SchedulerError> {
    Ok(vec![
        Box::new(slurm::Slurm::new(config, kernel)?),
        Box::new(htcondor::HtCondor::new(config)?),
    ])
}

pub trait Scheduler: Send + Sync {
    fn get_kind(&self) -> SchedulerKind;

    /// The command that users start a job with, if the scheduler is on this node.
    fn get_submit_command(&self) -> Option<&'static str>;

    /// A hint for a user without a job, if there are jobs that the node cannot see.
    fn get_no_job_hint(&self) -> Option<&'static str> {
        None
    }

    /// Whether the job runs on the scheduler's node `node_name`. One machine can be several nodes.
    fn is_on_node(&self, _job: &Job, _node_name: &str) -> bool {
        true
    }

    /// The id of the job that a connection comes from. It may be any user's, and on any node.
    fn find_source_job(&self, _: Connection, _timeout: Duration) -> Option<String> {
        None
    }

    /// The settings that keep logins from being confined. It may run the scheduler's commands.
    fn diagnose(&self) -> Vec<Finding>;

    /// Readable while there is a change that `scan` has not consumed.
    fn get_events(&self) -> &Events;

    /// Lists the jobs on the node. It changes nothing on the node, waits for no daemon, and has a
    /// timeout on NSS and on files that may be on NFS. A job that is left out has ended for
    /// certain, and its remaining logins are killed.
    ///
    /// `known_jobs` are this scheduler's jobs that have not ended, also from before a restart.
    fn scan(&self, known_jobs: &[KnownJob]) -> Result<Scan, SchedulerError>;

    /// Checks, live, that this run of the job belongs to its owner and is running. Changes nothing.
    fn open(&self, job: &Job, _: Deadline) -> Result<Box<dyn JobHandle + '_>, JobUnavailable>;

    /// The memory limit that one of a login's target cgroups can have, apart from the job's tasks.
    fn find_login_memory(&self, target: &Cgroup) -> Option<LoginMemory>;

    /// Whether a later run of the ended `job` may have processes on this node, recorded or not.
    fn has_later_run(&self, _job: &Job) -> bool {
        false
    }

    /// Called after the logins in `target` were killed for `LoginState::TaskExited`.
    fn restore_parent_cgroup(&self, _: &JobKey, _target: &Cgroup) {}

    /// Removes what the scheduler could not while the helper's cgroup `removed` was below it.
    fn remove_parent_cgroup(&self, _removed: &Cgroup) {}
}

pub struct KnownJob {
    pub job: Job,
    /// The cgroups that its logins were attached to. They may no longer exist.
    pub login_cgroups: Vec<Cgroup>,
}

fn index_login_cgroups(known_jobs: &[KnownJob]) -> BTreeMap<&JobKey, &[Cgroup]> {
    known_jobs.iter().map(|known| (&known.job.key, &*known.login_cgroups)).collect()
}

pub struct Scan {
    pub jobs: Vec<Job>,
    /// What the helper must do to logins that the scheduler does not manage itself.
    pub login_states: Vec<(JobKey, LoginState)>,
    /// False while a job has appeared whose owner should be known in a moment.
    pub is_complete: bool,
    /// When to scan again if no event arrives.
    pub next_scan_delay: Duration,
    /// Why new jobs may be missing. The known jobs are still accounted for. The next scan
    /// retries whatever has failed, so the caller must back off.
    pub failure: Option<SchedulerError>,
}

impl Scan {
    pub fn new(next_scan_delay: Duration) -> Self {
        let (jobs, login_states) = Default::default();
        Self { jobs, login_states, is_complete: true, next_scan_delay, failure: None }
    }

    fn rescan_within(&mut self, delay: Duration) {
        self.next_scan_delay = self.next_scan_delay.min(delay);
    }

    /// The first failure is the one that is reported.
    fn add_failure(&mut self, error: impl Into<SchedulerError>) {
        self.failure.get_or_insert(error.into());
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LoginState {
    /// Thaw the helper's own cgroups in the job.
    Running,
    /// Freeze them.
    Suspended,
    /// Kill the logins now, ahead of the job's end.
    TaskExited,
}

/// How often to poll for changes that produce no event. A scan visits every job, so the interval
/// grows with `job_count`.
fn get_poll_interval(job_count: usize) -> Duration {
    Duration::from_secs((job_count as u64 / 4).clamp(10, 60))
}

fn lock_until<'a, T>(
    mutex: &'a Mutex<T>,
    deadline: Deadline,
    resource: &str,
) -> Result<MutexGuard<'a, T>, SchedulerError> {
    let create_error =
        || SchedulerError::Other(format!("timed out waiting for the lock on {resource}"));
    mutex.try_lock_for(deadline.remaining()).ok_or_else(create_error)
}

/// One running job, opened for one request.
pub trait JobHandle {
    /// The cgroups that have the job's limits, one per hierarchy.
    fn get_cgroups(&self) -> Vec<Cgroup>;

    /// A cgroup that is removed before the job's resources can change.
    fn get_identity_cgroup(&self) -> Option<Cgroup> {
        self.get_cgroups().into_iter().next()
    }

    /// Whether `pid` is the daemon that started the job, if that is outside the job's cgroups.
    fn is_supervisor(&self, _pid: Pid) -> bool {
        false
    }

    /// The variable and value that name this job in the environment of its tasks and logins.
    fn get_job_variable(&self) -> (&'static str, String);

    /// Whether the job is flagged as a reservation, or its script only sleeps.
    fn is_reservation(&self) -> bool;

    /// Fails if the site has closed this job to logins.
    fn check_ssh_enabled(&self, _: Deadline) -> Result<(), JobUnavailable> {
        Ok(())
    }

    fn read_limits(&self) -> Limits {
        limits::read_limits(&self.get_cgroups())
    }

    /// The CPUs that the job is bound to, if it is bound.
    fn read_cpus(&self) -> Option<BTreeSet<u32>> {
        limits::read_cpus(&self.get_cgroups())
    }

    fn read_environment(
        &mut self,
        options: &SessionOptions,
        deadline: Deadline,
    ) -> Result<JobEnvironment, JobUnavailable>;

    fn find_target(&mut self, reason: AttachReason) -> Result<TargetCgroups, JobUnavailable>;

    /// The scheduler's part of a move, once the target cgroups exist. Returns whether that has
    /// moved the process.
    fn adopt(&mut self, pid: Pid, _: AttachReason, _: Deadline) -> Result<bool, JobUnavailable>;

    fn check_running(&mut self, deadline: Deadline) -> Result<(), JobUnavailable>;
}

/// What a login inherits from its job besides cgroups.
#[derive(Default)]
pub struct JobEnvironment {
    pub variables: Vec<(String, String)>,
    pub mounts: Vec<Mount>,
    pub namespaces: Vec<Namespace>,
    pub notes: Vec<String>,
}

impl JobEnvironment {
    fn add_mount(&mut self, mount: Mount) {
        if mount.tree.is_some() {
            self.mounts.push(mount);
        } else {
            let path = mount.path.display();
            self.notes.push(format!("{path} is the node's, as the job's cannot be passed on."));
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct TargetCgroups {
    /// One per hierarchy that the scheduler manages. No process in or below these may belong to
    /// another job.
    pub managed: Vec<Cgroup>,
    /// The name of those among `managed` that the helper creates and removes.
    pub own_name: String,
    /// The cgroups of the job's tasks in the other hierarchies. On cgroup v1 a login must leave its
    /// session scope in those too, or systemd would move it back out of the job's cgroups.
    pub unmanaged: Vec<Cgroup>,
}

impl TargetCgroups {
    /// `supervisor` are the cgroups of the daemon whose children the job's tasks are.
    pub fn new(managed: Vec<Cgroup>, own_name: String, supervisor: &[Cgroup]) -> Self {
        let is_managed = |other: &&Cgroup| managed.iter().any(|c| c.hierarchy == other.hierarchy);
        let unmanaged = supervisor.iter().filter(|cgroup| !is_managed(cgroup)).cloned().collect();
        Self { managed, own_name, unmanaged }
    }

    pub fn is_own(&self, cgroup: &Cgroup) -> bool {
        cgroup.get_name() == self.own_name
    }
}
