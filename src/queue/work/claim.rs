//! Taking the next work, and looking at it.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use super::pools;
use super::selection::{Candidates, limit, most_urgent, offers, select};
use crate::handoff::{RoleName, name};
use crate::project::ReceiveMode;
use crate::queue::follow::urgent;
use crate::queue::mailbox::repair::tidy_in_process;
use crate::queue::mailbox::transition::{Cause, Mail, quarantine, remove_batch, transition};
use crate::queue::mailbox::{
    Assignment, Forbidden, InProcess, Item, LockWait, Locked, Mailbox, Reader, Result, Swarm, Work,
};
use crate::store::{Folder, layout};
use crate::swarmforge::{board, helpers};

/// The reader's current work, or else the next, which is durably theirs when this returns.
pub fn claim(swarm: &Swarm, mailbox: &Mailbox, reader: &Reader, lock_wait: LockWait) -> Result<Work> {
    // The lock is kept from the taking to the claim, or the mail would be given back in between.
    claim_own(&mut pools::take(swarm, mailbox, reader, lock_wait)?, reader)
}

fn claim_own(locked: &mut Locked, reader: &Reader) -> Result<Work> {
    let mailbox = locked.mailbox;
    let in_process = tidy_in_process(locked, Some(reader))?;
    let current = in_process.work_of(reader);
    if current != Work::None {
        sync_claims(locked)?;
        return Ok(current);
    }
    let Candidates { items, damaged } =
        select(mailbox, locked.index(), &reader.role, limit(mailbox, &reader.role), &HashSet::new())?;
    damaged.iter().try_for_each(|damaged| quarantine(locked, damaged))?;
    if items.is_empty() {
        return Ok(Work::None);
    }
    if locked.roles.policy.has_board && items.iter().any(|item| board::is_of_a_card(&item.handoff)) {
        return Err(Forbidden::NeedsHelper(helpers::NEXT).into());
    }
    urgent::stop_telling(locked, reader)?;
    in_process.empty_batches.iter().try_for_each(|batch| remove_batch(locked, batch))?;
    let files: Vec<PathBuf> = items.into_iter().map(|item| item.path).collect();
    let dir = dir_for_claim(mailbox, &reader.role)?;
    transition(locked, Mail::Files(&files), &dir, &Cause::Claimed { worker: reader.worker.clone() })?;
    Ok(locked.index().in_process(Some(reader))?.work_of(reader))
}

/// What `claim` would return, but for its stamps.
pub fn peek(swarm: &Swarm, mailbox: &Mailbox, reader: &Reader) -> io::Result<Work> {
    let current = mailbox.index()?.in_process(Some(reader))?.work_of(reader);
    if current != Work::None {
        return Ok(current);
    }
    let offers = offers(swarm, mailbox, &reader.role)?;
    let mut items: Vec<Item> =
        most_urgent(&offers, limit(mailbox, &reader.role)).into_iter().map(|(_, item)| item.clone()).collect();
    let Some(first) = items.first().map(|item| layout::file_name(&item.path).to_owned()) else { return Ok(Work::None) };
    let dir = dir_for_claim(mailbox, &reader.role)?;
    for item in &mut items {
        item.path = dir.join(layout::file_name(&item.path));
    }
    let path = if dir == Folder::InProcess.path() { dir.join(first) } else { dir };
    Ok(Work::Assigned(Assignment { reader: reader.clone(), path, items }))
}

/// How many free readers of `role` could each claim something.
pub fn claims_available(swarm: &Swarm, mailbox: &Mailbox, role: &RoleName) -> io::Result<usize> {
    let mut count = 0;
    for offer in offers(swarm, mailbox, role)?.iter().filter(|offer| !offer.selection.items.is_empty()) {
        count += offer.mailbox.index()?.waiting_count(offer.holder)?.max(1);
    }
    Ok(if mailbox.roles().mode_of(role) == ReceiveMode::Batch { count.min(1) } else { count })
}

/// An earlier claim may have been cut short just before its sync.
fn sync_claims(locked: &mut Locked) -> io::Result<()> {
    if locked.memory.are_claims_synced {
        return Ok(());
    }
    let all = InProcess::read_all(locked.store, &locked.roles)?.assignments;
    let mut dirs: Vec<&Path> =
        all.iter().flat_map(|work| work.items.first()).map(|item| layout::parent(&item.path)).collect();
    dirs.sort_unstable();
    dirs.dedup();
    dirs.into_iter().try_for_each(|dir| locked.store.sync(dir))?;
    locked.memory.are_claims_synced = true;
    Ok(())
}

/// `in_process/` itself, or for a role that takes batches, a batch whose name is free.
fn dir_for_claim(mailbox: &Mailbox, role: &RoleName) -> io::Result<PathBuf> {
    if mailbox.roles().mode_of(role) == ReceiveMode::Task {
        return Ok(Folder::InProcess.path().to_owned());
    }
    let now = mailbox.clock().now();
    let is_taken = |number: u32| -> io::Result<bool> {
        let folders = [Folder::InProcess, Folder::Completed, Folder::Failed, Folder::New];
        folders
            .iter()
            .try_fold(false, |taken, folder| Ok(taken || mailbox.store.exists(&folder.join(name::batch(now, number)))?))
    };
    // A busy second has hundreds of batches, so the first free number is found by doubling and then halving.
    let (mut taken, mut free) = (0, 1);
    while is_taken(free)? {
        (taken, free) = (free, free * 2);
    }
    while free - taken > 1 {
        let middle = taken.midpoint(free);
        if is_taken(middle)? { taken = middle } else { free = middle }
    }
    Ok(Folder::InProcess.join(name::batch(now, free)))
}
