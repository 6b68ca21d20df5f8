//! What a login inherits from a Slurm job: private directories, displays and variables.

use lab::{JobRequest, slurm};

use crate::context::{ConfinementReport, REPORT_SCRIPT, TestContext};
use crate::slurm_only::allocate_job;
use crate::user_manager::wait_for_migration;
use crate::{Scenario, scenarios};

pub const ALL: &[Scenario] = scenarios![
    login_has_the_jobs_private_directories_and_later_node_mounts,
    forwarding_and_desktops_work_with_private_directories,
    private_tmp_is_inherited_without_open_tree_and_pidfd_open,
    gpu_variables_are_correct_with_and_without_confinement,
];

/// Needs Slurm 26.11 or later.
pub const NAMESPACES: &[Scenario] = scenarios![login_joins_the_jobs_namespaces_and_has_a_bus];

/// Configures Slurm with the namespace plugin of the slurm.conf line `plugin`.
pub fn configure_namespace_plugin(context: &TestContext, plugin: &str, shared: bool) {
    let files = format!(
        "printf 'AutoBasePath=true\\nBasePath=/var/jobs\\nShared={shared}\\nDirs=/tmp,/dev/shm,/srv\\n' >job_container.conf
         echo 'defaults: {{auto_base_path: true, base_path: /var/jobs, shared: {shared},
             dirs: \"/tmp,/dev/shm,/srv\", clone_ns_flags: [CLONE_NEWNS, CLONE_NEWPID]}}' >namespace.yaml"
    );
    context.run_with_undo(
        &format!("cd /etc/slurm; {files}"),
        "rm -f /etc/slurm/{job_container.conf,namespace.yaml}",
    );
    slurm::configure(context, &format!("PrologFlags=Contain,X11\n{plugin}\n# shared: {shared}"));
}

fn list_namespace_plugins() -> &'static [&'static str] {
    match slurm::get_custom_prefix() {
        Some(_) => &["NamespaceType=namespace/linux", "NamespaceType=namespace/tmpfs"],
        None => &["JobContainerType=job_container/tmpfs"],
    }
}

fn login_has_the_jobs_private_directories_and_later_node_mounts(context: &TestContext) {
    context.run_with_undo(
        "mkdir -p /opt/data; touch /opt/data/file; echo '* -fstype=bind :/opt/data' >/etc/auto.lab
         echo '/auto /etc/auto.lab' >/etc/auto.master; systemctl start autofs",
        "systemctl stop autofs",
    );
    let directories = "/tmp /dev/shm /srv";
    for (plugin, shared) in
        list_namespace_plugins().iter().flat_map(|plugin| [(plugin, false), (plugin, true)])
    {
        configure_namespace_plugin(context, plugin, shared);
        let script = format!("for directory in {directories}; do touch $directory/from-job; done");
        let job = context.start_job_with(&JobRequest { script: &script, ..JobRequest::default() });
        let login_script = format!(
            "set -e; for directory in {directories}; do mv $directory/from-job $directory/from-login; done
             touch $XDG_RUNTIME_DIR/marker; ls /auto/$SLURM_JOB_ID/file; stat -c '%U %a' /tmp
             for try in $(seq 30); do busctl --user list >/dev/null && exit; sleep 1; done; false"
        );
        assert!(context.run_ssh(&login_script).assert_success().ends_with("root 1777"));
        let root = format!("/proc/{}/root", job.task_pid);
        context.run_as_root(&format!(
            "ls {root}/{{tmp,dev/shm,srv}}/from-login; rm {}/marker",
            context.runtime_dir
        ));
        assert_eq!(context.run_as_root(&format!("find {directories} -name 'from-*'")), "");
        if shared {
            context.set_pam_options("join_container=false");
            context.run_ssh("test ! -e /tmp/from-login").assert_success();
            context.set_pam_options("");
        }
        let (_open, _) = context.open_login();
        slurm::cancel_all(context);
        context.wait_until(&format!("test ! -e /var/jobs/{}", job.id));
    }
}

