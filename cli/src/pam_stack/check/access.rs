//! Checks of whom the stack admits and refuses.

use anyhow::Result;
use nix::unistd::Group;
use nrao_protocol::finding::{Finding, Severity};

use super::MIGRATE_ADVICE;
use crate::pam_stack::control::ReturnCode;
use crate::pam_stack::evaluate::{Cause, Decision, Evaluator, Phase};
use crate::pam_stack::expand::Stack;
use crate::pam_stack::parse::MODULE;
use crate::pam_stack::subject::{Principal, Subject};

/// Checks that root, the admins and the owners of jobs are admitted.
pub fn check_access(
    stack: &Stack,
    evaluator: &Evaluator,
    owners: &[Subject],
) -> Result<Vec<Finding>> {
    let users = evaluator.config.exempt_users.iter().cloned().map(Principal::User);
    let admins = users.chain(evaluator.config.exempt_groups.iter().cloned().map(Principal::Group));
    let mut subjects = vec![Subject::root()];
    subjects.extend(admins.map(|admin| Subject::from_principal(&admin)));
    subjects.extend(owners.iter().cloned());

    let mut findings = Vec::new();
    let any_owner = evaluate_any_owner(stack, evaluator)?;
    findings.extend(report_decision(any_owner, "every job's owner", Severity::Serious));
    for subject in subjects {
        let decision = evaluator.evaluate(stack, &subject)?;
        // A list that names a user is the site's choice, and so is Slurm's module until it is removed.
        let is_site_choice = matches!(&decision, Decision::Refused(cause) if cause.is_list)
            || (stack.has_slurm_module() && subject.uid != 0);
        let severity = if is_site_choice { Severity::Warning } else { Severity::Serious };
        let finding = report_decision(decision, &subject.label, severity);
        let is_new = |new: &Finding| {
            !findings.iter().any(|old| old.location == new.location && old.severity >= new.severity)
        };
        let is_expected = evaluator.is_audit && stack.has_slurm_module() && subject.uid != 0;
        findings.extend(finding.filter(|finding| is_new(finding) && !is_expected));
    }
    if evaluator.is_audit {
        // No line may be removed while the module refuses nobody.
        let jumps =
            stack.list_entries().any(|e| e.rule.is_own_module() && e.rule.get_max_jump() > 0);
        let fix = match jumps {
            true => {
                "In an audit the module takes no jump, so the lines after it would refuse the owners of jobs. \
                     Audit with the stack that `enable` writes."
            }
            false => "Correct this line or its list.",
        };
        findings.iter_mut().filter(|f| f.check == "pam-lockout").for_each(|f| f.fix = fix.into());
    }
    if stack.has_slurm_module() {
        findings
            .iter_mut()
            .filter(|f| f.severity == Severity::Warning)
            .for_each(|f| f.fix = MIGRATE_ADVICE.into());
    }
    Ok(findings)
}

/// The best decision among ordinary users with a job, who may be in a group that a list requires.
fn evaluate_any_owner(stack: &Stack, evaluator: &Evaluator) -> Result<Decision> {
    let has_ordinary_members = |principal: &Principal| {
        let Principal::Group(name) = principal else {
            return matches!(principal, Principal::Netgroup(_));
        };
        let members = Group::from_name(name).ok().flatten().map_or_default(|group| group.mem);
        let is_exempt = |name: &String| {
            Subject::from_principal(&Principal::User(name.clone())).is_exempt(&evaluator.config)
        };
        !evaluator.config.exempt_groups.contains(name)
            && (members.is_empty() || !members.iter().all(is_exempt))
    };
    let groups = evaluator.list_principals(stack).into_iter().filter(has_ordinary_members);
    let local =
        Subject { uid: evaluator.uid_min, is_in_etc_passwd: Some(true), ..Subject::unlisted() };
    let mut best = evaluator.evaluate(stack, &Subject::unlisted().with_job())?;
    for subject in groups.map(|group| Subject::from_principal(&group)).chain([local]) {
        if best == Decision::Admitted {
            break;
        }
        let decision = evaluator.evaluate(stack, &subject.with_job())?;
        if !matches!(decision, Decision::Refused(_)) {
            best = decision;
        }
    }
    Ok(best)
}

