//! Tells two runs of a requeued job apart, which have the same id and the same socket names.
//!
//! A run has at most one extern and one batch step on a node, so a second slurmstepd for either is
//! a later run's. A slurmstepd is identified by its start time in clock ticks since boot, which no
//! clock change and no `touch` alters. Other steps come and go within a run, but none starts
//! long before the batch step, or after its end.
//!
//! The key is `NODE_ID-SR`: `S` is `e` (extern), `b` (batch) or `0` for the first slurmstepd that
//! responded, and `R` is its start time in hexadecimal. A format 1 key is only `NODE_ID`, and
//! its run adopts the first slurmstepd that responds.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use nrao_protocol::ids::{JobId, SchedulerKind};

use super::step::{Step, StepSocket};
use super::stepd::Identity;
use crate::model::{Job, JobKey};

const STEP_CODES: [(Step, char); 2] = [(Step::Extern, 'e'), (Step::Batch, 'b')];
/// Longer than the interval between the starts of one run's first step and its batch or extern
/// step, and shorter than the 120 s by which Slurm delays a requeued job.
const MAX_LAUNCH_SKEW: Duration = Duration::from_secs(30);

pub struct KeyParts<'a> {
    /// `NODE_ID`.
    pub prefix: &'a str,
    pub node_name: &'a str,
    pub id: &'a str,
    run: &'a str,
}

impl<'a> KeyParts<'a> {
    pub fn parse(key: &'a JobKey) -> Self {
        // Node names may contain both separators.
        let (node_name, rest) = key.0.rsplit_once('_').unwrap_or_default();
        let (id, run) = rest.split_once('-').unwrap_or((rest, ""));
        let prefix = key.0.get(..node_name.len() + 1 + id.len()).unwrap_or_default();
        Self { prefix, node_name, id, run }
    }
}

pub struct Run {
    pub job: Job,
    /// Of the slurmstepd in the key. 0 for a format 1 key.
    pub start_ticks: u64,
    /// The start times of this run's extern and batch slurmstepd, as far as they are known.
    stepd_starts: BTreeMap<Step, u64>,
    /// Per step, the last socket whose slurmstepd was found to belong to this run.
    verified: BTreeMap<Step, StepSocket>,
}

impl Run {
    pub fn new(prefix: &str, step: Step, identity: &Identity, sockets: &[StepSocket]) -> Self {
        let code = STEP_CODES.iter().find(|entry| entry.0 == step).map_or('0', |entry| entry.1);
        let key = JobKey(format!("{prefix}-{code}{:x}", identity.start_ticks));
        let id = JobId::new(SchedulerKind::Slurm, KeyParts::parse(&key).id);
        let started = sockets.iter().map(|socket| socket.modified).min();
        Self::restore(&Job::new(id, key, identity.owner, started.unwrap_or_else(SystemTime::now)))
    }

    pub fn restore(job: &Job) -> Self {
        let run = KeyParts::parse(&job.key).run;
        let start_ticks = u64::from_str_radix(run.get(1..).unwrap_or_default(), 16).unwrap_or(0);
        let step = STEP_CODES.into_iter().filter(|&(_, code)| run.starts_with(code));
        let stepd_starts = step.map(|(step, _)| (step, start_ticks)).collect();
        Self { job: job.clone(), start_ticks, stepd_starts, verified: BTreeMap::new() }
    }

