//! The initial state of a scenario, and the assertions that scenarios share.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::atomic::{AtomicU32, Ordering};

use lab::{BackgroundProcess, CommandResult, Job, JobRequest, Node, Scheduler, helper, slurm};

pub const REPORT_SCRIPT: &str = "/opt/guest/report.sh";
pub const CONFIG_PATH: &str = "/etc/security/pam_nrao_job.toml";
pub const SSHD_STACK: &str = "/etc/pam.d/sshd";

/// An enabled node with no job on it, and a user who has never logged in.
pub struct TestContext<'a> {
    node: &'a Node,
    pub scheduler: &'a dyn Scheduler,
    pub user: String,
    pub runtime_dir: String,
    pub uid: String,
}

impl Deref for TestContext<'_> {
    type Target = Node;

    fn deref(&self) -> &Node {
        self.node
    }
}

fn create_account(node: &Node) -> (String, String) {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let name = format!("u{}x{}", std::process::id() % 1000, COUNT.fetch_add(1, Ordering::Relaxed));
    let uid = node.run_as_root(&format!("/opt/vagrant/add-user.sh {name}; id -u {name}"));
    (name, uid)
}

impl<'a> TestContext<'a> {
    pub fn new(node: &'a Node, scheduler: &'a dyn Scheduler) -> Self {
        node.run_as_root("/opt/guest/reset.sh");
        slurm::cancel_all(node);
        scheduler.prepare_node(node);
        let (user, uid) = create_account(node);
        Self { node, scheduler, user, runtime_dir: format!("/run/user/{uid}"), uid }
    }

    pub fn add_user(&self) -> String {
        create_account(self).0
    }

    /// Runs `script`, and registers the one-line script `undo` to run before the next scenario.
    #[track_caller]
    pub fn run_with_undo(&self, script: &str, undo: &str) -> String {
        self.run_as_root(&format!("echo {} >>/run/undo\n{script}", Node::quote_shell(undo)))
    }

    /// Edits `file` until the next scenario. `script` finds the path in `$file`.
    #[track_caller]
    pub fn edit_file(&self, file: &str, script: &str) {
        let backup = format!("/run/saved{}", file.replace('/', "-"));
        self.run_with_undo(
            &format!("file={file}; [ -e {backup} ] || cp $file {backup}\n{script}"),
            &format!("[ ! -e {backup} ] || {{ cat {backup} >{file}; rm {backup}; }}"),
        );
    }

    /// Gives sshd the stack in the repository's `pam.d/NAME` until the next scenario.
    pub fn install_pam_files(&self, name: &str) {
        let directory = lab::get_repository_root().join("pam.d").join(name);
        let read = |file| {
            Node::quote_shell(&std::fs::read_to_string(directory.join(file)).expect("a PAM file"))
        };
        let [sshd, password_auth, postlogin] = ["sshd", "password-auth", "postlogin"].map(read);
        // Debian 13 has no pam_lastlog.
        let script = format!(
            "printf %s {sshd} >$file; printf %s {password_auth} >/etc/pam.d/password-auth
             printf %s {postlogin} | sed s/pam_lastlog/pam_permit/ >/etc/pam.d/postlogin"
        );
        self.edit_file(SSHD_STACK, &script);
    }

    pub fn set_pam_options(&self, options: &str) {
        self.edit_file(
            SSHD_STACK,
            &format!("sed -i 's/pam_nrao_job.so.*/pam_nrao_job.so {options}/' $file"),
        );
    }

    /// Lets the user ssh from the node to any guest.
    pub fn create_ssh_key(&self) {
        self.try_as_user(&self.user, "/opt/guest/create-ssh-key.sh").assert_success();
    }

    /// Asserts that a login succeeds and stays in its logind session scope, outside any job.
    #[track_caller]
    pub fn assert_unconfined(&self, user: &str) {
        let cgroups = self.run_ssh_as(user, "cat /proc/self/cgroup").assert_success();
        assert!(cgroups.contains("/session-"), "{cgroups}");
    }

    pub fn write_config(&self, toml: &str) {
        self.run_with_undo(
            &format!("echo {} >{CONFIG_PATH}", Node::quote_shell(toml)),
            &format!("rm -f {CONFIG_PATH}"),
        );
    }

