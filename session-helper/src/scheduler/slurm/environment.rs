//! A Slurm job's variables, X11 display, private directories and namespaces.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nrao_protocol::deadline::Deadline;
use nrao_protocol::ids::Uid;
use nrao_protocol::message::{Namespace, NamespaceKind, SessionOptions, VISIBLE_GPU_VARIABLES};

use super::gpu_allocation::query_allocation;
use super::gres::NodeGpus;
use super::hostlist::has_host;
use super::layout::Layout;
use super::run::KeyParts;
use super::step::{Step, StepSocket};
use super::stepd::{self, Release, Stepd};
use super::{JOB_VARIABLE, Slurm};
use crate::model::Job;
use crate::scheduler::variables::VariableCache;
use crate::scheduler::{JobEnvironment, SchedulerError};
use crate::system::mounts;
use crate::system::process::{read_parent_pid, read_real_uid};

/// Every task has it, and no login.
const TASK_VARIABLE: &str = "SLURM_TASK_PID";
const JOINED_NAMESPACES: [(i32, NamespaceKind); 3] = [
    (libc::CLONE_NEWIPC, NamespaceKind::Ipc),
    (libc::CLONE_NEWPID, NamespaceKind::Pid),
    (libc::CLONE_NEWUSER, NamespaceKind::User),
];

/// The values that cannot change during a run. `None` has not been queried yet.
#[derive(Default)]
pub struct EnvironmentCache {
    x11: Option<Option<(i32, String)>>,
    has_no_namespace: bool,
    /// The namespace itself is not kept, as that would pin its mounts.
    private_directories: Option<Vec<PathBuf>>,
    variables: VariableCache,
    gpu_variables: Option<Vec<(String, String)>>,
}

pub struct EnvironmentReader<'a> {
    pub slurm: &'a Slurm,
    pub job: &'a Job,
    pub socket: &'a StepSocket,
    pub release: Release,
    pub layout: &'a Layout,
    pub cache: &'a mut EnvironmentCache,
    pub deadline: Deadline,
    pub environment: JobEnvironment,
}

