//! The configuration of a compute node, and the users that it exempts.

mod values;

use std::ffi::CString;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use nix::unistd::{Group, User, getgrouplist};
use nrao_protocol::paths::{LAST_GOOD_CONFIG, RootDirectory};
use serde::Deserialize;
use toml::Table;

pub use self::values::{HelperLogLevel, ReapDirectory, VariableName};
use self::values::{IdleCpuPercent, MemoryPercent, Timeout};
use crate::ConfigError;
use crate::parse::{
    EXEMPTION_KEYS, NODE_KEYS, SUBMIT_HOST_KEYS, Schema, deserialize_table, list_strings,
    merge_tables, read_files,
};
use crate::units::Seconds;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NodeConfig {
    pub exempt_users: Vec<String>,
    pub exempt_groups: Vec<String>,
    timeout_seconds: Option<Timeout<1, 60>>,
    source_timeout_seconds: Option<Timeout<0, 60>>,
    pub pass_variables: Vec<VariableName>,
    manager_memory_percent: Option<MemoryPercent>,
    #[serde(rename = "reap_folders")]
    pub reap_directories: Vec<ReapDirectory>,
    pub reap_dry_run: bool,
    pub slurm_conf: Option<PathBuf>,
    idle_cpu_percent: Option<IdleCpuPercent>,
    pub idle_after: Option<Seconds>,
    pub idle_command: Option<PathBuf>,
    pub desktop_command: Vec<String>,
    pub log_level: HelperLogLevel,
}

impl Schema for NodeConfig {
    const KEYS: &[&str] = NODE_KEYS;
    const SKIPPED_KEYS: &[&str] = SUBMIT_HOST_KEYS;
}

impl NodeConfig {
    /// How long a login may wait for the helper, in both hooks together.
    pub fn get_timeout(&self) -> Duration {
        self.timeout_seconds.map_or(Duration::from_secs(5), |timeout| timeout.0)
    }

    /// How long to wait, beyond `get_timeout`, for a cluster node to name the job of a connection.
    pub fn get_source_timeout(&self) -> Duration {
        self.source_timeout_seconds.map_or(Duration::from_secs(15), |timeout| timeout.0)
    }

    /// The fraction of one CPU below which a job is idle.
    pub fn get_idle_cpu_fraction(&self) -> f64 {
        self.idle_cpu_percent.map_or(0.2, |percent| percent.0) / 100.0
    }

    /// The memory limit of `user@UID.service`, as a percentage of that of the user's jobs.
    pub fn get_manager_memory_percent(&self) -> u8 {
        self.manager_memory_percent.map_or(25, |percent| percent.0)
    }

    /// Whether the module and the helper ignore the user's logins and jobs.
    pub fn is_exempt(&self, user: &User) -> bool {
        user.uid.is_root() || self.exempt_users.contains(&user.name) || self.has_exempt_group(user)
    }

    fn has_exempt_group(&self, user: &User) -> bool {
        if self.exempt_groups.is_empty() {
            return false;
        }
        let name = CString::new(user.name.as_str()).unwrap_or_default();
        let memberships = getgrouplist(&name, user.gid).unwrap_or_default();
        (self.exempt_groups.iter())
            .filter_map(|name| Group::from_name(name).ok()?)
            .any(|group| memberships.contains(&group.gid))
    }
}

/// The result of reading a node's files. An error in one key leaves the others in effect.
pub struct LoadedConfig {
    pub config: NodeConfig,
    /// Excludes errors in the keys for submit hosts.
    pub errors: Vec<ConfigError>,
    /// The exemptions that only `LAST_GOOD_CONFIG` has, as pairs of key and name.
    pub restored_exemptions: Vec<(String, String)>,
    table: Table,
}

impl LoadedConfig {
    pub fn load(root: &RootDirectory) -> Self {
        let (mut table, errors) = read_files::<NodeConfig>(root);
        let mut restored_exemptions = Vec::new();
        if !errors.is_empty() {
            for (key, mut value) in read_last_good(root).unwrap_or_default() {
                if EXEMPTION_KEYS.contains(&&*key) {
                    let current_names = table.get(&key).map_or_default(list_strings);
                    let mut names = list_strings(&value);
                    names.retain(|name| {
                        !current_names.contains(name)
                            && errors.iter().any(|error| error.may_hide_exemption(&key, name))
                    });
                    restored_exemptions
                        .extend(names.iter().map(|name| (key.clone(), name.clone())));
                    value = names.into();
                }
                let is_hidden = errors.iter().any(|error| error.may_hide(&key));
                let fallback = Table::from_iter([(key, value)]);
                if is_hidden && deserialize_table::<NodeConfig>(&fallback).is_ok() {
                    let current = std::mem::replace(&mut table, fallback);
                    merge_tables(&mut table, current);
                }
            }
            // The invalid line may be the `reap_dry_run` that keeps files from being deleted.
            table.remove("reap_folders");
        }
        table.retain(|key, _| NODE_KEYS.contains(&key));
        Self {
            config: deserialize_table(&table).unwrap_or_default(),
            errors,
            restored_exemptions,
            table,
        }
    }

    /// The contents for `LAST_GOOD_CONFIG`, if there is no error.
    pub fn serialize_if_valid(&self) -> Option<Vec<u8>> {
        serde_json::to_vec(&self.table).ok().filter(|_| self.errors.is_empty())
    }
}

fn read_last_good(root: &RootDirectory) -> Option<Table> {
    serde_json::from_slice(&fs::read(root.resolve(LAST_GOOD_CONFIG)).ok()?).ok()
}
