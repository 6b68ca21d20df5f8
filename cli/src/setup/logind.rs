//! The files that set logind's `RemoveIPC=no`, and keep users from enabling linger.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::change::FileChange;
use super::combine_results;
use crate::system::{Host, logind, wait_until};

/// Named to be read last.
const DROP_IN_PATH: &str = "/etc/systemd/logind.conf.d/zz-nrao-job.conf";
const DROP_IN: &str = "\
# Written by `nrao-job enable`. Otherwise logind deletes a running job's shared memory and
# semaphores when its owner's last session ends.
[Login]
RemoveIPC=no
";

/// Linger would keep a user manager running after the user's jobs. This file is written even
/// without polkit, in case it is installed later.
pub const POLKIT_RULES_PATH: &str = "/etc/polkit-1/rules.d/10-nrao-job.rules";
const POLKIT_RULES: &str = include_str!("../../../packaging/polkit/nrao-job.rules");
/// The same for polkit before 0.106.
const PKLA_PATH: &str = "/etc/polkit-1/localauthority/50-local.d/nrao-job.pkla";
const PKLA: &str = include_str!("../../../packaging/polkit/nrao-job.pkla");

const RELOAD_TIMEOUT: Duration = Duration::from_secs(10);

/// Writes the files if `is_enabled`, and removes them otherwise.
pub fn plan_changes(host: &Host, is_enabled: bool) -> Result<Vec<FileChange>> {
    let reads_pkla = host.resolve(PKLA_PATH).parent().is_some_and(Path::exists);
    [(DROP_IN_PATH, DROP_IN), (POLKIT_RULES_PATH, POLKIT_RULES)]
        .into_iter()
        .chain(reads_pkla.then_some((PKLA_PATH, PKLA)))
        .map(|(path, text)| FileChange::new(host.resolve(path), is_enabled.then_some(text)))
        .collect()
}

pub fn apply_changes(host: &Host, changes: &[FileChange]) -> Result<()> {
    let write_result = combine_results(changes.iter().map(FileChange::apply));
    let drop_in = changes.iter().find(|change| change.path == host.resolve(DROP_IN_PATH));
    let reload_result = match drop_in {
        Some(drop_in) if host.is_systemd_running() => reload_logind(drop_in),
        _ => Ok(()),
    };
    combine_results([write_result, reload_result])
}

fn reload_logind(drop_in: &FileChange) -> Result<()> {
    // A keep-alive unit starts after its job, so it alone cannot protect the job's shared memory.
    let is_overridden = || drop_in.path.exists() && logind::is_remove_ipc_set();
    if drop_in.is_needed() || is_overridden() {
        logind::reload_config();
    }
    ensure!(
        wait_until(RELOAD_TIMEOUT, || !is_overridden()),
        "logind still has RemoveIPC=yes. Remove the setting that overrides {DROP_IN_PATH}, \
         or restart systemd-logind; then run this command again"
    );
    Ok(())
}
