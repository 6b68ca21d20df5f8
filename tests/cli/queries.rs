//! `list`, `explain` and `use`, and who may run what.

use serde_json::json;

use crate::sandbox::{SSHD_STACK, Sandbox};

#[test]
fn list_has_the_documented_fields() {
    let node = Sandbox::create_enabled_node();
    let job = json!({
        "job": { "scheduler": "HTCondor", "id": "slot\x1b[2J" }, "uid": 1000, "state": "running",
        "pinned": true, "reservation": false, "limits": { "cpus": 2, "memory_bytes": 1 << 30 },
        "usage": { "cpu_seconds": 60, "logins": 1, "desktops": [100] },
    });
    node.set_response("list", json!({ "jobs": [job] }));
    assert_eq!(
        node.run_as_root("list --json").parse_json(),
        json!([{ "scheduler": "htcondor", "job": "slot\x1b[2J", "user": "alice", "uid": 1000,
                 "state": "running", "pinned": true, "reservation": false, "cpus": 2,
                 "memory_bytes": 1 << 30, "memory_used_bytes": null, "cpu_seconds": 60,
                 "idle_seconds": null, "logins": 1, "desktops": [100] }])
    );
    assert_eq!(
        node.run_as_root("list").assert_success(),
        "SCHEDULER  JOB       USER   STATE           CPUS  MEMORY  USED  CPU-TIME  IDLE  LOGINS  DESKTOPS\n\
         htcondor   slot?[2J  alice  running,pinned  2     1 GB    -     1m        -     1       :100\n"
    );
}

#[test]
fn explain_has_the_documented_fields_for_each_outcome() {
    let node = Sandbox::create_enabled_node();
    let job = json!({ "scheduler": "Slurm", "id": "7" });
    let selection = json!({ "job": job, "basis": "only-job", "others": [], "other_count": 0 });
    node.set_response("explain", json!({ "admitted": selection }));
    assert_eq!(
        node.run_as_root("explain alice --json").parse_json(),
        json!({ "outcome": "placed", "job": "slurm:7", "reason": "only-job",
                "text": "would go to Slurm job 7, their only job here." })
    );
    assert_eq!(node.get_last_request()["explain"]["uid"], 1000);

    node.set_response(
        "explain",
        json!({ "refused": { "reason": "no-job", "advice": "Submit one." } }),
    );
    assert_eq!(
        node.run_as_root("explain alice --json").parse_json(),
        json!({ "outcome": "refused", "job": null, "reason": "no-job",
                "text": "would be refused (no-job): Submit one." })
    );
    let root = node.run_as_root("explain --json").parse_json();
    assert_eq!([&root["outcome"], &root["reason"]], ["unconfined", "exempt"]);
}

#[test]
fn use_sends_the_id_that_the_node_knows() {
    let node = Sandbox::create_enabled_node();
    node.set_output("squeue", "7+0 7\n7+1 8\n");
    node.set_response("use", json!({ "pinned": { "scheduler": "Slurm", "id": "8" } }));
    let stdout = node.run_as_root("use 7+1").assert_success();
    assert_eq!(stdout, "Your next logins to this node go to Slurm job 8.\n");
    assert_eq!(node.get_last_request(), json!({ "use": "8" }));

    node.set_response("use", json!({ "pinned": null }));
    node.run_as_root("use --clear").assert_success();
    assert_eq!(node.get_last_request(), json!({ "use": null }));
}

#[test]
fn missing_helper_is_an_error() {
    Sandbox::new().run_as_alice("list").assert_fails_with(1, "the helper is not running");
}

#[test]
fn root_directory_gives_a_user_no_admin_command() {
    let node = Sandbox::create_node("debian");
    let stack = node.read(SSHD_STACK);
    for command in ["enable", "disable", "upgrade", "doctor", "repair-sockets"] {
        node.run_as_alice(command).assert_fails_with(1, "only root can do this");
    }
    node.run_as_alice("explain carol").assert_fails_with(1, "only root can ask about another user");
    assert_eq!((node.read(SSHD_STACK), node.take_calls("")), (stack, vec![]));
}

#[test]
fn root_directory_requires_a_namespace_with_a_single_uid() {
    let host = Sandbox::new();
    let result = host.run_program(&["unshare", "--user"], &host.build_command_line("list"));
    result.assert_fails_with(1, "--root-directory works only in a user namespace");
    assert!(!host.run_as_alice("--help").assert_success().contains("root-directory"));
}

#[test]
fn completions_omit_the_root_directory_option() {
    let host = Sandbox::new();
    host.write("generated/marker", "");
    host.run_as_root("generate generated").assert_success();
    assert!(host.read("generated/nrao-job.bash").contains("--migrate"));
    assert!(host.read_tree("generated").values().all(|text| !text.contains("root-directory")));
}
