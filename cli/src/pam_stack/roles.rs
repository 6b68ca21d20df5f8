//! The PAM services other than sshd through which a user could run something outside their jobs.

use std::path::PathBuf;

use anyhow::Result;
use nrao_config::options::Role;
use nrao_protocol::finding::Finding;

use super::control::ReturnCode;
use super::edit::{add_role_rule, find_generator};
use super::evaluate::{Decision, Evaluator};
use super::expand::{Entry, PamFiles, Stack};
use super::parse::SYSTEMD_MODULE;
use super::subject::Subject;

/// A service comes before those that include its file.
const SU_SERVICES: &[&str] =
    &["su", "su-l", "sudo", "sudo-i", "runuser", "runuser-l", "polkit-1", "ksu", "doas"];
const CRON_SERVICES: &[&str] = &["cron", "crond", "atd"];

fn list_services(files: &PamFiles, role: Role) -> Vec<&'static str> {
    let services = if role == Role::Cron { CRON_SERVICES } else { SU_SERVICES };
    services.iter().copied().filter(|service| files.resolve(service).exists()).collect()
}

/// Adds the role's rule where it is needed, and returns the edited files. `check_role_services` reports
/// those that must not be edited.
pub fn add_role_rules(
    files: &mut PamFiles,
    evaluator: &Evaluator,
    role: Role,
) -> Result<Vec<PathBuf>> {
    let mut edited = Vec::new();
    for service in list_services(files, role) {
        let path = files.resolve(service);
        let (text, Ok(stack)) = (files.read(&path)?, files.expand(service)) else { continue };
        // A first session rule would replace those of the service `other`.
        let is_editable = path.starts_with(&files.directory)
            && find_generator(&path, &text)?.is_none()
            && !files.expand_type(service, "session")?.is_empty();
        // pam-auth-update or authselect can add pam_systemd at any time.
        let has_rule = stack.session.iter().any(|entry| has_role(entry, role));
        if is_editable && (!has_rule || allows_escape(&stack, evaluator, role)?) {
            files.edit(&path, add_role_rule(&text, role))?;
            edited.push(path);
        }
    }
    Ok(edited)
}

pub fn check_role_services(
    files: &PamFiles,
    evaluator: &Evaluator,
    role: Role,
    enable_advice: &str,
) -> Vec<Finding> {
    let (check, problem) = match role {
        Role::Cron => ("cron", "users' entries run outside their jobs, and after them"),
        _ => ("su", "pam_systemd takes a process that runs this command out of its job"),
    };
    let check_service = |service: &str| -> Result<Option<Finding>> {
        let (stack, path) = (files.expand(service)?, files.resolve(service));
        if !allows_escape(&stack, evaluator, role)? {
            return Ok(stack
                .session
                .iter()
                .find_map(|entry| check_later_rule(&stack, entry, check)));
        }
        let fix = match add_role_rules(&mut files.clone(), evaluator, role)?.is_empty() {
            false => enable_advice.into(),
            true => format!(
                "Put this line above the other session lines of {}: {}",
                files.directory.join(service).display(),
                add_role_rule("", role).trim_end()
            ),
        };
        Ok(Some(Finding::warning(check, problem, fix).with_location(path.display())))
    };
    let report_error =
        |error| Some(Finding::warning(check, format!("{error:#}"), "Correct the file."));
    list_services(files, role)
        .into_iter()
        .filter_map(|s| check_service(s).unwrap_or_else(report_error))
        .collect()
}

fn has_role(entry: &Entry, role: Role) -> bool {
    entry.rule.is_own_module() && entry.rule.get_options().role == role
}

