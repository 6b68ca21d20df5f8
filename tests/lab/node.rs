//! A running, provisioned node with the package installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::guest::{self, Platform};
use crate::{
    Accelerator, BackgroundProcess, CommandResult, find_package, get_repository_root, run_command,
};

/// Long, because an emulated guest on a busy host is slow. Only a failing wait reaches it.
fn get_wait_timeout() -> Duration {
    let seconds =
        std::env::var("PATIENCE").map_or(600, |text| text.parse().expect("PATIENCE in seconds"));
    Duration::from_secs(seconds)
}

/// The subdirectory of a node's directory that its peer uses.
const PEER_DIRECTORY: &str = "peer";

pub struct Node {
    pub platform: Platform,
    pub accelerator: Accelerator,
    pub directory: PathBuf,
    /// `None` for a node that is to be left running.
    qemu: Option<Child>,
}

impl Node {
    /// With `KEEP=1` in the environment the node is left running, and reused if it is still up.
    pub fn boot(platform: Platform, accelerator: Accelerator, name: &str) -> Self {
        let keep = std::env::var("KEEP").is_ok_and(|value| !value.is_empty());
        let directory = get_repository_root().join(format!("target/lab/{name}-{}", platform.name));
        Self::start(platform, accelerator, directory, keep, None)
    }

    /// Boots a second node on a point-to-point network with this one.
    pub fn boot_peer(&self) -> Self {
        Self::start(
            self.platform,
            self.accelerator,
            self.directory.join(PEER_DIRECTORY),
            false,
            Some(&self.directory),
        )
    }

    fn start(
        platform: Platform,
        accelerator: Accelerator,
        directory: PathBuf,
        keep: bool,
        peer_directory: Option<&Path>,
    ) -> Self {
        let mut node = Self { platform, accelerator, directory, qemu: None };
        let is_reachable =
            |node: &Self| node.directory.exists() && node.try_with_timeout("true").is_success();

        if keep && is_reachable(&node) {
            node.upload_scripts();
        } else {
            let _ = fs::remove_dir_all(&node.directory);
            fs::create_dir_all(&node.directory).expect("the node's directory");
            node.qemu = Some(guest::start(platform, accelerator, &node.directory, peer_directory));
            eprintln!("Booting {} {}", platform.name, accelerator.label());
            let (started, timeout) = (Instant::now(), get_wait_timeout());
            while !is_reachable(&node) {
                let is_alive = node.qemu.as_mut().is_some_and(|q| matches!(q.try_wait(), Ok(None)));
                let log_directory = node.directory.display();
                assert!(
                    is_alive && started.elapsed() < timeout,
                    "QEMU exited, or sshd did not respond within {timeout:?}: see the logs in {log_directory}"
                );
                sleep(Duration::from_millis(500));
            }
            if let Some(root) = crate::get_custom_systemd_root() {
                node.upload_directory(&root, "/");
                node.reboot();
            }
            node.upload_scripts();
            if let Some(prefix) = crate::slurm::get_custom_prefix() {
                node.upload_directory(&prefix, "/opt/slurm");
            }
            node.run_as_root("/opt/vagrant/provision.sh");
        }
        node.install_package();
        if keep {
            node.qemu = None;
        }
        node
    }

    fn upload_scripts(&self) {
        let mut copy = self.build_host_command("scp");
        copy.args(["-F", "ssh_config", "-rpq"]);
        copy.args([
            get_repository_root().join("vagrant"),
            get_repository_root().join("tests/guest"),
        ]);
        copy.args(["deb", "rpm"].map(find_package));
        run_command(copy.arg("root@node:/opt/")).assert_success();
    }

    pub fn upload_directory(&self, directory: &str, destination: &str) {
        let mut copy = self.build_host_command("rsync");
        copy.args(["-a", "--keep-dirlinks", "-e", "ssh -F ssh_config", &format!("{directory}/")]);
        run_command(copy.arg(format!("root@node:{destination}"))).assert_success();
    }

    pub fn reboot(&self) {
        let boot_id = self.run_as_root("cat /proc/sys/kernel/random/boot_id");
        self.run_as_root("sync; (sleep 2; systemctl reboot --force --force) &>/dev/null &");
        // The ControlMaster connection would hang, because the reboot does not close it.
        run_command(&mut self.build_ssh_command("root", "-O exit -S root.ctl")).assert_success();
        let is_new_boot = format!("! grep {boot_id} /proc/sys/kernel/random/boot_id");
        let started = Instant::now();
        while !self.try_with_timeout(&is_new_boot).is_success() {
            assert!(started.elapsed() < get_wait_timeout(), "sshd did not respond after a reboot");
            sleep(Duration::from_secs(5));
        }
    }

