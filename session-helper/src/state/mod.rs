//! What the helper remembers, in memory and in `/run/nrao-job`.
//!
//! Locks are taken in this order. Neither is held during a call that can block:
//!
//! 1. `UserReconciler::users`
//! 2. `JobRegistry::inner`
//!
//! `LoginMemoryMonitor::entries`, the schedulers' locks and all others are never held together with
//! these, or while another is taken.

pub mod health;
pub mod job_store;
pub mod registry;
pub mod signal;
pub mod user_store;

use nrao_protocol::ids::JobId;

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("format {0} is not supported")]
    UnknownFormat(u32),
    #[error("the cgroup still has logins of the ended {0}")]
    CgroupInUse(JobId),
}
