//! Attaches a process to a job: record the target, move, verify, and for a login roll back.

use nix::unistd::Pid;
use nrao_protocol::deadline::Deadline;
use nrao_protocol::ids::Uid;
use nrao_protocol::message::SessionOptions;

use crate::context::Context;
use crate::model::{AttachReason, Job, JobUnavailable};
use crate::scheduler::{JobEnvironment, JobHandle, TargetCgroups};
use crate::state::StateError;
use crate::state::job_store::LoginCgroup;
use crate::system::cgroup::Cgroup;

/// If a batch job outgrows the logins' memory limit between two checks, the kernel should kill what
/// a login started and not the job's own tasks.
pub const LOGIN_OOM_SCORE_ADJ: i64 = 1000;

#[derive(Debug, thiserror::Error)]
pub enum AttachError {
    #[error("the caller's pid is not visible in the helper's pid namespace")]
    ForeignPidNamespace,
    #[error("the login has stopped waiting for the helper")]
    CallerDisconnected,
    #[error("process {0} is not in {1} after the move")]
    NotMoved(Pid, Cgroup),
    #[error(transparent)]
    State(#[from] StateError),
}

impl From<AttachError> for JobUnavailable {
    fn from(error: AttachError) -> Self {
        match error {
            // The clean-up of the job's previous run takes milliseconds.
            AttachError::State(StateError::CgroupInUse(_)) => Self::Starting,
            error => Self::Failed(error.into()),
        }
    }
}

/// The process at the other end of a request's socket, according to the kernel.
pub struct Caller<'a> {
    pub uid: Uid,
    pub pid: Pid,
    /// While this is true, `pid` cannot have been reused.
    pub is_connected: &'a dyn Fn() -> bool,
}

pub fn attach_login(
    context: &Context,
    job: &Job,
    handle: &mut dyn JobHandle,
    caller: &Caller,
    options: &SessionOptions,
    deadline: Deadline,
) -> Result<JobEnvironment, JobUnavailable> {
    // Pid 0, which a caller in another pid namespace gets, would move the helper itself.
    if caller.pid.as_raw() <= 0 {
        return Err(AttachError::ForeignPidNamespace.into());
    }
    // The move comes first: options can admit a login after a failure, which a job can provoke.
    let result = move_login(context, job, handle, caller, deadline)
        .and_then(|()| handle.read_environment(options, deadline));
    // When a job ends during a move, the end is the cause and the failed move only a symptom.
    result.map_err(|failure| match handle.check_running(deadline) {
        Ok(()) | Err(JobUnavailable::Failed(_)) => failure,
        Err(cause) => cause,
    })
}

fn move_login(
    context: &Context,
    job: &Job,
    handle: &mut dyn JobHandle,
    caller: &Caller,
    deadline: Deadline,
) -> Result<(), JobUnavailable> {
    let kernel = &context.node.kernel;
    let origin = kernel.read_cgroups(caller.pid)?;
    let attachment = Attachment::prepare(context, job, handle, AttachReason::Login)?;
    if !(caller.is_connected)() || deadline.is_expired() {
        return Err(AttachError::CallerDisconnected.into());
    }
    let result = (attachment.move_process(handle, caller.pid, &origin, deadline))
        .and_then(|()| attachment.commit(handle, deadline));
    if result.is_err() && (caller.is_connected)() {
        // In a job that was frozen meanwhile, the login could not even report its refusal.
        for cgroup in &origin {
            let attach_to_root = |_| kernel.attach_to_root(cgroup, caller.pid);
            let _ = kernel.attach(cgroup, caller.pid).or_else(attach_to_root);
        }
    }
    result
}

/// The recorded target for any number of processes. `commit` must follow their moves.
pub struct Attachment<'a> {
    context: &'a Context,
    job: Job,
    reason: AttachReason,
    target: TargetCgroups,
    logins: Vec<LoginCgroup>,
    is_reservation: bool,
}

