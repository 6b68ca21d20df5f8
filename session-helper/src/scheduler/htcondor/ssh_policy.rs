//! `ENABLE_SSH_TO_JOB`, with which a pool closes all or some of its jobs to ssh.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nrao_protocol::deadline::Deadline;
use parking_lot::Mutex;

use super::job::CondorJob;
use super::pool::Pool;
use crate::scheduler::{SchedulerError, lock_until};
use crate::system::timeout::TimedCall;
use crate::system::{SystemError, command};

const SETTING: &str = "ENABLE_SSH_TO_JOB";
/// For a configuration that comes from a program, whose changes no file shows.
const SETTING_LIFETIME: Duration = Duration::from_secs(600);
/// An expression can depend on the time and on the slot's state.
const EVALUATION_LIFETIME: Duration = Duration::from_secs(30);
const READ_TIMEOUT: Duration = Duration::from_secs(30);

pub struct SshPolicy {
    /// By the starters' local name.
    settings: Mutex<BTreeMap<Option<String>, Setting>>,
    prefetch_call: TimedCall,
}

impl Default for SshPolicy {
    fn default() -> Self {
        Self { settings: Mutex::default(), prefetch_call: TimedCall::new("ssh-policy", 1) }
    }
}

struct Setting {
    expression: String,
    /// The configuration files and their directories, each with its ctime.
    sources: Vec<(PathBuf, Option<(i64, i64)>)>,
    expiry: Deadline,
}

pub struct CachedEvaluation {
    expression: String,
    is_enabled: bool,
    expiry: Deadline,
}

impl SshPolicy {
    /// Reads the setting in the background, ahead of the job's first login, which reports failures.
    pub fn prefetch(self: &Arc<Self>, pool: &Arc<Pool>, job: &CondorJob) {
        let (policy, pool, name) = (Arc::clone(self), Arc::clone(pool), job.local_name.clone());
        let read = move || policy.read_expression(&pool, &name, Deadline::after(READ_TIMEOUT));
        let _ = self.prefetch_call.run(Duration::ZERO, read);
    }

    /// Runs on a thread, as the configuration and the startd's address file may be on NFS. Each
    /// access holds a lock, so at most one thread per lock stays blocked after `deadline`.
    pub fn is_enabled(
        self: &Arc<Self>,
        pool: Arc<Pool>,
        job: &Arc<CondorJob>,
        deadline: Deadline,
    ) -> Result<bool, SchedulerError> {
        let (policy, job) = (Arc::clone(self), Arc::clone(job));
        let evaluate = move || policy.evaluate_setting(&pool, &job, deadline);
        TimedCall::new("ssh-policy", 1).run(deadline.remaining(), evaluate)?
    }

    /// Only an expression that is not a constant needs a query to the startd.
    fn evaluate_setting(
        &self,
        pool: &Pool,
        job: &CondorJob,
        deadline: Deadline,
    ) -> Result<bool, SchedulerError> {
        let expression = self.read_expression(pool, &job.local_name, deadline)?;
        match expression.to_lowercase().as_str() {
            "" | "true" | "1" => return Ok(true),
            "false" | "0" => return Ok(false),
            _ => {}
        }
        let mut cached = lock_until(&job.ssh_evaluation, deadline, SETTING)?;
        if let Some(cached) = &*cached
            && cached.expression == expression
            && !cached.expiry.is_expired()
        {
            return Ok(cached.is_enabled);
        }
        let is_enabled = evaluate_expression(pool, &expression, &job.slot_name, deadline)?;
        *cached = Some(CachedEvaluation {
            expression,
            is_enabled,
            expiry: Deadline::after(EVALUATION_LIFETIME),
        });
        Ok(is_enabled)
    }

    /// `deadline` applies only to the lock. The read continues after a login has timed out, so that
    /// the next attempt finds the result.
    fn read_expression(
        &self,
        pool: &Pool,
        local_name: &Option<String>,
        deadline: Deadline,
    ) -> Result<String, SchedulerError> {
        let mut settings = lock_until(&self.settings, deadline, SETTING)?;
        if let Some(setting) = settings.get(local_name)
            && !setting.expiry.is_expired()
            && setting.sources.iter().all(|(path, ctime)| read_ctime(path) == *ctime)
        {
            return Ok(setting.expression.clone());
        }
        let setting = read_setting(pool, local_name.as_deref(), Deadline::after(READ_TIMEOUT))?;
        let expression = setting.expression.clone();
        settings.insert(local_name.clone(), setting);
        Ok(expression)
    }
}

fn read_ctime(path: &Path) -> Option<(i64, i64)> {
    path.metadata().ok().map(|metadata| (metadata.ctime(), metadata.ctime_nsec()))
}

