//! Writes what an attempt is told between its instructions and its task. Nothing here does I/O.

use super::workspace::Prepared;
use crate::handoff::{Handoff, header};
use crate::service::Work;
use crate::sys::text::{printable, truncated};

/// Describes a worktree that is on the task's own branch.
pub(super) fn of_worktree(Prepared { unmerged, missing, not_restored, .. }: &Prepared, is_resumed: bool) -> String {
    let mut text =
        "Your worktree is on a branch for this task alone. Commit your work there: the result is its last commit.\n"
            .to_owned();
    if is_resumed {
        let but = if not_restored.is_empty() { "" } else { ", but for the following" };
        text += &format!("The commits and the uncommitted files of the last attempt are in place{but}.\n");
    }
    for name in not_restored {
        text += &format!("Work of the last attempt that is not in place is kept in {name}\n");
    }
    for commit in missing {
        text += &format!("This repository lacks the commit {commit}, of the work that the task has waited for.\n");
    }
    if unmerged.is_empty() {
        let which = if missing.is_empty() { "the" } else { "the other" };
        return text + &format!("It has {which} commits that the task names already, so there is nothing to merge.\n");
    }
    text += "It lacks these commits of the task. Merge each, and resolve its conflicts:\n";
    text.extend(unmerged.iter().map(|commit| format!("git merge --no-edit {commit}\n")));
    text
}

/// Whether there has been an attempt at any of `work` since it arrived or was retried.
pub(super) fn is_repeat(work: &Work) -> bool {
    work.messages().iter().any(|message| message.handoff.attempts() > 0 || !message.handoff.tried_by().is_empty())
}

/// Tells a later attempt which one it is, how the last one ended, and what has been `sent` for the task.
pub(super) fn of_earlier_attempts(work: &Work, sent: &[Handoff]) -> String {
    let Some(last) = work.messages().iter().map(|it| &it.handoff).max_by_key(|it| (it.attempts(), it.tried_by().len()))
    else {
        return String::new();
    };
    let end = printable(last.get(header::LAST_END).unwrap_or("it was put back"));
    let mut text =
        format!("This is attempt {} at this task. The last one ended so: {end}\n", last.attempts().saturating_add(1));
    if !sent.is_empty() {
        text += "This mail has been sent for the task already. Do not send it again.\n";
    }
    for mail in sent {
        let words: Vec<String> = [header::TASK, header::MESSAGE, header::COMMIT]
            .iter()
            .filter_map(|name| Some(format!("{name} {:?}", truncated(mail.get(name)?, 200))))
            .collect();
        let to = mail.get(header::TO).unwrap_or_default();
        text += &format!("{}\n", printable(&format!("- {} to {to}: {}", mail.id(), words.join(", "))));
    }
    text
}
