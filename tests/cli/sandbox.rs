//! The environment of one test.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use nrao_protocol::frame;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_nrao-job");
pub const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
pub const SSHD_STACK: &str = "etc/pam.d/sshd";
pub const SSHD_DROP_IN: &str = "etc/ssh/sshd_config.d/90-nrao-job.conf";
pub const CONFIG: &str = "etc/security/pam_nrao_job.toml";
pub const DRAIN_FLAG: &str = "run/nrao-job/retire";

/// Runs in a private mount namespace. It hides the machine's own sockets and PAM files, so that
/// even a path that the CLI fails to resolve in the sandbox cannot reach them.
const ENTER_SCRIPT: &str = r#"set -e
    mount -t tmpfs none /run
    mount -t tmpfs none /etc/pam.d
    mkdir -p /run/systemd/system
    mount --bind etc/passwd /etc/passwd
    mount --bind etc/group /etc/group
    exec "$@""#;
const MODULES: &str = "deny env keyinit limits loginuid motd namespace nologin nrao_job permit \
                       selinux sepermit slurm_adopt succeed_if systemd unix";

#[derive(Default)]
struct FakeHelper {
    /// By the request's type.
    responses: BTreeMap<String, Value>,
    requests: Vec<Value>,
}

pub struct Sandbox {
    directory: TempDir,
    helper: Arc<Mutex<FakeHelper>>,
}

#[derive(Debug)]
pub struct RunResult {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl RunResult {
    /// Returns stdout.
    #[track_caller]
    pub fn assert_success(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub fn assert_fails_with(&self, code: i32, expected: &str) {
        assert!(self.code == Some(code) && self.stderr.contains(expected), "{self:#?}");
    }

    #[track_caller]
    pub fn parse_json(self) -> Value {
        serde_json::from_str(&self.assert_success()).unwrap()
    }
}

pub fn read_fixture(name: &str) -> String {
    fs::read_to_string(format!("{REPOSITORY}/tests/cli/fixtures/{name}")).unwrap()
}

impl Sandbox {
    /// A host with the users root, alice and carol, and no program.
    pub fn new() -> Self {
        // A socket's path has at most 107 bytes, which TMPDIR could exceed.
        let directory = tempfile::tempdir_in("/tmp").unwrap();
        let sandbox = Self { directory, helper: Arc::default() };
        let users = [("root", 0), ("alice", 1000), ("carol", 1001)];
        let home = sandbox.resolve("home");
        let passwd =
            users.map(|(name, id)| format!("{name}:x:{id}:{id}::{}:/bin/sh\n", home.display()));
        sandbox.write("etc/passwd", &passwd.concat());
        sandbox.write("etc/group", &users.map(|(name, id)| format!("{name}:x:{id}:\n")).concat());
        sandbox.write("calls", "");
        for directory in ["stdin", "run/nrao-job"] {
            fs::create_dir_all(sandbox.resolve(directory)).unwrap();
        }
        sandbox
    }

    /// A compute node with the package installed, and the stacks of `pam.d/SYSTEM` before `enable`.
    pub fn create_node(system: &str) -> Self {
        let node = Self::new();
        for entry in fs::read_dir(format!("{REPOSITORY}/pam.d/{system}")).unwrap().flatten() {
            let text = fs::read_to_string(entry.path()).unwrap();
            let lines = text.split_inclusive('\n').filter(|line| !line.contains("pam_nrao_job"));
            node.write(
                &format!("etc/pam.d/{}", entry.file_name().display()),
                &String::from_iter(lines),
            );
        }
        for service in ["su", "cron", "nrao-job-hold"] {
            let rules = "session required pam_unix.so\n-session optional pam_systemd.so\n";
            node.write(&format!("etc/pam.d/{service}"), rules);
        }
        for module in MODULES.split(' ') {
            node.write(&format!("usr/lib64/security/pam_{module}.so"), "");
        }
        node.write("run/systemd/system/marker", "");
        node.add_process(40, "slurmd", 0, 1);
        node.set_program("systemctl", &read_fixture("systemctl.sh"));
        node.set_program("busctl", "echo b false");
        node.set_program(
            "sshd",
            &format!(
                "[ -e {SSHD_DROP_IN} ] && n=0 || n=5; echo \"PerSourcePenalties authfail:$n\""
            ),
        );
        node.link("usr/sbin/sshd", node.resolve("bin/sshd"));
        node.set_response("list", json!({ "jobs": [] }));
        node.set_response("examine", json!({ "findings": [] }));
        node.spawn_helper();
        node
    }

    pub fn create_enabled_node() -> Self {
        let node = Self::create_node("debian");
        node.run_as_root("enable").assert_success();
        node.take_calls("");
        node
    }

    pub fn resolve(&self, path: &str) -> PathBuf {
        self.directory.path().join(path)
    }

