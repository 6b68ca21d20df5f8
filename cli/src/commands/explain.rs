//! `nrao-job explain`.

use anyhow::{Context, Result, ensure};
use nix::unistd::{User, geteuid};
use nrao_config::node::{LoadedConfig, NodeConfig};
use nrao_config::options::{Action, Options};
use nrao_protocol::message::{JobSelection, LoginRequest, Request, Response, SelectionReason};
use nrao_protocol::paths::CONFIG;
use nrao_protocol::refusal::{Reason, Refusal};
use serde::Serialize;

use crate::backend::SOURCE_JOB_NOTE;
use crate::pam_stack::SSHD;
use crate::pam_stack::evaluate::{Cause, Decision, Evaluator};
use crate::pam_stack::expand::{PamFiles, Stack};
use crate::pam_stack::subject::Subject;
use crate::system::{Host, accounts};
use crate::{helper, output};

/// Below the timeout of `helper::send_request`.
const MAX_TIMEOUT_MS: u128 = 10_000;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    #[serde(rename = "placed")]
    Attached,
    Refused,
    Unconfined,
}

#[derive(Serialize)]
struct Explanation {
    outcome: Outcome,
    job: Option<String>,
    /// A fixed keyword.
    reason: String,
    text: String,
}

pub fn run(host: &Host, name: Option<String>, json: bool) -> Result<()> {
    let user = match &name {
        Some(name) => {
            User::from_name(name)?.with_context(|| format!("there is no user {name:?}"))?
        }
        None => accounts::get_current_user()?,
    };
    let caller = geteuid();
    ensure!(caller.is_root() || caller == user.uid, "only root can ask about another user");
    let explanation = explain_login(host, &user)?;
    output::print(json, &explanation, || format!("A login of {} {}\n", user.name, explanation.text))
}

fn explain_login(host: &Host, user: &User) -> Result<Explanation> {
    let stack = PamFiles::new(host).expand(SSHD)?;
    let evaluator = Evaluator::new(host, LoadedConfig::load(&host.root).config);
    let module_entry = stack.session.iter().find(|entry| entry.rule.is_own_module());
    let options = module_entry.map(|entry| entry.rule.get_options());
    let Some(options) = options.filter(|options| options.applies_to_service(SSHD)) else {
        return Ok(explain_unconfined("not-enabled", "the module is not enabled for sshd."));
    };
    let mut subject = Subject::from_user(user);
    if evaluator.config.is_exempt(user) {
        let detail = format!("root and those named in {CONFIG} are exempt.");
        return apply_stack(explain_unconfined("exempt", &detail), &stack, &evaluator, &subject);
    }
    let result = query_helper(host, user, &evaluator.config, &options);
    subject.job = result.as_ref().map(drop).map_err(|refusal| refusal.reason);
    let mut explanation =
        result.map_or_else(|refusal| explain_refusal(*refusal, &options), explain_selection);
    if evaluator.is_audit && explanation.outcome != Outcome::Unconfined {
        let detail = format!("this is audit mode. Otherwise it {}", explanation.text);
        explanation = explain_unconfined("audit", &detail);
    }
    apply_stack(explanation, &stack, &evaluator, &subject)
}

/// Corrects the module's own result by what the other rules of the stack do.
fn apply_stack(
    mut explanation: Explanation,
    stack: &Stack,
    evaluator: &Evaluator,
    subject: &Subject,
) -> Result<Explanation> {
    let [_, session] = evaluator.trace(stack, subject)?;
    let bypass = session.traces.iter().find_map(|trace| session.find_bypass(trace));
    let (outcome, text) = match (evaluator.evaluate(stack, subject)?, explanation.outcome) {
        (Decision::Unknown(Cause { location, .. }), _) => {
            explanation.text += &format!(
                "\nThe line at {location} may overrule that. Its result is not known here."
            );
            return Ok(explanation);
        }
        (Decision::Refused(Cause { location, .. }), Outcome::Attached | Outcome::Unconfined) => {
            (Outcome::Refused, format!("would be refused by the line at {location}."))
        }
        (Decision::Admitted, outcome)
            if outcome == Outcome::Refused
                || (outcome == Outcome::Attached && bypass.is_some()) =>
        {
            let location = bypass.map_or("another line".into(), |entry| entry.get_location());
            let text = format!("would be outside any job: {location} lets it past the module.");
            (Outcome::Unconfined, text)
        }
        _ => return Ok(explanation),
    };
    Ok(Explanation { outcome, job: None, reason: "pam-stack".into(), text })
}

fn query_helper(
    host: &Host,
    user: &User,
    config: &NodeConfig,
    options: &Options,
) -> Result<JobSelection, Box<Refusal>> {
    let login = LoginRequest {
        uid: user.uid.into(),
        timeout_ms: config.get_timeout().as_millis().min(MAX_TIMEOUT_MS) as u32,
        connection: None,
        require_unique_job: options.action_unknown.is_some(),
        options: options.session.clone(),
    };
    let to_refusal = |error: anyhow::Error| Refusal::new(Reason::NoHelper, error.to_string());
    match helper::send_request(host, &Request::Explain(login)).map_err(to_refusal)? {
        Response::Admitted(selection) => Ok(selection),
        Response::Refused(refusal) => Err(refusal.into()),
        other => Err(to_refusal(helper::convert_to_error(other)).into()),
    }
}

fn explain_selection(JobSelection { job, reason, other_count, .. }: JobSelection) -> Explanation {
    let detail = match reason {
        SelectionReason::OnlyJob => "their only job here",
        SelectionReason::Source => "which the connection comes from",
        SelectionReason::Pinned => "which they have pinned",
        SelectionReason::Reservation => "their newest reservation",
        SelectionReason::Newest => "the newest of their jobs that can be entered",
    };
    let mut text = format!("would go to {job}, {detail}.");
    if other_count > 0 {
        text += &format!(" {SOURCE_JOB_NOTE}");
    }
    let (job, reason) = (Some(job.to_qualified()), reason.to_string());
    Explanation { outcome: Outcome::Attached, job, reason, text }
}

fn explain_refusal(
    Refusal { reason, job, advice, cause }: Refusal,
    options: &Options,
) -> Explanation {
    let cause = cause.map_or_default(|cause| format!("\nCause: {cause}"));
    if options.get_action(reason) != Action::Deny {
        let detail = format!("an option lets it through despite {reason}.{cause}");
        return explain_unconfined(&reason.to_string(), &detail);
    }
    Explanation {
        outcome: Outcome::Refused,
        job: job.map(|job| job.to_qualified()),
        reason: reason.to_string(),
        text: format!("would be refused ({reason}): {advice}{cause}"),
    }
}

fn explain_unconfined(reason: &str, detail: &str) -> Explanation {
    let text = format!("would be outside any job, if the rest of the stack lets it in: {detail}");
    Explanation { outcome: Outcome::Unconfined, job: None, reason: reason.into(), text }
}
