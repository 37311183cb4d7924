//! `move`: giving waiting mail another priority, or another role. The crash protocol of the second is:
//!
//! 1. Make an empty `.moving` file in the holder's outbox, and sync it.
//! 2. Stamp the copy with its new role, and rename it into `inbox/moved/`. **This is the commit.**
//! 3. Put a copy in the new role's `inbox/new/`, unless it has had one, and sync that.
//! 4. Remove the `.moving` file.
//!
//! Whoever finds a `.moving` file does the last two. The copy in `inbox/moved/` stays: it leads the sender's outcome
//! to the new role, and keeps a repeated send from being delivered again.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use super::error::{Error, Forbidden, Result};
use super::index::{CopyId, HeldCopy};
use super::locks::Locks;
use super::mailbox::{Locked, Mailbox, Patience};
use super::mend::mend_inbox;
use super::stamping::restamp;
use super::swarm::Swarm;
use super::transition::{Cause, Mail, clear_way_for, rename, transition};
use crate::handoff::text::printable_path;
use crate::handoff::{Handoff, Priority, RoleName, header};
use crate::store::{Folder, Overwrite, layout};

pub fn reorder(home: &Mailbox, copy: &CopyId, priority: Priority, patience: Patience) -> Result<()> {
    let locked = &mut home.lock(patience)?;
    let (path, mut head) = waiting(locked, copy)?;
    let mark = |handoff: &mut Handoff| handoff.mark_reordered(priority, home.clock().now());
    mark(&mut head);
    let new_path = Folder::New.join(locked.roles.standard_name(&head, &copy.role));
    restamp(locked, &path, mark)?;
    if new_path != path {
        rename(locked, &path, &new_path, Overwrite::No)?;
    }
    Ok(locked.store.sync(Folder::New.path())?)
}

pub fn redirect(
    swarm: &Swarm,
    home: &Mailbox,
    copy: &CopyId,
    (to, priority): (&RoleName, Option<Priority>),
    patience: Patience,
) -> Result<()> {
    let target = mailbox_of(swarm, to)?;
    let mut locks = Locks::take(home, [target], patience)?;
    let earlier = locks.home.index().copy(copy)?.filter(|held| held.folder == Folder::Moved);
    if let Some(held) = earlier.filter(|held| held.head.as_ref().and_then(new_role).as_ref() == Some(to)) {
        return finish(&mut locks, target, layout::file_name(&held.path));
    }
    let (path, head) = waiting(&mut locks.home, copy)?;
    let theirs = CopyId { id: copy.id.clone(), role: to.clone() };
    // The trails of two copies of one handoff must not cross, or its sender could not follow both.
    let is_own_trail = |held: &HeldCopy| {
        held.folder == Folder::Moved
            && held.head.as_ref().is_some_and(|it| it.first_holder(to) == head.first_holder(&copy.role))
    };
    if lock_of(&mut locks, target)?.index().copy(&theirs)?.is_some_and(|held| !is_own_trail(&held)) {
        return Err(Forbidden::AlreadyHeld(theirs).into());
    }

    let (store, name) = (&home.store, layout::file_name(&path));
    if !store.exists(Folder::Moved.path())? {
        store.make_dir_durably(Folder::Moved.path())?;
    }
    // It may have been moved away and back before.
    store.remove_file(&Folder::Moved.join(name))?;
    store.write(&layout::moving_path(name), b"")?;
    store.sync(Folder::Outbox.path())?;
    transition(&mut locks.home, Mail::File(&path), Folder::Moved.path(), &Cause::Moved { to: to.clone(), priority })?;

    if let Err(error) = finish(&mut locks, target, name) {
        log::warn!("{} reaches {to} later: {error}", printable_path(name));
        home.ask_for_care();
    }
    Ok(())
}

