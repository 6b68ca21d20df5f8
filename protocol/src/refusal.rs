//! Why a login or a request is refused.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::ids::JobId;

/// Displays as the log's `reason=` value, such as `no-job`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    NoJob,
    Starting,
    Suspended,
    Ending,
    /// The job runs, but has no cgroup that a login can join.
    #[serde(rename = "no-place")]
    NotAttachable,
    NoMemory,
    SshDisabled,
    SeveralJobs,
    NoHelper,
    ScanFailed,
    CheckFailed,
    #[serde(rename = "fence-failed")]
    ManagerLimitsFailed,
    #[serde(rename = "placement-failed")]
    AttachFailed,
    UnknownUser,
    Busy,
    NotRoot,
    BadRequest,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub reason: Reason,
    pub job: Option<JobId>,
    /// For the user: the reason, and what to do next.
    pub advice: String,
    /// For the admin: the error behind the refusal.
    pub cause: Option<String>,
}

impl Refusal {
    pub fn new(reason: Reason, advice: impl Into<String>) -> Self {
        Self { reason, job: None, advice: advice.into(), cause: None }
    }

    /// A refusal that an error on the node causes, and not the state of the user's jobs.
    pub fn from_error(reason: Reason, summary: &str, cause: impl fmt::Display) -> Self {
        let advice = format!("{summary}. Try again, and tell an administrator if it persists.");
        Self { cause: Some(cause.to_string()), ..Self::new(reason, advice) }
    }

    pub fn from_attach_error(job: &JobId, cause: impl fmt::Display) -> Self {
        let summary = format!("the login could not be put in your {job}");
        Self::from_error(Reason::AttachFailed, &summary, cause).with_job(job.clone())
    }

    pub fn with_job(self, job: JobId) -> Self {
        Self { job: Some(job), ..self }
    }
}
