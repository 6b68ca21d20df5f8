//! Copies a job's private mounts, such as `/tmp`.
//!
//! A login gets these copies in a namespace of its own and never joins the job's. sshd runs on as
//! root after it is attached, and must not see an `/etc` that the job could have replaced.

use std::fs::{File, Permissions};
use std::io::Read;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::{io, thread};

use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::Pid;
use nrao_protocol::ids::Uid;
use nrao_protocol::message::Mount;
use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::io::Errno;
use rustix::mount::{OpenTreeFlags, open_tree};

use super::mount_table::MountTable;

/// The process's mount namespace, if it has one that only root can have changed.
pub fn open_private_namespace(pid: Pid) -> io::Result<Option<OwnedFd>> {
    let namespace = fs_err::File::open(format!("/proc/{pid}/ns/mnt"))?.into_file();
    // In a user namespace a job can mount what it likes. No process can leave one, so this
    // check also holds for the time of the open above.
    let is_shared_with_init = |kind: &str| -> io::Result<bool> {
        let stat = |process: &str| fs_err::metadata(format!("/proc/{process}/ns/{kind}"));
        Ok(stat(&pid.to_string())?.ino() == stat("1")?.ino())
    };
    Ok((!is_shared_with_init("mnt")? && is_shared_with_init("user")?).then(|| namespace.into()))
}

/// The mount points in `namespace` that the node does not have.
pub fn list_added_mounts(namespace: &OwnedFd) -> io::Result<Vec<PathBuf>> {
    Ok(run_in_namespace(namespace, read_mount_table)?.list_added(&MountTable::read_node_table()?))
}

/// Copies each of `directories` that differs between `namespace` and the node. `Mount::tree` is
/// `None` for one that cannot be passed to a login.
pub fn copy_private(
    namespace: &OwnedFd,
    directories: &[impl AsRef<Path>],
) -> io::Result<Vec<Mount>> {
    let (node, mut node_identities) = (MountTable::read_node_table()?, Vec::new());
    for directory in directories.iter().map(AsRef::as_ref) {
        // A symlink on the node resolves to another of `directories`, or is not private.
        if let Ok(opened) = open_without_symlinks("/", directory) {
            node_identities.push((directory, read_identity(&opened)?));
        }
    }
    run_in_namespace(namespace, |proc_directory| {
        let opened = node_identities.iter().filter_map(|&(directory, node_identity)| {
            Some((directory, node_identity, open_without_symlinks("/", directory).ok()?))
        });
        let (opened, table): (Vec<_>, _) = (opened.collect(), read_mount_table(proc_directory)?);
        let mut mounts = Vec::new();
        for (directory, node_identity, opened) in opened {
            let mut mount = Mount { path: directory.into(), source: None, tree: None };
            // The user can mount FUSE on their own directory, and forge attributes or block.
            if table.is_mounted_by_root(read_mount_id(proc_directory, &opened)?) {
                if read_identity(&opened)? == node_identity {
                    continue;
                }
                mount.tree = clone_tree(&opened)?;
                if mount.tree.is_none() {
                    mount.source = table.find_source(directory, &node);
                    mount.tree = mount.source.as_ref().map(|_| opened.into());
                }
            }
            mounts.push(mount);
        }
        Ok(mounts)
    })
}

fn read_mount_table(process: &File) -> io::Result<MountTable> {
    read_relative(process, "mountinfo").map(|bytes| MountTable::parse(&bytes))
}

/// `st_dev` does not distinguish a bind mount from the directory that it covers. `process` is the
/// caller's directory in `/proc`.
pub(super) fn read_mount_id(process: &File, opened: &File) -> io::Result<i32> {
    let info = read_relative(process, &format!("fdinfo/{}", opened.as_raw_fd()))?;
    let parse_id = |line: &str| line.strip_prefix("mnt_id:")?.trim().parse().ok();
    let id = String::from_utf8_lossy(&info).lines().find_map(parse_id);
    id.ok_or_else(|| io::Error::other("fdinfo has no mnt_id field"))
}

fn read_relative(directory: &File, name: &str) -> io::Result<Vec<u8>> {
    let (flags, mut bytes) = (OFlags::RDONLY | OFlags::CLOEXEC, Vec::new());
    File::from(openat(directory, name, flags, Mode::empty())?).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Runs `work` on a temporary thread that has joined `namespace`. Its argument is the thread's
/// directory in `/proc`, which the job's own `/proc` may lack.
fn run_in_namespace<T: Send>(
    namespace: &OwnedFd,
    work: impl FnOnce(&File) -> io::Result<T> + Send,
) -> io::Result<T> {
    let enter = || {
        let proc_directory = File::open("/proc/thread-self")?;
        unshare(CloneFlags::CLONE_FS)?;
        setns(namespace, CloneFlags::CLONE_NEWNS)?;
        work(&proc_directory)
    };
    let result = thread::scope(|scope| {
        let thread = thread::Builder::new().name("mount-copy".into()).spawn_scoped(scope, enter)?;
        thread.join().unwrap_or_else(|_| Err(io::Error::other("the thread panicked")))
    });
    result.map_err(|error| io::Error::other(format!("failed to copy the job's mounts: {error}")))
}

fn read_identity(directory: &File) -> io::Result<(u64, u64)> {
    directory.metadata().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// Makes a copied `/tmp` as safe for root as the node's own, where the kernel follows no user's
/// symlink. A directory of `user` is chowned to root; with `origin`, only if it is `mount.path`
/// below `origin`. Returns whether the mount may be used.
pub fn secure_like_tmp(mount: &Mount, origin: Option<&str>, user: Uid) -> io::Result<bool> {
    let Some(tree) = &mount.tree else { return Ok(true) };
    let path = format!("/proc/self/fd/{}", tree.as_raw_fd());
    let metadata = fs_err::metadata(&path)?;
    if metadata.uid() == 0 {
        // A directory that users cannot write to contains no symlink of theirs.
        return Ok(metadata.mode() & 0o1777 == 0o1777
            || (origin.is_none() && metadata.mode() & 0o022 == 0));
    }
    let is_expected = |origin: &str| {
        let expected = open_without_symlinks(origin, &mount.path).and_then(|e| read_identity(&e));
        expected.is_ok_and(|expected| expected == (metadata.dev(), metadata.ino()))
    };
    if metadata.uid() != user.0 || !origin.is_none_or(is_expected) {
        return Ok(false);
    }
    // The job keeps its access throughout, and cannot undo the second chmod.
    let set_tmp_mode = || fs_err::set_permissions(&path, Permissions::from_mode(0o1777));
    set_tmp_mode()?;
    std::os::unix::fs::chown(&path, Some(0), Some(0))?;
    set_tmp_mode().map(|()| true)
}

/// Follows `base` if it is a symlink, but no symlink in `path`.
fn open_without_symlinks(base: &str, path: &Path) -> io::Result<File> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let mut directory = openat(CWD, base, flags, Mode::empty())?;
    for component in path.components().filter(|component| *component != Component::RootDir) {
        directory =
            openat(&directory, component.as_os_str(), flags | OFlags::NOFOLLOW, Mode::empty())?;
    }
    Ok(directory.into())
}

/// `None` where the kernel lacks open_tree(2), or an old systemd's seccomp filter denies it.
fn clone_tree(directory: &File) -> io::Result<Option<OwnedFd>> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let flags = flags | OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE;
    match open_tree(directory, "", flags) {
        Err(Errno::NOSYS | Errno::PERM) => Ok(None),
        result => Ok(Some(result?)),
    }
}