fn read_setting(
    pool: &Pool,
    local_name: Option<&str>,
    deadline: Deadline,
) -> Result<Setting, SchedulerError> {
    let query = |argument: &str| {
        let mut command = pool.create_command("condor_config_val");
        command.args(["-subsystem", "STARTER"]);
        command.args(local_name.into_iter().flat_map(|name| ["-local-name", name]));
        command::run(command.arg(argument), deadline.remaining())
    };
    // The ctimes come first, so that an edit between the two queries is seen next time.
    let listing = String::from_utf8_lossy_owned(query("-config")?.stdout);
    let files =
        listing.lines().map(|line| Path::new(line.trim())).filter(|path| path.is_absolute());
    let mut paths: Vec<_> = files.flat_map(|file| file.ancestors().take(2)).collect();
    paths.sort();
    paths.dedup();
    let sources = paths.into_iter().map(|path| (path.into(), read_ctime(path))).collect();

    let output = query(SETTING)?;
    let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8_lossy_owned);
    let expression = match output.status.success() {
        true => stdout.trim().replace('\n', " "),
        false if [&stdout, &stderr].iter().any(|text| text.contains("Not defined")) => {
            String::new()
        }
        false => {
            return Err(SystemError::Command { program: "condor_config_val".into(), stderr }.into());
        }
    };
    Ok(Setting { expression, sources, expiry: Deadline::after(SETTING_LIFETIME) })
}

/// As the starter does: against the slot's ad, with the job's as the target. Both come from the
/// startd, since a job can rewrite the copies in its scratch directory.
fn evaluate_expression(
    pool: &Pool,
    expression: &str,
    slot: &str,
    deadline: Deadline,
) -> Result<bool, SchedulerError> {
    let mut query = pool.create_command("condor_who");
    query.args([
        "-address",
        &pool.read_startd_address(deadline.remaining())?,
        "-snapshot",
        "-long",
    ]);
    let snapshot = command::read_stdout(&mut query, deadline.remaining())?;
    let (slot_ad, job_ad) = find_ads(&snapshot, slot)
        .ok_or_else(|| SchedulerError::Other(format!("condor_startd shows no job in {slot}")))?;

    let slot_ad = format!("{slot_ad}\nNraoJobSshEnabled = {expression}");
    let (slot_file, job_file) =
        (convert_ad(pool, &slot_ad, deadline)?, convert_ad(pool, job_ad, deadline)?);
    let mut evaluate = pool.create_command("classad_eval");
    evaluate.args(["-file", &get_path(&slot_file), "-target-file", &get_path(&job_file), "-quiet"]);
    // An undefined value closes the job.
    evaluate.arg("ifThenElse(MY.NraoJobSshEnabled, true, false)");
    Ok(command::read_stdout(&mut evaluate, deadline.remaining())?.lines().last() == Some("true"))
}

/// From the syntax that condor_who prints to the one that classad_eval reads. They escape strings
/// differently, so HTCondor's own parser does it.
fn convert_ad(pool: &Pool, ad: &str, deadline: Deadline) -> Result<File, SchedulerError> {
    let write_file = |text: &str| {
        let mut file = command::create_memory_file()?;
        writeln!(file, "{text}").map(|()| file)
    };
    let (original, mut convert) = (write_file(ad)?, pool.create_command("condor_status"));
    convert.args(["-ads", &get_path(&original), "-long:new"]);
    let list = command::read_stdout(&mut convert, deadline.remaining())?;
    Ok(write_file(list.trim().trim_start_matches('{').trim_end_matches('}'))?)
}

fn get_path(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

/// A snapshot has each slot's `Machine` ad, followed by others that include its job's `Slot.Claim`.
/// The startd sets `MyType` on all of them.
fn find_ads<'a>(snapshot: &'a str, slot: &str) -> Option<(&'a str, &'a str)> {
    let has_line = |ad: &str, prefix: &str| ad.lines().any(|line| line.starts_with(prefix));
    let is_machine = |ad: &str| has_line(ad, "MyType = \"Machine\"");
    let mut ads = snapshot.split("\n\n").map(str::trim);
    let slot_ad = ads.find(|ad| is_machine(ad) && has_line(ad, &format!("Name = \"{slot}@")))?;
    let job_ad =
        ads.take_while(|ad| !is_machine(ad)).find(|ad| has_line(ad, "MyType = \"Slot.Claim\""))?;
    Some((slot_ad, job_ad))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn read_that_outlasts_a_login_is_cached_for_the_next_attempt() {
        let prefix = tempfile::tempdir().unwrap();
        let program = prefix.path().join("bin/condor_config_val");
        std::fs::create_dir(program.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink("/bin/echo", &program).unwrap();
        let (policy, pool) = (SshPolicy::default(), Pool::with_prefix(prefix.path()));
        let read = || policy.read_expression(&pool, &None, Deadline::after(Duration::ZERO));

        assert_eq!(read().unwrap(), "-subsystem STARTER ENABLE_SSH_TO_JOB");
        std::fs::remove_file(&program).unwrap();
        assert_eq!(read().unwrap(), "-subsystem STARTER ENABLE_SSH_TO_JOB");
    }

    #[test]
    fn job_ad_is_taken_from_its_own_slot_only() {
        let machine = |name| format!("MyType = \"Machine\"\nName = \"{name}@n\"");
        let claim = |id| format!("MyType = \"Slot.Claim\"\nName = \"slot1_1@n\"\nProcId = {id}");
        let state = "MyType = \"Slot.State\"".to_owned();
        let ads =
            [machine("slot1"), machine("slot1_10"), claim(1), machine("slot1_1"), state, claim(2)];
        let snapshot = ads.join("\n\n") + "\n\n";
        assert_eq!(find_ads(&snapshot, "slot1_1"), Some((&*ads[3], &*ads[5])));
        assert_eq!(find_ads(&snapshot, "slot1"), None);
    }
}
