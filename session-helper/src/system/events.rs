//! Waits for several event sources through one epoll descriptor.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::inotify::{InitFlags, Inotify, InotifyEvent};

pub fn is_readable(descriptor: BorrowedFd) -> bool {
    wait_readable(descriptor, Duration::ZERO)
}

fn wait_readable(descriptor: BorrowedFd, timeout: Duration) -> bool {
    let millis = u16::try_from(timeout.as_micros().div_ceil(1000)).unwrap_or(u16::MAX);
    poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], millis) == Ok(1)
}

/// Readable while a watched directory has changed, an added descriptor is readable, or `wake` was
/// called.
pub struct Events {
    pub inotify: Inotify,
    waker: EventFd,
    epoll: Epoll,
}

impl Events {
    pub fn new() -> io::Result<Self> {
        let events = Self {
            inotify: Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?,
            waker: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
        };
        events.add(&events.inotify)?;
        events.add(&events.waker)?;
        Ok(events)
    }

    /// `descriptor` stays registered until it is closed.
    pub fn add(&self, descriptor: impl AsFd) -> io::Result<()> {
        Ok(self.epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0))?)
    }

    pub fn wake(&self) {
        // This fails only when the counter is full, and then it is readable already.
        let _ = self.waker.write(1);
    }

    /// Returns whether an event is pending, after at most `timeout`. Can return false early.
    pub fn wait(&self, timeout: Duration) -> bool {
        wait_readable(self.as_fd(), timeout)
    }

    pub fn is_pending(&self) -> bool {
        is_readable(self.as_fd())
    }

    /// Clears `wake` and returns the inotify events.
    pub fn take(&self) -> io::Result<Vec<InotifyEvent>> {
        let _ = self.waker.read();
        let mut changes = Vec::new();
        // Events beyond this bound keep the descriptor readable for the next call.
        while changes.len() < 4096 {
            match self.inotify.read_events() {
                Ok(batch) => changes.extend(batch),
                Err(Errno::EAGAIN) => break,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(changes)
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}
