//! One job, from the moment that its owner is known until its starter exits.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use nix::unistd::Pid;
use nrao_protocol::ids::{JobId, SchedulerKind, Uid};
use parking_lot::Mutex;
use procfs::process::Process;

use super::slot;
use super::slot_info::SlotInfo;
use super::ssh_policy::CachedEvaluation;
use super::starter::Starter;
use crate::model::{Job, JobUnavailable};
use crate::scheduler::variables::VariableCache;
use crate::system::cgroup::Cgroup;
use crate::system::cgroup::membership::read_cgroups;
use crate::system::events::{Events, is_readable};
use crate::system::process::{self, PidFd, has_exited, read_children, read_real_uid};

/// A job's first process is in its cgroup well within this time, if it gets one at all.
const CGROUP_TIMEOUT: Duration = Duration::from_secs(3);

pub struct CondorJob {
    pub starter: Starter,
    pub owner: Uid,
    pub slot_name: String,
    /// The prefix of the settings that apply only to this starter.
    pub local_name: Option<String>,
    pub scratch_directory: PathBuf,
    started: SystemTime,
    /// The job's id until `slot_info` is set.
    initial_id: String,
    pub slot_info: OnceLock<SlotInfo>,
    pub is_slot_info_requested: AtomicBool,
    /// Tells the output transfer from the input transfer: the job has no process in either.
    has_run: AtomicBool,
    /// Locked during a read that the job's processes can make block, so that only one thread does.
    process_read: Mutex<()>,
    pub variables: Mutex<VariableCache>,
    pub ssh_evaluation: Mutex<Option<CachedEvaluation>>,
    /// Readable once the task that the latest login joined has exited.
    task_exit: Mutex<Option<OwnedFd>>,
}

/// A child of the starter that runs as the job's owner, in the job's slot or the owner's slice.
pub struct Task {
    pub pid: Pid,
    /// The slot's cgroup in each hierarchy that HTCondor manages.
    pub slot: Vec<Cgroup>,
}

impl CondorJob {
    /// Can block on the scratch directory's file system.
    pub fn identify(starter: Starter) -> Option<Self> {
        let scratch_directory = starter.read_scratch_directory()?;
        let owner = starter.read_scratch_owner(&scratch_directory)?;
        Some(Self::new(starter, owner, starter.read_slot_name()?, scratch_directory))
    }

    /// Reads only `/proc`. `None` only if the starter has exited.
    pub fn restore(job: &Job) -> Option<Self> {
        let starter = Starter::from_key(&job.key).filter(|s| s.is_alive().unwrap_or(true))?;
        let slot_name = starter.read_slot_name().unwrap_or_default();
        let scratch_directory = starter.read_scratch_directory().unwrap_or_default();
        let restored = Self::new(starter, job.owner, slot_name, scratch_directory);
        Some(Self { started: job.started, initial_id: job.id.id.clone(), ..restored })
    }

    fn new(starter: Starter, owner: Uid, slot_name: String, scratch_directory: PathBuf) -> Self {
        Self {
            starter,
            owner,
            local_name: starter.read_local_name(),
            scratch_directory,
            started: SystemTime::now() - starter.get_age(),
            initial_id: slot_name.clone(),
            slot_name,
            slot_info: OnceLock::new(),
            is_slot_info_requested: AtomicBool::new(false),
            has_run: AtomicBool::new(false),
            process_read: Mutex::default(),
            variables: Mutex::default(),
            ssh_evaluation: Mutex::default(),
            task_exit: Mutex::default(),
        }
    }

    pub fn to_job(&self) -> Job {
        let id = self.slot_info.get().map_or(&self.initial_id, |info| &info.id);
        let id = JobId::new(SchedulerKind::HtCondor, id);
        Job::new(id, self.starter.to_key(), self.owner, self.started)
    }

