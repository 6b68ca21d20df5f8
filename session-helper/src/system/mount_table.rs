//! Compares the mounts of a job with the node's.

use std::io;
use std::path::{Path, PathBuf};

use procfs::process::MountInfo;

/// A job's namespace keeps stale mounts below these paths, and a login needs the current ones.
const NODE_ONLY_PATHS: [&str; 5] = ["/proc", "/sys", "/run/user", "/run/credentials", "/run/netns"];

pub struct MountTable(Vec<MountInfo>);

impl MountTable {
    /// Reads that of pid 1, as `ProtectSystem=` and similar options change the helper's own.
    pub fn read_node_table() -> io::Result<Self> {
        Ok(Self::parse(&fs_err::read("/proc/1/mountinfo")?))
    }

    /// A user can give a FUSE mount any name, which must not affect the parsing of other lines.
    pub fn parse(mountinfo: &[u8]) -> Self {
        Self(String::from_utf8_lossy(mountinfo).lines().flat_map(MountInfo::from_line).collect())
    }

    /// The mount points of all file systems but `types`.
    pub fn list_mount_points_except(self, types: &[&str]) -> Vec<PathBuf> {
        let mounts = self.0.into_iter().filter(|mount| !types.contains(&mount.fs_type.as_str()));
        mounts.map(|mount| mount.mount_point).collect()
    }

    /// The topmost mount points of root's mounts that `node` does not have.
    pub fn list_added(&self, node: &Self) -> Vec<PathBuf> {
        let automounted = self.0.iter().filter(|mount| mount.fs_type == "autofs");
        let excluded: Vec<&Path> = automounted
            .map(|mount| &*mount.mount_point)
            .chain(NODE_ONLY_PATHS.map(Path::new))
            .collect();
        let is_added = |mount: &&MountInfo| {
            let is_same = |other: &MountInfo| {
                (&other.mount_point, &other.majmin, &other.root)
                    == (&mount.mount_point, &mount.majmin, &mount.root)
            };
            mount.mount_point.parent().is_some()
                && self.is_mounted_by_root(mount.mnt_id)
                && !excluded.iter().any(|top| mount.mount_point.starts_with(top))
                && !node.0.iter().any(is_same)
        };
        let mut paths: Vec<_> =
            self.0.iter().filter(is_added).map(|mount| mount.mount_point.clone()).collect();
        paths.sort();
        paths.dedup_by(|later, earlier| later.starts_with(earlier));
        paths
    }

    pub fn is_mounted_by_root(&self, id: i32) -> bool {
        self.0.iter().find(|mount| mount.mnt_id == id).is_some_and(|mount| {
            let fuse_owner = mount.super_options.get("user_id").and_then(Option::as_deref);
            fuse_owner.is_none_or(|uid| uid == "0")
        })
    }

    /// The path in `node` of the directory that is mounted on `directory` in this table.
    pub fn find_source(&self, directory: &Path, node: &Self) -> Option<PathBuf> {
        let mount = self.0.iter().rfind(|mount| mount.mount_point == directory)?;
        (node.0.iter().filter(|other| other.majmin == mount.majmin)).find_map(|other| {
            Some(other.mount_point.join(Path::new(&mount.root).strip_prefix(&other.root).ok()?))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODE: &[u8] = b"1 0 8:1 / / rw - ext4 /dev/sda1 rw
2 1 0:20 / /dev/shm rw - tmpfs tmpfs rw
3 1 0:21 / /data rw - autofs auto.data rw
4 1 8:2 / /local rw - xfs /dev/sda2 rw
5 1 0:22 / /home/b/\xff rw - fuse x rw,user_id=1001
";
    const JOB: &[u8] = b"11 4 8:2 /7/.7/_tmp /tmp rw - xfs /dev/sda2 rw
12 11 0:30 / /tmp/nested rw - tmpfs tmpfs rw
13 2 0:31 / /dev/shm rw - tmpfs tmpfs rw
14 3 0:32 / /data/expired rw - nfs server:/x rw
15 1 0:33 / /run/user/1000 rw - tmpfs tmpfs rw
16 1 0:34 / /proc rw - proc proc rw
17 1 0:35 / /home/a/mnt rw - fuse.sshfs x rw,user_id=1000
";

    #[test]
    fn only_mounts_added_by_root_are_listed() {
        let (node, job) = (MountTable::parse(NODE), MountTable::parse(&[NODE, JOB].concat()));
        assert_eq!(job.list_added(&node), ["/dev/shm", "/tmp"].map(PathBuf::from));
        assert_eq!(job.find_source("/tmp".as_ref(), &node), Some("/local/7/.7/_tmp".into()));
        assert_eq!(job.find_source("/dev/shm".as_ref(), &node), None);
    }
}
