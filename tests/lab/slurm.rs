//! Slurm on a lab node.

use crate::{Job, JobRequest, Node, Scheduler};

pub struct Slurm {
    label: &'static str,
    pub config: &'static str,
    /// The step that a login joins.
    step: &'static str,
}

pub const WITH_CONTAIN: Slurm =
    Slurm { label: "slurm_contain", config: "PrologFlags=Contain", step: "extern" };
pub const PLAIN: Slurm = Slurm { label: "slurm_plain", config: "# defaults", step: "batch" };

/// The prefix of an installation on the host to use instead of Debian's.
pub fn get_custom_prefix() -> Option<String> {
    std::env::var("SLURM_PREFIX").ok().filter(|prefix| !prefix.is_empty())
}

/// Writes `config` to site.conf, and waits until the node accepts jobs.
pub fn configure(node: &Node, config: &str) {
    let config = Node::quote_shell(config);
    node.run_as_root(&format!(
        "[ \"$(cat /etc/slurm/site.conf)\" != {config} ] || exit 0
         echo {config} >/etc/slurm/site.conf
         systemctl reset-failed
         systemctl restart slurmctld slurmd"
    ));
    node.wait_until("sinfo -h -o %t | grep -xE 'idle|mix|alloc'");
}

/// Starts sleeping jobs until `user` has `count`, and waits until they run.
pub fn start_sleeping_jobs(node: &Node, user: &str, count: u32) {
    let missing_count = format!("$(({count} - $(squeue -hr -u {user} | wc -l)))");
    let submit =
        format!("sbatch -o /dev/null --array=1-{missing_count} --wrap 'exec sleep infinity'");
    node.try_as_user(user, &submit).assert_success();
    for running in (1..count).step_by(16).chain([count]) {
        node.wait_until(&format!("[ $(pgrep -cxf -u {user} 'sleep infinity') -ge {running} ]"));
    }
}

pub fn cancel_all(node: &Node) {
    node.wait_until(
        "jobs=$(squeue -h -o %i); [ -z \"$jobs\" ] || { scancel --quiet $jobs; false; }",
    );
}

impl Scheduler for Slurm {
    fn name(&self) -> &'static str {
        "Slurm"
    }

    fn label(&self) -> &'static str {
        self.label
    }

    fn prepare_node(&self, node: &Node) {
        configure(node, self.config);
    }

    fn submit_job(&self, node: &Node, user: &str, request: &JobRequest, script: &str) -> String {
        let gpus =
            if request.gpus > 0 { format!("--gres=gpu:{}", request.gpus) } else { String::new() };
        let sbatch = format!("sbatch --parsable --mem={} {gpus}", request.memory_mb);
        node.try_as_user(user, &format!("{sbatch} <<<{}", Node::quote_shell(script)))
            .assert_success()
    }

    fn cancel_command(&self) -> &'static str {
        "scancel"
    }

    fn suspend_command(&self) -> &'static str {
        "scontrol suspend"
    }

    fn resume_command(&self) -> &'static str {
        "scontrol resume"
    }

    fn is_job_cgroup(&self, job: &Job, name: &str) -> bool {
        // From Slurm 26.05 the name is the job's SLUID: `s` and 13 more characters.
        name == format!("job_{}", job.id) || (name.starts_with('s') && name.len() == 14)
    }

    fn assert_accounted(&self, node: &Node, job: &Job, pid: &str) {
        let sstat = format!("sstat -n -P --pidformat -o pids -j {}.{}", job.id, self.step);
        let pids = node.run_as_root(&sstat);
        assert!(pids.split([',', '|', '\n']).any(|listed| listed == pid), "{pid} is not in {pids}");
    }

    fn assert_variables(&self, _: &Node, job: &Job, get_variable: &dyn Fn(&str) -> String) {
        assert_eq!(get_variable("SLURM_JOB_ID"), job.id);
    }

    fn assert_completes(&self, node: &Node, id: &str) {
        let get_state = format!("squeue -h -t all -j {id} -o %T | grep -vE 'RUNNING|COMPLETING'");
        assert_eq!(node.wait_until(&get_state), "COMPLETED");
    }

    fn assert_healthy(&self, node: &Node) {
        node.wait_until("sinfo -h -o %t | grep -xE 'idle|mix|alloc'");
    }
}
