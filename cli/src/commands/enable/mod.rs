//! `nrao-job enable`. The PAM stacks change last, so a failure partway leaves logins as they were.

mod plan;

use std::io::{Write, stdout};

use anyhow::{Context, Result, bail, ensure};
use nrao_config::node::LoadedConfig;
use nrao_config::suggest::format_with_suggestion;
use nrao_protocol::paths::AUDIT_FLAG;

use self::plan::create_plan;
use crate::pam_stack::evaluate::Evaluator;
use crate::setup::change::{BACKUP_DIRECTORY, FileChange};
use crate::setup::{helper_service, htcondor, logind, migration_files, pam_files, sshd_penalties};
use crate::system::Host;
use crate::system::accounts::require_root;
use crate::system::sshd::SshdConfig;
use crate::{backend, helper};

const AUDIT_NOTE: &str =
    "# Written by `nrao-job enable --audit`. While it exists, logins are only logged.\n";

#[derive(clap::Args)]
pub struct EnableArgs {
    /// Show the changes as a diff, and make none
    #[arg(long)]
    dry_run: bool,
    /// Only log what each login would get, until the next `enable` without this
    #[arg(long)]
    audit: bool,
    /// Replace pam_slurm_adopt or pam_slurm, keeping its options and its list of admins
    #[arg(long, conflicts_with = "audit")]
    migrate: bool,
    /// Go ahead though users have crontabs or at jobs, which will then run only inside their jobs
    #[arg(long)]
    confine_crontabs: bool,
    /// Go ahead even if an admin would lose ssh access, or no scheduler runs here
    #[arg(long)]
    force: bool,
    /// Options for both of the module's lines, such as action_unknown=deny
    #[arg(value_name = "OPTION")]
    options: Vec<String>,
}

pub fn run(host: &Host, args: &EnableArgs) -> Result<()> {
    require_root()?;
    let LoadedConfig { config, errors, .. } = LoadedConfig::load(&host.root);
    if let Some(error) = errors.first() {
        bail!(format_with_suggestion(error));
    }
    if !args.force {
        backend::require_node_daemon(host)?;
    }
    ensure!(
        !(args.audit && migration_files::has_record(host)),
        "Slurm's module was removed by --migrate, so an audit would let everyone in. \
         `nrao-job disable` puts it back."
    );
    let sshd_config = SshdConfig::read(host);
    let plan = create_plan(host, args, &Evaluator::new(host, config), &sshd_config)?;
    let stack_changes = pam_files::list_changes(&plan.files, &plan.edited_paths)?;
    let (mut logind_changes, mut drop_in, mut condor_drop_in) = (Vec::new(), None, None);
    if !args.audit {
        logind_changes = logind::plan_changes(host, true)?;
        drop_in = Some(sshd_penalties::plan_drop_in(host, sshd_config.as_ref().ok())?);
        condor_drop_in = htcondor::plan_drop_in(host)?;
    }
    let audit_flag = FileChange::new(host.resolve(AUDIT_FLAG), args.audit.then_some(AUDIT_NOTE))?;
    if args.dry_run {
        let is_shown =
            |change: &&FileChange| !change.path.starts_with(host.resolve(BACKUP_DIRECTORY));
        let changes = (logind_changes.iter().chain(&drop_in).chain(&condor_drop_in))
            .chain(plan.migration_changes.iter().filter(is_shown))
            .chain([&audit_flag])
            .chain(&stack_changes);
        let diff: String = changes.map(FileChange::format_diff).collect();
        return Ok(stdout().write_all(diff.as_bytes())?);
    }

    let was_draining = helper_service::cancel_draining(host)?;
    if args.audit {
        audit_flag.apply()?;
    }
    htcondor::set_selinux_boolean(host)?;
    helper_service::run_systemctl("enable")?;
    logind::apply_changes(host, &logind_changes)?;
    let mut job_summary = String::new();
    if host.is_systemd_running() {
        helper_service::start_helper(host, was_draining)?;
        let jobs = helper::list_jobs(host)
            .context("the helper does not work; sshd's stack is as it was")?;
        job_summary = format!(" Jobs found: {}.", jobs.len());
    }
    drop_in.iter().try_for_each(|change| sshd_penalties::apply_change(host, change))?;
    condor_drop_in.iter().try_for_each(|change| htcondor::apply_change(host, change))?;
    plan.migration_changes.iter().try_for_each(FileChange::apply)?;
    // An audit must end before Slurm's module is removed, or no module would refuse in between.
    if args.migrate {
        audit_flag.apply()?;
    }
    pam_files::apply_with_backups(host, &stack_changes)?;
    audit_flag.apply()?;
    let outcome = match args.audit {
        true => "Auditing: ssh logins are logged, and otherwise as before.",
        false => "Enabled: ssh logins now need a job on this node.",
    };
    Ok(writeln!(stdout(), "{outcome}{job_summary}")?)
}
