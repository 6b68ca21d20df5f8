//! The real `Systemd`: calls to the system manager over D-Bus.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nrao_protocol::deadline::Deadline;
use nrao_protocol::ids::Uid;
use nrao_protocol::paths::{SOCKET_UNIT, UNIT_CONTROL_DIRECTORY};
use parking_lot::Mutex;
use zbus::{OwnedObjectPath, Variant};

use super::bus::{Bus, Object};
use super::cgroup::membership::get_systemd_root;
use super::cgroup::{Cgroup, v1};
use super::devices::{ALLOW_ALL, MIN_VERSION_FOR_NUMBERS, allow_future_devices, build_allow_list};
use super::interfaces::{Accounts, Enforcement, LimitsOutcome, Systemd};
use super::manager_probe::find_unenforced_property;
use super::user_slice::{UserSlice, get_manager_unit};
use super::{Result, SystemError, keep_alive, logind};
use crate::model::{Account, KeepAlive, ManagerLimits};

const SYSTEMD: Object = Object {
    service: "org.freedesktop.systemd1",
    path: "/org/freedesktop/systemd1",
    interface: "org.freedesktop.systemd1.Manager",
};
/// systemd can be upgraded while the helper runs.
const MAX_VERSION_AGE: Duration = Duration::from_secs(60);

/// Index 2 is the load state, 3 the active state, and 8 the type of the queued job.
type UnitStatus =
    (String, String, String, String, String, String, OwnedObjectPath, u32, String, OwnedObjectPath);
pub(super) type Properties = Vec<(&'static str, Variant<'static>)>;

pub struct SystemBus {
    bus: Bus,
    /// The helper's executable, for keep-alive processes.
    program: PathBuf,
    accounts: Arc<dyn Accounts>,
    cached_version: Mutex<Option<(Deadline, u32)>>,
}

impl SystemBus {
    pub fn new(program: PathBuf, accounts: Arc<dyn Accounts>) -> Self {
        Self { bus: Bus::default(), program, accounts, cached_version: Mutex::default() }
    }

