//! Many concurrent or sequential logins.

use std::thread;

use lab::helper::HELPER_PID;
use lab::{CommandResult, Job, JobRequest};

use crate::context::TestContext;
use crate::{Scenario, scenarios};

pub const CONCURRENT: &[Scenario] = scenarios![two_hundred_logins_while_jobs_start_and_end];
pub const SEQUENTIAL: &[Scenario] = scenarios![thousand_logins_leak_nothing];

fn two_hundred_logins_while_jobs_start_and_end(context: &TestContext) {
    // An emulated guest needs long for fifty logins at once.
    context.write_config("timeout_seconds = 60");
    let drop_in = "/etc/ssh/sshd_config.d/00-slow-guest.conf";
    context.run_with_undo(
        &format!("echo LoginGraceTime 500 >{drop_in}; systemctl reload ssh"),
        &format!("rm {drop_in}; systemctl reload ssh"),
    );
    let long_job = context.start_job_with(&JobRequest { memory_mb: 1000, ..JobRequest::default() });
    let (short_job_user, jobless_user) = (context.add_user(), context.add_user());
    let churn =
        "for job in $(seq 40); do sbatch --wait -o /dev/null --mem=500 --wrap 'sleep 20'; done";
    context.run_with_undo("true", &format!("pkill -u {short_job_user}"));
    context.try_as_user(&short_job_user, &format!("({churn}) &>/dev/null &")).assert_success();

    let users = [&long_job.user, &short_job_user, &long_job.user, &jobless_user];
    let attempts: Vec<_> = thread::scope(|scope| {
        let run_four_logins = |worker: usize| {
            let get_user = |round: usize| users[(worker + round) % 4];
            (0..4)
                .map(|round| {
                    (
                        get_user(round),
                        context.run_ssh_as(
                            get_user(round),
                            "echo $SLURM_JOB_ID; cat /proc/self/cgroup",
                        ),
                    )
                })
                .collect::<Vec<_>>()
        };
        let workers: Vec<_> =
            (0..50).map(|worker| scope.spawn(move || run_four_logins(worker))).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("a worker")).collect()
    });
    let (mut attached_count, mut admitted_count) = (0, 0);
    for (user, attempt) in attempts {
        if *user == jobless_user {
            attempt.assert_fails_with("no running job");
        } else if *user == long_job.user {
            context.assert_in_job(&long_job, &attempt.assert_success());
        } else {
            attached_count += u32::from(attempt.is_success());
            admitted_count += usize::from(!attempt.stderr.contains("Login to node refused"));
            assert_attached_refused_or_killed(&attempt, &long_job);
        }
    }
    assert!(attached_count > 0);
    // This tells a login that was killed with its job from an ssh failure before the account hook.
    let admission = format!(r#"sshd:account): user="{short_job_user}".* outcome=admitted"#);
    context.wait_until(&format!(
        "journalctl -o cat SYSLOG_FACILITY=10 | grep -c '{admission}' | grep -x {admitted_count}"
    ));
}

/// Checks a login of a user whose jobs start and end concurrently with it.
#[track_caller]
fn assert_attached_refused_or_killed(attempt: &CommandResult, other_users_job: &Job) {
    let output = attempt.stderr.clone() + &attempt.stdout;
    assert!(!output.contains("user.slice"), "{attempt:#?}");
    if attempt.is_success() {
        let (id, cgroups) = attempt.stdout.split_once('\n').expect("a job id and cgroups");
        let is_in_own_job = id != other_users_job.id && cgroups.contains(&format!("/job_{id}/"));
        assert!(is_in_own_job, "{attempt:#?}");
    } else if output.contains("Login to node refused") {
        let job_states = ["no running job", "is ending", "still starting"];
        assert!(job_states.iter().any(|state| output.contains(state)), "{attempt:#?}");
    } else {
        // ssh exits with 255 if sshd or the command is killed. The caller checks the admission.
        assert_eq!(attempt.exit_code, Some(255), "{attempt:#?}");
    }
}

fn thousand_logins_leak_nothing(context: &TestContext) {
    // Fifty jobs with twenty logins each, and a full release after every fifth job.
    let run_cycles = |job_count: u32| {
        for _ in 0..job_count {
            let job = context.start_job();
            thread::scope(|scope| {
                for _ in 0..2 {
                    scope.spawn(|| {
                        (0..10).for_each(|_| drop(context.run_ssh("true").assert_success()))
                    });
                }
            });
            context.cancel_job(&job);
        }
        context.wait_for_cleanup();
        let counts = context.run_as_root(&format!(
            "sleep 3; cd /proc/{HELPER_PID}; awk '/^RssAnon/ {{ print $2 }}' status; pwd
             for list in 'ls fd' 'ls task' 'find /run/nrao-job' 'find /sys/fs/cgroup -type d' \
                 'systemctl list-units --all' 'loginctl list-sessions'; do $list | wc -l; done"
        ));
        let (memory, resource_counts) = counts.split_once('\n').expect("counts");
        (memory.parse::<u32>().expect("kilobytes"), resource_counts.replace('\n', " "))
    };
    let (memory_before, before) = run_cycles(2);
    (1..10).for_each(|_| drop(run_cycles(5)));
    let (memory, after) = run_cycles(5);
    eprintln!("helper: {memory_before} kB and {before} before; {memory} kB and {after} after");
    assert_eq!(after, before);
    assert!(memory < memory_before + 500, "{memory_before} kB became {memory}");
}
