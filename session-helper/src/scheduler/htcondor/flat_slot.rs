//! Before 24.8, HTCondor keeps a job's processes in the slot's own v2 cgroup. The kernel enables no
//! controller below a cgroup that has processes, so they move one level down at the first login.

use nix::unistd::Pid;
use nrao_protocol::ids::Uid;
use procfs::process::Process;

use super::TASKS_PREFIX;
use crate::model::JobKey;
use crate::system;
use crate::system::cgroup::Cgroup;
use crate::system::cgroup::limits::read_memory_limit;
use crate::system::cgroup::membership::read_cgroups;
use crate::system::process::read_parent_pid;

/// A process that forks during a pass leaves a child behind.
const MAX_PASSES: usize = 50;

/// Makes the memory controller available below `slot`.
pub fn split(slot: &Cgroup, key: &JobKey) -> system::Result<()> {
    // A slot is root's before 23.0.16, where the starter's kill would miss a child cgroup.
    if !slot.is_v2() || slot.read_owner() == Some(Uid::ROOT) {
        return Ok(());
    }
    let controllers = slot.read("cgroup.subtree_control")?.unwrap_or_default();
    let Some(limit) = (!controllers.contains("memory")).then(|| read_memory_limit(slot)).flatten()
    else {
        return Ok(());
    };
    let tasks = get_tasks_cgroup(slot, key);
    tasks.create_as_root()?;
    let mut result = Ok(());
    for _ in 0..MAX_PASSES {
        for pid in slot.list_processes()? {
            move_process(pid, slot, &tasks);
        }
        result = slot.write("cgroup.subtree_control", "+memory");
        if result.is_ok() {
            break;
        }
    }
    result?;
    // Runtimes such as the JVM size themselves by the limit of their own cgroup.
    tasks.write("memory.oom.group", &slot.read("memory.oom.group")?.unwrap_or_default())?;
    Ok(tasks.write("memory.max", &limit.to_string())?)
}

/// Moves `pid` only if it is still in `slot`. `None` if the process has exited.
fn move_process(pid: Pid, slot: &Cgroup, tasks: &Cgroup) -> Option<()> {
    // `cgroup.procs` takes a bare pid. An open `/proc/PID` stays with the process that had it.
    let process = Process::new(pid.as_raw()).ok()?;
    let is_same_process = || process.open_relative("comm").is_ok();
    (read_cgroups(pid).ok()?.contains(slot) && is_same_process()).then_some(())?;
    tasks.attach(pid).ok()?;
    if !is_same_process() {
        // The pid was reused during the move. A process that new belongs where its parent is.
        let parent_cgroups = read_cgroups(read_parent_pid(pid)?).ok()?;
        parent_cgroups.into_iter().find(Cgroup::is_v2)?.attach(pid).ok()?;
    }
    Some(())
}

/// If the starter cannot remove the slot's cgroup, it puts its next process into it again.
pub fn undo_split(slot: &Cgroup, key: &JobKey) {
    if slot.is_v2() && !slot.get_name().ends_with(".slice") && get_tasks_cgroup(slot, key).exists()
    {
        let _ = slot.write("cgroup.subtree_control", "-memory");
    }
}

fn get_tasks_cgroup(slot: &Cgroup, key: &JobKey) -> Cgroup {
    slot.child(format!("{TASKS_PREFIX}{}", key.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn listed_pid_that_is_outside_the_slot_is_not_moved() {
        let directory = tempfile::tempdir().unwrap();
        let slot = Cgroup { hierarchy: String::new(), path: directory.path().into() };
        std::fs::write(slot.path.join("cgroup.procs"), "").unwrap();
        assert_eq!(move_process(Pid::this(), &slot.child("other"), &slot), None);
        assert_eq!(slot.list_processes().unwrap(), []);
    }
}
