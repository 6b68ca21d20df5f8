//! The user for whom a stack is evaluated: a real account, or a synthetic one for a class of users.

use std::collections::BTreeSet;
use std::ffi::CString;

use nix::unistd::{Group, User, getgrouplist};
use nrao_config::accounts::is_in_etc_passwd;
use nrao_config::node::NodeConfig;
use nrao_protocol::refusal::Reason;

/// Above any uid that a rule is likely to name.
const HIGH_UID: u32 = 2_000_000_000;

/// An entry in an access list.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Principal {
    User(String),
    Group(String),
    Netgroup(String),
}

#[derive(Clone)]
pub struct Subject {
    /// For messages.
    pub label: String,
    /// Empty for a synthetic subject.
    pub name: String,
    pub uid: u32,
    /// Set for a real account.
    pub account: Option<User>,
    pub groups: BTreeSet<String>,
    /// `None` if not known.
    pub netgroups: Option<BTreeSet<String>>,
    pub is_in_etc_passwd: Option<bool>,
    pub may_be_expired: bool,
    /// The helper's response to a login.
    pub job: Result<(), Reason>,
}

impl Subject {
    /// An ordinary user without a job, whom no list names.
    pub fn unlisted() -> Self {
        Self {
            label: "a user without a job".into(),
            name: String::new(),
            uid: HIGH_UID,
            account: None,
            groups: BTreeSet::new(),
            netgroups: Some(BTreeSet::new()),
            is_in_etc_passwd: Some(false),
            may_be_expired: false,
            job: Err(Reason::NoJob),
        }
    }

    pub fn root() -> Self {
        Self::from_principal(&Principal::User("root".into()))
    }

    pub fn from_user(user: &User) -> Self {
        let gids =
            CString::new(&*user.name).ok().and_then(|name| getgrouplist(&name, user.gid).ok());
        let groups = gids.into_iter().flatten().filter_map(|gid| Group::from_gid(gid).ok()?);
        Self {
            label: user.name.clone(),
            name: user.name.clone(),
            uid: user.uid.as_raw(),
            groups: groups.map(|group| group.name).collect(),
            netgroups: None,
            is_in_etc_passwd: is_in_etc_passwd(&user.name),
            account: Some(user.clone()),
            ..Self::unlisted()
        }
    }

    /// NSS need not know the name, as in an image that is being built.
    pub fn from_principal(principal: &Principal) -> Self {
        let mut subject = Self::unlisted();
        match principal {
            Principal::User(name) => match User::from_name(name) {
                Ok(Some(user)) => return Self::from_user(&user),
                _ => (subject.label, subject.name) = (name.clone(), name.clone()),
            },
            Principal::Group(name) => {
                (subject.label, subject.groups) = (format!("group {name}"), [name.clone()].into());
            }
            Principal::Netgroup(name) => {
                subject.label = format!("netgroup {name}");
                subject.netgroups = Some([name.clone()].into());
            }
        }
        subject
    }

    pub fn with_job(self) -> Self {
        Self { job: Ok(()), ..self }
    }

    pub fn is_exempt(&self, config: &NodeConfig) -> bool {
        if let Some(account) = &self.account {
            return config.is_exempt(account);
        }
        config.exempt_users.contains(&self.name)
            || config.exempt_groups.iter().any(|group| self.groups.contains(group))
    }
}
