//! The second half of a pass: applies each action of the plan, and logs it.

use std::fmt;
use std::time::Duration;

use nrao_protocol::ids::Uid;

use super::pass::{ENDED_JOBS_KEY, Pass, ReconcileError};
use crate::action_log::Subject;
use crate::context::Context;
use crate::model::{DeviceSet, JobKey, KeepAlive, ManagerLimits};
use crate::policy::user_plan::{Action, AppliedLimits, UserState, plan_user};
use crate::system::interfaces::{Enforcement, LimitsOutcome};
use crate::system::{SystemError, reaper};

/// How long a manager's services have to stop by themselves, and then to exit after SIGKILL.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// systemd can respond before it has written the limits to the cgroup.
const REPROBE_DELAY: Duration = Duration::from_millis(200);
/// On cgroup v2 the user can make every probe fail, by removing its cgroup. An overloaded node
/// fails probes too, and must not cost its users their services.
const MAX_PROBE_FAILURE_DURATION: Duration = Duration::from_secs(300);

type Result<T = ()> = std::result::Result<T, ReconcileError>;

impl Pass {
    pub(super) fn run(&mut self, context: &Context) {
        let saved_resources = self.user.resources.clone();
        let (jobs, observed) = self.observe_user(context);
        let plan = plan_user(&self.user.state, &jobs, &observed);
        log::debug!("uid {} has {} jobs and {} actions", self.uid, jobs.len(), plan.len());

        // Before any change, so that a restarted helper knows what it has to undo or revoke.
        let mut has_failed = false;
        if (self.user.resources != saved_resources || self.user.state == UserState::Unverified)
            && let Err(error) =
                context.user_store.write_limits_marker(self.uid, &self.user.resources)
        {
            self.record_error(error);
            // The next pass measures and writes again.
            (self.user.resources, has_failed) = (saved_resources, true);
            self.user.measurements.clear();
        }
        for action in plan {
            if self.awaited_job.is_some() && !action.blocks_login() {
                self.is_unfinished = true;
                break;
            } else if (!has_failed || action.is_independent())
                && let Err(error) = self.execute_action(context, action, has_failed)
            {
                self.record_error(error);
                has_failed = true;
            }
        }
    }

    fn execute_action(&mut self, context: &Context, action: Action, has_failed: bool) -> Result {
        let (systemd, store, uid) = (&context.node.systemd, &context.user_store, self.uid);
        match action {
            Action::SetState(state) => self.user.state = state,
            Action::SetLimits(applied) => self.set_limits(context, applied)?,
            Action::VerifyLimits => self.verify_limits(context)?,
            Action::StartManager if matches!(self.user.state, UserState::Masked(_)) => {}
            Action::StartManager => systemd.start_manager(uid)?,
            Action::RevokeDevices(devices) => self.revoke_devices(context, &devices, has_failed)?,
            Action::StopManager => self.stop_manager(context, "no-jobs")?,
            Action::ClearLimits => {
                systemd.clear_manager_limits(uid)?;
                store.remove_limits_marker(uid)?;
                self.user.state = UserState::Unlimited;
                self.user.resources.clear();
                self.user.probe_failure_start = None;
                self.log_manager_action(context, "clear-limits", "no-jobs");
            }
            Action::StartKeepAlive { kind, has_logged_in } => {
                self.start_keep_alive(context, kind, has_logged_in)?;
            }
            Action::StopKeepAlive(kind) => {
                self.user.keep_alive.remove(&kind);
                if systemd.stop_keep_alive(uid, kind)? {
                    let details = format_args!("unit={}", kind.get_unit(uid));
                    self.log_action(context, "stop", "no-jobs", details);
                }
            }
            Action::Reap => self.reap_files(context)?,
            Action::RemoveKeepAliveMarker => store.remove_keep_alive_marker(uid)?,
            Action::Retry => self.needs_retry = true,
        }
        Ok(())
    }

    fn set_limits(&mut self, context: &Context, next: AppliedLimits) -> Result {
        let (systemd, uid) = (&context.node.systemd, self.uid);
        self.user.are_limits_verified = false;
        // Until systemd confirms the call, it may have either set of limits.
        match &mut self.user.state {
            UserState::Limited(applied) | UserState::Masked(applied) => applied.is_stale = true,
            state => *state = UserState::Unverified,
        }
        if systemd.set_manager_limits(uid, &next.limits)? == LimitsOutcome::Applied {
            let details = format_args!("unit=user@{uid}.service {}", next.limits);
            self.log_action(context, "set-limits", "jobs-changed", details);
            self.user.state = UserState::Limited(next);
            return Ok(());
        }
        self.enter_masked_state(context, next)
    }

