//! The migration of a scope with many processes.

use lab::{JobRequest, Node, Scheduler, helper, slurm};

use crate::timings::Timings;

const ROUNDS: usize = 3;

pub fn time_large_scopes(node: &Node) {
    let request = JobRequest { memory_mb: 4000, ..JobRequest::default() };
    slurm::WITH_CONTAIN.start_job(node, "alice", &request);
    for (count, label) in [(100, "100"), (1000, "1,000")] {
        let time_migration = |_| {
            let scope = helper::pause_and_fill_scope(node, "alice", count);
            let is_populated = helper::format_populated_check(&scope);
            let sample = node.run_as_root(&format!(
                "pid={}; start=${{EPOCHREALTIME/./}}; kill -CONT $pid
                 while {is_populated}; do sleep 0.05; done
                 echo process $(((${{EPOCHREALTIME/./}} - start) / {count}))",
                helper::HELPER_PID
            ));
            node.wait_until("! pkill -x sleeper");
            sample
        };
        let samples = [(); ROUNDS].map(time_migration).join("\n");
        let label = format!("Migration of a scope of {label} processes, per process");
        Timings::parse(&samples).print_row(&label, "process");
    }
    node.run_as_root(helper::ENABLE_WATCHDOG);
}
