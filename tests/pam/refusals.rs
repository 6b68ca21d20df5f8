//! The PAM code for each refusal, and for each way in which the helper can fail.

use std::io::{Read, Write};
use std::os::unix::net::UnixListener;

use nrao_protocol::frame::MAX_RESPONSE_BYTES;
use nrao_protocol::message::Response;
use nrao_protocol::paths::{CONFIG, LOGIN_SOCKET};
use nrao_protocol::refusal::Reason;
use pam::constants::{PAM_ERROR_MSG, PAM_TEXT_INFO};

use crate::fake_helper::{ADVICE, create_session_setup};
use crate::libpam::{DENIAL_CODES, Hook, PAM_IGNORE, PAM_PERM_DENIED, PAM_SUCCESS};
use crate::sandbox::{Sandbox, run_in_sandbox};

/// Each reason, with its name in the log and the only option that can override it.
const REASONS: [(Reason, &str, Option<&str>); 17] = [
    (Reason::NoJob, "no-job", Some("action_no_jobs")),
    (Reason::Starting, "starting", Some("action_no_jobs")),
    (Reason::Suspended, "suspended", Some("action_no_jobs")),
    (Reason::Ending, "ending", Some("action_no_jobs")),
    (Reason::NotAttachable, "no-place", Some("action_no_jobs")),
    (Reason::SshDisabled, "ssh-disabled", Some("action_no_jobs")),
    (Reason::SeveralJobs, "several-jobs", Some("action_unknown")),
    (Reason::CheckFailed, "check-failed", Some("action_adopt_failure")),
    (Reason::ManagerLimitsFailed, "fence-failed", Some("action_adopt_failure")),
    (Reason::AttachFailed, "placement-failed", Some("action_adopt_failure")),
    (Reason::NoHelper, "no-helper", Some("action_generic_failure")),
    (Reason::ScanFailed, "scan-failed", Some("action_generic_failure")),
    (Reason::Busy, "busy", Some("action_generic_failure")),
    (Reason::NoMemory, "no-memory", None),
    (Reason::UnknownUser, "unknown-user", None),
    (Reason::NotRoot, "not-root", None),
    (Reason::BadRequest, "bad-request", None),
];
const ACTION_OPTIONS: [&str; 11] = [
    "",
    "action_no_jobs=deny",
    "action_no_jobs=ignore",
    "action_unknown=newest",
    "action_unknown=deny",
    "action_unknown=allow",
    "action_adopt_failure=deny",
    "action_adopt_failure=allow",
    "action_generic_failure=deny",
    "action_generic_failure=ignore",
    "action_generic_failure=allow",
];

#[test]
fn each_reason_follows_only_its_own_action_option() {
    run_in_sandbox(|sandbox| {
        for (reason, log_name, overriding_key) in REASONS {
            sandbox.start_refusing_helper(reason);
            for option in ACTION_OPTIONS {
                let setting =
                    option.split_once('=').filter(|(key, _)| Some(*key) == overriding_key);
                for (hook, denial_code) in DENIAL_CODES {
                    let (code, outcome) = match setting {
                        Some((_, "ignore")) => (PAM_IGNORE, "ignored"),
                        Some((_, "allow")) => (PAM_SUCCESS, "allowed"),
                        _ => (denial_code, "refused"),
                    };
                    let result = sandbox.start_login("alice", option).run_hook(hook);
                    assert_eq!(result.code, code, "{reason} {option} {hook:?}");
                    result.assert_logged(code, &format!(" outcome={outcome} reason={log_name} "));
                }
            }
        }
    });
}

#[test]
fn invalid_option_is_logged_and_admits_nobody() {
    run_in_sandbox(|sandbox| {
        sandbox.start_refusing_helper(Reason::NoJob);
        let result = sandbox.start_login("alice", "action_no_jobs=allow").run_hook(Hook::Account);
        result.assert_logged(PAM_PERM_DENIED, "reason=no-job");
        let line = r#"option "action_no_jobs=allow" must be one of deny, ignore"#;
        assert_eq!(result.log[0], (libc::LOG_ERR, line.into()));
    });
}

