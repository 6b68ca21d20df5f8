//! The node's jobs as all threads see them: the job store, and the status of each scheduler's scan.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nrao_protocol::deadline::Deadline;
use nrao_protocol::ids::{SchedulerKind, Uid};
use parking_lot::{Condvar, Mutex};

use super::StateError;
use super::job_store::{JobRecord, JobStore, LoginCgroup, NewJobs};
use super::signal::Signal;
use crate::model::{Job, JobFlags, JobKey, JobUnavailable};
use crate::scheduler::{JobHandle, Scheduler};
use crate::system::interfaces::Clock;

/// A scan that has run for longer counts as failed, until it ends.
pub const SCAN_TIMEOUT: Duration = Duration::from_secs(5);
/// A starting job produces no event when it becomes ready.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct JobRegistry {
    schedulers: Vec<Box<dyn Scheduler>>,
    clock: Arc<dyn Clock>,
    inner: Mutex<Inner>,
    scan_ended: Condvar,
    scan_requested: Condvar,
    /// For the user reconciler: a record has changed.
    pub users_changed: Signal,
    /// For the job clean-up: a job may have ended.
    pub jobs_ended: Signal,
}

struct Inner {
    store: JobStore,
    /// The result of the last scan, and when the current one began or was requested.
    scans: BTreeMap<SchedulerKind, (ScanStatus, Option<Instant>)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ScanStatus {
    Complete,
    /// A job may be missing because it is too new.
    Pending,
    /// New jobs may be missing for this reason.
    Failed(String),
}

pub struct JobSnapshot {
    /// Those that have not ended.
    pub jobs: Vec<Job>,
    pub scans: BTreeMap<SchedulerKind, ScanStatus>,
}

impl JobSnapshot {
    pub fn is_pending(&self) -> bool {
        self.scans.values().any(|status| *status == ScanStatus::Pending)
    }

    pub fn is_complete(&self) -> bool {
        self.scans.values().all(|status| *status == ScanStatus::Complete)
    }

    pub fn get_failure(&self) -> Option<String> {
        self.scans.iter().find_map(|(scheduler, status)| match status {
            ScanStatus::Failed(cause) => Some(format!("{scheduler}: {cause}")),
            _ => None,
        })
    }
}

impl JobRegistry {
    pub fn new(
        schedulers: Vec<Box<dyn Scheduler>>,
        store: JobStore,
        clock: Arc<dyn Clock>,
    ) -> Self {
        let first_scan = (ScanStatus::Pending, Some(clock.now()));
        let scans = schedulers.iter().map(|s| (s.get_kind(), first_scan.clone())).collect();
        let (scan_ended, scan_requested, users_changed, jobs_ended) = Default::default();
        let inner = Mutex::new(Inner { store, scans });
        Self { schedulers, clock, inner, scan_ended, scan_requested, users_changed, jobs_ended }
    }

    pub fn list_schedulers(&self) -> impl Iterator<Item = &dyn Scheduler> {
        self.schedulers.iter().map(Box::as_ref)
    }

    pub fn find_scheduler(&self, job: &Job) -> Option<&dyn Scheduler> {
        self.list_schedulers().find(|scheduler| scheduler.get_kind() == job.id.scheduler)
    }

    pub fn open(
        &self,
        job: &Job,
        deadline: Deadline,
    ) -> Result<Box<dyn JobHandle + '_>, JobUnavailable> {
        self.find_scheduler(job).ok_or(JobUnavailable::Ending)?.open(job, deadline)
    }

    /// The jobs of `owner`, or of all users.
    pub fn take_snapshot(&self, owner: Option<Uid>) -> JobSnapshot {
        self.take_snapshot_with_timeout(owner, SCAN_TIMEOUT)
    }

    fn take_snapshot_with_timeout(
        &self,
        owner: Option<Uid>,
        scan_timeout: Duration,
    ) -> JobSnapshot {
        let (inner, now) = (self.inner.lock(), self.clock.now());
        let records = inner.store.list_records().filter(|record| !record.has_ended);
        let jobs = records.map(|r| &r.job).filter(|job| owner.is_none_or(|uid| uid == job.owner));
        let get_status = |scheduler: &dyn Scheduler| match &inner.scans[&scheduler.get_kind()] {
            (_, Some(start)) if now - *start > scan_timeout => {
                ScanStatus::Failed(format!("the scan has not ended after {:.0?}", now - *start))
            }
            // A scan is marked as running before it consumes its events, so one of the two shows.
            (ScanStatus::Complete, start)
                if start.is_some() || scheduler.get_events().is_pending() =>
            {
                ScanStatus::Pending
            }
            (status, _) => status.clone(),
        };
        let scans = self.list_schedulers().map(|s| (s.get_kind(), get_status(s))).collect();
        JobSnapshot { jobs: jobs.cloned().collect(), scans }
    }

