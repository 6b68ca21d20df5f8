//! The optional configuration files, and the PAM module's options.
//!
//! All but `submit` and `suggest` runs inside sshd, so it must not panic.
#![forbid(unsafe_code)]
#![deny(clippy::expect_used, clippy::panic, clippy::indexing_slicing)]

pub mod accounts;
mod error;
pub mod node;
pub mod options;
mod parse;
pub mod submit;
pub mod suggest;
pub mod units;

pub use self::error::ConfigError;
