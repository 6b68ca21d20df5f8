//! The values that all layers of the helper share. No I/O.
//!
//! The serialized names are format 1 of `/run/nrao-job`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use nrao_protocol::ids::{JobId, Uid};
use nrao_protocol::limits::Limits;
use nrao_protocol::refusal::{Reason, Refusal};
use serde::{Deserialize, Serialize};

/// Identifies one run of a job on this node, so it differs between two runs of a requeued job. Only
/// the job's scheduler can parse it, and no two schedulers produce the same one. A valid file name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobKey(pub String);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    #[serde(rename = "name")]
    pub id: JobId,
    pub key: JobKey,
    pub owner: Uid,
    pub started: SystemTime,
    #[serde(default, rename = "marks")]
    pub flags: JobFlags,
}

impl Job {
    pub fn new(id: JobId, key: JobKey, owner: Uid, started: SystemTime) -> Self {
        Self { id, key, owner, started, flags: JobFlags::default() }
    }
}

/// What the helper knows of a job and its scheduler does not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobFlags {
    pub pinned: bool,
    pub reservation: bool,
    pub activity: Activity,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    #[default]
    Unknown,
    Busy,
    Idle {
        since: SystemTime,
        /// `idle_command` has been run for this idle period.
        reported: bool,
    },
}

/// The major and the minor number of a character device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceId(pub u64, pub u64);

impl DeviceId {
    /// False for `/dev/null` and the other memory devices, terminals, and misc devices (`fuse`).
    pub fn is_hardware(&self) -> bool {
        !matches!(self.0, 1 | 4 | 5 | 10 | 136..=143)
    }
}

pub type DeviceSet = BTreeSet<DeviceId>;
/// The character devices below `/dev`.
pub type DeviceFiles = BTreeMap<DeviceId, PathBuf>;

/// What the scheduler has allocated to one job, as measured on its cgroups.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobResources {
    pub limits: Limits,
    pub cpus: Option<BTreeSet<u32>>,
    pub denied_devices: DeviceSet,
}

/// The limits of `user@UID.service`. `None` is no limit.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ManagerLimits {
    /// `AllowedCPUs=`, or on cgroup v1 a cpuset of the helper's.
    pub cpus: Option<BTreeSet<u32>>,
    /// `CPUQuota=`, in whole CPUs.
    pub cpu_count: Option<u32>,
    /// `MemoryMax=`, and on cgroup v2 `MemorySwapMax=`.
    pub memory_bytes: Option<u64>,
    pub denied_devices: DeviceSet,
    /// `DeviceAllow=` is an allow list, so it depends on the devices that exist.
    pub present_devices: Arc<DeviceFiles>,
}

impl fmt::Display for ManagerLimits {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let join = |items: Vec<String>| items.join(",");
        let cpus = self.cpus.as_ref().map(|cpus| join(cpus.iter().map(u32::to_string).collect()));
        let quota = self.cpu_count.map(|count| format!("{count}00%"));
        let memory = self.memory_bytes.map(|bytes| bytes.to_string());
        let [cpus, quota, memory] =
            [cpus, quota, memory].map(|limit| limit.unwrap_or("max".into()));
        let denied =
            join(self.denied_devices.iter().map(|id| format!("{}:{}", id.0, id.1)).collect());
        write!(f, "AllowedCPUs={cpus} CPUQuota={quota} MemoryMax={memory} denied_devices={denied}")
    }
}

/// A transient unit that keeps logind from removing a user's resources while they have a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeepAlive {
    /// Keeps `/run/user/UID`, and does not start the user manager.
    Directory,
    /// A logind session, which also keeps the user manager and its session bus.
    Session,
}

impl KeepAlive {
    pub fn get_unit(self, uid: Uid) -> String {
        let kind = if self == Self::Session { "session" } else { "directory" };
        format!("nrao-job-hold-{kind}-{uid}.service")
    }
}

/// A user, as NSS and the configuration describe them.
#[derive(Clone, Debug)]
pub struct Account {
    pub uid: Uid,
    pub gid: u32,
    pub name: String,
    pub is_exempt: bool,
    /// The uid is at least `UID_MIN` and not `nobody`, and the shell is a login shell.
    pub is_ordinary: bool,
}

/// Why no process can be attached to a job now.
#[derive(Debug, thiserror::Error)]
pub enum JobUnavailable {
    #[error("is still starting. Try again in a moment.")]
    Starting,
    #[error("is suspended. Try again when it has resumed.")]
    Suspended,
    #[error("is ending. Start a new job to log in again.")]
    Ending,
    /// The job runs, but has no cgroup for a login. The text gives the cause and the fix.
    #[error("{0}")]
    NotAttachable(&'static str),
    #[error("has too little free memory for a login. Try again when it uses less.")]
    NoMemory,
    #[error("is closed to ssh by the pool's ENABLE_SSH_TO_JOB setting.")]
    SshDisabled,
    #[error(transparent)]
    Failed(Box<dyn std::error::Error + Send + Sync>),
}

impl From<std::io::Error> for JobUnavailable {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.into())
    }
}

impl JobUnavailable {
    pub fn get_reason(&self) -> Reason {
        match self {
            Self::Starting => Reason::Starting,
            Self::Suspended => Reason::Suspended,
            Self::Ending => Reason::Ending,
            Self::NotAttachable(_) => Reason::NotAttachable,
            Self::NoMemory => Reason::NoMemory,
            Self::SshDisabled => Reason::SshDisabled,
            Self::Failed(_) => Reason::CheckFailed,
        }
    }

    pub fn to_refusal(&self, job: &JobId) -> Refusal {
        let refusal = match self {
            Self::Failed(error) => {
                let summary = format!("your {job} could not be checked");
                Refusal::from_error(self.get_reason(), &summary, error)
            }
            _ => Refusal::new(self.get_reason(), format!("your {job} {self}")),
        };
        refusal.with_job(job.clone())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AttachReason {
    Login,
    /// A login's descendant has left for a scope of the user manager. There can be very many.
    Migration,
    /// The same for a descendant of the job's own tasks, which must not share the logins' limit.
    TaskMigration,
}
