//! The rules of a service in the order in which libpam runs them, with the included files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::parse::{Rule, parse_rules};
use crate::system::Host;
use crate::system::files::read_text;

const MAX_INCLUDE_DEPTH: usize = 16;
const VENDOR_DIRECTORY: &str = "/usr/lib/pam.d";
const RULE_TYPES: [&str; 4] = ["auth", "account", "password", "session"];

/// A directory of service files, with edits that are not on disk yet.
#[derive(Clone)]
pub struct PamFiles {
    pub directory: PathBuf,
    /// Searched for the files that `directory` lacks.
    vendor_directory: Option<PathBuf>,
    /// By canonical path, since one service file can be a symlink to another.
    edits: BTreeMap<PathBuf, String>,
}

#[derive(Clone)]
pub struct Entry {
    pub path: PathBuf,
    pub rule: Rule,
    /// How many substacks it is in.
    pub level: usize,
}

pub struct Stack {
    pub service: String,
    pub account: Vec<Entry>,
    pub session: Vec<Entry>,
}

impl Entry {
    /// `FILE:LINE`.
    pub fn get_location(&self) -> String {
        format!("{}:{}", self.path.display(), self.rule.line_number)
    }
}

impl Stack {
    pub fn list_entries(&self) -> impl Iterator<Item = &Entry> {
        self.account.iter().chain(&self.session)
    }

    pub fn has_slurm_module(&self) -> bool {
        self.list_entries().any(|entry| entry.rule.is_slurm_module())
    }
}

impl PamFiles {
    pub fn new(host: &Host) -> Self {
        let vendor_directory = Some(host.resolve(VENDOR_DIRECTORY));
        Self { vendor_directory, ..Self::from_directory(host.resolve(super::DIRECTORY)) }
    }

    pub(super) fn from_directory(directory: impl Into<PathBuf>) -> Self {
        Self { directory: directory.into(), vendor_directory: None, edits: BTreeMap::new() }
    }

    /// The file that libpam reads for a service or an `include`.
    pub fn resolve(&self, name: &str) -> PathBuf {
        let local = self.directory.join(name);
        let vendor = self.vendor_directory.as_ref().map(|directory| directory.join(name));
        vendor.filter(|vendor| !local.exists() && vendor.exists()).unwrap_or(local)
    }

    pub fn read(&self, path: &Path) -> Result<String> {
        self.edits.get(&fs_err::canonicalize(path)?).cloned().map_or_else(|| read_text(path), Ok)
    }

    pub fn edit(&mut self, path: &Path, text: String) -> Result<()> {
        self.edits.insert(fs_err::canonicalize(path)?, text);
        Ok(())
    }

    pub fn list_services(&self) -> Result<Vec<String>> {
        let entries = fs_err::read_dir(&self.directory)?.flatten().filter(|e| e.path().is_file());
        Ok(entries.filter_map(|entry| entry.file_name().into_string().ok()).collect())
    }

    pub fn expand(&self, service: &str) -> Result<Stack> {
        let expand_type = |rule_type| {
            let entries = self.expand_type(service, rule_type)?;
            let uses_other = entries.is_empty() && self.resolve("other").exists();
            if uses_other { self.expand_type("other", rule_type) } else { Ok(entries) }
        };
        let (account, session) = (expand_type("account")?, expand_type("session")?);
        Ok(Stack { service: service.into(), account, session })
    }

    /// Without libpam's fallback to the service `other`.
    pub fn expand_type(&self, service: &str, rule_type: &str) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        self.add_entries(&mut entries, service, rule_type, 0, 0).map(|()| entries)
    }

    fn add_entries(
        &self,
        entries: &mut Vec<Entry>,
        name: &str,
        rule_type: &str,
        depth: usize,
        level: usize,
    ) -> Result<()> {
        let path = self.resolve(name);
        ensure!(depth < MAX_INCLUDE_DEPTH, "{} includes itself", path.display());
        for rule in parse_rules(&self.read(&path)?).into_iter().filter(|r| !r.tokens.is_empty()) {
            let (own_type, entry) = (rule.get_type(), Entry { path: path.clone(), rule, level });
            let is_known = own_type == "@include" || RULE_TYPES.contains(&own_type.as_str());
            ensure!(is_known, "{}: {own_type:?} is not a type of rule", entry.get_location());
            if own_type != rule_type && own_type != "@include" {
                continue;
            }
            let Some(included) = entry.rule.get_included_file() else {
                entries.push(entry);
                continue;
            };
            // A jump counts a substack as one rule, and an include as the rules in it.
            let is_substack = entry.rule.is_substack();
            entries.extend(is_substack.then(|| entry.clone()));
            self.add_entries(
                entries,
                included,
                rule_type,
                depth + 1,
                level + usize::from(is_substack),
            )?;
        }
        Ok(())
    }
}
