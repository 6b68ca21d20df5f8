//! Reservations: idle jobs that allocate a part of a node for logins. The schedulers' queues are
//! the only record of them.

pub mod request;
pub mod shapes;

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use backon::{BackoffBuilder, ExponentialBuilder};
use nrao_config::submit::SubmitConfig;
use nrao_config::suggest::format_with_suggestion;
use nrao_config::units::Seconds;
use nrao_protocol::ids::{JobId, SchedulerKind};
use serde::Serialize;

use crate::backend::model::{Reservation, State};
use crate::backend::{SchedulerBackend, select_backend};
use crate::output::print_stderr;
use crate::system::Host;

/// Many users may be polling one controller.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(20);
const POLL_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(1))
    .with_factor(1.1)
    .with_max_delay(MAX_POLL_INTERVAL)
    .without_max_times();

pub struct SubmitContext {
    pub config: SubmitConfig,
    pub backend: Box<dyn SchedulerBackend>,
}

impl SubmitContext {
    pub fn load(host: &Host, scheduler: Option<SchedulerKind>) -> Result<Self> {
        let config = SubmitConfig::load(&host.root)
            .map_err(|error| anyhow!(format_with_suggestion(&error)))?;
        Ok(Self { backend: select_backend(scheduler, &config)?, config })
    }

    pub fn check_time_limit(&self, limit: Seconds) -> Result<()> {
        match self.config.max_time {
            Some(max) if limit > max => {
                bail!("that is {} over this site's limit of {max}", Seconds(limit.0 - max.0))
            }
            _ => Ok(()),
        }
    }

    /// Prints each change of state.
    pub fn wait_until_ready(&self, job: &JobId) -> Result<Reservation> {
        let (id, mut last_status, mut delays) = (&job.id, String::new(), POLL_BACKOFF.build());
        loop {
            let status = match self.backend.list_reservations() {
                // The reservation stays queued while the scheduler's daemon is down.
                Err(error) => format!("is not known, as {error:#}"),
                Ok(all) => match all.into_iter().find(|reservation| reservation.job == *job) {
                    None => bail!("reservation {id} has ended. Is nrao-job installed on its node?"),
                    Some(reservation) if reservation.state == State::Ready => {
                        return Ok(reservation);
                    }
                    Some(reservation) if reservation.state == State::Held => {
                        bail!("reservation {id} is {}", reservation.format_state())
                    }
                    Some(reservation) => format!("is {}", reservation.format_state()),
                },
            };
            if status != last_status {
                print_stderr(format_args!("Reservation {id} {status}"));
                last_status = status;
            }
            sleep(delays.next().unwrap_or(MAX_POLL_INTERVAL));
        }
    }
}

/// A reservation in the JSON of `reserve` and `status`.
#[derive(Serialize)]
pub struct ReservationOutput<'a> {
    scheduler: &'static str,
    job: &'a str,
    state: State,
    reason: Option<&'a str>,
    node: Option<&'a str>,
    seconds_left: Option<u64>,
    connect: Option<String>,
}

impl<'a> From<&'a Reservation> for ReservationOutput<'a> {
    fn from(reservation: &'a Reservation) -> Self {
        Self {
            scheduler: reservation.job.scheduler.as_lowercase(),
            job: &reservation.job.id,
            state: reservation.state,
            reason: reservation.reason.as_deref(),
            node: reservation.node.as_deref(),
            seconds_left: reservation.seconds_left,
            connect: reservation.format_ssh_command(),
        }
    }
}
