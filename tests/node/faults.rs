//! Faults of the helper and of the node. None may give an unconfined shell or end a live job.

use std::thread;

use lab::helper::HELPER_PID;
use lab::{BackgroundProcess, DEBIAN_11, JobRequest, slurm};

use crate::context::{CONFIG_PATH, SSHD_STACK, TestContext};
use crate::{Scenario, scenarios};

pub const HELPER: &[Scenario] = scenarios![
    helper_can_be_killed_upgraded_and_stopped_at_any_time,
    invalid_requests_and_floods_block_no_login,
];

pub const NODE: &[Scenario] = scenarios![
    failed_scan_and_stale_sockets_end_no_job,
    full_run_directory_refuses_first_logins_with_advice,
    manager_of_a_refused_session_is_stopped,
];

pub const WARM_UP: &[Scenario] = scenarios![cgroup_warm_up_ends_when_no_session_follows];

pub const SLOW: &[Scenario] = scenarios![
    hung_dbus_refuses_first_logins_and_hung_nss_none,
    logins_work_in_any_boot_order_and_on_a_read_only_root,
];

/// Needs bindfs.
pub const HUNG_MOUNT: &[Scenario] = scenarios![hung_mount_below_dev_blocks_no_login_or_cleanup];

const SHOW_CGROUPS: &str = "echo shell; cat /proc/self/cgroup";

fn assert_root_login(context: &TestContext) {
    context.run_ssh_as("root", "true").assert_success();
}

fn helper_can_be_killed_upgraded_and_stopped_at_any_time(context: &TestContext) {
    let job = context.start_job();
    let (mut login, pid) = context.open_login();
    context.run_as_root(&format!("touch {}/marker", context.runtime_dir));

    // A login then waits for the restarted helper, so only a kill can refuse it.
    context.write_config("timeout_seconds = 60");
    // Each SIGKILL is sent while a login is connected to the helper.
    let kill_loop = format!(
        "for delay in 0 0.005 0.01 0.02 0.04 0.08 0 0.01; do
             helper={HELPER_PID}
             until grep -q '03 .*login.sock' /proc/net/unix; do :; done
             sleep $delay; kill -KILL $helper || true; sleep 1
         done; touch /run/killed"
    );
    context.run_as_root(&format!(
        "rm -f /run/killed; timeout 300 bash -c {} &>/dev/null &",
        lab::Node::quote_shell(&kill_loop)
    ));
    while !context.try_as_root("test -e /run/killed || ! pgrep -f 'for dela[y]'").is_success() {
        let attempt = context.run_ssh(SHOW_CGROUPS);
        match attempt.stdout.strip_prefix("shell") {
            Some(cgroups) => context.assert_in_job(&job, cgroups),
            None => attempt.assert_fails_with("is not answering"),
        }
    }
    context.run_as_root("test -e /run/killed");

    context.install_package();
    context.assert_login_in_job(&job);
    context.assert_process_in_job(&job, &pid);
    context.run_as_root(&format!("ls {}/marker", context.runtime_dir));
    assert!(login.is_running());

    context.run_ssh("systemd-run --user sleep 4242").assert_success();
    context.stop_helper();
    context.cancel_job(&job);
    context.run_as_root("pgrep -f '[s]leep 4242'; systemctl start nrao-session-helper");
    context.wait_for_cleanup();
}

fn invalid_requests_and_floods_block_no_login(context: &TestContext) {
    let job = context.start_job();
    let flooding_user = context.add_user();
    let format_client = |perl_code: &str| {
        let open = "sub open_socket { IO::Socket::UNIX->new(q(/run/nrao-job/query.sock)) } $SIG{PIPE} = q(IGNORE);";
        format!("perl -MIO::Socket::UNIX -e '{open} {perl_code}'")
    };
    let send_bytes = |bytes: &str| {
        context
            .try_as_user(
                &flooding_user,
                &format_client(&format!("$s = open_socket; print $s {bytes}; print <$s>")),
            )
            .assert_success()
    };
    assert!(send_bytes("pack q(N/a*), q(not-json)").contains("bad-request"));
    assert!(send_bytes("pack q(N), 1 << 30").contains("over the limit of 4096"));
    let excess_connections = "@open = map open_socket, 1..20; $last = $open[-1]; print <$last>";
    assert!(
        context
            .try_as_user(&flooding_user, &format_client(excess_connections))
            .assert_success()
            .contains("too many requests")
    );

    context.run_with_undo("true", &format!("pkill -u {flooding_user}"));
    let flood = format_client(
        "for (1..100_000) { $open[$_ % 500] = open_socket; select undef, undef, undef, 0.002 }",
    );
    context
        .try_as_user(&flooding_user, &format!("timeout 60 {flood} &>/dev/null &"))
        .assert_success();
    let helper_pid = context.run_as_root(&format!("echo {HELPER_PID}"));
    (0..3).for_each(|_| context.assert_login_in_job(&job));
    let thread_count = context.run_as_root(&format!(
        "pgrep -u {flooding_user} perl >/dev/null; ls /proc/{helper_pid}/task | wc -l"
    ));
    assert!(thread_count.parse::<u32>().expect("a count") < 30, "{thread_count}");
}

