//! Cancelling all that is open in some lines.

use std::cmp::Reverse;
use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::controls;
use crate::handoff::{Failure, Remark, Report, RoleName};
use crate::project::run_record;
use crate::queue::lines::{FileFacts, Id, Lines, Node, own};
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

impl CancelledCopy {
    fn new(mail: &Node, role: RoleName, result: CancelResult) -> Self {
        Self { id: mail.id.to_string(), role, subject: mail.mail.subject.clone(), result }
    }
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

/// A request to cancel the lines of `ids`.
#[derive(Clone, Copy)]
pub struct Cancellation<'a> {
    pub ids: &'a [String],
    pub reason: Option<&'a Remark>,
    /// Whether to leave alone what the person has sent within the lines, and all that follows from that.
    pub only_own: bool,
    pub leave_to_daemon: bool,
    pub lock_wait: LockWait,
}

/// Cancels the open mail in the lines, and dismisses their failures. Repeat it until it changes nothing.
pub fn cancel(swarm: &Swarm, request: Cancellation) -> Result<Vec<CancelledCopy>> {
    if !swarm.policy.we_deliver() {
        return Err(Forbidden::LeftToSwarmForge.into());
    }
    // The graph stays locked, so that nothing in these lines is unblocked or failed meanwhile.
    let mut lines = Lines::of(swarm, request.ids)?;
    // One listing finds a file that was moving, and the next confirms that one is gone.
    for _ in 0..2 {
        if members(&lines, request).iter().any(|mail| lines.in_doubt.contains_key(&mail.id)) {
            lines.update_from_folders()?;
        }
    }
    let mut cancelled = Vec::new();
    for _ in 0..MAX_PASSES {
        cancelled.clear();
        if cancel_targets(swarm, &lines, request, &mut cancelled)? {
            break;
        }
        lines.update_from_folders()?;
    }
    cancelled.extend(not_found(&lines, request));
    Ok(cancelled)
}

/// Makes one pass. Returns false if it has changed nothing, and may have missed mail that was moving.
fn cancel_targets(
    swarm: &Swarm,
    lines: &Lines,
    request: Cancellation,
    cancelled: &mut Vec<CancelledCopy>,
) -> Result<bool> {
    let mut has_missed = !lines.is_steady;
    let mut count = 0;
    for target @ Target { mail, copy, .. } in targets(lines, request) {
        let stop_attempt = || run_record::stop_attempt(&swarm.project.checkout, &copy.role, &mail.id);
        let result = match needs_cancelling(copy) {
            true => cancel_copy(swarm, target, request),
            false if stop_attempt()? => Ok(Some(CancelResult::Stopped)),
            false => continue,
        };
        let result = match result {
            Ok(result) => result,
            Err(Error::Locked(_)) if request.lock_wait == LockWait::Brief && count > 0 => break,
            Err(error @ Error::Locked(_)) if request.lock_wait == LockWait::Brief => return Err(error),
            Err(error) => Some(CancelResult::OutOfReach(error.to_string())),
        };
        has_missed |= result.is_none();
        if matches!(result, Some(CancelResult::Cancelled | CancelResult::Dismissed | CancelResult::Stopped)) {
            count += 1;
            if lines.attempted.contains(&mail.id) {
                stop_attempt()?;
            }
        }
        cancelled.extend(result.map(|result| CancelledCopy::new(mail, copy.role.clone(), result)));
        if count >= MAX_IN_DAEMON && swarm.is_in_daemon() {
            break;
        }
    }
    Ok(count > 0 || !has_missed)
}

fn members<'a>(lines: &'a Lines, request: Cancellation) -> Vec<&'a Node> {
    if request.only_own { own::with_descendants(lines, request.ids) } else { lines.with_descendants(request.ids) }
}

/// Returns the mail in the lines that lacks a file, which may be in a mailbox that cannot be read.
fn not_found(lines: &Lines, request: Cancellation) -> Vec<CancelledCopy> {
    let in_doubt = members(lines, request).into_iter().filter(|mail| lines.in_doubt.contains_key(&mail.id));
    let out_of_reach = |mail: &Node| {
        let role = mail.lacking().find_map(|name| name.parse().ok())?;
        let why =
            format!("{} cannot be found, and a mailbox cannot be read; run `handoff-fs doctor`", printable(&mail.id));
        Some(CancelledCopy::new(mail, role, CancelResult::OutOfReach(why)))
    };
    in_doubt.filter_map(out_of_reach).collect()
}

fn needs_cancelling(copy: &FileFacts) -> bool {
    copy.state.is_open() || copy.needs_follow_up() || copy.remote_line.is_open
}

#[derive(Clone, Copy)]
struct Target<'a> {
    mail: &'a Node,
    copy: &'a FileFacts,
    /// Whether the mail that led to it is in one of the lines too.
    is_within_line: bool,
}

/// Returns the copies to cancel, in an order in which none of them is set off by the end of another.
fn targets<'a>(lines: &'a Lines, request: Cancellation) -> Vec<Target<'a>> {
    let named: HashSet<&str> = request.ids.iter().map(String::as_str).collect();
    let all = members(lines, request);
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
        let copies = mail.copies().filter(|copy| (needs_cancelling(copy) || is_attempted) && is_in_line(copy));
        targets.extend(copies.map(|copy| Target { mail, copy, is_within_line: is_within_line(mail) }));
    }
    targets.sort_by_key(|&Target { mail, copy, .. }| {
        let blocked_at = (copy.state == CopyState::Blocked).then_some(mail.mail.created_at);
        (copy.state != CopyState::Deferred, Reverse(blocked_at), mail.mail.created_at, &copy.role)
    });
    targets
}

/// Returns `None` if the copy has moved since the graph was read.
fn cancel_copy(swarm: &Swarm, target: Target, request: Cancellation) -> Result<Option<CancelResult>> {
    let Target { mail, copy, is_within_line } = target;
    let Cancellation { reason, leave_to_daemon, lock_wait, .. } = request;
    let id = CopyId { id: mail.id.to_string(), role: copy.role.clone() };
    if copy.remote_line.is_open {
        return Err(Forbidden::GoesOnElsewhere(id).into());
    }
    let (Some(mailbox), Entry::Mail { folder, .. }) = (swarm.mailbox(&copy.worktree), Entry::of(&copy.path)) else {
        return Ok(None);
    };
    let mut locked = mailbox.lock(lock_wait)?;
    let headers @ Some(_) = locked.store.read_headers(&copy.path)? else { return Ok(None) };
    let held = HeldCopy { folder, path: copy.path.clone(), headers };
    let path = controls::cancel_held(&mut locked, &id, &held, Report::cancelled(is_within_line, reason), reason)?;
    drop(locked);
    notices::try_to_send(swarm, mailbox, path.as_slice(), leave_to_daemon);
    Ok(Some(if copy.state.is_open() { CancelResult::Cancelled } else { CancelResult::Dismissed }))
}
