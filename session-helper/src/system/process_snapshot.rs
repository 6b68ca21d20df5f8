//! The node's ssh connections and VNC servers, from one pass over its processes.

use std::collections::BTreeMap;
use std::path::Path;

use nix::unistd::Pid;
use nrao_protocol::ids::Uid;

use super::cgroup::Cgroup;
use super::cgroup::membership::{is_within, read_cgroups};
use super::process::{self, read_parent_pid, read_real_uid, read_socket_paths};
use super::user_slice::UserSlice;

#[derive(Default)]
pub struct ProcessSnapshot {
    /// The cgroups of each.
    connections: Vec<Vec<Cgroup>>,
    displays: Vec<(u32, Vec<Cgroup>)>,
    /// The sshd process of each login that is still in its cgroup from sshd or logind.
    pub outside_jobs: Vec<(Uid, Pid)>,
}

impl ProcessSnapshot {
    pub fn take() -> Self {
        let (mut snapshot, mut socket_paths) = (Self::default(), None);
        for pid in process::list_pids() {
            let Some(program) = process::read_program(pid) else { continue };
            let name = program.file_name().unwrap_or_default().to_string_lossy();
            if process::is_sshd(&program) {
                snapshot.add_sshd(pid);
            } else if name.starts_with('X') && name.ends_with("vnc") {
                let display = find_display(pid, socket_paths.get_or_insert_with(read_socket_paths));
                snapshot.displays.extend(display.zip(read_cgroups(pid).ok()));
            }
        }
        snapshot
    }

    fn add_sshd(&mut self, pid: Pid) {
        let (Some(uid), Ok(cgroups)) = (read_real_uid(pid), read_cgroups(pid)) else { return };
        if uid.is_root() {
            self.connections.push(cgroups);
        } else if cgroups.iter().any(|cgroup| is_initial_login_cgroup(cgroup.get_relative_path()))
            && read_parent_pid(pid).and_then(read_real_uid) == Some(Uid::ROOT)
        {
            self.outside_jobs.push((uid, pid));
        }
    }

    pub fn count_connections(&self, job: &[Cgroup]) -> u32 {
        self.connections.iter().map(|cgroups| u32::from(is_within(cgroups, job))).sum()
    }

    pub fn list_displays(&self, job: &[Cgroup]) -> Vec<u32> {
        let in_job = self.displays.iter().filter(|(_, cgroups)| is_within(cgroups, job));
        in_job.map(|&(display, _)| display).collect()
    }
}

/// Whether `path` is a logind session or a unit of sshd. The whole path counts, because
/// `condor_ssh_to_job` has cgroups called `sshd` and `sshd.scope` below a slot's.
fn is_initial_login_cgroup(path: &Path) -> bool {
    let is_sshd_unit = |unit: &str| unit.strip_circumfix("ssh", ".service").is_some();
    match path.to_string_lossy().split('/').collect::<Vec<_>>()[..] {
        ["user.slice", slice, scope] => {
            UserSlice::parse_uid(slice).is_some()
                && scope.strip_circumfix("session-", ".scope").is_some()
        }
        ["system.slice", unit] => is_sshd_unit(unit),
        // The default slice of the instances of a socket with `Accept=yes`.
        ["system.slice", slice, unit] => slice.starts_with("system-ssh") && is_sshd_unit(unit),
        _ => false,
    }
}

/// Uses the server's socket, since a process can make a read of its `cmdline` block.
fn find_display(pid: Pid, socket_paths: &BTreeMap<String, String>) -> Option<u32> {
    process::list_open_files(pid)
        .find_map(|file| socket_paths.get(&file)?.rsplit_once("/tmp/.X11-unix/X")?.1.parse().ok())
}

#[cfg(test)]
mod tests {
    #[test]
    fn condor_ssh_to_job_session_is_not_a_login_outside_a_job() {
        for (path, expected) in [
            ("user.slice/user-1000.slice/session-4.scope", true),
            ("system.slice/ssh.service", true),
            ("system.slice/sshd@3-10.0.0.1:22-10.0.0.2:4000.service", true),
            ("system.slice/system-sshd.slice/sshd@3.service", true),
            ("htcondor/condor_var_lib_condor_execute_slot1_1@node/sshd", false),
            ("system.slice/htcondor/slot1_1/sshd", false),
            ("system.slice/condor.service/slot1_1/sshd.slice/sshd.scope", false),
            ("system.slice/condor.service/sshd.service", false),
            ("user.slice/user-1000.slice/user@1000.service/session-4.scope", false),
        ] {
            assert_eq!(super::is_initial_login_cgroup(path.as_ref()), expected, "{path}");
        }
    }
}
