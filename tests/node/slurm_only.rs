//! Slurm's own features: steps, step daemons and the controller.

use lab::helper::HELPER_PID;
use lab::{BackgroundProcess, Job, JobRequest, slurm};

use crate::context::{ConfinementReport, REPORT_SCRIPT, TestContext};
use crate::lifetime::LOGIND_CLEANUP_DELAY;
use crate::{Scenario, scenarios};

pub const PLAIN: &[Scenario] = scenarios![
    gap_between_steps_does_not_end_the_job,
    desktop_under_srun_has_its_runtime_directory,
    stopped_step_daemon_affects_only_its_owner,
    removed_socket_does_not_end_a_running_job,
    step_socket_of_a_user_is_ignored,
    suspension_during_the_attach_hangs_no_login,
    login_waits_for_a_starting_job_until_its_timeout,
];

pub const WITH_CONTAIN: &[Scenario] = scenarios![
    ending_job_is_refused,
    allocation_without_steps_admits_logins,
    login_usage_is_accounted_with_either_plugin
];

/// Must run last, because ending 64 jobs is slow.
pub const MANY_JOBS: &[Scenario] = scenarios![helper_memory_is_under_10_mb_with_64_jobs];

pub fn allocate_job(context: &TestContext) -> String {
    let salloc =
        "salloc --no-shell --mem=300 --gres=gpu:1 2>&1 | grep -oP 'allocation \\K\\d+' | tail -1";
    context.try_as_user(&context.user, salloc).assert_success()
}

/// Starts a step that has less memory than its job, and no GPU.
pub fn start_step(context: &TestContext, id: &str) -> Job {
    let user = context.user.clone();
    let srun =
        format!("srun --jobid={id} --mem=100 --gres=none sleep 7777 </dev/null &>/dev/null &");
    context.try_as_user(&user, &srun).assert_success();
    Job {
        id: id.into(),
        task_pid: context.wait_until(&format!("pgrep -u {user} -xf '[^ ]*sleep 7777'")),
        user,
    }
}

fn gap_between_steps_does_not_end_the_job(context: &TestContext) {
    let id = allocate_job(context);
    let job = start_step(context, &id);
    let login = ConfinementReport::parse(&context.run_ssh(REPORT_SCRIPT).assert_success());
    context.assert_in_job(&job, login.get("cgroups"));
    assert_eq!((login.get("cpus").len(), login.get("gpus").len()), (1, "/dev/nvidia0".len()));
    let (mut open, pid) = context.open_login();
    context
        .run_ssh("touch $XDG_RUNTIME_DIR/marker; setsid -f sleep 4242 &>/dev/null")
        .assert_success();
    let state_check = format!("pgrep -xf 'sleep 4242'; ls {}/marker", context.runtime_dir);

    let name =
        context.run_as_root(&format!("grep -oP '[^/]+(?=/logins)' /proc/{pid}/cgroup | uniq"));
    let logins =
        context.run_as_root(&format!("find /sys/fs/cgroup -path '*/{name}/logins' | paste -sd' '"));
    let frozen = format!(
        "find {logins} -name cgroup.events -o -name freezer.state | xargs grep -E 'frozen 1|FROZEN'"
    );
    context.run_as_root(&format!("scontrol suspend {id}"));
    context.wait_until(&frozen);
    context.run_as_root(&format!("scontrol resume {id}"));
    context.wait_until(&format!("! {frozen}"));

    context.run_as_root(&format!("kill {}", job.task_pid));
    context.wait_until("nrao-job list | grep no-place");
    context.assert_refused("has no step running on this node");
    context.run_with_undo("sleep 3; systemctl stop slurmctld", "systemctl start slurmctld");
    context.run_as_root(&format!("kill -KILL {HELPER_PID}"));
    context.sleep_for(LOGIND_CLEANUP_DELAY);
    context.run_as_root(&state_check);
    context.run_as_root("systemctl start slurmctld");
    // An srun that a starting controller defers has a long retry delay.
    let srun = format!("srun --jobid={id} --immediate=2 --mem=100 --gres=none --chdir=/ true");
    context.wait_until(&format!("runuser -u {} -- {srun}", context.user));

    let job = start_step(context, &id);
    assert!(open.is_running());
    context.assert_process_in_job(&job, &pid);
    context.assert_login_in_job(&job);
    context.run_as_root(&format!("kill {}; sleep 3; {state_check}", job.task_pid));

    context.run_as_root(&format!("scancel {id}"));
    context.wait_for_cleanup();
    assert!(!open.is_running());
    assert_eq!(
        context
            .run_as_root(&format!("find /sys/fs/cgroup -name {name} -o -name uid_{}", context.uid)),
        ""
    );
    context.scheduler.assert_healthy(context);
}

