//! Cancelling all that is open in some lines.

use std::cmp::Reverse;
use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::controls;
use crate::handoff::{Failure, Remark, Report, RoleName};
use crate::project::run_record;
use crate::queue::lines::{FileFacts, Id, Lines, Node};
use crate::queue::mailbox::{CopyId, CopyState, Error, Forbidden, HeldCopy, LockWait, Result, Swarm};
use crate::queue::send::notices;
use crate::store::Entry;
use crate::sys::text::printable;

/// The most copies that the daemon cancels in one call, since its other callers wait meanwhile.
const MAX_IN_DAEMON: usize = 200;
/// How often to look again for mail that has moved just as it was to be cancelled.
const MAX_PASSES: usize = 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CancelledCopy {
    pub id: String,
    pub role: RoleName,
    pub subject: String,
    pub result: CancelResult,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CancelResult {
    Cancelled,
    /// It had failed already.
    Dismissed,
    /// It had ended, but its command was still running, and could have sent more.
    Stopped,
    /// It goes on, for this reason.
    OutOfReach(String),
}

/// Cancels the open mail in the lines of `ids`, and dismisses their failures. Repeat it until it changes nothing.
pub fn cancel(
    swarm: &Swarm,
    ids: &[String],
    reason: Option<&Remark>,
    leave_to_daemon: bool,
    lock_wait: LockWait,
) -> Result<Vec<CancelledCopy>> {
    if !swarm.policy.we_deliver() {
        return Err(Forbidden::LeftToSwarmForge.into());
    }
    // The graph stays locked, so that nothing in these lines is unblocked or failed meanwhile.
    let mut lines = Lines::of(swarm, ids)?;
    let is_in_doubt =
        |lines: &Lines| lines.with_descendants(ids).iter().any(|mail| lines.in_doubt.contains_key(&mail.id));
    // One listing finds a file that was moving, and the next confirms that one is gone.
    for _ in 0..2 {
        if is_in_doubt(&lines) {
            lines.update_from_folders()?;
        }
    }
    let mut cancelled = Vec::new();
    for _ in 0..MAX_PASSES {
        let mut has_missed = !lines.is_steady;
        let mut count = 0;
        cancelled.clear();
        for Target { mail, copy, is_within_line } in targets(&lines, ids) {
            let report = Report::cancelled(is_within_line, reason);
            let stop_attempt = || run_record::stop_attempt(&swarm.project.checkout, &copy.role, &mail.id);
            let result = match goes_on(copy) {
                true => cancel_copy(swarm, mail, copy, report, reason, leave_to_daemon, lock_wait),
                false if stop_attempt()? => Ok(Some(CancelResult::Stopped)),
                false => continue,
            };
            let result = match result {
                Ok(result) => result,
                Err(error @ Error::Locked(_)) if lock_wait == LockWait::Brief && count == 0 => return Err(error),
                Err(Error::Locked(_)) if lock_wait == LockWait::Brief => break,
                Err(error) => Some(CancelResult::OutOfReach(error.to_string())),
            };
            has_missed |= result.is_none();
            if matches!(result, Some(CancelResult::Cancelled | CancelResult::Dismissed | CancelResult::Stopped)) {
                count += 1;
                if lines.attempted.contains(&mail.id) {
                    stop_attempt()?;
                }
            }
            let (id, role, subject) = (mail.id.to_string(), copy.role.clone(), mail.mail.subject.clone());
            cancelled.extend(result.map(|result| CancelledCopy { id, role, subject, result }));
            if count >= MAX_IN_DAEMON && swarm.is_in_daemon() {
                break;
            }
        }
        if count > 0 || !has_missed {
            break;
        }
        lines.update_from_folders()?;
    }
    for mail in lines.with_descendants(ids).into_iter().filter(|mail| lines.in_doubt.contains_key(&mail.id)) {
        let why =
            format!("{} cannot be found, and a mailbox cannot be read; run `handoff-fs doctor`", printable(&mail.id));
        let (id, subject, result) = (mail.id.to_string(), mail.mail.subject.clone(), CancelResult::OutOfReach(why));
        cancelled.extend(mail.lacking().find_map(|name| name.parse().ok()).map(|role| CancelledCopy {
            id,
            role,
            subject,
            result,
        }));
    }
    Ok(cancelled)
}

fn goes_on(copy: &FileFacts) -> bool {
    copy.state.is_open() || copy.needs_follow_up() || copy.remote_line.is_open
}

struct Target<'a> {
    mail: &'a Node,
    copy: &'a FileFacts,
    /// Whether the mail that led to it is in one of the lines too.
    is_within_line: bool,
}

/// Returns the copies to cancel, in an order in which none of them is set off by the end of another.
fn targets<'a>(lines: &'a Lines, ids: &[String]) -> Vec<Target<'a>> {
    let named: HashSet<&str> = ids.iter().map(String::as_str).collect();
    let all = lines.with_descendants(ids);
    let members: HashSet<&Id> = all.iter().map(|mail| &mail.id).collect();
    let is_within_line = |mail: &Node| mail.mail.parents.iter().any(|parent| members.contains(parent));
    // The sender of a line's first handoff is outside the line, and hears of the end by this notice.
    let is_spared = |mail: &Node, copy: &FileFacts| {
        let subjects = mail.mail.parents.iter().filter_map(|id| lines.nodes.get(id));
        mail.mail.is_notice
            && subjects
                .filter(|subject| !is_within_line(subject))
                .flat_map(Node::copies)
                .any(|subject| copy.state == CopyState::Waiting || subject.failure == Some(Failure::Cancelled))
    };
    let mut targets = Vec::new();
    for mail in all {
        let is_in_line = |copy: &FileFacts| named.contains(&*mail.id) || !(copy.is_for_human || is_spared(mail, copy));
        let is_attempted = lines.attempted.contains(&mail.id);
        let copies = mail.copies().filter(|copy| (goes_on(copy) || is_attempted) && is_in_line(copy));
        targets.extend(copies.map(|copy| Target { mail, copy, is_within_line: is_within_line(mail) }));
    }
    targets.sort_by_key(|&Target { mail, copy, .. }| {
        let blocked_at = (copy.state == CopyState::Blocked).then_some(mail.mail.created_at);
        (copy.state != CopyState::Deferred, Reverse(blocked_at), mail.mail.created_at, &copy.role)
    });
    targets
}

/// Returns `None` if the copy has moved since the graph was read.
fn cancel_copy(
    swarm: &Swarm,
    mail: &Node,
    copy: &FileFacts,
    report: Report,
    reason: Option<&Remark>,
    leave_to_daemon: bool,
    lock_wait: LockWait,
) -> Result<Option<CancelResult>> {
    let id = CopyId { id: mail.id.to_string(), role: copy.role.clone() };
    if copy.remote_line.is_open {
        return Err(Forbidden::GoesOnElsewhere(id).into());
    }
    let (Some(mailbox), Entry::Mail { folder, .. }) = (swarm.mailbox(&copy.worktree), Entry::of(&copy.path)) else {
        return Ok(None);
    };
    let mut locked = mailbox.lock(lock_wait)?;
    let headers @ Some(_) = locked.store.read_headers(&copy.path)? else { return Ok(None) };
    let path = controls::cancel_held(
        &mut locked,
        &id,
        &HeldCopy { folder, path: copy.path.clone(), headers },
        report,
        reason,
    )?;
    drop(locked);
    notices::try_to_send(swarm, mailbox, path.as_slice(), leave_to_daemon);
    Ok(Some(if copy.state.is_open() { CancelResult::Cancelled } else { CancelResult::Dismissed }))
}
