use std::time::{Duration, SystemTime};

use nrao_protocol::ids::{JobId, SchedulerKind, Uid};
use nrao_protocol::message::SelectionReason;
use nrao_protocol::refusal::Reason;
use nrao_session_helper::model::{Job, JobKey, JobUnavailable};
use nrao_session_helper::policy::job_selection::{
    SelectionError, find_job_by_id, select_job, sort_by_preference,
};

fn create_job(id: u32) -> Job {
    let job_id = JobId::new(SchedulerKind::Slurm, id.to_string());
    Job::new(job_id, JobKey(format!("node_{id}")), Uid(1000), SystemTime::UNIX_EPOCH)
}

#[test]
fn newest_job_comes_first_and_ties_go_to_the_higher_id() {
    let mut jobs = [8, 9, 10, 2].map(create_job);
    jobs[3].started += Duration::from_secs(1);
    sort_by_preference(&mut jobs);
    assert_eq!(jobs.map(|job| job.id.id), ["2", "10", "9", "8"]);
}

#[test]
fn source_precedes_pin_reservation_and_age() {
    let mut jobs = [1, 2, 3, 4, 5].map(create_job);
    (jobs[1].flags.pinned, jobs[2].flags.reservation) = (true, true);
    let source = jobs[0].id.clone();
    for (index, expected_id, expected_reason, require_unique_job) in [
        (0, "1", SelectionReason::Source, true),
        (1, "2", SelectionReason::Pinned, true),
        (2, "3", SelectionReason::Reservation, true),
        (3, "5", SelectionReason::Newest, false),
        (4, "5", SelectionReason::OnlyJob, false),
    ] {
        let selected =
            select_job(jobs[index..].into(), Some(&source), require_unique_job, |_| Ok(()));
        let selection = selected.unwrap().selection;
        assert_eq!((&*selection.job.id, selection.reason), (expected_id, expected_reason));
        assert_eq!((selection.other_count, selection.others.len()), (4 - index, 4 - index));
        assert!(!selection.others.contains(&selection.job));
    }
}

#[test]
fn job_that_is_unavailable_only_for_now_still_makes_the_choice_ambiguous() {
    for unavailable_id in ["1", "2"] {
        let open = |job: &Job| {
            if job.id.id == unavailable_id { Err(JobUnavailable::Starting) } else { Ok(()) }
        };
        let result = select_job([1, 2].map(create_job).into(), None, true, open);
        assert!(matches!(result, Err(SelectionError::Ambiguous)));
        let open = |job: &Job| {
            if job.id.id == unavailable_id { Err(JobUnavailable::Suspended) } else { Ok(()) }
        };
        let selected = select_job([1, 2].map(create_job).into(), None, true, open).unwrap();
        assert_eq!(selected.selection.reason, SelectionReason::OnlyJob);
    }
}

#[test]
fn ending_job_is_the_last_cause_to_be_reported() {
    let open = |job: &Job| -> Result<(), _> {
        Err(if job.id.id == "2" { JobUnavailable::Ending } else { JobUnavailable::Suspended })
    };
    let Err(SelectionError::Unavailable(failures)) =
        select_job([1, 2].map(create_job).into(), None, true, open)
    else {
        panic!("no job accepts the login");
    };
    let reasons: Vec<_> = failures.iter().map(|(_, failure)| failure.get_reason()).collect();
    assert_eq!(reasons, [Reason::Suspended, Reason::Ending]);
}

#[test]
fn job_is_found_by_any_id_that_matches_it_alone() {
    let mut jobs = [12, 1, 2, 12].map(create_job);
    for (job, id) in jobs[1..].iter_mut().zip(["12.0", "120.0"]) {
        job.id = JobId::new(SchedulerKind::HtCondor, id);
    }
    let find = |input| find_job_by_id(&jobs, input).map(|job| &*job.key.0);
    assert_eq!(find("Slurm:12"), Ok("node_12"));
    assert_eq!(find("12.0"), Ok("node_1"));
    assert_eq!(find(" 120"), Ok("node_2"));
    assert_eq!(
        find("12").unwrap_err(),
        r#""12" could be any of slurm:12, htcondor:12.0, slurm:12"#
    );
    assert!(find("1").unwrap_err().starts_with(r#""1" is not one of your jobs"#));
    assert_eq!(find_job_by_id(&[], "1").unwrap_err(), "you have no job on this node");
}
