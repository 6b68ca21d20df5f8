//! Which cgroups a process is in, and where their hierarchies are mounted.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use nix::unistd::Pid;
use procfs::process::Process;

use super::Cgroup;
use crate::system::files::read_kernel_file;

/// The root of each hierarchy. systemd mounts them all before it starts any service.
static MOUNTS: LazyLock<Result<Vec<Cgroup>, String>> = LazyLock::new(|| {
    find_mounts().map_err(|error| format!("failed to list cgroup mounts: {error}"))
});

fn find_mounts() -> procfs::ProcResult<Vec<Cgroup>> {
    let process = Process::myself()?;
    let mounted = process.mountinfo()?;
    let mounts = process.cgroups()?.into_iter().filter_map(|line| {
        let mount = mounted.iter().filter(|mount| mount.root == "/").find(|mount| {
            match line.controllers.first() {
                None => mount.fs_type == "cgroup2",
                Some(first) => {
                    mount.fs_type == "cgroup"
                        && mount.super_options.iter().any(|(option, value)| match value {
                            Some(value) => *first == format!("{option}={value}"),
                            None => first == option,
                        })
                }
            }
        })?;
        Some(Cgroup { hierarchy: line.controllers.join(","), path: mount.mount_point.clone() })
    });
    Ok(mounts.collect())
}

pub(super) fn get_mount_point(hierarchy: &str) -> Option<&'static PathBuf> {
    let mount = MOUNTS.as_ref().ok()?.iter().find(|mount| mount.hierarchy == hierarchy)?;
    Some(&mount.path)
}

/// The root of the v1 hierarchy that has `controller`.
pub fn find_v1_root(controller: &str) -> Option<Cgroup> {
    MOUNTS.iter().flatten().find(|root| root.has_v1_controller(controller)).cloned()
}

/// The root of the hierarchy in which systemd tracks processes.
pub fn get_systemd_root() -> Cgroup {
    find_v1_root("name=systemd")
        .unwrap_or(Cgroup { hierarchy: String::new(), path: "/sys/fs/cgroup".into() })
}

/// The process's cgroup in each mounted hierarchy.
pub fn read_cgroups(pid: Pid) -> io::Result<Vec<Cgroup>> {
    let mounts = MOUNTS.as_ref().map_err(|error| io::Error::other(error.as_str()))?;
    let file = format!("/proc/{pid}/cgroup");
    let listing = read_kernel_file(file.as_ref())
        .map_err(|error| io::Error::new(error.kind(), format!("{file}: {error}")))?;
    Ok(parse_cgroups(&listing, mounts))
}

/// Whether one of the cgroups of `process` is in or below one of `job`.
pub fn is_within(process: &[Cgroup], job: &[Cgroup]) -> bool {
    job.iter().any(|job| process.iter().any(|cgroup| job.contains(cgroup)))
}

/// A cgroup name can contain any byte but a newline, so `listing` may not be UTF-8.
fn parse_cgroups(listing: &[u8], mounts: &[Cgroup]) -> Vec<Cgroup> {
    let parse_line = |line: &[u8]| {
        let mut fields = line.splitn(3, |&byte| byte == b':').skip(1);
        let (hierarchy, path) = (fields.next()?, fields.next()?);
        let mount = mounts.iter().find(|mount| mount.hierarchy.as_bytes() == hierarchy)?;
        let path = Path::new(OsStr::from_bytes(path)).strip_prefix("/").ok()?;
        Some(mount.child(path))
    };
    listing.split(|&byte| byte == b'\n').filter_map(parse_line).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn create_mounts() -> [Cgroup; 2] {
        [("", "/cg/unified"), ("cpu,cpuacct", "/cg/cpu")]
            .map(|(hierarchy, path)| Cgroup { hierarchy: hierarchy.into(), path: path.into() })
    }

    #[test]
    fn unmounted_hierarchies_are_omitted() {
        let cgroups = parse_cgroups(b"4:cpu,cpuacct:/a:b\n3:misc:/\n0::/\n", &create_mounts());
        let paths: Vec<_> = cgroups.iter().map(|cgroup| cgroup.path.as_path()).collect();
        assert_eq!(paths, [Path::new("/cg/cpu/a:b"), Path::new("/cg/unified")]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_name_stays_below_its_parent(mut name: Vec<u8>) {
            name.retain(|&byte| byte != b'\n');
            let cgroups = parse_cgroups(&[b"0::/slot/x", name.as_slice(), b"\n"].concat(), &create_mounts());
            prop_assert_eq!(cgroups.len(), 1);
            prop_assert!(cgroups[0].path.starts_with("/cg/unified/slot"));
        }
    }
}
