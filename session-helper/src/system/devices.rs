//! The node's character devices, and which of them a cgroup may not use.
//!
//! Neither cgroup version shows what a scheduler has denied, so a child process joins the cgroup
//! and calls access(2), which never reaches a driver.

use std::collections::BTreeSet;
use std::error::Error;
use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use nix::errno::Errno;
use nix::unistd::{AccessFlags, Pid, access};
use rustix::fs::{AtFlags, CWD, FileType, Statx, StatxFlags, statx};

use super::cgroup::Cgroup;
use super::files::write_existing;
use super::mount_table::MountTable;
use super::{Result, command};
use crate::model::{DeviceFiles, DeviceId, DeviceSet};

pub(super) const ALLOW_ALL: [&str; 2] = ["block-*", "char-*"];
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// The first systemd whose `DeviceAllow=` accepts device numbers, and works on cgroup v2.
pub(super) const MIN_VERSION_FOR_NUMBERS: u32 = 240;
/// The kernel gives a new driver, such as nvidia-uvm, the highest free major number of these.
const DYNAMIC_MAJORS: [RangeInclusive<u64>; 2] = [234..=254, 480..=511];
/// `/dev/nvidia-modeset` and `/dev/nvidiactl`, which share the major number of the GPUs.
const NVIDIA_CONTROL_DEVICES: [DeviceId; 2] = [DeviceId(195, 254), DeviceId(195, 255)];

pub(super) fn list_device_files() -> io::Result<DeviceFiles> {
    list_device_files_with(MountTable::parse(&fs_err::read("/proc/self/mountinfo")?))
}

fn list_device_files_with(mounts: MountTable) -> io::Result<DeviceFiles> {
    // Even the lookup of a mount point can send a request to its server.
    let skipped_paths = mounts.list_mount_points_except(&["devtmpfs", "tmpfs"]);
    let get_filesystem = |status: &Statx| (status.stx_dev_major, status.stx_dev_minor);
    let filesystem = get_filesystem(&stat_cached("/dev".as_ref(), AtFlags::empty())?);
    let (mut files, mut directories) = (DeviceFiles::new(), vec![PathBuf::from("/dev")]);
    while let Some(directory) = directories.pop() {
        let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
        // Most entries are symlinks, which `d_type` shows without a system call.
        let entries = entries.filter(|entry| entry.file_type().is_ok_and(|t| !t.is_symlink()));
        for path in entries.map(|entry| entry.path()).filter(|path| !skipped_paths.contains(path)) {
            let Ok(status) = stat_cached(&path, AtFlags::SYMLINK_NOFOLLOW) else { continue };
            // Users can write to the other file systems there, such as `/dev/shm`.
            if get_filesystem(&status) != filesystem {
                continue;
            }
            let is_directory = FileType::from_raw_mode(status.stx_mode.into()).is_dir();
            if is_directory && status.stx_uid == 0 && status.stx_mode & 0o002 == 0 {
                directories.push(path);
            } else if let Some(device) = get_character_device(&status) {
                files.insert(device, path);
            }
        }
    }
    Ok(files)
}

/// Does not query the server of an NFS or FUSE mount.
fn stat_cached(path: &Path, flags: AtFlags) -> io::Result<Statx> {
    let flags = flags | AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT;
    Ok(statx(CWD, path, flags, StatxFlags::TYPE | StatxFlags::MODE | StatxFlags::UID)?)
}

/// `None` unless the file is a character device.
pub fn read_device_id(file: &Path) -> Option<DeviceId> {
    get_character_device(&stat_cached(file, AtFlags::empty()).ok()?)
}

fn get_character_device(status: &Statx) -> Option<DeviceId> {
    let device = DeviceId(status.stx_rdev_major.into(), status.stx_rdev_minor.into());
    FileType::from_raw_mode(status.stx_mode.into()).is_char_device().then_some(device)
}

