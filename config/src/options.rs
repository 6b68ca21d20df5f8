//! The arguments on the module's PAM lines, which are those of pam_slurm_adopt, and `role`.

use nrao_protocol::message::SessionOptions;
use nrao_protocol::paths::KEEP_ALIVE_SERVICE;
use nrao_protocol::refusal::Reason;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Deny,
    /// Leave the decision to the other modules.
    Ignore,
    /// Admit the login, outside any job.
    Allow,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum LogLevel {
    Quiet,
    Error,
    Info,
    Debug,
}

/// What the module does in the stack that the line is in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// Admit a job's owner, and attach the login to the job.
    Login,
    /// Keep a caller that is in a job from getting a logind session.
    Su,
    /// Attach an ordinary user's cron or at entry to their job, or refuse it.
    Cron,
}

#[derive(Debug, PartialEq)]
pub struct Options {
    pub role: Role,
    /// Applies to `Role::Login` only.
    service: String,
    action_no_jobs: Action,
    /// `None` selects the newest job.
    pub action_unknown: Option<Action>,
    action_adopt_failure: Action,
    action_generic_failure: Action,
    pub log_level: LogLevel,
    pub session: SessionOptions,
}

const BOOLEANS: [(&str, bool); 4] = [("0", false), ("1", true), ("false", false), ("true", true)];
const DENY: (&str, Action) = ("deny", Action::Deny);
const IGNORE: (&str, Action) = ("ignore", Action::Ignore);
const ALLOW: (&str, Action) = ("allow", Action::Allow);
const ROLES: [(&str, Role); 3] = [("login", Role::Login), ("su", Role::Su), ("cron", Role::Cron)];
/// In the order of Slurm's numbers for them.
const LOG_LEVELS: [(&str, LogLevel); 10] = [
    ("quiet", LogLevel::Quiet),
    ("fatal", LogLevel::Quiet),
    ("error", LogLevel::Error),
    ("info", LogLevel::Info),
    ("verbose", LogLevel::Info),
    ("debug", LogLevel::Debug),
    ("debug2", LogLevel::Debug),
    ("debug3", LogLevel::Debug),
    ("debug4", LogLevel::Debug),
    ("debug5", LogLevel::Debug),
];

impl Options {
    /// Also returns an error message for each invalid argument, which changes no option.
    pub fn parse(args: impl IntoIterator<Item = impl AsRef<str>>) -> (Self, Vec<String>) {
        let mut options = Self {
            role: Role::Login,
            service: "sshd".into(),
            action_no_jobs: Action::Deny,
            action_unknown: None,
            action_adopt_failure: Action::Deny,
            action_generic_failure: Action::Deny,
            log_level: LogLevel::Info,
            session: SessionOptions::default(),
        };
        // libpam leaves the carriage return of a CRLF file on the last argument.
        let errors =
            args.into_iter().filter_map(|arg| options.apply_argument(arg.as_ref().trim()).err());
        let errors = errors.collect();
        (options, errors)
    }

    fn apply_argument(&mut self, arg: &str) -> Result<(), String> {
        let (key, value) = arg.split_once('=').unwrap_or((arg, ""));
        match key.to_lowercase().as_str() {
            "" if value.is_empty() => {}
            "action_no_jobs" => self.action_no_jobs = parse_choice(arg, &[DENY, IGNORE])?,
            "action_unknown" => {
                let [deny, allow] = [DENY, ALLOW].map(|(keyword, action)| (keyword, Some(action)));
                self.action_unknown = parse_choice(arg, &[("newest", None), deny, allow])?;
            }
            "action_adopt_failure" => {
                self.action_adopt_failure = parse_choice(arg, &[DENY, ALLOW])?
            }
            "action_generic_failure" => {
                self.action_generic_failure = parse_choice(arg, &[DENY, IGNORE, ALLOW])?;
            }
            "role" => self.role = parse_choice(arg, &ROLES)?,
            "disable_x11" => self.session.disable_x11 = parse_choice(arg, &BOOLEANS)?,
            "join_container" => {
                self.session.disable_private_mounts = !parse_choice(arg, &BOOLEANS)?
            }
            // Root is always exempt, and the source of a login matters only among several jobs.
            "ignore_root" | "single_job_skip_rpc" => drop(parse_choice(arg, &BOOLEANS)?),
            "log_level" => {
                let by_number = value.parse().ok().and_then(|number: usize| LOG_LEVELS.get(number));
                self.log_level = by_number
                    .map_or_else(|| parse_choice(arg, &LOG_LEVELS), |level| Ok(level.1))?;
            }
            "nodename" | "service" if value.is_empty() => {
                return Err(format!("option {arg:?} needs a value"));
            }
            "nodename" => self.session.node_name = Some(value.into()),
            "service" => self.service = value.into(),
            _ => return Err(format!("unknown option {arg:?}")),
        }
        Ok(())
    }

