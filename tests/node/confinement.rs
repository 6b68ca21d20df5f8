//! Admission and confinement of logins, under every scheduler.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpStream;

use lab::{BackgroundProcess, Job, JobRequest, run_command};

use crate::context::{ConfinementReport, REPORT_SCRIPT, SSHD_STACK, TestContext};
use crate::{Scenario, scenarios};

pub const ALL: &[Scenario] = scenarios![
    only_the_owner_is_admitted_and_each_decision_is_logged,
    every_login_method_is_confined,
    transfers_and_forwarding_are_confined,
    failed_attach_gives_no_shell,
    suspended_job_is_refused_until_it_resumes,
    job_that_ends_between_the_hooks_gives_no_shell,
];

const METHODS: [&str; 3] = ["publickey", "password", "keyboard-interactive"];

fn only_the_owner_is_admitted_and_each_decision_is_logged(context: &TestContext) {
    context.scheduler.start_job(context, &context.add_user(), &JobRequest::default());
    context.assert_refused(
        "Login to node refused: you have no running job here. Start one with sbatch",
    );
    let job = context.start_job();
    let result = context.run_ssh("true");
    assert_eq!(
        (result.exit_code, result.stdout.as_str(), result.stderr.as_str()),
        (Some(0), "", "")
    );

    let job = format!("{}:{}", context.scheduler.name().to_lowercase(), job.id);
    let expected = [
        ("account", "none", "refused reason=no-job"),
        ("account", &job, "admitted"),
        ("session", &job, "placed"),
    ];
    let lines = context.wait_for_pam_log(3);
    assert_eq!(lines.len(), 3, "{lines:#?}");
    for (line, (phase, job, outcome)) in lines.iter().zip(expected) {
        let identity = format!("user=\"{}\" source=\"10.0.2.2\"", context.user);
        let prefix =
            format!("pam_nrao_job(sshd:{phase}): {identity} job={job} outcome={outcome} time_ms=");
        assert!(line.strip_prefix(&prefix).is_some_and(|ms| ms.parse::<f64>().is_ok()), "{line}");
    }
}

#[track_caller]
fn assert_confined(context: &TestContext, job: &Job, output: &str) {
    let login = ConfinementReport::parse(output);
    let task_report = ConfinementReport::parse(
        &context.run_as_root(&format!("cat ~{}/task-report", context.user)),
    );
    context.assert_in_job(job, login.get("cgroups"));
    assert!(
        ["0", "1"].contains(&task_report.get("cpus")),
        "the job has CPUs {}",
        task_report.get("cpus")
    );
    assert_eq!(login.get("cpus"), task_report.get("cpus"));
    assert!(
        ["/dev/nvidia0", "/dev/nvidia1"].contains(&task_report.get("gpus")),
        "{}",
        task_report.get("gpus")
    );
    assert_eq!(login.get("gpus"), task_report.get("gpus"));
    assert_eq!(login.get("XDG_RUNTIME_DIR"), context.runtime_dir);
    assert_eq!(login.get("runtime_dir_owner"), context.user);
    assert_ne!(login.get("XDG_SESSION_ID"), "");
    assert_eq!(login.get("NRAO_JOB_WAITED_MS"), "");
    context.scheduler.assert_variables(context, job, &|name| login.get(name).into());
}

fn start_gpu_job(context: &TestContext) -> Job {
    let script = format!("{REPORT_SCRIPT} >~{}/task-report", context.user);
    context.start_job_with(&JobRequest { gpus: 1, script: &script, ..JobRequest::default() })
}

fn every_login_method_is_confined(context: &TestContext) {
    for method in METHODS {
        context
            .run_ssh_with_method(&context.user, method, "true")
            .assert_fails_with("no running job");
    }
    let job = start_gpu_job(context);
    for method in METHODS {
        assert_confined(
            context,
            &job,
            &context.run_ssh_with_method(&context.user, method, REPORT_SCRIPT).assert_success(),
        );
    }

    let terminal_output = context.run_interactive_shell(&format!("echo; {REPORT_SCRIPT}"));
    assert_confined(context, &job, &terminal_output);
    let name = format!("{} job {}", context.scheduler.name(), job.id);
    let banners: Vec<_> = terminal_output.lines().filter(|line| line.contains(&name)).collect();
    assert_eq!(banners, [format!("You are in {name}: 1 CPU, 300 MB of memory, 1 GPU.")]);

    let _ = fs::remove_file(context.directory.join("user.ctl"));
    let mut master = context.build_ssh_command(&context.user, "-M -S user.ctl");
    let (_master, pid) = BackgroundProcess::start(master.arg("echo $$; exec cat"));
    // With no way to authenticate, this can only go through the open connection.
    let mut shared =
        context.build_ssh_command(&context.user, "-S user.ctl -o PreferredAuthentications=none");
    assert_confined(context, &job, &run_command(shared.arg(REPORT_SCRIPT)).assert_success());
    context.scheduler.assert_accounted(context, &job, &pid);
}

