//! A user's services and scopes lose the GPU of a job when that job ends.

use lab::helper::HELPER_PID;
use lab::{Job, JobRequest, Node};

use crate::context::{ConfinementReport, REPORT_SCRIPT, TestContext};
use crate::user_manager::{RUN_AS_SERVICE, open_console_session, wait_for_migration};
use crate::{Scenario, scenarios};

pub const ALL: &[Scenario] = scenarios![
    gpu_is_revoked_while_the_remaining_job_is_suspended,
    gpu_is_revoked_after_helper_restart,
    scope_with_another_jobs_gpu_is_not_migrated,
];
pub const CONSOLE: &[Scenario] = scenarios![gpu_is_revoked_despite_a_console_session];
pub const REQUEUE: &[Scenario] = scenarios![requeued_job_replaces_the_gpu_of_its_previous_run];

/// Starts a job with one GPU, and a user service that has that GPU open. Returns the GPU's path.
fn start_job_and_gpu_service(context: &TestContext) -> (Job, String) {
    let job = context.start_job_with(&JobRequest { gpus: 1, ..JobRequest::default() });
    let report = ConfinementReport::parse(&context.run_ssh(REPORT_SCRIPT).assert_success());
    let gpu = report.get("gpus").to_owned();
    context.run_ssh(&format_gpu_service(&gpu)).assert_success();
    context.wait_until(&format_open_gpu_query(&gpu));
    (job, gpu)
}

/// A command that keeps `gpu` open. A stub GPU has no driver, so it opens only with O_PATH.
pub fn format_gpu_opener(gpu: &str) -> String {
    format!("perl -e 'sysopen F, shift, 010000000; sleep 999' {gpu}")
}

/// A command that starts a user service which keeps `gpu` open.
pub fn format_gpu_service(gpu: &str) -> String {
    format!("systemd-run --user {}", format_gpu_opener(gpu))
}

/// A command that lists the descriptors of `gpu`, and fails if there is none.
pub fn format_open_gpu_query(gpu: &str) -> String {
    format!("find /proc/[0-9]*/fd -lname {gpu} 2>/dev/null | grep .")
}

fn gpu_is_revoked_while_the_remaining_job_is_suspended(context: &TestContext) {
    let read_service_gpus = || {
        ConfinementReport::parse(
            &context.run_ssh(&format!("{RUN_AS_SERVICE} {REPORT_SCRIPT}")).assert_success(),
        )
        .get("gpus")
        .to_owned()
    };
    let suspended = context.start_job();
    context.assert_login_in_job(&suspended);
    let with_gpu = context.start_job_with(&JobRequest { gpus: 1, ..JobRequest::default() });
    let resume = format!("scontrol resume {}", suspended.id);
    context.run_with_undo(&format!("scontrol suspend {}", suspended.id), &resume);
    context.wait_until("nrao-job list | grep suspended");
    // With a truncated marker the restarted helper has no saved resources of the suspended job.
    let marker = format!("/run/nrao-job/users/{}.fenced", context.uid);
    context.run_as_root(&format!(
        "pid={HELPER_PID}; kill -STOP $pid; : >{marker}; kill -KILL $pid; sleep 1"
    ));

    let gpu = read_service_gpus();
    context
        .run_ssh(&format!("systemd-run --user sleep 1009; {}", format_gpu_service(&gpu)))
        .assert_success();
    context.wait_until(&format_open_gpu_query(&gpu));
    context.cancel_job(&with_gpu);
    context.wait_until(&format!("! {}", format_open_gpu_query(&gpu)));
    let policy = format!("systemctl show --value -p DevicePolicy user@{}", context.uid);
    assert_eq!((&*context.run_as_root(&policy), count_allowed_gpus(context)), ("closed", 0));

    context.run_as_root(&format!("pgrep -xf '[^ ]*sleep 1009'; {resume}"));
    context.wait_until("nrao-job list | grep running");
    assert_eq!(read_service_gpus(), "");
}

/// In the user manager's `DeviceAllow=`, which has paths under systemd 239 and numbers after it.
fn count_allowed_gpus(context: &TestContext) -> usize {
    let list = context.run_as_root(&format!("systemctl show -p DeviceAllow user@{}", context.uid));
    let names = ["195:0 ", "195:1 ", "nvidia0 ", "nvidia1 "];
    list.lines().filter(|line| names.iter().any(|name| line.contains(name))).count()
}

fn gpu_is_revoked_after_helper_restart(context: &TestContext) {
    let [(suspended, remaining_gpu), (ending, revoked_gpu)] =
        [(); 2].map(|()| start_job_and_gpu_service(context));
    let id = &suspended.id;
    context.run_with_undo(&format!("scontrol suspend {id}"), &format!("scontrol resume {id}"));
    context.wait_until("nrao-job list | grep suspended");
    context.pause_helper();
    context.cancel_job(&ending);
    context
        .run_as_root(&format!("{}; kill -KILL {HELPER_PID}", format_open_gpu_query(&revoked_gpu)));

    context.wait_until(&format!("! {}", format_open_gpu_query(&revoked_gpu)));
    assert_eq!(count_allowed_gpus(context), 1);
    context.run_as_root(&format_open_gpu_query(&remaining_gpu));
}

