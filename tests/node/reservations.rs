//! `nrao-job reserve` and related commands, under every scheduler. The node is its own submit host.

use std::net::TcpStream;

use lab::helper::HELPER_PID;
use lab::{
    BackgroundProcess, CommandResult, Job, get_repository_root, htcondor, run_command, slurm,
};
use serde_json::{Value, json};

use crate::context::TestContext;
use crate::job_environment::configure_namespace_plugin;
use crate::{Scenario, scenarios};

pub const ALL: &[Scenario] = scenarios![
    reservation_is_created_listed_preferred_extended_and_released,
    vnc_starts_a_desktop_that_only_its_owner_can_access,
];
pub const SLURM: &[Scenario] = scenarios![
    desktop_is_idle_until_it_gets_input,
    reserve_wait_reports_a_node_that_powers_up,
    whole_node_and_socket_can_be_reserved,
    desktops_with_private_tmp_get_distinct_displays,
    reserve_waits_until_the_helper_has_the_job,
];
pub const HTCONDOR: &[Scenario] = scenarios![
    time_limits_are_enforced_and_an_evicted_reservation_is_removed,
    reserve_waits_until_the_helper_has_the_job,
    whole_node_and_socket_can_be_reserved,
];

fn is_slurm(context: &TestContext) -> bool {
    context.scheduler.name() == "Slurm"
}

fn try_cli(context: &TestContext, arguments: &str) -> CommandResult {
    context.try_as_user(
        &context.user,
        &format!("nrao-job {arguments} --scheduler {}", context.scheduler.name()),
    )
}

#[track_caller]
fn run_cli_json(context: &TestContext, arguments: &str) -> Value {
    serde_json::from_str(&try_cli(context, &format!("{arguments} --json")).assert_success())
        .expect("JSON")
}

fn get_string(value: &Value) -> String {
    value.as_str().expect("a string").into()
}

fn reserve_and_wait(context: &TestContext, options: &str) -> Job {
    let id = get_string(&run_cli_json(context, &format!("reserve --wait {options}"))["job"]);
    let task_pid = context.run_as_root(&format!("pgrep -nu {} -f '^nrao-job keep'", context.user));
    Job { id, user: context.user.clone(), task_pid }
}

fn reservation_is_created_listed_preferred_extended_and_released(context: &TestContext) {
    let TestContext { user, uid, .. } = context;
    context.write_config(
        "longest_time = '3d'\nshapes.half = { node = 0.5 }\nshapes.all = { node = 1 }",
    );
    context.try_as_user(user, "nrao-job status").assert_fails_with("both schedulers are installed");
    for (options, expected) in [
        ("--time 4d", "1d over this site's limit of 3d"),
        ("--time 14", "is ambiguous"),
        ("--shape nonesuch", "only: all, half"),
        ("--node 'a\";b'", "may have only letters"),
        ("--mail '$(id)'", "may have only letters"),
    ] {
        try_cli(context, &format!("reserve {options}")).assert_fails_with(expected);
    }
    if is_slurm(context) {
        try_cli(context, "reserve --mem 9T")
            .assert_fails_with("Memory specification can not be satisfied");
    } else {
        let unmatchable = try_cli(context, "reserve --node nonesuch");
        assert!(unmatchable.stderr.contains("may never start"), "{unmatchable:#?}");
        run_cli_json(context, "release");
    }
    let has_free_shapes = |shapes: Value| run_cli_json(context, "free")[0]["shapes"] == shapes;
    assert!(has_free_shapes(json!(["all", "half"])));

    let half = reserve_and_wait(context, "--shape Half --time 1d --node node");
    context.wait_until(&format!("systemctl is-active user@{uid}"));
    let memory = if is_slurm(context) { 16000 } else { 3968 };
    assert!(
        context
            .run_interactive_shell("true")
            .contains(&format!(": 1 CPU, {memory} MB of memory, 1 GPU."))
    );
    context.wait_until(&format!("grep -x '    ssh node' /var/mail/{user}"));
    context.wait_until(&format!(
        "nrao-job free --scheduler {} | grep -E '^node .* 1 of 2 .* half$'",
        context.scheduler.name()
    ));

    let batch = context.start_job();
    context.assert_login_in_job(&half);
    try_cli(context, &format!("release {}", batch.id))
        .assert_fails_with("is not a reservation of yours");
    context.cancel_job(&batch);

    let extend = format!("extend {} 1d", half.id);
    if is_slurm(context) {
        try_cli(context, &extend)
            .assert_fails_with(&format!("scontrol update JobId={} TimeLimit=+1440", half.id));
        context.run_as_root(&format!(
            "nrao-job {extend} --scheduler slurm; scontrol show job {} | grep Requeue=0",
            half.id
        ));
    } else {
        try_cli(context, &extend).assert_success();
        try_cli(context, &format!("extend {} 2d", half.id))
            .assert_fails_with("over this site's limit");
    }
    let status = &run_cli_json(context, "status")[0];
    assert_eq!(
        [&status["job"], &status["state"], &status["connect"]].map(get_string),
        [&half.id, "ready", "ssh node"]
    );
    assert!((172_000..=172_800).contains(&status["seconds_left"].as_u64().expect("seconds")));

    let second = reserve_and_wait(context, "--cpus 1 --mem 300mb --no-mail");
    try_cli(context, "release").assert_fails_with(&format!("name one: {}, {}", half.id, second.id));
    try_cli(context, &format!("release {}", half.id)).assert_success();
    try_cli(context, "release").assert_success();
    assert_eq!(run_cli_json(context, "status"), json!([]));
    context.wait_for_cleanup();
    assert_eq!(context.run_as_root(&format!("grep -c ^Subject /var/mail/{user}")), "1");
}

