//! Users from sssd, whose Kerberos tickets are in `/tmp`.

use lab::JobRequest;

use crate::context::TestContext;
use crate::job_environment::configure_namespace_plugin;
use crate::{Scenario, scenarios};

pub const ALL: &[Scenario] = scenarios![sssd_user_keeps_their_tickets_under_a_private_tmp];

/// Renews the ticket, and prints the cache's file name.
const USE_TICKET: &str =
    "set -e; test -e /tmp/from-job; klist -s; echo lab-password | kinit >/dev/null
                          klist -s; basename $KRB5CCNAME";

fn sssd_user_keeps_their_tickets_under_a_private_tmp(context: &TestContext) {
    context.run_as_root("/opt/guest/start-sssd.sh remote; ! grep remote /etc/passwd");
    configure_namespace_plugin(context, "JobContainerType=job_container/tmpfs", false);
    let request = JobRequest { script: "touch /tmp/from-job", ..JobRequest::default() };
    let job = context.scheduler.start_job(context, "remote", &request);
    context.assert_login_in_job(&job);
    context.wait_until("systemctl is-active nrao-job-hold-session-54321");

    // pam_sss gets a ticket for the password. rpc.gssd would find it in the node's /tmp.
    let name = context.run_ssh_with_method("remote", "password", USE_TICKET).assert_success();
    context.run_as_root(&format!("klist -s /tmp/{name}"));

    // No module sets KRB5CCNAME for a login with a public key.
    let default_cache = "/tmp/krb5cc_54321";
    context.run_as_root(&format!("cp /tmp/{name} {default_cache}"));
    assert_eq!(context.run_ssh_as("remote", "echo $KRB5CCNAME").assert_success(), "");
    context.run_as_root(&format!("chown remote {default_cache}"));
    assert_eq!(context.run_ssh_as("remote", USE_TICKET).assert_success(), "krb5cc_54321");

    // sshd stores a delegated ticket, and deletes it at logout.
    let delegate = format!(
        "export KRB5CCNAME=FILE:$HOME/ticket; kinit -f >/dev/null <<<lab-password
         ssh -K -o StrictHostKeyChecking=no -o PreferredAuthentications=gssapi-with-mic node '{USE_TICKET}'"
    );
    let delegated = context.try_as_user("remote", &delegate).assert_success();
    assert!(delegated.starts_with("krb5cc_54321_") && delegated != name, "{delegated}");
    context.wait_until(&format!("test ! -e /tmp/{delegated}"));

    context.cancel_job(&job);
    context.wait_until("test ! -e /run/user/54321");
}
