//! The requests with which users find and flag their own jobs.

use std::time::Duration;

use nrao_protocol::deadline::Deadline;
use nrao_protocol::ids::{JobId, Uid};
use nrao_protocol::refusal::{Reason, Refusal};

use super::{Result, check_scans, wait_for_jobs};
use crate::attach::Caller;
use crate::context::Context;
use crate::model::Job;
use crate::policy::job_selection::find_job_by_id;
use crate::system::cgroup::membership::is_within;

const SEARCH_TIMEOUT: Duration = Duration::from_secs(5);

/// Pins the job that `input` names, or with `None` no job.
pub fn pin_job(context: &Context, caller: Uid, input: Option<&str>) -> Result<Option<JobId>> {
    let snapshot = wait_for_jobs(context, Some(caller));
    let job = match input.map(|input| find_job_by_id(&snapshot.jobs, input)).transpose() {
        Ok(job) => job,
        Err(advice) => {
            return check_scans(&snapshot).and(Err(Refusal::new(Reason::NoJob, advice).into()));
        }
    };
    let pinned_key = job.map(|job| &job.key);
    (context.registry.update_flags(caller, |key, flags| flags.pinned = Some(key) == pinned_key))
        .map_err(|cause| {
            Refusal::from_error(Reason::BadRequest, "the pin could not be saved", cause)
        })?;
    Ok(job.map(|job| job.id.clone()))
}

pub fn find_current_job(context: &Context, caller: &Caller) -> Result<Job> {
    let cgroups = (context.node.kernel.read_cgroups(caller.pid)).map_err(|cause| {
        Refusal::from_error(Reason::BadRequest, "the caller is not visible", cause)
    })?;
    let snapshot = wait_for_jobs(context, Some(caller.uid));
    let deadline = Deadline::after(SEARCH_TIMEOUT);
    let contains_caller = |job: &&Job| {
        let handle = context.registry.open(job, deadline.halved());
        handle.is_ok_and(|handle| is_within(&cgroups, &handle.get_cgroups()))
    };
    match snapshot.jobs.iter().find(contains_caller) {
        Some(job) => Ok(job.clone()),
        None => check_scans(&snapshot).and(Err(Refusal::new(
            Reason::NoJob,
            "this does not run in a job",
        )
        .into())),
    }
}

/// Logins then prefer the job, and its owner's manager starts before the first one.
pub fn reserve_current_job(context: &Context, caller: &Caller) -> Result<JobId> {
    let (job, node) = (find_current_job(context, caller)?, &context.node);
    let account = node.accounts.find_account(job.owner, node.config.get());
    if account.is_ok_and(|account| !account.is_exempt) && !node.is_audit() {
        (context
            .registry
            .update_flags(job.owner, |key, flags| flags.reservation |= *key == job.key))
        .map_err(|cause| {
            Refusal::from_error(Reason::BadRequest, "the reservation could not be saved", cause)
        })?;
    }
    Ok(job.id)
}
