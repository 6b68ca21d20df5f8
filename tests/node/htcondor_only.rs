//! HTCondor's own features: slots, scratch directories and interactive jobs.

use lab::helper::HELPER_PID;
use lab::htcondor::{self, HtCondor};
use lab::{Job, JobRequest, Scheduler, slurm};

use crate::context::{ConfinementReport, REPORT_SCRIPT, TestContext};
use crate::slurm_sites::start_ldap;
use crate::user_manager::{format_cpu_query, wait_for_migration};
use crate::{Scenario, scenarios};

pub const ISOLATION: &[Scenario] = scenarios![
    mounts_of_a_jobs_user_namespace_are_not_inherited,
    reused_slot_keeps_nothing_of_the_previous_user,
    jobs_without_a_cgroup_are_refused_with_the_reason,
];

pub const FEATURES: &[Scenario] = scenarios![
    login_shares_the_jobs_private_directories,
    login_authenticates_to_a_schedd_on_the_node,
    interactive_job_admits_logins_that_end_with_it,
    one_user_has_a_job_in_each_scheduler,
    admission_needs_no_response_from_the_startd,
    job_without_a_process_is_starting,
    enable_ssh_to_job_controls_logins,
    static_slots_are_supported,
];

pub const EDGE_CASES: &[Scenario] = scenarios![
    task_that_enters_a_scope_is_migrated_to_its_job,
    logins_end_with_the_task_after_helper_restart,
];

pub const SITES: &[Scenario] = scenarios![
    invalid_slurm_conf_does_not_affect_htcondor_users,
    slot_name_accounts_with_nslcd_refuse_no_login,
];

pub const V2: &[Scenario] = scenarios![job_at_its_pid_limit_hangs_no_login];

fn login_authenticates_to_a_schedd_on_the_node(context: &TestContext) {
    let job = context.start_job();
    let script = format!("condor_qedit {0} Edited true >&2 && condor_q {0} -af Edited", job.id);
    assert_eq!(context.run_ssh(&script).assert_success(), "true");
}

pub fn get_slot_cgroup(context: &TestContext, job: &Job) -> String {
    let cgroup = context.get_memory_cgroup(&job.task_pid);
    let names: Vec<_> = cgroup.split('/').collect();
    let index = names.iter().position(|name| HtCondor.is_job_cgroup(job, name)).expect("a slot");
    names[..=index].join("/")
}

fn login_shares_the_jobs_private_directories(context: &TestContext) {
    let directories = "/tmp /var/tmp /dev/shm $_CONDOR_SCRATCH_DIR";
    let script = format!("for directory in {directories}; do touch $directory/from-job; done");
    let job = context.start_job_with(&JobRequest { script: &script, ..JobRequest::default() });
    let mounts_before = context.run_as_root("grep -v /run/user /proc/1/mountinfo");

    let login_script = format!(
        "set -e; for directory in {directories}; do mv $directory/from-job $directory/from-login; done
         touch $XDG_RUNTIME_DIR/marker; busctl --user list"
    );
    context.run_ssh(&login_script).assert_success();
    context.run_as_root(&format!(
        "ls /proc/{}/root/{{tmp,var/tmp,dev/shm}}/from-login {}/marker",
        job.task_pid, context.runtime_dir
    ));
    assert_eq!(context.run_as_root("find /tmp /var/tmp /dev/shm -name 'from-*'"), "");
    assert_eq!(context.run_as_root("grep -v /run/user /proc/1/mountinfo"), mounts_before);

    assert_eq!(
        context.run_ssh("stat -c '%U %a' /tmp /var/tmp /dev/shm | uniq").assert_success(),
        "root 1777"
    );

    // A later mount on the node, such as an automounter's, propagates to an open login.
    let (_login, pid) = context.open_login();
    context.run_with_undo("mount -t tmpfs later /mnt; touch /mnt/later", "umount /mnt");
    context.run_as_root(&format!("ls /proc/{pid}/root/mnt/later"));

    context.cancel_job(&job);
    context.wait_until("! ls /var/lib/condor/execute | grep dir_");
}

fn mounts_of_a_jobs_user_namespace_are_not_inherited(context: &TestContext) {
    let script = r#"[ -n "$inside" ] || inside=1 exec unshare --map-root-user --mount "$0"
                    mount -t tmpfs forged /tmp; mount -t tmpfs forged /opt"#;
    let job = context.start_job_with(&JobRequest { script, ..JobRequest::default() });
    context.run_as_root(&format!("grep forged /proc/{}/mounts", job.task_pid));
    context.assert_login_in_job(&job);
    context.run_ssh("! grep forged /proc/self/mounts").assert_success();
}

