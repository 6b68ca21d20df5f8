//! Whole logins through ssh.

use std::thread;
use std::time::Duration;

use lab::htcondor::HtCondor;
use lab::{JobRequest, Node, Scheduler, slurm};

use crate::timings::Timings;
use crate::{HELPER_PROC_DIRECTORY, print_value_row, stacks};

const STOCK: &str = "pam_systemd alone";
/// With both CPUs, as a stock login has.
const RESERVE: &str = "nrao-job reserve --scheduler slurm --cpus 2 --mem 300M --wait --no-mail";
const FIRST_LOGINS: u32 = 7;

fn log_in(node: &Node, user: &str) {
    node.run_ssh_as(user, "true").assert_success();
}

pub fn time_slurm_logins(node: &Node) {
    node.run_as_root(&format!(
        "for user in adopt stock baseline {{stock,new,batch}}{{1..{FIRST_LOGINS}}}; do /opt/vagrant/add-user.sh $user; done"
    ));
    let mut timings = Timings::default();
    for number in 1..=FIRST_LOGINS {
        let [reserver, submitter] = ["new", "batch"].map(|kind| format!("{kind}{number}"));
        node.try_as_user(&reserver, RESERVE).assert_success();
        node.try_as_user(&submitter, "sbatch -o /dev/null -c 2 --wrap 'exec sleep 9999'")
            .assert_success();
        node.wait_until(&format!("pgrep -x -u {submitter} sleep"));
        for (name, user) in
            [("first", reserver), ("stock first", format!("stock{number}")), ("batch", submitter)]
        {
            thread::sleep(Duration::from_secs(3));
            timings.measure(node, name, || log_in(node, &user));
        }
        slurm::cancel_all(node);
    }
    timings.print_comparison(
        "First `ssh node true` into a batch job",
        "batch",
        STOCK,
        "stock first",
    );
    timings.print_comparison(
        "First `ssh node true` into a reservation",
        "first",
        STOCK,
        "stock first",
    );

    for user in ["alice", "adopt"] {
        node.try_as_user(user, RESERVE).assert_success();
    }
    node.run_as_root("loginctl enable-linger stock baseline; sleep 15");
    log_in(node, "alice");
    let sdiag = r"sdiag | grep -oP '^\s*REQUEST_(?!STATS).* count:\K\d+'";
    count_requests(node, "slurmctld", sdiag);

    let mut timings = Timings::default();
    for user in ["alice", "stock", "baseline", "adopt"].repeat(75) {
        timings.measure(node, user, || log_in(node, user));
        thread::sleep(Duration::from_millis(300));
    }
    timings.print_comparison("Later `ssh node true`", "alice", STOCK, "stock");
    timings.print_paired_ratio("alice", "stock");
    timings.print_comparison(
        "Later `ssh node true`",
        "alice",
        "pam_slurm_adopt without pam_systemd",
        "adopt",
    );
    timings.print_comparison("Baseline of that", "baseline", STOCK, "stock");

    let mut bursts = Timings::default();
    for user in ["alice", "stock", "baseline"].repeat(5) {
        let four_logins = || (0..4).for_each(|_| log_in(node, user));
        bursts.measure(node, user, || {
            thread::scope(|scope| (0..25).for_each(|_| drop(scope.spawn(four_logins))))
        });
    }
    bursts.print_comparison("100 logins, 25 at a time", "alice", STOCK, "stock");
    bursts.print_paired_ratio("alice", "stock");
    bursts.print_comparison("Baseline of that", "baseline", STOCK, "stock");
    node.run_as_root("loginctl disable-linger stock baseline");

    let migrations =
        node.run_ssh_as("alice", "/opt/guest/time-scope-migration.sh 21").assert_success();
    Timings::parse(&migrations).print_row("Migration of a new scope to its job", "migration");

    create_ssh_key(node);
    let time_ssh = || {
        Timings::parse(
            &node
                .try_as_user("alice", &Timings::format_script(9, &[("ssh", "ssh node true")]))
                .assert_success(),
        )
    };
    let one_job = time_ssh().get_percentiles("ssh")[0];
    slurm::WITH_CONTAIN.start_job(node, "alice", &JobRequest::default());
    print_value_row(
        "Added by the query to a cluster node, with two jobs",
        &format!("{:.0}", time_ssh().get_percentiles("ssh")[0] - one_job),
    );
}

