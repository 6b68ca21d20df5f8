//! A running job, whose logins get a cgroup of the helper's own below the slot's.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::path::Path;
use std::sync::Arc;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use nrao_protocol::deadline::Deadline;
use nrao_protocol::limits::Limits;
use nrao_protocol::message::{Mount, SessionOptions};

use super::job::{CondorJob, Task};
use super::starter::find_job_directory;
use super::{HtCondor, JOB_VARIABLE, LOGINS_PREFIX, TASKS_PREFIX, flat_slot};
use crate::model::{AttachReason, JobUnavailable};
use crate::scheduler::{JobEnvironment, JobHandle, SchedulerError, TargetCgroups, lock_until};
use crate::system::cgroup::membership::{is_within, read_cgroups};
use crate::system::cgroup::{Cgroup, limits};
use crate::system::mounts;
use crate::system::process::read_children;

pub struct SlotHandle<'a> {
    scheduler: &'a HtCondor,
    job: Arc<CondorJob>,
    task: Task,
    is_reservation: bool,
    is_task_watched: bool,
    is_slot_split: bool,
    /// The CPU affinity for adopted processes, once it has been read.
    affinity: Option<Option<CpuSet>>,
}

impl<'a> SlotHandle<'a> {
    pub fn open(
        scheduler: &'a HtCondor,
        job: Arc<CondorJob>,
        is_reservation: bool,
    ) -> Result<Self, JobUnavailable> {
        let (is_task_watched, is_slot_split, affinity) = Default::default();
        let task = find_thawed_task(&job)?;
        Ok(Self { scheduler, job, task, is_reservation, is_task_watched, is_slot_split, affinity })
    }

    fn copy_private_mounts(&self) -> Result<Vec<Mount>, SchedulerError> {
        let CondorJob { starter, owner, scratch_directory, .. } = &*self.job;
        // With LVM_HIDE_MOUNT even the scratch directory exists only for the job.
        let volume = find_job_directory(scratch_directory, starter.pid);
        let paths = ["/tmp", "/var/tmp", "/dev/shm"].map(Path::new).into_iter().chain(volume);
        let Some(namespace) = mounts::open_private_namespace(self.task.pid)? else {
            return Ok(Vec::new());
        };
        let copies = mounts::copy_private(&namespace, &paths.collect::<Vec<_>>())?;
        if !read_children(starter.pid)?.contains(&self.task.pid) {
            let job = self.job.to_job().id;
            return Err(SchedulerError::Other(format!("the task of {job} has exited")));
        }
        let origin = format!("/proc/{}/cwd", starter.pid);
        let mut usable = Vec::new();
        for mount in copies {
            if Some(&*mount.path) == volume
                || mounts::secure_like_tmp(&mount, Some(&origin), *owner)?
            {
                usable.push(mount);
            }
        }
        Ok(usable)
    }

    /// The sshd of an interactive job overwrites its environment, so its descendants are read too.
    fn read_variables(&self, deadline: Deadline) -> Result<Vec<(String, String)>, SchedulerError> {
        let mut queue = VecDeque::from([self.task.pid]);
        let pids = std::iter::from_fn(|| {
            queue.pop_front().inspect(|&pid| queue.extend(read_children(pid).unwrap_or_default()))
        });
        let names = &self.scheduler.config.get().pass_variables;
        let mut cache = lock_until(&self.job.variables, deadline, "the job's environment")?;
        Ok(cache.read(pids, self.job.owner, JOB_VARIABLE, names, deadline).unwrap_or_default())
    }

    /// `None` if the task is in a user scope, where it has the user manager's CPUs. Those may be
    /// another job's.
    fn read_affinity(&self) -> io::Result<Option<CpuSet>> {
        let affinity = sched_getaffinity(self.task.pid)?;
        Ok(is_within(&read_cgroups(self.task.pid)?, &self.task.slot).then_some(affinity))
    }
}

fn find_thawed_task(job: &CondorJob) -> Result<Task, JobUnavailable> {
    let task = job.find_task()?.ok_or_else(|| job.explain_missing_task())?;
    for cgroup in &task.slot {
        if cgroup.is_frozen()? {
            return Err(JobUnavailable::Suspended);
        }
    }
    Ok(task)
}