/// Runs `condor_submit -i` until the file `~/leave` appears.
fn start_interactive_job(context: &TestContext) -> ConfinementReport {
    let user = &context.user;
    let input = format!(
        "echo '{REPORT_SCRIPT} >~{user}/task-report'; until [ -e leave ]; do sleep 1; done; echo exit"
    );
    let submit = "condor_submit -i request_gpus=1 request_memory=300";
    context.run_with_undo("true", &format!("touch ~{user}/leave"));
    context
        .try_as_user(
            user,
            &format!("(({input}) | script -qc '{submit}' typescript) </dev/null &>/dev/null &"),
        )
        .assert_success();
    let report = format!("grep ^_CONDOR_SCRATCH_DIR= ~{user}/task-report; cat ~{user}/task-report");
    ConfinementReport::parse(&context.wait_until(&report))
}

fn interactive_job_admits_logins_that_end_with_it(context: &TestContext) {
    let user = &context.user;
    let session = start_interactive_job(context);
    let login = ConfinementReport::parse(&context.run_ssh(REPORT_SCRIPT).assert_success());
    assert!(login.get("cgroups").contains("_execute_slot1_"), "{}", login.get("cgroups"));
    for field in ["_CONDOR_SCRATCH_DIR", "CUDA_VISIBLE_DEVICES", "gpus"] {
        assert!(!login.get(field).is_empty() && login.get(field) == session.get(field), "{field}");
    }

    // The starter does not kill an interactive job's cgroup, so the helper must kill this process.
    context.run_ssh("setsid -f sleep 4242 &>/dev/null").assert_success();
    context.run_as_root(&format!("touch ~{user}/leave"));
    context.wait_until("! pgrep -x condor_starter && ! pgrep -xf 'sleep 4242'");
    context.wait_until("! find /sys/fs/cgroup -name 'logins-*' | grep .");
    context.assert_refused("no running job");
}

fn one_user_has_a_job_in_each_scheduler(context: &TestContext) {
    context.assert_refused("Start one with sbatch or condor_submit");
    let slurm_job = slurm::PLAIN.start_job(context, &context.user, &JobRequest::default());
    let (mut slurm_login, _) = context.open_login();
    let htcondor_job = context.start_job();
    context.assert_login_in_job(&htcondor_job);
    let listed = context
        .run_ssh("nrao-job list | tail -n +2 | tr -s ' ' | cut -d' ' -f1-7")
        .assert_success();
    let format_row = |job: &Job| format!("{} {} running 1 300 MB", job.id, job.user);
    assert_eq!(
        listed,
        format!("htcondor {}\nslurm {}", format_row(&htcondor_job), format_row(&slurm_job))
    );

    context.run_ssh("touch $XDG_RUNTIME_DIR/marker").assert_success();
    context.cancel_job(&htcondor_job);
    assert_eq!(
        context.run_ssh("rm $XDG_RUNTIME_DIR/marker && echo $SLURM_JOB_ID").assert_success(),
        slurm_job.id
    );
    assert!(slurm_login.is_running());
}

fn admission_needs_no_response_from_the_startd(context: &TestContext) {
    let job = context.start_job();
    let daemons = "'condor_(startd|schedd|collecto).?'";
    context
        .run_with_undo(&format!("pkill -STOP -x {daemons}"), &format!("pkill -CONT -x {daemons}"));
    context.stop_helper();
    context.run_as_root("rm -r /run/nrao-job/jobs; systemctl start nrao-session-helper");
    context.assert_login_in_job(&job);
    assert!(context.wait_for_pam_log(2)[1].contains(" job=htcondor:slot1_"));

    context.run_as_root(&format!("pkill -CONT -x {daemons}"));
    HtCondor.wait_for_job_id(context, &job);
}

