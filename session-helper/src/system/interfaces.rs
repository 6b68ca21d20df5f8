//! The operations through which handlers and workers observe and change the node. Each trait has one
//! real implementation in this directory, and a fake in `tests/helper`. Every call has a timeout or
//! cannot block, except where it says so.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use nix::unistd::Pid;
use nrao_config::node::NodeConfig;
use nrao_protocol::ids::Uid;

use super::Result;
use super::cgroup::{Cgroup, PinnedCgroup};
use crate::model::{Account, DeviceFiles, DeviceSet, KeepAlive, ManagerLimits};

pub trait Clock: Send + Sync {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn get_wall_time(&self) -> SystemTime {
        SystemTime::now()
    }

    fn sleep(&self, duration: Duration) {
        std::thread::sleep(duration);
    }
}

pub struct SystemClock;

impl Clock for SystemClock {}

#[derive(Clone)]
pub struct ProcessInfo {
    pub parent: Option<Pid>,
    pub real_uid: Uid,
    pub cgroups: Vec<Cgroup>,
}

/// cgroups, processes and devices.
pub trait Kernel: Send + Sync {
    /// Creates the cgroup unless it exists. Fails unless root owns it: where the parent is
    /// delegated to a user, they can create it first.
    fn create_cgroup(&self, cgroup: &Cgroup) -> Result<()>;
    fn pin_cgroup(&self, cgroup: &Cgroup) -> Result<PinnedCgroup>;
    fn is_unchanged(&self, pinned: &PinnedCgroup) -> bool {
        self.pin_cgroup(&pinned.cgroup).is_ok_and(|current| current == *pinned)
    }
    fn is_populated(&self, cgroup: &Cgroup) -> Result<bool>;
    fn set_frozen(&self, cgroup: &Cgroup, is_frozen: bool) -> Result<()>;
    /// Sends SIGKILL to all processes in and below the cgroup.
    fn kill_cgroup(&self, cgroup: &Cgroup) -> Result<()>;
    /// Sends SIGKILL to the processes in and below the cgroup that have one of `devices` open.
    fn kill_device_users(&self, cgroup: &Cgroup, devices: &DeviceSet) -> Result<Vec<Pid>>;
    fn remove_cgroup(&self, cgroup: &Cgroup) -> Result<()>;
    fn read_cpu_time(&self, cgroup: &Cgroup) -> Option<Duration>;

    fn read_cgroups(&self, pid: Pid) -> Result<Vec<Cgroup>>;
    /// The target of `/proc/PID/exe`.
    fn read_program(&self, pid: Pid) -> Option<PathBuf>;
    fn read_process(&self, pid: Pid) -> Option<ProcessInfo>;
    /// A number in `/proc/PID`, such as `loginuid`.
    fn read_process_number(&self, pid: Pid, file_name: &str) -> Option<i64>;
    /// `None` unless the process is `owner`'s and has one of `names`. The process can make this
    /// call block.
    fn read_environment(&self, pid: Pid, owner: Uid, names: &[&str]) -> Option<Environment>;
    /// `None` if the process has more than `max_descriptors`.
    fn read_open_devices(&self, pid: Pid, max_descriptors: usize) -> Option<DeviceSet>;
    /// Returns a test for whether `pid` still names the process that it names now.
    fn pin_process(&self, pid: Pid) -> Result<Box<dyn Fn() -> bool>>;
    fn attach(&self, cgroup: &Cgroup, pid: Pid) -> Result<()>;
    /// Attaches the process to the root of the cgroup's hierarchy.
    fn attach_to_root(&self, cgroup: &Cgroup, pid: Pid) -> Result<()>;
    fn set_oom_score(&self, pid: Pid, score: i64) -> Result<()>;

    /// May return a listing that is up to `max_age` old.
    fn list_devices(&self, max_age: Duration) -> Result<Arc<DeviceFiles>>;
    /// Up to a minute old.
    fn list_gpu_files(&self) -> Vec<PathBuf>;
    /// The devices that a process in these cgroups, which are one job's, may not open.
    fn probe_denied_devices(&self, job_cgroups: &[Cgroup]) -> Result<DeviceSet>;
}

