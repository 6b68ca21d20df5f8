//! `nrao-job upgrade`, which the packages run: gives an enabled node what `enable` now writes.

use std::path::{Path, PathBuf};

use anyhow::Result;
use nrao_config::node::LoadedConfig;
use nrao_config::options::Role;
use nrao_protocol::finding::Severity;

use crate::checks::crontabs;
use crate::output::print_stderr;
use crate::pam_stack::check::{ENABLE_ADVICE, check_sshd};
use crate::pam_stack::evaluate::Evaluator;
use crate::pam_stack::expand::PamFiles;
use crate::pam_stack::roles::{add_role_rules, check_role_services};
use crate::pam_stack::{SSHD, edit};
use crate::setup::pam_files::{apply_with_backups, list_changes};
use crate::setup::{combine_results, htcondor, sshd_penalties};
use crate::system::Host;
use crate::system::accounts::require_root;
use crate::system::sshd::SshdConfig;

pub fn run(host: &Host) -> Result<()> {
    require_root()?;
    let session = PamFiles::new(host).expand_type(SSHD, "session").unwrap_or_default();
    let Some(entry) = session.iter().find(|entry| entry.rule.is_own_module()) else {
        return Ok(());
    };
    let evaluator = Evaluator::new(host, LoadedConfig::load(&host.root).config);
    let sshd_result = upgrade_sshd_stack(host, &evaluator, &entry.path);
    let common_result = combine_results([sshd_result, htcondor::set_selinux_boolean(host)]);
    if evaluator.is_audit {
        return common_result;
    }
    combine_results([
        common_result,
        htcondor::plan_drop_in(host).and_then(|change| {
            change.iter().try_for_each(|change| htcondor::apply_change(host, change))
        }),
        upgrade_role_services(host, &evaluator, Role::Su),
        upgrade_role_services(host, &evaluator, Role::Cron),
        sshd_penalties::plan_drop_in(host, SshdConfig::read(host).as_ref().ok())
            .and_then(|change| sshd_penalties::apply_change(host, &change)),
    ])
}

/// `rule_path` is the file that has the module's session rule.
fn upgrade_sshd_stack(host: &Host, evaluator: &Evaluator, rule_path: &Path) -> Result<()> {
    let mut files = PamFiles::new(host);
    let path = files.resolve(SSHD);
    let text = files.read(&path)?;
    files.edit(&path, edit::add_login_rules(&text, None, false))?;
    let is_valid =
        check_sshd(&files, evaluator, &[]).iter().all(|f| f.severity < Severity::Serious);
    if is_valid && rule_path == path && edit::find_generator(&path, &text)?.is_none() {
        write_files(host, &files, &[path])?;
    }
    Ok(())
}

fn upgrade_role_services(host: &Host, evaluator: &Evaluator, role: Role) -> Result<()> {
    let mut files = PamFiles::new(host);
    let paths = add_role_rules(&mut files, evaluator, role)?;
    if role == Role::Cron
        && !paths.is_empty()
        && let Err(error) = crontabs::require_none_affected(host, evaluator)
    {
        print_stderr(format_args!("nrao-job: cron and at are not confined yet: {error}"));
    } else {
        write_files(host, &files, &paths)?;
    }
    check_role_services(&files, evaluator, role, ENABLE_ADVICE).iter().for_each(print_stderr);
    Ok(())
}

fn write_files(host: &Host, files: &PamFiles, paths: &[PathBuf]) -> Result<()> {
    apply_with_backups(host, &list_changes(files, paths)?)
}
