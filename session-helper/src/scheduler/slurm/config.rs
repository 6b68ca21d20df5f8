//! The parts of slurm.conf and cgroup.conf that the helper depends on.

use std::path::PathBuf;
use std::sync::Arc;

use glob::Pattern;
use nix::sys::statfs::{
    BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC, Statfs, TMPFS_MAGIC,
    XFS_SUPER_MAGIC, statfs,
};
use nrao_protocol::finding::Finding;

use super::config_file::ConfigFile;
use super::host::Host;
use crate::scheduler::SchedulerError;

/// The default is a node without Slurm.
#[derive(Default)]
pub struct SlurmConfig {
    /// The directories that may contain step sockets.
    pub spool_directories: Vec<PathBuf>,
    path: PathBuf,
    slurm: Arc<ConfigFile>,
    cgroup: ConfigFile,
    /// Every slurm.conf that was read. With thousands of nodes, parsing one is slow.
    parsed_files: Vec<Arc<ConfigFile>>,
}

impl SlurmConfig {
    /// Parses only the files that have changed since `previous` was read. Can block on NFS.
    pub fn read(host: &dyn Host, previous: &Self) -> Result<Self, SchedulerError> {
        let (mut config, mut failure) = (Self::default(), None);
        // The first file has the highest priority, so its settings are applied last.
        for path in host.list_config_files()?.into_iter().rev() {
            let cached = previous.parsed_files.iter().find(|file| file.is_current_for(&path));
            match cached.cloned().map_or_else(|| ConfigFile::read(&path).map(Arc::new), Ok) {
                Ok(slurm) => {
                    config.parsed_files.push(Arc::clone(&slurm));
                    config.spool_directories.extend(expand_directory(slurm.get_spool_directory()));
                    config.cgroup =
                        ConfigFile::read(&path.with_file_name("cgroup.conf")).unwrap_or_default();
                    (config.path, config.slurm) = (path, slurm);
                }
                Err(error) => failure = Some(error),
            }
        }
        // A stale, broken file matters only if no other file names a directory.
        failure.filter(|_| config.spool_directories.is_empty()).map_or(Ok(config), Err)
    }

    pub fn get_hostlists(&self) -> &[String] {
        &self.slurm.hostlists
    }

    pub fn get_node_count(&self) -> usize {
        self.slurm.node_count
    }

    /// `None` if Slurm manages no GPU.
    pub fn get_gres_path(&self) -> Option<PathBuf> {
        self.slurm.contains("grestypes", "gpu").then(|| self.path.with_file_name("gres.conf"))
    }

    /// Dynamic nodes are not in slurm.conf.
    pub fn has_dynamic_nodes(&self) -> bool {
        self.slurm.get("maxnodecount").is_some()
    }

    pub fn has_extern_steps(&self) -> bool {
        ["contain", "x11", "runinjob"].iter().any(|flag| self.slurm.contains("prologflags", flag))
    }

    /// Whether an adoption by slurmstepd does more than move the process: jobacct_gather/linux
    /// counts only adopted pids, and `ulimit_pam_adopt` sets their resource limits.
    pub fn needs_adoption(&self) -> bool {
        self.spool_directories.is_empty()
            || self.slurm.contains("jobacctgathertype", "linux")
            || self.slurm.contains("launchparameters", "ulimit_pam_adopt")
    }

    /// `key` is one of cgroup.conf's `Constrain` settings.
    pub fn is_constrained(&self, key: &str) -> bool {
        let is_set_to = |value| self.cgroup.contains(&key.to_lowercase(), value);
        self.slurm.contains("taskplugin", "cgroup")
            && ["yes", "true", "up", "1"].into_iter().any(is_set_to)
    }

    pub fn diagnose(&self, host: &dyn Host) -> Vec<Finding> {
        let mut findings = Vec::new();
        // Only this setting defaults to cgroups.
        if ["linuxproc", "pgid"].iter().any(|other| self.slurm.contains("proctracktype", other)) {
            let (problem, fix) =
                ("Slurm does not track jobs by cgroup", "Set ProctrackType=proctrack/cgroup.");
            let finding = Finding::serious("scheduler", problem, fix);
            findings.push(finding.with_location(self.path.display()));
        }
        let has_gpus = self.get_gres_path().is_some() && !host.list_gpu_files().is_empty();
        let resources = [
            ("CPUs", "ConstrainCores"),
            ("memory", "ConstrainRAMSpace"),
            ("GPUs", "ConstrainDevices"),
        ];
        for (resource, key) in resources.into_iter().take(if has_gpus { 3 } else { 2 }) {
            if !self.is_constrained(key) {
                let problem = format!("jobs and their logins can use all the node's {resource}");
                let fix =
                    format!("Set {key}=yes, and add task/cgroup to TaskPlugin in slurm.conf.");
                let path = self.path.with_file_name("cgroup.conf");
                let finding = Finding::warning("scheduler", problem, fix);
                findings.push(finding.with_location(path.display()));
            }
        }
        findings
    }
}

/// The node's name is not known for certain, so `%n` and `%h` match any name.
fn expand_directory(setting: &str) -> Vec<PathBuf> {
    let host_name = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    let short_name = host_name.split('.').next().unwrap_or_default();
    let own = PathBuf::from(setting.replace("%n", short_name).replace("%h", short_name));
    // On a shared file system the pattern would match every node's directory.
    if own.parent().and_then(|parent| statfs(parent).ok()).is_some_and(is_shared) && own.exists() {
        return vec![own];
    }
    let pattern = Pattern::escape(setting).replace("%n", "?*").replace("%h", "?*");
    glob::glob(&pattern).into_iter().flatten().flatten().collect()
}

fn is_shared(file_system: Statfs) -> bool {
    let local =
        [EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC];
    !local.contains(&file_system.filesystem_type())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn node_name_pattern_matches_existing_directories() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir(root.path().join("[x]-gpu01")).unwrap();
        let directories = expand_directory(&format!("{}/[x]-%n", root.path().display()));
        assert_eq!(directories, [root.path().join("[x]-gpu01")]);
    }
}