    /// Waits until no scan is pending, or until `deadline`. If the result would have no job, or is
    /// for all users, failed scans are retried first. A scan that is still running after half the
    /// wait counts as failed, so that it never reads as "no jobs".
    pub fn wait_for_snapshot(&self, owner: Option<Uid>, deadline: Deadline) -> JobSnapshot {
        let (scan_timeout, mut has_retried) = (deadline.remaining() / 2, false);
        while !deadline.is_expired() {
            let snapshot = self.take_snapshot(owner);
            let needs_retry =
                snapshot.get_failure().is_some() && (snapshot.jobs.is_empty() || owner.is_none());
            if needs_retry && !std::mem::replace(&mut has_retried, true) {
                self.retry_failed_scans();
            } else if !(snapshot.is_pending() || (needs_retry && self.is_scanning())) {
                return snapshot;
            }
            self.wait_for_scan();
        }
        self.take_snapshot_with_timeout(owner, scan_timeout)
    }

    fn retry_failed_scans(&self) {
        let mut inner = self.inner.lock();
        for scheduler in self.list_schedulers() {
            if let Some((ScanStatus::Failed(_), start @ None)) =
                inner.scans.get_mut(&scheduler.get_kind())
            {
                *start = Some(self.clock.now());
                scheduler.get_events().wake();
            }
        }
    }

    fn is_scanning(&self) -> bool {
        let (inner, now) = (self.inner.lock(), self.clock.now());
        inner
            .scans
            .values()
            .any(|(_, start)| start.is_some_and(|start| now - start <= SCAN_TIMEOUT))
    }

    /// Waits until a scan ends, for at most `POLL_INTERVAL`.
    pub fn wait_for_scan(&self) {
        let mut inner = self.inner.lock();
        self.scan_requested.notify_all();
        self.scan_ended.wait_for(&mut inner, POLL_INTERVAL);
    }

    /// Sleeps for `delay`, unless a request starts to wait for a scan.
    pub fn delay_scan(&self, delay: Duration) {
        self.scan_requested.wait_for(&mut self.inner.lock(), delay);
    }

    /// Returns the records of the scheduler's jobs that have not ended.
    pub fn begin_scan(&self, scheduler: SchedulerKind) -> Vec<JobRecord> {
        let mut inner = self.inner.lock();
        inner.scans.entry(scheduler).and_modify(|(_, start)| *start = Some(self.clock.now()));
        let records = inner.store.list_records().filter(|record| !record.has_ended);
        records.filter(|record| record.job.id.scheduler == scheduler).cloned().collect()
    }

    /// Without `jobs`, the scheduler's records stay as they were.
    pub fn end_scan(
        &self,
        scheduler: SchedulerKind,
        status: ScanStatus,
        jobs: Option<Vec<Job>>,
        new_jobs: NewJobs,
    ) {
        let mut inner = self.inner.lock();
        inner.scans.insert(scheduler, (status, None));
        if jobs.is_some_and(|jobs| inner.store.update(scheduler, jobs, new_jobs)) {
            self.users_changed.notify();
            self.jobs_ended.notify();
        }
        self.scan_ended.notify_all();
    }

    pub fn list_records(&self, filter: impl Fn(&JobRecord) -> bool) -> Vec<JobRecord> {
        self.inner.lock().store.list_records().filter(|record| filter(record)).cloned().collect()
    }

    pub fn add_logins(&self, job: &Job, logins: &[LoginCgroup]) -> Result<(), StateError> {
        let added = self.inner.lock().store.add_logins(job, logins)?;
        if !added.is_empty() {
            self.users_changed.notify();
        }
        // The scheduler does not suspend or kill what is in the helper's own cgroups.
        if let Some(scheduler) = self.find_scheduler(job)
            && added.iter().any(|login| login.is_own)
        {
            scheduler.get_events().wake();
        }
        Ok(())
    }

    /// Calls `update` for each of the owner's jobs.
    pub fn update_flags(
        &self,
        owner: Uid,
        update: impl Fn(&JobKey, &mut JobFlags),
    ) -> Result<(), StateError> {
        let result = self.inner.lock().store.update_flags(owner, update);
        self.users_changed.notify();
        result
    }

    pub fn remove_record(&self, record: &JobRecord) {
        self.inner.lock().store.remove(record);
        self.users_changed.notify();
    }
}
