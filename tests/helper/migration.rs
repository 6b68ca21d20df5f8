//! The migration of processes from the user manager's scopes into a job.

use std::time::Duration;

use nix::unistd::Pid;
use nrao_protocol::ids::Uid;
use nrao_session_helper::model::Job;
use nrao_session_helper::workers::Worker;

use crate::fake::get_gpu;
use crate::harness::{TestNode, list_actions};

fn find_job(node: &TestNode, pid: Pid) -> Option<Job> {
    node.lock().find_job_of(pid).map(|fake| fake.job.clone())
}

#[test]
fn scopes_are_emptied_and_services_and_launchers_stay() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.run_helper(|helper| {
        helper.log_in(node.uid).unwrap();
        let pids = ["tmux.scope", "app.slice/a.service", "run.scope"]
            .map(|unit| node.lock().spawn_in_unit(node.uid, unit));
        node.lock().get_process(pids[2]).program = "/usr/bin/systemd-run".into();
        helper.run_for(1);
        assert_eq!(pids.map(|pid| find_job(&node, pid).is_some()), [true, false, false]);
        // execve(2) produces no event.
        node.lock().get_process(pids[2]).program = "/bin/sleep".into();
        helper.run_for(2);
        assert_eq!(find_job(&node, pids[2]), Some(job.clone()));
    });
    let expected =
        format!("action=migrate job=slurm:{} reason=left-job processes=1 from=", job.id.id);
    assert_eq!(list_actions(node.uid).iter().filter(|line| line.starts_with(&expected)).count(), 2);
}

#[test]
fn with_several_jobs_only_a_known_origin_counts() {
    let node = TestNode::new();
    let [older, _] = [0, 1].map(|gpu| node.start_job(gpu));
    node.run_helper(|helper| {
        helper.log_in(node.uid).unwrap();
        let mut state = node.lock();
        let cgroup = state.get_job(&older).cgroup.clone();
        let (task, daemon) = (state.list_pids(&cgroup)[0], state.get_cgroup("daemon"));
        let daemon = state.spawn(Uid::ROOT, daemon);
        let pids = [(); 5].map(|()| state.spawn_in_unit(node.uid, "a.scope"));
        let [by_parent, by_variable, _unknown, below_daemon, with_other_gpu] = pids;
        state.get_process(by_parent).parent = Some(task);
        state.get_process(by_parent).login_uid = None;
        for pid in [by_variable, below_daemon, with_other_gpu] {
            state.get_process(pid).job_variable = Some(older.id.id.clone());
        }
        state.get_process(below_daemon).parent = Some(daemon);
        state.get_process(with_other_gpu).open_devices.insert(get_gpu(1));
        drop(state);

        helper.run_for(1);
        let expected = [Some(older.clone()), Some(older), None, None, None];
        assert_eq!(pids.map(|pid| find_job(&node, pid)), expected);
        let get_name = |pid| node.lock().get_process(pid).cgroups[0].get_name().to_owned();
        assert_eq!([by_parent, by_variable].map(get_name), ["task", "logins"]);
    });
}

#[test]
fn process_of_a_console_session_is_not_taken_for_the_only_jobs() {
    let node = TestNode::new();
    node.start_job(0);
    node.lock().get_user(node.uid).has_console = true;
    node.run_helper(|helper| {
        helper.log_in(node.uid).unwrap();
        let pid = node.lock().spawn_in_unit(node.uid, "a.scope");
        helper.run_for(1);
        assert_eq!(find_job(&node, pid), None);
    });
}

#[test]
fn container_scope_keeps_one_anchor() {
    let node = TestNode::new();
    node.start_job(0);
    node.run_helper(|helper| {
        helper.log_in(node.uid).unwrap();
        for _ in 0..2 {
            node.lock().spawn_in_unit(node.uid, "libpod-1.scope");
            helper.run_for(1);
        }
    });
    let state = node.lock();
    let pids = state.list_pids(&state.get_manager_cgroup(node.uid).child("libpod-1.scope"));
    assert_eq!(pids.iter().map(|pid| state.processes[pid].uid).collect::<Vec<_>>(), [Uid::ROOT]);
}

#[test]
fn delay_grows_only_without_progress() {
    let node = TestNode::new();
    node.start_job(0);
    node.run_helper(|helper| {
        helper.log_in(node.uid).unwrap();
        helper.scan();
        node.lock().move_duration = Duration::from_millis(20);
        let pids = [(); 1000].map(|()| node.lock().spawn_in_unit(node.uid, "a.scope"));
        node.lock().get_process(pids[0]).open_devices.insert(get_gpu(1));
        let mut run_pass = || {
            let delay = helper.migrator.run_pass();
            node.lock().elapsed += delay;
            (delay.as_secs_f64() * 1000.0).round() as u64
        };
        for _ in (0..100).take_while(|_| find_job(&node, pids[999]).is_none()) {
            assert_eq!(run_pass(), 10);
        }
        assert_eq!([(); 3].map(|()| run_pass()), [20, 40, 80]);
        assert_eq!(pids.iter().filter(|&&pid| find_job(&node, pid).is_none()).count(), 1);
    });
}