fn cgroup_warm_up_ends_when_no_session_follows(context: &TestContext) {
    context.start_job();
    let user = &context.user;
    // Before Linux 6.0 a cgroup move waits for no grace period, which the helper's first move
    // detects.
    let move_count_test = if context.platform == DEBIAN_11 { "-eq 1" } else { "-gt 1" };
    // Another process's move can remove the first move's wait, so the check is retried.
    context.wait_until(&format!(
        "thread=$(dirname $(grep -l warm-up /proc/{HELPER_PID}/task/*/comm))
         writes() {{ grep -oP 'syscw: \\K.*' $thread/io; }}
         check() {{ pamtester sshd {user} acct_mgmt; sleep 1; }}
         check; sleep 5; before=$(writes)
         check; after=$(writes); [ $((after - before)) {move_count_test} ]
         # That login counts as being between its hooks, so the next is part of a burst.
         check; [ $(writes) = $after ]"
    ));
}

fn failed_scan_and_stale_sockets_end_no_job(context: &TestContext) {
    let job = context.start_job();
    let (mut login, _) = context.open_login();
    let stale = "/var/lib/slurm/slurmd/node_9998.4294967291";
    let listen = "IO::Socket::UNIX->new(Local => $ARGV[0], Listen => 1)";
    context.run_with_undo(
        &format!("perl -MIO::Socket::UNIX -e '{listen}' {stale}"),
        &format!("rm {stale}"),
    );
    context.assert_login_in_job(&job);
    context.run_ssh_as("alice", "true").assert_fails_with("no running job");

    context.write_config("slurm_conf = '/nonesuch/slurm.conf'");
    context.run_as_root("systemctl restart nrao-session-helper; sleep 8");
    context.run_ssh_as("alice", "true").assert_fails_with("could not be listed");
    assert_root_login(context);
    context.run_as_root(&format!(
        "kill -0 {}; systemctl is-active user@{1} nrao-job-hold-session-{1}",
        job.task_pid, context.uid
    ));
    assert!(login.is_running());
}

fn full_run_directory_refuses_first_logins_with_advice(context: &TestContext) {
    let job = context.start_job();
    context.assert_login_in_job(&job);
    let new_user_job =
        context.scheduler.start_job(context, &context.add_user(), &JobRequest::default());
    // Other processes write to /run concurrently, and fallocate(1) allocates all or nothing.
    let fill = "fallocate -l $(($(df -BM --output=avail /run | tr -dc 0-9) - 20))M /run/full
                cat /dev/zero >>/run/full || true";
    context.run_with_undo(fill, "rm -f /run/full");
    assert_root_login(context);
    context.assert_login_in_job(&job);
    context
        .run_ssh_as(&new_user_job.user, "true")
        .assert_fails_with("Try again, and tell an administrator");
    context.run_as_root("rm /run/full");
    context.assert_login_in_job(&new_user_job);
}

fn manager_of_a_refused_session_is_stopped(context: &TestContext) {
    let uid = &context.uid;
    // Simulates a client that stalls between the hooks until its job and the limits are gone.
    context
        .edit_file(SSHD_STACK, "sed -i '/^account.*nrao/c account optional pam_permit.so' $file");
    let mut ssh = context
        .build_ssh_command(&context.user, "-N -o PermitLocalCommand=yes -o LocalCommand=pwd");
    let (mut idle, _) = BackgroundProcess::start(&mut ssh);
    context.wait_until(&format!("journalctl -o cat -u user@{uid} | grep ^Stopped"));
    context.run_as_root(&format!("! systemctl is-active user@{uid}"));
    assert!(idle.is_running());
}