impl JobHandle for SlotHandle<'_> {
    fn get_cgroups(&self) -> Vec<Cgroup> {
        self.task.slot.clone()
    }

    fn is_supervisor(&self, pid: Pid) -> bool {
        pid == self.job.starter.pid
    }

    fn get_job_variable(&self) -> (&'static str, String) {
        (JOB_VARIABLE, self.job.scratch_directory.to_string_lossy().into())
    }

    fn is_reservation(&self) -> bool {
        self.is_reservation
    }

    fn check_ssh_enabled(&self, deadline: Deadline) -> Result<(), JobUnavailable> {
        let pool = self.scheduler.get_last_pool();
        let pool =
            pool.ok_or_else(|| SchedulerError::Other("condor_master is not running".into()))?;
        let is_enabled = self.scheduler.ssh_policy.is_enabled(pool, &self.job, deadline)?;
        if is_enabled { Ok(()) } else { Err(JobUnavailable::SshDisabled) }
    }

    fn read_cpus(&self) -> Option<BTreeSet<u32>> {
        let affinity = sched_getaffinity(self.task.pid).ok()?;
        let cpus = (0..CpuSet::count()).filter(|&cpu| affinity.is_set(cpu) == Ok(true));
        Some(cpus.map(|cpu| cpu as u32).collect())
    }

    fn read_limits(&self) -> Limits {
        // HTCondor sets a weight of 100 per CPU, but cgroup v2 accepts none above 10,000.
        let read_weight = || self.task.slot.iter().find_map(limits::read_cpu_weight);
        let cpus = self.job.slot_info.get().map(|info| info.cpus);
        let cpus = cpus.or_else(|| Some((read_weight()? / 100).max(1)));
        Limits { cpus, ..limits::read_limits(&self.task.slot) }
    }

    fn read_environment(
        &mut self,
        options: &SessionOptions,
        deadline: Deadline,
    ) -> Result<JobEnvironment, JobUnavailable> {
        let mut variables = self.read_variables(deadline)?;
        variables.push((JOB_VARIABLE.into(), self.get_job_variable().1));
        let mut environment = JobEnvironment { variables, ..JobEnvironment::default() };
        if !options.disable_private_mounts {
            self.copy_private_mounts()?.into_iter().for_each(|mount| environment.add_mount(mount));
        }
        Ok(environment)
    }

    fn find_target(&mut self, reason: AttachReason) -> Result<TargetCgroups, JobUnavailable> {
        let is_login = reason != AttachReason::TaskMigration;
        if is_login && !std::mem::replace(&mut self.is_task_watched, true) {
            self.job.watch_task(&self.task, &self.scheduler.events);
        }
        let starter_cgroups = read_cgroups(self.job.starter.pid)?;
        // The slot's next job gets the slot's cgroup name, but never this one.
        let prefix = if is_login { LOGINS_PREFIX } else { TASKS_PREFIX };
        let name = format!("{prefix}{}", self.job.starter.to_key().0);
        // On v1 the user can rename or leave a cgroup below the slot's, but not one below the
        // daemons'. There the logins can always be found and killed.
        let tracking = starter_cgroups.iter().filter(|cgroup| cgroup.hierarchy == "name=systemd");
        let managed = self.task.slot.iter().chain(tracking).map(|parent| parent.child(&name));
        Ok(TargetCgroups::new(managed.collect(), name, &starter_cgroups))
    }

    fn adopt(
        &mut self,
        pid: Pid,
        reason: AttachReason,
        _: Deadline,
    ) -> Result<bool, JobUnavailable> {
        if reason != AttachReason::TaskMigration && !self.is_slot_split {
            let key = self.job.starter.to_key();
            self.task.slot.iter().try_for_each(|slot| flat_slot::split(slot, &key))?;
            self.is_slot_split = true;
        }
        if self.affinity.is_none() {
            self.affinity = Some(self.read_affinity()?);
        }
        if let Some(Some(affinity)) = &self.affinity {
            sched_setaffinity(pid, affinity).map_err(io::Error::from)?;
        }
        Ok(false)
    }

    fn check_running(&mut self, _: Deadline) -> Result<(), JobUnavailable> {
        find_thawed_task(&self.job).map(drop)
    }
}
