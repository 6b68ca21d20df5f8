//! Reads, replaces and removes files.

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};

pub fn read_text(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy_owned(fs_err::read(path)?))
}

/// `None` if there is no such file.
pub fn read_optional(path: &Path) -> Result<Option<String>> {
    Ok(path.exists().then(|| fs_err::read_to_string(path)).transpose()?)
}

/// Replaces a file atomically, so that no login reads a partial one.
pub fn replace_file(path: &Path, text: &str) -> Result<()> {
    let write = || -> io::Result<()> {
        let target = path.canonicalize().unwrap_or(path.into());
        let mode = target.metadata().map_or(0o644, |existing| existing.permissions().mode());
        let directory = target.parent().unwrap_or(Path::new("/"));
        let mut temporary = tempfile::NamedTempFile::new_in(directory)?;
        temporary.write_all(text.as_bytes())?;
        temporary.as_file().set_permissions(PermissionsExt::from_mode(mode))?;
        temporary.as_file().sync_all()?;
        temporary.persist(&target).map(drop).map_err(|failure| failure.error)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Returns whether there was a file to remove.
pub fn remove_file(path: &Path) -> Result<bool> {
    match fs_err::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        result => Ok(result.map(|()| true)?),
    }
}
