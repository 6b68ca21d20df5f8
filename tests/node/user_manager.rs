//! The user manager gives no way out of a job's limits, and is cleaned up after the last job.

use std::collections::BTreeSet;

use lab::{BackgroundProcess, JobRequest, Node, helper};

use crate::context::{ConfinementReport, REPORT_SCRIPT, TestContext};
use crate::gpu_revocation::{format_gpu_service, format_open_gpu_query};
use crate::{Scenario, scenarios};

pub const SCOPES: &[Scenario] = scenarios![scopes_are_migrated_and_manager_limits_follow_the_jobs];

pub const MANAGER: &[Scenario] = scenarios![
    manager_memory_is_limited_and_cleanup_is_complete,
    daemon_restarts_and_reloads_change_no_cgroup,
];

/// Processes and user managers that are handled specially. Independent of the scheduler.
pub const EXCEPTIONS: &[Scenario] = scenarios![
    rootless_container_uses_the_jobs_memory,
    manager_keeps_running_with_an_unmanaged_session_or_linger,
    scope_below_an_unknown_daemon_is_not_migrated,
];

/// Independent of the scheduler.
pub const LIMIT_UPDATES: &[Scenario] = scenarios![
    manager_limits_follow_memory_use_and_new_devices,
    scopes_are_migrated_after_the_user_slice_is_recreated,
    running_service_loses_the_cpus_of_an_ended_unbound_job,
];

/// Needs cgroup v2.
pub const LARGE_SCOPE: &[Scenario] = scenarios![scope_of_a_thousand_processes_is_migrated];

pub const RUN_AS_SERVICE: &str = "systemd-run --user --quiet --wait --pipe --collect";

fn format_allocator(megabytes: u32) -> String {
    format!("perl -e 'select undef, undef, undef, 1; $x = 1; $x x= {megabytes} << 20'")
}

pub fn format_cpu_query(pid: &str) -> String {
    format!("grep -oP 'Cpus_allowed_list:\\s*\\K.*' /proc/{pid}/status")
}

/// Waits until the process with this command line has left `user.slice`, and returns its pid.
pub fn wait_for_migration(context: &TestContext, command: &str) -> String {
    let find = format!("pid=$(pgrep -u {} -xf '[^ ]*{command}')", context.user);
    context.wait_until(&format!("{find}; ! grep -q user.slice /proc/$pid/cgroup && echo $pid"))
}

/// Opens a logind session of type `tty` outside any job, as a login on a text console does.
pub fn open_console_session(context: &TestContext) -> BackgroundProcess {
    let console = format!(
        "systemd-run -q -P -p User={} -p PAMName=login -E XDG_SESSION_TYPE=tty \
         -E XDG_SESSION_CLASS=user sh -c 'printenv XDG_SESSION_ID; exec cat'",
        context.user
    );
    let (console, id) =
        BackgroundProcess::start(context.build_ssh_command("root", "").arg(console));
    assert_eq!(context.run_as_root(&format!("loginctl show-session -p Type {id}")), "Type=tty");
    console
}

