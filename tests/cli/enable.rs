//! `enable`, `disable` and `upgrade`.

use std::fs;

use crate::sandbox::{
    CONFIG, DRAIN_FLAG, REPOSITORY, SSHD_DROP_IN, SSHD_STACK, Sandbox, read_fixture,
};

const EXEMPTIONS: &str = "etc/security/pam_nrao_job.d/50-migrated.toml";
const MIGRATION_RECORD: &str = "var/lib/nrao-job/migration.json";
const ADMIN_RULE: &str =
    "account [success=1 default=ignore] pam_succeed_if.so user in root:carol\n";
const ADOPT_RULE: &str = "account required pam_slurm_adopt.so\n";

fn read_shipped_stack(system: &str) -> String {
    fs::read_to_string(format!("{REPOSITORY}/pam.d/{system}/sshd")).unwrap()
}

/// Also returns sshd's stack before the migration.
fn create_migrated_node() -> (Sandbox, String) {
    let node = Sandbox::create_node("debian");
    node.append(SSHD_STACK, &format!("{ADMIN_RULE}{ADOPT_RULE}"));
    let original = node.read(SSHD_STACK);
    node.run_as_root("enable --migrate").assert_success();
    assert!(node.read(EXEMPTIONS).ends_with("exempt_users = [\"carol\"]\n"));
    (node, original)
}

#[test]
fn schedd_gets_a_directory_for_fs_authentication_until_disable() {
    let node = Sandbox::create_node("debian");
    let drop_in = node.resolve("etc/condor/config.d/99-nrao-job.conf");
    node.write("etc/condor/config.d/00-site", "");
    for (daemons, has_own_directory, is_needed) in
        [("MASTER STARTD", false, false), ("SCHEDD", true, false), ("MASTER,schedd", false, true)]
    {
        let script = format!("echo {daemons}; [ $1 = DAEMON_LIST ] || {has_own_directory}");
        node.set_program("condor_config_val", &script);
        node.run_as_root("enable").assert_success();
        assert_eq!(drop_in.exists(), is_needed);
        assert_eq!(node.resolve("var/lib/nrao-job/fs-auth").is_dir(), is_needed);
    }
    node.set_program("condor_config_val", "echo Configuration Error >&2; exit 1");
    for command in ["enable", "upgrade"] {
        let result = node.run_as_root(command);
        let warning = "was not updated: condor_config_val failed: Configuration Error";
        assert!(result.stderr.contains(warning), "{}", result.stderr);
        result.assert_success();
        assert!(drop_in.exists() && node.exists("var/lib/nrao-job/fs-auth"));
    }
    node.run_as_root("disable").assert_success();
    assert!(!drop_in.exists() && !node.exists("var/lib/nrao-job/fs-auth"));
}

#[test]
fn authentication_directory_is_kept_if_the_sites_own_setting_names_it() {
    let node = Sandbox::create_node("debian");
    node.write("etc/condor/config.d/00-site", "");
    for response in ["exit 1", "echo /var/lib/nrao-job/fs-auth/"] {
        let script = format!("if [ $1 = DAEMON_LIST ]; then echo SCHEDD; else {response}; fi");
        node.set_program("condor_config_val", &script);
        node.run_as_root("enable").assert_success();
    }
    assert!(!node.exists("etc/condor/config.d/99-nrao-job.conf"));
    assert!(node.exists("var/lib/nrao-job/fs-auth"));
}

#[test]
fn enable_is_idempotent_and_disable_restores_every_byte() {
    for system in ["debian", "rhel9"] {
        let node = Sandbox::create_node(system);
        let (original, original_stack) = (node.read_tree("etc"), node.read(SSHD_STACK));
        let diff = node.run_as_root("enable --dry-run").assert_success();
        assert!(diff.contains("\n+session required pam_nrao_job.so\n"), "{diff}");
        assert_eq!(node.read_tree("etc"), original);

        let stdout = node.run_as_root("enable").assert_success();
        assert_eq!(stdout, "Enabled: ssh logins now need a job on this node. Jobs found: 0.\n");
        assert_eq!(node.read(SSHD_STACK), read_shipped_stack(system));
        assert_eq!(node.read("var/lib/nrao-job/sshd.backup"), original_stack);
        assert!(node.read("etc/pam.d/su").contains("role=su") && node.exists(SSHD_DROP_IN));
        assert_eq!(node.run_as_root("doctor").assert_success(), "");
        let enabled = node.read_tree("etc");
        node.run_as_root("enable").assert_success();
        assert_eq!(node.read_tree("etc"), enabled);

        for _ in 0..2 {
            node.run_as_root("disable").assert_success();
            assert_eq!(node.read_tree("etc"), original);
            assert_eq!(
                node.read("var/lib/nrao-job/sshd.before-disable"),
                read_shipped_stack(system)
            );
            assert!(node.exists(DRAIN_FLAG));
        }
    }
}

#[test]
fn failed_precondition_changes_no_file() {
    for (path, text, expected) in [
        (CONFIG, "exempt_user = ['carol']\n", "exempt_users"),
        ("proc/40/status", "", "neither slurmd nor condor_startd"),
        ("proc/self/loginuid", "1001", "carol would lose ssh access"),
        ("var/spool/cron/crontabs/alice", "* * * * * true\n", "--confine-crontabs"),
        ("responses/sshd", "echo usepam no", "sshd never calls the module"),
    ] {
        let node = Sandbox::create_node("debian");
        node.write(path, text);
        let original = node.read_tree("etc");
        node.run_as_root("enable").assert_fails_with(1, expected);
        assert_eq!(node.read_tree("etc"), original);
    }
}

