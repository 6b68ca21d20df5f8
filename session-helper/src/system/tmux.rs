//! Gives each job's logins their own tmux server. With tmux's default socket, a server in one job
//! would run what the user starts from another.

use std::path::{Path, PathBuf};

use nrao_protocol::ids::SchedulerKind;
use nrao_protocol::message::Mount;
use rustix::fs::{Mode, OFlags, open};

use super::cgroup::Cgroup;
use super::process::{list_open_files, read_socket_paths};
use crate::model::Job;

/// These bound the search of a login for its job's server.
const MAX_CGROUPS: usize = 256;
const MAX_PROCESSES: usize = 4096;
const MAX_DESCRIPTORS: usize = 64;

/// The login's `TMUX_TMPDIR`, or `None` where the default is right.
pub fn choose_directory(job: &Job, job_cgroups: &[Cgroup], mounts: &[Mount]) -> Option<PathBuf> {
    if mounts.iter().any(|mount| mount.path == Path::new("/tmp")) {
        return None;
    }
    // `sun_path` has 108 bytes, and Slurm's keys begin with the node's name.
    let id = if job.id.scheduler == SchedulerKind::Slurm { &job.id.id } else { &job.key.0 };
    let scheduler = job.id.scheduler.as_lowercase();
    let own = PathBuf::from(format!("/run/user/{}/nrao-job-{scheduler}-{id}", job.owner));
    let default = PathBuf::from(format!("/tmp/tmux-{}", job.owner));
    // Unlike stat(2), this does not call into a FUSE file system that the user has mounted there.
    if open(&default, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()).is_err() {
        return Some(own);
    }
    let open_files = list_server_files(job_cgroups);
    if open_files.is_empty() {
        return Some(own);
    }
    let (in_job, outside_job): (Vec<_>, Vec<_>) =
        read_socket_paths().into_iter().partition(|(socket, _)| open_files.contains(socket));
    let [in_job, outside_job] = [in_job, outside_job]
        .map(|sockets| sockets.into_iter().map(|(_, path)| path.into()).collect::<Vec<_>>());
    (!is_default_directory_usable(&own, &default, &in_job, &outside_job)).then_some(own)
}

/// Whether the job's script has started a server in the default directory, and no login has yet.
fn is_default_directory_usable(
    own: &Path,
    default: &Path,
    sockets_in_job: &[PathBuf],
    other_sockets: &[PathBuf],
) -> bool {
    let has_server_in = |directory| sockets_in_job.iter().any(|path| path.starts_with(directory));
    let default_socket = default.join("default");
    let is_default_outside_job =
        other_sockets.contains(&default_socket) && !sockets_in_job.contains(&default_socket);
    has_server_in(default) && !has_server_in(own) && !is_default_outside_job
}

fn list_server_files(job_cgroups: &[Cgroup]) -> Vec<String> {
    let cgroups = job_cgroups.iter().take(1).flat_map(Cgroup::walk).take(MAX_CGROUPS);
    let processes = cgroups.flat_map(|cgroup| cgroup.list_processes().unwrap_or_default());
    let servers = processes.take(MAX_PROCESSES).filter(|pid| {
        std::fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name.starts_with(b"tmux"))
    });
    servers.flat_map(|pid| list_open_files(pid).take(MAX_DESCRIPTORS)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_directory_is_used_only_for_a_server_of_the_jobs_script() {
        let is_usable = |in_job: &[&str], outside_job: &[&str]| {
            let [in_job, outside_job] = [in_job, outside_job]
                .map(|paths| paths.iter().map(PathBuf::from).collect::<Vec<_>>());
            is_default_directory_usable("/own".as_ref(), "/tmp/t".as_ref(), &in_job, &outside_job)
        };
        assert!(is_usable(&["/tmp/t/default"], &["/tmp/t/other"]));
        assert!(is_usable(&["/tmp/t/named"], &[]));
        assert!(!is_usable(&[], &["/tmp/t/default"]));
        assert!(!is_usable(&["/tmp/t/named"], &["/tmp/t/default"]));
        assert!(!is_usable(&["/tmp/t/default", "/own/t/default"], &[]));
    }
}
