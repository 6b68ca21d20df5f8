//! `nrao-job doctor`.

use std::cmp::Reverse;
use std::process::ExitCode;

use anyhow::Result;
use nrao_protocol::finding::Severity;

use crate::system::Host;
use crate::system::accounts::require_root;
use crate::{checks, output};

pub fn run(host: &Host, json: bool) -> Result<ExitCode> {
    require_root()?;
    let mut findings = checks::run_all_checks(host);
    findings.sort_by_key(|finding| Reverse(finding.severity));
    output::print(json, &findings, || findings.iter().map(|f| format!("{f}\n")).collect())?;
    Ok(ExitCode::from(match findings.first().map(|finding| finding.severity) {
        None => 0,
        Some(Severity::Warning) => 3,
        Some(Severity::Serious) => 4,
    }))
}
