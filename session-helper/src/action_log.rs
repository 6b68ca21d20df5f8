//! One log line for each kill, stop, start, migration and limit change.

use std::fmt;
use std::sync::Arc;

use log::Level;
use nrao_protocol::ids::{JobId, Uid};

use crate::system::interfaces::Accounts;

const MAX_JOBS_PER_LINE: usize = 16;

#[derive(Clone)]
pub struct ActionLog(pub Arc<dyn Accounts>);

pub struct Subject<'a> {
    pub uid: Uid,
    pub jobs: &'a [JobId],
}

impl<'a> Subject<'a> {
    pub fn from_job(job: &'a crate::model::Job) -> Self {
        Self { uid: job.owner, jobs: std::slice::from_ref(&job.id) }
    }
}

impl ActionLog {
    /// Text in `details` that a user controls must be quoted with `{:?}`.
    pub fn write(&self, action: &str, subject: Subject, reason: &str, details: fmt::Arguments) {
        self.write_at(Level::Info, action, subject, reason, details);
    }

    pub fn write_at(
        &self,
        level: Level,
        action: &str,
        Subject { uid, jobs }: Subject,
        reason: &str,
        details: fmt::Arguments,
    ) {
        if log::log_enabled!(level) {
            let user = self.0.find_name(uid).unwrap_or_default();
            let ids: Vec<_> =
                jobs.iter().take(MAX_JOBS_PER_LINE).map(JobId::to_qualified).collect();
            let job = if ids.is_empty() { "none".into() } else { ids.join(",") };
            log::log!(
                level,
                "action={action} user={user:?} uid={uid} job={job} reason={reason} {details}"
            );
        }
    }
}
