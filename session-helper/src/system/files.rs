//! Small files under `/run` and in the kernel's file systems.

use std::io::{self, Read, Write};
use std::path::Path;

/// Writes a file so that readers see either the old or the new contents, also after a crash.
pub fn write_atomically(path: &Path, contents: &[u8]) -> io::Result<()> {
    let temporary_path = path.with_added_extension("new");
    fs_err::write(&temporary_path, contents)?;
    fs_err::rename(temporary_path, path)
}

/// procfs and cgroupfs report `st_size` 0, so `fs::read` starts with small reads.
pub(super) fn read_kernel_file(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(1024);
    std::fs::File::open(path)?.take(u64::MAX).read_to_end(&mut bytes).map(|_| bytes)
}

/// Writes without `O_CREAT` or `O_TRUNC`, as for a file in procfs or cgroupfs.
pub fn write_existing(path: &Path, value: &str) -> io::Result<()> {
    fs_err::OpenOptions::new().write(true).open(path)?.write_all(value.as_bytes())
}

/// `None` for a file that is missing, or whose cgroup was removed while it was open.
pub fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
        result => result.map(Some),
    }
}
