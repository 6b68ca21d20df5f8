//! Predicts whom an expanded stack admits, for `enable`, `doctor` and `explain`.

use std::path::PathBuf;

use anyhow::Result;
use nix::unistd::User;
use nrao_config::accounts::{is_system_account, read_uid_min};
use nrao_config::node::NodeConfig;
use nrao_config::options::{Action, Role};

use super::control::ReturnCode;
use super::dispatch::{Trace, trace_stack};
use super::expand::{Entry, Stack};
use super::lists;
use super::parse::Rule;
use super::subject::{Principal, Subject};
use crate::system::Host;

/// These check that an account exists and is valid, which every subject's is.
const ACCOUNT_MODULES: [&str; 7] = [
    "pam_unix.so",
    "pam_sss.so",
    "pam_ldap.so",
    "pam_krb5.so",
    "pam_winbind.so",
    "pam_nologin.so",
    "pam_faillock.so",
];

/// What a decision depends on besides the stack.
#[derive(Clone)]
pub struct Evaluator {
    pub host: Host,
    pub config: NodeConfig,
    pub is_audit: bool,
    pub uid_min: u32,
    /// Takes a module's path as it is written in a rule.
    pub is_installed: fn(&Host, &str) -> bool,
    /// A module to treat as missing.
    pub missing_module: Option<&'static str>,
    /// The locations of rules that are not assumed to pass when their result is not known.
    pub strict_locations: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Admitted,
    Refused(Cause),
    /// The cause is a rule whose result is not known.
    Unknown(Cause),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cause {
    /// `FILE:LINE`.
    pub location: String,
    pub is_list: bool,
}

impl From<&Entry> for Cause {
    fn from(entry: &Entry) -> Self {
        Self { location: entry.get_location(), is_list: lists::is_list(&entry.rule) }
    }
}

/// The paths of one subject through the account or the session rules.
pub struct Phase<'a> {
    pub entries: &'a [Entry],
    pub traces: Vec<Trace>,
}

impl Evaluator {
    pub fn new(host: &Host, config: NodeConfig) -> Self {
        Self {
            host: host.clone(),
            config,
            is_audit: host.is_audit(),
            uid_min: read_uid_min(),
            is_installed: is_module_installed,
            missing_module: None,
            strict_locations: Vec::new(),
        }
    }

    /// False for system accounts and exempt users.
    pub fn requires_job(&self, user: &User) -> bool {
        !is_system_account(user, self.uid_min) && !self.config.is_exempt(user)
    }

    /// The account phase, and then the session phase.
    pub fn trace<'a>(&self, stack: &'a Stack, subject: &Subject) -> Result<[Phase<'a>; 2]> {
        let trace_phase = |entries: &'a [Entry]| -> Result<Phase<'a>> {
            let traces =
                trace_stack(entries, |entry| self.list_codes(entry, &stack.service, subject))?;
            Ok(Phase { entries, traces })
        };
        Ok([trace_phase(&stack.account)?, trace_phase(&stack.session)?])
    }

    pub fn evaluate(&self, stack: &Stack, subject: &Subject) -> Result<Decision> {
        Ok(match self.trace(stack, subject)?.map(|phase| phase.get_decision(&stack.service)) {
            [refused @ Decision::Refused(_), _] | [_, refused @ Decision::Refused(_)] => refused,
            [Decision::Admitted, other] | [other, _] => other,
        })
    }

    /// Everyone whom the stack's lists name.
    pub fn list_principals(&self, stack: &Stack) -> Vec<Principal> {
        let rules =
            stack.list_entries().map(|entry| &entry.rule).filter(|rule| lists::is_list(rule));
        let lists = rules.filter_map(|rule| lists::list_principals(&self.host, rule, self.uid_min));
        let mut principals: Vec<_> = lists.flatten().collect();
        principals.sort();
        principals.dedup();
        principals
    }

    /// A site's own check, such as `required pam_time.so`, is assumed to pass: it applies with or
    /// without the module. Where a result that is not known can skip a rule, both results count.
    fn list_codes(&self, entry: &Entry, service: &str, subject: &Subject) -> Vec<ReturnCode> {
        let rule = &entry.rule;
        if subject.may_be_expired
            && rule.get_module_name() == "pam_unix.so"
            && rule.get_type() == "account"
        {
            return vec![ReturnCode::Success, ReturnCode::NewAuthtokReqd];
        }
        let can_only_refuse = rule.get_control().is_some_and(|control| control.can_only_refuse());
        match self.predict(rule, service, subject) {
            Some(code) => vec![code],
            None if can_only_refuse && !self.strict_locations.contains(&entry.get_location()) => {
                vec![ReturnCode::Success]
            }
            None => vec![ReturnCode::Success, lists::get_failure_code(rule)],
        }
    }

    /// `None` if it is not known.
    pub(super) fn predict(
        &self,
        rule: &Rule,
        service: &str,
        subject: &Subject,
    ) -> Option<ReturnCode> {
        let name = rule.get_module_name();
        let denied =
            if rule.get_type() == "session" { ReturnCode::SessionErr } else { ReturnCode::AuthErr };
        let from_bool =
            |is_success| if is_success { ReturnCode::Success } else { ReturnCode::PermDenied };
        Some(match name {
            _ if self.missing_module == Some(name)
                || !(self.is_installed)(&self.host, rule.get_module_path()) =>
            {
                ReturnCode::ModuleUnknown
            }
            _ if rule.is_own_module() || rule.is_slurm_module() => {
                self.predict_job_check(rule, service, subject)
            }
            _ if lists::is_list(rule) => lists::predict(&self.host, rule, subject, service)?,
            _ if ACCOUNT_MODULES.contains(&name) => ReturnCode::Success,
            // pam_rootok tests the uid of sshd itself.
            "pam_permit.so" | "pam_rootok.so" => ReturnCode::Success,
            "pam_deny.so" => denied,
            "pam_localuser.so" if rule.get_arguments().is_empty() => {
                from_bool(subject.is_in_etc_passwd?)
            }
            "pam_usertype.so" if rule.get_arguments() == ["issystem"] => {
                match subject.uid < self.uid_min {
                    true => ReturnCode::Success,
                    false => ReturnCode::AuthErr,
                }
            }
            _ => return None,
        })
    }

    fn predict_job_check(&self, rule: &Rule, service: &str, subject: &Subject) -> ReturnCode {
        let (options, is_session) = (rule.get_options(), rule.get_type() == "session");
        let is_ignored = match rule.get_module_name() {
            "pam_slurm.so" if subject.uid == 0 => return ReturnCode::Success,
            "pam_slurm.so" => false,
            "pam_slurm_adopt.so" => subject.uid == 0 || !options.applies_to_service(service),
            _ => {
                let has_hook =
                    options.role == Role::Login || (options.role == Role::Cron && is_session);
                self.is_audit
                    || subject.is_exempt(&self.config)
                    || !options.applies_to_service(service)
                    || !has_hook
            }
        };
        match subject.job.map_err(|reason| options.get_action(reason)) {
            _ if is_ignored => ReturnCode::Ignore,
            Ok(()) | Err(Action::Allow) => ReturnCode::Success,
            Err(Action::Ignore) => ReturnCode::Ignore,
            Err(Action::Deny) if is_session => ReturnCode::SessionErr,
            Err(Action::Deny) => ReturnCode::PermDenied,
        }
    }
}

