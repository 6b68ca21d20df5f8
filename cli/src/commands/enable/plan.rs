//! Computes the new PAM stacks for `enable`, and verifies them before anything is written.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use nrao_config::options::{Options, Role};
use nrao_protocol::finding::{Finding, Severity};
use nrao_protocol::ids::Uid;
use nrao_protocol::paths::CONFIG;

use super::EnableArgs;
use crate::checks::{crontabs, node, selinux, sshd};
use crate::output::print_stderr;
use crate::pam_stack::check::{ENABLE_ADVICE, check_sshd};
use crate::pam_stack::evaluate::{Decision, Evaluator};
use crate::pam_stack::expand::PamFiles;
use crate::pam_stack::migrate::{find_locked_out_admins, plan_migration};
use crate::pam_stack::roles::{add_role_rules, check_role_services};
use crate::pam_stack::subject::Subject;
use crate::pam_stack::{SSHD, edit};
use crate::setup::change::FileChange;
use crate::setup::migration_files;
use crate::setup::pam_files::require_not_generated;
use crate::system::Host;
use crate::system::accounts::find_user_by_uid;
use crate::system::files::read_text;
use crate::system::sshd::SshdConfig;

pub struct Plan {
    pub files: PamFiles,
    /// With the mode and the exemptions that apply afterwards.
    evaluator: Evaluator,
    /// In the order in which to write them.
    pub edited_paths: Vec<PathBuf>,
    /// These must be applied before the stacks are written.
    pub migration_changes: Vec<FileChange>,
}

/// Fails unless the new stacks, and all that they depend on, would work.
pub fn create_plan(
    host: &Host,
    args: &EnableArgs,
    evaluator: &Evaluator,
    sshd_config: &Result<SshdConfig>,
) -> Result<Plan> {
    let files = &PamFiles::new(host);
    // These are reported with the lines' current numbers.
    let mut syntax_errors = check_sshd(files, evaluator, &[]);
    syntax_errors.retain(|finding| finding.check == "pam-syntax");
    report_findings(&syntax_errors, false)?;

    let mut plan = plan_sshd_stack(host, args, files, evaluator)?;
    let path = files.resolve(SSHD);
    let (old_text, new_text) = (files.read(&path)?, plan.files.read(&path)?);
    if new_text != old_text {
        require_not_generated(&path, &old_text)?;
    }
    let mut findings = check_sshd(&plan.files, &plan.evaluator, &[]);
    findings.extend(node::check_installation(host));
    findings.extend(sshd::check_pam_usage(sshd_config));
    if host.is_systemd_running() {
        findings.extend(selinux::check_module_loaded(host));
        findings.extend(args.migrate.then(node::check_logind).flatten());
    }
    let changes_logins = new_text != old_text || evaluator.is_audit != args.audit;
    report_findings(&findings, changes_logins && !args.force)?;
    if args.audit {
        return Ok(plan);
    }
    if !args.force {
        require_admins_keep_access(host, files, evaluator, &plan)?;
    }
    plan.edited_paths.splice(..0, add_role_rules(&mut plan.files, &plan.evaluator, Role::Su)?);
    let cron_paths = add_role_rules(&mut plan.files, &plan.evaluator, Role::Cron)?;
    if !cron_paths.is_empty() && !args.confine_crontabs {
        match crontabs::require_none_affected(host, &plan.evaluator) {
            Err(error) if args.dry_run => print_stderr(format_args!("warning: {error}")),
            result => result.context("nothing was changed")?,
        }
    }
    plan.edited_paths.extend(cron_paths);
    // What remains is in files that must not be edited, or in rules that override the added ones.
    for role in [Role::Su, Role::Cron] {
        let findings = check_role_services(&plan.files, &plan.evaluator, role, ENABLE_ADVICE);
        findings.iter().for_each(print_stderr);
    }
    Ok(plan)
}

