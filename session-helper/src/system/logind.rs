//! A user's logind sessions and linger setting.

use std::io;
use std::path::Path;
use std::sync::Arc;

use nix::unistd::Pid;
use nrao_protocol::ids::Uid;
use nrao_protocol::paths::escape_linger_name;
use zbus::OwnedObjectPath;

use super::bus::{Bus, Object};
use super::files::ignore_not_found;
use super::interfaces::Accounts;
use super::process::{is_sshd, read_program, read_real_uid};
use super::user_slice::UserSlice;
use super::{Result, SystemError};

const LINGER_DIRECTORY: &str = "/var/lib/systemd/linger";
const LOGIND: Object = Object {
    service: "org.freedesktop.login1",
    path: "/org/freedesktop/login1",
    interface: "org.freedesktop.login1.Manager",
};

/// Id, uid, user name, seat and object path.
type Session = (String, u32, String, String, OwnedObjectPath);

/// An attached login has left its session scope. A scope with only sshd is that of a refused or
/// pending login, and one with only the helper's `program` that of a keep-alive unit.
pub fn has_unmanaged_session(uid: Uid, program: &Path) -> io::Result<bool> {
    let is_ignored = |&pid: &Pid| {
        read_program(pid).is_none_or(|file| {
            is_sshd(&file) || (file == program && read_real_uid(pid) == Some(Uid::ROOT))
        })
    };
    for scope in UserSlice::new(uid).cgroup.list_children()? {
        if scope.get_name().starts_with("session-")
            && !scope.list_processes()?.iter().all(is_ignored)
        {
            return Ok(true);
        }
    }
    Ok(false)
}

pub fn has_linger(uid: Uid, accounts: &dyn Accounts) -> Result<bool> {
    let entries = ignore_not_found(std::fs::read_dir(LINGER_DIRECTORY))?;
    if entries.is_none_or(|mut entries| entries.next().is_none()) {
        return Ok(false);
    }
    // `find_name` does not distinguish a deleted user from a failed lookup.
    let find_account_name = || accounts.find_account(uid, Arc::default()).map(|a| a.name);
    match accounts.find_name(uid).map_or_else(find_account_name, Ok) {
        Err(SystemError::UnknownUser(_)) => Ok(false),
        name => Ok(Path::new(LINGER_DIRECTORY).join(escape_linger_name(&name?)).exists()),
    }
}

pub fn has_graphical_session(bus: &Bus, uid: Uid) -> Result<bool> {
    let sessions: Vec<Session> = bus.query(LOGIND, "ListSessions", ())?;
    for (_, owner, _, seat, path) in &sessions {
        let session =
            Object { path: path.as_str(), interface: "org.freedesktop.login1.Session", ..LOGIND };
        // A session is `closing` after logout, for as long as one of its processes remains.
        if *owner == uid.0
            && !seat.is_empty()
            && matches!(bus.read_string_property(session, "Type")?.as_str(), "x11" | "wayland")
            && bus.read_string_property(session, "State")? != "closing"
        {
            return Ok(true);
        }
    }
    Ok(false)
}
