//! `nrao-job use`.

use std::io::{Write, stdout};

use anyhow::Result;
use nrao_protocol::message::{Request, Response};

use crate::system::Host;
use crate::{backend, helper};

pub fn run(host: &Host, job: Option<String>) -> Result<()> {
    Ok(writeln!(stdout(), "{}", set_pin(host, job)?)?)
}

/// Returns the message for the user.
pub fn set_pin(host: &Host, job: Option<String>) -> Result<String> {
    let request = Request::Pin(job.map(backend::resolve_job_id).transpose()?);
    match helper::send_request(host, &request)? {
        Response::Pinned(Some(job)) => Ok(format!("Your next logins to this node go to {job}.")),
        Response::Pinned(None) => Ok("None of your jobs on this node is pinned now.".into()),
        other => Err(helper::convert_to_error(other)),
    }
}
