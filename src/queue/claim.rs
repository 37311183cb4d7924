//! Taking the next work, and looking at it.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use super::error::{Forbidden, Result};
use super::index::Index;
use super::local_roles::Reader;
use super::mailbox::{Locked, Mailbox, Patience};
use super::mend::tidy_in_process;
use super::transition::{Cause, Mail, quarantine, remove_batch, repeat_of, transition};
use super::work::{Assignment, Damaged, InProcess, Item, Work};
use super::{pause, urgent, waits};
use crate::handoff::{RoleName, name};
use crate::legacy::{board, helpers, leftovers};
use crate::project::ReceiveMode;
use crate::store::{Folder, Store, layout};
use crate::sys::files::Writers;

/// The reader's current work, or else the next, which is durably theirs when this returns.
pub fn claim(mailbox: &Mailbox, reader: &Reader, patience: Patience) -> Result<Work> {
    let locked = &mut mailbox.lock(patience)?;
    let in_process = tidy_in_process(locked, Some(reader))?;
    let current = in_process.work_of(reader);
    if current != Work::None {
        sync_claims(locked)?;
        return Ok(current);
    }
    let Selection { items, damaged } = select(mailbox, locked.index(), &reader.role, limit(mailbox, &reader.role))?;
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
pub fn peek(mailbox: &Mailbox, reader: &Reader) -> io::Result<Work> {
    let index = &mut *mailbox.inspect()?;
    let current = index.in_process(Some(reader))?.work_of(reader);
    if current != Work::None {
        return Ok(current);
    }
    let mut items = select(mailbox, index, &reader.role, limit(mailbox, &reader.role))?.items;
    let Some(first) = items.first().map(|item| layout::file_name(&item.path).to_owned()) else { return Ok(Work::None) };
    let dir = dir_for_claim(mailbox, &reader.role)?;
    for item in &mut items {
        item.path = dir.join(layout::file_name(&item.path));
    }
    let path = if dir == Folder::InProcess.path() { dir.join(first) } else { dir };
    Ok(Work::Assigned(Assignment { reader: reader.clone(), path, items }))
}

/// How many free readers of `role` could each claim something.
pub fn claims_available(mailbox: &Mailbox, role: &RoleName) -> io::Result<usize> {
    let index = &mut *mailbox.inspect()?;
    Ok(match mailbox.roles().mode_of(role) {
        _ if select(mailbox, index, role, 1)?.items.is_empty() => 0,
        ReceiveMode::Task => index.waiting_count(role)?,
        ReceiveMode::Batch => 1,
    })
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

/// The most handoffs that one claim of `role` takes.
fn limit(mailbox: &Mailbox, role: &RoleName) -> usize {
    let roles = mailbox.roles();
    if roles.mode_of(role) == ReceiveMode::Batch { roles.settings.batch_limit } else { 1 }
}

/// The next handoffs for a role, and the damaged files that were met on the way to them.
#[derive(Default)]
struct Selection {
    items: Vec<Item>,
    damaged: Vec<Damaged>,
}

/// Picks the first `most` handoffs of the first priority that waits for `role`.
fn select(mailbox: &Mailbox, index: &mut Index, role: &RoleName, most: usize) -> io::Result<Selection> {
    let mut selection = Selection::default();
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
        if writers == Writers::Some {
            continue;
        }
        let Some(loaded) = mailbox.store.load(&path)? else {
            index.notice(&path)?;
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
