//! The user manager's limits, GPU revocation, keep-alive units and the reaper.

use nix::unistd::{Pid, geteuid};
use nrao_protocol::ids::{SchedulerKind, Uid};
use nrao_protocol::paths::{AUDIT_FLAG, DRAIN_FLAG};
use nrao_protocol::refusal::Reason;
use nrao_session_helper::model::{Job, KeepAlive};

use crate::fake::{FakeUser, Fault, JobState};
use crate::harness::{Helper, TestNode, list_actions};

/// Two jobs with GPUs 0 and 1, and a service for each GPU. Returns the first job.
fn start_gpu_services(helper: &mut Helper) -> (Job, [Pid; 2]) {
    let node = helper.node;
    let [first, _] = [0, 1].map(|gpu| node.start_job(gpu));
    helper.scan();
    helper.log_in(node.uid).unwrap();
    helper.run_for(1);
    assert_eq!(node.lock().list_allowed_gpus(node.uid), Some(vec![0, 1]));
    (first, [0, 1].map(|gpu| node.lock().spawn_gpu_service(node.uid, gpu)))
}

fn are_alive<const N: usize>(node: &TestNode, pids: [Pid; N]) -> [bool; N] {
    pids.map(|pid| node.lock().processes.contains_key(&pid))
}

fn list_keep_alive(node: &TestNode) -> Vec<KeepAlive> {
    node.lock().get_user(node.uid).keep_alive.iter().copied().collect()
}

#[test]
fn gpu_is_revoked_despite_a_console_session_or_linger() {
    for (has_console, has_linger) in [(false, false), (true, false), (false, true)] {
        let node = TestNode::new();
        node.lock()
            .users
            .insert(node.uid, FakeUser { has_console, has_linger, ..Default::default() });
        node.run_helper(|helper| {
            let (job, services) = start_gpu_services(helper);
            node.lock().end_job(&job);
            helper.run_for(1);
            assert_eq!(are_alive(&node, services), [false, true]);
            let expected = format!("action=kill job=slurm:{} reason=device-revoked", job.id.id);
            assert!(list_actions(node.uid).last().unwrap().starts_with(&expected));
        });
    }
}

#[test]
fn graphical_session_defers_the_revocation_also_across_a_restart() {
    let node = TestNode::new();
    node.lock()
        .users
        .insert(node.uid, FakeUser { has_console: true, is_graphical: true, ..Default::default() });
    let services = node.run_helper(|helper| {
        let (job, services) = start_gpu_services(helper);
        node.lock().end_job(&job);
        helper.run_for(20);
        services
    });
    node.run_helper(|helper| {
        helper.run_for(20);
        assert_eq!(are_alive(&node, services), [true, true]);
        assert_eq!(node.lock().list_allowed_gpus(node.uid), Some(vec![1]));
        node.lock().get_user(node.uid).is_graphical = false;
        helper.run_for(9);
        assert_eq!(are_alive(&node, services), [false, true]);
    });
}

#[test]
fn revocation_is_repeated_after_a_failure_or_a_fork() {
    let node = TestNode::new();
    let uid = node.uid;
    node.run_helper(|helper| {
        let (job, services) = start_gpu_services(helper);
        node.lock().end_job(&job);
        node.lock().faults.insert(Fault::Kill);
        helper.run_for(2);

        node.lock().faults.clear();
        let fork = move |state: &mut crate::fake::State| _ = state.spawn_gpu_service(uid, 0);
        node.lock().hooks.insert("after kill_device_users", Box::new(fork));
        helper.run_for(20);
        let state = node.lock();
        let gpu_users =
            state.processes.iter().filter(|(_, process)| !process.open_devices.is_empty());
        assert_eq!(gpu_users.map(|(&pid, _)| pid).collect::<Vec<_>>(), [services[1]]);
    });
}

#[test]
fn revocation_continues_until_systemd_has_the_new_limits() {
    let node = TestNode::new();
    node.run_helper(|helper| {
        let (job, services) = start_gpu_services(helper);
        node.lock().end_job(&job);
        node.lock().faults.insert(Fault::Bus);
        helper.run_for(20);
        assert_eq!(are_alive(&node, services), [false, true]);
        let restarted = node.lock().spawn_gpu_service(node.uid, 0);
        node.lock().faults.clear();
        helper.run_for(9);
        assert_eq!(are_alive(&node, [restarted]), [false]);
    });
}