    fn verify_limits(&mut self, context: &Context) -> Result {
        let (node, uid) = (&context.node, self.uid);
        let UserState::Limited(applied) = &mut self.user.state else { return Ok(()) };
        // After a failure no job accepts a login.
        let jobs = std::mem::take(&mut applied.jobs);
        let (now, failure_start) = (node.clock.now(), &mut self.user.probe_failure_start);
        let (enforcement, reason) = match probe_manager(context, uid, &applied.limits) {
            Ok(enforcement) => {
                *failure_start = None;
                (enforcement, "limit-not-enforced")
            }
            Err(error) if now < *failure_start.get_or_insert(now) + MAX_PROBE_FAILURE_DURATION => {
                return Err(error);
            }
            // A manager that cannot be masked must keep its user's logins refused.
            Err(error) if has_manager_dependents(context, uid)? => return Err(error),
            Err(_) => (Enforcement::Missing("DeviceAllow"), "probe-failed"),
        };
        if let Enforcement::Missing(property) = enforcement {
            // A masked manager that keeps running would lose its other limits too.
            if !has_manager_dependents(context, uid)? {
                let next = AppliedLimits { jobs, ..applied.clone() };
                let details = format_args!("unit=user@{uid}.service property={property}");
                self.log_action(context, "mask", reason, details);
                if let Err(error) = node.systemd.mask_manager(uid) {
                    self.stop_manager(context, reason)?;
                    return Err(error.into());
                }
                self.user.probe_failure_start = None;
                return self.enter_masked_state(context, next);
            }
            // The pass is repeated until that session or the linger has ended.
            applied.jobs = jobs;
            self.record_error(ReconcileError::LimitNotEnforced(property));
            return Ok(());
        }
        applied.jobs = jobs;
        self.user.are_limits_verified = enforcement == Enforcement::Confirmed;
        self.needs_retry |= !self.user.are_limits_verified;
        Ok(())
    }

    fn enter_masked_state(&mut self, context: &Context, next: AppliedLimits) -> Result {
        // It was started before it was masked, and takes no limits now.
        if self.is_manager_running(context)? && !has_manager_dependents(context, self.uid)? {
            self.stop_manager(context, "manager-masked")?;
        }
        self.user.state = UserState::Masked(next);
        Ok(())
    }

    /// With `are_limits_pending` the new limits are not in force, so the revocation must be repeated.
    fn revoke_devices(
        &mut self,
        context: &Context,
        devices: &DeviceSet,
        are_limits_pending: bool,
    ) -> Result {
        let (node, uid) = (&context.node, self.uid);
        let pids = match devices.is_empty() {
            true => Vec::new(),
            false => {
                node.kernel.kill_device_users(&node.systemd.get_manager_cgroup(uid), devices)?
            }
        };
        if !pids.is_empty() {
            // A process may have forked or passed on its descriptor meanwhile.
            self.needs_retry = true;
            let ended_jobs = &self.user.ended_job_ids;
            let jobs = if ended_jobs.is_empty() { &self.user.job_ids } else { ended_jobs };
            let details = format_args!("processes={} first_pid={}", pids.len(), pids[0]);
            context.log.write("kill", Subject { uid, jobs }, "device-revoked", details);
        } else if !are_limits_pending {
            self.user.resources.remove(&JobKey(ENDED_JOBS_KEY.into()));
            context.user_store.write_limits_marker(uid, &self.user.resources)?;
        }
        Ok(())
    }

    fn stop_manager(&self, context: &Context, reason: &str) -> Result {
        let (node, uid) = (&context.node, self.uid);
        let was_running = self.is_manager_running(context)?;
        node.systemd.stop_manager(uid)?;
        if was_running {
            self.log_manager_action(context, "stop", reason);
        }
        if !self.wait_for_manager_exit(context, || Ok(()))? {
            self.log_manager_action(context, "kill", "stop-timeout");
            let cgroup = node.systemd.get_manager_cgroup(uid);
            if !self.wait_for_manager_exit(context, || Ok(node.kernel.kill_cgroup(&cgroup)?))? {
                return Err(ReconcileError::ManagerKillTimeout);
            }
            // systemd needs a moment to notice the exits, and then marks the unit as failed.
            node.clock.sleep(STOP_TIMEOUT / 4);
        }
        node.systemd.reset_failed_manager(uid);
        Ok(())
    }

