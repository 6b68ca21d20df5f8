//! Starts the kernel's wait for a cgroup migration before a login needs it.
//!
//! From Linux 6.0 a migration waits for an RCU grace period, unless there was another within the
//! last one. So from a login's account hook to its session hook, the helper migrates itself to the
//! cgroup that it is in. That changes nothing, and no login depends on it.

use std::io::{self, Write};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_getres};
use nix::unistd::Pid;
use nrao_protocol::deadline::Deadline;
use parking_lot::{Condvar, Mutex};

use super::membership::{get_systemd_root, read_cgroups};

/// Another module may refuse the login, and then no session hook follows.
const MAX_DURATION: Duration = Duration::from_millis(500);
/// How long such a login counts as pending.
const PENDING_TIMEOUT: Duration = Duration::from_secs(5);
/// In `cgroup.procs`, the writing process.
const OWN_PID: &[u8] = b"0";

#[derive(Default)]
pub struct WarmUp {
    state: Mutex<State>,
    activated: Condvar,
}

#[derive(Default)]
struct State {
    /// One for each login that is between its hooks.
    pending_moves: Vec<Deadline>,
    active_until: Option<Deadline>,
}

impl State {
    fn is_active(&self) -> bool {
        self.active_until.is_some_and(|deadline| !deadline.is_expired())
    }
}

impl WarmUp {
    pub fn expect_move(&self) {
        let mut state = self.state.lock();
        state.pending_moves.retain(|deadline| !deadline.is_expired());
        // A burst of logins is CPU-bound, and more migrations would slow it.
        state.active_until = state.pending_moves.is_empty().then(|| Deadline::after(MAX_DURATION));
        state.pending_moves.push(Deadline::after(PENDING_TIMEOUT));
        if state.is_active() {
            self.activated.notify_one();
        }
    }

    pub fn record_move(&self) {
        let mut state = self.state.lock();
        state.pending_moves.pop();
        state.active_until = None;
    }

    /// Returns only with an error.
    pub fn run(&self) -> io::Result<()> {
        let own = read_cgroups(Pid::this())?.into_iter().find(|c| get_systemd_root().contains(c));
        let own = own.ok_or_else(|| io::Error::other("the helper has no cgroup"))?;
        let mut procs = fs_err::File::options().write(true).open(own.path.join("cgroup.procs"))?;
        let mut time_move = || {
            let start = Instant::now();
            procs.write_all(OWN_PID).map(|()| start.elapsed())
        };
        let tick = Duration::from(clock_getres(ClockId::CLOCK_MONOTONIC_COARSE)?);
        // A grace period is seldom shorter.
        let interval = 2 * tick;
        loop {
            self.activated.wait_while(&mut self.state.lock(), |state| !state.is_active());
            // Each migration briefly blocks all forks on the node. So continue only if the first
            // one had to wait, and while the later ones do not.
            let mut is_effective = time_move()? > tick;
            while is_effective {
                sleep(interval);
                let is_active = self.state.lock().is_active();
                is_effective = is_active && time_move()? < interval;
            }
            self.state.lock().active_until = None;
        }
    }
}