fn login_joins_the_jobs_namespaces_and_has_a_bus(context: &TestContext) {
    let read_namespaces = "readlink /proc/self/ns/{ipc,pid,user}";
    let node_namespaces = context.run_as_root(read_namespaces);
    // In a user namespace, this setting needs a Slurm that was built with BPF tokens.
    context.edit_file("/etc/slurm/cgroup.conf", "sed -i /ConstrainDevices/d $file");
    configure_namespace_plugin(context, "NamespaceType=namespace/linux", false);
    context.run_as_root(
        "sed -i 's/CLONE_NEWPID/&, CLONE_NEWUSER, CLONE_NEWIPC/' /etc/slurm/namespace.yaml",
    );
    slurm::configure(context, "PrologFlags=Contain\nNamespaceType=namespace/linux");
    let script = format!("{read_namespaces} >/tmp/namespaces");
    let job = context.start_job_with(&JobRequest { script: &script, ..JobRequest::default() });

    let joined = context
        .run_ssh(&format!("{read_namespaces} | diff - /tmp/namespaces && {read_namespaces}"));
    let joined = joined.assert_success();
    assert!(joined.lines().all(|line| !node_namespaces.contains(line)), "{joined}");
    context.assert_login_in_job(&job);
    let script = "set -ex; pgrep -f 'task-.* infinity'; test -z \"$(pgrep -x slurmd)\"
                  touch $XDG_RUNTIME_DIR/marker; busctl --user list >/dev/null
                  systemctl --user is-active dbus; systemd-run --user -qP true; nrao-job list";
    context.run_ssh(script).assert_success();
    assert!(context.run_interactive_shell("tty").contains("/dev/pts/"));
    context.run_ssh("tmux new -d sleep 1010").assert_success();
    context.assert_process_in_job(&job, &wait_for_migration(context, "sleep 1010"));
    context.cancel_job(&job);
    context.wait_for_cleanup();
}

fn forwarding_and_desktops_work_with_private_directories(context: &TestContext) {
    let user = &context.user;
    configure_namespace_plugin(context, list_namespace_plugins()[0], false);
    context.create_ssh_key();
    context.schedule_display_cleanup();
    // The user's own X server, outside any job.
    let x_server = "xauth -q add :7 . $(mcookie); Xtigervnc :7 -auth .Xauthority -geometry 333x222 &>/dev/null &";
    context.try_as_user(user, x_server).assert_success();
    context.wait_until("test -e /tmp/.X11-unix/X7");
    let query_screen_size = "xdpyinfo | grep -o '[0-9]*x[0-9]* pixels'";

    let job = context.start_job();
    let forwarded = format!(
        "DISPLAY=:7 ssh-agent sh -c \"ssh-add -q; ssh -AY node \\\"ssh-add -l >/dev/null && {query_screen_size}\\\"\""
    );
    assert_eq!(context.try_as_user(user, &forwarded).assert_success(), "333x222 pixels");
    let mount_over_tmp = "mkdir fake; bindfs --no-allow-other fake /tmp";
    let overmounted_job = context.scheduler.start_job(
        context,
        &context.add_user(),
        &JobRequest { script: mount_over_tmp, ..JobRequest::default() },
    );
    context.assert_login_in_job(&overmounted_job);
    context.run_ssh_as(&overmounted_job.user, "! grep fake /proc/self/mounts").assert_success();
    context.cancel_job(&overmounted_job);
    let desktop = format!(
        "vncserver :1 -geometry 444x334 -xstartup /bin/sleep -- 999 >&2; export DISPLAY=:1; {query_screen_size}"
    );
    assert_eq!(context.run_ssh(&desktop).assert_success(), "444x334 pixels");
    context.run_as_root(&format!(
        "ls /proc/{}/root/tmp/.X11-unix/X1; test ! -e /tmp/.X11-unix/X1",
        job.task_pid
    ));
    context.cancel_job(&job);

    // salloc can outlive its allocation, and doctor would report it in a later scenario.
    context.run_with_undo("true", &format!("pkill -KILL -u {user} -x salloc"));
    context
        .try_as_user(user, "DISPLAY=:7 salloc --x11 sleep 999 </dev/null &>salloc.log &")
        .assert_success();
    context.wait_until("nrao-job list | grep running");
    assert_eq!(context.run_ssh(query_screen_size).assert_success(), "333x222 pixels");
    context.set_pam_options("disable_x11=1");
    assert_eq!(context.run_ssh("echo $DISPLAY$XAUTHORITY").assert_success(), "");
}