    /// A killed VNC server leaves its lock file, which the next user cannot remove.
    pub fn schedule_display_cleanup(&self) {
        let undo =
            format!("pkill -u {}; sleep 1; rm -f /tmp/.X?-lock /tmp/.X11-unix/X?", self.user);
        self.run_with_undo("true", &undo);
    }

    pub fn stop_helper(&self) {
        self.run_with_undo("systemctl stop 'nrao-session-helper*'", "true");
    }

    /// Stops the helper with SIGSTOP. Its watchdog stays off until the next scenario.
    pub fn pause_helper(&self) {
        self.schedule_helper_resume();
        self.run_as_root(helper::PAUSE);
    }

    /// Undoes `helper::PAUSE` before the next scenario.
    pub fn schedule_helper_resume(&self) {
        self.run_with_undo("true", &format!("{}; {}", helper::RESUME, helper::ENABLE_WATCHDOG));
    }

    pub fn resume_helper(&self) {
        self.run_as_root(helper::RESUME);
    }

    pub fn start_job(&self) -> Job {
        self.start_job_with(&JobRequest::default())
    }

    pub fn start_job_with(&self, request: &JobRequest) -> Job {
        self.scheduler.start_job(self, &self.user, request)
    }

    pub fn cancel_job(&self, job: &Job) {
        self.scheduler.cancel_job(self, job);
    }

    pub fn run_ssh(&self, script: &str) -> CommandResult {
        self.run_ssh_as(&self.user, script)
    }

    /// Authenticates with ssh's method `method`, and answers its prompts with the lab's password.
    pub fn run_ssh_with_method(&self, user: &str, method: &str, script: &str) -> CommandResult {
        let mut ssh =
            self.build_ssh_command(user, &format!("-o PreferredAuthentications={method}"));
        ssh.env("SSH_ASKPASS", lab::get_repository_root().join("tests/lab/askpass.sh"));
        lab::run_command(ssh.env("SSH_ASKPASS_REQUIRE", "force").arg(script))
    }

    /// Types `line` in an interactive login, and returns the terminal's output.
    pub fn run_interactive_shell(&self, line: &str) -> String {
        let input_path = self.directory.join("typed");
        std::fs::write(&input_path, format!("{line}; exit\n")).expect("a file");
        let input_path = std::fs::File::open(input_path).expect("the file");
        lab::run_command(self.build_ssh_command(&self.user, "-tt").stdin(input_path))
            .assert_success()
    }

    /// A login that stays open, and the pid of its command.
    pub fn open_login(&self) -> (BackgroundProcess, String) {
        BackgroundProcess::start(self.build_ssh_command(&self.user, "").arg("echo $$; exec cat"))
    }

    /// Asserts that a login is refused in the account phase with the message `expected`.
    #[track_caller]
    pub fn assert_refused(&self, expected: &str) {
        let attempt = self.run_ssh("echo shell");
        attempt.assert_fails_with(expected);
        assert_eq!((attempt.exit_code, attempt.stdout.as_str()), (Some(255), ""), "{attempt:#?}");
    }

    /// Asserts that a login is refused in the session phase with the message `expected`.
    #[track_caller]
    pub fn assert_session_refused(&self, expected: &str) {
        self.assert_no_shell().assert_fails_with(expected);
    }

    /// Asserts that pam_open_session fails, for which sshd exits with 254 and runs no command.
    #[track_caller]
    pub fn assert_no_shell(&self) -> CommandResult {
        let attempt = self.run_ssh("touch ~/had-a-shell");
        assert_eq!(attempt.exit_code, Some(254), "{attempt:#?}");
        self.run_as_root(&format!("test ! -e ~{}/had-a-shell", self.user));
        attempt
    }