    pub fn exists(&self, path: &str) -> bool {
        self.resolve(path).exists()
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.resolve(path)).unwrap()
    }

    pub fn write(&self, path: &str, text: &str) {
        fs::write(self.create_parent(path), text).unwrap();
    }

    pub fn append(&self, path: &str, text: &str) {
        self.write(path, &(self.read(path) + text));
    }

    pub fn remove(&self, path: &str) {
        fs::remove_file(self.resolve(path)).unwrap();
    }

    pub fn link(&self, path: &str, target: impl AsRef<Path>) {
        symlink(target, self.create_parent(path)).unwrap();
    }

    fn create_parent(&self, path: &str) -> PathBuf {
        let path = self.resolve(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    /// The contents of all files below `directory`.
    pub fn read_tree(&self, directory: &str) -> BTreeMap<PathBuf, String> {
        let pattern = format!("{}/**/*", self.resolve(directory).display());
        let paths = glob::glob(&pattern).unwrap().flatten().filter(|path| path.is_file());
        paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
    }

    pub fn add_process(&self, pid: u32, name: &str, uid: u32, parent_pid: u32) {
        let status = format!(
            "Name:\t{name}\nState:\tS (sleeping)\nPPid:\t{parent_pid}\nUid:\t{uid}\t{uid}\t{uid}\t{uid}\n"
        );
        self.write(&format!("proc/{pid}/status"), &status);
    }

    /// Puts a stand-in on `PATH` that runs the shell code `response`, in the sandbox's directory.
    pub fn set_program(&self, name: &str, response: &str) {
        self.write(&format!("responses/{name}"), response);
        if !self.exists(&format!("bin/{name}")) {
            self.link(&format!("bin/{name}"), format!("{REPOSITORY}/tests/cli/stand-in.sh"));
        }
    }

    pub fn set_output(&self, name: &str, stdout: &str) {
        self.write(&format!("stdout/{name}"), stdout);
        self.set_program(name, &format!("/bin/cat stdout/{name}"));
    }

    /// The calls that start with `prefix`, since the previous use. An argument with a space is quoted.
    pub fn take_calls(&self, prefix: &str) -> Vec<String> {
        let log = self.read("calls");
        self.write("calls", "");
        let quote = |arg: &str| if arg.contains(' ') { format!("'{arg}'") } else { arg.into() };
        let calls = log.lines().map(|line| Vec::from_iter(line.split('\t').map(quote)).join(" "));
        calls.filter(|call| call.starts_with(prefix)).collect()
    }

    /// Listens on `helper.sock`, which `systemctl start` links to the real socket paths.
    fn spawn_helper(&self) {
        let listener = UnixListener::bind(self.resolve("helper.sock")).unwrap();
        let helper = Arc::clone(&self.helper);
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let Ok(request) = frame::receive::<Value>(&mut stream, frame::MAX_REQUEST_BYTES)
                else {
                    continue;
                };
                let mut helper = helper.lock().unwrap();
                let key = request.as_object().and_then(|object| object.keys().next());
                let name = key.map(String::as_str).or(request.as_str()).unwrap();
                let response = helper.responses.get(name).cloned();
                helper.requests.push(request);
                frame::send(&mut stream, &response).unwrap();
            }
        });
    }

    pub fn set_response(&self, request_type: &str, response: Value) {
        self.helper.lock().unwrap().responses.insert(request_type.into(), response);
    }

    pub fn get_last_request(&self) -> Value {
        self.helper.lock().unwrap().requests.last().unwrap().clone()
    }

    /// `args` are separated by single spaces.
    pub fn run_as_root(&self, args: &str) -> RunResult {
        self.run_program(&[], &self.build_command_line(args))
    }

    pub fn run_as_alice(&self, args: &str) -> RunResult {
        let wrapper = ["unshare", "--map-user=1000", "--map-group=1000"];
        self.run_program(&wrapper, &self.build_command_line(args))
    }

    pub fn build_command_line<'a>(&'a self, args: &'a str) -> Vec<&'a str> {
        let start = [BINARY, "--root-directory", self.directory.path().to_str().unwrap()];
        start.into_iter().chain(args.split(' ')).collect()
    }

    /// Runs `command_line` with only the stand-ins on `PATH`.
    pub fn run_program(&self, wrapper: &[&str], command_line: &[&str]) -> RunResult {
        let root = self.directory.path().display();
        let output = Command::new("unshare")
            .args(["--map-root-user", "--mount", "sh", "-c", ENTER_SCRIPT, "sh"])
            .args(wrapper)
            .args(["env", "-i", &format!("PATH={root}/bin"), &format!("SANDBOX={root}")])
            .args(command_line)
            .current_dir(&self.directory)
            .output()
            .unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8_lossy_owned);
        RunResult { code: output.status.code(), stdout, stderr }
    }
}
