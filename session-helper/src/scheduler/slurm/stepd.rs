//! The few requests to slurmstepd that the helper makes, for every release since 20.11.
//! Integers are native-endian, with no framing.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use nix::sys::socket::{Shutdown, shutdown};
use nix::unistd::Pid;
use nrao_protocol::deadline::Deadline;
use nrao_protocol::descriptors;
use nrao_protocol::ids::Uid;
use nrao_protocol::stream::TimedStream;

use super::host::Host;
use crate::system::process::read_start_ticks;

/// slurmstepd rejects clients below its minimum version, and has no upper bound.
const ANY_VERSION: i32 = 0x7f00;
const REQUEST_STATE: i32 = 5;
const REQUEST_UID: i32 = 20;
const REQUEST_ADD_EXTERN_PID: i32 = 22;
const REQUEST_X11: i32 = 23;
const REQUEST_MOUNT_NAMESPACE: i32 = 26;
const REQUEST_NAMESPACES: i32 = 28;

/// The high byte of slurmstepd's protocol version.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Release(u32);

impl Release {
    pub const V20_11: Self = Self(36);
    const V25_11: Self = Self(44);
    pub const NEWEST_KNOWN: Self = Self(46);
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StepState {
    Starting,
    Running,
    Ending,
}

#[derive(Clone, Copy, Debug)]
pub struct Identity {
    pub release: Release,
    pub owner: Uid,
    pub state: StepState,
    /// The pid and start time of the slurmstepd, from the kernel.
    pub pid: Pid,
    pub start_ticks: u64,
}

pub struct Stepd {
    stream: TimedStream,
    pid: Pid,
    start_ticks: u64,
    /// The protocol version, the step's owner and its state, as far as they have arrived.
    handshake: Vec<u8>,
}

impl Stepd {
    /// Connects and sends the identity query, without waiting for the response.
    pub fn connect(host: &dyn Host, socket: &Path, deadline: Deadline) -> io::Result<Self> {
        let (stream, pid) = host.connect(socket, deadline)?;
        // By the time that the response is read, the pid may have been reused.
        let start_ticks = read_start_ticks(pid)?.ok_or(io::ErrorKind::NotFound)?;
        let mut stepd = Self { stream, pid, start_ticks, handshake: Vec::new() };
        stepd.send_words(&[ANY_VERSION, REQUEST_UID, REQUEST_STATE])?;
        Ok(stepd)
    }

    /// `connect` with no request to follow. slurmstepd delays its exit while a client can send one.
    pub fn connect_for_identity(host: &dyn Host, socket: &Path) -> io::Result<Self> {
        let stepd = Self::connect(host, socket, Deadline::after(Duration::ZERO))?;
        shutdown(stepd.as_fd().as_raw_fd(), Shutdown::Write)?;
        Ok(stepd)
    }

    /// Reads the response to `connect`. After a timeout it can be called again.
    pub fn read_identity(&mut self, deadline: Deadline) -> io::Result<Identity> {
        self.stream.deadline = deadline;
        let missing_bytes = 12 - self.handshake.len() as u64;
        (&mut self.stream).take(missing_bytes).read_to_end(&mut self.handshake)?;
        let ([version, owner, state], []) = self.handshake.as_chunks() else {
            return Err(io::ErrorKind::UnexpectedEof.into());
        };
        Ok(Identity {
            release: Release(u32::from_ne_bytes(*version) >> 8),
            owner: Uid(u32::from_ne_bytes(*owner)),
            state: StepState::from(i32::from_ne_bytes(*state)),
            pid: self.pid,
            start_ticks: self.start_ticks,
        })
    }

    /// `None` until the whole response has arrived.
    pub fn poll_identity(&mut self) -> io::Result<Option<Identity>> {
        match self.read_identity(Deadline::after(Duration::ZERO)) {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => Ok(None),
            result => result.map(Some),
        }
    }

    pub fn query_state(&mut self, deadline: Deadline) -> io::Result<StepState> {
        self.send_request(&[REQUEST_STATE], deadline).map(StepState::from)
    }

    /// Has an extern step track a process. True if it accepts, which does not prove a move.
    pub fn adopt(&mut self, pid: Pid, deadline: Deadline) -> io::Result<bool> {
        Ok(self.send_request(&[REQUEST_ADD_EXTERN_PID, pid.as_raw()], deadline)? == 0)
    }

    /// The display of Slurm's own X11 forwarding and its authority file, if the job has one.
    pub fn query_x11(&mut self, deadline: Deadline) -> io::Result<Option<(i32, String)>> {
        let display = self.send_request(&[REQUEST_X11], deadline)?;
        let length = usize::try_from(self.read_word()?).ok().filter(|&length| length <= 4096);
        let mut path = vec![0; length.ok_or(io::ErrorKind::InvalidData)?];
        self.stream.read_exact(&mut path)?;
        let path = String::from_utf8_lossy(&path).trim_end_matches('\0').into();
        Ok((display > 0).then_some((display, path)))
    }

