//! `nrao-job list`.

use std::time::Duration;

use nrao_protocol::deadline::Deadline;
use nrao_protocol::ids::Uid;
use nrao_protocol::limits::Limits;
use nrao_protocol::message::{JobStatus, Usage};

use super::login::check_login_allowed;
use super::{Result, check_scans, wait_for_jobs};
use crate::context::Context;
use crate::model::{Activity, JobUnavailable};
use crate::policy::job_selection::sort_by_preference;
use crate::system::cgroup::{Cgroup, limits};
use crate::system::process_snapshot::ProcessSnapshot;

const JOB_TIMEOUT: Duration = Duration::from_millis(500);
const TOTAL_TIMEOUT: Duration = Duration::from_secs(10);

/// The caller's jobs, or all jobs for root; each user's in the order that a login tries them.
pub fn list_jobs(context: &Context, caller: Uid) -> Result<Vec<JobStatus>> {
    let mut snapshot = wait_for_jobs(context, Some(caller).filter(|uid| !uid.is_root()));
    // Root's list must be complete.
    if snapshot.jobs.is_empty() || caller.is_root() {
        check_scans(&snapshot)?;
    }
    sort_by_preference(&mut snapshot.jobs);
    snapshot.jobs.sort_by_key(|job| job.owner);

    let (processes, total_deadline) = (ProcessSnapshot::take(), Deadline::after(TOTAL_TIMEOUT));
    let statuses = snapshot.jobs.into_iter().map(|job| {
        let deadline = Deadline::after(JOB_TIMEOUT.min(total_deadline.remaining()));
        let format_state = |failure: JobUnavailable| failure.get_reason().to_string();
        let (state, limits, usage) = match context.registry.open(&job, deadline) {
            Ok(handle) => (
                check_login_allowed(handle.as_ref(), deadline)
                    .map_or_else(format_state, |()| "running".into()),
                handle.read_limits(),
                read_usage(&handle.get_cgroups(), job.flags.activity, &processes),
            ),
            Err(failure) => (format_state(failure), Limits::default(), Usage::default()),
        };
        let (pinned, reservation) = (job.flags.pinned, job.flags.reservation);
        JobStatus { job: job.id, uid: job.owner, state, pinned, reservation, limits, usage }
    });
    Ok(statuses.collect())
}

fn read_usage(cgroups: &[Cgroup], activity: Activity, processes: &ProcessSnapshot) -> Usage {
    Usage {
        memory_used_bytes: cgroups.iter().find_map(limits::read_used_memory),
        cpu_seconds: cgroups.iter().find_map(limits::read_cpu_time).map(|time| time.as_secs()),
        idle_seconds: match activity {
            Activity::Unknown => None,
            Activity::Busy => Some(0),
            Activity::Idle { since, .. } => Some(since.elapsed().unwrap_or_default().as_secs()),
        },
        logins: processes.count_connections(cgroups),
        desktops: processes.list_displays(cgroups),
    }
}
