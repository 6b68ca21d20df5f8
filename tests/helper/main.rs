//! The helper's policy, handlers and workers, with a fake scheduler, kernel, systemd and clock.
#![allow(clippy::unwrap_used)]

mod attach;
mod cleanup;
mod fake;
mod harness;
mod login;
mod memory;
mod migration;
mod policy;
mod requests;
mod scans;
mod simulation;
mod stored_formats;
mod users;
