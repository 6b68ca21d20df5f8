//! Findings for stacks in a temporary directory.

use nrao_protocol::finding::Severity;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::pam_stack::edit::add_login_rules;
use crate::pam_stack::evaluate::Decision;
use crate::pam_stack::fixture::{Fixture, create_evaluator};

const COMMON: &str = "account required pam_unix.so\n-session optional pam_systemd.so\n";

/// Each finding as `check file:line`.
fn check_with_evaluator(evaluator: &Evaluator, sshd: &str, common: &str) -> Vec<String> {
    let fixture = Fixture::new(&[("sshd", sshd), ("common", common)]);
    let shorten = |finding: Finding| {
        format!("{} {}", finding.check, finding.location.unwrap().rsplit('/').next().unwrap())
    };
    check_sshd(&fixture.files, evaluator, &[]).into_iter().map(shorten).collect()
}

fn check(sshd: &str, common: &str) -> Vec<String> {
    check_with_evaluator(&create_evaluator(), sshd, common)
}

/// The account rule is line 1, and the session rules are lines 4 and 5.
fn create_enabled_stack() -> String {
    add_login_rules("@include common\n", None, false)
}

#[test]
fn shipped_stacks_have_no_finding() {
    for system in ["debian", "rhel8", "rhel9"] {
        let files =
            PamFiles::from_directory(format!("{}/../pam.d/{system}", env!("CARGO_MANIFEST_DIR")));
        let findings = check_sshd(&files, &create_evaluator(), &[]);
        assert!(findings.is_empty(), "{findings:#?}");
    }
}

#[test]
fn each_fault_is_found_at_its_line() {
    let enabled = create_enabled_stack();
    let append = |line: &str| check(&format!("{enabled}{line}\n"), COMMON);
    let prepend = |line: &str| check(&format!("{line}\n{enabled}"), COMMON);
    assert_eq!(append("# nothing"), [""; 0]);
    assert_eq!(append("Session\tinclude \\\n common"), ["pam-order sshd:5"]);
    assert_eq!(append("session required pam_limits.so"), ["pam-order sshd:6"]);
    assert_eq!(append("session optional pam_cgroup.so"), ["pam-mover sshd:6"]);
    assert_eq!(append("-account required /lib/pam_slurm_adopt.so"), ["pam-rival sshd:6"]);
    assert_eq!(append("auth required x.so \\\n\n"), ["pam-syntax sshd:6"]);
    assert_eq!(append("account [Success=ok] x.so"), ["pam-syntax sshd:6"]);
    assert_eq!(append("session include nonesuch"), ["pam-syntax sshd"]);
    assert_eq!(append("acount required x.so"), ["pam-syntax sshd"]);
    assert_eq!(prepend("account sufficient pam_localuser.so"), ["pam-skip sshd:1"]);
    assert_eq!(prepend("account [success=1] pam_rootok.so"), ["pam-skip sshd:1"]);
    assert_eq!(
        prepend("account [new_authtok_reqd=done default=ok] pam_unix.so"),
        ["pam-skip sshd:1"]
    );
    let bypass = |condition| {
        prepend(&format!("account [success=1 default=ignore] pam_succeed_if.so {condition}"))
    };
    assert_eq!(bypass("user ingroup wheel"), [""; 0]);
    assert_eq!(bypass("uid < 5000"), [""; 0]);
    assert_eq!(bypass("uid ne 0"), ["pam-skip sshd:1"]);
    assert_eq!(bypass("rhost = head"), ["pam-unknown sshd:1"]);
    assert_eq!(prepend("\u{feff}#%PAM-1.0"), ["pam-syntax sshd:1"]);
    assert_eq!(check(&enabled, &COMMON.replace('\n', "\r\n")), ["pam-syntax common:1"]);
    let without_systemd = COMMON.replace("systemd", "unix");
    assert_eq!(check(&enabled, &without_systemd), ["pam-systemd sshd:5"]);
    assert_eq!(check("@include common", COMMON), ["pam-missing sshd"]);
    let replace = |old, new| check(&enabled.replace(old, new), COMMON);
    assert_eq!(replace("session required", "session optional"), ["pam-skip sshd:5"]);
    assert_eq!(replace("session sufficient", "#"), ["pam-guard sshd:5"]);
    assert_eq!(replace("job.so\n@", "job.so disable_x11=1\n@"), ["pam-option sshd:5"]);
}

#[test]
fn remaining_rules_of_a_removed_slurm_module_are_lockouts() {
    let enabled = create_enabled_stack();
    let jump = "account [success=1 default=ignore] pam_succeed_if.so user in root:carol\n";
    assert_eq!(check(&format!("{enabled}{jump}"), COMMON), ["pam-lockout sshd:6"]);
    let fixture = Fixture::new(&[("sshd", &format!("{enabled}{jump}")), ("common", COMMON)]);
    assert_eq!(check_sshd(&fixture.files, &create_evaluator(), &[])[0].severity, Severity::Serious);

    let table = Fixture::new(&[
        ("access", "+:root carol:ALL\n-:ALL:ALL\n"),
        ("by-group", "-:ALL EXCEPT root (hpc):ALL\n"),
    ]);
    let with_table = |name| {
        let path = table.files.resolve(name);
        check(
            &format!("{enabled}account required pam_access.so accessfile={}\n", path.display()),
            COMMON,
        )
    };
    assert_eq!(with_table("access"), ["pam-lockout sshd:6"]);
    assert_eq!(with_table("by-group"), [""; 0]);
}

#[test]
fn audit_gives_no_advice_to_remove_the_only_access_control() {
    let sshd = create_enabled_stack() + "account required pam_slurm_adopt.so\n";
    let audit = Evaluator { is_audit: true, ..create_evaluator() };
    assert_eq!(check_with_evaluator(&audit, &sshd, &COMMON.replace("systemd", "unix")), [""; 0]);
}

#[test]
fn no_subset_of_the_added_lines_locks_root_out() {
    let enabled = create_enabled_stack();
    let (added, _): (Vec<_>, Vec<_>) = enabled.lines().partition(|line| line.contains("nrao"));
    assert_eq!(added.len(), 4);
    for subset in 0..1 << added.len() {
        let is_deleted = |line: &&str| {
            added.iter().position(|a| a == line).is_some_and(|i| subset >> i & 1 == 1)
        };
        let sshd: String =
            enabled.lines().filter(|line| !is_deleted(line)).map(|l| format!("{l}\n")).collect();
        let fixture = Fixture::new(&[("sshd", &sshd), ("common", COMMON)]);
        let decision =
            create_evaluator().evaluate(&fixture.files.expand(SSHD).unwrap(), &Subject::root());
        assert_eq!(decision.unwrap(), Decision::Admitted, "{sshd}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn no_other_rule_hides_an_early_end_and_a_substack_confines_it(
        others in "((auth sufficient x|session optional x|# x\\\\|)\n){0,4}",
        include in "(@include|session[ \t]include)[ \t]common\n",
        early in "-?[sS]ession[ \t](SUFFICIENT|\\[ ?success=done ?\\])[ \t]pam_permit[.]so\n",
    ) {
        let common = format!("{COMMON}{others}{early}{others}");
        let check_enabled = |rest: &str| check(&add_login_rules(&format!("account include common\n{rest}"), None, false), &common);
        let expected = format!("pam-skip common:{}", others.lines().count() + 3);
        prop_assert_eq!(check_enabled(&format!("{others}{include}")), [expected]);
        prop_assert!(check_enabled("session substack common\n").is_empty());
    }
}
