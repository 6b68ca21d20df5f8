//! The markers in `/run/nrao-job/users`, which tell a restarted helper what it has to undo.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use nrao_protocol::ids::Uid;
use nrao_protocol::paths::{
    RootDirectory, USER_STATE_DIRECTORY, get_keep_alive_marker, get_limits_marker,
};

use super::StateError;
use crate::model::{JobKey, JobResources};
use crate::system::files::ignore_not_found;

pub type ResourcesByJob = BTreeMap<JobKey, JobResources>;

pub struct UserStore(RootDirectory);

impl UserStore {
    pub fn open(root: RootDirectory) -> Result<Self, StateError> {
        fs_err::create_dir_all(root.resolve(USER_STATE_DIRECTORY))?;
        Ok(Self(root))
    }

    pub fn list_users(&self) -> Result<BTreeSet<Uid>, StateError> {
        let markers = fs_err::read_dir(self.0.resolve(USER_STATE_DIRECTORY))?.flatten();
        Ok(markers.filter_map(|entry| entry.path().file_stem()?.to_str()?.parse().ok()).collect())
    }

    /// `None` without a marker. One that is empty or truncated has no resources.
    pub fn read_limits_marker(&self, uid: Uid) -> Option<ResourcesByJob> {
        let json = ignore_not_found(std::fs::read(self.0.resolve(get_limits_marker(uid))));
        Some(serde_json::from_slice(&json.transpose()?.unwrap_or_default()).unwrap_or_default())
    }

    /// The marker has the jobs' resources because a suspended job cannot be measured again.
    pub fn write_limits_marker(&self, uid: Uid, jobs: &ResourcesByJob) -> Result<(), StateError> {
        let mut file = fs_err::File::create(self.0.resolve(get_limits_marker(uid)))?;
        // A full `/run` must not block the limits, for which only the file's existence matters.
        let _ = file.write_all(&serde_json::to_vec(jobs)?);
        Ok(())
    }

    pub fn remove_limits_marker(&self, uid: Uid) -> Result<(), StateError> {
        ignore_not_found(fs_err::remove_file(self.0.resolve(get_limits_marker(uid))))?;
        Ok(())
    }

    pub fn has_keep_alive_marker(&self, uid: Uid) -> bool {
        self.0.resolve(get_keep_alive_marker(uid)).exists()
    }

    pub fn write_keep_alive_marker(&self, uid: Uid) -> Result<(), StateError> {
        Ok(fs_err::write(self.0.resolve(get_keep_alive_marker(uid)), "")?)
    }

    pub fn remove_keep_alive_marker(&self, uid: Uid) -> Result<(), StateError> {
        ignore_not_found(fs_err::remove_file(self.0.resolve(get_keep_alive_marker(uid))))?;
        Ok(())
    }
}
