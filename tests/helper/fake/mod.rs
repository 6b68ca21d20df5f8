//! An in-memory node. Job `N` of a user has one CPU and one GPU, both with the number `gpu`.

mod scheduler;
mod system;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use nix::unistd::Pid;
use nrao_protocol::ids::{JobId, SchedulerKind, Uid};
use nrao_session_helper::model::{DeviceId, DeviceSet, Job, JobKey, KeepAlive, ManagerLimits};
use nrao_session_helper::scheduler::LoginState;
use nrao_session_helper::system::cgroup::Cgroup;
use nrao_session_helper::system::{Result, SystemError};
use parking_lot::Mutex;

pub use self::scheduler::FakeScheduler;
pub use self::system::FakeWatcher;

pub const GPU_COUNT: u64 = 4;
pub const JOB_MEMORY: u64 = 1000 << 20;

pub fn get_gpu(index: u64) -> DeviceId {
    DeviceId(195, index)
}

pub struct FakeNode(pub Mutex<State>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// D-Bus calls time out and have no effect.
    Bus,
    /// `SetUnitProperties` takes effect, and then times out.
    BusResponse,
    Nss,
    Probe,
    ManagerProbe,
    Mask,
    /// systemd accepts the limits of a user manager, and they have no effect.
    UnenforcedLimit,
    DeviceListing,
    Kill,
    /// The job's daemon does not answer.
    JobDaemon,
    /// The scheduler reports a move that it has not made.
    FalseAdoption,
    Scan(SchedulerKind),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JobState {
    Starting,
    Running,
    Suspended,
    Ending,
}

#[derive(Clone)]
pub struct FakeJob {
    pub job: Job,
    pub state: JobState,
    pub gpu: u64,
    pub cgroup: Cgroup,
    /// The cgroups of the job's daemon in hierarchies that the scheduler does not manage.
    pub supervisor_cgroups: Vec<Cgroup>,
    pub login_state: Option<LoginState>,
    pub cpu_time: Duration,
}

#[derive(Clone, Debug)]
pub struct FakeProcess {
    pub uid: Uid,
    pub parent: Option<Pid>,
    pub program: PathBuf,
    /// The cgroup v2 one first.
    pub cgroups: Vec<Cgroup>,
    pub open_devices: DeviceSet,
    pub job_variable: Option<String>,
    pub login_uid: Option<Uid>,
    pub oom_score: i64,
    /// Tells two processes with the same pid apart.
    pub serial: u64,
}

#[derive(Default)]
pub struct FakeUser {
    pub limits: Option<ManagerLimits>,
    pub keep_alive: BTreeSet<KeepAlive>,
    pub manager_memory: u64,
    pub is_masked: bool,
    pub is_masked_by_helper: bool,
    pub ignores_stop: bool,
    pub has_console: bool,
    pub is_graphical: bool,
    pub has_linger: bool,
    pub is_exempt: bool,
    pub is_system_account: bool,
}

type Hook = Box<dyn FnOnce(&mut State) + Send>;

pub struct State {
    pub start: Instant,
    pub elapsed: Duration,
    pub cgroup_root: PathBuf,
    pub jobs: BTreeMap<JobKey, FakeJob>,
    /// With their inodes.
    pub cgroups: BTreeMap<Cgroup, u64>,
    pub frozen_cgroups: BTreeSet<Cgroup>,
    pub processes: BTreeMap<Pid, FakeProcess>,
    pub users: BTreeMap<Uid, FakeUser>,
    pub gpu_count: u64,
    pub faults: BTreeSet<Fault>,
    /// Each runs once, before the next call of that name.
    pub hooks: BTreeMap<&'static str, Hook>,
    /// The helper's calls that change the node.
    pub calls: Vec<String>,
    /// The processes that the helper has killed inside a job that had not ended.
    pub killed_in_jobs: Vec<FakeProcess>,
    pub changed_users: BTreeSet<Uid>,
    pub source_job: Option<String>,
    /// How long a move between cgroups takes.
    pub move_duration: Duration,
    next_number: u64,
}

impl FakeNode {
    pub fn new(cgroup_root: PathBuf) -> Self {
        Self(Mutex::new(State {
            start: Instant::now(),
            elapsed: Duration::ZERO,
            cgroup_root,
            jobs: BTreeMap::new(),
            cgroups: BTreeMap::new(),
            frozen_cgroups: BTreeSet::new(),
            processes: BTreeMap::new(),
            users: BTreeMap::new(),
            gpu_count: GPU_COUNT,
            faults: BTreeSet::new(),
            hooks: BTreeMap::new(),
            calls: Vec::new(),
            killed_in_jobs: Vec::new(),
            changed_users: BTreeSet::new(),
            source_job: None,
            move_duration: Duration::ZERO,
            next_number: 1,
        }))
    }
}

impl State {
    fn take_number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number
    }

    pub fn get_wall_time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000) + self.elapsed
    }

    pub fn get_user(&mut self, uid: Uid) -> &mut FakeUser {
        self.users.entry(uid).or_default()
    }

    pub fn get_job(&mut self, job: &Job) -> &mut FakeJob {
        self.jobs.get_mut(&job.key).unwrap()
    }

    pub fn get_process(&mut self, pid: Pid) -> &mut FakeProcess {
        self.processes.get_mut(&pid).unwrap()
    }

    pub fn get_cgroup(&self, path: &str) -> Cgroup {
        Cgroup { hierarchy: String::new(), path: self.cgroup_root.join(path) }
    }

    pub fn get_manager_cgroup(&self, uid: Uid) -> Cgroup {
        self.get_cgroup(&format!("user-{uid}.slice/user@{uid}.service"))
    }

    pub fn create_cgroup(&mut self, cgroup: &Cgroup) {
        let inode = self.take_number();
        self.cgroups.entry(cgroup.clone()).or_insert(inode);
    }

    pub fn spawn(&mut self, uid: Uid, cgroup: Cgroup) -> Pid {
        self.create_cgroup(&cgroup);
        let serial = self.take_number();
        let process = FakeProcess {
            uid,
            parent: None,
            program: "/bin/sh".into(),
            cgroups: vec![cgroup],
            open_devices: DeviceSet::new(),
            job_variable: None,
            login_uid: Some(uid),
            oom_score: 0,
            serial,
        };
        let pid = Pid::from_raw(serial as i32);
        self.processes.insert(pid, process);
        pid
    }

    /// Starts a process in a unit of the user manager.
    pub fn spawn_in_unit(&mut self, uid: Uid, unit: &str) -> Pid {
        self.changed_users.insert(uid);
        self.spawn(uid, self.get_manager_cgroup(uid).child(unit))
    }

    /// A user service that has this GPU open.
    pub fn spawn_gpu_service(&mut self, uid: Uid, gpu: u64) -> Pid {
        let pid = self.spawn_in_unit(uid, "app.slice/gpu.service");
        self.get_process(pid).open_devices.insert(get_gpu(gpu));
        pid
    }

    pub fn start_manager(&mut self, uid: Uid) {
        if !self.get_user(uid).is_masked && !self.is_manager_running(uid) {
            self.spawn_in_unit(uid, "init.scope");
        }
    }

    pub fn is_manager_running(&self, uid: Uid) -> bool {
        !self.list_pids(&self.get_manager_cgroup(uid)).is_empty()
    }

    pub fn list_pids(&self, cgroup: &Cgroup) -> Vec<Pid> {
        let is_member = |process: &FakeProcess| process.cgroups.iter().any(|c| cgroup.contains(c));
        self.processes
            .iter()
            .filter(|(_, process)| is_member(process))
            .map(|(&pid, _)| pid)
            .collect()
    }

    pub fn start_job(&mut self, scheduler: SchedulerKind, owner: Uid, gpu: u64) -> Job {
        let id = JobId::new(scheduler, self.take_number().to_string());
        self.start_run(id, owner, gpu)
    }

    /// Like Slurm, this reuses the job's cgroups if the previous run's logins have kept them.
    pub fn start_run(&mut self, id: JobId, owner: Uid, gpu: u64) -> Job {
        self.elapsed += Duration::from_millis(1);
        let key = JobKey(format!("node_{}-{}", id.id, self.take_number()));
        let cgroup = self.get_cgroup(&format!("job_{}", id.id));
        self.create_cgroup(&cgroup);
        let task = self.spawn(owner, cgroup.child("task"));
        self.get_process(task).login_uid = None;
        let job = Job::new(id, key, owner, self.get_wall_time());
        let fake = FakeJob {
            job: job.clone(),
            state: JobState::Running,
            gpu,
            cgroup,
            supervisor_cgroups: Vec::new(),
            login_state: None,
            cpu_time: Duration::ZERO,
        };
        self.jobs.insert(job.key.clone(), fake);
        job
    }

    /// The scheduler kills the job's tasks, and leaves the helper's `logins` cgroup.
    pub fn end_job(&mut self, job: &Job) {
        let cgroup = self.jobs.remove(&job.key).unwrap().cgroup;
        for pid in self.list_pids(&cgroup.child("task")) {
            self.processes.remove(&pid);
        }
        self.cgroups.remove(&cgroup.child("task"));
        if !self.cgroups.contains_key(&cgroup.child("logins")) {
            self.cgroups.remove(&cgroup);
        }
    }

    pub fn requeue_job(&mut self, job: &Job, gpu: u64) -> Job {
        self.end_job(job);
        // The logins of the ended run are no longer part of a job.
        let logins = self.get_cgroup(&format!("job_{}/logins", job.id.id));
        for pid in self.list_pids(&logins) {
            self.get_process(pid).job_variable = Some("previous run".into());
        }
        self.start_run(job.id.clone(), job.owner, gpu)
    }

    /// The job that has not ended and contains the process.
    pub fn find_job_of(&self, pid: Pid) -> Option<&FakeJob> {
        let process = self.processes.get(&pid)?;
        let is_current = process.job_variable.as_deref() != Some("previous run");
        self.jobs.values().find(|job| is_current && job.cgroup.contains(&process.cgroups[0]))
    }

    /// The GPUs that the user manager's limits allow. `None` without limits.
    pub fn list_allowed_gpus(&mut self, uid: Uid) -> Option<Vec<u64>> {
        let gpu_count = self.gpu_count;
        let denied = &self.get_user(uid).limits.as_ref()?.denied_devices;
        Some((0..gpu_count).filter(|&index| !denied.contains(&get_gpu(index))).collect())
    }

    fn kill(&mut self, pid: Pid) {
        let is_in_job = self.find_job_of(pid).is_some();
        let process = self.processes.remove(&pid);
        self.killed_in_jobs.extend(process.filter(|_| is_in_job));
    }

    fn run_hook(&mut self, name: &str) {
        if let Some(hook) = self.hooks.remove(name) {
            hook(self);
        }
    }

    /// A call that hangs uses up its timeout.
    fn check_fault(&mut self, fault: Fault) -> Result<()> {
        if !self.faults.contains(&fault) {
            return Ok(());
        }
        let timeout = Duration::from_secs(3);
        self.elapsed += timeout;
        Err(SystemError::Timeout { operation: format!("{fault:?}"), timeout })
    }
}
