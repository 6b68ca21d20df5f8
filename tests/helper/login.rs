//! Who is admitted, and into which job.

use std::net::SocketAddr;

use nrao_protocol::ids::{SchedulerKind, Uid};
use nrao_protocol::message::{Connection, LoginRequest, Request, Response};
use nrao_protocol::refusal::Reason;

use crate::fake::{Fault, JobState};
use crate::harness::{SHORT_TIMEOUT_MS, TestNode, create_request, create_uid, get_refusal_reason};

pub fn create_connection() -> Option<Connection> {
    let address = SocketAddr::from(([192, 0, 2, 1], 22));
    Some(Connection { client: address, server: address })
}

#[test]
fn only_the_owner_is_admitted_and_limits_precede_the_manager() {
    let node = TestNode::new();
    let job = node.start_job(1);
    node.run_helper(|helper| {
        assert_eq!(helper.log_in(create_uid()), Err(Reason::NoJob));
        assert_eq!(node.lock().calls, [""; 0]);
        assert_eq!(helper.find_login_job(create_request(node.uid)), Ok(job));
        assert_eq!(node.lock().calls, ["set limits", "start manager", "attach logins"]);
        assert_eq!(node.lock().list_allowed_gpus(node.uid), Some(vec![1]));
    });
}

#[test]
fn later_login_needs_neither_dbus_nor_nss() {
    let node = TestNode::new();
    node.start_job(0);
    node.run_helper(|helper| {
        helper.log_in(node.uid).unwrap();
        node.lock().faults.extend([Fault::Bus, Fault::Nss, Fault::Probe, Fault::DeviceListing]);
        assert!(helper.log_in(node.uid).is_ok());
    });
}

#[test]
fn job_that_is_not_running_gives_its_own_reason() {
    for (state, expected) in [
        (JobState::Starting, Reason::Starting),
        (JobState::Suspended, Reason::Suspended),
        (JobState::Ending, Reason::Ending),
    ] {
        let node = TestNode::new();
        let job = node.start_job(0);
        node.lock().get_job(&job).state = state;
        let request = LoginRequest { timeout_ms: SHORT_TIMEOUT_MS, ..create_request(node.uid) };
        assert_eq!(node.run_helper(|helper| helper.log_in_with(request)), Err(expected));
    }
}

#[test]
fn each_failure_refuses_the_login_until_it_is_gone() {
    for (fault, expected) in [
        (Fault::JobDaemon, Reason::CheckFailed),
        (Fault::Probe, Reason::ManagerLimitsFailed),
        (Fault::Bus, Reason::ManagerLimitsFailed),
        (Fault::BusResponse, Reason::ManagerLimitsFailed),
        (Fault::FalseAdoption, Reason::AttachFailed),
    ] {
        let node = TestNode::new();
        node.start_job(0);
        node.run_helper(|helper| {
            node.lock().faults.insert(fault);
            assert_eq!(helper.log_in(node.uid), Err(expected), "{fault:?}");
            node.lock().faults.clear();
            assert!(helper.log_in(node.uid).is_ok(), "{fault:?}");
        });
    }
}

#[test]
fn job_that_ends_while_it_is_measured_gives_no_limits() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.lock().hooks.insert("probe", Box::new(move |state| state.end_job(&job)));
    assert_eq!(node.run_helper(|helper| helper.log_in(node.uid)), Err(Reason::ManagerLimitsFailed));
    assert_eq!(node.lock().calls, [""; 0]);
}

#[test]
fn action_unknown_counts_only_jobs_that_accept_a_login() {
    for state in [JobState::Suspended, JobState::Ending] {
        for unavailable_index in [0, 1] {
            let node = TestNode::new();
            let jobs = [0, 1].map(|gpu| node.start_job(gpu));
            let request = LoginRequest { require_unique_job: true, ..create_request(node.uid) };
            node.run_helper(|helper| {
                assert_eq!(helper.log_in_with(request.clone()), Err(Reason::SeveralJobs));
                node.lock().get_job(&jobs[unavailable_index]).state = state;
                assert_eq!(
                    helper.find_login_job(request).as_ref(),
                    Ok(&jobs[1 - unavailable_index])
                );
            });
        }
    }
}

#[test]
fn source_job_chooses_only_among_the_users_own_jobs() {
    let node = TestNode::new();
    let [older, newer] = [0, 1].map(|gpu| node.start_job(gpu));
    let foreign = node.lock().start_job(SchedulerKind::Slurm, create_uid(), 2);
    let request = LoginRequest { connection: create_connection(), ..create_request(node.uid) };
    node.run_helper(|helper| {
        node.lock().source_job = Some(foreign.id.id);
        assert_eq!(helper.find_login_job(request.clone()), Ok(newer));
        node.lock().source_job = Some(older.id.id.clone());
        assert_eq!(helper.find_login_job(request.clone()), Ok(older.clone()));
        node.lock().get_job(&older).state = JobState::Suspended;
        assert_eq!(helper.find_login_job(request), Err(Reason::Suspended));
    });
}

#[test]
fn nodename_option_hides_the_jobs_of_other_nodes() {
    let node = TestNode::new();
    node.start_job(0);
    let mut request = create_request(node.uid);
    request.options.node_name = Some("other".into());
    assert_eq!(node.run_helper(|helper| helper.log_in_with(request)), Err(Reason::NoJob));
}

#[test]
fn explain_changes_nothing_and_ignores_a_users_connection() {
    let node = TestNode::new();
    let [older, newer] = [0, 1].map(|gpu| node.start_job(gpu));
    node.lock().source_job = Some(older.id.id.clone());
    node.run_helper(|helper| {
        let request = LoginRequest { connection: create_connection(), ..create_request(node.uid) };
        let pid = helper.spawn_sshd(node.uid);
        let explain = |caller| helper.send_request(Request::Explain(request.clone()), caller, pid);
        assert!(matches!(explain(Uid::ROOT), Response::Admitted(it) if it.job == older.id));
        assert!(matches!(explain(node.uid), Response::Admitted(it) if it.job == newer.id));
        assert_eq!(get_refusal_reason(explain(create_uid())), Some(Reason::NotRoot));
    });
    assert_eq!(node.lock().calls, [""; 0]);
}
