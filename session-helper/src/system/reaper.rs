//! Removes a user's files from the configured directories after their last job.
//!
//! It runs with the user's fsuid and fsgid, so that no concurrent change to the tree can make it
//! remove what they could not have removed themselves.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::thread;
use std::time::{Duration, SystemTime};

use nix::unistd::{Uid, geteuid, setfsgid, setfsuid};
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, openat, statat, unlinkat};

use super::mounts::read_mount_id;
use crate::model::Account;

const OPEN_FLAGS: OFlags =
    OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
/// `st_ctime` comes from the coarse clock, which can lag `CLOCK_REALTIME` by a tick.
const CLOCK_LAG: Duration = Duration::from_millis(20);

/// Removes the user's files below `directory` that have not changed since `start_time`. Returns
/// their count, and the error that ended the traversal.
pub fn remove_user_files(
    account: &Account,
    directory: &Path,
    is_dry_run: bool,
    should_stop: &(dyn Fn() -> bool + Sync),
    start_time: SystemTime,
) -> (u64, io::Result<()>) {
    let mut reaper = Reaper {
        owner: account.uid.0,
        max_ctime: start_time - CLOCK_LAG,
        is_dry_run,
        should_stop,
        removed_count: 0,
        linked: BTreeSet::new(),
    };
    let reap_as_user = || {
        // These two calls change only this thread, which exits afterwards.
        setfsgid(account.gid.into());
        set_file_system_uid(account.uid.into())?;
        reaper.reap(directory)
    };
    let result = thread::scope(|scope| {
        let thread =
            thread::Builder::new().name("reaper".into()).spawn_scoped(scope, reap_as_user)?;
        thread.join().unwrap_or_else(|_| Err(io::Error::other("the thread panicked")))
    });
    (reaper.removed_count, result)
}

/// setfsuid(2) reports no error, but a second call returns the current value.
fn set_file_system_uid(uid: Uid) -> io::Result<()> {
    setfsuid(uid);
    (setfsuid(uid) == uid)
        .then_some(())
        .ok_or_else(|| io::Error::other(format!("setfsuid({uid}) failed")))
}

struct Reaper<'a> {
    owner: u32,
    /// Anything changed since may be a new job's.
    max_ctime: SystemTime,
    is_dry_run: bool,
    should_stop: &'a (dyn Fn() -> bool + Sync),
    removed_count: u64,
    /// Old files with remaining hard links. Removing one link updates `st_ctime` for the others.
    linked: BTreeSet<(u64, u64)>,
}

/// A directory on the current path. Only the deepest is open, so depth costs no descriptors.
struct Frame {
    name: CString,
    identity: (u64, u64),
    is_removable: bool,
    /// Not visited yet.
    children: Vec<CString>,
}

impl Reaper<'_> {
    fn reap(&mut self, top: &Path) -> io::Result<()> {
        // The admin's path may itself be a symlink.
        let mut directory =
            File::from(rustix::fs::open(top, OPEN_FLAGS - OFlags::NOFOLLOW, Mode::empty())?);
        let proc_self = File::open("/proc/thread-self")?;
        let (mount, metadata) =
            (self.read_mount_id(&proc_self, &directory)?, directory.metadata()?);
        let children = self.remove_files(&directory)?;
        let mut stack = vec![Frame {
            name: c"".into(),
            identity: get_identity(&metadata),
            is_removable: false,
            children,
        }];

        while let Some(frame) = stack.last_mut() {
            self.check_stop()?;
            if let Some(name) = frame.children.pop() {
                let Ok(child) =
                    openat(&directory, &name, OPEN_FLAGS, Mode::empty()).map(File::from)
                else {
                    continue;
                };
                let metadata = child.metadata()?;
                if self.read_mount_id(&proc_self, &child)? != mount {
                    continue;
                }
                let is_own = metadata.uid() == self.owner;
                if is_own && metadata.mode() & 0o700 != 0o700 && !self.is_dry_run {
                    let mode = Permissions::from_mode(metadata.mode() | 0o700);
                    let _ = std::fs::set_permissions(
                        format!("/proc/self/fd/{}", child.as_raw_fd()),
                        mode,
                    );
                }
                // The user could not remove anything from a directory that they cannot read.
                match self.remove_files(&child) {
                    Ok(children) => {
                        let is_removable =
                            is_own && self.is_old(metadata.ctime(), metadata.ctime_nsec());
                        stack.push(Frame {
                            name,
                            identity: get_identity(&metadata),
                            is_removable,
                            children,
                        });
                        directory = child;
                    }
                    Err(_) => self.check_stop()?,
                }
            } else if let (Some(done), Some(parent)) = (stack.pop(), stack.last()) {
                directory = openat(&directory, c"..", OPEN_FLAGS, Mode::empty())?.into();
                if get_identity(&directory.metadata()?) != parent.identity {
                    return Err(io::Error::other("a directory was moved during the traversal"));
                }
                if done.is_removable {
                    self.remove(&directory, &done.name, AtFlags::REMOVEDIR);
                }
            }
        }
        Ok(())
    }

    /// Returns the names of the subdirectories.
    fn remove_files(&mut self, directory: &File) -> io::Result<Vec<CString>> {
        let readable = openat(directory, c".", OPEN_FLAGS - OFlags::PATH, Mode::empty())?;
        let mut directories = Vec::new();
        for entry in Dir::new(readable)? {
            self.check_stop()?;
            let entry = entry?;
            let name = entry.file_name();
            if [c".", c".."].contains(&name) {
                continue;
            }
            let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
            let Ok(metadata) = statat(directory, name, flags) else { continue };
            if FileType::from_raw_mode(metadata.st_mode).is_dir() {
                directories.push(name.into());
            } else if metadata.st_uid == self.owner {
                let file = (metadata.st_dev, metadata.st_ino);
                if self.is_old(metadata.st_ctime, metadata.st_ctime_nsec as i64)
                    || self.linked.contains(&file)
                {
                    if metadata.st_nlink > 1 {
                        self.linked.insert(file);
                    } else {
                        self.linked.remove(&file);
                    }
                    self.remove(directory, name, AtFlags::empty());
                }
            }
        }
        Ok(directories)
    }

    fn remove(&mut self, directory: &File, name: &CStr, flags: AtFlags) {
        self.removed_count +=
            u64::from(self.is_dry_run || unlinkat(directory, name, flags).is_ok());
    }

    fn is_old(&self, seconds: i64, nanos: i64) -> bool {
        let changed =
            Duration::new(seconds.max(0).unsigned_abs(), u32::try_from(nanos).unwrap_or(0));
        SystemTime::UNIX_EPOCH + changed < self.max_ctime
    }

    /// Before Linux 5.14, only a process's own uid can read its `fdinfo`.
    fn read_mount_id(&self, proc_self: &File, directory: &File) -> io::Result<i32> {
        setfsuid(geteuid());
        let mount_id = read_mount_id(proc_self, directory);
        set_file_system_uid(self.owner.into()).and(mount_id)
    }

    fn check_stop(&self) -> io::Result<()> {
        if (self.should_stop)() { Err(io::Error::other("a new job has started")) } else { Ok(()) }
    }
}

