//! The GPU variables of a login to a Slurm allocation that has no script on the node.

use lab::{Node, slurm};

use crate::context::TestContext;
use crate::{Scenario, scenarios};

pub const ALL: &[Scenario] = scenarios![login_has_the_gpu_variables_of_srun];

const LIST_VARIABLES: &str = "env | grep -E '^(\\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|\
                              ZE_AFFINITY_MASK|CUDA_MPS\\w+|SLURM_GPUS_ON_NODE)=' | sort | xargs";
const GPUS: &str = "Name=gpu File=/dev/nvidia[0-1]";

struct Site<'a> {
    /// The node's `Gres=`.
    node_gres: &'a str,
    gres_conf: &'a str,
    /// Two allocations request this. The login joins the second.
    request: &'a str,
    /// Part of the variables without `ConstrainDevices`.
    expected: &'a str,
}

fn login_has_the_gpu_variables_of_srun(context: &TestContext) {
    let with_flags = format!("{GPUS} Flags=amd_gpu_env");
    let [shards, mps] =
        ["shard Count=8", "mps Count=200"].map(|line| format!("{GPUS}\nName={line}"));
    let mig = "Name=gpu Type=1g.5gb MultipleFiles=/dev/nvidia0,/dev/cap1\n\
               Name=gpu Type=1g.5gb MultipleFiles=/dev/nvidia0,/dev/cap2";
    let sites = [
        ("gpu:2", GPUS, "gpu:1", "ZE_AFFINITY_MASK=1"),
        ("gpu:2", GPUS, "none", ""),
        ("gpu:2", &with_flags, "gpu:1", "ROCR_VISIBLE_DEVICES=1 SLURM"),
        ("gpu:2,shard:8", &shards, "shard:3", "CUDA_VISIBLE_DEVICES=1"),
        ("gpu:2,mps:200", &mps, "mps:30", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=30"),
        ("gpu:1g.5gb:2", mig, "gpu:1", "CUDA_VISIBLE_DEVICES=1"),
        ("", "", "none", ""),
    ];
    context.write_config("timeout_seconds = 60");
    context.run_with_undo("mknod /dev/cap1 c 508 1; mknod /dev/cap2 c 508 2", "rm /dev/cap[12]");
    for (index, (node_gres, gres_conf, request, expected)) in sites.into_iter().enumerate() {
        let site = Site { node_gres, gres_conf, request, expected };
        for is_constrained in [false, true] {
            configure_site(context, &site, is_constrained, index);
            compare_with_srun(context, &site, is_constrained);
        }
    }
}

fn configure_site(context: &TestContext, site: &Site, is_constrained: bool, index: usize) {
    slurm::cancel_all(context);
    let gres =
        if site.node_gres.is_empty() { String::new() } else { format!("Gres={}", site.node_gres) };
    let shared_type = ["shard", "mps"].into_iter().find(|name| site.node_gres.contains(name));
    let types = shared_type.map_or("gpu".into(), |name| format!("gpu,{name}"));
    let constrain = if is_constrained { "yes" } else { "no" };
    let gres_conf = Node::quote_shell(site.gres_conf);
    context.edit_file("/etc/slurm/gres.conf", &format!("echo {gres_conf} >$file"));
    context.edit_file(
        "/etc/slurm/cgroup.conf",
        &format!("sed -i 's/Devices=.*/Devices={constrain}/' $file"),
    );
    context.edit_file(
        "/etc/slurm/slurm.conf",
        &format!("sed -i 's/^GresTypes=.*/GresTypes={types}/; s/32000.*/32000 {gres}/' $file"),
    );
    // The controller would compare the node's GRES with those in its saved state.
    let remove_state = "systemctl stop slurmctld; rm -f /var/lib/slurm/slurmctld/{node,job}_state*";
    context.run_with_undo(remove_state, &format!("{remove_state}; systemctl start slurmctld"));
    slurm::configure(context, &format!("PrologFlags=Contain\n# site {index} {constrain}"));
    context.run_as_root("systemctl restart nrao-session-helper");
}

fn compare_with_srun(context: &TestContext, site: &Site, is_constrained: bool) {
    let salloc = format!(
        "salloc --no-shell -O -I60 --gres={} 2>&1 | grep -oP 'Granted job allocation \\K\\d+'",
        site.request
    );
    // MPS serves only one user at a time.
    let [_, id] = [(); 2].map(|()| context.try_as_user(&context.user, &salloc).assert_success());
    context.wait_until(&format!("nrao-job list | grep -E ' {id} .* running'"));
    let srun = format!("srun --jobid={id} {LIST_VARIABLES}");
    let expected = context.try_as_user(&context.user, &srun).assert_success();
    let label = format!("{:?} with ConstrainDevices={is_constrained}", site.gres_conf);
    assert!(is_constrained || expected.contains(site.expected), "{label}: {expected}");
    assert_eq!(expected.is_empty(), site.expected.is_empty(), "{label}: {expected}");
    let actual = context.run_ssh(&format!("echo $SLURM_JOB_ID; {LIST_VARIABLES}")).assert_success();
    assert_eq!(actual, format!("{id}\n{expected}").trim_end(), "{label}");
}
