//! The cgroups and the unit that systemd keeps for one user.

use nrao_protocol::ids::Uid;

use super::cgroup::Cgroup;
use super::cgroup::limits::read_used_memory;
use super::cgroup::membership::{find_v1_root, get_systemd_root};

pub struct UserSlice {
    pub uid: Uid,
    /// `user-UID.slice` in the hierarchy in which systemd tracks processes.
    pub cgroup: Cgroup,
}

impl UserSlice {
    pub fn new(uid: Uid) -> Self {
        Self { uid, cgroup: get_systemd_root().child(format!("user.slice/user-{uid}.slice")) }
    }

    pub fn parse_uid(slice_name: &str) -> Option<Uid> {
        slice_name.strip_circumfix("user-", ".slice")?.parse().ok()
    }

    pub fn get_manager_cgroup(&self) -> Cgroup {
        self.cgroup.child(get_manager_unit(self.uid))
    }

    /// In the hierarchy that has `controller`. It may not exist.
    pub fn find_manager_cgroup(&self, controller: &str) -> Option<Cgroup> {
        let manager = self.get_manager_cgroup();
        let root = if manager.is_v2() { manager.get_root() } else { find_v1_root(controller)? };
        Some(root.child(manager.get_relative_path()))
    }

    pub fn read_manager_memory(&self) -> Option<u64> {
        read_used_memory(&self.find_manager_cgroup("memory")?)
    }
}

pub fn get_manager_unit(uid: Uid) -> String {
    format!("user@{uid}.service")
}
