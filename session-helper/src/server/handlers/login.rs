//! The requests of the module's account and session hooks, and of `nrao-job explain`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use nrao_protocol::deadline::Deadline;
use nrao_protocol::ids::JobId;
use nrao_protocol::message::{JobSelection, LoginRequest, SessionSetup};
use nrao_protocol::refusal::{Reason, Refusal};

use super::{Result, check_scans};
use crate::attach::{Caller, attach_login};
use crate::context::Context;
use crate::login_memory::check_free_memory;
use crate::model::{Job, JobUnavailable};
use crate::policy::job_selection::{SelectedJob, SelectionError, select_job};
use crate::scheduler::JobHandle;
use crate::system::tmux;
use crate::workers::user_reconciler::UserReconciler;

type Selected<'a> = SelectedJob<Box<dyn JobHandle + 'a>>;

pub fn explain_login(context: &Context, request: &LoginRequest) -> Result<JobSelection> {
    Ok(find_job(context, request)?.0.selection)
}

pub fn check_login(
    reconciler: &Arc<UserReconciler>,
    mut request: LoginRequest,
) -> Result<JobSelection> {
    let registry = &reconciler.context.registry;
    // With a pin the source can only choose another job, and the query takes time.
    (request.connection).take_if(|_| {
        registry.take_snapshot(Some(request.uid)).jobs.iter().any(|job| job.flags.pinned)
    });
    Ok(admit_login(reconciler, &request)?.0.selection)
}

pub fn attach_caller(
    reconciler: &Arc<UserReconciler>,
    request: &LoginRequest,
    caller: &Caller,
) -> Result<SessionSetup> {
    let context = &*reconciler.context;
    let (SelectedJob { job, mut handle, selection }, deadline) = admit_login(reconciler, request)?;
    let result = attach_login(context, &job, handle.as_mut(), caller, &request.options, deadline);
    let environment = result.map_err(|failure| match failure {
        JobUnavailable::Failed(error) => Refusal::from_attach_error(&job.id, error),
        failure => failure.to_refusal(&job.id),
    })?;
    Ok(SessionSetup {
        selection,
        tmux_directory: tmux::choose_directory(&job, &handle.get_cgroups(), &environment.mounts),
        limits: handle.read_limits(),
        gpu_files: context.node.kernel.list_gpu_files(),
        environment: environment.variables,
        mounts: environment.mounts,
        namespaces: environment.namespaces,
        notes: environment.notes,
    })
}

/// The user manager must have its limits before pam_systemd starts it.
fn admit_login<'a>(
    reconciler: &'a Arc<UserReconciler>,
    request: &LoginRequest,
) -> Result<(Selected<'a>, Deadline)> {
    let (selected, deadline) = find_job(&reconciler.context, request)?;
    reconciler.ensure_limits(&selected.job, deadline).map_err(|cause| {
        let summary = "your background services could not be confined to your job";
        Refusal::from_error(Reason::ManagerLimitsFailed, summary, cause)
            .with_job(selected.job.id.clone())
    })?;
    Ok((selected, deadline))
}

/// Changes nothing. Also returns the request's deadline, extended by the query about its source.
fn find_job<'a>(context: &'a Context, request: &LoginRequest) -> Result<(Selected<'a>, Deadline)> {
    let (registry, owner) = (&context.registry, Some(request.uid));
    // A little before the module times out, so that the user gets the real reason.
    let timeout = Duration::from_millis(request.timeout_ms.min(60_000).into()).mul_f32(0.9);
    // The other half is for the attach.
    let (mut deadline, mut retry_deadline) =
        (Deadline::after(timeout), Deadline::after(timeout / 2));
    let (mut source, mut has_waited) = (None, false);

    let mut snapshot = registry.take_snapshot(owner);
    // The job that the user expects may be newer than the last scan.
    if snapshot.is_pending() {
        registry.wait_for_scan();
        snapshot = registry.take_snapshot(owner);
    }
    loop {
        let mut jobs = std::mem::take(&mut snapshot.jobs);
        if let Some(name) = &request.options.node_name {
            jobs.retain(|job| {
                registry.find_scheduler(job).is_some_and(|s| s.is_on_node(job, name))
            });
        }
        if jobs.len() > 1 && source.is_none() {
            let start = Instant::now();
            source = Some(find_source_job(context, request, &jobs));
            [deadline, retry_deadline] =
                [deadline, retry_deadline].map(|d| d.extended_by(start.elapsed()));
        }
        // A job that times out leaves time for the next.
        let open = |job: &Job| {
            let handle = registry.open(job, deadline.halved())?;
            check_login_allowed(handle.as_ref(), deadline).map(|()| handle)
        };
        let source_job = source.as_ref().and_then(Option::as_ref);
        let failures = match select_job(jobs, source_job, request.require_unique_job, open) {
            Ok(selected) => return Ok((selected, deadline)),
            Err(SelectionError::Unavailable(failures)) => failures,
            Err(SelectionError::Ambiguous) => {
                let advice = "you have several jobs here. Log in from within one, \
                              or pin one by running `nrao-job use JOB` in it.";
                return Err(Refusal::new(Reason::SeveralJobs, advice).into());
            }
        };

        let is_starting =
            failures.iter().any(|(_, cause)| matches!(cause, JobUnavailable::Starting));
        if is_starting && !retry_deadline.is_expired() {
            registry.wait_for_scan();
            snapshot = registry.take_snapshot(owner);
        } else if !snapshot.is_complete() && !std::mem::replace(&mut has_waited, true) {
            snapshot = registry.wait_for_snapshot(owner, retry_deadline);
        } else if let Some((id, failure)) = failures.first() {
            return Err(failure.to_refusal(id).into());
        } else {
            return check_scans(&snapshot).and(Err(describe_missing_job(context).into()));
        }
    }
}

/// The checks that apply to a new login and not to a migration.
pub fn check_login_allowed(
    handle: &dyn JobHandle,
    deadline: Deadline,
) -> std::result::Result<(), JobUnavailable> {
    handle.check_ssh_enabled(deadline)?;
    check_free_memory(&handle.get_cgroups())
}

/// The job that the connection comes from, according to the machine at its other end.
fn find_source_job(context: &Context, request: &LoginRequest, jobs: &[Job]) -> Option<JobId> {
    let (connection, timeout) =
        (request.connection?, context.node.config.get().get_source_timeout());
    (context.registry.list_schedulers().filter(|_| !timeout.is_zero()))
        .filter(|scheduler| jobs.iter().any(|job| job.id.scheduler == scheduler.get_kind()))
        .find_map(|s| Some(JobId::new(s.get_kind(), s.find_source_job(connection, timeout)?)))
}

fn describe_missing_job(context: &Context) -> Refusal {
    let list_schedulers = || context.registry.list_schedulers();
    let commands: Vec<_> = list_schedulers().filter_map(|s| s.get_submit_command()).collect();
    let how = if commands.is_empty() {
        String::new()
    } else {
        format!(" with {}", commands.join(" or "))
    };
    let advice = format!("you have no running job here. Start one{how}, and log in once it runs.");
    let hints = list_schedulers().filter_map(|scheduler| scheduler.get_no_job_hint());
    Refusal::new(Reason::NoJob, hints.fold(advice, |advice, hint| advice + "\n" + hint))
}
