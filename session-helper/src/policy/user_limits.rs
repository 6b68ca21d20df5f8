//! What a user manager may use, given the resources of the user's jobs.

use std::sync::Arc;

use crate::model::{DeviceFiles, JobResources, ManagerLimits};

const MIN_MANAGER_MEMORY: u64 = 64 << 20;

/// The CPUs and devices of all `jobs` together, and `memory_percent` of their memory. The memory
/// limit is never below `memory_in_use`, as that would invoke the OOM killer.
pub fn compute_limits(
    jobs: &[&JobResources],
    memory_percent: u8,
    memory_in_use: u64,
    present_devices: &Arc<DeviceFiles>,
) -> ManagerLimits {
    let cpus: Option<Vec<_>> = jobs.iter().map(|job| job.cpus.as_ref()).collect();
    let job_memory: Option<u64> = jobs.iter().map(|job| job.limits.memory_bytes).sum();
    let memory = job_memory.map(|bytes| bytes / 100 * u64::from(memory_percent));
    let denied_devices = jobs.iter().map(|job| job.denied_devices.clone());
    ManagerLimits {
        cpus: cpus.map(|sets| sets.into_iter().flatten().copied().collect()),
        cpu_count: jobs.iter().map(|job| job.limits.cpus).sum(),
        memory_bytes: memory.map(|bytes| bytes.max(MIN_MANAGER_MEMORY).max(memory_in_use)),
        denied_devices: denied_devices.reduce(|all, next| &all & &next).unwrap_or_default(),
        present_devices: Arc::clone(present_devices),
    }
}

/// For when the jobs that `limits` came from have ended and the others cannot be measured. CPUs
/// and memory stay, but any hardware device may be another user's by now.
pub fn deny_hardware(
    mut limits: ManagerLimits,
    present_devices: &Arc<DeviceFiles>,
) -> ManagerLimits {
    limits.denied_devices.extend(present_devices.keys().filter(|device| device.is_hardware()));
    ManagerLimits { present_devices: Arc::clone(present_devices), ..limits }
}