fn waiting(locked: &mut Locked, copy: &CopyId) -> Result<(PathBuf, Handoff)> {
    mend_inbox(locked)?;
    match locked.index().copy(copy)? {
        Some(HeldCopy { folder: Folder::New, path, head: Some(head) }) => Ok((path, head)),
        _ => Err(Forbidden::NotWaiting(copy.clone()).into()),
    }
}

pub(super) fn new_role(moved: &Handoff) -> Option<RoleName> {
    moved.get(header::MOVED_TO)?.parse().ok()
}

fn mailbox_of<'a>(swarm: &'a Swarm, role: &RoleName) -> io::Result<&'a Mailbox> {
    swarm.mailbox_of(role).map(AsRef::as_ref).ok_or_else(|| io::Error::other(format!("there is no role {role}")))
}

fn lock_of<'a, 'b>(locks: &'b mut Locks<'a>, mailbox: &Mailbox) -> Result<&'b mut Locked<'a>> {
    locks.of(mailbox).map_err(|error| match error {
        Error::Locked(path) => Error::Locked(path.clone()),
        _ => io::Error::other(format!("cannot write to {}: {error}", printable_path(mailbox.path()))).into(),
    })
}

/// Steps 3 and 4.
fn finish(locks: &mut Locks, target: &Mailbox, name: &OsStr) -> Result<()> {
    let (store, roles) = (locks.home.store, locks.home.roles.clone());
    if let Some(Ok(moved)) = store.load(&Folder::Moved.join(name))?
        && let Some((from, to)) = roles.owner(&moved).zip(new_role(&moved))
    {
        give(lock_of(locks, target)?, &moved, from, &to)?;
    }
    Ok(store.remove_file(&layout::moving_path(name))?)
}

fn give(locked: &mut Locked, moved: &Handoff, from: &RoleName, to: &RoleName) -> Result<()> {
    let has_had_it = |held: &HeldCopy| {
        held.folder != Folder::Moved || held.head.as_ref().is_some_and(|head| head.move_count() > moved.move_count())
    };
    if let Some(held) = locked.index().copy(&CopyId { id: moved.id().to_owned(), role: to.clone() })?.filter(has_had_it)
    {
        return Ok(locked.store.sync(layout::parent(&held.path))?);
    }
    let copy = moved.moved_copy(from, to, locked.mailbox.clock().now());
    let (store, path) = (locked.store, Folder::New.join(locked.roles.standard_name(&copy, to)));
    locked.mailbox.expect_notice_for(&copy)?;
    let staged = store.stage_durably(&copy.render())?;
    clear_way_for(locked, &path)?;
    staged.place(&path, Overwrite::No)?;
    locked.index().notice(&path)?;
    Ok(store.sync(Folder::New.path())?)
}

/// Whether the mail at `path` in `inbox/moved/` may still be on its way.
pub(super) fn is_under_way(home: &Mailbox, path: &Path) -> io::Result<bool> {
    home.store.exists(&layout::moving_path(layout::file_name(path)))
}

/// Carries through the moves from `home` that were interrupted.
pub(super) fn finish_interrupted(swarm: &Swarm, home: &Mailbox) -> Result<()> {
    for entry in home.store.list(Folder::Outbox.path())? {
        let Some(name) = layout::subject_of_moving(&entry.name) else { continue };
        let role_now = || Ok::<_, io::Error>(home.head(&Folder::Moved.join(name))?.as_ref().and_then(new_role));
        let role = role_now()?;
        let target = role.as_ref().map_or(Ok(home), |role| mailbox_of(swarm, role))?;
        let mut locks = Locks::take(home, [target], Patience::Brief)?;
        // Its mover may have been alive, and have got further while we waited for the lock.
        if role_now()? != role {
            return Err(Error::Locked(home.path()));
        }
        // The commit must be on the disk before the new copy is.
        role.map(|_| home.store.sync(Folder::Moved.path())).transpose()?;
        finish(&mut locks, target, name)?;
    }
    Ok(())
}
