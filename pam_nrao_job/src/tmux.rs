//! Sets `TMUX_TMPDIR` to a directory per job, so that each job has its own tmux server.

use std::io;
use std::os::unix::fs::fchown;
use std::path::Path;

use nix::unistd::User;
use pam::module::PamHandle;
use rustix::fs::{Mode, OFlags, mkdir, open};
use rustix::io::Errno;

use crate::ffi;

/// `directory` is directly below `/run/user/UID`, so the user can replace only its last
/// component. tmux falls back to /tmp if it does not exist.
pub fn set_socket_directory(pam: &mut PamHandle, directory: &Path, user: &User) -> io::Result<()> {
    match mkdir(directory, Mode::RWXU) {
        Ok(()) => {
            let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let created = open(directory, flags, Mode::empty())?;
            fchown(created, Some(user.uid.as_raw()), Some(user.gid.as_raw()))?;
        }
        Err(Errno::EXIST) => {}
        Err(errno) => return Err(errno.into()),
    }
    ffi::putenv(pam, &format!("TMUX_TMPDIR={}", directory.display()));
    Ok(())
}
