//! Claiming the next work, previewing it, and listing what a reader has left to do.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::pools;
use super::selection::{Candidates, claim_limit, most_urgent, offers, select};
use crate::handoff::{RoleName, name};
use crate::project::ReceiveMode;
use crate::queue::follow::{handoffd_queue, urgent};
use crate::queue::mailbox::repair::repair_in_process;
use crate::queue::mailbox::transition::{Cause, Mail, quarantine, remove_batch, transition};
use crate::queue::mailbox::{
    Assignment, Forbidden, InProcess, Item, LockWait, Locked, Mailbox, Reader, Result, Swarm, Work, pause,
};
use crate::queue::send::unsent::{self, Unsent};
use crate::store::{Folder, layout};
use crate::swarmforge::{board, helpers};

/// Returns the reader's current work, or else claims the next. The claim is durable when this returns.
pub fn claim(swarm: &Swarm, mailbox: &Mailbox, reader: &Reader, lock_wait: LockWait) -> Result<Work> {
    // One lock covers taking from a pool and claiming. Otherwise the mail could return to its pool in between.
    let locked = &mut pools::fetch(swarm, mailbox, reader, lock_wait)?;
    let in_process = repair_in_process(locked, Some(reader))?;
    let current = in_process.work_of(reader);
    if current != Work::None {
        sync_claims(locked)?;
        return Ok(current);
    }
    let limit = claim_limit(mailbox, &reader.role);
    let Candidates { items, damaged } = select(mailbox, locked.index(), &reader.role, limit, &HashSet::new())?;
    damaged.iter().try_for_each(|damaged| quarantine(locked, damaged))?;
    if items.is_empty() {
        return Ok(Work::None);
    }
    if locked.roles.policy.has_board && items.iter().any(|item| board::belongs_to_card(&item.handoff)) {
        return Err(Forbidden::NeedsHelper(helpers::NEXT).into());
    }
    urgent::forget_cancellations(locked, reader)?;
    in_process.empty_batches.iter().try_for_each(|batch| remove_batch(locked, batch))?;
    let files: Vec<PathBuf> = items.into_iter().map(|item| item.path).collect();
    let dir = dir_for_claim(mailbox, &reader.role)?;
    transition(locked, Mail::Files(&files), &dir, &Cause::Claimed { worker: reader.worker.clone() })?;
    Ok(locked.index().in_process(Some(reader))?.work_of(reader))
}

/// Returns what `claim` would, without the stamps that a claim adds. Nothing is changed.
pub fn peek(swarm: &Swarm, mailbox: &Mailbox, reader: &Reader) -> io::Result<Work> {
    let current = mailbox.index()?.in_process(Some(reader))?.work_of(reader);
    if current != Work::None {
        return Ok(current);
    }
    let offers = offers(swarm, mailbox, &reader.role)?;
    let next = most_urgent(&offers, claim_limit(mailbox, &reader.role));
    let mut items: Vec<Item> = next.into_iter().map(|(_, item)| item.clone()).collect();
    let Some(first) = items.first().map(|item| layout::file_name(&item.path).to_owned()) else { return Ok(Work::None) };
    let dir = dir_for_claim(mailbox, &reader.role)?;
    for item in &mut items {
        item.path = dir.join(layout::file_name(&item.path));
    }
    let path = if dir == Folder::InProcess.path() { dir.join(first) } else { dir };
    Ok(Work::Assigned(Assignment { reader: reader.clone(), path, items }))
}

/// Counts how many idle readers of `role` could each claim something.
pub fn claims_available(swarm: &Swarm, mailbox: &Mailbox, role: &RoleName) -> io::Result<usize> {
    let mut count = 0;
    for offer in offers(swarm, mailbox, role)?.iter().filter(|offer| !offer.candidates.items.is_empty()) {
        count += offer.mailbox.index()?.waiting_count(offer.holder)?.max(1);
    }
    Ok(if mailbox.roles().mode_of(role) == ReceiveMode::Batch { count.min(1) } else { count })
}

