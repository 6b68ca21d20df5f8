//! Runs scontrol, and asks another node which job a connection comes from.

use nrao_protocol::deadline::Deadline;
use nrao_protocol::message::Connection;

use super::host::Host;
use crate::scheduler::SchedulerError;
use crate::system::{self, command};

pub fn run_scontrol(
    host: &dyn Host,
    arguments: &[&str],
    deadline: Deadline,
) -> system::Result<String> {
    command::read_stdout(host.create_command("scontrol").args(arguments), deadline.remaining())
}

/// Queries the slurmd at the client's address. `None` for a connection that comes from no job.
pub fn query_source_job(
    host: &dyn Host,
    Connection { client, server }: Connection,
    deadline: Deadline,
) -> Result<Option<String>, SchedulerError> {
    let endpoints = [client, server].map(|end| [end.ip().to_string(), end.port().to_string()]);
    let family = if client.is_ipv4() { "4" } else { "6" };
    let arguments = ["callerid"].into_iter().chain(endpoints.iter().flatten().map(String::as_str));
    match run_scontrol(host, &arguments.chain([family]).collect::<Vec<_>>(), deadline) {
        Ok(stdout) => Ok(stdout.split(' ').next().map(String::from)),
        Err(error) if error.to_string().contains("job id indeterminate") => Ok(None),
        Err(error) => Err(error.into()),
    }
}
