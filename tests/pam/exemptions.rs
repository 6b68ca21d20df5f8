//! The logins that the module does not check: root, exempt users, other services and audit mode.

use nrao_protocol::message::Request;
use nrao_protocol::paths::{
    AUDIT_FLAG, CONFIG, CONFIG_DROP_IN_DIRECTORY, KEEP_ALIVE_SERVICE, LAST_GOOD_CONFIG,
};
use nrao_protocol::refusal::Reason;

use crate::libpam::{DENIAL_CODES, Hook, PAM_IGNORE, PAM_PERM_DENIED};
use crate::sandbox::{OpenWatcher, run_in_sandbox};

#[test]
fn root_returns_before_the_config_is_read() {
    run_in_sandbox(|sandbox| {
        sandbox.write_file(CONFIG, "not toml");
        let watcher = OpenWatcher::start("/etc/security");
        // `toor` has uid 0 too.
        for user in ["root", "toor"] {
            let login = sandbox.start_login(user, "invalid_option");
            login.run_hook(Hook::Account).assert_skipped();
            login.run_hook(Hook::OpenSession).assert_skipped();
        }
        assert!(!watcher.was_opened());
        assert_eq!(sandbox.start_login("alice", "").run_hook(Hook::Account).code, PAM_PERM_DENIED);
        assert!(watcher.was_opened());
    });
}

#[test]
fn root_and_exempt_users_send_no_request() {
    run_in_sandbox(|sandbox| {
        sandbox.write_file(CONFIG, "exempt_users = ['bob']");
        let helper = sandbox.start_admitting_helper(|_| {});
        for user in ["root", "bob"] {
            for (hook, _) in DENIAL_CODES {
                assert_eq!(sandbox.start_login(user, "").run_hook(hook).code, PAM_IGNORE);
            }
        }
        assert!(helper.take_requests().is_empty());
    });
}

#[test]
fn exempt_users_and_groups_need_no_helper() {
    run_in_sandbox(|sandbox| {
        let drop_in = format!("{CONFIG_DROP_IN_DIRECTORY}/site.toml");
        for (path, text) in [
            (CONFIG, "exempt_users = ['bob', 'carol']"),
            (&drop_in, "exempt_groups = ['missing', 'ops']"),
        ] {
            sandbox.write_file(path, text);
            for (hook, denial_code) in DENIAL_CODES {
                let run_hook = |user| sandbox.start_login(user, "").run_hook(hook);
                run_hook("bob").assert_logged(PAM_IGNORE, "outcome=exempt");
                run_hook("carol").assert_logged(PAM_IGNORE, "outcome=exempt");
                run_hook("alice").assert_logged(denial_code, "reason=no-helper");
            }
            sandbox.write_file(path, "");
        }
    });
}

#[test]
fn misspelled_key_keeps_the_last_good_exemptions() {
    run_in_sandbox(|sandbox| {
        sandbox.write_file(LAST_GOOD_CONFIG, r#"{"exempt_users":["bob"]}"#);
        sandbox.write_file(CONFIG, "exempt_user = ['bob', 'alice']");
        let result = sandbox.start_login("bob", "").run_hook(Hook::Account);
        result.assert_logged(PAM_IGNORE, "outcome=exempt");
        let line = format!("ignoring a setting: \"{CONFIG}, line 1: unknown field `exempt_user`\"");
        assert_eq!(result.log[0], (libc::LOG_ERR, line));
        assert_eq!(sandbox.start_login("alice", "").run_hook(Hook::Account).code, PAM_PERM_DENIED);
    });
}

#[test]
fn service_option_selects_the_checked_services() {
    run_in_sandbox(|sandbox| {
        for (service, options, is_checked) in [
            ("sshd", "", true),
            ("login", "", false),
            ("xrdp", "service=XRDP", true),
            ("sshd", "service=xrdp", false),
            ("login", "service=*", true),
            ("systemd-user", "service=*", false),
            (KEEP_ALIVE_SERVICE, "service=*", false),
        ] {
            for (hook, denial_code) in DENIAL_CODES {
                let result = sandbox.start_transaction(service, "alice", options).run_hook(hook);
                let expected = if is_checked { denial_code } else { PAM_IGNORE };
                assert_eq!(result.code, expected, "{service} {options}");
            }
        }
    });
}

#[test]
fn audit_mode_only_logs() {
    run_in_sandbox(|sandbox| {
        sandbox.write_file(AUDIT_FLAG, "");
        let assert_audited = |expected: &str| {
            let login = sandbox.start_login("alice", "");
            let result = login.run_hook(Hook::Account);
            result.assert_logged(PAM_IGNORE, expected);
            assert!(result.log[0].1.ends_with(" mode=audit"), "{result:?}");
            assert_eq!(result.messages, []);
            login.run_hook(Hook::OpenSession).assert_skipped();
            assert_eq!(login.get_variable(c"NRAO_JOB_WAITED_MS"), None);
        };
        assert_audited("outcome=refused reason=no-helper");
        sandbox.start_refusing_helper(Reason::NoJob);
        assert_audited("outcome=refused reason=no-job");
        let helper = sandbox.start_admitting_helper(|_| {});
        assert_audited("job=slurm:12 outcome=admitted");
        assert!(matches!(helper.take_requests()[..], [Request::Explain(_)]));
    });
}