/// Captures a frame through the printed tunnel, with a free port instead of the printed one.
fn capture_frame(
    context: &TestContext,
    desktop: &Value,
    user: &str,
    password: &str,
) -> CommandResult {
    let (printed, port) = (get_string(&desktop["tunnel"]), lab::find_free_port());
    let ["ssh", "-N", "-o", _, "-L", forward, _] = printed.split(' ').collect::<Vec<_>>()[..]
    else {
        panic!("{printed}")
    };
    let socket = forward.splitn(3, ':').nth(2).expect("a socket");
    let options =
        format!("-N -L 127.0.0.1:{port}:{socket} -o PermitLocalCommand=yes -o LocalCommand=pwd");
    let (_tunnel, _) = BackgroundProcess::start(&mut context.build_ssh_command(user, &options));
    assert!(TcpStream::connect(("127.0.0.1", port)).is_ok());

    context.run_as_root(&format!("echo {password} | tigervncpasswd -f >/run/vnc-password"));
    run_command(context.build_host_command("scp").args([
        "-F",
        "ssh_config",
        "-q",
        "root@node:/run/vnc-password",
        ".",
    ]))
    .assert_success();
    let mut client = context.build_host_command("vncsnapshot");
    client.args([
        "-passwd",
        "vnc-password",
        "-encodings",
        "raw",
        &format!("127.0.0.1::{port}"),
        "frame.jpg",
    ]);
    run_command(&mut client)
}

fn vnc_starts_a_desktop_that_only_its_owner_can_access(context: &TestContext) {
    let user = &context.user;
    context.create_ssh_key();
    context.write_config("desktop_command = ['xfce4-terminal', '--disable-server']");
    context.run_as_root(&format!("rm ~{user}/.vnc/passwd"));
    let first = run_cli_json(context, "vnc --mem 400M --no-mail");
    let (id, password) = (get_string(&first["job"]), get_string(&first["password"]));
    assert_eq!(run_cli_json(context, "vnc"), first);
    let from_node: Value =
        serde_json::from_str(&context.run_ssh("nrao-job vnc --json").assert_success())
            .expect("JSON");
    assert_eq!(from_node, first);

    capture_frame(context, &first, user, &password).assert_success();
    capture_frame(context, &first, user, "wrong-one").assert_fails_with("authentication failed");
    let other = context.scheduler.start_job(context, "alice", &Default::default());
    // sshd cannot connect to the socket as alice, so ssh closes the forwarded connection.
    capture_frame(context, &first, "alice", &password).assert_fails_with("EndOfStream");
    let socket = get_string(&first["socket"]);
    context.try_as_user("alice", &format!("stat {socket}")).assert_fails_with("Permission denied");
    context
        .run_ssh_as("alice", &format!("xdpyinfo -display :{}", first["display"]))
        .assert_fails_with("unable to open");
    let listeners = context.run_as_root("ss -Hltnp");
    assert!(listeners.contains("sshd") && !listeners.contains("vnc"), "{listeners}");
    context.cancel_job(&other);

    let second = run_cli_json(context, "vnc --mem 400M --no-mail");
    assert_ne!(second["display"], first["display"]);
    try_cli(context, "vnc").assert_fails_with("several reservations");
    run_cli_json(context, &format!("vnc --stop {id}"));
    let assert_desktops = |displays: &Value| {
        let listed: Value =
            serde_json::from_str(&context.run_as_root("nrao-job list --json")).expect("JSON");
        let entry = listed.as_array().expect("jobs").iter().find(|job| job["job"] == id.as_str());
        assert_eq!(&entry.expect("the first job")["desktops"], displays);
    };
    assert_desktops(&json!([]));
    // Logins go to the newer reservation until this pins the older.
    assert_desktops(&json!([run_cli_json(context, &format!("vnc {id}"))["display"]]));
}

