//! What a node with HTCondor needs: an SELinux boolean, and with a schedd a directory for FS
//! authentication. That has the client create a directory in `/tmp`, which is private in a job.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::Result;

use super::change::FileChange;
use crate::output::print_stderr;
use crate::system::Host;
use crate::system::command::{is_on_path, is_unit_active, run_command};
use crate::system::files::read_text;

const CONFIG_DIRECTORY: &str = "/etc/condor/config.d";
const DROP_IN_PATH: &str = "/etc/condor/config.d/99-nrao-job.conf";
const AUTHENTICATION_DIRECTORY: &str = "/var/lib/nrao-job/fs-auth";
const DROP_IN: &str = "\
# Written by `nrao-job enable`. Otherwise condor_q and condor_submit cannot authenticate to this
# node's schedd from a login, which has its job's private /tmp.
if ! defined FS_LOCAL_DIR
    SCHEDD.FS_LOCAL_DIR = /var/lib/nrao-job/fs-auth
endif
";
const SELINUX_BOOLEAN: &str = "nrao_job_uses_htcondor";

/// Writes the drop-in if the node needs it, and removes it if not. `None` if that is unknown.
pub fn plan_drop_in(host: &Host) -> Result<Option<FileChange>> {
    // The directory can outlast HTCondor's packages.
    if !host.exists(CONFIG_DIRECTORY) || !is_on_path("condor_config_val") {
        return Ok(None);
    }
    let daemons = match run_command("condor_config_val", &["DAEMON_LIST"]) {
        Ok(daemons) => daemons,
        Err(error) => {
            print_stderr(format_args!("warning: {DROP_IN_PATH} was not updated: {error:#}"));
            return Ok(None);
        }
    };
    let has_schedd =
        daemons.split([',', ' ', '\t', '\n']).any(|name| name.eq_ignore_ascii_case("SCHEDD"));
    // The drop-in would override a value from a file that HTCondor reads later.
    let is_needed = has_schedd && read_site_directory().is_none();
    FileChange::new(host.resolve(DROP_IN_PATH), is_needed.then_some(DROP_IN)).map(Some)
}

/// The site's own `FS_LOCAL_DIR`. The drop-in sets only `SCHEDD.FS_LOCAL_DIR`.
fn read_site_directory() -> Option<PathBuf> {
    run_command("condor_config_val", &["FS_LOCAL_DIR"]).ok().map(|value| value.trim().into())
}

pub fn plan_drop_in_removal(host: &Host) -> Result<FileChange> {
    FileChange::new(host.resolve(DROP_IN_PATH), None)
}

pub fn apply_change(host: &Host, change: &FileChange) -> Result<()> {
    let directory = host.resolve(AUTHENTICATION_DIRECTORY);
    if change.has_new_file() {
        fs_err::create_dir_all(&directory)?;
        fs_err::set_permissions(&directory, Permissions::from_mode(0o1777))?;
        if host.exists("/sys/fs/selinux/enforce") {
            run_command("restorecon", &[AUTHENTICATION_DIRECTORY])?;
        }
    }
    change.apply()?;
    if !change.is_needed() {
        return Ok(());
    }
    let is_running = host.is_systemd_running() && is_unit_active("condor.service");
    if is_running && let Err(error) = run_command("condor_reconfig", &["-schedd"]) {
        print_stderr(format_args!("warning: {error:#}"));
    } else if !change.has_new_file() && directory.exists() && !is_directory_configured() {
        fs_err::remove_dir_all(directory)?;
    }
    Ok(())
}

/// An admin can name our directory in their own `FS_LOCAL_DIR`.
fn is_directory_configured() -> bool {
    read_site_directory().is_some_and(|directory| directory.starts_with(AUTHENTICATION_DIRECTORY))
}

/// The file has the current and the pending value.
pub fn needs_selinux_boolean(host: &Host) -> bool {
    let path = host.resolve(format!("/sys/fs/selinux/booleans/{SELINUX_BOOLEAN}"));
    read_text(&path).is_ok_and(|values| values.starts_with('0'))
        && (host.exists(CONFIG_DIRECTORY) || is_unit_active("condor.service"))
}

pub fn set_selinux_boolean(host: &Host) -> Result<()> {
    if needs_selinux_boolean(host) {
        run_command("setsebool", &["-P", SELINUX_BOOLEAN, "on"])?;
    }
    Ok(())
}
