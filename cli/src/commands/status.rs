//! `nrao-job status`.

use anyhow::Result;
use nrao_config::units::Seconds;

use super::CommonArgs;
use crate::backend::model::Reservation;
use crate::output::{self, format_optional, format_table};
use crate::reservation::ReservationOutput;
use crate::system::Host;

pub fn run(host: &Host, common: &CommonArgs) -> Result<()> {
    let reservations = common.load_context(host)?.backend.list_reservations()?;
    let format_row = |reservation: &Reservation| {
        [
            reservation.job.id.clone(),
            format_optional(reservation.node.as_ref()),
            reservation.format_state(),
            format_optional(reservation.seconds_left.map(Seconds)),
            format_optional(reservation.format_ssh_command()),
        ]
    };
    let outputs: Vec<_> = reservations.iter().map(ReservationOutput::from).collect();
    output::print(common.json, &outputs, || {
        if reservations.is_empty() {
            return "You have no reservation. `nrao-job reserve` makes one.\n".into();
        }
        format_table(
            ["JOB", "NODE", "STATE", "LEFT", "CONNECT"],
            reservations.iter().map(format_row),
        )
    })
}
