//! Which process is killed when a job runs out of memory.

use lab::helper::HELPER_PID;
use lab::{BackgroundProcess, JobRequest};

use crate::context::TestContext;
use crate::{Scenario, scenarios};

pub const BATCH_JOB: &[Scenario] = scenarios![login_memory_never_causes_an_oom_kill_of_the_task];
pub const RESERVATION: &[Scenario] = scenarios![overrun_in_a_reservation_kills_only_that_process];
pub const SLEEPING_JOB: &[Scenario] = scenarios![overrun_in_a_sleeping_job_kills_only_that_process];

/// Maps a file that is charged to root, and allocates as many MiB as each line of its input says.
/// The kernel counts the mapping against this process when it chooses one to kill.
const WORKER: &str = r#"
    open $file, "<", "/run/cached"; syscall 9, 0, 150 << 20, 1, 0x8001, fileno $file, 0;
    open $input, "+<", "requests";
    while ($size = <$input>) {
        $size > 0 or exit; syscall 9, 0, $size << 20, 3, 0x8022, -1, 0; open $done, ">", "done";
    }"#;

fn login_memory_never_causes_an_oom_kill_of_the_task(context: &TestContext) {
    let user = &context.user;
    context.run_with_undo("fallocate -l 150M /run/cached", "rm /run/cached");
    let script = format!("#!/bin/sh\ncd ~{user}; mkfifo requests; exec perl -e '{WORKER}'");
    let id = context.scheduler.submit_job(
        context,
        user,
        &JobRequest { memory_mb: 400, ..JobRequest::default() },
        &script,
    );
    let worker = context.wait_until(&format!("pgrep -u {user} -x perl"));
    let allocate_memory = |megabytes: u32| {
        context.run_as_root(&format!("cd ~{user}; echo {megabytes} >requests"));
        context.wait_until(&format!("rm ~{user}/done"));
    };

    // The job's task needs memory that a login uses.
    allocate_memory(250);
    let allocator = "$x = 1; $x x= 50 << 20; $| = 1; print qq($$\n); <STDIN>";
    let (_login, pid) = BackgroundProcess::start(
        context.build_ssh_command(user, "").arg(format!("perl -e '{allocator}'")),
    );
    context.run_as_root(&format!("kill -KILL {HELPER_PID}"));
    while context.try_as_root(&format!("sleep 1; kill -0 {pid}")).is_success() {
        let used_bytes =
            context.wait_until("nrao-job list --json | grep -oP 'memory_used_bytes.: \\K\\d+'");
        allocate_memory(((400 - (used_bytes.parse::<u32>().expect("bytes") >> 20)) / 2).max(2));
    }
    let job_field = format!("job={}:{id}", context.scheduler.name().to_lowercase());
    context.wait_for_action("kill", &format!("{job_field} reason=memory-limit"));

    // Logins with a limit of their own are suspended with the job too.
    let (_idle, pid) = context.open_login();
    let is_frozen = format!(
        "grep -E '^(0:|[0-9]+:freezer):' /proc/{pid}/cgroup | cut -d: -f3 | xargs -I@ cat /sys/fs/cgroup@/cgroup.events /sys/fs/cgroup/freezer@/freezer.state | grep -E 'frozen 1|FROZEN'"
    );
    context.run_as_root(&format!("{} {id}", context.scheduler.suspend_command()));
    context.wait_until(&is_frozen);
    context.run_as_root(&format!("{} {id}", context.scheduler.resume_command()));
    context.wait_until(&format!("! {is_frozen}"));

    // A login needs memory that the job's task uses.
    let overrun = context.run_ssh("dd if=/dev/zero of=/dev/null bs=100M count=1; echo $?");
    assert_eq!(overrun.assert_success(), "137");

    while !context.run_as_root("nrao-job list").contains("no-memory") {
        allocate_memory(8);
    }
    context.assert_refused("has too little free memory for a login");
    context.run_as_root(&format!("kill -0 {worker}; echo 0 >~{user}/requests"));
    context.scheduler.assert_completes(context, &id);
    context.wait_until(&format!(
        "test ! -e /proc/{pid} && ! find /sys/fs/cgroup -name 'logins*' | grep ."
    ));
}

fn overrun_in_a_reservation_kills_only_that_process(context: &TestContext) {
    let scheduler = context.scheduler.name();
    let reserve = format!("nrao-job reserve --scheduler {scheduler} --cpus 1 --mem 400M --wait");
    context.try_as_user(&context.user, &reserve).assert_success();
    assert_only_the_overrun_is_killed(context);
}

fn overrun_in_a_sleeping_job_kills_only_that_process(context: &TestContext) {
    context.try_as_user(&context.user, "sbatch --mem=400 --wrap 'sleep 14d'").assert_success();
    context.wait_until("pgrep -xf 'sleep 14d'");
    assert_only_the_overrun_is_killed(context);
}

fn assert_only_the_overrun_is_killed(context: &TestContext) {
    context.schedule_display_cleanup();
    context
        .run_ssh("vncserver :1 -xstartup /bin/sleep -- 999 && tmux new-session -d")
        .assert_success();
    let (mut login, _) = context.open_login();
    assert_eq!(context.run_ssh("cat /proc/self/oom_score_adj").assert_success(), "0");
    let overrun = "dd if=/dev/zero of=/dev/null bs=500M count=1";
    assert_eq!(context.run_ssh(&format!("{overrun}; echo $?")).assert_success(), "137");
    if context.scheduler.name() == "Slurm" {
        context.run_ssh(&format!("srun --overlap {overrun}")).assert_fails_with("Out Of Memory");
    }
    context.run_ssh("pgrep -u $USER -x Xtigervnc && tmux has-session").assert_success();
    assert!(login.is_running());
}
