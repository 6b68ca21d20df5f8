//! Everything that handlers and workers share. Tests build one from fakes.

use std::path::PathBuf;
use std::sync::Arc;

use nrao_protocol::paths::{AUDIT_FLAG, DRAIN_FLAG, JOB_STATE_DIRECTORY, RootDirectory};

use crate::action_log::ActionLog;
use crate::config_store::ConfigStore;
use crate::login_memory::LoginMemoryMonitor;
use crate::scheduler::Scheduler;
use crate::state::StateError;
use crate::state::health::Health;
use crate::state::job_store::JobStore;
use crate::state::registry::JobRegistry;
use crate::state::user_store::UserStore;
use crate::system::interfaces::{Accounts, Clock, Kernel, Systemd};

/// The node's side of the context.
pub struct Node {
    pub root: RootDirectory,
    /// The helper's own program file.
    pub program: PathBuf,
    pub config: Arc<ConfigStore>,
    pub clock: Arc<dyn Clock>,
    pub kernel: Arc<dyn Kernel>,
    pub systemd: Arc<dyn Systemd>,
    pub accounts: Arc<dyn Accounts>,
}

impl Node {
    pub fn is_audit(&self) -> bool {
        self.root.resolve(AUDIT_FLAG).exists()
    }

    pub fn is_draining(&self) -> bool {
        self.root.resolve(DRAIN_FLAG).exists()
    }
}

pub struct Context {
    pub node: Node,
    pub registry: JobRegistry,
    pub user_store: UserStore,
    pub login_memory: LoginMemoryMonitor,
    pub health: Health,
    pub log: ActionLog,
}

impl Context {
    /// Reads what an earlier helper has stored.
    pub fn open(node: Node, schedulers: Vec<Box<dyn Scheduler>>) -> Result<Self, StateError> {
        let store = JobStore::open(node.root.resolve(JOB_STATE_DIRECTORY))?;
        let registry = JobRegistry::new(schedulers, store, Arc::clone(&node.clock));
        let log = ActionLog(Arc::clone(&node.accounts));
        let login_memory = LoginMemoryMonitor::new(log.clone())?;
        login_memory.restore_limits(&registry);
        let user_store = UserStore::open(node.root.clone())?;
        let health = Health::new(Arc::clone(&node.clock));
        Ok(Self { node, registry, user_store, login_memory, health, log })
    }
}
