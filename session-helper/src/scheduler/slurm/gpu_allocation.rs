//! Asks the controller which of this node's GPUs a job has.

use std::collections::BTreeSet;
use std::io;

use nrao_protocol::deadline::Deadline;
use serde::Deserialize;

use super::config::SlurmConfig;
use super::host::Host;
use super::hostlist::{find_host_index, has_host};
use super::scontrol::run_scontrol;
use crate::scheduler::SchedulerError;
use crate::system::SystemError;
use crate::system::cgroup::limits::parse_ranges;

/// For its text format scontrol loads the table of all nodes, which only a small cluster can afford.
const MAX_NODES_FOR_TEXT_FORMAT: usize = 512;

#[derive(Debug, Default, PartialEq)]
pub struct GpuAllocation {
    /// Node-wide, of whole GPUs and of those with a shard or an MPS share.
    pub indices: BTreeSet<u32>,
    pub mps_percent: Option<u64>,
    pub has_mig_type: bool,
}

#[derive(Deserialize)]
struct JobList {
    jobs: Vec<JobDetails>,
}

#[derive(Deserialize)]
struct JobDetails {
    job_id: u32,
    /// One for each of `JobResources::nodes`, or none for a job without GRES.
    #[serde(default)]
    gres_detail: Vec<Option<String>>,
    job_resources: Option<JobResources>,
}

#[derive(Deserialize)]
struct JobResources {
    nodes: Option<Nodes>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Nodes {
    Before24_05(String),
    Current { list: Option<String> },
}

pub fn query_allocation(
    host: &dyn Host,
    config: &SlurmConfig,
    id: &str,
    node_name: &str,
    deadline: Deadline,
) -> Result<GpuAllocation, SchedulerError> {
    let arguments = ["--json", "--local", "--details", "show", "job", id];
    let gres = match run_scontrol(host, &arguments, deadline) {
        // Slurm before 23.02, or one that was built without JSON support.
        Err(SystemError::Command { .. })
            if config.get_node_count() <= MAX_NODES_FOR_TEXT_FORMAT =>
        {
            find_gres_in_text(&run_scontrol(host, &arguments[1..], deadline)?, id, node_name)
        }
        json => find_gres_in_json(&json?, id, node_name).map_err(io::Error::from)?,
    };
    let message = || format!("scontrol does not show job {id} on node {node_name}");
    gres.map(|gres| parse_gres(&gres)).ok_or_else(|| SchedulerError::Other(message()))
}

/// The id of an array or a heterogeneous job shows its other parts too.
fn find_gres_in_json(json: &str, id: &str, node_name: &str) -> serde_json::Result<Option<String>> {
    let jobs = serde_json::from_str::<JobList>(json)?.jobs;
    Ok(jobs.into_iter().find(|job| job.job_id.to_string() == id).and_then(|job| {
        let hostlist = match job.job_resources?.nodes? {
            Nodes::Before24_05(list) => list,
            Nodes::Current { list } => list?,
        };
        let index = find_host_index(&hostlist, node_name)?;
        Some(job.gres_detail.into_iter().nth(index).flatten().unwrap_or_default())
    }))
}

fn find_gres_in_text(details: &str, id: &str, node_name: &str) -> Option<String> {
    let title = format!("JobId={id} ");
    let lines = details.lines().skip_while(|line| !line.starts_with(&title)).skip(1);
    lines.take_while(|line| !line.starts_with("JobId=")).find_map(|line| {
        let (nodes, rest) = line.trim_start().strip_prefix("Nodes=")?.split_once(" CPU_IDs=")?;
        has_host(nodes, node_name).then(|| rest.split_once("GRES=").unwrap_or_default().1.into())
    })
}

/// Items are `gpu:TYPE:2(IDX:0,2)`, or from 23.11 `shard:3(0/4,3/4)` with the allocated and the
/// total count on each GPU.
fn parse_gres(gres: &str) -> GpuAllocation {
    let mut allocation = GpuAllocation::default();
    for (label, details) in gres.split(')').filter_map(|item| item.split_once('(')) {
        let mut names = label.trim_start_matches(',').split(':');
        let Some(name @ ("gpu" | "shard" | "mps")) = names.next() else { continue };
        // Such as `1g.5gb`.
        allocation.has_mig_type |= names.any(|name| name.contains("g.") && name.contains("gb"));
        if let Some(ranges) = details.strip_prefix("IDX:") {
            allocation.indices.extend(parse_ranges(ranges).unwrap_or_default());
        }
        for (index, share) in (0..).zip(details.split(',')) {
            let counts = share.split_once('/').map(|(a, b)| (a.parse::<u32>(), b.parse::<u32>()));
            if let Some((Ok(allocated @ 1..), Ok(total @ 1..))) = counts {
                allocation.indices.insert(index);
                let percent = (u64::from(allocated) * 100 / u64::from(total)).max(1);
                allocation.mps_percent =
                    allocation.mps_percent.or((name == "mps").then_some(percent));
            }
        }
    }
    allocation
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_and_shared_gpus_are_parsed() {
        let parse = |gres| {
            let GpuAllocation { indices, mps_percent, has_mig_type } = parse_gres(gres);
            (Vec::from_iter(indices), mps_percent, has_mig_type)
        };
        let whole = "nic:1(IDX:5),lic(CNT:2),gpu:a:2(IDX:0,2),gpu:b:2(IDX:3-4)";
        assert_eq!(parse(whole), (vec![0, 2, 3, 4], None, false));
        assert_eq!(parse("shard:3(0/4,2/4,1/4)"), (vec![1, 2], None, false));
        assert_eq!(parse("mps:50(0/200,50/200)"), (vec![1], Some(25), false));
        assert_eq!(parse("mps:50(IDX:1)"), (vec![1], None, false));
        assert_eq!(parse("gpu:nvidia_a100_1g.5gb:1(IDX:6)"), (vec![6], None, true));
        assert_eq!(parse(""), (vec![], None, false));
    }

    #[test]
    fn json_lists_the_gres_in_the_order_of_the_nodes() {
        for nodes in [r#""n[3,1-2]""#, r#"{"count": 3, "list": "n[3,1-2]"}"#] {
            let json = format!(
                r#"{{"jobs": [{{"job_id": 70, "job_resources": {{}}}}, {{"job_id": 8, "job_resources": {{"nodes": {nodes}}}}},
                   {{"job_id": 7, "gres_detail": [null, "b", "c"], "job_resources": {{"nodes": {nodes}}}}}]}}"#
            );
            let find = |id, node_name| find_gres_in_json(&json, id, node_name).unwrap();
            let found = [find("7", "n1"), find("7", "n4"), find("8", "n1"), find("70", "n1")];
            assert_eq!(found, [Some("b".into()), None, Some(String::new()), None]);
        }
    }

    #[test]
    fn text_about_other_jobs_is_ignored() {
        let details = "JobId=70 JobName=a\n     Nodes=n4 CPU_IDs=0 Mem=1 GRES=a\n\n\
            JobId=7 JobName=b\n   NumNodes=3\n     Nodes=n[1-2] CPU_IDs=0 Mem=1 GRES=b\n\
            \x20    Nodes=n3 CPU_IDs=0-1 Mem=1 GRES=\n\n\
            JobId=8 JobName=c\n     Nodes=n4 CPU_IDs=0 Mem=1 GRES=c\n";
        let found = ["n2", "n3", "n4"].map(|name| find_gres_in_text(details, "7", name));
        assert_eq!(found, [Some("b".into()), Some(String::new()), None]);
    }
}
