//! Repairing a store after a crash of handoff-fs or of another tool. Every step is idempotent.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::lines::Scope;
use super::mailbox::index::KnownIds;
use super::mailbox::transition::{Cause, Mail, quarantine, quarantine_if_damaged, remove_batch, transition};
use super::mailbox::{Damaged, Locked};
use super::send::outbox::{self, SweepResult};
use super::send::{notices, open_drafts};
use super::work::{advance, pools, redirect};
use super::{Error, LockWait, Mailbox, Result, Swarm, Sweep};
use crate::handoff::Ticket;
use crate::store::{Entry, FileKind, Folder, if_present, layout};
use crate::swarmforge::leftovers;
use crate::sys::files::Writers;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecoveryMode {
    /// The daemon is starting to serve the mailbox, and nothing is mounted yet.
    Start,
    /// The daemon takes over from one that has died. Writers may still be at work, so unfinished drafts stay.
    Restart,
    /// The mailbox is already in use, so scripts and other writers may be changing its files during recovery.
    Repair,
}

/// The highest time and sequence number in each sender's handoff ids, by sender name.
type TicketsBySender = HashMap<String, Ticket>;

/// Recovers every mailbox that exists, while the swarm is in use.
pub fn repair(swarm: &Swarm) -> Result<()> {
    let present = swarm.present_mailboxes();
    recover(swarm, &present, RecoveryMode::Repair).into_iter().next().map_or(Ok(()), |(_, error)| Err(error))?;
    present.iter().try_for_each(|mailbox| notices::send_missed_notices(swarm, mailbox))?;
    advance::advance(swarm, Scope::WaitsAndFailures).map(drop)
}

/// Recovers `mailboxes`, and returns each that failed with its error. A mailbox that stays locked counts as failed.
pub fn recover<'a>(swarm: &Swarm, mailboxes: &[&'a Mailbox], mode: RecoveryMode) -> Vec<(&'a Mailbox, Error)> {
    let mut tickets = TicketsBySender::new();
    // Repair every inbox before sending from any outbox, since a send checks which recipients already hold it.
    let repair = |mailbox: &&Mailbox| repair_store(&mut mailbox.lock(LockWait::LastTry)?, mode, &mut tickets);
    let repaired: Vec<Result<()>> = mailboxes.iter().map(repair).collect();
    if !mailboxes.is_empty() {
        swarm.journal().mark_incomplete();
    }
    let send_outbox = |mailbox: &Mailbox| -> Result<()> {
        let roles = mailbox.roles();
        let own = roles.names.iter().filter_map(|role| tickets.get(role.as_str()).copied());
        mailbox.lock(LockWait::LastTry)?.raise_sequence(own.fold(Ticket::default(), Ticket::highest))?;
        let sweep = if mode == RecoveryMode::Start { Sweep::Everything } else { Sweep::Ready };
        self::sweep(swarm, mailbox, sweep).map(drop)
    };
    let results =
        mailboxes.iter().zip(repaired).map(|(&mailbox, repaired)| repaired.and_then(|()| send_outbox(mailbox)));
    mailboxes.iter().zip(results).filter_map(|(&mailbox, result)| Some((mailbox, result.err()?))).collect()
}

/// Finishes a mailbox's interrupted moves, returns pool mail to its pools, sends the files in its outbox,
/// and saves the drafts that a dead daemon had open.
pub fn sweep(swarm: &Swarm, mailbox: &Mailbox, sweep: Sweep) -> Result<SweepResult> {
    if if_present(mailbox.locate())?.is_none() {
        return Ok(SweepResult::Done);
    }
    let moved = redirect::finish_interrupted(swarm, mailbox)
        .and_then(|()| pools::return_to_pool(swarm, mailbox, LockWait::Brief));
    // Send the outbox even if the moves above failed, so that one stuck move cannot block all sends.
    let sent = outbox::send_queued(swarm, mailbox, sweep);
    match moved.and(open_drafts::rescue(mailbox)) {
        Err(Error::Locked(_)) => sent.map(|_| SweepResult::TryAgain),
        moved => moved.and(sent),
    }
}

