//! The real `Kernel`.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use nrao_protocol::ids::Uid;
use parking_lot::Mutex;
use procfs::process::Process;

use super::cgroup::{Cgroup, PinnedCgroup, limits, membership};
use super::interfaces::{Environment, Kernel, ProcessInfo};
use super::timeout::TimedCall;
use super::{Result, devices, process};
use crate::model::{DeviceFiles, DeviceSet};

const LISTING_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_BLOCKED_LISTINGS: usize = 4;
/// A driver may create its device files long after boot.
const MAX_GPU_LIST_AGE: Duration = Duration::from_secs(60);

pub struct LinuxKernel {
    /// The helper's executable, for the device probe.
    program: PathBuf,
    device_listing: TimedCall,
    /// With the time at which the listing began.
    cached_devices: Mutex<Option<(Instant, Arc<DeviceFiles>)>>,
}

impl LinuxKernel {
    pub fn new(program: PathBuf) -> Self {
        let device_listing = TimedCall::new("device-listing", MAX_BLOCKED_LISTINGS);
        Self { program, device_listing, cached_devices: Mutex::default() }
    }
}

impl Kernel for LinuxKernel {
    fn create_cgroup(&self, cgroup: &Cgroup) -> Result<()> {
        cgroup.create_as_root()
    }

    fn pin_cgroup(&self, cgroup: &Cgroup) -> Result<PinnedCgroup> {
        Ok(cgroup.pin()?)
    }

    fn is_populated(&self, cgroup: &Cgroup) -> Result<bool> {
        Ok(cgroup.is_populated()?)
    }

    fn set_frozen(&self, cgroup: &Cgroup, is_frozen: bool) -> Result<()> {
        Ok(cgroup.set_frozen(is_frozen)?)
    }

    fn kill_cgroup(&self, cgroup: &Cgroup) -> Result<()> {
        Ok(cgroup.kill()?)
    }

    fn kill_device_users(&self, cgroup: &Cgroup, devices: &DeviceSet) -> Result<Vec<Pid>> {
        let read_open = |pid| self.read_open_devices(pid, usize::MAX).unwrap_or_default();
        Ok(cgroup.kill_matching(|pid| !read_open(pid).is_disjoint(devices)))
    }

    fn remove_cgroup(&self, cgroup: &Cgroup) -> Result<()> {
        Ok(cgroup.remove()?)
    }

    fn read_cpu_time(&self, cgroup: &Cgroup) -> Option<Duration> {
        limits::read_cpu_time(cgroup)
    }

    fn read_cgroups(&self, pid: Pid) -> Result<Vec<Cgroup>> {
        Ok(membership::read_cgroups(pid)?)
    }

    fn read_program(&self, pid: Pid) -> Option<PathBuf> {
        process::read_program(pid)
    }

    fn read_process(&self, pid: Pid) -> Option<ProcessInfo> {
        Some(ProcessInfo {
            parent: process::read_parent_pid(pid),
            real_uid: process::read_real_uid(pid)?,
            cgroups: membership::read_cgroups(pid).unwrap_or_default(),
        })
    }

    fn read_process_number(&self, pid: Pid, file_name: &str) -> Option<i64> {
        process::read_number(pid, file_name)
    }

    fn read_environment(&self, pid: Pid, owner: Uid, names: &[&str]) -> Option<Environment> {
        process::read_environment(pid, owner, names)
    }

    fn read_open_devices(&self, pid: Pid, max_descriptors: usize) -> Option<DeviceSet> {
        devices::read_open_devices(pid, max_descriptors)
    }

    fn pin_process(&self, pid: Pid) -> Result<Box<dyn Fn() -> bool>> {
        // An open `/proc/PID` refers to the process that had the pid at the time of the open.
        let process = Process::new(pid.as_raw()).map_err(io::Error::other)?;
        Ok(Box::new(move || process.open_relative("comm").is_ok()))
    }

    fn attach(&self, cgroup: &Cgroup, pid: Pid) -> Result<()> {
        Ok(cgroup.attach(pid)?)
    }

    fn attach_to_root(&self, cgroup: &Cgroup, pid: Pid) -> Result<()> {
        Ok(cgroup.get_root().attach(pid)?)
    }

    fn set_oom_score(&self, pid: Pid, score: i64) -> Result<()> {
        Ok(fs_err::write(format!("/proc/{pid}/oom_score_adj"), score.to_string())?)
    }

    fn list_devices(&self, max_age: Duration) -> Result<Arc<DeviceFiles>> {
        let cached = self.cached_devices.lock().clone();
        if let Some((_, files)) = cached.filter(|(time, _)| time.elapsed() < max_age) {
            return Ok(files);
        }
        let start_time = Instant::now();
        let files =
            Arc::new(self.device_listing.run(LISTING_TIMEOUT, devices::list_device_files)??);
        *self.cached_devices.lock() = Some((start_time, Arc::clone(&files)));
        Ok(files)
    }

    fn list_gpu_files(&self) -> Vec<PathBuf> {
        self.list_devices(MAX_GPU_LIST_AGE).map_or_default(|all| devices::select_gpu_files(&all))
    }

    fn probe_denied_devices(&self, job_cgroups: &[Cgroup]) -> Result<DeviceSet> {
        devices::probe_denied_devices(job_cgroups, &self.program)
    }
}
