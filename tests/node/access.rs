//! Who can log in when the helper, the configuration or the module is broken.

use crate::context::{CONFIG_PATH, TestContext};
use crate::{Scenario, scenarios};

pub const ALL: &[Scenario] = scenarios![
    root_can_always_log_in,
    exempt_users_and_groups_need_no_helper,
    login_requests_from_users_are_rejected,
];

fn root_can_always_log_in(context: &TestContext) {
    let assert_root_login = || {
        assert!(
            context
                .run_ssh_as("root", "cat /proc/self/cgroup")
                .assert_success()
                .contains("session-")
        )
    };
    context.start_job();

    context.pause_helper();
    assert_root_login();
    context.assert_refused("is not answering");
    context.resume_helper();

    context.stop_helper();
    assert_root_login();
    context.assert_refused("is not answering");

    context.write_config("not toml");
    context.run_as_root("systemctl start nrao-session-helper");
    assert_root_login();

    let module = context.run_as_root("ls /usr/lib/*/security/pam_nrao_job.so");
    context.run_with_undo(
        &format!("rm {CONFIG_PATH}; mv {module} /root/"),
        &format!("mv /root/*.so {module}"),
    );
    assert_root_login();
    context.assert_sshd_logs("pam_open_session(): Module is unknown", || {
        drop(context.assert_no_shell())
    });
}

fn exempt_users_and_groups_need_no_helper(context: &TestContext) {
    let (exempt_user, group_member) = (context.add_user(), context.add_user());
    context.run_as_root(&format!("usermod -aG staff {group_member}"));
    context.write_config(&format!(
        "exempt_users = ['{exempt_user}']\nexempt_groups = ['nonesuch', 'staff']"
    ));

    context.scheduler.start_job(context, &exempt_user, &Default::default());
    assert!(
        context
            .run_ssh_as(&exempt_user, "cat /proc/self/cgroup")
            .assert_success()
            .contains("session-")
    );
    let list_keep_alive_units = format!(
        "systemctl list-units --all --no-legend \"nrao-job-hold-*-$(id -u {exempt_user}).*\""
    );
    assert_eq!(context.run_as_root(&list_keep_alive_units), "");

    context.stop_helper();
    context.run_ssh_as(&exempt_user, "true").assert_success();
    context.run_ssh_as(&group_member, "true").assert_success();
    context.assert_refused("is not answering");
}

fn login_requests_from_users_are_rejected(context: &TestContext) {
    context.start_job();
    let send_request = |socket: &str| {
        let request = format!(r#"{{"enter":{{"uid":{},"patience_ms":5000}}}}"#, context.uid);
        let client = r#"$s = IO::Socket::UNIX->new($ARGV[0]) or die "$!\n";
                        print $s pack("N/a*", $ARGV[1]); print <$s>"#;
        let script =
            format!("perl -MIO::Socket::UNIX -e '{client}' /run/nrao-job/{socket} '{request}'");
        context.try_as_user("alice", &script)
    };
    send_request("login.sock").assert_fails_with("Permission denied");
    assert!(send_request("query.sock").assert_success().contains(r#""reason":"not-root""#));
}
