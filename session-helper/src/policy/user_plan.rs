//! What must be done for one user, so that the node matches their jobs.
//!
//! ```text
//!             login or reservation           last job ends            5 s without a job
//! Unlimited ───────────────────────► Limited ─────────────► Releasing ─────────────────► Unlimited
//!     │ refused session               ▲   ▲
//!     ▼                               │   └─► Masked
//! Unverified ─────────────────────────┘       (a restarted helper begins in Unverified)
//! ```

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::user_limits::{compute_limits, deny_hardware};
use crate::model::{DeviceFiles, DeviceSet, JobKey, JobResources, KeepAlive, ManagerLimits};

/// How long the runtime directory outlives the last job, so that consecutive jobs share it.
pub const RELEASE_DELAY: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, PartialEq)]
pub enum UserState {
    /// `user@UID.service` has no limits from the helper.
    #[default]
    Unlimited,
    /// It may have limits, or may run without the limits that it needs.
    Unverified,
    Limited(AppliedLimits),
    /// It is masked, so it has no limits, and needs them as soon as it is unmasked.
    Masked(AppliedLimits),
    /// The user has no job. The keep-alive units stop at `deadline`.
    Releasing {
        deadline: Instant,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct AppliedLimits {
    pub limits: ManagerLimits,
    /// The jobs that `limits` were computed from. Only these accept logins.
    pub jobs: BTreeSet<JobKey>,
    /// A later change failed or timed out, so systemd may have either set of limits.
    pub is_stale: bool,
}

impl UserState {
    pub fn get_applied(&self) -> Option<&AppliedLimits> {
        match self {
            Self::Limited(applied) | Self::Masked(applied) => Some(applied),
            _ => None,
        }
    }

    /// Whether the user's limits marker exists.
    pub fn may_have_limits(&self) -> bool {
        !matches!(self, Self::Unlimited | Self::Releasing { .. })
    }
}

/// A job of the user that has not ended.
#[derive(Clone, Debug)]
pub struct UserJob {
    pub key: JobKey,
    pub has_logins: bool,
    pub is_reservation: bool,
    /// A login to this job waits for the limits.
    pub has_waiting_login: bool,
    /// `None` until the job has been measured, which is impossible while it is suspended.
    pub resources: Option<JobResources>,
}

#[derive(Clone, Debug)]
pub struct Observed {
    pub now: Instant,
    pub memory_percent: u8,
    pub is_audit: bool,
    pub is_reaper_enabled: bool,
    /// The logins of an ended job are still being killed.
    pub has_pending_cleanup: bool,
    /// The last scan of the scheduler that ran the user's last job would have seen a new one.
    pub is_own_scan_complete: bool,
    pub are_all_scans_complete: bool,
    pub has_keep_alive_marker: bool,
    pub running_keep_alive: BTreeSet<KeepAlive>,
    /// The combined resources of the ended jobs whose devices have not been revoked yet.
    pub ended_resources: Option<JobResources>,
    pub present_devices: Arc<DeviceFiles>,
    pub gpu_devices: DeviceSet,
    pub manager_memory: u64,
    /// A probe has confirmed the limits that were sent last.
    pub are_limits_verified: bool,
    /// `None` if they could not be read.
    pub dependents: Option<ManagerDependents>,
}

/// What needs the user manager besides the user's jobs.
#[derive(Clone, Copy, Debug, Default)]
pub struct ManagerDependents {
    pub has_unmanaged_session: bool,
    /// Its compositor and applications run in the user manager, and have the GPU open.
    pub has_graphical_session: bool,
    pub has_linger: bool,
}

impl ManagerDependents {
    fn exist(self) -> bool {
        self.has_unmanaged_session || self.has_linger
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    SetState(UserState),
    /// Sends the limits to systemd, and enters `Limited` or `Masked`.
    SetLimits(AppliedLimits),
    /// Masks and stops the manager, and enters `Masked`, if the kernel does not enforce a limit.
    VerifyLimits,
    StartManager,
    /// Kills the manager's processes that have one of these open. Once there is none, the ended
    /// jobs' resources are dropped.
    RevokeDevices(DeviceSet),
    /// Stops the manager, and kills what remains after a timeout.
    StopManager,
    /// Clears the limits, and enters `Unlimited`.
    ClearLimits,
    /// Without `has_logged_in`, only for ordinary accounts. Never for exempt ones.
    StartKeepAlive {
        kind: KeepAlive,
        has_logged_in: bool,
    },
    StopKeepAlive(KeepAlive),
    /// Only for ordinary accounts that are not exempt.
    Reap,
    RemoveKeepAliveMarker,
    /// Plan again after a growing delay.
    Retry,
}

impl Action {
    /// The actions that come first in a plan, and that a login waits for.
    pub fn blocks_login(&self) -> bool {
        matches!(
            self,
            Self::SetState(_) | Self::SetLimits(_) | Self::VerifyLimits | Self::StartManager
        )
    }

    /// Any other action is skipped after an earlier one has failed.
    pub fn is_independent(&self) -> bool {
        matches!(
            self,
            Self::RevokeDevices(_) | Self::StartKeepAlive { kind: KeepAlive::Directory, .. }
        )
    }
}

/// From the first login or reservation until the last job ends.
pub fn needs_limits(state: &UserState, jobs: &[UserJob]) -> bool {
    state.may_have_limits()
        || jobs.iter().any(|job| job.has_logins || job.is_reservation || job.has_waiting_login)
}

pub fn plan_user(state: &UserState, jobs: &[UserJob], observed: &Observed) -> Vec<Action> {
    let limits = needs_limits(state, jobs).then(|| choose_limits(state, jobs, observed)).flatten();
    let mut actions = match &limits {
        Some(limits) => plan_limits(state, jobs, limits, observed),
        // Whatever limits there are must stay while a job with logins cannot be measured.
        None if jobs.iter().any(|job| job.has_logins) => Vec::new(),
        None if state.may_have_limits() => plan_teardown(observed),
        None => Vec::new(),
    };
    if !jobs.is_empty() || observed.has_pending_cleanup {
        if limits.is_none() && matches!(state, UserState::Releasing { .. }) {
            actions.push(Action::SetState(UserState::Unlimited));
        }
        actions.extend(plan_keep_alive(jobs, limits.is_some(), observed));
    } else if observed.has_keep_alive_marker && !actions.contains(&Action::Retry) {
        actions.extend(plan_release(state, observed));
    }
    actions
}

fn choose_limits(
    state: &UserState,
    jobs: &[UserJob],
    observed: &Observed,
) -> Option<AppliedLimits> {
    let Observed { memory_percent, manager_memory, present_devices, .. } = observed;
    let compute = |jobs: &[&JobResources]| {
        compute_limits(jobs, *memory_percent, *manager_memory, present_devices)
    };
    let measured = jobs.iter().filter_map(|job| Some((job.key.clone(), job.resources.as_ref()?)));
    let (keys, resources): (BTreeSet<_>, Vec<_>) = measured.unzip();
    let limits = if !resources.is_empty() {
        compute(&resources)
    } else if jobs.iter().any(|job| job.has_logins) {
        let previous = state.get_applied().map(|applied| applied.limits.clone());
        let previous = previous.or_else(|| Some(compute(&[observed.ended_resources.as_ref()?])));
        deny_hardware(previous?, present_devices)
    } else {
        return None;
    };
    Some(AppliedLimits { limits, jobs: keys, is_stale: false })
}

fn plan_limits(
    state: &UserState,
    jobs: &[UserJob],
    next: &AppliedLimits,
    observed: &Observed,
) -> Vec<Action> {
    let mut actions = match state {
        UserState::Limited(applied) if applied == next => Vec::new(),
        UserState::Limited(applied) if applied.limits == next.limits && !applied.is_stale => {
            vec![Action::SetState(UserState::Limited(next.clone()))]
        }
        _ => vec![Action::SetLimits(next.clone())],
    };
    let has_changed = !actions.is_empty();
    if !observed.are_limits_verified || matches!(actions[..], [Action::SetLimits(_)]) {
        actions.push(Action::VerifyLimits);
    }
    // logind does not restart a manager that the helper has stopped.
    let is_first_time = state.get_applied().is_none();
    if has_changed
        && jobs.iter().any(|job| job.has_waiting_login || (job.is_reservation && is_first_time))
    {
        actions.push(Action::StartManager);
    }
    // The kernel checks a device only at open(2), and it may be another user's by now.
    if let Some(ended) = &observed.ended_resources {
        let devices = &next.limits.denied_devices - &ended.denied_devices;
        let is_deferred =
            !devices.is_empty() && observed.dependents.is_none_or(|all| all.has_graphical_session);
        actions.push(if is_deferred { Action::Retry } else { Action::RevokeDevices(devices) });
    }
    actions
}

/// Stops the manager and clears its limits. If something else needs it, only clears the limits.
fn plan_teardown(observed: &Observed) -> Vec<Action> {
    let Some(dependents) = observed.dependents else { return vec![Action::Retry] };
    // The keep-alive session would start the manager again.
    let mut actions =
        vec![Action::SetState(UserState::Unverified), Action::StopKeepAlive(KeepAlive::Session)];
    if !dependents.exist() {
        actions.push(Action::StopManager);
    } else if let Some(ended) = &observed.ended_resources
        && !dependents.has_graphical_session
        // A job that denies no device may have had no GPU, and linger allows services without a job.
        && !(dependents.has_linger && ended.denied_devices.is_empty())
    {
        actions.push(Action::RevokeDevices(&observed.gpu_devices - &ended.denied_devices));
    }
    actions.push(Action::ClearLimits);
    actions
}

fn plan_keep_alive(jobs: &[UserJob], is_limited: bool, observed: &Observed) -> Vec<Action> {
    // The session starts the manager, which must have its limits by then.
    let has_logged_in = jobs.iter().any(|job| job.has_logins || (job.is_reservation && is_limited));
    let has_directory = !jobs.is_empty() && (has_logged_in || !observed.is_audit);
    [(KeepAlive::Directory, has_directory), (KeepAlive::Session, has_logged_in && is_limited)]
        .into_iter()
        .filter(|(kind, is_needed)| *is_needed && !observed.running_keep_alive.contains(kind))
        .map(|(kind, _)| Action::StartKeepAlive { kind, has_logged_in })
        .collect()
}

fn plan_release(state: &UserState, observed: &Observed) -> Vec<Action> {
    let UserState::Releasing { deadline } = *state else {
        let deadline = observed.now + RELEASE_DELAY;
        return vec![Action::SetState(UserState::Releasing { deadline })];
    };
    if observed.now < deadline {
        return Vec::new();
    } else if !observed.is_own_scan_complete {
        return vec![Action::Retry];
    }
    let mut actions =
        [KeepAlive::Session, KeepAlive::Directory].map(Action::StopKeepAlive).to_vec();
    if !observed.is_reaper_enabled || observed.dependents.is_some_and(ManagerDependents::exist) {
        actions.push(Action::RemoveKeepAliveMarker);
    } else if observed.are_all_scans_complete && observed.dependents.is_some() {
        actions.extend([Action::Reap, Action::RemoveKeepAliveMarker]);
    } else {
        // The files may belong to a job that a failed scan has missed.
        actions.push(Action::Retry);
    }
    actions
}
