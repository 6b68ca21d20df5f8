//! Scans of a temporary spool directory, with a fake slurmstepd and a stand-in for squeue.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicUsize;
use std::thread;
use std::time::SystemTime;

use nix::unistd::Pid;
use nrao_config::node::NodeConfig;
use nrao_protocol::finding::Severity;
use nrao_protocol::ids::{JobId, Uid};
use nrao_protocol::stream::TimedStream;

use super::step::Step;
use super::stepd::{Identity, Release, StepState};
use super::*;
use crate::model::{DeviceSet, JobKey};
use crate::system::process::read_start_ticks;

const EXTERN: u32 = 0xffff_fffc;
const BATCH: u32 = 0xffff_fffb;
const TEST_TIMEOUT: Duration = Duration::from_secs(60);

pub fn get_recorded_value(label: &str) -> &'static str {
    let mut lines = include_str!("../../../fixtures/slurm-26.05.txt").lines();
    lines.find_map(|line| line.strip_prefix(label)?.strip_prefix(": ")).unwrap()
}

/// Its directory is the spool directory, and has slurm.conf and squeue's output.
struct FakeHost {
    directory: tempfile::TempDir,
    timeout: Duration,
    slurmd: Mutex<Option<Pid>>,
    process_scan_count: AtomicUsize,
    /// By socket, a process that stands for the slurmstepd. It exits when it is dropped.
    stepds: Mutex<BTreeMap<PathBuf, Child>>,
}

impl Host for FakeHost {
    fn get_node_config(&self) -> Arc<NodeConfig> {
        Arc::default()
    }

    fn get_timeout(&self) -> Duration {
        self.timeout
    }

    fn list_gpu_files(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    fn probe_denied_devices(&self, _: &[Cgroup]) -> crate::system::Result<DeviceSet> {
        Ok(DeviceSet::new())
    }

    fn find_slurmd(&self) -> Option<Pid> {
        *self.slurmd.lock()
    }

    fn has_slurm_process(&self) -> bool {
        self.process_scan_count.fetch_add(1, Ordering::Relaxed);
        false
    }

    fn has_stepd(&self, _: &[u64]) -> bool {
        false
    }

    fn has_installation(&self) -> bool {
        self.find_slurmd().is_some()
    }

    fn list_config_files(&self) -> io::Result<Vec<PathBuf>> {
        Ok(vec![self.get_path("slurm.conf")])
    }

    fn create_command(&self, name: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", "cat \"$0\""]).arg(self.get_path(name));
        command
    }

    fn connect(&self, socket: &Path, deadline: Deadline) -> io::Result<(TimedStream, Pid)> {
        let pid = self.stepds.lock().get(socket).ok_or(io::ErrorKind::ConnectionRefused)?.id();
        Ok((TimedStream::new(UnixStream::connect(socket)?, deadline), Pid::from_raw(pid as i32)))
    }
}

impl FakeHost {
    fn new(timeout: Duration) -> Arc<Self> {
        let (slurmd, process_scan_count, stepds) = Default::default();
        let directory = tempfile::tempdir().unwrap();
        let host = Self { directory, timeout, slurmd, process_scan_count, stepds };
        host.write("slurm.conf", &format!("SlurmdSpoolDir={}", host.get_path("").display()));
        host.write("squeue", "12 RUNNING");
        Arc::new(host)
    }

    fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.get_path("new"), text).unwrap();
        fs::rename(self.get_path("new"), self.get_path(name)).unwrap();
    }

    /// A read of slurm.conf blocks until the result is dropped.
    fn block_config(&self) -> File {
        let path = self.get_path("slurm.conf");
        fs::remove_file(&path).unwrap();
        nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
        File::options().read(true).write(true).open(path).unwrap()
    }

    fn start_helper(self: &Arc<Self>) -> Slurm {
        Slurm::with_host(Arc::clone(self) as _).unwrap()
    }

    /// Replaces a running step with the same id. Returns the socket's path.
    fn start_step(&self, step_id: u32, owner: u32) -> PathBuf {
        let spawn = || {
            let child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
            (read_start_ticks(Pid::from_raw(child.id() as i32)).unwrap(), child)
        };
        // No two steps start in the same clock tick.
        let (first_tick, mut child) = spawn();
        let mut tick = first_tick;
        while tick == first_tick {
            child.wait().unwrap();
            (tick, child) = spawn();
        }
        let path = self.stop_step(step_id);
        self.stepds.lock().insert(path.clone(), child);
        let listener = UnixListener::bind(&path).unwrap();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                // The handshake, and the response to one more state request.
                let _ = stream.write_all(&[45 << 8, owner, 2, 2].map(u32::to_ne_bytes).concat());
                let _ = io::copy(&mut stream, &mut io::sink());
            }
        });
        path
    }

    fn stop_step(&self, step_id: u32) -> PathBuf {
        let path = self.get_path(&format!("node_12.{step_id}"));
        if let Some(mut child) = self.stepds.lock().remove(&path) {
            fs::remove_file(&path).unwrap();
            child.wait().unwrap();
        }
        path
    }
}

fn scan_once(slurm: &Slurm, known_jobs: &[Job]) -> Scan {
    let login_cgroups = vec![Cgroup { hierarchy: "memory".into(), path: "/nonexistent".into() }];
    let to_known = |job: &Job| KnownJob { job: job.clone(), login_cgroups: login_cgroups.clone() };
    slurm.scan(&known_jobs.iter().map(to_known).collect::<Vec<_>>()).unwrap()
}

fn scan_until(slurm: &Slurm, known_jobs: &[Job], is_expected: impl Fn(&Scan) -> bool) -> Scan {
    let deadline = Deadline::after(TEST_TIMEOUT);
    loop {
        let scan = scan_once(slurm, known_jobs);
        if is_expected(&scan) {
            return scan;
        }
        assert!(!deadline.is_expired(), "{:?} {:?}", scan.jobs, scan.failure);
        slurm.get_events().wait(Duration::from_millis(20));
    }
}

/// Scans until every slurmstepd that was queried has responded.
fn list_jobs(slurm: &Slurm, known_jobs: &[Job]) -> Vec<Job> {
    scan_until(slurm, known_jobs, |_| {
        !slurm.jobs.lock().values().any(|job| job.pending_query.is_some())
    })
    .jobs
}

/// A fake slurmstepd has no job cgroup, so `no-place` is the result of a check that has passed.
fn get_open_reason(slurm: &Slurm, job: &Job) -> String {
    slurm.open(job, Deadline::after(TEST_TIMEOUT)).err().unwrap().get_reason().to_string()
}

fn create_format_1_job() -> Job {
    let started = SystemTime::UNIX_EPOCH;
    Job::new(JobId::new(SchedulerKind::Slurm, "12"), JobKey("node_12".into()), Uid(1000), started)
}

#[test]
fn requeue_between_two_scans_changes_the_key() {
    for (step_ids, is_restarted) in
        [(&[EXTERN, BATCH][..], false), (&[BATCH], false), (&[BATCH], true)]
    {
        let host = FakeHost::new(TEST_TIMEOUT);
        let start_run = || step_ids.iter().for_each(|&id| drop(host.start_step(id, 1000)));
        let mut slurm = host.start_helper();
        start_run();
        let first = list_jobs(&slurm, &[]);
        assert_eq!(get_open_reason(&slurm, &first[0]), "no-place");

        start_run();
        if is_restarted {
            slurm = host.start_helper();
            assert_eq!(scan_once(&slurm, &first).jobs, first);
        }
        assert_eq!(get_open_reason(&slurm, &first[0]), "ending");
        let second = list_jobs(&slurm, &first);
        assert_eq!((second.len(), &second[0].id), (1, &first[0].id));
        assert_ne!(second[0].key, first[0].key);
        assert_eq!(get_open_reason(&slurm, &first[0]), "ending");
        assert_eq!(get_open_reason(&slurm, &second[0]), "no-place");
        assert!(slurm.has_later_run(&first[0]) && !slurm.has_later_run(&second[0]));

        let both = [second[0].clone(), first[0].clone()];
        assert_eq!(list_jobs(&slurm, &both), second);
        assert_eq!(list_jobs(&host.start_helper(), &both), second);
    }
}