    /// True once after the watched task has exited, if the job has no other.
    pub fn poll_task_exit(&self, has_logins: bool, events: &Events) -> bool {
        if !self.has_run.load(Ordering::Relaxed) {
            let _ = self.find_task();
        }
        let has_exited = self.task_exit.lock().take_if(|exit| is_readable(exit.as_fd())).is_some();
        // A list of children can miss one while another is reaped, so it is read twice.
        let was_last_task = has_exited && (0..2).all(|_| matches!(self.find_task(), Ok(None)));
        // A helper that has restarted watches no task yet.
        let is_unwatched = has_logins && self.task_exit.lock().is_none();
        if is_unwatched && let Ok(Some(task)) = self.find_task() {
            self.watch_task(&task, events);
        }
        was_last_task
    }

    /// Logins must end before the starter removes the scratch volume that they have mounted, and on
    /// v1 its kill misses them. On a kernel without pidfds they end when the starter exits.
    pub fn watch_task(&self, task: &Task, events: &Events) {
        let exit = PidFd::open(task.pid).and_then(PidFd::into_exit_descriptor);
        *self.task_exit.lock() = exit.filter(|exit| events.add(exit).is_ok());
    }

    /// A readable descriptor keeps `Events` readable until it is closed.
    pub fn unwatch_task(&self) {
        *self.task_exit.lock() = None;
    }

    /// The job's oldest task. Reads nothing that a job can make block.
    pub fn find_task(&self) -> Result<Option<Task>, JobUnavailable> {
        let children = read_children(self.starter.pid)?;
        let task = children.into_iter().filter(|&pid| self.is_owner_process(pid)).find_map(|pid| {
            let cgroups = read_cgroups(pid).ok()?;
            let slot = slot::find_slot(&cgroups, &self.slot_name, self.owner)
                .or_else(|| slot::find_slot_of_escaped(&cgroups, &self.slot_name, self.owner))?;
            Some(Task { pid, slot })
        });
        // This comes last, so that all the above was read while the slot was this job's.
        if !self.starter.is_alive()? {
            return Err(JobUnavailable::Ending);
        }
        self.has_run.fetch_or(task.is_some(), Ordering::Relaxed);
        Ok(task)
    }

    fn is_owner_process(&self, pid: Pid) -> bool {
        read_real_uid(pid) == Some(self.owner) && !has_exited(pid)
    }

    /// Only selects the refusal's message.
    pub fn explain_missing_task(&self) -> JobUnavailable {
        if self.has_run.load(Ordering::Relaxed) {
            return JobUnavailable::Ending;
        }
        let Some(_guard) = self.process_read.try_lock() else { return JobUnavailable::Starting };
        let children = read_children(self.starter.pid).unwrap_or_default();
        let (owned, others): (Vec<_>, Vec<_>) =
            children.into_iter().partition(|&pid| self.is_owner_process(pid));
        if others.into_iter().any(is_docker_client) {
            JobUnavailable::NotAttachable(
                "runs in a Docker container. Use condor_ssh_to_job for it.",
            )
        } else if owned.into_iter().any(is_started_task) {
            JobUnavailable::NotAttachable(
                "has no cgroup to confine a login in. \
                 An administrator must check BASE_CGROUP and the slot's StarterLog.",
            )
        } else {
            JobUnavailable::Starting
        }
    }
}

/// HTCondor names its containers `HTCJob…`, whichever program it runs them with.
fn is_docker_client(pid: Pid) -> bool {
    let arguments = Process::new(pid.as_raw()).and_then(|process| process.cmdline());
    arguments.is_ok_and(|words| words.iter().any(|word| word.starts_with("HTCJob")))
}

/// A hook runs as the user too, but only the job gets a positive `oom_score_adj`.
fn is_started_task(pid: Pid) -> bool {
    let age = process::read_start_ticks(pid).ok().flatten().map(process::get_age);
    process::read_number(pid, "oom_score_adj") > Some(0) && age > Some(CGROUP_TIMEOUT)
}
