//! Runs a command with a timeout.

use std::io;
use std::process::{Command, Output};
use std::time::Duration;

use nrao_command::Streams;
pub use nrao_command::create_memory_file;

use super::{Result, SystemError};

/// The standard output of a command that must succeed.
pub fn read_stdout(command: &mut Command, timeout: Duration) -> Result<String> {
    let output = run(command, timeout)?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy_owned(output.stdout));
    }
    let stderr = String::from_utf8_lossy(&output.stderr).trim().into();
    Err(SystemError::Command { program: command.get_program().display().to_string(), stderr })
}

/// Kills the child after `timeout`. Takes the arguments and the environment out of `command`.
pub fn run(command: &mut Command, timeout: Duration) -> Result<Output> {
    let program = command.get_program().display().to_string();
    nrao_command::run(command.env_remove("NOTIFY_SOCKET"), Streams::default(), timeout)
        .map_err(|error| io::Error::new(error.kind(), format!("{program}: {error}")))?
        .ok_or(SystemError::Timeout { operation: program, timeout })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run_script(script: &str, timeout: Duration) -> Result<String> {
        read_stdout(Command::new("sh").args(["-c", script]), timeout)
    }

    #[test]
    fn errors_name_the_program() {
        let get_error = |script, timeout| run_script(script, timeout).unwrap_err().to_string();
        assert_eq!(
            get_error("exec sleep 600", Duration::ZERO),
            "timed out after 0ns waiting for sh"
        );
        assert_eq!(get_error("echo a >&2; false", Duration::from_secs(60)), "sh failed: \"a\"");
    }
}
