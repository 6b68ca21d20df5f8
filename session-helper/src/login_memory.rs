//! Keeps logins from causing an OOM kill of a job's tasks. They get a memory limit of their own, just
//! short of what the tasks leave free, and lose their largest process when the tasks need the rest.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use log::Level;
use nix::sys::inotify::{AddWatchFlags, WatchDescriptor};
use nix::unistd::Pid;
use nrao_protocol::deadline::Deadline;
use parking_lot::Mutex;

use crate::action_log::{ActionLog, Subject};
use crate::model::{Job, JobUnavailable};
use crate::policy::memory_budget::MemoryBudget;
use crate::state::job_store::JobRecord;
use crate::state::registry::JobRegistry;
use crate::system::cgroup::limits::{parse_bytes, read_memory_limit, read_used_memory};
use crate::system::cgroup::memory::{
    LoginMemory, has_memory_controller, read_free_swap, read_unreclaimable,
};
use crate::system::cgroup::{Cgroup, PinnedCgroup};
use crate::system::events::Events;
use crate::system::process::{has_exited, read_private_memory, read_real_uid};
use crate::system::timeout::TimedCall;
use crate::system::{Result, SystemError};

/// While no job's memory use changes, and while one does.
const IDLE_INTERVAL: Duration = Duration::from_secs(2);
const ACTIVE_INTERVAL: Duration = Duration::from_millis(500);
/// Reclaim of the page cache at `memory.high` causes a steady stream of events.
const MIN_INTERVAL: Duration = Duration::from_millis(20);
/// Lowering a limit waits for reclaim, which a file server can stall. It is then retried.
const WRITE_TIMEOUT: Duration = Duration::from_millis(100);
/// A login is refused unless its job's first limit is confirmed within this time.
const FIRST_WRITE_TIMEOUT: Duration = Duration::from_secs(2);
/// A smaller change of a job's memory use causes no new check.
const MIN_USAGE_CHANGE: u64 = 2 << 20;

pub fn check_free_memory(job_cgroups: &[Cgroup]) -> std::result::Result<(), JobUnavailable> {
    let is_full = |job: &Cgroup| {
        let (job_limit, total_use) = (read_memory_limit(job)?, read_used_memory(job)?);
        // memory.stat is slow to read, and seldom needed.
        let with_caches =
            MemoryBudget { job_limit, free_swap: 0, total_use, logins_use: 0, is_oom_fatal: false };
        Some(!with_caches.has_room_for_login() && !read_budget(job, 0, false)?.has_room_for_login())
    };
    let job = job_cgroups.iter().find(|cgroup| has_memory_controller(cgroup));
    if job.and_then(is_full) == Some(true) { Err(JobUnavailable::NoMemory) } else { Ok(()) }
}

fn find_login_memory(registry: &JobRegistry, job: &Job, cgroups: &[Cgroup]) -> Option<LoginMemory> {
    let scheduler = registry.find_scheduler(job)?;
    let mut candidates = cgroups.iter().filter(|cgroup| has_memory_controller(cgroup));
    candidates.find_map(|cgroup| scheduler.find_login_memory(cgroup))
}

fn read_budget(job: &Cgroup, logins_use: u64, is_oom_fatal: bool) -> Option<MemoryBudget> {
    let (job_limit, total_use) = (read_memory_limit(job)?, read_unreclaimable(job)?);
    let free_swap = read_free_swap(job);
    Some(MemoryBudget { job_limit, free_swap, total_use, logins_use, is_oom_fatal })
}

pub struct LoginMemoryMonitor {
    events: Events,
    entries: Mutex<Vec<Entry>>,
    log: ActionLog,
}

struct Entry {
    job: Job,
    memory: LoginMemory,
    logins: PinnedCgroup,
    /// The job's usage counter. A read fails once the cgroup is removed.
    usage_file: File,
    /// The job's usage at the last check, unless the page cache could hide a change of it.
    checked_usage: Option<u64>,
    /// `None` while the logins have no limit of their own.
    limit: Option<u64>,
    /// The last write failed or timed out, so the kernel may have another limit.
    is_limit_uncertain: bool,
    /// On `memory.events`, if the helper enforces the limit.
    watch: Option<WatchDescriptor>,
    last_killed: Option<Pid>,
    writer: TimedCall,
}