    pub fn applies_to_service(&self, service: &str) -> bool {
        // The sessions of these two services support logins, and must outlive any one job.
        let is_excluded = ["systemd-user", KEEP_ALIVE_SERVICE].contains(&service);
        let is_named = self.service == "*" || self.service.eq_ignore_ascii_case(service);
        !is_excluded && (is_named || self.role != Role::Login)
    }

    pub fn get_action(&self, reason: Reason) -> Action {
        use Reason::*;
        match reason {
            NoJob | Starting | Suspended | Ending | NotAttachable | SshDisabled => {
                self.action_no_jobs
            }
            // With `ignore` or `allow`, filling the job's memory would yield an unconfined shell.
            NoMemory => Action::Deny,
            SeveralJobs => self.action_unknown.unwrap_or(Action::Deny),
            CheckFailed | ManagerLimitsFailed | AttachFailed => self.action_adopt_failure,
            NoHelper | ScanFailed | Busy => self.action_generic_failure,
            UnknownUser | NotRoot | BadRequest => Action::Deny,
        }
    }
}

fn parse_choice<T: Copy>(arg: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let value = arg.split_once('=').unwrap_or_default().1;
    let choice = choices.iter().find(|(keyword, _)| keyword.eq_ignore_ascii_case(value));
    choice.map(|&(_, choice_value)| choice_value).ok_or_else(|| {
        let keywords: Vec<_> = choices.iter().map(|&(keyword, _)| keyword).collect();
        format!("option {arg:?} must be one of {}", keywords.join(", "))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse(line: &str) -> (Options, Vec<String>) {
        Options::parse(line.split(' '))
    }

    #[test]
    fn only_sshd_is_checked_by_default() {
        assert!(parse("").0.applies_to_service("sshd"));
        assert!(!parse("").0.applies_to_service("login"));
    }

    #[test]
    fn wildcard_excludes_user_manager_and_keep_alive_services() {
        let results = ["login", "systemd-user", "nrao-job-hold"]
            .map(|s| parse("service=*").0.applies_to_service(s));
        assert_eq!(results, [true, false, false]);
    }

    #[test]
    fn explicit_defaults_are_accepted() {
        let line = "action_no_jobs=deny action_unknown=newest action_adopt_failure=deny \
                    Action_Generic_Failure=DENY disable_x11=0 join_container=true log_level=3 \
                    ignore_root=0 single_job_skip_rpc=1 service=sshd\r";
        assert_eq!(parse(line), parse(""));
    }

    #[test]
    fn invalid_option_is_reported_and_keeps_its_default() {
        let (options, errors) = parse("service= servise=login action_no_jobs=allow \r");
        assert_eq!(options, parse("").0);
        let expected = [
            r#"option "service=" needs a value"#,
            r#"unknown option "servise=login""#,
            r#"option "action_no_jobs=allow" must be one of deny, ignore"#,
        ];
        assert_eq!(errors, expected);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn invalid_argument_changes_no_option(
            arg in "(action_no_jobs|action_unknown|log_level|disable_x11|\\PC{0,4})=?\\PC{0,6}",
        ) {
            let (options, errors) = Options::parse([&arg]);
            prop_assert!(errors.is_empty() || options == parse("").0);
        }
    }
}
