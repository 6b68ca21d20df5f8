//! su, sudo, runuser, cron and at: none of them leads out of a job.

use lab::{JobRequest, Node};

use crate::context::{ConfinementReport, REPORT_SCRIPT, SSHD_STACK, TestContext};
use crate::doctor::list_findings;
use crate::{Scenario, scenarios};

pub const SU: &[Scenario] = scenarios![su_sudo_and_runuser_stay_in_the_job];
pub const CRON: &[Scenario] = scenarios![cron_and_at_run_in_the_job_or_are_skipped];
/// These do not depend on the scheduler.
pub const ADMINISTRATION: &[Scenario] =
    scenarios![upgrade_adds_su_and_cron_rules_and_doctor_reports_missing_ones];

const SHOW_CGROUPS: &str = "cat /proc/self/cgroup";

fn su_sudo_and_runuser_stay_in_the_job(context: &TestContext) {
    let TestContext { user, uid, .. } = context;
    let project = context.add_user();
    let sudoers = format!("echo '{user} ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/lab");
    context.run_with_undo(&sudoers, "rm /etc/sudoers.d/lab");
    // As on RHEL, where plain sudo runs pam_systemd too.
    context.edit_file("/etc/pam.d/sudo", "sed -i s/-noninteractive// $file");

    // On cgroup v1, HTCondor 23.9 attaches the job's process only after it has started.
    let script = format!(
        "sleep 3; (cd ~{user}; until [ -e go ]; do sleep 1; done
          su {user} -c {REPORT_SCRIPT} <<<lab-password >draft; mv draft su-report) &"
    );
    let job = context.start_job_with(&JobRequest { script: &script, ..JobRequest::default() });
    context.stop_helper();
    context.run_as_root(&format!("touch ~{user}/go"));
    let report = ConfinementReport::parse(&context.wait_until(&format!("cat ~{user}/su-report")));
    context.assert_in_job(&job, report.get("cgroups"));
    assert_eq!(report.get("gpus"), "");
    context.run_as_root(&format!(
        "! systemctl is-active user@{uid} && systemctl start nrao-session-helper"
    ));
    context.wait_until("nrao-job list | grep running");

    let commands = [
        format!("sudo -iu {project} {SHOW_CGROUPS}"),
        format!("sudo -u {project} {SHOW_CGROUPS}"),
        format!("sudo runuser -l {project} -c '{SHOW_CGROUPS}'"),
        format!("su -l {project} -c '{SHOW_CGROUPS}' <<<lab-password"),
        format!("systemd-run --user -qP sudo -iu {project} {SHOW_CGROUPS}"),
        format!("su -l {user} -c 'echo $XDG_RUNTIME_DIR' <<<lab-password"),
    ];
    let output =
        context.run_ssh(&format!("set -e; {}", commands.join("; echo ===; "))).assert_success();
    let outputs: Vec<_> = output.split("===").map(str::trim).collect();
    outputs[..4].iter().for_each(|cgroups| context.assert_in_job(&job, cgroups));
    assert!(outputs[4].contains(&format!("user@{uid}.service")), "{}", outputs[4]);
    assert_eq!(outputs[5], context.runtime_dir);
    context.run_as_root(&format!("! systemctl is-active user@$(id -u {project})"));

    let outside_any_job = format!("systemd-run -qP su {project} -c '{SHOW_CGROUPS}'");
    assert!(context.run_as_root(&outside_any_job).contains("/session-"));
    let module = context.run_as_root("ls /usr/lib/*/security/pam_nrao_job.so");
    context.run_with_undo(&format!("mv {module} /root/"), &format!("mv /root/*.so {module}"));
    context.try_as_user(user, "sudo true; su $USER -c true <<<lab-password").assert_success();
}