fn hung_dbus_refuses_first_logins_and_hung_nss_none(context: &TestContext) {
    let job = context.start_job();
    context.run_with_undo(
        "pkill -STOP -x -u messagebus dbus-daemon",
        "pkill -CONT -x -u messagebus dbus-daemon",
    );
    context.assert_refused("could not be confined");
    context.run_ssh_as("alice", "true").assert_fails_with("no running job");
    assert_root_login(context);
    context.run_as_root("pkill -CONT -x -u messagebus dbus-daemon");
    context.wait_until("timeout 5 loginctl");
    context.assert_login_in_job(&job);

    context.run_with_undo(
        "systemctl kill -s STOP systemd-logind",
        "systemctl kill -s CONT systemd-logind",
    );
    context.run_ssh_as("alice", "true").assert_fails_with("no running job");
    thread::scope(|scope| {
        scope.spawn(|| assert_root_login(context));
        context.assert_login_in_job(&job);
    });
    context.run_as_root("systemctl kill -s CONT systemd-logind");

    // In the helper's mount namespace only, every passwd lookup now blocks.
    let other = context.add_user();
    let hang = format!(
        "mkfifo /run/passwd; nsenter -m -t {HELPER_PID} mount --bind /run/passwd /etc/passwd"
    );
    context.run_with_undo(&hang, "systemctl kill -s KILL nrao-session-helper; rm /run/passwd");
    let other_job = context.scheduler.start_job(context, &other, &JobRequest::default());
    context.assert_login_in_job(&job);
    context.assert_login_in_job(&other_job);
    context.wait_until("journalctl -o cat -u nrao-session-helper | grep 'waiting for nss-lookup'");
    assert_root_login(context);
}

fn logins_work_in_any_boot_order_and_on_a_read_only_root(context: &TestContext) {
    // The helper starts first, before the spool directory exists, as on a diskless node.
    context.run_as_root("systemctl disable slurmd; rm -r /var/lib/slurm/slurmd");
    context.reboot();
    context.wait_until("test ! -e /run/nologin");
    context.assert_refused("no running job");
    context.run_as_root("systemctl enable --now slurmd");
    context.scheduler.assert_healthy(context);
    let job = context.start_job();
    context.wait_until(&format!("mountpoint {}", context.runtime_dir));
    context.assert_login_in_job(&job);

    // The helper starts last, by socket activation, on a read-only root file system.
    let job = context.scheduler.start_job(context, &context.add_user(), &JobRequest::default());
    // In an emulated guest, the helper's start alone can take the default timeout.
    context.write_config("timeout_seconds = 60");
    context.run_as_root(
        "systemctl stop nrao-session-helper.service; sync; echo u >/proc/sysrq-trigger",
    );
    context.wait_until("! touch /etc/written");
    context.assert_login_in_job(&job);
    assert_root_login(context);
    context.reboot();
    // The reboot has discarded the undo commands.
    context.wait_until(&format!("test ! -e /run/nologin && rm {CONFIG_PATH}"));
    slurm::cancel_all(context);
}

fn hung_mount_below_dev_blocks_no_login_or_cleanup(context: &TestContext) {
    context.run_with_undo(
        "mkdir /dev/hung; bindfs -o attr_timeout=0,entry_timeout=0 /srv /dev/hung
         ls /dev/hung; pkill -STOP -u root -x bindfs",
        "pkill -CONT -u root -x bindfs; umount -l /dev/hung; rmdir /dev/hung",
    );
    let stat = context.try_as_root("timeout 2 stat /dev/hung");
    assert_eq!(stat.exit_code, Some(124), "the mount must hang: {stat:#?}");
    context.run_as_root(&format!("grep /dev/hung /proc/{HELPER_PID}/mounts"));

    let job = context.start_job_with(&JobRequest { gpus: 1, ..JobRequest::default() });
    context.assert_login_in_job(&job);
    context.run_ssh("systemd-run --user sleep 4242").assert_success();
    context.cancel_job(&job);
    context.wait_for_cleanup();
}
