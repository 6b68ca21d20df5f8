//! The requests of the CLI, who may send what, and the idle monitor.

use std::time::Duration;

use nrao_protocol::ids::{SchedulerKind, Uid};
use nrao_protocol::message::{Request, Response};
use nrao_protocol::refusal::Reason;
use nrao_session_helper::model::KeepAlive;
use nrao_session_helper::server::RateLimiter;
use nrao_session_helper::workers::Worker;
use nrao_session_helper::workers::idle_monitor::IdleMonitor;

use crate::fake::JobState;
use crate::harness::{TestNode, create_request, create_uid, get_refusal_reason};

#[test]
fn only_root_may_send_login_and_diagnose_requests() {
    let node = TestNode::new();
    node.start_job(0);
    node.run_helper(|helper| {
        let (login, pid) = (create_request(node.uid), helper.spawn_sshd(node.uid));
        for request in [Request::Check(login.clone()), Request::Attach(login), Request::Diagnose] {
            let response = helper.send_request(request, node.uid, pid);
            assert_eq!(get_refusal_reason(response), Some(Reason::NotRoot));
        }
    });
    assert_eq!(node.lock().calls, [""; 0]);
}

#[test]
fn users_list_and_pin_only_their_own_jobs_and_a_pin_survives_a_restart() {
    let node = TestNode::new();
    let [older, _] = [0, 1].map(|gpu| node.start_job(gpu));
    let foreign = node.lock().start_job(SchedulerKind::Slurm, create_uid(), 2);
    node.run_helper(|helper| {
        let pid = helper.spawn_sshd(node.uid);
        for (caller, expected) in [(node.uid, 2), (Uid::ROOT, 3), (create_uid(), 0)] {
            let response = helper.send_request(Request::List, caller, pid);
            assert!(matches!(response, Response::Jobs(jobs) if jobs.len() == expected));
        }
        let pin = |id: &str| helper.send_request(Request::Pin(Some(id.into())), node.uid, pid);
        assert_eq!(get_refusal_reason(pin(&older.id.id)), None);
        assert_eq!(get_refusal_reason(pin(&foreign.id.id)), Some(Reason::NoJob));
    });
    assert_eq!(
        node.run_helper(|helper| helper.find_login_job(create_request(node.uid))),
        Ok(older)
    );
}

#[test]
fn reservation_is_flagged_only_from_inside_and_starts_the_manager() {
    let node = TestNode::new();
    let [older, _] = [0, 1].map(|gpu| node.start_job(gpu));
    node.run_helper(|helper| {
        let reserve =
            |pid| get_refusal_reason(helper.send_request(Request::Reserve, node.uid, pid));
        assert_eq!(reserve(helper.spawn_sshd(node.uid)), Some(Reason::NoJob));
        let cgroup = node.lock().get_job(&older).cgroup.clone();
        let task = node.lock().list_pids(&cgroup)[0];
        assert_eq!(reserve(task), None);
        helper.run_for(1);
        assert!(node.lock().get_user(node.uid).keep_alive.contains(&KeepAlive::Session));
        assert_eq!(helper.find_login_job(create_request(node.uid)), Ok(older));
    });
}

#[test]
fn users_cannot_use_up_roots_permits() {
    let limiter = RateLimiter::default();
    let acquire_all = |uid| std::iter::from_fn(|| limiter.acquire(Uid(uid))).collect::<Vec<_>>();
    assert_eq!(acquire_all(1).len(), 4);
    let permits: Vec<_> = (1..100).map(acquire_all).filter(|permits| !permits.is_empty()).collect();
    assert_eq!((permits.len(), acquire_all(0).len()), (32, 1000));
}

#[test]
fn idle_command_runs_once_per_change_and_not_for_a_suspended_job() {
    let node = TestNode::new();
    node.write_config("idle_after = '2m'\nidle_command = '/on-idle'");
    let job = node.start_job(0);
    node.run_helper(|helper| {
        let mut monitor = IdleMonitor::new(helper.context);
        let mut run_minutes = |minutes: u32| {
            for _ in 0..minutes * 2 {
                assert_eq!(monitor.run_pass(), Duration::from_secs(30));
                node.lock().elapsed += Duration::from_secs(30);
            }
            std::mem::take(&mut node.lock().calls)
        };
        let format_call =
            |event| format!("/on-idle {event} slurm {} user{} job", job.id.id, node.uid);
        assert_eq!(run_minutes(2), [""; 0]);
        assert_eq!(run_minutes(5), [format_call("idle")]);
        node.lock().get_job(&job).cpu_time += Duration::from_secs(1);
        assert_eq!(run_minutes(1), [format_call("awake")]);
        node.lock().get_job(&job).state = JobState::Suspended;
        assert_eq!(run_minutes(5), [""; 0]);
    });
}
