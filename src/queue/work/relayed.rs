//! Mail that comes from another machine: receiving it, and reporting its state back.

use std::ffi::OsStr;
use std::io;

use serde::{Deserialize, Serialize};

use crate::handoff::{Failure, MAX_STORED_BYTES, RemoteState, RemoteStatus, RoleName, Sealed, header};
use crate::queue::follow::state::{CopyState, Located, locate};
use crate::queue::mailbox::{CopyId, LockWait, Mailbox, Result, Swarm};
use crate::queue::send::deliver;
use crate::queue::send::submission::Author;
use crate::store::{Folder, layout};
use crate::sys::text::quoted;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reception {
    /// The mail is stored, by this call or an earlier one.
    Held,
    /// The mail is valid, and will be stored once its git commit has been fetched.
    NeedsCommit,
    Refused(String),
}

/// Delivers `text` to `role`, unless the role has received it before.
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
    // Check for a repeat first: the rules may have changed since the mail was stored, and it must not fail now.
    if let Some(sealed) = judged.clone().ok().or_else(|| Sealed::unchecked(text))
        && let Some(held) =
            locked.index().held(sealed.handoff.id(), role, OsStr::new(&sealed.file_name(owner)), None)?
    {
        if !sealed.handoff.is_repeat_of(&held.handoff) {
            return Ok(Reception::Refused(format!("{role} has other mail with the id {}", quoted(held.handoff.id()))));
        }
        // The process that stored the mail may have crashed before its fsync.
        locked.store.sync(layout::parent(&held.path))?;
        return Ok(Reception::Held);
    }
    let sealed = match judged {
        Ok(sealed) => sealed,
        Err(problems) => return Ok(Reception::Refused(problems.join("; "))),
    };
    let copy = sealed.handoff.relayed_copy(role, swarm.clock.now()).render();
    if copy.len() > MAX_STORED_BYTES {
        return Ok(Reception::Refused(format!("it is over {} MiB", MAX_STORED_BYTES >> 20)));
    }
    if sealed.handoff.get(header::COMMIT).is_some() && !has_commit {
        return Ok(Reception::NeedsCommit);
    }
    deliver::place(locked, mailbox.store.stage_durably(&copy)?, &Folder::New.join(sealed.file_name(owner)))?;
    locked.store.sync(Folder::New.path())?;
    Ok(Reception::Held)
}

/// Returns the status of each of `ids` that was delivered to `role`, following any moves on this machine.
pub fn standings(swarm: &Swarm, mailbox: &Mailbox, role: &RoleName, ids: &[String]) -> io::Result<Vec<RemoteStatus>> {
    // The time is read first, so that a later status never seems older. Stamps hold only microseconds.
    let seen_at = swarm.clock.now().round(jiff::Unit::Microsecond).map_err(io::Error::other)?;
    let copies: Vec<CopyId> = ids.iter().map(|id| CopyId { id: id.clone(), role: role.clone() }).collect();
    let mut found = mailbox.index()?.copies(&copies)?;
    let mut statuses = Vec::new();
    for copy in copies {
        let mut located = locate(swarm, copy.clone(), found.remove(&copy))?;
        // No lock is held, so one scan can miss mail that is being moved.
        if located.held.is_none() {
            let held = mailbox.index()?.copy(&copy)?;
            located = locate(swarm, copy, held)?;
        }
        let progress = remote_state(&located);
        let headers = located.held.and_then(|held| held.headers);
        let address = headers.as_ref().and_then(|headers| headers.relayed_to()).unwrap_or_else(|| role.clone());
        let claim = headers.map(|headers| headers.claim()).unwrap_or_default();
        let CopyId { id, role: holder } = located.copy;
        statuses.push(RemoteStatus { id, address, holder, seen_at, progress, claim });
    }
    Ok(statuses)
}

fn remote_state(located: &Located) -> RemoteState {
    match located.state {
        CopyState::AwaitingApproval | CopyState::Waiting | CopyState::Moved => RemoteState::Waiting,
        CopyState::Working => RemoteState::Working,
        CopyState::Done => RemoteState::Done,
        CopyState::NotHeld => RemoteState::Gone,
        // A failed copy without a report has just been retried.
        CopyState::Failed => located.failure.as_ref().map_or(RemoteState::Waiting, |work| RemoteState::Failed {
            reason: work.report.reason(),
            is_cancelled: work.report.failure == Failure::Cancelled,
        }),
    }
}
