//! The logic of the account and session hooks. The session hook repeats the check, because sshd
//! may have run the account hook in another process, or skipped it.

use std::ffi::CStr;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::unistd::User;
use nrao_config::accounts::{is_system_account, read_uid_min};
use nrao_config::node::{LoadedConfig, NodeConfig};
use nrao_config::options::{Action, Options, Role};
use nrao_protocol::deadline::Deadline;
use nrao_protocol::job_cgroup;
use nrao_protocol::message::{LoginRequest, Request, Response, SessionSetup};
use nrao_protocol::paths::{AUDIT_FLAG, LOGIN_SOCKET, RootDirectory};
use nrao_protocol::refusal::{Reason, Refusal};
use pam::constants::{PAM_SILENT, PamFlag};
use pam::items::Service;
use pam::module::PamHandle;

use crate::outcome::{Decision, Outcome, Phase};
use crate::{banner, connection, ffi, kerberos, logging, logind, mounts, namespaces, tmux};

/// Carries the account hook's wait to the session hook, so that one timeout covers both. Unlike
/// module data, the PAM environment survives a keyboard-interactive login.
const ELAPSED_MS_VARIABLE: &str = "NRAO_JOB_WAITED_MS";

struct HookContext {
    phase: Phase,
    options: Options,
    is_audit: bool,
}

pub fn run_hook(pam: &mut PamHandle, phase: Phase, args: &[&CStr], flags: PamFlag) -> Outcome {
    let start_time = Instant::now();
    let (options, option_errors) = Options::parse(args.iter().map(|arg| arg.to_string_lossy()));
    if let Ok(Some(service)) = pam.get_item::<Service>()
        && !options.applies_to_service(&service.to_string_lossy())
    {
        return Outcome::Skipped;
    }
    // cronie runs the account stack for the `crontab` command too.
    if options.role != Role::Login && phase == Phase::Account {
        return Outcome::Skipped;
    }
    if options.role == Role::Su {
        keep_caller_in_job(pam);
        return Outcome::Skipped;
    }

    let (user_name, user) = look_up_user(pam);
    let is_cron = options.role == Role::Cron;
    let is_unchecked =
        |user: &User| user.uid.is_root() || (is_cron && is_system_account(user, read_uid_min()));
    if user.as_ref().is_some_and(is_unchecked) {
        return Outcome::Skipped;
    }

    option_errors.iter().for_each(|error| ffi::syslog(pam, libc::LOG_ERR, error));
    let is_audit = is_audit_mode();
    if is_audit && phase == Phase::Session {
        return Outcome::Skipped;
    }
    let context = HookContext { phase, options, is_audit };
    let decision = decide_login(pam, &context, user).unwrap_or_else(|refusal| {
        let action = context.options.get_action(refusal.reason);
        Decision::Refused(refusal, action)
    });
    let log_level = context.options.log_level;
    logging::log_decision(pam, log_level, &user_name, &decision, start_time.elapsed(), is_audit);
    if is_audit {
        return Outcome::Skipped;
    }
    // cron and atd have no conversation function.
    if flags & PAM_SILENT == 0 && !is_cron {
        banner::send_user_message(pam, phase, &decision);
    }
    Outcome::Decided(phase, decision)
}

fn is_audit_mode() -> bool {
    Path::new(AUDIT_FLAG).exists()
}

/// Returns `PAM_USER` and its passwd entry.
fn look_up_user(pam: &mut PamHandle) -> (String, Option<User>) {
    let name = pam.get_user(None).unwrap_or_default();
    let user = User::from_name(&name).ok().flatten();
    (name, user)
}

/// `role=su`. A caller outside a job, such as an admin's sudo, causes no NSS lookup.
fn keep_caller_in_job(pam: &mut PamHandle) {
    // An unreadable cgroup counts as a job's: the caller sets the rlimits that can cause that.
    if !is_audit_mode() && job_cgroup::is_confined("self").unwrap_or(true) {
        let (_, user) = look_up_user(pam);
        logind::suppress_session(pam, user.as_ref());
    }
}