    /// Each with its `CLONE_NEW*` flag.
    pub fn query_namespaces(
        &mut self,
        release: Release,
        deadline: Deadline,
    ) -> io::Result<Vec<(i32, OwnedFd)>> {
        // From 25.11 the older request gets no response for a job without a namespace.
        if release < Release::V25_11 {
            return match self.send_request(&[REQUEST_MOUNT_NAMESPACE], deadline)? {
                0 => Ok(Vec::new()),
                1.. => Ok(vec![(libc::CLONE_NEWNS, self.receive_descriptor()?)]),
                _ => Err(io::Error::other("the request failed; see slurmd's log")),
            };
        }
        let count = self.send_request(&[REQUEST_NAMESPACES], deadline)?;
        (0..count).map(|_| Ok((self.read_word()?, self.receive_descriptor()?))).collect()
    }

    fn receive_descriptor(&self) -> io::Result<OwnedFd> {
        descriptors::receive(&self.stream)?.pop().ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    fn send_request(&mut self, request: &[i32], deadline: Deadline) -> io::Result<i32> {
        self.stream.deadline = deadline;
        self.send_words(request)?;
        self.read_word()
    }

    fn read_word(&mut self) -> io::Result<i32> {
        let mut response = [0; 4];
        self.stream.read_exact(&mut response)?;
        Ok(i32::from_ne_bytes(response))
    }

    fn send_words(&mut self, words: &[i32]) -> io::Result<()> {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        self.stream.write_all(&bytes)
    }
}

impl AsFd for Stepd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

impl From<i32> for StepState {
    /// The numbers above 2 changed their meaning in 23.11, but all mean an end.
    fn from(number: i32) -> Self {
        match number {
            0 | 1 => Self::Starting,
            2 => Self::Running,
            _ => Self::Ending,
        }
    }
}

/// Whether an error means that slurmstepd has exited or is about to.
pub fn is_disconnected(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
    matches!(
        error.kind(),
        NotFound | ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof
    )
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::tests::get_recorded_value;
    use super::*;

    #[test]
    fn recorded_responses_of_26_05_are_parsed() {
        let deadline = Deadline::after(Duration::from_secs(9));
        let (client, server) = UnixStream::pair().unwrap();
        let mut daemon = TimedStream::new(server, deadline);
        let responses = ["handshake", "x11", "no namespace", "namespaces"].map(get_recorded_value);
        for word in responses.iter().flat_map(|response| response.split(' ')) {
            match u32::from_str_radix(word, 16) {
                _ if word == "fd" => descriptors::send(&daemon, &[daemon.as_fd()]).unwrap(),
                number => daemon.write_all(&number.unwrap().swap_bytes().to_ne_bytes()).unwrap(),
            }
        }
        let mut stepd = Stepd {
            stream: TimedStream::new(client, deadline),
            pid: Pid::this(),
            start_ticks: 0,
            handshake: Vec::new(),
        };
        let Identity { release, owner, state, .. } = stepd.read_identity(deadline).unwrap();
        assert_eq!((release, owner, state), (Release(45), Uid(1000), StepState::Running));
        assert_eq!(stepd.query_x11(deadline).unwrap(), None);
        assert!(stepd.query_namespaces(release, deadline).unwrap().is_empty());
        let namespaces = stepd.query_namespaces(release, deadline).unwrap();
        let flags: Vec<_> = namespaces.iter().map(|(flag, _)| *flag).collect();
        assert_eq!(flags, [libc::CLONE_NEWPID, libc::CLONE_NEWUSER, libc::CLONE_NEWNS]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn handshake_is_parsed_when_split_at_any_index(
            version: u32, owner: u32, state in 0..5_u32, index in 0..12_usize,
        ) {
            let (client, mut server) = UnixStream::pair().unwrap();
            let stream = TimedStream::new(client, Deadline::after(Duration::ZERO));
            let mut stepd = Stepd { stream, pid: Pid::this(), start_ticks: 0, handshake: Vec::new() };
            let handshake = [version, owner, state].map(u32::to_ne_bytes).concat();
            server.write_all(&handshake[..index]).unwrap();
            prop_assert!(stepd.poll_identity().unwrap().is_none());
            server.write_all(&handshake[index..]).unwrap();
            let identity = stepd.poll_identity().unwrap().unwrap();
            prop_assert_eq!((identity.owner.0, identity.state == StepState::Running), (owner, state == 2));
        }
    }
}
