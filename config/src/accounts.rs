//! Distinguishes ordinary users from system accounts.

use std::path::Path;

use nix::unistd::User;

const NOBODY_UID: u32 = 65534;

/// `UID_MIN` of login.defs(5).
pub fn read_uid_min() -> u32 {
    let login_defs = std::fs::read("/etc/login.defs").unwrap_or_default();
    parse_uid_min(&String::from_utf8_lossy(&login_defs)).unwrap_or(1000)
}

pub fn is_login_shell(shell: &Path) -> bool {
    !shell.ends_with("nologin") && !shell.ends_with("false")
}

/// `None` if the file cannot be read.
pub fn is_in_etc_passwd(name: &str) -> Option<bool> {
    let passwd = String::from_utf8_lossy_owned(std::fs::read("/etc/passwd").ok()?);
    Some(passwd.lines().any(|line| line.split(':').next() == Some(name)))
}

/// Accounts such as `slurm` can have a high uid. The shell counts for local accounts only, since an
/// LDAP server may let users set their own.
pub fn is_system_account(user: &User, uid_min: u32) -> bool {
    let uid = user.uid.as_raw();
    uid < uid_min
        || uid == NOBODY_UID
        || (!is_login_shell(&user.shell) && is_in_etc_passwd(&user.name) == Some(true))
}

fn parse_uid_min(login_defs: &str) -> Option<u32> {
    login_defs.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|&key| key == "UID_MIN").and(words.next()?.parse().ok())
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn nologin_shell_counts_only_for_local_accounts() {
        let root = super::User::from_uid(0.into()).unwrap().unwrap();
        for (name, uid, shell, expected) in [
            ("remote", 999, "/bin/bash", true),
            ("remote", 65534, "/bin/sh", true),
            ("remote", 64030, "/usr/sbin/nologin", false),
            ("root", 64030, "/usr/sbin/nologin", true),
            ("root", 64030, "/bin/bash", false),
        ] {
            let user = super::User {
                name: name.into(),
                uid: uid.into(),
                shell: shell.into(),
                ..root.clone()
            };
            assert_eq!(super::is_system_account(&user, 1000), expected, "{name} {uid} {shell}");
        }
    }

    #[test]
    fn comments_and_sys_uid_min_are_skipped() {
        let text = "#UID_MIN 1\r\nSYS_UID_MIN 101\r\n\r\n UID_MIN\t\t500\r\n";
        assert_eq!(super::parse_uid_min(text), Some(500));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn comments_and_spacing_do_not_change_uid_min(
            before in "((# ?UID_MIN 1|SYS_UID_MIN 2|UID_MAX 3|)\r?\n){0,4}",
            separator in "[ \t]{1,3}", uid: u32, end in "( # 4)?(\r?\n)?",
        ) {
            prop_assert_eq!(super::parse_uid_min(&before), None);
            prop_assert_eq!(super::parse_uid_min(&format!("{before}UID_MIN{separator}{uid}{end}")), Some(uid));
        }
    }
}