impl<'a> Attachment<'a> {
    /// Records the target before any move, so that a restarted helper knows what to clean up.
    pub fn prepare(
        context: &'a Context,
        job: &Job,
        handle: &mut dyn JobHandle,
        reason: AttachReason,
    ) -> Result<Self, JobUnavailable> {
        let (target, mut logins) = (handle.find_target(reason)?, Vec::new());
        for cgroup in &target.managed {
            let is_own = target.is_own(cgroup);
            if is_own {
                context.node.kernel.create_cgroup(cgroup)?;
            }
            logins.push(LoginCgroup { pinned: context.node.kernel.pin_cgroup(cgroup)?, is_own });
        }
        context.registry.add_logins(job, &logins).map_err(AttachError::from)?;
        let is_reservation = handle.is_reservation();
        Ok(Self { context, job: job.clone(), reason, target, logins, is_reservation })
    }

    /// Moves a process out of `scope`. Returns false if it is no longer there.
    pub fn migrate_process(
        &self,
        handle: &mut dyn JobHandle,
        pid: Pid,
        scope: &Cgroup,
        deadline: Deadline,
    ) -> Result<bool, JobUnavailable> {
        let kernel = &self.context.node.kernel;
        let is_same_process = kernel.pin_process(pid)?;
        let origin = kernel.read_cgroups(pid)?;
        if !origin.contains(scope) || !is_same_process() {
            return Ok(false);
        }
        let result = self.move_process(handle, pid, &origin, deadline);
        // `cgroup.procs` takes a bare pid. A process that has just reused it belongs with its parent.
        if !is_same_process()
            && let Some(parent) = kernel.read_process(pid).and_then(|process| process.parent)
        {
            kernel
                .read_cgroups(parent)?
                .iter()
                .try_for_each(|cgroup| kernel.attach(cgroup, pid))?;
        }
        result.map(|()| true)
    }

    fn move_process(
        &self,
        handle: &mut dyn JobHandle,
        pid: Pid,
        origin: &[Cgroup],
        deadline: Deadline,
    ) -> Result<(), JobUnavailable> {
        let (kernel, target) = (&self.context.node.kernel, &self.target);
        if self.reason != AttachReason::TaskMigration {
            // In a reservation the logins are the work, so the OOM killer chooses by size alone.
            kernel.set_oom_score(pid, if self.is_reservation { 0 } else { LOGIN_OOM_SCORE_ADJ })?;
        }
        let attach = |cgroup| kernel.attach(cgroup, pid);
        let mut unmanaged: Vec<_> =
            target.unmanaged.iter().filter(|c| !origin.contains(c)).collect();
        // A login leaves its scope first, or systemd could undo the other moves. A process that may
        // be forking leaves it last, so that each child is either in the scope or in the job.
        if self.reason == AttachReason::Login {
            unmanaged.drain(..).try_for_each(attach)?;
        }
        if !handle.adopt(pid, self.reason, deadline)? {
            target.managed.iter().try_for_each(attach)?;
        }
        unmanaged.sort_by_key(|cgroup| cgroup.hierarchy == "name=systemd");
        unmanaged.into_iter().try_for_each(attach)?;

        // slurmstepd reports success for moves that failed, so only `/proc/PID/cgroup` counts.
        let actual = kernel.read_cgroups(pid)?;
        let mut expected = target.managed.iter().chain(&target.unmanaged);
        match expected.find(|expected| !actual.iter().any(|cgroup| expected.contains(cgroup))) {
            Some(missing) => Err(AttachError::NotMoved(pid, missing.clone()).into()),
            None => Ok(()),
        }
    }

    /// Checks that the job still runs, and limits the logins' memory.
    pub fn commit(
        &self,
        handle: &mut dyn JobHandle,
        deadline: Deadline,
    ) -> Result<(), JobUnavailable> {
        let Self { context, job, target, .. } = self;
        // If the job runs now, its final kill is still to come and will include the moved processes.
        // If not, the clean-up may have removed its record before the moves.
        handle.check_running(deadline).inspect_err(|_| {
            let _ = context.registry.add_logins(job, &self.logins);
        })?;
        let (registry, is_reservation) = (&context.registry, self.is_reservation);
        Ok(context.login_memory.set_limit(
            registry,
            job,
            &target.managed,
            is_reservation,
            deadline,
        )?)
    }
}