pub fn select_gpu_files(files: &DeviceFiles) -> Vec<PathBuf> {
    let select_numbered = |prefix: &str| -> Vec<_> {
        let is_match = |path: &&PathBuf| {
            let suffix = path.to_str().and_then(|path| path.strip_prefix(prefix));
            suffix.is_some_and(|suffix| suffix.parse::<u32>().is_ok())
        };
        files.values().filter(is_match).cloned().collect()
    };
    // An NVIDIA GPU has a render node too, which the schedulers do not restrict.
    let by_driver = ["/dev/nvidia", "/dev/dri/renderD"].map(select_numbered);
    by_driver.into_iter().find(|files| !files.is_empty()).unwrap_or_default()
}

/// `cgroups` are one job's or one user manager's. `program` is the helper's executable.
pub(super) fn probe_denied_devices(cgroups: &[Cgroup], program: &Path) -> Result<DeviceSet> {
    let Some(job) = cgroups.iter().find(|c| c.is_v2() || c.has_v1_controller("devices")) else {
        return Ok(DeviceSet::new());
    };
    // On v2 an inner cgroup cannot contain processes. Probes can overlap, and a user who owns the
    // parent must not be able to create the cgroup first.
    let name = format!("nrao-probe-{:x}", getrandom::u64().map_err(io::Error::other)?);
    let target = if job.is_v2() { job.child(name) } else { job.clone() };
    if job.is_v2() {
        target.create()?;
    }
    let output =
        command::read_stdout(Command::new(program).arg("probe").arg(&target.path), PROBE_TIMEOUT);
    if job.is_v2() {
        let _ = std::fs::remove_dir(&target.path);
    }
    Ok(serde_json::from_str(&output?).map_err(io::Error::from)?)
}

/// `nrao-session-helper probe CGROUP`.
pub fn run_probe(cgroup: &str) -> std::result::Result<(), Box<dyn Error>> {
    let mut files = list_device_files()?;
    write_existing(&Path::new(cgroup).join("cgroup.procs"), "0")?;
    files.retain(|_, file| access(file, AccessFlags::R_OK) == Err(Errno::EPERM));
    Ok(serde_json::to_writer(io::stdout(), &files.into_keys().collect::<Vec<_>>())?)
}

/// `None` if the process has more than `max_descriptors`.
pub(super) fn read_open_devices(pid: Pid, max_descriptors: usize) -> Option<DeviceSet> {
    let listing = std::fs::read_dir(format!("/proc/{pid}/fd"));
    let mut descriptors = listing.into_iter().flatten().flatten().map(|entry| entry.path());
    // Other files may be on a hung mount. So may those below `/dev`, where users can mount FUSE.
    let is_in_dev = |link: &PathBuf| link.read_link().is_ok_and(|file| file.starts_with("/dev"));
    let devices = (descriptors.by_ref().take(max_descriptors).filter(is_in_dev))
        .filter_map(|link| read_device_id(&link))
        .collect();
    descriptors.next().is_none().then_some(devices)
}

/// The major numbers, and the single devices, that a GPU's driver may create on first use. A job
/// can use them, as schedulers deny only devices that exist.
fn list_future_devices(denied: &DeviceSet) -> (Vec<u64>, Vec<DeviceId>) {
    let is_allowed = |major: &u64| denied.iter().all(|device| device.0 != *major);
    let controls = NVIDIA_CONTROL_DEVICES.into_iter().filter(|device| !denied.contains(device));
    (DYNAMIC_MAJORS.into_iter().flatten().filter(is_allowed).collect(), controls.collect())
}

/// For the v1 `cgroup` of a systemd that can allow only the devices and drivers that exist.
pub(super) fn allow_future_devices(cgroup: &Cgroup, denied: &DeviceSet) {
    // The kernel rejects what the site has denied to a parent slice.
    let allow = |numbers: &str| drop(cgroup.write("devices.allow", &format!("c {numbers} rwm")));
    if denied.is_empty() {
        return allow("*:*");
    }
    let (majors, devices) = list_future_devices(denied);
    majors.iter().for_each(|major| allow(&format!("{major}:*")));
    devices.iter().for_each(|DeviceId(major, minor)| allow(&format!("{major}:{minor}")));
}

