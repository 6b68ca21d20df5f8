//! Resources that last as long as a job and end with it, under every scheduler.

use std::time::Duration;

use lab::helper::HELPER_PID;
use lab::{JobRequest, desktop};

use crate::context::TestContext;
use crate::user_manager::wait_for_migration;
use crate::{Scenario, scenarios};

pub const ALL: &[Scenario] = scenarios![
    desktop_outlives_its_login_and_ends_with_the_job,
    runtime_directory_and_shared_memory_span_all_of_a_users_jobs,
];

pub const GNOME: &[Scenario] = scenarios![gnome_runs_in_the_job_and_ends_with_it];

/// Longer than the keep-alive grace period (5 s) plus logind's UserStopDelaySec= (10 s).
pub const LOGIND_CLEANUP_DELAY: Duration = Duration::from_secs(20);

fn desktop_outlives_its_login_and_ends_with_the_job(context: &TestContext) {
    let user = &context.user;
    context.schedule_display_cleanup();
    let job = context.start_job_with(&JobRequest { memory_mb: 1024, ..JobRequest::default() });
    let detach = "(trap '' TERM HUP; setsid sleep 4242 &) </dev/null &>/dev/null";
    context
        .run_ssh(&format!("touch $XDG_RUNTIME_DIR/marker; {detach}; {}", desktop::START_COMMAND))
        .assert_success();
    context.run_as_root(&format!("kill -KILL {HELPER_PID}"));
    // An upgrade.
    context.install_package();
    context.sleep_for(Duration::from_secs(30));
    desktop::wait_for_desktop(context, user);

    let bus =
        "dbus-send --print-reply --dest=org.xfce.SessionManager / org.freedesktop.DBus.Peer.Ping";
    // gnome-terminal's server is a user service, and each of its tabs is a scope.
    let tab = "dbus-update-activation-environment --systemd DISPLAY LANG=C.UTF-8; gnome-terminal -- sleep 4343";
    let input =
        format!("ls $XDG_RUNTIME_DIR/marker && {bus} && touch ~/works; nrao-job list; {tab}");
    let shell = desktop::type_in_new_terminal(context, user, &input);
    context.run_as_root(&format!("test -e ~{user}/works"));
    context.assert_process_in_job(&job, &wait_for_migration(context, "sleep 4343"));
    let screenshot_path =
        context.directory.join(format!("desktop-{}.jpg", context.scheduler.label()));
    desktop::save_screenshot(context, user, &screenshot_path);
    assert!(
        screenshot_path.metadata().expect("a screenshot").len() > 20_000,
        "the screen is blank"
    );

    // The server's wrapper is the ancestor of the X server and of the whole session.
    let descendants = context.run_as_root(&format!(
        "family() {{ echo $1; for child in $(pgrep -P $1); do family $child; done; }}
         family $(ps -o ppid= -p $(pgrep -u {user} -x Xtigervnc))"
    ));
    assert!(descendants.lines().count() >= 6, "{descendants}");
    for pid in descendants.lines().chain([shell.as_str()]) {
        let cgroups = context.try_as_root(&format!("cat /proc/{pid}/cgroup"));
        if cgroups.is_success() {
            context.assert_in_job(&job, &cgroups.stdout);
        }
    }

    let (mut login, _) = context.open_login();
    context.run_as_root(&format!("pgrep -u {user} -xf 'sleep 4242'"));
    context.cancel_job(&job);
    context.wait_for_cleanup();
    assert!(!login.is_running());
    context.assert_refused("no running job");
    context.scheduler.assert_healthy(context);
}

fn runtime_directory_and_shared_memory_span_all_of_a_users_jobs(context: &TestContext) {
    let TestContext { user, uid, runtime_dir, .. } = context;
    let first = context.start_job();
    context.wait_until(&format!("mountpoint {runtime_dir}"));
    context.try_as_user(user, &format!("touch {runtime_dir}/marker")).assert_success();
    let query_manager_start =
        format!("systemctl show --value -p InactiveExitTimestampMonotonic user@{uid}.service");
    assert_eq!(context.run_as_root(&query_manager_start), "0");
    context.run_ssh("true").assert_success();

    // The next job starts while logind is about to clean up after the last one.
    context.cancel_job(&first);
    context.wait_until(&format!("! systemctl is-active nrao-job-hold-session-{uid}"));
    let second = context.start_job_with(&JobRequest {
        script: "touch /dev/shm/$(id -un); ipcmk -S 1",
        ..JobRequest::default()
    });
    context.wait_until(&format!(
        "systemctl is-active nrao-job-hold-directory-{uid}; mountpoint {runtime_dir}"
    ));
    context.try_as_user(user, &format!("touch {runtime_dir}/marker")).assert_success();
    let state_check = format!(
        "ls {runtime_dir}/marker /proc/{}/root/dev/shm/{user}; ipcs -s | grep -w {user}",
        second.task_pid
    );
    context.sleep_for(LOGIND_CLEANUP_DELAY);
    context.run_as_root(&state_check);

    let third = context.start_job();
    context.assert_login_in_job(&third);
    context.cancel_job(&third);
    context.assert_login_in_job(&second);
    context.sleep_for(LOGIND_CLEANUP_DELAY);
    context.run_as_root(&state_check);

    context.cancel_job(&second);
    context.wait_for_cleanup();
    // Without a keep-alive unit, only RemoveIPC=no protects the IPC objects of a starting job.
    context.run_as_root(&format!("ipcs -s | grep -w {user}"));
}

fn gnome_runs_in_the_job_and_ends_with_it(context: &TestContext) {
    let user = &context.user;
    context.schedule_display_cleanup();
    let job = context.start_job_with(&JobRequest { memory_mb: 4096, ..JobRequest::default() });
    context
        .run_ssh("vncserver :1 -geometry 1024x640 -xstartup /usr/bin/gnome-session")
        .assert_success();
    context.sleep_for(LOGIND_CLEANUP_DELAY);
    // Emulated, this takes a minute and a half, and several times that beside other guests.
    let has_started =
        format!("journalctl -o cat _UID={} | grep 'GNOME Shell started'", context.uid);
    context.run_as_root(&format!(
        "for try in $(seq 55); do {has_started} && exit; sleep 10; done; false"
    ));
    context.run_ssh("DISPLAY=:1 gnome-terminal -- sleep 4343").assert_success();
    desktop::wait_for_window(context, user, "Terminal");
    context.assert_process_in_job(&job, &wait_for_migration(context, "sleep 4343"));
    desktop::save_screenshot(context, user, &context.directory.join("gnome.jpg"));
    context.cancel_job(&job);
    context.wait_for_cleanup();
}
