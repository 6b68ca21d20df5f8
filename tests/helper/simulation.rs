//! Seeded random sequences of jobs, logins, faults and restarts, with the promise checked after
//! each step. `PROPTEST_CASES` sets the number of sequences.

use std::time::Duration;

use nrao_protocol::ids::Uid;
use nrao_protocol::message::LoginRequest;
use nrao_protocol::refusal::Reason;
use nrao_session_helper::model::{Job, KeepAlive};
use nrao_session_helper::workers::Worker;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::fake::{Fault, GPU_COUNT, JobState, State, get_gpu};
use crate::harness::{
    Helper, LONG_TIMEOUT_MS, SCHEDULERS, SHORT_TIMEOUT_MS, TestNode, create_request,
};

const USERS: [Uid; 2] = [Uid(2001), Uid(2002)];
const FAULTS: [Fault; 10] = [
    Fault::Bus,
    Fault::BusResponse,
    Fault::Nss,
    Fault::Probe,
    Fault::DeviceListing,
    Fault::Kill,
    Fault::JobDaemon,
    Fault::FalseAdoption,
    Fault::Scan(SCHEDULERS[0]),
    Fault::Scan(SCHEDULERS[1]),
];

#[derive(Clone, Debug)]
enum Step {
    StartJob(Uid, usize, Index),
    EndJob(Index),
    RequeueJob(Index, Index),
    ToggleSuspension(Index),
    LogIn(Uid),
    StartGpuService(Uid, Index),
    StartScope(Uid),
    ToggleConsole(Uid),
    Fail(Fault),
    HangScan(usize),
    ClearFaults,
    Scan,
    CleanUp,
    Reconcile,
    Migrate,
    Sleep(u64),
    /// Clears the faults, and lets all workers finish.
    Converge,
    Restart,
}

fn generate_step() -> impl Strategy<Value = Step> {
    let (user, index) = (|| select(&USERS[..]), any::<Index>);
    prop_oneof![
        5 => (user(), 0..2_usize, index()).prop_map(|(uid, kind, gpu)| Step::StartJob(uid, kind, gpu)),
        3 => index().prop_map(Step::EndJob),
        2 => (index(), index()).prop_map(|(job, gpu)| Step::RequeueJob(job, gpu)),
        2 => index().prop_map(Step::ToggleSuspension),
        8 => user().prop_map(Step::LogIn),
        5 => (user(), index()).prop_map(|(uid, gpu)| Step::StartGpuService(uid, gpu)),
        2 => user().prop_map(Step::StartScope),
        1 => user().prop_map(Step::ToggleConsole),
        2 => select(&FAULTS[..]).prop_map(Step::Fail),
        1 => (0..2_usize).prop_map(Step::HangScan),
        2 => Just(Step::ClearFaults),
        8 => Just(Step::Scan),
        3 => Just(Step::CleanUp),
        6 => Just(Step::Reconcile),
        2 => Just(Step::Migrate),
        3 => (0..8_u64).prop_map(Step::Sleep),
        1 => Just(Step::Converge),
        1 => Just(Step::Restart),
    ]
}

fn choose<T: Clone>(index: Index, items: impl IntoIterator<Item = T>) -> Option<T> {
    let items: Vec<T> = items.into_iter().collect();
    (!items.is_empty()).then(|| index.get(&items).clone())
}

fn choose_job(state: &State, index: Index) -> Option<Job> {
    choose(index, state.jobs.values().map(|fake| fake.job.clone()))
}

fn choose_free_gpu(state: &State, index: Index) -> Option<u64> {
    choose(index, (0..GPU_COUNT).filter(|&gpu| state.jobs.values().all(|job| job.gpu != gpu)))
}

/// What the schedulers, the users and the faults do.
fn change_node(state: &mut State, step: &Step) -> Option<()> {
    match *step {
        Step::StartJob(uid, kind, gpu) => {
            _ = state.start_job(SCHEDULERS[kind], uid, choose_free_gpu(state, gpu)?)
        }
        Step::EndJob(job) => state.end_job(&choose_job(state, job)?),
        Step::RequeueJob(job, gpu) => {
            _ = state.requeue_job(&choose_job(state, job)?, choose_free_gpu(state, gpu)?)
        }
        Step::ToggleSuspension(job) => {
            let job = state.get_job(&choose_job(state, job)?);
            job.state = if job.state == JobState::Running {
                JobState::Suspended
            } else {
                JobState::Running
            };
        }
        Step::StartGpuService(uid, gpu) if state.is_manager_running(uid) => {
            let gpu = choose(gpu, state.list_allowed_gpus(uid)?)?;
            state.spawn_gpu_service(uid, gpu);
        }
        Step::StartScope(uid) if state.is_manager_running(uid) => {
            _ = state.spawn_in_unit(uid, "a.scope")
        }
        Step::ToggleConsole(uid) => {
            state.get_user(uid).has_console ^= true;
            // logind stops the manager after the user's last session.
            let user = state.get_user(uid);
            if !user.has_console && user.limits.is_none() {
                for pid in state.list_pids(&state.get_manager_cgroup(uid)) {
                    state.processes.remove(&pid);
                }
            }
        }
        Step::Fail(fault) => _ = state.faults.insert(fault),
        Step::ClearFaults | Step::Converge => state.faults.clear(),
        Step::Sleep(seconds) => state.elapsed += Duration::from_secs(seconds),
        _ => {}
    }
    Some(())
}

