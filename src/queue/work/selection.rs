//! Choosing the mail that a role gets next: the most urgent in its inbox and its pools. No lock is taken.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use super::redirect::has_own_copy;
use crate::handoff::RoleName;
use crate::project::ReceiveMode;
use crate::queue::follow::waits;
use crate::queue::mailbox::transition::duplicate_of;
use crate::queue::mailbox::{Damaged, Index, Item, Mailbox, Swarm, pause};
use crate::store::{Folder, Store, if_present, layout};
use crate::swarmforge::leftovers;
use crate::sys::files::Writers;

/// Mail that a role could claim, and where it waits.
pub(super) struct Offer<'a> {
    /// The role itself, or one of its pools.
    pub holder: &'a RoleName,
    pub mailbox: &'a Mailbox,
    pub candidates: Candidates,
}

/// Lists the candidates for the next claim of `role`: first its own, then those of each of its pools.
pub(super) fn offers<'a>(swarm: &'a Swarm, home: &'a Mailbox, role: &'a RoleName) -> io::Result<Vec<Offer<'a>>> {
    let candidates = select(home, &mut *home.index()?, role, claim_limit(home, role), &HashSet::new())?;
    let mut offers = vec![Offer { holder: role, mailbox: home, candidates }];
    for (holder, mailbox) in swarm.pools_of(role) {
        if !pause::is_paused(home, role)? {
            let candidates = if_present(select_from_pool(holder, mailbox, role, home))?;
            offers.extend(candidates.map(|candidates| Offer { holder, mailbox, candidates }));
        }
    }
    Ok(offers)
}

/// Picks the mail for one claim, in order. Each item comes with the offer that it is from.
pub(super) fn most_urgent<'a, 'b>(offers: &'b [Offer<'a>], limit: usize) -> Vec<(&'b Offer<'a>, &'b Item)> {
    let items = offers.iter().flat_map(|offer| offer.candidates.items.iter().map(move |item| (offer, item)));
    let mut all: Vec<_> = items.collect();
    all.sort_by_key(|(_, item)| layout::file_name(&item.path));
    let priority = all.first().map(|(_, item)| item.handoff.priority());
    let mut ids = HashSet::new();
    // Two pools may each offer their copy of one handoff.
    all.retain(|(offer, item)| {
        Some(item.handoff.priority()) == priority && (!offer.mailbox.is_pool() || ids.insert(item.handoff.id()))
    });
    all.truncate(limit);
    all
}

/// Selects from a pool, skipping any handoff of which the member `role` has its own copy.
fn select_from_pool(name: &RoleName, pool: &Mailbox, role: &RoleName, home: &Mailbox) -> io::Result<Candidates> {
    let mut skipped = HashSet::new();
    loop {
        // The two indexes are never held together, since other threads lock them in a different order.
        let candidates = select(pool, &mut *pool.index()?, name, claim_limit(home, role), &skipped)?;
        let count_before = skipped.len();
        for item in candidates.items.iter().filter(|item| item.handoff.recipients().count() > 1) {
            if has_own_copy(&mut *home.index()?, role, &item.handoff, name)? {
                skipped.insert(item.path.clone());
            }
        }
        if skipped.len() == count_before {
            return Ok(candidates);
        }
    }
}

/// Returns the most handoffs that one claim of `role` may take.
pub(super) fn claim_limit(mailbox: &Mailbox, role: &RoleName) -> usize {
    let roles = mailbox.roles();
    if roles.mode_of(role) == ReceiveMode::Batch { roles.settings.batch_limit } else { 1 }
}

/// The next handoffs for a role, and the damaged files that were found while selecting them.
#[derive(Default)]
pub(super) struct Candidates {
    pub items: Vec<Item>,
    pub damaged: Vec<Damaged>,
}

/// Picks up to `limit` of the handoffs that are waiting for `role`, all of the most urgent priority.
pub(super) fn select(
    mailbox: &Mailbox,
    index: &mut Index,
    role: &RoleName,
    limit: usize,
    skipped: &HashSet<PathBuf>,
) -> io::Result<Candidates> {
    let mut candidates = Candidates::default();
    if index.waiting_count(role)? == 0 || pause::is_paused(mailbox, role)? {
        return Ok(candidates);
    }
    let mut after = None;
    while candidates.items.len() < limit
        && let Some(name) = index.next_waiting(role, after.as_deref())?
    {
        let path = Folder::New.join(after.insert(name));
        // SwarmForge's daemon writes in place. In a mount, a file has no name until it is closed.
        let writers = if mailbox.is_mounted() { Writers::Absent } else { mailbox.store.disk().writers(&path) };
        if writers == Writers::Present || skipped.contains(&path) {
            continue;
        }
        let Some(loaded) = mailbox.store.load(&path)? else {
            index.refresh(&path)?;
            continue;
        };
        let priority = candidates.items.first().map(|first| first.handoff.priority());
        match (loaded, find_original(&mailbox.store, &path)?) {
            (_, Some(original)) => candidates.damaged.push(duplicate_of(&path, &original)),
            (Ok(handoff), None) if waits::is_awaited(mailbox, role, &handoff)? => {}
            (Ok(handoff), None) if priority.is_some_and(|first| first != handoff.priority()) => break,
            (Ok(handoff), None) => candidates.items.push(Item { path, handoff }),
            (Err(reason), None) => {
                if writers == Writers::Absent || leftovers::is_abandoned(&mailbox.store, mailbox.clock(), &path)? {
                    candidates.damaged.push(Damaged { path, reason });
                }
            }
        }
    }
    Ok(candidates)
}

/// Finds claimed or completed mail that has the same name as the waiting file `path`.
fn find_original(store: &Store, path: &Path) -> io::Result<Option<PathBuf>> {
    for original in [Folder::InProcess, Folder::Completed].map(|folder| folder.join(layout::file_name(path))) {
        if store.exists(&original)? {
            return Ok(Some(original));
        }
    }
    Ok(None)
}
