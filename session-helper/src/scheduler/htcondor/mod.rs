//! HTCondor, through the process tree below the system's condor_master. A job is identified by what
//! the kernel reports about its starter, never by an ad file or a daemon's response.

mod discovery;
mod flat_slot;
mod handle;
mod job;
mod pool;
mod shared_accounts;
mod slot;
mod slot_info;
mod ssh_policy;
mod starter;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nrao_protocol::deadline::Deadline;
use nrao_protocol::finding::Finding;
use nrao_protocol::ids::SchedulerKind;
use parking_lot::Mutex;

use self::discovery::{Discovery, Identification};
use self::handle::SlotHandle;
use self::job::CondorJob;
use self::pool::Pool;
use self::shared_accounts::SharedAccounts;
use self::slot_info::SlotInfoWorker;
use self::ssh_policy::SshPolicy;
use self::starter::Starter;
use super::{
    CALL_TIMEOUT, JobHandle, KnownJob, LoginState, Scan, Scheduler, SchedulerError,
    get_poll_interval, index_login_cgroups,
};
use crate::config_store::ConfigStore;
use crate::model::{Job, JobKey, JobUnavailable};
use crate::system::cgroup::Cgroup;
use crate::system::cgroup::memory::LoginMemory;
use crate::system::events::Events;
use crate::system::timeout::TimedCall;

pub const JOB_VARIABLE: &str = "_CONDOR_SCRATCH_DIR";
/// The helper's cgroups below a slot's. The job's key follows, which no later job has.
const LOGINS_PREFIX: &str = "logins-";
const TASKS_PREFIX: &str = "tasks-";
/// How often to look for HTCondor while it is not running. A new startd needs longer for a match.
const SEARCH_INTERVAL: Duration = Duration::from_secs(5);
const REWATCH_DELAY: Duration = Duration::from_millis(100);

pub struct HtCondor {
    config: Arc<ConfigStore>,
    events: Arc<Events>,
    find_pool: fn() -> Option<Pool>,
    is_restored: AtomicBool,
    is_present: AtomicBool,
    /// Kept while condor_master is down, since its jobs can keep running.
    last_pool: Mutex<Option<Arc<Pool>>>,
    slot_info_worker: SlotInfoWorker,
    ssh_policy: Arc<SshPolicy>,
    shared_accounts: Arc<SharedAccounts>,
    watch_call: TimedCall,
    was_discovery_deferred: AtomicBool,
    /// Only scans take this lock.
    discovery: Mutex<Discovery>,
    jobs: Mutex<BTreeMap<Starter, Arc<CondorJob>>>,
}

impl HtCondor {
    pub fn new(config: &Arc<ConfigStore>) -> Result<Self, SchedulerError> {
        let events = Arc::new(Events::new()?);
        Ok(Self {
            config: Arc::clone(config),
            find_pool: Pool::find,
            is_restored: AtomicBool::new(false),
            is_present: AtomicBool::new(false),
            last_pool: Mutex::default(),
            slot_info_worker: SlotInfoWorker::start(Arc::clone(&events))?,
            ssh_policy: Arc::default(),
            shared_accounts: Arc::default(),
            watch_call: TimedCall::new("condor_starter", 1),
            was_discovery_deferred: AtomicBool::new(false),
            discovery: Mutex::default(),
            jobs: Mutex::default(),
            events,
        })
    }

    fn get_last_pool(&self) -> Option<Arc<Pool>> {
        self.last_pool.lock().clone()
    }

