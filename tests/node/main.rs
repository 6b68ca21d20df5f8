//! The scenarios, on real nodes. Each guest runs its scenarios serially; guests run concurrently.

mod access;
mod admin;
mod comparison;
mod confinement;
mod context;
mod doctor;
mod enforcement;
mod faults;
mod gpu_revocation;
mod htcondor_only;
mod job_environment;
mod job_selection;
mod kerberos;
mod lifetime;
mod load;
mod lockouts;
mod memory;
mod multiple_jobs;
mod observability;
mod options;
mod package;
mod pam_services;
mod plan;
mod platforms;
mod reaper;
mod reservations;
mod slurm_controller;
mod slurm_gpus;
mod slurm_only;
mod slurm_sites;
mod spoofing;
mod user_manager;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Instant;

use lab::{Accelerator, DEBIAN_13, NameFilter, Node, Platform, Scheduler, slurm};
use libtest_mimic::{Arguments, Failed, Trial};

use crate::comparison::PamStack;
use crate::context::TestContext;
use crate::plan::{GuestPlan, Stage};

type Scenario = (&'static str, fn(&TestContext));

#[macro_export]
macro_rules! scenarios {
    ($($name:ident),* $(,)?) => { &[$((stringify!($name), $name)),*] };
}

struct TestCase {
    name: String,
    scheduler: &'static dyn Scheduler,
    scenario: fn(&TestContext),
    pam_files: Option<&'static str>,
    stack: PamStack,
}

fn list_cases(guest: &GuestPlan) -> Vec<TestCase> {
    let stack_label = std::env::var("STACK").unwrap_or(PamStack::NraoJob.label().into());
    let stack = PamStack::ALL.into_iter().find(|stack| stack.label() == stack_label);
    let stack = stack.unwrap_or_else(|| panic!("STACK={stack_label} is not a known PAM stack"));
    let cases = guest.stages.iter().flat_map(|&Stage { scheduler, ref scenarios, pam_files }| {
        let suffix = pam_files.map_or_default(|name| format!("+{name}"));
        scenarios.iter().map(move |&(name, scenario)| TestCase {
            name: format!("{}{suffix}::{}::{name}", guest.platform.name, scheduler.label()),
            scheduler,
            scenario,
            pam_files,
            stack,
        })
    });
    cases.collect()
}

/// An emulated guest keeps one core busy.
fn get_max_concurrent_guests() -> usize {
    thread::available_parallelism().map_or(2, |core_count| core_count.get().max(2))
}

fn main() -> ExitCode {
    if std::env::var_os("COMPARE").is_some() {
        return compare_stacks();
    }
    let mut args = Arguments::from_args();
    args.test_threads = Some(1);
    let guests: Vec<_> =
        plan::list_guests().into_iter().map(|guest| (list_cases(&guest), guest)).collect();
    let names: Vec<_> =
        guests.iter().flat_map(|(cases, _)| cases).map(|case| case.name.as_str()).collect();
    let filter = match NameFilter::parse(&args.filter.take().unwrap_or_default(), &names) {
        Ok(filter) => filter,
        Err(error) => {
            eprintln!("{error}");
            return ExitCode::FAILURE;
        }
    };

    let worker_count = get_max_concurrent_guests();
    let (mut trials, mut queue) = (Vec::new(), Vec::new());
    for (cases, guest) in guests {
        let mut selected = Vec::new();
        for case in cases.into_iter().filter(|case| filter.matches(&case.name)) {
            let (sender, receiver) = mpsc::channel();
            let wait = move || receiver.recv().unwrap_or(Err("the guest failed to start".into()));
            // Results are printed in this order, which approximates the order of completion.
            let order = (queue.len() / worker_count, selected.len());
            trials.push((order, Trial::test(&case.name, wait)));
            selected.push((case, sender));
        }
        if !selected.is_empty() && !args.list {
            queue.push((guest, selected));
        }
    }
    trials.sort_by_key(|&(order, _)| order);

    let queue = Mutex::new(queue.into_iter());
    let take_next_guest = || queue.lock().expect("an unpoisoned queue").next();
    let run_guests = || {
        while let Some((guest, selected)) = take_next_guest() {
            // A failed boot drops the senders, which fails the scenarios of this guest only.
            let _ = catch_unwind(AssertUnwindSafe(|| {
                let node = boot_enabled_node(guest.platform, guest.name);
                for (case, sender) in selected {
                    let _ = sender.send(run_test(&node, &case));
                }
            }));
        }
    };
    thread::scope(|scope| {
        (0..worker_count).for_each(|_| drop(scope.spawn(run_guests)));
        libtest_mimic::run(&args, trials.into_iter().map(|(_, trial)| trial).collect()).exit_code()
    })
}

fn boot_enabled_node(platform: Platform, name: &str) -> Node {
    let node = Node::boot(platform, Accelerator::detect_for_scenarios(), name);
    node.run_as_root("nrao-job enable");
    node
}

/// Runs the same scenarios against each PAM stack, and fails only if pam_nrao_job fails one.
fn compare_stacks() -> ExitCode {
    let node = boot_enabled_node(DEBIAN_13, "compare");
    let mut table =
        format!("| | {} |\n|---|---|---|---|\n", PamStack::ALL.map(PamStack::label).join(" | "));
    let mut is_success = true;
    for &(name, scenario) in comparison::ALL {
        let case = |stack| TestCase {
            name: name.into(),
            scheduler: &slurm::WITH_CONTAIN,
            scenario,
            pam_files: None,
            stack,
        };
        let results = PamStack::ALL.map(|stack| run_test(&node, &case(stack)).is_ok());
        is_success &= results[0];
        let cells = results.map(|has_passed| if has_passed { "yes" } else { "no" }).join(" | ");
        table += &format!("| {} | {cells} |\n", name.replace('_', " "));
    }
    println!("{table}");
    if is_success { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run_test(node: &Node, case: &TestCase) -> Result<(), Failed> {
    let started = Instant::now();
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let context = TestContext::new(node, case.scheduler);
        case.pam_files.inspect(|name| context.install_pam_files(name));
        case.stack.install(&context);
        (case.scenario)(&context);
    }));
    if std::env::var_os("TIMES").is_some() {
        eprintln!("{:5.0?} {}", started.elapsed(), case.name);
    }
    outcome.map_err(|panic| {
        let message = panic.downcast_ref::<String>().map_or("see above", String::as_str);
        let journal = node.try_as_root(
            "journalctl -n 300 -o short-precise | grep -E 'nrao|action=' | tail -n 20",
        );
        eprintln!("{} failed. The node's log:\n{}", case.name, journal.stdout);
        message.into()
    })
}