impl LoginMemoryMonitor {
    pub fn new(log: ActionLog) -> io::Result<Self> {
        Ok(Self { events: Events::new()?, entries: Mutex::default(), log })
    }

    /// Sets the limit if one of `targets` can have one, and keeps it up to date from then on.
    pub fn set_limit(
        &self,
        registry: &JobRegistry,
        job: &Job,
        targets: &[Cgroup],
        is_reservation: bool,
        deadline: Deadline,
    ) -> Result<()> {
        let Some(memory) = find_login_memory(registry, job, targets) else { return Ok(()) };
        let timeout = deadline.remaining();
        let to_timeout =
            || SystemError::Timeout { operation: "the memory monitor".into(), timeout };
        let mut entries = self.entries.try_lock_for(timeout).ok_or_else(to_timeout)?;
        // In a reservation the logins are the work, and the kernel kills the largest process.
        if !is_reservation || memory.is_oom_fatal {
            return self.add_entry(&mut entries, job, memory);
        }
        // An earlier login may have come before the job was known to be a reservation.
        if entries.extract_if(.., |entry| entry.memory == memory).count() > 0
            && let Some(bytes) = read_memory_limit(&memory.job)
        {
            memory.set_limit(bytes, 0)?;
            let details = format_args!("bytes={bytes}");
            self.log.write("set-login-memory", Subject::from_job(job), "reservation", details);
        }
        Ok(())
    }

    /// Resumes with the limits that an earlier helper has set.
    pub fn restore_limits(&self, registry: &JobRegistry) {
        let is_limited = |memory: &LoginMemory| {
            let limit = read_memory_limit(&memory.logins);
            limit.is_some() && limit != read_memory_limit(&memory.job)
        };
        for JobRecord { job, logins, .. } in registry.list_records(|_| true) {
            let cgroups = logins.iter().filter_map(|login| login.pinned.get_if_unchanged());
            let cgroups: Vec<_> = cgroups.cloned().collect();
            if let Some(memory) = find_login_memory(registry, &job, &cgroups).filter(is_limited)
                && let Err(error) = self.add_entry(&mut self.entries.lock(), &job, memory)
            {
                log::error!("failed to limit the memory of logins to {}: {error}", job.id);
            }
        }
    }

    fn add_entry(&self, entries: &mut Vec<Entry>, job: &Job, memory: LoginMemory) -> Result<()> {
        let logins = memory.logins.pin()?;
        if let Some(entry) = entries.iter_mut().find(|entry| entry.logins == logins) {
            entry.job.id = job.id.clone();
            // v1 rejects a limit that the open logins have just outgrown. The previous one holds.
            let result = entry.update(&self.log);
            return if entry.limit.is_some() { Ok(()) } else { result.map(drop) };
        }
        if read_memory_limit(&memory.job).is_none() || read_used_memory(&memory.logins).is_none() {
            return Ok(());
        }
        let counter = if memory.job.is_v2() { "memory.current" } else { "memory.usage_in_bytes" };
        let usage_file = fs_err::File::open(memory.job.path.join(counter))?.into();
        let events_path = memory.logins.path.join("memory.events");
        let add_watch = || self.events.inotify.add_watch(&events_path, AddWatchFlags::IN_MODIFY);
        let watch = memory.is_enforced_by_helper().then(add_watch).transpose();
        // After a restart the kernel still has the previous helper's limit.
        let limit = read_memory_limit(&memory.logins)
            .filter(|&bytes| Some(bytes) != read_memory_limit(&memory.job));
        let entry = Entry {
            job: job.clone(),
            memory,
            logins,
            usage_file,
            checked_usage: None,
            limit,
            is_limit_uncertain: true,
            watch: watch.map_err(io::Error::from)?,
            last_killed: None,
            writer: TimedCall::new("memory-write", 1),
        };
        self.events.wake();
        entries.push_mut(entry).update(&self.log).map(drop)
    }

