//! Polls squeue for the end of a job that has no step on this node. Only the controller can tell a
//! gap between two steps from the end, and the job counts as running until it has responded.

use std::ops::Range;
use std::process::Output;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use super::host::Host;
use super::hostlist::has_host;
use super::run::KeyParts;
use crate::model::JobKey;
use crate::system::backoff::Backoff;
use crate::system::events::Events;
use crate::system::{self, SystemError, command};

const QUERY_TIMEOUT: Duration = Duration::from_secs(20);
/// The first query is sent after a random delay in one of these ranges.
const FIRST_DELAY_MILLIS_WITH_LOGINS: Range<u64> = 500..3_000;
const FIRST_DELAY_MILLIS_WITHOUT_LOGINS: Range<u64> = 10_000..20_000;
const MAX_DELAY: Duration = Duration::from_secs(60);

/// The states in which a job has released its nodes, or is doing so.
/// A job in an unknown state counts as running.
const ENDED_STATES: [&str; 17] = [
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "COMPLETING",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PENDING",
    "PREEMPTED",
    "REQUEUED",
    "REQUEUE_FED",
    "REQUEUE_HOLD",
    "REVOKED",
    "SPECIAL_EXIT",
    "STAGE_OUT",
    "TIMEOUT",
];

/// The thread that runs squeue, for one job at a time. It sets the flag if the job has ended.
pub struct SqueueWorker(mpsc::Sender<(JobKey, Weak<AtomicBool>)>);

impl SqueueWorker {
    pub fn start(host: Arc<dyn Host>, events: Arc<Events>) -> io::Result<Self> {
        let (sender, queue) = mpsc::channel::<(JobKey, Weak<AtomicBool>)>();
        thread::Builder::new().name("squeue".into()).spawn(move || {
            let mut last_error = None;
            for (key, flag) in queue {
                // The poller is dropped when a step starts.
                let Some(flag) = flag.upgrade() else { continue };
                let result = query_has_ended(&*host, &key).map_err(|error| error.to_string());
                match &result {
                    Ok(has_ended) => flag.store(*has_ended, Ordering::Relaxed),
                    Err(error) if last_error.as_ref() == Some(error) => {}
                    Err(error) => log::warn!("keeping job {}, as squeue failed: {error}", key.0),
                }
                last_error = result.err();
                drop(flag);
                events.wake();
            }
        })?;
        Ok(Self(sender))
    }
}

/// Schedules the queries for one job.
pub struct CompletionPoller {
    has_ended: Arc<AtomicBool>,
    backoff: Backoff,
    delay: Duration,
    delay_start: Instant,
}

impl CompletionPoller {
    /// Without logins the end can be detected late. A delay that outlasts short gaps and differs
    /// between nodes keeps a multi-node job with many steps from flooding the controller.
    pub fn new(has_logins: bool) -> Self {
        let Range { start, end } = match has_logins {
            true => FIRST_DELAY_MILLIS_WITH_LOGINS,
            false => FIRST_DELAY_MILLIS_WITHOUT_LOGINS,
        };
        let jitter = getrandom::u64().unwrap_or(0) % (end - start);
        let mut backoff = Backoff::new(Duration::from_millis(start + jitter), MAX_DELAY);
        let delay = backoff.next_delay();
        Self { has_ended: Arc::default(), backoff, delay, delay_start: Instant::now() }
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::Relaxed)
    }

    /// Queues a query if one is due, and returns the time until the next.
    pub fn poll(&mut self, squeue: &SqueueWorker, key: &JobKey, reset_backoff: bool) -> Duration {
        if reset_backoff {
            self.backoff.reset();
            self.delay = self.backoff.next_delay();
        }
        if self.delay_start.elapsed() >= self.delay {
            // The worker has a reference while a query is queued or running.
            if Arc::get_mut(&mut self.has_ended).is_some_and(|has_ended| !*has_ended.get_mut()) {
                let _ = squeue.0.send((key.clone(), Arc::downgrade(&self.has_ended)));
                self.delay = self.backoff.next_delay();
            }
            self.delay_start = Instant::now();
        }
        self.delay.saturating_sub(self.delay_start.elapsed())
    }
}

