//! Samples each job's CPU counter, and runs `idle_command` when a job becomes idle or busy again.

use std::collections::BTreeMap;
use std::error::Error;
use std::time::{Duration, Instant};

use nrao_protocol::deadline::Deadline;

use super::Worker;
use crate::context::Context;
use crate::model::{Job, JobKey};
use crate::policy::idleness::{CpuUse, is_reported, update_activity};
use crate::system::cgroup::Cgroup;

const MIN_INTERVAL: Duration = Duration::from_secs(5);
const MAX_INTERVAL: Duration = Duration::from_secs(60);
const OPEN_TIMEOUT: Duration = Duration::from_millis(500);

pub struct IdleMonitor<'a> {
    context: &'a Context,
    samples: BTreeMap<JobKey, Sample>,
}

struct Sample {
    cgroups: Vec<Cgroup>,
    time: Instant,
    cpu_time: Duration,
}

impl Worker for IdleMonitor<'_> {
    fn run_pass(&mut self) -> Duration {
        let report_after = self.get_report_threshold();
        let mut previous_samples = std::mem::take(&mut self.samples);
        for job in self.context.registry.take_snapshot(None).jobs {
            // Each job that times out costs `OPEN_TIMEOUT`.
            self.context.health.record_progress(Self::NAME);
            let previous = previous_samples.remove(&job.key);
            let Some(sample) = self.take_sample(&job, previous.as_ref()) else { continue };
            if let Some(previous) = previous
                && let Err(error) = self.update_job(&job, &previous, &sample, report_after)
            {
                log::error!("failed to report the idleness of {}: {error}", job.id);
            }
            self.samples.insert(job.key, sample);
        }
        report_after.map_or(MAX_INTERVAL, |after| (after / 4).clamp(MIN_INTERVAL, MAX_INTERVAL))
    }
}

impl<'a> IdleMonitor<'a> {
    pub const NAME: &'static str = "idle-monitor";

    pub fn new(context: &'a Context) -> Self {
        Self { context, samples: BTreeMap::new() }
    }

    fn get_report_threshold(&self) -> Option<Duration> {
        let config = self.context.node.config.get();
        let is_enabled = config.idle_command.is_some() && !self.context.node.is_audit();
        config.idle_after.filter(|_| is_enabled).map(|after| Duration::from_secs(after.0))
    }

    fn take_sample(&self, job: &Job, previous: Option<&Sample>) -> Option<Sample> {
        let Context { node, registry, .. } = self.context;
        let cgroups = match previous {
            Some(previous) => previous.cgroups.clone(),
            None => registry.open(job, Deadline::after(OPEN_TIMEOUT)).ok()?.get_cgroups(),
        };
        let cpu_time = cgroups.iter().find_map(|cgroup| node.kernel.read_cpu_time(cgroup))?;
        Some(Sample { cgroups, time: node.clock.now(), cpu_time })
    }

    fn update_job(
        &self,
        job: &Job,
        previous: &Sample,
        sample: &Sample,
        report_after: Option<Duration>,
    ) -> Result<(), Box<dyn Error>> {
        let Context { node, registry, .. } = self.context;
        let usage = CpuUse {
            cpu_time: sample.cpu_time.saturating_sub(previous.cpu_time),
            interval: sample.time - previous.time,
            end: node.clock.get_wall_time(),
        };
        let (old, idle_fraction) = (job.flags.activity, node.config.get().get_idle_cpu_fraction());
        let new = update_activity(old, &usage, idle_fraction, report_after);
        // A suspended job is not idle by its owner's choice.
        let is_unavailable = || registry.open(job, Deadline::after(2 * OPEN_TIMEOUT)).is_err();
        if new == old || (is_reported(new) && is_unavailable()) {
            return Ok(());
        }
        if is_reported(new) != is_reported(old) {
            self.run_idle_command(job, if is_reported(new) { "idle" } else { "awake" })?;
        }
        Ok(registry.update_flags(job.owner, |key, flags| {
            if *key == job.key {
                flags.activity = new;
            }
        })?)
    }

    /// In a unit of its own, the command has none of the helper's restrictions and cannot block it.
    fn run_idle_command(&self, job: &Job, event: &str) -> Result<(), Box<dyn Error>> {
        let (node, config) = (&self.context.node, self.context.node.config.get());
        let Some(program) = config.idle_command.clone() else { return Ok(()) };
        let (program, user) =
            (program.to_string_lossy(), node.accounts.find_account(job.owner, config)?);
        let kind = if job.flags.reservation { "reservation" } else { "job" };
        let command =
            [&program, event, job.id.scheduler.as_lowercase(), &job.id.id, &user.name, kind];
        let unit = format!("nrao-job-{event}-{}.service", getrandom::u64()?);
        Ok(node.systemd.run_once(&unit, &format!("{} is {event}", job.id), &command)?)
    }
}
