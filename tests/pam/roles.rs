//! `role=su` and `role=cron`. The caller's cgroup is a fake `/proc/self/cgroup`.

use std::fs;

use nrao_protocol::ids::Uid;
use nrao_protocol::paths::{AUDIT_FLAG, CONFIG, get_limits_marker, get_runtime_directory};
use nrao_protocol::refusal::Reason;

use crate::libpam::{Hook, PAM_IGNORE, PAM_SESSION_ERR, PAM_SUCCESS, PAM_TTY, Transaction};
use crate::sandbox::{OpenWatcher, Sandbox, run_in_sandbox};

const ALICE_UID: Uid = Uid(1000);
const JOB_CGROUP: &str = "/system.slice/slurmstepd.scope/job_12/step_extern/user/task_0";
const SESSION_CGROUP: &str = "/user.slice/user-1000.slice/session-3.scope";
const USER_MANAGER_CGROUP: &str = "/user.slice/user-1000.slice/user@1000.service/a.service";

fn run_su<'a>(sandbox: &'a Sandbox, cgroup: Option<&str>, user: &str) -> Transaction<'a> {
    sandbox.set_cgroup(cgroup);
    let transaction = sandbox.start_transaction("su", user, "role=su");
    transaction.run_hook(Hook::Account).assert_skipped();
    assert!(!is_session_suppressed(&transaction));
    transaction.run_hook(Hook::OpenSession).assert_skipped();
    transaction
}

fn is_session_suppressed(transaction: &Transaction) -> bool {
    transaction.get_variable(c"XDG_SESSION_CLASS").is_some_and(|class| class == "none")
}

#[test]
fn su_in_a_job_gets_no_logind_session_and_needs_no_helper_or_config() {
    run_in_sandbox(|sandbox| {
        sandbox.write_file(CONFIG, "exempt_users = ['bob']");
        let watcher = OpenWatcher::start("/etc/security");
        let helper = sandbox.start_refusing_helper(Reason::NoJob);
        for user in ["root", "alice", "bob", "missing"] {
            assert!(is_session_suppressed(&run_su(sandbox, Some(JOB_CGROUP), user)), "{user}");
        }
        assert!(helper.take_requests().is_empty() && !watcher.was_opened());
    });
}

#[test]
fn su_outside_a_job_changes_nothing_and_does_no_nss_lookup() {
    run_in_sandbox(|sandbox| {
        let watcher = OpenWatcher::start("/etc/passwd");
        assert!(!is_session_suppressed(&run_su(sandbox, Some(SESSION_CGROUP), "alice")));
        assert!(!watcher.was_opened());
        run_su(sandbox, Some(JOB_CGROUP), "alice");
        assert!(watcher.was_opened());
    });
}

#[test]
fn su_treats_an_unreadable_cgroup_as_a_job() {
    run_in_sandbox(|sandbox| assert!(is_session_suppressed(&run_su(sandbox, None, "root"))));
}

#[test]
fn su_in_audit_mode_changes_nothing() {
    run_in_sandbox(|sandbox| {
        sandbox.write_file(AUDIT_FLAG, "");
        assert!(!is_session_suppressed(&run_su(sandbox, Some(JOB_CGROUP), "root")));
    });
}

#[test]
fn su_uses_a_user_manager_only_if_it_has_limits() {
    run_in_sandbox(|sandbox| {
        let get_directory =
            || run_su(sandbox, Some(JOB_CGROUP), "alice").get_variable(c"XDG_RUNTIME_DIR");
        fs::create_dir_all(get_runtime_directory(ALICE_UID)).unwrap();
        assert!(!is_session_suppressed(&run_su(sandbox, Some(USER_MANAGER_CGROUP), "root")));
        assert_eq!(get_directory(), None);
        sandbox.write_file(get_limits_marker(ALICE_UID), "");
        assert!(is_session_suppressed(&run_su(sandbox, Some(USER_MANAGER_CGROUP), "root")));
        assert_eq!(get_directory().unwrap(), "/run/user/1000");
        fs::remove_dir(get_runtime_directory(ALICE_UID)).unwrap();
        assert_eq!(get_directory(), None);
    });
}

#[test]
fn cron_entry_is_attached_without_a_logind_session() {
    run_in_sandbox(|sandbox| {
        sandbox.start_admitting_helper(|_| {});
        let transaction = sandbox.start_transaction("crond", "alice", "role=cron");
        transaction.set_item(PAM_TTY, c"cron");
        let result = transaction.run_hook(Hook::OpenSession);
        result.assert_logged(PAM_SUCCESS, "job=slurm:12 outcome=placed");
        assert_eq!(result.messages, []);
        assert!(is_session_suppressed(&transaction));
        assert_eq!(transaction.get_variable(c"SLURM_JOB_ID").unwrap(), "12");
        assert_eq!(transaction.get_tty().unwrap(), "crond");
    });
}

#[test]
fn cron_entry_without_a_job_is_refused_but_crontab_is_not() {
    run_in_sandbox(|sandbox| {
        sandbox.start_refusing_helper(Reason::NoJob);
        let transaction = sandbox.start_transaction("cron", "alice", "role=cron");
        transaction.run_hook(Hook::Account).assert_skipped();
        let result = transaction.run_hook(Hook::OpenSession);
        result.assert_logged(PAM_SESSION_ERR, "outcome=refused reason=no-job");
        assert_eq!(result.messages, []);
    });
}

#[test]
fn system_accounts_are_unchecked_for_cron_but_not_for_ssh() {
    run_in_sandbox(|sandbox| {
        sandbox.write_file("/etc/login.defs", "UID_MIN 1001\n");
        sandbox.write_file(CONFIG, "exempt_users = ['carol']");
        let run_cron =
            |user| sandbox.start_transaction("cron", user, "role=cron").run_hook(Hook::OpenSession);
        for user in ["backup", "alice", "slurm", "nobody"] {
            run_cron(user).assert_skipped();
            let result = sandbox.start_login(user, "").run_hook(Hook::OpenSession);
            assert_eq!(result.code, PAM_SESSION_ERR, "{user}");
        }
        run_cron("root").assert_skipped();
        run_cron("carol").assert_logged(PAM_IGNORE, "outcome=exempt");
        run_cron("bob").assert_logged(PAM_SESSION_ERR, "reason=no-helper");
    });
}
