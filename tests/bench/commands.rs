//! The helper's overhead on jobs, and the run times of `nrao-job` commands.

use lab::{Node, Scheduler, slurm};

use crate::timings::Timings;
use crate::{HELPER_MICROSECONDS, print_value_row};

const NODE_MICROSECONDS: &str = "$(grep -oP 'usage_usec \\K.*' /sys/fs/cgroup/cpu.stat)";

pub fn time_short_jobs(node: &Node) {
    // Batch jobs without an extern step, which a node starts at the highest rate.
    slurm::PLAIN.prepare_node(node);
    // Small batches give enough pairs to resolve a small difference from the host's noise.
    time_batches(node, 20, 60);
    time_batches(node, 200, 10);
    slurm::WITH_CONTAIN.prepare_node(node);
}

fn time_batches(node: &Node, job_count: u32, pair_count: usize) {
    let batch = format!(
        "sbatch -o /dev/null --array=1-{job_count} --wrap true
         while [ -n \"$(squeue -h)\" ]; do sleep 0.3; done"
    );
    let run_batch = || drop(node.try_as_user("others", &batch).assert_success());
    let mut timings = Timings::default();
    let (mut helper_used, mut node_used) = (0.0, 0.0);
    let read_cpu_counters = || {
        [HELPER_MICROSECONDS, NODE_MICROSECONDS].map(|counter| {
            node.run_as_root(&format!("echo {counter}")).parse::<f64>().expect("microseconds")
        })
    };
    // Slurm slows down as finished jobs accumulate. ABBA order affects both sides equally.
    for has_helper in [false, true, true, false].repeat(pair_count / 2) {
        if has_helper {
            node.run_as_root("systemctl start nrao-session-helper; sleep 0.5");
            let before = read_cpu_counters();
            timings.measure(node, "with", run_batch);
            let after = read_cpu_counters();
            helper_used += after[0] - before[0];
            node_used += after[1] - before[1];
        } else {
            node.wait_until("! ls /run/nrao-job/users | grep .");
            node.run_as_root("systemctl stop 'nrao-session-helper*'; sleep 0.5");
            timings.measure(node, "without", run_batch);
        }
    }
    node.run_as_root("systemctl start nrao-session-helper");
    timings.print_comparison(
        &format!("Short jobs, {job_count} at once"),
        "with",
        "no helper",
        "without",
    );
    timings.print_paired_ratio("with", "without");
    let percent = 100.0 * helper_used / node_used;
    print_value_row("The helper's share of the CPU time for those jobs", &format!("{percent:.1}%"));
}

pub fn time_cli_commands(node: &Node) {
    node.run_as_root("echo 'scheduler = \"slurm\"' >/etc/security/pam_nrao_job.toml");
    let time_as_alice = |commands: &[(&str, &str)]| {
        Timings::parse(
            &node.try_as_user("alice", &Timings::format_script(5, commands)).assert_success(),
        )
    };
    let timings = time_as_alice(&[
        ("reserve", "nrao-job reserve --no-mail"),
        ("status", "nrao-job status"),
        ("squeue", "squeue --me"),
        ("release", "nrao-job release"),
        ("sbatch", "sbatch -o /dev/null --wrap true"),
    ]);
    timings.print_comparison("`reserve`", "reserve", "`sbatch`", "sbatch");
    timings.print_comparison("`status`", "status", "`squeue`", "squeue");
    timings.print_row("`release`", "release");

    slurm::cancel_all(node);
    node.try_as_user("alice", "/opt/guest/create-ssh-key.sh; nrao-job reserve --wait --no-mail")
        .assert_success();
    let id = node.run_as_root("squeue -h -o %i");
    let timings = time_as_alice(&[
        ("use", &format!("nrao-job use {id}")),
        ("vnc", "nrao-job vnc"),
        ("stop", "nrao-job vnc --stop"),
    ]);
    for (label, name) in [("`use`", "use"), ("`vnc`", "vnc"), ("`vnc --stop`", "stop")] {
        timings.print_row(label, name);
    }
    let extend = format!("nrao-job extend {id} 1h");
    let admin_commands = [
        ("extend", &*extend),
        ("doctor", "nrao-job doctor || true"),
        ("enable", "nrao-job enable"),
    ];
    let timings = Timings::parse(&node.run_as_root(&Timings::format_script(3, &admin_commands)));
    admin_commands.iter().for_each(|(name, _)| timings.print_row(&format!("`{name}`"), name));

    slurm::cancel_all(node);
    let cloud_nodes = "NodeName=n[1-1999] CPUs=64 RealMemory=256000 State=CLOUD\nPrivateData=cloud";
    slurm::configure(node, cloud_nodes);
    let sinfo = "sinfo -hN -O NodeList,CPUsState,Memory,AllocMem,Gres,GresUsed";
    time_as_alice(&[("free", "nrao-job free"), ("sinfo", sinfo)]).print_comparison(
        "`free`, 2,000 nodes",
        "free",
        "`sinfo`",
        "sinfo",
    );
    node.run_as_root("rm /etc/security/pam_nrao_job.toml");
    slurm::WITH_CONTAIN.prepare_node(node);
}
