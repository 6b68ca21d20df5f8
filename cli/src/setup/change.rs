//! A change to a file that can be shown before it is applied.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::system::Host;
use crate::system::files::{read_optional, remove_file, replace_file};

/// Not in pam.d, where any file is a service.
pub const BACKUP_DIRECTORY: &str = "/var/lib/nrao-job";

/// `None` stands for no file.
pub struct FileChange {
    pub path: PathBuf,
    pub old: Option<String>,
    new: Option<String>,
}

impl FileChange {
    pub fn new(path: impl Into<PathBuf>, new: Option<&str>) -> Result<Self> {
        let path = path.into();
        Ok(Self { old: read_optional(&path)?, path, new: new.map(String::from) })
    }

    pub fn is_needed(&self) -> bool {
        self.old != self.new
    }

    pub fn has_new_file(&self) -> bool {
        self.new.is_some()
    }

    pub fn format_diff(&self) -> String {
        let get_name = |text: &Option<String>| match text {
            Some(_) => self.path.to_string_lossy(),
            None => "/dev/null".into(),
        };
        let [old, new] = [&self.old, &self.new].map(|text| text.as_deref().unwrap_or_default());
        let lines = similar::TextDiff::from_lines(old, new);
        lines.unified_diff().header(&get_name(&self.old), &get_name(&self.new)).to_string()
    }

    pub fn apply(&self) -> Result<()> {
        match &self.new {
            _ if !self.is_needed() => Ok(()),
            Some(text) => {
                fs_err::create_dir_all(self.path.parent().unwrap_or(Path::new("/")))?;
                replace_file(&self.path, text)
            }
            None => remove_file(&self.path).map(drop),
        }
    }
}

/// Saves `text` in `BACKUP_DIRECTORY`, under the file name of `original` plus `extension`.
pub fn write_backup(host: &Host, original: &Path, extension: &str, text: &str) -> Result<()> {
    let backup = host.resolve(BACKUP_DIRECTORY).join(original.file_name().unwrap_or_default());
    FileChange::new(backup.with_added_extension(extension), Some(text))?.apply()
}
