//! How long each worker has been in its current pass, for `nrao-job doctor` and the watchdog.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::system::interfaces::Clock;

pub const STUCK_TIMEOUT: Duration = Duration::from_secs(30);
pub const RESTART_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq)]
pub enum PassKind {
    /// All users depend on the worker, so the helper is restarted if it is stuck.
    Shared,
    /// A user can stall their own pass, which must not restart the helper.
    PerUser,
}

pub struct Health {
    clock: Arc<dyn Clock>,
    passes: Mutex<BTreeMap<String, (PassKind, Instant)>>,
}

impl Health {
    pub fn new(clock: Arc<dyn Clock>) -> Self {
        Self { clock, passes: Mutex::default() }
    }

    pub fn track_pass<T>(&self, name: &str, kind: PassKind, pass: impl FnOnce() -> T) -> T {
        self.passes.lock().insert(name.into(), (kind, self.clock.now()));
        let result = pass();
        self.passes.lock().remove(name);
        result
    }

    /// For a pass that may take long, such as the reaper's.
    pub fn record_progress(&self, name: &str) {
        if let Some((_, start)) = self.passes.lock().get_mut(name) {
            *start = self.clock.now();
        }
    }

    pub fn list_stuck_workers(&self) -> Vec<(String, PassKind, Duration)> {
        let (now, passes) = (self.clock.now(), self.passes.lock());
        let all = passes.iter().map(|(name, &(kind, start))| (name.clone(), kind, now - start));
        all.filter(|&(.., duration)| duration > STUCK_TIMEOUT).collect()
    }

    /// The name of a worker for which the helper must be restarted.
    pub fn find_failed_worker(&self) -> Option<String> {
        let mut workers = self.list_stuck_workers().into_iter();
        let failed = workers
            .find(|&(_, kind, duration)| kind == PassKind::Shared && duration > RESTART_TIMEOUT);
        failed.map(|(name, ..)| name)
    }
}
