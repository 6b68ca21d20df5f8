//! What happens to logins when their job is suspended, ends or is requeued.

use nrao_protocol::paths::DRAIN_FLAG;
use nrao_protocol::refusal::Reason;
use nrao_session_helper::scheduler::LoginState;

use crate::fake::Fault;
use crate::harness::{PROGRAM, TestNode, create_uid, list_actions};

#[test]
fn nothing_remains_after_the_last_job_and_each_action_is_logged() {
    let node = TestNode::new();
    let (job, uid) = (node.start_job(2), node.uid);
    node.run_helper(|helper| {
        helper.run_for(1);
        helper.log_in(uid).unwrap();
        helper.run_for(1);
        node.lock().end_job(&job);
        helper.run_for(7);
        assert!(!helper.handlers.reconciler.has_users());
    });
    assert_eq!((node.lock().processes.len(), node.list_state_files()), (0, vec![]));
    let logins = node.root.resolve(format!("cgroup/job_{}/logins", job.id.id));
    let manager = format!("unit=user@{uid}.service");
    let [directory, session] =
        ["directory", "session"].map(|kind| format!("unit=nrao-job-hold-{kind}-{uid}.service"));
    let expected = [
        ("start", format!("job-started {directory}")),
        (
            "set-limits",
            format!(
                "jobs-changed {manager} AllowedCPUs=2 CPUQuota=100% MemoryMax=262144000 denied_devices=195:0,195:1,195:3"
            ),
        ),
        ("start", format!("login {session}")),
        ("kill", format!("job-ended cgroup={logins:?}")),
        ("stop", format!("no-jobs {session}")),
        ("stop", format!("no-jobs {manager}")),
        ("clear-limits", format!("no-jobs {manager}")),
        ("stop", format!("no-jobs {directory}")),
    ];
    let format_line =
        |(action, rest)| format!("action={action} job=slurm:{} reason={rest}", job.id.id);
    assert_eq!(list_actions(uid), expected.map(format_line));
}

#[test]
fn job_that_ends_while_the_helper_is_down_is_cleaned_up_after_a_restart() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.run_helper(|helper| {
        helper.log_in(node.uid).unwrap();
        helper.run_for(1);
    });
    node.lock().end_job(&job);
    node.run_helper(|helper| helper.run_for(7));
    assert_eq!((node.lock().processes.len(), node.list_state_files()), (0, vec![]));
    assert_eq!(node.lock().get_user(node.uid).keep_alive.len(), 0);
}

#[test]
fn failed_kill_is_retried() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.run_helper(|helper| {
        let pid = helper.log_in(node.uid).unwrap();
        node.lock().end_job(&job);
        node.lock().faults.insert(Fault::Kill);
        helper.run_for(2);
        assert!(node.lock().processes.contains_key(&pid));
        node.lock().faults.clear();
        helper.run_for(1);
        assert!(!node.lock().processes.contains_key(&pid));
    });
}

#[test]
fn later_cgroup_with_the_same_path_is_not_killed() {
    let node = TestNode::new();
    let job = node.start_job(0);
    let pid = node.run_helper(|helper| helper.log_in(node.uid)).unwrap();
    node.lock().end_job(&job);
    let cgroup = node.lock().get_process(pid).cgroups[0].clone();
    node.lock().cgroups.remove(&cgroup);
    let other = node.lock().spawn(create_uid(), cgroup);
    node.run_helper(|helper| helper.run_for(7));
    assert!(node.lock().processes.contains_key(&other));
}

#[test]
fn logins_follow_the_state_that_the_scan_reports() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.run_helper(|helper| {
        let pid = helper.log_in(node.uid).unwrap();
        for (state, expected) in [
            (LoginState::Suspended, (1, true)),
            (LoginState::Running, (0, true)),
            (LoginState::TaskExited, (0, false)),
        ] {
            node.lock().get_job(&job).login_state = Some(state);
            helper.scan();
            let fake = node.lock();
            assert_eq!((fake.frozen_cgroups.len(), fake.processes.contains_key(&pid)), expected);
        }
    });
    assert!(list_actions(node.uid).last().unwrap().contains("reason=task-exited"));
}

#[test]
fn job_that_is_requeued_unseen_gets_new_limits_and_loses_its_old_logins() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.run_helper(|helper| {
        let old_login = helper.log_in(node.uid).unwrap();
        let service = node.lock().spawn_gpu_service(node.uid, 0);
        node.lock().requeue_job(&job, 1);
        helper.scan();
        // The clean-up of the first run would kill a login in the cgroup that both runs have.
        assert_eq!(helper.log_in(node.uid), Err(Reason::Starting));
        helper.run_for(2);
        let new_login = helper.log_in(node.uid).unwrap();
        helper.run_for(7);
        let mut state = node.lock();
        assert_eq!(state.list_allowed_gpus(node.uid), Some(vec![1]));
        let are_alive =
            [old_login, service, new_login].map(|pid| state.processes.contains_key(&pid));
        assert_eq!((are_alive, state.killed_in_jobs.len()), ([false, false, true], 0));
    });
}

#[test]
fn step_cgroup_that_an_unrecorded_later_run_reuses_is_killed_only_after_that_run() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.run_helper(|helper| {
        helper.log_in(node.uid).unwrap();
        let pid = node.lock().spawn_in_unit(node.uid, "a.scope");
        node.lock().get_process(pid).login_uid = None;
        helper.run_for(1);
        node.write_file(DRAIN_FLAG, "");
        std::fs::remove_file(node.root.resolve(PROGRAM)).unwrap();
        node.lock().jobs.remove(&job.key);
        let later_run = node.lock().start_run(job.id.clone(), node.uid, 1);
        helper.run_for(7);
        let cgroup = node.lock().get_job(&later_run).cgroup.child("task");
        assert_eq!(node.lock().list_pids(&cgroup).len(), 3);
        node.lock().jobs.clear();
        helper.run_for(1);
        assert_eq!(node.lock().list_pids(&cgroup), []);
    });
}

#[test]
fn new_cgroup_under_the_same_key_is_measured_again() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.run_helper(|helper| {
        helper.log_in(node.uid).unwrap();
        let service = node.lock().spawn_gpu_service(node.uid, 0);
        let cgroup = node.lock().get_job(&job).cgroup.clone();
        node.lock().cgroups.insert(cgroup, 0);
        node.lock().get_job(&job).gpu = 1;
        helper.log_in(node.uid).unwrap();
        assert_eq!(node.lock().list_allowed_gpus(node.uid), Some(vec![1]));
        helper.run_for(1);
        assert!(!node.lock().processes.contains_key(&service));
    });
}

#[test]
fn draining_helper_follows_its_users_and_a_removed_one_only_its_jobs() {
    let node = TestNode::new();
    let first = node.start_job(0);
    node.run_helper(|helper| {
        node.write_file(DRAIN_FLAG, "");
        let second = node.start_job(1);
        node.lock().start_job(first.id.scheduler, create_uid(), 2);
        helper.scan();
        std::fs::remove_file(node.root.resolve(PROGRAM)).unwrap();
        node.start_job(3);
        helper.run_for(1);
        assert_eq!(
            helper.context.registry.take_snapshot(None).jobs,
            [first.clone(), second.clone()]
        );
        [first, second].iter().for_each(|job| node.lock().end_job(job));
        helper.run_for(7);
        assert!(!helper.handlers.reconciler.has_users());
    });
}
