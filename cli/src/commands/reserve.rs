//! `nrao-job reserve`.

use anyhow::Result;

use super::CommonArgs;
use crate::output;
use crate::reservation::ReservationOutput;
use crate::reservation::request::ReserveArgs;
use crate::system::Host;

pub fn run(host: &Host, args: &ReserveArgs, wait: bool, common: &CommonArgs) -> Result<()> {
    let context = common.load_context(host)?;
    let mut reservation = args.submit(&context)?;
    if wait {
        reservation = context.wait_until_ready(&reservation.job)?;
    }
    let id = &reservation.job.id;
    output::print(common.json, &ReservationOutput::from(&reservation), || {
        match reservation.format_ssh_command() {
            Some(command) => format!("Reservation {id} is ready: {command}\n"),
            None => format!("Reservation {id} is submitted. `nrao-job status` shows it.\n"),
        }
    })
}