#[test]
fn manager_that_another_session_needs_survives_the_last_job() {
    for (user, expected) in [
        (FakeUser { has_console: true, ..Default::default() }, [false, true]),
        (FakeUser { has_console: true, is_graphical: true, ..Default::default() }, [true, true]),
        (FakeUser { has_linger: true, ..Default::default() }, [false, true]),
    ] {
        let node = TestNode::new();
        node.lock().users.insert(node.uid, user);
        let job = node.start_job(0);
        // The second one has run since before the job, and on another GPU.
        let services = [0, 1].map(|gpu| node.lock().spawn_gpu_service(node.uid, gpu));
        node.run_helper(|helper| {
            helper.log_in(node.uid).unwrap();
            node.lock().end_job(&job);
            helper.run_for(7);
        });
        assert_eq!(are_alive(&node, services), expected);
        assert_eq!(node.lock().list_allowed_gpus(node.uid), None);
    }
}

#[test]
fn job_without_device_confinement_costs_a_lingering_user_no_service() {
    for has_linger in [true, false] {
        let node = TestNode::new();
        node.lock().gpu_count = 1;
        let user = FakeUser { has_linger, has_console: true, ..Default::default() };
        node.lock().users.insert(node.uid, user);
        let (job, service) = (node.start_job(0), node.lock().spawn_gpu_service(node.uid, 0));
        node.run_helper(|helper| {
            helper.log_in(node.uid).unwrap();
            node.lock().end_job(&job);
            helper.run_for(1);
        });
        assert_eq!(are_alive(&node, [service]), [has_linger]);
    }
}

#[test]
fn limits_stay_until_it_is_known_whether_the_user_lingers() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.run_helper(|helper| {
        helper.log_in(node.uid).unwrap();
        helper.run_for(1);
        node.lock().faults.insert(Fault::Nss);
        node.lock().end_job(&job);
        helper.run_for(20);
        assert_eq!(node.lock().list_allowed_gpus(node.uid), Some(vec![0]));
        node.lock().faults.clear();
        helper.run_for(15);
    });
    assert_eq!((node.lock().processes.len(), node.list_state_files()), (0, vec![]));
}

#[test]
fn suspended_job_keeps_its_resources_across_a_restart() {
    let node = TestNode::new();
    let (job, services) = node.run_helper(start_gpu_services);
    node.lock().get_job(&job).state = JobState::Suspended;
    node.run_helper(|helper| helper.run_for(2));
    assert_eq!(node.lock().list_allowed_gpus(node.uid), Some(vec![0, 1]));
    assert_eq!(are_alive(&node, services), [true, true]);
}

#[test]
fn manager_that_ignores_the_stop_is_killed() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.lock().get_user(node.uid).ignores_stop = true;
    node.run_helper(|helper| {
        helper.log_in(node.uid).unwrap();
        node.lock().end_job(&job);
        helper.run_for(1);
    });
    assert!(!node.lock().is_manager_running(node.uid));
    assert!(list_actions(node.uid).iter().any(|line| line.contains("reason=stop-timeout")));
}

#[test]
fn manager_of_a_refused_session_is_stopped() {
    let node = TestNode::new();
    node.run_helper(|helper| {
        node.lock().start_manager(node.uid);
        helper.handlers.reconciler.report_refused_session(node.uid);
        helper.run_for(1);
    });
    assert!(!node.lock().is_manager_running(node.uid));
    assert_eq!(node.list_state_files(), [""; 0]);
}

#[test]
fn masked_manager_is_stopped_and_gets_limits_at_the_first_login_after_the_unmask() {
    let node = TestNode::new();
    node.start_job(0);
    node.lock().start_manager(node.uid);
    node.lock().get_user(node.uid).is_masked = true;
    node.run_helper(|helper| {
        helper.log_in(node.uid).unwrap();
        assert!(!node.lock().is_manager_running(node.uid));
        node.lock().get_user(node.uid).is_masked = false;
        helper.log_in(node.uid).unwrap();
        assert_eq!(node.lock().list_allowed_gpus(node.uid), Some(vec![0]));
    });
}