fn cron_and_at_run_in_the_job_or_are_skipped(context: &TestContext) {
    let (owner, jobless_user, exempt) = (&context.user, context.add_user(), context.add_user());
    let job = context.start_job_with(&JobRequest { gpus: 1, ..JobRequest::default() });
    let write_report =
        |name: &str| format!("{REPORT_SCRIPT} >/run/reports/$LOGNAME-{name}; sleep 4545");
    context.write_config(&format!("exempt_users = ['{exempt}']\ntimeout_seconds = 30"));
    let install = format!(
        "nrao-job disable; mkdir -m 1777 /run/reports
         for user in root daemon {owner} {jobless_user} {exempt}; do
             echo '@reboot {}' | crontab -u $user -
         done",
        write_report("cron")
    );
    let undo = "rm -r /run/reports /var/spool/cron/{crontabs,atjobs}/*; pkill -xf 'sleep 4545'";
    context.run_with_undo(&install, undo);

    // As on RHEL, where cron runs pam_systemd.
    context.edit_file("/etc/pam.d/cron", "sed -i s/-noninteractive// $file");

    let refused = context.try_as_root("nrao-job enable --force");
    refused.assert_fails_with("--confine-crontabs");
    let listed: Vec<_> =
        refused.stderr.lines().filter(|line| line.contains("/crontabs/")).collect();
    let mut expected =
        [owner, &jobless_user].map(|name| format!("    {name}: /var/spool/cron/crontabs/{name}"));
    expected.sort();
    assert_eq!(listed, expected);
    context.run_as_root("! grep -r pam_nrao_job /etc/pam.d/ && nrao-job enable --confine-crontabs && nrao-job enable");

    // cron runs the @reboot entries when it starts without this file.
    context.run_as_root("rm /run/crond.reboot; systemctl restart cron");
    for user in [owner, &jobless_user] {
        context
            .try_as_user(
                user,
                &format!("crontab -l; at now <<<{}", Node::quote_shell(&write_report("at"))),
            )
            .assert_success();
    }
    let read_report = |name: &str| {
        let path = format!("/run/reports/{name}");
        ConfinementReport::parse(&context.wait_until(&format!("grep -q ^PATH= {path}; cat {path}")))
    };
    for service in ["cron", "at"] {
        let report = read_report(&format!("{owner}-{service}"));
        context.assert_in_job(&job, report.get("cgroups"));
        assert_eq!((report.get("cpus").len(), report.get("gpus").len()), (1, "/dev/nvidia0".len()));
        // atd restores the environment that the job was queued with.
        assert!(service == "at" || report.get("XDG_RUNTIME_DIR") == context.runtime_dir);
        let refusal =
            format!(r#"pam_nrao_job.{service}d?:session.: user="{jobless_user}".* reason=no-job"#);
        context.wait_until(&format!("journalctl -o cat SYSLOG_FACILITY=10 | grep -E '{refusal}'"));
    }
    for unaffected in ["root", "daemon", &exempt] {
        let report = read_report(&format!("{unaffected}-cron"));
        assert!(report.get("cgroups").contains("/session-"), "{}", report.get("cgroups"));
    }
    // cronie, unlike Debian's cron, names a terminal.
    let as_cronie = format!("pamtester -v -I tty=cron cron {owner} open_session");
    context.edit_file("/etc/pam.d/cron", &format!("echo 'session optional pam_exec.so log=/run/reports/cronie /bin/{SHOW_CGROUPS}' >>$file"));
    context.run_as_root(&format!("systemd-run -qP {as_cronie}"));
    context.assert_in_job(&job, &context.run_as_root("cat /run/reports/cronie"));

    context.cancel_job(&job);
    context.wait_until(&format!(
        "! pgrep -u {owner},{jobless_user} && ! ls /run/reports/{jobless_user}-*"
    ));
}

fn upgrade_adds_su_and_cron_rules_and_doctor_reports_missing_ones(context: &TestContext) {
    let user = &context.user;
    let enabled = context.run_as_root("cat /etc/pam.d/*");
    let root_bypass_rule = "[success=1 default=ignore] pam_succeed_if.so quiet uid eq 0";
    let [account, session] = ["account", "session"].map(|rule_type| {
        format!("{rule_type} {root_bypass_rule}\\n{rule_type} required pam_nrao_job.so")
    });
    let write_format_1_stacks = format!(
        "sed -i /pam_nrao_job/d /etc/pam.d/{{sshd,su*,runuser*,cron,atd}}
         sed -i -e '1i {account}' -e '$a {session}' {SSHD_STACK}"
    );
    context.run_with_undo(&write_format_1_stacks, "true");
    let socket = "IO::Socket::UNIX->new(Local => q(/run/docker.sock), Listen => 1)";
    context.run_with_undo(
        &format!(
            "echo '@daily true' | crontab -u {user} -; cp /etc/pam.d/chsh /etc/pam.d/rsh
             perl -MIO::Socket::UNIX -e '{socket}'; chmod 666 /run/docker.sock
             systemd-run -q --uid {user} sleep 4646"
        ),
        &format!("crontab -ru {user}; rm /etc/pam.d/rsh /run/docker.sock; pkill -u {user}"),
    );
    let others = [
        "warning daemon-socket /run/docker.sock",
        "warning login-service /etc/pam.d/rsh",
        "warning process-without-job",
    ];
    let cron = ["warning cron /etc/pam.d/atd", "warning cron /etc/pam.d/cron"];
    // Debian 11 has no sudo-i.
    let su =
        context.run_as_root("ls /etc/pam.d/{runuser-l,su,su-l,sudo-i} | sed 's/^/warning su /'");
    let expected = [&cron[..], &others, &su.lines().collect::<Vec<_>>()].concat();
    let (exit_code, findings) = list_findings(context);
    assert_eq!((exit_code, findings.iter().map(String::as_str).collect()), (Some(3), expected));

    let upgrade = context.try_as_root("dpkg -i /opt/*.deb");
    assert!(upgrade.stderr.contains(&format!("{user}: /var/spool/cron/crontabs/")), "{upgrade:#?}");
    assert_eq!(list_findings(context).1, [&cron[..], &others].concat());
    let upgraded =
        format!("crontab -ru {user}; rm /etc/pam.d/rsh; nrao-job upgrade; cat /etc/pam.d/*");
    assert_eq!(context.run_as_root(&upgraded), enabled);
}