    fn read_version(&self) -> Result<u32> {
        if let Some((_, version)) = self.cached_version.lock().filter(|(end, _)| !end.is_expired())
        {
            return Ok(version);
        }
        let text = self.bus.read_string_property(SYSTEMD, "Version")?;
        let version = text.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse).next();
        *self.cached_version.lock() = version.map(|v| (Deadline::after(MAX_VERSION_AGE), v));
        version.ok_or_else(|| SystemError::Bus(format!("invalid systemd version {text:?}")))
    }

    /// Whether the unit is running or starting, and has no stop job.
    fn is_active(&self, unit: &str) -> Result<bool> {
        let arguments = (Vec::<String>::new(), vec![unit.to_owned()]);
        let units: Vec<UnitStatus> = self.bus.query(SYSTEMD, "ListUnitsByPatterns", arguments)?;
        Ok(units.iter().any(|(_, _, _, state, _, _, _, _, job, _)| {
            job == "start" || (job != "stop" && ["active", "activating"].contains(&state.as_str()))
        }))
    }

    /// Maps systemd's error response to `Masked` if the user manager is masked.
    fn check_masked(&self, uid: Uid, result: Result<()>) -> Result<LimitsOutcome> {
        if matches!(result, Err(SystemError::Bus(_))) && self.is_masked(uid)? {
            return Ok(LimitsOutcome::Masked);
        }
        result.map(|()| LimitsOutcome::Applied)
    }

    fn is_masked(&self, uid: Uid) -> Result<bool> {
        let arguments = (vec![get_manager_unit(uid)],);
        let units: Vec<UnitStatus> = self.bus.query(SYSTEMD, "ListUnitsByNames", arguments)?;
        Ok(units.iter().any(|(_, _, load_state, ..)| load_state == "masked"))
    }

    fn reload_units(&self) -> Result<()> {
        self.bus.call(SYSTEMD, "Reload", ()).map(drop)
    }

    fn queue_job(&self, method: &'static str, unit: String) -> Result<()> {
        self.bus.call(SYSTEMD, method, (unit, "replace")).map(drop)
    }

    fn start_transient_unit(
        &self,
        unit: String,
        description: String,
        command: &[impl AsRef<str>],
        mut properties: Properties,
    ) -> Result<()> {
        let program = command.first().map_or_default(|program| program.as_ref().to_owned());
        // systemd expands `$` in `ExecStart=`.
        let words: Vec<_> = command.iter().map(|word| word.as_ref().replace('$', "$$")).collect();
        properties.extend([
            ("Description", description.into()),
            ("ExecStart", vec![(program, words, false)].into()),
            ("CollectMode", "inactive-or-failed".into()),
            ("After", vec!["systemd-logind.service"].into()),
        ]);
        let arguments = (unit, "replace", properties, Vec::<(String, Properties)>::new());
        self.bus.call(SYSTEMD, "StartTransientUnit", arguments).map(drop)
    }

    /// For a running unit with `Delegate=`, systemd does not apply a change to or from an empty
    /// `allowed_devices`, which is `DevicePolicy=auto`.
    fn set_limits(
        &self,
        uid: Uid,
        limits: &ManagerLimits,
        allowed_devices: Vec<String>,
    ) -> Result<()> {
        let memory = limits.memory_bytes.unwrap_or(u64::MAX);
        let quota = limits.cpu_count.map_or(u64::MAX, |count| u64::from(count) * 1_000_000);
        let policy = if allowed_devices.is_empty() { "auto" } else { "closed" };
        let devices: Vec<_> = allowed_devices.into_iter().map(|device| (device, "rwm")).collect();
        let mut properties: Properties = vec![
            ("MemoryMax", memory.into()),
            ("CPUQuotaPerSecUSec", quota.into()),
            ("DevicePolicy", policy.into()),
            // A list is appended to the old one, and an empty list clears it.
            ("DeviceAllow", Vec::<(&str, &str)>::new().into()),
            ("DeviceAllow", devices.into()),
        ];
        if get_systemd_root().is_v2() {
            let mut mask = Vec::<u8>::new();
            for &cpu in limits.cpus.iter().flatten() {
                mask.resize(cpu as usize / 8 + 1, 0);
                mask[cpu as usize / 8] |= 1 << (cpu % 8);
            }
            properties.extend([("AllowedCPUs", mask.into()), ("MemorySwapMax", memory.into())]);
        }
        let is_runtime = true;
        let arguments = (get_manager_unit(uid), is_runtime, properties);
        self.bus.call(SYSTEMD, "SetUnitProperties", arguments).map(drop)
    }

    /// `RevertUnitFiles` would remove an administrator's drop-ins too.
    fn reset_limits(&self, uid: Uid) -> Result<()> {
        let unlimited = ManagerLimits::default();
        self.set_limits(uid, &unlimited, ALLOW_ALL.map(String::from).into())?;
        self.set_limits(uid, &unlimited, Vec::new())?;
        let directory = Path::new(UNIT_CONTROL_DIRECTORY).join(get_manager_unit(uid) + ".d");
        for name in
            ["MemoryMax", "CPUQuota", "DevicePolicy", "DeviceAllow", "AllowedCPUs", "MemorySwapMax"]
        {
            let _ = std::fs::remove_file(directory.join(format!("50-{name}.conf")));
        }
        let _ = std::fs::remove_dir(directory);
        Ok(())
    }
}

/// `systemctl mask` writes to another directory, so an administrator's mask is never removed.
fn get_mask_path(uid: Uid) -> PathBuf {
    Path::new(UNIT_CONTROL_DIRECTORY).join(get_manager_unit(uid))
}

impl Systemd for SystemBus {
    fn get_manager_cgroup(&self, uid: Uid) -> Cgroup {
        UserSlice::new(uid).get_manager_cgroup()
    }

    fn read_manager_memory(&self, uid: Uid) -> u64 {
        UserSlice::new(uid).read_manager_memory().unwrap_or(0)
    }

    fn set_manager_limits(&self, uid: Uid, limits: &ManagerLimits) -> Result<LimitsOutcome> {
        let version = self.read_version()?;
        let allowed = build_allow_list(&limits.denied_devices, &limits.present_devices, version);
        let outcome = self.check_masked(uid, self.set_limits(uid, limits, allowed))?;
        if outcome == LimitsOutcome::Applied {
            v1::set_manager_cpus(&UserSlice::new(uid), limits.cpus.as_ref())?;
        }
        Ok(outcome)
    }

