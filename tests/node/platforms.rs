//! RHEL features that the default guests lack: SELinux and RPM.

use std::io::{BufRead, BufReader};
use std::net::TcpStream;

use lab::helper::HELPER_PID;
use lab::{BackgroundProcess, JobRequest};
use serde_json::Value;

use crate::context::{SSHD_STACK, TestContext};
use crate::doctor::{assert_healthy, list_findings};
use crate::job_environment::configure_namespace_plugin;
use crate::user_manager::wait_for_migration;
use crate::{Scenario, scenarios};

pub const SELINUX: &[Scenario] = scenarios![main_path_works_with_selinux_enforcing];
pub const SELINUX_PAM_SERVICES: &[Scenario] =
    scenarios![su_cron_and_tmux_work_with_selinux_enforcing];
pub const SELINUX_SSHD_DOMAINS: &[Scenario] = scenarios![
    doctor_checks_the_access_of_each_sshd_domain,
    each_sshd_domain_can_forward_to_a_desktop
];
pub const RPM: &[Scenario] = scenarios![rpm_installs_upgrades_and_uninstalls];

fn main_path_works_with_selinux_enforcing(context: &TestContext) {
    let TestContext { user, uid, runtime_dir, .. } = context;
    context.schedule_display_cleanup();
    if context.scheduler.name() == "Slurm" {
        configure_namespace_plugin(context, "JobContainerType=job_container/tmpfs", false);
    }
    context.write_config("reap_folders = ['/var/tmp']\nsource_timeout_seconds = 2");
    context.run_as_root("setsebool nrao_job_reaps on");
    let since = enforce_policy(context);
    context.run_as_root(&format!(
        "systemctl stop 'nrao-session-helper*'; systemctl start nrao-session-helper
         grep -a nrao_job_t /proc/{HELPER_PID}/attr/current"
    ));
    assert_healthy(context);
    context.assert_refused("no running job");

    let first = context.start_job_with(&JobRequest { gpus: 1, ..JobRequest::default() });
    context.assert_login_in_job(&first);
    let job = context.start_job();
    let login_script =
        "touch {$XDG_RUNTIME_DIR,/tmp,/var/tmp}/marker; vncserver :1 -xstartup /bin/sleep -- 999
                systemd-run --user --scope sleep 1001 &>/dev/null & nrao-job list | grep ' :1$'";
    context.run_ssh(login_script).assert_success();
    context.assert_process_in_job(&job, &wait_for_migration(context, "sleep 1001"));
    // A stopped keep-alive unit is restarted.
    context.run_as_root(&format!("systemctl stop nrao-job-hold-directory-{uid}"));
    context.wait_until(&format!("systemctl is-active nrao-job-hold-directory-{uid}"));
    context
        .run_as_root(&format!("sleep 20; ls {runtime_dir}/marker; pgrep -u {user} -x Xtigervnc"));
    context.run_as_root(&format!("ls /proc/{}/root/tmp/marker", job.task_pid));
    context.cancel_job(&first);
    context.cancel_job(&job);
    context.wait_for_cleanup();
    context.wait_until("test ! -e /var/tmp/marker");
    assert_no_denials(context, &since);
}

fn su_cron_and_tmux_work_with_selinux_enforcing(context: &TestContext) {
    let TestContext { user, runtime_dir, .. } = context;
    let since = enforce_policy(context);
    let job = context.start_job();
    let directory = context.run_ssh("test -O $TMUX_TMPDIR/ && echo $TMUX_TMPDIR").assert_success();
    assert!(directory.starts_with(runtime_dir), "{directory}");
    // cron runs the @reboot entries when it starts without the second file.
    let entry = format!("@reboot {user} exec sleep 4747");
    context.run_with_undo(
        &format!("echo '{entry}' >/etc/cron.d/lab; restorecon /etc/cron.d/lab; rm /run/crond.reboot; systemctl restart cron"),
        "rm /etc/cron.d/lab",
    );
    context.assert_process_in_job(&job, &context.wait_until("pgrep -xf 'sleep 4747'"));
    // Debian's policy denies logind the pidfd of any su, which costs it its D-Bus connection.
    context.run_with_undo("true", "systemctl restart systemd-logind");
    context.assert_in_job(
        &job,
        &context.run_ssh("su $USER -c 'cat /proc/self/cgroup' <<<lab-password").assert_success(),
    );
    assert_no_denials(context, &since);
}

