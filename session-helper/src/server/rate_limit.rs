//! Bounds the requests in flight, per caller.

use std::collections::BTreeMap;

use nrao_protocol::ids::Uid;
use parking_lot::Mutex;

/// Root's requests are logins.
const MAX_ROOT_REQUESTS: usize = 1000;
const MAX_USER_REQUESTS: usize = 4;
/// One person can have thousands of subordinate uids.
const MAX_CALLERS: usize = 32;

#[derive(Default)]
pub struct RateLimiter(Mutex<BTreeMap<Uid, usize>>);

pub struct RequestPermit<'a>(&'a RateLimiter, Uid);

impl RateLimiter {
    pub fn acquire(&self, uid: Uid) -> Option<RequestPermit<'_>> {
        let mut counts = self.0.lock();
        if !uid.is_root() && counts.len() >= MAX_CALLERS {
            return None;
        }
        let count = counts.entry(uid).or_default();
        (*count < if uid.is_root() { MAX_ROOT_REQUESTS } else { MAX_USER_REQUESTS }).then(|| {
            *count += 1;
            RequestPermit(self, uid)
        })
    }
}

impl Drop for RequestPermit<'_> {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        counts.entry(self.1).and_modify(|count| *count -= 1);
        counts.retain(|_, count| *count > 0);
    }
}
