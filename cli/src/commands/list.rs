//! `nrao-job list`.

use std::collections::BTreeMap;

use anyhow::Result;
use nrao_config::units::{Megabytes, Seconds};
use nrao_protocol::ids::Uid;
use nrao_protocol::limits::Limits;
use nrao_protocol::message::Usage;
use serde::Serialize;

use crate::helper;
use crate::output::{self, format_optional};
use crate::system::Host;
use crate::system::accounts::find_user_by_uid;

#[derive(Serialize)]
struct Row {
    scheduler: &'static str,
    job: String,
    user: String,
    uid: Uid,
    state: String,
    pinned: bool,
    reservation: bool,
    #[serde(flatten)]
    limits: Limits,
    #[serde(flatten)]
    usage: Usage,
}

pub fn run(host: &Host, json: bool) -> Result<()> {
    let mut names = BTreeMap::new();
    let rows = helper::list_jobs(host)?.into_iter().map(|status| Row {
        scheduler: status.job.scheduler.as_lowercase(),
        job: status.job.id,
        user: names.entry(status.uid).or_insert_with(|| get_user_name(status.uid)).clone(),
        uid: status.uid,
        state: status.state,
        pinned: status.pinned,
        reservation: status.reservation,
        limits: status.limits,
        usage: status.usage,
    });
    let rows: Vec<Row> = rows.collect();
    output::print(json, &rows, || format_rows(&rows))
}

fn get_user_name(uid: Uid) -> String {
    find_user_by_uid(uid).map_or(uid.to_string(), |user| user.name)
}

fn format_rows(rows: &[Row]) -> String {
    let headers = [
        "SCHEDULER",
        "JOB",
        "USER",
        "STATE",
        "CPUS",
        "MEMORY",
        "USED",
        "CPU-TIME",
        "IDLE",
        "LOGINS",
        "DESKTOPS",
    ];
    output::format_table(
        headers,
        rows.iter().map(|row| {
            let displays = row.usage.desktops.iter().map(|display| format!(":{display}"));
            [
                row.scheduler.into(),
                row.job.clone(),
                row.user.clone(),
                row.state.clone()
                    + if row.reservation { ",reservation" } else { "" }
                    + if row.pinned { ",pinned" } else { "" },
                format_optional(row.limits.cpus),
                format_optional(row.limits.memory_bytes.map(Megabytes::from_bytes)),
                format_optional(row.usage.memory_used_bytes.map(Megabytes::from_bytes)),
                format_optional(row.usage.cpu_seconds.map(Seconds)),
                format_optional(row.usage.idle_seconds.map(Seconds)),
                row.usage.logins.to_string(),
                format_optional(displays.reduce(|all, display| all + "," + &display)),
            ]
        }),
    )
}