/// RHEL 10's domain, with no permission but those from the product's policy.
fn define_sshd_session_domain(context: &TestContext) {
    let domain = "(type sshd_session_t) (roletype system_r sshd_session_t)";
    context
        .run_as_root(&format!("echo '{domain}' >/run/session.cil; semodule -i /run/session.cil"));
}

fn each_sshd_domain_can_forward_to_a_desktop(context: &TestContext) {
    let user = &context.user;
    define_sshd_session_domain(context);
    context.schedule_display_cleanup();
    context.write_config("desktop_command = ['sleep', '999']");
    let since = enforce_policy(context);
    context.start_job();
    let desktop = context.run_ssh("nrao-job vnc --json").assert_success();
    let desktop: Value = serde_json::from_str(&desktop).expect("JSON");
    let socket = desktop["socket"].as_str().expect("a path");
    let port = lab::find_free_port();
    let mut ssh = context.build_ssh_command(user, &format!("-L 127.0.0.1:{port}:{socket}"));
    let _tunnel = BackgroundProcess::start(ssh.arg("echo open; exec cat"));
    let stream = BufReader::new(TcpStream::connect(("127.0.0.1", port)).expect("the tunnel"));
    assert_eq!(stream.lines().next().and_then(Result::ok).as_deref(), Some("RFB 003.008"));
    let query = format!("xdpyinfo -display :{}", desktop["display"]);
    context.run_ssh(&format!("XAUTHORITY=$(dirname {socket})/Xauthority {query}")).assert_success();
    context.try_as_user("alice", &query).assert_fails_with("unable to open");
    assert_no_denials(context, &since);

    // Debian's sshd never enters the domain, so the kernel is asked for its decisions.
    let compute = "compute_av system_u:system_r:sshd_session_t:s0";
    context.run_as_root(&format!(
        "{compute} $(stat -c %C {socket}) sock_file | grep -w write
         {compute} $(stat -c %C $(dirname {socket})) dir | grep -w search
         {compute} $(ps -o label= -p $(pgrep -u {user} -x Xtigervnc)) unix_stream_socket | grep -w connectto"
    ));
}

fn doctor_checks_the_access_of_each_sshd_domain(context: &TestContext) {
    define_sshd_session_domain(context);
    assert_healthy(context);
    let socket = "/run/nrao-job/login.sock";
    context.run_with_undo(&format!("chcon -t var_log_t {socket}"), &format!("restorecon {socket}"));
    assert_eq!(list_findings(context).1, ["warning selinux"]);
    let report = context.try_as_root("nrao-job doctor").stdout;
    assert!(report.contains("sshd_session_t:s0 has no sock_file write permission"), "{report}");
}

/// Returns the current time, as an argument for journalctl.
fn enforce_policy(context: &TestContext) -> String {
    let prepare = "restorecon -R /home /etc/slurm; sysctl -q kernel.printk_ratelimit=0";
    context.run_with_undo(&format!("{prepare}; setenforce 1; date +@%s"), "setenforce 0")
}

fn assert_no_denials(context: &TestContext, since: &str) {
    let denials = "grep -E 'avc: *denied|Permission denied' | grep nrao || true";
    assert_eq!(context.run_as_root(&format!("journalctl -o cat --since {since} | {denials}")), "");
}

fn rpm_installs_upgrades_and_uninstalls(context: &TestContext) {
    // Debian's libpam does not search RHEL's module directory.
    let symlink = "/usr/lib/x86_64-linux-gnu/security/pam_nrao_job.so";
    let rpm = "rpm --nodeps";
    context.run_with_undo(
        &format!("dpkg --purge pam-nrao-job; {rpm} -i /opt/*.rpm; ln -s /usr/lib64/security/pam_nrao_job.so {symlink}"),
        &format!("{rpm} -e pam-nrao-job; rm -f {symlink}; dpkg -i /opt/*.deb"),
    );
    context.run_as_root(&format!(
        "! grep nrao {SSHD_STACK} && semodule -l | grep -x nrao_job && nrao-job enable"
    ));
    let job = context.start_job();
    let (mut login, pid) = context.open_login();
    context.run_as_root(&format!("{rpm} -U --replacepkgs /opt/*.rpm"));
    context.assert_login_in_job(&job);
    context.assert_process_in_job(&job, &pid);
    context.run_as_root(&format!("{rpm} -e pam-nrao-job; ! grep nrao {SSHD_STACK}"));
    context.assert_unconfined("alice");
    assert!(login.is_running());
}
