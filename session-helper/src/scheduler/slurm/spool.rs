//! Watches slurmd's spool directories and lists the step sockets in them.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, WatchDescriptor};
use nrao_protocol::deadline::Deadline;

use super::config::SlurmConfig;
use super::host::Host;
use super::step::{StepSocket, parse_socket_name};
use crate::scheduler::{Scan, SchedulerError, get_poll_interval};
use crate::system::events::Events;
use crate::system::files::ignore_not_found;
use crate::system::timeout::TimedCall;

const PROCESS_SCAN_INTERVAL: Duration = Duration::from_secs(30);

type Watches = BTreeMap<PathBuf, WatchDescriptor>;
/// By `NODE_ID`, each job's in the order that a login prefers.
type SocketsByJob = BTreeMap<String, Vec<StepSocket>>;

pub struct SpoolWatcher {
    host: Arc<dyn Host>,
    events: Arc<Events>,
    /// A directory stays when the configuration stops naming it, since its jobs keep running.
    watches: Watches,
    config_call: TimedCall,
    list_call: TimedCall,
    config: Arc<SlurmConfig>,
    pub(super) next_config_read: Deadline,
    /// The result of `Host::has_slurm_process`, and its expiry.
    process_scan: Option<(bool, Deadline)>,
    /// No event has arrived since the last listing, and no directory was added.
    is_listed: bool,
}

#[derive(Default)]
pub struct Listing {
    /// `None` if they are unchanged or could not be listed.
    pub sockets: Option<SocketsByJob>,
    /// Some job on the node may have ended.
    pub has_completion_event: bool,
    pub has_directories: bool,
    /// Set if the configuration was read again.
    pub config: Option<Arc<SlurmConfig>>,
}

impl SpoolWatcher {
    pub fn new(host: Arc<dyn Host>, events: Arc<Events>) -> Self {
        Self {
            host,
            events,
            watches: Watches::new(),
            config_call: TimedCall::new("slurm.conf", 1),
            list_call: TimedCall::new("SlurmdSpoolDir", 1),
            config: Arc::default(),
            next_config_read: Deadline::after(Duration::ZERO),
            process_scan: None,
            is_listed: false,
        }
    }

    /// Reports its failures in `scan`.
    pub fn list(&mut self, has_known_jobs: bool, scan: &mut Scan) -> Listing {
        let mut listing = Listing::default();
        let changes = self.events.take();
        self.is_listed &= changes.as_ref().is_ok_and(Vec::is_empty);
        for change in changes.map_err(|error| scan.add_failure(error)).unwrap_or_default() {
            // slurmd saves this file when the controller ends a job, even one that has no step.
            listing.has_completion_event |= change.name.is_some_and(|name| name == "cred_state");
            if change.mask.contains(AddWatchFlags::IN_IGNORED) {
                self.watches.retain(|_, watch| *watch != change.wd);
            }
        }
        if self.watches.is_empty() || self.next_config_read.is_expired() {
            let result = self.read_config();
            self.next_config_read = Deadline::after(get_poll_interval(0));
            match result {
                Ok(config) => listing.config = Some(config),
                Err(error) if self.watches.is_empty() => {
                    // Otherwise the file is a stale one on a node without Slurm.
                    if has_known_jobs || self.is_slurm_running() {
                        scan.add_failure(error);
                    }
                    return listing;
                }
                // A file that is being rewritten, or is on a hung mount, does not hide the jobs in
                // known directories.
                Err(error) => log::debug!("keeping the last slurm.conf: {error}"),
            }
        }
        listing.has_directories = !self.watches.is_empty();
        if !self.is_listed {
            listing.sockets = self.list_sockets().map_err(|error| scan.add_failure(error)).ok();
            self.is_listed = listing.sockets.is_some();
        }
        listing
    }

    fn list_sockets(&self) -> Result<SocketsByJob, SchedulerError> {
        let directories: Vec<_> = self.watches.keys().cloned().collect();
        Ok(self.list_call.run(self.host.get_timeout(), move || read_sockets(&directories))??)
    }

    fn is_slurm_running(&mut self) -> bool {
        self.process_scan.take_if(|(_, expiry)| expiry.is_expired());
        let scan_processes =
            || (self.host.has_slurm_process(), Deadline::after(PROCESS_SCAN_INTERVAL));
        self.host.find_slurmd().is_some() || self.process_scan.get_or_insert_with(scan_processes).0
    }

    /// Also watches the directories that it names.
    fn read_config(&mut self) -> Result<Arc<SlurmConfig>, SchedulerError> {
        let (host, events) = (Arc::clone(&self.host), Arc::clone(&self.events));
        let previous = Arc::clone(&self.config);
        let (watches, config) = self.config_call.run(self.host.get_timeout(), move || {
            let config = SlurmConfig::read(&*host, &previous)?;
            add_watches(&config.spool_directories, &events).map(|watches| (watches, config))
        })??;
        for (directory, watch) in watches {
            self.is_listed &= self.watches.insert(directory, watch) == Some(watch);
        }
        self.config = Arc::new(config);
        Ok(Arc::clone(&self.config))
    }
}

fn add_watches(directories: &[PathBuf], events: &Events) -> Result<Watches, SchedulerError> {
    let changes = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE | AddWatchFlags::IN_MOVE;
    let mut watches = Watches::new();
    for directory in directories {
        let Some(path) = ignore_not_found(fs_err::canonicalize(directory))? else { continue };
        match events.inotify.add_watch(&path, changes | AddWatchFlags::IN_ONLYDIR) {
            Ok(watch) => watches.extend([(path, watch)]),
            Err(Errno::ENOENT | Errno::ENOTDIR) => {}
            Err(errno) => return Err(SchedulerError::from_watch(&path, errno)),
        }
    }
    Ok(watches)
}

fn read_sockets(directories: &[PathBuf]) -> io::Result<SocketsByJob> {
    let mut by_job = SocketsByJob::new();
    for directory in directories {
        for entry in ignore_not_found(fs_err::read_dir(directory))?.into_iter().flatten() {
            let entry = entry?;
            if let Some((prefix, step)) = entry.file_name().to_str().and_then(parse_socket_name)
                && let Some(metadata) = ignore_not_found(entry.metadata())?
                && metadata.file_type().is_socket()
            {
                let socket =
                    StepSocket { step, path: entry.path(), modified: metadata.modified()? };
                by_job.entry(prefix.to_owned()).or_default().push(socket);
            }
        }
    }
    by_job.values_mut().for_each(|sockets| sockets.sort());
    Ok(by_job)
}
