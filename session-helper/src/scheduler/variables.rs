//! The variables that a login takes from a process of its job. The job can change them, which
//! affects only its owner.

use std::ffi::OsStr;
use std::time::Duration;

use nix::unistd::Pid;
use nrao_config::node::VariableName;
use nrao_protocol::deadline::Deadline;
use nrao_protocol::ids::Uid;
use nrao_protocol::message::VISIBLE_GPU_VARIABLES;

use crate::system::interfaces::Environment;
use crate::system::process::read_environment;
use crate::system::timeout::TimedCall;

const OTHER_GPU_VARIABLES: [&str; 6] = [
    "HIP_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
    "SLURM_JOB_GPUS",
    "SLURM_GPUS_ON_NODE",
    "_CONDOR_AssignedGPUs",
];
const MAX_VALUE_BYTES: usize = 4096;
const MAX_PROCESSES: usize = 16;
const READ_TIMEOUT: Duration = Duration::from_secs(1);

type Variables = Vec<(String, String)>;

/// One job's variables.
pub struct VariableCache {
    /// With the `pass_variables` that they were selected by.
    cached: Option<(Vec<VariableName>, Variables)>,
    /// A process can make a read of its environment block.
    read_call: TimedCall,
}

impl Default for VariableCache {
    fn default() -> Self {
        Self { cached: None, read_call: TimedCall::new("job-environ", 1) }
    }
}

impl VariableCache {
    /// Reads from the first of `processes` that is `owner`'s and has the variable `marker`.
    pub fn read(
        &mut self,
        processes: impl Iterator<Item = Pid>,
        owner: Uid,
        marker: &'static str,
        pass_variables: &[VariableName],
        deadline: Deadline,
    ) -> Option<Variables> {
        if self.cached.as_ref().is_none_or(|(names, _)| names != pass_variables) {
            let pids: Vec<_> = processes.take(MAX_PROCESSES).collect();
            let read = move || pids.iter().find_map(|&pid| read_environment(pid, owner, &[marker]));
            let timeout = deadline.halved().remaining().min(READ_TIMEOUT);
            if let Ok(environment) = self.read_call.run(timeout, read) {
                let names = pass_variables.iter().map(AsRef::as_ref);
                self.cached =
                    environment.map(|all| (pass_variables.into(), select_variables(&all, names)));
            }
        }
        self.cached.as_ref().map(|(_, variables)| variables.clone())
    }
}

fn select_variables<'a>(all: &Environment, passed: impl Iterator<Item = &'a str>) -> Variables {
    let select = |name: &str, is_allowed: fn(char) -> bool| {
        let value = all.get(OsStr::new(name))?.to_str()?;
        (value.len() <= MAX_VALUE_BYTES && value.chars().all(is_allowed))
            .then(|| (name.into(), value.into()))
    };
    (VISIBLE_GPU_VARIABLES.into_iter().chain(OTHER_GPU_VARIABLES))
        .filter_map(|name| select(name, |c| c.is_ascii_alphanumeric() || "-_,:./ ".contains(c)))
        .chain(passed.filter_map(|name| select(name, |c| !c.is_control())))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_names_with_safe_values_are_selected() {
        let all = [
            ("CUDA_VISIBLE_DEVICES", "GPU-1a,0"),
            ("ROCR_VISIBLE_DEVICES", "$(id)"),
            ("LISTED", "a $b"),
            ("TWO_LINES", "a\nb"),
            ("UNLISTED", "1"),
        ];
        let all = all.map(|(name, value)| (name.into(), value.into())).into();
        let expected = [("CUDA_VISIBLE_DEVICES", "GPU-1a,0"), ("LISTED", "a $b")];
        let expected = expected.map(|(name, value)| (name.to_owned(), value.to_owned()));
        assert_eq!(
            select_variables(&all, ["LISTED", "TWO_LINES", "MISSING"].into_iter()),
            expected
        );
    }
}
