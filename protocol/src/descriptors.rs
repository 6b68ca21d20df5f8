//! Passes open descriptors over a stream, attached to a single byte.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::poll::PollFlags;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use crate::stream::TimedStream;

const CONTROL_BUFFER_BYTES: usize = rustix::cmsg_space!(ScmRights(64));

pub fn send(stream: &TimedStream, descriptors: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); CONTROL_BUFFER_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(io::Error::other("too many descriptors"));
    }
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    let attempt =
        || sendmsg(stream, &[IoSlice::new(&[0])], &mut control, flags).map_err(convert_errno);
    stream.retry_until_ready(PollFlags::POLLOUT, attempt).map(drop)
}

pub fn receive(stream: &TimedStream) -> io::Result<Vec<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); CONTROL_BUFFER_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let attempt = || {
        recvmsg(stream, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)
            .map_err(convert_errno)
    };
    stream.retry_until_ready(PollFlags::POLLIN, attempt)?;
    let rights = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
        _ => None,
    });
    Ok(rights.flatten().collect())
}

fn convert_errno(error: rustix::io::Errno) -> Errno {
    Errno::from_raw(error.raw_os_error())
}