/// Makes the claims in `in_process/` durable, since an earlier claim may have crashed just before its fsync.
fn sync_claims(locked: &mut Locked) -> io::Result<()> {
    if locked.cache.are_claims_synced {
        return Ok(());
    }
    let all = InProcess::read_all(locked.store, &locked.roles)?.assignments;
    let first_items = all.iter().flat_map(|work| work.items.first());
    let dirs: BTreeSet<&Path> = first_items.map(|item| layout::parent(&item.path)).collect();
    dirs.into_iter().try_for_each(|dir| locked.store.sync(dir))?;
    locked.cache.are_claims_synced = true;
    Ok(())
}

/// Returns the directory to claim into: `in_process/`, or an unused batch name for a role that takes batches.
fn dir_for_claim(mailbox: &Mailbox, role: &RoleName) -> io::Result<PathBuf> {
    if mailbox.roles().mode_of(role) == ReceiveMode::Task {
        return Ok(Folder::InProcess.path().to_owned());
    }
    let now = mailbox.clock().now();
    let is_taken = |number: u32| -> io::Result<bool> {
        let batch = name::batch(now, number);
        let folders = [Folder::InProcess, Folder::Completed, Folder::Failed, Folder::New];
        folders.iter().try_fold(false, |taken, folder| Ok(taken || mailbox.store.exists(&folder.join(&batch))?))
    };
    // A busy second has hundreds of batches, so a free number is found by exponential search.
    let mut taken = 0;
    let mut free = 1;
    while is_taken(free)? {
        taken = free;
        free *= 2;
    }
    while free - taken > 1 {
        let middle = taken.midpoint(free);
        if is_taken(middle)? { taken = middle } else { free = middle }
    }
    Ok(Folder::InProcess.join(name::batch(now, free)))
}

/// What a reader still has to attend to.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PendingWork {
    /// The reader's task or batch in process. There are several only if the queue is ambiguous.
    pub work: Vec<PathBuf>,
    /// The name of the first handoff that the reader could claim.
    pub waiting: Option<String>,
    pub unsent: Vec<Unsent>,
}

impl PendingWork {
    pub fn of(swarm: &Swarm, mailbox: &Mailbox, reader: &Reader) -> io::Result<Self> {
        let is_blocked = !handoffd_queue::sends_blocking_claims(swarm, &reader.role)?.is_empty();
        let mut index = mailbox.index()?;
        let work = index.assignments()?.into_iter().filter(|(holder, _)| holder == reader).map(|(_, path)| path);
        let work: Vec<PathBuf> = work.collect();
        let may_claim = work.is_empty() && !is_blocked && !pause::is_paused(mailbox, &reader.role)?;
        let mut waiting = if may_claim { index.next_waiting(&reader.role, None)? } else { None };
        drop(index);
        if may_claim && waiting.is_none() && pools::count_for_role(swarm, &reader.role)? > 0 {
            let offers = offers(swarm, mailbox, &reader.role)?;
            waiting = most_urgent(&offers, 1).first().map(|(_, item)| layout::file_name(&item.path).to_owned());
        }
        let waiting = waiting.map(|name| name.to_string_lossy().into_owned());
        Ok(Self { work, waiting, unsent: unsent::list(swarm, mailbox)? })
    }

    /// Returns a hash that changes when the reader deals with any of this, or `None` if nothing is pending.
    pub fn fingerprint(&self) -> Option<u64> {
        let unsent = self.unsent.iter().map(|entry| &entry.path);
        let paths = self.work.iter().chain(unsent).map(|path| path.to_string_lossy().into_owned());
        let all: Vec<String> = paths.chain(self.waiting.clone()).collect();
        if all.is_empty() { None } else { Some(name::fingerprint(all.join("/"))) }
    }
}
