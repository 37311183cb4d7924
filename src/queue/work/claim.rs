//! Choosing and claiming a reader's next work: the most urgent mail in its inbox and its pools.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::pools;
use super::redirect::has_own_copy;
use crate::handoff::{Handoff, RoleName, name};
use crate::project::ReceiveMode;
use crate::project::run_record::{RunRecord, is_served_by_run};
use crate::queue::follow::{handoffd_queue, urgent, waits};
use crate::queue::mailbox::transition::{
    Cause, Mail, Move, damaged_duplicate, quarantine, quarantine_if_damaged, remove_batch, transition,
};
use crate::queue::mailbox::{
    Assignment, CurrentWork, Damaged, Forbidden, InProcess, Index, Item, LockWait, Locked, Locks, Mailbox, Reader,
    Result, Swarm, pause,
};
use crate::queue::send::unsent::{self, Unsent};
use crate::store::{Folder, Store, if_present, layout};
use crate::swarmforge::{board, helpers, leftovers};
use crate::sys::files::Writers;

/// Returns the reader's current work, or else claims the next. The claim is durable when this returns.
pub fn claim(swarm: &Swarm, mailbox: &Mailbox, reader: &Reader, lock_wait: LockWait) -> Result<CurrentWork> {
    // Hold one lock across taking mail from a pool and claiming it, or the mail could return to its pool in between.
    let locked = &mut lock_and_refill(swarm, mailbox, reader, lock_wait)?;
    let in_process = locked.repair_in_process(Some(reader))?;
    let current = in_process.work_of(reader);
    if current != CurrentWork::None {
        sync_claims(locked)?;
        return Ok(current);
    }
    let limit = claim_limit(mailbox, &reader.role);
    let offer = Claimable::new(&reader.role, mailbox).select(locked.index(), limit, &HashSet::new())?;
    offer.damaged.iter().try_for_each(|damaged| quarantine(locked, damaged))?;
    if offer.items.is_empty() {
        return Ok(CurrentWork::None);
    }
    if locked.roles.policy.has_board && offer.items.iter().any(|item| board::belongs_to_card(&item.handoff)) {
        return Err(Forbidden::NeedsHelper(helpers::NEXT).into());
    }
    urgent::forget_cancellations(locked, reader)?;
    in_process.empty_batches.iter().try_for_each(|batch| remove_batch(locked, batch))?;
    let files: Vec<PathBuf> = offer.items.into_iter().map(|item| item.path).collect();
    let dir = dir_for_claim(mailbox, &reader.role)?;
    transition(locked, Mail::Files(&files), &dir, &Cause::Claimed { worker: reader.worker.clone() })?;
    Ok(locked.index().in_process(Some(reader))?.work_of(reader))
}

/// Returns the work that `claim` would return, without claiming it or changing any file.
pub fn peek(swarm: &Swarm, mailbox: &Mailbox, reader: &Reader) -> io::Result<CurrentWork> {
    let current = mailbox.current_work(reader)?;
    if current != CurrentWork::None {
        return Ok(current);
    }
    let offers = offers(swarm, mailbox, &reader.role)?;
    let next = most_urgent(&offers, claim_limit(mailbox, &reader.role));
    let Some(first) = next.first().map(|(_, item)| layout::file_name(&item.path)) else { return Ok(CurrentWork::None) };
    let dir = dir_for_claim(mailbox, &reader.role)?;
    let claimed = |item: &Item| Item { path: dir.join(layout::file_name(&item.path)), handoff: item.handoff.clone() };
    let items = next.iter().map(|(_, item)| claimed(item)).collect();
    let path = if dir == Folder::InProcess.path() { dir.join(first) } else { dir };
    Ok(CurrentWork::Assigned(Assignment { reader: reader.clone(), path, items }))
}

