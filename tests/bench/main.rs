//! `make bench`: times the product and its alternatives, interleaved, in one run on one guest.

mod commands;
mod logins;
mod migration;
mod plot;
mod stacks;
mod timings;

use std::process::ExitCode;

use lab::{
    Accelerator, DEBIAN_13, NameFilter, Node, Scheduler, get_repository_root, run_command, slurm,
};

const HELPER_PROC_DIRECTORY: &str =
    "/proc/$(systemctl show --value -p MainPID nrao-session-helper)";

const HELPER_MICROSECONDS: &str = "$(grep -oP 'usage_usec \\K.*' /sys/fs/cgroup/system.slice/nrao-session-helper.service/cpu.stat)";

type Part = (&'static str, fn(&Node));

/// `crowd` runs last, because ending its jobs would take longer than all other parts.
const PARTS: [Part; 8] = [
    ("ssh", logins::time_slurm_logins),
    ("warm-up", logins::time_warm_up),
    ("htcondor", logins::time_htcondor_logins),
    ("jobs", commands::time_short_jobs),
    ("commands", commands::time_cli_commands),
    ("migration", migration::time_large_scopes),
    ("floors", stacks::time_baselines),
    ("crowd", stacks::time_by_job_count),
];

fn main() -> ExitCode {
    let words = std::env::args().nth(1).unwrap_or_default();
    let filter = match NameFilter::parse(&words, &PARTS.map(|(name, _)| name)) {
        Ok(filter) => filter,
        Err(error) => {
            eprintln!("{error}");
            return ExitCode::FAILURE;
        }
    };
    let node = Node::boot(DEBIAN_13, Accelerator::detect(), "bench");
    node.run_as_root(
        "for user in others nojob; do /opt/vagrant/add-user.sh $user; done; nrao-job enable",
    );
    add_stacks(&node);
    // pam_slurm_adopt needs the extern step.
    slurm::WITH_CONTAIN.prepare_node(&node);

    let accelerator = node.accelerator.label();
    println!("Milliseconds, as median (99th percentile), in a Debian 13 guest {accelerator}\n");
    println!("| Work | pam_nrao_job | Against | Its time | Speed-up |\n|---|---|---|---|---|");
    for (name, part) in PARTS {
        if filter.matches(name) {
            slurm::cancel_all(&node);
            part(&node);
        }
    }
    ExitCode::SUCCESS
}

fn add_stacks(node: &Node) {
    let flags = "-shared -fPIC -O2 -o baseline/pam_minimal.so";
    let source = get_repository_root().join("tests/bench/pam_minimal.c");
    std::fs::create_dir_all(node.directory.join("baseline")).expect("the node's directory");
    run_command(node.build_host_command("gcc").args(flags.split(' ')).arg(source)).assert_success();
    node.upload_directory("baseline", "/opt/baseline");
    node.run_as_root("/opt/guest/write-pam-stacks.sh");
}

/// Prints a row that is not a comparison of times.
fn print_value_row(label: &str, value: &str) {
    println!("| {label} | {value} | | | |");
}
