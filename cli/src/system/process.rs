//! The processes in `/proc`.

use std::collections::BTreeMap;
use std::path::Path;

use nrao_protocol::ids::Uid;

use super::Host;
use super::files::read_text;

pub struct Process {
    pub name: String,
    /// The real uid.
    pub uid: Uid,
    pub parent_pid: u32,
    pub is_zombie: bool,
}

/// By pid.
pub fn list_processes(host: &Host) -> BTreeMap<u32, Process> {
    host.list_directory("/proc").iter().filter_map(|directory| read_process(directory)).collect()
}

fn read_process(directory: &Path) -> Option<(u32, Process)> {
    let pid = directory.file_name()?.to_str()?.parse().ok()?;
    let status = read_text(&directory.join("status")).ok()?;
    let get_field =
        |key: &str| status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(":\t"));
    let process = Process {
        name: get_field("Name")?.into(),
        uid: get_field("Uid")?.split('\t').next()?.parse().ok()?,
        parent_pid: get_field("PPid")?.parse().ok()?,
        is_zombie: get_field("State")?.starts_with('Z'),
    };
    Some((pid, process))
}
