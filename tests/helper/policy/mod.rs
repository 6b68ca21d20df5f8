//! The pure decisions, case by case.

mod job_selection;
mod migration;
mod user_plan;

use std::time::{Duration, SystemTime};

use nrao_session_helper::model::Activity;
use nrao_session_helper::policy::idleness::{CpuUse, is_reported, update_activity};

#[test]
fn idleness_counts_from_its_first_interval_and_is_reported_at_the_threshold() {
    let (minute, mut activity) = (Duration::from_secs(60), Activity::Unknown);
    let get_time = |minutes: u32| SystemTime::UNIX_EPOCH + minute * minutes;
    let actual = [(1, 29), (2, 30), (3, 0), (4, 0), (5, 0), (6, 60)].map(|(end, cpu_seconds)| {
        let usage = CpuUse {
            cpu_time: Duration::from_secs(cpu_seconds),
            interval: minute,
            end: get_time(end),
        };
        activity = update_activity(activity, &usage, 0.5, Some(minute * 2));
        activity
    });
    let idle = |since, reported| Activity::Idle { since: get_time(since), reported };
    let busy = Activity::Busy;
    assert_eq!(actual, [idle(0, false), busy, idle(2, false), idle(2, true), idle(2, true), busy]);
    assert_eq!(actual.map(is_reported), [false, false, false, true, true, false]);
}
