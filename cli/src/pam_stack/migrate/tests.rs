//! Migrations of stacks that are modelled on those of real sites.

use super::*;
use crate::pam_stack::check::check_sshd;
use crate::pam_stack::fixture::{Fixture, create_evaluator};

const BASE: &str =
    "account required pam_nologin.so\naccount required pam_unix.so\nsession required pam_unix.so\n";
const ADOPT: &str = "account required pam_slurm_adopt.so\n";
const ACCESS: &str = "pam_access.so nodefgroup accessfile=DIR/table\n";
const TABLE: &str = "# admins\r\n+ : root, carol (ops) : ALL\r\n-:ALL:ALL\r\n";

fn migrate(rules: &str, other_files: &[(&str, &str)]) -> (Fixture, Result<Migration>) {
    let sshd = format!("{BASE}{rules}");
    let fixture = Fixture::new(
        &[&[("sshd", &*sshd), ("table", TABLE), ("names", "carol\n")], other_files].concat(),
    );
    let migration = plan_migration(&fixture.files, &create_evaluator(), None);
    (fixture, migration)
}

#[test]
fn common_stacks_become_the_standard_one() {
    let jump = "account [success=1 default=ignore] pam_succeed_if.so";
    let listfile =
        "account sufficient pam_listfile.so item=user sense=allow onerr=fail file=DIR/names\n";
    let sufficient = "-account sufficient pam_slurm_adopt.so action_no_jobs=ignore\n";
    for (rules, users, groups) in [
        (ADOPT.into(), "", ""),
        (format!("{jump} user in root:carol\n{ADOPT}"), "carol", ""),
        (format!("{jump} quiet user ingroup ops:wheel2\n{ADOPT}"), "", "ops wheel2"),
        (format!("account sufficient {ACCESS}{ADOPT}"), "carol", "ops"),
        (format!("{sufficient}account required {ACCESS}"), "carol", "ops"),
        (
            format!("{sufficient}account sufficient {ACCESS}account required pam_deny.so\n"),
            "carol",
            "ops",
        ),
        (format!("{listfile}account required pam_slurm.so no_warn\n"), "carol", ""),
    ] {
        let (fixture, migration) = migrate(&rules, &[]);
        let Migration { files, removals, exempt_users, exempt_groups, .. } = migration.unwrap();
        let path = files.resolve(SSHD);
        assert_eq!(files.read(&path).unwrap(), add_login_rules(BASE, None, true), "{rules}");
        assert_eq!((&*exempt_users.join(" "), &*exempt_groups.join(" ")), (users, groups));
        assert!(check_sshd(&files, &create_evaluator(), &[]).is_empty());
        assert_eq!(removals[0].restore(BASE), fixture.files.read(&path).unwrap());
    }
}

#[test]
fn list_of_ordinary_users_stays_and_exempts_nobody() {
    let only_hpc = "account required pam_succeed_if.so user ingroup hpc:root\n";
    let suspended =
        "account [success=die default=ignore] pam_succeed_if.so user ingroup suspended\n";
    for (list, old_rule) in [
        (only_hpc, "account required pam_slurm_adopt.so action_no_jobs=ignore\n"),
        (only_hpc, "account sufficient pam_slurm_adopt.so\n"),
        (suspended, ADOPT),
    ] {
        let (_fixture, migration) = migrate(&format!("{list}{old_rule}"), &[]);
        let Migration { files, exempt_groups, .. } = migration.unwrap();
        assert!(
            exempt_groups.is_empty() && files.read(&files.resolve(SSHD)).unwrap().contains(list)
        );
    }
}

#[test]
fn root_is_never_locked_out() {
    let is_system = "pam_succeed_if.so uid < 1000";
    for rules in [
        format!(
            "account sufficient {is_system}\n{ADOPT}account required pam_succeed_if.so user ingroup hpc\n"
        ),
        format!(
            "account [success=2 default=ignore] {is_system}\naccount required pam_sss.so\n{ADOPT}"
        ),
    ] {
        let error = migrate(&rules, &[]).1.err().unwrap().to_string();
        assert!(error.contains("the access of root"), "{error}");
    }
}

#[test]
fn admins_are_not_exposed_to_a_rule_that_they_skipped() {
    let rules = format!(
        "account sufficient pam_succeed_if.so user in root:carol\naccount required {ACCESS}{ADOPT}"
    );
    let (_fixture, migration) = migrate(&rules, &[("table", "+:ALL:10.1.0.0/16\n-:ALL:ALL\n")]);
    assert!(migration.err().unwrap().to_string().contains("whether pam_access.so lets carol in"));
}

#[test]
fn options_are_migrated() {
    let (_fixture, migration) =
        migrate("account required pam_slurm_adopt.so disable_x11=1 action_unknown=deny\n", &[]);
    let files = migration.unwrap().files;
    let text = files.read(&files.resolve(SSHD)).unwrap();
    assert_eq!(text.matches("pam_nrao_job.so disable_x11=1 action_unknown=deny\n").count(), 2);
}

#[test]
fn list_is_found_beside_a_module_in_an_included_file() {
    let rules = format!("account sufficient {ACCESS}account include slurm-access\n");
    let (fixture, migration) = migrate(&rules, &[("slurm-access", ADOPT)]);
    let migration = migration.unwrap();
    assert_eq!(migration.exempt_users, ["carol"]);
    assert!(!migration.files.expand(SSHD).unwrap().has_slurm_module());

    let (mut enabled, path, evaluator) =
        (fixture.files.clone(), fixture.files.resolve(SSHD), create_evaluator());
    enabled.edit(&path, add_login_rules(&enabled.read(&path).unwrap(), None, false)).unwrap();
    let [old, new] = [&fixture.files, &enabled].map(|files| files.expand(SSHD).unwrap());
    assert_eq!(
        find_locked_out_admins(&old, &evaluator, &new, &evaluator).unwrap(),
        ["carol", "group ops"]
    );

    let (_fixture, shared) =
        migrate(&rules, &[("slurm-access", ADOPT), ("login", "@include slurm-access\n")]);
    assert!(shared.err().unwrap().to_string().contains("the service login uses that file too"));
}

#[test]
fn stack_that_exemptions_cannot_express_is_refused() {
    let by_table = format!("account sufficient {ACCESS}{ADOPT}");
    let done = "account [success=done ignore=ignore default=die] pam_slurm_adopt.so action_no_jobs=ignore\n";
    for (rules, table, expected) in [
        (by_table.clone(), "+:carol:10.0.0.0/8\n-:ALL:ALL\n", "whether carol gets in"),
        (by_table.clone(), "+:@admins:ALL\n-:ALL:ALL\n", "access of netgroup admins"),
        (by_table, "+:(ops) EXCEPT (guests):ALL\n-:ALL:ALL\n", "both ops and guests"),
        (
            format!("account sufficient pam_succeed_if.so user =~ adm*\n{ADOPT}"),
            "",
            "whom this line lets in",
        ),
        (
            format!("account sufficient pam_exec.so /is-admin\n{ADOPT}"),
            "",
            "whether a user without a job",
        ),
        (
            format!("{done}account requisite pam_exec.so /is-idle\n"),
            "",
            "whether pam_exec.so lets the owners",
        ),
    ] {
        let error = migrate(&rules, &[("table", table)]).1.err().unwrap().to_string();
        assert!(error.contains(expected) && error.contains("nothing was changed"), "{error}");
    }
}
