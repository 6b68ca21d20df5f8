//! The real `ScopeWatcher`: inotify watches on the cgroups of user managers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use nix::sys::inotify::{AddWatchFlags, InotifyEvent, WatchDescriptor};
use nix::unistd::Pid;
use nrao_protocol::ids::Uid;

use super::Result;
use super::cgroup::{Cgroup, v1};
use super::events::Events;
use super::interfaces::{ManagerTree, ScopeWatcher};
use super::user_slice::UserSlice;

/// A user can create any number. Processes in the rest stay under the user manager's limits.
const MAX_CGROUPS_PER_USER: usize = 256;
/// A user can move an anchor to another cgroup, and so cause the start of another.
const MAX_ANCHORS_PER_USER: usize = 32;

pub struct InotifyScopeWatcher {
    events: Arc<Events>,
    /// The helper's executable, for anchors.
    program: PathBuf,
    /// On `user.slice`, as a user's slice can be removed and created again.
    parent_watch: Option<WatchDescriptor>,
    /// The kernel keeps the watch on a removed cgroup until inotify_rm_watch(2).
    user_watches: BTreeMap<Uid, UserWatches>,
    anchors: Vec<(Uid, Child)>,
}

#[derive(Default)]
struct UserWatches {
    all: BTreeSet<WatchDescriptor>,
    /// The one on the user's slice, where only root creates cgroups.
    slice: Option<WatchDescriptor>,
}

impl InotifyScopeWatcher {
    pub fn new(events: Arc<Events>, program: PathBuf) -> Self {
        let (parent_watch, user_watches, anchors) = Default::default();
        Self { events, program, parent_watch, user_watches, anchors }
    }

    fn find_changed_user(&self, event: &InotifyEvent) -> Option<Uid> {
        let name = event.name.as_ref()?.to_string_lossy();
        if !event.mask.contains(AddWatchFlags::IN_CREATE) && name != "cgroup.procs" {
            return None;
        }
        if self.parent_watch == Some(event.wd) {
            return UserSlice::parse_uid(&name);
        }
        let (&uid, watches) = self.user_watches.iter().find(|(_, w)| w.all.contains(&event.wd))?;
        let is_session = watches.slice == Some(event.wd) && name.starts_with("session-");
        (!is_session).then_some(uid)
    }

    fn watch_slice(&mut self, slice: &UserSlice) -> ManagerTree {
        let (inotify, mut tree) = (&self.events.inotify, ManagerTree::default());
        let flags = AddWatchFlags::IN_CREATE;
        self.parent_watch = inotify.add_watch(&slice.cgroup.parent().path, flags).ok();
        let add_watch = |cgroup: &Cgroup| {
            inotify.add_watch(&cgroup.path, flags | AddWatchFlags::IN_MODIFY).ok()
        };
        let slice_watch = add_watch(&slice.cgroup);
        let mut watches = vec![slice_watch];
        for cgroup in slice.get_manager_cgroup().walk().take(MAX_CGROUPS_PER_USER) {
            // The watch precedes the read, so that no change is missed.
            watches.push(add_watch(&cgroup));
            let pids = cgroup.list_processes().unwrap_or_default();
            tree.needs_polling |= v1::confine_manager_processes(slice, &pids);
            tree.cgroups.push((cgroup, pids));
        }
        tree.needs_polling |= self.parent_watch.is_none() || watches.contains(&None);
        let all = watches.into_iter().flatten().collect();
        self.replace_watches(slice.uid, UserWatches { all, slice: slice_watch });
        tree
    }

    fn replace_watches(&mut self, uid: Uid, watches: UserWatches) {
        for &old in self.user_watches.remove(&uid).unwrap_or_default().all.difference(&watches.all)
        {
            let _ = self.events.inotify.rm_watch(old);
        }
        if !watches.all.is_empty() {
            self.user_watches.insert(uid, watches);
        }
    }
}

impl ScopeWatcher for InotifyScopeWatcher {
    fn take_changed_users(&mut self) -> Option<BTreeSet<Uid>> {
        self.anchors.retain_mut(|(_, anchor)| matches!(anchor.try_wait(), Ok(None)));
        let events = self.events.take().ok()?;
        let is_complete = !events.iter().any(|e| e.mask.contains(AddWatchFlags::IN_Q_OVERFLOW));
        is_complete.then(|| events.iter().filter_map(|e| self.find_changed_user(e)).collect())
    }

    fn watch_user(&mut self, uid: Uid) -> ManagerTree {
        self.watch_slice(&UserSlice::new(uid))
    }

    fn unwatch_user(&mut self, uid: Uid) {
        self.replace_watches(uid, UserWatches::default());
    }

    fn start_anchor(&mut self, uid: Uid, cgroup: &Cgroup) -> Result<()> {
        if self.anchors.iter().filter(|(owner, _)| *owner == uid).count() >= MAX_ANCHORS_PER_USER {
            return Ok(());
        }
        let mut command = Command::new(&self.program);
        let mut anchor =
            command.arg("anchor").stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let result = cgroup.attach(Pid::from_raw(anchor.id().cast_signed()));
        let result = result.inspect_err(|_| drop(anchor.kill()));
        self.anchors.push((uid, anchor));
        Ok(result?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_scope_is_reported_and_new_session_is_not() {
        let (root, uid) = (tempfile::tempdir().unwrap(), Uid(4_000_000));
        let cgroup = Cgroup { hierarchy: String::new(), path: root.path().join("slice") };
        let slice = UserSlice { uid, cgroup };
        let manager = slice.get_manager_cgroup();
        let mut watcher = InotifyScopeWatcher::new(Arc::new(Events::new().unwrap()), "".into());
        assert!(watcher.watch_slice(&slice).needs_polling);
        std::fs::create_dir_all(&manager.path).unwrap();
        assert!(!watcher.watch_slice(&slice).needs_polling);

        slice.cgroup.child("session-1.scope").create().unwrap();
        assert_eq!(watcher.take_changed_users(), Some([].into()));
        (0..300).for_each(|index| manager.child(format!("{index}.scope")).create().unwrap());
        assert_eq!(watcher.take_changed_users(), Some([uid].into()));
        assert_eq!(watcher.watch_slice(&slice).cgroups.len(), MAX_CGROUPS_PER_USER);

        watcher.unwatch_user(uid);
        manager.child("late.scope").create().unwrap();
        assert_eq!(watcher.take_changed_users(), Some([].into()));
    }
}