#[test]
fn recorded_later_run_counts_while_its_stepd_is_unreachable() {
    let host = FakeHost::new(TEST_TIMEOUT);
    let runs = ["node_12-b1", "node_12-b2"]
        .map(|key| Job { key: JobKey(key.into()), ..create_format_1_job() });
    host.write("slurm.conf", "include missing.conf");
    let slurm = host.start_helper();
    assert_eq!(scan_once(&slurm, &runs).jobs, runs[1..]);
    assert!(slurm.has_later_run(&runs[0]) && !slurm.has_later_run(&runs[1]));
}

#[test]
fn running_job_keeps_its_key() {
    for step_ids in [[EXTERN, BATCH, 0], [BATCH, EXTERN, 0], [0, BATCH, EXTERN], [0, 1, 0]] {
        let host = FakeHost::new(TEST_TIMEOUT);
        let slurm = host.start_helper();
        host.start_step(step_ids[0], 1000);
        let jobs = list_jobs(&slurm, &[]);
        assert_eq!(jobs.len(), 1);
        for step_id in &step_ids[1..] {
            // Without an extern or a batch step, this is a gap between two steps.
            [0, 1].into_iter().for_each(|id| drop(host.stop_step(id)));
            assert_eq!(list_jobs(&slurm, &jobs), jobs);
            set_modified_to_epoch(&host.start_step(*step_id, 1000));
            assert_eq!(list_jobs(&slurm, &jobs), jobs);
            assert_eq!(list_jobs(&host.start_helper(), &jobs), jobs);
        }
        host.stepds.lock().keys().for_each(|path| set_modified_to_epoch(path));
        host.write("cred_state", "");
        assert_eq!(list_jobs(&slurm, &jobs), jobs);
        assert_eq!(get_open_reason(&slurm, &jobs[0]), "no-place");
    }
}

fn set_modified_to_epoch(path: &Path) {
    let epoch = nix::sys::time::TimeVal::new(0, 0);
    nix::sys::stat::utimes(path, &epoch, &epoch).unwrap();
}

#[test]
fn format_1_key_adopts_the_first_stepd() {
    let host = FakeHost::new(TEST_TIMEOUT);
    host.start_step(BATCH, 1000);
    let (jobs, slurm) = ([create_format_1_job()], host.start_helper());
    assert_eq!(list_jobs(&slurm, &jobs), jobs);
    host.start_step(BATCH, 1000);
    assert!(list_jobs(&slurm, &jobs)[0].key.0.starts_with("node_12-b"));
}

#[test]
fn step_that_outlasts_the_batch_step_is_not_a_new_run() {
    let (host, late) = (FakeHost::new(TEST_TIMEOUT), u64::from(u32::MAX));
    let create_socket =
        |step| StepSocket { step, path: "s".into(), modified: SystemTime::UNIX_EPOCH };
    let [batch, peer, later] =
        [Step::Batch, Step::Numbered(0), Step::Numbered(1)].map(create_socket);
    let job = Job { key: JobKey("node_12-b1".into()), ..create_format_1_job() };
    let mut tracked = SlurmJob::new("node_12".into(), Some(Run::restore(&job)));
    tracked.set_sockets(vec![batch, peer.clone()]);
    tracked.set_sockets(vec![peer.clone(), later.clone()]);
    let (release, state) = (Release::NEWEST_KNOWN, StepState::Running);
    let stepd = Identity { release, owner: job.owner, state, pid: Pid::this(), start_ticks: late };
    assert!(tracked.has_stepd(&*host, &job, &peer, &stepd));
    assert!(!tracked.has_stepd(&*host, &job, &later, &stepd));
}

#[test]
fn open_times_out_while_a_scan_holds_the_lock() {
    let slurm = FakeHost::new(TEST_TIMEOUT).start_helper();
    let _guard = slurm.jobs.lock();
    let result = slurm.open(&create_format_1_job(), Deadline::after(Duration::ZERO));
    assert!(matches!(result, Err(JobUnavailable::Failed(_))));
}

