//! The helper's requests and responses. A connection carries one of each.
//!
//! The serialized names are fixed: during a package upgrade, the new module talks to the old helper.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::deadline::Deadline;
use crate::finding::Finding;
use crate::ids::{JobId, Uid};
use crate::limits::Limits;
use crate::refusal::Refusal;
use crate::stream::TimedStream;
use crate::{descriptors, frame};

/// The variables that tell programs which GPUs to use.
pub const VISIBLE_GPU_VARIABLES: [&str; 4] =
    ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"];

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Whether the user has a job that a login can be attached to. Root only.
    Check(LoginRequest),
    /// Attach the caller to a job of the user. Root only.
    #[serde(rename = "enter")]
    Attach(LoginRequest),
    /// `Check`, with no change to the node. Users may send it for their own uid.
    Explain(LoginRequest),
    /// The helper's findings for `nrao-job doctor`. Root only.
    #[serde(rename = "examine")]
    Diagnose,
    /// The caller's jobs, or all jobs for root.
    List,
    /// Pin one of the caller's jobs for their next logins, or with `None` clear the pin.
    #[serde(rename = "use")]
    Pin(Option<String>),
    /// The job that the caller runs in.
    Current,
    /// `Current`, and flag that job as a reservation.
    Reserve,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoginRequest {
    pub uid: Uid,
    /// How much longer the caller waits, not counting the query about `connection`.
    #[serde(rename = "patience_ms")]
    pub timeout_ms: u32,
    /// Set if the helper may query which job the connection comes from.
    #[serde(default)]
    pub connection: Option<Connection>,
    /// Refuse if several jobs accept the login and only their start times order them.
    #[serde(default, rename = "without_guessing")]
    pub require_unique_job: bool,
    #[serde(default, rename = "wishes")]
    pub options: SessionOptions,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Connection {
    pub client: SocketAddr,
    pub server: SocketAddr,
}

/// The module's options that the helper acts on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SessionOptions {
    pub node_name: Option<String>,
    #[serde(rename = "without_x11")]
    pub disable_x11: bool,
    #[serde(rename = "without_folders")]
    pub disable_private_mounts: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Response {
    Admitted(JobSelection),
    #[serde(rename = "placed")]
    Attached(SessionSetup),
    Refused(Refusal),
    Jobs(Vec<JobStatus>),
    Pinned(Option<JobId>),
    Job(JobId),
    Findings(Vec<Finding>),
}

impl Request {
    /// Connects, sends the request and returns the response.
    pub fn send(&self, socket: impl AsRef<Path>, deadline: Deadline) -> io::Result<Response> {
        let mut stream = TimedStream::connect_to_root(socket.as_ref(), deadline)?;
        // A helper at its request limit refuses without reading, which can fail the write.
        let write_result = frame::send(&mut stream, self);
        let mut response = frame::receive(&mut stream, frame::MAX_RESPONSE_BYTES)
            .or_else(|error| write_result.and(Err(error)))?;
        if let Response::Attached(SessionSetup { mounts, namespaces, .. }) = &mut response
            && !(mounts.is_empty() && namespaces.is_empty())
        {
            let trees = mounts.iter_mut().map(|mount| &mut mount.tree);
            let fields = trees.chain(namespaces.iter_mut().map(|entry| &mut entry.descriptor));
            for (field, descriptor) in fields.zip(descriptors::receive(&stream)?) {
                *field = Some(descriptor);
            }
        }
        Ok(response)
    }
}

impl Response {
    pub fn send(&self, stream: &mut TimedStream) -> io::Result<()> {
        frame::send(stream, self)?;
        match self {
            Self::Attached(SessionSetup { mounts, namespaces, .. })
                if !(mounts.is_empty() && namespaces.is_empty()) =>
            {
                let trees = mounts.iter().map(|mount| &mount.tree);
                let fields = trees.chain(namespaces.iter().map(|entry| &entry.descriptor));
                descriptors::send(stream, &fields.flatten().map(AsFd::as_fd).collect::<Vec<_>>())
            }
            _ => Ok(()),
        }
    }
}

/// The job that a login gets.
#[derive(Debug, Serialize, Deserialize)]
pub struct JobSelection {
    pub job: JobId,
    #[serde(rename = "basis")]
    pub reason: SelectionReason,
    /// The first few of the user's other jobs.
    pub others: Vec<JobId>,
    pub other_count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SelectionReason {
    OnlyJob,
    /// The connection comes from the job.
    Source,
    Pinned,
    Reservation,
    Newest,
}

impl fmt::Display for SelectionReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// What the module applies to a login that the helper has attached to a job.
#[derive(Debug, Serialize, Deserialize)]
pub struct SessionSetup {
    #[serde(rename = "choice")]
    pub selection: JobSelection,
    pub limits: Limits,
    /// The node's GPU device files. Only a process in the job can test which of them it may open.
    pub gpu_files: Vec<PathBuf>,
    pub environment: Vec<(String, String)>,
    pub mounts: Vec<Mount>,
    #[serde(default)]
    pub namespaces: Vec<Namespace>,
    /// The `TMUX_TMPDIR` to create and set, unless the default already leads to this job's server.
    pub tmux_directory: Option<PathBuf>,
    /// Messages for the user about parts of the job that the login does not get.
    pub notes: Vec<String>,
}

/// A directory that the job has a private version of.
#[derive(Debug, Serialize, Deserialize)]
pub struct Mount {
    #[serde(rename = "folder")]
    pub path: PathBuf,
    /// The same directory's path in the node's mount namespace, if open_tree(2) is unavailable.
    pub source: Option<PathBuf>,
    /// A detached copy of the job's mount, or with `source` the job's directory itself.
    /// It follows the response as a descriptor.
    #[serde(skip)]
    pub tree: Option<OwnedFd>,
}

/// A namespace that root has created for the job.
#[derive(Debug, Serialize, Deserialize)]
pub struct Namespace {
    pub kind: NamespaceKind,
    /// It follows the descriptors of the mounts.
    #[serde(skip)]
    pub descriptor: Option<OwnedFd>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NamespaceKind {
    Ipc,
    Pid,
    User,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct JobStatus {
    pub job: JobId,
    pub uid: Uid,
    /// `running`, or the reason for which a login to this job would be refused.
    pub state: String,
    pub pinned: bool,
    pub reservation: bool,
    pub limits: Limits,
    pub usage: Usage,
}

/// `None` stands for a value that the job's cgroups do not count.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub memory_used_bytes: Option<u64>,
    pub cpu_seconds: Option<u64>,
    /// `None` until the job's CPU counter has been sampled twice.
    pub idle_seconds: Option<u64>,
    /// Open ssh connections.
    pub logins: u32,
    /// The display numbers of the job's VNC servers.
    pub desktops: Vec<u32>,
}
