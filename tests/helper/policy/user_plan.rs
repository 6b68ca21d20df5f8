use std::sync::Arc;
use std::time::Instant;

use nrao_protocol::limits::Limits;
use nrao_session_helper::model::{DeviceId, JobKey, JobResources, KeepAlive, ManagerLimits};
use nrao_session_helper::policy::user_limits::{compute_limits, deny_hardware};
use nrao_session_helper::policy::user_plan::{
    Action, AppliedLimits, ManagerDependents, Observed, RELEASE_DELAY, UserJob, UserState,
    plan_user,
};

use crate::fake::get_gpu;

fn create_resources(cpu: u32, mebibytes: u64, denied_gpus: &[u64]) -> JobResources {
    JobResources {
        limits: Limits { cpus: Some(1), memory_bytes: Some(mebibytes << 20) },
        cpus: Some([cpu].into()),
        denied_devices: denied_gpus.iter().copied().map(get_gpu).collect(),
    }
}

fn create_job(resources: Option<JobResources>) -> UserJob {
    UserJob {
        key: JobKey("a".into()),
        has_logins: true,
        is_reservation: false,
        has_waiting_login: false,
        resources,
    }
}

fn create_observed() -> Observed {
    let devices = [get_gpu(0), get_gpu(1), DeviceId(1, 3)].map(|device| (device, "/dev/x".into()));
    Observed {
        now: Instant::now(),
        memory_percent: 25,
        is_audit: false,
        is_reaper_enabled: false,
        has_pending_cleanup: false,
        is_own_scan_complete: true,
        are_all_scans_complete: true,
        has_keep_alive_marker: true,
        running_keep_alive: [KeepAlive::Directory, KeepAlive::Session].into(),
        ended_resources: None,
        present_devices: Arc::new(devices.into()),
        gpu_devices: [get_gpu(0), get_gpu(1)].into(),
        manager_memory: 0,
        are_limits_verified: true,
        dependents: Some(Default::default()),
    }
}

fn create_applied(resources: &JobResources) -> AppliedLimits {
    let limits = compute_limits(&[resources], 25, 0, &create_observed().present_devices);
    AppliedLimits { limits, jobs: [JobKey("a".into())].into(), is_stale: false }
}

#[test]
fn manager_gets_what_any_of_the_jobs_has() {
    let expected = ManagerLimits {
        cpus: Some([0, 5].into()),
        cpu_count: Some(2),
        memory_bytes: Some(200 << 20),
        denied_devices: [get_gpu(2)].into(),
        present_devices: Arc::default(),
    };
    let jobs = [&create_resources(0, 300, &[1, 2]), &create_resources(5, 500, &[0, 2])];
    assert_eq!(compute_limits(&jobs, 25, 0, &Arc::default()), expected);
}

#[test]
fn memory_limit_has_a_minimum_and_is_never_below_the_use() {
    let job = create_resources(0, 100, &[]);
    let compute =
        |in_use: u64| compute_limits(&[&job], 25, in_use << 20, &Arc::default()).memory_bytes;
    assert_eq!((compute(10), compute(90)), (Some(64 << 20), Some(90 << 20)));
}

#[test]
fn limits_are_sent_only_if_systemd_may_have_others() {
    let resources = create_resources(0, 400, &[1]);
    let applied = create_applied(&resources);
    let plan =
        |state| plan_user(&state, &[create_job(Some(resources.clone()))], &create_observed());
    assert_eq!(plan(UserState::Limited(applied.clone())), []);
    let other_jobs = UserState::Limited(AppliedLimits { jobs: [].into(), ..applied.clone() });
    assert_eq!(plan(other_jobs), [Action::SetState(UserState::Limited(applied.clone()))]);
    for state in [
        UserState::Limited(AppliedLimits { is_stale: true, ..applied.clone() }),
        UserState::Limited(create_applied(&create_resources(1, 400, &[1]))),
        UserState::Masked(applied.clone()),
        UserState::Unverified,
        UserState::Unlimited,
        UserState::Releasing { deadline: Instant::now() },
    ] {
        assert_eq!(plan(state), [Action::SetLimits(applied.clone()), Action::VerifyLimits]);
    }
}

#[test]
fn reservation_starts_the_manager_once_and_gets_a_session_only_with_limits() {
    let resources = create_resources(0, 400, &[1]);
    let (applied, observed) = (
        create_applied(&resources),
        Observed { running_keep_alive: [].into(), ..create_observed() },
    );
    let plan = |state, resources| {
        plan_user(
            &state,
            &[UserJob { has_logins: false, is_reservation: true, ..create_job(resources) }],
            &observed,
        )
    };
    let start = |kind, has_logged_in| Action::StartKeepAlive { kind, has_logged_in };
    assert_eq!(plan(UserState::Unlimited, None), [start(KeepAlive::Directory, false)]);
    let expected = [
        Action::SetLimits(applied.clone()),
        Action::VerifyLimits,
        Action::StartManager,
        start(KeepAlive::Directory, true),
        start(KeepAlive::Session, true),
    ];
    assert_eq!(plan(UserState::Unlimited, Some(resources.clone())), expected);
    assert_eq!(plan(UserState::Limited(applied), Some(resources)), expected[3..]);
}