    /// Runs `script` as root in a new connection, which fails while the guest is down. With a
    /// shorter timeout, sshd would block the host's address for its many abandoned connections.
    fn try_with_timeout(&self, script: &str) -> CommandResult {
        let timeouts = "-o ConnectTimeout=40 -o ServerAliveCountMax=4";
        run_command(self.build_ssh_command("root", timeouts).arg(script))
    }

    pub fn install_package(&self) {
        self.run_as_root("dpkg -i /opt/*.deb");
    }

    /// A command on the host that runs in the node's directory, with a timeout of 600 s.
    pub fn build_host_command(&self, program: &str) -> Command {
        let mut command = Command::new("timeout");
        command
            .args(["--foreground", "600", program])
            .current_dir(&self.directory)
            .stdin(Stdio::null());
        command
    }

    /// `ssh OPTIONS USER@node`, to which a command can be added.
    pub fn build_ssh_command(&self, user: &str, options: &str) -> Command {
        let mut ssh = self.build_host_command("ssh");
        ssh.args(["-F", "ssh_config"]).args(options.split_whitespace()).arg(format!("{user}@node"));
        ssh
    }

    /// Runs `script` in a new ssh connection, which passes the whole PAM stack.
    pub fn run_ssh_as(&self, user: &str, script: &str) -> CommandResult {
        run_command(self.build_ssh_command(user, "-o BatchMode=yes").arg(script))
    }

    /// Forwards a host port to `port` on the node's loopback. Returns the ssh process and the host
    /// port.
    pub fn open_tunnel(&self, user: &str, port: u16) -> (BackgroundProcess, u16) {
        let host_port = guest::find_free_port();
        let options =
            format!("-o ExitOnForwardFailure=yes -L 127.0.0.1:{host_port}:127.0.0.1:{port}");
        (
            BackgroundProcess::start(
                self.build_ssh_command(user, &options).arg("echo open; exec cat"),
            )
            .0,
            host_port,
        )
    }

    /// Runs a script as root over a shared connection, which no change to PAM affects.
    pub fn try_as_root(&self, script: &str) -> CommandResult {
        let multiplexing = "-o ControlMaster=auto -o ControlPath=root.ctl -o ControlPersist=600";
        run_command(self.build_ssh_command("root", multiplexing).arg(format!("set -e\n{script}")))
    }

    #[track_caller]
    pub fn run_as_root(&self, script: &str) -> String {
        self.try_as_root(script).assert_success()
    }

    /// Runs a script as `user` without a PAM session on this node, as on a submit host.
    pub fn try_as_user(&self, user: &str, script: &str) -> CommandResult {
        let setpriv = format!("setpriv --reuid {user} --regid {user} --init-groups --reset-env");
        self.try_as_root(&format!("cd ~{user}; {setpriv} bash -ec {}", Self::quote_shell(script)))
    }

    pub fn quote_shell(text: &str) -> String {
        format!("'{}'", text.replace('\'', r"'\''"))
    }

    /// Repeats a script as root until it succeeds, and returns its output.
    #[track_caller]
    pub fn wait_until(&self, script: &str) -> String {
        let started = Instant::now();
        loop {
            let attempt = self.try_as_root(script);
            if attempt.is_success() || started.elapsed() > get_wait_timeout() {
                return attempt.assert_success();
            }
            // Back off, because each attempt takes CPU time from the guest.
            sleep(
                (started.elapsed() / 4).clamp(Duration::from_millis(300), Duration::from_secs(2)),
            );
        }
    }

    /// Sleeps by the guest's clock, which can be slower than the host's.
    pub fn sleep_for(&self, duration: Duration) {
        self.run_as_root(&format!("sleep {}", duration.as_secs_f64()));
    }

    pub fn get_ssh_config_path(&self) -> PathBuf {
        let path = self.directory.join("ssh_config");
        path.strip_prefix(get_repository_root()).map(Path::to_path_buf).unwrap_or(path)
    }

    pub fn is_kept(&self) -> bool {
        self.qemu.is_none()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Some(qemu) = &mut self.qemu {
            let _ = qemu.kill();
            let _ = qemu.wait();
        }
    }
}
