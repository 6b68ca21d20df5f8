//! Queries the startd for each job's id and CPU count. Nothing waits for them: until they arrive, a
//! job's id is its slot's name, and its CPU count is derived from its cgroup's weight.

use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use super::job::CondorJob;
use super::pool::{COMMAND_TIMEOUT, Pool};
use crate::scheduler::SchedulerError;
use crate::system::backoff::Backoff;
use crate::system::command;
use crate::system::events::Events;

const MIN_QUERY_INTERVAL: Duration = Duration::from_millis(500);
const MAX_QUERY_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
pub struct SlotInfo {
    pub id: String,
    pub cpus: u32,
}

pub struct SlotInfoWorker(mpsc::Sender<(Arc<CondorJob>, Arc<Pool>)>);

impl SlotInfoWorker {
    pub fn start(events: Arc<Events>) -> io::Result<Self> {
        let (sender, queue) = mpsc::channel::<(Arc<CondorJob>, Arc<Pool>)>();
        thread::Builder::new().name("condor_status".into()).spawn(move || {
            let mut backoff = Backoff::new(MIN_QUERY_INTERVAL, MAX_QUERY_INTERVAL);
            let mut has_failed = false;
            while let Ok((first, pool)) = queue.recv() {
                let jobs: Vec<_> = queue.try_iter().map(|(job, _)| job).chain([first]).collect();
                let result = query_slots(&pool);
                match &result {
                    Ok(slots) => {
                        jobs.iter().for_each(|job| set_slot_info(slots, job));
                        backoff.reset();
                    }
                    Err(_) if has_failed => {}
                    Err(error) => log::warn!("using slot names as HTCondor job ids: {error}"),
                }
                has_failed = result.is_err();
                if jobs.iter().any(|job| job.slot_info.get().is_some()) {
                    events.wake();
                }
                // One query serves all the jobs that start meanwhile.
                thread::sleep(backoff.next_delay());
                jobs.iter()
                    .for_each(|job| job.is_slot_info_requested.store(false, Ordering::Relaxed));
            }
        })?;
        Ok(Self(sender))
    }

    pub fn request_slot_info(&self, job: &Arc<CondorJob>, pool: &Arc<Pool>) {
        if job.slot_info.get().is_none()
            && !job.is_slot_info_requested.swap(true, Ordering::Relaxed)
        {
            let _ = self.0.send((Arc::clone(job), Arc::clone(pool)));
        }
    }
}

fn query_slots(pool: &Pool) -> Result<String, SchedulerError> {
    let address = pool.read_startd_address(COMMAND_TIMEOUT)?;
    let mut command = pool.create_command("condor_status");
    command.args(["-direct", &address, "-af", "Name", "Cpus", "JobId"]);
    Ok(command::read_stdout(&mut command, COMMAND_TIMEOUT)?)
}

fn set_slot_info(slots: &str, job: &CondorJob) {
    // A starter that was alive before and after the query had the slot throughout.
    if let Some(slot_info) = parse_slot_info(slots, &job.slot_name)
        && job.starter.is_alive().unwrap_or(false)
    {
        let _ = job.slot_info.set(slot_info);
    }
}

fn parse_slot_info(slots: &str, slot: &str) -> Option<SlotInfo> {
    slots.lines().find_map(|line| {
        let [name, cpus, id] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
        let (cluster, process) =
            id.split_once('.').filter(|_| name.split('@').next() == Some(slot))?;
        let id = format!("{}.{}", cluster.parse::<u32>().ok()?, process.parse::<u32>().ok()?);
        Some(SlotInfo { id, cpus: cpus.parse().ok()? })
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn id_is_two_numbers_from_the_matching_slot() {
        let slots =
            "slot1@n 6 undefined\nslot1_10@n 1 3.0\nslot1_1@n 2 12.0\nslot1_2@n 1 1.\x1b[2J\n";
        assert_eq!(
            parse_slot_info(slots, "slot1_1"),
            Some(SlotInfo { id: "12.0".into(), cpus: 2 })
        );
        assert_eq!(parse_slot_info(slots, "slot1"), None);
        assert_eq!(parse_slot_info(slots, "slot1_2"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn other_slots_and_spacing_do_not_change_the_slot_info(
            others in "(slot1(_10|_2)?@n 1 (3\\.0|undefined)\r?\n){0,3}", gap in "[ \t]{1,3}",
            cpus: u32, cluster: u32, process: u32, suffix in "[a-z.\x1b-]{1,3}",
        ) {
            let id = format!("{cluster}.{process}");
            let slots = format!("{others}slot1_1@n{gap}{cpus}{gap}{id}");
            let info = parse_slot_info(&format!("{slots}\r\n{others}"), "slot1_1");
            prop_assert_eq!(info, Some(SlotInfo { id, cpus }));
            prop_assert_eq!(parse_slot_info(&(slots + &suffix), "slot1_1"), None);
        }
    }
}
