//! PAM service files: parsing, evaluating, checking and editing them.

pub mod check;
mod control;
mod dispatch;
pub mod edit;
pub mod evaluate;
pub mod expand;
#[cfg(test)]
mod fixture;
#[cfg(test)]
mod libpam_tests;
mod lists;
pub mod migrate;
pub mod parse;
pub mod roles;
pub mod subject;

pub const DIRECTORY: &str = "/etc/pam.d";
pub const SSHD: &str = "sshd";
