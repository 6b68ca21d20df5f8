//! The memory limit of logins, on cgroup files in a temporary directory.

use std::path::PathBuf;

use nrao_protocol::refusal::Reason;

use crate::harness::{TestNode, list_actions};

/// A job of 1000 MiB whose tasks use `used_mebibytes`. Returns the logins' `memory.max`.
fn create_job(node: &TestNode, used_mebibytes: u64) -> PathBuf {
    let directory = PathBuf::from(format!("cgroup/job_{}", node.start_job(0).id.id));
    let write = |name, content: &str| node.write_file(directory.join(name), content);
    write("memory.max", &(1000 << 20).to_string());
    write("memory.current", &(used_mebibytes << 20).to_string());
    for name in [
        "memory.swap.max",
        "memory.swap.current",
        "logins/memory.current",
        "logins/memory.swap.max",
    ] {
        write(name, "0");
    }
    write("memory.stat", "");
    write("logins/memory.stat", "");
    write("logins/memory.max", "")
}

#[test]
fn login_gets_what_the_tasks_leave() {
    let node = TestNode::new();
    let limit_file = create_job(&node, 500);
    node.run_helper(|helper| helper.log_in(node.uid)).unwrap();
    let expected = (484 << 20).to_string();
    assert_eq!(std::fs::read_to_string(limit_file).unwrap(), expected);
    assert!(
        list_actions(node.uid).last().unwrap().ends_with(&format!("memory-use bytes={expected}"))
    );
}

#[test]
fn full_job_refuses_logins() {
    let node = TestNode::new();
    create_job(&node, 990);
    assert_eq!(node.run_helper(|helper| helper.log_in(node.uid)), Err(Reason::NoMemory));
}

#[test]
fn no_login_is_admitted_before_a_limit_is_confirmed() {
    let node = TestNode::new();
    std::fs::remove_file(create_job(&node, 500)).unwrap();
    let results = node.run_helper(|helper| [(); 2].map(|()| helper.log_in(node.uid)));
    assert_eq!(results, [Err(Reason::AttachFailed); 2]);
}
