//! Joins the job's IPC, pid and user namespaces.

use std::io;

use nix::sched::{CloneFlags, setns};
use nrao_protocol::message::{Namespace, NamespaceKind};

/// This must be the last privileged call: in a user namespace, root has no capability on the node.
/// A pid namespace applies to the caller's later children.
pub fn join_namespaces(namespaces: &[Namespace]) -> io::Result<()> {
    let mut namespaces: Vec<_> = namespaces.iter().collect();
    namespaces.sort_by_key(|namespace| namespace.kind == NamespaceKind::User);
    for Namespace { kind, descriptor } in namespaces {
        let descriptor = descriptor.as_ref().ok_or_else(|| {
            io::Error::other(format!("no descriptor received for the {kind:?} namespace"))
        })?;
        let flag = match kind {
            NamespaceKind::Ipc => CloneFlags::CLONE_NEWIPC,
            NamespaceKind::Pid => CloneFlags::CLONE_NEWPID,
            NamespaceKind::User => CloneFlags::CLONE_NEWUSER,
        };
        setns(descriptor, flag)?;
    }
    Ok(())
}
