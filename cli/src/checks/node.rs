//! Checks of the module's files, logind, libcgroup and the user managers.

use std::path::PathBuf;

use nix::unistd::User;
use nrao_config::node::NodeConfig;
use nrao_protocol::finding::Finding;
use nrao_protocol::paths::{KEEP_ALIVE_SERVICE, UNIT_CONTROL_DIRECTORY, unescape_linger_name};

use crate::pam_stack;
use crate::pam_stack::evaluate::is_module_installed;
use crate::pam_stack::parse::{MODULE, SYSTEMD_MODULE};
use crate::system::accounts::find_user_by_name;
use crate::system::files::read_text;
use crate::system::{Host, logind};

/// With the module missing only root could log in.
pub fn check_installation(host: &Host) -> Vec<Finding> {
    let keep_alive_stack = format!("{}/{KEEP_ALIVE_SERVICE}", pam_stack::DIRECTORY);
    let modules = [MODULE, "pam_succeed_if.so", SYSTEMD_MODULE];
    let missing = (modules.into_iter().filter(|module| !is_module_installed(host, module)))
        .chain(Some(&*keep_alive_stack).filter(|path| !host.exists(path)));
    let report =
        |file| Finding::serious("install", format!("{file} is missing"), "Install its package.");
    missing.map(report).collect()
}

pub fn check_logind() -> Option<Finding> {
    let error = logind::get_property("IdleHint").err()?;
    let problem =
        format!("logind does not respond, so there are no runtime directories: {error:#}");
    Some(Finding::serious(
        "logind",
        problem,
        "Run `systemctl unmask systemd-logind`, and restart it.",
    ))
}

pub fn check_remove_ipc(enable_advice: &str) -> Option<Finding> {
    let problem = "with RemoveIPC=yes, a logout can delete a running job's shared memory";
    logind::is_remove_ipc_set().then(|| Finding::warning("logind", problem, enable_advice))
}

pub fn check_linger(host: &Host, config: &NodeConfig) -> Vec<Finding> {
    let paths = host.list_directory("/var/lib/systemd/linger");
    let names = paths.iter().filter_map(|path| unescape_linger_name(path.file_name()?.to_str()?));
    let users = names.filter_map(|name| find_user_by_name(&name));
    let report = |User { name, .. }| {
        let problem =
            format!("{name:?} lingers, so their services can run without a job or its limits");
        let fix = format!("Run `loginctl disable-linger {name:?}`, or add them to exempt_users.");
        Finding::warning("linger", problem, fix)
    };
    users.filter(|user| !config.is_exempt(user)).map(report).collect()
}

/// libcgroup's daemon moves processes by these rules at any time.
pub fn check_cgroup_rules(host: &Host) -> Vec<Finding> {
    let report_first_rule = |path: PathBuf| {
        let is_rule = |line: &str| line.trim_start().chars().next().is_some_and(|c| c != '#');
        let index = read_text(&path).ok()?.lines().position(is_rule)?;
        let is_active = host.exists("/run/cgred.socket");
        let create_finding = if is_active { Finding::serious } else { Finding::warning };
        let problem = "cgrulesengd or pam_cgroup can move logins out of their jobs by these rules";
        let finding = create_finding("cgrules", problem, "Remove the rules for users' processes.");
        Some(finding.with_location(format!("{}:{}", path.display(), index + 1)))
    };
    let drop_ins = host.list_directory("/etc/cgrules.d").into_iter();
    drop_ins.chain([host.resolve("/etc/cgrules.conf")]).filter_map(report_first_rule).collect()
}

/// The helper masks a user manager if the kernel does not enforce one of its limits.
pub fn check_masked_managers(host: &Host) -> Option<Finding> {
    let path = host.list_directory(UNIT_CONTROL_DIRECTORY).into_iter().find(|path| {
        path.is_symlink()
            && path.file_name().is_some_and(|n| n.as_encoded_bytes().starts_with(b"user@"))
    })?;
    let problem = "a user has no user manager and no session bus, as its limits were not enforced";
    let fix = "Look for `action=mask` in the helper's log. With systemd 239, boot with cgroup v1.";
    Some(Finding::warning("manager-masked", problem, fix).with_location(path.display()))
}
