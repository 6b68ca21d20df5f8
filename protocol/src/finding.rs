//! What `nrao-job doctor` reports.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Warning,
    /// Job owners are refused, other users are admitted, or logins are not confined.
    Serious,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    pub severity: Severity,
    /// The check id, such as `pam-order`.
    pub check: String,
    /// `FILE:LINE`, or a file alone.
    #[serde(rename = "place")]
    pub location: Option<String>,
    pub problem: String,
    pub fix: String,
}

impl Finding {
    pub fn serious(check: &str, problem: impl Into<String>, fix: impl Into<String>) -> Self {
        let (problem, fix) = (problem.into(), fix.into());
        Self { severity: Severity::Serious, check: check.into(), location: None, problem, fix }
    }

    pub fn warning(check: &str, problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, ..Self::serious(check, problem, fix) }
    }

    pub fn with_location(self, location: impl fmt::Display) -> Self {
        Self { location: Some(location.to_string()), ..self }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.severity.serialize(&mut *f)?;
        let location = self.location.as_ref().map_or_default(|path| format!("{path}: "));
        write!(f, ": {location}{}\n    Fix: {}", self.problem, self.fix)
    }
}
