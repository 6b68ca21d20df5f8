//! Runs external commands, each with a timeout.

use std::io;
use std::process::{Child, Command, ExitStatus, Output};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigHandler, Signal, signal};
use nrao_command::Streams;

use super::wait_until;

/// Twice systemd's default `TimeoutStopSec=`, for a `systemctl restart`.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(180);

/// `SIG_IGN` survives execve(2). With it the kernel reaps every child, and its exit status is lost.
#[allow(unsafe_code)]
pub fn reset_sigchld() {
    // SAFETY: `SIG_DFL` installs no handler, and the previous disposition is not used.
    let _ = unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) };
}

/// Returns the command's stdout, or an error with its stderr.
pub fn run_command(program: &str, args: &[&str]) -> Result<String> {
    run_with_stdin(Command::new(program).args(args), "")
}

pub fn run_with_stdin(command: &mut Command, input: &str) -> Result<String> {
    let streams = Streams { stdin: input.as_bytes(), inherits_stderr: false };
    let Output { status, stdout, stderr } = run_with_timeout(command, streams, COMMAND_TIMEOUT)?;
    let [stdout, stderr] = [stdout, stderr].map(String::from_utf8_lossy_owned);
    let reason = if stderr.trim().is_empty() { &stdout } else { &stderr };
    ensure!(status.success(), "{} failed: {}", command.get_program().display(), reason.trim());
    Ok(stdout)
}

/// Kills the command after `timeout`. It inherits stderr, and can prompt on the terminal.
pub fn capture_stdout(command: &mut Command, timeout: Duration) -> Result<(ExitStatus, String)> {
    let streams = Streams { inherits_stderr: true, ..Streams::default() };
    let output = run_with_timeout(command, streams, timeout)?;
    Ok((output.status, String::from_utf8_lossy_owned(output.stdout)))
}

fn run_with_timeout(command: &mut Command, streams: Streams, timeout: Duration) -> Result<Output> {
    let program = command.get_program().display().to_string();
    nrao_command::run(command, streams, timeout)
        .with_context(|| format!("cannot run {program}"))?
        .with_context(|| format!("{program} timed out after {timeout:?}"))
}

/// `None` if the child is still running after `timeout`.
pub fn wait_for_exit(child: &mut Child, timeout: Duration) -> io::Result<Option<ExitStatus>> {
    wait_until(timeout, || !matches!(child.try_wait(), Ok(None)));
    child.try_wait()
}

pub fn is_on_path(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|directory| directory.join(program).is_file())
}

pub fn is_unit_active(unit: &str) -> bool {
    run_command("systemctl", &["is-active", unit]).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failure_reports_stderr_or_else_stdout() {
        let get_error = |script| run_command("sh", &["-c", script]).unwrap_err().to_string();
        assert_eq!(get_error("echo out; echo err >&2; exit 1"), "sh failed: err");
        assert_eq!(get_error("echo out; exit 1"), "sh failed: out");
    }

    #[test]
    fn hanging_or_stopped_command_times_out() {
        for script in ["exec sleep 600", "kill -STOP $$"] {
            let timeout = Duration::from_millis(100);
            let error = capture_stdout(Command::new("sh").args(["-c", script]), timeout);
            assert_eq!(error.unwrap_err().to_string(), "sh timed out after 100ms");
        }
    }
}
