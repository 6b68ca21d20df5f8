//! How the node's Slurm installation is reached: its daemons, configuration files and commands.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use nix::unistd::Pid;
use nrao_config::node::NodeConfig;
use nrao_protocol::deadline::Deadline;
use nrao_protocol::stream::TimedStream;
use parking_lot::Mutex;
use procfs::process::Process;

use crate::config_store::ConfigStore;
use crate::model::DeviceSet;
use crate::scheduler::CALL_TIMEOUT;
use crate::system;
use crate::system::cgroup::Cgroup;
use crate::system::interfaces::Kernel;
use crate::system::process::{
    find_service_daemon, is_root_daemon, list_pids, read_program, read_start_ticks,
};

/// Where a configless slurmd links to its copy of the controller's files.
const CACHED_CONFIG_FILE: &str = "/run/slurm/conf/slurm.conf";
const DEFAULT_CONFIG_FILES: [&str; 4] = [
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    CACHED_CONFIG_FILE,
];

pub trait Host: Send + Sync {
    fn get_node_config(&self) -> Arc<NodeConfig>;
    /// For calls that can block on NFS.
    fn get_timeout(&self) -> Duration;
    fn list_gpu_files(&self) -> Vec<PathBuf>;
    fn probe_denied_devices(&self, job_cgroups: &[Cgroup]) -> system::Result<DeviceSet>;
    /// The slurmd of `slurmd.service`.
    fn find_slurmd(&self) -> Option<Pid>;
    /// Whether any slurmd or slurmstepd runs. Reads all of `/proc`.
    fn has_slurm_process(&self) -> bool;
    /// Whether a slurmstepd runs that started at one of `start_ticks`. Reads all of `/proc`.
    fn has_stepd(&self, start_ticks: &[u64]) -> bool;
    /// Whether `list_config_files` has found slurmd's installation.
    fn has_installation(&self) -> bool;
    /// The candidates for slurm.conf, highest priority first. Can block.
    fn list_config_files(&self) -> io::Result<Vec<PathBuf>>;
    /// One of Slurm's commands, from slurmd's installation and with its configuration.
    /// Accesses no file.
    fn create_command(&self, name: &str) -> Command;
    /// Fails unless root listens on `socket`. Also returns the listener's pid, from the kernel.
    fn connect(&self, socket: &Path, deadline: Deadline) -> io::Result<(TimedStream, Pid)>;
}

pub struct SystemHost {
    config: Arc<ConfigStore>,
    kernel: Arc<dyn Kernel>,
    /// Stays valid while slurmd is down.
    last_installation: Mutex<Option<Installation>>,
}

#[derive(Clone)]
struct Installation {
    /// Slurm is often installed under a prefix that is in no service's PATH.
    programs: Vec<PathBuf>,
    config_file: Option<PathBuf>,
}

impl SystemHost {
    pub fn new(config: &Arc<ConfigStore>, kernel: &Arc<dyn Kernel>) -> Self {
        let (config, kernel) = (Arc::clone(config), Arc::clone(kernel));
        Self { config, kernel, last_installation: Mutex::default() }
    }

    fn read_installation(&self) -> Option<Installation> {
        let pid = self.find_slurmd()?;
        let prefix = read_program(pid)?.ancestors().nth(2)?.to_owned();
        let slurmd = Process::new(pid.as_raw()).ok()?;
        let argument = parse_config_argument(&slurmd.cmdline().ok()?);
        let variable = slurmd.environ().ok()?.remove(OsStr::new("SLURM_CONF"));
        let candidates =
            [argument, variable.map(PathBuf::from), Some(prefix.join("etc/slurm.conf"))];
        let config_file = candidates.into_iter().flatten().find(|file| file.exists());
        let programs = ["scontrol", "squeue"].map(|name| prefix.join("bin").join(name));
        let programs = programs.into_iter().filter(|file| file.exists()).collect();
        Some(self.last_installation.lock().insert(Installation { programs, config_file }).clone())
    }
}

/// The file that slurmd's command line selects. `--conf-server` overrides every local file.
fn parse_config_argument(words: &[String]) -> Option<PathBuf> {
    if words.iter().any(|word| word.starts_with("--conf-server")) {
        return Some(CACHED_CONFIG_FILE.into());
    }
    let index = words.iter().position(|word| word.starts_with("-f"))?;
    let attached = words[index].strip_prefix("-f").filter(|path| !path.is_empty());
    attached.or(words.get(index + 1).map(String::as_str)).map(PathBuf::from)
}

impl Host for SystemHost {
    fn get_node_config(&self) -> Arc<NodeConfig> {
        self.config.get()
    }

    fn get_timeout(&self) -> Duration {
        CALL_TIMEOUT
    }

    fn list_gpu_files(&self) -> Vec<PathBuf> {
        self.kernel.list_gpu_files()
    }

    fn probe_denied_devices(&self, job_cgroups: &[Cgroup]) -> system::Result<DeviceSet> {
        self.kernel.probe_denied_devices(job_cgroups)
    }

    fn find_slurmd(&self) -> Option<Pid> {
        find_service_daemon("slurmd.service", "slurmd")
    }

    fn has_slurm_process(&self) -> bool {
        list_pids().any(|pid| is_root_daemon(pid, "slurmd") || is_root_daemon(pid, "slurmstepd"))
    }

    fn has_stepd(&self, start_ticks: &[u64]) -> bool {
        let mut starts =
            list_pids().filter(|&pid| is_root_daemon(pid, "slurmstepd")).map(read_start_ticks);
        starts.any(|start| {
            start.map_or(true, |start| start.is_some_and(|t| start_ticks.contains(&t)))
        })
    }

    fn has_installation(&self) -> bool {
        self.last_installation.lock().is_some()
    }

    fn list_config_files(&self) -> io::Result<Vec<PathBuf>> {
        let slurmd_file = self.read_installation().and_then(|found| found.config_file);
        if let Some(file) = &self.config.get().slurm_conf {
            return Ok(vec![fs_err::canonicalize(file)?]);
        }
        let defaults = DEFAULT_CONFIG_FILES.map(PathBuf::from).into_iter().filter(|f| f.exists());
        let mut files: Vec<_> = slurmd_file.into_iter().chain(defaults).collect();
        files.dedup();
        Ok(files)
    }

    fn create_command(&self, name: &str) -> Command {
        let installation = self.last_installation.lock().clone();
        let mut programs = installation.iter().flat_map(|found| &found.programs);
        let program = programs.find(|file| file.ends_with(name));
        let mut command = Command::new(program.map_or(Path::new(name), PathBuf::as_path));
        let file = self.config.get().slurm_conf.clone().or_else(|| installation?.config_file);
        command.envs(file.map(|file| ("SLURM_CONF", file)));
        command
    }

    fn connect(&self, socket: &Path, deadline: Deadline) -> io::Result<(TimedStream, Pid)> {
        let stream = TimedStream::connect_to_root(socket, deadline)?;
        let pid = Pid::from_raw(stream.get_peer_credentials()?.pid());
        Ok((stream, pid))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conf_server_overrides_a_local_file() {
        for (arguments, expected) in [
            ("-D -s", None),
            ("-D -f /a.conf", Some("/a.conf")),
            ("-f/a.conf -D", Some("/a.conf")),
            ("-f /a.conf --conf-server head", Some(CACHED_CONFIG_FILE)),
            ("--conf-server=head:6817", Some(CACHED_CONFIG_FILE)),
        ] {
            let words: Vec<_> = arguments.split(' ').map(String::from).collect();
            assert_eq!(parse_config_argument(&words), expected.map(PathBuf::from));
        }
    }
}