fn reused_slot_keeps_nothing_of_the_previous_user(context: &TestContext) {
    // The starter leaves the logins of an interactive job running.
    let first = start_interactive_job(context);
    context
        .run_ssh("(trap '' TERM HUP; setsid sleep 4242 &) </dev/null &>/dev/null")
        .assert_success();

    // The helper is paused while the slot changes owner, and resumes with the old job's record.
    context.pause_helper();
    context.run_as_root(&format!("touch ~{}/leave", context.user));
    context.wait_until("! condor_status -af Name | grep slot1_");
    let next_user = context.add_user();
    let script = "#!/bin/sh\nexec sleep 5353";
    let id = HtCondor.submit_job(context, &next_user, &JobRequest::default(), script);
    let next = Job { id, task_pid: context.wait_until("pgrep -xf 'sleep 5353'"), user: next_user };
    assert!(
        first.get("cgroups").contains("_slot1_1@")
            && get_slot_cgroup(context, &next).contains("_slot1_1@")
    );
    context.resume_helper();

    context.assert_refused("no running job");
    context.wait_until("! pgrep -xf 'sleep 4242'");
    context.assert_login_in_job(&next);
    context.wait_for_cleanup();
    context.run_as_root(&format!("kill -0 {}", next.task_pid));
}

fn job_without_a_process_is_starting(context: &TestContext) {
    // The starter waits for this time as it would for a long transfer of input.
    let submit_lines = "deferral_time = QDate + 3600\ndeferral_prep_time = 7200";
    let id = HtCondor.submit_job(
        context,
        &context.user,
        &JobRequest { submit_lines, ..JobRequest::default() },
        "#!/bin/sh",
    );
    context.wait_until(&format!("mountpoint {}", context.runtime_dir));
    context.assert_refused("is still starting");

    // If HTCondor accepts it, this creates the slot's cgroup as a parent only, without limits.
    context
        .try_as_user(
            &context.user,
            &format!("condor_ssh_to_job {id} sleep 6464 </dev/null &>/dev/null &"),
        )
        .assert_success();
    context.wait_until(&format!(
        "pgrep -u {0} -P $(pgrep -x condor_starter) sshd || ! pgrep -u {0} condor_ssh_to",
        context.user
    ));
    context.assert_refused("Login to node refused");
    // The helper may take the sshd of condor_ssh_to_job for a task without a cgroup.
    context.assert_logged_refusal(1, &["starting", "no-place"]);
}

fn static_slots_are_supported(context: &TestContext) {
    let slots =
        "SLOT_TYPE_1 = cpus=1, memory=400\nNUM_SLOTS_TYPE_1 = 2\nSLOT_TYPE_1_PARTITIONABLE = false";
    htcondor::configure(context, slots);
    let jobs = [
        context.start_job(),
        HtCondor.start_job(context, &context.add_user(), &JobRequest::default()),
    ];
    let mut slots = jobs.each_ref().map(|job| get_slot_cgroup(context, job));
    slots.sort();
    assert!(slots[0].contains("_slot1@") && slots[1].contains("_slot2@"), "{slots:?}");
    jobs.iter().for_each(|job| context.assert_login_in_job(job));
    assert_eq!(context.run_as_root("nrao-job list | grep -cE 'running +1 +400 MB'"), "2");
}

fn jobs_without_a_cgroup_are_refused_with_the_reason(context: &TestContext) {
    htcondor::configure(
        context,
        "BASE_CGROUP =\nDOCKER = /opt/guest/docker.sh\nDOCKER_PERFORM_TEST = false",
    );
    let job = context.start_job();
    context.wait_until("nrao-job list | grep no-place");
    context.assert_refused("has no cgroup to confine a login in");
    context.cancel_job(&job);

    let docker = JobRequest {
        submit_lines: "universe = docker\ndocker_image = any",
        ..JobRequest::default()
    };
    let id = HtCondor.submit_job(context, &context.user, &docker, "#!/bin/sh");
    context.wait_until(&format!(
        "pgrep -f 'docker.sh [s]tart'; nrao-job list | grep -E '{id} .*no-place'"
    ));
    context.assert_refused("runs in a Docker container");
}

fn enable_ssh_to_job_controls_logins(context: &TestContext) {
    let submit_lines = "+Interactive = true";
    let ssh_enabled = context.start_job_with(&JobRequest { submit_lines, ..JobRequest::default() });
    // A job can rewrite its own copy of its ad.
    let script = "rm .job.ad; echo 'Interactive = true' >.job.ad";
    let ssh_disabled = context.start_job_with(&JobRequest { script, ..JobRequest::default() });
    let set_value = |value: &str| {
        let line = format!("STARTER.ENABLE_SSH_TO_JOB = {value}");
        context.edit_file("/etc/condor/config.d/99-site", &format!("echo '{line}' >$file"));
    };
    // HTCondor's commands are slow in an emulated guest.
    context.write_config("timeout_seconds = 40");
    context.assert_login_in_job(&ssh_disabled);

    set_value("False");
    context.assert_refused("is closed to ssh by the pool's ENABLE_SSH_TO_JOB");
    assert_eq!(context.run_as_root("nrao-job list | grep -c ssh-disabled"), "2");

    set_value("TARGET.Interactive && MY.Cpus == 1");
    context.assert_login_in_job(&ssh_enabled);
    context.cancel_job(&ssh_enabled);
    context.wait_until("[ $(nrao-job list | grep -c ^htcondor) = 1 ]");
    context.assert_refused(&format!("job {} is closed to ssh", ssh_disabled.id));
}

