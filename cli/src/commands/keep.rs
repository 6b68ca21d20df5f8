//! `nrao-job keep`: the command of a reservation's job. It runs until the scheduler kills it.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use backon::{BackoffBuilder, ExponentialBuilder};
use nrao_protocol::ids::JobId;
use nrao_protocol::message::Request;

use crate::backend::model::{NO_HELPER_STATE, READY_STATE};
use crate::backend::{has_scheduler_id, publish_job_state};
use crate::helper;
use crate::system::Host;
use crate::system::command::{run_command, run_with_stdin};

const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);
const REGISTER_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(MAX_RETRY_DELAY)
    .without_max_times();
/// Registration is overdue once the retry delay exceeds this.
const OVERDUE_DELAY: Duration = Duration::from_secs(5);
const REPUBLISH_INTERVAL: Duration = Duration::from_secs(30);
const REREGISTER_INTERVAL: Duration = Duration::from_secs(600);

pub fn run(host: &Host, mail: Option<&str>) -> ! {
    let register = || helper::get_current_job(host, &Request::Reserve);
    let (mut delays, mut has_published_failure) = (REGISTER_BACKOFF.build(), false);
    let job = loop {
        let delay = delays.next().unwrap_or(MAX_RETRY_DELAY);
        let is_overdue = delay > OVERDUE_DELAY;
        match register() {
            Ok(job) if is_overdue || has_scheduler_id(&job) => break job,
            _ if is_overdue && !has_published_failure => {
                let _ = publish_job_state(NO_HELPER_STATE);
                has_published_failure = true;
            }
            _ => {}
        }
        sleep(delay);
    };
    // The reservation works even if publishing or the mail fails. But until `NO_HELPER_STATE` is
    // replaced, `--wait` does not return.
    let mut must_republish = publish_job_state(READY_STATE).is_err() && has_published_failure;
    if let Some(Err(error)) = mail.map(|address| send_mail(host, &job, address)) {
        let message = format!("no mail about {job}: {error:#}");
        let _ = run_command("logger", &["-t", "nrao-job", "--", &message]);
    }
    loop {
        sleep(if must_republish { REPUBLISH_INTERVAL } else { REREGISTER_INTERVAL });
        must_republish = must_republish && publish_job_state(READY_STATE).is_err();
        // The node may have been in audit mode, or have lost its record of the job.
        let _ = register();
    }
}

fn send_mail(host: &Host, job: &JobId, address: &str) -> Result<()> {
    let node = nix::unistd::gethostname()?;
    let node = node.display();
    let id = if has_scheduler_id(job) { format!(" {}", job.id) } else { String::new() };
    let message = format!(
        "To: {address}\nSubject: Your reservation on {node} has started\nAuto-Submitted: auto-generated\n\n\
         Your reservation, {job}, has started. Log in with:\n\n    ssh {node}\n\n\
         For a desktop:  nrao-job vnc{id}\nWhen you are done:  nrao-job release{id}\n"
    );
    let mut sendmail = Command::new(host.resolve("/usr/sbin/sendmail"));
    run_with_stdin(sendmail.args(["-i", address]), &message).map(drop)
}
