//! Removal, reinstallation and upgrade of the Debian package under running jobs.

use std::process::Command;

use lab::{JobRequest, get_repository_root, helper, run_command};
use serde_json::Value;

use crate::context::TestContext;
use crate::{Scenario, scenarios};

pub const REMOVAL: &[Scenario] = scenarios![package_is_reinstalled_and_purged_under_a_running_job];
pub const UPGRADE: &[Scenario] =
    scenarios![upgrade_from_db692e1_keeps_a_desktop_a_pin_and_a_queued_reservation];

/// Leaves the node as if the package had never been installed, until the next scenario.
pub fn purge_package(context: &TestContext) {
    context.run_with_undo("dpkg --purge pam-nrao-job", "dpkg -i /opt/*.deb");
    context.wait_until("! pgrep -f nrao-session-helpe[r]");
    context.run_as_root("rm -r /run/nrao-job");
}

fn package_is_reinstalled_and_purged_under_a_running_job(context: &TestContext) {
    let job = context.start_job();
    context.assert_login_in_job(&job);
    // reset-failed clears NRestarts. With RestartSec=200ms a crash loop shows within the sleep.
    context.run_with_undo(
        "systemctl reset-failed nrao-session-helper; dpkg -r pam-nrao-job; dpkg -i /opt/*.deb; sleep 5",
        "dpkg -i /opt/*.deb",
    );
    let show = |property| {
        context.run_as_root(&format!("systemctl show --value -p {property} nrao-session-helper"))
    };
    assert_eq!(["ActiveState", "NRestarts"].map(show), ["active", "0"]);
    context.run_as_root("nrao-job enable");
    context.assert_login_in_job(&job);

    let list_records = "ls /run/nrao-job/jobs";
    let records = context.wait_until(&format!("[ $({list_records} | wc -l) = 1 ]; {list_records}"));
    let pid = show("MainPID");
    context.run_as_root("dpkg -P pam-nrao-job");
    let new_job = context.start_job();
    assert_eq!(context.run_as_root(&format!("sleep 5; kill -0 {pid}; {list_records}")), records);
    context.cancel_job(&job);
    context.wait_until(&format!("test ! -e /proc/{pid}"));
    context.run_as_root(&format!("kill -0 {}", new_job.task_pid));
}

fn upgrade_from_db692e1_keeps_a_desktop_a_pin_and_a_queued_reservation(context: &TestContext) {
    let mut builder = Command::new(get_repository_root().join("tests/lab/build-old-package.sh"));
    context.upload_directory(&run_command(&mut builder).assert_success(), "/opt/old-package");
    purge_package(context);
    context.run_as_root("dpkg -i /opt/old-package/*.deb; nrao-job enable");
    context.write_config("scheduler = 'slurm'\ndesktop_command = ['sleep', '9999']");
    context.schedule_display_cleanup();

    let (user, queued_user) = (&context.user, context.add_user());
    let parse_json = |text: String| serde_json::from_str::<Value>(&text).expect("JSON");
    let pinned = context.start_job();
    let with_gpus = context.start_job_with(&JobRequest { gpus: 2, ..JobRequest::default() });
    context.try_as_user(user, &format!("nrao-job use {}", pinned.id)).assert_success();
    // `vnc` starts a desktop only if the job has none.
    let read_desktop = || {
        let desktop = parse_json(context.run_ssh("nrao-job vnc --json").assert_success());
        assert_eq!(desktop["job"], pinned.id);
        let server_pid = context.run_as_root(&format!("pgrep -u {user} -x Xtigervnc"));
        (desktop["display"].clone(), desktop["tunnel"].clone(), server_pid)
    };
    let desktop = read_desktop();
    let run_cli = |arguments: &str| {
        let command = format!("nrao-job {arguments} --json");
        parse_json(context.try_as_user(&queued_user, &command).assert_success())
    };
    let reservation = run_cli("reserve --gpus 1 --mem 300M --no-mail");
    let id = reservation["job"].as_str().expect("a job id");

    let old_pid = context.run_as_root(&format!("echo {}", helper::HELPER_PID));
    context.install_package();
    context.wait_until(&format!("test ! -e /proc/{old_pid}; nrao-job list | grep running,pinned"));
    context.assert_login_in_job(&pinned);
    assert_eq!(read_desktop(), desktop);
    assert_eq!(context.run_as_root(&format!("squeue -h -j {id} -o %T")), "PENDING");
    assert_eq!(run_cli("status")[0]["job"], id);

    context.cancel_job(&with_gpus);
    context.wait_until(&format!("squeue -h -j {id} -o %k | grep -x nrao-ready"));
    assert_eq!(run_cli("status")[0]["state"], "ready");
    let script = "nrao-job list | grep -q running,reservation && echo $SLURM_JOB_ID";
    assert_eq!(context.run_ssh_as(&queued_user, script).assert_success(), id);
    run_cli("release");
    context.run_ssh("nrao-job vnc --stop").assert_success();
    context.wait_until(&format!("test ! -e /proc/{}", desktop.2));
    context.cancel_job(&pinned);
    context.wait_for_cleanup();
}
