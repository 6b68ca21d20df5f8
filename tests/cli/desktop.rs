//! `vnc`.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::sandbox::{CONFIG, Sandbox, read_fixture};

const DIRECTORY: &str = "run/user/0/nrao-job/slurm-7";

/// The caller is in Slurm job 7.
fn create_node() -> Sandbox {
    let node = Sandbox::create_enabled_node();
    node.set_response("current", json!({ "job": { "scheduler": "Slurm", "id": "7" } }));
    node.write("run/user/0/marker", "");
    node
}

#[test]
fn desktop_with_a_format_1_record_is_found_and_stopped() {
    let node = create_node();
    let socket = node.resolve(DIRECTORY).join("socket");
    // It exits when its stdin closes, so a failed test leaves no process.
    let mut command = Command::new("sh");
    let mut server =
        command.args(["-c", "read line"]).arg(&socket).stdin(Stdio::piped()).spawn().unwrap();
    let pid = server.id();
    node.link(&format!("proc/{pid}"), format!("/proc/{pid}"));
    let endpoint = format!(r#"{{"display":101,"socket":{socket:?},"password":"abcdefgh"}}"#);
    node.write(&format!("{DIRECTORY}/record"), &format!("[{pid},{endpoint}]"));

    let response = node.run_as_root("vnc --within=slurm:7").assert_success();
    assert_eq!(response, format!("\n{{\"Running\":{endpoint}}}\n"));
    assert_eq!(node.run_as_root("vnc --stop").assert_success(), "Job 7 has no desktop now.\n");
    assert_eq!(server.wait().unwrap().signal(), Some(15));
}

#[test]
fn new_desktop_gets_a_free_display_and_no_secret_in_its_arguments() {
    let node = create_node();
    node.write(CONFIG, "desktop_command = ['true']\n");
    node.write("proc/net/unix", "0: 2 0 10000 1 1 5 @/tmp/.X11-unix/X100\n");
    node.link("bin/sh", "/bin/sh");
    for (program, response) in [("Xvnc", "echo 101"), ("vncpasswd", ""), ("date", "echo 0")] {
        node.set_program(program, response);
    }
    let output = node.run_as_root("vnc --json").parse_json();
    let password = output["password"].as_str().unwrap();
    assert_eq!(password.len(), 8);
    let authority = std::fs::read(node.resolve(&format!("{DIRECTORY}/Xauthority"))).unwrap();
    let before_cookie = &authority[..authority.len() - 16];
    assert!(before_cookie.ends_with(b"\0\x03101\0\x12MIT-MAGIC-COOKIE-1\0\x10"), "{authority:?}");
    assert_eq!(node.read("stdin/vncpasswd"), format!("{password}\n"));
    assert!(!node.read("calls").contains(password));
    let record: Value = serde_json::from_str(&node.read(&format!("{DIRECTORY}/record"))).unwrap();
    assert_eq!(
        record[1],
        json!({ "display": 101, "socket": output["socket"], "password": password })
    );
}

#[test]
fn submit_host_repeats_the_request_after_a_pin() {
    let host = Sandbox::new();
    host.set_output("sbatch", "");
    host.set_output("squeue", &read_fixture("squeue.txt"));
    host.set_program(
        "ssh",
        r#"echo banner
        [ -e pinned ] || { : >pinned; echo '"Pinned"'; exit; }
        echo '{"Running":{"display":100,"socket":"/socket","password":null}}'"#,
    );
    let output = host.run_as_alice("vnc 7 --json").parse_json();
    let port = output["viewer"].as_str().unwrap().strip_prefix("vncviewer localhost::").unwrap();
    let tunnel = format!("ssh -N -o ExitOnForwardFailure=yes -L localhost:{port}:/socket alice@n1");
    assert_eq!(
        output,
        json!({ "job": "7", "node": "n1", "display": 100, "socket": "/socket", "password": null,
                "tunnel": tunnel, "viewer": output["viewer"] })
    );
    assert_eq!(host.take_calls("ssh"), ["ssh -nTx -S none n1 nrao-job vnc --within=slurm:7"; 2]);
}