fn run_step(helper: &mut Helper, step: &Step) {
    change_node(&mut helper.node.lock(), step);
    match *step {
        Step::LogIn(uid) => _ = log_in(helper, uid),
        Step::HangScan(kind) => helper.hang_scan(SCHEDULERS[kind]),
        Step::ClearFaults => helper.hung_scheduler = None,
        Step::Scan => helper.scan(),
        Step::CleanUp => _ = helper.cleanup.run_pass(),
        Step::Reconcile => {
            let known_jobs = helper.context.registry.take_snapshot(None).jobs;
            let list_directories = || {
                USERS.map(|uid| {
                    helper.node.lock().get_user(uid).keep_alive.contains(&KeepAlive::Directory)
                })
            };
            let before = list_directories();
            helper.reconcile();
            for ((uid, before), after) in USERS.into_iter().zip(before).zip(list_directories()) {
                let has_job = known_jobs.iter().any(|job| job.owner == uid);
                assert!(after || !before || !has_job, "uid {uid} lost its runtime directory");
            }
        }
        Step::Migrate => _ = helper.migrator.run_pass(),
        Step::Converge => {
            helper.hung_scheduler = None;
            helper.run_for(20);
            check_converged(helper);
        }
        _ => {}
    }
    check_safety(&mut helper.node.lock());
}

fn log_in(helper: &Helper, uid: Uid) -> bool {
    let snapshot = helper.context.registry.take_snapshot(Some(uid));
    let state = helper.node.lock();
    let is_running =
        |job: &Job| state.jobs.get(&job.key).is_some_and(|j| j.state == JobState::Running);
    let can_enter =
        snapshot.jobs.iter().any(is_running) && !state.faults.contains(&Fault::JobDaemon);
    drop(state);
    let timeout_ms = if can_enter { LONG_TIMEOUT_MS } else { SHORT_TIMEOUT_MS };
    let result = helper.log_in_with(LoginRequest { timeout_ms, ..create_request(uid) });

    let mut state = helper.node.lock();
    match result {
        Ok(pid) => {
            let job =
                state.find_job_of(pid).expect("an admitted login is outside the jobs").clone();
            assert_eq!((job.job.owner, job.state), (uid, JobState::Running));
            assert!(state.list_allowed_gpus(uid).unwrap().contains(&job.gpu));
        }
        Err(Reason::NoJob) => assert!(snapshot.jobs.is_empty() && snapshot.get_failure().is_none()),
        Err(_) => {}
    }
    result.is_ok()
}

/// Holds at every moment, whatever fails.
fn check_safety(state: &mut State) {
    assert!(state.killed_in_jobs.is_empty(), "killed in a job: {:?}", state.killed_in_jobs);
    for (&pid, process) in &state.processes {
        assert!(state.find_job_of(pid).is_none_or(|job| job.job.owner == process.uid));
    }
    for uid in USERS {
        let is_running = state.is_manager_running(uid);
        let user = state.get_user(uid);
        assert!(
            !is_running || user.limits.is_some() || user.has_console,
            "uid {uid} has an unlimited manager"
        );
    }
}

/// Holds once the workers have caught up.
fn check_converged(helper: &Helper) {
    let (node, state_files) = (helper.node, helper.node.list_state_files());
    for uid in USERS {
        let mut state = node.lock();
        let jobs: Vec<_> =
            state.jobs.values().filter(|job| job.job.owner == uid).cloned().collect();
        let gpus: Vec<_> = jobs.iter().map(|job| job.gpu).collect();
        let (manager, allowed_gpus) = (state.get_manager_cgroup(uid), state.list_allowed_gpus(uid));
        assert!(
            allowed_gpus.iter().flatten().all(|gpu| gpus.contains(gpu)),
            "uid {uid} may open another job's GPU"
        );
        assert_eq!(
            state.get_user(uid).keep_alive.contains(&KeepAlive::Directory),
            !jobs.is_empty()
        );

        for (&pid, process) in state.processes.iter().filter(|(_, process)| process.uid == uid) {
            if manager.contains(&process.cgroups[0]) {
                let is_own = |device| gpus.iter().any(|&gpu| get_gpu(gpu) == device);
                assert!(
                    process.open_devices.iter().copied().all(is_own),
                    "{process:?} keeps a GPU"
                );
            } else if process.cgroups[0].get_name() != "session-1.scope" {
                assert!(state.find_job_of(pid).is_some(), "{process:?} outlives its job");
            }
        }
        if jobs.is_empty() {
            assert!(state.get_user(uid).has_console || !state.is_manager_running(uid));
            assert_eq!((allowed_gpus, state.get_user(uid).keep_alive.len()), (None, 0));
            assert!(!state_files.iter().any(|name| name.starts_with(&uid.to_string())));
        }
        drop(state);
        assert_eq!(log_in(helper, uid), jobs.iter().any(|job| job.state == JobState::Running));
    }
    assert_eq!(
        state_files.iter().filter(|name| name.ends_with(".json")).count(),
        node.lock().jobs.len()
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 400,
        ..Default::default()
    })]

    #[test]
    fn promise_holds_after_each_step(mut steps in prop::collection::vec(generate_step(), 20..100)) {
        let node = TestNode::new();
        steps.push(Step::Converge);
        for steps in steps.split(|step| matches!(step, Step::Restart)) {
            node.run_helper(|helper| steps.iter().for_each(|step| run_step(helper, step)));
        }
    }
}
