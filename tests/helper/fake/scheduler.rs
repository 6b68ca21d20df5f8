//! The fake scheduler. It sends no event for a job's start or end: tests run the scans.

use std::collections::BTreeSet;
use std::time::Duration;

use nix::unistd::Pid;
use nrao_protocol::deadline::Deadline;
use nrao_protocol::finding::Finding;
use nrao_protocol::ids::SchedulerKind;
use nrao_protocol::limits::Limits;
use nrao_protocol::message::{Connection, SessionOptions};
use nrao_session_helper::model::{AttachReason, Job, JobUnavailable};
use nrao_session_helper::scheduler::{
    JOB_VARIABLES, JobEnvironment, JobHandle, KnownJob, Scan, Scheduler, SchedulerError,
    TargetCgroups,
};
use nrao_session_helper::system::cgroup::Cgroup;
use nrao_session_helper::system::cgroup::memory::LoginMemory;
use nrao_session_helper::system::events::Events;

use super::{FakeJob, Fault, JOB_MEMORY, JobState};
use crate::harness::NodeRef;

pub struct FakeScheduler {
    pub kind: SchedulerKind,
    pub node: NodeRef,
    pub events: Events,
}

impl Scheduler for FakeScheduler {
    fn get_kind(&self) -> SchedulerKind {
        self.kind
    }

    fn get_submit_command(&self) -> Option<&'static str> {
        (self.kind == SchedulerKind::Slurm).then_some("sbatch")
    }

    fn is_on_node(&self, _: &Job, node_name: &str) -> bool {
        node_name == "node"
    }

    fn find_source_job(&self, _: Connection, _: Duration) -> Option<String> {
        self.node.lock().source_job.clone()
    }

    fn diagnose(&self) -> Vec<Finding> {
        Vec::new()
    }

    fn get_events(&self) -> &Events {
        &self.events
    }

    fn scan(&self, _: &[KnownJob]) -> Result<Scan, SchedulerError> {
        self.events.take()?;
        let (mut state, mut scan) = (self.node.lock(), Scan::new(Duration::from_secs(10)));
        state.check_fault(Fault::Scan(self.kind))?;
        for fake in state.jobs.values().filter(|fake| fake.job.id.scheduler == self.kind) {
            scan.jobs.push(fake.job.clone());
            scan.login_states.extend(fake.login_state.map(|state| (fake.job.key.clone(), state)));
        }
        Ok(scan)
    }

    fn open(
        &self,
        job: &Job,
        deadline: Deadline,
    ) -> Result<Box<dyn JobHandle + '_>, JobUnavailable> {
        let fake = self.node.lock().jobs.get(&job.key).cloned().ok_or(JobUnavailable::Ending)?;
        let mut handle =
            FakeHandle { node: &self.node, fake, is_reservation: job.flags.reservation };
        handle.check_running(deadline)?;
        Ok(Box::new(handle))
    }

    fn find_login_memory(&self, target: &Cgroup) -> Option<LoginMemory> {
        // Only the memory tests create the cgroups' files.
        let memory =
            LoginMemory { job: target.parent(), logins: target.clone(), is_oom_fatal: false };
        target.exists().then_some(memory)
    }

    fn has_later_run(&self, job: &Job) -> bool {
        self.node.lock().jobs.values().any(|fake| fake.job.id == job.id)
    }

    fn remove_parent_cgroup(&self, removed: &Cgroup) {
        self.node.lock().cgroups.remove(&removed.parent());
    }
}

struct FakeHandle<'a> {
    node: &'a NodeRef,
    fake: FakeJob,
    is_reservation: bool,
}

impl JobHandle for FakeHandle<'_> {
    fn get_cgroups(&self) -> Vec<Cgroup> {
        vec![self.fake.cgroup.clone()]
    }

    fn get_job_variable(&self) -> (&'static str, String) {
        (JOB_VARIABLES[0], self.fake.job.id.id.clone())
    }

    fn is_reservation(&self) -> bool {
        self.is_reservation
    }

    fn read_limits(&self) -> Limits {
        Limits { cpus: Some(1), memory_bytes: Some(JOB_MEMORY) }
    }

    fn read_cpus(&self) -> Option<BTreeSet<u32>> {
        Some([self.fake.gpu as u32].into())
    }

    fn read_environment(
        &mut self,
        _: &SessionOptions,
        _: Deadline,
    ) -> Result<JobEnvironment, JobUnavailable> {
        let (name, value) = self.get_job_variable();
        Ok(JobEnvironment { variables: vec![(name.into(), value)], ..JobEnvironment::default() })
    }

    fn find_target(&mut self, reason: AttachReason) -> Result<TargetCgroups, JobUnavailable> {
        let name = if reason == AttachReason::TaskMigration { "task" } else { "logins" };
        let managed = vec![self.fake.cgroup.child(name)];
        Ok(TargetCgroups::new(managed, "logins".into(), &self.fake.supervisor_cgroups))
    }

    fn adopt(&mut self, _: Pid, _: AttachReason, _: Deadline) -> Result<bool, JobUnavailable> {
        let mut state = self.node.lock();
        state.run_hook("adopt");
        Ok(state.faults.contains(&Fault::FalseAdoption))
    }

    fn check_running(&mut self, _: Deadline) -> Result<(), JobUnavailable> {
        let mut state = self.node.lock();
        state.check_fault(Fault::JobDaemon)?;
        match state.jobs.get(&self.fake.job.key).map(|fake| fake.state) {
            Some(JobState::Running) => Ok(()),
            Some(JobState::Starting) => Err(JobUnavailable::Starting),
            Some(JobState::Suspended) => Err(JobUnavailable::Suspended),
            Some(JobState::Ending) | None => Err(JobUnavailable::Ending),
        }
    }
}
