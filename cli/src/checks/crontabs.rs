//! The crontabs and at jobs that stop running once cron and at need a job.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use nix::unistd::User;
use nrao_protocol::ids::Uid;
use nrao_protocol::paths::CONFIG;

use crate::pam_stack::evaluate::Evaluator;
use crate::system::Host;
use crate::system::accounts::{find_user_by_name, find_user_by_uid};
use crate::system::files::read_text;

/// Debian's, RHEL's and SUSE's. A crontab has its user's name, and an at job is its user's file.
const CRONTAB_DIRECTORIES: [&str; 3] =
    ["/var/spool/cron/crontabs", "/var/spool/cron", "/var/spool/cron/tabs"];
const AT_DIRECTORIES: [&str; 3] = ["/var/spool/cron/atjobs", "/var/spool/at", "/var/spool/atjobs"];

pub fn require_none_affected(host: &Host, evaluator: &Evaluator) -> Result<()> {
    let affected = list_entries(host).into_iter().filter(|(user, _)| evaluator.requires_job(user));
    let lines: BTreeSet<_> =
        affected.map(|(user, path)| format!("    {}: {}\n", user.name, path.display())).collect();
    ensure!(
        lines.is_empty(),
        "these crontabs and at jobs would run only while their owner has a job on this node:\n\n{}\n\
         Add the owners to exempt_users in {CONFIG}, or run `nrao-job enable` with --confine-crontabs.",
        lines.into_iter().collect::<String>()
    );
    Ok(())
}

fn list_entries(host: &Host) -> Vec<(User, PathBuf)> {
    let mut entries = Vec::new();
    for path in list_files(host, &CRONTAB_DIRECTORIES) {
        let has_entries = read_text(&path).map_or(true, |text| text.lines().any(is_schedule));
        let user = path.file_name().and_then(|name| find_user_by_name(name.to_str()?));
        entries.extend(user.filter(|_| has_entries).map(|user| (user, path)));
    }
    for path in list_files(host, &AT_DIRECTORIES) {
        let owner = path.metadata().ok().and_then(|file| find_user_by_uid(Uid(file.uid())));
        entries.extend(owner.map(|user| (user, path)));
    }
    for path in list_files(host, &["/etc/cron.d"]).into_iter().chain([host.resolve("/etc/crontab")])
    {
        let text = read_text(&path).unwrap_or_default();
        entries.extend(
            text.lines()
                .filter_map(parse_user_field)
                .filter_map(find_user_by_name)
                .map(|user| (user, path.clone())),
        );
    }
    entries
}

fn list_files(host: &Host, directories: &[&str]) -> Vec<PathBuf> {
    let paths = directories.iter().flat_map(|directory| host.list_directory(directory));
    paths.filter(|path| path.is_file()).collect()
}

/// cronie accepts a `-` before the schedule.
fn is_schedule(line: &str) -> bool {
    line.trim_start().starts_with(|c: char| c.is_ascii_digit() || "*@-~".contains(c))
}

/// The user in a line of a system crontab.
fn parse_user_field(line: &str) -> Option<&str> {
    let field_count = if line.trim_start().starts_with('@') { 1 } else { 5 };
    line.split_whitespace().nth(field_count).filter(|_| is_schedule(line))
}

#[cfg(test)]
mod tests {
    #[test]
    fn user_field_follows_either_kind_of_schedule() {
        let text = "# * * * * * a x\r\nPATH=a b c d e f\n\n */5\t1 * * mon ann run\r\n@reboot bob run\n* * *\n";
        assert_eq!(
            text.lines().filter_map(super::parse_user_field).collect::<Vec<_>>(),
            ["ann", "bob"]
        );
    }
}
