//! No lockout results from a migration, sshd's penalties, a config typo or a masked unit.

use lab::JobRequest;

use crate::context::{CONFIG_PATH, SSHD_STACK, TestContext};
use crate::doctor::list_findings;
use crate::{Scenario, scenarios};

/// pam_slurm_adopt needs an extern step.
pub const MIGRATION: &[Scenario] =
    scenarios![migration_keeps_everyones_access_and_disable_reverts_it];
/// Needs OpenSSH 9.8 or later.
pub const PENALTIES: &[Scenario] = scenarios![refusals_do_not_block_the_source_address];
pub const MASKED_MANAGER: &[Scenario] = scenarios![masked_user_manager_refuses_no_login];
pub const CONFIGURATION: &[Scenario] = scenarios![invalid_setting_refuses_no_login_after_a_reboot];

fn migration_keeps_everyones_access_and_disable_reverts_it(context: &TestContext) {
    let (user, admin) = (&context.user, context.add_user());
    let job = context.start_job();
    context.run_with_undo("nrao-job disable", "true");
    context.edit_file("/etc/pam.d/common-session", "sed -i /pam_systemd/d $file");
    context.edit_file(
        "/etc/security/access.conf",
        &format!("printf '+:root {admin}:ALL\\n-:ALL:ALL\\n' >>$file"),
    );
    context.edit_file(SSHD_STACK, "cp $file /run/stock");
    // This runs before the files are restored.
    context.run_with_undo("true", "nrao-job disable");
    let assert_access = |refusal: &str| {
        context.run_ssh_as("root", "true").assert_success();
        context.run_ssh_as(&admin, "true").assert_success();
        context.run_ssh_as("alice", "true").assert_fails_with(refusal);
    };

    let adopt = "pam_slurm_adopt.so action_adopt_failure=deny";
    for rules in [
        format!(
            "account [success=1 default=ignore] pam_succeed_if.so user in root:{admin}\n\
             account required {adopt}"
        ),
        format!("account sufficient {adopt}\naccount required pam_access.so"),
        format!(
            "account sufficient pam_succeed_if.so user = {admin}\naccount required pam_slurm.so"
        ),
    ] {
        let old = context
            .run_as_root(&format!("{{ cat /run/stock; echo '{rules}'; }} | tee {SSHD_STACK}"));
        let diff = context.run_as_root("nrao-job enable --migrate --dry-run");
        let removed = rules.lines().map(|rule| format!("-{rule}"));
        for line in removed.chain([format!("+exempt_users = [\"{admin}\"]")]) {
            assert!(diff.lines().any(|changed| changed == line), "{line}\n{diff}");
        }
        context.try_as_root("nrao-job enable").assert_fails_with(&format!("lets {admin} past"));
        assert_eq!(context.run_as_root(&format!("cat {SSHD_STACK}")), old);

        context.run_as_root("nrao-job enable --audit");
        let advice = context.try_as_root("nrao-job doctor").stdout;
        assert_eq!(list_findings(context), (Some(3), vec!["warning audit".into()]));
        assert!(advice.contains("enable --migrate") && !advice.contains("anyone"), "{advice}");

        let new = context.run_as_root(&format!(
            "nrao-job enable --migrate >&2; nrao-job doctor; cat {SSHD_STACK}"
        ));
        assert!(!new.contains("pam_slurm"), "{new}");
        assert_eq!(
            new.matches("job.so action_adopt_failure=deny").count(),
            2 * rules.matches(adopt).count()
        );
        assert_access("no running job");
        context.assert_in_job(
            &job,
            &context.run_ssh("test -O $XDG_RUNTIME_DIR/ && cat /proc/self/cgroup").assert_success(),
        );
        context.try_as_root("nrao-job enable --audit").assert_fails_with("would let everyone in");
        assert_eq!(context.run_as_root(&format!("nrao-job disable >&2; cat {SSHD_STACK}")), old);
    }
    assert_access("has no active jobs");

    // A manual migration: the admins are exempt and the old rule is gone, but not the rule after
    // it.
    context.write_config(&format!("exempt_users = ['{admin}']"));
    context.run_as_root(&format!("cp /run/stock {SSHD_STACK}; nrao-job enable --migrate"));
    let line_number = context.run_as_root(&format!(
        "echo 'account required pam_access.so' >>{SSHD_STACK}; wc -l <{SSHD_STACK}"
    ));
    let location = format!("{SSHD_STACK}:{line_number}");
    assert_eq!(list_findings(context), (Some(4), vec![format!("serious pam-lockout {location}")]));
    context.run_as_root(&format!(
        "nrao-job explain {user} | grep 'refused by the line at {location}'"
    ));

    context.run_as_root(&format!("sed -i '$d; /pam_nrao_job.so/d' {SSHD_STACK}"));
    context.run_ssh_as("root", "true").assert_success();
}

