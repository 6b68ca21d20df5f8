//! A point on the monotonic clock by which a wait must end.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug)]
pub struct Deadline(Instant);

impl Deadline {
    pub fn after(timeout: Duration) -> Self {
        Self(Instant::now() + timeout)
    }

    pub fn remaining(self) -> Duration {
        self.0.saturating_duration_since(Instant::now())
    }

    pub fn is_expired(self) -> bool {
        self.remaining().is_zero()
    }

    pub fn extended_by(self, extra: Duration) -> Self {
        Self(self.0 + extra)
    }

    /// Half way from now to this deadline, which leaves time for the next operation.
    pub fn halved(self) -> Self {
        Self::after(self.remaining() / 2)
    }
}
