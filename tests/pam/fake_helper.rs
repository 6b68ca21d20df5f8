//! A listener on the login socket that records each request and sends a scripted response.

use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;
use std::{fs, thread};

use nrao_protocol::deadline::Deadline;
use nrao_protocol::frame;
use nrao_protocol::ids::{JobId, SchedulerKind};
use nrao_protocol::limits::Limits;
use nrao_protocol::message::{
    JobSelection, LoginRequest, Request, Response, SelectionReason, SessionSetup,
};
use nrao_protocol::paths::LOGIN_SOCKET;
use nrao_protocol::refusal::{Reason, Refusal};
use nrao_protocol::stream::TimedStream;

use crate::sandbox::Sandbox;

/// Longer than the sandbox's timeout, so that the helper never ends a wait for the module.
const CONNECTION_TIMEOUT: Duration = Duration::from_hours(1);
pub const ADVICE: &str = "submit a job first.";

pub struct FakeHelper(Receiver<Request>);

impl Sandbox {
    /// Replaces any earlier helper. `respond` is told whether the request is `Request::Attach`,
    /// and the connection closes when it returns.
    pub fn start_raw_helper(
        &self,
        respond: impl Fn(bool, &mut TimedStream) + Send + 'static,
    ) -> FakeHelper {
        let path = Path::new(LOGIN_SOCKET);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        if path.exists() {
            fs::remove_file(path).unwrap();
        }
        let listener = UnixListener::bind(LOGIN_SOCKET).unwrap();
        let (sender, receiver) = channel();
        thread::spawn(move || {
            for socket in listener.incoming() {
                let mut stream =
                    TimedStream::new(socket.unwrap(), Deadline::after(CONNECTION_TIMEOUT));
                let request = frame::receive(&mut stream, frame::MAX_REQUEST_BYTES).unwrap();
                let is_attach = matches!(request, Request::Attach(_));
                // A test that does not check requests has dropped the receiver.
                let _ = sender.send(request);
                respond(is_attach, &mut stream);
            }
        });
        FakeHelper(receiver)
    }

    /// Admits every login to Slurm job 12. `modify` changes the response to `Request::Attach`.
    pub fn start_admitting_helper(
        &self,
        modify: impl Fn(&mut SessionSetup) + Send + 'static,
    ) -> FakeHelper {
        self.start_raw_helper(move |is_attach, stream| {
            let mut setup = create_session_setup();
            let response = if is_attach {
                modify(&mut setup);
                Response::Attached(setup)
            } else {
                Response::Admitted(setup.selection)
            };
            response.send(stream).unwrap();
        })
    }

    pub fn start_refusing_helper(&self, reason: Reason) -> FakeHelper {
        self.start_raw_helper(move |_, stream| {
            Response::Refused(Refusal::new(reason, ADVICE)).send(stream).unwrap();
        })
    }
}

impl FakeHelper {
    pub fn take_requests(&self) -> Vec<Request> {
        self.0.try_iter().collect()
    }

    /// The only request since the last call.
    #[track_caller]
    pub fn take_login_request(&self) -> LoginRequest {
        match self.take_requests().as_slice() {
            [Request::Check(login) | Request::Attach(login)] => login.clone(),
            requests => panic!("expected one Check or Attach request, got {requests:?}"),
        }
    }
}

pub fn create_session_setup() -> SessionSetup {
    SessionSetup {
        selection: JobSelection {
            job: JobId::new(SchedulerKind::Slurm, "12"),
            reason: SelectionReason::OnlyJob,
            others: Vec::new(),
            other_count: 0,
        },
        limits: Limits::default(),
        gpu_files: Vec::new(),
        environment: vec![("SLURM_JOB_ID".into(), "12".into())],
        mounts: Vec::new(),
        namespaces: Vec::new(),
        tmux_directory: None,
        notes: Vec::new(),
    }
}
