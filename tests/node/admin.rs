//! The package and `nrao-job`.

use lab::JobRequest;
use lab::helper::HELPER_PID;
use serde_json::{Value, json};

use crate::context::{CONFIG_PATH, SSHD_STACK, TestContext};
use crate::package::purge_package;
use crate::{Scenario, scenarios};

pub const ALL: &[Scenario] = scenarios![
    install_and_enable_cover_running_jobs,
    enable_refuses_to_lock_out_its_caller,
    disable_admits_everyone_and_keeps_keep_alive_units,
    list_shows_root_all_jobs_and_users_their_own,
    explain_reports_the_job_selection,
    dry_run_and_audit_change_no_login,
    enable_rejects_unsafe_stacks_and_nodes_without_a_scheduler,
    rhel_style_stacks_work,
];

fn install_and_enable_cover_running_jobs(context: &TestContext) {
    purge_package(context);
    let original = context.run_as_root("cat /etc/pam.d/sshd");
    assert!(!original.contains("nrao"), "{original}");
    let job = context.start_job();

    context.install_package();
    assert_eq!(context.run_as_root("cat /etc/pam.d/sshd"), original);
    context.run_ssh_as("alice", "true").assert_success();
    context.try_as_root("nrao-job list").assert_fails_with("nrao-job enable");

    assert!(context.run_as_root("nrao-job enable").ends_with("Jobs found: 1."));
    context.wait_until(&format!("mountpoint {}", context.runtime_dir));
    context.assert_login_in_job(&job);
    context.run_ssh_as("alice", "true").assert_fails_with("no running job");

    let enabled = context.run_as_root("cat /etc/pam.d/sshd");
    assert_eq!(context.run_as_root("nrao-job enable >/dev/null; cat /etc/pam.d/sshd"), enabled);
    assert_eq!(context.run_as_root("nrao-job disable >/dev/null; cat /etc/pam.d/sshd"), original);
    assert_eq!(context.run_as_root("cat /var/lib/nrao-job/sshd.before-disable"), enabled);
}

fn enable_refuses_to_lock_out_its_caller(context: &TestContext) {
    let admin = &context.user;
    let sudoers = format!("echo '{admin} ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/admin");
    context.run_with_undo(&format!("{sudoers}; nrao-job disable"), "rm /etc/sudoers.d/admin");
    context.run_ssh("nrao-job enable").assert_fails_with("only root");

    let fix = format!("exempt_users = [\"{admin}\"]");
    context.run_ssh("sudo nrao-job enable").assert_fails_with(&fix);
    context.run_ssh("sudo su - -c 'nrao-job enable'").assert_fails_with(CONFIG_PATH);
    context.run_as_root("! grep nrao /etc/pam.d/sshd");

    context.write_config(&fix);
    context.run_ssh("sudo nrao-job enable").assert_success();
    context.run_ssh("grep pam_nrao_job.so /etc/pam.d/sshd").assert_success();
}

fn disable_admits_everyone_and_keeps_keep_alive_units(context: &TestContext) {
    let job = context.start_job();
    context.run_ssh("touch $XDG_RUNTIME_DIR/marker").assert_success();
    context.run_with_undo("nrao-job disable", "true");
    context.run_ssh_as("alice", "true").assert_success();
    context.run_as_root(&format!("sleep 20; test -e {}/marker", context.runtime_dir));

    context.cancel_job(&job);
    context.wait_for_cleanup();
    context.wait_until("! systemctl is-active 'nrao-session-helper*' | grep -x active");
}

fn list_shows_root_all_jobs_and_users_their_own(context: &TestContext) {
    let job = context.start_job();
    let other = context.add_user();
    let other_job = context.scheduler.start_job(
        context,
        &other,
        &JobRequest { memory_mb: 1024, ..JobRequest::default() },
    );
    context.run_as_root(&format!("kill -KILL {HELPER_PID}"));
    context.wait_until("systemctl is-active nrao-session-helper");

    context.schedule_display_cleanup();
    let list = "vncserver :3 -xstartup /bin/sleep -- 999 >&2; nrao-job list --json";
    let mut output: Value =
        serde_json::from_str(&context.run_ssh(list).assert_success()).expect("JSON");
    output[0]["idle_seconds"].take();
    let used_bytes = output[0]["memory_used_bytes"].take().as_u64().expect("a size");
    assert!(
        (1 << 20..300 << 20).contains(&used_bytes) && output[0]["cpu_seconds"].take().is_u64(),
        "{used_bytes}"
    );
    let expected = json!([{
        "scheduler": "slurm", "job": job.id, "user": context.user, "state": "running",
        "uid": context.uid.parse::<u32>().expect("a uid"), "cpus": 1, "memory_bytes": 300 << 20,
        "pinned": false, "reservation": false, "idle_seconds": null, "logins": 1, "desktops": [3], "memory_used_bytes": null, "cpu_seconds": null,
    }]);
    assert_eq!(output, expected);

    let format_row_check =
        |start: String, end: &str| format!("grep -E '^slurm {start} [0-9]+ MB .* {end}$' <<<$rows");
    context.wait_until(&format!(
        "IFS=; rows=$(nrao-job list | tr -s ' '); {}; {}",
        format_row_check(format!("{} {} running 1 300 MB", job.id, job.user), "0 :3"),
        format_row_check(format!("{} {other} running 1 1 GB", other_job.id), "0 -"),
    ));
}

