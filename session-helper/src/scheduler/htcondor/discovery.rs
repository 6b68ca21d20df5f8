//! Identifies the jobs of new starters. That can block on NFS or NSS, or fail, so each starter has
//! its own thread.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use nrao_protocol::deadline::Deadline;

use super::starter::Starter;
use crate::scheduler::{Scan, SchedulerError};
use crate::system::timeout::TimedCall;

/// How long a scan is incomplete while a new starter's owner is unknown.
const OWNER_TIMEOUT: Duration = Duration::from_secs(2);
const MIN_RESCAN_DELAY: Duration = Duration::from_millis(50);

type IdentifyResult<T> = Result<Identification<T>, SchedulerError>;

pub enum Identification<T> {
    /// The starter has no scratch directory yet.
    Pending,
    SharedAccount,
    Job(T),
}

#[derive(Default)]
pub struct Discovery {
    /// Each with its failure count.
    calls: BTreeMap<Starter, (TimedCall, u32)>,
    /// The starters whose jobs run as shared accounts.
    ignored: BTreeSet<Starter>,
}

impl Discovery {
    /// Returns the new jobs, and reports failures in `scan`. `timeout` is for all calls together.
    pub fn identify_starters<T: Send + 'static>(
        &mut self,
        starters: BTreeSet<Starter>,
        timeout: Duration,
        identify: impl Fn(Starter) -> IdentifyResult<T> + Clone + Send + 'static,
        scan: &mut Scan,
    ) -> Vec<T> {
        self.calls.retain(|starter, _| starters.contains(starter));
        self.ignored.retain(|starter| starters.contains(starter));
        let (deadline, mut jobs) = (Deadline::after(timeout), Vec::new());
        let mut queue: Vec<_> = starters.difference(&self.ignored).copied().collect();
        // Calls that keep failing slowly must not use up the timeout of every scan.
        queue.sort_by_key(|starter| self.calls.get(starter).map_or(0, |call| call.1));
        for starter in queue {
            let (call, failure_count) =
                self.calls.entry(starter).or_insert_with(|| (TimedCall::new("condor-job", 1), 0));
            if deadline.is_expired() {
                scan.is_complete = false;
                // After a failure, a retry is left to the caller's backoff.
                if *failure_count == 0 || scan.failure.is_none() {
                    scan.rescan_within(Duration::ZERO);
                }
                break;
            }
            let identify = identify.clone();
            let result = call.run(deadline.remaining(), move || identify(starter));
            match result.unwrap_or_else(|error| Err(error.into())) {
                Ok(Identification::Job(job)) => jobs.push(job),
                Ok(Identification::SharedAccount) => self.ignored.extend([starter]),
                Ok(Identification::Pending) => {
                    scan.is_complete &= starter.get_age() >= OWNER_TIMEOUT;
                    // The delay grows with the wait, which a slow disk can make long.
                    scan.rescan_within(MIN_RESCAN_DELAY.max(starter.get_age() / 4));
                }
                Err(error) => {
                    *failure_count += 1;
                    scan.add_failure(error);
                }
            }
        }
        jobs
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use parking_lot::Mutex;

    use super::*;
    use crate::model::JobKey;

    #[test]
    fn blocked_or_failed_check_hides_no_other_job() {
        let mutex = Arc::new(Mutex::new(1));
        let (_guard, shared_mutex) = (mutex.lock(), Arc::clone(&mutex));
        let identify = move |starter: Starter| match starter.pid.as_raw() {
            1 => Ok(Identification::Job(*shared_mutex.lock())),
            2 => Err(SchedulerError::Other("lookup failed".into())),
            3 => Ok(Identification::SharedAccount),
            pid => Ok(Identification::Job(pid)),
        };
        let starters = (1..=4).filter_map(|pid| Starter::from_key(&JobKey(format!("{pid}-1"))));
        let (starters, mut discovery) = (starters.collect::<BTreeSet<_>>(), Discovery::default());
        let mut run_scan = |timeout| {
            let mut scan = Scan::new(Duration::MAX);
            let jobs =
                discovery.identify_starters(starters.clone(), timeout, identify.clone(), &mut scan);
            (jobs, scan)
        };
        while run_scan(Duration::from_millis(20)).1.failure.is_none() {}
        let (jobs, scan) = run_scan(Duration::from_secs(60));
        assert_eq!((jobs, scan.is_complete), (vec![4], true));
        assert!(scan.failure.is_some() && scan.next_scan_delay == Duration::MAX);
        let (jobs, scan) = run_scan(Duration::ZERO);
        assert_eq!((jobs, scan.is_complete, scan.next_scan_delay), (vec![], false, Duration::ZERO));
    }

    #[test]
    fn failed_check_is_retried_by_the_next_scan() {
        let starters: BTreeSet<_> = Starter::from_key(&JobKey("1-1".into())).into_iter().collect();
        let (mut discovery, mut scan) = (Discovery::default(), Scan::new(Duration::MAX));
        let timeout = Duration::from_secs(60);
        let fail = |_| Err(SchedulerError::Other("lookup failed".into()));
        discovery.identify_starters::<()>(starters.clone(), timeout, fail, &mut scan);
        let succeed = |_| Ok(Identification::Job(1));
        assert_eq!(discovery.identify_starters(starters, timeout, succeed, &mut scan), [1]);
    }
}