fn transfers_and_forwarding_are_confined(context: &TestContext) {
    let job = start_gpu_job(context);
    let user = &context.user;
    // bash reads .bashrc before any command from sshd, including the scp, sftp and rsync servers.
    context
        .try_as_user(
            user,
            &format!("echo '{REPORT_SCRIPT} >~/server-report' >.bashrc; seq 9999 >data"),
        )
        .assert_success();
    let remote = format!("{user}@node:data");
    for client in [
        &["scp", "-F", "ssh_config", "-O"][..],
        &["scp", "-F", "ssh_config"],
        &["sftp", "-F", "ssh_config"],
        &["rsync", "-e", "ssh -F ssh_config"],
    ] {
        let copy = context.directory.join("copy");
        let _ = fs::remove_file(&copy);
        run_command(
            context.build_host_command(client[0]).args(&client[1..]).args([&remote, "copy"]),
        )
        .assert_success();
        assert_eq!(fs::read_to_string(copy).expect("the copy").lines().count(), 9999);
        let report = format!("cat ~{user}/server-report; rm ~{user}/server-report");
        assert_confined(context, &job, &context.run_as_root(&report));
    }

    let (_tunnel, port) = context.open_tunnel(user, 22);
    let mut forwarded =
        BufReader::new(TcpStream::connect(("127.0.0.1", port)).expect("the tunnel"));
    let mut banner = String::new();
    forwarded.read_line(&mut banner).expect("a banner");
    assert!(banner.starts_with("SSH-2.0"), "{banner}");
    let forwarder = context.run_as_root("ss -Htnp dst 127.0.0.1:22 | grep -oP 'pid=\\K\\d+'");
    context.assert_process_in_job(&job, &forwarder);
}

fn failed_attach_gives_no_shell(context: &TestContext) {
    // With its `cgroup.procs` hidden, a job that only sleeps would get another target cgroup.
    let script = "tail -f /dev/null &";
    let job = context.start_job_with(&JobRequest { script, ..JobRequest::default() });
    let (login, pid) = context.open_login();
    let leaf = context.get_memory_cgroup(&pid);
    drop(login);
    // Writes to the overmounted cgroup.procs files succeed and move nothing, which only a read of
    // /proc/PID/cgroup detects.
    let unmount =
        "grep -o '/sys/fs/cgroup/[^ ]*/cgroup.procs' /proc/mounts | xargs -r umount -q || true";
    context.run_with_undo(
        &format!(
            "cd {leaf}; case $PWD in */logins*) ;; *) cd .. ;; esac; case $PWD in */step_extern/user) mkdir -p task_special; esac
             for file in $(find $PWD -name cgroup.procs); do mount --bind /dev/null $file; done"
        ),
        unmount,
    );
    context.assert_session_refused("could not be put in your");
    assert!(context.wait_for_pam_log(4)[3].contains(" is not in /sys/fs/cgroup/"));
    context.run_as_root(unmount);
    context.assert_login_in_job(&job);
}

fn suspended_job_is_refused_until_it_resumes(context: &TestContext) {
    let job = context.start_job();
    context
        .run_ssh("setsid -f sh -c 'while sleep 0.2; do echo >>ticks; done' &>/dev/null")
        .assert_success();
    let ticks = format!("wc -c <~{}/ticks", context.user);
    let is_frozen = format!("[ $({ticks}) = $(sleep 2; {ticks}) ]");
    context.run_as_root(&format!("{} {}", context.scheduler.suspend_command(), job.id));
    context.wait_until(&format!("nrao-job list | grep suspended; {is_frozen}"));
    context.assert_refused(&format!("job {} is suspended", job.id));

    context.run_as_root(&format!("{} {}", context.scheduler.resume_command(), job.id));
    context.wait_until(&format!("! {is_frozen}"));
    context.assert_login_in_job(&job);
}

fn job_that_ends_between_the_hooks_gives_no_shell(context: &TestContext) {
    let job = context.start_job();
    let cancel = format!(
        "{} {}; while kill -0 {}; do sleep 0.1; done",
        context.scheduler.cancel_command(),
        job.id,
        job.task_pid
    );
    let rule = "session optional pam_exec.so type=open_session /bin/sh /run/end-job";
    context
        .edit_file(SSHD_STACK, &format!("echo '{cancel}' >/run/end-job; sed -i '1i {rule}' $file"));
    context.assert_session_refused("Login to node refused");
    let lines = context.wait_for_pam_log(2);
    assert!(lines[0].contains("outcome=admitted"), "{lines:#?}");
    // Which of the two depends on whether the scheduler has finished its clean-up.
    context.assert_logged_refusal(1, &["ending", "no-job"]);
}
