//! The commands, files, accounts and processes of this machine.

pub mod accounts;
pub mod command;
pub mod files;
pub mod logind;
pub mod process;
pub mod sshd;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use nrao_protocol::deadline::Deadline;
use nrao_protocol::paths::{AUDIT_FLAG, RootDirectory};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The context of a command. `root` applies only to the paths that are passed to `resolve`, so it is
/// no sandbox: NSS, programs on `PATH` such as systemctl and busctl, login.defs, and the parts of
/// /proc that are read directly are always those of the real host.
#[derive(Clone, Default)]
pub struct Host {
    pub root: RootDirectory,
}

impl Host {
    /// For tests. Whoever controls `directory` controls which programs run, so a sudo rule for this
    /// program would give away root. That is impossible where only one uid exists.
    pub fn with_root_directory(directory: PathBuf) -> Result<Self> {
        ensure!(
            maps_single_uid(&fs_err::read_to_string("/proc/self/uid_map")?),
            "--root-directory works only in a user namespace that maps a single uid"
        );
        Ok(Self { root: RootDirectory::new(directory) })
    }

    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.resolve(path)
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.resolve(path).exists()
    }

    /// The sorted paths in a directory. Empty if it cannot be read.
    pub fn list_directory(&self, path: &str) -> Vec<PathBuf> {
        let entries = std::fs::read_dir(self.resolve(path)).into_iter().flatten().flatten();
        let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
        paths.sort();
        paths
    }

    /// The `*.conf` files of a drop-in directory.
    pub fn list_drop_ins(&self, path: &str) -> Vec<PathBuf> {
        let is_drop_in = |name: &str| name.ends_with(".conf") && !name.starts_with('.');
        let mut paths = self.list_directory(path);
        paths.retain(|path| is_drop_in(&path.file_name().unwrap_or_default().to_string_lossy()));
        paths
    }

    pub fn is_audit(&self) -> bool {
        self.exists(AUDIT_FLAG)
    }

    /// False in an image that is being built.
    pub fn is_systemd_running(&self) -> bool {
        self.exists("/run/systemd/system")
    }
}

fn maps_single_uid(uid_map: &str) -> bool {
    matches!(uid_map.split_whitespace().collect::<Vec<_>>()[..], [_, _, "1"])
}

/// Returns false if `condition` is still false after `timeout`.
pub fn wait_until(timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Deadline::after(timeout);
    while !condition() {
        if deadline.is_expired() {
            return false;
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn namespace_with_several_uids_is_detected() {
        assert!(maps_single_uid("         0       1000          1\n"));
        for uid_map in ["0 0 4294967295\n", "0 100000 65536\n", "0 1000 1\n1 100000 1\n", ""] {
            assert!(!maps_single_uid(uid_map), "{uid_map}");
        }
    }
}
