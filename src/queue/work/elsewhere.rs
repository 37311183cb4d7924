//! The queue's side of the relay: storing mail from other machines, and tracking the mail that was sent to them.
//!
//! A role elsewhere has a mailbox here, whose copies move as that machine reports, so outcomes need no special case.
//! A copy is stamped `relay.left` before it is first published, and `relay.heard` once the other machine has
//! stored it. Between the two stamps it is published repeatedly, since the server may lose it.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::handoff::{
    Failure, Handoff, MAX_STORED_BYTES, RemoteLine, RemoteState, RemoteStatus, Report, ResultTransfer, RoleName,
    Sealed, header,
};
use crate::queue::follow::state::{Located, locate};
use crate::queue::lines::Lines;
use crate::queue::mailbox::transition::{Cause, folder_for, move_file, restamp};
use crate::queue::mailbox::{CopyId, CopyState, Forbidden, HeldCopy, LockWait, Locked, Mailbox, Result, Swarm, failed};
use crate::queue::send::{Author, deliver};
use crate::store::{Folder, layout};
use crate::sys::text::quoted;

/// Records that the mail at `path` is being sent to another machine (header `relay.left`). Returns false if it is gone.
pub fn mark_departed(locked: &mut Locked, path: &Path) -> Result<bool> {
    let Some(headers) = locked.store.read_headers(path)? else { return Ok(false) };
    if headers.relayed_at().is_none() {
        let now = locked.mailbox.clock().now();
        restamp(locked, path, |handoff| handoff.mark_relayed(now))?;
    }
    // Sync the stamp: if a crash lost it, mail that the other machine is working on could be cancelled here.
    locked.store.sync(Folder::New.path())?;
    Ok(true)
}

/// Fails a copy that cannot be relayed, or whose relay at time `left_at` was refused. Returns its path in `failed/`.
pub fn bounce(locked: &mut Locked, copy: &CopyId, left_at: Option<Timestamp>, reason: &str) -> Result<Option<PathBuf>> {
    let Some(HeldCopy { folder, path, headers: Some(headers) }) = locked.index().copy(copy)? else { return Ok(None) };
    if !matches!(folder, Folder::New | Folder::Failed)
        || headers.remote_status_at().is_some()
        || headers.relayed_at() != left_at
    {
        return Ok(None);
    }
    fail_as_bounced(locked, &path, reason).map(Some)
}

fn fail_as_bounced(locked: &mut Locked, path: &Path, reason: &str) -> Result<PathBuf> {
    move_file(locked, path, &Cause::Bounced(RemoteState::bounce_report(reason)))
}

/// The result of applying a status from another machine.
#[derive(Debug, PartialEq, Eq)]
pub enum Heard {
    /// The copy has changed, and has this path.
    News(PathBuf),
    NothingNew,
    /// The copy has another state, from a status with this higher `serial`.
    Outdated(u64),
}

/// Moves a copy to match the status that the other machine reports.
pub fn apply_status(locked: &mut Locked, status: &RemoteStatus) -> Result<Heard> {
    let copy = CopyId { id: status.id.clone(), role: status.address.clone() };
    let held = locked.index().copy(&copy)?.filter(|held| held.folder != Folder::Moved);
    let Some(HeldCopy { folder, path, headers: Some(headers) }) = held else { return Ok(Heard::NothingNew) };
    let is_news = if status.progress == RemoteState::Gone {
        headers.remote_status_at().is_some() && folder != Folder::Completed
    } else {
        let earlier = failed::read_failed_work(locked.store, &path)?.map(|work| work.report);
        // Keep the report of a failure that has been dealt with on this machine, whatever the remote one says.
        let is_dealt_with = |report: &Report| report.failure.is_dealt_with();
        let is_report_current = earlier.as_ref().is_some_and(is_dealt_with) || earlier == status.progress.report();
        !(folder == folder_for(&status.progress) && headers.matches_remote_status(status) && is_report_current)
    };
    if !is_news {
        return Ok(Heard::NothingNew);
    }
    // A killed server may deliver an old status again.
    if (1..headers.remote_serial()).contains(&status.serial) {
        return Ok(Heard::Outdated(headers.remote_serial()));
    }
    let moved = match status.progress {
        RemoteState::Gone => fail_as_bounced(locked, &path, &format!("the machine of {} no longer has it", copy.role)),
        _ => move_file(locked, &path, &Cause::RemoteUpdate(Box::new(status.clone()))),
    };
    moved.map(Heard::News)
}

/// Refuses to cancel, retry or move mail that was sent to another machine: that would change only the local copy.
pub(super) fn reject_if_relayed(mailbox: &Mailbox, role: &RoleName, headers: Option<&Handoff>) -> Result<()> {
    match headers.filter(|headers| was_relayed_away(mailbox, headers)) {
        Some(headers) => Err(Forbidden::HasLeft(CopyId { id: headers.id().to_owned(), role: role.clone() }).into()),
        None => Ok(()),
    }
}

pub fn was_relayed_away(mailbox: &Mailbox, headers: &Handoff) -> bool {
    mailbox.is_elsewhere() && headers.relayed_at().is_some()
}

/// The result of receiving mail from another machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reception {
    /// The mail is stored, by this call or an earlier one.
    Held,
    /// The mail is valid, and will be stored once its git commit has been fetched.
    NeedsCommit,
    Refused(String),
}

