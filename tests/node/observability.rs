//! The helper's log, thread names and watchdog.

use lab::helper;

use crate::context::TestContext;
use crate::slurm_only::{allocate_job, start_step};
use crate::{Scenario, scenarios};

/// Needs Slurm without an extern step, so that the helper and not Slurm kills the job's logins.
pub const ACTIONS: &[Scenario] = scenarios![limit_changes_kills_and_stops_are_logged];
pub const HELPER: &[Scenario] =
    scenarios![debug_log_level_adds_lines, threads_are_named_and_the_watchdog_is_fed,];
pub const WATCHDOG: &[Scenario] = scenarios![watchdog_restarts_a_stopped_helper];

fn limit_changes_kills_and_stops_are_logged(context: &TestContext) {
    let job = start_step(context, &allocate_job(context));
    context.run_ssh("setsid -f sleep 4242 &>/dev/null").assert_success();
    let job_field = format!("job=slurm:{}", job.id);
    context.wait_for_action("set-limits", &format!("{job_field} reason=jobs-changed"));

    context.cancel_job(&job);
    context.wait_for_cleanup();
    context.wait_for_action("kill", &format!("{job_field} reason=job-ended"));
    let unit = format!("unit=user@{}.service", context.uid);
    context.wait_for_action("stop", &format!("job=[^ ]+ reason=no-jobs {unit}"));
    context.wait_for_action("clear-limits", "job=[^ ]+ reason=no-jobs");
}

fn debug_log_level_adds_lines(context: &TestContext) {
    // The default level applies within five seconds of an earlier scenario's config being removed.
    let since = context.run_as_root("sleep 5; date +@%s");
    let debug_lines = format!("journalctl -q -o cat -u nrao-session-helper -p 7..7 -S {since}");
    let job = context.start_job();
    context.assert_login_in_job(&job);
    assert_eq!(context.run_as_root(&debug_lines), "");

    context.write_config("log_level = 'debug'");
    context.run_as_root("sleep 6");
    context.assert_login_in_job(&context.start_job());
    context.wait_until(&format!("{debug_lines} | grep ."));
}

fn threads_are_named_and_the_watchdog_is_fed(context: &TestContext) {
    context.assert_login_in_job(&context.start_job());
    let threads = context.run_as_root(&format!("ps -T -o comm= -p {}", helper::HELPER_PID));
    // The main thread is first. It has the program's name, which an unnamed thread inherits.
    let (main_name, worker_names) = threads.split_once('\n').expect("several threads");
    assert!(worker_names.lines().all(|name| name != main_name), "{threads}");

    let show = |property| format!("systemctl show --value -p {property} nrao-session-helper");
    assert_eq!(context.run_as_root(&show("WatchdogUSec")), "1min");
    let pid = context.run_as_root(&show("MainPID"));
    let timestamp = context.run_as_root(&show("WatchdogTimestampMonotonic"));
    context.wait_until(&format!("[ $({}) -gt {timestamp} ]", show("WatchdogTimestampMonotonic")));
    // A restart advances the timestamp too.
    assert_eq!(context.run_as_root(&show("MainPID")), pid);
}

fn watchdog_restarts_a_stopped_helper(context: &TestContext) {
    let job = context.start_job();
    let (mut login, _) = context.open_login();
    let pid = context.run_as_root(&format!("echo {}", helper::HELPER_PID));
    let since = context.run_with_undo(&format!("date +@%s; kill -STOP {pid}"), helper::RESUME);
    context.wait_until(&format!(
        "journalctl -o cat -u nrao-session-helper -S {since} | grep 'Watchdog timeout'"
    ));
    context.wait_until(&format!("test ! -e /proc/{pid}; systemctl is-active nrao-session-helper"));
    context.assert_login_in_job(&job);
    assert!(login.is_running());
}
