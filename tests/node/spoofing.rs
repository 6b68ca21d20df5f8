//! Nothing that a user controls is accepted as an HTCondor job.

use lab::helper::HELPER_PID;
use lab::htcondor::{self, HtCondor};
use lab::{JobRequest, Scheduler};

use crate::context::TestContext;
use crate::htcondor_only::get_slot_cgroup;
use crate::{Scenario, scenarios};

pub const ALL: &[Scenario] = scenarios![
    replaced_job_ad_is_ignored,
    personal_condor_pool_is_ignored,
    spoofed_processes_and_cgroups_are_ignored,
    jobs_that_run_as_shared_accounts_admit_nobody,
    slot_with_a_custom_prefix_admits_its_owner_and_no_slot_account,
    claimed_slot_without_a_job_admits_nobody,
];

fn restart_helper_without_records(context: &TestContext) {
    context.run_as_root(&format!("rm -f /run/nrao-job/jobs/*; kill -KILL {HELPER_PID}"));
}

fn replaced_job_ad_is_ignored(context: &TestContext) {
    let job = context.start_job();
    let victim = context.add_user();
    let forged = format!("printf 'Owner = \"{victim}\"\\nClusterId = 666\\nProcId = 0\\n' >forged");
    for replace in ["cp forged $ad", "ln -s forged $ad", "mkfifo $ad"] {
        let ads = format!("for ad in .job.ad .machine.ad; do rm $ad; {replace}; done");
        context.run_ssh(&format!("cd $_CONDOR_SCRATCH_DIR && {forged} && {ads}")).assert_success();
        restart_helper_without_records(context);
        HtCondor.wait_for_job_id(context, &job);
        context.run_ssh_as(&victim, "true").assert_fails_with("no running job");
    }
    context.assert_login_in_job(&job);
}

fn personal_condor_pool_is_ignored(context: &TestContext) {
    let user = &context.user;
    context.run_with_undo("true", &format!("pkill -KILL -u {user}"));
    let pool = "release=$(condor_config_val RELEASE_DIR) libexec=$(condor_config_val LIBEXEC)
        mkdir -p pool/{log,spool,execute}; export CONDOR_CONFIG=~/pool/config
        printf '%s\\n' RELEASE_DIR=$release LIBEXEC=$libexec LOCAL_DIR=$HOME/pool 'use ROLE:Personal' \
            NETWORK_INTERFACE=127.0.0.1 RUNBENCHMARKS=false NEGOTIATOR_INTERVAL=2 \
            ENABLE_URL_TRANSFERS=false STARTD_DETECT_GPUS= 'ALLOW_WRITE=*' 'ALLOW_DAEMON=*' 'ALLOW_READ=*' >$CONDOR_CONFIG
        $release/sbin/condor_master
        for try in $(seq 60); do
            condor_submit executable=/bin/sleep arguments=6464 -queue 1 && break; sleep 1
        done";
    context.try_as_user(user, pool).assert_success();
    context.wait_until(&format!("pgrep -u {user} -f '6464$'"));
    context.assert_refused("no running job");

    // It is also ignored as the only content of condor.service's cgroup, as a glidein might be.
    let mount = if context.platform.cgroup_v2 { "" } else { "/systemd" };
    let service = format!("/sys/fs/cgroup{mount}/system.slice/condor.service");
    context.run_with_undo(
        &format!(
            "systemctl stop condor; mkdir -p {service}
             for pid in $(pgrep -u {user}); do echo $pid >{service}/cgroup.procs || true; done
             grep . {service}/cgroup.procs"
        ),
        &format!("pkill -KILL -u {user}; sleep 1; systemctl start condor"),
    );
    restart_helper_without_records(context);
    context.assert_refused("no running job");
}

fn spoofed_processes_and_cgroups_are_ignored(context: &TestContext) {
    let user = &context.user;
    let job = context.start_job();
    let slot = get_slot_cgroup(context, &job);
    context.cancel_job(&job);
    context.wait_until("! pgrep -x condor_starter");

    // A leftover slot cgroup that the user owns, with a process tree that has HTCondor's names.
    context.run_with_undo(
        &format!("mkdir -p {slot}; chown {user} {slot}"),
        &format!("pkill -KILL -u {user}; sleep 1; rmdir {slot}"),
    );
    let process_tree = "for name in master startd starter; do cp /bin/bash condor_$name; done
        echo 'mkdir dir_$$; cd dir_$$; sleep 6464; :' >job
        ./condor_master -c './condor_startd -c \"./condor_starter job -a slot1_1; :\"; :' &>/dev/null &";
    context.try_as_user(user, process_tree).assert_success();
    context.wait_until(&format!("pgrep -xf 'sleep 6464' >{slot}/cgroup.procs"));
    context.assert_refused("no running job");
    restart_helper_without_records(context);
    context.assert_refused("no running job");
}

fn jobs_that_run_as_shared_accounts_admit_nobody(context: &TestContext) {
    let slot_user = context.add_user();
    let as_other = JobRequest { submit_lines: "run_as_owner = false", ..JobRequest::default() };
    for (config, account) in
        [("# defaults".into(), "nobody"), (format!("NOBODY_SLOT_USER = {slot_user}"), &slot_user)]
    {
        HtCondor.prepare_node(context);
        htcondor::configure(context, &config);
        let id =
            HtCondor.submit_job(context, &context.user, &as_other, "#!/bin/sh\nexec sleep 6464");
        context.wait_until(&format!("pgrep -u {account} -xf 'sleep 6464'"));
        assert_eq!(context.run_as_root(&format!("condor_q {id} -af Owner")), context.user);
        context.assert_refused("no running job");
        assert_eq!(context.run_as_root("nrao-job list --json"), "[]");
    }
    context.run_ssh_as(&slot_user, "true").assert_fails_with("no running job");
}

fn slot_with_a_custom_prefix_admits_its_owner_and_no_slot_account(context: &TestContext) {
    let slot_user = "cpu1_1";
    context.run_as_root(&format!("/opt/vagrant/add-user.sh {slot_user}"));
    // The startd sets STARTER_SLOT_NAME only if the starter's log is not named after the slot.
    let config = "STARTD_RESOURCE_PREFIX = cpu\nSTARTER_LOG_NAME_APPEND = JobId
                  NOBODY_SLOT_USER = $(STARTER_SLOT_NAME)";
    htcondor::configure(context, config);
    let as_other = JobRequest { submit_lines: "run_as_owner = false", ..JobRequest::default() };
    HtCondor.submit_job(context, "alice", &as_other, "#!/bin/sh\nexec sleep 6464");
    context.wait_until(&format!("pgrep -u {slot_user} -xf 'sleep 6464'"));
    context.assert_login_in_job(&context.start_job());
    context.run_ssh_as(slot_user, "true").assert_fails_with("no running job");
}

fn claimed_slot_without_a_job_admits_nobody(context: &TestContext) {
    htcondor::configure(context, "CLAIM_WORKLIFE = 1200");
    let job = context.start_job_with(&JobRequest {
        submit_lines: "keep_claim_idle = 300",
        ..JobRequest::default()
    });
    context.assert_login_in_job(&job);
    context.run_with_undo(&format!("kill {}", job.task_pid), "true");
    let idle =
        format!("condor_status -af State Activity RemoteOwner | grep 'Claimed Idle {}@'", job.user);
    context.wait_until(&idle);
    context.assert_refused("no running job");
    context.run_as_root(&idle);
}
