//! Guarantees to users, checked without the module's messages, so that the same scenarios run
//! against pam_slurm_adopt. `make compare` prints the table.

use lab::{CommandResult, JobRequest, run_command, slurm};

use crate::context::{ConfinementReport, REPORT_SCRIPT, SSHD_STACK, TestContext};
use crate::lifetime::LOGIND_CLEANUP_DELAY;
use crate::{Scenario, scenarios};

pub const ALL: &[Scenario] = scenarios![
    a_user_without_a_job_is_refused,
    a_login_is_in_the_job,
    a_login_with_two_factors_is_in_the_job,
    a_login_is_admitted_without_an_extern_step,
    a_login_has_a_runtime_directory_and_a_bus,
    the_runtime_directory_outlives_the_login,
    a_logout_keeps_the_jobs_shared_memory,
    a_tmux_pane_is_in_the_job,
    a_user_service_has_no_other_gpu,
    a_login_has_the_jobs_gpu_variables,
    the_jobs_end_kills_what_logins_started,
    a_suspended_job_hangs_no_login,
    another_users_stuck_job_hangs_no_login,
];

#[derive(Clone, Copy, PartialEq)]
pub enum PamStack {
    NraoJob,
    SlurmAdopt,
    SlurmAdoptWithSystemd,
}

impl PamStack {
    pub const ALL: [Self; 3] = [Self::NraoJob, Self::SlurmAdopt, Self::SlurmAdoptWithSystemd];

    pub fn label(self) -> &'static str {
        match self {
            Self::NraoJob => "pam_nrao_job",
            Self::SlurmAdopt => "pam_slurm_adopt",
            Self::SlurmAdoptWithSystemd => "pam_slurm_adopt_with_pam_systemd",
        }
    }

    /// Installs this stack for one scenario, by the steps of docs/migration.md.
    pub fn install(self, context: &TestContext) {
        if self == Self::NraoJob {
            return;
        }
        context.run_with_undo("nrao-job disable; systemctl stop 'nrao-session-helper*'", "true");
        let rule = "account required pam_slurm_adopt.so action_adopt_failure=deny";
        context
            .edit_file(SSHD_STACK, &format!("echo '{rule} action_generic_failure=deny' >>$file"));
        if self == Self::SlurmAdopt {
            context.edit_file("/etc/pam.d/common-session", "sed -i /pam_systemd/d $file");
        }
    }
}

fn a_user_without_a_job_is_refused(context: &TestContext) {
    context.scheduler.start_job(context, "alice", &JobRequest::default());
    assert_refused_by_account_stack(context);
}

fn a_login_is_in_the_job(context: &TestContext) {
    context.assert_login_in_job(&context.start_job());
}

fn a_login_with_two_factors_is_in_the_job(context: &TestContext) {
    let job = context.start_job();
    context.assert_in_job(
        &job,
        &context
            .run_ssh_with_method(&context.user, "keyboard-interactive", "cat /proc/self/cgroup")
            .assert_success(),
    );
}

fn a_login_is_admitted_without_an_extern_step(context: &TestContext) {
    slurm::configure(context, slurm::PLAIN.config);
    context.assert_login_in_job(&context.start_job());
}

fn a_login_has_a_runtime_directory_and_a_bus(context: &TestContext) {
    context.start_job();
    context.run_ssh("test -O $XDG_RUNTIME_DIR/ && busctl --user list").assert_success();
}

fn the_runtime_directory_outlives_the_login(context: &TestContext) {
    context.start_job();
    context.run_ssh(&format!("touch {}/marker", context.runtime_dir)).assert_success();
    context.sleep_for(LOGIND_CLEANUP_DELAY);
    context.run_as_root(&format!("ls {}/marker", context.runtime_dir));
}

fn a_logout_keeps_the_jobs_shared_memory(context: &TestContext) {
    context.start_job_with(&JobRequest { script: "touch /dev/shm/$USER", ..JobRequest::default() });
    context.run_ssh("true").assert_success();
    context.sleep_for(LOGIND_CLEANUP_DELAY);
    context.run_as_root(&format!("rm /dev/shm/{}", context.user));
}

fn a_tmux_pane_is_in_the_job(context: &TestContext) {
    let job = context.start_job();
    context.run_with_undo("true", &format!("pkill -u {}", context.user));
    let pane = context.run_ssh("tmux new-session -d -P -F '#{pane_pid}'; sleep 5").assert_success();
    context.assert_process_in_job(&job, &pane);
}

fn a_user_service_has_no_other_gpu(context: &TestContext) {
    context.start_job();
    let service = context.run_ssh(&format!("systemd-run --user --wait --pipe {REPORT_SCRIPT}"));
    if context.run_as_root("cat /etc/pam.d/common-session").contains("pam_systemd") {
        let report = ConfinementReport::parse(&service.assert_success());
        assert!(report.get("cgroups").contains(&format!("/user@{}.service/", context.uid)));
        assert_eq!(report.get("gpus"), "");
    } else {
        // Without pam_systemd there is no user manager to start a service.
        service.assert_fails_with("Failed to connect to");
    }
}

fn a_login_has_the_jobs_gpu_variables(context: &TestContext) {
    context.start_job_with(&JobRequest { gpus: 1, ..JobRequest::default() });
    assert_eq!(context.run_ssh("echo $CUDA_VISIBLE_DEVICES").assert_success(), "0");
}

fn the_jobs_end_kills_what_logins_started(context: &TestContext) {
    context.start_job();
    context.run_with_undo("true", &format!("pkill -u {}", context.user));
    context.run_ssh("setsid -f sleep 4242 &>/dev/null").assert_success();
    slurm::cancel_all(context);
    context.run_as_root("sleep 3; ! pgrep -xf 'sleep 4242'");
}

/// A login that hangs for 20 s ends with exit code 124.
fn run_ssh_with_timeout(context: &TestContext) -> CommandResult {
    let login = format!("timeout 20 ssh -F ssh_config {}@node true", context.user);
    run_command(context.build_host_command("sh").args(["-c", &login]))
}

#[track_caller]
fn assert_refused_by_account_stack(context: &TestContext) {
    let denial = format!("Access denied for user {} by PAM account configuration", context.user);
    context.assert_sshd_logs(&denial, || {
        let attempt = run_ssh_with_timeout(context);
        assert_eq!(attempt.exit_code, Some(255), "{attempt:#?}");
    });
}

fn a_suspended_job_hangs_no_login(context: &TestContext) {
    let id = context.start_job().id;
    context.run_with_undo(
        &format!("scontrol suspend {id}; sleep 5"),
        &format!("scontrol resume {id}"),
    );
    assert_refused_by_account_stack(context);
}

fn another_users_stuck_job_hangs_no_login(context: &TestContext) {
    let stepds = format!(
        "-f '^slurmstepd: .{}[.]'",
        context.scheduler.start_job(context, "alice", &JobRequest::default()).id
    );
    context.start_job();
    context.run_with_undo(&format!("pkill -STOP {stepds}"), &format!("pkill -CONT {stepds}"));
    run_ssh_with_timeout(context).assert_success();
}
