//! The results of a hook, and the only mapping from them to PAM return codes.

use nrao_config::options::Action;
use nrao_protocol::message::{JobSelection, SessionSetup};
use nrao_protocol::refusal::Refusal;
use pam::constants::PamResultCode;

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Account,
    Session,
}

/// The result of checking a login against the configuration and the user's jobs.
pub enum Decision {
    Exempt,
    Admitted(JobSelection),
    Attached(Box<SessionSetup>),
    /// With the value of the `action_*` option for the refusal's reason.
    Refused(Refusal, Action),
}

pub enum Outcome {
    /// The module does not apply to this service, role or user, or is in audit mode.
    Skipped,
    Decided(Phase, Decision),
    SessionClosed,
    Panicked,
}

impl Outcome {
    pub fn to_pam_code(&self) -> PamResultCode {
        use PamResultCode::{
            PAM_IGNORE, PAM_PERM_DENIED, PAM_SESSION_ERR, PAM_SUCCESS, PAM_SYSTEM_ERR,
        };
        match self {
            Self::Skipped => PAM_IGNORE,
            Self::Decided(phase, decision) => match (decision, phase) {
                (Decision::Exempt | Decision::Refused(_, Action::Ignore), _) => PAM_IGNORE,
                (Decision::Refused(_, Action::Deny), Phase::Account) => PAM_PERM_DENIED,
                (Decision::Refused(_, Action::Deny), Phase::Session) => PAM_SESSION_ERR,
                (Decision::Refused(_, Action::Allow), _) => PAM_SUCCESS,
                (Decision::Admitted(_) | Decision::Attached(_), _) => PAM_SUCCESS,
            },
            Self::SessionClosed => PAM_SUCCESS,
            Self::Panicked => PAM_SYSTEM_ERR,
        }
    }
}