    fn verify_manager_limits(&self, uid: Uid, limits: &ManagerLimits) -> Result<Enforcement> {
        let (slice, denied) = (UserSlice::new(uid), &limits.denied_devices);
        let is_old = self.read_version()? < MIN_VERSION_FOR_NUMBERS;
        // A probe would find this too, but only after the user's services have started.
        if is_old && slice.cgroup.is_v2() && !denied.is_empty() {
            return Ok(Enforcement::Missing("DeviceAllow"));
        } else if !slice.get_manager_cgroup().is_populated()? {
            return Ok(Enforcement::Unknown);
        }
        let v1_cgroup = slice.find_manager_cgroup("devices").filter(|cgroup| !cgroup.is_v2());
        if let Some(cgroup) = v1_cgroup.filter(|cgroup| is_old && cgroup.exists()) {
            allow_future_devices(&cgroup, denied);
        }
        Ok(match find_unenforced_property(&slice, limits, &self.program)? {
            None => Enforcement::Confirmed,
            // The manager has exited during the probe.
            Some(_) if !slice.get_manager_cgroup().is_populated()? => Enforcement::Unknown,
            Some(property) => Enforcement::Missing(property),
        })
    }

    fn mask_manager(&self, uid: Uid) -> Result<()> {
        if !get_mask_path(uid).is_symlink() {
            fs_err::os::unix::fs::symlink("/dev/null", get_mask_path(uid))?;
        }
        // An earlier reload may have finished after its call timed out.
        if self.is_masked(uid)? { Ok(()) } else { self.reload_units() }
    }

    fn clear_manager_limits(&self, uid: Uid) -> Result<()> {
        if get_mask_path(uid).is_symlink() {
            fs_err::remove_file(get_mask_path(uid))?;
            let result = self.reload_units();
            // The symlink makes the next call try again. After a timeout the reload is under way.
            if matches!(result, Err(SystemError::Bus(_))) {
                fs_err::os::unix::fs::symlink("/dev/null", get_mask_path(uid))?;
            }
            result?;
        }
        v1::set_manager_cpus(&UserSlice::new(uid), None)?;
        self.check_masked(uid, self.reset_limits(uid)).map(drop)
    }

    fn start_manager(&self, uid: Uid) -> Result<()> {
        self.queue_job("StartUnit", get_manager_unit(uid))
    }

    fn stop_manager(&self, uid: Uid) -> Result<()> {
        self.check_masked(uid, self.queue_job("StopUnit", get_manager_unit(uid))).map(drop)
    }

    fn reset_failed_manager(&self, uid: Uid) {
        // This fails for a unit that is not loaded, which has not failed either.
        let _ = self.bus.call(SYSTEMD, "ResetFailedUnit", (get_manager_unit(uid),));
    }

    fn has_keep_alive(&self, uid: Uid, kind: KeepAlive) -> bool {
        keep_alive::has_unit_file(uid, kind)
    }

    fn start_keep_alive(&self, account: &Account, kind: KeepAlive) -> Result<bool> {
        let unit = kind.get_unit(account.uid);
        if self.is_active(&unit)? {
            return Ok(false);
        }
        let (command, properties) =
            keep_alive::build_service(account.uid, kind, &self.program, self.read_version()?);
        let description = format!("Keep-alive for the jobs of {}", account.name);
        self.start_transient_unit(unit, description, &command, properties).map(|()| true)
    }

    fn stop_keep_alive(&self, uid: Uid, kind: KeepAlive) -> Result<bool> {
        let unit = kind.get_unit(uid);
        if !self.is_active(&unit)? {
            return Ok(false);
        }
        self.queue_job("StopUnit", unit).map(|()| true)
    }

    fn has_unmanaged_session(&self, uid: Uid) -> Result<bool> {
        Ok(logind::has_unmanaged_session(uid, &self.program)?)
    }

    fn has_linger(&self, uid: Uid) -> Result<bool> {
        logind::has_linger(uid, &*self.accounts)
    }

    fn has_graphical_session(&self, uid: Uid) -> Result<bool> {
        logind::has_graphical_session(&self.bus, uid)
    }

    fn run_once(&self, unit: &str, description: &str, command: &[&str]) -> Result<()> {
        // sendmail delivers after the command has exited, so only the final SIGKILL may stop it.
        let properties = vec![
            ("RuntimeMaxUSec", 240_000_000_u64.into()),
            ("KillSignal", libc::SIGCONT.into()),
            ("TimeoutStopUSec", 60_000_000_u64.into()),
        ];
        self.start_transient_unit(unit.into(), description.into(), command, properties)
    }

    fn stop_sockets(&self) -> Result<()> {
        self.queue_job("StopUnit", SOCKET_UNIT.into())
    }
}
