//! Checks that the kernel enforces the limits that systemd has accepted for a user manager.

use std::io;
use std::path::Path;

use super::Result;
use super::cgroup::Cgroup;
use super::cgroup::limits::{parse_ranges, read_memory_limit};
use super::devices::probe_denied_devices;
use super::user_slice::UserSlice;
use crate::model::ManagerLimits;

/// The first property without effect on the running manager. `program` is the helper's executable.
pub fn find_unenforced_property(
    slice: &UserSlice,
    limits: &ManagerLimits,
    program: &Path,
) -> Result<Option<&'static str>> {
    let find_cgroup = |controller| slice.find_manager_cgroup(controller);
    if let Some(property) = find_unset_property(limits, find_cgroup("memory"), find_cgroup("cpu"))?
    {
        return Ok(Some(property));
    } else if limits.denied_devices.is_empty() {
        return Ok(None);
    }
    let cgroup = find_cgroup("devices").filter(Cgroup::exists);
    let denied = probe_denied_devices(cgroup.as_slice(), program)?;
    // The probe does not report a device whose file has been removed.
    let mut expected = limits
        .denied_devices
        .iter()
        .filter(|device| limits.present_devices.get(device).is_some_and(|file| file.exists()));
    Ok(expected.any(|device| !denied.contains(device)).then_some("DeviceAllow"))
}

/// Looks for a missing controller, and does not compare values: the kernel rounds them.
fn find_unset_property(
    limits: &ManagerLimits,
    memory: Option<Cgroup>,
    cpu: Option<Cgroup>,
) -> io::Result<Option<&'static str>> {
    if limits.memory_bytes.is_some() && memory.as_ref().and_then(read_memory_limit).is_none() {
        return Ok(Some("MemoryMax"));
    }
    let read = |file| cpu.as_ref().map_or(Ok(None), |cgroup| cgroup.read(file));
    let is_v2 = cpu.as_ref().is_some_and(Cgroup::is_v2);
    // On v1 the helper has written the cpuset itself.
    if is_v2
        && limits.cpus.is_some()
        && read("cpuset.cpus")?.and_then(|l| parse_ranges(&l)).is_none()
    {
        return Ok(Some("AllowedCPUs"));
    }
    // No quota reads as `max` on v2, and as `-1` on v1, which rejects a quota above an ancestor's.
    let is_quota_set = |cgroup: Cgroup| {
        let quota = cgroup.read(if is_v2 { "cpu.max" } else { "cpu.cfs_quota_us" }).ok().flatten();
        quota.is_some_and(|text| text.starts_with(|c: char| c.is_ascii_digit()))
    };
    let lineage = std::iter::successors(cpu.clone(), |cgroup| Some(cgroup.parent()));
    let has_quota = lineage.take(if is_v2 { 1 } else { 3 }).any(is_quota_set);
    let is_bound_to = |count| limits.cpus.as_ref().is_some_and(|cpus| cpus.len() <= count as usize);
    Ok(limits.cpu_count.filter(|&count| !has_quota && !is_bound_to(count)).map(|_| "CPUQuota"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find_property(
        hierarchy: &str,
        cpu_count: u32,
        files: &[(&str, &str)],
    ) -> Option<&'static str> {
        let directory = tempfile::tempdir().unwrap();
        for (name, text) in files {
            std::fs::write(directory.path().join(name), text).unwrap();
        }
        let cgroup = Some(Cgroup { hierarchy: hierarchy.into(), path: directory.path().into() });
        let (cpus, cpu_count, memory_bytes) = (Some([0, 1].into()), Some(cpu_count), Some(1 << 30));
        let limits = ManagerLimits { cpus, cpu_count, memory_bytes, ..ManagerLimits::default() };
        find_unset_property(&limits, cgroup.clone(), cgroup).unwrap()
    }

    #[test]
    fn missing_controller_is_found() {
        let files = [("memory.max", "4096"), ("cpuset.cpus", "0-1"), ("cpu.max", "100000 100000")];
        let found = [0, 1, 2, 3].map(|count| find_property("", 1, &files[..count]));
        assert_eq!(found, [Some("MemoryMax"), Some("AllowedCPUs"), Some("CPUQuota"), None]);
        assert_eq!(find_property("", 1, &[("memory.max", "max")]), Some("MemoryMax"));
    }

    #[test]
    fn quota_is_needed_only_if_the_cpuset_is_larger() {
        let files = [("memory.limit_in_bytes", "4096"), ("cpu.cfs_quota_us", "-1")];
        let found = [1, 2].map(|count| find_property("cpu", count, &files));
        assert_eq!(found, [Some("CPUQuota"), None]);
    }
}
