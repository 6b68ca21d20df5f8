//! The control field of a PAM rule: what libpam does with each return code. See pam.conf(5).

const RETURN_CODE_NAMES: &str = "success open_err symbol_err service_err system_err buf_err \
    perm_denied auth_err cred_insufficient authinfo_unavail user_unknown maxtries new_authtok_reqd \
    acct_expired session_err cred_unavail cred_expired cred_err no_module_data conv_err \
    authtok_err authtok_recover_err authtok_lock_busy authtok_disable_aging try_again ignore abort \
    authtok_expired module_unknown bad_item conv_again incomplete default";

/// The return codes that the evaluator predicts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReturnCode {
    Success,
    Ignore,
    /// The password has expired.
    NewAuthtokReqd,
    AuthErr,
    PermDenied,
    ServiceErr,
    SessionErr,
    /// The module's file is missing.
    ModuleUnknown,
}

impl ReturnCode {
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Ignore => "ignore",
            Self::NewAuthtokReqd => "new_authtok_reqd",
            Self::AuthErr => "auth_err",
            Self::PermDenied => "perm_denied",
            Self::ServiceErr => "service_err",
            Self::SessionErr => "session_err",
            Self::ModuleUnknown => "module_unknown",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Ok,
    Done,
    Bad,
    Die,
    Ignore,
    Reset,
    Jump(usize),
}

#[derive(Clone)]
pub struct Control(Vec<(&'static str, Action)>);

impl Control {
    pub fn parse(field: &str) -> Option<Self> {
        let field = field.strip_circumfix('[', ']').unwrap_or(field);
        let pairs = match field.to_lowercase().as_str() {
            "required" => "success=ok new_authtok_reqd=ok ignore=ignore default=bad",
            "requisite" => "success=ok new_authtok_reqd=ok ignore=ignore default=die",
            "sufficient" => "success=done new_authtok_reqd=done default=ignore",
            "optional" => "success=ok new_authtok_reqd=ok default=ignore",
            _ => field,
        };
        let spaced = pairs.replace('=', " = ");
        let words: Vec<_> = spaced.split_whitespace().collect();
        let parse_pair = |pair: &[&str]| {
            let [name, "=", action] = *pair else { return None };
            Some((
                RETURN_CODE_NAMES.split(' ').find(|known| *known == name)?,
                parse_action(action)?,
            ))
        };
        words.chunks(3).map(parse_pair).collect::<Option<_>>().map(Self)
    }

    pub fn get_action(&self, code: ReturnCode) -> Action {
        let explicit = self.0.iter().rfind(|(name, _)| *name == code.get_name());
        let default = self.0.iter().find(|(name, _)| *name == "default");
        explicit.or(default).map_or(Action::Bad, |&(_, action)| action)
    }

    pub fn get_max_jump(&self) -> usize {
        let get_jump =
            |(_, action): &(_, Action)| if let Action::Jump(n) = action { *n } else { 0 };
        self.0.iter().map(get_jump).max().unwrap_or(0)
    }

    /// Whether the rule can let the stack succeed without the next one.
    pub fn can_skip(&self) -> bool {
        self.0.iter().any(|(_, action)| matches!(action, Action::Done | Action::Jump(_)))
    }

    pub fn fails_on(&self, code: ReturnCode) -> bool {
        matches!(self.get_action(code), Action::Bad | Action::Die)
    }

    /// Whether the rule can only add a refusal, as with `required`, `requisite` and `optional`.
    pub fn can_only_refuse(&self) -> bool {
        let only_refuses = |code| self.fails_on(code) || self.get_action(code) == Action::Ignore;
        matches!(self.get_action(ReturnCode::Success), Action::Ok | Action::Ignore)
            && [ReturnCode::AuthErr, ReturnCode::PermDenied].into_iter().all(only_refuses)
    }
}

fn parse_action(word: &str) -> Option<Action> {
    Some(match word {
        "ok" => Action::Ok,
        "done" => Action::Done,
        "bad" => Action::Bad,
        "die" => Action::Die,
        "ignore" => Action::Ignore,
        "reset" => Action::Reset,
        _ if word.starts_with('+') => return None,
        _ => Action::Jump(word.parse().ok().filter(|&count| count > 0)?),
    })
}
