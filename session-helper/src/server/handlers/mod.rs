//! Which caller may send which request, and the handler of each.

mod diagnostics;
mod list;
mod login;
mod own_jobs;

use std::sync::Arc;
use std::time::Duration;

use nrao_protocol::deadline::Deadline;
use nrao_protocol::ids::Uid;
use nrao_protocol::message::{LoginRequest, Request, Response};
use nrao_protocol::refusal::{Reason, Refusal};

use crate::attach::Caller;
use crate::context::Context;
use crate::state::registry::JobSnapshot;
use crate::system::cgroup::warm_up::WarmUp;
use crate::workers::user_reconciler::UserReconciler;

/// How long a query waits for a pending scan.
const SCAN_WAIT_TIMEOUT: Duration = Duration::from_secs(2);

type Result<T> = std::result::Result<T, Box<Refusal>>;

pub struct Handlers {
    pub reconciler: Arc<UserReconciler>,
    pub warm_up: WarmUp,
}

fn is_allowed(request: &Request, caller: Uid) -> bool {
    match request {
        Request::Check(_) | Request::Attach(_) | Request::Diagnose => caller.is_root(),
        Request::Explain(login) => caller.is_root() || caller == login.uid,
        // These see and change only the caller's own jobs.
        Request::List | Request::Pin(_) | Request::Current | Request::Reserve => true,
    }
}

impl Handlers {
    pub fn handle_request(&self, request: Request, caller: &Caller) -> Response {
        if !is_allowed(&request, caller.uid) {
            return Response::Refused(Refusal::new(Reason::NotRoot, "only root may ask for that."));
        }
        let context = &*self.reconciler.context;
        let result = match request {
            Request::Check(request) => {
                let result = login::check_login(&self.reconciler, request);
                result.inspect(|_| self.warm_up.expect_move()).map(Response::Admitted)
            }
            Request::Attach(request) => {
                let result = login::attach_caller(&self.reconciler, &request, caller);
                self.warm_up.record_move();
                result.map(Response::Attached)
            }
            Request::Explain(request) => {
                // A user must not make the helper connect to an address of their choice.
                let connection = request.connection.filter(|_| caller.uid.is_root());
                login::explain_login(context, &LoginRequest { connection, ..request })
                    .map(Response::Admitted)
            }
            Request::Diagnose => Ok(Response::Findings(diagnostics::collect_findings(context))),
            Request::List => list::list_jobs(context, caller.uid).map(Response::Jobs),
            Request::Pin(id) => {
                own_jobs::pin_job(context, caller.uid, id.as_deref()).map(Response::Pinned)
            }
            Request::Current => {
                own_jobs::find_current_job(context, caller).map(|job| Response::Job(job.id))
            }
            Request::Reserve => own_jobs::reserve_current_job(context, caller).map(Response::Job),
        };
        result.unwrap_or_else(|refusal| Response::Refused(*refusal))
    }
}

fn wait_for_jobs(context: &Context, owner: Option<Uid>) -> JobSnapshot {
    context.registry.wait_for_snapshot(owner, Deadline::after(SCAN_WAIT_TIMEOUT))
}

/// For a job that was not found. A failed scan never means that it does not exist.
fn check_scans(snapshot: &JobSnapshot) -> Result<()> {
    let summary = "this node's jobs could not be listed";
    let to_refusal = |cause| Err(Refusal::from_error(Reason::ScanFailed, summary, cause).into());
    snapshot.get_failure().map_or(Ok(()), to_refusal)
}
