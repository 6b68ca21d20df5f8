//! User lookups through NSS, each with a timeout.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use nix::unistd::User;
use nrao_config::accounts::{is_login_shell, read_uid_min};
use nrao_config::node::NodeConfig;
use nrao_protocol::ids::Uid;
use parking_lot::Mutex;

use super::interfaces::Accounts;
use super::timeout::TimedCall;
use super::{Result, SystemError};
use crate::model::Account;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
const NAME_LOOKUP_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_BLOCKED_LOOKUPS: usize = 64;
const MAX_CACHED_NAMES: usize = 1024;
const NOBODY: Uid = Uid(65534);

pub struct Nss {
    lookup: TimedCall,
    /// While one is blocked the others fail at once, so a hung NSS delays one log line.
    name_lookup: TimedCall,
    names: Mutex<BTreeMap<Uid, String>>,
}

impl Default for Nss {
    fn default() -> Self {
        Self {
            lookup: TimedCall::new("nss-lookup", MAX_BLOCKED_LOOKUPS),
            name_lookup: TimedCall::new("nss-lookup", 1),
            names: Mutex::default(),
        }
    }
}

impl Nss {
    pub fn find_user(&self, uid: Uid) -> Result<Option<User>> {
        self.run_lookup(move || User::from_uid(uid.into()))
    }

    pub fn find_user_by_name(&self, name: &str) -> Result<Option<User>> {
        let name = name.to_owned();
        self.run_lookup(move || User::from_name(&name))
    }

    fn run_lookup<T: Send + 'static>(
        &self,
        lookup: impl FnOnce() -> nix::Result<T> + Send + 'static,
    ) -> Result<T> {
        Ok(self.lookup.run(LOOKUP_TIMEOUT, lookup)?.map_err(io::Error::from)?)
    }

    fn cache_name(&self, uid: Uid, name: &str) {
        let mut names = self.names.lock();
        if names.len() >= MAX_CACHED_NAMES {
            names.pop_first();
        }
        names.insert(uid, name.into());
    }
}

impl Accounts for Nss {
    fn find_account(&self, uid: Uid, config: Arc<NodeConfig>) -> Result<Account> {
        let create_account = move |user: User| Account {
            uid,
            gid: user.gid.as_raw(),
            // This looks up groups.
            is_exempt: config.is_exempt(&user),
            is_ordinary: is_login_shell(&user.shell) && uid.0 >= read_uid_min() && uid != NOBODY,
            name: user.name,
        };
        let account =
            self.run_lookup(move || Ok(User::from_uid(uid.into())?.map(create_account)))?;
        account.ok_or(SystemError::UnknownUser(uid)).inspect(|a| self.cache_name(uid, &a.name))
    }

    fn find_name(&self, uid: Uid) -> Option<String> {
        let cached = self.names.lock().get(&uid).cloned();
        cached.or_else(|| {
            let user =
                self.name_lookup.run(NAME_LOOKUP_TIMEOUT, move || User::from_uid(uid.into()));
            Some(user.ok()?.ok()??.name).inspect(|name| self.cache_name(uid, name))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn name_cache_is_used_and_bounded() {
        let nss = Nss::default();
        (0..2000).for_each(|uid| nss.cache_name(Uid(uid), "cached"));
        assert_eq!(nss.find_name(Uid(1999)).unwrap(), "cached");
        assert_eq!(nss.find_name(Uid::ROOT).unwrap(), "root");
        assert_eq!(nss.names.lock().len(), MAX_CACHED_NAMES);
    }
}
