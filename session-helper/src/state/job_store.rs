//! One record per job in `/run/nrao-job/jobs`, so that a restarted helper can finish the clean-up.

use std::collections::BTreeMap;
use std::path::PathBuf;

use nrao_protocol::ids::{SchedulerKind, Uid};
use serde::{Deserialize, Serialize};

use super::StateError;
use crate::model::{Job, JobFlags, JobKey};
use crate::system::cgroup::PinnedCgroup;
use crate::system::files::write_atomically;

/// Increment it, and convert older files in `parse_record`, when a field changes.
const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    format: u32,
    pub job: Job,
    /// The cgroups that processes were attached to. Empty until the first login.
    pub logins: Vec<LoginCgroup>,
    /// The job is missing from its scheduler's latest scan.
    #[serde(skip)]
    pub has_ended: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoginCgroup {
    #[serde(rename = "cgroup")]
    pub pinned: PinnedCgroup,
    /// The helper created it, and must remove it.
    #[serde(rename = "own")]
    pub is_own: bool,
}

/// Which new jobs get a record. Only those are managed.
#[derive(Clone, Copy, PartialEq)]
pub enum NewJobs {
    All,
    /// After `nrao-job disable`. A user's keep-alive unit must last through all their jobs.
    OfKnownOwners,
    /// After the package's removal: a new job would need the helper's program file.
    None,
}

pub struct JobStore {
    directory: PathBuf,
    records: BTreeMap<JobKey, JobRecord>,
}

impl JobStore {
    pub fn open(directory: PathBuf) -> Result<Self, StateError> {
        fs_err::create_dir_all(&directory)?;
        let mut records = BTreeMap::new();
        for entry in fs_err::read_dir(&directory)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "json") {
                match parse_record(&fs_err::read(&path)?) {
                    Ok(record) => drop(records.insert(record.job.key.clone(), record)),
                    Err(error) => log::error!("ignoring {}: {error}", path.display()),
                }
            }
        }
        Ok(Self { directory, records })
    }

    pub fn list_records(&self) -> impl Iterator<Item = &JobRecord> {
        self.records.values()
    }

    /// `jobs` are all that the scheduler has. Returns whether a job has started or ended.
    pub fn update(&mut self, scheduler: SchedulerKind, jobs: Vec<Job>, new_jobs: NewJobs) -> bool {
        let mut scanned: BTreeMap<_, _> = jobs.into_iter().map(|j| (j.key.clone(), j)).collect();
        let (mut has_changed, mut unsaved_keys) = (false, Vec::new());
        for (key, record) in
            self.records.iter_mut().filter(|(_, r)| r.job.id.scheduler == scheduler)
        {
            // A key that has passed to another owner is ignored until the old job is cleaned up.
            let job = scanned.remove(key).filter(|job| job.owner == record.job.owner);
            has_changed |= std::mem::replace(&mut record.has_ended, job.is_none()) != job.is_none();
            // HTCondor's id arrives later than the job.
            if let Some(job) = job.filter(|job| job.id != record.job.id) {
                record.job.id = job.id;
                unsaved_keys.push(key.clone());
            }
        }
        scanned.retain(|_, job| match new_jobs {
            NewJobs::All => true,
            NewJobs::OfKnownOwners => self.list_records().any(|r| r.job.owner == job.owner),
            NewJobs::None => false,
        });
        for (key, job) in scanned {
            self.records.insert(key.clone(), JobRecord::new(job));
            unsaved_keys.push(key);
            has_changed = true;
        }
        for record in unsaved_keys.iter().filter_map(|key| self.records.get(key)) {
            if let Err(error) = self.write_record(record) {
                log::error!("failed to save the record of {}: {error}", record.job.id);
            }
        }
        has_changed
    }

    /// Returns those of `logins` that are new.
    pub fn add_logins(
        &mut self,
        job: &Job,
        logins: &[LoginCgroup],
    ) -> Result<Vec<LoginCgroup>, StateError> {
        // If the record has just been removed, the next scan ends the job again.
        let mut record = self.records.get(&job.key).cloned().unwrap_or(JobRecord::new(job.clone()));
        let added: Vec<_> = logins.iter().filter(|l| !record.logins.contains(l)).cloned().collect();
        if added.is_empty() {
            return Ok(added);
        }
        // A requeued job can get its previous run's cgroup, which the clean-up is about to kill.
        let is_shared = |login: &LoginCgroup| login.is_own && added.contains(login);
        if let Some(other) = self.list_records().find(|other| other.logins.iter().any(is_shared)) {
            return Err(StateError::CgroupInUse(other.job.id.clone()));
        }
        record.logins.extend(added.iter().cloned());
        self.replace_record(record).map(|()| added)
    }

    pub fn update_flags(
        &mut self,
        owner: Uid,
        update: impl Fn(&JobKey, &mut JobFlags),
    ) -> Result<(), StateError> {
        let mut changed = Vec::new();
        for record in self.list_records().filter(|record| record.job.owner == owner) {
            let mut flags = record.job.flags;
            update(&record.job.key, &mut flags);
            if flags != record.job.flags {
                changed.push_mut(record.clone()).job.flags = flags;
            }
        }
        changed.into_iter().try_for_each(|record| self.replace_record(record))
    }

    /// Does nothing if the record has changed since it was read, as it may have a new login.
    pub fn remove(&mut self, record: &JobRecord) {
        if self.records.get(&record.job.key) == Some(record) {
            self.records.remove(&record.job.key);
            if let Err(error) = fs_err::remove_file(self.get_path(&record.job)) {
                log::error!("failed to remove the record of {}: {error}", record.job.id);
            }
        }
    }

    fn replace_record(&mut self, record: JobRecord) -> Result<(), StateError> {
        self.write_record(&record)?;
        self.records.insert(record.job.key.clone(), record);
        Ok(())
    }

    fn write_record(&self, record: &JobRecord) -> Result<(), StateError> {
        Ok(write_atomically(&self.get_path(&record.job), &serde_json::to_vec(record)?)?)
    }

    fn get_path(&self, job: &Job) -> PathBuf {
        self.directory.join(format!("{}-{}.json", job.id.scheduler, job.key.0))
    }
}

impl JobRecord {
    fn new(job: Job) -> Self {
        Self { format: FORMAT, job, logins: Vec::new(), has_ended: false }
    }
}

pub fn parse_record(json: &[u8]) -> Result<JobRecord, StateError> {
    match serde_json::from_slice(json)? {
        record @ JobRecord { format: FORMAT, .. } => Ok(record),
        JobRecord { format, .. } => Err(StateError::UnknownFormat(format)),
    }
}