pub type Environment = HashMap<OsString, OsString>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LimitsOutcome {
    Applied,
    /// `user@UID.service` is masked, and takes no properties.
    Masked,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Enforcement {
    Confirmed,
    /// The manager is not running, so it has no cgroup to probe.
    Unknown,
    /// systemd has accepted this property, and the kernel does not enforce it.
    Missing(&'static str),
}

/// systemd and logind. "Manager" is the user manager, `user@UID.service`.
pub trait Systemd: Send + Sync {
    /// In the hierarchy in which systemd tracks processes.
    fn get_manager_cgroup(&self, uid: Uid) -> Cgroup;
    fn read_manager_memory(&self, uid: Uid) -> u64;
    /// The limits last until reboot, and apply from the unit's start if it is not running.
    fn set_manager_limits(&self, uid: Uid, limits: &ManagerLimits) -> Result<LimitsOutcome>;
    /// Completes the limits that were set, where systemd cannot, and probes the manager's cgroup.
    fn verify_manager_limits(&self, uid: Uid, limits: &ManagerLimits) -> Result<Enforcement>;
    /// Keeps the manager from starting, until `clear_manager_limits`.
    fn mask_manager(&self, uid: Uid) -> Result<()>;
    /// Succeeds for a masked unit.
    fn clear_manager_limits(&self, uid: Uid) -> Result<()>;
    /// Queues the start job.
    fn start_manager(&self, uid: Uid) -> Result<()>;
    /// Queues the stop job. Succeeds for a masked unit.
    fn stop_manager(&self, uid: Uid) -> Result<()>;
    fn reset_failed_manager(&self, uid: Uid);

    /// Needs no D-Bus call. Still true while the unit is stopping.
    fn has_keep_alive(&self, uid: Uid, kind: KeepAlive) -> bool;
    /// Returns false if the unit was running or starting already.
    fn start_keep_alive(&self, account: &Account, kind: KeepAlive) -> Result<bool>;
    /// Returns false if the unit was not running.
    fn stop_keep_alive(&self, uid: Uid, kind: KeepAlive) -> Result<bool>;

    /// Whether the user has a logind session with processes that the helper has not attached to
    /// a job.
    fn has_unmanaged_session(&self, uid: Uid) -> Result<bool>;
    fn has_linger(&self, uid: Uid) -> Result<bool>;
    /// Whether logind has an open X11 or Wayland session of the user on a seat.
    fn has_graphical_session(&self, uid: Uid) -> Result<bool>;

    /// Runs `command` once in the transient unit `unit`, for at most five minutes.
    fn run_once(&self, unit: &str, description: &str, command: &[&str]) -> Result<()>;
    /// Stops the helper's own socket units.
    fn stop_sockets(&self) -> Result<()>;
}

/// NSS.
pub trait Accounts: Send + Sync {
    fn find_account(&self, uid: Uid, config: Arc<NodeConfig>) -> Result<Account>;
    /// For the log. Uses the result of an earlier lookup, or else waits only briefly.
    fn find_name(&self, uid: Uid) -> Option<String>;
}

/// The cgroups in and below a user manager's.
#[derive(Default)]
pub struct ManagerTree {
    /// Each with the processes directly in it.
    pub cgroups: Vec<(Cgroup, Vec<Pid>)>,
    /// A change may produce no event, so the tree must be read again soon.
    pub needs_polling: bool,
}

/// Reports new processes below user managers. Only the scope migrator's thread uses it.
pub trait ScopeWatcher: Send {
    /// The users whose trees have changed since the last call. `None` if events were lost.
    fn take_changed_users(&mut self) -> Option<BTreeSet<Uid>>;
    /// Watches and reads the user's tree. On cgroup v1 this also moves its processes into the
    /// manager's cpuset and device cgroup, which systemd does not do.
    fn watch_user(&mut self, uid: Uid) -> ManagerTree;
    /// Drops the user's watches.
    fn unwatch_user(&mut self, uid: Uid);
    /// Leaves a root process in a container's cgroup, as systemd removes a scope that is empty.
    fn start_anchor(&mut self, uid: Uid, cgroup: &Cgroup) -> Result<()>;
}
