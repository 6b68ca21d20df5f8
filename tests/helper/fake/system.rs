//! The fake kernel, systemd, NSS and clock.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use nix::unistd::{Pid, getgid};
use nrao_config::node::NodeConfig;
use nrao_protocol::ids::Uid;
use nrao_session_helper::model::{Account, DeviceFiles, DeviceSet, KeepAlive, ManagerLimits};
use nrao_session_helper::scheduler::JOB_VARIABLES;
use nrao_session_helper::system::cgroup::{Cgroup, PinnedCgroup};
use nrao_session_helper::system::interfaces::{
    Accounts, Clock, Enforcement, Environment, Kernel, LimitsOutcome, ManagerTree, ProcessInfo,
    ScopeWatcher, Systemd,
};
use nrao_session_helper::system::{Result, SystemError};

use super::{FakeNode, Fault, get_gpu};
use crate::harness::NodeRef;

fn create_not_found() -> SystemError {
    io::Error::from(io::ErrorKind::NotFound).into()
}

impl Clock for FakeNode {
    fn now(&self) -> Instant {
        let state = self.0.lock();
        state.start + state.elapsed
    }

    fn get_wall_time(&self) -> SystemTime {
        self.0.lock().get_wall_time()
    }

    fn sleep(&self, duration: Duration) {
        self.0.lock().elapsed += duration;
    }
}

impl Kernel for NodeRef {
    fn create_cgroup(&self, cgroup: &Cgroup) -> Result<()> {
        let mut state = self.lock();
        state.cgroups.get(&cgroup.parent()).ok_or_else(create_not_found)?;
        state.create_cgroup(cgroup);
        Ok(())
    }

    fn pin_cgroup(&self, cgroup: &Cgroup) -> Result<PinnedCgroup> {
        let inode = *self.lock().cgroups.get(cgroup).ok_or_else(create_not_found)?;
        Ok(PinnedCgroup { cgroup: cgroup.clone(), inode })
    }

    fn is_populated(&self, cgroup: &Cgroup) -> Result<bool> {
        Ok(!self.lock().list_pids(cgroup).is_empty())
    }

    fn set_frozen(&self, cgroup: &Cgroup, is_frozen: bool) -> Result<()> {
        let frozen = &mut self.lock().frozen_cgroups;
        let _ = if is_frozen { frozen.insert(cgroup.clone()) } else { frozen.remove(cgroup) };
        Ok(())
    }

    fn kill_cgroup(&self, cgroup: &Cgroup) -> Result<()> {
        let mut state = self.lock();
        state.check_fault(Fault::Kill)?;
        state.list_pids(cgroup).into_iter().for_each(|pid| state.kill(pid));
        Ok(())
    }

    fn kill_device_users(&self, cgroup: &Cgroup, devices: &DeviceSet) -> Result<Vec<Pid>> {
        let mut state = self.lock();
        state.check_fault(Fault::Kill)?;
        let mut pids = state.list_pids(cgroup);
        pids.retain(|pid| !state.processes[pid].open_devices.is_disjoint(devices));
        pids.iter().for_each(|&pid| state.kill(pid));
        state.run_hook("after kill_device_users");
        Ok(pids)
    }

    fn remove_cgroup(&self, cgroup: &Cgroup) -> Result<()> {
        let mut state = self.lock();
        assert_eq!(state.list_pids(cgroup), []);
        state.cgroups.remove(cgroup);
        Ok(())
    }

    fn read_cpu_time(&self, cgroup: &Cgroup) -> Option<Duration> {
        Some(self.lock().jobs.values().find(|job| job.cgroup == *cgroup)?.cpu_time)
    }

    fn read_cgroups(&self, pid: Pid) -> Result<Vec<Cgroup>> {
        let mut state = self.lock();
        state.run_hook("read_cgroups");
        Ok(state.processes.get(&pid).ok_or_else(create_not_found)?.cgroups.clone())
    }

    fn read_program(&self, pid: Pid) -> Option<PathBuf> {
        Some(self.lock().processes.get(&pid)?.program.clone())
    }

    fn read_process(&self, pid: Pid) -> Option<ProcessInfo> {
        let process = self.lock().processes.get(&pid)?.clone();
        Some(ProcessInfo {
            parent: process.parent,
            real_uid: process.uid,
            cgroups: process.cgroups,
        })
    }

    fn read_process_number(&self, pid: Pid, file_name: &str) -> Option<i64> {
        let process = self.lock().processes.get(&pid)?.clone();
        match file_name {
            "loginuid" => process.login_uid.map(|uid| uid.0.into()),
            _ => Some(process.oom_score),
        }
    }

