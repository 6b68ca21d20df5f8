//! Converts sshd's stack from pam_slurm_adopt or pam_slurm.

mod admins;
mod removal;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Result, bail};
use nrao_config::options::Options;

pub use self::admins::find_locked_out_admins;
pub use self::removal::Removal;
use crate::pam_stack::control::{Action, ReturnCode};
use crate::pam_stack::edit::{add_login_rules, find_generator, remove_added_rules};
use crate::pam_stack::evaluate::Evaluator;
use crate::pam_stack::expand::{Entry, PamFiles, Stack};
use crate::pam_stack::parse::{SYSTEMD_MODULE, parse_rules};
use crate::pam_stack::{SSHD, lists};

pub struct Migration {
    pub files: PamFiles,
    /// sshd's own file is among them if it lost a rule.
    pub removals: Vec<Removal>,
    pub exempt_users: Vec<String>,
    pub exempt_groups: Vec<String>,
    pub notes: Vec<String>,
}

/// `options` replace those of the old module's line.
pub fn plan_migration(
    files: &PamFiles,
    evaluator: &Evaluator,
    options: Option<&[String]>,
) -> Result<Migration> {
    let old = files.expand(SSHD)?;
    let (removed, has_fallback) = find_removed_entries(&old);
    let mut migration = Migration {
        files: files.clone(),
        removals: Vec::new(),
        exempt_users: Vec::new(),
        exempt_groups: Vec::new(),
        notes: Vec::new(),
    };
    migration.remove_entries(&removed)?;
    let slurm_entry = removed.iter().find(|entry| entry.rule.is_slurm_module());
    let migrated = slurm_entry.map(|entry| migration.migrate_options(entry, has_fallback));
    // Those of an earlier `enable` stay unless the old line has some.
    let options = options.or(migrated.as_deref().filter(|options| !options.is_empty()));
    let has_systemd =
        old.session.iter().any(|entry| entry.rule.get_module_name() == SYSTEMD_MODULE);
    let path = files.resolve(SSHD);
    let text = add_login_rules(&migration.files.read(&path)?, options, !has_systemd);
    migration.files.edit(&path, text)?;
    if slurm_entry.is_some() {
        // The old stack is evaluated without the module, as during an audit.
        let strict_locations = removed.iter().map(|entry| entry.get_location()).collect();
        let old_evaluator = Evaluator { is_audit: true, strict_locations, ..evaluator.clone() };
        migration.check_lists(&old, &old_evaluator)?;
        migration.exempt_admins(&old, &old_evaluator)?;
        migration.verify(&old, &old_evaluator)?;
    }
    Ok(migration)
}

/// Slurm's modules, the lists just before one that let users skip it, and the lists just after one
/// that decide when it refuses. The flag says that there is one of the latter.
fn find_removed_entries(stack: &Stack) -> (Vec<&Entry>, bool) {
    let skips_rules =
        |entry: &Entry| entry.rule.get_control().is_some_and(|control| control.can_skip());
    let mut removed: Vec<_> =
        stack.list_entries().filter(|entry| entry.rule.is_slurm_module()).collect();
    let mut has_fallback = false;
    for (index, old) in stack.account.iter().enumerate().filter(|(_, e)| e.rule.is_slurm_module()) {
        let earlier =
            stack.account[..index].iter().rev().take_while(|entry| lists::is_list(&entry.rule));
        removed.extend(earlier.filter(|entry| skips_rules(entry)));
        let skipped_count = match old.rule.get_control().map(|c| c.get_action(ReturnCode::Success))
        {
            Some(Action::Done) => usize::MAX,
            Some(Action::Jump(count)) => count,
            _ => 0,
        };
        let is_fallback =
            |e: &&Entry| lists::is_list(&e.rule) || e.rule.get_module_name() == "pam_deny.so";
        let later: Vec<_> =
            stack.account[index + 1..].iter().take(skipped_count).take_while(is_fallback).collect();
        has_fallback |= !later.is_empty();
        removed.extend(later);
    }
    (removed, has_fallback)
}

impl Migration {
    fn remove_entries(&mut self, removed: &[&Entry]) -> Result<()> {
        let mut by_path: BTreeMap<&PathBuf, BTreeSet<usize>> = BTreeMap::new();
        for entry in removed {
            by_path.entry(&entry.path).or_default().insert(entry.rule.line_number);
            self.require_editable(entry, removed)?;
        }
        for (path, line_numbers) in by_path {
            let before = self.files.read(path)?;
            let kept = parse_rules(&before)
                .into_iter()
                .filter(|rule| !line_numbers.contains(&rule.line_number));
            let after: String = kept.map(|rule| rule.text).collect();
            let [before_original, after_original] =
                [&before, &after].map(|text| remove_added_rules(text));
            self.removals.push(Removal {
                path: path.clone(),
                before: before_original,
                after: after_original,
            });
            self.files.edit(path, after)?;
        }
        Ok(())
    }

    fn require_editable(&self, entry: &Entry, removed: &[&Entry]) -> Result<()> {
        let sshd = self.files.resolve(SSHD);
        if entry.path == sshd {
            return Ok(());
        }
        let uses_entry = |service: &String| {
            let path = self.files.resolve(service);
            let entries = self.files.expand_type(service, "account").unwrap_or_default();
            // Copies such as `sshd.orig` are no services.
            path != sshd
                && path != entry.path
                && !service.starts_with("sshd")
                && entries.iter().any(|e| e.path == entry.path)
        };
        let reason = match find_generator(&entry.path, &self.files.read(&entry.path)?)? {
            Some(generator) => format!("{generator} owns that file"),
            None => match self.files.list_services()?.into_iter().find(uses_entry) {
                Some(service) => format!("the service {service} uses that file too"),
                None => return Ok(()),
            },
        };
        let in_file = removed.iter().filter(|other| other.path == entry.path);
        let line_numbers: BTreeSet<_> = in_file.map(|other| other.rule.line_number).collect();
        bail!(
            "the lines {line_numbers:?} of {} must go, but {reason}, so nothing was changed. Copy them \
             all, in order, into {} directly after the line that includes them; then remove them \
             all at once, and run this command again. Other services lose these checks",
            entry.path.display(),
            sshd.display()
        )
    }

    fn migrate_options(&mut self, old: &Entry, has_fallback: bool) -> Vec<String> {
        // With the fallback removed, `ignore` would admit everyone.
        let is_kept = |option: &&str| {
            Options::parse([option]).1.is_empty()
                && !(has_fallback && option.to_lowercase().ends_with("=ignore"))
        };
        let (kept, dropped): (Vec<_>, Vec<_>) =
            old.rule.get_arguments().into_iter().partition(is_kept);
        if !dropped.is_empty() {
            self.notes.push(format!("These options are not carried over: {}", dropped.join(" ")));
        }
        kept.into_iter().map(String::from).collect()
    }
}
