//! The HTCondor that the system runs. Personal pools and glideins do not descend from it.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use nix::sys::inotify::AddWatchFlags;
use nix::unistd::Pid;
use procfs::process::Process;

use crate::scheduler::SchedulerError;
use crate::system::events::Events;
use crate::system::process::{find_service_daemon, is_root_daemon, read_children, read_program};
use crate::system::{self, command};

pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(10);
const MASTER: &str = "condor_master";

pub struct Pool {
    master: Pid,
    /// The directory of the daemons' programs.
    sbin: PathBuf,
    /// The master's variables that are configuration.
    variables: Vec<(OsString, OsString)>,
}

impl Pool {
    pub fn find() -> Option<Self> {
        let master = find_service_daemon("condor.service", MASTER)?;
        let mut variables = Process::new(master.as_raw()).ok()?.environ().ok()?;
        variables.retain(|name, _| {
            let name = name.to_string_lossy().to_uppercase();
            name == "CONDOR_CONFIG" || name.starts_with("_CONDOR_")
        });
        let sbin = read_program(master)?.parent()?.into();
        Some(Self { master, sbin, variables: variables.into_iter().collect() })
    }

    #[cfg(test)]
    pub fn with_prefix(prefix: &std::path::Path) -> Self {
        Self { master: Pid::this(), sbin: prefix.join("sbin"), variables: Vec::new() }
    }

    /// `None` if the setting is empty or the query fails.
    pub fn read_setting(&self, name: &str) -> Option<String> {
        self.query_setting(name, COMMAND_TIMEOUT).ok().filter(|value| !value.is_empty())
    }

    fn query_setting(&self, name: &str, timeout: Duration) -> system::Result<String> {
        let mut command = self.create_command("condor_config_val");
        Ok(command::read_stdout(command.arg(name), timeout)?.trim().into())
    }

    pub fn is_running(&self) -> bool {
        is_root_daemon(self.master, MASTER)
    }

    /// Requests one event. The starter's program is opened when a job begins and closed when it
    /// ends, wherever the scratch directories and cgroups are. Can block on NFS.
    pub fn watch_starter_program(&self, events: &Events) -> Result<(), SchedulerError> {
        let path = self.sbin.join("condor_starter");
        let flags = AddWatchFlags::IN_OPEN | AddWatchFlags::IN_CLOSE | AddWatchFlags::IN_ATTRIB;
        let result = events.inotify.add_watch(&path, flags | AddWatchFlags::IN_ONESHOT);
        result.map(drop).map_err(|errno| SchedulerError::from_watch(&path, errno))
    }

    fn list_startds(&self) -> io::Result<Vec<Pid>> {
        let mut daemons = read_children(self.master)?;
        daemons.retain(|&pid| is_root_daemon(pid, "condor_startd"));
        Ok(daemons)
    }

    /// The address comes from the system's own files, so no user's startd is ever queried.
    /// `timeout` does not apply to the read of the file, which can block on NFS.
    pub fn read_startd_address(&self, timeout: Duration) -> Result<String, SchedulerError> {
        let startd_count = self.list_startds()?.len();
        if startd_count != 1 {
            let message = format!("expected one condor_startd, found {startd_count}");
            return Err(SchedulerError::Other(message));
        }
        let path = self.query_setting("STARTD_ADDRESS_FILE", timeout)?;
        Ok(fs_err::read_to_string(path)?.lines().next().unwrap_or_default().into())
    }

    pub fn list_startd_children(&self) -> io::Result<Vec<Pid>> {
        let lists: io::Result<Vec<_>> =
            self.list_startds()?.into_iter().map(read_children).collect();
        Ok(lists?.concat())
    }

    /// One of HTCondor's commands, with the configuration that the daemons have.
    pub fn create_command(&self, name: &str) -> Command {
        let mut command = Command::new(self.sbin.with_file_name("bin").join(name));
        command.envs(self.variables.iter().cloned());
        command
    }
}
