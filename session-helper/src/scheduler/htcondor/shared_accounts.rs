//! The accounts that HTCondor runs other users' jobs as. An ssh key that one job leaves in such an
//! account's home directory must not open the next user's job.

use std::collections::BTreeMap;
use std::time::Duration;

use glob::Pattern;
use nrao_protocol::deadline::Deadline;
use nrao_protocol::ids::Uid;
use parking_lot::Mutex;

use super::pool::{COMMAND_TIMEOUT, Pool};
use crate::system::nss::Nss;
use crate::system::{self, command};

const CACHE_LIFETIME: Duration = Duration::from_secs(600);
const SLOT_PLACEHOLDER: &str = "@SLOT@";

#[derive(Default)]
pub struct SharedAccounts {
    nss: Nss,
    /// By the uid and the slot's prefix.
    cache: Mutex<BTreeMap<(Uid, String), (bool, Deadline)>>,
}

impl SharedAccounts {
    /// Reads HTCondor's configuration files and NSS, and queries no HTCondor daemon.
    pub fn is_shared(&self, uid: Uid, slot_name: &str, pool: &Pool) -> system::Result<bool> {
        let key = (uid, get_slot_prefix(slot_name).to_owned());
        self.cache.lock().retain(|_, (_, expiry)| !expiry.is_expired());
        if let Some(&(is_shared, _)) = self.cache.lock().get(&key) {
            return Ok(is_shared);
        }
        let mut command = pool.create_command("condor_config_val");
        command.args(["-subsystem", "STARTER", "-dump", "-expand", "_USER"]);
        // A starter sets this to its slot's name, for sites that name an account after each slot.
        command.env("_CONDOR_STARTER_SLOT_NAME", SLOT_PLACEHOLDER);
        let dump = expand_slot_names(&command::read_stdout(&mut command, COMMAND_TIMEOUT)?, &key.1);

        let name = self.nss.find_user(uid)?.map_or_default(|user| user.name);
        let find_uid = |name: &str| Ok(self.nss.find_user_by_name(name)?.map(|u| u.uid.into()));
        let is_shared = uid.is_root() || is_listed(&dump, uid, &name, find_uid)?;
        self.cache.lock().insert(key, (is_shared, Deadline::after(CACHE_LIFETIME)));
        Ok(is_shared)
    }
}

/// `slot`, unless `SLOT_TYPE_n_NAME_PREFIX` or `STARTD_RESOURCE_PREFIX` is set.
fn get_slot_prefix(slot_name: &str) -> &str {
    slot_name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_')
}

/// A starter that cannot tell its slot's name uses `slot1`, whatever the prefix.
fn expand_slot_names(dump: &str, prefix: &str) -> String {
    let to_pattern = |prefix| format!("{}[0-9_]*", Pattern::escape(prefix));
    [prefix, "slot"].map(|prefix| dump.replace(SLOT_PLACEHOLDER, &to_pattern(prefix))).join("\n")
}

/// Whether an account in `dump` matches `name`, or is another name for `uid`.
fn is_listed(
    dump: &str,
    uid: Uid,
    name: &str,
    find_uid: impl Fn(&str) -> system::Result<Option<Uid>>,
) -> system::Result<bool> {
    for account in parse_accounts(dump) {
        // nslcd fails a lookup of a name that is outside its `validnames`.
        let is_pattern = account.contains(['*', '?', '[']);
        if Pattern::new(account).is_ok_and(|pattern| pattern.matches(name))
            || (!is_pattern && find_uid(account)? == Some(uid))
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The values of `SLOT1_USER`, `SLOT1_1_USER`, `NOBODY_SLOT_USER` and the like, and two defaults.
fn parse_accounts(dump: &str) -> impl Iterator<Item = &str> {
    let configured = dump.lines().filter(|line| !line.starts_with('#')).filter_map(|line| {
        let (key, value) = line.split_once('=')?;
        let key = key.trim().to_uppercase();
        let prefix = key.strip_suffix("_USER")?;
        let is_slot_user =
            prefix.ends_with(|c: char| c.is_ascii_digit()) || prefix.contains("NOBODY");
        Some(value.trim()).filter(|account| is_slot_user && !account.is_empty())
    });
    configured.chain(["nobody", "condor"])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn pattern_is_matched_and_never_passed_to_nss() {
        let find_uid = |name: &str| match name {
            "alias" => Ok(Some(Uid(7))),
            "nobody" | "condor" => Ok(None),
            _ => Err(std::io::Error::from(std::io::ErrorKind::InvalidInput).into()),
        };
        let dump = "NOBODY_SLOT_USER = slot[0-9]*\nSLOT2_USER = alias\n";
        let is_shared = |uid, name| is_listed(dump, Uid(uid), name, find_uid).unwrap();
        assert!(is_shared(5, "slot1_1") && is_shared(7, "pool") && !is_shared(1000, "ann"));
    }

    #[test]
    fn account_named_after_a_slot_with_any_prefix_is_shared() {
        let dump = expand_slot_names("NOBODY_SLOT_USER = @SLOT@", get_slot_prefix("a100gpu1_12"));
        let is_shared = |name| is_listed(&dump, Uid(5), name, |_| Ok(None)).unwrap();
        assert_eq!(["a100gpu1_12", "slot1", "a100gpus"].map(is_shared), [true, true, false]);
    }

    #[test]
    fn other_user_settings_are_ignored() {
        let dump = "# Parameters with names that match _USER:\nslot1_user = one\n\
                    STARTER.SLOT1_2_USER = two\nNOBODY_SLOT_USER = slot[0-9]*\nSLOT3_USER = \n\
                    QUEUE_SUPER_USERS = root, ann\nSEC_CLAIMTOBE_USER = ann\n";
        let accounts: Vec<_> = parse_accounts(dump).collect();
        assert_eq!(accounts, ["one", "two", "slot[0-9]*", "nobody", "condor"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn slot_user_is_found_in_any_syntax(
            others in "((# SLOT1_USER = a|SEC_CLAIMTOBE_USER = a|SLOT2_USER =|)\r?\n){0,4}",
            key in "(STARTER\\.)?(SLOT[1-9]_USER|slot1_[1-9]_user|Nobody_Slot_User)",
            gap in "[ \t]{0,2}", account in "[a-z0-9=é]{1,8}",
        ) {
            let dump = format!("{others}{key}{gap}={gap}{account}{gap}\r\n{others}");
            let accounts: Vec<_> = parse_accounts(&dump).collect();
            prop_assert_eq!(accounts, [&account, "nobody", "condor"]);
        }
    }
}
