//! Finds the admins of the old stack, and compares the subjects that the old and new stacks admit.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

use super::Migration;
use crate::pam_stack::control::{Action, ReturnCode};
use crate::pam_stack::dispatch::Trace;
use crate::pam_stack::evaluate::{Decision, Evaluator};
use crate::pam_stack::expand::{Entry, Stack};
use crate::pam_stack::subject::{Principal, Subject};
use crate::pam_stack::{SSHD, lists};

/// Bounds the run time, since every pair of groups is evaluated.
const MAX_GROUPS: usize = 40;

/// The principals that a list now exempts from Slurm's module, and that `new` would refuse.
pub fn find_locked_out_admins(
    old: &Stack,
    old_evaluator: &Evaluator,
    new: &Stack,
    new_evaluator: &Evaluator,
) -> Result<Vec<String>> {
    let is_refused = |evaluator: &Evaluator, stack, subject: &Subject| -> Result<bool> {
        Ok(matches!(evaluator.evaluate(stack, subject)?, Decision::Refused(_)))
    };
    let mut locked_out = Vec::new();
    if old.has_slurm_module()
        && old_evaluator.evaluate(old, &Subject::unlisted())? != Decision::Admitted
    {
        for subject in old_evaluator.list_principals(old).iter().map(create_listed_subject) {
            if !is_refused(old_evaluator, old, &subject)?
                && is_refused(new_evaluator, new, &subject)?
            {
                locked_out.push(subject.label);
            }
        }
    }
    Ok(locked_out)
}

/// A subject that only list rules can admit. Any other rule that admits it results in a note.
fn create_listed_subject(principal: &Principal) -> Subject {
    let subject = Subject::from_principal(principal);
    let netgroups = subject.netgroups.clone().or(Some(BTreeSet::new()));
    Subject { is_in_etc_passwd: Some(false), netgroups, ..subject }
}

fn is_admitted(stack: &Stack, evaluator: &Evaluator, subject: &Subject) -> Result<bool> {
    match evaluator.evaluate(stack, subject)? {
        Decision::Unknown(cause) => {
            report_unknown(&cause.location, &format!("whether {} gets in", subject.label))
        }
        decision => Ok(decision == Decision::Admitted),
    }
}

/// Whether a list is what admits the subject without a job: one that skips Slurm's module, or one
/// after it that is removed with it.
fn is_admin(old: &Stack, evaluator: &Evaluator, subject: &Subject) -> Result<bool> {
    let [account, _] = evaluator.trace(old, subject)?;
    let is_admitted_by_list = |trace: &Trace| {
        let called = trace.calls.iter().map(|&(index, _)| &account.entries[index]);
        let mut remaining_entries = called.skip_while(|entry| !entry.rule.is_slurm_module());
        remaining_entries.next().is_none()
            || remaining_entries
                .any(|entry| evaluator.strict_locations.contains(&entry.get_location()))
    };
    let is_listed = !subject.name.is_empty()
        || !subject.groups.is_empty()
        || subject.netgroups != Some(BTreeSet::new());
    Ok(is_listed
        && is_admitted(old, evaluator, subject)?
        && account.traces.iter().all(is_admitted_by_list))
}

/// An unlisted user, root, the exempt and the listed principals, and members of two listed groups.
fn list_subjects(old: &Stack, evaluator: &Evaluator) -> Result<Vec<Subject>> {
    let mut principals = BTreeSet::from_iter(evaluator.list_principals(old));
    let get_group = |principal: &Principal| {
        if let Principal::Group(name) = principal { Some(name.clone()) } else { None }
    };
    let groups: Vec<_> = principals.iter().filter_map(get_group).collect();
    ensure!(groups.len() <= MAX_GROUPS, "the stack's lists name more than {MAX_GROUPS} groups");
    principals.extend(
        evaluator.config.exempt_users.iter().cloned().chain(["root".into()]).map(Principal::User),
    );
    principals.extend(evaluator.config.exempt_groups.iter().cloned().map(Principal::Group));

    let mut subjects = vec![Subject::unlisted()];
    subjects.extend(principals.iter().map(create_listed_subject));
    for (index, first) in groups.iter().enumerate() {
        subjects.extend(groups[..index].iter().map(|second| Subject {
            label: format!("a member of both {first} and {second}"),
            groups: [first.clone(), second.clone()].into(),
            ..Subject::unlisted()
        }));
    }
    Ok(subjects)
}

fn report_unknown<T>(location: &str, condition: &str) -> Result<T> {
    bail!(
        "cannot tell {condition} ({location}), so nothing was changed. \
         \"Converting by hand\" in migration.md has the steps"
    )
}

