//! The helper's part of `nrao-job doctor`: its workers, the schedulers, and the open logins.

use nix::unistd::Pid;
use nrao_protocol::finding::Finding;
use nrao_protocol::ids::Uid;

use super::wait_for_jobs;
use crate::context::Context;
use crate::state::health::PassKind;
use crate::system::process_snapshot::ProcessSnapshot;

pub fn collect_findings(context: &Context) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (name, kind, duration) in context.health.list_stuck_workers() {
        let problem = format!("the helper's thread {name} has been busy for {duration:.0?}");
        let fix = "Look for a hung file system, NSS source or D-Bus, \
                   then run `systemctl restart nrao-session-helper`.";
        // A serious finding can drain the node, which a user's hung mount must not.
        findings.push(match kind {
            PassKind::Shared => Finding::serious("helper-stuck", problem, fix),
            PassKind::PerUser => Finding::warning("helper-stuck", problem, fix),
        });
    }
    let snapshot = wait_for_jobs(context, None);
    findings.extend(context.registry.list_schedulers().flat_map(|scheduler| scheduler.diagnose()));
    if let Some(cause) = snapshot.get_failure() {
        findings.push(Finding::serious(
            "scheduler",
            format!("jobs cannot be listed: {cause}"),
            "Correct the scheduler's configuration. For Slurm, slurm_conf can name the file.",
        ));
    } else if context.registry.list_schedulers().all(|s| s.get_submit_command().is_none()) {
        findings.push(Finding::serious(
            "scheduler",
            "neither Slurm's spool directory nor a running HTCondor was found, so users are refused",
            "Start slurmd or condor.service. If slurm.conf has an unusual path, set slurm_conf.",
        ));
    } else {
        for (uid, pid) in ProcessSnapshot::take().outside_jobs {
            let has_job = snapshot.jobs.iter().any(|job| job.owner == uid);
            findings.extend(check_unattached_login(context, uid, pid, has_job));
        }
    }
    findings
}

fn check_unattached_login(context: &Context, uid: Uid, pid: Pid, has_job: bool) -> Option<Finding> {
    let account = context.node.accounts.find_account(uid, context.node.config.get()).ok()?;
    // Before authentication sshd runs as a system account.
    if account.is_exempt || !(has_job || account.is_ordinary) {
        return None;
    }
    let (check, situation) =
        if has_job { ("login", "outside their job") } else { ("login-without-job", "and no job") };
    let fix = format!(
        "End it with `kill {pid}`. If it began after `nrao-job enable`, restart sshd and check its options."
    );
    Some(Finding::warning(check, format!("{:?} has an ssh login {situation}", account.name), fix))
}
