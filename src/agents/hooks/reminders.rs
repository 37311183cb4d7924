//! Builds the mail reminders that hooks show to an agent. `Presence` records which ones were already shown.

use std::path::PathBuf;

use crate::agents::presence::{Activity, Presence};
use crate::agents::wake::{self, WakeReason};
use crate::handoff::{RoleName, name};
use crate::project::{Role, STORE_DIR, Settings};
use crate::service::{Next, ReaderStatus, Urgent, print};
use crate::swarmforge::Policy;
use crate::sys::text::{printable, printable_path, truncated};

/// The most bytes in one hook reply. Claude Code passes on only the start of one that is over 10,000 characters, and
/// Codex of one over 2,500 tokens.
const MAX_REPLY_BYTES: usize = 9000;
/// The most bytes of mail in one hook reply.
const MAX_MAIL_BYTES: usize = 5000;
const END_TASK_HINT: &str = "Finish it and run `handoff-fs done -m RESULT`, or run `handoff-fs fail -m REASON`. \
                          To wait for an answer first, run `handoff-fs sent last --wait`.";
const BOARD_END_TASK_HINT: &str = "Finish it, and run swarm_handoff.sh or done_with_current.sh.";
const HOW_TO_RESEND: &str = "Send it correctly if it is still wanted, and delete that file.";
const HOW_TO_ANSWER: &str = "To answer without dropping your task, run `handoff-fs send --re PATH -m ANSWER`.\n";

/// Returns a new session's greeting: as much of its `instructions` as fits beside its current task.
pub fn on_session_start(instructions: &str, role: &RoleName, status: Option<&ReaderStatus>) -> String {
    let mail = match status {
        Some(ReaderStatus { work: Some(work), .. }) => {
            let task = shortened(&print::next(&Next::Work(work.clone())), MAX_MAIL_BYTES, "next");
            format!("\nYou have this task in process:\n{task}")
        }
        Some(status) if status.pending.waiting.is_some() => "\nMail is waiting for you.\n".to_owned(),
        _ => String::new(),
    };
    shortened(instructions, MAX_REPLY_BYTES - mail.len(), &format!("prompt {role}")) + &mail
}

/// Returns a reminder that keeps the agent from stopping. Unchanged pending work gets only a few reminders.
pub fn on_stop(settings: &Settings, role: &Role, presence: &mut Presence, status: &ReaderStatus) -> Option<String> {
    let mut lines = Vec::from_iter(new_urgent_mail(presence, &status.urgent));
    let mut pending = status.pending.clone();
    // Do not mention waiting mail to an agent that `handoff-fs run` started: a new process will handle that mail.
    if presence.is_under_run {
        pending.waiting = None;
    }
    presence.stops = pending.fingerprint().map(|fingerprint| match presence.stops {
        Some((before, count)) if before == fingerprint => (fingerprint, count.min(Presence::MAX_REMINDERS) + 1),
        _ => (fingerprint, 1),
    });
    if presence.ignored_work_hash().is_none() {
        let absolute = |path: &PathBuf| printable_path(role.worktree.join(STORE_DIR).join(path));
        let how = if Policy::of(settings).has_board { BOARD_END_TASK_HINT } else { END_TASK_HINT };
        lines.extend(pending.work.iter().map(|path| format!("Your task {} is not ended. {how}", absolute(path))));
        for draft in pending.unsent.iter().take(5) {
            let reason = truncated(&printable(&draft.reason), 300);
            lines.push(format!("UNSENT: {}: {reason}. {HOW_TO_RESEND}", absolute(&draft.path)));
        }
        if pending.waiting.is_some() {
            lines.push(wake_message(settings, role, WakeReason::Mail));
        }
    }
    (!lines.is_empty()).then(|| lines.join("\n"))
}

/// Returns the text that wakes an idle agent, or `None` if its mail was handled since the wake-up was sent.
pub fn on_wake_up(settings: &Settings, role: &Role, presence: &mut Presence, status: &ReaderStatus) -> Option<String> {
    let pending = &status.pending;
    let has_mail = pending.waiting.is_some() || !pending.work.is_empty() && presence.activity == Activity::Idle;
    let reason = if has_mail { WakeReason::Mail } else { WakeReason::Unsent };
    let message = (has_mail || !pending.unsent.is_empty()).then(|| wake_message(settings, role, reason) + "\n");
    new_urgent_mail(presence, &status.urgent).or(message)
}

/// Returns the urgent mail and cancellations that this session has not seen yet, and records them as seen.
pub fn new_urgent_mail(presence: &mut Presence, urgent: &Urgent) -> Option<String> {
    let hash = |path: &PathBuf| name::fingerprint(path.as_os_str().as_encoded_bytes());
    let paths = urgent.cancelled.iter().map(|work| &work.path).chain(urgent.messages.iter().map(|mail| &mail.path));
    let given = std::mem::replace(&mut presence.given, paths.map(hash).collect());
    let mut new = urgent.clone();
    new.cancelled.retain(|work| !given.contains(&hash(&work.path)));
    new.messages.retain(|mail| !given.contains(&hash(&mail.path)));
    let how = if new.messages.is_empty() { "" } else { HOW_TO_ANSWER };
    let mail = (!new.is_empty()).then(|| shortened(&print::urgent(&new), MAX_MAIL_BYTES, "next --urgent"))?;
    Some(format!("Urgent handoff mail:\n{mail}{how}"))
}

/// Returns the wake-up text. It names `handoff-fs` commands, which unlike virtual files need no mount.
fn wake_message(settings: &Settings, role: &Role, reason: WakeReason) -> String {
    wake::message(&settings.wake, role, reason, false).to_owned()
}

/// Cuts `text` so that it has at most `max_bytes`, with a hint to run `handoff-fs <command>` for all of it.
fn shortened(text: &str, max_bytes: usize, command: &str) -> String {
    if text.len() <= max_bytes {
        return text.to_owned();
    }
    let hint = format!("…\nThis is cut short. For the rest, run `handoff-fs {command}` before you go on.\n");
    let start = (0..=max_bytes.saturating_sub(hint.len())).rev().find_map(|len| text.get(..len));
    format!("{}{hint}", start.unwrap_or_default())
}