/// Counts how many claims by idle readers of `role` could succeed right now.
pub fn claims_available(swarm: &Swarm, mailbox: &Mailbox, role: &RoleName) -> io::Result<usize> {
    let mut count = 0;
    for offer in offers(swarm, mailbox, role)?.iter().filter(|offer| !offer.items.is_empty()) {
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
    // Find an unused batch number by exponential search, since hundreds of batches may be made in one second.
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

/// Locks a reader's mailbox, and moves into it any mail for its next claim that is waiting in a pool.
fn lock_and_refill<'a>(swarm: &'a Swarm, home: &'a Mailbox, reader: &'a Reader, wait: LockWait) -> Result<Locked<'a>> {
    // Fetch mail from the role's pools. The loop repeats only if another member took the chosen mail first.
    while swarm.pools_of(&reader.role).next().is_some() {
        if home.lock(wait)?.repair_in_process(Some(reader))?.work_of(reader) != CurrentWork::None {
            break;
        }
        let offers = offers(swarm, home, &reader.role)?;
        // Move each pool's damaged files to `failed/`, since a pool has no reader of its own to do that.
        for offer in offers.iter().filter(|offer| offer.mailbox.is_pool()) {
            for damaged in &offer.damaged {
                quarantine_if_damaged(&mut offer.mailbox.lock(wait)?, &damaged.path)?;
            }
        }
        let mut wanted = most_urgent(&offers, claim_limit(home, &reader.role));
        wanted.retain(|(offer, _)| offer.mailbox.is_pool());
        if wanted.is_empty() {
            break;
        }
        let mut locks = Locks::take(home, wanted.iter().map(|(offer, _)| offer.mailbox), wait)?;
        let has_own_mail = offers.first().is_some_and(|own| !own.items.is_empty());
        let mut has_taken = false;
        for (Claimable { holder, mailbox, .. }, item) in wanted {
            // If the pool cannot be locked, go on without it, so that the reader can still claim its own mail.
            if locks.of(mailbox).is_err() && has_own_mail {
                return Ok(locks.home);
            }
            let step = Move { to: reader.role.clone(), priority: None, pool: Some((*holder).clone()) };
            has_taken |= pools::try_transfer(&mut locks, mailbox, home, &item.path, step)?;
        }
        if has_taken {
            return Ok(locks.home);
        }
    }
    home.lock(wait)
}

/// Mail that a role could claim, and where it waits.
struct Claimable<'a> {
    /// The role or pool that the mail is waiting for.
    holder: &'a RoleName,
    mailbox: &'a Mailbox,
    items: Vec<Item>,
    /// The damaged files that were found while selecting `items`.
    damaged: Vec<Damaged>,
}

/// Lists the mail that `role` could claim next, without a lock: first from its own inbox, then from each of its pools.
fn offers<'a>(swarm: &'a Swarm, home: &'a Mailbox, role: &'a RoleName) -> io::Result<Vec<Claimable<'a>>> {
    let own = Claimable::new(role, home).select(&mut *home.index()?, claim_limit(home, role), &HashSet::new())?;
    let mut offers = vec![own];
    for (name, pool) in swarm.pools_of(role) {
        if !pause::is_paused(home, role)? {
            offers.extend(if_present(pool_offer(swarm, name, pool, role, home))?);
        }
    }
    Ok(offers)
}

/// Picks up to `limit` handoffs of the most urgent priority from `offers`, each paired with the offer that it is from.
fn most_urgent<'a, 'b>(offers: &'b [Claimable<'a>], limit: usize) -> Vec<(&'b Claimable<'a>, &'b Item)> {
    let items = offers.iter().flat_map(|offer| offer.items.iter().map(move |item| (offer, item)));
    let mut all: Vec<_> = items.collect();
    all.sort_by_key(|(_, item)| layout::file_name(&item.path));
    let priority = all.first().map(|(_, item)| item.handoff.priority());
    let mut ids = HashSet::new();
    // Keep only mail of the top priority, and only one copy of a handoff that was sent to two pools.
    all.retain(|(offer, item)| {
        Some(item.handoff.priority()) == priority && (!offer.mailbox.is_pool() || ids.insert(item.handoff.id()))
    });
    all.truncate(limit);
    all
}

/// Selects the mail that `role` could claim from `pool`, skipping any handoff of which `role` has its own copy,
/// and any that is left for another member.
fn pool_offer<'a>(
    swarm: &Swarm,
    name: &'a RoleName,
    pool: &'a Mailbox,
    role: &RoleName,
    home: &Mailbox,
) -> io::Result<Claimable<'a>> {
    let mut skipped = HashSet::new();
    loop {
        // Release the pool's index before locking the member's: other threads lock the two in the opposite order.
        let offer = Claimable::new(name, pool).select(&mut *pool.index()?, claim_limit(home, role), &skipped)?;
        let count_before = skipped.len();
        for Item { path, handoff } in &offer.items {
            if holds_other_copy(home, role, handoff, name)? || is_left_for_another(swarm, name, role, handoff) {
                skipped.insert(path.clone());
            }
        }
        if skipped.len() == count_before {
            return Ok(offer);
        }
    }
}

