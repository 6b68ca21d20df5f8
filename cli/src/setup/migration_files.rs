//! What `enable --migrate` writes besides the PAM stacks: the exemptions, and the undo record.

use std::path::PathBuf;

use anyhow::{Context, Result};
use nrao_protocol::paths::CONFIG_DROP_IN_DIRECTORY;
use serde::{Deserialize, Serialize};

use super::change::{FileChange, write_backup};
use super::combine_results;
use crate::pam_stack::migrate::{Migration, Removal};
use crate::system::Host;
use crate::system::files::{read_optional, remove_file};

const RECORD_PATH: &str = "/var/lib/nrao-job/migration.json";
const EXEMPTIONS_HEADER: &str = "\
# Written by `nrao-job enable --migrate`, and removed by `nrao-job disable`.
# These got past Slurm's PAM module without a job. Maintain the list here from now on.
";

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    removals: Vec<Removal>,
}

fn get_exemptions_path(host: &Host) -> PathBuf {
    host.resolve(CONFIG_DROP_IN_DIRECTORY).join("50-migrated.toml")
}

pub fn has_record(host: &Host) -> bool {
    host.exists(RECORD_PATH)
}

/// `is_enabled` is whether sshd's stack has this module. If it does not, an earlier record is stale
/// and is replaced: the admin may have changed Slurm's rule since, as to a stricter one.
pub fn plan_changes(
    host: &Host,
    migration: &Migration,
    is_enabled: bool,
) -> Result<Vec<FileChange>> {
    let Migration { removals, exempt_users, exempt_groups, .. } = migration;
    let mut changes = Vec::new();
    if !removals.is_empty() {
        // `disable` returns each file to its state before its first migration. Restoring a later
        // removal from the same file too would put Slurm's module in it twice.
        let mut recorded = if is_enabled { read_record(host)? } else { Vec::new() };
        for removal in removals {
            if recorded.iter().all(|earlier| earlier.path != removal.path) {
                recorded.push(removal.clone());
            }
        }
        let record = serde_json::to_string_pretty(&Record { format: 1, removals: recorded })?;
        changes.push(FileChange::new(host.resolve(RECORD_PATH), Some(&record))?);
    } else if !is_enabled {
        changes.push(FileChange::new(host.resolve(RECORD_PATH), None)?);
    }
    if !exempt_users.is_empty() || !exempt_groups.is_empty() {
        // An earlier migration's names are exempt already, so they are not in this one's lists.
        let path = get_exemptions_path(host);
        let mut table: toml::Table = read_optional(&path)?.unwrap_or_default().parse()?;
        for (key, names) in [("exempt_users", exempt_users), ("exempt_groups", exempt_groups)] {
            let value = table.entry(key).or_insert_with(|| toml::Value::Array(Vec::new()));
            if let Some(list) = value.as_array_mut() {
                list.extend(names.iter().cloned().map(toml::Value::from));
            }
        }
        changes.push(FileChange::new(path, Some(&format!("{EXEMPTIONS_HEADER}{table}")))?);
    }
    Ok(changes)
}

pub fn read_record(host: &Host) -> Result<Vec<Removal>> {
    let Some(text) = read_optional(&host.resolve(RECORD_PATH))? else { return Ok(Vec::new()) };
    let record: Record = serde_json::from_str(&text).with_context(|| {
        format!("{RECORD_PATH} is invalid; without it, Slurm's module is not put back")
    })?;
    Ok(record.removals)
}

pub fn remove_files(host: &Host) -> Result<()> {
    combine_results([remove_exemptions(host), remove_file(&host.resolve(RECORD_PATH)).map(drop)])
}

/// The admin may have added to the exemptions, so the file stays unless it has a backup.
fn remove_exemptions(host: &Host) -> Result<()> {
    let path = get_exemptions_path(host);
    let Some(text) = read_optional(&path)? else { return Ok(()) };
    write_backup(host, &path, "before-disable", &text)
        .with_context(|| format!("{} is not removed, as its backup failed", path.display()))?;
    remove_file(&path).map(drop)
}
