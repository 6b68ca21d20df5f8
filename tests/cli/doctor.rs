//! `doctor`.

use serde_json::{Value, json};

use crate::sandbox::{CONFIG, SSHD_DROP_IN, SSHD_STACK, Sandbox};

#[track_caller]
fn list_findings(node: &Sandbox, expected_code: i32) -> Vec<Value> {
    let result = node.run_as_root("doctor --json");
    assert_eq!(result.code, Some(expected_code), "{result:#?}");
    serde_json::from_str(&result.stdout).unwrap()
}

#[test]
fn exit_code_follows_the_most_severe_finding() {
    let node = Sandbox::create_enabled_node();
    node.write(CONFIG, "exempt_user = []\n");
    let findings = list_findings(&node, 3);
    assert!(findings[0]["problem"].as_str().unwrap().contains("exempt_users"), "{findings:?}");

    node.remove("etc/pam.d/nrao-job-hold");
    assert_eq!(
        list_findings(&node, 4)[0],
        json!({ "severity": "serious", "check": "install", "place": null,
                "problem": "/etc/pam.d/nrao-job-hold is missing", "fix": "Install its package." })
    );
}

#[test]
fn advice_is_to_migrate_while_the_stack_has_the_slurm_module() {
    let node = Sandbox::create_node("debian");
    node.set_program("busctl", "echo b true");
    let assert_advice = |expected: &str| {
        let findings = list_findings(&node, 4);
        for check in ["pam-missing", "logind", "linger", "su", "cron", "sshd-penalties"] {
            let finding = findings.iter().find(|finding| finding["check"] == check).unwrap();
            assert_eq!(finding["fix"], expected, "{check}");
        }
    };
    assert_advice("Run `nrao-job enable`.");
    node.append(SSHD_STACK, "account required pam_slurm_adopt.so\n");
    assert_advice("Run `nrao-job enable --migrate`, and change nothing by hand before it.");
}

#[test]
fn fix_from_the_helper_is_not_rewritten() {
    let node = Sandbox::create_enabled_node();
    node.append(SSHD_STACK, "account required pam_slurm_adopt.so\n");
    let finding = json!({ "severity": "serious", "check": "scheduler", "place": null,
                          "problem": "example", "fix": "Run `nrao-job enable`." });
    node.set_response("examine", json!({ "findings": [finding] }));
    assert_eq!(list_findings(&node, 4)[0], finding);
}

#[test]
fn sshd_config_is_read_once() {
    let node = Sandbox::create_enabled_node();
    node.remove(SSHD_DROP_IN);
    assert_eq!(list_findings(&node, 3)[0]["check"], "sshd-penalties");
    assert_eq!(node.take_calls("sshd"), ["sshd -G"]);
}

#[test]
fn process_in_a_job_is_not_reported() {
    let node = Sandbox::create_enabled_node();
    // The cgroup is read from the real /proc, where this process is in no job.
    node.add_process(std::process::id(), "bash", 1000, 4_000_002);
    node.add_process(4_000_002, "sshd", 1000, 4_000_001);
    for supervisor in ["condor_starter", "slurmstepd"] {
        node.add_process(4_000_001, supervisor, 0, 1);
        assert_eq!(list_findings(&node, 0), [Value::Null; 0]);
    }
    // The second is a user's personal pool.
    for (name, uid) in [("sshd", 0), ("condor_starter", 1000)] {
        node.add_process(4_000_001, name, uid, 1);
        assert_eq!(list_findings(&node, 3)[0]["check"], "process-without-job");
    }
}

#[test]
fn exemptions_from_the_last_good_config_are_named() {
    let node = Sandbox::create_enabled_node();
    node.write("var/lib/nrao-job/last-good.json", r#"{"exempt_users":["alice","carol"]}"#);
    node.write(CONFIG, "exempt_user = ['carol']\n");
    let expected = r#"exempt only through the last good configuration: "carol" (exempt_users)"#;
    assert_eq!(list_findings(&node, 3)[1]["problem"], expected);
}