#[test]
fn user_sees_the_advice_unless_the_refusal_is_ignored_or_silent() {
    run_in_sandbox(|sandbox| {
        sandbox.start_refusing_helper(Reason::ScanFailed);
        let get_messages = |action, hook| {
            let option = format!("action_generic_failure={action}");
            sandbox.start_login("alice", &option).run_hook(hook).messages
        };
        let host = nix::unistd::gethostname().unwrap();
        let error = format!("Login to {} refused: {ADVICE}", host.display());
        assert_eq!(get_messages("deny", Hook::Account), [(PAM_ERROR_MSG, error)]);
        let warning = format!("This login is outside any job: {ADVICE}");
        assert_eq!(get_messages("allow", Hook::OpenSession), [(PAM_TEXT_INFO, warning)]);
        assert_eq!(get_messages("allow", Hook::Account), []);
        assert_eq!(get_messages("ignore", Hook::OpenSession), []);
        let mut login = sandbox.start_login("alice", "");
        login.set_silent();
        assert_eq!(login.run_hook(Hook::Account).messages, []);
    });
}

#[test]
fn unknown_user_is_refused_whatever_the_options() {
    run_in_sandbox(|sandbox| {
        sandbox.write_file(CONFIG, "exempt_users = ['missing']");
        let helper = sandbox.start_admitting_helper(|_| {});
        for (hook, denial_code) in DENIAL_CODES {
            for option in ACTION_OPTIONS {
                let result = sandbox.start_login("missing", option).run_hook(hook);
                result.assert_logged(denial_code, r#"reason=unknown-user cause="no passwd entry""#);
            }
        }
        assert!(helper.take_requests().is_empty());
    });
}

/// Both hooks refuse with `reason=no-helper`, and log `cause` as an error.
#[track_caller]
fn assert_no_helper(sandbox: &Sandbox, cause: &str) {
    for (hook, denial_code) in DENIAL_CODES {
        let result = sandbox.start_login("alice", "action_no_jobs=ignore").run_hook(hook);
        result.assert_logged(denial_code, "outcome=refused reason=no-helper cause=");
        result.assert_logged(denial_code, cause);
        assert_eq!(result.log[0].0, libc::LOG_ERR);
    }
}

#[test]
fn missing_or_stale_socket_refuses_the_login() {
    run_in_sandbox(|sandbox| {
        assert_no_helper(sandbox, "No such file or directory");
        std::fs::create_dir("/run/nrao-job").unwrap();
        drop(UnixListener::bind(LOGIN_SOCKET).unwrap());
        assert_no_helper(sandbox, "Connection refused");
    });
}

#[test]
fn hanging_helper_refuses_the_login() {
    run_in_sandbox(|sandbox| {
        sandbox.write_file(CONFIG, "timeout_seconds = 1");
        // Returns when the module closes the connection.
        sandbox.start_raw_helper(|_, stream| assert_eq!(stream.read(&mut [0]).unwrap(), 0));
        assert_no_helper(sandbox, "timed out");
    });
}

#[test]
fn malformed_response_refuses_the_login() {
    run_in_sandbox(|sandbox| {
        let encode = |length: u32, body: &str| [&length.to_be_bytes(), body.as_bytes()].concat();
        for (bytes, cause) in [
            (Vec::new(), "closed early"),
            (vec![0, 0], "closed early"),
            (encode(100, r#"{"admitted":"#), "closed early"),
            (encode(0, ""), "EOF while parsing"),
            (encode(7, "garbage"), "expected value"),
            (encode(15, r#"{"admitted":{}}"#), "missing field"),
            (encode(MAX_RESPONSE_BYTES + 1, ""), "over the limit"),
            (encode(u32::MAX, ""), "over the limit"),
        ] {
            sandbox.start_raw_helper(move |_, stream| stream.write_all(&bytes).unwrap());
            assert_no_helper(sandbox, cause);
        }
    });
}

#[test]
fn response_for_the_other_hook_refuses_the_login() {
    run_in_sandbox(|sandbox| {
        sandbox.start_raw_helper(|is_attach, stream| {
            let setup = create_session_setup();
            let response = if is_attach {
                Response::Admitted(setup.selection)
            } else {
                Response::Attached(setup)
            };
            response.send(stream).unwrap();
        });
        assert_no_helper(sandbox, "does not match the request");
    });
}
