//! Mail that comes from another machine: taking it in, and telling how it stands.

use std::ffi::OsStr;
use std::io;

use serde::{Deserialize, Serialize};

use crate::handoff::{Failure, MAX_STORED_BYTES, RemoteState, RemoteStatus, RoleName, Sealed, header};
use crate::queue::follow::trail::{self, Trail};
use crate::queue::mailbox::{CopyId, HeldCopy, LockWait, Mailbox, Result, Swarm, failed};
use crate::queue::send::deliver;
use crate::queue::send::submission::Author;
use crate::store::{Folder, layout};
use crate::sys::text::quoted;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reception {
    /// It is on the disk, since now or since earlier.
    Held,
    /// It is valid, and will be taken once its commit is here.
    NeedsCommit,
    Refused(String),
}

/// Gives `text` to `role`, unless that has had it already.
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
    let owner = locked.roles.is_shared().then_some(role);
    // The rules may have changed since an earlier offer was taken, and its sender must not hear that it failed.
    if let Some(sealed) = judged.clone().ok().or_else(|| Sealed::unchecked(text))
        && let Some(held) =
            locked.index().held(sealed.handoff.id(), role, OsStr::new(&sealed.file_name(owner)), None)?
    {
        if !sealed.handoff.is_repeat_of(&held.handoff) {
            return Ok(Reception::Refused(format!("{role} has other mail with the id {}", quoted(held.handoff.id()))));
        }
        // Whoever stored it may have died before its sync.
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

/// How the copies of `ids` that `role` was given stand, wherever on this machine they have gone.
pub fn standings(swarm: &Swarm, mailbox: &Mailbox, role: &RoleName, ids: &[String]) -> io::Result<Vec<RemoteStatus>> {
    // It is taken first, so that what is seen later never seems older. A stamp has no finer part.
    let seen_at = swarm.clock.now().round(jiff::Unit::Microsecond).map_err(io::Error::other)?;
    let copies: Vec<CopyId> = ids.iter().map(|id| CopyId { id: id.clone(), role: role.clone() }).collect();
    let mut found = mailbox.index()?.copies(&copies)?;
    let mut standings = Vec::new();
    for copy in copies {
        let mut trail = trail::follow(swarm, copy.clone(), found.remove(&copy))?;
        // No lock is held, so mail that is on the move can slip past one look.
        if trail.held.is_none() {
            let held = mailbox.index()?.copy(&copy)?;
            trail = trail::follow(swarm, copy, held)?;
        }
        let progress = progress_at(swarm, &trail)?;
        let headers = trail.held.and_then(|held| held.headers);
        standings.push(RemoteStatus {
            id: trail.copy.id,
            address: headers.as_ref().and_then(|headers| headers.relayed_to()).unwrap_or_else(|| role.clone()),
            holder: trail.copy.role,
            seen_at,
            progress,
            claim: headers.map(|headers| headers.claim()).unwrap_or_default(),
        });
    }
    Ok(standings)
}

fn progress_at(swarm: &Swarm, Trail { copy, held, is_under_way }: &Trail) -> io::Result<RemoteState> {
    Ok(match (held, swarm.mailbox_of(&copy.role)) {
        (Some(HeldCopy { folder: Folder::Failed, path, .. }), Some(mailbox)) => {
            match failed::work_at(&mailbox.store, path)? {
                Some(work) => RemoteState::Failed {
                    reason: work.report.reason(),
                    is_cancelled: work.report.failure == Failure::Cancelled,
                },
                // It has just been retried.
                None => RemoteState::Waiting,
            }
        }
        (Some(HeldCopy { folder: Folder::Completed, .. }), _) => RemoteState::Done,
        (Some(HeldCopy { folder: Folder::InProcess, .. }), _) => RemoteState::Working,
        (None, _) if !is_under_way => RemoteState::Gone,
        _ => RemoteState::Waiting,
    })
}
