//! One job's VNC server and the session on it. Its files are in the user's runtime directory, which
//! every login of theirs can access and nobody else can.

mod display;
mod session;

use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use nrao_protocol::ids::JobId;
use nrao_protocol::paths::get_runtime_directory;
use serde::{Deserialize, Serialize};

use self::session::{find_program, get_session_command, prepare_password, write_authority};
use crate::system::accounts::{get_current_uid, get_current_user};
use crate::system::command::wait_for_exit;
use crate::system::files::read_text;
use crate::system::{Host, wait_until};

const START_TIMEOUT: Duration = Duration::from_secs(60);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_START_ATTEMPTS: usize = 5;
/// Long enough for a session command that is missing or mistyped to fail.
const EARLY_FAILURE_TIMEOUT: Duration = Duration::from_millis(500);
/// Runs the session, and then kills the server unless its pid has been reused. A session command
/// that succeeds within 10 seconds has left the desktop running in the background.
const SESSION_SCRIPT: &str = r#"
    started=$(date +%s)
    "$@" && [ $(($(date +%s) - started)) -lt 10 ] && exit
    grep -qzxF "$XAUTHORITY" "/proc/$0/cmdline" && kill "$0"
    exit 1"#;

/// The file `record` stores it as `[PID, ENDPOINT]`.
#[derive(Serialize, Deserialize)]
pub struct VncEndpoint {
    pub display: u32,
    pub socket: PathBuf,
    /// `None` if the server uses the user's own password file.
    pub password: Option<String>,
}

pub struct Desktop<'a> {
    host: &'a Host,
    directory: PathBuf,
    /// Serializes the commands that start or stop any of the user's desktops.
    _lock: File,
}

impl<'a> Desktop<'a> {
    pub fn open(host: &'a Host, job: &JobId) -> Result<Self> {
        let runtime = host.resolve(get_runtime_directory(get_current_uid()));
        ensure!(runtime.is_dir(), "{} is missing; try again in a moment", runtime.display());
        let directory = runtime.join("nrao-job").join(job.to_qualified().replace([':', '/'], "-"));
        fs_err::create_dir_all(&directory)?;
        let (lock, mut result) = (File::create(directory.with_file_name("lock"))?, Ok(()));
        let is_finished = wait_until(START_TIMEOUT * 2, || {
            result = lock.try_lock();
            !matches!(result, Err(TryLockError::WouldBlock))
        });
        ensure!(is_finished, "another `nrao-job vnc` of yours on this node is stuck");
        result?;
        Ok(Self { host, directory, _lock: lock })
    }

    /// Returns the running server's endpoint, if there is one.
    pub fn start(&self) -> Result<VncEndpoint> {
        if let Some((_, endpoint)) = self.find_server(&self.directory) {
            return Ok(endpoint);
        }
        let mut session = get_session_command(self.host)?;
        // Two sessions cannot share a D-Bus session bus.
        let mut siblings = fs_err::read_dir(self.directory.with_file_name(""))?.flatten();
        if siblings.any(|entry| self.find_server(&entry.path()).is_some()) {
            session.insert(0, "dbus-run-session".into());
        }
        let (password_file, password) = prepare_password(&self.directory)?;
        let (socket, log) = (self.directory.join("socket"), self.get_log_path());
        fs_err::write(&log, "")?;
        for display in display::list_free_displays(self.host)?.take(MAX_START_ATTEMPTS) {
            let mut server = self.spawn_server(display, &socket, &password_file)?;
            if !wait_for_server(&mut server).with_context(|| format!("see {}", log.display()))? {
                continue;
            }
            let record = (server.id(), VncEndpoint { display, socket, password });
            fs_err::write(self.directory.join("record"), serde_json::to_vec(&record)?)?;
            let mut shell = self.spawn_session(&session, server.id(), display)?;
            let status = wait_for_exit(&mut shell, EARLY_FAILURE_TIMEOUT)?;
            if status.is_some_and(|status| !status.success()) {
                self.stop()?;
                bail!("the desktop's session has failed:\n{}", read_text(&log)?.trim());
            }
            return Ok(record.1);
        }
        bail!("the VNC server does not start:\n{}", read_text(&log)?.trim())
    }

