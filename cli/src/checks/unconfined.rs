//! Checks for what runs, or could be started, outside any job.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;

use nix::unistd::{Gid, Group};
use nrao_protocol::finding::Finding;
use nrao_protocol::ids::Uid;
use nrao_protocol::job_cgroup;

use crate::backend;
use crate::pam_stack::evaluate::{Decision, Evaluator};
use crate::pam_stack::expand::{PamFiles, Stack};
use crate::pam_stack::subject::Subject;
use crate::system::Host;
use crate::system::accounts::{find_user_by_name, find_user_by_uid};
use crate::system::command::is_unit_active;
use crate::system::process::{Process, list_processes};

/// Network login services, each with the unit that is active when it is on, if it has one.
const LOGIN_SERVICES: [(&str, Option<&str>); 9] = [
    ("cockpit", Some("cockpit.socket")),
    ("xrdp-sesman", Some("xrdp-sesman.service")),
    ("dcv", Some("dcvserver.service")),
    ("nx", Some("nxserver.service")),
    ("rsh", None),
    ("rlogin", None),
    ("rexec", None),
    ("mrsh", None),
    ("mrlogin", None),
];
/// Root daemons that start processes for whoever can connect.
const DAEMON_SOCKETS: [&str; 6] = [
    "/run/docker.sock",
    "/run/containerd/containerd.sock",
    "/run/podman/podman.sock",
    "/var/lib/incus/unix.socket",
    "/var/lib/lxd/unix.socket",
    "/var/snap/lxd/common/lxd/unix.socket",
];
const MAX_SHOWN_PIDS: usize = 5;

pub fn check_login_services(files: &PamFiles, evaluator: &Evaluator) -> Vec<Finding> {
    let admits_without_job = |&(service, unit): &(&str, Option<&str>)| {
        let decision = files
            .expand(service)
            .and_then(|stack| evaluator.evaluate(&stack, &Subject::unlisted()));
        decision.is_ok_and(|decision| !matches!(decision, Decision::Refused(_)))
            && unit.is_none_or(is_unit_active)
    };
    let report = |(service, _)| {
        let problem = format!("users without a job can log in through {service}");
        let fix = format!(
            "Turn it off, restrict it to admins, or give it the module's lines with service={service}."
        );
        Finding::warning("login-service", problem, fix)
            .with_location(files.resolve(service).display())
    };
    LOGIN_SERVICES.into_iter().filter(admits_without_job).map(report).collect()
}

pub fn check_daemon_sockets(host: &Host, evaluator: &Evaluator) -> Vec<Finding> {
    let check_socket = |path: &str| {
        let socket = host.resolve(path).metadata().ok()?;
        let group = Group::from_gid(Gid::from_raw(socket.gid())).ok().flatten();
        let members =
            group.filter(|_| socket.mode() & 0o020 != 0).map_or_default(|group| group.mem);
        let mut users = members.iter().filter_map(|name| find_user_by_name(name));
        let clients = match socket.mode() & 0o002 {
            0 => format!("{:?}", users.find(|user| evaluator.requires_job(user))?.name),
            _ => "every user".into(),
        };
        let problem = format!("{clients} can have this daemon start processes outside any job");
        let fix = "Restrict the socket to admins.";
        Some(Finding::warning("daemon-socket", problem, fix).with_location(path))
    };
    DAEMON_SOCKETS.into_iter().filter_map(check_socket).collect()
}

/// `stack` is sshd's, and `owner_uids` have jobs on this node.
pub fn check_processes(
    host: &Host,
    stack: &Stack,
    evaluator: &Evaluator,
    owner_uids: &BTreeSet<Uid>,
) -> Vec<Finding> {
    let processes = list_processes(host);
    let mut pids_by_uid: BTreeMap<Uid, Vec<String>> = BTreeMap::new();
    for (pid, process) in &processes {
        if process.uid.0 >= evaluator.uid_min
            && !owner_uids.contains(&process.uid)
            && !process.is_zombie
            // A process that another user's job has started with su is in that job.
            && job_cgroup::is_confined(&pid.to_string()).is_ok_and(|is_confined| !is_confined)
            && !has_job_ancestor(process, &processes)
        {
            pids_by_uid.entry(process.uid).or_default().push(pid.to_string());
        }
    }
    let report = |(uid, pids): (Uid, Vec<String>)| {
        let user = find_user_by_uid(uid).filter(|user| evaluator.requires_job(user))?;
        let decision = evaluator.evaluate(stack, &Subject::from_user(&user)).ok()?;
        let problem = format!(
            "{:?} has no job here, and {} processes, such as {}",
            user.name,
            pids.len(),
            pids[..pids.len().min(MAX_SHOWN_PIDS)].join(" ")
        );
        let fix = "End them, or add the user to exempt_users. `ps -o cgroup,args PID` shows where one came from.";
        matches!(decision, Decision::Refused(_))
            .then(|| Finding::warning("process-without-job", problem, fix))
    };
    pids_by_uid.into_iter().filter_map(report).collect()
}

/// Such a process is in a job even without a job cgroup, and even if the helper does not list the
/// job: a `condor_ssh_to_job` session outlives the job's command.
fn has_job_ancestor(process: &Process, processes: &BTreeMap<u32, Process>) -> bool {
    let ancestors = std::iter::successors(Some(process), |child| processes.get(&child.parent_pid));
    // A pid that is reused during the scan can form a cycle.
    ancestors.take(processes.len()).any(backend::is_job_supervisor)
}
