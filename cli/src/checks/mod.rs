//! What `doctor` examines, and `enable` requires, besides the PAM stacks themselves.

pub mod crontabs;
pub mod node;
pub mod selinux;
pub mod sshd;
pub mod unconfined;

use std::collections::BTreeSet;

use nrao_config::node::LoadedConfig;
use nrao_config::options::Role;
use nrao_config::suggest::format_with_suggestion;
use nrao_protocol::finding::{Finding, Severity};
use nrao_protocol::paths::LAST_GOOD_CONFIG;

use crate::helper;
use crate::pam_stack::SSHD;
use crate::pam_stack::check::{ENABLE_ADVICE, check_sshd, get_enable_advice};
use crate::pam_stack::evaluate::{Decision, Evaluator};
use crate::pam_stack::expand::{PamFiles, Stack};
use crate::pam_stack::roles::check_role_services;
use crate::pam_stack::subject::Subject;
use crate::setup::helper_service::run_systemctl;
use crate::setup::logind::POLKIT_RULES_PATH;
use crate::system::Host;
use crate::system::accounts::find_user_by_uid;
use crate::system::sshd::SshdConfig;

pub fn run_all_checks(host: &Host) -> Vec<Finding> {
    let LoadedConfig { config, errors, restored_exemptions, .. } = LoadedConfig::load(&host.root);
    let (evaluator, files) = (Evaluator::new(host, config), PamFiles::new(host));
    let (stack, sshd_config) = (files.expand(SSHD).ok(), SshdConfig::read(host));
    let enable_advice = stack.as_ref().map_or(ENABLE_ADVICE, get_enable_advice);

    let mut findings = node::check_installation(host);
    let fix =
        "Correct it. Until then its last good value or its default applies, and the reaper is off.";
    findings
        .extend(errors.iter().map(|e| Finding::warning("config", format_with_suggestion(e), fix)));
    findings.extend(report_restored_exemptions(&restored_exemptions));

    let mut helper_findings = check_helper(host, evaluator.is_audit);
    let is_helper_down =
        helper_findings.iter().any(|f| f.check == "helper" && f.severity == Severity::Serious);
    if evaluator.is_audit || stack.as_ref().is_none_or(|s| admits_without_job(s, &evaluator)) {
        helper_findings.retain(|finding| finding.check != "login-without-job");
    }
    let jobs = if is_helper_down { None } else { helper::list_jobs(host).ok() };
    let owner_uids = jobs.map(|jobs| jobs.iter().map(|job| job.uid).collect::<BTreeSet<_>>());
    let owners = owner_uids.iter().flatten().copied().filter_map(find_user_by_uid);
    let owners: Vec<_> = owners.map(|user| Subject::from_user(&user).with_job()).collect();
    findings.extend(check_sshd(&files, &evaluator, &owners));
    findings.extend(helper_findings);
    findings.extend(sshd::check_pam_usage(&sshd_config));
    // An audit does not change logind's configuration.
    let check_remove_ipc =
        || (!evaluator.is_audit).then(|| node::check_remove_ipc(enable_advice))?;
    findings.extend(node::check_logind().or_else(check_remove_ipc));
    findings.extend(selinux::check_policy(host));
    findings.extend(node::check_masked_managers(host));
    findings.extend(node::check_linger(host, &evaluator.config));
    findings.extend(node::check_cgroup_rules(host));
    if evaluator.is_audit {
        findings.push(report_audit(&evaluator, stack.as_ref(), enable_advice));
        return findings;
    }

    findings.extend(check_polkit_rules(host, enable_advice));
    for role in [Role::Su, Role::Cron] {
        findings.extend(check_role_services(&files, &evaluator, role, enable_advice));
    }
    if let Ok(config) = &sshd_config {
        findings.extend(sshd::check_penalties(host, config, enable_advice));
    }
    findings.extend(unconfined::check_login_services(&files, &evaluator));
    findings.extend(unconfined::check_daemon_sockets(host, &evaluator));
    if let (Some(stack), Some(owner_uids)) = (&stack, &owner_uids) {
        findings.extend(unconfined::check_processes(host, stack, &evaluator, owner_uids));
    }
    findings
}

fn report_restored_exemptions(exemptions: &[(String, String)]) -> Option<Finding> {
    let names: Vec<_> = exemptions.iter().map(|(key, name)| format!("{name:?} ({key})")).collect();
    let problem = format!("exempt only through the last good configuration: {}", names.join(", "));
    let fix = "Correct the errors in the configuration. Until then these exemptions apply.";
    (!names.is_empty())
        .then(|| Finding::warning("config", problem, fix).with_location(LAST_GOOD_CONFIG))
}

/// Whether the stack admits any user who is not exempt and has no job.
fn admits_without_job(stack: &Stack, evaluator: &Evaluator) -> bool {
    let principals = evaluator.list_principals(stack);
    let lowest = Subject { uid: evaluator.uid_min, ..Subject::unlisted() };
    let subjects =
        principals.iter().map(Subject::from_principal).chain([Subject::unlisted(), lowest]);
    let mut subjects = subjects.filter(|subject| !subject.is_exempt(&evaluator.config));
    subjects.any(|subject| !matches!(evaluator.evaluate(stack, &subject), Ok(Decision::Refused(_))))
}

fn check_helper(host: &Host, is_audit: bool) -> Vec<Finding> {
    // A plain `enable` would end the audit.
    let flag = if is_audit { " --audit" } else { "" };
    let fix =
        &format!("Run `nrao-job enable{flag}`, and read `journalctl -u nrao-session-helper`.");
    let mut findings = match helper::list_findings(host) {
        Ok(findings) => findings,
        Err(error) => return vec![Finding::serious("helper", error.to_string(), fix)],
    };
    if run_systemctl("is-enabled").is_err() {
        findings.push(Finding::warning("helper", "the helper will not start at boot", fix));
    }
    findings
}

fn report_audit(evaluator: &Evaluator, stack: Option<&Stack>, enable_advice: &str) -> Finding {
    let problem = match stack.map(|stack| evaluator.evaluate(stack, &Subject::unlisted())) {
        Some(Ok(Decision::Refused(cause))) => {
            format!("logins are only logged, and {} decides who gets in", cause.location)
        }
        _ => "logins are only logged, and anyone gets in".into(),
    };
    Finding::warning("audit", problem, enable_advice)
}

fn check_polkit_rules(host: &Host, enable_advice: &str) -> Option<Finding> {
    let problem = "users can grant themselves linger, as this file is missing";
    (!host.exists(POLKIT_RULES_PATH)).then(|| {
        Finding::warning("linger", problem, enable_advice).with_location(POLKIT_RULES_PATH)
    })
}
