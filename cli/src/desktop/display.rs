//! Display numbers that no other X server on the node has.

use std::os::unix::fs::MetadataExt;

use anyhow::Result;

use crate::system::Host;
use crate::system::accounts::get_current_uid;
use crate::system::files::read_text;

/// Above those of consoles, of plain vncserver and of most forwarding by sshd.
const FIRST_DISPLAY: u32 = 100;

/// A job with a private `/tmp` sees no other's lock, but all see the node's abstract sockets. Two
/// servers can still race for a number, and then the kernel lets only one have its socket.
pub fn list_free_displays(host: &Host) -> Result<impl Iterator<Item = u32>> {
    let sockets = read_text(&host.resolve("/proc/net/unix"))?;
    Ok((FIRST_DISPLAY..FIRST_DISPLAY + 2000).filter(move |number| {
        let socket = format!("/tmp/.X11-unix/X{number}");
        // A server that was killed leaves files that only its owner can replace.
        let has_other_owner = (host.resolve(&socket).symlink_metadata())
            .is_ok_and(|metadata| metadata.uid() != get_current_uid().0);
        !sockets.contains(&format!("{socket}\n")) && !has_other_owner
    }))
}
