//! Runs an external command with a timeout and a limit on the size of its output.
//!
//! The standard streams are memfds. A pipe needs a concurrent reader, and a daemon that inherits it,
//! as sendmail's does, delays its EOF or gets SIGPIPE. A temporary file fails on a full disk. Like
//! any file, a memfd is subject to `RLIMIT_FSIZE`.
#![forbid(unsafe_code)]

mod supervisor;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};

/// A snapshot of HTCondor's startd has some 40 kB for each slot.
const MAX_OUTPUT_BYTES: u64 = 32 << 20;

/// By default stdin is `/dev/null`, and stderr is captured.
#[derive(Clone, Copy, Default)]
pub struct Streams<'a> {
    pub stdin: &'a [u8],
    /// If set, `Output::stderr` is empty.
    pub inherits_stderr: bool,
}

/// Returns `None` after `timeout`, and kills the child. Takes the arguments and the environment out
/// of `command`. SIGCHLD must not be ignored, or the kernel reaps the child and discards its status.
///
/// The child stays in the caller's process group, so it can prompt on the terminal.
pub fn run(
    command: &mut Command,
    streams: Streams,
    timeout: Duration,
) -> io::Result<Option<Output>> {
    let empty_command = Command::new(command.get_program());
    let mut command = std::mem::replace(command, empty_command);
    let (stdout, stderr) = (create_memory_file()?, create_memory_file()?);
    command.stdin(create_stdin(streams.stdin)?).stdout(stdout.try_clone()?);
    command.stderr(match streams.inherits_stderr {
        true => Stdio::inherit(),
        false => stderr.try_clone()?.into(),
    });
    let Some(status) = supervisor::spawn_and_wait(command, timeout)? else { return Ok(None) };
    let (stdout, stderr) = (read_output(&stdout, "stdout")?, read_output(&stderr, "stderr")?);
    Ok(Some(Output { status, stdout, stderr }))
}

pub fn create_memory_file() -> io::Result<File> {
    Ok(memfd_create("nrao-job", MemfdFlags::CLOEXEC)?.into())
}

fn create_stdin(input: &[u8]) -> io::Result<Stdio> {
    if input.is_empty() {
        return Ok(Stdio::null());
    }
    let file = create_memory_file()?;
    file.write_all_at(input, 0)?;
    Ok(file.into())
}

/// Does not move the file offset, which a grandchild may share.
fn read_output(file: &File, stream_name: &str) -> io::Result<Vec<u8>> {
    let size = file.metadata()?.len();
    if size > MAX_OUTPUT_BYTES {
        let message = format!("{stream_name} exceeds {MAX_OUTPUT_BYTES} bytes");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
    }
    let mut bytes = vec![0; size as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(60);

    fn run_script(script: &str, streams: Streams) -> io::Result<Output> {
        run(Command::new("sh").args(["-c", script]), streams, TIMEOUT).map(Option::unwrap)
    }

    #[test]
    fn stdin_may_exceed_the_capacity_of_a_pipe() {
        let stdin = &vec![b'x'; 1 << 20];
        let streams = Streams { stdin, ..Streams::default() };
        let output = run_script("cat; echo error >&2; exit 3", streams).unwrap();
        assert_eq!((output.status.code(), &*output.stderr), (Some(3), &b"error\n"[..]));
        assert!(output.stdout == *stdin);
        assert!(run_script("true", streams).unwrap().status.success());
    }

    #[test]
    fn stderr_and_the_process_group_can_be_inherited() {
        let script = r#"get_group() { cut -d ')' -f 2 "/proc/$1/stat" | cut -d ' ' -f 4; }
            [ /proc/$$/fd/2 -ef /proc/$PPID/fd/2 ] && [ "$(get_group $$)" = "$(get_group $PPID)" ]"#;
        for inherits_stderr in [true, false] {
            let output = run_script(script, Streams { inherits_stderr, ..Streams::default() });
            assert_eq!(output.unwrap().status.success(), inherits_stderr);
        }
    }

    #[test]
    fn missing_program_is_an_error() {
        let result = run(&mut Command::new("/nonexistent"), Streams::default(), TIMEOUT);
        assert_eq!(result.unwrap_err().kind(), io::ErrorKind::NotFound);
    }

    #[test]
    fn grandchild_that_keeps_stdout_open_does_not_block() {
        let pid = run_script("sleep 600 & echo $!", Streams::default()).unwrap().stdout;
        let script = format!("kill {}", String::from_utf8_lossy(&pid));
        assert!(run_script(&script, Streams::default()).unwrap().status.success());
    }

    #[test]
    fn output_above_the_limit_is_an_error() {
        let write_bytes =
            |count| run_script(&format!("head -c {count} /dev/zero"), Streams::default());
        assert_eq!(write_bytes(MAX_OUTPUT_BYTES).unwrap().stdout.len() as u64, MAX_OUTPUT_BYTES);
        let error = write_bytes(MAX_OUTPUT_BYTES + 1).map(drop).unwrap_err();
        assert_eq!(error.to_string(), "stdout exceeds 33554432 bytes");
    }
}
