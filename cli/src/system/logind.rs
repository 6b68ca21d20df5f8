//! systemd-logind's properties.

use anyhow::Result;

use super::command::run_command;

pub fn get_property(name: &str) -> Result<String> {
    let manager =
        ["org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager"];
    run_command("busctl", &[&["--timeout=10", "get-property"], &manager[..], &[name]].concat())
}

/// False for an old logind, which has no `RemoveIPC` property.
pub fn is_remove_ipc_set() -> bool {
    get_property("RemoveIPC").is_ok_and(|value| value.trim() != "b false")
}

/// A restart can end graphical sessions, and older units have no `ExecReload=`. A logind that is
/// not running reads its configuration when it starts.
pub fn reload_config() {
    let args = ["kill", "--kill-who=main", "--signal=HUP", "systemd-logind.service"];
    let _ = run_command("systemctl", &args);
}