fn refusals_do_not_block_the_source_address(context: &TestContext) {
    let job = context.start_job();
    let drop_in = "/etc/ssh/sshd_config.d/90-nrao-job.conf";
    for _ in 0..20 {
        context.run_ssh_as("alice", "true").assert_fails_with("no running job");
    }
    context
        .run_ssh_as("root", "sshd -G | grep 'crash:90 authfail:0 noauth:1 grace-exceeded:10'")
        .assert_success();
    context.assert_login_in_job(&job);

    context.run_with_undo(&format!("nrao-job disable; test ! -e {drop_in}"), "true");
    assert!(
        context
            .run_as_root("nrao-job enable --dry-run")
            .contains("\n+PerSourcePenalties authfail:0\n")
    );
    context.edit_file("/etc/ssh/sshd_config", "echo 'PerSourcePenalties authfail:3' >>$file");
    context.run_as_root(&format!("nrao-job enable; test ! -e {drop_in}"));
    assert_eq!(list_findings(context), (Some(3), vec!["warning sshd-penalties".into()]));
}

fn masked_user_manager_refuses_no_login(context: &TestContext) {
    context.run_with_undo("systemctl mask user@.service", "systemctl unmask user@.service");
    let job = context.start_job_with(&JobRequest { gpus: 1, ..JobRequest::default() });
    for _ in 0..2 {
        context.assert_in_job(
            &job,
            &context.run_ssh("test -O $XDG_RUNTIME_DIR/ && cat /proc/self/cgroup").assert_success(),
        );
    }
    context.run_as_root("systemctl unmask user@.service");
    context.assert_login_in_job(&job);
    assert_eq!(
        context.run_as_root(&format!("systemctl show --value -p MemoryMax user@{}", context.uid)),
        (75 << 20).to_string()
    );
    context.run_as_root("systemctl mask user@.service");
    context.cancel_job(&job);
    context.wait_for_cleanup();
}

fn invalid_setting_refuses_no_login_after_a_reboot(context: &TestContext) {
    let admin = context.add_user();
    let job = context.start_job();
    let exemption = format!("exempt_users = ['{admin}']");
    let last_good = "/var/lib/nrao-job/last-good.json";

    context.write_config(&format!("default_time = 1 day\n{exemption}\nshapes.big = {{ cpu = 4 }}"));
    context.run_as_root("nrao-job enable; nrao-job doctor");
    context.wait_until(&format!("grep {admin} {last_good}"));

    // A reboot empties /run. On a diskless node the last good copy goes too.
    for (text, lost_files) in [
        (exemption.replace("users", "user"), ""),
        (format!("timeout_seconds = \"5\n{exemption}"), last_good),
    ] {
        context.write_config(&text);
        context.stop_helper();
        context.run_as_root(&format!("rm -r /run/nrao-job {lost_files}"));
        context.run_ssh_as(&admin, "true").assert_success();
        context.run_as_root("systemctl start nrao-session-helper");
        context.assert_login_in_job(&job);
    }
    context.run_ssh_as("alice", "true").assert_fails_with("no running job");
    context.wait_until(&format!("journalctl -o cat -n 100 | grep -F '{CONFIG_PATH}, line 1: '"));
    assert_eq!(list_findings(context), (Some(3), vec!["warning config".into()]));
}
