//! Reservations through condor_submit, condor_q, condor_qedit and condor_status.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result};
use nrao_config::units::Seconds;
use nrao_protocol::ids::{JobId, SchedulerKind};
use serde_json::Value;

use super::model::{Node, Reservation, Resources, State, SubmitRequest, find_reservation};
use super::{SchedulerBackend, TimeLimitCheck};
use crate::output::print_stderr;
use crate::system::accounts::get_current_user;
use crate::system::command::{run_command, run_with_stdin};

/// HTCondor rounds a memory request up to a multiple of this.
pub const MEMORY_GRANULARITY_MB: u64 = 128;
/// Why a shape with `sockets` may fit no node.
pub const SOCKETS_HINT: &str = "under HTCondor, sockets need a machine attribute `Sockets`";

// The values of `JobStatus`.
const IDLE: u64 = 1;
const RUNNING: u64 = 2;
const HELD: u64 = 5;
const SUSPENDED: u64 = 7;

pub struct HtCondor;

impl SchedulerBackend for HtCondor {
    fn get_kind(&self) -> SchedulerKind {
        SchedulerKind::HtCondor
    }

    fn submit_reservation(&self, request: &SubmitRequest) -> Result<JobId> {
        let SubmitRequest { resources, time_limit: Seconds(time), command, .. } = request;
        let Resources { cpus, memory_mb, gpus } = resources;
        // The pool accepts any request, and a node that is missing now may join it later.
        let could_run = |node: &Node| {
            resources.fits_in(node.total)
                && request.node.as_ref().is_none_or(|name| node.has_name(name))
        };
        if self.list_nodes().is_ok_and(|nodes| !nodes.iter().any(could_run)) {
            print_stderr(
                "warning: no node in `nrao-job free` fits this reservation, so it may never start",
            );
        }
        // A job that has run once is never matched again, and `periodic_remove` removes it.
        let mut requirements = vec!["NumJobStarts == 0".to_owned()];
        requirements.extend(
            request.node.as_ref().map(|name| {
                format!(r#"(Machine == "{name}" || split(Machine, ".")[0] == "{name}")"#)
            }),
        );
        if !request.excluded_nodes.is_empty() {
            requirements.push(format!(
                r#"!stringListIMember(Machine, "{}")"#,
                request.excluded_nodes.join(",")
            ));
        }
        let requirements = requirements.join(" && ");
        let description = format!(
            "executable = /usr/bin/env
             transfer_executable = false
             arguments = PATH=/usr/local/bin:/usr/bin:/bin {command}
             batch_name = nrao-reservation
             initialdir = /
             should_transfer_files = yes
             transfer_output_files = \"\"
             notification = never
             request_cpus = {cpus}
             request_memory = {memory_mb}
             request_gpus = {gpus}
             requirements = {requirements}
             +NraoReservation = true
             +NraoSeconds = {time}
             +WantRemoteUpdates = true
             periodic_remove = (JobStatus == 1 && NumJobStarts > 0) || \
                 (JobStatus == 2 && time() - JobCurrentStartDate > NraoSeconds)
             queue\n"
        );
        let ids = run_with_stdin(Command::new("condor_submit").arg("-terse"), &description)?;
        let id = ids.split_whitespace().next().context("condor_submit named no job")?;
        Ok(JobId::new(SchedulerKind::HtCondor, id))
    }

    fn list_reservations(&self) -> Result<Vec<Reservation>> {
        let attributes = "ClusterId,ProcId,JobStatus,NumJobStarts,RemoteHost,HoldReason,\
                          LastRejMatchReason,NraoSeconds,NraoState,JobCurrentStartDate,ServerTime";
        let owner = Value::from(get_current_user()?.name);
        let constraint = format!("NraoReservation =?= true && Owner =?= {owner}");
        let mut ads = query_jobs(&constraint, attributes)?;
        ads.sort_by_key(|ad| ad["ClusterId"].as_u64());
        Ok(ads.iter().filter_map(parse_reservation).collect())
    }

    fn cancel_job(&self, id: &str) -> Result<()> {
        run_command("condor_rm", &[id]).map(drop)
    }

    fn extend_job(&self, id: &str, extra_time: Seconds, check_limit: TimeLimitCheck) -> Result<()> {
        let Reservation { job, time_limit, .. } =
            find_reservation(self.list_reservations()?, Some(id))?;
        let limit =
            time_limit.context("the reservation has no limit")?.0.saturating_add(extra_time.0);
        check_limit(Seconds(limit))?;
        run_command("condor_qedit", &[&job.id, "NraoSeconds", &limit.to_string()]).map(drop)
    }

    fn list_nodes(&self) -> Result<Vec<Node>> {
        // JSON would take longer to parse than the collector takes to respond.
        let attributes =
            "Machine State Cpus Memory GPUs TotalSlotCpus TotalSlotMemory TotalSlotGPUs Sockets";
        let args =
            ["-constraint", "DynamicSlot =!= true", "-af"].into_iter().chain(attributes.split(' '));
        Ok(parse_nodes(&run_command("condor_status", &args.collect::<Vec<_>>())?))
    }
}

pub fn publish_job_state(state: &str) -> Result<()> {
    let libexec = run_command("condor_config_val", &["LIBEXEC"]);
    let directory = libexec.as_deref().map_or("/usr/libexec/condor", str::trim);
    let args = ["set_job_attr", "NraoState", &format!("{state:?}")];
    run_command(&format!("{directory}/condor_chirp"), &args).map(drop)
}

fn query_jobs(constraint: &str, attributes: &str) -> Result<Vec<Value>> {
    let json =
        run_command("condor_q", &["-constraint", constraint, "-json", "-attributes", attributes])?;
    // No match gives no output at all.
    if json.trim().is_empty() { Ok(Vec::new()) } else { Ok(serde_json::from_str(&json)?) }
}

fn parse_reservation(ad: &Value) -> Option<Reservation> {
    let (get_number, get_text) = (|name: &str| ad[name].as_u64(), |name: &str| ad[name].as_str());
    let (status, start_count) = (get_number("JobStatus")?, get_number("NumJobStarts").unwrap_or(0));
    let used =
        get_number("ServerTime").zip(get_number("JobCurrentStartDate")).filter(|_| status != IDLE);
    let used = used.map_or(0, |(now, start)| now.saturating_sub(start));
    let (state, reason) = match (status, start_count) {
        (IDLE, 0) => {
            (State::Pending, get_text("LastRejMatchReason").or(Some("waiting for a match")))
        }
        (RUNNING, 0) => (State::Starting, None),
        (RUNNING, _) => State::from_published(get_text("NraoState").unwrap_or_default(), used),
        (HELD, _) => (State::Held, get_text("HoldReason")),
        (SUSPENDED, _) => (State::Suspended, None),
        _ => return None,
    };
    let id = format!("{}.{}", get_number("ClusterId")?, get_number("ProcId")?);
    Some(Reservation {
        job: JobId::new(SchedulerKind::HtCondor, id),
        state,
        reason: reason.map(|reason| reason.trim().into()),
        node: get_text("RemoteHost").and_then(|slot| slot.rsplit('@').next()).map(String::from),
        seconds_left: get_number("NraoSeconds").map(|limit| limit.saturating_sub(used)),
        time_limit: get_number("NraoSeconds").map(Seconds),
    })
}

/// A job gets one slot, so a machine with several counts as the one that has the most free.
fn parse_nodes(slots: &str) -> Vec<Node> {
    let mut nodes = BTreeMap::<&str, Node>::new();
    for line in slots.lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [name, state, ref sizes @ .., sockets] = fields[..] else { continue };
        let sizes: Vec<_> = sizes.iter().map(|size| size.parse::<f64>().unwrap_or(0.0)).collect();
        let ([free, total], []) = sizes.as_chunks() else { continue };
        let to_resources = |&[cpus, memory, gpus]: &[f64; 3]| Resources {
            cpus: cpus as u32,
            memory_mb: memory as u64,
            gpus: gpus as u32,
        };
        let slot = Node {
            name: name.into(),
            state: state.to_lowercase(),
            total: to_resources(total),
            free: if state == "Unclaimed" { to_resources(free) } else { Resources::default() },
            sockets: sockets.parse().ok(),
        };
        if nodes.get(name).is_none_or(|other| other.free < slot.free) {
            nodes.insert(name, slot);
        }
    }
    nodes.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn machine_counts_as_the_slot_with_most_free_resources() {
        let slots = "a Claimed 4 400 0 4.0 400 0 2\na Unclaimed 1 100 undefined 4.0 400 undefined undefined\ninvalid\n";
        let nodes: Vec<_> =
            parse_nodes(slots).iter().map(|node| (node.free, node.total.cpus)).collect();
        assert_eq!(nodes, [(Resources { cpus: 1, memory_mb: 100, gpus: 0 }, 4)]);
    }
}
