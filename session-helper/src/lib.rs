//! The root daemon behind the PAM module. A module imports only those that are listed below it.

pub mod daemon;

pub mod server;

pub mod workers;

pub mod attach;

pub mod context;

pub mod login_memory;

pub mod action_log;
pub mod state;

pub mod scheduler;

pub mod config_store;

pub mod policy;
pub mod system;

pub mod model;
