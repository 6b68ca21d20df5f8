//! Reservations under HTCondor.

use serde_json::json;

use crate::sandbox::{CONFIG, Sandbox, read_fixture};

fn create_submit_host() -> Sandbox {
    let host = Sandbox::new();
    host.set_output("condor_submit", "12.0 - 12.0\n");
    host.set_output("condor_q", &read_fixture("condor_q.json"));
    host.set_output("condor_status", &read_fixture("condor_status.txt"));
    host.set_output("condor_rm", "");
    host.set_output("condor_qedit", "");
    host
}

#[test]
fn reserve_submits_the_requested_resources() {
    let host = create_submit_host();
    let result = host.run_as_alice("reserve --cpus 2 --time 1h --node a --wait");
    assert_eq!(result.stderr, "");
    assert_eq!(result.assert_success(), "Reservation 12.0 is ready: ssh a.example\n");
    let description = host.read("stdin/condor_submit");
    for expected in [
        "arguments = PATH=/usr/local/bin:/usr/bin:/bin nrao-job keep alice",
        "request_cpus = 2",
        "request_memory = 2048",
        r#"requirements = NumJobStarts == 0 && (Machine == "a" || split(Machine, ".")[0] == "a")"#,
        "+NraoReservation = true",
        "+NraoSeconds = 3600",
    ] {
        assert!(description.lines().any(|line| line.trim() == expected), "{description}");
    }
}

#[test]
fn reserve_warns_if_no_node_fits() {
    let result = create_submit_host().run_as_alice("reserve --cpus 5");
    assert!(result.stderr.contains("may never start"), "{result:?}");
    assert!(result.assert_success().starts_with("Reservation 12.0 is submitted."));
}

#[test]
fn status_lists_the_callers_reservations() {
    let host = create_submit_host();
    assert_eq!(
        host.run_as_alice("status --json").parse_json()[0],
        json!({ "scheduler": "htcondor", "job": "12.0", "state": "ready", "reason": null,
                "node": "a.example", "seconds_left": 3000, "connect": "ssh a.example" })
    );
    assert!(host.take_calls("")[0].contains(r#"'NraoReservation =?= true && Owner =?= "alice"'"#));
    host.set_output("condor_q", "");
    assert!(host.run_as_alice("status").assert_success().starts_with("You have no reservation."));
}

#[test]
fn hostile_hold_reason_stays_text_on_one_line() {
    let host = create_submit_host();
    let stdout = host.run_as_alice("status").assert_success();
    let row = "13.0  -          held ($(touch x) ?[2J?14.0 ready)  1m    -";
    assert_eq!(stdout.lines().skip(2).collect::<Vec<_>>(), [row]);
    host.set_output("condor_submit", "13.0 - 13.0\n");
    host.run_as_alice("reserve --wait").assert_fails_with(1, "13.0 is held ($(touch x) ?[2J");
}

#[test]
fn hostile_node_name_reaches_no_ssh() {
    let host = create_submit_host();
    host.set_output("ssh", "");
    host.set_output("condor_q", &read_fixture("condor_q.json").replace("a.example", "-oX=y"));
    host.run_as_alice("vnc 12").assert_fails_with(1, "may have only letters");
    assert_eq!(host.take_calls("ssh"), [""; 0]);
}

#[test]
fn release_and_extend_accept_a_cluster_id() {
    let host = create_submit_host();
    host.write(CONFIG, "longest_time = '2h'\n");
    host.run_as_alice("extend 12 61min").assert_fails_with(1, "1m over this site's limit of 2h");
    assert_eq!(host.run_as_alice("extend 12 1h").assert_success(), "Job 12 has 1h more.\n");
    assert_eq!(host.take_calls("condor_qedit"), ["condor_qedit 12.0 NraoSeconds 7200"]);
    assert_eq!(host.run_as_alice("release 12").assert_success(), "Reservation 12.0 is released.\n");
    assert_eq!(host.take_calls("condor_rm"), ["condor_rm 12.0"]);
}

#[test]
fn free_shows_one_slot_per_machine() {
    assert_eq!(
        create_submit_host().run_as_alice("free").assert_success(),
        "NODE       STATE      FREE-CPUS  FREE-MEMORY   FREE-GPUS  SHAPES\n\
         a.example  unclaimed  3 of 4     3 GB of 4 GB  0 of 0     half\n\
         \nAll shapes: half, node\n"
    );
}
