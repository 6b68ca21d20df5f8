//! The paths and unit names that the module, the helper and the CLI must agree on.

use std::path::{Path, PathBuf};

use crate::ids::Uid;

pub const CONFIG: &str = "/etc/security/pam_nrao_job.toml";
/// Its `*.toml` files are read after `CONFIG`, in the order of their names.
pub const CONFIG_DROP_IN_DIRECTORY: &str = "/etc/security/pam_nrao_job.d";
/// While this file exists, logins are only logged and jobs get no keep-alive units.
pub const AUDIT_FLAG: &str = "/etc/security/pam_nrao_job.audit";
/// The helper's copy of the last configuration without an error. It must survive a reboot.
pub const LAST_GOOD_CONFIG: &str = "/var/lib/nrao-job/last-good.json";
/// One record per job.
pub const JOB_STATE_DIRECTORY: &str = "/run/nrao-job/jobs";
/// The markers in it tell a restarted helper what it has to undo for each user.
pub const USER_STATE_DIRECTORY: &str = "/run/nrao-job/users";

/// Only root can connect, so no user can fill the listen backlog that logins wait in.
pub const LOGIN_SOCKET: &str = "/run/nrao-job/login.sock";
/// Open to all users, for queries about their own jobs.
pub const QUERY_SOCKET: &str = "/run/nrao-job/query.sock";
/// While this file exists the helper accepts no new user, and exits when the others' jobs end.
pub const DRAIN_FLAG: &str = "/run/nrao-job/retire";

/// systemd's drop-ins for `SetUnitProperties`, and the helper's masks of user managers.
pub const UNIT_CONTROL_DIRECTORY: &str = "/run/systemd/system.control";
/// Stopping this unit stops the helper and its other socket too.
pub const SOCKET_UNIT: &str = "nrao-session-helper.socket";
/// Enabling or starting this unit does the same for both sockets.
pub const SERVICE_UNIT: &str = "nrao-session-helper.service";

/// The PAM service of the keep-alive sessions, which keep `/run/user/UID` in existence.
pub const KEEP_ALIVE_SERVICE: &str = "nrao-job-hold";

/// The directory that absolute paths are resolved in: `/`, except in tests.
#[derive(Clone, Debug)]
pub struct RootDirectory(PathBuf);

impl RootDirectory {
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self(directory.into())
    }

    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.0.join(path.strip_prefix("/").unwrap_or(path))
    }
}

impl Default for RootDirectory {
    fn default() -> Self {
        Self::new("/")
    }
}

/// `XDG_RUNTIME_DIR`, as logind sets it.
pub fn get_runtime_directory(uid: Uid) -> PathBuf {
    format!("/run/user/{uid}").into()
}

/// The name of a user's file in logind's linger directory, which has C escapes.
pub fn escape_linger_name(user_name: &str) -> String {
    let escape = |byte: u8| match byte {
        b'\\' | b'"' | b'\'' => format!("\\{}", char::from(byte)),
        b' '..=b'~' => char::from(byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    user_name.bytes().map(escape).collect()
}

/// The inverse of `escape_linger_name`. `None` if `file_name` is not a result of it.
pub fn unescape_linger_name(file_name: &str) -> Option<String> {
    let (mut name, mut rest) = (Vec::new(), file_name.as_bytes());
    while let [first, tail @ ..] = rest {
        let byte;
        (byte, rest) = match (first, tail) {
            (b'\\', [high @ b'0'..=b'3', middle, low, tail @ ..]) => {
                ((high & 7) << 6 | (middle & 7) << 3 | low & 7, tail)
            }
            (b'\\', [escaped, tail @ ..]) => (*escaped, tail),
            _ => (*first, tail),
        };
        name.push(byte);
    }
    String::from_utf8(name).ok().filter(|name| escape_linger_name(name) == file_name)
}

/// Exists while `user@UID.service` may have limits from the helper.
pub fn get_limits_marker(uid: Uid) -> PathBuf {
    format!("{USER_STATE_DIRECTORY}/{uid}.fenced").into()
}

/// Exists while the user may have keep-alive units.
pub fn get_keep_alive_marker(uid: Uid) -> PathBuf {
    format!("{USER_STATE_DIRECTORY}/{uid}.held").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn domain_separator_and_non_ascii_bytes_are_escaped() {
        let (user_name, file_name) = (r"AD\zoé o'n", r"AD\\zo\303\251 o\'n");
        assert_eq!(escape_linger_name(user_name), file_name);
        assert_eq!(unescape_linger_name(file_name).as_deref(), Some(user_name));
        assert_eq!(
            [r"a\", r"a\30", r"a\303", r"a\b"].map(unescape_linger_name),
            [const { None }; 4]
        );
    }
}
