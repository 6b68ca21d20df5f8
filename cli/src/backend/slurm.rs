//! Reservations through sbatch, squeue, scontrol and sinfo.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result, anyhow};
use nrao_config::units::Seconds;
use nrao_protocol::ids::{JobId, SchedulerKind};

use super::model::{Node, Reservation, Resources, State, SubmitRequest};
use super::{SchedulerBackend, TimeLimitCheck};
use crate::system::accounts::get_current_uid;
use crate::system::command::{run_command, run_with_stdin};

/// Only Slurm identifies the job that a connection comes from.
pub const SOURCE_JOB_NOTE: &str =
    "One from within another of their Slurm jobs would go to that job.";

const JOB_NAME: &str = "nrao-reservation";

pub struct Slurm {
    pub partition: Option<String>,
}

impl SchedulerBackend for Slurm {
    fn get_kind(&self) -> SchedulerKind {
        SchedulerKind::Slurm
    }

    fn submit_reservation(&self, request: &SubmitRequest) -> Result<JobId> {
        let Resources { cpus, memory_mb, gpus } = request.resources;
        let mut sbatch = Command::new("sbatch");
        sbatch.args(["--parsable", "--no-requeue", "--nodes=1", "--ntasks=1", "--chdir=/"]);
        sbatch.args(["--output=/dev/null", "--job-name", JOB_NAME]);
        sbatch.arg(format!("--time={}", request.time_limit.0.div_ceil(60)));
        if request.is_whole_node {
            // These exclude the cores and memory that the node reserves for the system.
            sbatch.args(["--exclusive", "--mem=0"]);
        } else {
            sbatch.args([format!("--cpus-per-task={cpus}"), format!("--mem={memory_mb}")]);
            // Keeps the CPUs on as few sockets as possible.
            sbatch.arg("--distribution=block:block");
        }
        sbatch.args((gpus > 0).then(|| format!("--gres=gpu:{gpus}")));
        sbatch.args(self.partition.as_ref().map(|name| format!("--partition={name}")));
        sbatch.args(request.node.as_ref().map(|name| format!("--nodelist={name}")));
        let excluded = request.excluded_nodes.join(",");
        sbatch.args((!excluded.is_empty()).then(|| format!("--exclude={excluded}")));
        let script =
            format!("#!/bin/sh\nPATH=$PATH:/usr/local/bin:/usr/bin\nexec {}\n", request.command);
        let output = run_with_stdin(&mut sbatch, &script)?;
        Ok(JobId::new(SchedulerKind::Slurm, output.trim().split(';').next().unwrap_or_default()))
    }

    fn list_reservations(&self) -> Result<Vec<Reservation>> {
        let (user, format) = (get_current_uid().to_string(), "--format=%i|%T|%N|%L|%l|%M|%r|%k");
        let args = ["--noheader", "--all", "--user", &user, "--name", JOB_NAME, "--sort=i", format];
        Ok(run_unfiltered("squeue", &args)?.lines().filter_map(parse_reservation).collect())
    }

    fn cancel_job(&self, id: &str) -> Result<()> {
        run_unfiltered("scancel", &[id]).map(drop)
    }

    fn extend_job(&self, id: &str, extra_time: Seconds, check_limit: TimeLimitCheck) -> Result<()> {
        // Slurm 20.11 would add to "unlimited" as to a number, and so end the job.
        let limit =
            run_unfiltered("squeue", &["--noheader", "--all", "--format=%l", "--jobs", id])?;
        let limit = parse_seconds(limit.trim())
            .with_context(|| format!("job {id} has ended, or has no limit"))?;
        check_limit(Seconds(limit + extra_time.0))?;
        let args = [
            "update",
            &format!("JobId={id}"),
            &format!("TimeLimit=+{}", extra_time.0.div_ceil(60)),
        ];
        run_command("scontrol", &args).map(drop).map_err(|error| {
            match error.to_string().to_lowercase() {
                text if text.contains("permission denied") => anyhow!(
                    "Slurm lets only operators lengthen a job. Ask one to run:\n\n    scontrol {}",
                    args.join(" ")
                ),
                _ => error,
            }
        })
    }

