//! `nrao-job doctor`.

use lab::BackgroundProcess;
use serde_json::Value;

use crate::context::{CONFIG_PATH, SSHD_STACK, TestContext};
use crate::{Scenario, scenarios};

pub const SLURM: &[Scenario] = scenarios![doctor_is_quiet_on_a_healthy_node_and_finds_each_fault];
pub const HTCONDOR: &[Scenario] =
    scenarios![doctor_checks_the_htcondor_config, doctor_ignores_condor_ssh_to_job_sessions];

#[track_caller]
pub fn assert_healthy(context: &TestContext) {
    let report = context.try_as_root("nrao-job doctor");
    assert!(
        report.is_success() && report.stdout.is_empty() && report.stderr.is_empty(),
        "{report:#?}"
    );
}

/// Returns doctor's exit code, and each finding as its JSON fields `severity check place`.
pub fn list_findings(context: &TestContext) -> (Option<i32>, Vec<String>) {
    let report = context.try_as_root("nrao-job doctor --json");
    let entries: Vec<Value> = serde_json::from_str(&report.stdout).expect("JSON");
    let summarize = |finding: &Value| {
        assert!(finding["fix"].as_str().is_some_and(|fix| !fix.is_empty()), "{finding}");
        let fields = ["severity", "check", "place"].map(|field| finding[field].as_str());
        fields.into_iter().flatten().collect::<Vec<_>>().join(" ")
    };
    let mut findings: Vec<_> = entries.iter().map(summarize).collect();
    findings.sort();
    (report.exit_code, findings)
}

fn doctor_is_quiet_on_a_healthy_node_and_finds_each_fault(context: &TestContext) {
    let user = &context.user;
    context.start_job();
    let (_attached, _) = context.open_login();
    assert_healthy(context);
    context.upload_directory(
        &lab::get_repository_root().join("packaging/examples").to_string_lossy(),
        "/opt/examples",
    );
    let health_check = "/opt/examples/health-check.sh";

    let conflicting_rule = "account optional pam_slurm_adopt.so service=none";
    context.edit_file(SSHD_STACK, &format!("sed -i '1i {conflicting_rule}' $file"));
    context.edit_file("/etc/slurm/cgroup.conf", "sed -i /RAMSpace/d $file");
    context.run_with_undo(
        &format!(
            "printf '# rules\\n* cpu users\\n' >/etc/cgrules.conf; loginctl enable-linger {user}"
        ),
        &format!("rm /etc/cgrules.conf; loginctl disable-linger {user}"),
    );
    context.write_config("\nexempt_user = []");
    let mut expected = vec![
        "warning cgrules /etc/cgrules.conf:2".to_owned(),
        "warning config".into(),
        "warning linger".into(),
        format!("warning pam-rival {SSHD_STACK}:1"),
        "warning scheduler /etc/slurm/cgroup.conf".into(),
    ];
    assert_eq!(list_findings(context), (Some(3), expected.clone()));
    context
        .try_as_root("nrao-job doctor")
        .assert_fails_with(&format!("{CONFIG_PATH}, line 2: unknown field"));
    context.run_as_root(&format!("{health_check}; sinfo -h -o %t | grep -x mix"));

    // The second pam_systemd is the one that opens the session.
    let line_count = context.run_as_root(&format!("wc -l <{SSHD_STACK}"));
    context.edit_file("/etc/pam.d/common-session", "sed -i /pam_systemd/d $file");
    context.edit_file(SSHD_STACK, "echo 'session optional pam_systemd.so' >>$file");
    let (_outside, _) =
        BackgroundProcess::start(context.build_ssh_command(user, "").arg("echo in; exec cat"));
    let sshd_drop_in = "/etc/ssh/sshd_config.d/0-doctor.conf";
    context
        .run_with_undo(&format!("echo 'UsePAM no' >{sshd_drop_in}"), &format!("rm {sshd_drop_in}"));
    expected.extend([
        format!("serious pam-order {SSHD_STACK}:{line_count}"),
        "serious sshd".into(),
        "warning login".into(),
    ]);
    expected.sort();
    assert_eq!(list_findings(context), (Some(4), expected));
    context.run_with_undo(health_check, "scontrol update nodename=node state=resume");
    context.run_as_root("sinfo -h -o '%t %E' | grep '^drng nrao-job: serious: '");
    let reason = "scontrol update nodename=node state=drain reason=fan";
    context.run_as_root(&format!("{reason}; {health_check}; sinfo -h -o %E | grep -x fan"));

    context.stop_helper();
    assert!(list_findings(context).1.contains(&"serious helper".into()));
}

fn doctor_checks_the_htcondor_config(context: &TestContext) {
    assert_healthy(context);
    let file = "/etc/condor/config.d/99-site";
    context.edit_file(file, "printf 'BASE_CGROUP =\\nCGROUP_MEMORY_LIMIT_POLICY = none\\n' >$file");
    assert_eq!(
        list_findings(context),
        (Some(4), vec!["serious scheduler".into(), "warning scheduler".into()])
    );
}

fn doctor_ignores_condor_ssh_to_job_sessions(context: &TestContext) {
    let (user, id) = (&context.user, context.start_job().id);
    context.run_with_undo("true", "pkill -f 'condor_ssh_to_jo[b]'");
    // It fails until the schedd has learned that the job runs.
    let session = format!("until condor_ssh_to_job {id} sleep 6464; do sleep 2; done");
    context.try_as_user(user, &format!("({session}) </dev/null &>/dev/null &")).assert_success();
    let is_open = format!("pgrep -u {user} -xf 'sleep 6464'");
    context.wait_until(&is_open);
    assert_healthy(context);
    context.run_as_root(&is_open);
}