fn report_decision(decision: Decision, label: &str, severity: Severity) -> Option<Finding> {
    match decision {
        Decision::Admitted => None,
        Decision::Refused(Cause { location, .. }) => {
            let problem = format!("this line refuses the ssh logins of {label}");
            let fix = "Correct this line or its list. If it was there for a module that has been \
                       removed, remove it too, once `nrao-job doctor` shows no pam-missing.";
            Some(
                Finding { severity, ..Finding::serious("pam-lockout", problem, fix) }
                    .with_location(location),
            )
        }
        Decision::Unknown(cause) => Some(report_unknown(&cause, &format!("{label} gets in"))),
    }
}

fn report_unknown(cause: &Cause, condition: &str) -> Finding {
    let problem = format!("cannot tell whether {condition}: it depends on this line's result");
    let fix = "Try such a login. If the stack is right, `nrao-job enable --force` accepts it.";
    Finding::warning("pam-unknown", problem, fix).with_location(&cause.location)
}

/// Checks that each phase by itself refuses a user without a job.
pub fn check_bypasses(stack: &Stack, evaluator: &Evaluator) -> Result<Vec<Finding>> {
    let [low, high] = [evaluator.uid_min, Subject::unlisted().uid].map(|uid| {
        evaluator.trace(
            stack,
            &Subject { uid, is_in_etc_passwd: None, may_be_expired: true, ..Subject::unlisted() },
        )
    });
    // A list may admit a range of uids on purpose.
    let phases = low?.into_iter().zip(high?);
    Ok(phases.filter_map(|(low, high)| find_bypass(&low).and(find_bypass(&high))).collect())
}

fn find_bypass(phase: &Phase) -> Option<Finding> {
    let module_index = phase.entries.iter().position(|entry| entry.rule.is_own_module())?;
    let module_location = phase.entries[module_index].get_location();
    let is_certain = phase.traces.iter().all(|trace| trace.is_success());
    let findings = phase.traces.iter().filter(|trace| trace.is_success()).filter_map(|trace| {
        let Some(entry) = phase.find_bypass(trace) else {
            let has_refused =
                [ReturnCode::PermDenied, ReturnCode::SessionErr].map(|code| (module_index, code));
            let problem = "with this control field the module's refusal does not count";
            let finding = Finding::serious("pam-skip", problem, "Make the line `required`.");
            return trace
                .calls
                .iter()
                .any(|call| has_refused.contains(call))
                .then(|| finding.with_location(&module_location));
        };
        let cause = Cause::from(entry);
        if cause.is_list && !is_certain {
            return Some(report_unknown(&cause, "a user without a job stays out"));
        }
        let problem =
            format!("this {} line can skip the module at {module_location}", entry.rule.get_type());
        let fix = "Make this line `required` or `optional`, or shorten its jump.";
        Some(Finding::serious("pam-skip", problem, fix).with_location(cause.location))
    });
    findings.max_by_key(|finding| finding.severity)
}

pub fn check_missing_module(stack: &Stack, evaluator: &Evaluator) -> Result<Option<Finding>> {
    let without_module = Evaluator { missing_module: Some(MODULE), ..evaluator.clone() };
    let root = Subject::root();
    let problem = "if the module's file were missing, this line would lock root out";
    let fix = "Run `nrao-job enable`. If lines of your own jump over the module, \
               add a jump for `uid eq 0` above them.";
    Ok(match (evaluator.evaluate(stack, &root)?, without_module.evaluate(stack, &root)?) {
        (Decision::Admitted, Decision::Refused(cause)) => {
            Some(Finding::warning("pam-guard", problem, fix).with_location(cause.location))
        }
        _ => None,
    })
}