    fn wait_for_manager_exit(
        &self,
        context: &Context,
        signal: impl Fn() -> Result,
    ) -> Result<bool> {
        let clock = &context.node.clock;
        let deadline = clock.now() + STOP_TIMEOUT;
        while self.is_manager_running(context)? {
            if clock.now() >= deadline {
                return Ok(false);
            }
            signal()?;
            clock.sleep(STOP_POLL_INTERVAL);
        }
        Ok(true)
    }

    fn is_manager_running(&self, context: &Context) -> Result<bool> {
        Ok(context.node.kernel.is_populated(&context.node.systemd.get_manager_cgroup(self.uid))?)
    }

    fn start_keep_alive(
        &mut self,
        context: &Context,
        kind: KeepAlive,
        has_logged_in: bool,
    ) -> Result {
        let account = context.node.accounts.find_account(self.uid, self.inputs.config.clone())?;
        // A login proves that an account is a person's.
        if !account.is_exempt && (account.is_ordinary || has_logged_in) {
            context.user_store.write_keep_alive_marker(self.uid)?;
            if context.node.systemd.start_keep_alive(&account, kind)? {
                let reason = if has_logged_in { "login" } else { "job-started" };
                let details = format_args!("unit={}", kind.get_unit(self.uid));
                self.log_action(context, "start", reason, details);
            }
            self.user.keep_alive.insert(kind);
        }
        Ok(())
    }

    fn reap_files(&self, context: &Context) -> Result {
        let (config, uid, name) = (&self.inputs.config, self.uid, self.get_name());
        let account = match context.node.accounts.find_account(uid, config.clone()) {
            Ok(account) if account.is_ordinary && !account.is_exempt => account,
            // A system account's files may be its daemons'.
            Ok(_) | Err(SystemError::UnknownUser(_)) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        let has_new_job = || {
            context.health.record_progress(&name);
            !context.registry.list_records(|record| record.job.owner == uid).is_empty()
        };
        let (start_time, is_dry_run) = (context.node.clock.get_wall_time(), config.reap_dry_run);
        for directory in config.reap_directories.iter().map(AsRef::as_ref) {
            let (count, result) = reaper::remove_user_files(
                &account,
                directory,
                is_dry_run,
                &has_new_job,
                start_time,
            );
            if count > 0 || result.is_err() {
                let verb = if is_dry_run { "would remove" } else { "removed" };
                let suffix =
                    result.err().map_or_default(|error| format!(", then stopped: {error}"));
                let (user, path) = (&account.name, directory.display());
                let details = format_args!("{verb} {count} files of {user:?} in {path}{suffix}");
                self.log_action(context, "reap", "no-jobs", details);
            }
        }
        Ok(())
    }

    fn log_manager_action(&self, context: &Context, action: &str, reason: &str) {
        self.log_action(context, action, reason, format_args!("unit=user@{}.service", self.uid));
    }

    fn log_action(&self, context: &Context, action: &str, reason: &str, details: fmt::Arguments) {
        let user = &self.user;
        let jobs = if user.job_ids.is_empty() { &user.ended_job_ids } else { &user.job_ids };
        context.log.write(action, Subject { uid: self.uid, jobs }, reason, details);
    }
}

fn probe_manager(context: &Context, uid: Uid, limits: &ManagerLimits) -> Result<Enforcement> {
    let mut enforcement = context.node.systemd.verify_manager_limits(uid, limits)?;
    if matches!(enforcement, Enforcement::Missing(_)) {
        context.node.clock.sleep(REPROBE_DELAY);
        enforcement = context.node.systemd.verify_manager_limits(uid, limits)?;
    }
    Ok(enforcement)
}

/// Not in `Observed::dependents`: only a masked manager needs it, and every first login would wait.
fn has_manager_dependents(context: &Context, uid: Uid) -> Result<bool> {
    let systemd = &context.node.systemd;
    Ok(systemd.has_unmanaged_session(uid)? || systemd.has_linger(uid)?)
}
