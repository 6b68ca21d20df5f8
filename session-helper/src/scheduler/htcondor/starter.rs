//! The daemon that runs one job, and what the kernel reports about it.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::Pid;
use nrao_protocol::ids::Uid;
use procfs::process::Process;

use crate::model::JobKey;
use crate::system::process::{self, is_root_daemon, read_program};

/// With its start time, a pid names one process for as long as the node is up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Starter {
    pub pid: Pid,
    start_ticks: u64,
}

impl Starter {
    /// The starter that a child of the startd is, or may be about to become.
    pub fn from_pid(pid: Pid) -> io::Result<Option<Self>> {
        if !["condor_starter", "condor_startd"].iter().any(|name| is_root_daemon(pid, name)) {
            return Ok(None);
        }
        Ok(process::read_start_ticks(pid)?.map(|start_ticks| Self { pid, start_ticks }))
    }

    pub fn to_key(self) -> JobKey {
        JobKey(format!("{}-{}", self.pid, self.start_ticks))
    }

    pub fn from_key(key: &JobKey) -> Option<Self> {
        let (pid, ticks) = key.0.split_once('-')?;
        Some(Self { pid: Pid::from_raw(pid.parse().ok()?), start_ticks: ticks.parse().ok()? })
    }

    /// An exiting process loses `/proc/PID/exe` at once, however late its parent reaps it.
    pub fn is_alive(self) -> io::Result<bool> {
        Ok(process::read_start_ticks(self.pid)? == Some(self.start_ticks)
            && read_program(self.pid).is_some())
    }

    pub fn get_age(self) -> Duration {
        process::get_age(self.start_ticks)
    }

    pub fn read_scratch_directory(self) -> Option<PathBuf> {
        let directory = std::fs::read_link(format!("/proc/{}/cwd", self.pid)).ok()?;
        find_job_directory(&directory, self.pid).is_some().then_some(directory)
    }

    /// The user that HTCondor runs the job as. Can block on the directory's file system.
    pub fn read_scratch_owner(self, scratch_directory: &Path) -> Option<Uid> {
        let owner = Uid(std::fs::metadata(format!("/proc/{}/cwd", self.pid)).ok()?.uid());
        // The starter leaves the directory when the job has ended.
        (self.read_scratch_directory()? == scratch_directory).then_some(owner)
    }

    /// Such as `slot1_1`.
    pub fn read_slot_name(self) -> Option<String> {
        parse_slot_name(&Process::new(self.pid.as_raw()).ok()?.cmdline().ok()?).cloned()
    }

    /// Such as `slot_type_1`.
    pub fn read_local_name(self) -> Option<String> {
        let arguments = Process::new(self.pid.as_raw()).ok()?.cmdline().ok()?;
        arguments.into_iter().skip_while(|word| word != "-local-name").nth(1)
    }
}

/// `EXECUTE/dir_PID`, which is the scratch directory or, from 25.4, its parent.
pub fn find_job_directory(scratch: &Path, starter: Pid) -> Option<&Path> {
    let directory = if scratch.ends_with("scratch") { scratch.parent()? } else { scratch };
    directory.ends_with(format!("dir_{starter}")).then_some(directory)
}

/// `-a` names the starter's log, which is named after the slot unless `-slot-name` is given too.
fn parse_slot_name(arguments: &[String]) -> Option<&String> {
    let find_value = |option| arguments.iter().skip_while(move |word| *word != option).nth(1);
    find_value("-slot-name").or_else(|| find_value("-a"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn slot_name_is_found_with_either_log_naming() {
        for line in [
            "condor_starter -f -local-name slot_type_1 -a slot1_2 submit.example",
            "condor_starter -f -a 12.0 -slot-name slot1_2 submit.example",
        ] {
            let arguments: Vec<_> = line.split(' ').map(String::from).collect();
            assert_eq!(parse_slot_name(&arguments).unwrap(), "slot1_2");
        }
    }

    #[test]
    fn only_the_starters_own_directory_is_scratch() {
        let find = |path| find_job_directory(Path::new(path), Pid::from_raw(7));
        assert_eq!(find("/execute/dir_7"), Some(Path::new("/execute/dir_7")));
        assert_eq!(find("/execute/dir_7/scratch"), Some(Path::new("/execute/dir_7")));
        for other in ["/var/log/condor", "/execute", "/execute/dir_77", "/execute/dir_7/tmp"] {
            assert_eq!(find(other), None);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn key_round_trips(pid in 1..i32::MAX, start_ticks: u64, suffix in "[a-z -]{1,3}") {
            let starter = Starter { pid: Pid::from_raw(pid), start_ticks };
            prop_assert_eq!(Starter::from_key(&starter.to_key()), Some(starter));
            prop_assert_eq!(Starter::from_key(&JobKey(starter.to_key().0 + &suffix)), None);
        }

        #[test]
        fn slot_name_option_has_priority_at_any_position(
            others in "(-f |-a 12\\.0 |-local-name x ){0,3}", is_first: bool, slot in "slot[0-9_]{1,4}",
        ) {
            let (before, after) = if is_first { ("", &*others) } else { (&*others, "") };
            let line = format!("condor_starter {before}-slot-name {slot} {after}submit.example");
            let arguments: Vec<_> = line.split(' ').map(String::from).collect();
            prop_assert_eq!(parse_slot_name(&arguments), Some(&slot));
        }

        #[test]
        fn another_starters_directory_is_rejected(
            execute in "(/(scratch|dir_1|x)){0,3}", named in 1..13, pid in 1..13, below in "(/scratch)?",
        ) {
            let directory = format!("{execute}/dir_{named}");
            let scratch = PathBuf::from(format!("{directory}{below}"));
            let expected = (named == pid).then_some(Path::new(&directory));
            prop_assert_eq!(find_job_directory(&scratch, Pid::from_raw(pid)), expected);
        }
    }
}
