//! A temporary directory of service files, for tests.

use nrao_config::node::NodeConfig;
use tempfile::TempDir;

use super::evaluate::Evaluator;
use super::expand::PamFiles;
use crate::system::Host;

pub struct Fixture {
    pub files: PamFiles,
    _directory: TempDir,
}

impl Fixture {
    /// `DIR` in a text stands for the directory.
    pub fn new(texts: &[(&str, &str)]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().canonicalize().unwrap();
        for (name, text) in texts {
            std::fs::write(path.join(name), text.replace("DIR", path.to_str().unwrap())).unwrap();
        }
        Self { files: PamFiles::from_directory(path), _directory: directory }
    }
}

/// Every module is installed, and nobody is exempt.
pub fn create_evaluator() -> Evaluator {
    Evaluator {
        uid_min: 1000,
        is_audit: false,
        is_installed: |_, _| true,
        ..Evaluator::new(&Host::default(), NodeConfig::default())
    }
}
