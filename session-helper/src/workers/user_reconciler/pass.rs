//! One reconcile pass for one user, and what is kept between passes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use nrao_config::node::NodeConfig;
use nrao_protocol::ids::{JobId, Uid};

use crate::context::{Context, Node};
use crate::model::{Activity, DeviceFiles, Job, JobKey, JobUnavailable, KeepAlive};
use crate::policy::job_selection::sort_by_preference;
use crate::policy::user_limits::compute_limits;
use crate::policy::user_plan::UserState;
use crate::state::StateError;
use crate::state::job_store::JobRecord;
use crate::state::user_store::{ResourcesByJob, UserStore};
use crate::system::SystemError;
use crate::system::cgroup::PinnedCgroup;

/// In `User::resources`, the combined resources of the ended jobs whose devices are not revoked yet.
pub const ENDED_JOBS_KEY: &str = "ended";

#[derive(Debug, thiserror::Error)]
pub enum ReconcileError {
    #[error(transparent)]
    System(#[from] SystemError),
    #[error(transparent)]
    State(#[from] StateError),
    #[error("failed to measure {0}: {1}")]
    Measurement(JobId, JobUnavailable),
    #[error("the job stopped running before it was measured")]
    JobNotRunning,
    #[error("timed out waiting for an earlier pass for this user")]
    Busy,
    #[error("{0}= has no effect on the user manager, which linger or another session needs")]
    LimitNotEnforced(&'static str),
    #[error("processes of the user manager remain after SIGKILL")]
    ManagerKillTimeout,
}

#[derive(Clone, Default)]
pub struct User {
    pub state: UserState,
    pub are_limits_verified: bool,
    /// Every probe of the manager has failed since this time.
    pub probe_failure_start: Option<Instant>,
    /// The content of the limits marker.
    pub resources: ResourcesByJob,
    /// The identity cgroup and the devices that each element of `resources` was measured with.
    pub measurements: BTreeMap<JobKey, (PinnedCgroup, Arc<DeviceFiles>)>,
    /// The units that systemd has confirmed since this helper started or last stopped them.
    pub keep_alive: BTreeSet<KeepAlive>,
    /// For the log: the jobs of the last pass, and those that ended most recently.
    pub job_ids: Vec<JobId>,
    pub ended_job_ids: Vec<JobId>,
}

impl User {
    pub fn restore(store: &UserStore, uid: Uid) -> Self {
        let restore =
            |resources| Self { state: UserState::Unverified, resources, ..Self::default() };
        store.read_limits_marker(uid).map_or_default(restore)
    }

    /// Needs no thread and no D-Bus call, so an idle node runs no pass.
    pub fn has_drifted(&self, node: &Node, uid: Uid, devices: Option<&Arc<DeviceFiles>>) -> bool {
        let are_limits_current = match (&self.state, devices) {
            (UserState::Limited(applied), Some(devices)) => {
                let resources: Vec<_> = self.resources.values().collect();
                let percent = node.config.get().get_manager_memory_percent();
                let memory_in_use = node.systemd.read_manager_memory(uid);
                applied.limits == compute_limits(&resources, percent, memory_in_use, devices)
                    && self
                        .measurements
                        .values()
                        .all(|(cgroup, _)| node.kernel.is_unchanged(cgroup))
            }
            (state, _) => !state.may_have_limits(),
        };
        !are_limits_current
            || self.keep_alive.iter().any(|&kind| !node.systemd.has_keep_alive(uid, kind))
    }

    /// Without an extern or batch step on the node, a requeue shows only in a new step cgroup.
    pub fn has_limits_for(&self, job: &Job, node: &Node) -> bool {
        self.state.get_applied().is_some_and(|applied| applied.jobs.contains(&job.key))
            && self.measurements.get(&job.key).is_none_or(|(c, _)| node.kernel.is_unchanged(c))
    }

    /// A masked manager may have been unmasked, and one that has just started must be probed.
    pub fn needs_pass_for(&self, job: &Job, node: &Node) -> bool {
        let is_manager_running = || {
            node.kernel.is_populated(&node.systemd.get_manager_cgroup(job.owner)).unwrap_or(true)
        };
        !matches!(self.state, UserState::Limited(_))
            || !self.has_limits_for(job, node)
            || (!self.are_limits_verified && is_manager_running())
    }
}

/// A change of these makes a pass due.
#[derive(Clone, PartialEq)]
pub struct Inputs {
    /// Those that have not ended, in the order in which they are measured.
    pub jobs: Vec<Job>,
    pub jobs_with_logins: BTreeSet<JobKey>,
    pub has_pending_cleanup: bool,
    pub config: Arc<NodeConfig>,
    pub is_audit: bool,
}

impl Inputs {
    pub fn new(mut records: Vec<JobRecord>, config: Arc<NodeConfig>, is_audit: bool) -> Self {
        // The logins of an ended job may take long to exit, and must not keep its CPUs meanwhile.
        let has_pending_cleanup = records.extract_if(.., |record| record.has_ended).count() > 0;
        let with_logins = records.iter().filter(|record| !record.logins.is_empty());
        let jobs_with_logins = with_logins.map(|record| record.job.key.clone()).collect();
        let mut jobs: Vec<_> = records.into_iter().map(|record| record.job).collect();
        // No plan depends on the activity, so a change of it should cause no pass.
        jobs.iter_mut().for_each(|job| job.flags.activity = Activity::Unknown);
        sort_by_preference(&mut jobs);
        Self { jobs, jobs_with_logins, has_pending_cleanup, config, is_audit }
    }
}

pub struct Pass {
    pub(super) uid: Uid,
    pub(super) user: User,
    pub(super) inputs: Inputs,
    /// The job of the login that waits for this pass.
    pub(super) awaited_job: Option<JobKey>,
    pub(super) error: Option<ReconcileError>,
    pub(super) needs_retry: bool,
    /// Actions were left to the next pass, so that the login does not wait for them.
    pub(super) is_unfinished: bool,
}

impl Pass {
    pub(super) fn new(
        uid: Uid,
        mut user: User,
        mut inputs: Inputs,
        awaited_job: Option<Job>,
        has_refused_session: bool,
    ) -> Self {
        if has_refused_session && !user.state.may_have_limits() {
            user.state = UserState::Unverified;
        }
        let job_ids: Vec<_> = inputs.jobs.iter().map(|job| job.id.clone()).collect();
        let mut ended_job_ids = std::mem::replace(&mut user.job_ids, job_ids);
        ended_job_ids.retain(|id| !user.job_ids.contains(id));
        if !ended_job_ids.is_empty() {
            user.ended_job_ids = ended_job_ids;
        }
        let awaited_job = awaited_job.map(|job| job.key);
        inputs.jobs.sort_by_key(|job| Some(&job.key) != awaited_job.as_ref());
        Self {
            uid,
            user,
            inputs,
            awaited_job,
            error: None,
            needs_retry: false,
            is_unfinished: false,
        }
    }

    pub(super) fn get_name(&self) -> String {
        format!("user-{}", self.uid)
    }

    /// Keeps the first error.
    pub(super) fn record_error(&mut self, error: impl Into<ReconcileError>) {
        self.error.get_or_insert(error.into());
    }

    pub(super) fn is_user_unmanaged(&self, context: &Context) -> bool {
        self.inputs.jobs.is_empty()
            && !self.inputs.has_pending_cleanup
            && !self.user.state.may_have_limits()
            && !context.user_store.has_keep_alive_marker(self.uid)
    }
}
