//! The limits of a user manager are probed, and leave room for a driver's later devices.

use lab::JobRequest;

use crate::context::{ConfinementReport, REPORT_SCRIPT, TestContext};
use crate::doctor::list_findings;
use crate::user_manager::RUN_AS_SERVICE;
use crate::{Scenario, scenarios};

pub const DEVICES: &[Scenario] = scenarios![user_service_can_open_a_device_that_appears_later];
/// Needs cgroup v2.
pub const MASKING: &[Scenario] = scenarios![manager_is_masked_if_a_limit_has_no_effect];
/// For RHEL 8's systemd, which accepts `DeviceAllow=` on cgroup v2 and ignores it.
pub const SYSTEMD_239_V2: &[Scenario] = scenarios![manager_is_masked_unless_its_job_has_every_gpu];

fn user_service_can_open_a_device_that_appears_later(context: &TestContext) {
    context.start_job_with(&JobRequest { gpus: 1, ..JobRequest::default() });
    context.run_ssh("true").assert_success();
    // The helper must not get a chance to update the limits.
    context.pause_helper();
    context.run_with_undo("mknod -m 666 /dev/nvidia-uvm c 509 0", "rm /dev/nvidia-uvm");
    let service = format!("XDG_RUNTIME_DIR={} {RUN_AS_SERVICE}", context.runtime_dir);
    let open = |file: &str| context.try_as_user(&context.user, &format!("{service} cat {file}"));
    // A stub device has no driver. That error comes after the check of the device cgroup.
    open("/dev/nvidia-uvm").assert_fails_with("No such device or address");
    open("/dev/nvidia1").assert_fails_with("Operation not permitted");
}

fn manager_is_masked_if_a_limit_has_no_effect(context: &TestContext) {
    let uid = &context.uid;
    // systemd then accepts `MemoryMax=` for the units in this slice, and ignores it.
    context.run_as_root(&format!(
        "systemctl set-property --runtime user-{uid}.slice DisableControllers=memory"
    ));
    assert_masked_until_the_job_ends(context, "MemoryMax");
}

fn manager_is_masked_unless_its_job_has_every_gpu(context: &TestContext) {
    assert_masked_until_the_job_ends(context, "DeviceAllow");
    context.start_job_with(&JobRequest { gpus: 2, ..JobRequest::default() });
    let output = context.run_ssh(&format!("{RUN_AS_SERVICE} {REPORT_SCRIPT}")).assert_success();
    let report = ConfinementReport::parse(&output);
    assert_eq!(report.get("gpus"), "/dev/nvidia0 /dev/nvidia1");
    assert!(["0", "1"].contains(&report.get("cpus")), "{output}");
}

fn assert_masked_until_the_job_ends(context: &TestContext, property: &str) {
    let uid = &context.uid;
    let job = context.start_job();
    for _ in 0..2 {
        let script =
            "! systemd-run --user true && test -O $XDG_RUNTIME_DIR/ && cat /proc/self/cgroup";
        context.assert_in_job(&job, &context.run_ssh(script).assert_success());
    }
    context.wait_for_action(
        "mask",
        &format!("job=.* reason=limit-not-enforced .*property={property}"),
    );
    context.run_as_root(&format!("! systemctl is-active user@{uid}"));
    let finding = format!("warning manager-masked /run/systemd/system.control/user@{uid}.service");
    assert_eq!(list_findings(context).1, [finding]);

    context.cancel_job(&job);
    context.wait_for_cleanup();
    context
        .run_as_root(&format!("systemctl show --value -p LoadState user@{uid} | grep -x loaded"));
}