    pub fn stop(&self) -> Result<()> {
        let Some((server, _)) = self.find_server(&self.directory) else { return Ok(()) };
        kill(server, Signal::SIGTERM)?;
        if !wait_until(STOP_TIMEOUT, || self.find_server(&self.directory).is_none()) {
            kill(server, Signal::SIGKILL)?;
        }
        Ok(())
    }

    fn get_log_path(&self) -> PathBuf {
        self.directory.join("log")
    }

    fn get_authority_path(&self) -> PathBuf {
        self.directory.join("Xauthority")
    }

    fn spawn_server(&self, display: u32, socket: &Path, password_file: &Path) -> Result<Child> {
        write_authority(&self.get_authority_path(), display)?;
        let mut server = self.build_detached(find_program(&["Xtigervnc", "Xvnc"], "TigerVNC")?)?;
        server.args([&format!(":{display}"), "-displayfd", "1", "-nolisten", "tcp"]);
        server.arg("-auth").arg(self.get_authority_path());
        server.args(["-rfbport", "-1", "-rfbunixmode", "0600", "-rfbunixpath"]).arg(socket);
        server.args(["-SecurityTypes", "VncAuth", "-PasswordFile"]).arg(password_file);
        Ok(server.args(["-geometry", "1440x900"]).stdout(Stdio::piped()).spawn()?)
    }

    fn spawn_session(&self, session: &[String], server_pid: u32, display: u32) -> Result<Child> {
        let mut shell = self.build_detached("sh")?;
        shell.args(["-c", SESSION_SCRIPT, &server_pid.to_string()]).args(session);
        shell.env("DISPLAY", format!(":{display}")).env("XAUTHORITY", self.get_authority_path());
        Ok(shell.env("XDG_SESSION_TYPE", "x11").env_remove("SESSION_MANAGER").spawn()?)
    }

    /// A command that outlives this process and its terminal.
    fn build_detached(&self, program: &str) -> Result<Command> {
        let log = File::options().append(true).open(self.get_log_path())?;
        let home = Some(get_current_user()?.dir).filter(|home| home.is_dir());
        let mut command = Command::new(program);
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0);
        command.current_dir(home.unwrap_or("/".into()));
        Ok(command)
    }

    /// The server in the record in `directory`, if it is still running.
    fn find_server(&self, directory: &Path) -> Option<(Pid, VncEndpoint)> {
        let (pid, endpoint): (i32, VncEndpoint) =
            serde_json::from_slice(&std::fs::read(directory.join("record")).ok()?).ok()?;
        // The pid may have been reused.
        let cmdline = read_text(&self.host.resolve(format!("/proc/{pid}/cmdline"))).ok()?;
        let is_server = cmdline.split('\0').any(|argument| Path::new(argument) == endpoint.socket);
        is_server.then(|| (Pid::from_raw(pid), endpoint))
    }
}

/// False if the server has exited, as when another one has just taken its display number.
fn wait_for_server(server: &mut Child) -> Result<bool> {
    // With `-displayfd 1` it prints its display number once it accepts clients.
    let (stdout, (sender, receiver)) = (server.stdout.take(), mpsc::channel());
    thread::spawn(move || sender.send(stdout.and_then(|pipe| BufReader::new(pipe).lines().next())));
    match receiver.recv_timeout(START_TIMEOUT) {
        Ok(Some(_)) => Ok(true),
        Ok(None) => Ok(wait_for_exit(server, STOP_TIMEOUT).map(|_| false)?),
        Err(_) => {
            server.kill()?;
            bail!("the VNC server did not start within {} seconds", START_TIMEOUT.as_secs())
        }
    }
}