    fn list_nodes(&self) -> Result<Vec<Node>> {
        let format = "--Format=NodeList:|,Partition:|,StateCompact:|,CPUsState:|,Memory:|,AllocMem:|,\
                      Sockets:|,Gres:|,GresUsed:|";
        let partition = self.partition.as_ref().map(|name| format!("--partition={name}"));
        let args = ["--noheader", "--Node", format].into_iter().chain(partition.as_deref());
        let (lines, details) = std::thread::scope(|scope| {
            let details = scope.spawn(|| run_command("scontrol", &["--oneliner", "show", "nodes"]));
            (run_unfiltered("sinfo", &args.collect::<Vec<_>>()), details.join())
        });
        let (lines, details) = (lines?, details.map_err(|_| anyhow!("scontrol failed"))??);
        let reserved_memory = parse_reserved_memory(&details);
        let mut nodes: Vec<_> =
            lines.lines().filter_map(|line| parse_node(line, &reserved_memory)).collect();
        // Without a configured partition, a job goes to the default one.
        if partition.is_none() && nodes.iter().any(|&(is_default, _)| is_default) {
            nodes.retain(|&(is_default, _)| is_default);
        }
        let by_name: BTreeMap<_, _> =
            nodes.into_iter().map(|(_, node)| (node.name.clone(), node)).collect();
        Ok(by_name.into_values().collect())
    }
}

pub fn get_current_job_id() -> Option<String> {
    std::env::var("SLURM_JOB_ID").ok()
}

pub fn publish_job_state(id: &str, state: &str) -> Result<()> {
    let args = ["update", &format!("JobId={id}"), &format!("Comment={state}")];
    run_command("scontrol", &args).map(drop)
}

/// The numeric id of an array task such as `7_2`, or of a component such as `7+1`.
pub fn resolve_compound_id(id: &str) -> Result<Option<String>> {
    let is_number = |text: &str| text.parse::<u32>().is_ok();
    if !id.split_once(['_', '+']).is_some_and(|(job, index)| is_number(job) && is_number(index)) {
        return Ok(None);
    }
    // The other components of a heterogeneous job are listed too.
    let lines = run_unfiltered("squeue", &["-h", "--all", "--format=%i %A", "--jobs", id])?;
    Ok(lines.lines().find_map(|line| line.strip_prefix(id)?.strip_prefix(' ')).map(String::from))
}

/// Runs without the environment variables with which users filter and format the output.
fn run_unfiltered(program: &str, args: &[&str]) -> Result<String> {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        let has_prefix = |prefix| name.to_string_lossy().starts_with(prefix);
        if ["SQUEUE_", "SINFO_", "SCANCEL_"].into_iter().any(has_prefix) {
            command.env_remove(name);
        }
    }
    run_with_stdin(command.args(args), "")
}

/// Parses squeue's `[[DAYS-]HOURS:]MINUTES:SECONDS`. `None` for `UNLIMITED` and the like.
fn parse_seconds(text: &str) -> Option<u64> {
    let parse_field = |field: &str| field.parse::<u32>().ok().map(u64::from);
    let fields: Vec<_> = text.rsplit(['-', ':']).map(parse_field).collect::<Option<_>>()?;
    let seconds = fields.iter().zip([1, 60, 3600, 86400]).map(|(count, unit)| count * unit).sum();
    (2..=4).contains(&fields.len()).then_some(seconds)
}

fn parse_reservation(line: &str) -> Option<Reservation> {
    let [id, state, node, left, limit, used, reason, comment] =
        line.splitn(8, '|').collect::<Vec<_>>()[..]
    else {
        return None;
    };
    // The time of a prolog counts as used.
    let age = parse_seconds(used).filter(|_| reason == "None").unwrap_or(0);
    let (state, reason) = match state {
        "PENDING" if reason.starts_with("JobHeld") => (State::Held, reason),
        "PENDING" => (State::Pending, reason),
        "CONFIGURING" => (State::Starting, "the node is powering up"),
        "RUNNING" => match State::from_published(comment, age) {
            (State::Ready, _) => (State::Ready, "None"),
            (state, detail) => (state, detail.unwrap_or(reason)),
        },
        "SUSPENDED" | "STOPPED" => (State::Suspended, reason),
        _ => return None,
    };
    Some(Reservation {
        job: JobId::new(SchedulerKind::Slurm, id.parse::<u32>().ok()?.to_string()),
        state,
        reason: (reason != "None").then(|| reason.into()),
        node: (!node.is_empty()).then(|| node.into()),
        seconds_left: parse_seconds(left),
        time_limit: parse_seconds(limit).map(Seconds),
    })
}

/// Each node's `MemSpecLimit` in MB, which sinfo does not show.
fn parse_reserved_memory(details: &str) -> BTreeMap<&str, u64> {
    let pairs = details.lines().filter_map(|line| {
        let megabytes = line.split_once(" MemSpecLimit=")?.1.split(' ').next()?.parse().ok()?;
        Some((line.strip_prefix("NodeName=")?.split(' ').next()?, megabytes))
    });
    pairs.collect()
}