    /// Asserts that `cgroups`, in the format of `/proc/PID/cgroup`, are inside the job in each
    /// hierarchy where the job's task is, and that none is in `user.slice`.
    #[track_caller]
    pub fn assert_in_job(&self, job: &Job, cgroups: &str) {
        let mut checked_count = 0;
        for line in self.run_as_root(&format!("cat /proc/{}/cgroup", job.task_pid)).lines() {
            let names: Vec<&str> = line.split('/').collect();
            if let Some(index) =
                names.iter().position(|name| self.scheduler.is_job_cgroup(job, name))
            {
                let is_inside = |other: &str| {
                    other.split('/').take(index + 1).eq(names[..=index].iter().copied())
                };
                assert!(cgroups.split_whitespace().any(is_inside), "{cgroups}\nis outside\n{line}");
                checked_count += 1;
            }
        }
        assert!(
            checked_count >= if self.platform.cgroup_v2 { 1 } else { 3 },
            "the task is in no job"
        );
        assert!(!cgroups.contains("user.slice"), "{cgroups}");
    }

    #[track_caller]
    pub fn assert_process_in_job(&self, job: &Job, pid: &str) {
        self.assert_in_job(job, &self.run_as_root(&format!("cat /proc/{pid}/cgroup")));
    }

    #[track_caller]
    pub fn assert_login_in_job(&self, job: &Job) {
        self.assert_in_job(
            job,
            &self.run_ssh_as(&job.user, "cat /proc/self/cgroup").assert_success(),
        );
    }

    /// The directory of the cgroup that a process's memory is charged to.
    pub fn get_memory_cgroup(&self, pid: &str) -> String {
        let (line, mount) =
            if self.platform.cgroup_v2 { ("0::", "") } else { (".*:memory:", "/memory") };
        self.run_as_root(&format!("sed -n 's|^{line}|/sys/fs/cgroup{mount}|p' /proc/{pid}/cgroup"))
    }

    /// Waits until the user has no process, runtime directory or keep-alive unit.
    #[track_caller]
    pub fn wait_for_cleanup(&self) {
        let Self { user, runtime_dir, uid, .. } = self;
        self.wait_until(&format!(
            "if pgrep -au {user} || ls -d {runtime_dir}; then exit 1; fi
             ! systemctl list-units --all --plain 'nrao-job-hold-*-{uid}.service' | grep nrao"
        ));
    }

    /// Waits until the module has logged `count` lines about the user, and returns all of them.
    #[track_caller]
    pub fn wait_for_pam_log(&self, count: usize) -> Vec<String> {
        let query = format!(
            "journalctl -o cat SYSLOG_FACILITY=10 | grep '^pam_nrao_job(.* user=\"{}\"'",
            self.user
        );
        let script =
            format!("lines=$({query}); [ $(wc -l <<<\"$lines\") -ge {count} ]; echo \"$lines\"");
        self.wait_until(&script).lines().map(String::from).collect()
    }

    /// Asserts that the module's log line `index` about the user is a refusal for one of `reasons`.
    #[track_caller]
    pub fn assert_logged_refusal(&self, index: usize, reasons: &[&str]) {
        let line = &self.wait_for_pam_log(index + 1)[index];
        let has_reason = |reason| line.contains(&format!(" outcome=refused reason={reason} "));
        assert!(reasons.iter().any(has_reason), "expected one of {reasons:?}: {line}");
    }

    /// Waits for the helper's `action=` log line about the user. `fields` is an extended regular
    /// expression for the text from `job=` on.
    #[track_caller]
    pub fn wait_for_action(&self, action: &str, fields: &str) {
        let Self { user, uid, .. } = self;
        let pattern = format!("action={action} user=\"{user}\" uid={uid} {fields}");
        self.wait_until(&format!("journalctl -o cat -u nrao-session-helper | grep -E '{pattern}'"));
    }

    /// Asserts that sshd logs `expected` while or after `attempt` runs.
    #[track_caller]
    pub fn assert_sshd_logs(&self, expected: &str, attempt: impl FnOnce()) {
        let since = self.run_as_root("date +@%s");
        attempt();
        let expected = Node::quote_shell(expected);
        self.wait_until(&format!("journalctl -o cat -S {since} | grep -F {expected}"));
    }
}

/// The output of `report.sh`.
pub struct ConfinementReport(BTreeMap<String, String>);

impl ConfinementReport {
    pub fn parse(output: &str) -> Self {
        let pairs = output.lines().filter_map(|line| line.trim_end().split_once('='));
        Self(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }
}