fn job_at_its_pid_limit_hangs_no_login(context: &TestContext) {
    let job = context.start_job();
    let limit = format!("{}/pids.max", get_slot_cgroup(context, &job));
    context.run_as_root(&format!("echo 1 >{limit}"));
    context.assert_sshd_logs("fork of unprivileged child failed", || {
        let attempt = context.run_ssh("echo shell");
        assert_eq!((attempt.exit_code, attempt.stdout.as_str()), (Some(255), ""), "{attempt:#?}");
    });
    context.run_as_root(&format!("echo max >{limit}"));
    context.assert_login_in_job(&job);
}

fn task_that_enters_a_scope_is_migrated_to_its_job(context: &TestContext) {
    let pinned = context.start_job();
    HtCondor.wait_for_job_id(context, &pinned);
    context.run_ssh(&format!("nrao-job use {}", pinned.id)).assert_success();
    let script = format!(
        "#!/bin/sh\nXDG_RUNTIME_DIR={} exec systemd-run --user --scope sleep 5454",
        context.runtime_dir
    );
    // The helper then sees the scope before it has scanned the job.
    context.pause_helper();
    let id = HtCondor.submit_job(context, &context.user, &JobRequest::default(), &script);
    context.wait_until(&format!("pgrep -xf '[^ ]*sleep 5454' && kill -CONT {HELPER_PID}"));
    let job =
        Job { id, task_pid: wait_for_migration(context, "sleep 5454"), user: context.user.clone() };
    assert_ne!(
        context.run_as_root(&format_cpu_query(&job.task_pid)),
        context.run_as_root(&format_cpu_query(&pinned.task_pid))
    );
    assert_ne!(get_slot_cgroup(context, &job), get_slot_cgroup(context, &pinned));
    context.cancel_job(&pinned);
    context.assert_login_in_job(&job);
}

fn logins_end_with_the_task_after_helper_restart(context: &TestContext) {
    // The starter does not kill an interactive job's cgroup.
    start_interactive_job(context);
    let (_login, pid) = context.open_login();
    context.run_as_root(&format!("kill -KILL {HELPER_PID}; sleep 3; nrao-job list"));
    // The starter then waits for the shadow, as during a long output transfer.
    context.run_with_undo("pkill -STOP -x condor_shadow", "pkill -CONT -x condor_shadow");
    context.run_as_root(&format!("touch ~{}/leave", context.user));
    context.wait_until(&format!("test ! -e /proc/{pid}"));
    context.run_as_root("pgrep -x condor_starter");
}

fn invalid_slurm_conf_does_not_affect_htcondor_users(context: &TestContext) {
    context.run_with_undo("systemctl stop slurmd", "systemctl restart slurmd nrao-session-helper");
    context.edit_file("/etc/slurm/slurm.conf", "echo 'Include missing.conf' >>$file");
    context.run_as_root("systemctl restart nrao-session-helper");

    let (first, second) = (context.start_job(), context.start_job());
    context.assert_login_in_job(&second);
    let listing = context.run_ssh("nrao-job list").assert_success();
    assert_eq!(listing.lines().filter(|row| row.starts_with("htcondor ")).count(), 2, "{listing}");
    context.run_ssh(&format!("nrao-job use {}", first.id)).assert_success();
    context.assert_login_in_job(&first);

    context.run_ssh("systemd-run --user sleep 4242").assert_success();
    context.cancel_job(&first);
    context.cancel_job(&second);
    context.wait_for_cleanup();
}

/// nslcd returns an error, and not "no such user", for a name such as `slot[0-9]*`.
fn slot_name_accounts_with_nslcd_refuse_no_login(context: &TestContext) {
    start_ldap(context);
    htcondor::configure(context, "NOBODY_SLOT_USER = $(STARTER_SLOT_NAME)");
    context.run_as_root("systemctl restart nrao-session-helper");
    context.assert_login_in_job(&context.start_job());
    context.run_ssh_as("alice", "true").assert_fails_with("no running job");
}
