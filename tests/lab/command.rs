//! Runs commands on the host and checks their results.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

#[derive(Debug)]
pub struct CommandResult {
    pub command: String,
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn run_command(command: &mut Command) -> CommandResult {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    CommandResult {
        command: format!("{command:?}"),
        exit_code: output.status.code(),
        stdout: String::from_utf8_lossy(&output.stdout).into(),
        stderr: String::from_utf8_lossy(&output.stderr).into(),
    }
}

impl CommandResult {
    pub fn is_success(&self) -> bool {
        self.exit_code == Some(0)
    }

    /// Asserts exit code 0, and returns the trimmed stdout.
    #[track_caller]
    pub fn assert_success(self) -> String {
        assert!(self.is_success(), "{self:#?}");
        self.stdout.trim().into()
    }

    /// Asserts a failure with `expected` in stderr or stdout.
    #[track_caller]
    pub fn assert_fails_with(&self, expected: &str) {
        assert!(!expected.trim().is_empty(), "expected is empty, and would match any failure");
        let has_message = self.stderr.contains(expected) || self.stdout.contains(expected);
        assert!(
            !self.is_success() && has_message,
            "expected a failure with {expected:?}: {self:#?}"
        );
    }
}

/// A child process that is terminated on drop.
pub struct BackgroundProcess(Child);

impl BackgroundProcess {
    /// Spawns the command and waits for the first line of its stdout, which is returned too.
    pub fn start(command: &mut Command) -> (Self, String) {
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("spawn");
        let mut line = String::new();
        let stdout = child.stdout.as_mut().expect("a pipe");
        BufReader::new(stdout).read_line(&mut line).expect("a first line");
        assert!(!line.is_empty(), "{command:?} exited without output");
        (Self(child), line.trim().into())
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.0.try_wait(), Ok(None))
    }
}

impl Drop for BackgroundProcess {
    fn drop(&mut self) {
        // SIGTERM, because `timeout` forwards it to its child.
        if self.is_running() {
            let _ = Command::new("sh").args(["-c", &format!("kill {}", self.0.id())]).status();
        }
        let _ = self.0.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run_shell(script: &str) -> CommandResult {
        run_command(Command::new("sh").args(["-c", script]))
    }

    #[test]
    #[should_panic(expected = "expected is empty")]
    fn empty_expected_text_is_rejected() {
        run_shell("exit 1").assert_fails_with("");
    }

    #[test]
    #[should_panic(expected = "expected a failure with")]
    fn failure_with_another_message_is_rejected() {
        run_shell("echo timed out; exit 1").assert_fails_with("refused");
    }
}
