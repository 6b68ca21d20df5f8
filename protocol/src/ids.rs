//! The identifiers of users, schedulers and jobs.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Uid(pub u32);

impl Uid {
    pub const ROOT: Self = Self(0);

    pub fn is_root(self) -> bool {
        self == Self::ROOT
    }
}

impl fmt::Display for Uid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Uid {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}

impl From<nix::unistd::Uid> for Uid {
    fn from(uid: nix::unistd::Uid) -> Self {
        Self(uid.as_raw())
    }
}

impl From<Uid> for nix::unistd::Uid {
    fn from(uid: Uid) -> Self {
        Self::from_raw(uid.0)
    }
}

/// Displays and serializes as the scheduler spells its own name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum SchedulerKind {
    Slurm,
    #[serde(rename = "HTCondor")]
    HtCondor,
}

impl SchedulerKind {
    /// The spelling in logs, arguments and qualified job ids.
    pub fn as_lowercase(self) -> &'static str {
        match self {
            Self::Slurm => "slurm",
            Self::HtCondor => "htcondor",
        }
    }
}

impl fmt::Display for SchedulerKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for SchedulerKind {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.to_lowercase().as_str() {
            "slurm" => Ok(Self::Slurm),
            "htcondor" | "condor" => Ok(Self::HtCondor),
            _ => Err("the scheduler must be slurm or htcondor"),
        }
    }
}

/// A job as its owner names it. A requeued job keeps its `JobId`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobId {
    pub scheduler: SchedulerKind,
    pub id: String,
}

impl JobId {
    pub fn new(scheduler: SchedulerKind, id: impl Into<String>) -> Self {
        Self { scheduler, id: id.into() }
    }

    /// For example `slurm:12`.
    pub fn to_qualified(&self) -> String {
        format!("{}:{}", self.scheduler.as_lowercase(), self.id)
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} job {}", self.scheduler, self.id)
    }
}
