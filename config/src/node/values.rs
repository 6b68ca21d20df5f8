//! The values of node keys that are validated as they are deserialized.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

/// A number of seconds within a range.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "f64")]
pub(super) struct Timeout<const MIN: u8, const MAX: u8>(pub Duration);

impl<const MIN: u8, const MAX: u8> TryFrom<f64> for Timeout<MIN, MAX> {
    type Error = String;

    fn try_from(seconds: f64) -> Result<Self, Self::Error> {
        let is_valid = (f64::from(MIN)..=f64::from(MAX)).contains(&seconds);
        (is_valid.then(|| Self(Duration::from_secs_f64(seconds))))
            .ok_or_else(|| format!("the timeout must be from {MIN} to {MAX} seconds"))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct VariableName(String);

impl TryFrom<String> for VariableName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let has_prefix =
            |prefixes: &str| prefixes.split(' ').any(|prefix| name.starts_with(prefix));
        let task_prefixes = "SLURM_PROCID SLURM_LOCALID SLURM_GTIDS SLURM_TASK_PID SLURM_STEP \
                             SLURM_CPU_BIND SLURM_MEM_BIND PMI_ PMIX_";
        let login_names = ["PATH", "HOME", "SHELL", "USER", "LOGNAME", "ENV", "IFS"];
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            Err(format!("pass_variables takes complete variable names, not {name:?}"))
        } else if has_prefix(task_prefixes) {
            Err(format!("remove {name} from pass_variables: it describes a task, not a login"))
        } else if has_prefix("LD_ BASH GCONV_ PAM_ SSH_ XDG_")
            || login_names.contains(&name.as_str())
        {
            Err(format!("remove {name} from pass_variables: a job must not set it for sshd"))
        } else {
            Ok(Self(name))
        }
    }
}

impl AsRef<str> for VariableName {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "i64")]
pub(super) struct MemoryPercent(pub u8);

impl TryFrom<i64> for MemoryPercent {
    type Error = &'static str;

    fn try_from(percent: i64) -> Result<Self, Self::Error> {
        let valid = u8::try_from(percent).ok().filter(|percent| (1..=100).contains(percent));
        valid.map(Self).ok_or("manager_memory_percent must be from 1 to 100")
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "PathBuf")]
pub struct ReapDirectory(PathBuf);

impl TryFrom<PathBuf> for ReapDirectory {
    type Error = &'static str;

    fn try_from(path: PathBuf) -> Result<Self, Self::Error> {
        let is_normalized = path.is_absolute() && path.iter().all(|name| name != "..");
        if is_normalized && path.parent().is_some() && !path.starts_with("/home") {
            Ok(Self(path))
        } else {
            Err("reap_folders must be absolute paths without `..`, and neither / nor in /home")
        }
    }
}

impl AsRef<Path> for ReapDirectory {
    fn as_ref(&self) -> &Path {
        &self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "f64")]
pub(super) struct IdleCpuPercent(pub f64);

impl TryFrom<f64> for IdleCpuPercent {
    type Error = &'static str;

    fn try_from(percent: f64) -> Result<Self, Self::Error> {
        let is_valid = percent > 0.0 && percent <= 100.0;
        is_valid.then_some(Self(percent)).ok_or("idle_cpu_percent must be above 0 and at most 100")
    }
}

/// The least severe level that the helper logs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub enum HelperLogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

impl TryFrom<String> for HelperLogLevel {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, &'static str> {
        match name.to_ascii_lowercase().as_str() {
            "error" => Ok(Self::Error),
            "warn" => Ok(Self::Warn),
            "info" => Ok(Self::Info),
            "debug" => Ok(Self::Debug),
            _ => Err("log_level must be error, warn, info or debug"),
        }
    }
}
