//! The background threads. Each is a loop: take a snapshot, call policy, apply the result.

pub mod idle_monitor;
pub mod job_cleanup;
pub mod job_scanner;
pub mod scope_migrator;
pub mod user_reconciler;

use std::time::Duration;

use crate::context::Context;
use crate::state::health::PassKind;

pub trait Worker {
    /// Returns the delay until the next pass, unless an event arrives.
    fn run_pass(&mut self) -> Duration;

    fn wait(&mut self, delay: Duration) {
        std::thread::sleep(delay);
    }
}

pub fn run_worker(context: &Context, name: &str, mut worker: impl Worker) -> ! {
    loop {
        let delay = context.health.track_pass(name, PassKind::Shared, || worker.run_pass());
        worker.wait(delay);
    }
}

/// Keeps the memory limits of logins up to date.
pub struct MemoryWorker<'a>(pub &'a Context);

impl Worker for MemoryWorker<'_> {
    fn run_pass(&mut self) -> Duration {
        self.0.login_memory.update_limits()
    }

    fn wait(&mut self, delay: Duration) {
        self.0.login_memory.wait_for_event(delay);
    }
}