#[test]
fn unmeasured_job_with_logins_keeps_cpus_and_memory_and_loses_all_hardware() {
    let ended = create_resources(0, 400, &[1]);
    let applied = create_applied(&ended);
    let limits =
        ManagerLimits { denied_devices: [get_gpu(0), get_gpu(1)].into(), ..applied.limits.clone() };
    let expected = [
        Action::SetLimits(AppliedLimits { limits, jobs: [].into(), is_stale: false }),
        Action::VerifyLimits,
        Action::RevokeDevices([get_gpu(0)].into()),
    ];
    let observed = Observed { ended_resources: Some(ended), ..create_observed() };
    for state in [UserState::Limited(applied), UserState::Unverified] {
        assert_eq!(plan_user(&state, &[create_job(None)], &observed), expected);
    }
    // Without known limits nothing changes, and no session starts the manager.
    let observed =
        Observed { running_keep_alive: [KeepAlive::Directory].into(), ..create_observed() };
    assert_eq!(plan_user(&UserState::Unverified, &[create_job(None)], &observed), []);
}

#[test]
fn graphical_session_defers_only_a_revocation_that_has_devices() {
    let resources = create_resources(0, 400, &[1]);
    let state = UserState::Limited(create_applied(&resources));
    for (ended_denied, expected) in
        [(&[0], Action::Retry), (&[1], Action::RevokeDevices([].into()))]
    {
        let mut observed = Observed {
            ended_resources: Some(create_resources(1, 400, ended_denied)),
            ..create_observed()
        };
        observed.dependents.as_mut().unwrap().has_graphical_session = true;
        assert_eq!(
            plan_user(&state, &[create_job(Some(resources.clone()))], &observed),
            [expected]
        );
    }
}

#[test]
fn release_waits_for_the_cleanup_and_then_for_its_deadline() {
    let observed = create_observed();
    let releasing = UserState::Releasing { deadline: observed.now + RELEASE_DELAY };
    let during_cleanup =
        Observed { has_pending_cleanup: true, running_keep_alive: [].into(), ..observed.clone() };
    assert_eq!(plan_user(&UserState::Unlimited, &[], &during_cleanup), []);
    assert_eq!(
        plan_user(&UserState::Unlimited, &[], &observed),
        [Action::SetState(releasing.clone())]
    );
    assert_eq!(plan_user(&releasing, &[], &observed), []);
    let plan =
        plan_user(&releasing, &[], &Observed { now: observed.now + RELEASE_DELAY, ..observed });
    assert_eq!(plan.last(), Some(&Action::RemoveKeepAliveMarker));
}

#[test]
fn denying_hardware_covers_devices_that_have_appeared_since() {
    let present_devices = create_observed().present_devices;
    let limits = deny_hardware(ManagerLimits::default(), &present_devices);
    let expected = ([get_gpu(0), get_gpu(1)].into(), present_devices);
    assert_eq!((limits.denied_devices, limits.present_devices), expected);
}

#[test]
fn job_without_a_login_gets_no_limits() {
    let job = UserJob { has_logins: false, ..create_job(Some(create_resources(0, 400, &[1]))) };
    assert_eq!(plan_user(&UserState::Unlimited, &[job], &create_observed()), []);
}

#[test]
fn teardown_spares_a_manager_with_dependents_but_not_its_gpu() {
    let plan = |[has_unmanaged_session, has_graphical_session, has_linger]: [bool; 3],
                denied: &[u64]| {
        let observed = Observed {
            dependents: Some(ManagerDependents {
                has_unmanaged_session,
                has_graphical_session,
                has_linger,
            }),
            ended_resources: Some(create_resources(0, 400, denied)),
            has_keep_alive_marker: false,
            ..create_observed()
        };
        let actions = plan_user(&UserState::Unverified, &[], &observed);
        assert_eq!(actions[1], Action::StopKeepAlive(KeepAlive::Session));
        assert_eq!(actions.last(), Some(&Action::ClearLimits));
        actions[2..actions.len() - 1].to_vec()
    };
    let revoke =
        |gpus: &[u64]| [Action::RevokeDevices(gpus.iter().copied().map(get_gpu).collect())];
    assert_eq!(plan([false, false, false], &[1]), [Action::StopManager]);
    assert_eq!(plan([true, false, false], &[1]), revoke(&[0]));
    assert_eq!(plan([true, false, false], &[]), revoke(&[0, 1]));
    assert_eq!(plan([true, true, false], &[1]), []);
    assert_eq!(plan([false, false, true], &[1]), revoke(&[0]));
    assert_eq!(plan([false, false, true], &[]), []);
}

#[test]
fn unknown_dependents_postpone_the_teardown_and_the_release() {
    let observed = Observed { dependents: None, ..create_observed() };
    assert_eq!(plan_user(&UserState::Unverified, &[], &observed), [Action::Retry]);
}

#[test]
fn reaper_needs_complete_scans_and_a_user_without_dependents() {
    let plan = |is_reaper_enabled, are_all_scans_complete, has_linger: Option<bool>| {
        let dependents =
            has_linger.map(|has_linger| ManagerDependents { has_linger, ..Default::default() });
        let observed =
            Observed { is_reaper_enabled, are_all_scans_complete, dependents, ..create_observed() };
        plan_user(&UserState::Releasing { deadline: observed.now }, &[], &observed).remove(2)
    };
    assert_eq!(plan(true, true, Some(false)), Action::Reap);
    assert_eq!(plan(false, true, Some(false)), Action::RemoveKeepAliveMarker);
    assert_eq!(plan(true, true, Some(true)), Action::RemoveKeepAliveMarker);
    assert_eq!(plan(true, false, Some(false)), Action::Retry);
    assert_eq!(plan(true, true, None), Action::Retry);
}

#[test]
fn login_waits_for_the_limits_and_a_failure_spares_the_runtime_directory() {
    let start = |kind| Action::StartKeepAlive { kind, has_logged_in: true };
    let actions = [Action::StartManager, start(KeepAlive::Directory), start(KeepAlive::Session)];
    let actual = actions.map(|action| (action.blocks_login(), action.is_independent()));
    assert_eq!(actual, [(true, false), (false, true), (false, false)]);
}
