//! Decides from `/proc/PID/cgroup` alone, without the helper, whether a process runs under a job's
//! limits. The result never admits anyone: it only keeps a process in the cgroup that it has.

use std::io;

use crate::ids::Uid;
use crate::paths::get_limits_marker;

/// Whether the process is in a job, or in a `user@UID.service` that has its jobs' limits.
/// `process` is a pid or `self`.
pub fn is_confined(process: &str) -> io::Result<bool> {
    let listing = std::fs::read(format!("/proc/{process}/cgroup"))?;
    Ok(is_listing_confined(&String::from_utf8_lossy(&listing), has_user_manager_limits))
}

/// An error other than a missing file counts as true.
pub fn has_user_manager_limits(uid: Uid) -> bool {
    get_limits_marker(uid).try_exists().unwrap_or(true)
}

/// One hierarchy is enough: on cgroup v1 a user can leave the job's cgroup in some of them.
fn is_listing_confined(listing: &str, has_limits: impl Fn(Uid) -> bool) -> bool {
    listing.lines().filter_map(|line| line.splitn(3, ':').nth(2)).any(|path| {
        let names: Vec<&str> = path.split('/').skip(1).collect();
        match names.as_slice() {
            ["user.slice", _, unit, ..] => {
                let uid =
                    unit.strip_circumfix("user@", ".service").and_then(|uid| uid.parse().ok());
                uid.is_some_and(&has_limits)
            }
            _ => names.array_windows().any(is_slurm_job) || names.iter().any(is_htcondor_slot),
        }
    })
}

/// `slurmstepd.scope/JOB` on cgroup v2, and `uid_N/job_N` on v1.
fn is_slurm_job([parent, child]: &[&str; 2]) -> bool {
    (parent.ends_with("slurmstepd.scope") && *child != "system")
        || (parent.starts_with("uid_") && child.starts_with("job_"))
}

/// `EXECUTE` and `SLOT@HOST`, with underscores for slashes. Before 24.8 `condor` precedes them.
fn is_htcondor_slot(name: &&str) -> bool {
    (name.starts_with('_') || name.starts_with("condor_")) && name.contains('@')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_jobs_and_limited_user_managers_are_confined() {
        for (path, expected) in [
            ("/system.slice/slurmstepd.scope/job_7/step_batch/user/task_0", true),
            ("/system.slice/n1_slurmstepd.scope/s5K1KKYAYG5D00/logins", true),
            ("/slurm_n1/uid_1000/job_7/step_extern", true),
            ("/system.slice/condor.service/htcondor/condor_var_execute_slot1_1@n1/sshd", true),
            ("/htcondor/_scratch_gpu1_2@n1.slice/_scratch_gpu1_2@n1.scope", true),
            ("/user.slice/user-1000.slice/user@1000.service/app.slice/a:b.service", true),
            ("/user.slice/user-1001.slice/user@1001.service/_a@b.service", false),
            ("/user.slice/user-1000.slice/session-3.scope", false),
            ("/system.slice/slurmstepd.scope/system", false),
            ("/system.slice/slurmd.service", false),
            ("/system.slice/condor.service/leaf", false),
            ("/system.slice/system-getty.slice/getty@tty1.service", false),
            ("/", false),
        ] {
            let listing = format!("3:pids:/\n2:freezer:{path}\n");
            assert_eq!(is_listing_confined(&listing, |uid| uid == Uid(1000)), expected, "{path}");
        }
    }
}
