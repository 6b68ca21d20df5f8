//! Requests to the helper.

use std::io::{self, ErrorKind};
use std::time::Duration;

use anyhow::{Error, Result, anyhow, bail};
use nrao_protocol::deadline::Deadline;
use nrao_protocol::finding::Finding;
use nrao_protocol::ids::JobId;
use nrao_protocol::message::{JobStatus, Request, Response};
use nrao_protocol::paths::{LOGIN_SOCKET, QUERY_SOCKET};
use nrao_protocol::stream::TimedStream;

use crate::system::{Host, accounts};

/// Longer than the helper takes when every job's daemon is unresponsive.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

pub fn send_request(host: &Host, request: &Request) -> Result<Response> {
    let socket = if accounts::is_root() { LOGIN_SOCKET } else { QUERY_SOCKET };
    match request.send(host.resolve(socket), Deadline::after(REQUEST_TIMEOUT)) {
        Ok(response) => Ok(response),
        Err(error) if has_no_listener(&error) => {
            bail!("the helper is not running on this node; root starts it with `nrao-job enable`")
        }
        Err(error) => bail!("cannot query the helper at {socket}: {error}"),
    }
}

/// Whether a connection to either socket would be accepted or queued.
pub fn are_sockets_listening(host: &Host) -> bool {
    [LOGIN_SOCKET, QUERY_SOCKET].into_iter().all(|socket| {
        let deadline = Deadline::after(CONNECT_TIMEOUT);
        !TimedStream::connect_to_root(&host.resolve(socket), deadline)
            .is_err_and(|error| has_no_listener(&error))
    })
}

fn has_no_listener(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused)
}

/// The error for a refusal, or for a response of the wrong type.
pub fn convert_to_error(response: Response) -> Error {
    match response {
        Response::Refused(refusal) => anyhow!(refusal.cause.unwrap_or(refusal.advice)),
        _ => anyhow!("the helper's response does not match the request"),
    }
}

pub fn list_jobs(host: &Host) -> Result<Vec<JobStatus>> {
    match send_request(host, &Request::List)? {
        Response::Jobs(jobs) => Ok(jobs),
        other => Err(convert_to_error(other)),
    }
}

pub fn list_findings(host: &Host) -> Result<Vec<Finding>> {
    match send_request(host, &Request::Diagnose)? {
        Response::Findings(findings) => Ok(findings),
        other => Err(convert_to_error(other)),
    }
}

/// `request` is `Current` or `Reserve`.
pub fn get_current_job(host: &Host, request: &Request) -> Result<JobId> {
    match send_request(host, request)? {
        Response::Job(job) => Ok(job),
        other => Err(convert_to_error(other)),
    }
}
