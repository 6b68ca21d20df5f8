//! Runs a call that can block indefinitely on a thread of its own.

use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;

use super::{Result, SystemError};

pub struct TimedCall {
    thread_name: &'static str,
    max_blocked_threads: usize,
    /// The threads of the calls that have timed out.
    blocked_threads: Mutex<Vec<JoinHandle<()>>>,
}

impl TimedCall {
    /// `thread_name` has at most 15 bytes.
    pub fn new(thread_name: &'static str, max_blocked_threads: usize) -> Self {
        Self { thread_name, max_blocked_threads, blocked_threads: Mutex::default() }
    }

    /// Fails at once while `max_blocked_threads` calls have timed out and not returned.
    pub fn run<T: Send + 'static>(
        &self,
        timeout: Duration,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let create_error = || SystemError::Timeout { operation: self.thread_name.into(), timeout };
        if self.count_blocked_threads() >= self.max_blocked_threads {
            return Err(create_error());
        }
        let (sender, receiver) = mpsc::channel();
        let builder = thread::Builder::new().name(self.thread_name.into());
        let thread = builder.spawn(move || drop(sender.send(call())))?;
        receiver.recv_timeout(timeout).map_err(|_| {
            self.blocked_threads.lock().push(thread);
            create_error()
        })
    }

    fn count_blocked_threads(&self) -> usize {
        let mut threads = self.blocked_threads.lock();
        threads.retain(|thread| !thread.is_finished());
        threads.len()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(60);

    #[test]
    fn no_call_starts_until_a_blocked_one_returns() {
        let (call, (sender, receiver)) = (TimedCall::new("lookup", 1), mpsc::channel::<()>());
        let error = call.run(Duration::ZERO, move || receiver.recv()).unwrap_err();
        assert_eq!(error.to_string(), "timed out after 0ns waiting for lookup");
        assert!(matches!(call.run(TIMEOUT, || 1), Err(SystemError::Timeout { .. })));
        drop(sender);
        while call.count_blocked_threads() > 0 {
            thread::yield_now();
        }
        assert_eq!(call.run(TIMEOUT, || 2).unwrap(), 2);
    }

    #[test]
    fn call_in_progress_does_not_count_as_blocked() {
        let outer = Arc::new(TimedCall::new("lookup", 1));
        let inner = Arc::clone(&outer);
        assert_eq!(outer.run(TIMEOUT, move || inner.run(TIMEOUT, || 1).unwrap()).unwrap(), 1);
    }
}
