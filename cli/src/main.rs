//! `nrao-job`: the command line for admins and users.
// These macros panic if the write fails, which would stop a command partway.
#![deny(clippy::print_stderr, clippy::print_stdout)]

// Each group of modules imports only from the groups below it.
mod commands;

mod checks;
mod desktop;
mod reservation;

mod setup;

mod backend;
mod helper;
mod pam_stack;

mod output;
mod system;

use std::io;
use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    system::command::reset_sigchld();
    commands::Cli::parse().run().unwrap_or_else(|error| {
        let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
        if kind == Some(io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        output::print_stderr(format_args!("nrao-job: {error:#}"));
        ExitCode::FAILURE
    })
}