fn scope_with_another_jobs_gpu_is_not_migrated(context: &TestContext) {
    let [(ending, gpu), _] = [(); 2].map(|()| {
        let job = context.start_job_with(&JobRequest { gpus: 1, ..JobRequest::default() });
        (
            job,
            ConfinementReport::parse(&context.run_ssh(REPORT_SCRIPT).assert_success())
                .get("gpus")
                .to_owned(),
        )
    });
    let scope = "systemd-run --user --scope";
    // The helper inspects at most 10,000 descriptors, and any further one might be the GPU.
    let open_descriptors = "open $f[$_], q(/dev/null) for 0..10000";
    // Inspecting these exhausts the user's time slice before the one process that may migrate.
    let uninspectable = format!(
        "perl -e '{open_descriptors}; $0 = q(many-fds); fork or sleep 999 for 1..3; system qw(sleep 1010)'"
    );
    let uninspectable_with_gpu =
        format!("perl -e '{open_descriptors}; sysopen F, shift, 010000000; sleep 999' {gpu}");
    let script = format!(
        "until rm go; do sleep 0.5; done; ulimit -n 10100; \
         {scope} {uninspectable} & {scope} {uninspectable_with_gpu} & {scope} {}",
        format_gpu_opener(&gpu)
    );
    context
        .run_ssh(&format!("setsid -f bash -c {} &>/dev/null", Node::quote_shell(&script)))
        .assert_success();
    context.pause_helper();
    context.try_as_user(&context.user, "touch go").assert_success();
    let both_have_gpu_open = format!("{} | wc -l | grep -x 2", format_open_gpu_query(&gpu));
    context.wait_until(&format!("{both_have_gpu_open} && pgrep -xf '[^ ]*sleep 1010'"));
    context.resume_helper();
    wait_for_migration(context, "sleep 1010");
    context.run_as_root(&both_have_gpu_open);
    context.cancel_job(&ending);
    context.wait_until(&format!("! {}", format_open_gpu_query(&gpu)));
    context.run_as_root("grep 'user@.*/run-.*scope' /proc/$(pgrep -nx many-fds)/cgroup");
}

fn gpu_is_revoked_despite_a_console_session(context: &TestContext) {
    let [(first, first_gpu), (last, last_gpu)] =
        [(); 2].map(|()| start_job_and_gpu_service(context));
    context.run_ssh("systemd-run --user sleep 1012").assert_success();
    let mut console = open_console_session(context);

    context.cancel_job(&first);
    context.wait_until(&format!("! {}", format_open_gpu_query(&first_gpu)));
    context.wait_for_action("kill", "job=[^ ]+ reason=device-revoked");
    context.run_as_root(&format_open_gpu_query(&last_gpu));

    // The session keeps the user manager running after the last job, but not that job's GPU open.
    context.cancel_job(&last);
    context.wait_until(&format!("! {}", format_open_gpu_query(&last_gpu)));
    context.run_as_root("pgrep -xf '[^ ]*sleep 1012'");
    assert!(console.is_running());
    // doctor would report these processes in a later scenario.
    context.run_as_root(&format!("loginctl terminate-user {}", context.user));
    context.wait_for_cleanup();
}

fn requeued_job_replaces_the_gpu_of_its_previous_run(context: &TestContext) {
    let (job, old_gpu) = start_job_and_gpu_service(context);
    let Job { id, user, .. } = &job;
    context.pause_helper();
    context.run_as_root(&format!("scontrol requeuehold {id}"));
    context.wait_until(&format!("squeue -h -j {id} -o %T | grep -E 'PENDING|HOLD'"));
    // Slurm gives the first free GPU, which is now the old one, to this job.
    context.scheduler.start_job(context, "alice", &JobRequest { gpus: 1, ..JobRequest::default() });
    // A requeue sets StartTime to two minutes later.
    context
        .run_as_root(&format!("scontrol release {id}; scontrol update JobId={id} StartTime=now"));
    let task_pid = context.wait_until(&format!("pgrep -u {user} -f '^task-.* infinity$'"));
    assert_ne!(task_pid, job.task_pid);
    context.resume_helper();

    context.wait_until(&format!("! {}", format_open_gpu_query(&old_gpu)));
    let login = ConfinementReport::parse(&context.run_ssh(REPORT_SCRIPT).assert_success());
    assert_eq!([old_gpu.as_str(), login.get("gpus")], ["/dev/nvidia0", "/dev/nvidia1"]);
    // If the helper has stopped the user manager between the runs, it may still be starting.
    let script = format!(
        "for try in $(seq 30); do {RUN_AS_SERVICE} {REPORT_SCRIPT} && exit; sleep 1; done; false"
    );
    let service = ConfinementReport::parse(&context.run_ssh(&script).assert_success());
    assert_eq!(service.get("gpus"), "/dev/nvidia1");
}