fn scopes_are_migrated_and_manager_limits_follow_the_jobs(context: &TestContext) {
    let start_job = |name: &str| {
        let script = format!("{REPORT_SCRIPT} >~{}/{name}", context.user);
        let job = context.start_job_with(&JobRequest {
            gpus: 1,
            script: &script,
            ..JobRequest::default()
        });
        (
            job,
            ConfinementReport::parse(
                &context.run_as_root(&format!("cat ~{}/{name}", context.user)),
            ),
        )
    };
    let assert_service_limits = |cpus: &str, gpus: &str| {
        let service = ConfinementReport::parse(
            &context.run_ssh(&format!("{RUN_AS_SERVICE} {REPORT_SCRIPT}")).assert_success(),
        );
        assert!(service.get("cgroups").contains(&format!("user@{}.service", context.uid)));
        assert_eq!((service.get("cpus"), service.get("gpus")), (cpus, gpus));
    };
    let (first, first_report) = start_job("first");
    assert_service_limits(first_report.get("cpus"), first_report.get("gpus"));
    // Not in /tmp, which may be private to the job.
    context.run_ssh("TMUX_TMPDIR=$XDG_RUNTIME_DIR tmux new-session -d").assert_success();

    let (second, second_report) = start_job("second");
    assert_ne!(first_report.get("cpus"), second_report.get("cpus"));
    assert_service_limits("0-1", "/dev/nvidia0 /dev/nvidia1");

    // From the second job: a pane of the first job's tmux, a scope, and a service's scope.
    context
        .run_ssh(
            "export TMUX_TMPDIR=$XDG_RUNTIME_DIR
         tmux new-window 'systemd-run --user --scope sleep 1001'
         systemd-run --user --scope sleep 1002 &>/dev/null &
         systemd-run --user -E $(env | grep -E '^(SLURM_JOB_ID|_CONDOR_SCRATCH_DIR)=') systemd-run --user --scope sleep 1003
         tmux send-keys -t :0 'echo $$ >pane' Enter; sleep 2",
        )
        .assert_success();
    for (job, command) in [(&first, "sleep 1001"), (&second, "sleep 1002"), (&second, "sleep 1003")]
    {
        context.assert_process_in_job(job, &wait_for_migration(context, command));
    }
    let pane = context.wait_until(&format!("grep . ~{}/pane", context.user));
    context.assert_process_in_job(&first, &pane);
    if context.scheduler.name() == "Slurm" {
        context.scheduler.assert_accounted(context, &first, &pane);
    }

    let [revoked_gpu, remaining_gpu] =
        [&first_report, &second_report].map(|report| report.get("gpus"));
    context
        .run_ssh(&format!(
            "{}; {}",
            format_gpu_service(revoked_gpu),
            format_gpu_service(remaining_gpu)
        ))
        .assert_success();
    context.wait_until(&format!(
        "{}; {}",
        format_open_gpu_query(revoked_gpu),
        format_open_gpu_query(remaining_gpu)
    ));

    context.cancel_job(&first);
    context.wait_until(&format!(
        "! {} && {}",
        format_open_gpu_query(revoked_gpu),
        format_open_gpu_query(remaining_gpu)
    ));
    context.wait_until(&format!("test ! -e /proc/{pane} && ! pgrep -f '[s]leep 1001'"));
    context.wait_until(&format!(
        "systemctl show --value -p CPUQuotaPerSecUSec user@{} | grep -x 1s",
        context.uid
    ));
    assert_service_limits(second_report.get("cpus"), second_report.get("gpus"));
    wait_for_migration(context, "sleep 1002");
}

fn manager_memory_is_limited_and_cleanup_is_complete(context: &TestContext) {
    let TestContext { uid, runtime_dir, .. } = context;
    let job = context.start_job();
    // With OOMPolicy=continue the shell survives, and reports the allocator's SIGKILL.
    let overrun = Node::quote_shell(&format!("{}; echo $?", format_allocator(220)));
    let service = format!("{RUN_AS_SERVICE} -p OOMPolicy=continue sh -c {overrun}");
    assert_eq!(context.run_ssh(&service.replace('$', "$$")).assert_success(), "137");
    context
        .run_ssh(&format!("{RUN_AS_SERVICE} {}", format_allocator(20).replace('$', "$$")))
        .assert_success();
    assert_eq!(
        context.run_as_root(&format!("systemctl show --value -p MemoryMax user@{uid}")),
        (75 << 20).to_string()
    );
    context
        .run_ssh(&format!(
            "echo {} >allocator.sh; systemd-run --user --scope sh allocator.sh",
            Node::quote_shell(&format_allocator(220))
        ))
        .assert_success();
    // Without the name logind fails before it asks polkit, as the login is in no session scope.
    // The text of polkit's denial depends on systemd's version.
    let denials = "Could not enable linger: (Access denied|Interactive authentication required)";
    context
        .run_ssh(&format!("loginctl enable-linger $USER 2>&1 | grep -E '{denials}'"))
        .assert_success();
    context.run_as_root(&format!("test ! -e /var/lib/systemd/linger/{}", context.user));

    context
        .run_ssh(
            "mkdir $XDG_RUNTIME_DIR/gvfs
         systemd-run --user bindfs -f --no-allow-other ~ $XDG_RUNTIME_DIR/gvfs
         systemd-run --user sh -c 'trap \"\" TERM; exec sleep 4242'",
        )
        .assert_success();
    context.wait_until(&format!("grep {runtime_dir}/gvfs /proc/mounts; pgrep -xf 'sleep 4242'"));
    context.cancel_job(&job);
    context.wait_until("! pgrep -xf 'sleep 4242'");

    // logind may still consider the stopped user manager to be running.
    let next = context.start_job();
    context
        .run_ssh(&format!(
            "for try in $(seq 30); do {RUN_AS_SERVICE} true && exit; sleep 1; done; false"
        ))
        .assert_success();
    context.cancel_job(&next);
    context.wait_for_cleanup();
    context.wait_until(&format!(
        "! {{ grep {runtime_dir} /proc/mounts
              find /sys/fs/cgroup /run/systemd/system.control /run/nrao-job -name '*[-@]{uid}*' -o -name '{uid}.*'
              systemctl list-units --all --no-legend '*[-@]{uid}.*'; }} | grep ."
    ));
    context.run_as_root(&format!("test -e ~{}/allocator.sh", context.user));
}

