//! Access to the node: cgroups, processes, devices, mounts, systemd, logind and NSS. No decisions.

pub mod activation;
pub mod backoff;
mod bus;
pub mod cgroup;
pub mod command;
pub mod devices;
pub mod events;
pub mod files;
pub mod interfaces;
mod keep_alive;
pub mod keep_alive_process;
pub mod kernel;
mod logind;
mod manager_probe;
mod mount_table;
pub mod mounts;
pub mod nss;
pub mod process;
pub mod process_snapshot;
pub mod reaper;
pub mod resolver;
pub mod scope_watcher;
pub mod systemd;
pub mod timeout;
pub mod tmux;
pub mod user_slice;

use std::io;
use std::time::Duration;

use crate::model::JobUnavailable;

#[derive(Debug, thiserror::Error)]
pub enum SystemError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("timed out after {timeout:?} waiting for {operation}")]
    Timeout { operation: String, timeout: Duration },
    #[error("{program} failed: {stderr:?}")]
    Command { program: String, stderr: String },
    #[error("D-Bus: {0}")]
    Bus(String),
    #[error("uid {0} is not known to NSS")]
    UnknownUser(nrao_protocol::ids::Uid),
    #[error("{0} is not owned by root")]
    NotOwnedByRoot(cgroup::Cgroup),
}

pub type Result<T> = std::result::Result<T, SystemError>;

impl From<SystemError> for JobUnavailable {
    fn from(error: SystemError) -> Self {
        Self::Failed(error.into())
    }
}
