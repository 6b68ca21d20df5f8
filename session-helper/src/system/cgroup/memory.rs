//! The memory counters of a job, and the limit on the cgroup that its logins are in.

use std::io;

use super::Cgroup;
use super::limits::{parse_bytes, read_memory_limit, read_used_memory};

/// `logins` is below `job`, in the hierarchy that has the memory controller.
#[derive(Clone, PartialEq)]
pub struct LoginMemory {
    pub job: Cgroup,
    pub logins: Cgroup,
    /// The scheduler ends a job that reaches its limit, and not only its largest process.
    pub is_oom_fatal: bool,
}

impl LoginMemory {
    /// On cgroup v2 such a scheduler counts the kernel's OOM kills in child cgroups too. So
    /// `memory.high` throttles the logins, and the helper kills instead of the kernel.
    pub fn is_enforced_by_helper(&self) -> bool {
        self.is_oom_fatal && self.logins.is_v2()
    }

    /// `overshoot` is how far beyond `memory.high` the kernel kills if the helper has not.
    pub fn set_limit(&self, bytes: u64, overshoot: u64) -> io::Result<()> {
        let write = |file, bytes: u64| self.logins.write(file, &bytes.to_string());
        // Otherwise logins could use up the swap space that the job is allowed.
        let is_swap_limited = read_swap_limit(&self.job).is_some();
        if !self.logins.is_v2() {
            let mut files = ["memory.limit_in_bytes", "memory.memsw.limit_in_bytes"];
            if !is_swap_limited {
                return write(files[0], bytes);
            }
            // The kernel requires `memsw.limit_in_bytes` >= `limit_in_bytes` after each write.
            if read_memory_limit(&self.logins).is_some_and(|current| current < bytes) {
                files.reverse();
            }
            return files.into_iter().try_for_each(|file| write(file, bytes));
        }
        if is_swap_limited {
            write("memory.swap.max", 0)?;
        }
        if self.is_enforced_by_helper() {
            write("memory.high", bytes)?;
            return write("memory.max", bytes + overshoot);
        }
        write("memory.max", bytes)
    }
}

pub fn has_memory_controller(cgroup: &Cgroup) -> bool {
    cgroup.is_v2() || cgroup.has_v1_controller("memory")
}

/// The memory in use, less the file and slab caches that the kernel can reclaim.
pub fn read_unreclaimable(cgroup: &Cgroup) -> Option<u64> {
    let used = read_used_memory(cgroup)?;
    let (names, kernel_memory) = match cgroup.is_v2() {
        true => (["active_file", "inactive_file", "slab_reclaimable"].as_slice(), 0),
        // v1 does not say how much of its kernel memory is cache.
        false => (
            ["total_active_file", "total_inactive_file"].as_slice(),
            read_bytes(cgroup, "memory.kmem.usage_in_bytes").unwrap_or(0),
        ),
    };
    let statistics = cgroup.read("memory.stat").ok()??;
    let caches = statistics.lines().filter_map(|line| {
        let (name, bytes) = line.split_once(' ')?;
        bytes.parse::<u64>().ok().filter(|_| names.contains(&name))
    });
    Some(caches.chain([kernel_memory]).fold(used, u64::saturating_sub))
}

/// How much more of the job's memory can be swapped out.
pub fn read_free_swap(job: &Cgroup) -> u64 {
    let node_free_swap = nix::sys::sysinfo::sysinfo().map_or(0, |info| info.swap_free());
    let read_allowance = || {
        let limit = read_swap_limit(job)?;
        let used = match job.is_v2() {
            true => read_bytes(job, "memory.swap.current")?,
            false => read_bytes(job, "memory.memsw.usage_in_bytes")?
                .saturating_sub(read_used_memory(job)?),
        };
        Some(limit.saturating_sub(used))
    };
    if node_free_swap == 0 { 0 } else { read_allowance().unwrap_or(u64::MAX).min(node_free_swap) }
}

fn read_swap_limit(job: &Cgroup) -> Option<u64> {
    if job.is_v2() {
        return read_bytes(job, "memory.swap.max");
    }
    Some(read_bytes(job, "memory.memsw.limit_in_bytes")?.saturating_sub(read_memory_limit(job)?))
}

fn read_bytes(cgroup: &Cgroup, file: &str) -> Option<u64> {
    parse_bytes(&cgroup.read(file).ok()??)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_caches_are_subtracted(used: u32, active: u32, inactive: u32, slab: u32, other: u32, v2: bool) {
            let directory = tempfile::tempdir().unwrap();
            let (hierarchy, usage, prefix, other_prefix) = match v2 {
                true => ("", "memory.current", "", "total_"),
                false => ("memory", "memory.usage_in_bytes", "total_", ""),
            };
            let statistics = format!(
                "{prefix}file {other}\n{other_prefix}active_file {other}\nslab_reclaimable {slab}\n\
                 {prefix}active_file {active}\n{prefix}inactive_file {inactive}\n"
            );
            let write = |file, text: String| std::fs::write(directory.path().join(file), text).unwrap();
            write(usage, format!("{used}\n"));
            write("memory.kmem.usage_in_bytes", format!("{slab}\n"));
            write("memory.stat", statistics);
            let cgroup = Cgroup { hierarchy: hierarchy.into(), path: directory.path().into() };
            let expected = used.saturating_sub(active).saturating_sub(inactive).saturating_sub(slab);
            prop_assert_eq!(read_unreclaimable(&cgroup), Some(expected.into()));
        }
    }
}