fn plan_sshd_stack(
    host: &Host,
    args: &EnableArgs,
    files: &PamFiles,
    evaluator: &Evaluator,
) -> Result<Plan> {
    let (path, options) = (files.resolve(SSHD), validate_options(&args.options)?);
    let mut plan = Plan {
        files: files.clone(),
        evaluator: Evaluator { is_audit: args.audit, ..evaluator.clone() },
        edited_paths: vec![path.clone()],
        migration_changes: Vec::new(),
    };
    if args.migrate {
        let migration = plan_migration(files, evaluator, options)?;
        migration.notes.iter().for_each(|note| print_stderr(format_args!("note: {note}")));
        let is_enabled = files.expand(SSHD)?.list_entries().any(|entry| entry.rule.is_own_module());
        plan.migration_changes = migration_files::plan_changes(host, &migration, is_enabled)?;
        plan.edited_paths.extend(migration.removals.into_iter().map(|removal| removal.path));
        plan.evaluator.config.exempt_users.extend(migration.exempt_users);
        plan.evaluator.config.exempt_groups.extend(migration.exempt_groups);
        plan.files = migration.files;
    } else {
        let text = files.read(&path)?;
        // The admin has added the rules through the tool that owns the file.
        let is_managed = edit::find_generator(&path, &text)?.is_some()
            && edit::remove_added_rules(&text) != text;
        if !is_managed || options.is_some() {
            plan.files.edit(&path, edit::add_login_rules(&text, options, false))?;
        }
    }
    Ok(plan)
}

/// `None` if there are no options.
fn validate_options(options: &[String]) -> Result<Option<&[String]>> {
    if let Some(error) = Options::parse(options).1.first() {
        bail!("{error}");
    }
    let is_safe = |c: char| c.is_ascii_graphic() && !"#\\[".contains(c);
    ensure!(
        options.iter().all(|option| option.chars().all(is_safe)),
        "an option can have no space, `#`, `[` or backslash"
    );
    Ok((!options.is_empty()).then_some(options))
}

fn report_findings(findings: &[Finding], is_unknown_fatal: bool) -> Result<()> {
    findings.iter().for_each(print_stderr);
    let is_fatal = |f: &Finding| {
        f.severity == Severity::Serious || (is_unknown_fatal && f.check == "pam-unknown")
    };
    ensure!(!findings.iter().any(is_fatal), "nothing was changed");
    Ok(())
}

fn require_admins_keep_access(
    host: &Host,
    files: &PamFiles,
    evaluator: &Evaluator,
    plan: &Plan,
) -> Result<()> {
    let (old, new) = (files.expand(SSHD)?, plan.files.expand(SSHD)?);
    let locked_out = find_locked_out_admins(&old, evaluator, &new, &plan.evaluator)?;
    ensure!(
        locked_out.is_empty(),
        "a list lets {} past Slurm's module, but the new stack would refuse them, so nothing was \
         changed. `nrao-job enable --migrate` converts the list to exemptions. To go ahead anyway, \
         add --force.",
        locked_out.join(", ")
    );
    // The kernel's login uid survives su, and sudo's variable covers logins that set none.
    let uids =
        [std::env::var("SUDO_UID").ok(), read_text(&host.resolve("/proc/self/loginuid")).ok()];
    let config = &plan.evaluator.config;
    for uid in uids.iter().flatten().flat_map(|uid| uid.trim().parse::<Uid>()) {
        if !uid.is_root()
            && let Some(admin) = find_user_by_uid(uid)
            && !config.is_exempt(&admin)
            && plan.evaluator.evaluate(&new, &Subject::from_user(&admin))? != Decision::Admitted
        {
            bail!(
                "{name} would lose ssh access to this node, so nothing was changed.\n\
                 Add this line to {CONFIG}, or a group of yours to exempt_groups there:\n\
                 \n    exempt_users = {users:?}\n\n\
                 Then run this command again. To go ahead anyway, add --force.",
                name = admin.name,
                users =
                    [evaluator.config.exempt_users.as_slice(), std::slice::from_ref(&admin.name)]
                        .concat(),
            );
        }
    }
    Ok(())
}
