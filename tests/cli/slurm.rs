//! Reservations under Slurm.

use serde_json::json;

use crate::sandbox::{CONFIG, Sandbox, read_fixture};

const SBATCH: &str = "sbatch --parsable --no-requeue --nodes=1 --ntasks=1 --chdir=/ \
                      --output=/dev/null --job-name nrao-reservation";

fn create_submit_host() -> Sandbox {
    let host = Sandbox::new();
    host.set_output("sbatch", "7;cluster\n");
    host.set_output("squeue", &read_fixture("squeue.txt"));
    host.set_output("sinfo", &read_fixture("sinfo.txt"));
    host.set_output("scontrol", &read_fixture("scontrol-nodes.txt"));
    host.set_output("scancel", "");
    host
}

#[test]
fn reserve_submits_the_requested_resources() {
    let host = create_submit_host();
    host.write(CONFIG, "partition = 'main'\nmail_domain = 'example.org'\n");
    assert_eq!(
        host.run_as_alice("reserve --cpus 2 --mem 8G --gpus 1 --time 61s --node n1 --json")
            .parse_json(),
        json!({ "scheduler": "slurm", "job": "7", "state": "pending", "reason": null,
                "node": null, "seconds_left": 61, "connect": null })
    );
    let expected = "--time=2 --cpus-per-task=2 --mem=8192 --distribution=block:block \
                    --gres=gpu:1 --partition=main --nodelist=n1";
    assert_eq!(host.take_calls(""), [format!("{SBATCH} {expected}")]);
    assert!(host.read("stdin/sbatch").ends_with("\nexec nrao-job keep alice@example.org\n"));
}

#[test]
fn whole_node_excludes_nodes_of_another_size_and_waits() {
    let host = create_submit_host();
    let stdout = host.run_as_alice("reserve --shape node --no-mail --wait").assert_success();
    assert_eq!(stdout, "Reservation 7 is ready: ssh n1\n");
    let expected = format!("{SBATCH} --time=1440 --exclusive --mem=0 --exclude=n1");
    assert_eq!(host.take_calls("sbatch"), [expected]);
}

#[test]
fn unsafe_arguments_reach_no_scheduler() {
    let host = create_submit_host();
    for args in
        ["reserve --node=$(id)", "reserve --mail=a;id", "reserve --mail=-oQ", "vnc --node=a\nb"]
    {
        host.run_as_alice(args).assert_fails_with(2, "may have only letters");
    }
    for args in ["release 7,8", "extend 7;id 1h", "release -- --me"] {
        host.run_as_alice(args).assert_fails_with(2, "a job's id looks like");
    }
    assert_eq!(host.take_calls(""), [""; 0]);
}

#[test]
fn status_lists_the_callers_reservations() {
    let host = create_submit_host();
    assert_eq!(
        host.run_as_alice("status").assert_success(),
        "JOB  NODE  STATE                                     LEFT  CONNECT\n\
         7    n1    ready                                     1d    ssh n1\n\
         8    -     pending (Resources)                       1h    -\n\
         10   n2    starting (the node does not take logins)  0s    -\n"
    );
    assert!(host.take_calls("squeue")[0].contains(" --user 1000 --name nrao-reservation "));
}

#[test]
fn hostile_comment_and_reason_stay_text() {
    let host = create_submit_host();
    host.set_output("squeue", "7|PENDING||1:00|1:00|0:00|\x1b[2J$(id)|9|RUNNING|n2|`id`\n");
    let stdout = host.run_as_alice("status").assert_success();
    assert_eq!(
        stdout.lines().skip(1).collect::<Vec<_>>(),
        ["7    -     pending (?[2J$(id))  1m    -"]
    );
    assert_eq!(host.run_as_alice("status --json").parse_json()[0]["reason"], "\x1b[2J$(id)");
}

#[test]
fn output_filter_variables_do_not_reach_squeue() {
    let host = create_submit_host();
    host.set_program("squeue", "[ -z \"$SQUEUE_STATES\" ]");
    let command_line =
        [vec!["SQUEUE_STATES=PD"], host.build_command_line("status --json")].concat();
    assert_eq!(host.run_program(&[], &command_line).parse_json(), json!([]));
}

#[test]
fn release_cancels_only_a_reservation() {
    let host = create_submit_host();
    host.run_as_alice("release").assert_fails_with(1, "so name one: 7, 8, 10");
    host.run_as_alice("release 99").assert_fails_with(1, "99 is not a reservation of yours");
    let result = host.run_as_alice("release 8 --json").parse_json();
    assert_eq!(result, json!({ "scheduler": "slurm", "job": "8" }));
    assert_eq!(host.take_calls("scancel"), ["scancel 8"]);
}

#[test]
fn extend_stays_within_the_site_limit() {
    let host = create_submit_host();
    host.write(CONFIG, "longest_time = '3d'\n");
    host.set_output("squeue", "UNLIMITED\n");
    host.run_as_alice("extend 7 1h").assert_fails_with(1, "has ended, or has no limit");
    host.set_output("squeue", "2-00:00:00\n");
    host.run_as_alice("extend 7 25h").assert_fails_with(1, "1h over this site's limit of 3d");
    let result = host.run_as_alice("extend 7 1d --json").parse_json();
    assert_eq!(result, json!({ "scheduler": "slurm", "job": "7", "added_seconds": 86400 }));
    assert_eq!(host.take_calls("scontrol"), ["scontrol update JobId=7 TimeLimit=+1440"]);

    host.set_program("scontrol", "echo Access/permission denied >&2; false");
    host.run_as_alice("extend 7 1h").assert_fails_with(1, "run:\n\n    scontrol update JobId=7");
}

#[test]
fn free_shows_the_default_partition() {
    let nodes = create_submit_host().run_as_alice("free --json").parse_json();
    assert_eq!(
        nodes,
        json!([
            { "name": "n1", "state": "mix", "sockets": 2, "shapes": ["half"],
              "total": { "cpus": 8, "memory_mb": 8500, "gpus": 3 },
              "free": { "cpus": 6, "memory_mb": 7500, "gpus": 2 } },
            { "name": "n2", "state": "drng", "sockets": 2, "shapes": [],
              "total": { "cpus": 16, "memory_mb": 32768, "gpus": 0 },
              "free": { "cpus": 0, "memory_mb": 0, "gpus": 0 } },
        ])
    );
}

#[test]
fn scheduler_is_chosen_by_option_then_config_then_path() {
    Sandbox::new().run_as_alice("status").assert_fails_with(1, "neither sbatch nor condor_submit");
    let host = create_submit_host();
    host.set_output("condor_submit", "");
    host.run_as_alice("status").assert_fails_with(1, "both schedulers are installed");
    host.write(CONFIG, "scheduler = 'htcondor'\n");
    host.run_as_alice("status").assert_fails_with(1, "cannot run condor_q");
    host.run_as_alice("status --scheduler slurm").assert_success();
}

#[test]
fn misspelled_config_key_gets_a_suggestion() {
    let host = create_submit_host();
    host.write(CONFIG, "longest_tme = '3d'\n");
    host.run_as_alice("reserve").assert_fails_with(1, "longest_time");
}
