//! Which processes in a user manager's scopes are migrated, and into which job.

use std::path::Path;

use crate::model::{AttachReason, DeviceId, DeviceSet};

#[derive(Debug, PartialEq)]
pub enum ScopeKind {
    Plain,
    /// Its runtime keeps using the cgroup, for `exec` and `stop`.
    Container,
}

/// Classifies the cgroup at `path` below the manager's. `None` for what stays: services, the
/// manager itself, and the programs that supervise containers.
pub fn classify_scope(path: &Path, is_v2: bool) -> Option<ScopeKind> {
    let unit =
        path.iter().map(|name| name.to_string_lossy()).find(|name| !name.ends_with(".slice"))?;
    let has_prefix = |prefixes: &[&str]| prefixes.iter().any(|prefix| unit.starts_with(prefix));
    // On v2 podman needs its own scope to create the container's. On v1 the container stays in it.
    let podman = if is_v2 { "podman-" } else { "podman-pause" };
    if !unit.ends_with(".scope")
        || has_prefix(&["init.", podman, "libpod-conmon-", "rootless-netns-"])
    {
        None
    } else if has_prefix(&["libpod-", "docker-"]) {
        Some(ScopeKind::Container)
    } else {
        Some(ScopeKind::Plain)
    }
}

/// These fail if they leave their new scope before they have executed the real program. A container
/// runtime executes a sealed copy of itself, which has no file name.
pub fn is_launcher(program: &Path) -> bool {
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    let is_copy = name.is_empty() || name.starts_with("memfd:");
    is_copy || ["systemd-run", "crun", "runc", "snap", "snap-confine"].contains(&&*name)
}

/// Job numbers are indexes into the user's running jobs.
#[derive(Default)]
pub struct EscapedProcess {
    /// The job that the process or its nearest such ancestor is in, or is the supervisor of.
    pub ancestor_job: Option<usize>,
    /// An ancestor other than pid 1 runs as root.
    pub has_root_ancestor: bool,
    /// The user has one job, all scans are complete, and nothing else uses the manager.
    pub has_single_origin: bool,
    /// The jobs that the environment names. The user controls it, but only their own jobs count.
    pub environment_jobs: Vec<usize>,
    /// `None` if the process has too many descriptors to check.
    pub open_devices: Option<DeviceSet>,
    /// It descends from a login or the user manager, and not from a job's own tasks.
    pub is_from_login: bool,
}

#[derive(Debug, PartialEq)]
pub enum Migration {
    Move {
        job_index: usize,
        reason: AttachReason,
    },
    /// The process stays under the manager's limits.
    Leave,
}

/// `denied_devices` has an element per running job, which is `None` if it has not been measured.
pub fn decide_migration(
    process: &EscapedProcess,
    denied_devices: &[Option<DeviceSet>],
) -> Migration {
    let job_index = match (process.ancestor_job, &process.environment_jobs[..]) {
        (Some(index), _) => index,
        // The ancestor may be the supervisor of a job that is too new to be known.
        _ if process.has_root_ancestor => return Migration::Leave,
        _ if process.has_single_origin => 0,
        // A job that was submitted from a job of the other scheduler has the variables of both.
        (_, &[index]) => index,
        _ => return Migration::Leave,
    };
    // The kernel checks a device only at open(2), so the job's cgroup would not revoke it.
    let is_allowed = match (denied_devices.get(job_index), &process.open_devices) {
        (Some(Some(denied)), Some(open)) => denied.is_disjoint(open),
        (Some(Some(denied)), None) => denied.is_empty(),
        (Some(None), Some(open)) => !open.iter().any(DeviceId::is_hardware),
        _ => false,
    };
    match (is_allowed, process.is_from_login) {
        (true, true) => Migration::Move { job_index, reason: AttachReason::Migration },
        (true, false) => Migration::Move { job_index, reason: AttachReason::TaskMigration },
        (false, _) => Migration::Leave,
    }
}
