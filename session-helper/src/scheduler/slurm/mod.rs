//! Slurm, through the sockets of slurmstepd: no libslurm, and no controller request at login.

mod completion;
mod config;
mod config_file;
mod environment;
mod gpu_allocation;
mod gres;
mod handle;
mod host;
mod hostlist;
mod job;
mod layout;
mod nodes;
mod placeholder;
mod run;
mod scontrol;
mod spool;
mod step;
mod stepd;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nrao_protocol::deadline::Deadline;
use nrao_protocol::finding::Finding;
use nrao_protocol::ids::SchedulerKind;
use nrao_protocol::message::Connection;
use parking_lot::{Mutex, MutexGuard};

use self::completion::SqueueWorker;
use self::config::SlurmConfig;
use self::handle::StepHandle;
use self::host::{Host, SystemHost};
use self::job::SlurmJob;
use self::nodes::ClusterNodes;
use self::run::{KeyParts, Run};
use self::spool::SpoolWatcher;
use self::step::StepSocket;
use self::stepd::Stepd;
use super::{
    JobHandle, KnownJob, Scan, Scheduler, SchedulerError, get_poll_interval, index_login_cgroups,
    lock_until,
};
use crate::config_store::ConfigStore;
use crate::model::{Job, JobUnavailable};
use crate::system::cgroup::Cgroup;
use crate::system::cgroup::memory::LoginMemory;
use crate::system::events::Events;
use crate::system::interfaces::Kernel;
use crate::system::timeout::TimedCall;

pub const JOB_VARIABLE: &str = "SLURM_JOB_ID";
/// How often to look for a spool directory while there is none. A slurmd that has just started
/// takes about as long to get its first job.
const SEARCH_INTERVAL: Duration = Duration::from_secs(2);

pub struct Slurm {
    host: Arc<dyn Host>,
    events: Arc<Events>,
    is_present: AtomicBool,
    is_restored: AtomicBool,
    /// Whether any scan has listed a spool directory.
    is_spool_listed: AtomicBool,
    config: Mutex<Arc<SlurmConfig>>,
    squeue: SqueueWorker,
    nodes: Arc<ClusterNodes>,
    connect_call: TimedCall,
    diagnose_call: TimedCall,
    gres_call: TimedCall,
    /// Only scans take this lock.
    spool: Mutex<SpoolWatcher>,
    /// By the prefix of the job's socket names, `NODE_ID`.
    jobs: Mutex<BTreeMap<String, SlurmJob>>,
}

impl Slurm {
    pub fn new(
        config: &Arc<ConfigStore>,
        kernel: &Arc<dyn Kernel>,
    ) -> Result<Self, SchedulerError> {
        Self::with_host(Arc::new(SystemHost::new(config, kernel)))
    }

    fn with_host(host: Arc<dyn Host>) -> Result<Self, SchedulerError> {
        let events = Arc::new(Events::new()?);
        Ok(Self {
            is_present: AtomicBool::new(false),
            is_restored: AtomicBool::new(false),
            is_spool_listed: AtomicBool::new(false),
            config: Mutex::default(),
            squeue: SqueueWorker::start(Arc::clone(&host), Arc::clone(&events))?,
            nodes: Arc::default(),
            connect_call: TimedCall::new("slurmstepd", 1),
            diagnose_call: TimedCall::new("slurm.conf", 1),
            gres_call: TimedCall::new("gres.conf", 1),
            spool: Mutex::new(SpoolWatcher::new(Arc::clone(&host), Arc::clone(&events))),
            jobs: Mutex::default(),
            host,
            events,
        })
    }

    fn get_config(&self) -> Arc<SlurmConfig> {
        Arc::clone(&self.config.lock())
    }

    fn restore_jobs(&self, known_jobs: &[KnownJob]) {
        let mut runs: Vec<_> = known_jobs.iter().map(|known| Run::restore(&known.job)).collect();
        // The record of an ended run lasts until its logins are gone. The latest run replaces it.
        runs.sort_by_key(|run| run.start_ticks);
        let jobs = runs.into_iter().map(|run| {
            let prefix = KeyParts::parse(&run.job.key).prefix.to_owned();
            (prefix.clone(), SlurmJob::new(prefix, Some(run)))
        });
        self.jobs.lock().extend(jobs);
    }

    /// A scan holds this lock during `start_queries`.
    fn lock_jobs(
        &self,
        deadline: Deadline,
    ) -> Result<MutexGuard<'_, BTreeMap<String, SlurmJob>>, SchedulerError> {
        lock_until(&self.jobs, deadline, "the Slurm jobs")
    }

    /// For each job, sends the identity query to the first socket from `poll_responses` that
    /// accepts a connection. The response makes `events` readable.
    fn start_queries(&self, jobs: &mut BTreeMap<String, SlurmJob>) -> Result<(), SchedulerError> {
        let sockets: Vec<_> =
            jobs.values_mut().map(|job| job.poll_responses(&*self.host)).collect();
        if sockets.iter().all(Vec::is_empty) {
            return Ok(());
        }
        let host = Arc::clone(&self.host);
        // connect(2) resolves the path, which may be on NFS.
        let queries: Vec<_> = self.connect_call.run(self.host.get_timeout(), move || {
            let connect = |socket: StepSocket| {
                Some((Stepd::connect_for_identity(&*host, &socket.path).ok()?, socket))
            };
            sockets.into_iter().map(|sockets| sockets.into_iter().find_map(connect)).collect()
        })?;
        for (job, query) in jobs.values_mut().zip(queries) {
            if query.as_ref().is_some_and(|(stepd, _)| self.events.add(stepd).is_ok()) {
                job.pending_query = query;
            }
        }
        Ok(())
    }
}