fn holds_other_copy(home: &Mailbox, member: &RoleName, mail: &Handoff, pool: &RoleName) -> io::Result<bool> {
    Ok(mail.recipients().count() > 1 && has_own_copy(&mut *home.index()?, member, mail, pool)?)
}

/// Whether `role` has tried `mail`, and `run` serves a member of `pool` that has not and could take it.
fn is_left_for_another(swarm: &Swarm, pool: &RoleName, role: &RoleName, mail: &Handoff) -> bool {
    let checkout = &swarm.project.checkout;
    let tried = mail.tried_by();
    let could_take = |member: &RoleName| {
        // A mailbox that is hidden from this process, as by a mount, counts as free.
        let is_barred = |home: &Arc<Mailbox>| {
            home.locate()?;
            Ok::<_, io::Error>(pause::is_paused(home, member)? || holds_other_copy(home, member, mail, pool)?)
        };
        is_served_by_run(checkout, member)
            && RunRecord::load(checkout, member).is_ready()
            && swarm.mailbox_of(member).is_some_and(|home| !is_barred(home).unwrap_or(false))
    };
    tried.contains(role)
        && swarm.project.members_of(pool).iter().filter(|member| !tried.contains(member)).any(could_take)
}

/// Returns the most handoffs that one claim of `role` may take.
fn claim_limit(mailbox: &Mailbox, role: &RoleName) -> usize {
    let roles = mailbox.roles();
    if roles.mode_of(role) == ReceiveMode::Batch { roles.settings.batch_limit } else { 1 }
}

impl<'a> Claimable<'a> {
    fn new(holder: &'a RoleName, mailbox: &'a Mailbox) -> Self {
        Self { holder, mailbox, items: Vec::new(), damaged: Vec::new() }
    }

    /// Picks up to `limit` of the holder's waiting handoffs, all of the most urgent priority.
    fn select(mut self, index: &mut Index, limit: usize, skipped: &HashSet<PathBuf>) -> io::Result<Self> {
        let Self { holder: role, mailbox, .. } = self;
        if index.waiting_count(role)? == 0 || pause::is_paused(mailbox, role)? {
            return Ok(self);
        }
        let mut after = None;
        while self.items.len() < limit
            && let Some(name) = index.next_waiting(role, after.as_deref())?
        {
            let path = Folder::New.join(after.insert(name));
            // Check for a writer, as SwarmForge's daemon writes in place. In a mount, files appear only once closed.
            let writers = if mailbox.is_mounted() { Writers::Absent } else { mailbox.store.disk().writers(&path) };
            if writers == Writers::Present || skipped.contains(&path) {
                continue;
            }
            let Some(loaded) = mailbox.store.load(&path)? else {
                index.refresh_external(&path)?;
                continue;
            };
            let priority = self.items.first().map(|first| first.handoff.priority());
            match (loaded, find_same_named_mail(&mailbox.store, &path)?) {
                (_, Some(original)) => self.damaged.push(damaged_duplicate(&path, &original)),
                (Ok(handoff), None) if waits::is_awaited_answer(mailbox, role, &handoff)? => {}
                (Ok(handoff), None) if priority.is_some_and(|first| first != handoff.priority()) => break,
                (Ok(handoff), None) => self.items.push(Item { path, handoff }),
                (Err(reason), None) => {
                    if writers == Writers::Absent || leftovers::is_abandoned(&mailbox.store, mailbox.clock(), &path)? {
                        self.damaged.push(Damaged { path, reason });
                    }
                }
            }
        }
        Ok(self)
    }
}

/// Finds claimed or completed mail that has the same name as the waiting file `path`.
fn find_same_named_mail(store: &Store, path: &Path) -> io::Result<Option<PathBuf>> {
    for original in [Folder::InProcess, Folder::Completed].map(|folder| folder.join(layout::file_name(path))) {
        if store.exists(&original)? {
            return Ok(Some(original));
        }
    }
    Ok(None)
}

/// A reader's unfinished business: its work in process, its next waiting handoff, and its unsent drafts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PendingWork {
    /// The path of the reader's task or batch in process. Several paths mean that the queue is inconsistent.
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

    /// Returns a hash of the pending work, to detect when it changes, or `None` if nothing is pending.
    pub fn fingerprint(&self) -> Option<u64> {
        let unsent = self.unsent.iter().map(|entry| &entry.path);
        let paths = self.work.iter().chain(unsent).map(|path| path.to_string_lossy().into_owned());
        let all: Vec<String> = paths.chain(self.waiting.clone()).collect();
        if all.is_empty() { None } else { Some(name::fingerprint(all.join("/"))) }
    }
}