fn desktop_under_srun_has_its_runtime_directory(context: &TestContext) {
    let TestContext { user, runtime_dir, .. } = context;
    // The variable comes from the submit host. script(1) is the user's terminal there.
    let srun = format!("XDG_RUNTIME_DIR={runtime_dir} srun --mem=1G --pty bash");
    let server = "vncserver :1 -xstartup /usr/bin/xfce4-terminal -- -x \
                  sh -c 'echo alive >\\$XDG_RUNTIME_DIR/marker; sleep 999'";
    let input = format!("echo \"{server}\"; sleep 999");
    let terminal = format!("({input}) | script -qc '{srun}' typescript");
    context.schedule_display_cleanup();
    context.try_as_user(user, &format!("({terminal}) </dev/null &>/dev/null &")).assert_success();
    context.wait_until(&format!("grep alive {runtime_dir}/marker"));

    context.run_ssh("true").assert_success();
    context.sleep_for(LOGIND_CLEANUP_DELAY);
    context.run_as_root(&format!("grep alive {runtime_dir}/marker; pgrep -u {user} -x Xtigervnc"));
}

fn stopped_step_daemon_affects_only_its_owner(context: &TestContext) {
    let other = context.scheduler.start_job(context, &context.add_user(), &JobRequest::default());
    let stepd = context.run_as_root(&format!("ps -o ppid= -p {}", other.task_pid));
    context.run_with_undo(&format!("kill -STOP {stepd}"), &format!("kill -CONT {stepd}"));
    // Without a record or a response from that slurmstepd, the helper cannot know the job's owner.
    context.stop_helper();
    context.run_as_root("rm -r /run/nrao-job/jobs; systemctl start nrao-session-helper");

    context.assert_refused("no running job");
    context.assert_login_in_job(&context.start_job());

    context.run_as_root(&format!("kill -CONT {stepd}"));
    context.assert_login_in_job(&other);
    context.run_as_root(&format!("kill -STOP {stepd}"));
    context.run_ssh_as(&other.user, "true").assert_fails_with("could not be checked");
    context.run_ssh("true").assert_success();
}

fn removed_socket_does_not_end_a_running_job(context: &TestContext) {
    let job = context.start_job();
    let (mut login, _) = context.open_login();
    let socket = context.run_as_root(&format!("ls /var/lib/slurm/slurmd/node_{}.*", job.id));
    context.run_with_undo(
        &format!("mv {socket} /var/lib/slurm/socket"),
        &format!("mv /var/lib/slurm/socket {socket}"),
    );
    context.run_as_root(&format!("sleep 3; kill -KILL {HELPER_PID}"));
    context.sleep_for(LOGIND_CLEANUP_DELAY);
    context.run_as_root(&format!(
        "kill -0 {}; systemctl is-active nrao-job-hold-session-{}",
        job.task_pid, context.uid
    ));
    assert!(login.is_running());
}

fn helper_memory_is_under_10_mb_with_64_jobs(context: &TestContext) {
    slurm::start_sleeping_jobs(context, &context.add_user(), 63);
    context.assert_login_in_job(&context.start_job());
    assert_eq!(context.run_as_root("nrao-job list | grep -c running"), "64");
    let peak_kilobytes =
        context.run_as_root(&format!("awk '/^VmHWM/ {{ print $2 }}' /proc/{HELPER_PID}/status"));
    assert!(peak_kilobytes.parse::<u32>().expect("kilobytes") < 10_000, "{peak_kilobytes} kB");
}

fn login_waits_for_a_starting_job_until_its_timeout(context: &TestContext) {
    // slurmstepd stays in its starting state until its own PAM stack has run.
    context.run_with_undo(
        "echo 'until [ -e /run/go ]; do sleep 0.1; done' >/run/gate; rm -f /run/go
         echo 'session required pam_exec.so /bin/sh /run/gate' >/etc/pam.d/slurm
         echo 'auth required pam_permit.so' >>/etc/pam.d/slurm
         echo 'session required pam_permit.so' >>/etc/pam.d/slurm",
        "touch /run/go; rm /etc/pam.d/slurm",
    );
    slurm::configure(context, "UsePAM=1");
    let id = context.scheduler.submit_job(
        context,
        &context.user,
        &JobRequest::default(),
        "#!/bin/sh\nsleep 999",
    );
    context.wait_until("nrao-job list | grep starting");
    context.assert_refused(&format!("job {id} is still starting"));

    // The job is released only once the login is waiting in the helper.
    context.write_config("timeout_seconds = 60");
    let release_job = "until ss -Hx src /run/nrao-job/login.sock | grep -q .; do sleep 0.1; done; sleep 1; touch /run/go";
    context.run_as_root(&format!("({release_job}) </dev/null &>/dev/null &"));
    assert_eq!(context.run_ssh("echo $SLURM_JOB_ID").assert_success(), id);
}

