//! Finds a slot's cgroup from that of a process in it. `N` is `EXECUTE` and the slot's full name,
//! with underscores for slashes.
//!
//! ```text
//! up to 24.7      …/BASE/condorN             the job, and in sshd below it condor_ssh_to_job
//! from 24.8, v1   …/BASE/N
//! from 24.8, v2   …/BASE/N.slice/N.scope     the job
//!                 …/BASE/N/sshd.slice/…      condor_ssh_to_job, from 26.2 below `N.slice`
//! ```

use std::path::{Path, PathBuf};

use nrao_protocol::ids::Uid;

use crate::system::cgroup::Cgroup;
use crate::system::user_slice::UserSlice;

/// Slots are near the root, and users can make any number of cgroups further down.
const MAX_SEARCHED_CGROUPS: usize = 4096;

/// The slot's cgroup in each hierarchy that has one.
pub fn find_slot(process: &[Cgroup], slot: &str, owner: Uid) -> Option<Vec<Cgroup>> {
    let find_in_hierarchy = |cgroup: &Cgroup, path: &Path| {
        let root = cgroup.get_root();
        let path = find_slot_path(path, slot, owner, |path| root.child(path).read_owner())?;
        Some(root.child(path))
    };
    let found =
        process.iter().find_map(|cgroup| find_in_hierarchy(cgroup, cgroup.get_relative_path()))?;
    // On v1 a user can move a process out of the slot in one hierarchy and leave it in another.
    Some(
        process
            .iter()
            .filter_map(|cgroup| find_in_hierarchy(cgroup, found.get_relative_path()))
            .collect(),
    )
}

/// The slot's cgroup for a process that has left it for a scope of its user's, as `systemd-run`
/// and `su` do. On v1 such a process stays in the slot.
pub fn find_slot_of_escaped(process: &[Cgroup], slot: &str, owner: Uid) -> Option<Vec<Cgroup>> {
    let slice = UserSlice::new(owner).cgroup;
    let scope = process.iter().find(|cgroup| cgroup.is_v2() && slice.contains(cgroup))?;
    // A root-owned one would be an intermediate cgroup, with no limits.
    let owned = scope
        .get_root()
        .walk()
        .take(MAX_SEARCHED_CGROUPS)
        .filter(|c| c.read_owner() == Some(owner));
    owned.map(|cgroup| [cgroup]).find_map(|cgroup| find_slot(&cgroup, slot, owner))
}

/// Walks down from the root. Only root can have named a cgroup whose ancestors are all root's.
fn find_slot_path(
    process: &Path,
    slot: &str,
    owner: Uid,
    read_owner: impl Fn(&Path) -> Option<Uid>,
) -> Option<PathBuf> {
    let mut path = PathBuf::new();
    for part in process {
        path.push(part);
        let name = part.to_str()?;
        if (name.starts_with("condor_") || name.starts_with('_'))
            && name.contains(&format!("_{slot}@"))
        {
            let slice = path.with_file_name(format!("{name}.slice"));
            let found = if read_owner(&slice).is_some() { slice } else { path };
            // Before 23.0.16 it stays root's. But the parent of condor_ssh_to_job's cgroup, with
            // no limits, is root's too. Another user's is left over from an earlier job.
            let slot_owner = read_owner(&found)?;
            return (slot_owner == owner || (slot_owner.is_root() && found == process))
                .then_some(found);
        }
        if read_owner(&path)? != Uid::ROOT {
            return None;
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn slot_is_found_in_all_layouts_and_spoofed_names_are_rejected() {
        let fixture = include_str!("../../../fixtures/htcondor-layouts.txt");
        let cases: Vec<_> = fixture.split("\n\n").skip(1).collect();
        assert!(cases.len() > 10);
        for case in cases {
            let lines = case.lines().filter_map(|line| line.split_once(' '));
            let list_paths =
                |key| lines.clone().filter(move |line| line.0 == key).map(|line| Path::new(line.1));
            let process = list_paths("process").next().unwrap();
            let read_owner = |path: &Path| {
                let listed = [("root", 0), ("user", 1000), ("other", 1001)];
                let owner =
                    listed.into_iter().find(|(key, _)| list_paths(key).any(|owned| owned == path));
                owner.map(|(_, uid)| uid).or(process.starts_with(path).then_some(0)).map(Uid)
            };
            let found = find_slot_path(process, "slot1_1", Uid(1000), read_owner);
            assert_eq!(found.as_deref(), list_paths("slot").next(), "{case}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_name_below_a_users_cgroup_is_a_slot(
            above in "([a-z]{1,5}/){0,3}", between in "([a-z]{1,5}/){0,2}",
            name in "(condor)?_execute_slot1_1@[a-z]{1,5}", below in "(/[a-z]{1,5}){0,2}",
        ) {
            let slot = PathBuf::from(format!("{above}top/{between}{name}"));
            let process = PathBuf::from(format!("{}{below}", slot.display()));
            let find = |users: &Path| {
                let owner = |path: &Path| Uid(if path.starts_with(users) { 1000 } else { 0 });
                find_slot_path(&process, "slot1_1", Uid(1000), |path| process.starts_with(path).then(|| owner(path)))
            };
            prop_assert_eq!(find(&slot), Some(slot.clone()));
            prop_assert_eq!(find(format!("{above}top").as_ref()), None);
        }
    }
}