    fn read_environment(&self, pid: Pid, _: Uid, _: &[&str]) -> Option<Environment> {
        let value = self.lock().processes.get(&pid)?.job_variable.clone()?;
        Some([(JOB_VARIABLES[0].into(), value.into())].into())
    }

    fn read_open_devices(&self, pid: Pid, _: usize) -> Option<DeviceSet> {
        Some(self.lock().processes.get(&pid)?.open_devices.clone())
    }

    fn pin_process(&self, pid: Pid) -> Result<Box<dyn Fn() -> bool>> {
        let node = self.clone();
        let read_serial = move || node.lock().processes.get(&pid).map(|process| process.serial);
        let serial = read_serial().ok_or_else(create_not_found)?;
        Ok(Box::new(move || read_serial() == Some(serial)))
    }

    fn attach(&self, cgroup: &Cgroup, pid: Pid) -> Result<()> {
        let mut state = self.lock();
        state.run_hook("attach");
        state.cgroups.get(cgroup).ok_or_else(create_not_found)?;
        let cgroups = &mut state.processes.get_mut(&pid).ok_or_else(create_not_found)?.cgroups;
        match cgroups.iter_mut().find(|current| current.hierarchy == cgroup.hierarchy) {
            Some(current) => *current = cgroup.clone(),
            None => cgroups.push(cgroup.clone()),
        }
        state.elapsed = state.elapsed + state.move_duration;
        state.calls.push(format!("attach {}", cgroup.get_name()));
        Ok(())
    }

    fn attach_to_root(&self, _: &Cgroup, pid: Pid) -> Result<()> {
        let mut state = self.lock();
        state.get_process(pid).cgroups[0] = state.get_cgroup("");
        Ok(())
    }

    fn set_oom_score(&self, pid: Pid, score: i64) -> Result<()> {
        self.lock().processes.get_mut(&pid).ok_or_else(create_not_found)?.oom_score = score;
        Ok(())
    }

    fn list_devices(&self, _: Duration) -> Result<Arc<DeviceFiles>> {
        let mut state = self.lock();
        state.check_fault(Fault::DeviceListing)?;
        let to_file = |index| (get_gpu(index), format!("/dev/nvidia{index}").into());
        Ok(Arc::new((0..state.gpu_count).map(to_file).collect()))
    }

    fn list_gpu_files(&self) -> Vec<PathBuf> {
        (0..self.lock().gpu_count).map(|index| format!("/dev/nvidia{index}").into()).collect()
    }

    fn probe_denied_devices(&self, job_cgroups: &[Cgroup]) -> Result<DeviceSet> {
        let mut state = self.lock();
        state.run_hook("probe");
        state.check_fault(Fault::Probe)?;
        // The cgroup of an ended job denies nothing.
        let job = state.jobs.values().find(|job| job.cgroup == job_cgroups[0]);
        let is_denied = |index: &u64| job.is_some_and(|job| job.gpu != *index);
        Ok((0..state.gpu_count).filter(is_denied).map(get_gpu).collect())
    }
}

impl Systemd for FakeNode {
    fn get_manager_cgroup(&self, uid: Uid) -> Cgroup {
        self.0.lock().get_manager_cgroup(uid)
    }

    fn read_manager_memory(&self, uid: Uid) -> u64 {
        self.0.lock().get_user(uid).manager_memory
    }

    fn set_manager_limits(&self, uid: Uid, limits: &ManagerLimits) -> Result<LimitsOutcome> {
        let mut state = self.0.lock();
        state.check_fault(Fault::Bus)?;
        if state.get_user(uid).is_masked {
            return Ok(LimitsOutcome::Masked);
        }
        state.get_user(uid).limits = Some(limits.clone());
        state.calls.push("set limits".into());
        state.check_fault(Fault::BusResponse).map(|()| LimitsOutcome::Applied)
    }

    fn verify_manager_limits(&self, uid: Uid, _: &ManagerLimits) -> Result<Enforcement> {
        let mut state = self.0.lock();
        if !state.is_manager_running(uid) {
            return Ok(Enforcement::Unknown);
        }
        state.check_fault(Fault::ManagerProbe)?;
        let is_missing = state.faults.contains(&Fault::UnenforcedLimit);
        Ok(if is_missing { Enforcement::Missing("DeviceAllow") } else { Enforcement::Confirmed })
    }

    fn mask_manager(&self, uid: Uid) -> Result<()> {
        let mut state = self.0.lock();
        state.check_fault(Fault::Bus)?;
        state.check_fault(Fault::Mask)?;
        let user = state.get_user(uid);
        (user.is_masked, user.is_masked_by_helper) = (true, true);
        Ok(())
    }

