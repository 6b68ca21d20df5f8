//! All that the CLI knows of a scheduler.

mod htcondor;
pub mod model;
mod slurm;

use anyhow::{Result, bail, ensure};
use nrao_config::submit::SubmitConfig;
use nrao_config::units::Seconds;
use nrao_protocol::ids::{JobId, SchedulerKind};
use nrao_protocol::paths::CONFIG;

use self::htcondor::HtCondor;
pub use self::htcondor::{MEMORY_GRANULARITY_MB, SOCKETS_HINT};
use self::model::{Node, Reservation, SubmitRequest};
pub use self::slurm::SOURCE_JOB_NOTE;
use self::slurm::Slurm;
use crate::system::Host;
use crate::system::command::is_on_path;
use crate::system::process::{Process, list_processes};

const MAX_JOB_ID_LENGTH: usize = 64;

/// Fails if a job's new time limit is over the site's maximum.
pub type TimeLimitCheck<'a> = &'a dyn Fn(Seconds) -> Result<()>;

pub trait SchedulerBackend {
    fn get_kind(&self) -> SchedulerKind;
    fn submit_reservation(&self, request: &SubmitRequest) -> Result<JobId>;
    /// The caller's own.
    fn list_reservations(&self) -> Result<Vec<Reservation>>;
    fn cancel_job(&self, id: &str) -> Result<()>;
    fn extend_job(&self, id: &str, extra_time: Seconds, check_limit: TimeLimitCheck) -> Result<()>;
    /// The nodes that can run reservations.
    fn list_nodes(&self) -> Result<Vec<Node>>;
}

/// The backend of `requested`, or else of the configured scheduler, or else of the installed one.
pub fn select_backend(
    requested: Option<SchedulerKind>,
    config: &SubmitConfig,
) -> Result<Box<dyn SchedulerBackend>> {
    Ok(match requested.or(config.scheduler).map_or_else(detect_scheduler, Ok)? {
        SchedulerKind::Slurm => Box::new(Slurm { partition: config.partition.clone() }),
        SchedulerKind::HtCondor => Box::new(HtCondor),
    })
}

fn detect_scheduler() -> Result<SchedulerKind> {
    match (is_on_path("sbatch"), is_on_path("condor_submit")) {
        (true, false) => Ok(SchedulerKind::Slurm),
        (false, true) => Ok(SchedulerKind::HtCondor),
        (true, true) => bail!(
            "both schedulers are installed: add --scheduler slurm or --scheduler htcondor, \
             or have `scheduler` set in {CONFIG}"
        ),
        (false, false) => bail!("neither sbatch nor condor_submit is here: use a submit host"),
    }
}

/// A user's personal pool does not count.
pub fn require_node_daemon(host: &Host) -> Result<()> {
    let names = ["slurmd", "condor_startd"];
    ensure!(
        list_processes(host).values().any(|process| is_root_daemon(process, names)),
        "neither slurmd nor condor_startd runs here, so no user could log in. \
         If this is a compute node or its image, add --force."
    );
    Ok(())
}

/// Whether the process is a daemon whose descendants all belong to one job.
pub fn is_job_supervisor(process: &Process) -> bool {
    is_root_daemon(process, ["slurmstepd", "condor_starter"])
}

fn is_root_daemon(process: &Process, names: [&str; 2]) -> bool {
    process.uid.is_root() && names.contains(&process.name.as_str())
}

/// Stores `state` in the scheduler's record of the job that this process runs in.
pub fn publish_job_state(state: &str) -> Result<()> {
    match slurm::get_current_job_id() {
        Some(id) => slurm::publish_job_state(&id, state),
        None => htcondor::publish_job_state(state),
    }
}

/// False while the helper knows an HTCondor job only by its slot's name, which has any prefix.
pub fn has_scheduler_id(job: &JobId) -> bool {
    parse_job_id(&job.id).is_ok()
}

/// Translates an id that the scheduler shows to users into the one that the node knows.
pub fn resolve_job_id(id: String) -> Result<String> {
    ensure!(id.len() <= MAX_JOB_ID_LENGTH, "that is too long for a job's id");
    Ok(slurm::resolve_compound_id(&id)?.unwrap_or(id))
}

/// Accepts Slurm's `JOB` and HTCondor's `CLUSTER[.PROC]`.
pub fn parse_job_id(text: &str) -> Result<String, &'static str> {
    let is_id =
        text.splitn(2, '.').all(|part| part.parse::<u32>().is_ok() && !part.starts_with('+'));
    is_id.then(|| text.into()).ok_or("a job's id looks like 4711 or 12.0")
}

/// Accepts only text that is one literal token to a shell, a submit file, ssh and sendmail.
pub fn parse_safe_token(text: &str) -> Result<String> {
    let is_safe = |c: char| c.is_ascii_alphanumeric() || "._-+@".contains(c);
    ensure!(
        (1..=254).contains(&text.len()) && text.chars().all(is_safe) && !text.starts_with('-'),
        "{text:?} may have only letters, digits and `._-+@`, and cannot start with `-`"
    );
    Ok(text.into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn token_or_id_with_a_metacharacter_is_rejected(
            token in "[a-z0-9][a-zA-Z0-9._+@-]{0,20}", id in "[0-9]{1,9}(\\.[0-9]{1,9})?",
            metacharacter in "[\\x00-*,/:-?\\[-^`{-\\xff]", index: prop::sample::Index,
        ) {
            let insert = |text: &str| {
                let (start, end) = text.split_at(index.index(text.len() + 1));
                [start, &metacharacter, end].concat()
            };
            prop_assert!(parse_safe_token(&token).is_ok() && parse_job_id(&id).is_ok());
            prop_assert!(parse_safe_token(&insert(&token)).is_err());
            prop_assert!(parse_job_id(&insert(&id)).is_err());
            prop_assert!(parse_safe_token(&["-", &token].concat()).is_err());
        }
    }
}