/// As on RHEL 8.
fn private_tmp_is_inherited_without_open_tree_and_pidfd_open(context: &TestContext) {
    let directory = "/run/systemd/system/nrao-session-helper.service.d";
    let restart = "systemctl daemon-reload; systemctl restart nrao-session-helper";
    let filter = "[Service]\nSystemCallFilter=\nSystemCallFilter=~open_tree pidfd_open\nSystemCallErrorNumber=ENOSYS";
    context.run_with_undo(
        &format!("mkdir {directory}; echo '{filter}' >{directory}/old.conf; {restart}"),
        &format!("rm -r {directory}; {restart}"),
    );
    configure_namespace_plugin(context, list_namespace_plugins()[0], false);
    context.start_job_with(&JobRequest {
        script: "touch /tmp/from-job /dev/shm/from-job",
        ..JobRequest::default()
    });
    let x_server = context
        .run_interactive_shell("ls /*/from-job /dev/shm/from-job; ls -d $XDG_RUNTIME_DIR/*d");
    assert!(x_server.contains("/dev/shm is the node's"), "{x_server}");
    assert!(x_server.contains("/tmp/from-job") && x_server.contains("/systemd"), "{x_server}");
}

fn gpu_variables_are_correct_with_and_without_confinement(context: &TestContext) {
    let with_gpu =
        JobRequest { gpus: 1, script: "#SBATCH --job-name=a;b", ..JobRequest::default() };
    let read_login_report =
        || ConfinementReport::parse(&context.run_ssh(REPORT_SCRIPT).assert_success());
    let get_gpu_fields = |login: &ConfinementReport| {
        ["gpus", "CUDA_VISIBLE_DEVICES", "SLURM_JOB_NAME"].map(|field| login.get(field).to_owned())
    };
    context.write_config("pass_variables = ['SLURM_JOB_NAME']");
    context.wait_until("grep pass_variables /var/lib/nrao-job/last-good.json");

    // Another job has the first GPU, so that the node's numbers differ from the job's.
    context.scheduler.start_job(context, "alice", &with_gpu);
    let job = context.start_job_with(&with_gpu);
    let confined = read_login_report();
    assert_eq!(get_gpu_fields(&confined), ["/dev/nvidia1", "0", "a;b"]);
    assert_eq!((confined.get("SLURM_PROCID"), confined.get("SLURM_STEP_ID")), ("", ""));
    let step = context
        .run_ssh("srun sh -c 'echo $SLURM_JOB_ID $SLURM_STEP_ID $CUDA_VISIBLE_DEVICES'")
        .assert_success();
    assert_eq!(step, format!("{} 0 0", job.id));
    let new = context
        .run_ssh("sbatch --parsable -o new --wrap 'echo $SLURM_JOB_ID:$CUDA_VISIBLE_DEVICES'")
        .assert_success();
    assert_eq!(context.wait_until(&format!("grep : ~{}/new", context.user)), format!("{new}:"));

    slurm::cancel_all(context);
    context.edit_file("/etc/slurm/cgroup.conf", "sed -i /ConstrainDevices/d $file");
    slurm::configure(context, "PrologFlags=Contain\n# all devices");
    context.run_as_root("systemctl restart nrao-session-helper");
    context.scheduler.start_job(context, "alice", &with_gpu);
    let job = context.start_job_with(&with_gpu);
    assert_eq!(get_gpu_fields(&read_login_report()), ["/dev/nvidia0 /dev/nvidia1", "1", "a;b"]);
    context.cancel_job(&job);
    let id = allocate_job(context);
    context.wait_until(&format!("nrao-job list | grep -E ' {id} .* running'"));
    assert_eq!(get_gpu_fields(&read_login_report()), ["/dev/nvidia0 /dev/nvidia1", "1", ""]);
}
