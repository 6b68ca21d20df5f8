//! The first half of a pass: measures the user's jobs and reads the node's state.

use std::sync::Arc;
use std::time::Duration;

use nrao_protocol::deadline::Deadline;
use nrao_protocol::ids::JobId;

use super::pass::{ENDED_JOBS_KEY, Pass, ReconcileError};
use crate::context::Context;
use crate::model::{DeviceFiles, Job, JobKey, JobResources, JobUnavailable};
use crate::policy::user_plan::{ManagerDependents, Observed, UserJob, needs_limits};
use crate::state::registry::ScanStatus;
use crate::system;
use crate::system::cgroup::PinnedCgroup;
use crate::system::devices::select_gpu_files;

const QUERY_TIMEOUT: Duration = Duration::from_secs(1);
/// Lets the passes of one resync share a listing of `/dev`.
const MAX_DEVICE_LIST_AGE: Duration = Duration::from_secs(5);

impl Pass {
    pub(super) fn observe_user(&mut self, context: &Context) -> (Vec<UserJob>, Observed) {
        let (node, uid) = (&context.node, self.uid);
        let has_limits = needs_limits(&self.user.state, &self.list_jobs());
        let present_devices = if has_limits { self.list_devices(context) } else { Arc::default() };
        if has_limits {
            self.measure_jobs(context, &present_devices);
        }
        let jobs = self.list_jobs();
        let ended_resources = self.user.resources.get(&JobKey(ENDED_JOBS_KEY.into())).cloned();

        // The first login waits for this pass, so it reads only what its plan can depend on.
        let is_measured = jobs.iter().any(|job| job.resources.is_some());
        let has_ended_job = ended_resources.is_some();
        let read_dependents = || {
            let has_unmanaged_session = node.systemd.has_unmanaged_session(uid)?;
            system::Result::Ok(ManagerDependents {
                has_unmanaged_session,
                has_graphical_session: has_unmanaged_session
                    && has_ended_job
                    && node.systemd.has_graphical_session(uid)?,
                has_linger: !is_measured && node.systemd.has_linger(uid)?,
            })
        };
        let dependents = (jobs.is_empty() || has_ended_job || (has_limits && !is_measured))
            .then(read_dependents)
            .and_then(|result| result.map_err(|error| self.record_error(error)).ok());
        let gpu_files = select_gpu_files(&present_devices);
        let gpus = present_devices.iter().filter(|(_, path)| gpu_files.contains(path));
        let gpu_devices = gpus.map(|(&device, _)| device).collect();

        let snapshot = context.registry.take_snapshot(Some(uid));
        let is_complete =
            |id: &JobId| snapshot.scans.get(&id.scheduler) == Some(&ScanStatus::Complete);
        let is_own_scan_complete = snapshot.jobs.is_empty()
            && match &self.user.ended_job_ids[..] {
                // After a restart the scheduler of the user's last job is not known.
                [] => snapshot.is_complete(),
                ids => !snapshot.is_pending() && ids.iter().all(is_complete),
            };
        self.user.keep_alive.retain(|&kind| node.systemd.has_keep_alive(uid, kind));
        let config = &self.inputs.config;
        let observed = Observed {
            now: node.clock.now(),
            memory_percent: config.get_manager_memory_percent(),
            is_audit: self.inputs.is_audit,
            // A draining helper does not see new jobs.
            is_reaper_enabled: !config.reap_directories.is_empty()
                && !self.inputs.is_audit
                && !node.is_draining(),
            has_pending_cleanup: self.inputs.has_pending_cleanup,
            is_own_scan_complete,
            are_all_scans_complete: snapshot.is_complete(),
            has_keep_alive_marker: context.user_store.has_keep_alive_marker(uid),
            running_keep_alive: self.user.keep_alive.clone(),
            ended_resources,
            present_devices,
            gpu_devices,
            manager_memory: if has_limits { node.systemd.read_manager_memory(uid) } else { 0 },
            are_limits_verified: self.user.are_limits_verified,
            dependents,
        };
        (jobs, observed)
    }

