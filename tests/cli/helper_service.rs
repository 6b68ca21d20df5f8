//! How `enable` and the packages' scripts treat the helper's units.

use std::fs;

use crate::sandbox::{BINARY, DRAIN_FLAG, REPOSITORY, Sandbox};

const STOP: &str = "stop nrao-session-helper.socket nrao-session-helper-query.socket \
                    nrao-session-helper.service";
const START: &str = "start nrao-session-helper.service";
const RESTART: &str = "restart nrao-session-helper.service";
const TRY_RESTART: &str = "try-restart nrao-session-helper.service";

/// The calls of systemctl that start or stop a unit.
fn take_unit_actions(node: &Sandbox) -> Vec<String> {
    let calls = node.take_calls("systemctl").into_iter().map(|call| call.replace("systemctl ", ""));
    calls.filter(|call| call.starts_with("stop ") || call.contains("start ")).collect()
}

/// Debian's postinst, and RPM's `%posttrans`.
fn read_install_scripts() -> [String; 2] {
    let read = |name| fs::read_to_string(format!("{REPOSITORY}/packaging/{name}")).unwrap();
    let spec = read("pam-nrao-job.spec");
    let scriptlet = spec.split("\n%").find_map(|section| section.strip_prefix("posttrans"));
    [read("debian/postinst"), scriptlet.unwrap().into()]
}

fn run_install_script(node: &Sandbox, script: &str) {
    node.set_program("nrao-job", &format!(r#"exec '{BINARY}' --root-directory "$SANDBOX" "$@""#));
    node.set_program("deb-systemd-invoke", r#"exec systemctl "$@""#);
    node.set_program("ln", "true");
    let result = node.run_program(&[], &["/bin/sh", "-c", script, "postinst", "configure"]);
    assert_eq!((result.code, &*result.stderr), (Some(0), ""));
}

#[test]
fn repeated_enable_leaves_working_sockets_open() {
    let node = Sandbox::create_enabled_node();
    node.link("proc/50/exe", "/usr/sbin/nrao-session-helper");
    node.run_as_root("enable").assert_success();
    assert_eq!(take_unit_actions(&node), [START]);
}

#[test]
fn enable_restarts_a_draining_helper_and_its_sockets() {
    let node = Sandbox::create_enabled_node();
    node.run_as_root("disable").assert_success();
    node.link("proc/50/exe", "/usr/sbin/nrao-session-helper (deleted)");
    node.write("descriptors-lost", "");
    node.run_as_root("enable").assert_success();
    assert_eq!(take_unit_actions(&node), [STOP, START]);
    assert!(!node.exists(DRAIN_FLAG));
}

#[test]
fn enable_restarts_a_helper_whose_program_is_deleted() {
    let node = Sandbox::create_enabled_node();
    node.link("proc/50/exe", "/usr/sbin/nrao-session-helper (deleted)");
    node.run_as_root("enable").assert_success();
    assert_eq!(take_unit_actions(&node), [RESTART, START]);

    node.write("descriptors-lost", "");
    node.run_as_root("enable").assert_success();
    assert_eq!(take_unit_actions(&node), [RESTART, STOP, START]);
}

#[test]
fn reinstallation_reopens_sockets_without_descriptors() {
    for script in read_install_scripts() {
        let node = Sandbox::create_enabled_node();
        node.run_as_root("disable").assert_success();
        node.write("descriptors-lost", "");
        run_install_script(&node, &script);
        node.run_as_root("list").assert_success();
        assert_eq!(take_unit_actions(&node), [TRY_RESTART, STOP, START]);
    }
}

#[test]
fn installation_on_a_disabled_node_closes_dead_sockets_and_starts_nothing() {
    for script in read_install_scripts() {
        let node = Sandbox::create_enabled_node();
        node.write("descriptors-lost", "");
        node.write("unit-disabled", "");
        run_install_script(&node, &script);
        assert_eq!(take_unit_actions(&node), [TRY_RESTART, STOP]);
    }
}

#[test]
fn first_installation_and_upgrade_leave_the_sockets_as_they_are() {
    for script in read_install_scripts() {
        for node in [Sandbox::create_node("debian"), Sandbox::create_enabled_node()] {
            run_install_script(&node, &script);
            assert_eq!(take_unit_actions(&node), [TRY_RESTART]);
        }
    }
}

#[test]
fn postinst_repairs_sockets_only_if_policy_rc_d_allows_it() {
    let [postinst, _] = read_install_scripts();
    for (status, is_allowed) in [(101, false), (104, true)] {
        let node = Sandbox::create_enabled_node();
        node.write("descriptors-lost", "");
        node.set_program("policy-rc.d", &format!("exit {status}"));
        run_install_script(&node, &postinst);
        assert_eq!(take_unit_actions(&node).contains(&START.into()), is_allowed);
    }
}
