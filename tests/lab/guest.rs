//! Builds a guest's image and starts QEMU on it.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::{Accelerator, get_repository_root, run_command};

#[derive(Clone, Copy, PartialEq)]
pub struct Platform {
    pub name: &'static str,
    suite: &'static str,
    /// Files in `vagrant/packages`.
    package_lists: &'static [&'static str],
    pub cgroup_v2: bool,
}

pub const DEBIAN_13: Platform = Platform {
    name: "debian13",
    suite: "trixie",
    package_lists: &["node", "desktop", "site"],
    cgroup_v2: true,
};
pub const DEBIAN_12: Platform = Platform {
    name: "debian12",
    suite: "bookworm",
    package_lists: &["node", "desktop"],
    cgroup_v2: false,
};
/// Debian 11's Slurm does not support cgroup v2.
pub const DEBIAN_12_V2: Platform = Platform { name: "debian12_v2", cgroup_v2: true, ..DEBIAN_12 };
pub const DEBIAN_11: Platform =
    Platform { name: "debian11", suite: "bullseye", package_lists: &["node"], cgroup_v2: false };
/// Only Debian 13 has HTCondor, and only an older kernel has the v1 memory controller.
pub const DEBIAN_13_V1: Platform = Platform { name: "debian13_v1", cgroup_v2: false, ..DEBIAN_13 };
pub const WITH_GNOME: Platform =
    Platform { name: "gnome", package_lists: &["node", "desktop", "gnome"], ..DEBIAN_13 };

pub const WITH_SELINUX: Platform =
    Platform { name: "selinux", package_lists: &["node", "selinux"], ..DEBIAN_13 };

pub const WITH_KERBEROS: Platform =
    Platform { name: "kerberos", package_lists: &["node", "kerberos"], ..DEBIAN_13 };

pub fn find_free_port() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr());
    listener.expect("a free port").port()
}

/// Returns the directory of the image, which is built only once.
fn build_image(platform: Platform) -> PathBuf {
    let cache = std::env::var("NRAO_CACHE").expect("make sets NRAO_CACHE");
    // A second build of the same image would replace the ssh key of a guest that has just booted.
    let lock_name = format!("{}+{}.lock", platform.suite, platform.package_lists.join("+"));
    let lock = fs::create_dir_all(&cache)
        .and_then(|()| fs::File::create(Path::new(&cache).join(lock_name)));
    let _lock = lock.and_then(|file| file.lock().map(|()| file)).expect("the image's lock file");
    let mut builder = Command::new(get_repository_root().join("tests/lab/build-image.sh"));
    builder.args([&format!("{cache}/guests"), platform.suite]).args(platform.package_lists);
    run_command(builder.stderr(Stdio::inherit())).assert_success().into()
}

/// Starts the guest, and writes its console log and an `ssh_config` for it in `directory`. Its
/// second NIC connects to the guest of `peer_directory`, or listens for a peer.
pub fn start(
    platform: Platform,
    accelerator: Accelerator,
    directory: &Path,
    peer_directory: Option<&Path>,
) -> Child {
    let image = build_image(platform);
    let kernel_image =
        if platform == DEBIAN_13_V1 { build_image(DEBIAN_12) } else { image.clone() };

    let port = find_free_port();
    // Without keepalives, a connection to a guest that has crashed would hang.
    let ssh_config = format!(
        "Host node\nHostName 127.0.0.1\nPort {port}\nIdentityFile {:?}\nIdentitiesOnly yes\n\
         IdentityAgent none\nUserKnownHostsFile {:?}\nStrictHostKeyChecking accept-new\n\
         KexAlgorithms curve25519-sha256\nNumberOfPasswordPrompts 1\n\
         ServerAliveInterval 15\nServerAliveCountMax 40\n",
        image.join("key"),
        directory.join("known_hosts"),
    );
    fs::write(directory.join("ssh_config"), ssh_config).expect("ssh_config");

    // `norandmaps` lets TCG reuse its translations of a program across runs.
    let kernel_arguments = format!(
        "root=/dev/vda rw console=ttyS0 quiet mitigations=off norandmaps init_on_alloc=0 \
         systemd.unified_cgroup_hierarchy={} {}",
        u8::from(platform.cgroup_v2),
        match platform {
            WITH_SELINUX => "security=selinux",
            DEBIAN_13_V1 => "SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1",
            _ => "",
        }
    );
    let log = fs::File::create(directory.join("qemu.log")).expect("qemu.log");
    let mut qemu = Command::new("qemu-system-x86_64");
    qemu.current_dir(image).args(accelerator.format_qemu_arguments().split(' '));
    qemu.args(["-smp", "2", "-m", "3072", "-nodefaults", "-display", "none"]);
    qemu.arg("-kernel")
        .arg(kernel_image.join("kernel"))
        .arg("-initrd")
        .arg(kernel_image.join("initrd"));
    qemu.args(["-append", &kernel_arguments]);
    qemu.args([
        "-drive",
        "file=disk,format=raw,if=virtio,snapshot=on",
        "-device",
        "virtio-rng-pci",
    ]);
    qemu.arg("-serial").arg(format!("file:{}", directory.join("console.log").display()));
    // `restrict=on` blocks outgoing connections, and sshd is forwarded on the host's loopback only.
    qemu.arg("-nic");
    qemu.arg(format!("user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22"));
    let peer_network = match peer_directory {
        Some(other) => {
            let port = fs::read_to_string(other.join("peer-port")).expect("the other guest's port");
            format!("mac=52:54:00:00:77:02,connect=127.0.0.1:{port}")
        }
        None => {
            let port = find_free_port();
            fs::write(directory.join("peer-port"), port.to_string()).expect("a file");
            format!("mac=52:54:00:00:77:01,listen=127.0.0.1:{port}")
        }
    };
    qemu.arg("-nic").arg(format!("socket,model=virtio-net-pci,{peer_network}"));
    qemu.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn().expect("qemu-system-x86_64")
}
