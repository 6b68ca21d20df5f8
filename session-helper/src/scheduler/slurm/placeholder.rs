//! Recognizes a reservation that was submitted manually, such as `sbatch --wrap 'sleep infinity'`.

use std::time::Duration;

use nix::unistd::Pid;
use nrao_protocol::ids::Uid;
use parking_lot::Mutex;

use crate::system::process::read_number;
use crate::system::timeout::TimedCall;

const SHELLS: [&str; 6] = ["slurm_script", "sh", "bash", "dash", "zsh", "tcsh"];
/// A script that sleeps for less may be waiting to do its work.
const MIN_SLEEP_SECONDS: f64 = 3600.0;
const READ_TIMEOUT: Duration = Duration::from_millis(500);

pub struct PlaceholderDetector {
    /// A process can make a read of its command line block.
    read_call: TimedCall,
    sleep_pid: Mutex<Option<Pid>>,
}

impl Default for PlaceholderDetector {
    fn default() -> Self {
        Self { read_call: TimedCall::new("job-cmdline", 1), sleep_pid: Mutex::default() }
    }
}

impl PlaceholderDetector {
    /// Whether a script's processes are one long `sleep`, and otherwise only shells. False after a
    /// timeout, which protects the script as any other.
    pub fn is_placeholder(&self, processes: &[Pid], owner: Uid) -> bool {
        let Some(mut sleep_pid) = self.sleep_pid.try_lock_for(READ_TIMEOUT) else { return false };
        if sleep_pid.is_some_and(|pid| processes.contains(&pid)) {
            return true;
        }
        // Without an extern step, earlier logins are in the script's cgroup too.
        let is_script_process = |pid: &&Pid| read_number(**pid, "loginuid") != Some(owner.0.into());
        let read_name =
            |pid: &Pid| std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        let named = processes.iter().filter(is_script_process).map(|pid| (*pid, read_name(pid)));
        let mut others = named.filter(|(_, name)| !SHELLS.contains(&name.trim_end()));
        let Some((pid, _)) = others.next().filter(|(_, name)| name == "sleep\n") else {
            return false;
        };
        if others.next().is_some() {
            return false;
        }
        let read =
            move || std::fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let command_line = self.read_call.run(READ_TIMEOUT, read).unwrap_or_default();
        *sleep_pid = is_long_sleep(&command_line).then_some(pid);
        sleep_pid.is_some()
    }
}

fn is_long_sleep(command_line: &str) -> bool {
    let parse_seconds = |argument: &str| {
        let units = [('s', 1.0), ('m', 60.0), ('h', 3600.0), ('d', 86400.0)];
        let with_unit =
            units.iter().find_map(|&(unit, seconds)| Some((argument.strip_suffix(unit)?, seconds)));
        let (number, seconds) = with_unit.unwrap_or((argument, 1.0));
        Some(number.parse::<f64>().ok()? * seconds)
    };
    command_line.split('\0').skip(1).filter_map(parse_seconds).sum::<f64>() >= MIN_SLEEP_SECONDS
}

#[cfg(test)]
mod tests {
    #[test]
    fn sleep_is_long_from_one_hour() {
        let is_long = |arguments: &str| super::is_long_sleep(&format!("sleep\0{arguments}\0"));
        assert!(["infinity", "inf", "14d", "3600", "59m\x0060s"].into_iter().all(is_long));
        assert!(!["60", "59m", "nan", "--help", ""].into_iter().any(is_long));
    }
}
