//! Spawns and waits on a separate thread, because `spawn` blocks in execve(2) on a hung mount, and
//! `wait` on a child in uninterruptible sleep.

use std::process::{Command, ExitStatus};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;
use std::{fs, io, thread};

use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, kill_process, pidfd_open, pidfd_send_signal,
    waitid,
};
use rustix::thread::gettid;

/// How long the caller waits for a child to exit after SIGKILL.
const KILL_TIMEOUT: Duration = Duration::from_millis(50);

#[derive(Default)]
struct State {
    is_timed_out: bool,
    /// Set while the thread is in `spawn`, where the child's pid is not known yet.
    spawning_tid: Option<Pid>,
    /// Cleared before the child is reaped, so it is never a reused pid.
    child_pid: Option<Pid>,
}

/// Returns `None` after `timeout`, and kills the child.
pub fn spawn_and_wait(command: Command, timeout: Duration) -> io::Result<Option<ExitStatus>> {
    let (state, (sender, receiver)) = (Arc::<Mutex<State>>::default(), mpsc::channel());
    let thread_state = Arc::clone(&state);
    let builder = thread::Builder::new().name("command".into());
    builder.spawn(move || drop(sender.send(supervise_child(command, &thread_state))))?;
    if let Ok(result) = receiver.recv_timeout(timeout) {
        return result.map(Some);
    }
    kill_child(&state);
    if receiver.recv_timeout(KILL_TIMEOUT).is_err() {
        // The thread may have forked after the first attempt, and be blocked in execve(2) now.
        kill_child(&state);
    }
    Ok(None)
}

fn supervise_child(mut command: Command, state: &Mutex<State>) -> io::Result<ExitStatus> {
    lock_state(state).spawning_tid = Some(gettid());
    let child = command.spawn();
    let mut guard = lock_state(state);
    guard.spawning_tid = None;
    let mut child = child?;
    let pid = Pid::from_child(&child);
    guard.child_pid = Some(pid);
    if guard.is_timed_out {
        let _ = child.kill();
    }
    drop(guard);
    // WNOWAIT leaves a zombie, which keeps the pid allocated.
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    let result = retry_on_intr(|| waitid(WaitId::Pid(pid), options));
    lock_state(state).child_pid = None;
    result?;
    child.wait()
}

/// NFS waits are killable, so this ends the thread too.
fn kill_child(state: &Mutex<State>) {
    let mut guard = lock_state(state);
    guard.is_timed_out = true;
    if let Some(pid) = guard.child_pid {
        let _ = kill_process(pid, Signal::KILL);
    } else if let Some(tid) = guard.spawning_tid {
        kill_child_of_thread(tid);
    }
}

/// `spawn` itself reaps a child whose execve(2) fails, and does so without the lock. The thread forks
/// only once, so the pidfd refers to its child if the pid is still listed after pidfd_open(2).
fn kill_child_of_thread(tid: Pid) {
    let read_child_pid = || {
        let path = format!("/proc/self/task/{}/children", tid.as_raw_nonzero());
        Pid::from_raw(fs::read_to_string(path).ok()?.trim().parse().ok()?)
    };
    if let Some(pid) = read_child_pid()
        && let Ok(pidfd) = pidfd_open(pid, PidfdFlags::empty())
        && read_child_pid() == Some(pid)
    {
        let _ = pidfd_send_signal(pidfd, Signal::KILL);
    }
}

fn lock_state(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn hanging_or_stopped_child_is_killed() {
        for script in ["exec sleep 600", "kill -STOP $$"] {
            for timeout in [Duration::ZERO, Duration::from_millis(200)] {
                let ((mut reader, writer), mut command) = (io::pipe().unwrap(), Command::new("sh"));
                command.args(["-c", script]).stdout(writer);
                assert_eq!(spawn_and_wait(command, timeout).unwrap(), None);
                // EOF requires that both the child and the thread have ended.
                assert_eq!(reader.read(&mut [0]).unwrap(), 0);
            }
        }
    }

    #[test]
    fn child_is_found_by_the_spawning_thread() {
        let mut child = Command::new("sleep").arg("600").spawn().unwrap();
        kill_child(&Mutex::new(State { spawning_tid: Some(gettid()), ..State::default() }));
        assert_eq!(child.wait().unwrap().signal(), Some(Signal::KILL.as_raw()));
    }
}
