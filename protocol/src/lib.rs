//! What the module, the helper and the CLI share: ids, messages, framing and paths.
//!
//! This code runs inside sshd, so it starts no thread and must not panic.
#![forbid(unsafe_code)]
#![deny(clippy::expect_used, clippy::panic, clippy::indexing_slicing)]

pub mod deadline;
pub mod descriptors;
pub mod finding;
pub mod frame;
pub mod ids;
pub mod job_cgroup;
pub mod limits;
pub mod message;
pub mod paths;
pub mod refusal;
pub mod stream;
