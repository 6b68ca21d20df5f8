//! Writes edited PAM service files to disk.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::change::{FileChange, write_backup};
use crate::pam_stack::edit::{find_generator, remove_added_rules};
use crate::pam_stack::expand::PamFiles;
use crate::system::Host;

/// One for each file, though a path may repeat or be a symlink to another.
pub fn list_changes(files: &PamFiles, paths: &[PathBuf]) -> Result<Vec<FileChange>> {
    let (mut changes, mut targets) = (Vec::new(), BTreeSet::new());
    for path in paths {
        if targets.insert(fs_err::canonicalize(path)?) {
            changes.push(FileChange::new(path, Some(&files.read(path)?))?);
        }
    }
    Ok(changes)
}

pub fn apply_with_backups(host: &Host, changes: &[FileChange]) -> Result<()> {
    for change in changes.iter().filter(|change| change.is_needed()) {
        // Without the added rules, the backup is safe to restore even if the module is missing.
        let text = remove_added_rules(change.old.as_deref().unwrap_or_default());
        write_backup(host, &change.path, "backup", &text)?;
    }
    changes.iter().try_for_each(FileChange::apply)
}

pub fn require_not_generated(path: &Path, text: &str) -> Result<()> {
    match find_generator(path, text)? {
        Some(tool) => bail!(
            "{tool} owns {}, so change the module's lines there through {tool}",
            path.display()
        ),
        None => Ok(()),
    }
}