/// The entries of `DeviceAllow=`, as systemd has no deny list.
pub(super) fn build_allow_list(
    denied: &DeviceSet,
    present: &DeviceFiles,
    systemd_version: u32,
) -> Vec<String> {
    if denied.is_empty() {
        return ALLOW_ALL.map(String::from).into();
    }
    let has_denied_minor = |major: u64| denied.iter().any(|device| device.0 == major);
    let mut allowed = BTreeSet::from(["block-*".into(), "char-pts".into()]);
    let others = present.iter().filter(|(device, _)| !denied.contains(device));
    allowed.extend(others.map(|(&DeviceId(major, minor), file)| match has_denied_minor(major) {
        _ if systemd_version < MIN_VERSION_FOR_NUMBERS => file.to_string_lossy().into(),
        true => format!("/dev/char/{major}:{minor}"),
        false => format!("char-{major}"),
    }));
    if systemd_version >= MIN_VERSION_FOR_NUMBERS {
        let (majors, devices) = list_future_devices(denied);
        allowed.extend(majors.iter().map(|major| format!("char-{major}")));
        allowed.extend(devices.iter().map(|device| format!("/dev/char/{}:{}", device.0, device.1)));
    }
    allowed.into_iter().filter(|entry: &String| !entry.contains(char::is_whitespace)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mount_point_of_a_network_file_system_is_not_accessed() {
        assert_eq!(list_device_files().unwrap()[&DeviceId(1, 5)], Path::new("/dev/zero"));
        let mounts = MountTable::parse(b"9 1 0:32 / /dev/zero rw - nfs server:/x rw\n");
        let files = list_device_files_with(mounts).unwrap();
        assert!(files.contains_key(&DeviceId(1, 3)) && !files.contains_key(&DeviceId(1, 5)));
    }

    #[test]
    fn render_nodes_are_gpus_only_without_nvidia_devices() {
        let select = |names: &[&str]| {
            let files = (0..).zip(names).map(|(minor, name)| (DeviceId(195, minor), name.into()));
            select_gpu_files(&files.collect())
        };
        let names = ["/dev/nvidiactl", "/dev/dri/renderD128", "/dev/nvidia0"];
        assert_eq!(select(&names), [Path::new(names[2])]);
        assert_eq!(select(&names[..2]), [Path::new(names[1])]);
    }

    #[test]
    fn open_devices_are_unknown_beyond_max_descriptors() {
        let _files = [(); 2].map(|()| std::fs::File::open("/dev/zero").unwrap());
        assert!(read_open_devices(Pid::this(), usize::MAX).unwrap().contains(&DeviceId(1, 5)));
        assert_eq!(read_open_devices(Pid::this(), 1), None);
    }

    #[test]
    fn future_devices_are_allowed_unless_they_share_a_denied_number() {
        let denied = [DeviceId(195, 255), DeviceId(511, 3)].into();
        let allowed = build_allow_list(&denied, &DeviceFiles::new(), 240);
        let entries =
            ["char-510", "char-511", "/dev/char/195:254", "/dev/char/195:255", "char-195"];
        assert_eq!(entries.map(|e| allowed.contains(&e.into())), [true, false, true, false, false]);
    }

    #[test]
    fn major_with_a_denied_device_is_listed_by_minor() {
        let present = [(1, 3), (1, 5), (195, 0), (195, 1), (195, 255)]
            .map(|(major, minor)| (DeviceId(major, minor), format!("/dev/d{minor}").into()))
            .into();
        let build = |denied, version| build_allow_list(denied, &present, version).join(" ");
        let (denied, none) = ([DeviceId(195, 1)].into(), DeviceSet::new());
        let majors: String = (234..=254).chain(480..=511).map(|n| format!("char-{n} ")).collect();
        let minors = "/dev/char/195:0 /dev/char/195:254 /dev/char/195:255";
        assert_eq!(build(&denied, 240), format!("{minors} block-* char-1 {majors}char-pts"));
        assert_eq!(build(&denied, 239), "/dev/d0 /dev/d255 /dev/d3 /dev/d5 block-* char-pts");
        assert_eq!(build(&none, 240), "block-* char-*");
    }
}
