//! Reads processes from `/proc`, and authenticates the node's daemons.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;
use nrao_protocol::ids::Uid;
use procfs::ProcError;
use procfs::process::Process;
use rustix::process::{PidfdFlags, pidfd_open, pidfd_send_signal};

use super::cgroup::membership::get_systemd_root;
use super::events::is_readable;
use super::files::ignore_not_found;
use super::interfaces::Environment;

pub fn list_pids() -> impl Iterator<Item = Pid> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw)
}

/// The executable of a process, even if an upgrade has replaced it.
pub fn read_program(pid: Pid) -> Option<PathBuf> {
    let link = std::fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    let path = link.to_str()?;
    Some(path.strip_suffix(" (deleted)").unwrap_or(path).into())
}

pub fn is_sshd(program: &Path) -> bool {
    program.ends_with("sshd") || program.ends_with("sshd-session")
}

/// Whether root started the process from a file called `name`. A user can choose a process's name
/// and arguments, but not its real uid; with a set-uid program they cannot choose the file.
pub fn is_root_daemon(pid: Pid, name: &str) -> bool {
    // Debian installs Slurm's daemons with this suffix, behind symlinks.
    read_program(pid)
        .is_some_and(|file| file.ends_with(name) || file.ends_with(format!("{name}-wlm")))
        && read_real_uid(pid) == Some(Uid::ROOT)
}

/// The root daemon `name` in the cgroup of the system service `unit`, or up to three levels below.
pub fn find_service_daemon(unit: &str, name: &str) -> Option<Pid> {
    let service = get_systemd_root().child("system.slice").child(unit);
    // Deeper cgroups are created by jobs.
    let max_depth = service.path.iter().count() + 3;
    (service.walk().take_while(|cgroup| cgroup.path.iter().count() <= max_depth))
        .flat_map(|cgroup| cgroup.list_processes().unwrap_or_default())
        .find(|&pid| is_root_daemon(pid, name))
}

/// A process handle that is safe against pid reuse from Linux 5.3, and a plain pid before.
pub struct PidFd {
    pub pid: Pid,
    pidfd: Option<OwnedFd>,
}

impl PidFd {
    pub fn open(pid: Pid) -> Option<Self> {
        match pidfd_open(rustix::process::Pid::from_raw(pid.as_raw())?, PidfdFlags::empty()) {
            Ok(pidfd) => Some(Self { pid, pidfd: Some(pidfd) }),
            Err(rustix::io::Errno::SRCH) => None,
            Err(_) => Some(Self { pid, pidfd: None }),
        }
    }

    /// Readable once the process has exited.
    pub fn into_exit_descriptor(self) -> Option<OwnedFd> {
        self.pidfd
    }

    /// Returns whether the signal was sent.
    pub fn kill(&self) -> bool {
        match &self.pidfd {
            Some(pidfd) => pidfd_send_signal(pidfd, rustix::process::Signal::KILL).is_ok(),
            None => nix::sys::signal::kill(self.pid, nix::sys::signal::SIGKILL).is_ok(),
        }
    }
}

/// From Linux 5.3 this is true for a zombie too.
pub fn has_exited(pid: Pid) -> bool {
    PidFd::open(pid).is_none_or(|open| open.pidfd.is_some_and(|exit| is_readable(exit.as_fd())))
}

pub fn is_alive(pid: Pid) -> bool {
    nix::sys::signal::kill(pid, None).is_ok()
}

pub fn read_real_uid(pid: Pid) -> Option<Uid> {
    read_status_field(pid, "\nUid:")
}

/// The anonymous and shared memory that the process has mapped, in KiB.
pub fn read_private_memory(pid: Pid) -> u64 {
    ["\nRssAnon:", "\nRssShmem:"]
        .iter()
        .filter_map(|label| read_status_field::<u64>(pid, label))
        .sum()
}

/// A single number such as `loginuid` or `oom_score_adj`.
pub fn read_number(pid: Pid, file: &str) -> Option<i64> {
    std::fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?.trim().parse().ok()
}

/// The environment of a process of `owner`, if it has one of `names`. The read can block.
pub fn read_environment(pid: Pid, owner: Uid, names: &[&str]) -> Option<Environment> {
    // The directory is opened before the uid check, so a reused pid cannot pass for the owner's.
    let process = Process::new(pid.as_raw()).ok().filter(|_| read_real_uid(pid) == Some(owner))?;
    process.environ().ok().filter(|all| names.iter().any(|name| all.contains_key(OsStr::new(name))))
}

/// The targets of the process's descriptors. A socket is `socket:[INODE]`.
pub fn list_open_files(pid: Pid) -> impl Iterator<Item = String> {
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    descriptors.filter_map(|entry| entry.path().read_link().ok()?.into_string().ok())
}

/// The paths of the node's Unix sockets, by `socket:[INODE]`.
pub fn read_socket_paths() -> BTreeMap<String, String> {
    let table = std::fs::read("/proc/net/unix").unwrap_or_default();
    let parse_line = |line: &str| {
        let mut fields = line.split_whitespace().skip(6);
        Some((format!("socket:[{}]", fields.next()?), fields.next()?.into()))
    };
    String::from_utf8_lossy(&table).lines().filter_map(parse_line).collect()
}

pub fn read_parent_pid(pid: Pid) -> Option<Pid> {
    read_status_field(pid, "\nPPid:").filter(|&parent| parent > 0).map(Pid::from_raw)
}

/// A process can make a read of its `stat` block, but not of its `status`. The `Name:` field can
/// contain any byte but a newline.
fn read_status_field<T: std::str::FromStr>(pid: Pid, label: &str) -> Option<T> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.split(label).nth(1)?.split_whitespace().next()?.parse().ok()
}

/// The children of a process's main thread, oldest first. One can be missed while another exits.
pub fn read_children(pid: Pid) -> io::Result<Vec<Pid>> {
    let list =
        ignore_not_found(fs_err::read_to_string(format!("/proc/{pid}/task/{pid}/children")))?;
    Ok(list
        .unwrap_or_default()
        .split_whitespace()
        .flat_map(str::parse)
        .map(Pid::from_raw)
        .collect())
}

/// When the process started, in clock ticks since boot. `None` if there is no such process.
pub fn read_start_ticks(pid: Pid) -> io::Result<Option<u64>> {
    match Process::new(pid.as_raw()).and_then(|process| process.stat()) {
        Ok(stat) => Ok(Some(stat.starttime)),
        Err(ProcError::NotFound(_)) => Ok(None),
        Err(_) if !is_alive(pid) => Ok(None),
        Err(error) => Err(io::Error::other(error)),
    }
}

pub fn get_age(start_ticks: u64) -> Duration {
    let uptime = clock_gettime(ClockId::CLOCK_BOOTTIME).map_or_default(Duration::from);
    uptime.saturating_sub(Duration::from_millis(start_ticks * 1000 / procfs::ticks_per_second()))
}

#[cfg(test)]
mod tests {
    use std::ffi::CString;

    use nix::unistd::{getppid, gettid, getuid};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn process_name_cannot_spoof_a_status_field(name in prop::string::bytes_regex("(\n|Uid:\t7|PPid:\t7|(?-u:\\xff)){1,4}").unwrap()) {
            // `PR_SET_NAME` changes only this thread.
            nix::sys::prctl::set_name(&CString::new(name).unwrap()).unwrap();
            prop_assert_eq!(read_real_uid(gettid()), Some(getuid().into()));
            prop_assert_eq!(read_parent_pid(gettid()).unwrap_or(Pid::from_raw(0)), getppid());
        }
    }
}
