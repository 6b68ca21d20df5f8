//! Accepts connections on one socket, and handles each on a thread of its own.

pub mod handlers;
mod rate_limit;

use std::io;
use std::os::unix::net::UnixListener;
use std::thread::{self, Scope};
use std::time::Duration;

use nix::unistd::Pid;
use nrao_protocol::deadline::Deadline;
use nrao_protocol::frame::{self, MAX_REQUEST_BYTES};
use nrao_protocol::ids::Uid;
use nrao_protocol::message::{Request, Response};
use nrao_protocol::refusal::{Reason, Refusal};
use nrao_protocol::stream::TimedStream;

use self::handlers::Handlers;
pub use self::rate_limit::RateLimiter;
use crate::attach::Caller;

/// How long a client may take to send its request, and then to read the response.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(2);
/// The PAM stack may admit a refused session all the same. Its shell, once started, shows that the
/// session needs the user manager.
const SHELL_START_DELAY: Duration = Duration::from_secs(1);

pub fn serve(listener: &UnixListener, handlers: &Handlers) -> ! {
    let limiter = RateLimiter::default();
    thread::scope(|scope| {
        loop {
            if let Err(error) = accept_connection(listener, handlers, &limiter, scope) {
                log::error!("failed to accept a connection: {error}");
                thread::sleep(Duration::from_millis(100));
            }
        }
    })
}

fn accept_connection<'s>(
    listener: &UnixListener,
    handlers: &'s Handlers,
    limiter: &'s RateLimiter,
    scope: &'s Scope<'s, '_>,
) -> io::Result<()> {
    let mut stream = TimedStream::new(listener.accept()?.0, Deadline::after(TRANSFER_TIMEOUT));
    let peer = stream.get_peer_credentials()?;
    let (uid, pid) = (Uid(peer.uid()), Pid::from_raw(peer.pid()));
    if uid.is_root() {
        // On an overloaded node, sshd may not be scheduled between its connect and its write.
        let timeout = handlers.reconciler.context.node.config.get().get_timeout();
        stream.deadline = Deadline::after(timeout.max(TRANSFER_TIMEOUT));
    }
    let Some(permit) = limiter.acquire(uid) else {
        let refusal = Refusal::new(Reason::Busy, "too many requests at once. Try again.");
        let _ = Response::Refused(refusal).send(&mut stream);
        return Ok(());
    };
    let handle = move || {
        handle_connection(stream, uid, pid, handlers);
        drop(permit);
    };
    thread::Builder::new().name("request".into()).spawn_scoped(scope, handle).map(drop)
}

fn handle_connection(mut stream: TimedStream, uid: Uid, pid: Pid, handlers: &Handlers) {
    let request: io::Result<Request> = frame::receive(&mut stream, MAX_REQUEST_BYTES);
    let session_uid = match &request {
        Ok(Request::Attach(login)) if uid.is_root() => Some(login.uid),
        _ => None,
    };
    let caller = Caller { uid, pid, is_connected: &|| !stream.is_peer_closed() };
    let response = match request {
        Ok(request) => handlers.handle_request(request, &caller),
        Err(error) => {
            let summary = "the request was not understood";
            Response::Refused(Refusal::from_error(Reason::BadRequest, summary, error))
        }
    };
    stream.deadline = Deadline::after(TRANSFER_TIMEOUT);
    // A client that has disconnected needs no response.
    let _ = response.send(&mut stream);
    if let (Some(uid), Response::Refused(_)) = (session_uid, response) {
        thread::sleep(SHELL_START_DELAY);
        handlers.reconciler.report_refused_session(uid);
    }
}
