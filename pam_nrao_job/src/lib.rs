//! The PAM entry points. This code runs inside sshd as root: no threads, no signal handlers, no
//! printing, and no state that outlives a hook.
#![deny(clippy::expect_used, clippy::panic, clippy::indexing_slicing)]
#![deny(clippy::print_stdout, clippy::print_stderr)]

#[cfg(panic = "abort")]
compile_error!("a panic must unwind, or it would end the sshd process of a root login");

mod banner;
mod connection;
mod ffi;
mod hooks;
mod kerberos;
mod logging;
mod logind;
mod mounts;
mod namespaces;
mod outcome;
mod tmux;

use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pam::constants::{PamFlag, PamResultCode};
use pam::module::{PamHandle, PamHooks};

use crate::outcome::{Outcome, Phase};

struct Module;

impl PamHooks for Module {
    fn acct_mgmt(pam: &mut PamHandle, args: Vec<&CStr>, flags: PamFlag) -> PamResultCode {
        run_guarded(pam, Phase::Account, &args, flags).to_pam_code()
    }

    fn sm_open_session(pam: &mut PamHandle, args: Vec<&CStr>, flags: PamFlag) -> PamResultCode {
        run_guarded(pam, Phase::Session, &args, flags).to_pam_code()
    }

    /// A job's end can kill sshd before this hook, so nothing may depend on it.
    fn sm_close_session(_: &mut PamHandle, _: Vec<&CStr>, _: PamFlag) -> PamResultCode {
        let _ = catch_panic(kerberos::restore_node_tmp);
        Outcome::SessionClosed.to_pam_code()
    }
}

#[allow(unsafe_code, reason = "the exported C functions come from pam-bindings")]
mod exports {
    use super::Module;
    pam::pam_hooks!(Module);
}

/// Turns a panic into a logged refusal. The guard in pam-bindings would log nothing.
fn run_guarded(pam: &mut PamHandle, phase: Phase, args: &[&CStr], flags: PamFlag) -> Outcome {
    catch_panic(|| hooks::run_hook(pam, phase, args, flags)).unwrap_or_else(|message| {
        logging::log_panic(pam, &message);
        Outcome::Panicked
    })
}

fn catch_panic<T>(function: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(function)).map_err(|payload| {
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        formatted.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or_default().into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn panic_is_caught_with_its_message_and_refuses_the_login() {
        assert_eq!(catch_panic(|| panic!("literal")), Err::<(), _>("literal".into()));
        assert_eq!(catch_panic(|| panic!("{}", line!() > 0)), Err::<(), _>("true".into()));
        assert_eq!(Outcome::Panicked.to_pam_code(), PamResultCode::PAM_SYSTEM_ERR);
    }
}
