//! Slurm configurations that differ from the lab's, with no pam_nrao_job.toml.

use lab::{JobRequest, slurm};

use crate::context::TestContext;
use crate::{Scenario, scenarios};

pub const ALL: &[Scenario] = scenarios![
    array_tasks_can_be_entered_and_pinned,
    ldap_user_is_admitted,
    refusal_for_a_missing_step_or_cgroup_names_the_setting,
    unknown_slurm_version_is_sent_the_oldest_requests,
    configless_dynamic_slurmds_with_custom_names_are_supported,
];

const PRINT_JOB_ID: &str = "grep -q step_ /proc/self/cgroup && echo $SLURM_JOB_ID";

fn array_tasks_can_be_entered_and_pinned(context: &TestContext) {
    let submit = "sbatch --parsable --array=1-2 --wrap 'sleep 999'";
    let array_task = context.try_as_user(&context.user, submit).assert_success() + "_1";
    context.wait_until("[ $(nrao-job list | grep -c running) = 2 ]");
    context
        .try_as_user(&context.user, &format!("SQUEUE_STATES=pending nrao-job use {array_task}"))
        .assert_success();
    let id = context.run_ssh(PRINT_JOB_ID).assert_success();
    context.run_as_root(&format!("squeue -h -o '%A %i' | grep -x '{id} {array_task}'"));
}

/// Adds nslcd to NSS until the next scenario, with the account `remote`, uid 54321.
pub fn start_ldap(context: &TestContext) {
    context.run_with_undo("true", "systemctl stop nslcd; pkill -x slapd");
    context.edit_file(
        "/etc/nsswitch.conf",
        "/opt/guest/start-ldap.sh remote; ! grep remote /etc/passwd",
    );
}

fn ldap_user_is_admitted(context: &TestContext) {
    start_ldap(context);
    // Restart the daemons that started before the change to nsswitch.conf.
    slurm::configure(context, "PrologFlags=Contain\n# with LDAP");
    let job = context.scheduler.start_job(context, "remote", &JobRequest::default());
    context.assert_login_in_job(&job);
    context.wait_until("systemctl is-active nrao-job-hold-session-54321");
    context.run_ssh_as("remote", "touch /run/user/54321/marker").assert_success();
    context.cancel_job(&job);
    context.wait_until("test ! -e /run/user/54321");
}

fn refusal_for_a_missing_step_or_cgroup_names_the_setting(context: &TestContext) {
    context.edit_file("/etc/slurm/slurm.conf", "sed -i '/cgroup/d' $file");
    slurm::configure(context, "ProctrackType=proctrack/linuxproc");
    context.run_as_root("systemctl restart nrao-session-helper");
    context.try_as_user(&context.user, "salloc --no-shell").assert_success();
    context.assert_refused("unless an administrator sets PrologFlags=contain");
    context.start_job();
    context.assert_refused("must set ProctrackType=proctrack/cgroup");
}

fn unknown_slurm_version_is_sent_the_oldest_requests(context: &TestContext) {
    let job = context.start_job();
    let socket = format!("/var/lib/slurm/slurmd/node_{}.4294967292", job.id);
    let step = format!("{}/../../../step_extern", context.get_memory_cgroup(&job.task_pid));
    context.run_with_undo(
        &format!(
            "mv {socket} /var/lib/slurm/socket; mkdir -p {step}/user/task_0
             perl /opt/guest/future-stepd.pl {socket} {} {step} &>/dev/null &",
            context.uid
        ),
        &format!("pkill -f future-step[d]; mv /var/lib/slurm/socket {socket}"),
    );
    context.wait_until(&format!("test -S {socket}; nrao-job list | grep running"));
    context.assert_login_in_job(&job);
    context.wait_until(
        "journalctl -o cat -u nrao-session-helper | grep 'failed to query the private'",
    );
}

fn configless_dynamic_slurmds_with_custom_names_are_supported(context: &TestContext) {
    // Only the controller has a slurm.conf, at a path that is in no search list.
    let conf = "export SLURM_CONF=/run/hidden/slurm.conf";
    context.run_with_undo(
        &format!(
            "systemctl stop slurmd slurmctld; cp -r /etc/slurm /run/hidden; cd /run/hidden; {conf}
             mv /etc/slurm /etc/slurm.off; rm gres.conf
             sed -i 's|^SlurmdSpoolDir.*|SlurmdSpoolDir=/var/spool/%n-spool|; s|slurmd.pid|%n.pid|
                  s|^StateSaveLocation.*|StateSaveLocation=/run/state|; /^NodeName/d' slurm.conf
             printf 'SlurmctldParameters=enable_configless\\nMaxNodeCount=9\\n' >>slurm.conf
             install -d -o slurm /run/state; systemctl restart nrao-session-helper
             systemd-run -u lab-slurmctld -E SLURM_CONF slurmctld -D"
        ),
        "systemctl stop 'lab-slurm*'; rm -rf /run/hidden /run/state /run/slurm/conf /var/spool/*-spool; \
         mv /etc/slurm.off /etc/slurm; systemctl restart slurmctld slurmd nrao-session-helper",
    );
    context.wait_until(&format!("{conf}; scontrol ping | grep UP"));
    let mut ids = Vec::new();
    // Debian builds Slurm for several slurmds on a machine, which is not the default.
    let count = if slurm::get_custom_prefix().is_some() { 1 } else { 2 };
    for (name, port) in [("gpu-a.1", 7001), ("gpu_b", 7002)].into_iter().take(count) {
        context.run_as_root(&format!(
            "systemd-run -u lab-slurmd-{port} -p Delegate=yes \
                 slurmd -D -Z -N {name} --conf-server node --conf 'Port={port} NodeHostname=node'"
        ));
        context.wait_until(&format!("{conf}; sinfo -h -n {name} -o %t | grep -x idle"));
        let submit = format!("{conf}; sbatch --parsable -w {name} --wrap 'sleep 999'");
        ids.push(context.try_as_user(&context.user, &submit).assert_success());
        context.wait_until(&format!("[ $(nrao-job list | grep -c running) = {} ]", ids.len()));
    }
    assert_eq!(context.run_ssh(PRINT_JOB_ID).assert_success(), ids[count - 1]);
    context.set_pam_options("nodename=gpu-a.1");
    assert_eq!(context.run_ssh(PRINT_JOB_ID).assert_success(), ids[0]);
    context.run_as_root(&format!("{conf}; scancel {}", ids.join(" ")));
    context.wait_for_cleanup();
}
