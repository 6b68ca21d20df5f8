//! The message that the user sees for a decision.

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access, gethostname};
use nrao_config::options::Action;
use nrao_config::units::Megabytes;
use nrao_protocol::message::{JobSelection, SessionSetup, VISIBLE_GPU_VARIABLES};
use pam::constants::{PAM_ERROR_MSG, PAM_TEXT_INFO};
use pam::conv::Conv;
use pam::module::PamHandle;

use crate::outcome::{Decision, Phase};

pub fn send_user_message(pam: &PamHandle, phase: Phase, decision: &Decision) {
    let (style, text) = match decision {
        // sshd shows this to login shells only, so it does not corrupt commands and file transfers.
        Decision::Attached(setup) => (PAM_TEXT_INFO, format_banner(setup)),
        Decision::Refused(refusal, Action::Allow) if phase == Phase::Session => {
            (PAM_TEXT_INFO, format!("This login is outside any job: {}", refusal.advice))
        }
        Decision::Refused(refusal, Action::Deny) => {
            let host = gethostname().unwrap_or_default();
            (PAM_ERROR_MSG, format!("Login to {} refused: {}", host.display(), refusal.advice))
        }
        _ => return,
    };
    if let Ok(Some(conversation)) = pam.get_item::<Conv>() {
        // The decision does not depend on whether the application can show the message.
        let _ = conversation.send(style, &text);
    }
}

fn format_banner(setup: &SessionSetup) -> String {
    let SessionSetup { selection, limits, gpu_files, notes, .. } = setup;
    let mut resources = vec![
        limits.cpus.map_or("no CPU limit".into(), |cpus| format_count(cpus as usize, "CPU")),
        (limits.memory_bytes).map_or("no memory limit".into(), |bytes| {
            format!("{} of memory", Megabytes::from_bytes(bytes))
        }),
    ];
    if !gpu_files.is_empty() {
        resources.push(format_count(count_usable_gpus(setup), "GPU"));
    }
    let mut lines = vec![format!("You are in {}: {}.", selection.job, resources.join(", "))];
    lines.extend(format_other_jobs(selection));
    lines.extend(notes.iter().cloned());
    lines.join("\n")
}

fn count_usable_gpus(SessionSetup { gpu_files, environment, .. }: &SessionSetup) -> usize {
    // access(2) checks the device cgroup without calling the driver. Errors other than EPERM apply
    // to sshd, not to the job.
    let allowed =
        gpu_files.iter().filter(|file| access(*file, AccessFlags::R_OK) != Err(Errno::EPERM));
    // Without a device cgroup, only these variables restrict the job.
    let visible =
        environment.iter().find(|(name, _)| VISIBLE_GPU_VARIABLES.contains(&name.as_str()));
    let visible_count = visible.map_or(usize::MAX, |(_, list)| list.split_terminator(',').count());
    allowed.count().min(visible_count)
}

fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn format_other_jobs(JobSelection { others, other_count, .. }: &JobSelection) -> Option<String> {
    let names = others.iter().map(ToString::to_string).reduce(|list, name| list + ", " + &name)?;
    let suffix = match other_count.saturating_sub(others.len()) {
        0 => String::new(),
        omitted_count => format!(" and {omitted_count} more"),
    };
    Some(format!("You also have {names}{suffix} here. Choose with `nrao-job use JOB`."))
}