impl EnvironmentReader<'_> {
    pub fn read(mut self, options: &SessionOptions) -> Result<JobEnvironment, SchedulerError> {
        let has_script_variables = self.add_script_variables();
        self.environment.variables.push((JOB_VARIABLE.into(), self.job.id.id.clone()));
        // X11 forwarding and the namespace plugins both need an extern step.
        if self.socket.step == Step::Extern && !options.disable_x11 {
            self.add_display()?;
        }
        if self.socket.step == Step::Extern && !options.disable_private_mounts {
            self.add_namespaces()?;
        }
        // Last, as it may wait for the controller for most of the remaining time.
        if !has_script_variables {
            self.add_gpu_variables();
        }
        Ok(self.environment)
    }

    /// Only the tasks of the batch and the interactive step have the whole job's values.
    fn add_script_variables(&mut self) -> bool {
        let Self { slurm, job, deadline, .. } = *self;
        let cgroups = self.layout.get_script_steps().into_iter().flat_map(|step| step.walk());
        let tasks = (cgroups.flat_map(|cgroup| cgroup.list_processes().unwrap_or_default()))
            .filter(|&pid| read_parent_pid(pid).and_then(read_real_uid) == Some(Uid::ROOT));
        let names = &slurm.host.get_node_config().pass_variables;
        let variables = self.cache.variables.read(tasks, job.owner, TASK_VARIABLE, names, deadline);
        variables.map(|variables| self.environment.variables.extend(variables)).is_some()
    }

    fn add_gpu_variables(&mut self) {
        if self.cache.gpu_variables.is_none() {
            match self.derive_gpu_variables() {
                Ok(variables) => self.cache.gpu_variables = Some(variables),
                Err(error) => self.report_unknown_gpus(&error),
            }
        }
        self.environment.variables.extend(self.cache.gpu_variables.iter().flatten().cloned());
    }

    /// The variables that Slurm would give a task that has all the job's GPUs on this node.
    fn derive_gpu_variables(&self) -> Result<Vec<(String, String)>, SchedulerError> {
        let (host, config) = (&*self.slurm.host, self.slurm.get_config());
        let KeyParts { node_name, id, .. } = KeyParts::parse(&self.job.key);
        let Some(path) = config.get_gres_path() else { return Ok(Vec::new()) };
        let (name, gpu_files) = (node_name.to_owned(), host.list_gpu_files());
        let may_be_dynamic = config.has_dynamic_nodes()
            && !config.get_hostlists().iter().any(|list| has_host(list, node_name));
        let read_gres = move || NodeGpus::read(&path, &name, &gpu_files, may_be_dynamic);
        let gpus = self.slurm.gres_call.run(self.deadline.halved().remaining(), read_gres)??;
        if gpus.devices.is_empty() {
            return Ok(Vec::new());
        }
        let deadline = Deadline::after(self.deadline.remaining().mul_f32(0.9));
        let query = || query_allocation(host, &config, id, node_name, deadline);
        if !config.is_constrained("ConstrainDevices") {
            return gpus.format_node_variables(&query()?);
        }
        if gpus.is_detected && !gpus.has_mps {
            return Ok(Vec::new());
        }
        // The device cgroup shows the GPUs, but only the controller knows the share under MPS.
        let count =
            gpus.count_allowed(&host.probe_denied_devices(&self.layout.list_job_cgroups())?);
        let mps_percent = if gpus.has_mps && count > 0 { query()?.mps_percent } else { None };
        Ok(gpus.format_variables(0..count, mps_percent))
    }

    /// Without `ConstrainDevices`, only the variables keep a login off other jobs' GPUs.
    fn report_unknown_gpus(&mut self, error: &SchedulerError) {
        log::warn!("failed to find the GPUs of {}: {error}", self.job.id);
        if !self.slurm.get_config().is_constrained("ConstrainDevices") {
            let note = "Slurm did not say which GPUs are the job's, so this login sees none.";
            self.environment.notes.push(note.into());
            let variables = VISIBLE_GPU_VARIABLES.map(|name| (name.into(), String::new()));
            self.environment.variables.extend(variables);
        }
    }

    fn add_display(&mut self) -> Result<(), SchedulerError> {
        if self.cache.x11.is_none() {
            self.cache.x11 = Some(self.query_stepd("X11 display", Stepd::query_x11)?);
        }
        if let Some(Some((display, authority))) = &self.cache.x11 {
            self.environment.variables.push(("DISPLAY".into(), format!("localhost:{display}.0")));
            if !authority.is_empty() {
                self.environment.variables.push(("XAUTHORITY".into(), authority.clone()));
            }
        }
        Ok(())
    }

    fn add_namespaces(&mut self) -> Result<(), SchedulerError> {
        if self.cache.has_no_namespace {
            return Ok(());
        }
        let mut namespaces: BTreeMap<_, _> = self.query_namespaces()?.into_iter().collect();
        let Some(mount_namespace) = namespaces.remove(&libc::CLONE_NEWNS) else {
            self.cache.has_no_namespace = true;
            return Ok(());
        };
        self.add_private_mounts(&mount_namespace)?;
        // With the node's `/proc`, the pids that a login reads would not be those that it can signal.
        if namespaces.contains_key(&libc::CLONE_NEWPID) {
            let proc_mount = mounts::copy_private(&mount_namespace, &["/proc"])?.pop();
            if proc_mount.as_ref().is_none_or(|mount| mount.tree.is_none()) {
                namespaces.remove(&libc::CLONE_NEWPID);
            } else {
                // systemctl rejects the user manager's own socket if it cannot see the peer's pid.
                self.environment.variables.push(("SYSTEMCTL_FORCE_BUS".into(), "1".into()));
            }
            proc_mount.into_iter().for_each(|mount| self.environment.add_mount(mount));
        }
        for (flag, kind) in JOINED_NAMESPACES {
            if let descriptor @ Some(_) = namespaces.remove(&flag) {
                self.environment.namespaces.push(Namespace { kind, descriptor });
            }
        }
        Ok(())
    }

    fn add_private_mounts(&mut self, namespace: &OwnedFd) -> Result<(), SchedulerError> {
        let directories = match self.cache.private_directories.take() {
            Some(directories) => directories,
            None => mounts::list_added_mounts(namespace)?,
        };
        let directories = self.cache.private_directories.insert(directories);
        for mut mount in mounts::copy_private(namespace, directories)? {
            let is_used_by_root = ["/tmp", "/var/tmp"].map(Path::new).contains(&&*mount.path);
            if is_used_by_root && !mounts::secure_like_tmp(&mount, None, self.job.owner)? {
                mount.tree = None;
            }
            self.environment.add_mount(mount);
        }
        Ok(())
    }

    fn query_namespaces(&self) -> Result<Vec<(i32, OwnedFd)>, SchedulerError> {
        let release = self.release;
        self.query_stepd("private directories", |stepd, deadline| {
            match stepd.query_namespaces(release, deadline) {
                // Before 20.11.5 there are no namespaces, and the request closes the connection.
                Err(error) if release == Release::V20_11 && stepd::is_disconnected(&error) => {
                    Ok(Vec::new())
                }
                result => result,
            }
        })
    }

    /// Uses a separate connection, so that a response in an unknown format corrupts no other. An
    /// unknown release may have changed these requests, so a failure there is only logged.
    fn query_stepd<T: Default>(
        &self,
        subject: &str,
        request: impl FnOnce(&mut Stepd, Deadline) -> io::Result<T>,
    ) -> Result<T, SchedulerError> {
        let deadline = self.deadline.halved();
        let mut stepd = Stepd::connect(&*self.slurm.host, &self.socket.path, deadline)?;
        stepd.read_identity(deadline)?;
        request(&mut stepd, deadline).or_else(|error| {
            let job = &self.job.id;
            let message =
                format!("failed to query the {subject} of {job} from slurmstepd: {error}");
            if self.release <= Release::NEWEST_KNOWN {
                return Err(SchedulerError::Other(message));
            }
            log::warn!("{message}");
            Ok(T::default())
        })
    }
}
