//! Runs the helper's real handlers and workers on the fake node, one pass at a time.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use nix::unistd::Pid;
use nrao_protocol::ids::{SchedulerKind, Uid};
use nrao_protocol::message::{LoginRequest, Request, Response};
use nrao_protocol::paths::{CONFIG, LAST_GOOD_CONFIG, RootDirectory};
use nrao_protocol::refusal::Reason;
use nrao_session_helper::attach::Caller;
use nrao_session_helper::config_store::ConfigStore;
use nrao_session_helper::context::{Context, Node};
use nrao_session_helper::model::Job;
use nrao_session_helper::scheduler::Scheduler;
use nrao_session_helper::server::handlers::Handlers;
use nrao_session_helper::system::events::Events;
use nrao_session_helper::workers::Worker;
use nrao_session_helper::workers::job_cleanup::JobCleanup;
use nrao_session_helper::workers::job_scanner::JobScanner;
use nrao_session_helper::workers::scope_migrator::ScopeMigrator;
use nrao_session_helper::workers::user_reconciler::UserReconciler;
use parking_lot::{Mutex, MutexGuard};

use crate::fake::{FakeNode, FakeScheduler, FakeWatcher, State};

pub const SCHEDULERS: [SchedulerKind; 2] = [SchedulerKind::Slurm, SchedulerKind::HtCondor];
/// For a request that must not time out, however slow the machine is.
pub const LONG_TIMEOUT_MS: u32 = 60_000;
/// For a request that waits for something that never happens.
pub const SHORT_TIMEOUT_MS: u32 = 10;
pub const PROGRAM: &str = "/usr/sbin/nrao-session-helper";

#[derive(Clone)]
pub struct NodeRef(Arc<FakeNode>);

impl NodeRef {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.0.lock()
    }
}

struct MemoryLog(Mutex<Vec<String>>);

static LOG: MemoryLog = MemoryLog(Mutex::new(Vec::new()));

impl log::Log for MemoryLog {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        self.0.lock().push(record.args().to_string());
    }

    fn flush(&self) {}
}

/// A uid that no other test has, since all share one log.
pub fn create_uid() -> Uid {
    static NEXT: AtomicU32 = AtomicU32::new(100_000);
    Uid(NEXT.fetch_add(1, Ordering::Relaxed))
}

/// The user's action lines, without the `user=` and `uid=` fields.
pub fn list_actions(uid: Uid) -> Vec<String> {
    let fields = format!(" user=\"user{uid}\" uid={uid}");
    LOG.0
        .lock()
        .iter()
        .filter(|line| line.contains(&fields))
        .map(|line| line.replace(&fields, ""))
        .collect()
}

/// What outlives a helper process.
pub struct TestNode {
    pub fake: NodeRef,
    pub root: RootDirectory,
    pub uid: Uid,
    _directory: tempfile::TempDir,
}

impl TestNode {
    pub fn new() -> Self {
        if log::set_logger(&LOG).is_ok() {
            log::set_max_level(log::LevelFilter::Info);
        }
        let directory = tempfile::tempdir().unwrap();
        let root = RootDirectory::new(directory.path());
        let fake = NodeRef(Arc::new(FakeNode::new(root.resolve("cgroup"))));
        let node = Self { fake, root, uid: create_uid(), _directory: directory };
        node.write_file(PROGRAM, "");
        node.write_file(LAST_GOOD_CONFIG, "{}");
        node
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.fake.lock()
    }

