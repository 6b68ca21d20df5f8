//! Connects the real node to the handlers and workers, and runs the main loop.

use std::error::Error;
use std::sync::Arc;
use std::thread::{self, Scope};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nrao_config::node::HelperLogLevel;
use nrao_protocol::deadline::Deadline;
use nrao_protocol::paths::RootDirectory;
use sd_notify::NotifyState;

use crate::config_store::ConfigStore;
use crate::context::{Context, Node};
use crate::scheduler;
use crate::server::handlers::Handlers;
use crate::server::serve;
use crate::system::activation::take_listeners;
use crate::system::interfaces::{Accounts, Kernel, SystemClock};
use crate::system::kernel::LinuxKernel;
use crate::system::nss::Nss;
use crate::system::scope_watcher::InotifyScopeWatcher;
use crate::system::systemd::SystemBus;
use crate::workers::idle_monitor::IdleMonitor;
use crate::workers::job_cleanup::JobCleanup;
use crate::workers::job_scanner::JobScanner;
use crate::workers::scope_migrator::ScopeMigrator;
use crate::workers::user_reconciler::{RESYNC_INTERVAL, UserReconciler};
use crate::workers::{MemoryWorker, Worker, run_worker};

/// How often the configuration and the flags are read, and the watchdog is fed.
const TICK_INTERVAL: Duration = Duration::from_secs(5);

/// Returns only with an error.
pub fn run() -> Result<(), Box<dyn Error>> {
    let listeners = take_listeners()?;
    if let Err(error) = syslog::init_unix(syslog::Facility::LOG_AUTHPRIV, log::LevelFilter::Info) {
        eprintln!("nrao-session-helper: running without a log: {error}");
    }
    // A helper that has lost a thread would continue with stale state. A restart rebuilds it.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("nrao-session-helper: {panic}");
        std::process::abort();
    }));
    let (_, max_descriptors) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, max_descriptors, max_descriptors)?;

    let context = Arc::new(open_context()?);
    // A draining helper serves no login, and after a reinstallation its socket units may be dead.
    if listeners.is_empty() && !context.node.is_draining() {
        return Err("systemd passed no socket: run `nrao-job enable`".into());
    }
    let reconciler = &Arc::new(UserReconciler::new(Arc::clone(&context))?);
    let handlers = &Handlers { reconciler: Arc::clone(reconciler), warm_up: Default::default() };
    let context = &*context;
    let watcher =
        InotifyScopeWatcher::new(reconciler.limit_events.clone(), context.node.program.clone());

    thread::scope(|scope| {
        for scheduler in context.registry.list_schedulers() {
            let name = format!("scan-{}", scheduler.get_kind().as_lowercase());
            spawn_worker(scope, context, name, JobScanner::new(context, scheduler));
        }
        spawn_worker(scope, context, JobCleanup::NAME.into(), JobCleanup::new(context));
        spawn_worker(scope, context, "memory-monitor".into(), MemoryWorker(context));
        spawn_worker(scope, context, IdleMonitor::NAME.into(), IdleMonitor::new(context));
        let migrator = ScopeMigrator::new(reconciler, Box::new(watcher));
        spawn_worker(scope, context, ScopeMigrator::NAME.into(), migrator);
        spawn_thread(scope, "cgroup-warm-up".into(), || {
            let _ = handlers
                .warm_up
                .run()
                .inspect_err(|e| log::warn!("the cgroup warm-up failed: {e}"));
        });
        for listener in listeners {
            spawn_thread(scope, "listener".into(), move || serve(&listener, handlers));
        }
        notify_systemd(NotifyState::Ready);
        run_main_loop(reconciler)
    })
}

fn open_context() -> Result<Context, Box<dyn Error>> {
    // Read now: after an upgrade the symlink names a deleted file.
    let program = std::env::current_exe()?;
    let (root, config) = (RootDirectory::default(), Arc::new(ConfigStore::default()));
    config.reload(&root);
    let kernel: Arc<dyn Kernel> = Arc::new(LinuxKernel::new(program.clone()));
    let accounts: Arc<dyn Accounts> = Arc::new(Nss::default());
    let systemd = Arc::new(SystemBus::new(program.clone(), Arc::clone(&accounts)));
    let schedulers = scheduler::create_all(&config, &kernel)?;
    let node =
        Node { root, program, config, clock: Arc::new(SystemClock), kernel, systemd, accounts };
    Ok(Context::open(node, schedulers)?)
}

fn spawn_worker<'s>(
    scope: &'s Scope<'s, '_>,
    context: &'s Context,
    name: String,
    worker: impl Worker + Send + 's,
) {
    spawn_thread(scope, name.clone(), move || run_worker(context, &name, worker));
}

fn spawn_thread<'s>(scope: &'s Scope<'s, '_>, name: String, run: impl FnOnce() + Send + 's) {
    thread::Builder::new().name(name).spawn_scoped(scope, run).expect("failed to start a thread");
}

/// Reloads the configuration, starts the users' reconcile passes, and feeds the watchdog.
fn run_main_loop(reconciler: &Arc<UserReconciler>) -> ! {
    let Context { node, registry, health, .. } = &*reconciler.context;
    let [mut next_tick, mut next_pass] = [Deadline::after(Duration::ZERO); 2];
    let (mut next_resync, mut last_mode) = (Deadline::after(RESYNC_INTERVAL), None);
    loop {
        let mut has_changed =
            registry.users_changed.wait(next_tick.remaining().min(next_pass.remaining()));
        node.config.reload(&node.root);
        let config = node.config.get();
        log::set_max_level(match config.log_level {
            HelperLogLevel::Error => log::LevelFilter::Error,
            HelperLogLevel::Warn => log::LevelFilter::Warn,
            HelperLogLevel::Info => log::LevelFilter::Info,
            HelperLogLevel::Debug => log::LevelFilter::Debug,
        });
        let mode = Some((config, node.is_audit()));
        if mode != last_mode || next_resync.is_expired() {
            reconciler.schedule_resync();
            (last_mode, next_resync, has_changed) = (mode, Deadline::after(RESYNC_INTERVAL), true);
        }
        if has_changed || next_pass.is_expired() {
            next_pass = Deadline::after(reconciler.start_due_passes());
        }
        if next_tick.is_expired() {
            next_tick = Deadline::after(TICK_INTERVAL);
            match health.find_failed_worker() {
                Some(name) => log::error!("thread {name} is stuck: no longer feeding the watchdog"),
                None => notify_systemd(NotifyState::Watchdog),
            }
        }
        if !reconciler.has_users() && node.is_draining() {
            log::info!("disabled, and the last job has ended: stopping");
            // After the package's removal there is no such unit.
            let _ = node.systemd.stop_sockets();
            std::process::exit(0);
        }
    }
}

fn notify_systemd(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        log::error!("failed to notify systemd: {error}");
    }
}
