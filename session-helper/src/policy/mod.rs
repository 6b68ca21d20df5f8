//! The helper's decisions, as functions of their arguments. No I/O, no clock and no lock.

pub mod idleness;
pub mod job_selection;
pub mod memory_budget;
pub mod migration;
pub mod user_limits;
pub mod user_plan;