impl Migration {
    /// Fails unless the principals of each relevant list rule can be enumerated.
    pub(super) fn check_lists(&mut self, old: &Stack, evaluator: &Evaluator) -> Result<()> {
        for entry in old.account.iter().take_while(|entry| !entry.rule.is_slurm_module()) {
            let is_bypass = entry
                .rule
                .get_control()
                .is_some_and(|c| c.get_action(ReturnCode::Success) == Action::Done);
            let principals = lists::is_list(&entry.rule)
                .then(|| lists::list_principals(&evaluator.host, &entry.rule, evaluator.uid_min));
            if is_bypass && principals.flatten().is_none_or(|principals| principals.is_empty()) {
                let location = entry.get_location();
                self.notes.push(format!(
                    "Accounts that get in by {location} will need a job or an exemption."
                ));
            }
        }
        for entry in old.account.iter().filter(|entry| lists::is_list(&entry.rule)) {
            let can_only_refuse =
                entry.rule.get_control().is_some_and(|control| control.can_only_refuse());
            let is_relevant =
                !can_only_refuse || evaluator.strict_locations.contains(&entry.get_location());
            if is_relevant
                && lists::list_principals(&evaluator.host, &entry.rule, evaluator.uid_min).is_none()
            {
                return report_unknown(&entry.get_location(), "whom this line lets in");
            }
        }
        Ok(())
    }

    pub(super) fn exempt_admins(&mut self, old: &Stack, evaluator: &Evaluator) -> Result<()> {
        // If the old stack admits everyone, no list identifies admins.
        if is_admitted(old, evaluator, &Subject::unlisted())? {
            return Ok(());
        }
        for principal in evaluator.list_principals(old) {
            let subject = create_listed_subject(&principal);
            if subject.is_exempt(&evaluator.config) || !is_admin(old, evaluator, &subject)? {
                continue;
            }
            self.notes
                .push(format!("{} will be exempt, and never be put in a job.", subject.label));
            match principal {
                Principal::User(name) => self.exempt_users.push(name),
                Principal::Group(name) => self.exempt_groups.push(name),
                // `verify` reports it.
                Principal::Netgroup(_) => {}
            }
        }
        Ok(())
    }

    pub(super) fn verify(&mut self, old: &Stack, old_evaluator: &Evaluator) -> Result<()> {
        let new = self.files.expand(SSHD)?;
        let mut evaluator =
            Evaluator { is_audit: false, strict_locations: Vec::new(), ..old_evaluator.clone() };
        evaluator.config.exempt_users.extend(self.exempt_users.iter().cloned());
        evaluator.config.exempt_groups.extend(self.exempt_groups.iter().cloned());

        for subject in
            list_subjects(old, old_evaluator)?.into_iter().flat_map(|s| [s.clone(), s.with_job()])
        {
            let was_admitted = is_admitted(old, old_evaluator, &subject)?;
            let is_acceptable =
                match (was_admitted, evaluator.evaluate(&new, &subject)? == Decision::Admitted) {
                    // The new stack is expected to admit root and exempt subjects.
                    (false, true) => subject.is_exempt(&old_evaluator.config),
                    // Slurm's module may have had a control field that ignored its refusal.
                    (true, false) => {
                        subject.job.is_err()
                            && subject.uid != 0
                            && !is_admin(old, old_evaluator, &subject)?
                    }
                    _ => true,
                };
            if !is_acceptable {
                let sshd = self.files.resolve(SSHD).display().to_string();
                let label = if subject.job.is_ok() {
                    format!("{}, with a job,", subject.label)
                } else {
                    subject.label
                };
                return report_unknown(
                    &sshd,
                    &format!("how to keep the access of {label} as it is"),
                );
            }
            if was_admitted && (subject.job.is_ok() || subject.is_exempt(&evaluator.config)) {
                require_no_new_unknown_rule(old, old_evaluator, &new, &evaluator, &subject)?;
            }
            if !was_admitted && subject.uid == 0 && subject.job.is_err() {
                self.notes.push("The old stack refuses root, and the new one may not.".into());
            }
        }
        Ok(())
    }
}

/// Fails if `subject` reaches a rule with an unknown result in `new` that it skipped in `old`.
fn require_no_new_unknown_rule(
    old: &Stack,
    old_evaluator: &Evaluator,
    new: &Stack,
    new_evaluator: &Evaluator,
    subject: &Subject,
) -> Result<()> {
    let list_unknown_rules = |evaluator: &Evaluator, stack| -> Result<Vec<Entry>> {
        let [account, _] = evaluator.trace(stack, subject)?;
        let calls = account.traces.iter().flat_map(|trace| &trace.calls);
        let called = calls.map(|&(index, _)| &account.entries[index]);
        Ok(called
            .filter(|entry| evaluator.predict(&entry.rule, SSHD, subject).is_none())
            .cloned()
            .collect())
    };
    let old_unknown_rules = list_unknown_rules(old_evaluator, old)?;
    let is_new =
        |entry: &Entry| !old_unknown_rules.iter().any(|old| old.rule.tokens == entry.rule.tokens);
    let Some(entry) = list_unknown_rules(new_evaluator, new)?.into_iter().find(is_new) else {
        return Ok(());
    };
    let label = if subject.job.is_ok() { "the owners of jobs" } else { &subject.label };
    report_unknown(
        &entry.path.display().to_string(),
        &format!("whether {} lets {label} in", entry.rule.get_module_name()),
    )
}
