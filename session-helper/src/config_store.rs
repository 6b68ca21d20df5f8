//! The node's current configuration, shared by all threads.

use std::sync::Arc;

use nrao_config::node::{LoadedConfig, NodeConfig};
use nrao_protocol::paths::{LAST_GOOD_CONFIG, RootDirectory};
use parking_lot::Mutex;

use crate::system::files::write_atomically;

#[derive(Default)]
pub struct ConfigStore {
    current: Mutex<Arc<NodeConfig>>,
    /// A failed write is not repeated, as `/var` can be read-only.
    last_written: Mutex<Option<Vec<u8>>>,
}

impl ConfigStore {
    pub fn get(&self) -> Arc<NodeConfig> {
        Arc::clone(&self.current.lock())
    }

    /// Reads the files again. The module logs their errors at each login.
    pub fn reload(&self, root: &RootDirectory) {
        let loaded = LoadedConfig::load(root);
        if let Some(json) = loaded.serialize_if_valid()
            && self.last_written.lock().replace(json.clone()).is_none_or(|last| last != json)
            && let Err(error) = write_atomically(&root.resolve(LAST_GOOD_CONFIG), &json)
        {
            log::error!("failed to save the last good configuration: {error}");
        }
        *self.current.lock() = Arc::new(loaded.config);
    }
}