/// Also returns whether the line is for the default partition.
fn parse_node(line: &str, reserved_memory: &BTreeMap<&str, u64>) -> Option<(bool, Node)> {
    let fields: Vec<_> = line.split('|').map(str::trim).collect();
    let [name, partition, state, cpus, memory, used_memory, sockets, gres, used_gres, ..] =
        fields[..]
    else {
        return None;
    };
    let [_, idle, _, all] = cpus.split('/').flat_map(str::parse).collect::<Vec<u32>>()[..] else {
        return None;
    };
    let memory_mb =
        memory.parse::<u64>().ok()?.saturating_sub(*reserved_memory.get(name).unwrap_or(&0));
    let total = Resources { cpus: all, memory_mb, gpus: count_gpus(gres) };
    // `~` and `#` mark a node that is saving power or waking from that, and `-` a planned one.
    let accepts_jobs =
        ["idle", "mix", "alloc", "comp", "plnd"].contains(&state.trim_end_matches(['~', '#', '-']));
    let free = Resources {
        cpus: idle,
        memory_mb: total.memory_mb.saturating_sub(used_memory.parse().ok()?),
        gpus: total.gpus.saturating_sub(count_gpus(used_gres)),
    };
    let free = if accepts_jobs { free } else { Resources::default() };
    let node =
        Node { name: name.into(), state: state.into(), total, free, sockets: sockets.parse().ok() };
    Some((partition.ends_with('*'), node))
}

/// The number of GPUs in a GRES list such as `gpu:a100:2(S:0,1),gpu:1,nic:4`.
fn count_gpus(gres: &str) -> u32 {
    let outside_parentheses: String = gres.split(['(', ')']).step_by(2).collect();
    let counts = outside_parentheses.split(',').filter_map(|item| item.strip_prefix("gpu:"));
    counts.filter_map(|rest| rest.rsplit(':').next()?.parse::<u16>().ok()).map(u32::from).sum()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_a_node_that_accepts_jobs_has_free_resources() {
        let reserved_memory =
            parse_reserved_memory("NodeName=n1 A=1 MemSpecLimit=500 B=2\nNodeName=n2 A=1\n");
        let get_free = |state: &str| {
            let gres = "gpu:a:2(S:0,1),gpu:1,nic:4|gpu:(null):1(IDX:0,2)";
            parse_node(&format!("n1|main*|{state}|2/6/0/8|9000|1000|2|{gres}|"), &reserved_memory)
                .unwrap()
                .1
                .free
        };
        assert_eq!(get_free("mix~"), Resources { cpus: 6, memory_mb: 7500, gpus: 2 });
        assert_eq!([get_free("drng"), get_free("idle*")], [Resources::default(); 2]);
    }

    #[test]
    fn running_job_is_ready_by_its_comment_or_its_age() {
        let get_state = |rest| {
            parse_reservation(&format!("7|RUNNING|n1|1-00:00:00|UNLIMITED|{rest}")).unwrap().state
        };
        assert!(
            get_state("0:02|None|nrao-ready") == State::Ready
                && get_state("1:00|None|a|b") == State::Ready
        );
        assert!(
            get_state("0:00|None|(null)") == State::Starting
                && get_state("9:00|Prolog|") == State::Starting
        );
        assert!(parse_reservation("7|COMPLETING|n1|0:00|1:00|1:00|None|").is_none());
    }

    #[test]
    fn zero_is_a_time_and_keywords_are_not() {
        assert_eq!([parse_seconds("0:00"), parse_seconds("0-00:00:00")], [Some(0); 2]);
        for text in ["UNLIMITED", "INVALID", "NOT_SET", "", "7"] {
            assert_eq!(parse_seconds(text), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn times_and_gpus_are_parsed_as_slurm_prints_them(
            days in 0..400_u64, hours in 0..24_u64, minutes in 0..60_u64, rest in 0..60_u64,
            counts in prop::collection::vec(0..99_u32, 0..4), kind in "(a100:|\\(null\\):|1g\\.5gb:)?",
        ) {
            let short = minutes * 60 + rest;
            prop_assert_eq!(parse_seconds(&format!("{minutes}:{rest:02}")), Some(short));
            let long = format!("{days}-{hours:02}:{minutes:02}:{rest:02}");
            prop_assert_eq!(parse_seconds(&long), Some((days * 24 + hours) * 3600 + short));
            let gres: String = counts.iter().map(|n| format!("gpu:{kind}{n}(S:0,1),nic:4,")).collect();
            prop_assert_eq!(count_gpus(&gres), counts.iter().sum::<u32>());
        }

        #[test]
        fn job_comment_changes_no_other_field(comment in "(\\||RUNNING|n2|9:00|\\PC){0,9}") {
            let parsed = parse_reservation(&format!("7|RUNNING|n1|5:00|9:00|4:00|None|{comment}")).unwrap();
            prop_assert_eq!((&*parsed.job.id, parsed.node.as_deref()), ("7", Some("n1")));
            prop_assert_eq!(parsed.seconds_left, Some(300));
        }
    }
}
