//! The lab: boots real nodes in QEMU and drives them over ssh. Every unexpected result panics.

mod accelerator;
mod command;
pub mod desktop;
mod filter;
mod guest;
pub mod helper;
pub mod htcondor;
mod node;
mod scheduler;
pub mod slurm;

use std::path::{Path, PathBuf};

pub use accelerator::Accelerator;
pub use command::{BackgroundProcess, CommandResult, run_command};
pub use filter::NameFilter;
pub use guest::{
    DEBIAN_11, DEBIAN_12, DEBIAN_12_V2, DEBIAN_13, DEBIAN_13_V1, Platform, WITH_GNOME,
    WITH_KERBEROS, WITH_SELINUX, find_free_port,
};
pub use node::Node;
pub use scheduler::{Job, JobRequest, Scheduler};

pub fn get_repository_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the lab is in the repository")
}

/// An installation of another systemd on the host, to copy over the guest's.
pub fn get_custom_systemd_root() -> Option<String> {
    std::env::var("SYSTEMD_ROOT").ok().filter(|root| !root.is_empty())
}

/// The package that `make deb` or `make rpm` built.
pub fn find_package(format: &str) -> PathBuf {
    let files =
        std::fs::read_dir(get_repository_root().join("dist")).into_iter().flatten().flatten();
    let package_path =
        files.map(|file| file.path()).find(|path| path.extension() == Some(format.as_ref()));
    package_path.unwrap_or_else(|| panic!("dist/ has no package: run `make {format}`"))
}
