//! What only cgroup v1 needs. Each function does nothing on v2.

use std::collections::BTreeSet;
use std::io;

use nix::unistd::Pid;

use super::Cgroup;
use super::membership::{find_v1_root, read_cgroups};
use crate::system::user_slice::UserSlice;

/// A new cpuset has no CPUs and no memory nodes, and accepts no process.
pub(super) fn inherit_cpuset(cgroup: &Cgroup) -> io::Result<()> {
    if cgroup.has_v1_controller("cpuset") {
        for file in ["cpuset.mems", "cpuset.cpus"] {
            cgroup.write(file, &cgroup.parent().read(file)?.unwrap_or_default())?;
        }
    }
    Ok(())
}

/// SIGKILL has no effect on a frozen process, and its user may have frozen it in a cgroup other
/// than `except`, which the caller thaws.
pub(super) fn thaw_process(pid: Pid, except: &Cgroup) {
    let cgroups = read_cgroups(pid).unwrap_or_default();
    for cgroup in cgroups.iter().filter(|cgroup| cgroup.has_v1_controller("freezer")) {
        if cgroup != except && cgroup.is_frozen().unwrap_or(false) {
            let _ = cgroup.get_root().attach(pid);
        }
    }
}

/// systemd ignores `AllowedCPUs=` on v1, so the helper keeps a cpuset for each user manager.
fn get_manager_cpuset(slice: &UserSlice) -> Option<Cgroup> {
    Some(find_v1_root("cpuset")?.child(format!("nrao-job-user-{}", slice.uid)))
}

/// Creates, changes or, with `None`, removes the user manager's cpuset.
pub fn set_manager_cpus(slice: &UserSlice, cpus: Option<&BTreeSet<u32>>) -> io::Result<()> {
    let Some(cpuset) = get_manager_cpuset(slice) else { return Ok(()) };
    let Some(cpus) = cpus else {
        cpuset.list_processes()?.into_iter().for_each(|pid| drop(cpuset.get_root().attach(pid)));
        return cpuset.remove();
    };
    if !cpuset.exists() {
        cpuset.create()?;
    }
    cpuset.write("cpuset.cpus", &cpus.iter().map(u32::to_string).collect::<Vec<_>>().join(","))
}

/// Attaches the user manager's processes to its cpuset, and to the device and CPU cgroups that
/// systemd creates but leaves empty if the manager was running already. A process in a job's cpuset stays
/// there. Returns whether any was attached, since it may have forked meanwhile.
pub fn confine_manager_processes(slice: &UserSlice, pids: &[Pid]) -> bool {
    let manager = slice.get_manager_cgroup();
    let cgroups = ["devices", "cpu"].map(|controller| slice.find_manager_cgroup(controller));
    let cgroups = cgroups.into_iter().flatten().filter(|cgroup| !cgroup.is_v2());
    let mut has_attached = false;
    for target in get_manager_cpuset(slice).into_iter().chain(cgroups).filter(Cgroup::exists) {
        for &pid in pids {
            let cgroups = read_cgroups(pid).unwrap_or_default();
            let is_ancestor = |cgroup: &Cgroup| cgroup.contains(&target) && *cgroup != target;
            if cgroups.iter().any(is_ancestor) && cgroups.iter().any(|c| manager.contains(c)) {
                has_attached = true;
                let _ = target.attach(pid);
            }
        }
    }
    has_attached
}