fn whole_node_and_socket_can_be_reserved(context: &TestContext) {
    context.write_config("shapes.all = { node = 1 }\nshapes.socket = { sockets = 1, gpus = 0 }");
    if !is_slurm(context) {
        htcondor::configure(context, "Sockets = 2\nSTARTD_ATTRS = $(STARTD_ATTRS) Sockets");
        context.wait_until("condor_status -af Sockets | grep -x 2");
    }
    for (shape, cpus, gpus) in [("socket", "1 CPU", "0 GPUs"), ("all", "2 CPUs", "2 GPUs")] {
        reserve_and_wait(context, &format!("--shape {shape} --no-mail"));
        let banner = context.run_interactive_shell("true");
        assert!(banner.contains(cpus) && banner.contains(gpus), "{banner}");
        run_cli_json(context, "release");
    }
}

fn desktops_with_private_tmp_get_distinct_displays(context: &TestContext) {
    configure_namespace_plugin(context, "JobContainerType=job_container/tmpfs", false);
    context.write_config(
        "desktop_command = ['sh', '-c', 'sleep 10; until [ -e ~/done ]; do sleep 1; done']",
    );
    let users = [context.user.clone(), context.add_user()];
    let displays = users.each_ref().map(|user| {
        context.scheduler.start_job(context, user, &Default::default());
        let desktop = context
            .run_ssh_as(user, "! ls /tmp/.X*-lock >&2 && nrao-job vnc --json")
            .assert_success();
        serde_json::from_str::<Value>(&desktop).expect("JSON")["display"].clone()
    });
    assert_ne!(displays[0], displays[1]);

    // A desktop session that exits stops only its own VNC server.
    context.run_as_root(&format!("touch ~{}/done", users[0]));
    context.wait_until(&format!(
        "! pgrep -u {} Xtigervnc && pgrep -u {} Xtigervnc",
        users[0], users[1]
    ));

    context.write_config("desktop_command = ['nonesuch']");
    context.run_ssh("nrao-job vnc").assert_fails_with("nonesuch: not found");
    context.write_config("desktop_command = ['sh', '-c', 'sleep 99 &']");
    context.run_ssh("nrao-job vnc; sleep 2; pgrep -u $USER Xtigervnc").assert_success();
}

fn desktop_is_idle_until_it_gets_input(context: &TestContext) {
    let user = &context.user;
    context.upload_directory(
        &get_repository_root().join("packaging/examples").to_string_lossy(),
        "/opt/examples",
    );
    context.run_as_root(
        r#"printf '#!/bin/sh\necho "$@" >>/run/events; exec /opt/examples/on-idle.sh "$@"' >/opt/on-idle
           chmod +x /opt/on-idle; : >/run/events"#,
    );
    // An emulated CPU does a twentieth of the work of a real one.
    context.write_config("idle_after = '10s'\nidle_command = '/opt/on-idle'\nidle_cpu_percent = 5");
    let job = reserve_and_wait(context, "--mem 1G --no-mail");
    // The lab's partition is not the one that the example names.
    context.run_as_root(&format!(
        "/opt/examples/on-idle.sh awake slurm {id} {user} reservation
         [ $(squeue -h -j {id} -o %Q) != 4000000000 ]
         sed -i 's/^partition=.*/partition=main/' /opt/examples/on-idle.sh",
        id = job.id
    ));
    let display =
        context.run_ssh("nrao-job vnc --json | grep -oP '\"display\": \\K\\d+'").assert_success();
    let on_display = format!(
        "export DISPLAY=:{display} XAUTHORITY=$(ls {}/nrao-job/*/Xauthority)",
        context.runtime_dir
    );
    context.wait_until(&format!("{on_display}; wmctrl -l | grep xfce4-panel"));
    let format_last_event_check = |event: &str| {
        format!("tail -1 /run/events | grep -x '{event} slurm {} {user} reservation'", job.id)
    };
    context.wait_until(&format!(
        "{}; nrao-job list --json | grep -E 'idle_seconds.: [1-9][0-9]'",
        format_last_event_check("idle")
    ));
    context.wait_until(&format!("grep 'is idle' /var/mail/{user}"));
    context.run_as_root(&format!("scontrol show job {} | grep -w Priority=1", job.id));
    let events = context.run_as_root(&format!("kill -KILL {HELPER_PID}; cat /run/events"));
    assert_eq!(context.run_as_root("sleep 12; cat /run/events"), events);

    let menu = "xdotool mousemove 700 400 click 3 sleep 0.3 key Down Down Down Escape";
    context
        .wait_until(&format!("{on_display}; {menu}; {menu}; {}", format_last_event_check("awake")));
    context.run_as_root(&format!("kill -0 {}", job.task_pid));
}