/// Delivers a handoff from another machine to `role`, unless the role has received it before.
pub fn receive(
    swarm: &Swarm,
    mailbox: &Mailbox,
    role: &RoleName,
    text: &[u8],
    has_commit: bool,
    lock_wait: LockWait,
) -> Result<Reception> {
    let senders: Vec<RoleName> = swarm.project.elsewhere().map(|role| role.name.clone()).collect();
    let judged = swarm.with_rules(mailbox, Author::default(), |rules| Sealed::check_relayed(text, &senders, rules));
    let locked = &mut mailbox.lock(lock_wait)?;
    let owner = if locked.roles.is_shared() { Some(role) } else { None };
    // Check for a duplicate before refusing invalid mail: the rules may have changed since it was first stored.
    if let Some(sealed) = judged.clone().ok().or_else(|| Sealed::parse_unchecked(text))
        && let Some(held) =
            locked.index().load_copy(sealed.handoff.id(), role, OsStr::new(&sealed.file_name(owner)), None)?
    {
        if !sealed.handoff.is_repeat_of(&held.handoff) {
            return Ok(Reception::Refused(format!("{role} has other mail with the id {}", quoted(held.handoff.id()))));
        }
        // Sync the existing copy's folder: the process that stored it may have crashed before its fsync.
        locked.store.sync(layout::parent(&held.path))?;
        return Ok(Reception::Held);
    }
    let sealed = match judged {
        Ok(sealed) => sealed,
        Err(problems) => return Ok(Reception::Refused(problems.join("; "))),
    };
    let mut copy = sealed.handoff.relayed_copy(role, swarm.clock.now());
    let folder = locked.folder_for_arrival(swarm, &mut copy)?;
    let copy = copy.render();
    if copy.len() > MAX_STORED_BYTES {
        return Ok(Reception::Refused(format!("it is over {} MiB", MAX_STORED_BYTES >> 20)));
    }
    let commit = swarm.project.commit_to_relay(&sealed.handoff, role);
    if commit.is_some() && !has_commit {
        return Ok(Reception::NeedsCommit);
    }
    deliver::place_durably(locked, mailbox.store.stage_durably(&copy)?, &folder.join(sealed.file_name(owner)))?;
    swarm.commits_to_keep.lock().extend(commit.map(|commit| (sealed.handoff.id().to_owned(), commit.to_owned())));
    Ok(Reception::Held)
}

/// Returns the status of each of `ids` that was delivered to `role`, following any moves on this machine.
pub fn statuses(swarm: &Swarm, mailbox: &Mailbox, role: &RoleName, ids: &[String]) -> io::Result<Vec<RemoteStatus>> {
    let seen_at = swarm.clock.now();
    let copies = CopyId::of_each(ids, role);
    let mut found = mailbox.index()?.copies(&copies)?;
    let mut statuses = Vec::new();
    for copy in copies {
        let mut located = locate(swarm, copy.clone(), found.remove(&copy))?;
        // Search again if the copy was not found: with no lock held, one scan can miss mail that is being moved.
        if located.held.is_none() {
            let held = mailbox.index()?.copy(&copy)?;
            located = locate(swarm, copy, held)?;
        }
        let progress = remote_state(&located);
        let headers = located.held.and_then(|held| held.headers);
        let address = headers.as_ref().and_then(|headers| headers.relayed_to()).unwrap_or_else(|| role.clone());
        let has_result =
            headers.as_ref().is_some_and(|it| !it.tried_by().is_empty() && it.get(header::RESULT_COMMIT).is_some());
        let result =
            if has_result && !located.state.is_open() { ResultTransfer::Offered } else { ResultTransfer::None };
        let claim = headers.map(|headers| headers.claim()).unwrap_or_default();
        let CopyId { id, role: holder } = located.copy;
        statuses.push(RemoteStatus {
            id,
            address,
            holder,
            seen_at,
            serial: 0,
            progress,
            claim,
            result,
            line: RemoteLine::default(),
        });
    }
    add_lines(swarm, &mut statuses)?;
    Ok(statuses)
}

/// Adds to the status of each ended copy how the mail that it has led to stands.
fn add_lines(swarm: &Swarm, statuses: &mut [RemoteStatus]) -> io::Result<()> {
    let has_ended = |status: &RemoteStatus| matches!(status.progress, RemoteState::Done | RemoteState::Failed { .. });
    let ids: Vec<String> = statuses.iter().filter(|status| has_ended(status)).map(|status| status.id.clone()).collect();
    if ids.is_empty() {
        return Ok(());
    }
    let lines = Lines::of(swarm, &ids)?;
    let mut evaluation = lines.evaluate();
    for status in statuses.iter_mut().filter(|status| has_ended(status)) {
        status.line = match lines.nodes.get(status.id.as_str()) {
            Some(mail) if lines.is_steady => evaluation.remote_line_of(mail)?,
            _ => RemoteLine { is_open: true, ..RemoteLine::default() },
        };
        if status.line.commits.iter().eq(&status.claim.result_commit) {
            status.line.commits.clear();
        } else if !status.line.commits.is_empty() {
            status.result = ResultTransfer::Offered;
        }
    }
    Ok(())
}

fn remote_state(located: &Located) -> RemoteState {
    match located.state {
        CopyState::AwaitingApproval | CopyState::Blocked | CopyState::Waiting | CopyState::Moved => {
            RemoteState::Waiting
        }
        CopyState::Working | CopyState::Deferred => RemoteState::Working,
        CopyState::Done => RemoteState::Done,
        CopyState::NotHeld => RemoteState::Gone,
        // A failed copy without a report has just been retried.
        CopyState::Failed => located.failure.as_ref().map_or(RemoteState::Waiting, |work| RemoteState::Failed {
            reason: work.report.reason(),
            is_cancelled: work.report.failure == Failure::Cancelled,
        }),
    }
}
