//! The transient units that keep a user's runtime directory, and after a login their user manager.
//! They outlast the helper.

use std::path::Path;

use nrao_protocol::ids::Uid;

use super::systemd::Properties;
use crate::model::KeepAlive;

/// The first systemd whose logind removes a runtime directory despite another unit's `Wants=`. It
/// also added the session class `background-light`, which starts no user manager.
const MIN_VERSION_FOR_LIGHT_SESSIONS: u32 = 256;

/// Far cheaper than a D-Bus call. systemd removes a transient unit's file once it has stopped.
pub fn has_unit_file(uid: Uid, kind: KeepAlive) -> bool {
    let exists = fs_err::exists(Path::new("/run/systemd/transient").join(kind.get_unit(uid)));
    exists.inspect_err(|error| log::warn!("{error}")).unwrap_or(false)
}

/// The unit's command and its other properties. `program` is the helper's executable.
pub fn build_service(
    uid: Uid,
    kind: KeepAlive,
    program: &Path,
    systemd_version: u32,
) -> (Vec<String>, Properties) {
    let class = match kind {
        KeepAlive::Session => "background",
        _ if systemd_version >= MIN_VERSION_FOR_LIGHT_SESSIONS => "background-light",
        _ => {
            let wants = ("Wants", vec![format!("user-runtime-dir@{uid}.service")].into());
            return (vec!["/bin/true".into()], vec![wants, ("RemainAfterExit", true.into())]);
        }
    };
    let command = [&program.to_string_lossy(), "hold", &uid.to_string(), class].map(String::from);
    let properties = vec![
        ("Restart", "always".into()),
        ("RestartUSec", 1_000_000_u64.into()),
        ("StartLimitIntervalUSec", 0_u64.into()),
    ];
    (command.into(), properties)
}