fn explain_reports_the_job_selection(context: &TestContext) {
    let user = &context.user;
    let assert_explanation = |expected: &str| {
        let text = context.run_as_root(&format!("nrao-job explain {user}"));
        assert!(text.contains(expected), "{text}");
    };
    assert_explanation("would be refused (no-job): you have no running job");
    let first = context.start_job();
    assert_explanation(&format!("would go to Slurm job {}, their only job", first.id));
    let second = context.start_job();
    assert_explanation(&format!("job {}, the newest", second.id));
    context.run_as_root(&format!("test ! -e /run/nrao-job/users/{}.fenced", context.uid));

    let output = format!("nrao-job use {} >&2; nrao-job explain --json", first.id);
    let output: Value =
        serde_json::from_str(&context.try_as_user(user, &output).assert_success()).expect("JSON");
    assert_eq!(
        (&output["job"], &output["reason"]),
        (&json!(format!("slurm:{}", first.id)), &json!("pinned"))
    );
    context
        .try_as_user("alice", &format!("nrao-job explain {user}"))
        .assert_fails_with("only root");
    context.write_config(&format!("exempt_users = ['{user}']"));
    assert_explanation("are exempt");
}

fn dry_run_and_audit_change_no_login(context: &TestContext) {
    let original =
        context.run_with_undo(&format!("nrao-job disable >&2; cat {SSHD_STACK}"), "true");
    let diff = context.run_as_root("nrao-job enable --dry-run disable_x11=1");
    for line in ["+session required pam_nrao_job.so disable_x11=1", "+RemoveIPC=no"] {
        assert!(diff.lines().any(|added| added == line), "{diff}");
    }
    assert_eq!(
        context.run_as_root(&format!("! ls /etc/systemd/logind.conf.d/*nrao* && cat {SSHD_STACK}")),
        original
    );

    context.run_as_root("nrao-job enable --audit");
    assert_eq!(context.run_as_root("cat /var/lib/nrao-job/sshd.backup"), original);
    context.assert_unconfined(&context.user);
    let job = context.start_job();
    context.assert_unconfined(&context.user);
    let lines = context.wait_for_pam_log(2);
    assert!(lines[0].contains("outcome=refused reason=no-job"), "{lines:#?}");
    assert!(
        lines[1].contains("outcome=admitted") && lines[1].ends_with("mode=audit"),
        "{lines:#?}"
    );
    let list_markers = format!("ls /run/nrao-job/users/{}.*", context.uid);
    context.run_as_root(&format!("! {list_markers} && ! ls /etc/systemd/logind.conf.d/*nrao*"));

    context.run_as_root("nrao-job enable");
    context.wait_until(&list_markers);
    context.assert_login_in_job(&job);
}

fn enable_rejects_unsafe_stacks_and_nodes_without_a_scheduler(context: &TestContext) {
    context.run_with_undo("systemctl stop slurmd", "systemctl start slurmd");
    context.try_as_root("nrao-job enable").assert_fails_with("neither slurmd nor condor_startd");

    let add_other_service = "echo 'account required pam_nrao_job.so service=*' >/etc/pam.d/lab";
    context.run_with_undo(
        &format!("{add_other_service}; nrao-job disable; ! grep -r pam_nrao_job.so /etc/pam.d"),
        "rm /etc/pam.d/lab",
    );
    let old_rules =
        "account sufficient pam_succeed_if.so user = alice\\naccount required pam_slurm_adopt.so";
    context.edit_file(
        SSHD_STACK,
        &format!("sed -i '1i {old_rules}' $file; nrao-job enable --audit --force"),
    );
    context.run_as_root("systemctl start slurmd");
    context.try_as_root("nrao-job enable").assert_fails_with("a list lets alice past");
    context.run_as_root(&format!("nrao-job disable; sed -i 1,2d {SSHD_STACK}"));

    context.edit_file(SSHD_STACK, "sed -i '1i # Generated by authselect' $file");
    context
        .try_as_root("nrao-job enable --force")
        .assert_fails_with("authselect owns /etc/pam.d/sshd");
    context.edit_file(SSHD_STACK, "sed -i '1d; $a session sufficient pam_permit.so' $file");
    context.try_as_root("nrao-job enable --force").assert_fails_with("can skip the module");
    context.run_as_root(&format!("! grep nrao {SSHD_STACK}"));
}

fn rhel_style_stacks_work(context: &TestContext) {
    let job = context.start_job();
    for release in ["rhel8", "rhel9"] {
        context.install_pam_files(release);
        context
            .run_as_root(&format!("sed -i /nrao/d {SSHD_STACK}; nrao-job enable; nrao-job doctor"));
        context.assert_login_in_job(&job);
        context.assert_unconfined("root");
        let refused = context.run_ssh_as("alice", "true");
        assert!(
            refused.exit_code == Some(255) && refused.stderr.contains("no running job"),
            "{refused:#?}"
        );
    }
}
