//! Nodes and reservations, in the form that both backends return.

use std::fmt;

use anyhow::{Result, bail};
use nrao_config::units::Seconds;
use nrao_protocol::ids::JobId;
use serde::Serialize;

/// What a reservation's job publishes once the node's helper has registered it.
pub const READY_STATE: &str = "nrao-ready";
/// What it publishes while the helper does not respond.
pub const NO_HELPER_STATE: &str = "nrao-no-helper";
/// A site may forbid publishing, so a job that has run for longer than this is ready too.
const ASSUME_READY_SECONDS: u64 = 30;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Resources {
    pub cpus: u32,
    pub memory_mb: u64,
    pub gpus: u32,
}

impl Resources {
    pub fn fits_in(self, available: Self) -> bool {
        self.cpus <= available.cpus
            && self.memory_mb <= available.memory_mb
            && self.gpus <= available.gpus
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Node {
    pub name: String,
    /// As the scheduler names it.
    pub state: String,
    pub total: Resources,
    /// Zero on a node that accepts no jobs.
    pub free: Resources,
    pub sockets: Option<u32>,
}

impl Node {
    /// With or without its domain.
    pub fn has_name(&self, name: &str) -> bool {
        [self.name.as_str(), self.name.split('.').next().unwrap_or_default()].contains(&name)
    }
}

/// Every token in it has passed `parse_safe_token`.
pub struct SubmitRequest {
    pub resources: Resources,
    pub is_whole_node: bool,
    pub time_limit: Seconds,
    pub node: Option<String>,
    pub excluded_nodes: Vec<String>,
    /// The job's command.
    pub command: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Pending,
    Starting,
    /// A login will work.
    Ready,
    Suspended,
    Held,
}

impl State {
    /// The state of a running job, with the reason for which it is not ready.
    pub(super) fn from_published(
        published: &str,
        age_seconds: u64,
    ) -> (Self, Option<&'static str>) {
        match published {
            NO_HELPER_STATE => (Self::Starting, Some("the node does not take logins")),
            _ if published == READY_STATE || age_seconds > ASSUME_READY_SECONDS => {
                (Self::Ready, None)
            }
            _ => (Self::Starting, None),
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

pub struct Reservation {
    pub job: JobId,
    pub state: State,
    /// The scheduler's reason for which it is not ready.
    pub reason: Option<String>,
    pub node: Option<String>,
    pub seconds_left: Option<u64>,
    pub time_limit: Option<Seconds>,
}

impl Reservation {
    /// For example `pending (Resources)`.
    pub fn format_state(&self) -> String {
        let reason = self.reason.as_ref().map_or_default(|reason| format!(" ({reason})"));
        format!("{}{reason}", self.state)
    }

    pub fn format_ssh_command(&self) -> Option<String> {
        let node = self.node.as_ref().filter(|_| self.state == State::Ready)?;
        Some(format!("ssh {node}"))
    }
}

/// The reservation with `id`, or else the only one. HTCondor's `12` stands for `12.0`.
pub fn find_reservation(mut all: Vec<Reservation>, id: Option<&str>) -> Result<Reservation> {
    let ids: Vec<_> = all.iter().map(|reservation| reservation.job.id.clone()).collect();
    all.retain(|other| id.is_none_or(|id| other.job.id == id || other.job.id == format!("{id}.0")));
    match (all.pop(), id) {
        (Some(only), _) if all.is_empty() => Ok(only),
        (Some(_), _) => bail!("you have several reservations, so name one: {}", ids.join(", ")),
        (None, None) => bail!("you have no reservation"),
        (None, Some(id)) => {
            bail!("{id} is not a reservation of yours; `nrao-job status` lists those")
        }
    }
}
