//! Step ids, and the socket names that carry them.

use std::path::PathBuf;
use std::time::SystemTime;

/// In the order in which a login prefers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Extern,
    Batch,
    Interactive,
    Numbered(u32),
}

impl Step {
    /// Whether the job ends when this step does.
    pub fn spans_job(self) -> bool {
        !matches!(self, Self::Numbered(_))
    }

    fn from_id(id: u32) -> Option<Self> {
        match id {
            0xffff_fffc => Some(Self::Extern),
            0xffff_fffb => Some(Self::Batch),
            0xffff_fffa => Some(Self::Interactive),
            ..=0xffff_fff0 => Some(Self::Numbered(id)),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StepSocket {
    pub step: Step,
    pub path: PathBuf,
    /// Also tells a socket from a later one with the same name.
    pub modified: SystemTime,
}

/// Splits `NODE_JOB.STEP[.COMPONENT]` into the prefix `NODE_JOB` and the step.
pub fn parse_socket_name(name: &str) -> Option<(&str, Step)> {
    // Node names may contain both separators; what follows the last underscore is all numbers.
    let (node, numbers) = name.rsplit_once('_')?;
    let (job, rest) = numbers.split_once('.')?;
    let (step, component) = rest.split_once('.').unwrap_or((rest, "0"));
    parse_number(job).and(parse_number(component))?;
    Some((name.get(..node.len() + 1 + job.len())?, Step::from_id(parse_number(step)?)?))
}

fn parse_number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn special_steps_are_parsed_and_other_files_are_rejected() {
        assert_eq!(parse_socket_name("n_7.4294967292"), Some(("n_7", Step::Extern)));
        assert_eq!(parse_socket_name("n_7.4294967291"), Some(("n_7", Step::Batch)));
        for name in ["n_7.4294967293", "cred_state.old", "hwloc_topo_1.0.xml", "n_7", "n_+7.0"] {
            assert_eq!(parse_socket_name(name), None, "{name}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_node_name_is_accepted(
            node in "[a-z0-9_.é-]{1,12}", job: u32, step in 0..9999_u32, part in "(\\.[0-9])?",
        ) {
            let name = format!("{node}_{job}.{step}{part}");
            let prefix = format!("{node}_{job}");
            prop_assert_eq!(parse_socket_name(&name), Some((&*prefix, Step::Numbered(step))));
        }
    }
}