#[test]
fn manager_with_an_unenforced_limit_is_masked_until_the_last_job_ends() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.lock().faults.insert(Fault::UnenforcedLimit);
    node.run_helper(|helper| {
        for _ in 0..2 {
            helper.log_in(node.uid).unwrap();
            assert!(!node.lock().is_manager_running(node.uid));
        }
        let masks = list_actions(node.uid).into_iter().filter(|l| l.starts_with("action=mask"));
        assert_eq!(masks.filter(|line| line.ends_with("property=DeviceAllow")).count(), 1);
    });
    node.lock().end_job(&job);
    node.run_helper(|helper| helper.run_for(10));
    assert!(!node.lock().get_user(node.uid).is_masked);
}

#[test]
fn manager_with_an_unenforced_limit_is_masked_only_once_nothing_else_needs_it() {
    let node = TestNode::new();
    node.start_job(0);
    node.lock().faults.insert(Fault::UnenforcedLimit);
    node.lock().get_user(node.uid).has_console = true;
    node.run_helper(|helper| {
        helper.log_in(node.uid).unwrap();
        helper.run_for(10);
        assert!(!node.lock().get_user(node.uid).is_masked);
        node.lock().get_user(node.uid).has_console = false;
        helper.run_for(10);
        assert!(!node.lock().is_manager_running(node.uid));
    });
}

#[test]
fn no_shell_starts_until_the_manager_has_been_probed() {
    let node = TestNode::new();
    node.start_job(0);
    node.lock().faults.insert(Fault::ManagerProbe);
    node.run_helper(|helper| {
        assert_eq!(helper.log_in(node.uid), Err(Reason::ManagerLimitsFailed));
        node.lock().faults.clear();
        helper.log_in(node.uid).unwrap();
    });
}

#[test]
fn manager_is_masked_once_its_probe_has_failed_for_five_minutes() {
    let node = TestNode::new();
    node.start_job(0);
    node.run_helper(|helper| {
        helper.log_in(node.uid).unwrap();
        node.lock().faults.insert(Fault::ManagerProbe);
        node.start_job(1);
        // Sleeps in the helper advance the clock by another third.
        helper.run_for(180);
        assert!(node.lock().is_manager_running(node.uid));
        helper.run_for(120);
        assert!(!node.lock().is_manager_running(node.uid));
        helper.log_in(node.uid).unwrap();
    });
}

#[test]
fn failing_probe_keeps_refusing_a_user_whose_manager_must_keep_running() {
    let node = TestNode::new();
    node.start_job(0);
    node.lock().get_user(node.uid).has_console = true;
    node.run_helper(|helper| {
        helper.log_in(node.uid).unwrap();
        node.lock().faults.insert(Fault::ManagerProbe);
        node.start_job(1);
        helper.run_for(400);
        assert_eq!(helper.log_in(node.uid), Err(Reason::ManagerLimitsFailed));
    });
}

#[test]
fn manager_with_an_unenforced_limit_is_stopped_if_masking_fails() {
    let node = TestNode::new();
    node.start_job(0);
    node.lock().faults.extend([Fault::UnenforcedLimit, Fault::Mask]);
    node.run_helper(|helper| {
        assert_eq!(helper.log_in(node.uid), Err(Reason::ManagerLimitsFailed));
        helper.run_for(10);
        assert!(!node.lock().is_manager_running(node.uid));
    });
}

#[test]
fn resync_repairs_what_produces_no_event_and_otherwise_makes_no_call() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.run_helper(|helper| {
        helper.log_in(node.uid).unwrap();
        helper.run_for(1);
        let resync = || {
            node.lock().calls.clear();
            helper.handlers.reconciler.schedule_resync();
            helper.reconcile();
            node.lock().calls.clone()
        };
        assert_eq!(resync(), [""; 0]);
        helper.handlers.reconciler.schedule_resync();
        assert_eq!(helper.handlers.reconciler.take_due_passes().0.len(), 0);
        for memory in [900 << 20, 0] {
            node.lock().get_user(node.uid).manager_memory = memory;
            assert_eq!(resync(), ["set limits"]);
        }
        node.lock().get_user(node.uid).keep_alive.remove(&KeepAlive::Session);
        assert_eq!(resync(), ["start Session"]);
        node.lock().gpu_count += 1;
        assert_eq!(resync(), ["set limits"]);
        assert_eq!(node.lock().list_allowed_gpus(node.uid), Some(vec![0]));
        let cgroup = node.lock().get_job(&job).cgroup.clone();
        node.lock().cgroups.insert(cgroup, 0);
        node.lock().get_job(&job).gpu = 1;
        assert_eq!(resync(), ["set limits"]);
        node.lock().faults.insert(Fault::DeviceListing);
        assert_eq!(resync(), [""; 0]);
    });
}

