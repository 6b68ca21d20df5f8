//! A Unix stream on which every operation, connecting included, ends at one deadline.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr, sockopt};
use nix::sys::time::{TimeVal, TimeValLike};

use crate::deadline::Deadline;

#[derive(Debug)]
pub struct TimedStream {
    socket: OwnedFd,
    pub deadline: Deadline,
}

impl TimedStream {
    pub fn new(socket: impl Into<OwnedFd>, deadline: Deadline) -> Self {
        Self { socket: socket.into(), deadline }
    }

    /// Connects to a socket, and fails unless its listener runs as root.
    pub fn connect_to_root(path: &Path, deadline: Deadline) -> io::Result<Self> {
        let address = UnixAddr::new(path)?;
        let socket =
            socket::socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
        loop {
            // connect blocks while the listener's backlog is full, for as long as the send timeout
            // allows. A timeout of zero would mean for ever.
            let micros = i64::try_from(deadline.remaining().as_micros()).unwrap_or(0).max(1);
            socket::setsockopt(&socket, sockopt::SendTimeout, &TimeVal::microseconds(micros))?;
            match socket::connect(socket.as_raw_fd(), &address) {
                Ok(()) => break,
                Err(Errno::EINTR) => {}
                Err(Errno::EAGAIN) => return Err(create_timeout_error()),
                Err(errno) => return Err(errno.into()),
            }
        }
        let stream = Self::new(socket, deadline);
        match stream.get_peer_credentials()?.uid() {
            0 => Ok(stream),
            uid => Err(io::Error::other(format!("the listener is uid {uid}, not root"))),
        }
    }

    /// `SO_PEERCRED`.
    pub fn get_peer_credentials(&self) -> io::Result<socket::UnixCredentials> {
        Ok(socket::getsockopt(&self.socket, sockopt::PeerCredentials)?)
    }

    pub fn is_peer_closed(&self) -> bool {
        // With no event requested, poll reports only a hang-up or an error.
        poll(&mut [PollFd::new(self.as_fd(), PollFlags::empty())], PollTimeout::ZERO) != Ok(0)
    }

    /// Repeats a non-blocking call on the socket until it succeeds, fails or the deadline expires.
    pub fn retry_until_ready<T>(
        &self,
        event: PollFlags,
        mut attempt: impl FnMut() -> nix::Result<T>,
    ) -> io::Result<T> {
        loop {
            match attempt() {
                Err(Errno::EAGAIN | Errno::EINTR) => {}
                result => return Ok(result?),
            }
            if self.deadline.is_expired() {
                return Err(create_timeout_error());
            }
            let millis = u16::try_from(self.deadline.remaining().as_millis() + 1);
            match poll(&mut [PollFd::new(self.as_fd(), event)], millis.unwrap_or(u16::MAX)) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }
}

fn create_timeout_error() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "timed out waiting for the peer")
}

impl AsFd for TimedStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Read for TimedStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let socket = self.socket.as_raw_fd();
        self.retry_until_ready(PollFlags::POLLIN, || {
            socket::recv(socket, buffer, MsgFlags::MSG_DONTWAIT)
        })
    }
}

impl Write for TimedStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // A SIGPIPE would kill the program that loaded the module.
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        self.retry_until_ready(PollFlags::POLLOUT, || {
            socket::send(self.socket.as_raw_fd(), bytes, flags)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    use super::*;

    fn create_pair() -> (TimedStream, UnixStream) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        (TimedStream::new(ours, Deadline::after(Duration::from_millis(20))), theirs)
    }

    #[test]
    fn silent_peer_times_out() {
        let (mut ours, _theirs) = create_pair();
        assert_eq!(ours.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::TimedOut);
    }

    #[test]
    fn peer_that_never_reads_times_out() {
        let (mut ours, _theirs) = create_pair();
        let error = ours.write_all(&vec![0; 16 << 20]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    }

    #[test]
    fn full_backlog_times_out() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        let listener = std::os::unix::net::UnixListener::bind(&path).unwrap();
        socket::listen(&listener, socket::Backlog::new(0).unwrap()).unwrap();
        let _queued = UnixStream::connect(&path).unwrap();
        let error = TimedStream::connect_to_root(&path, Deadline::after(Duration::ZERO));
        assert_eq!(error.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }

    #[test]
    fn closed_peer_is_detected() {
        let (ours, mut theirs) = create_pair();
        theirs.write_all(b"unread").unwrap();
        assert!(!ours.is_peer_closed());
        drop(theirs);
        assert!(ours.is_peer_closed());
    }
}
