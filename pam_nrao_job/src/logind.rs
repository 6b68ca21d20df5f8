//! Keeps a later pam_systemd from moving the calling process out of its job.

use nix::unistd::User;
use nrao_protocol::job_cgroup::has_user_manager_limits;
use nrao_protocol::paths::get_runtime_directory;
use pam::items::Tty;
use pam::module::PamHandle;

use crate::ffi;

/// From systemd 258 pam_systemd registers no session of class `none`. Before that, logind rejects
/// the class as invalid. Either way there is no session scope and no new user manager.
pub fn suppress_session(pam: &mut PamHandle, user: Option<&User>) {
    ffi::putenv(pam, "XDG_SESSION_CLASS=none");
    // cronie sets this terminal name, for which pam_systemd before 259 ignores the variable.
    if pam.get_item::<Tty>().ok().flatten().is_some_and(|tty| tty.to_bytes() == b"cron") {
        let _ = pam.set_item_str(Tty(c"crond"));
    }
    let Some(uid) = user.map(|user| user.uid.into()) else { return };
    // pam_systemd would have set this. It stays unset if `user@UID.service` has no limits.
    let runtime_directory = get_runtime_directory(uid);
    if has_user_manager_limits(uid) && runtime_directory.exists() {
        ffi::putenv(pam, &format!("XDG_RUNTIME_DIR={}", runtime_directory.display()));
    }
}
