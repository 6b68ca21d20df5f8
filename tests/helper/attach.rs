//! The move into a job: its order, its verification, and its races.

use std::cell::Cell;
use std::time::Duration;

use nix::unistd::Pid;
use nrao_protocol::deadline::Deadline;
use nrao_protocol::refusal::Reason;
use nrao_session_helper::attach::{Attachment, Caller, attach_login};
use nrao_session_helper::model::{AttachReason, Job};
use nrao_session_helper::system::cgroup::Cgroup;

use crate::fake::{Fault, JobState};
use crate::harness::{Helper, TestNode};

fn create_deadline() -> Deadline {
    Deadline::after(Duration::from_secs(60))
}

fn attach(
    helper: &Helper,
    job: &Job,
    pid: Pid,
    is_connected: &dyn Fn() -> bool,
    deadline: Deadline,
) -> Result<(), String> {
    let mut handle = helper.context.registry.open(job, create_deadline()).unwrap();
    let caller = Caller { uid: job.owner, pid, is_connected };
    let result =
        attach_login(helper.context, job, handle.as_mut(), &caller, &Default::default(), deadline);
    result.map(drop).map_err(|error| error.to_string())
}

fn migrate(helper: &Helper, job: &Job, pid: Pid, scope: &Cgroup, reason: AttachReason) -> bool {
    let mut handle = helper.context.registry.open(job, create_deadline()).unwrap();
    let attachment = Attachment::prepare(helper.context, job, handle.as_mut(), reason).unwrap();
    attachment.migrate_process(handle.as_mut(), pid, scope, create_deadline()).unwrap_or(false)
}

fn get_cgroup(node: &TestNode, pid: Pid) -> Cgroup {
    node.lock().get_process(pid).cgroups[0].clone()
}

#[test]
fn caller_that_is_invisible_gone_or_late_is_not_moved() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.run_helper(|helper| {
        let pid = helper.spawn_sshd(node.uid);
        let error =
            attach(helper, &job, Pid::from_raw(0), &|| true, create_deadline()).unwrap_err();
        assert!(error.contains("pid is not visible"), "{error}");
        for (is_connected, timeout) in [(false, 60), (true, 0)] {
            let deadline = Deadline::after(Duration::from_secs(timeout));
            let error = attach(helper, &job, pid, &|| is_connected, deadline).unwrap_err();
            assert!(error.contains("stopped waiting"), "{error}");
        }
    });
    assert_eq!(node.lock().calls, [""; 0]);
}

#[test]
fn move_that_the_scheduler_only_claims_is_detected() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.lock().faults.insert(Fault::FalseAdoption);
    node.run_helper(|helper| {
        let result = attach(helper, &job, helper.spawn_sshd(node.uid), &|| true, create_deadline());
        assert!(result.unwrap_err().ends_with("/logins after the move"));
    });
}

#[test]
fn login_is_rolled_back_if_the_job_stops_during_the_move() {
    for (state, expected) in
        [(JobState::Suspended, Reason::Suspended), (JobState::Ending, Reason::Ending)]
    {
        let node = TestNode::new();
        let job = node.start_job(0);
        node.lock().hooks.insert("adopt", Box::new(move |node| node.get_job(&job).state = state));
        assert_eq!(node.run_helper(|helper| helper.log_in(node.uid)), Err(expected));
        assert_eq!(node.lock().calls[2..], ["attach logins", "attach session-1.scope"]);
    }
}

#[test]
fn rollback_uses_the_root_cgroup_if_the_session_scope_is_gone() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.run_helper(|helper| {
        let (pid, suspended_job) = (helper.spawn_sshd(node.uid), job.clone());
        let scope = get_cgroup(&node, pid);
        let suspend = move |state: &mut crate::fake::State| {
            state.cgroups.remove(&scope);
            state.get_job(&suspended_job).state = JobState::Suspended;
        };
        node.lock().hooks.insert("adopt", Box::new(suspend));
        attach(helper, &job, pid, &|| true, create_deadline()).unwrap_err();
        assert_eq!(get_cgroup(&node, pid).get_name(), "cgroup");
    });
}

#[test]
fn pid_of_a_disconnected_caller_is_not_rolled_back() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.lock().faults.insert(Fault::FalseAdoption);
    node.run_helper(|helper| {
        let is_connected = Cell::new(true);
        let pid = helper.spawn_sshd(node.uid);
        attach(helper, &job, pid, &|| is_connected.replace(false), create_deadline()).unwrap_err();
    });
    assert_eq!(node.lock().calls, [""; 0]);
}

#[test]
fn end_of_the_job_is_reported_instead_of_the_failed_move() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.lock().faults.insert(Fault::FalseAdoption);
    node.lock().hooks.insert("adopt", Box::new(move |state| state.end_job(&job)));
    assert_eq!(node.run_helper(|helper| helper.log_in(node.uid)), Err(Reason::Ending));
}

