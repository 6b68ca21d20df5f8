//! `nrao-job release`.

use anyhow::Result;
use serde_json::json;

use super::CommonArgs;
use crate::backend::model::find_reservation;
use crate::output;
use crate::system::Host;

pub fn run(host: &Host, id: Option<&str>, common: &CommonArgs) -> Result<()> {
    let backend = common.load_context(host)?.backend;
    let job = find_reservation(backend.list_reservations()?, id)?.job;
    backend.cancel_job(&job.id)?;
    let result = json!({ "scheduler": job.scheduler.as_lowercase(), "job": job.id });
    output::print(common.json, &result, || format!("Reservation {} is released.\n", job.id))
}
