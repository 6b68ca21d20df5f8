//! The scheduler operations that scenarios use, so that each scenario is written once.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::Node;

/// A job of one CPU that runs a script and then sleeps.
pub struct JobRequest<'a> {
    pub memory_mb: u32,
    pub gpus: u32,
    pub script: &'a str,
    /// Additional lines for HTCondor's submit file.
    pub submit_lines: &'a str,
}

impl Default for JobRequest<'_> {
    fn default() -> Self {
        Self { memory_mb: 300, gpus: 0, script: "", submit_lines: "" }
    }
}

pub struct Job {
    pub id: String,
    pub user: String,
    /// The pid of the job's sleeping task.
    pub task_pid: String,
}

pub trait Scheduler: Sync {
    /// The scheduler's name in the product's messages.
    fn name(&self) -> &'static str;

    /// Identifies the scheduler's configuration in test names.
    fn label(&self) -> &'static str;

    /// Configures the scheduler. The node must have no job.
    fn prepare_node(&self, node: &Node);

    /// Submits a script and returns the job's id.
    fn submit_job(&self, node: &Node, user: &str, request: &JobRequest, script: &str) -> String;

    /// The admin's commands that take a job's id.
    fn cancel_command(&self) -> &'static str;
    fn suspend_command(&self) -> &'static str;
    fn resume_command(&self) -> &'static str;

    /// Whether the cgroup path component `name` is the job's own cgroup.
    fn is_job_cgroup(&self, job: &Job, name: &str) -> bool;

    /// Asserts that the scheduler accounts process `pid` to the job.
    fn assert_accounted(&self, node: &Node, job: &Job, pid: &str);

    /// Asserts that a login's environment variables identify the job.
    fn assert_variables(&self, node: &Node, job: &Job, get_variable: &dyn Fn(&str) -> String);

    /// Asserts that a job whose script is exiting is recorded as completed.
    fn assert_completes(&self, node: &Node, id: &str);

    /// Asserts that the node accepts new jobs.
    fn assert_healthy(&self, node: &Node);

    /// Waits until the helper has resolved the job's id, if the scheduler resolves it
    /// asynchronously.
    fn wait_for_job_id(&self, _: &Node, _: &Job) {}

    /// Submits a job and waits until its script has run.
    fn start_job(&self, node: &Node, user: &str, request: &JobRequest) -> Job {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let marker =
            format!("task-{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let script =
            format!("#!/bin/bash -e\n{}\nexec -a {marker} sleep infinity\n", request.script);
        let id = self.submit_job(node, user, request, &script);
        let task_pid = node.wait_until(&format!("pgrep -u {user} -xf '{marker} infinity'"));
        let job = Job { id, user: user.into(), task_pid };
        self.wait_for_job_id(node, &job);
        job
    }

    /// Cancels a job and waits until its task has exited.
    fn cancel_job(&self, node: &Node, job: &Job) {
        node.run_as_root(&format!("{} {}", self.cancel_command(), job.id));
        node.wait_until(&format!("test ! -e /proc/{}", job.task_pid));
    }
}
