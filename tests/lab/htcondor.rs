//! HTCondor on a lab node.

use crate::{BackgroundProcess, Job, JobRequest, Node, Scheduler};

pub struct HtCondor;

/// The prefix of an installation on the host to use instead of Debian's.
pub fn get_custom_prefix() -> Option<String> {
    std::env::var("HTCONDOR_PREFIX").ok().filter(|prefix| !prefix.is_empty())
}

const SITE_CONFIG: &str = "/etc/condor/config.d/99-site";

/// Writes `config` to `SITE_CONFIG`, and waits until the node accepts jobs.
pub fn configure(node: &Node, config: &str) {
    let config = Node::quote_shell(config);
    node.run_as_root(&format!(
        "[ \"$(cat {SITE_CONFIG})\" != {config} ] || exit 0
         echo {config} >{SITE_CONFIG}
         systemctl restart condor"
    ));
    HtCondor.assert_healthy(node);
}

impl Scheduler for HtCondor {
    fn name(&self) -> &'static str {
        "HTCondor"
    }

    fn label(&self) -> &'static str {
        "htcondor"
    }

    fn prepare_node(&self, node: &Node) {
        if !node.try_as_root("test -e /etc/condor/config.d/50-lab").is_success() {
            if let Some(prefix) = get_custom_prefix() {
                node.upload_directory(&prefix, "/opt/htcondor");
            }
            node.run_as_root("/opt/vagrant/provision/htcondor.sh");
        }
        node.wait_until("! pgrep -x condor_starter || { condor_rm -all; false; }");
        configure(node, "# defaults");
    }

    fn submit_job(&self, node: &Node, user: &str, request: &JobRequest, script: &str) -> String {
        let JobRequest { memory_mb, gpus, submit_lines, .. } = request;
        let description = Node::quote_shell(&format!(
            "executable = $ENV(script)\nrequest_memory = {memory_mb}\nrequest_gpus = {gpus}\n\
             should_transfer_files = yes\ntransfer_output_files = \"\"\n{submit_lines}\nqueue"
        ));
        let save =
            format!("export script=$(mktemp -p .); echo {} >$script", Node::quote_shell(script));
        let ids = node
            .try_as_user(user, &format!("{save}; condor_submit -terse <<<{description}"))
            .assert_success();
        ids.split(' ').next().expect("a job id").into()
    }

    fn cancel_command(&self) -> &'static str {
        "condor_rm"
    }

    fn suspend_command(&self) -> &'static str {
        "condor_suspend"
    }

    fn resume_command(&self) -> &'static str {
        "condor_continue"
    }

    fn is_job_cgroup(&self, _: &Job, name: &str) -> bool {
        name.contains("_condor_execute_")
    }

    fn assert_accounted(&self, node: &Node, job: &Job, _: &str) {
        // The job itself only sleeps.
        let workload =
            "$x = 1; $x x= 120 << 20; 1 until (times)[0] > 3; $| = 1; print qq(done\\n); <STDIN>";
        let mut login = node.build_ssh_command(&job.user, "");
        let _login = BackgroundProcess::start(login.arg(format!("perl -e '{workload}'")));
        // On cgroup v1 HTCondor reports the memory of the slot's cgroup without its children.
        let megabytes = if node.platform.cgroup_v2 { 120 } else { 0 };
        let usage_constraint = format!("'MemoryUsage >= {megabytes} && RemoteUserCpu >= 3'");
        node.wait_until(&format!(
            "condor_q {} -af {usage_constraint} MemoryUsage RemoteUserCpu | grep ^true",
            job.id
        ));
    }

    fn assert_variables(&self, node: &Node, job: &Job, get_variable: &dyn Fn(&str) -> String) {
        let task_environment =
            node.run_as_root(&format!("tr '\\0' '\\n' </proc/{}/environ", job.task_pid));
        for name in ["_CONDOR_SCRATCH_DIR", "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"] {
            let assignment = format!("{name}={}", get_variable(name));
            assert!(
                task_environment.lines().any(|line| line == assignment),
                "{assignment}\n{task_environment}"
            );
        }
    }

    fn assert_completes(&self, node: &Node, id: &str) {
        let (held, completed) = (5, "4");
        let query = format!("{id} -af JobStatus");
        let get_status =
            format!("condor_q {query} | grep -x {held} || condor_history {query} | grep .");
        assert_eq!(node.wait_until(&get_status), completed);
    }

    fn assert_healthy(&self, node: &Node) {
        node.wait_until("condor_status -af State | grep Unclaimed");
    }

    fn wait_for_job_id(&self, node: &Node, job: &Job) {
        node.wait_until(&format!("nrao-job list | grep -E '^htcondor +{} '", job.id));
    }
}
