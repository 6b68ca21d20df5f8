//! Which of several jobs a login gets.

use lab::helper::HELPER_PID;
use lab::{JobRequest, Node, slurm};

use crate::context::{CONFIG_PATH, TestContext};
use crate::{Scenario, scenarios};

pub const PIN: &[Scenario] = scenarios![pin_lasts_until_it_is_cleared_or_its_job_ends];
pub const TWO_NODES: &[Scenario] = scenarios![login_from_a_job_on_another_node_joins_that_job];

fn pin_lasts_until_it_is_cleared_or_its_job_ends(context: &TestContext) {
    let (first, second) = (context.start_job(), context.start_job());
    let pin = format!("nrao-job use {}", first.id);
    context.try_as_user("alice", &pin).assert_fails_with("you have no job on this node");
    context
        .try_as_user(&context.user, "nrao-job use 99999")
        .assert_fails_with("is not one of your jobs here");
    context.assert_login_in_job(&second);

    assert!(context.run_ssh(&pin).assert_success().ends_with(&format!("job {}.", first.id)));
    context.run_as_root(&format!("kill -KILL {HELPER_PID}"));
    context.wait_until("nrao-job list | grep pinned");
    context.assert_login_in_job(&first);
    let terminal_output = context.run_interactive_shell("true");
    let expected = format!("You also have {} job {} here.", context.scheduler.name(), second.id);
    assert!(terminal_output.contains(&expected), "{terminal_output}");

    context.try_as_user(&context.user, "nrao-job use --clear").assert_success();
    context.assert_login_in_job(&second);
    context.try_as_user(&context.user, &pin).assert_success();
    context.cancel_job(&first);
    context.assert_login_in_job(&second);
    // No file is setuid or setgid. The image excludes the package's documentation files.
    let modes = context.run_as_root("dpkg -L pam-nrao-job | grep -v /share/ | xargs stat -c %A");
    assert!(modes.contains("-rwxr-xr-x") && !modes.contains(['s', 'S']), "{modes}");
}

fn login_from_a_job_on_another_node_joins_that_job(context: &TestContext) {
    let TestContext { user, uid, .. } = context;
    let peer = context.boot_peer();
    context.create_ssh_key();
    context.edit_file("/etc/hosts", "/opt/guest/join-network.sh node");
    // Only the backfill scheduler starts a heterogeneous job.
    let config = "PrologFlags=Contain\nNodeName=peer CPUs=2 RealMemory=32000\n\
                    SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,bf_interval=1";
    slurm::configure(context, config);
    let key = Node::quote_shell(&context.run_as_root(&format!("cat ~{user}/.ssh/*.pub")));
    peer.run_as_root(&format!(
        "systemctl stop slurmctld; /opt/guest/join-network.sh peer; nrao-job enable
         echo '{config}' >/etc/slurm/site.conf; rm /etc/slurm/gres.conf; systemctl restart slurmd
         useradd -m -s /bin/bash -u {uid} {user}; /opt/vagrant/add-user.sh {user}
         echo {key} >>~{user}/.ssh/authorized_keys
         echo 'timeout_seconds = 30' >{CONFIG_PATH}"
    ));
    context.wait_until("sinfo -h -n peer -o %t | grep -x idle");

    // Each job logs in to the peer when its trigger file appears, as mpirun would.
    let script = "#SBATCH --nodes=2
        while sleep 0.5; do [ ! -e go-$SLURM_JOB_ID ] || { rm go-$SLURM_JOB_ID
            ssh peer 'echo $SLURM_JOB_ID' >got; mv got got-$SLURM_JOB_ID; }; done &";
    let [first, second] =
        [(); 2].map(|()| context.start_job_with(&JobRequest { script, ..JobRequest::default() }));
    let log_in_from_first_job = || {
        let id = &first.id;
        context.run_as_root(&format!("touch ~{user}/go-{id}"));
        context.wait_until(&format!("cat ~{user}/got-{id}; rm ~{user}/got-{id}"))
    };
    let log_in_from_no_job =
        || context.try_as_user(user, "ssh peer 'echo $SLURM_JOB_ID'").assert_success();
    assert_eq!(log_in_from_no_job(), second.id);
    peer.try_as_user(user, &format!("nrao-job use {}", second.id)).assert_success();
    assert_eq!(log_in_from_first_job(), first.id);

    // Another user's job is not selected, even if the connection comes from it.
    context.run_as_root(&format!(
        "install -o alice -m 600 ~{user}/.ssh/id_ed25519 ~{user}/.ssh/config ~alice/.ssh"
    ));
    let from_alice = format!("srun -w node ssh {user}@peer 'echo $SLURM_JOB_ID'");
    assert_eq!(context.try_as_user("alice", &from_alice).assert_success(), second.id);

    peer.run_as_root(&format!(
        "rm {CONFIG_PATH}; systemctl restart nrao-session-helper
         nft 'add table inet lab; add chain inet lab out {{ type filter hook output priority 0; }}
              add rule inet lab out ip daddr 192.168.77.1 tcp dport 6818 drop'"
    ));
    assert_eq!(log_in_from_first_job(), second.id);
    peer.run_as_root("nft delete table inet lab");
    slurm::cancel_all(context);

    // The components of a heterogeneous job cannot share a node.
    let submit = "sbatch --parsable -w node : -w peer --wrap 'sleep 999'";
    let component = context.try_as_user(user, submit).assert_success() + "+1";
    peer.wait_until("nrao-job list | grep running");
    peer.try_as_user(user, &format!("nrao-job use {component}")).assert_success();
    context.run_as_root(&format!(
        "squeue -h -o '%A %i' | grep -xF '{} {component}'",
        log_in_from_no_job()
    ));
    slurm::cancel_all(context);
}