fn get_identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use nix::unistd::{getgid, getuid};

    use super::*;

    fn reap_at(
        top: &Path,
        should_stop: &(dyn Fn() -> bool + Sync),
        start_time: SystemTime,
    ) -> (u64, io::Result<()>) {
        let (uid, gid) = (getuid().into(), getgid().as_raw());
        let account = Account { uid, gid, name: "a".into(), is_exempt: false, is_ordinary: true };
        remove_user_files(&account, top, false, should_stop, start_time)
    }

    fn reap(top: &Path, should_stop: &(dyn Fn() -> bool + Sync)) -> (u64, io::Result<()>) {
        reap_at(top, should_stop, SystemTime::now() + Duration::from_secs(99))
    }

    #[test]
    fn files_changed_after_start_time_are_kept() {
        let (top, start_time) = (tempfile::tempdir().unwrap(), SystemTime::now());
        fs::write(top.path().join("file"), "").unwrap();
        assert_eq!(reap_at(top.path(), &|| false, start_time - Duration::from_secs(1)).0, 0);
        assert_eq!(reap(top.path(), &|| false).0, 1);
    }

    #[test]
    fn concurrent_rename_or_symlink_does_not_escape_the_tree() {
        for call_index in 0..24 {
            for replace_with_symlink in [false, true] {
                let root = tempfile::tempdir().unwrap();
                let [top, outside] = ["top", "outside"].map(|name| root.path().join(name));
                for directory in
                    [top.join("a/b"), top.join("a/c"), outside.join("b"), outside.join("c")]
                {
                    fs::create_dir_all(&directory).unwrap();
                    fs::write(directory.join("file"), "").unwrap();
                }
                let call_count = AtomicU32::new(0);
                let modify_tree = || {
                    if call_count.fetch_add(1, Relaxed) == call_index {
                        let _ = fs::rename(top.join("a/b"), outside.join("moved-b"));
                        let _ = fs::rename(top.join("a/c"), outside.join("moved-c"));
                        if replace_with_symlink && fs::rename(top.join("a"), top.join("z")).is_ok()
                        {
                            std::os::unix::fs::symlink(&outside, top.join("a")).unwrap();
                        }
                    }
                    false
                };
                let _ = reap(&top, &modify_tree);
                assert!(call_count.load(Relaxed) > 0);
                assert!(
                    outside.join("b/file").exists() && outside.join("c/file").exists(),
                    "{call_index}"
                );
            }
        }
    }

    #[test]
    fn should_stop_is_checked_before_each_entry() {
        let top = tempfile::tempdir().unwrap();
        (0..50).for_each(|number| fs::write(top.path().join(number.to_string()), "").unwrap());
        let (removed_count, result) =
            reap(top.path(), &|| fs::read_dir(&top).unwrap().count() == 40);
        assert_eq!(
            (result.unwrap_err().to_string().as_str(), removed_count),
            ("a new job has started", 10)
        );
    }
}
