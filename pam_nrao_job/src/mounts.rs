//! Mounts the job's private directories in a new mount namespace for the login.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use nix::sched::{CloneFlags, unshare};
use nrao_protocol::message::Mount;
use rustix::fs::{CWD, Mode, OFlags, fstat, open};
use rustix::mount::{MountPropagationFlags, MoveMountFlags, mount_bind, mount_change, move_mount};

/// The node's later mounts, such as `/run/user/UID` and automounted homes, still propagate to it.
pub fn create_namespace() -> io::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    // Without this the job's /tmp would propagate to the node's mount namespace.
    Ok(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

/// Must follow `create_namespace`.
pub fn attach_mounts(mounts: &[Mount]) -> io::Result<()> {
    for Mount { path, source, tree } in mounts {
        let tree = tree.as_ref().ok_or_else(|| {
            io::Error::other(format!("no descriptor received for {}", path.display()))
        })?;
        match source {
            None => move_mount(tree, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?,
            Some(source) => bind_mount(source, tree, path)?,
        }
    }
    Ok(())
}

/// The user may own a component of `source`, so its inode must equal that of `job_directory`.
fn bind_mount(source: &Path, job_directory: &OwnedFd, path: &Path) -> io::Result<()> {
    let source_directory =
        open(source, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let get_inode = |descriptor| fstat(descriptor).map(|stat| (stat.st_dev, stat.st_ino));
    if get_inode(&source_directory)? != get_inode(job_directory)? {
        return Err(io::Error::other(format!("the job's {} has been moved", path.display())));
    }
    Ok(mount_bind(format!("/proc/self/fd/{}", source_directory.as_raw_fd()), path)?)
}
