//! One cgroup, v1 or v2: its path in the hierarchy and its interface files.

pub mod limits;
pub mod membership;
pub mod memory;
mod processes;
pub(super) mod v1;
pub mod warm_up;

use std::collections::VecDeque;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use nrao_protocol::ids::Uid;
use serde::{Deserialize, Serialize};

use super::SystemError;
use super::files::{ignore_not_found, read_kernel_file, write_existing};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cgroup {
    /// As `/proc/PID/cgroup` names it: `cpu,cpuacct`, `name=systemd`, or empty for v2.
    pub hierarchy: String,
    #[serde(rename = "folder")]
    pub path: PathBuf,
}

/// A cgroup with its inode number, which distinguishes it from a later cgroup at the same path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PinnedCgroup {
    #[serde(flatten)]
    pub cgroup: Cgroup,
    pub inode: u64,
}

impl PinnedCgroup {
    pub fn get_if_unchanged(&self) -> Option<&Cgroup> {
        self.cgroup.pin().is_ok_and(|current| current == *self).then_some(&self.cgroup)
    }
}

impl fmt::Display for Cgroup {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.path.display().fmt(f)
    }
}

impl Cgroup {
    pub fn is_v2(&self) -> bool {
        self.hierarchy.is_empty()
    }

    pub fn has_v1_controller(&self, controller: &str) -> bool {
        self.hierarchy.split(',').any(|name| name == controller)
    }

    fn with_path(&self, path: impl Into<PathBuf>) -> Self {
        Self { hierarchy: self.hierarchy.clone(), path: path.into() }
    }

    pub fn child(&self, path: impl AsRef<Path>) -> Self {
        self.with_path(self.path.join(path))
    }

    pub fn parent(&self) -> Self {
        self.with_path(self.path.parent().unwrap_or(&self.path))
    }

    pub fn get_root(&self) -> Self {
        self.with_path(membership::get_mount_point(&self.hierarchy).unwrap_or(&self.path))
    }

    /// The path from the hierarchy's root.
    pub fn get_relative_path(&self) -> &Path {
        self.path.strip_prefix(self.get_root().path).unwrap_or(&self.path)
    }

    pub fn get_name(&self) -> &str {
        self.path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    pub fn exists(&self) -> bool {
        self.path.is_dir()
    }

    pub fn read_owner(&self) -> Option<Uid> {
        Some(Uid(self.path.metadata().ok()?.uid()))
    }

    /// Whether `other` is this cgroup or a descendant.
    pub fn contains(&self, other: &Self) -> bool {
        self.hierarchy == other.hierarchy && other.path.starts_with(&self.path)
    }

    pub fn pin(&self) -> io::Result<PinnedCgroup> {
        Ok(PinnedCgroup { cgroup: self.clone(), inode: fs_err::metadata(&self.path)?.ino() })
    }

    /// `None` if the cgroup has no such file, or does not exist.
    pub fn read(&self, file: &str) -> io::Result<Option<String>> {
        let bytes = ignore_not_found(read_kernel_file(&self.path.join(file)))
            .map_err(|error| io::Error::new(error.kind(), format!("{self}/{file}: {error}")))?;
        Ok(bytes.map(|bytes| String::from_utf8_lossy(&bytes).trim_end().into()))
    }

    pub fn write(&self, file: &str, value: &str) -> io::Result<()> {
        write_existing(&self.path.join(file), value)
    }

    /// Creates the cgroup unless it exists, so that processes can be attached to it.
    pub fn create(&self) -> io::Result<()> {
        match fs_err::create_dir(&self.path) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => v1::inherit_cpuset(self),
        }
    }

    /// Fails unless root owns the cgroup: in a delegated parent, a user can create it first.
    pub fn create_as_root(&self) -> super::Result<()> {
        self.create()?;
        match self.read_owner() {
            Some(Uid::ROOT) => Ok(()),
            _ => Err(SystemError::NotOwnedByRoot(self.clone())),
        }
    }

    /// Removes an unpopulated cgroup and its descendants.
    pub fn remove(&self) -> io::Result<()> {
        let tree: Vec<_> = self.walk().collect();
        tree.iter().rev().try_for_each(|c| ignore_not_found(fs_err::remove_dir(&c.path)).map(drop))
    }

    pub fn list_children(&self) -> io::Result<Vec<Self>> {
        let mut children = Vec::new();
        for entry in ignore_not_found(fs_err::read_dir(&self.path))?.into_iter().flatten() {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                children.push(self.with_path(entry.path()));
            }
        }
        Ok(children)
    }

    /// This cgroup and its descendants, breadth first. A cgroup's children are listed only after it
    /// was yielded. Errors are skipped, so that a user's unreadable cgroup hides no other.
    pub fn walk(&self) -> impl Iterator<Item = Self> + use<> {
        let (mut queue, mut current) = (VecDeque::from([self.clone()]), None::<Self>);
        std::iter::from_fn(move || {
            queue.extend(current.iter().flat_map(Self::list_children).flatten());
            current = queue.pop_front();
            current.clone()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn path_with_common_prefix_is_not_contained() {
        let job = Cgroup { hierarchy: String::new(), path: "/cg/job_1".into() };
        assert!(job.contains(&job.child("step_0/user")));
        assert!(!job.contains(&job.parent().child("job_10")));
        assert!(!job.contains(&Cgroup { hierarchy: "memory".into(), ..job.clone() }));
    }

    #[test]
    fn pinned_cgroup_does_not_match_recreated_directory() {
        let root = tempfile::tempdir().unwrap();
        let cgroup = Cgroup { hierarchy: String::new(), path: root.path().join("slot") };
        cgroup.create().unwrap();
        let pinned = cgroup.pin().unwrap();
        assert_eq!(pinned.get_if_unchanged(), Some(&cgroup));
        std::fs::rename(&cgroup.path, root.path().join("old")).unwrap();
        cgroup.create().unwrap();
        assert_eq!(pinned.get_if_unchanged(), None);
    }
}
