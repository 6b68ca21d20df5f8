//! The module's syslog lines. Their field names and values are a public interface.
//!
//! Untrusted text is quoted and escaped with `{:?}`, so it cannot forge a field or a second line.

use std::time::Duration;

use nrao_config::ConfigError;
use nrao_config::options::{Action, LogLevel};
use nrao_protocol::ids::JobId;
use nrao_protocol::message::SessionSetup;
use pam::items::RHost;
use pam::module::PamHandle;

use crate::ffi;
use crate::outcome::Decision;

pub fn log_decision(
    pam: &PamHandle,
    level: LogLevel,
    user: &str,
    decision: &Decision,
    elapsed: Duration,
    is_audit: bool,
) {
    let (priority, min_level) = match decision {
        Decision::Refused(refusal, _) if refusal.cause.is_some() => {
            (libc::LOG_ERR, LogLevel::Error)
        }
        Decision::Refused(..) => (libc::LOG_NOTICE, LogLevel::Info),
        _ => (libc::LOG_INFO, LogLevel::Info),
    };
    if level >= min_level {
        let source = pam.get_item::<RHost>().ok().flatten();
        let source = source.map_or_default(|host| host.to_string_lossy().into_owned());
        let fields = format_decision(decision);
        let millis = elapsed.as_secs_f64() * 1000.0;
        let mode = if is_audit { " mode=audit" } else { "" };
        let line = format!("user={user:?} source={source:?} {fields} time_ms={millis:.1}{mode}");
        ffi::syslog(pam, priority, &line);
    }
    if let (LogLevel::Debug, Decision::Attached(setup)) = (level, decision) {
        ffi::syslog(pam, libc::LOG_DEBUG, &format_session_setup(setup));
    }
}

pub fn log_config_error(pam: &PamHandle, error: &ConfigError) {
    ffi::syslog(pam, libc::LOG_ERR, &format!("ignoring a setting: {:?}", error.to_string()));
}

pub fn log_panic(pam: &PamHandle, message: &str) {
    ffi::syslog(pam, libc::LOG_CRIT, &format!("outcome=refused reason=panic cause={message:?}"));
}

/// The fields `job` and `outcome`, and for a refusal `reason` and `cause`.
fn format_decision(decision: &Decision) -> String {
    let (job, outcome) = match decision {
        Decision::Exempt => (None, "exempt".into()),
        Decision::Admitted(selection) => (Some(&selection.job), "admitted".into()),
        Decision::Attached(setup) => (Some(&setup.selection.job), "placed".into()),
        Decision::Refused(refusal, action) => {
            let outcome = match action {
                Action::Deny => "refused",
                Action::Ignore => "ignored",
                Action::Allow => "allowed",
            };
            let cause = refusal.cause.as_ref().map_or_default(|cause| format!(" cause={cause:?}"));
            (refusal.job.as_ref(), format!("{outcome} reason={}{cause}", refusal.reason))
        }
    };
    format!("job={} outcome={outcome}", job.map_or("none".into(), JobId::to_qualified))
}

fn format_session_setup(setup: &SessionSetup) -> String {
    let variables: Vec<_> = setup.environment.iter().map(|(name, _)| name).collect();
    let directories: Vec<_> = setup.mounts.iter().map(|mount| &mount.path).collect();
    format!("basis={} variables={variables:?} folders={directories:?}", setup.selection.reason)
}