    fn clear_manager_limits(&self, uid: Uid) -> Result<()> {
        let mut state = self.0.lock();
        state.check_fault(Fault::Bus)?;
        let user = state.get_user(uid);
        user.is_masked &= !std::mem::take(&mut user.is_masked_by_helper);
        state.get_user(uid).limits = None;
        state.calls.push("clear limits".into());
        Ok(())
    }

    fn start_manager(&self, uid: Uid) -> Result<()> {
        let mut state = self.0.lock();
        state.check_fault(Fault::Bus)?;
        assert!(state.get_user(uid).limits.is_some(), "the manager starts without limits");
        state.start_manager(uid);
        state.calls.push("start manager".into());
        Ok(())
    }

    fn stop_manager(&self, uid: Uid) -> Result<()> {
        let mut state = self.0.lock();
        state.check_fault(Fault::Bus)?;
        if !state.get_user(uid).ignores_stop {
            state
                .list_pids(&state.get_manager_cgroup(uid))
                .into_iter()
                .for_each(|pid| state.kill(pid));
        }
        state.calls.push("stop manager".into());
        Ok(())
    }

    fn reset_failed_manager(&self, _: Uid) {}

    fn has_keep_alive(&self, uid: Uid, kind: KeepAlive) -> bool {
        self.0.lock().get_user(uid).keep_alive.contains(&kind)
    }

    fn start_keep_alive(&self, account: &Account, kind: KeepAlive) -> Result<bool> {
        let mut state = self.0.lock();
        state.check_fault(Fault::Bus)?;
        if kind == KeepAlive::Session {
            let user = state.get_user(account.uid);
            assert!(user.limits.is_some() || user.is_masked, "the manager starts without limits");
            state.start_manager(account.uid);
        }
        state.calls.push(format!("start {kind:?}"));
        Ok(state.get_user(account.uid).keep_alive.insert(kind))
    }

    fn stop_keep_alive(&self, uid: Uid, kind: KeepAlive) -> Result<bool> {
        let mut state = self.0.lock();
        state.check_fault(Fault::Bus)?;
        state.calls.push(format!("stop {kind:?}"));
        Ok(state.get_user(uid).keep_alive.remove(&kind))
    }

    fn has_unmanaged_session(&self, uid: Uid) -> Result<bool> {
        Ok(self.0.lock().get_user(uid).has_console)
    }

    fn has_linger(&self, uid: Uid) -> Result<bool> {
        let mut state = self.0.lock();
        state.check_fault(Fault::Nss)?;
        Ok(state.get_user(uid).has_linger)
    }

    fn has_graphical_session(&self, uid: Uid) -> Result<bool> {
        let mut state = self.0.lock();
        state.check_fault(Fault::Bus)?;
        Ok(state.get_user(uid).is_graphical)
    }

    fn run_once(&self, _: &str, _: &str, command: &[&str]) -> Result<()> {
        self.0.lock().calls.push(command.join(" "));
        Ok(())
    }

    fn stop_sockets(&self) -> Result<()> {
        Ok(())
    }
}

impl Accounts for FakeNode {
    fn find_account(&self, uid: Uid, _: Arc<NodeConfig>) -> Result<Account> {
        let mut state = self.0.lock();
        state.check_fault(Fault::Nss)?;
        let (user, name) = (state.get_user(uid), format!("user{uid}"));
        let (is_exempt, is_ordinary) = (user.is_exempt, !user.is_system_account);
        Ok(Account { uid, gid: getgid().as_raw(), name, is_exempt, is_ordinary })
    }

    fn find_name(&self, uid: Uid) -> Option<String> {
        Some(format!("user{uid}"))
    }
}

pub struct FakeWatcher(pub NodeRef);

impl ScopeWatcher for FakeWatcher {
    fn take_changed_users(&mut self) -> Option<BTreeSet<Uid>> {
        Some(std::mem::take(&mut self.0.lock().changed_users))
    }

    fn watch_user(&mut self, uid: Uid) -> ManagerTree {
        let state = self.0.lock();
        let manager = state.get_manager_cgroup(uid);
        let cgroups = state.cgroups.keys().filter(|cgroup| manager.contains(cgroup));
        let cgroups = cgroups.map(|cgroup| (cgroup.clone(), state.list_pids(cgroup))).collect();
        ManagerTree { cgroups, needs_polling: false }
    }

    fn unwatch_user(&mut self, _: Uid) {}

    fn start_anchor(&mut self, _: Uid, cgroup: &Cgroup) -> Result<()> {
        let mut state = self.0.lock();
        let pid = state.spawn(Uid::ROOT, cgroup.clone());
        state.get_process(pid).program = "/usr/sbin/nrao-session-helper".into();
        Ok(())
    }
}