    fn list_jobs(&self) -> Vec<UserJob> {
        let describe = |job: &Job| UserJob {
            key: job.key.clone(),
            has_logins: self.inputs.jobs_with_logins.contains(&job.key),
            is_reservation: job.flags.reservation,
            has_waiting_login: self.awaited_job.as_ref() == Some(&job.key),
            resources: self.user.resources.get(&job.key).cloned(),
        };
        self.inputs.jobs.iter().map(describe).collect()
    }

    /// After a failure the last listing applies. An allow list from too few devices is safe.
    fn list_devices(&mut self, context: &Context) -> Arc<DeviceFiles> {
        let has_new_job =
            self.inputs.jobs.iter().any(|job| !self.user.resources.contains_key(&job.key));
        let max_age = if has_new_job { Duration::ZERO } else { MAX_DEVICE_LIST_AGE };
        context.node.kernel.list_devices(max_age).unwrap_or_else(|error| {
            self.record_error(error);
            let applied = self.user.state.get_applied();
            applied.map_or_default(|applied| Arc::clone(&applied.limits.present_devices))
        })
    }

    fn measure_jobs(&mut self, context: &Context, devices: &Arc<DeviceFiles>) {
        let jobs = self.inputs.jobs.clone();
        let is_running = |key: &JobKey| jobs.iter().any(|job| job.key == *key);
        self.user.measurements.retain(|key, _| is_running(key));
        let ended: Vec<_> = self.user.resources.extract_if(.., |key, _| !is_running(key)).collect();
        ended.into_iter().for_each(|(_, resources)| self.add_ended_resources(resources));

        let time_limit = context.node.clock.now() + QUERY_TIMEOUT;
        for job in &jobs {
            let is_current =
                self.user.measurements.get(&job.key).is_some_and(|(cgroup, listing)| {
                    listing == devices && context.node.kernel.is_unchanged(cgroup)
                });
            if is_current {
                continue;
            }
            // The remaining jobs must not delay a login.
            if context.node.clock.now() > time_limit && !self.user.measurements.is_empty() {
                self.needs_retry = true;
                break;
            }
            match measure_job(context, job) {
                Ok((cgroup, resources)) => {
                    self.user.measurements.insert(job.key.clone(), (cgroup, Arc::clone(devices)));
                    let previous = self.user.resources.insert(job.key.clone(), resources.clone());
                    if let Some(previous) = previous.filter(|previous| *previous != resources) {
                        self.add_ended_resources(previous);
                    }
                }
                Err(error @ JobUnavailable::Failed(_)) => {
                    self.record_error(ReconcileError::Measurement(job.id.clone(), error));
                }
                Err(_) => self.needs_retry = true,
            }
        }
    }

    fn add_ended_resources(&mut self, ended: JobResources) {
        let entry = self.user.resources.entry(JobKey(ENDED_JOBS_KEY.into()));
        let intersect = |all: &mut JobResources| {
            all.denied_devices = &all.denied_devices & &ended.denied_devices
        };
        entry.and_modify(intersect).or_insert(ended);
    }
}

fn measure_job(
    context: &Context,
    job: &Job,
) -> Result<(PinnedCgroup, JobResources), JobUnavailable> {
    let mut handle = context.registry.open(job, Deadline::after(QUERY_TIMEOUT))?;
    let (kernel, cgroups) = (&context.node.kernel, handle.get_cgroups());
    let pinned = kernel.pin_cgroup(&handle.get_identity_cgroup().ok_or(JobUnavailable::Ending)?)?;
    let denied_devices = kernel.probe_denied_devices(&cgroups)?;
    let resources =
        JobResources { limits: handle.read_limits(), cpus: handle.read_cpus(), denied_devices };
    // The cgroups of a job that ended meanwhile would have read as having no limits.
    handle.check_running(Deadline::after(QUERY_TIMEOUT)).map(|()| (pinned, resources))
}