    pub fn write_file(&self, path: impl AsRef<Path>, content: &str) -> PathBuf {
        let path = self.root.resolve(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        path
    }

    pub fn write_config(&self, content: &str) {
        self.write_file(CONFIG, content);
    }

    /// The names of the files in `/run/nrao-job/jobs` and `/run/nrao-job/users`.
    pub fn list_state_files(&self) -> Vec<String> {
        let list = |name| std::fs::read_dir(self.root.resolve("/run/nrao-job").join(name)).unwrap();
        let entries = ["jobs", "users"].into_iter().flat_map(list);
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    /// A Slurm job of `self.uid`.
    pub fn start_job(&self, gpu: u64) -> Job {
        self.lock().start_job(SchedulerKind::Slurm, self.uid, gpu)
    }

    /// Starts a helper, lets it scan, and kills it when `test` returns.
    pub fn run_helper<T>(&self, test: impl FnOnce(&mut Helper) -> T) -> T {
        let (fake, config) = (&self.fake.0, Arc::new(ConfigStore::default()));
        config.reload(&self.root);
        let node = Node {
            root: self.root.clone(),
            program: self.root.resolve(PROGRAM),
            config,
            clock: fake.clone(),
            kernel: Arc::new(self.fake.clone()),
            systemd: fake.clone(),
            accounts: fake.clone(),
        };
        let create_scheduler = |kind| -> Box<dyn Scheduler> {
            Box::new(FakeScheduler {
                kind,
                node: self.fake.clone(),
                events: Events::new().unwrap(),
            })
        };
        let context =
            &Arc::new(Context::open(node, SCHEDULERS.map(create_scheduler).into()).unwrap());
        let reconciler = Arc::new(UserReconciler::new(Arc::clone(context)).unwrap());
        let handlers = &Handlers { reconciler, warm_up: Default::default() };
        let scanners = context.registry.list_schedulers().map(|s| JobScanner::new(context, s));
        let mut helper = Helper {
            node: self,
            context,
            handlers,
            scanners: scanners.collect(),
            hung_scheduler: None,
            cleanup: JobCleanup::new(context),
            migrator: ScopeMigrator::new(
                &handlers.reconciler,
                Box::new(FakeWatcher(self.fake.clone())),
            ),
        };
        helper.scan();
        test(&mut helper)
    }
}

pub struct Helper<'a> {
    pub node: &'a TestNode,
    pub context: &'a Context,
    pub handlers: &'a Handlers,
    pub scanners: Vec<JobScanner<'a>>,
    /// Its scan has begun and does not return.
    pub hung_scheduler: Option<SchedulerKind>,
    pub cleanup: JobCleanup<'a>,
    pub migrator: ScopeMigrator<'a>,
}

pub fn create_request(uid: Uid) -> LoginRequest {
    let (timeout_ms, options) = (LONG_TIMEOUT_MS, Default::default());
    LoginRequest { uid, timeout_ms, connection: None, require_unique_job: false, options }
}

pub fn get_refusal_reason(response: Response) -> Option<Reason> {
    if let Response::Refused(refusal) = response { Some(refusal.reason) } else { None }
}

impl Helper<'_> {
    pub fn scan(&mut self) {
        for (scanner, kind) in self.scanners.iter_mut().zip(SCHEDULERS) {
            if self.hung_scheduler != Some(kind) {
                scanner.run_pass();
            }
        }
    }

    pub fn hang_scan(&mut self, scheduler: SchedulerKind) {
        self.context.registry.begin_scan(scheduler);
        self.hung_scheduler = Some(scheduler);
        self.node.lock().elapsed += Duration::from_secs(6);
    }

    pub fn reconcile(&self) {
        for pass in self.handlers.reconciler.take_due_passes().0 {
            self.handlers.reconciler.run_pass(pass);
        }
    }

    /// Runs all workers for `seconds` on the fake clock, with no periodic resync.
    pub fn run_for(&mut self, seconds: u64) {
        for _ in 0..seconds * 2 {
            self.scan();
            self.cleanup.run_pass();
            self.reconcile();
            self.migrator.run_pass();
            self.node.lock().elapsed += Duration::from_millis(500);
        }
    }

    pub fn send_request(&self, request: Request, uid: Uid, pid: Pid) -> Response {
        // No scanner thread runs, so the wake-up for an earlier login would stay pending.
        (self.context.registry.list_schedulers()).for_each(|s| drop(s.get_events().take()));
        self.handlers.handle_request(request, &Caller { uid, pid, is_connected: &|| true })
    }

    pub fn spawn_sshd(&self, uid: Uid) -> Pid {
        let mut state = self.node.lock();
        let scope = state.get_cgroup(&format!("user-{uid}.slice/session-1.scope"));
        state.spawn(uid, scope)
    }

    pub fn log_in(&self, uid: Uid) -> Result<Pid, Reason> {
        self.log_in_with(create_request(uid))
    }

    /// The account hook, pam_systemd, and the session hook.
    pub fn log_in_with(&self, request: LoginRequest) -> Result<Pid, Reason> {
        let (uid, pid) = (request.uid, self.spawn_sshd(request.uid));
        let send = |request| get_refusal_reason(self.send_request(request, Uid::ROOT, pid));
        if let Some(reason) = send(Request::Check(request.clone())) {
            return Err(reason);
        }
        self.node.lock().start_manager(uid);
        send(Request::Attach(request)).map_or(Ok(pid), |reason| {
            self.handlers.reconciler.report_refused_session(uid);
            assert!(self.node.lock().find_job_of(pid).is_none(), "a refused login is in a job");
            Err(reason)
        })
    }

    /// The job that a new login of the node's user lands in.
    pub fn find_login_job(&self, request: LoginRequest) -> Result<Job, Reason> {
        let pid = self.log_in_with(request)?;
        Ok(self.node.lock().find_job_of(pid).unwrap().job.clone())
    }
}
