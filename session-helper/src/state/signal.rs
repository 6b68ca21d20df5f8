//! Wakes one worker. A notification is kept until the worker waits.

use std::time::Duration;

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
pub struct Signal {
    is_set: Mutex<bool>,
    condvar: Condvar,
}

impl Signal {
    pub fn notify(&self) {
        *self.is_set.lock() = true;
        self.condvar.notify_all();
    }

    /// Returns false after a timeout.
    pub fn wait(&self, timeout: Duration) -> bool {
        let mut is_set = self.is_set.lock();
        self.condvar.wait_while_for(&mut is_set, |is_set| !*is_set, timeout);
        std::mem::take(&mut is_set)
    }
}
