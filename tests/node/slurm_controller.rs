//! Which controller the helper queries, and what it asks for.

use std::collections::BTreeMap;

use lab::slurm;

use crate::context::TestContext;
use crate::doctor::assert_healthy;
use crate::slurm_only::{allocate_job, start_step};
use crate::{Scenario, scenarios};

pub const ALL: &[Scenario] = scenarios![
    helper_loads_no_node_table_and_no_queue_among_ten_thousand_nodes,
    configless_node_ignores_a_leftover_slurm_conf,
];

/// The requests since `sdiag --reset`, by type.
fn count_requests(context: &TestContext) -> BTreeMap<String, u32> {
    let parse_line = |line: &str| {
        let count = line.split("count:").nth(1)?.split_whitespace().next()?.parse().ok()?;
        Some((line.split_whitespace().next()?.into(), count))
    };
    context.run_as_root("sdiag | grep REQUEST_").lines().filter_map(parse_line).collect()
}

fn helper_loads_no_node_table_and_no_queue_among_ten_thousand_nodes(context: &TestContext) {
    context.edit_file("/etc/slurm/cgroup.conf", "sed -i /ConstrainDevices/d $file");
    context.run_with_undo(
        "seq -f 'NodeName=far%05g CPUs=64 State=FUTURE' 10000 >/etc/slurm/far.conf",
        "sed -i /far.conf/d /etc/slurm/site.conf; rm /etc/slurm/far.conf",
    );
    // scontrol parses all those lines.
    context.write_config("timeout_seconds = 60");
    // Without an extern step and `ConstrainDevices`, the helper needs the controller most.
    slurm::configure(context, "Include far.conf");
    context.run_as_root("systemctl restart nrao-session-helper; sdiag --reset");

    let id = allocate_job(context);
    start_step(context, &id);
    for _ in 0..3 {
        assert_eq!(context.run_ssh("echo $CUDA_VISIBLE_DEVICES").assert_success(), "0");
    }
    let during_job = count_requests(context);
    assert_eq!(during_job.get("REQUEST_JOB_INFO_SINGLE"), Some(&1), "{during_job:?}");

    context.run_as_root(&format!("scancel {id}"));
    context.wait_for_cleanup();
    let requests = count_requests(context);
    // A query that times out on a slow guest is repeated. squeue also loads the partitions.
    assert!((2..=4).contains(&requests["REQUEST_JOB_INFO_SINGLE"]), "{requests:?}");
    assert!((1..=3).contains(&requests["REQUEST_PARTITION_INFO"]), "{requests:?}");
    for dump in ["REQUEST_NODE_INFO", "REQUEST_JOB_INFO"] {
        assert!(requests.get(dump).is_none_or(|&count| count == 0), "{requests:?}");
    }
}

fn configless_node_ignores_a_leftover_slurm_conf(context: &TestContext) {
    let conf = "SLURM_CONF=/run/hidden/slurm.conf";
    let restart = "systemctl restart slurmctld slurmd nrao-session-helper";
    context.run_with_undo(
        &format!(
            "cp -r /etc/slurm /run/hidden; mv /etc/slurm /etc/slurm.off; mkdir /etc/slurm
             echo SlurmctldParameters=enable_configless >>/run/hidden/slurm.conf
             sed -i 's/^PrologFlags.*//' /run/hidden/site.conf
             printf 'ClusterName=sample\\nSlurmctldHost=localhost\\nSlurmctldPort=1\\nProctrackType=proctrack/pgid\\n' >/etc/slurm/slurm.conf
             echo {conf} >/etc/default/slurmctld
             echo 'SLURMD_OPTIONS=\"--conf-server node\"' >/etc/default/slurmd; {restart}"
        ),
        &format!(
            "rm -rf /etc/slurm /etc/default/slurm{{d,ctld}} /run/hidden /run/slurm/conf; \
             mv /etc/slurm.off /etc/slurm; {restart}"
        ),
    );
    context.wait_until(&format!("{conf} sinfo -h -o %t | grep -x idle"));
    context.wait_until("nrao-job doctor");
    assert_healthy(context);

    // Only the right controller can report the end of a job that has neither a script nor an extern step.
    let srun = format!("{conf} srun sleep 999 </dev/null &>/dev/null &");
    context.try_as_user(&context.user, &srun).assert_success();
    context.wait_until("nrao-job list | grep running");
    let id = context.run_ssh("echo $SLURM_JOB_ID").assert_success();
    context.run_as_root(&format!("{conf} scancel {id}"));
    context.wait_for_cleanup();
}