fn manager_limits_follow_memory_use_and_new_devices(context: &TestContext) {
    let format_property_query =
        |property| format!("systemctl show --value -p {property} user@{}", context.uid);
    context.start_job_with(&JobRequest { gpus: 1, ..JobRequest::default() });
    let second = context.start_job();
    let allocator = "perl -e '$$x = 1; $$x x= 90 << 20; open F, q(>full); sleep 999'";
    context.run_ssh(&format!("systemd-run --user --unit big {allocator}")).assert_success();
    context.wait_until(&format!("ls ~{}/full", context.user));
    context.cancel_job(&second);
    let limit = context.wait_until(&format!(
        "{} | grep -vx {}",
        format_property_query("MemoryMax"),
        150 << 20
    ));
    assert!(limit.parse::<u64>().expect("bytes") > 90 << 20, "{limit}");
    context.run_ssh("systemctl --user stop big").assert_success();
    context.wait_until(&format!("{} | grep -x {}", format_property_query("MemoryMax"), 75 << 20));

    context.run_with_undo("mknod -m 666 /dev/late c 195 77", "rm /dev/late");
    context.wait_until(&format!("{} | grep 195:77", format_property_query("DeviceAllow")));
}

fn scopes_are_migrated_after_the_user_slice_is_recreated(context: &TestContext) {
    let uid = &context.uid;
    let job = context.start_job();
    context.assert_login_in_job(&job);
    context.run_as_root(&format!(
        "sleep 5; systemctl stop 'nrao-job-hold-*-{uid}.service' user@{uid} user-{uid}.slice
         test -z \"$(find /sys/fs/cgroup -name user@{uid}.service)\""
    ));
    context.wait_until(&format!("systemctl is-active user@{uid}"));
    context.run_ssh("systemd-run --user --scope sleep 1002 &>/dev/null & sleep 2").assert_success();
    context.assert_process_in_job(&job, &wait_for_migration(context, "sleep 1002"));
}

fn daemon_restarts_and_reloads_change_no_cgroup(context: &TestContext) {
    let TestContext { uid, runtime_dir, .. } = context;
    let job = context.start_job_with(&JobRequest { gpus: 1, ..JobRequest::default() });
    let (mut login, pid) = context.open_login();
    let read_service_limits = || {
        let service = ConfinementReport::parse(
            &context.run_ssh(&format!("{RUN_AS_SERVICE} {REPORT_SCRIPT}")).assert_success(),
        );
        ["cpus", "gpus"].map(|field| service.get(field).to_owned())
    };
    let before = (
        context.run_as_root(&format!("cat /proc/{pid}/cgroup; touch {runtime_dir}/marker")),
        read_service_limits(),
    );

    // A restart of HTCondor would end its jobs.
    context.run_as_root(&format!(
        "systemctl daemon-reload
         systemctl daemon-reexec
         systemd-run --wait -p MemoryMax=1G -p CPUQuota=50% -p DevicePolicy=closed -p IOWeight=50 true
         systemctl set-property --runtime user-{uid}.slice MemoryMax=2G CPUWeight=50 DeviceAllow='char-* rwm'
         systemctl restart systemd-logind
         systemctl restart dbus
         systemctl restart systemd-logind slurmd
         systemctl try-reload-or-restart condor 2>/dev/null || true
         sleep 15; ls {runtime_dir}/marker"
    ));
    assert!(login.is_running());
    assert_eq!(
        (context.run_as_root(&format!("cat /proc/{pid}/cgroup")), read_service_limits()),
        before
    );
    context.assert_login_in_job(&job);
}

fn rootless_container_uses_the_jobs_memory(context: &TestContext) {
    let job = context.start_job_with(&JobRequest { memory_mb: 600, ..JobRequest::default() });
    // The container must not go to the newest job.
    let newer = context.start_job();
    context.try_as_user(&context.user, &format!("nrao-job use {}", job.id)).assert_success();
    let workload =
        "sleep 1; dd if=/dev/zero of=/dev/null bs=300M count=1 && touch /done; exec sleep 5151";
    context.run_ssh(&format!(
        "set -e; mkdir -p root/bin; cp /bin/busybox root/bin; root/bin/busybox --install root/bin
         podman --storage-driver vfs run -d --name box --network none --rootfs ~/root /bin/sh -c '{workload}'"
    ))
    .assert_success();
    context.wait_until(&format!("ls ~{}/root/done", context.user));
    context.assert_process_in_job(&job, &wait_for_migration(context, "sleep 5151"));
    let podman = "podman --storage-driver vfs";
    assert_eq!(
        context.run_ssh(&format!("{podman} exec box /bin/ls /done")).assert_success(),
        "/done"
    );
    context.run_ssh(&format!("{podman} rm --force --time 0 box")).assert_success();
    context.wait_until("! pgrep -xf 'sleep 5151'");
    context.cancel_job(&newer);
    context.cancel_job(&job);
    context.wait_for_cleanup();
}

