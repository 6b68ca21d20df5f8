//! The listening sockets that systemd passes in.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixListener;

/// Call once only. Empty if systemd passed no socket.
pub fn take_listeners() -> io::Result<Vec<UnixListener>> {
    // SAFETY: systemd gave this process these descriptors, and nothing else in it takes them.
    let take = |descriptor| unsafe { UnixListener::from_raw_fd(descriptor) };
    Ok(sd_notify::listen_fds()?.map(take).collect())
}