    /// Adds and returns the jobs of the pool's new starters.
    fn discover_jobs(
        &self,
        pool: &Arc<Pool>,
        timeout: Duration,
        scan: &mut Scan,
    ) -> Result<Vec<Arc<CondorJob>>, SchedulerError> {
        let known_pids: Vec<_> = self.jobs.lock().keys().map(|starter| starter.pid).collect();
        let starters = (pool.list_startd_children()?.into_iter())
            .filter(|pid| known_pids.binary_search(pid).is_err())
            .filter_map(|pid| Starter::from_pid(pid).map_err(|e| scan.add_failure(e)).ok()?)
            .collect();
        let (accounts, shared_pool) = (Arc::clone(&self.shared_accounts), Arc::clone(pool));
        let identify = move |starter| {
            let Some(job) = CondorJob::identify(starter) else {
                return Ok(Identification::Pending);
            };
            Ok(match accounts.is_shared(job.owner, &job.slot_name, &shared_pool)? {
                true => Identification::SharedAccount,
                false => Identification::Job(Arc::new(job)),
            })
        };
        let jobs = self.discovery.lock().identify_starters(starters, timeout, identify, scan);
        if let Some(job) = jobs.first() {
            self.ssh_policy.prefetch(pool, job);
        }
        self.jobs.lock().extend(jobs.iter().map(|job| (job.starter, Arc::clone(job))));
        Ok(jobs)
    }
}

impl Scheduler for HtCondor {
    fn get_kind(&self) -> SchedulerKind {
        SchedulerKind::HtCondor
    }

