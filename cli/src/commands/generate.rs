//! `nrao-job generate`: the manual pages and shell completions.

use std::path::Path;

use anyhow::Result;
use clap_complete::Shell;

pub fn run(command: clap::Command, output_directory: &Path) -> Result<()> {
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut command.clone(), "nrao-job", output_directory)?;
    }
    Ok(clap_mangen::generate_to(command, output_directory)?)
}
