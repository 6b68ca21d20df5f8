//! sshd's effective configuration.

use std::process::Command;

use anyhow::Result;

use super::Host;
use super::command::run_with_stdin;

/// In lower case.
pub struct SshdConfig(String);

impl SshdConfig {
    pub fn read(host: &Host) -> Result<Self> {
        let run_sshd =
            |option| run_with_stdin(Command::new(host.resolve("/usr/sbin/sshd")).arg(option), "");
        // -T needs /run/sshd, which a socket-activated sshd creates late. -G needs OpenSSH 9.3.
        Ok(Self(run_sshd("-G").or_else(|_| run_sshd("-T"))?.to_lowercase()))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '))
    }

    /// The `authfail` value of `PerSourcePenalties`.
    pub fn get_authfail_seconds(&self) -> Option<f64> {
        let mut penalties = self.get("persourcepenalties")?.split(' ');
        penalties.find_map(|penalty| penalty.strip_prefix("authfail:")?.parse().ok())
    }
}