    fn get_submit_command(&self) -> Option<&'static str> {
        self.is_present.load(Ordering::Relaxed).then_some("condor_submit")
    }

    fn diagnose(&self) -> Vec<Finding> {
        let Some(pool) = (self.find_pool)() else { return Vec::new() };
        let mut findings = Vec::new();
        // EXECUTE is always set, which tells an empty setting from a failed query.
        if pool.read_setting("BASE_CGROUP").is_none() && pool.read_setting("EXECUTE").is_some() {
            let problem = "HTCondor starts jobs without a cgroup, so their owners are refused";
            findings.push(Finding::serious("scheduler", problem, "Set BASE_CGROUP = htcondor."));
        }
        let memory_policy = pool.read_setting("CGROUP_MEMORY_LIMIT_POLICY");
        if memory_policy.is_some_and(|policy| policy.eq_ignore_ascii_case("none")) {
            let problem = "jobs and their logins can use all the node's memory";
            let fix = "Set CGROUP_MEMORY_LIMIT_POLICY = hard.";
            findings.push(Finding::warning("scheduler", problem, fix));
        }
        findings
    }

    fn get_events(&self) -> &Events {
        &self.events
    }

    fn scan(&self, known_jobs: &[KnownJob]) -> Result<Scan, SchedulerError> {
        // Afterwards, a known job that is not in `jobs` has ended.
        let is_first_scan = !self.is_restored.swap(true, Ordering::Relaxed);
        if is_first_scan {
            for job in known_jobs.iter().filter_map(|known| CondorJob::restore(&known.job)) {
                self.jobs.lock().insert(job.starter, Arc::new(job));
            }
        }
        let has_event = !self.events.take()?.is_empty();
        let pool = self.get_last_pool().filter(|pool| pool.is_running());
        let pool = pool.or_else(|| (self.find_pool)().map(Arc::new));
        pool.iter().for_each(|pool| *self.last_pool.lock() = Some(Arc::clone(pool)));
        self.is_present.store(pool.is_some(), Ordering::Relaxed);

        let mut scan = Scan::new(get_poll_interval(self.jobs.lock().len()));
        match pool.clone() {
            None => scan.rescan_within(SEARCH_INTERVAL),
            // Any user can open the watched file, so each event is followed by a period without.
            Some(_) if has_event => scan.rescan_within(REWATCH_DELAY),
            Some(pool) => {
                let events = Arc::clone(&self.events);
                let watch = move || pool.watch_starter_program(&events);
                let result =
                    self.watch_call.run(CALL_TIMEOUT, watch).unwrap_or_else(|e| Err(e.into()));
                result.unwrap_or_else(|error| scan.add_failure(error));
            }
        }

        let logins = index_login_cgroups(known_jobs);
        let report_job = |tracked: &Arc<CondorJob>, scan: &mut Scan| {
            if tracked.starter.is_alive().map_err(|error| scan.add_failure(error)) == Ok(false) {
                self.jobs.lock().remove(&tracked.starter);
                tracked.unwatch_task();
                return;
            }
            pool.iter().for_each(|pool| self.slot_info_worker.request_slot_info(tracked, pool));
            let job = tracked.to_job();
            let has_logins = logins.get(&job.key).is_some_and(|cgroups| !cgroups.is_empty());
            if tracked.poll_task_exit(has_logins, &self.events) {
                scan.login_states.push((job.key.clone(), LoginState::TaskExited));
            }
            scan.jobs.push(job);
        };
        let jobs: Vec<_> = self.jobs.lock().values().cloned().collect();
        jobs.iter().for_each(|tracked| report_job(tracked, &mut scan));
        // `nrao-job list` gives each job too little time to read the setting on a busy node.
        if is_first_scan && let Some((pool, job)) = pool.as_ref().zip(jobs.first()) {
            self.ssh_policy.prefetch(pool, job);
        }

        // Discovery can block, so it is deferred to the next scan if this one has an exit to
        // report. Never twice in a row, or frequent exits would starve it.
        let has_exit = scan.jobs.len() < jobs.len() || !scan.login_states.is_empty();
        let is_deferred = has_exit && !self.was_discovery_deferred.load(Ordering::Relaxed);
        self.was_discovery_deferred.store(is_deferred, Ordering::Relaxed);
        let timeout = if is_deferred { Duration::ZERO } else { CALL_TIMEOUT };
        match pool
            .as_ref()
            .map_or(Ok(Vec::new()), |pool| self.discover_jobs(pool, timeout, &mut scan))
        {
            Ok(jobs) => jobs.iter().for_each(|tracked| report_job(tracked, &mut scan)),
            Err(error) => scan.add_failure(error),
        }
        Ok(scan)
    }

    fn open(&self, job: &Job, _: Deadline) -> Result<Box<dyn JobHandle + '_>, JobUnavailable> {
        let tracked = Starter::from_key(&job.key).and_then(|s| self.jobs.lock().get(&s).cloned());
        let tracked = tracked.ok_or(JobUnavailable::Ending)?;
        Ok(Box::new(SlotHandle::open(self, tracked, job.flags.reservation)?))
    }

    fn find_login_memory(&self, target: &Cgroup) -> Option<LoginMemory> {
        let (job, logins) = (target.parent(), target.clone());
        let is_login_cgroup = logins.get_name().starts_with(LOGINS_PREFIX);
        is_login_cgroup.then_some(LoginMemory { job, logins, is_oom_fatal: true })
    }

    fn restore_parent_cgroup(&self, key: &JobKey, target: &Cgroup) {
        flat_slot::undo_split(&target.parent(), key);
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};
    use std::time::SystemTime;

    use nix::unistd::Pid;
    use nrao_protocol::ids::{JobId, Uid};

    use super::*;
    use crate::system::process::read_start_ticks;

    #[test]
    fn known_job_is_restored_once_and_ends_with_its_starter() {
        let mut starter = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let start_ticks = read_start_ticks(Pid::from_raw(starter.id() as i32)).unwrap().unwrap();
        let key = JobKey(format!("{}-{start_ticks}", starter.id()));
        let id = JobId::new(SchedulerKind::HtCondor, "12.0");
        let job = Job::new(id, key, Uid(1000), SystemTime::UNIX_EPOCH);
        let known_jobs = [KnownJob { job: job.clone(), login_cgroups: Vec::new() }];
        let scheduler = HtCondor { find_pool: || None, ..HtCondor::new(&Arc::default()).unwrap() };
        assert_eq!(scheduler.scan(&known_jobs).unwrap().jobs, std::slice::from_ref(&job));

        let tracked = scheduler.jobs.lock().values().next().cloned().unwrap();
        let task = job::Task { pid: tracked.starter.pid, slot: Vec::new() };
        tracked.watch_task(&task, &scheduler.events);
        starter.wait().unwrap();
        assert!((0..2).all(|_| scheduler.scan(&known_jobs).unwrap().jobs.is_empty()));
        // A concurrent test's child shares the pidfd between its fork and its exec.
        let deadline = Deadline::after(Duration::from_secs(60));
        while scheduler.events.is_pending() {
            assert!(!deadline.is_expired());
            std::thread::yield_now();
        }
        let result = scheduler.open(&job, Deadline::after(Duration::ZERO));
        assert!(matches!(result, Err(JobUnavailable::Ending)));
    }
}
