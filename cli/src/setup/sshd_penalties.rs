//! From OpenSSH 9.8, sshd counts a refusal in the account phase as a failed authentication. After
//! a few it drops every connection from that address, which on a cluster is everyone's login node.

use anyhow::{Context, Result};

use super::change::FileChange;
use crate::output::print_stderr;
use crate::system::Host;
use crate::system::command::{is_unit_active, run_command};
use crate::system::files::{read_text, remove_file};
use crate::system::sshd::SshdConfig;

const DEFAULT_AUTHFAIL_SECONDS: f64 = 5.0;
const DROP_IN_PATH: &str = "/etc/ssh/sshd_config.d/90-nrao-job.conf";
const DROP_IN: &str = "\
# Written by `nrao-job enable`. Otherwise a few logins that are refused for lack of a job make sshd
# drop all connections from that address, root's too. The other penalties stay.
PerSourcePenalties authfail:0
";

/// Removes the drop-in where sshd would not understand it, or the site has a setting of its own.
/// `sshd` is `None` if its configuration cannot be read.
pub fn plan_drop_in(host: &Host, sshd: Option<&SshdConfig>) -> Result<FileChange> {
    let is_needed = sshd.is_some_and(|sshd| {
        let is_default = sshd.get_authfail_seconds() == Some(DEFAULT_AUTHFAIL_SECONDS);
        sshd.get("persourcepenalties").is_some() && (is_default || host.exists(DROP_IN_PATH))
    });
    let text = (is_needed && !has_site_setting(host)).then_some(DROP_IN);
    FileChange::new(host.resolve(DROP_IN_PATH), text)
}

pub fn remove_drop_in(host: &Host) -> Result<()> {
    apply_change(host, &FileChange::new(host.resolve(DROP_IN_PATH), None)?)
}

pub fn apply_change(host: &Host, change: &FileChange) -> Result<()> {
    if !change.is_needed() {
        return Ok(());
    }
    change.apply()?;
    // A reload with an invalid configuration stops sshd.
    if let Err(error) = SshdConfig::read(host) {
        return match remove_file(&change.path)? {
            true => Err(error).context(format!("sshd rejects {DROP_IN_PATH}")),
            false => Ok(()),
        };
    }
    if host.is_systemd_running()
        && let Some(unit) = ["ssh.service", "sshd.service"].into_iter().find(|u| is_unit_active(u))
        && let Err(error) = run_command("systemctl", &["reload", unit])
    {
        print_stderr(format_args!("warning: {error:#}"));
    }
    Ok(())
}

fn has_site_setting(host: &Host) -> bool {
    let paths = (host.list_drop_ins("/etc/ssh/sshd_config.d").into_iter())
        .filter(|path| *path != host.resolve(DROP_IN_PATH))
        .chain([host.resolve("/etc/ssh/sshd_config")]);
    let is_setting = |line: &str| line.trim_start().to_lowercase().starts_with("persourcepenalt");
    paths.filter_map(|path| read_text(&path).ok()).any(|text| text.lines().any(is_setting))
}