impl Scheduler for Slurm {
    fn get_kind(&self) -> SchedulerKind {
        SchedulerKind::Slurm
    }

    fn get_submit_command(&self) -> Option<&'static str> {
        self.is_present.load(Ordering::Relaxed).then_some("sbatch")
    }

    fn get_no_job_hint(&self) -> Option<&'static str> {
        (self.is_present.load(Ordering::Relaxed) && !self.get_config().has_extern_steps())
            .then_some(
                "A Slurm allocation counts only while it has a step on this node, \
                 unless an administrator sets PrologFlags=contain.",
            )
    }

    fn is_on_node(&self, job: &Job, node_name: &str) -> bool {
        KeyParts::parse(&job.key).node_name == node_name
    }

    fn find_source_job(&self, connection: Connection, timeout: Duration) -> Option<String> {
        let deadline = Deadline::after(timeout);
        // The request carries root's credential, so it is sent only to the cluster's nodes.
        let job_id = match self.nodes.has_client(connection, self.get_config(), timeout) {
            Ok(true) => scontrol::query_source_job(&*self.host, connection, deadline),
            Ok(false) => Ok(None),
            Err(error) => Err(error.into()),
        };
        let client = connection.client;
        job_id.unwrap_or_else(|error| {
            log::warn!("failed to find the job of the connection from {client}: {error}");
            None
        })
    }

    fn diagnose(&self) -> Vec<Finding> {
        let (host, previous) = (Arc::clone(&self.host), self.get_config());
        let read_config = move || SlurmConfig::read(&*host, &previous);
        let config = self.diagnose_call.run(self.host.get_timeout(), read_config);
        match config.unwrap_or_else(|error| Err(error.into())) {
            Ok(_) if !self.is_present.load(Ordering::Relaxed) => Vec::new(),
            Ok(config) => config.diagnose(&*self.host),
            Err(error) => vec![Finding::warning(
                "scheduler",
                format!("slurm.conf cannot be read: {error}"),
                "Fix the file, or remove it if this node does not run Slurm.",
            )],
        }
    }

    fn get_events(&self) -> &Events {
        &self.events
    }

    fn scan(&self, known_jobs: &[KnownJob]) -> Result<Scan, SchedulerError> {
        // Afterwards, a known job that is not in `jobs` has ended.
        if !self.is_restored.swap(true, Ordering::Relaxed) {
            self.restore_jobs(known_jobs);
        }
        // A crashed slurmstepd and a moved spool directory produce no event.
        let mut scan = Scan::new(get_poll_interval(self.jobs.lock().len()));
        let listing = self.spool.lock().list(!known_jobs.is_empty(), &mut scan);
        self.is_present.store(listing.has_directories, Ordering::Relaxed);
        if !listing.has_directories && scan.failure.is_none() {
            scan.rescan_within(SEARCH_INTERVAL);
        }
        if let Some(config) = listing.config {
            *self.config.lock() = config;
        }

        let mut jobs = self.jobs.lock();
        if let Some(mut sockets) = listing.sockets {
            self.is_spool_listed.fetch_or(listing.has_directories, Ordering::Relaxed);
            for prefix in sockets.keys() {
                jobs.entry(prefix.clone()).or_insert_with(|| SlurmJob::new(prefix.clone(), None));
            }
            for (prefix, job) in jobs.iter_mut() {
                job.set_sockets(sockets.remove(prefix).unwrap_or_default());
            }
        }
        self.start_queries(&mut jobs).unwrap_or_else(|error| scan.add_failure(error));
        // Otherwise squeue may query another cluster, to which a running job's id is invalid.
        let is_cluster_known =
            self.is_spool_listed.load(Ordering::Relaxed) || self.host.has_installation();
        let (squeue, logins) =
            (is_cluster_known.then_some(&self.squeue), index_login_cgroups(known_jobs));
        jobs.retain(|_, job| {
            job.report_run(squeue, &logins, listing.has_completion_event, &mut scan)
        });
        Ok(scan)
    }

    fn open(
        &self,
        job: &Job,
        deadline: Deadline,
    ) -> Result<Box<dyn JobHandle + '_>, JobUnavailable> {
        let (sockets, shared) = {
            let jobs = self.lock_jobs(deadline)?;
            let tracked = jobs.get(KeyParts::parse(&job.key).prefix);
            let tracked = tracked.ok_or(JobUnavailable::Ending)?;
            let is_spool_listed = self.is_spool_listed.load(Ordering::Relaxed);
            (tracked.list_login_sockets(job, is_spool_listed)?, Arc::clone(&tracked.shared))
        };
        let mut result = Err(JobUnavailable::Ending);
        for socket in sockets {
            result = StepHandle::open(self, job, socket, Arc::clone(&shared), deadline);
            // Any of an allocation's numbered steps that still runs is usable.
            if !matches!(result, Err(JobUnavailable::Ending)) {
                break;
            }
        }
        Ok(Box::new(result?))
    }

    fn find_login_memory(&self, target: &Cgroup) -> Option<LoginMemory> {
        let job = layout::find_job_above_logins(target)?;
        Some(LoginMemory { job, logins: target.clone(), is_oom_fatal: false })
    }

    fn has_later_run(&self, job: &Job) -> bool {
        let prefix = KeyParts::parse(&job.key).prefix;
        self.jobs.lock().get(prefix).is_some_and(|tracked| tracked.has_later_run(job))
    }

    fn remove_parent_cgroup(&self, removed: &Cgroup) {
        layout::remove_job_cgroup(&removed.parent());
    }
}