#[test]
fn id_reused_by_another_owner_changes_the_key() {
    let host = FakeHost::new(TEST_TIMEOUT);
    let slurm = host.start_helper();
    host.start_step(0, 1000);
    let first = list_jobs(&slurm, &[]);
    host.start_step(0, 1001);
    assert_eq!(get_open_reason(&slurm, &first[0]), "ending");
    let second = list_jobs(&slurm, &first);
    assert_eq!((second.len(), second[0].owner), (1, Uid(1001)));
    assert_ne!(second[0].key, first[0].key);
}

#[test]
fn ended_job_is_not_restored_from_a_late_record() {
    let host = FakeHost::new(TEST_TIMEOUT);
    let slurm = host.start_helper();
    host.start_step(BATCH, 1000);
    let jobs = list_jobs(&slurm, &[]);
    host.stop_step(BATCH);
    assert_eq!((list_jobs(&slurm, &jobs), list_jobs(&slurm, &jobs)), (vec![], vec![]));
    assert!(!slurm.has_later_run(&jobs[0]));
    host.start_step(BATCH, 1000);
    assert!(scan_once(&slurm, &[]).jobs.is_empty() && slurm.has_later_run(&jobs[0]));
}

#[test]
fn blocked_config_read_fails_the_scan_and_known_jobs_still_end() {
    let host = FakeHost::new(Duration::from_millis(20));
    let _writer = host.block_config();
    let (jobs, slurm) = ([create_format_1_job()], host.start_helper());
    let scan = scan_once(&slurm, &jobs);
    assert_eq!(scan.jobs, jobs);
    assert!(scan.failure.unwrap().to_string().ends_with("waiting for slurm.conf"));
    assert_eq!(get_open_reason(&slurm, &jobs[0]), "check-failed");

    // Without a known installation squeue is not run, and the failure does not shorten the delay.
    host.write("squeue", "12 COMPLETED");
    let scan = scan_until(&slurm, &jobs, |scan| scan.next_scan_delay == get_poll_interval(1));
    assert_eq!(scan.jobs, jobs);

    *host.slurmd.lock() = Some(Pid::from_raw(7));
    assert!(scan_until(&slurm, &jobs, |scan| scan.jobs.is_empty()).failure.is_some());
}

#[test]
fn blocked_config_read_is_not_a_failure_with_known_directories() {
    let host = FakeHost::new(Duration::from_millis(200));
    let slurm = host.start_helper();
    host.start_step(BATCH, 1000);
    let jobs = scan_until(&slurm, &[], |scan| !scan.jobs.is_empty()).jobs;
    let _writer = host.block_config();
    slurm.spool.lock().next_config_read = Deadline::after(Duration::ZERO);
    let scan = scan_once(&slurm, &jobs);
    assert!(scan.failure.is_none_or(|error| !error.to_string().ends_with("slurm.conf")));
    assert_eq!(scan.jobs, jobs);
}

#[test]
fn broken_config_is_a_failure_only_with_a_slurm_process_or_job() {
    let host = FakeHost::new(TEST_TIMEOUT);
    let valid_config = fs::read_to_string(host.get_path("slurm.conf")).unwrap();
    host.write("slurm.conf", "include missing.conf");
    let slurm = host.start_helper();
    for scan in (0..100).map(|_| scan_once(&slurm, &[])) {
        assert!(scan.failure.is_none() && scan.next_scan_delay == SEARCH_INTERVAL);
    }
    assert!(host.process_scan_count.load(Ordering::Relaxed) < 3);
    assert_eq!(slurm.get_submit_command(), None);
    let [finding] = &slurm.diagnose()[..] else { panic!("expected one finding") };
    assert!(finding.severity == Severity::Warning && finding.problem.contains("missing.conf"));
    let jobs = [create_format_1_job()];
    assert!(scan_once(&host.start_helper(), &jobs).failure.is_some());

    *host.slurmd.lock() = Some(Pid::from_raw(7));
    assert!((0..2).all(|_| scan_once(&slurm, &[]).failure.is_some()));
    host.write("slurm.conf", &valid_config);
    assert!(scan_once(&slurm, &[]).failure.is_none());
    assert_eq!(slurm.get_submit_command(), Some("sbatch"));
}