fn decide_login(
    pam: &mut PamHandle,
    context: &HookContext,
    user: Option<User>,
) -> Result<Decision, Refusal> {
    let user = user.ok_or_else(|| {
        let summary = "your account could not be looked up";
        Refusal::from_error(Reason::UnknownUser, summary, "no passwd entry")
    })?;
    let LoadedConfig { config, errors, .. } = LoadedConfig::load(&RootDirectory::default());
    errors.iter().for_each(|error| logging::log_config_error(pam, error));
    if config.is_exempt(&user) {
        return Ok(Decision::Exempt);
    }

    let (request, timeout) = build_request(context, &config, &user, take_elapsed_time(pam));
    let request_time = Instant::now();
    let response = (request.send(LOGIN_SOCKET, Deadline::after(timeout)))
        .map_err(|error| create_no_helper_refusal(&format!("{LOGIN_SOCKET}: {error}")))?;
    match (request, response) {
        (Request::Explain(_), Response::Admitted(selection)) => Ok(Decision::Admitted(selection)),
        (Request::Check(_), Response::Admitted(selection)) => {
            let elapsed_ms = request_time.elapsed().as_millis();
            ffi::putenv(pam, &format!("{ELAPSED_MS_VARIABLE}={elapsed_ms}"));
            Ok(Decision::Admitted(selection))
        }
        (Request::Attach(_), Response::Attached(setup)) => {
            if context.options.role == Role::Cron {
                logind::suppress_session(pam, Some(&user));
            }
            apply_session_setup(pam, &setup, &user)
                .map_err(|cause| Refusal::from_attach_error(&setup.selection.job, cause))?;
            Ok(Decision::Attached(Box::new(setup)))
        }
        (_, Response::Refused(refusal)) => Err(refusal),
        _ => Err(create_no_helper_refusal("the response type does not match the request")),
    }
}

/// Returns the request, and how long to wait for its response. `elapsed` is the account hook's wait.
fn build_request(
    &HookContext { phase, ref options, is_audit }: &HookContext,
    config: &NodeConfig,
    user: &User,
    elapsed: Duration,
) -> (Request, Duration) {
    // pam_env can let the user set `elapsed`, so it is capped: they must not force a timeout.
    let timeout = config.get_timeout() - elapsed.min(config.get_timeout() / 2);
    // Unless it can end in a refusal, the selection among jobs is left to the session hook.
    let must_select =
        is_audit || phase == Phase::Session || options.action_unknown == Some(Action::Deny);
    let needs_connection = must_select && options.role == Role::Login;
    let connection = needs_connection.then(connection::find_connection).flatten();
    let source_timeout = connection.map_or_default(|_| config.get_source_timeout());
    let login = LoginRequest {
        uid: user.uid.into(),
        timeout_ms: u32::try_from(timeout.as_millis()).unwrap_or(u32::MAX),
        connection,
        require_unique_job: must_select && options.action_unknown.is_some(),
        options: options.session.clone(),
    };
    let request = match phase {
        _ if is_audit => Request::Explain(login),
        Phase::Account => Request::Check(login),
        Phase::Session => Request::Attach(login),
    };
    (request, timeout + source_timeout)
}

fn create_no_helper_refusal(cause: &str) -> Refusal {
    Refusal::from_error(Reason::NoHelper, "the service that admits logins is not answering", cause)
}

/// Reads and removes `ELAPSED_MS_VARIABLE`.
fn take_elapsed_time(pam: &mut PamHandle) -> Duration {
    let Some(millis) = ffi::getenv(pam, ELAPSED_MS_VARIABLE) else { return Duration::ZERO };
    ffi::putenv(pam, ELAPSED_MS_VARIABLE);
    Duration::from_millis(millis.parse().unwrap_or(0))
}

/// Sets the mounts, the environment and the namespaces, which the helper cannot do from outside the process.
fn apply_session_setup(
    pam: &mut PamHandle,
    setup: &SessionSetup,
    user: &User,
) -> Result<(), String> {
    if !setup.mounts.is_empty() {
        let to_message = |error| format!("cannot attach a mount: {error}");
        mounts::create_namespace().map_err(to_message)?;
        if setup.mounts.iter().any(|mount| mount.path == Path::new("/tmp"))
            && let Err(error) = kerberos::expose_ticket_cache(pam, user.uid)
        {
            ffi::syslog(
                pam,
                libc::LOG_WARNING,
                &format!("failed to keep the ticket cache: {error}"),
            );
        }
        mounts::attach_mounts(&setup.mounts).map_err(to_message)?;
    }
    for (name, value) in &setup.environment {
        if !ffi::putenv(pam, &format!("{name}={value}")) {
            return Err(format!("cannot set {name}"));
        }
    }
    // A failure affects only the user's own tmux sessions, so it does not refuse the login.
    if let Some(directory) = &setup.tmux_directory
        && let Err(error) = tmux::set_socket_directory(pam, directory, user)
    {
        ffi::syslog(pam, libc::LOG_WARNING, &format!("failed to create {directory:?}: {error}"));
    }
    namespaces::join_namespaces(&setup.namespaces)
        .map_err(|error| format!("cannot join a namespace: {error}"))
}
