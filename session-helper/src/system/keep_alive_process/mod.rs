//! `nrao-session-helper hold UID CLASS`: keeps a logind session open until SIGTERM or SIGHUP.
//!
//! The process stays root. One that ran as the user could be killed by their `pkill -u`, or be
//! traced and so made to run the user's code outside any job.

mod ffi;

use std::error::Error;

use nix::sys::signal::{SigSet, Signal};
use nrao_protocol::paths::KEEP_ALIVE_SERVICE;

use super::SystemError;
use super::nss::Nss;

pub fn run(uid: &str, class: &str) -> Result<(), Box<dyn Error>> {
    let uid = uid.parse()?;
    let user = Nss::default().find_user(uid)?.ok_or(SystemError::UnknownUser(uid))?;
    let stop_signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGHUP]);

    let mut pam = ffi::Pam::start(KEEP_ALIVE_SERVICE, &user.name)?;
    pam.putenv(&format!("XDG_SESSION_CLASS={class}"))?;
    pam.open_session()?;
    // pam_systemd reports success when it finds no logind.
    if !pam.has_variable(c"XDG_SESSION_ID") {
        return Err("logind opened no session".into());
    }
    stop_signals.thread_block()?;
    stop_signals.wait()?;
    Ok(pam.close_session()?)
}
