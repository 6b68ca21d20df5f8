//! Shell commands that control nrao-session-helper on a node.

use crate::Node;

pub const HELPER_PID: &str = "$(systemctl show --value -p MainPID nrao-session-helper)";

/// Turns service watchdogs off first, or systemd would restart the helper within `WatchdogSec=`.
/// systemd 239's systemctl has no `service-watchdogs`.
pub const PAUSE: &str =
    "systemd-analyze service-watchdogs no; systemctl kill -s STOP nrao-session-helper";
pub const RESUME: &str = "systemctl kill -s CONT nrao-session-helper";
pub const ENABLE_WATCHDOG: &str = "systemd-analyze service-watchdogs yes";

/// Pauses the helper, and starts `count` processes named `sleeper` in one scope of `user`, who
/// must have a job. Returns the scope's cgroup v2 directory. The helper stays paused.
pub fn pause_and_fill_scope(node: &Node, user: &str, count: u32) -> String {
    // The login must precede the pause, and the scope must follow it.
    let start = format!(
        "until rm start-scope; do sleep 0.2; done
         exec systemd-run --user --scope perl /opt/guest/fork-sleepers.pl {count}"
    );
    let detach = format!("setsid -f bash -c {} &>/dev/null", Node::quote_shell(&start));
    node.run_ssh_as(user, &detach).assert_success();
    node.run_as_root(&format!("{PAUSE}; touch ~{user}/start-scope"));
    let cgroup = node
        .wait_until(&format!("grep -oP '^0::\\K.*' /proc/$(pgrep -ou {user} -x sleeper)/cgroup"));
    assert!(cgroup.contains("/user@") && cgroup.ends_with(".scope"), "{cgroup}");
    let scope = format!("/sys/fs/cgroup{cgroup}");
    node.wait_until(&format!("[ $(wc -l <{scope}/cgroup.procs) = {count} ]"));
    scope
}

/// A command that succeeds if the cgroup v2 directory `cgroup` has a process.
pub fn format_populated_check(cgroup: &str) -> String {
    format!("grep -qs 'populated 1' {cgroup}/cgroup.events")
}
