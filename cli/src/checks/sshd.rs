//! Checks of sshd's configuration.

use anyhow::Result;
use nrao_protocol::finding::Finding;

use crate::setup::sshd_penalties::plan_drop_in;
use crate::system::Host;
use crate::system::sshd::SshdConfig;

pub fn check_pam_usage(config: &Result<SshdConfig>) -> Option<Finding> {
    let fix = "Set `UsePAM yes` in sshd_config, and reload sshd.";
    let config = match config {
        Ok(config) => config,
        Err(error) => {
            return Some(Finding::warning("sshd", format!("UsePAM is not known: {error:#}"), fix));
        }
    };
    if config.get("usepam") == Some("no") {
        return Some(Finding::serious("sshd", "sshd never calls the module", fix));
    }
    let service = config.get("pamservicename").filter(|&service| service != "sshd")?;
    let problem = format!("sshd uses the PAM service {service:?}, and not the one with the module");
    Some(Finding::serious("sshd", problem, "Remove PAMServiceName from sshd_config."))
}

pub fn check_penalties(host: &Host, config: &SshdConfig, enable_advice: &str) -> Option<Finding> {
    let has_exempt_list =
        config.get("persourcepenaltyexemptlist").is_some_and(|list| list != "none");
    config.get_authfail_seconds().filter(|&seconds| seconds > 0.0 && !has_exempt_list)?;
    let problem =
        "after a few refused logins, sshd drops all connections from that address, root's too";
    let fix = match plan_drop_in(host, Some(config)).is_ok_and(|change| change.is_needed()) {
        true => enable_advice,
        false => {
            "In sshd_config, put authfail:0 in PerSourcePenalties, or the cluster's networks in \
             PerSourcePenaltyExemptList."
        }
    };
    Some(Finding::warning("sshd-penalties", problem, fix))
}
