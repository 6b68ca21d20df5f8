//! `nrao-job disable`. The PAM stacks change first, so a failure partway refuses no login.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Result;
use nrao_config::node::LoadedConfig;
use nrao_protocol::paths::AUDIT_FLAG;

use crate::output::print_stderr;
use crate::pam_stack::evaluate::{Decision, Evaluator, is_module_installed};
use crate::pam_stack::expand::{Entry, PamFiles};
use crate::pam_stack::subject::Subject;
use crate::pam_stack::{SSHD, edit};
use crate::setup::change::write_backup;
use crate::setup::pam_files::{list_changes, require_not_generated};
use crate::setup::{
    combine_results, helper_service, htcondor, logind, migration_files, sshd_penalties,
};
use crate::system::Host;
use crate::system::accounts::require_root;
use crate::system::files::remove_file;

pub fn run(host: &Host) -> Result<()> {
    require_root()?;
    // While a stack still has the module, its logins need the helper and the exemptions.
    let is_migration_undone = restore_stacks(host)?;
    let results = [
        if is_migration_undone { migration_files::remove_files(host) } else { Ok(()) },
        remove_file(&host.resolve(AUDIT_FLAG)).map(drop),
        sshd_penalties::remove_drop_in(host),
        htcondor::plan_drop_in_removal(host)
            .and_then(|change| htcondor::apply_change(host, &change)),
        logind::plan_changes(host, false).and_then(|changes| logind::apply_changes(host, &changes)),
        helper_service::run_systemctl("disable"),
        helper_service::start_draining(host),
    ];
    combine_results(results)?;
    let logins = match PamFiles::new(host).expand(SSHD).is_ok_and(|stack| stack.has_slurm_module())
    {
        true => "Slurm's module decides ssh logins",
        false => "ssh logins no longer need a job",
    };
    Ok(writeln!(stdout(), "Disabled: {logins}. The helper stops after the running jobs.")?)
}

/// Returns the result of `restore_slurm_module`.
fn restore_stacks(host: &Host) -> Result<bool> {
    let (mut files, mut paths) = (PamFiles::new(host), Vec::new());
    // An admin may have put the module in other services too, and its file may be removed next.
    for service in files.list_services()? {
        let path = files.resolve(&service);
        let text = files.read(&path)?;
        let rest = edit::remove_added_rules(&text);
        if rest != text {
            require_not_generated(&path, &text)?;
            if edit::count_placeholders(&rest) > edit::count_placeholders(&text) {
                print_stderr(format_args!(
                    "warning: {} keeps your lines around the module's. Check whom they let in.",
                    path.display()
                ));
            }
            files.edit(&path, rest)?;
            paths.push(path);
        }
    }
    let is_restored = restore_slurm_module(host, &mut files, &mut paths)?;
    // sshd's file is last, so that an included one has Slurm's module again by then.
    paths.sort_by_key(|path| path.ends_with(SSHD));
    for change in list_changes(&files, &paths)? {
        // A full disk must not keep the module in the stack.
        if let Err(error) = write_backup(
            host,
            &change.path,
            "before-disable",
            change.old.as_deref().unwrap_or_default(),
        ) {
            print_stderr(format_args!("warning: {error:#}"));
        }
        change.apply()?;
    }
    Ok(is_restored)
}

/// Undoes `enable --migrate`, unless that would lock root out, and then returns false.
fn restore_slurm_module(
    host: &Host,
    files: &mut PamFiles,
    paths: &mut Vec<PathBuf>,
) -> Result<bool> {
    let mut removals = migration_files::read_record(host)?;
    removals.retain(|removal| removal.path.exists());
    if removals.is_empty() || files.expand(SSHD)?.has_slurm_module() {
        return Ok(true);
    }
    let mut restored = files.clone();
    for removal in &removals {
        restored.edit(&removal.path, removal.restore(&files.read(&removal.path)?))?;
    }
    let config = LoadedConfig::load(&host.root).config;
    let evaluator = Evaluator { is_audit: false, ..Evaluator::new(host, config) };
    let stack = restored.expand(SSHD)?;
    if matches!(evaluator.evaluate(&stack, &Subject::root())?, Decision::Refused(cause) if !cause.is_list)
    {
        print_stderr(
            "warning: every user can now log in. Slurm's module is not put back, as root would be \
             refused. To have it back, install it and run this command again.",
        );
        return Ok(false);
    }
    let is_missing = |entry: &&Entry| {
        entry.rule.is_slurm_module() && !is_module_installed(host, entry.rule.get_module_path())
    };
    if let Some(entry) = stack.list_entries().find(is_missing) {
        print_stderr(format_args!(
            "warning: {} is not installed, so the owners of jobs cannot log in.",
            entry.rule.get_module_name()
        ));
    }
    *files = restored;
    paths.extend(removals.into_iter().map(|removal| removal.path));
    Ok(true)
}
