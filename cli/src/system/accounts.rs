//! The caller's account, and NSS lookups.

use anyhow::{Context, Result, ensure};
use nix::unistd::{User, geteuid, getuid};
use nrao_protocol::ids::Uid;

pub fn is_root() -> bool {
    geteuid().is_root()
}

pub fn require_root() -> Result<()> {
    ensure!(is_root(), "only root can do this; try sudo");
    Ok(())
}

pub fn get_current_uid() -> Uid {
    getuid().into()
}

pub fn get_current_user() -> Result<User> {
    User::from_uid(getuid())?.context("your account is not known")
}

/// `None` if the lookup fails, too.
pub fn find_user_by_uid(uid: Uid) -> Option<User> {
    User::from_uid(uid.into()).ok()?
}

/// `None` if the lookup fails, too.
pub fn find_user_by_name(name: &str) -> Option<User> {
    User::from_name(name).ok()?
}
