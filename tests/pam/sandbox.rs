//! Runs a test in a child process with a private `/etc`, `/run`, `/var/lib` and `/dev`.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs, thread};

use nix::sched::{CloneFlags, unshare};
use rustix::fs::inotify;
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change};

/// libpam takes the module's name in the log from this path.
pub const MODULE_PATH: &str = "/etc/pam_nrao_job.so";
/// Set in the child process, to the path of the built module.
const CHILD_VARIABLE: &str = "PAM_TEST_MODULE";
const CHILD_TIMEOUT_SECONDS: &str = "120";

const PASSWD: &str = "\
root:x:0:0::/root:/bin/sh
toor:x:0:0::/root:/bin/sh
backup:x:34:34::/:/bin/sh
alice:x:1000:1000::/home/alice:/bin/sh
bob:x:1001:1001::/home/bob:/bin/sh
carol:x:1002:2000::/home/carol:/bin/sh
slurm:x:64030:64030::/:/usr/sbin/nologin
nobody:x:65534:65534::/:/bin/sh
";
/// `ops` is a supplementary group of bob, and the primary group of carol.
const GROUP: &str = "root:x:0:\nalice:x:1000:\nbob:x:1001:\nops:x:2000:bob\n";

pub struct Sandbox {
    syslog_socket: UnixDatagram,
}

/// Re-executes the current test in a new user namespace, and calls `test` there.
pub fn run_in_sandbox(test: impl FnOnce(&Sandbox)) {
    if let Some(module) = env::var_os(CHILD_VARIABLE) {
        return test(&Sandbox::create(module.as_ref()));
    }
    let output = Command::new("timeout")
        .args([CHILD_TIMEOUT_SECONDS, "unshare", "--user", "--map-root-user", "--mount"])
        .arg(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .env(CHILD_VARIABLE, build_module())
        .output()
        .unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8_lossy_owned);
    assert!(
        output.status.success() && stdout.contains("test result: ok. 1 passed"),
        "the child failed with {}; it needs `unshare -Urm`\n{stdout}{stderr}",
        output.status
    );
}

/// `cargo test` builds no cdylib for an integration test. Adding `rlib` to the crate types would
/// make it do so, but would disable LTO for the release build.
pub fn build_module() -> &'static Path {
    static BUILT_MODULE: OnceLock<PathBuf> = OnceLock::new();
    BUILT_MODULE.get_or_init(|| {
        let target_directory = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
        let output = Command::new(env!("CARGO"))
            .args(["build", "--quiet", "--frozen", "--package", env!("CARGO_PKG_NAME")])
            .arg("--target-dir")
            .arg(target_directory)
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        target_directory.join("debug/libpam_nrao_job.so")
    })
}

impl Sandbox {
    fn create(module: &Path) -> Self {
        // Protects the real directories even if `CHILD_VARIABLE` is set outside a child.
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        mount_tmpfs("/etc");
        // Before the other mounts, which may cover the target directory.
        fs::write(MODULE_PATH, "").unwrap();
        mount_bind(module, MODULE_PATH).unwrap();
        ["/run", "/var/lib", "/dev"].into_iter().for_each(mount_tmpfs);
        let sandbox = Self { syslog_socket: UnixDatagram::bind("/dev/log").unwrap() };
        sandbox.syslog_socket.set_nonblocking(true).unwrap();
        sandbox.write_file("/etc/nsswitch.conf", "passwd: files\ngroup: files\n");
        sandbox.write_file("/etc/passwd", PASSWD);
        sandbox.write_file("/etc/group", GROUP);
        sandbox
    }

    pub fn write_file(&self, path: impl AsRef<Path>, text: &str) {
        fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// Replaces `/proc` with one that has only `self/cgroup`, or with `None` nothing.
    pub fn set_cgroup(&self, cgroup: Option<&str>) {
        mount_tmpfs("/proc");
        if let Some(cgroup) = cgroup {
            self.write_file("/proc/self/cgroup", &format!("0::{cgroup}\n"));
        }
    }

    /// The module's syslog lines since the last call, each with its priority.
    pub fn take_log(&self) -> Vec<(i32, String)> {
        let (mut lines, mut buffer) = (Vec::new(), [0; 8192]);
        while let Ok(length) = self.syslog_socket.recv(&mut buffer) {
            // For example `<86>Jan  7 20:00:00 sshd: pam_nrao_job(sshd:account): TEXT`.
            let datagram = str::from_utf8(&buffer[..length]).unwrap();
            let Some((header, tail)) = datagram.split_once("pam_nrao_job(") else { continue };
            let code: i32 = header[1..].split_once('>').unwrap().0.parse().unwrap();
            assert_eq!(code & libc::LOG_FACMASK, libc::LOG_AUTHPRIV);
            lines.push((code & libc::LOG_PRIMASK, tail.split_once("): ").unwrap().1.into()));
        }
        lines
    }
}

fn mount_tmpfs(path: &str) {
    mount("tmpfs", path, "tmpfs", MountFlags::empty(), None).unwrap();
}

/// Detects that a file, or a file in a directory, is opened.
pub struct OpenWatcher(OwnedFd);

impl OpenWatcher {
    pub fn start(path: &str) -> Self {
        let descriptor = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
        inotify::add_watch(&descriptor, path, inotify::WatchFlags::OPEN).unwrap();
        Self(descriptor)
    }

    pub fn was_opened(&self) -> bool {
        rustix::io::ioctl_fionread(&self.0).unwrap() > 0
    }
}
