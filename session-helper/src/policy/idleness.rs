//! When a job counts as idle, and when that is reported.

use std::time::{Duration, SystemTime};

use crate::model::Activity;

/// The job's CPU use between two samples.
pub struct CpuUse {
    pub cpu_time: Duration,
    pub interval: Duration,
    pub end: SystemTime,
}

/// `idle_fraction` is of one CPU. An idle period is reported once it has lasted `report_after`.
pub fn update_activity(
    previous: Activity,
    usage: &CpuUse,
    idle_fraction: f64,
    report_after: Option<Duration>,
) -> Activity {
    let (since, reported) = match previous {
        _ if usage.cpu_time >= usage.interval.mul_f64(idle_fraction) => return Activity::Busy,
        Activity::Idle { since, reported } => (since, reported),
        Activity::Unknown | Activity::Busy => (usage.end - usage.interval, false),
    };
    let is_due = report_after.is_some_and(|duration| since + duration <= usage.end);
    Activity::Idle { since, reported: reported || is_due }
}

pub fn is_reported(activity: Activity) -> bool {
    matches!(activity, Activity::Idle { reported: true, .. })
}
