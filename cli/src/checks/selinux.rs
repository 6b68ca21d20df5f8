//! Checks of the loaded SELinux policy. The kernel computes each decision, so nothing is denied or
//! audited.

use std::collections::BTreeSet;
use std::io::{Read, Write};

use nrao_protocol::finding::Finding;
use nrao_protocol::paths::LOGIN_SOCKET;

use crate::setup::htcondor::needs_selinux_boolean;
use crate::system::Host;
use crate::system::files::read_text;
use crate::system::process::list_processes;

const HELPER_CONTEXT: &str = "system_u:system_r:nrao_job_t:s0";
/// From RHEL 10, PAM runs in this domain. It exists only while someone is logged in.
const SSHD_SESSION_CONTEXT: &str = "system_u:system_r:sshd_session_t:s0";
const LOAD_ADVICE: &str = "Load it: see SELinux in the administration page.";
/// In the flags of an access decision.
const PERMISSIVE_DOMAIN: u32 = 1;

pub fn check_module_loaded(host: &Host) -> Option<Finding> {
    let problem = "the SELinux module nrao_job is not loaded, so sshd may not reach the helper";
    create_finding(host, problem, LOAD_ADVICE).filter(|_| !is_defined(host, HELPER_CONTEXT))
}

pub fn check_policy(host: &Host) -> Vec<Finding> {
    if !host.exists("/sys/fs/selinux/enforce") || !is_defined(host, HELPER_CONTEXT) {
        return check_module_loaded(host).into_iter().collect();
    }
    let problem = "SELinux keeps the helper from querying HTCondor";
    let boolean = create_finding(host, problem, "Run `setsebool -P nrao_job_uses_htcondor on`.");
    check_sshd_access(host)
        .into_iter()
        .chain(boolean.filter(|_| needs_selinux_boolean(host)))
        .collect()
}

/// Root's shell reaches the helper whatever the policy allows sshd.
fn check_sshd_access(host: &Host) -> Option<Finding> {
    let processes = list_processes(host);
    let list_contexts = |names: &[&str]| -> BTreeSet<String> {
        let matches =
            processes.iter().filter(|(_, p)| p.uid.is_root() && names.contains(&&*p.name));
        let paths = matches.map(|(pid, _)| host.resolve(format!("/proc/{pid}/attr/current")));
        paths.flat_map(|path| read_text(&path)).map(|text| trim_context(&text)).collect()
    };
    let mut sources = list_contexts(&["sshd", "sshd-session"]);
    sources.extend(is_defined(host, SSHD_SESSION_CONTEXT).then(|| SSHD_SESSION_CONTEXT.into()));
    // The kernel truncates a process's name to 15 bytes.
    let helper = list_contexts(&["nrao-session-he"]).pop_first()?;
    let mut label = [0; 256];
    let length = rustix::fs::getxattr(host.resolve(LOGIN_SOCKET), "security.selinux", &mut label);
    let socket = trim_context(&String::from_utf8_lossy(label.get(..length.ok()?)?));

    let requests = [(&socket, "sock_file", "write"), (&helper, "unix_stream_socket", "connectto")];
    sources.iter().find_map(|source| {
        let (target, class, permission) =
            requests.into_iter().find(|(target, class, permission)| {
                is_allowed(host, [source, target], class, permission) == Some(false)
            })?;
        let problem = format!(
            "SELinux keeps sshd from reaching the helper, so users are refused: \
             {source} has no {class} {permission} permission on {target}"
        );
        let fix = "Run `restorecon -R /usr/sbin /run/nrao-job`, and restart sshd and the helper. \
                   If that does not help, load this package's policy module again.";
        create_finding(host, &problem, fix)
    })
}

fn trim_context(text: &str) -> String {
    text.trim_end_matches(['\0', '\n']).into()
}

/// `None` without SELinux.
fn create_finding(host: &Host, problem: &str, fix: &str) -> Option<Finding> {
    let is_enforcing = read_text(&host.resolve("/sys/fs/selinux/enforce")).ok()?.trim() == "1";
    let create = if is_enforcing { Finding::serious } else { Finding::warning };
    Some(create("selinux", problem, fix))
}

/// The kernel accepts only a context that the loaded policy defines.
fn is_defined(host: &Host, context: &str) -> bool {
    std::fs::write(host.resolve("/sys/fs/selinux/context"), context).is_ok()
}

fn is_allowed(
    host: &Host,
    [source, target]: [&str; 2],
    class: &str,
    permission: &str,
) -> Option<bool> {
    let read_number = |file: &str| {
        let path = host.resolve(format!("/sys/fs/selinux/class/{class}/{file}"));
        read_text(&path).ok()?.trim_end_matches(['\0', '\n']).parse::<u32>().ok()
    };
    let (index, bit) = (read_number("index")?, read_number(&format!("perms/{permission}"))?);
    let path = host.resolve("/sys/fs/selinux/access");
    let mut file = std::fs::File::options().read(true).write(true).open(path).ok()?;
    file.write_all(format!("{source} {target} {index}").as_bytes()).ok()?;
    let mut response = String::new();
    file.read_to_string(&mut response).ok()?;
    parse_decision(&response, bit)
}

/// The first field is the mask of allowed permissions, whose bits count from 1, and the last the flags.
fn parse_decision(response: &str, bit: u32) -> Option<bool> {
    let fields = || response.split_whitespace().map(|field| u32::from_str_radix(field, 16).ok());
    let (allowed, flags) = (fields().next()??, fields().next_back()??);
    Some(allowed.checked_shr(bit.checked_sub(1)?)? & 1 == 1 || flags & PERMISSIVE_DOMAIN != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn permission_needs_its_bit_or_a_permissive_domain() {
        let decide = |bit, flags| parse_decision(&format!("14 ffffffff 0 ffffffff 7 {flags}"), bit);
        let decisions = [decide(3, 0), decide(4, 0), decide(4, 1), decide(0, 0)];
        assert_eq!(decisions, [Some(true), Some(false), Some(true), None]);
    }
}