#[test]
fn target_is_recorded_before_the_move() {
    let node = TestNode::new();
    let job = node.start_job(0);
    let path = node.root.resolve(format!("/run/nrao-job/jobs/Slurm-{}.json", job.key.0));
    let check_record =
        move |_: &mut _| assert!(std::fs::read_to_string(path).unwrap().contains("/logins"));
    node.lock().hooks.insert("attach", Box::new(check_record));
    node.run_helper(|helper| helper.log_in(node.uid)).unwrap();
    assert!(node.lock().hooks.is_empty());
}

#[test]
fn on_cgroup_v1_a_login_leaves_its_scope_first_and_a_migrated_process_last() {
    let node = TestNode::new();
    let job = node.start_job(0);
    let cgroups = [("name=systemd", "/systemd"), ("pids", "/pids"), ("blkio", "/blkio")]
        .map(|(hierarchy, path)| Cgroup { hierarchy: hierarchy.into(), path: path.into() });
    cgroups.iter().for_each(|cgroup| node.lock().create_cgroup(cgroup));
    node.lock().get_job(&job).supervisor_cgroups = cgroups.to_vec();
    node.run_helper(|helper| {
        let pids = [(); 2].map(|()| helper.spawn_sshd(node.uid));
        pids.iter().for_each(|&pid| node.lock().get_process(pid).cgroups.push(cgroups[2].clone()));
        attach(helper, &job, pids[0], &|| true, create_deadline()).unwrap();
        assert!(migrate(
            helper,
            &job,
            pids[1],
            &get_cgroup(&node, pids[1]),
            AttachReason::Migration
        ));
    });
    let expected = ["systemd", "pids", "logins", "logins", "pids", "systemd"];
    assert_eq!(node.lock().calls, expected.map(|name| format!("attach {name}")));
}

#[test]
fn only_logins_to_a_batch_job_are_the_oom_killers_first_choice() {
    let node = TestNode::new();
    let mut job = node.start_job(0);
    node.run_helper(|helper| {
        for (is_reservation, reason, expected) in [
            (false, AttachReason::Migration, 1000),
            (false, AttachReason::TaskMigration, 7),
            (true, AttachReason::Migration, 0),
        ] {
            let pid = helper.spawn_sshd(node.uid);
            (node.lock().get_process(pid).oom_score, job.flags.reservation) = (7, is_reservation);
            assert!(migrate(helper, &job, pid, &get_cgroup(&node, pid), reason));
            assert_eq!(node.lock().get_process(pid).oom_score, expected);
        }
    });
}

#[test]
fn process_that_has_left_its_scope_or_reused_the_pid_stays_outside_the_job() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.run_helper(|helper| {
        let [pid, parent] = [(); 2].map(|()| helper.spawn_sshd(node.uid));
        let scope = get_cgroup(&node, pid);
        assert!(!migrate(helper, &job, pid, &scope.child("other"), AttachReason::Migration));
        assert_eq!(node.lock().calls, [""; 0]);

        let reuse_pid = move |state: &mut crate::fake::State| {
            state.get_process(pid).serial += 1000;
            state.get_process(pid).parent = Some(parent);
        };
        node.lock().hooks.insert("read_cgroups", Box::new(reuse_pid));
        assert!(!migrate(helper, &job, pid, &scope, AttachReason::Migration));
        assert_eq!(node.lock().calls, [""; 0]);

        node.lock().hooks.insert("adopt", Box::new(reuse_pid));
        migrate(helper, &job, pid, &scope, AttachReason::Migration);
        assert_eq!(node.lock().calls, ["attach logins", "attach session-1.scope"]);

        node.lock().calls.clear();
        assert!(migrate(helper, &job, pid, &scope, AttachReason::Migration));
        assert_eq!(node.lock().calls, ["attach logins"]);
    });
}

#[test]
fn process_that_is_migrated_after_the_cleanup_is_killed_too() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.run_helper(|helper| {
        let (context, pid) = (helper.context, helper.spawn_sshd(node.uid));
        let mut handle = context.registry.open(&job, create_deadline()).unwrap();
        let reason = AttachReason::TaskMigration;
        let attachment = Attachment::prepare(context, &job, handle.as_mut(), reason).unwrap();
        // The scheduler leaves the step's cgroup behind.
        let fake = node.lock().jobs.remove(&job.key).unwrap();
        helper.run_for(2);
        attachment
            .migrate_process(handle.as_mut(), pid, &get_cgroup(&node, pid), create_deadline())
            .unwrap();
        attachment.commit(handle.as_mut(), create_deadline()).unwrap_err();
        helper.run_for(2);
        assert_eq!(node.lock().list_pids(&fake.cgroup), []);
    });
}
