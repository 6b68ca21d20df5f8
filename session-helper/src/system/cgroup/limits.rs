//! The limits of cgroups, and their use of memory and CPU time.

use std::collections::BTreeSet;
use std::time::Duration;

use nrao_protocol::limits::Limits;

use super::Cgroup;

/// v1 shows "no limit" as a number close to 2^63.
const V1_UNLIMITED: u64 = 1 << 62;

/// The limits of one job, from its cgroups in all hierarchies.
pub fn read_limits(cgroups: &[Cgroup]) -> Limits {
    let count = read_cpus(cgroups).and_then(|cpus| u32::try_from(cpus.len()).ok());
    Limits { cpus: count, memory_bytes: cgroups.iter().find_map(read_memory_limit) }
}

pub fn read_cpus(cgroups: &[Cgroup]) -> Option<BTreeSet<u32>> {
    cgroups.iter().find_map(|cgroup| {
        parse_ranges(&read_file(cgroup, "cpuset.cpus.effective", "cpuset.cpus")?)
    })
}

pub fn read_cpu_weight(cgroup: &Cgroup) -> Option<u32> {
    read_file(cgroup, "cpu.weight", "cpu.shares")?.parse().ok()
}

pub fn read_memory_limit(cgroup: &Cgroup) -> Option<u64> {
    parse_bytes(&read_file(cgroup, "memory.max", "memory.limit_in_bytes")?)
}

/// `None` for no limit.
pub fn parse_bytes(text: &str) -> Option<u64> {
    text.trim_end().parse().ok().filter(|&bytes| bytes < V1_UNLIMITED)
}

pub fn read_used_memory(cgroup: &Cgroup) -> Option<u64> {
    read_file(cgroup, "memory.current", "memory.usage_in_bytes")?.parse().ok()
}

pub fn read_cpu_time(cgroup: &Cgroup) -> Option<Duration> {
    let text = read_file(cgroup, "cpu.stat", "cpuacct.usage")?;
    match text.strip_prefix("usage_usec ") {
        Some(rest) => rest.lines().next()?.parse().ok().map(Duration::from_micros),
        None => text.parse().ok().map(Duration::from_nanos),
    }
}

fn read_file(cgroup: &Cgroup, v2_file: &str, v1_file: &str) -> Option<String> {
    cgroup.read(if cgroup.is_v2() { v2_file } else { v1_file }).ok()?
}

/// Parses the list format of cpuset(7), such as `0-3,8`.
pub fn parse_ranges(list: &str) -> Option<BTreeSet<u32>> {
    let mut cpus = BTreeSet::new();
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend((first.parse::<u16>().ok()?..=last.parse().ok()?).map(u32::from));
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn empty_cpuset_is_rejected() {
        assert_eq!(parse_ranges(""), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn ranges_and_single_cpus_are_merged(ranges in prop::collection::vec((0..999_u32, 0..4_u32), 1..5)) {
            let formatted = ranges.iter().map(|&(first, length)| match length {
                0 => first.to_string(),
                _ => format!("{first}-{}", first + length),
            });
            let expected = ranges.iter().flat_map(|&(first, length)| first..=first + length).collect();
            prop_assert_eq!(parse_ranges(&formatted.collect::<Vec<_>>().join(",")), Some(expected));
        }
    }
}
