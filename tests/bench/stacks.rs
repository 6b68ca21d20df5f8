//! The PAM stack alone, and the helper, as the jobs on the node grow.

use lab::{JobRequest, Node, Scheduler, get_repository_root, slurm};

use crate::timings::Timings;
use crate::{HELPER_MICROSECONDS, HELPER_PROC_DIRECTORY, plot, print_value_row};

const ROUNDS: u32 = 101;
const PEER: &str = "pam_slurm_adopt";

pub fn time_stacks(node: &Node, user: &str, expected: &str, stacks: &str) -> Timings {
    Timings::parse(&node.run_as_root(&format!(
        "/opt/guest/time-stacks.sh {ROUNDS} {user} {expected} empty {stacks}"
    )))
}

/// With this option a move between cgroups waits for no RCU grace period.
fn with_favordynmods<T>(node: &Node, operation: impl FnOnce() -> T) -> T {
    let options = node.run_as_root("findmnt -no OPTIONS /sys/fs/cgroup");
    node.run_as_root("mount -o remount,favordynmods /sys/fs/cgroup");
    let result = operation();
    node.run_as_root(&format!("mount --options-mode ignore -o remount,{options} /sys/fs/cgroup"));
    result
}

/// The baseline that every module has, and a job with many steps.
pub fn time_baselines(node: &Node) {
    let job = slurm::WITH_CONTAIN.start_job(
        node,
        "alice",
        &JobRequest { memory_mb: 2000, ..JobRequest::default() },
    );
    node.run_ssh_as("alice", "sleep 5").assert_success();
    let baseline = time_stacks(node, "alice", "admit", "minimal move peer");
    baseline.print_row("Baseline: one move between cgroups", "move");
    baseline.print_comparison(
        "Baseline: that move, and a look-up and a log line per hook",
        "minimal",
        PEER,
        "peer",
    );
    let admit = with_favordynmods(node, || time_stacks(node, "alice", "admit", "ours peer"));
    admit.print_comparison("Admit, with `favordynmods`", "ours", PEER, "peer");

    // The other job only sleeps, so its logins have no memory limit of their own.
    let script = "tail -f /dev/null &";
    let batch = slurm::WITH_CONTAIN.start_job(
        node,
        "others",
        &JobRequest { script, ..JobRequest::default() },
    );
    node.run_ssh_as("others", "sleep 5").assert_success();
    time_stacks(node, "others", "admit", "ours peer").print_comparison(
        "Admit to a batch job",
        "ours",
        PEER,
        "peer",
    );
    node.run_as_root(&format!("scancel {}", batch.id));
    node.wait_until(&format!("! squeue -h -o %i | grep -x {}", batch.id));

    let step = format!("srun --jobid {} --overlap sleep 9999 &>/dev/null & ", job.id);
    for steps in (8..=48).step_by(8) {
        node.try_as_user("alice", &step.repeat(8)).assert_success();
        node.wait_until(&format!("[ $(pgrep -cxf '[/a-z]*sleep 9999') = {steps} ]"));
    }
    time_stacks(node, "alice", "admit", "ours peer").print_comparison(
        "Admit, 48 steps in the job",
        "ours",
        PEER,
        "peer",
    );
}

pub fn time_by_job_count(node: &Node) {
    slurm::WITH_CONTAIN.start_job(node, "alice", &JobRequest::default());
    node.run_ssh_as("alice", "true").assert_success();
    let mut lines: [plot::Line; 4] = [
        ("pam_slurm_adopt, admit", "#b35806", vec![]),
        ("pam_slurm_adopt, refuse", "#e08214", vec![]),
        ("pam_nrao_job, admit", "#2166ac", vec![]),
        ("pam_nrao_job, refuse", "#4393c3", vec![]),
    ];
    // Many users with a job each, and one with very many.
    node.run_as_root("for n in $(seq 15); do /opt/vagrant/add-user.sh many$n; done");
    for jobs in [1, 16, 64, 256] {
        match jobs {
            1 => {}
            16 => (1..=15)
                .for_each(|number| slurm::start_sleeping_jobs(node, &format!("many{number}"), 1)),
            _ => slurm::start_sleeping_jobs(node, "others", jobs - 16),
        }
        node.run_as_root("sleep 5");
        let admit = time_stacks(node, "alice", "admit", "ours peer");
        let refuse = time_stacks(node, "nojob", "refuse", "ours minimal peer");
        admit.print_comparison(&format!("Admit, {jobs} on the node"), "ours", PEER, "peer");
        refuse.print_comparison(&format!("Refuse, {jobs} on the node"), "ours", PEER, "peer");
        refuse.print_comparison(
            "Baseline of that: a look-up and a log line",
            "minimal",
            PEER,
            "peer",
        );
        let percentiles = [
            admit.get_percentiles("peer"),
            refuse.get_percentiles("peer"),
            admit.get_percentiles("ours"),
            refuse.get_percentiles("ours"),
        ];
        lines
            .iter_mut()
            .zip(percentiles)
            .for_each(|(line, [median, _])| line.2.push((jobs, median)));
    }
    std::fs::write(get_repository_root().join("dist/bench.svg"), plot::render_svg(&lines))
        .expect("dist/");

    // Each of these users then has a limited user manager and both keep-alive units.
    (1..=15).for_each(|number| {
        drop(node.run_ssh_as(&format!("many{number}"), "true").assert_success())
    });
    // Wait until the idle monitor has sampled every job twice.
    node.wait_until(
        "sleep 20; jobs=$(nrao-job list --json); ! grep 'idle_seconds.: null' <<<$jobs",
    );
    node.run_as_root("sleep 5");
    // 300 s covers every periodic task of the helper.
    let idle_usage = node.run_as_root(&format!(
        "before={HELPER_MICROSECONDS}; sleep 300; awk -v used=$(({HELPER_MICROSECONDS} - before)) \
         '/^VmRSS/ {{ printf \"%.1f MB, %.3f%% of a core\", $2 / 1024, used / 3e6 }}' {HELPER_PROC_DIRECTORY}/status"
    ));
    print_value_row("The idle helper, 256 jobs", &idle_usage);

    // listpids fails over the socket of a step daemon that adoptions have crashed.
    node.run_as_root("ss -Hxl | grep -o '/var/lib/slurm/[^ ]*' >/run/live; ls /var/lib/slurm/slurmd/node_* | grep -vxFf /run/live | xargs rm -f");
    let commands = [
        ("list", "nrao-job list"),
        ("explain", "nrao-job explain others"),
        ("peer", "scontrol listpids"),
    ];
    let timings = Timings::parse(&node.run_as_root(&Timings::format_script(5, &commands)));
    timings.print_comparison("`list`, 256 jobs", "list", "`scontrol listpids`", "peer");
    timings.print_comparison("`explain`, 256 jobs", "explain", "`scontrol listpids`", "peer");
    let mut first = Timings::default();
    first.measure(node, "ssh", || drop(node.run_ssh_as("others", "true").assert_success()));
    first.print_row("First `ssh node true` of a user who has 240 of 256", "ssh");
    // The helper is busy until the user manager's limits include all those jobs.
    node.wait_until(&format!(
        "before={HELPER_MICROSECONDS}; sleep 10; [ $(({HELPER_MICROSECONDS} - before)) -lt 200000 ]"
    ));
    time_stacks(node, "others", "admit", "ours peer").print_comparison(
        "Admit a user who has 240 of 256",
        "ours",
        PEER,
        "peer",
    );
}
