//! The configuration of a submit host. Only the CLI parses it.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use nrao_protocol::ids::SchedulerKind;
use nrao_protocol::paths::RootDirectory;
use serde::{Deserialize, Deserializer};

use crate::ConfigError;
use crate::parse::{NODE_KEYS, SUBMIT_HOST_KEYS, Schema, deserialize_table, read_files};
use crate::suggest::find_intended_key;
use crate::units::{Megabytes, Seconds};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SubmitConfig {
    #[serde(deserialize_with = "deserialize_scheduler")]
    pub scheduler: Option<SchedulerKind>,
    pub partition: Option<String>,
    pub default_time: Option<Seconds>,
    #[serde(rename = "longest_time")]
    pub max_time: Option<Seconds>,
    pub shapes: BTreeMap<String, Shape>,
    pub default_shape: Option<String>,
    pub mail_domain: Option<String>,
}

impl Schema for SubmitConfig {
    const KEYS: &[&str] = SUBMIT_HOST_KEYS;
    const SKIPPED_KEYS: &[&str] = NODE_KEYS;
}

impl SubmitConfig {
    /// Fails unless every error is in a key for nodes, or in a misspelling of one.
    pub fn load(root: &RootDirectory) -> Result<Self, ConfigError> {
        let (table, errors) = read_files::<Self>(root);
        let is_relevant = |error: &ConfigError| {
            find_intended_key(error).is_none_or(|key| SUBMIT_HOST_KEYS.contains(&key))
        };
        match errors.into_iter().find(is_relevant) {
            Some(error) => Err(error),
            None => Ok(deserialize_table(&table).unwrap_or_default()),
        }
    }
}

/// Accepts the spellings of `--scheduler`, which differ from those in the helper's messages.
fn deserialize_scheduler<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<SchedulerKind>, D::Error> {
    String::deserialize(deserializer)?.parse().map(Some).map_err(serde::de::Error::custom)
}

/// A size of reservation that the site offers. An absent resource is derived from `node` or
/// `sockets`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shape {
    pub node: Option<Fraction>,
    pub sockets: Option<NonZeroU32>,
    pub cpus: Option<NonZeroU32>,
    pub memory: Option<Megabytes>,
    pub gpus: Option<u32>,
}

/// A fraction of a node: above 0 and at most 1.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "f64")]
pub struct Fraction(pub f64);

impl TryFrom<f64> for Fraction {
    type Error = &'static str;

    fn try_from(fraction: f64) -> Result<Self, Self::Error> {
        let is_valid = fraction > 0.0 && fraction <= 1.0;
        is_valid.then_some(Self(fraction)).ok_or("node must be above 0 and at most 1")
    }
}