fn reserve_waits_until_the_helper_has_the_job(context: &TestContext) {
    context.stop_helper();
    let (scheduler, progress) = (context.scheduler.name(), format!("~{}/progress", context.user));
    let reserve = format!("nrao-job reserve --scheduler {scheduler} --wait --no-mail &>progress &");
    context.try_as_user(&context.user, &reserve).assert_success();
    context.wait_until(&format!("grep 'does not take logins' {progress}"));
    context.run_as_root("systemctl start nrao-session-helper");
    context.wait_until(&format!("grep 'is ready' {progress}"));
    context.run_ssh("nrao-job list | grep running,reservation").assert_success();
}

fn reserve_wait_reports_a_node_that_powers_up(context: &TestContext) {
    let power_saving = "SuspendProgram=/bin/true\nResumeProgram=/bin/true\nSuspendTime=99999\nSuspendTimeout=1\n\
                  SlurmctldParameters=power_save_interval=1";
    slurm::configure(context, power_saving);
    context.run_with_undo(
        "scontrol update nodename=node state=power_down; systemctl stop slurmd",
        "systemctl restart slurmd; scontrol update nodename=node state=power_up",
    );
    context.wait_until("sinfo -h -o %t | grep -xF 'idle~'");
    context
        .try_as_user(
            &context.user,
            "nrao-job reserve --scheduler slurm --wait --no-mail &>progress &",
        )
        .assert_success();
    let progress = format!("~{}/progress", context.user);
    context.wait_until(&format!("grep 'starting (the node is powering up)' {progress}"));
    // With -b, slurmd says that the machine has just booted.
    context.run_with_undo(
        "systemd-run -u lab-slurmd -p Delegate=yes slurmd -D -b",
        "systemctl stop lab-slurmd",
    );
    context.wait_until(&format!("grep 'is ready: ssh node' {progress}"));
    context.run_ssh("true").assert_success();
    slurm::cancel_all(context);
}

fn time_limits_are_enforced_and_an_evicted_reservation_is_removed(context: &TestContext) {
    let example = include_str!("../../packaging/examples/50-nrao-longest-time.conf");
    let short_intervals = "NRAO_LONGEST_SECONDS = 35\nPERIODIC_EXPR_INTERVAL = 2";
    htcondor::configure(context, &format!("{example}{short_intervals}"));
    let short = get_string(&run_cli_json(context, "reserve --time 5s --mem 100M --no-mail")["job"]);
    let long = reserve_and_wait(context, "--time 1h --mem 100M --no-mail");
    context.upload_directory(
        &get_repository_root().join("packaging/examples").to_string_lossy(),
        "/opt/examples",
    );
    let on_idle =
        format!("/opt/examples/on-idle.sh idle htcondor {} {} reservation", long.id, long.user);
    assert_eq!(
        context.run_as_root(&format!("{on_idle} >&2; condor_q {} -af NraoIdle", long.id)),
        "true"
    );
    let edit_ad = |change: &str| {
        context.try_as_user(&context.user, &format!("condor_qedit {} {change}", long.id))
    };
    // condor_qedit reports this for the attribute or for the transaction, by version.
    let denied = edit_ad("NraoReservation false");
    let messages = ["Failed to set attribute", "No attributes were set"];
    let output = denied.stderr.clone() + &denied.stdout;
    assert!(messages.iter().any(|message| output.contains(message)), "{denied:#?}");
    assert_eq!(context.run_as_root(&format!("condor_q {} -af NraoReservation", long.id)), "true");
    edit_ad("NraoSeconds 99999").assert_success();
    context.wait_until(&format!(
        "condor_history -limit 1 {short} -af RemoveReason | grep NraoSeconds"
    ));
    context.wait_until(&format!(
        "! pgrep -u {} nrao-job && ! condor_q -all -af ClusterId | grep .",
        long.user
    ));
    context
        .wait_until(&format!("condor_history -limit 1 {} -af NumJobStarts | grep -x 1", long.id));
}