#[test]
fn stacks_are_unchanged_if_the_helper_does_not_start() {
    let node = Sandbox::create_node("debian");
    node.set_program("systemctl", "true");
    let original = node.read_tree("etc/pam.d");
    node.run_as_root("enable").assert_fails_with(1, "the helper does not work");
    assert_eq!(node.read_tree("etc/pam.d"), original);
}

#[test]
fn second_migration_keeps_the_first_record() {
    let (node, original) = create_migrated_node();
    node.append(SSHD_STACK, ADOPT_RULE);
    node.run_as_root("enable --migrate").assert_success();
    assert!(!node.read(SSHD_STACK).contains("pam_slurm_adopt"));
    node.run_as_root("disable").assert_success();
    assert_eq!(node.read(SSHD_STACK), original);
    assert!(!node.exists(MIGRATION_RECORD) && !node.exists(EXEMPTIONS));
}

#[test]
fn disable_continues_after_failures_and_reports_each() {
    let (node, original) = create_migrated_node();
    // A directory at the backup's path makes the backup fail.
    node.write("var/lib/nrao-job/50-migrated.toml.before-disable/file", "");
    node.set_program("systemctl", "echo no bus >&2; false");
    let result = node.run_as_root("disable");
    assert!(!node.exists(SSHD_DROP_IN) && !node.exists("etc/polkit-1/rules.d/10-nrao-job.rules"));
    result.assert_fails_with(1, "50-migrated.toml is not removed");
    result.assert_fails_with(1, "systemctl failed: no bus");
    assert_eq!(node.read(SSHD_STACK), original);
    assert!(node.exists(DRAIN_FLAG) && node.exists(EXEMPTIONS) && !node.exists(MIGRATION_RECORD));
}

#[test]
fn helper_keeps_running_if_the_module_cannot_be_removed() {
    let node = Sandbox::create_enabled_node();
    node.append(SSHD_STACK, "# Generated by authselect\n");
    node.run_as_root("disable").assert_fails_with(1, "authselect owns");
    assert_eq!((node.exists(DRAIN_FLAG), node.take_calls("")), (false, vec![]));
}

#[test]
fn upgrade_changes_nothing_on_a_node_that_is_not_enabled() {
    let node = Sandbox::create_node("debian");
    let original = node.read_tree("etc");
    node.run_as_root("upgrade").assert_success();
    assert_eq!(node.read_tree("etc"), original);
}

#[test]
fn upgrade_converts_a_format_1_stack_and_its_backup_stays_usable() {
    let node = Sandbox::create_node("debian");
    let backup = node.read(SSHD_STACK);
    node.write("var/lib/nrao-job/sshd.backup", &backup);
    node.write(SSHD_STACK, &read_fixture("sshd-format-1"));
    node.run_as_root("upgrade").assert_success();
    assert_eq!(node.read(SSHD_STACK), read_shipped_stack("debian"));
    assert_eq!(node.read("var/lib/nrao-job/sshd.backup"), backup);

    node.write(SSHD_STACK, &read_fixture("sshd-format-1"));
    node.run_as_root("disable").assert_success();
    assert_eq!(node.read(SSHD_STACK), backup);
}

#[test]
fn format_1_migration_record_is_restored() {
    let node = Sandbox::create_node("debian");
    let after = node.read(SSHD_STACK);
    let before = format!("{after}{ADOPT_RULE}");
    node.run_as_root("enable").assert_success();
    let removal =
        serde_json::json!({ "path": node.resolve(SSHD_STACK), "before": before, "after": after });
    node.write(MIGRATION_RECORD, &format!(r#"{{"format": 1, "removals": [{removal}]}}"#));
    assert!(node.run_as_root("disable").assert_success().contains("Slurm's module decides"));
    assert_eq!(node.read(SSHD_STACK), before);
}

#[test]
fn upgrade_continues_after_a_failure() {
    let node = Sandbox::create_node("debian");
    node.write(SSHD_STACK, &read_fixture("sshd-format-1"));
    node.write("var/lib/nrao-job/su.backup/file", "");
    node.run_as_root("upgrade").assert_fails_with(1, "su.backup");
    assert!(node.exists(SSHD_DROP_IN) && node.read("etc/pam.d/cron").contains("role=cron"));
    assert_eq!(node.read(SSHD_STACK), read_shipped_stack("debian"));
}

#[test]
fn migration_replaces_a_stale_or_invalid_record() {
    for is_invalid in [false, true] {
        let (node, original) = create_migrated_node();
        if is_invalid {
            node.write(MIGRATION_RECORD, "{");
        }
        // The admin reverts the stack without `disable`, and makes Slurm's rule stricter.
        let stricter = original.replace("adopt.so", "adopt.so action_unknown=deny");
        node.write(SSHD_STACK, &stricter);
        node.run_as_root("enable --migrate").assert_success();
        node.run_as_root("disable").assert_success();
        assert_eq!(node.read(SSHD_STACK), stricter);
    }
}

#[test]
fn disable_continues_if_stderr_cannot_be_written() {
    let node = Sandbox::create_enabled_node();
    // A directory at the backup's path causes a warning.
    node.write("var/lib/nrao-job/sshd.before-disable/file", "");
    let wrapper = ["sh", "-c", r#"exec "$@" 2>/dev/full"#, "sh"];
    node.run_program(&wrapper, &node.build_command_line("disable")).assert_success();
    assert!(!node.read(SSHD_STACK).contains("pam_nrao_job"));
}

#[test]
fn commands_work_if_sigchld_is_ignored_or_blocked() {
    for option in ["--ignore-signal=CHLD", "--block-signal=CHLD"] {
        let node = Sandbox::create_node("debian");
        node.run_program(&["env", option], &node.build_command_line("enable")).assert_success();
    }
}
