//! What released versions have stored must open unchanged.

use nrao_protocol::ids::Uid;
use nrao_protocol::paths::{get_keep_alive_marker, get_limits_marker};
use nrao_session_helper::model::Activity;
use nrao_session_helper::state::job_store::parse_record;
use serde_json::{Value, json};

use crate::fake::JobState;
use crate::harness::TestNode;

const RECORD: &str = include_str!("../../session-helper/fixtures/record-format-1.json");

#[test]
fn format_1_job_record_is_read_and_written_with_the_same_names() {
    let mut stored: Value = serde_json::from_str(RECORD).unwrap();
    assert!(parse_record(RECORD.as_bytes()).unwrap().logins[0].is_own);
    let idle = json!({"idle": {"since": stored["job"]["started"], "reported": true}});
    stored["job"]["marks"] = json!({"pinned": true, "reservation": true, "activity": idle});
    stored["job"]["name"]["scheduler"] = "HTCondor".into();
    let record = parse_record(stored.to_string().as_bytes()).unwrap();
    assert_eq!((record.job.owner, record.job.flags.pinned), (Uid(2001), true));
    assert!(matches!(record.job.flags.activity, Activity::Idle { reported: true, .. }));
    assert_eq!(serde_json::to_value(record).unwrap(), stored);
}

#[test]
fn truncated_record_or_unknown_format_is_rejected() {
    let record = RECORD.trim_end();
    assert!((0..record.len()).all(|length| parse_record(&record.as_bytes()[..length]).is_err()));
    let error = parse_record(record.replace("\"format\": 1", "\"format\": 2").as_bytes());
    assert_eq!(error.unwrap_err().to_string(), "format 2 is not supported");
}

#[test]
fn format_1_user_markers_restore_the_limits_of_a_suspended_job() {
    let node = TestNode::new();
    let job = node.start_job(0);
    node.lock().get_job(&job).state = JobState::Suspended;
    let resources = json!({
        "limits": {"cpus": 2, "memory_bytes": null},
        "cpus": [4, 5],
        "denied_devices": [[195, 0], [195, 3]],
    });
    node.write_file(get_limits_marker(node.uid), &json!({&job.key.0: resources}).to_string());
    node.write_file(get_keep_alive_marker(node.uid), "");
    node.run_helper(|helper| helper.run_for(1));
    assert_eq!(node.lock().list_allowed_gpus(node.uid), Some(vec![1, 2]));
    assert_eq!(node.lock().get_user(node.uid).limits.clone().unwrap().cpus, Some([4, 5].into()));
}

#[test]
fn empty_limits_marker_stops_the_manager_of_a_user_without_jobs() {
    let node = TestNode::new();
    node.write_file(get_limits_marker(node.uid), "");
    node.lock().start_manager(node.uid);
    node.run_helper(|helper| helper.run_for(1));
    assert!(!node.lock().is_manager_running(node.uid));
    assert_eq!(node.list_state_files(), [""; 0]);
}
