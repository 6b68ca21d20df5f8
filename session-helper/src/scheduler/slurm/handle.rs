//! A running job, opened through one of its steps.

use std::cell::OnceCell;
use std::io;
use std::sync::Arc;

use nix::unistd::Pid;
use nrao_protocol::deadline::Deadline;
use nrao_protocol::message::SessionOptions;
use parking_lot::Mutex;

use super::environment::{EnvironmentCache, EnvironmentReader};
use super::layout::{self, Layout};
use super::placeholder::PlaceholderDetector;
use super::run::KeyParts;
use super::step::{Step, StepSocket};
use super::stepd::{self, Release, StepState, Stepd};
use super::{JOB_VARIABLE, Slurm};
use crate::model::{AttachReason, Job, JobUnavailable};
use crate::scheduler::{JobEnvironment, JobHandle, SchedulerError, TargetCgroups, lock_until};
use crate::system::cgroup::Cgroup;
use crate::system::cgroup::membership::read_cgroups;

/// What all handles of one run share.
#[derive(Default)]
pub struct SharedState {
    /// Locked during an adoption: slurmstepd before 25.05 can crash when two overlap.
    adoption: Mutex<()>,
    environment: Mutex<EnvironmentCache>,
    placeholder: PlaceholderDetector,
}

pub struct StepHandle<'a> {
    slurm: &'a Slurm,
    job: Job,
    socket: StepSocket,
    release: Release,
    stepd: Stepd,
    layout: Layout,
    shared: Arc<SharedState>,
    is_placeholder: OnceCell<bool>,
    script_target: OnceCell<Option<TargetCgroups>>,
    /// Where the extern step's slurmstepd would move a process, in each hierarchy.
    extern_leaves: Option<Vec<Cgroup>>,
}

impl<'a> StepHandle<'a> {
    pub fn open(
        slurm: &'a Slurm,
        job: &Job,
        socket: StepSocket,
        shared: Arc<SharedState>,
        deadline: Deadline,
    ) -> Result<Self, JobUnavailable> {
        let convert = |error| convert_error(&socket, error);
        let mut stepd = Stepd::connect(&*slurm.host, &socket.path, deadline).map_err(convert)?;
        let identity = stepd.read_identity(deadline).map_err(convert)?;
        // Since the last scan, the socket's name may have passed to a later run or another owner.
        let has_stepd = (slurm.lock_jobs(deadline)?.get(KeyParts::parse(&job.key).prefix))
            .is_some_and(|tracked| tracked.has_stepd(&*slurm.host, job, &socket, &identity));
        require_running(if has_stepd { identity.state } else { StepState::Ending })?;

        let stepd_cgroups = read_cgroups(identity.pid).map_err(convert)?;
        let Some(layout) = Layout::find(stepd_cgroups, socket.step) else {
            // An ending slurmstepd leaves the job's cgroup.
            require_running(stepd.query_state(deadline).map_err(convert)?)?;
            return Err(JobUnavailable::NotAttachable(
                "has no cgroup to confine a login in. \
                 An administrator must set ProctrackType=proctrack/cgroup in slurm.conf.",
            ));
        };
        require_thawed(&layout)?;
        Ok(Self {
            slurm,
            job: job.clone(),
            socket,
            release: identity.release,
            stepd,
            layout,
            shared,
            is_placeholder: OnceCell::new(),
            script_target: OnceCell::new(),
            extern_leaves: None,
        })
    }

    fn find_script_target(&self, reason: AttachReason) -> Option<&TargetCgroups> {
        let find = || self.script_target.get_or_init(|| self.layout.find_script_target()).as_ref();
        (reason == AttachReason::TaskMigration).then(find)?
    }
}

impl JobHandle for StepHandle<'_> {
    fn get_cgroups(&self) -> Vec<Cgroup> {
        self.layout.list_job_cgroups()
    }

    /// The step's, so that a job with only numbered steps is measured again for each new step.
    fn get_identity_cgroup(&self) -> Option<Cgroup> {
        Some(self.layout.step_cgroup.clone())
    }

    fn get_job_variable(&self) -> (&'static str, String) {
        (JOB_VARIABLE, self.job.id.id.clone())
    }

    fn is_reservation(&self) -> bool {
        let detect = || {
            let processes = self.layout.list_script_processes();
            self.shared.placeholder.is_placeholder(&processes, self.job.owner)
        };
        self.job.flags.reservation || *self.is_placeholder.get_or_init(detect)
    }

    fn read_environment(
        &mut self,
        options: &SessionOptions,
        deadline: Deadline,
    ) -> Result<JobEnvironment, JobUnavailable> {
        let mut cache = lock_until(&self.shared.environment, deadline, "the job's environment")?;
        let reader = EnvironmentReader {
            slurm: self.slurm,
            job: &self.job,
            socket: &self.socket,
            release: self.release,
            layout: &self.layout,
            cache: &mut cache,
            deadline,
            environment: JobEnvironment::default(),
        };
        Ok(reader.read(options)?)
    }

    fn find_target(&mut self, reason: AttachReason) -> Result<TargetCgroups, JobUnavailable> {
        let script_target = self.find_script_target(reason).cloned();
        Ok(script_target.unwrap_or_else(|| self.layout.find_login_target(!self.is_reservation())))
    }

    fn adopt(
        &mut self,
        pid: Pid,
        reason: AttachReason,
        deadline: Deadline,
    ) -> Result<bool, JobUnavailable> {
        if self.socket.step != Step::Extern || self.find_script_target(reason).is_some() {
            return Ok(false);
        }
        // An adoption is slow, and slurmstepd keeps a thread for each, which can crash older
        // releases. In most configurations it would only move the process.
        if reason != AttachReason::Login || !self.slurm.get_config().needs_adoption() {
            let leaves = self.extern_leaves.get_or_insert_with(|| {
                let parents = self.layout.find_login_target(false).managed;
                parents.into_iter().map(layout::find_first_task).collect()
            });
            if leaves.iter().all(|leaf| leaf.attach(pid).is_ok()) {
                return Ok(true);
            }
            // From 25.05 the first adoption creates the leaf.
            self.extern_leaves = None;
        }
        let _guard = lock_until(&self.shared.adoption, deadline, "slurmstepd")?;
        if self.stepd.adopt(pid, deadline).map_err(|e| convert_error(&self.socket, e))? {
            return Ok(true);
        }
        let job = &self.job.id;
        let message = format!("slurmstepd of {job} refused to adopt the process; see slurmd's log");
        Err(SchedulerError::Other(message).into())
    }

    fn check_running(&mut self, deadline: Deadline) -> Result<(), JobUnavailable> {
        let state = self.stepd.query_state(deadline);
        require_running(state.map_err(|error| convert_error(&self.socket, error))?)?;
        require_thawed(&self.layout)
    }
}

fn require_running(state: StepState) -> Result<(), JobUnavailable> {
    match state {
        StepState::Starting => Err(JobUnavailable::Starting),
        StepState::Running => Ok(()),
        StepState::Ending => Err(JobUnavailable::Ending),
    }
}

/// A suspended step still reports `Running`.
fn require_thawed(layout: &Layout) -> Result<(), JobUnavailable> {
    if layout.get_freezer().is_frozen()? { Err(JobUnavailable::Suspended) } else { Ok(()) }
}

fn convert_error(socket: &StepSocket, error: io::Error) -> JobUnavailable {
    match stepd::is_disconnected(&error) {
        true => JobUnavailable::Ending,
        false => SchedulerError::Other(format!("slurmstepd at {}: {error}", socket.path.display()))
            .into(),
    }
}
