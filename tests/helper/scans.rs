//! Scans that fail or hang, and workers that are stuck.

use std::time::Duration;

use nrao_protocol::finding::Severity;
use nrao_protocol::ids::SchedulerKind::{HtCondor, Slurm};
use nrao_protocol::ids::Uid;
use nrao_protocol::message::{LoginRequest, Request, Response};
use nrao_protocol::refusal::Reason;
use nrao_session_helper::state::health::PassKind;
use nrao_session_helper::workers::Worker;

use crate::fake::Fault;
use crate::harness::{Helper, SHORT_TIMEOUT_MS, TestNode, create_request};

const BREAK_SLURM: [fn(&mut Helper); 2] = [
    |helper| helper.hang_scan(Slurm),
    |helper| {
        helper.node.lock().faults.insert(Fault::Scan(Slurm));
        helper.scan();
    },
];

#[test]
fn broken_scan_never_reads_as_no_job() {
    for break_slurm in BREAK_SLURM {
        let node = TestNode::new();
        node.run_helper(|helper| {
            break_slurm(helper);
            node.start_job(0);
            // The retry that the login requests does not end either.
            let request = LoginRequest { timeout_ms: SHORT_TIMEOUT_MS, ..create_request(node.uid) };
            assert_eq!(helper.log_in_with(request), Err(Reason::ScanFailed));
        });
    }
}

#[test]
fn scan_that_hangs_during_a_login_does_not_read_as_no_job() {
    let node = TestNode::new();
    node.run_helper(|helper| {
        helper.context.registry.begin_scan(Slurm);
        node.lock().elapsed += Duration::from_millis(SHORT_TIMEOUT_MS.into());
        let request = LoginRequest { timeout_ms: SHORT_TIMEOUT_MS, ..create_request(node.uid) };
        assert_eq!(helper.log_in_with(request), Err(Reason::ScanFailed));
    });
}

#[test]
fn broken_scan_ends_none_of_its_jobs() {
    for break_slurm in BREAK_SLURM {
        let node = TestNode::new();
        node.start_job(0);
        node.run_helper(|helper| {
            let pid = helper.log_in(node.uid).unwrap();
            break_slurm(helper);
            helper.run_for(20);
            assert!(node.lock().processes.contains_key(&pid));
            assert!(helper.log_in(node.uid).is_ok());
        });
    }
}

#[test]
fn broken_scan_does_not_affect_the_other_schedulers_users() {
    for break_slurm in BREAK_SLURM {
        let node = TestNode::new();
        let job = node.lock().start_job(HtCondor, node.uid, 0);
        node.run_helper(|helper| {
            break_slurm(helper);
            let pid = helper.log_in(node.uid).unwrap();
            let send = |request| helper.send_request(request, node.uid, pid);
            assert!(matches!(send(Request::List), Response::Jobs(jobs) if jobs.len() == 1));
            assert!(matches!(
                send(Request::Pin(Some(job.id.id.clone()))),
                Response::Pinned(Some(_))
            ));
            assert!(matches!(send(Request::Reserve), Response::Job(id) if id == job.id));
            helper.run_for(1);
            node.lock().end_job(&job);
            helper.run_for(9);
        });
        assert_eq!((node.lock().processes.len(), node.list_state_files()), (0, vec![]));
    }
}

#[test]
fn runtime_directory_stays_while_the_users_own_scheduler_cannot_be_scanned() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.run_helper(|helper| {
        helper.run_for(1);
        node.lock().end_job(&job);
        helper.run_for(1);
        node.lock().faults.insert(Fault::Scan(Slurm));
        helper.run_for(20);
        assert_eq!(node.lock().calls, ["start Directory"]);
        node.lock().faults.clear();
        helper.run_for(9);
        assert_eq!(node.list_state_files(), [""; 0]);
    });
}

#[test]
fn failed_scan_is_retried_with_backoff() {
    let node = TestNode::new();
    node.run_helper(|helper| {
        node.lock().faults.insert(Fault::Scan(Slurm));
        let delays = [(); 7].map(|()| helper.scanners[0].run_pass().as_secs());
        assert_eq!(delays, [1, 2, 4, 8, 16, 30, 30]);
    });
}

#[test]
fn stuck_worker_is_reported_and_only_a_shared_one_trips_the_watchdog() {
    for (kind, expected) in
        [(PassKind::Shared, Some("worker".to_owned())), (PassKind::PerUser, None)]
    {
        let node = TestNode::new();
        node.run_helper(|helper| {
            let (health, pid) = (&helper.context.health, helper.spawn_sshd(Uid::ROOT));
            let is_reported = || match helper.send_request(Request::Diagnose, Uid::ROOT, pid) {
                Response::Findings(findings) => findings.iter().any(|finding| {
                    finding.check == "helper-stuck"
                        && (finding.severity == Severity::Serious) == expected.is_some()
                }),
                response => panic!("{response:?}"),
            };
            health.track_pass("worker", kind, || {
                assert!(!is_reported());
                node.lock().elapsed += Duration::from_secs(31);
                assert_eq!((is_reported(), health.find_failed_worker()), (true, None));
                node.lock().elapsed += Duration::from_secs(90);
                assert_eq!(health.find_failed_worker(), expected);
            });
            assert_eq!((is_reported(), health.find_failed_worker()), (false, None));
        });
    }
}