    /// Those of `sockets` whose slurmstepd may be a later run's, the most conclusive first.
    pub fn list_unverified<'a>(&self, sockets: &'a [StepSocket]) -> Vec<&'a StepSocket> {
        let mut unverified: Vec<_> = (STEP_CODES.iter())
            .filter_map(|&(step, _)| sockets.iter().find(|socket| socket.step == step))
            .filter(|socket| self.verified.get(&socket.step) != Some(socket))
            .collect();
        unverified.sort_by_key(|socket| !self.stepd_starts.contains_key(&socket.step));
        unverified
    }

    /// Records a slurmstepd for which `is_superseded_by` is false.
    pub fn add_stepd(&mut self, socket: StepSocket, identity: &Identity) {
        if matches!(socket.step, Step::Extern | Step::Batch) {
            self.stepd_starts.entry(socket.step).or_insert(identity.start_ticks);
            self.verified.insert(socket.step, socket);
        }
    }

    /// Whether the slurmstepd of `step` belongs to a later run for certain. `is_batch_peer`: its
    /// socket was listed together with a batch socket. `is_running` is `Host::has_stepd`.
    pub fn is_superseded_by(
        &self,
        step: Step,
        stepd: &Identity,
        is_batch_peer: bool,
        is_running: impl FnOnce(&[u64]) -> bool,
    ) -> bool {
        if stepd.start_ticks <= self.start_ticks {
            return false;
        }
        // A controller that has lost its state reuses job ids.
        if stepd.owner != self.job.owner {
            return true;
        }
        if let Some(&start_ticks) = self.stepd_starts.get(&step) {
            return stepd.start_ticks > start_ticks;
        }
        let earlier_start = match self.stepd_starts.get(&Step::Batch) {
            // The later run's batch step is on another node, or has not started yet.
            Some(&batch_start) if !is_batch_peer => batch_start,
            // This run's batch step was on another node.
            None if step == Step::Batch && self.start_ticks > 0 && self.stepd_starts.is_empty() => {
                self.start_ticks
            }
            _ => return false,
        };
        let skew = MAX_LAUNCH_SKEW.as_secs() * procfs::ticks_per_second();
        // A slurmstepd can run without a listed socket, such as after a change of SlurmdSpoolDir.
        let starts: Vec<_> =
            self.stepd_starts.values().copied().chain([self.start_ticks]).collect();
        stepd.start_ticks > earlier_start + skew && !is_running(&starts)
    }
}

#[cfg(test)]
mod tests {
    use nix::unistd::Pid;
    use nrao_protocol::ids::Uid;

    use super::super::stepd::{Release, StepState};
    use super::*;

    fn create_identity(start_seconds: u64) -> Identity {
        Identity {
            release: Release::NEWEST_KNOWN,
            owner: Uid(1000),
            state: StepState::Running,
            pid: Pid::this(),
            start_ticks: start_seconds * procfs::ticks_per_second(),
        }
    }

    #[test]
    fn key_round_trips_with_separators_in_the_node_name() {
        let run = Run::new("gpu_a-1_12", Step::Batch, &create_identity(7), &[]);
        let parts = KeyParts::parse(&run.job.key);
        assert_eq!((parts.prefix, parts.node_name, parts.id), ("gpu_a-1_12", "gpu_a-1", "12"));
        assert_eq!(run.stepd_starts, [(Step::Batch, create_identity(7).start_ticks)].into());
    }

    #[test]
    fn late_step_is_a_new_run_only_if_the_batch_step_rules_out_the_same_run() {
        let (first, early, late) = (create_identity(1), create_identity(9), create_identity(900));
        let steps = [Step::Extern, Step::Batch, Step::Interactive, Step::Numbered(0)];
        for (first_step, step) in steps.into_iter().flat_map(|a| steps.map(|b| (a, b))) {
            let run = Run::new("n_1", first_step, &first, &[]);
            let is_second = step == first_step && step <= Step::Batch;
            let is_late_batch = first_step > Step::Batch && step == Step::Batch;
            let is_new = |stepd, is_peer| run.is_superseded_by(step, stepd, is_peer, |_| false);
            assert!(!is_new(&first, false));
            assert_eq!(is_new(&early, false), is_second);
            assert_eq!(is_new(&late, true), is_second || is_late_batch);
            assert_eq!(
                is_new(&late, false),
                is_second || is_late_batch || first_step == Step::Batch
            );
            let is_first_running = |starts: &[u64]| starts.contains(&first.start_ticks);
            assert_eq!(run.is_superseded_by(step, &late, false, is_first_running), is_second);
        }
    }
}
