//! Which of a user's jobs a login gets, and which one a typed id names.

use nrao_protocol::ids::JobId;
use nrao_protocol::message::{JobSelection, SelectionReason};

use crate::model::{Job, JobUnavailable};

const MAX_OTHER_JOBS: usize = 5;
const MAX_JOBS_IN_MESSAGE: usize = 20;

/// The order in which a login tries jobs: the pinned one, reservations, the rest; newest first.
pub fn sort_by_preference(jobs: &mut [Job]) {
    // Of two numeric ids, the longer one is the higher.
    let get_rank =
        |job: &Job| (job.flags.pinned, job.flags.reservation, job.started, job.id.id.len());
    jobs.sort_by(|a, b| (get_rank(b), &b.id.id).cmp(&(get_rank(a), &a.id.id)));
}

pub struct SelectedJob<Handle> {
    pub job: Job,
    pub handle: Handle,
    pub selection: JobSelection,
}

#[derive(Debug)]
pub enum SelectionError {
    /// Several jobs could take the login, and `require_unique_job` is set.
    Ambiguous,
    /// The jobs that were tried, the most informative first. Empty if the user has no job.
    Unavailable(Vec<(JobId, JobUnavailable)>),
}

/// Returns the first job that `open` accepts. `jobs` must all be the user's own: `source`, the job
/// that the connection comes from, only chooses among them.
pub fn select_job<Handle>(
    mut jobs: Vec<Job>,
    source: Option<&JobId>,
    require_unique_job: bool,
    mut open: impl FnMut(&Job) -> Result<Handle, JobUnavailable>,
) -> Result<SelectedJob<Handle>, SelectionError> {
    sort_by_preference(&mut jobs);
    jobs.sort_by_key(|job| Some(&job.id) != source);

    let (mut remaining, mut failures) = (jobs.iter(), Vec::new());
    while let Some(job) = remaining.next() {
        let mut reason = get_selection_reason(job, jobs.len(), source);
        match open(job) {
            Ok(handle) => {
                if reason == SelectionReason::Newest && require_unique_job {
                    let has_failed_candidate =
                        failures.iter().any(|(_, failure)| is_candidate(failure));
                    if has_failed_candidate
                        || remaining
                            .any(|other| open(other).err().as_ref().is_none_or(is_candidate))
                    {
                        return Err(SelectionError::Ambiguous);
                    }
                    reason = SelectionReason::OnlyJob;
                }
                let others = jobs.iter().filter(|other| other.key != job.key);
                let others = others.take(MAX_OTHER_JOBS).map(|other| other.id.clone()).collect();
                let other_count = jobs.len() - 1;
                let selection = JobSelection { job: job.id.clone(), reason, others, other_count };
                return Ok(SelectedJob { job: job.clone(), handle, selection });
            }
            Err(failure) => failures.push((job.id.clone(), failure)),
        }
        // Work that comes from one job must not run in another.
        if reason == SelectionReason::Source {
            break;
        }
    }
    // An ending job says least about what the user can do next.
    failures.sort_by_key(|(_, failure)| matches!(failure, JobUnavailable::Ending));
    Err(SelectionError::Unavailable(failures))
}

/// Whether the job may be the one that the user means, although it refuses a login just now.
fn is_candidate(failure: &JobUnavailable) -> bool {
    matches!(
        failure,
        JobUnavailable::Starting | JobUnavailable::NoMemory | JobUnavailable::Failed(_)
    )
}

fn get_selection_reason(job: &Job, job_count: usize, source: Option<&JobId>) -> SelectionReason {
    if job_count == 1 {
        SelectionReason::OnlyJob
    } else if source == Some(&job.id) {
        SelectionReason::Source
    } else if job.flags.pinned {
        SelectionReason::Pinned
    } else if job.flags.reservation {
        SelectionReason::Reservation
    } else {
        SelectionReason::Newest
    }
}

/// Accepts `12`, `slurm:12`, and `12` for HTCondor's `12.0`. The error is a message for the user.
pub fn find_job_by_id<'a>(jobs: &'a [Job], input: &str) -> Result<&'a Job, String> {
    let id = input.trim().to_lowercase();
    let cluster_prefix = format!("{id}.");
    let is_match = |job: &&Job| {
        let names = [job.id.to_qualified(), job.id.id.clone()];
        names.iter().any(|name| *name == id || name.starts_with(&cluster_prefix))
    };
    let format_ids = |jobs: &mut dyn Iterator<Item = &Job>| {
        let ids = jobs.take(MAX_JOBS_IN_MESSAGE).map(|job| job.id.to_qualified());
        ids.collect::<Vec<_>>().join(", ")
    };
    let matches: Vec<&Job> = jobs.iter().filter(is_match).collect();
    match matches[..] {
        // With several slurmds on one machine, a job can be listed more than once.
        [job, ..] if matches.iter().all(|other| other.id == job.id) => Ok(job),
        [] if jobs.is_empty() => Err("you have no job on this node".into()),
        [] => {
            Err(format!("{input:?} is not one of your jobs here: {}", format_ids(&mut jobs.iter())))
        }
        _ => Err(format!("{input:?} could be any of {}", format_ids(&mut matches.into_iter()))),
    }
}