/// Whether a user can run a command outside their jobs through the stack.
fn allows_escape(stack: &Stack, evaluator: &Evaluator, role: Role) -> Result<bool> {
    let evaluator = Evaluator { is_audit: false, ..evaluator.clone() };
    let [_, without_job] = evaluator.trace(stack, &Subject::unlisted())?;
    if role == Role::Cron
        && !matches!(without_job.get_decision(&stack.service), Decision::Refused(_))
    {
        return Ok(true);
    }
    let [_, with_job] = evaluator.trace(stack, &Subject::unlisted().with_job())?;
    Ok(with_job.traces.iter().filter(|trace| trace.is_success()).any(|trace| {
        let called = trace.calls.iter().map(|&(index, _)| &stack.session[index]);
        called.take_while(|entry| !has_role(entry, role)).any(is_systemd)
    }))
}

fn is_systemd(entry: &Entry) -> bool {
    entry.rule.get_module_name() == SYSTEMD_MODULE
}

/// The module disables pam_systemd through a PAM variable, with which pam_systemd fails before 258.
fn check_later_rule(stack: &Stack, entry: &Entry, check: &str) -> Option<Finding> {
    let rule = &entry.rule;
    let is_before_systemd =
        || stack.session.iter().skip_while(|e| !std::ptr::eq(*e, entry)).any(is_systemd);
    let (problem, fix) =
        if is_systemd(entry) && rule.get_control()?.fails_on(ReturnCode::SessionErr) {
            (format!("this line makes {} fail inside a job", stack.service), "Make it `optional`.")
        } else if rule.get_arguments().contains(&"user_readenv=1") && is_before_systemd() {
            let problem = format!(
                "through ~/.pam_environment, a user can make {} leave their job",
                stack.service
            );
            (problem, "Remove user_readenv=1.")
        } else {
            return None;
        };
    Some(Finding::warning(check, problem, fix).with_location(entry.get_location()))
}

#[cfg(test)]
mod tests {
    use super::super::fixture::{Fixture, create_evaluator};
    use super::*;

    const COMMON: &str = "session required pam_unix.so\n-session optional pam_systemd.so\n";

    fn list_findings(files: &PamFiles, role: Role) -> Vec<String> {
        let findings = check_role_services(files, &create_evaluator(), role, "").into_iter();
        findings
            .map(|finding| finding.location.unwrap().rsplit('/').next().unwrap().into())
            .collect()
    }

    #[test]
    fn rule_is_added_once_ahead_of_each_pam_systemd() {
        let Fixture { files, .. } = &mut Fixture::new(&[
            ("common", COMMON),
            ("su", "@include common\n"),
            ("su-l", "session include su\n"),
            ("runuser", "session required pam_unix.so\n"),
            ("runuser-l", "session optional pam_systemd.so\nsession include runuser\n"),
            ("sudo", "# Generated by authselect\nsession include common\n"),
            ("crond", "session include common\n"),
        ]);
        assert_eq!(list_findings(files, Role::Su), ["su", "su-l", "sudo", "runuser-l"]);
        assert_eq!(list_findings(files, Role::Cron), ["crond"]);
        let edited = add_role_rules(files, &create_evaluator(), Role::Su).unwrap();
        assert_eq!(edited, ["su", "runuser", "runuser-l"].map(|name| files.resolve(name)));
        assert_eq!(add_role_rules(files, &create_evaluator(), Role::Cron).unwrap().len(), 1);
        assert_eq!(list_findings(files, Role::Su), ["sudo"]);
        assert_eq!(list_findings(files, Role::Cron), [""; 0]);
    }

    #[test]
    fn rules_that_override_or_break_the_added_one_are_reported() {
        for (rules, expected) in [
            ("session required pam_systemd.so\n", vec!["su:2"]),
            ("session required pam_env.so user_readenv=1\n@include common\n", vec!["su:2"]),
            ("@include common\nsession required pam_env.so user_readenv=1\n", vec![]),
        ] {
            let fixture =
                Fixture::new(&[("common", COMMON), ("su", &add_role_rule(rules, Role::Su))]);
            assert_eq!(list_findings(&fixture.files, Role::Su), expected);
        }
    }
}
