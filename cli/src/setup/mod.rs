//! The files and units that `enable`, `disable` and `upgrade` change on a node.

pub mod change;
pub mod helper_service;
pub mod htcondor;
pub mod logind;
pub mod migration_files;
pub mod pam_files;
pub mod sshd_penalties;

use anyhow::{Result, ensure};

/// For independent operations, which all run even if one fails. Reports one error per line.
pub fn combine_results(results: impl IntoIterator<Item = Result<()>>) -> Result<()> {
    let errors: Vec<_> =
        results.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    ensure!(errors.is_empty(), "{}", errors.join("\n"));
    Ok(())
}
