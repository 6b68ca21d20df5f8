//! The format, priority and escaping of the module's log lines.

use libc::{LOG_DEBUG, LOG_ERR, LOG_INFO, LOG_NOTICE};
use nrao_protocol::ids::{JobId, SchedulerKind};
use nrao_protocol::message::Response;
use nrao_protocol::refusal::{Reason, Refusal};

use crate::libpam::{Hook, HookResult, PAM_RHOST};
use crate::sandbox::run_in_sandbox;

/// Asserts that there is one line: `fields`, followed by `time_ms` and a number.
#[track_caller]
fn assert_line(result: &HookResult, priority: i32, fields: &str) {
    let [(actual_priority, line)] = &result.log[..] else { panic!("{result:?}") };
    let (actual_fields, millis) = line.rsplit_once(" time_ms=").unwrap();
    assert_eq!((*actual_priority, actual_fields), (priority, fields));
    assert!(millis.parse::<f64>().is_ok(), "{line}");
}

#[test]
fn each_hook_logs_one_line() {
    run_in_sandbox(|sandbox| {
        let login = sandbox.start_login("alice", "");
        login.set_item(PAM_RHOST, c"login1");
        let add_prefix = |fields| format!(r#"user="alice" source="login1" {fields}"#);
        sandbox.start_refusing_helper(Reason::NoJob);
        let expected = add_prefix("job=none outcome=refused reason=no-job");
        assert_line(&login.run_hook(Hook::Account), LOG_NOTICE, &expected);
        sandbox.start_admitting_helper(|_| {});
        let expected = add_prefix("job=slurm:12 outcome=admitted");
        assert_line(&login.run_hook(Hook::Account), LOG_INFO, &expected);
        let expected = add_prefix("job=slurm:12 outcome=placed");
        assert_line(&login.run_hook(Hook::OpenSession), LOG_INFO, &expected);
    });
}

#[test]
fn user_and_source_are_escaped() {
    run_in_sandbox(|sandbox| {
        let login = sandbox.start_login("a\" outcome=placed\n%n%s", "");
        login.set_item(PAM_RHOST, c"\x1b[2J\xff\\");
        let expected = concat!(
            r#"user="a\" outcome=placed\n%n%s" source="\u{1b}[2J�\\" "#,
            r#"job=none outcome=refused reason=unknown-user cause="no passwd entry""#
        );
        assert_line(&login.run_hook(Hook::Account), LOG_ERR, expected);
    });
}

#[test]
fn cause_is_escaped_and_hidden_from_the_user() {
    run_in_sandbox(|sandbox| {
        sandbox.start_raw_helper(|_, stream| {
            let job = JobId::new(SchedulerKind::HtCondor, "7.0");
            let refusal = Refusal::from_attach_error(&job, "internal\"\n\0");
            Response::Refused(refusal).send(stream).unwrap();
        });
        let result = sandbox.start_login("alice", "").run_hook(Hook::OpenSession);
        let expected = concat!(
            r#"user="alice" source="" job=htcondor:7.0 "#,
            r#"outcome=refused reason=placement-failed cause="internal\"\n\0""#
        );
        assert_line(&result, LOG_ERR, expected);
        assert!(!result.messages[0].1.contains("internal"), "{result:?}");
    });
}

#[test]
fn log_level_option_filters_lines() {
    run_in_sandbox(|sandbox| {
        let get_log = |level| {
            let login = sandbox.start_login("alice", &format!("log_level={level}"));
            login.run_hook(Hook::OpenSession).log
        };
        let count_lines = || ["quiet", "error", "info", "debug"].map(|level| get_log(level).len());
        assert_eq!(count_lines(), [0, 1, 1, 1]);
        sandbox.start_refusing_helper(Reason::NoJob);
        assert_eq!(count_lines(), [0, 0, 1, 1]);
        sandbox.start_admitting_helper(|_| {});
        assert_eq!(count_lines(), [0, 0, 1, 2]);
        let expected = r#"basis=only-job variables=["SLURM_JOB_ID"] folders=[]"#;
        assert_eq!(get_log("debug")[1], (LOG_DEBUG, expected.into()));
    });
}
