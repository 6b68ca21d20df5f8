//! Collects what `policy::migration` needs to know of one user's escaped processes.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Duration;

use nix::unistd::Pid;
use nrao_protocol::deadline::Deadline;
use nrao_protocol::ids::Uid;

use crate::attach::LOGIN_OOM_SCORE_ADJ;
use crate::context::Context;
use crate::model::{DeviceSet, Job};
use crate::policy::migration::EscapedProcess;
use crate::scheduler::{JOB_VARIABLES, JobHandle};
use crate::system::cgroup::Cgroup;
use crate::system::cgroup::membership::is_within;
use crate::system::interfaces::ProcessInfo;
use crate::system::timeout::TimedCall;
use crate::workers::user_reconciler::UserReconciler;

pub const QUERY_TIMEOUT: Duration = Duration::from_millis(500);
/// For opening all of a user's jobs, any of which may time out.
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
const ENVIRONMENT_TIMEOUT: Duration = Duration::from_millis(250);
/// A user can open so many that checking them all would delay the other users.
const MAX_DESCRIPTORS: usize = 10_000;
const MAX_ANCESTORS: usize = 32;

pub struct OpenJob<'a> {
    pub job: Job,
    pub handle: Box<dyn JobHandle + 'a>,
    cgroups: Vec<Cgroup>,
}

/// Lives for one time slice.
pub struct ProcessInspector<'a> {
    context: &'a Context,
    uid: Uid,
    environment_reader: &'a TimedCall,
    has_single_origin: bool,
    /// The processes of a scope mostly share their ancestors.
    processes: BTreeMap<Pid, Option<ProcessInfo>>,
    pub jobs: Vec<OpenJob<'a>>,
    /// By the index of the job.
    pub denied_devices: Vec<Option<DeviceSet>>,
}

impl<'a> ProcessInspector<'a> {
    pub fn new(
        reconciler: &'a UserReconciler,
        uid: Uid,
        environment_reader: &'a TimedCall,
    ) -> Self {
        let context = &*reconciler.context;
        let (snapshot, systemd) =
            (context.registry.take_snapshot(Some(uid)), &context.node.systemd);
        // Otherwise a process may come from a job that is not listed, or from another login.
        let has_single_origin = snapshot.jobs.len() == 1
            && snapshot.is_complete()
            && matches!(systemd.has_unmanaged_session(uid), Ok(false))
            && matches!(systemd.has_linger(uid), Ok(false));
        let deadline = Deadline::after(OPEN_TIMEOUT);
        let open_job = |job| {
            let deadline = Deadline::after(QUERY_TIMEOUT.min(deadline.remaining()));
            let handle = context.registry.open(&job, deadline).ok()?;
            Some(OpenJob { cgroups: handle.get_cgroups(), job, handle })
        };
        let jobs: Vec<_> = snapshot.jobs.into_iter().filter_map(open_job).collect();
        let denied_devices =
            jobs.iter().map(|open| reconciler.get_denied_devices(&open.job)).collect();
        let processes = BTreeMap::new();
        Self {
            context,
            uid,
            environment_reader,
            has_single_origin,
            processes,
            jobs,
            denied_devices,
        }
    }

    pub fn inspect_process(&mut self, pid: Pid) -> EscapedProcess {
        let kernel = &self.context.node.kernel;
        let has_single_origin = self.has_single_origin;
        let mut process = EscapedProcess { has_single_origin, ..EscapedProcess::default() };
        let (mut ancestors, mut next) = (Vec::new(), Some(pid));
        while let Some(pid) = next.filter(|_| ancestors.len() < MAX_ANCESTORS)
            && process.ancestor_job.is_none()
            && let Some(info) =
                self.processes.entry(pid).or_insert_with(|| kernel.read_process(pid))
        {
            process.ancestor_job = (self.jobs.iter()).position(|job| {
                is_within(&info.cgroups, &job.cgroups) || job.handle.is_supervisor(pid)
            });
            process.has_root_ancestor |= pid.as_raw() != 1 && info.real_uid.is_root();
            ancestors.push(pid);
            next = info.parent;
        }
        // The remaining facts are slow to read, so they are read only where they can matter.
        if process.ancestor_job.is_none() && !has_single_origin && !self.jobs.is_empty() {
            process.environment_jobs = self.match_environment(ancestors).unwrap_or_default();
        }
        if !self
            .denied_devices
            .iter()
            .all(|denied| denied.as_ref().is_some_and(DeviceSet::is_empty))
        {
            process.open_devices = kernel.read_open_devices(pid, MAX_DESCRIPTORS);
        }
        // pam_loginuid sets `loginuid` for logins and the user manager, and no user can change it.
        process.is_from_login = kernel.read_process_number(pid, "loginuid")
            == Some(self.uid.0.into())
            || kernel.read_process_number(pid, "oom_score_adj") == Some(LOGIN_OOM_SCORE_ADJ);
        process
    }

    /// The jobs that the environment of the nearest of `ancestors` with a job variable names.
    fn match_environment(&self, ancestors: Vec<Pid>) -> Option<Vec<usize>> {
        let (kernel, uid) = (Arc::clone(&self.context.node.kernel), self.uid);
        let read = move || {
            ancestors.iter().find_map(|&pid| kernel.read_environment(pid, uid, &JOB_VARIABLES))
        };
        let environment = self.environment_reader.run(ENVIRONMENT_TIMEOUT, read).ok()??;
        let is_named = |&index: &usize| {
            let (name, value) = self.jobs[index].handle.get_job_variable();
            environment.get(OsStr::new(name)).is_some_and(|actual| actual == value.as_str())
        };
        Some((0..self.jobs.len()).filter(is_named).collect())
    }
}
