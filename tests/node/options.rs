//! The options and stacks of pam_slurm_adopt.

use lab::JobRequest;

use crate::context::{SSHD_STACK, TestContext};
use crate::{Scenario, scenarios};

pub const ALL: &[Scenario] = scenarios![
    pam_slurm_adopt_options_keep_their_meanings,
    admins_are_admitted_by_pam_access_or_pam_listfile
];

pub const SUSPENDED_JOB: &[Scenario] = scenarios![action_unknown_does_not_count_a_suspended_job];

fn action_unknown_does_not_count_a_suspended_job(context: &TestContext) {
    let running = context.start_job();
    // The newer job, which a login would otherwise get.
    let id = context.start_job().id;
    context.run_with_undo(&format!("scontrol suspend {id}"), &format!("scontrol resume {id}"));
    context.wait_until("nrao-job list | grep suspended");
    for action in ["deny", "allow"] {
        context.set_pam_options(&format!("action_unknown={action}"));
        context.assert_login_in_job(&running);
    }
}

fn pam_slurm_adopt_options_keep_their_meanings(context: &TestContext) {
    let user = &context.user;
    context
        .try_as_root("nrao-job enable action_no_jobs=allow")
        .assert_fails_with("must be one of deny, ignore");
    context.edit_file(SSHD_STACK, "nrao-job enable action_no_jobs=ignore ignore_root=0");
    context.assert_unconfined(user);
    assert!(context.wait_for_pam_log(2)[1].contains("outcome=ignored reason=no-job"));
    context.set_pam_options("ignore_root=0 log_level=error colour=red");
    context.assert_unconfined("root");
    context.assert_refused("no running job");
    context.wait_until(r#"journalctl -o cat -n 50 | grep -F 'unknown option "colour=red"'"#);
    assert_eq!(context.wait_for_pam_log(2).len(), 2);

    let first = context.start_job();
    context.set_pam_options("nodename=other");
    context.assert_refused("no running job");
    context.set_pam_options("nodename=node action_unknown=deny");
    context.assert_login_in_job(&first);
    let second = context.start_job();
    context.assert_refused("you have several jobs here");
    context.set_pam_options("action_unknown=allow");
    context.assert_unconfined(user);
    context.cancel_job(&first);

    let stepds = format!("-f '^slurmstepd: .{}[.]'", second.id);
    context.write_config("timeout_seconds = 2");
    context.run_with_undo(&format!("pkill -STOP {stepds}"), &format!("pkill -CONT {stepds}"));
    context.set_pam_options("action_generic_failure=allow");
    context.assert_refused("could not be checked");
    context.set_pam_options("action_adopt_failure=allow");
    context.assert_unconfined(user);

    context.stop_helper();
    context.assert_refused("is not answering");
    for action in ["allow", "ignore"] {
        context.set_pam_options(&format!("action_generic_failure={action}"));
        context.assert_unconfined(user);
    }
}

/// The stacks are those of the migration page.
fn admins_are_admitted_by_pam_access_or_pam_listfile(context: &TestContext) {
    let (admin, user) = (&context.user, context.add_user());
    context.run_as_root(&format!(
        "printf '+:{admin}:ALL\\n-:ALL:ALL\\n' >/etc/security/admins.conf; echo {admin} >/etc/admins"
    ));
    let page = include_str!("../../docs/migration.md");
    let stacks: Vec<_> = page.split("```").filter(|block| block.contains("success=2")).collect();
    let [by_access, by_list, in_a_job_if_any] = stacks[..] else { panic!("{stacks:?}") };
    let install_stack = |lines: &str| {
        let script = format!(
            "rest=$(grep -vE 'nrao|pam_succeed_if|admins' $file); echo '{lines}' >/run/lines
             {{ grep ^account /run/lines; echo \"$rest\"; grep ^session /run/lines; }} >$file"
        );
        context.edit_file(SSHD_STACK, &script);
    };

    install_stack(in_a_job_if_any);
    context.run_as_root(&format!(
        "cp {SSHD_STACK} /run/arranged; nrao-job enable; cmp {SSHD_STACK} /run/arranged"
    ));
    context
        .try_as_root("nrao-job enable --audit")
        .assert_fails_with("would refuse the owners of jobs");
    context.run_as_root(&format!("nrao-job explain {admin} | grep 'lets it past the module'"));
    context.assert_unconfined(admin);
    context.assert_unconfined("root");
    context.run_ssh_as(&user, "true").assert_fails_with("no running job");
    context.assert_login_in_job(&context.start_job());

    let job = context.scheduler.start_job(context, &user, &JobRequest::default());
    context.assert_login_in_job(&job);
    for lines in [by_access, by_list] {
        install_stack(lines);
        context.assert_unconfined(admin);
        context.assert_login_in_job(&job);
        context.run_ssh_as("alice", "true").assert_fails_with("no running job");
    }
}
