//! An invalid statement in a configuration file, or a file that cannot be read.

use std::io;
use std::path::Path;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct ConfigError {
    pub(crate) message: String,
    /// The top-level key of the invalid statement, if it is a known one.
    pub(crate) known_key: Option<&'static str>,
    /// That key as it was typed, unless an example of its use would not help.
    pub(crate) typed_key: Option<String>,
    /// The string values of the statement, if it is valid TOML.
    pub(crate) string_values: Option<Vec<String>>,
    /// The keys that the same file sets in valid statements.
    pub(crate) valid_keys: Vec<String>,
}

impl ConfigError {
    pub(crate) fn from_read_error(path: &Path, cause: &io::Error) -> Self {
        let message = format!("cannot read {}: {cause}", path.display());
        Self {
            message,
            known_key: None,
            typed_key: None,
            string_values: None,
            valid_keys: Vec::new(),
        }
    }

    /// Whether the invalid statement may be the one that set `key`. An unknown key may be a
    /// misspelling of any key that its file does not set.
    pub(crate) fn may_hide(&self, key: &str) -> bool {
        match self.known_key {
            Some(known_key) => known_key == key,
            None => !self.valid_keys.iter().any(|valid_key| valid_key == key),
        }
    }

    /// Whether the invalid statement may be the one that listed `name` under the exemption `key`.
    /// Valid TOML with an unknown key must contain `name`, so that a misspelling of an unrelated key
    /// does not restore an exemption that the admin has removed.
    pub(crate) fn may_hide_exemption(&self, key: &str, name: &str) -> bool {
        let may_list_name = match (self.known_key, &self.string_values) {
            (None, Some(values)) => values.iter().any(|value| value == name),
            _ => true,
        };
        may_list_name && self.may_hide(key)
    }
}
