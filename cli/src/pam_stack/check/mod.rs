//! Checks that sshd's stack admits root, the admins and the owners of jobs, refuses everyone else,
//! and leaves a login in its job.

mod access;
mod syntax;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use nrao_config::options::{Options, Role};
use nrao_protocol::finding::Finding;

use self::access::{check_access, check_bypasses, check_missing_module};
use self::syntax::{check_control_syntax, find_misread_lines};
use crate::pam_stack::dispatch::Trace;
use crate::pam_stack::evaluate::Evaluator;
use crate::pam_stack::expand::{Entry, PamFiles, Stack};
use crate::pam_stack::parse::SYSTEMD_MODULE;
use crate::pam_stack::subject::Subject;
use crate::pam_stack::{SSHD, lists};

pub const ENABLE_ADVICE: &str = "Run `nrao-job enable`.";
/// With Slurm's module in the stack, a partial change can admit everyone or unconfine logins. And
/// `enable` without `--migrate` would end an audit with both modules in place.
const MIGRATE_ADVICE: &str =
    "Run `nrao-job enable --migrate`, and change nothing by hand before it.";
const ORDER_ADVICE: &str = "Put the module's account line first and its session lines last. \
                          `nrao-job enable` does, unless lines of your own jump over them.";

pub fn get_enable_advice(stack: &Stack) -> &'static str {
    if stack.has_slurm_module() { MIGRATE_ADVICE } else { ENABLE_ADVICE }
}

/// `owners` have jobs on the node now.
pub fn check_sshd(files: &PamFiles, evaluator: &Evaluator, owners: &[Subject]) -> Vec<Finding> {
    let path = files.resolve(SSHD);
    let mut findings = find_misread_lines(files, &path);
    if !findings.is_empty() {
        return findings;
    }
    let checked = files.expand(SSHD).and_then(|stack| {
        let included: BTreeSet<_> = stack.list_entries().map(|entry| &entry.path).collect();
        findings.extend(included.into_iter().flat_map(|path| find_misread_lines(files, path)));
        findings.extend(stack.list_entries().filter_map(check_control_syntax));
        if findings.is_empty() {
            findings = check_access(&stack, evaluator, owners)?;
            findings.extend(check_module_lines(&stack, evaluator, &path)?);
        }
        Ok(())
    });
    findings.extend(checked.err().map(|error| {
        let fix = "Correct the line, or restore the missing file.";
        Finding::serious("pam-syntax", format!("{error:#}"), fix).with_location(path.display())
    }));
    findings
}

fn check_module_lines(stack: &Stack, evaluator: &Evaluator, path: &Path) -> Result<Vec<Finding>> {
    let find_module =
        |entries: &[Entry]| entries.iter().position(|entry| entry.rule.is_own_module());
    let (first, last) = (find_module(&stack.account), find_module(&stack.session));
    let (Some(first), Some(last)) = (first, last) else {
        let rule_type = if first.is_none() { "account" } else { "session" };
        let problem = format!("there is no {rule_type} line for the module");
        return Ok(vec![
            Finding::serious("pam-missing", problem, get_enable_advice(stack))
                .with_location(path.display()),
        ]);
    };
    let mut findings = check_bypasses(stack, &Evaluator { is_audit: false, ..evaluator.clone() })?;
    // During an audit Slurm's module is the only access control, and conflicts with pam_systemd.
    if !(evaluator.is_audit && stack.has_slurm_module()) {
        findings.extend(stack.list_entries().filter(|entry| entry.rule.is_slurm_module()).map(
            |entry| {
                let name = entry.rule.get_module_name();
                let problem =
                    format!("{name} is still in the stack, and may refuse or slow down logins");
                Finding::warning("pam-rival", problem, MIGRATE_ADVICE)
                    .with_location(entry.get_location())
            },
        ));
        findings.extend(check_systemd(stack, &stack.session[last]));
    }
    findings.extend(check_missing_module(stack, evaluator)?);
    findings.extend(check_order(stack, evaluator, last)?);
    findings.extend(check_options(&stack.account[first], &stack.session[last]));
    Ok(findings)
}

fn check_systemd(stack: &Stack, module_rule: &Entry) -> Option<Finding> {
    let problem = "no pam_systemd comes before this line, so logins lack XDG_RUNTIME_DIR";
    let fix = if stack.has_slurm_module() {
        MIGRATE_ADVICE
    } else {
        "Add `-session optional pam_systemd.so` above the module's session lines, and above any jump over them."
    };
    let has_systemd =
        stack.session.iter().any(|entry| entry.rule.get_module_name() == SYSTEMD_MODULE);
    (!has_systemd).then(|| {
        Finding::warning("pam-systemd", problem, fix).with_location(module_rule.get_location())
    })
}

fn check_order(stack: &Stack, evaluator: &Evaluator, module_index: usize) -> Result<Vec<Finding>> {
    let location = stack.session[module_index].get_location();
    let mut findings = Vec::new();
    for (index, entry) in stack.session.iter().enumerate() {
        let name = entry.rule.get_module_name();
        if index > module_index && name == SYSTEMD_MODULE {
            let problem = format!(
                "pam_systemd, at {}, moves logins out of their jobs again",
                entry.get_location()
            );
            findings.push(
                Finding::serious("pam-order", problem, ORDER_ADVICE).with_location(&location),
            );
        } else if ["pam_cgroup.so", "pam_cgfs.so"].contains(&name) {
            let finding = if index > module_index { Finding::serious } else { Finding::warning };
            let problem = "this module moves logins between cgroups too";
            findings.push(
                finding("pam-mover", problem, "Remove this line.")
                    .with_location(entry.get_location()),
            );
        }
    }
    let [_, session] = evaluator.trace(stack, &Subject::root())?;
    let ends_early = |trace: &Trace| trace.calls.iter().all(|&(index, _)| index < module_index);
    let later = stack.session.get(module_index + 1).filter(|entry| !lists::is_list(&entry.rule));
    if let Some(later) =
        later.filter(|_| findings.is_empty() && session.traces.iter().all(ends_early))
    {
        let problem = "root's logins end the session stack before this line";
        findings.push(
            Finding::warning("pam-order", problem, ORDER_ADVICE)
                .with_location(later.get_location()),
        );
    }
    Ok(findings)
}

fn check_options(account: &Entry, session: &Entry) -> Vec<Finding> {
    let fix = "Run `nrao-job enable` with the options that you want.";
    let [(first, account_errors), (last, session_errors)] =
        [account, session].map(|e| Options::parse(e.rule.get_arguments()));
    let mismatch = (first != last)
        .then(|| format!("the options differ from those at {}", account.get_location()));
    let problems = (account_errors.into_iter().map(|problem| (problem, account)))
        .chain(session_errors.into_iter().chain(mismatch).map(|problem| (problem, session)));
    let mut findings: Vec<_> = problems
        .map(|(problem, entry)| {
            Finding::warning("pam-option", problem, fix).with_location(entry.get_location())
        })
        .collect();
    for (options, entry) in [(first, account), (last, session)] {
        if !options.applies_to_service(SSHD) || options.role != Role::Login {
            let problem = "with this `service` or `role` the module does not check ssh logins";
            findings.push(
                Finding::serious("pam-option", problem, fix).with_location(entry.get_location()),
            );
        }
    }
    findings
}
