//! Lists, attaches, freezes and kills the processes of a cgroup.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::rc::Rc;

use nix::unistd::Pid;

use super::{Cgroup, v1};
use crate::system::files::ignore_not_found;
use crate::system::process::PidFd;

impl Cgroup {
    pub fn attach(&self, pid: Pid) -> io::Result<()> {
        self.write("cgroup.procs", &pid.to_string())
    }

    /// Whether the cgroup is freezing or frozen, by its own setting or an ancestor's.
    pub fn is_frozen(&self) -> io::Result<bool> {
        let [file, thawed, _] = self.get_freezer();
        Ok(self.read(file)?.is_some_and(|state| state != thawed) || self.has_event("frozen 1")?)
    }

    /// Does nothing in a hierarchy without a freezer.
    pub fn set_frozen(&self, is_frozen: bool) -> io::Result<()> {
        let [file, thawed, frozen] = self.get_freezer();
        ignore_not_found(self.write(file, if is_frozen { frozen } else { thawed })).map(drop)
    }

    fn has_event(&self, event: &str) -> io::Result<bool> {
        Ok(self.is_v2() && self.read("cgroup.events")?.is_some_and(|all| all.contains(event)))
    }

    /// The freezer's file, and its values for thawed and frozen.
    fn get_freezer(&self) -> [&'static str; 3] {
        if self.is_v2() {
            ["cgroup.freeze", "0", "1"]
        } else {
            ["freezer.state", "THAWED", "FROZEN"]
        }
    }

    pub fn is_populated(&self) -> io::Result<bool> {
        if self.is_v2() {
            return self.has_event("populated 1");
        }
        let mut is_populated = false;
        let result = self.visit_subtree(|cgroup| {
            is_populated |= !cgroup.list_processes()?.is_empty();
            Ok(())
        });
        if is_populated { Ok(true) } else { result.map(|()| false) }
    }

    /// Sends SIGKILL to all processes in and below this cgroup. The child of a concurrent fork may
    /// need a second call.
    pub fn kill(&self) -> io::Result<()> {
        if self.is_v2() && ignore_not_found(self.write("cgroup.kill", "1"))?.is_some() {
            return Ok(());
        }
        // The freezer, if there is one, keeps a process from forking faster than it is killed.
        self.set_frozen(true)?;
        self.kill_matching(|_| true);
        self.set_frozen(false)
    }

    /// Sends SIGKILL to the matching processes in and below this cgroup, and returns their pids.
    pub fn kill_matching(&self, is_match: impl Fn(Pid) -> bool) -> Vec<Pid> {
        let mut signalled = Vec::new();
        let _ = self.visit_subtree(|cgroup| {
            // Membership is checked again after pidfd_open(2), so a reused pid gets no signal.
            let matches = cgroup.list_processes()?.into_iter().filter(|&pid| is_match(pid));
            let pidfds: Vec<_> = matches.filter_map(PidFd::open).collect();
            let members: BTreeSet<Pid> = cgroup.list_processes()?.into_iter().collect();
            for pidfd in pidfds.iter().filter(|pidfd| members.contains(&pidfd.pid)) {
                if pidfd.kill() {
                    v1::thaw_process(pidfd.pid, self);
                    signalled.push(pidfd.pid);
                }
            }
            Ok(())
        });
        signalled
    }

    /// Continues after an error, and returns the first. Each cgroup's path is in `/proc/self/fd`,
    /// since a user can nest cgroups deeper than `PATH_MAX`.
    fn visit_subtree(&self, mut visit: impl FnMut(&Self) -> io::Result<()>) -> io::Result<()> {
        let (mut pending, mut result) = (vec![(self.clone(), None)], Ok(()));
        while let Some((cgroup, _open_parent)) = pending.pop() {
            let mut visit_next = || {
                let Some(file) = ignore_not_found(File::open(&cgroup.path))? else { return Ok(()) };
                let opened = self.with_path(format!("/proc/self/fd/{}", file.as_raw_fd()));
                let file = Some(Rc::new(file));
                pending.extend(opened.list_children()?.into_iter().map(|c| (c, file.clone())));
                visit(&opened)
            };
            result = result.and(visit_next());
        }
        result
    }

    pub fn list_processes(&self) -> io::Result<Vec<Pid>> {
        let list = self.read("cgroup.procs")?.unwrap_or_default();
        // A process of another pid namespace is listed as 0, which is a process group to kill(2).
        let numbers = list.lines().filter_map(|line| line.parse().ok()).filter(|&pid| pid > 0);
        Ok(numbers.map(Pid::from_raw).collect())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn process_is_found_deeper_than_path_max() {
        let root = tempfile::tempdir().unwrap();
        let top = Cgroup { hierarchy: "name=systemd".into(), path: root.path().into() };
        let mut directory = File::open(root.path()).unwrap();
        let get_child_path = |directory: &File, name: &str| {
            format!("/proc/self/fd/{}/{name}", directory.as_raw_fd())
        };
        for name in vec!["x".repeat(200); 30] {
            std::fs::create_dir(get_child_path(&directory, &name)).unwrap();
            directory = File::open(get_child_path(&directory, &name)).unwrap();
        }
        assert!(!top.is_populated().unwrap());
        std::fs::write(get_child_path(&directory, "cgroup.procs"), "7\n").unwrap();
        assert!(top.is_populated().unwrap());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_positive_pids_are_listed(numbers in prop::collection::vec(-2..9, 0..9)) {
            let directory = tempfile::tempdir().unwrap();
            let list: String = numbers.iter().map(|number| format!("{number}\n")).collect();
            std::fs::write(directory.path().join("cgroup.procs"), list).unwrap();
            let cgroup = Cgroup { hierarchy: String::new(), path: directory.path().into() };
            let pids: Vec<_> = numbers.into_iter().filter(|&pid| pid > 0).map(Pid::from_raw).collect();
            prop_assert_eq!(cgroup.list_processes().unwrap(), pids);
        }
    }
}
