//! What a job may use.

use serde::{Deserialize, Serialize};

/// `None` stands for a resource that the scheduler does not limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub cpus: Option<u32>,
    pub memory_bytes: Option<u64>,
}