fn query_has_ended(host: &dyn Host, key: &JobKey) -> system::Result<bool> {
    let KeyParts { node_name, id, .. } = KeyParts::parse(key);
    let mut command = host.create_command("squeue");
    // `--nodelist` would load the table of all nodes, and without `--local` there is one more
    // request, about the federation.
    command.args(["--noheader", "--local", "--all", "--states=all", "--format=%A %T %N"]);
    let output = command::run(command.arg(format!("--jobs={id}")), QUERY_TIMEOUT)?;
    parse_has_ended(&output, id, node_name)
}

fn parse_has_ended(output: &Output, id: &str, node_name: &str) -> system::Result<bool> {
    let stderr = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() {
        // The controller purges a job some minutes after its end.
        return match stderr.contains("Invalid job id specified") {
            true => Ok(true),
            false => {
                Err(SystemError::Command { program: "squeue".into(), stderr: stderr.trim().into() })
            }
        };
    }
    // The id of an array lists all its tasks.
    let stdout = String::from_utf8_lossy(&output.stdout);
    let fields = stdout.lines().find_map(|line| line.strip_prefix(id)?.strip_prefix(' '));
    let mut fields = fields.unwrap_or_default().split_whitespace();
    // A job that was requeued or has shrunk can be running on other nodes.
    Ok(fields.next().is_none_or(|state| ENDED_STATES.contains(&state))
        || fields.next().is_some_and(|hostlist| !has_host(hostlist, node_name)))
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::ExitStatus;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse_output(code: i32, stdout: &str, stderr: &str) -> Option<bool> {
        let status = ExitStatus::from_raw(code << 8);
        let output = Output { status, stdout: stdout.into(), stderr: stderr.into() };
        parse_has_ended(&output, "7", "Gpu0042").ok()
    }

    #[test]
    fn job_that_runs_only_on_other_nodes_has_ended() {
        assert_eq!(parse_output(0, "7 RUNNING a1,Gpu[0001-5000]\n", ""), Some(false));
        assert_eq!(parse_output(0, "7 RUNNING Gpu[0001-0041,0043-5000],Gpu42\n", ""), Some(true));
        assert_eq!(parse_output(0, "7 COMPLETING Gpu0042\n", ""), Some(true));
    }

    #[test]
    fn first_delay_differs_between_nodes() {
        for (has_logins, expected) in [(true, 500..3_000), (false, 10_000..20_000)] {
            let get_delay = |_| CompletionPoller::new(has_logins).delay.as_millis();
            let delays: std::collections::BTreeSet<_> = (0..50).map(get_delay).collect();
            assert!(delays.len() > 10 && delays.iter().all(|delay| expected.contains(delay)));
        }
    }

    #[test]
    fn only_known_states_end_a_job() {
        assert_eq!(parse_output(0, "8 COMPLETED\n7 RUNNING\n", ""), Some(false));
        assert_eq!(parse_output(0, "7 UNKNOWN_STATE\n", ""), Some(false));
        assert_eq!(parse_output(0, "8 RUNNING\n7 CANCELLED\n", ""), Some(true));
        assert_eq!(
            parse_output(1, "", "slurm_load_jobs error: Invalid job id specified"),
            Some(true)
        );
        assert_eq!(parse_output(1, "", "Unable to contact slurm controller"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_the_jobs_own_line_counts(
            others in "((8|17|70) (RUNNING|COMPLETED)\r?\n){0,3}", end in " ?\r?\n",
            alive in "RUNNING|SUSPENDED|X[A-Z_]{0,9}", ended in prop::sample::select(&ENDED_STATES[..]),
        ) {
            let parse = |state: &str| parse_output(0, &format!("{others}7 {state}{end}{others}"), "");
            prop_assert_eq!((parse(&alive), parse(ended)), (Some(false), Some(true)));
        }
    }
}
