//! `nrao-job extend`.

use anyhow::Result;
use nrao_config::units::Seconds;
use serde_json::json;

use super::CommonArgs;
use crate::output;
use crate::system::Host;

pub fn run(host: &Host, id: &str, extra_time: Seconds, common: &CommonArgs) -> Result<()> {
    let context = common.load_context(host)?;
    context.backend.extend_job(id, extra_time, &|limit| context.check_time_limit(limit))?;
    let scheduler = context.backend.get_kind().as_lowercase();
    let result = json!({ "scheduler": scheduler, "job": id, "added_seconds": extra_time.0 });
    output::print(common.json, &result, || format!("Job {id} has {extra_time} more.\n"))
}
