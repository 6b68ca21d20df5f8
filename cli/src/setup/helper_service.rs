//! The helper's systemd units.
//!
//! While systemd has the listening sockets open, logins queue through a restart of the helper. A
//! `daemon-reload` without the unit files, as after the package's removal, makes systemd close its
//! descriptors and leave both socket units `active`. Only restarting those units reopens them. The
//! running helper has its own descriptors, so that state is visible only after the helper exits.

use anyhow::Result;
use nrao_protocol::paths::{DRAIN_FLAG, SERVICE_UNIT, SOCKET_UNIT};

use crate::helper;
use crate::system::Host;
use crate::system::command::{is_unit_active, run_command};
use crate::system::files::remove_file;

const QUERY_SOCKET_UNIT: &str = "nrao-session-helper-query.socket";

/// `action` is a systemctl command, such as `enable`.
pub fn run_systemctl(action: &str) -> Result<()> {
    run_command("systemctl", &[action, SERVICE_UNIT]).map(drop)
}

pub fn start_draining(host: &Host) -> Result<()> {
    let flag = host.resolve(DRAIN_FLAG);
    // Without the directory, no helper has run since boot.
    if flag.parent().is_some_and(|directory| directory.exists()) {
        fs_err::write(flag, "")?;
    }
    Ok(())
}

/// Returns whether the helper was draining.
pub fn cancel_draining(host: &Host) -> Result<bool> {
    remove_file(&host.resolve(DRAIN_FLAG))
}

/// Leaves a working helper and working sockets as they are.
pub fn start_helper(host: &Host, was_draining: bool) -> Result<()> {
    if !was_draining && is_program_deleted(host) {
        // This fails if systemd has no socket to pass, which the next statement fixes.
        let _ = run_systemctl("restart");
    }
    // A helper that has seen `DRAIN_FLAG` may be about to stop its sockets and exit.
    if was_draining || !helper::are_sockets_listening(host) {
        stop_units()?;
    }
    run_systemctl("start")
}

/// Call after restarting the helper. Does nothing unless an active socket unit has no listener.
pub fn repair_sockets(host: &Host) -> Result<()> {
    let is_active = [SOCKET_UNIT, QUERY_SOCKET_UNIT].into_iter().any(is_unit_active);
    if is_active && !helper::are_sockets_listening(host) {
        stop_units()?;
        // An installation alone must not start the helper. A draining one has jobs to clean up.
        if host.resolve(DRAIN_FLAG).exists() || run_systemctl("is-enabled").is_ok() {
            run_systemctl("start")?;
        }
    }
    Ok(())
}

/// systemd refuses to start a socket unit while its service is active. systemctl waits only for the
/// units that it is given, and a later `start` would cancel a stop job that is still queued.
fn stop_units() -> Result<()> {
    run_command("systemctl", &["stop", SOCKET_UNIT, QUERY_SOCKET_UNIT, SERVICE_UNIT]).map(drop)
}

/// Such a helper runs an outdated program. It refuses new jobs only while it is draining.
fn is_program_deleted(host: &Host) -> bool {
    let args = ["show", "--property=MainPID", "--value", SERVICE_UNIT];
    run_command("systemctl", &args).is_ok_and(|pid| {
        let program = host.resolve(format!("/proc/{}/exe", pid.trim())).read_link();
        program.is_ok_and(|program| program.to_string_lossy().ends_with(" (deleted)"))
    })
}