fn ending_job_is_refused(context: &TestContext) {
    slurm::configure(context, "PrologFlags=Contain\nKillWait=300");
    let job =
        context.start_job_with(&JobRequest { script: "trap '' TERM", ..JobRequest::default() });
    context.run_with_undo(&format!("scancel {}", job.id), &format!("kill -KILL {}", job.task_pid));
    context.wait_until("nrao-job list | grep ending");
    context.assert_refused(&format!("job {} is ending", job.id));
    context.run_as_root(&format!("kill -0 {}", job.task_pid));
}

fn allocation_without_steps_admits_logins(context: &TestContext) {
    let id = allocate_job(context);
    context.wait_until("nrao-job list | grep running");
    let cgroups = context.run_ssh("echo $SLURM_JOB_ID; cat /proc/self/cgroup").assert_success();
    assert!(cgroups.starts_with(&id) && cgroups.contains("/step_extern"), "{cgroups}");
}

fn login_usage_is_accounted_with_either_plugin(context: &TestContext) {
    for plugin in ["cgroup", "linux"] {
        slurm::configure(
            context,
            &format!("PrologFlags=Contain\nJobAcctGatherType=jobacct_gather/{plugin}"),
        );
        context.run_as_root("systemctl restart nrao-session-helper");
        let job = context.start_job();
        let workload =
            "$x = 1; $x x= 100 << 20; 1 until (times)[0] > 2; $| = 1; print qq(done\\n); <STDIN>";
        let _login = BackgroundProcess::start(
            context.build_ssh_command(&job.user, "").arg(format!("perl -e '{workload}'")),
        );
        context.wait_until(&format!(
            "sstat -nP --noconvert -o MaxRSS,AveCPU -j {}.extern | awk -F'[|:]' '{{ print; ok = $1 + 0 > 1e8 && $NF >= 1 }} END {{ exit !ok }}'",
            job.id
        ));
        slurm::cancel_all(context);
    }
}

fn step_socket_of_a_user_is_ignored(context: &TestContext) {
    let spool = "/var/lib/slurm/slurmd";
    let undo = format!("pkill -u {}; chmod o-w {spool}; rm -f {spool}/node_9999.*", context.user);
    context.run_with_undo(&format!("chmod o+w {spool}"), &undo);
    let stepd = r#"$s = IO::Socket::UNIX->new(Local => $ARGV[0], Listen => 9);
                   $SIG{PIPE} = "IGNORE";
                   while ($c = $s->accept) { print $c pack("i3", 0x2a00, $<, 2); open F, ">connected" }"#;
    let socket = format!("{spool}/node_9999.4294967291");
    context
        .try_as_user(
            &context.user,
            &format!("perl -MIO::Socket::UNIX -e '{stepd}' {socket} &>/dev/null &"),
        )
        .assert_success();
    context.wait_until(&format!("ls ~{}/connected", context.user));
    context.assert_refused("no running job");
}

fn suspension_during_the_attach_hangs_no_login(context: &TestContext) {
    // Logins to a job that only sleeps join the script's cgroup, whose cgroup.procs the helper also reads.
    let script = "tail -f /dev/null &";
    let job = context.start_job_with(&JobRequest { script, ..JobRequest::default() });
    context.write_config("timeout_seconds = 60");
    let (login, pid) = context.open_login();
    let procs = format!("{}/cgroup.procs", context.get_memory_cgroup(&pid));
    drop(login);
    // A FIFO mounted over cgroup.procs blocks the helper during the attach, and the script
    // completes the move once the job is frozen.
    context.run_with_undo(
        &format!(
            "mkfifo /run/stall; mount --bind /run/stall {procs}
             (until grep -qs wait_for_partner /proc/{HELPER_PID}/task/*/wchan; do sleep 0.2; done
              umount -l {procs}; scontrol suspend {id}
              until nrao-job list | grep -q suspended; do sleep 0.2; done
              pgrep -nf '^sshd.*: {user} .priv' >{procs}; cat /run/stall) </dev/null &>/dev/null &",
            id = job.id,
            user = job.user,
        ),
        &format!("umount -ql {procs}; rm /run/stall; scontrol resume {}", job.id),
    );
    context.assert_session_refused(&format!("job {} is suspended", job.id));
}