/// The session hook under sshd, by the module's own log, with and without the warm-up.
pub fn time_warm_up(node: &Node) {
    for user in ["warm", "cold"] {
        node.run_as_root(&format!("/opt/vagrant/add-user.sh {user}"));
        node.try_as_user(user, RESERVE).assert_success();
        log_in(node, user);
    }
    for user in ["warm", "cold"].repeat(31) {
        thread::sleep(Duration::from_millis(300));
        log_in(node, user);
    }
    let log = node.run_as_root(
        r#"journalctl -o cat SYSLOG_FACILITY=10 |
           sed -nE 's/.*:session\): user="(warm|cold)".*outcome=placed.*time_ms=([0-9]+)\.([0-9]).*/\1 \2\300/p'"#,
    );
    Timings::parse(&log).print_comparison("Session hook under sshd", "warm", "no warm-up", "cold");
}

/// `counters` prints something that each request to the daemon changes.
fn count_requests(node: &Node, daemon: &str, counters: &str) {
    // A command that the helper ran would add to its children's page faults.
    let script = format!("{counters}; cut -d' ' -f11 {HELPER_PROC_DIRECTORY}/stat");
    let before = node.run_as_root(&script);
    (0..10).for_each(|_| log_in(node, "alice"));
    let outcome = if node.run_as_root(&script) == before { "none" } else { "some" };
    print_value_row(&format!("Requests to {daemon}, or commands, in 10 logins"), outcome);
}

fn create_ssh_key(node: &Node) {
    node.try_as_user("alice", "/opt/guest/create-ssh-key.sh").assert_success();
}

pub fn time_htcondor_logins(node: &Node) {
    HtCondor.prepare_node(node);
    lab::htcondor::configure(node, "NUM_CPUS = 64\nASSIGN_CPU_AFFINITY = false");
    create_ssh_key(node);
    let job = HtCondor.start_job(node, "alice", &JobRequest::default());
    log_in(node, "alice");
    let peer = format!("condor_ssh_to_job {} true", job.id);
    // The schedd learns of the start a moment later.
    node.wait_until(&format!("runuser -u alice -- {peer}"));
    let script = Timings::format_script(9, &[("ssh", "ssh node true"), ("peer", &peer)]);
    let timings = Timings::parse(&node.try_as_user("alice", &script).assert_success());
    timings.print_comparison(
        "`ssh node true` into an HTCondor job",
        "ssh",
        "`condor_ssh_to_job`",
        "peer",
    );
    // The helper reaches the collector only through HTCondor's commands.
    count_requests(node, "the collector", "true");

    let time_stack = |label| {
        // The daemons' reports would take much of an emulated CPU.
        node.run_as_root("pkill -STOP '^condor_s(hadow|tart|chedd)'");
        stacks::time_stacks(node, "alice", "admit", "ours").print_row(label, "ours");
        node.run_as_root("pkill -CONT ^condor_");
    };
    time_stack("Admit, 1 HTCondor job");
    let submit = "executable=/bin/sleep arguments=9999 transfer_executable=false request_memory=50";
    node.try_as_user("others", &format!("condor_submit {submit} -queue 63 </dev/null"))
        .assert_success();
    for jobs in (16..=64).step_by(16) {
        node.wait_until(&format!(
            "sleep 3; [ $(nrao-job list | grep -cE '^htcondor +[0-9].* running') -ge {jobs} ]"
        ));
    }
    time_stack("Admit, 64 HTCondor jobs");
    node.run_as_root("condor_rm -all; systemctl stop condor");
}
