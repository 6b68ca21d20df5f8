//! With several jobs of one user, work runs in the job that it was started from.

use lab::{BackgroundProcess, JobRequest};

use crate::context::TestContext;
use crate::user_manager::wait_for_migration;
use crate::{Scenario, scenarios};

pub const ALL: &[Scenario] = scenarios![scopes_tmux_and_screen_run_in_the_job_that_started_them];
pub const SLURM: &[Scenario] =
    scenarios![only_cluster_nodes_are_queried_and_a_slow_one_is_waited_for];

fn scopes_tmux_and_screen_run_in_the_job_that_started_them(context: &TestContext) {
    let TestContext { user, uid, runtime_dir, .. } = context;
    let scope = "setsid -f systemd-run --user --scope";
    let script = format!(
        "tmux new-session -d -s script
         (until [ -e ~{user}/go ]; do sleep 1; done; export XDG_RUNTIME_DIR={runtime_dir}
          {scope} sleep 2001; {scope} env -i sh -c 'exec sleep 2002') &"
    );
    let first = context.start_job_with(&JobRequest { script: &script, ..JobRequest::default() });
    context.run_ssh("tmux has-session -t script && screen -dm sleep 2003").assert_success();

    let second = context.start_job();
    context.run_ssh("! tmux has-session -t script && tmux new-session -d 'exec sleep 2004' && screen -dm sleep 2005").assert_success();
    // The helper then finds orphaned processes, and no systemd-run launcher.
    context.pause_helper();
    context.run_as_root(&format!("touch ~{user}/go"));
    context.wait_until("pgrep -xf '[^ ]*sleep 2001' && pgrep -xf 'sleep 2002'");
    context.resume_helper();
    for (job, number) in [(&first, 2001), (&first, 2003), (&second, 2004), (&second, 2005)] {
        context
            .assert_process_in_job(job, &wait_for_migration(context, &format!("sleep {number}")));
    }
    // The job's own work is not treated as a login's.
    let pid = wait_for_migration(context, "sleep 2001");
    context.run_as_root(&format!(
        "cmp /proc/{{{pid},{}}}/oom_score_adj; ! grep -E 'logins|extern' /proc/{pid}/cgroup",
        first.task_pid
    ));
    // On cgroup v1 it keeps some of its job's cgroups, so its origin is unknown only on v2.
    if context.platform.cgroup_v2 {
        context.run_as_root(&format!("grep user@{uid} /proc/$(pgrep -xf 'sleep 2002')/cgroup"));
    } else {
        context.assert_process_in_job(&first, &wait_for_migration(context, "sleep 2002"));
    }

    context.cancel_job(&first);
    context.wait_until("! pgrep -xf '[^ ]*sleep 200[13]'");
    context
        .run_ssh("tmux list-panes -a -F '#{pane_current_command}' | grep -x sleep")
        .assert_success();
}

fn only_cluster_nodes_are_queried_and_a_slow_one_is_waited_for(context: &TestContext) {
    let user = &context.user;
    context.create_ssh_key();
    let script = format!(
        "cd ~{user}; while sleep 1; do ! rm go || {{ ssh node 'echo $SLURM_JOB_ID' >draft || true; mv draft result; }}; done &"
    );
    let first = context.start_job_with(&JobRequest { script: &script, ..JobRequest::default() });
    let second = context.start_job();
    let read_result = format!("cat ~{user}/result; rm ~{user}/result");
    let since = context.run_as_root("date +@%s");
    let failures = format!(
        "journalctl -o cat -u nrao-session-helper -S {since} | grep 'failed to find the job'"
    );

    // Longer than the login's own timeout.
    context.run_with_undo("systemctl kill -s STOP slurmd", "systemctl kill -s CONT slurmd");
    context.run_as_root(&format!("touch ~{user}/go"));
    // One command without systemctl, since scontrol gives up after Slurm's MessageTimeout of 10 s.
    context.run_as_root("pid=$(pidof slurmd); until pgrep -x scontrol; do sleep 0.2; done; sleep 6; kill -CONT $pid");
    assert_eq!(context.wait_until(&read_result), first.id);

    // The host is not a node of the cluster.
    let count_queries =
        "add table inet lab; add chain inet lab out { type filter hook output priority 0; }
                         add rule inet lab out ip daddr 10.0.2.2 tcp dport 6818 counter drop";
    context.run_with_undo(&format!("nft '{count_queries}'"), "nft delete table inet lab");
    let (_login, job_id) = BackgroundProcess::start(
        context.build_ssh_command(user, "").arg("echo $SLURM_JOB_ID; exec cat"),
    );
    assert_eq!(job_id, second.id);
    context.run_as_root(&format!("nft list table inet lab | grep 'packets 0 '; ! {failures}"));

    context.write_config("source_timeout_seconds = 1");
    context.run_as_root(&format!(
        "systemctl restart nrao-session-helper; systemctl kill -s STOP slurmd; touch ~{user}/go"
    ));
    assert_eq!(context.wait_until(&read_result), second.id);
    context.run_as_root(&format!("{failures} | grep 'connection from 10.0.2.15:'"));
}
