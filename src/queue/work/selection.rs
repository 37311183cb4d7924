//! Which waiting mail a role gets next: the most urgent of its own and its pools'. This takes no lock.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use super::redirect::has_another_copy;
use crate::handoff::RoleName;
use crate::project::ReceiveMode;
use crate::queue::follow::waits;
use crate::queue::mailbox::transition::repeat_of;
use crate::queue::mailbox::{Damaged, Index, Item, Mailbox, Swarm, pause};
use crate::store::{Folder, Store, if_present, layout};
use crate::swarmforge::leftovers;
use crate::sys::files::Writers;

/// Mail that a role could claim, and where it waits.
pub(in crate::queue) struct Offer<'a> {
    /// The role itself, or one of its pools.
    pub holder: &'a RoleName,
    pub mailbox: &'a Mailbox,
    pub selection: Candidates,
}

/// What the role's own mailbox, and then each of its pools, has for its next claim.
pub(in crate::queue) fn offers<'a>(
    swarm: &'a Swarm,
    home: &'a Mailbox,
    role: &'a RoleName,
) -> io::Result<Vec<Offer<'a>>> {
    let selection = select(home, &mut *home.index()?, role, limit(home, role), &HashSet::new())?;
    let mut offers = vec![Offer { holder: role, mailbox: home, selection }];
    for (holder, mailbox) in swarm.pools_of(role) {
        if !pause::is_paused(home, role)? {
            let selection = if_present(select_from_pool((holder, mailbox), (role, home)))?;
            offers.extend(selection.map(|selection| Offer { holder, mailbox, selection }));
        }
    }
    Ok(offers)
}

/// The mail of one claim, in order, each with the offer that it is from.
pub(in crate::queue) fn most_urgent<'a, 'b>(offers: &'b [Offer<'a>], most: usize) -> Vec<(&'b Offer<'a>, &'b Item)> {
    let mut all: Vec<_> =
        offers.iter().flat_map(|offer| offer.selection.items.iter().map(move |item| (offer, item))).collect();
    all.sort_by_key(|(_, item)| layout::file_name(&item.path));
    let (priority, mut ids) = (all.first().map(|(_, item)| item.handoff.priority()), HashSet::new());
    // Two pools may each offer their copy of one handoff.
    all.retain(|(offer, item)| {
        Some(item.handoff.priority()) == priority && (!offer.mailbox.is_pool() || ids.insert(item.handoff.id()))
    });
    all.truncate(most);
    all
}

/// A member passes over mail of which it has a copy of its own.
fn select_from_pool(
    (name, pool): (&RoleName, &Mailbox),
    (role, home): (&RoleName, &Mailbox),
) -> io::Result<Candidates> {
    let mut passed_over = HashSet::new();
    loop {
        // The two indexes are never held together, since those who lock them do so in another order.
        let selection = select(pool, &mut *pool.index()?, name, limit(home, role), &passed_over)?;
        let count_before = passed_over.len();
        for item in selection.items.iter().filter(|item| item.handoff.recipients().count() > 1) {
            if has_another_copy(&mut *home.index()?, role, &item.handoff, name)? {
                passed_over.insert(item.path.clone());
            }
        }
        if passed_over.len() == count_before {
            return Ok(selection);
        }
    }
}

/// The most handoffs that one claim of `role` takes.
pub(in crate::queue) fn limit(mailbox: &Mailbox, role: &RoleName) -> usize {
    let roles = mailbox.roles();
    if roles.mode_of(role) == ReceiveMode::Batch { roles.settings.batch_limit } else { 1 }
}

/// The next handoffs for a role, and the damaged files that were met on the way to them.
#[derive(Default)]
pub(in crate::queue) struct Candidates {
    pub items: Vec<Item>,
    pub damaged: Vec<Damaged>,
}

/// Picks the first `most` handoffs of the first priority that waits for `role`.
pub(in crate::queue) fn select(
    mailbox: &Mailbox,
    index: &mut Index,
    role: &RoleName,
    most: usize,
    passed_over: &HashSet<PathBuf>,
) -> io::Result<Candidates> {
    let mut selection = Candidates::default();
    if index.waiting_count(role)? == 0 || pause::is_paused(mailbox, role)? {
        return Ok(selection);
    }
    let mut after: Option<OsString> = None;
    while selection.items.len() < most
        && let Some(name) = index.next_waiting(role, after.as_deref())?
    {
        let path = Folder::New.join(&name);
        after = Some(name);
        // SwarmForge's daemon writes in place. In a mount, a file has no name until it is closed.
        let writers = if mailbox.is_mounted() { Writers::None } else { mailbox.store.disk().writers(&path) };
        if writers == Writers::Some || passed_over.contains(&path) {
            continue;
        }
        let Some(loaded) = mailbox.store.load(&path)? else {
            index.refresh(&path)?;
            continue;
        };
        match (loaded, further_namesake(&mailbox.store, &path)?) {
            (_, Some(original)) => selection.damaged.push(repeat_of(&path, &original)),
            (Ok(handoff), None) if waits::is_awaited(mailbox, role, &handoff)? => {}
            (Ok(handoff), None) => {
                if selection.items.first().is_some_and(|first| first.handoff.priority() != handoff.priority()) {
                    break;
                }
                selection.items.push(Item { path, handoff });
            }
            (Err(reason), None) => {
                if writers == Writers::None || leftovers::is_abandoned(&mailbox.store, mailbox.clock(), &path)? {
                    selection.damaged.push(Damaged { path, reason });
                }
            }
        }
    }
    Ok(selection)
}

/// Mail that has the name of the waiting file `path`, and has been claimed or completed already.
fn further_namesake(store: &Store, path: &Path) -> io::Result<Option<PathBuf>> {
    for namesake in [Folder::InProcess, Folder::Completed].map(|folder| folder.join(layout::file_name(path))) {
        if store.exists(&namesake)? {
            return Ok(Some(namesake));
        }
    }
    Ok(None)
}