fn repair_store(locked: &mut Locked, mode: RecoveryMode, tickets: &mut TicketsBySender) -> Result<()> {
    let store = locked.store;
    let clock = locked.mailbox.clock();
    let is_abandoned = |path: &Path| match mode {
        RecoveryMode::Start => leftovers::is_abandoned_at_start(store, clock, path),
        RecoveryMode::Restart | RecoveryMode::Repair => leftovers::is_abandoned(store, clock, path),
    };
    locked.cache.invalidate();
    locked.mailbox.announce_change();
    locked.repair_inbox()?;
    for restamp in scan_all_mail(locked, tickets)? {
        if !locked.restore_from_temp_file(&restamp)? && is_abandoned(&restamp)? {
            store.remove_file(&restamp)?;
        }
    }
    if is_abandoned(leftovers::sequence_lock())? {
        if_present(locked.release_sequence_lock())?;
    }
    finish_completing_batches(locked)?;
    for batch in locked.repair_in_process(None)?.empty_batches {
        remove_batch(locked, &batch)?;
    }
    check_waiting(locked, mode)?;
    outbox::remove_stale_markers(store)?;
    Ok(leftovers::move_stray_errors(store)?)
}

/// Scans all the mail once, to index its ids, find each sender's highest number, and remove duplicate copies.
/// Of two duplicates, the one in the later state stays. Returns the temporary `.headers.*` files that it found.
fn scan_all_mail(locked: &mut Locked, tickets: &mut TicketsBySender) -> Result<Vec<PathBuf>> {
    let mut ids = KnownIds::default();
    let mut unfinished: HashMap<String, Vec<PathBuf>> = HashMap::new();
    let mut duplicates = Vec::new();
    let mut restamps = Vec::new();
    for folder in Folder::ALL {
        let is_inbox = Folder::INBOX.contains(&folder);
        locked.store.walk(folder, |dir, entry| {
            let path = || dir.join(&entry.name);
            let Some(id) = locked.store.id_at(dir, &entry.name)? else {
                if is_inbox && entry.kind == FileKind::File && Entry::of(&path()) == Entry::Restamp {
                    restamps.push(path());
                }
                return Ok(());
            };
            ids.insert(folder, &id);
            if let Some((ticket, sender)) = Ticket::from_id(&id).filter(|(ticket, _)| ticket.continues_sequence()) {
                let highest = tickets.entry(sender.to_owned()).or_insert(ticket);
                *highest = highest.highest(ticket);
            }
            if is_inbox {
                duplicates.extend(unfinished.get(&id).into_iter().flatten().map(|earlier| (earlier.clone(), path())));
                if folder != Folder::Completed {
                    unfinished.entry(id).or_insert_with(|| Vec::with_capacity(1)).push(path());
                }
            }
            Ok(())
        })?;
    }
    locked.index().set_ids(ids);
    duplicates.iter().try_for_each(|(earlier, further)| remove_duplicate(locked, earlier, further))?;
    Ok(restamps)
}

fn remove_duplicate(locked: &mut Locked, earlier: &Path, further: &Path) -> Result<()> {
    let Some(Ok(first)) = locked.store.load(earlier)? else { return Ok(()) };
    let Some(Ok(second)) = locked.store.load(further)? else { return Ok(()) };
    if first.id() != second.id() || locked.roles.owner(&first) != locked.roles.owner(&second) {
        return Ok(());
    }
    if !first.is_repeat_of(&second) {
        let reason = format!("{} has the same id, and other headers or another body", further.display());
        return quarantine(locked, &Damaged { path: earlier.to_owned(), reason });
    }
    // The copy that stays must be durable before the other is removed.
    locked.store.sync(further)?;
    locked.store.sync(layout::parent(further))?;
    locked.store.remove_file(earlier)?;
    Ok(locked.index().refresh(earlier)?)
}

/// Completes each batch that is in both `in_process/` and `completed/`, as a killed SwarmForge script leaves it.
fn finish_completing_batches(locked: &mut Locked) -> Result<()> {
    for entry in locked.store.list(Folder::InProcess.path())?.into_iter().filter(|entry| entry.is_batch()) {
        let completed = locked.store.stat(&Folder::Completed.join(&entry.name))?;
        if completed.is_some_and(|stat| stat.kind == FileKind::Directory) {
            let batch = Folder::InProcess.join(&entry.name);
            let cause = Cause::completed_at(locked.mailbox.clock().now());
            transition(locked, Mail::Batch(&batch), Folder::Completed.path(), &cause)?;
        }
    }
    Ok(())
}

/// Indexes `inbox/new/`. In `Repair` mode, also moves its damaged files to `failed/`; otherwise a later claim does.
fn check_waiting(locked: &mut Locked, mode: RecoveryMode) -> Result<()> {
    for role in &locked.roles.clone().names {
        let mut next = locked.index().next_waiting(role, None)?;
        while mode == RecoveryMode::Repair
            && let Some(name) = next
        {
            let path = Folder::New.join(&name);
            if locked.store.disk().writers(&path) != Writers::Present {
                quarantine_if_damaged(locked, &path)?;
            }
            next = locked.index().next_waiting(role, Some(&name))?;
        }
    }
    Ok(())
}
