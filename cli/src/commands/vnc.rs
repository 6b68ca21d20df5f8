//! `nrao-job vnc`: on a node, the desktop of the current job; elsewhere, that of a reservation.

use std::io::{Write, stdout};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use nrao_protocol::ids::JobId;
use nrao_protocol::message::Request;
use serde::{Deserialize, Serialize};

use super::CommonArgs;
use super::pin::set_pin;
use crate::backend::model::{Reservation, State, find_reservation};
use crate::backend::{parse_job_id, parse_safe_token};
use crate::desktop::{Desktop, VncEndpoint};
use crate::reservation::SubmitContext;
use crate::reservation::request::ReserveArgs;
use crate::system::Host;
use crate::system::accounts::get_current_user;
use crate::system::command::capture_stdout;
use crate::{helper, output};

/// Covers a password prompt, and all the timeouts of `Desktop` on the node.
const SSH_TIMEOUT: Duration = Duration::from_secs(900);

#[derive(clap::Args)]
pub struct VncArgs {
    /// The reservation, if you have several
    #[arg(value_parser = parse_job_id, conflicts_with = "ReserveArgs")]
    job: Option<String>,
    /// End the desktop, and keep the reservation
    #[arg(long, conflicts_with = "ReserveArgs")]
    stop: bool,
    /// The request of a submit host to a node, which responds with JSON
    #[arg(long, hide = true)]
    within: Option<String>,
    #[command(flatten, next_help_heading = "For a new reservation")]
    reserve: ReserveArgs,
    #[command(flatten, next_help_heading = None)]
    common: CommonArgs,
}

/// The serialized names are fixed: the submit host and the node may run different releases.
#[derive(Serialize, Deserialize)]
enum VncResponse {
    Running(VncEndpoint),
    Stopped,
    /// The login went to another job. The requested one is now pinned for the next login.
    Pinned,
}

#[derive(Serialize)]
struct VncOutput {
    job: String,
    node: String,
    #[serde(flatten)]
    endpoint: VncEndpoint,
    tunnel: String,
    viewer: String,
}

pub fn run(host: &Host, args: &VncArgs) -> Result<()> {
    let current_job = helper::get_current_job(host, &Request::Current);
    if let Some(requested) = &args.within {
        let response = handle_remote_request(host, &current_job?, requested, args.stop)?;
        return Ok(writeln!(stdout(), "\n{}", serde_json::to_string(&response)?)?);
    }
    let is_requested = |job: &JobId| {
        !args.reserve.has_requirements()
            && args.job.as_ref().is_none_or(|id| *id == job.id)
            && args.common.scheduler.is_none_or(|scheduler| scheduler == job.scheduler)
    };
    let (response, job, node) = match current_job.ok().filter(is_requested) {
        Some(job) => {
            let node = nix::unistd::gethostname()?.to_string_lossy().into_owned();
            (run_locally(host, &job, args.stop)?, job.id, node)
        }
        None => {
            let Reservation { job, node, .. } =
                prepare_reservation(&args.common.load_context(host)?, args)?;
            let node = parse_safe_token(&node.context("the scheduler names no node")?)?;
            let response = match run_remotely(&node, &job, args.stop)? {
                VncResponse::Pinned => run_remotely(&node, &job, args.stop)?,
                response => response,
            };
            (response, job.id, node)
        }
    };
    match response {
        VncResponse::Running(endpoint) => print_instructions(job, node, endpoint, args.common.json),
        VncResponse::Stopped => {
            let result = serde_json::json!({ "job": job, "node": node });
            output::print(args.common.json, &result, || format!("Job {job} has no desktop now.\n"))
        }
        VncResponse::Pinned => bail!("logins to {node} do not go to job {job}"),
    }
}

fn run_locally(host: &Host, job: &JobId, stop: bool) -> Result<VncResponse> {
    let desktop = Desktop::open(host, job)?;
    match stop {
        true => desktop.stop().map(|()| VncResponse::Stopped),
        false => desktop.start().map(VncResponse::Running),
    }
}

fn handle_remote_request(
    host: &Host,
    current_job: &JobId,
    requested: &str,
    stop: bool,
) -> Result<VncResponse> {
    let (scheduler, id) = requested.split_once(':').context("--within takes SCHEDULER:JOB")?;
    let job = JobId::new(scheduler.parse().map_err(Error::msg)?, id);
    // Any login of the user's can stop a desktop.
    if stop || job == *current_job {
        return run_locally(host, &job, stop);
    }
    output::print_stderr(set_pin(host, Some(requested.into()))?);
    Ok(VncResponse::Pinned)
}

/// Finds or submits the reservation, and waits until it is ready.
fn prepare_reservation(context: &SubmitContext, args: &VncArgs) -> Result<Reservation> {
    let all = context.backend.list_reservations()?;
    let is_new =
        args.reserve.has_requirements() || (all.is_empty() && args.job.is_none() && !args.stop);
    let reservation = match is_new {
        true => args.reserve.submit(context)?,
        false => find_reservation(all, args.job.as_deref())?,
    };
    if reservation.state == State::Ready {
        return Ok(reservation);
    }
    ensure!(!args.stop, "reservation {} is {}", reservation.job.id, reservation.format_state());
    context.wait_until_ready(&reservation.job)
}

fn run_remotely(node: &str, job: &JobId, stop: bool) -> Result<VncResponse> {
    let mut ssh = Command::new("ssh");
    // A multiplexed connection would stay in the job that it began in.
    ssh.args(["-nTx", "-S", "none", node, "nrao-job", "vnc"]);
    ssh.arg(format!("--within={}", job.to_qualified())).args(stop.then_some("--stop"));
    let (status, stdout) = capture_stdout(&mut ssh, SSH_TIMEOUT)?;
    ensure!(status.success(), "that failed on {node}; reservation {} stands", job.id);
    // The user's shell startup files may print other lines first.
    serde_json::from_str(stdout.trim_end().rsplit('\n').next().unwrap_or_default())
        .with_context(|| format!("the response of {node} is not understood"))
}

fn print_instructions(job: String, node: String, endpoint: VncEndpoint, json: bool) -> Result<()> {
    // The port on the user's own computer should be stable, and differ between desktops.
    let hash =
        format!("{node} {job}").bytes().fold(0, |sum, byte| (sum * 31 + u32::from(byte)) % 9973);
    let port = 20000 + hash;
    let tunnel = format!(
        "ssh -N -o ExitOnForwardFailure=yes -L localhost:{port}:{} {}@{node}",
        endpoint.socket.display(),
        get_current_user()?.name
    );
    let viewer = format!("vncviewer localhost::{port}");
    let password = endpoint.password.as_deref().unwrap_or("the one that you set with vncpasswd");
    let text = format!(
        "The desktop of job {job} runs on {node}. On your own computer, run both of these:\n\n    \
         {tunnel}\n    {viewer}\n\nPassword: {password}\n"
    );
    output::print(json, &VncOutput { job, node, endpoint, tunnel, viewer }, || text)
}