    /// Returns the delay until the next call.
    pub fn update_limits(&self) -> Duration {
        let events = self.events.take().unwrap_or_default();
        let (mut entries, mut is_active) = (self.entries.lock(), false);
        entries.retain_mut(|entry| {
            if events.iter().any(|event| Some(event.wd) == entry.watch) {
                entry.checked_usage = None;
            }
            let result = entry.update(&self.log);
            is_active |= matches!(result, Ok(true) | Err(SystemError::Timeout { .. }));
            // Any other failure is retried: v1 rejects a limit that the logins have outgrown.
            let exists = result.is_ok() || entry.logins.get_if_unchanged().is_some();
            if let Some(watch) = entry.watch.filter(|_| !exists) {
                let _ = self.events.inotify.rm_watch(watch);
            }
            exists
        });
        let delay = match (entries.is_empty(), is_active) {
            (true, _) => Duration::MAX,
            (false, true) => ACTIVE_INTERVAL,
            (false, false) => IDLE_INTERVAL,
        };
        drop(entries);
        if !events.is_empty() {
            std::thread::sleep(MIN_INTERVAL);
        }
        delay
    }

    pub fn wait_for_event(&self, timeout: Duration) {
        self.events.wait(timeout);
    }
}

impl Entry {
    /// Returns whether the limit has changed or a process was killed.
    fn update(&mut self, log: &ActionLog) -> Result<bool> {
        let mut buffer = [0; 32];
        let length = self.usage_file.read_at(&mut buffer, 0)?;
        let usage = parse_bytes(&String::from_utf8_lossy(&buffer[..length])).unwrap_or(0);
        if self.checked_usage.is_some_and(|last| last.abs_diff(usage) < MIN_USAGE_CHANGE) {
            return Ok(false);
        }
        self.checked_usage = None;
        let logins_use = self.logins.get_if_unchanged().and_then(read_unreclaimable);
        let budget = logins_use
            .and_then(|bytes| read_budget(&self.memory.job, bytes, self.memory.is_oom_fatal));
        let budget = budget.ok_or_else(|| io::Error::other("failed to read memory.stat"))?;

        let previous_limit = self.limit.unwrap_or(u64::MAX);
        let limit = budget.get_login_limit(previous_limit);
        let is_over_limit = self.memory.is_enforced_by_helper() && budget.logins_use > limit;
        let has_killed =
            (is_over_limit || budget.is_job_at_risk()) && self.kill_largest_process(log);
        let has_changed =
            self.is_limit_uncertain || limit.abs_diff(previous_limit) >= MIN_USAGE_CHANGE;
        if has_changed {
            self.is_limit_uncertain = true;
            let (timeout, level) = match self.limit {
                None => (FIRST_WRITE_TIMEOUT, Level::Info),
                Some(_) => (WRITE_TIMEOUT, Level::Debug),
            };
            let memory = self.memory.clone();
            self.writer
                .run(timeout, move || memory.set_limit(limit, budget.get_margin() / 2))??;
            (self.limit, self.is_limit_uncertain) = (Some(limit), false);
            let subject = Subject::from_job(&self.job);
            log.write_at(
                level,
                "set-login-memory",
                subject,
                "memory-use",
                format_args!("bytes={limit}"),
            );
        }
        let with_caches = MemoryBudget { total_use: usage, free_swap: 0, ..budget };
        self.checked_usage = (with_caches.has_room_for_login() && !has_killed).then_some(usage);
        Ok(has_changed || has_killed)
    }

    /// Spares root's processes: an extern step ends with its `sleep`.
    fn kill_largest_process(&mut self, log: &ActionLog) -> bool {
        // The last one's memory is not free before it has exited.
        self.last_killed.take_if(|&mut pid| has_exited(pid));
        if self.last_killed.is_some() {
            return true;
        }
        let cgroups = self.memory.logins.walk();
        let pids = cgroups.flat_map(|cgroup| cgroup.list_processes().unwrap_or_default());
        let candidates = pids.filter(|&pid| read_real_uid(pid).is_some_and(|uid| !uid.is_root()));
        let Some((size, largest)) = candidates.map(|pid| (read_private_memory(pid), pid)).max()
        else {
            return false;
        };
        let _ = self.memory.logins.kill_matching(|pid| pid == largest);
        self.last_killed = Some(largest);
        let details = format_args!("pid={largest} size_kib={size}");
        log.write_at(Level::Warn, "kill", Subject::from_job(&self.job), "memory-limit", details);
        true
    }
}