fn manager_keeps_running_with_an_unmanaged_session_or_linger(context: &TestContext) {
    let lingering_user = context.add_user();
    context.run_with_undo(
        &format!("loginctl enable-linger {lingering_user}"),
        &format!("loginctl disable-linger {lingering_user}"),
    );
    let mut console = open_console_session(context);

    let jobs = [
        context.start_job(),
        context.scheduler.start_job(context, &lingering_user, &JobRequest::default()),
    ];
    for job in &jobs {
        context
            .run_ssh_as(&job.user, "systemd-run --user systemd-run --user --scope sleep 4343")
            .assert_success();
    }
    let both_run = "[ $(pgrep -cxf '[^ ]*sleep 4343') = 2 ]";
    context.wait_until(both_run);
    jobs.iter().for_each(|job| context.cancel_job(job));
    for job in &jobs {
        let unit = format!("user@$(id -u {})", job.user);
        context
            .wait_until(&format!("systemctl show --value -p MemoryMax {unit} | grep -x infinity"));
        context.run_as_root(&format!("systemctl is-active {unit}"));
    }
    context.run_as_root(&format!("{both_run}; ls /var/lib/systemd/linger/{lingering_user}"));
    assert!(console.is_running());
}

fn running_service_loses_the_cpus_of_an_ended_unbound_job(context: &TestContext) {
    let bind_cores = |value: &str| {
        format!(
            "sed -i '/^ConstrainCores/s/=.*/={value}/' /etc/slurm/cgroup.conf; systemctl restart slurmd"
        )
    };
    context.run_with_undo(&bind_cores("no"), &bind_cores("yes"));
    let unbound = context.start_job();
    context.run_as_root(&bind_cores("yes"));
    let bound = context.start_job();
    context.run_ssh("systemd-run --user sleep 1005").assert_success();
    let service = context.wait_until("sleep 3; pgrep -xf '[^ ]*sleep 1005'");
    assert_eq!(context.run_as_root(&format_cpu_query(&service)), "0-1");

    context.cancel_job(&unbound);
    let own_cpu = context.run_as_root(&format_cpu_query(&bound.task_pid));
    assert_ne!(own_cpu, "0-1");
    context.wait_until(&format!("{} | grep -x {own_cpu}", format_cpu_query(&service)));
}

fn scope_below_an_unknown_daemon_is_not_migrated(context: &TestContext) {
    let TestContext { uid, runtime_dir, .. } = context;
    context.assert_login_in_job(&context.start_job());
    // Simulates the root daemon of a job that the helper has not scanned yet.
    let scope = format!("setpriv --reuid {uid} systemd-run --user --scope sleep 1010");
    context.run_as_root(&format!(
        "systemd-run -E XDG_RUNTIME_DIR={runtime_dir} sh -c '{scope}; exit'"
    ));
    let is_in_manager = format!("grep user@{uid} /proc/$(pgrep -xf '[^ ]*sleep 1010')/cgroup");
    context.wait_until(&is_in_manager);
    context.run_ssh("systemd-run --user systemd-run --user --scope sleep 1011").assert_success();
    wait_for_migration(context, "sleep 1011");
    context.run_as_root(&format!("sleep 2; {is_in_manager}"));
}

fn scope_of_a_thousand_processes_is_migrated(context: &TestContext) {
    let job = context.start_job_with(&JobRequest { memory_mb: 4000, ..JobRequest::default() });
    context.schedule_helper_resume();
    let scope = helper::pause_and_fill_scope(context, &context.user, 1000);
    context.resume_helper();
    context.wait_until(&format!("! {}", helper::format_populated_check(&scope)));

    let cgroups = context.run_as_root("cat $(pgrep -x sleeper | sed 's|.*|/proc/&/cgroup|')");
    assert_eq!(cgroups.lines().count(), 1000);
    let distinct_cgroups: BTreeSet<_> = cgroups.lines().collect();
    distinct_cgroups.iter().for_each(|cgroup| context.assert_in_job(&job, cgroup));
    let fields = format!("job=slurm:{} reason=left-job processes=[0-9]+ from=", job.id);
    context.wait_for_action("migrate", &fields);
    context.cancel_job(&job);
    context.wait_for_cleanup();
}