#[test]
fn failed_device_listing_does_not_stop_the_cleanup() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.run_helper(|helper| {
        helper.log_in(node.uid).unwrap();
        node.lock().faults.insert(Fault::DeviceListing);
        node.lock().end_job(&job);
        helper.run_for(20);
    });
    assert_eq!((node.lock().processes.len(), node.list_state_files()), (0, vec![]));
}

#[test]
fn batch_job_gets_a_runtime_directory_and_no_manager() {
    let node = TestNode::new();
    node.start_job(0);
    node.run_helper(|helper| helper.run_for(1));
    assert_eq!(node.lock().calls, ["start Directory"]);
}

#[test]
fn system_accounts_and_audit_mode_get_keep_alive_units_only_after_a_login() {
    for is_audit in [false, true] {
        let node = TestNode::new();
        node.start_job(0);
        node.lock().get_user(node.uid).is_system_account = !is_audit;
        if is_audit {
            node.write_file(AUDIT_FLAG, "");
        }
        node.run_helper(|helper| {
            helper.run_for(1);
            assert_eq!(list_keep_alive(&node), []);
            helper.log_in(node.uid).unwrap();
            helper.run_for(1);
            assert_eq!(list_keep_alive(&node), [KeepAlive::Directory, KeepAlive::Session]);
        });
    }
}

#[test]
fn exempt_user_gets_no_keep_alive_unit() {
    let node = TestNode::new();
    node.start_job(0);
    node.lock().get_user(node.uid).is_exempt = true;
    node.run_helper(|helper| helper.run_for(1));
    assert_eq!(node.lock().calls, [""; 0]);
}

#[test]
fn keep_alive_unit_starts_once_nss_answers_again() {
    let node = TestNode::new();
    node.start_job(0);
    node.lock().faults.insert(Fault::Nss);
    node.run_helper(|helper| {
        helper.run_for(2);
        assert!(helper.log_in(node.uid).is_ok());
        node.lock().faults.clear();
        helper.run_for(9);
    });
    assert_eq!(list_keep_alive(&node), [KeepAlive::Directory, KeepAlive::Session]);
}

#[test]
fn consecutive_jobs_share_the_runtime_directory() {
    let node = TestNode::new();
    node.run_helper(|helper| {
        for _ in 0..3 {
            let job = node.start_job(0);
            helper.run_for(2);
            node.lock().end_job(&job);
            helper.run_for(4);
        }
        assert_eq!(node.lock().calls, ["start Directory"]);
        helper.run_for(3);
    });
    assert_eq!(list_keep_alive(&node), []);
}

#[test]
fn reaper_runs_only_when_the_user_has_certainly_left() {
    let reap = |change: fn(&TestNode)| {
        let mut node = TestNode::new();
        node.uid = Uid::from(geteuid());
        let file = node.write_file("/scratch/file", "");
        node.write_config(&format!("reap_folders = [{:?}]", node.root.resolve("/scratch")));
        // The reaper keeps files that have changed since it started.
        node.lock().elapsed += std::time::UNIX_EPOCH.elapsed().unwrap();
        let job = node.start_job(0);
        node.run_helper(|helper| {
            helper.run_for(1);
            change(&node);
            node.lock().end_job(&job);
            helper.run_for(9);
        });
        assert_eq!(list_keep_alive(&node), []);
        !file.exists()
    };
    assert!(reap(|_| {}));
    assert!(!reap(|node| node.lock().get_user(node.uid).has_console = true));
    assert!(!reap(|node| node.lock().get_user(node.uid).has_linger = true));
    assert!(!reap(|node| node.lock().get_user(node.uid).is_exempt = true));
    assert!(!reap(|node| node.lock().get_user(node.uid).is_system_account = true));
    assert!(!reap(|node| _ = node.lock().faults.insert(Fault::Scan(SchedulerKind::HtCondor))));
    assert!(!reap(|node| _ = node.write_file(DRAIN_FLAG, "")));
    assert!(!reap(|node| _ = node.write_file(AUDIT_FLAG, "")));
}
