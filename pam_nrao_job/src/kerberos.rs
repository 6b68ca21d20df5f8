//! Keeps a Kerberos ticket cache in the node's `/tmp` usable under a job's private `/tmp`.
//!
//! The file must stay where it is, as rpc.gssd looks there for the tickets of NFS mounts. `kinit`
//! replaces it, so the login needs its directory and not a bind mount of the file.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::sched::{CloneFlags, unshare};
use nix::unistd::Uid;
use pam::module::PamHandle;
use rustix::fs::{Mode, mkdir};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, mount_bind_recursive, mount_change};

use crate::ffi;

const VARIABLE: &str = "KRB5CCNAME";
/// Where a login with a ticket cache sees the node's `/tmp`. Empty in every other mount namespace.
const NODE_TMP: &str = "/run/nrao-job/node-tmp";

/// Must be called in the login's own mount namespace, while `/tmp` is still the node's.
pub fn expose_ticket_cache(pam: &mut PamHandle, uid: Uid) -> io::Result<()> {
    let name = ffi::getenv(pam, VARIABLE).or_else(|| find_default_cache(uid));
    let Some(name) = name.as_deref().and_then(relocate_cache_name) else { return Ok(()) };
    mkdir(NODE_TMP, Mode::RWXU).or_else(|e| if e == Errno::EXIST { Ok(()) } else { Err(e) })?;
    mount_bind_recursive("/tmp", NODE_TMP)?;
    ffi::putenv(pam, &format!("{VARIABLE}={name}"));
    Ok(())
}

/// The cache that libkrb5 uses without the variable, if it exists. Anyone can create that file.
fn find_default_cache(uid: Uid) -> Option<String> {
    let path = format!("/tmp/krb5cc_{uid}");
    let metadata = std::fs::symlink_metadata(&path).ok()?;
    (metadata.is_file() && metadata.uid() == uid.as_raw()).then(|| format!("FILE:{path}"))
}

/// `None` unless `name` is a cache in `/tmp`.
fn relocate_cache_name(name: &str) -> Option<String> {
    let (cache_type, path) = name.split_once("/tmp/")?;
    (["", "FILE:", "DIR:", "DIR::"].contains(&cache_type))
        .then(|| format!("{cache_type}{NODE_TMP}/{path}"))
}

/// sshd deletes a delegated ticket cache by its original path, after it has closed the session.
/// Only the calling process gets the node's `/tmp` back.
pub fn restore_node_tmp() -> io::Result<()> {
    let read_device = |path: &Path| path.metadata().map(|metadata| metadata.dev()).ok();
    let device = read_device(NODE_TMP.as_ref());
    if device.is_none() || device == Path::new(NODE_TMP).parent().and_then(read_device) {
        return Ok(());
    }
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    Ok(mount_bind_recursive(NODE_TMP, "/tmp")?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_file_caches_in_tmp_are_relocated() {
        for cache_type in ["", "FILE:", "DIR:", "DIR::"] {
            let expected = format!("{cache_type}{NODE_TMP}/a/b");
            assert_eq!(relocate_cache_name(&format!("{cache_type}/tmp/a/b")), Some(expected));
        }
        for name in ["KCM:", "KEYRING:persistent:1000", "FILE:/var/tmp/a", "/tmpfs/a", ""] {
            assert_eq!(relocate_cache_name(name), None, "{name}");
        }
    }
}