impl Phase<'_> {
    pub fn get_decision(&self, service: &str) -> Decision {
        let (passed, failed): (Vec<_>, Vec<_>) = self.traces.iter().partition(|t| t.is_success());
        let get_cause = |index: Option<usize>| {
            let whole_file =
                || Cause { location: format!("{}/{service}", super::DIRECTORY), is_list: false };
            index.map_or_else(whole_file, |index| Cause::from(&self.entries[index]))
        };
        match (passed.first(), failed.first()) {
            (_, None) => Decision::Admitted,
            (None, Some(failure)) => {
                let index = failure.get_deciding_index();
                let is_refusal = |&(called, code): &(usize, ReturnCode)| {
                    let control = self.entries[called].rule.get_control();
                    Some(called) == index && control.is_some_and(|control| control.fails_on(code))
                };
                // A list that jumps past the end of the stack refuses nobody on purpose.
                let Cause { location, is_list } = get_cause(index);
                Decision::Refused(Cause {
                    location,
                    is_list: is_list && failure.calls.iter().any(is_refusal),
                })
            }
            (Some(success), Some(failure)) => {
                let divergence = success.calls.iter().zip(&failure.calls).find(|(a, b)| a != b);
                Decision::Unknown(get_cause(divergence.map(|(&(index, _), _)| index)))
            }
        }
    }

    /// The rule by which this path skips the module's first rule.
    pub fn find_bypass(&self, trace: &Trace) -> Option<&Entry> {
        let module_index = self.entries.iter().position(|entry| entry.rule.is_own_module())?;
        let (last_index, _) = trace.calls.iter().rfind(|&&(index, _)| index <= module_index)?;
        (*last_index != module_index).then(|| &self.entries[*last_index])
    }
}

pub fn is_module_installed(host: &Host, module_path: &str) -> bool {
    let multiarch = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
    let libraries = [multiarch.as_str(), "lib/powerpc64le-linux-gnu", "lib64", "lib"];
    let directories = libraries
        .map(|lib| ["/usr", "/"].map(|prefix| host.resolve(prefix).join(lib).join("security")));
    // Debian's libpam also looks in /lib/security, where Slurm's own build installs its modules.
    let is_searched = |directory: &&PathBuf| {
        directory.join("pam_permit.so").exists()
            || (*directory == &host.resolve("/lib/security") && host.exists("/etc/debian_version"))
    };
    directories
        .iter()
        .flatten()
        .filter(is_searched)
        .any(|directory| directory.join(module_path).exists())
}
