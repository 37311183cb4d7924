//! Giving waiting mail another priority, or another mailbox. The second serves `move` and the pools, and goes:
//!
//! 1. Stage the new copy, make an empty `.moving` file in the holder's outbox, and sync both.
//! 2. Stamp the old copy with its new role, and rename it into `inbox/moved/`. **This is the commit.**
//! 3. Put the new copy in its `inbox/new/`, unless its role has had one, and sync that.
//! 4. Remove the `.moving` file.
//!
//! Whoever finds a `.moving` file does the last two. The copy in `inbox/moved/` stays: it leads the sender's outcome
//! to the new role, and keeps a repeated send from being delivered again.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use super::elsewhere;
use super::put_back::release;
use crate::handoff::{Handoff, Priority, RoleName};
use crate::queue::follow::trail::{is_under_way, new_role};
use crate::queue::mailbox::locks::Locks;
use crate::queue::mailbox::repair::repair_inbox;
use crate::queue::mailbox::stamping::restamp;
use crate::queue::mailbox::transition::{Cause, Mail, Move, rename, transition};
use crate::queue::mailbox::{CopyId, Error, Forbidden, HeldCopy, Index, LockWait, Locked, Mailbox, Result, Swarm};
use crate::queue::send::deliver;
use crate::store::{Folder, Overwrite, Staged, layout, sync_together};
use crate::sys::text::printable_path;

pub fn reorder(home: &Mailbox, copy: &CopyId, priority: Priority, lock_wait: LockWait) -> Result<()> {
    let locked = &mut home.lock(lock_wait)?;
    let (path, mut headers) = waiting(locked, copy)?;
    let mark = |handoff: &mut Handoff| handoff.mark_reordered(priority, home.clock().now());
    mark(&mut headers);
    let new_path = Folder::New.join(locked.roles.standard_name(&headers, &copy.role));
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
    lock_wait: LockWait,
) -> Result<()> {
    let target = mailbox_of(swarm, to)?;
    let mut locks = Locks::take(home, [target], lock_wait)?;
    let earlier = locks.home.index().copy(copy)?.filter(|held| held.folder == Folder::Moved);
    if let Some(held) = earlier.filter(|held| held.headers.as_ref().and_then(new_role).as_ref() == Some(to)) {
        return finish(&mut locks, target, layout::file_name(&held.path));
    }
    let (path, headers) = waiting(&mut locks.home, copy)?;
    if has_another_copy(lock_of(&mut locks, target)?.index(), to, &headers, &copy.role)? {
        return Err(Forbidden::AlreadyHeld(CopyId { id: copy.id.clone(), role: to.clone() }).into());
    }
    if let Carried::Delayed(error) =
        carry(&mut locks, (home, target), &path, Move { to: to.clone(), priority, pool: None })?
    {
        log::warn!("{} reaches {to} later: {error}", printable_path(&path));
    }
    Ok(())
}

/// Gives `to` all that `role` has waiting or in process, and counts no attempt. Returns the ids.
pub fn reassign(
    swarm: &Swarm,
    home: &Mailbox,
    role: &RoleName,
    to: &RoleName,
    lock_wait: LockWait,
) -> Result<Vec<String>> {
    /// Both mailboxes are locked meanwhile, so the caller asks until nothing is left.
    const MAX_AT_ONCE: usize = 50;
    let (target, mut ids) = (mailbox_of(swarm, to)?, Vec::new());
    let mut locks = Locks::take(home, [target], lock_wait)?;
    repair_inbox(&mut locks.home)?;
    for work in home.work_in_process()?.iter().filter(|work| work.reader.role == *role) {
        release(&mut locks.home, if work.is_batch() { Mail::Batch(&work.path) } else { Mail::File(&work.path) })?;
    }
    let mut after = None;
    while let Some(name) = locks.home.index().next_waiting(role, after.as_deref())?.filter(|_| ids.len() < MAX_AT_ONCE)
    {
        let path = Folder::New.join(after.insert(name));
        let Some(headers) = home.read_headers(&path)? else { continue };
        if has_another_copy(lock_of(&mut locks, target)?.index(), to, &headers, role)? {
            return Err(Forbidden::AlreadyHeld(CopyId { id: headers.id().to_owned(), role: to.clone() }).into());
        }
        carry(&mut locks, (home, target), &path, Move { to: to.clone(), priority: None, pool: None })?.arrival()?;
        ids.push(headers.id().to_owned());
    }
    Ok(ids)
}

/// Whether `role` has had a copy of `mail` other than the one that `holder` has.
///
/// The trails of two copies of one handoff must not cross, or its sender could not follow both.
pub(in crate::queue) fn has_another_copy(
    index: &mut Index,
    role: &RoleName,
    mail: &Handoff,
    holder: &RoleName,
) -> io::Result<bool> {
    let is_own_trail = |held: &HeldCopy| {
        held.folder == Folder::Moved
            && held.headers.as_ref().is_some_and(|it| it.first_holder(role) == mail.first_holder(holder))
    };
    Ok(index.copy(&CopyId { id: mail.id().to_owned(), role: role.clone() })?.is_some_and(|held| !is_own_trail(&held)))
}

/// A move that has passed its commit.
#[must_use]
pub(in crate::queue) enum Carried {
    Arrived,
    /// It is finished later.
    Delayed(Error),
}

impl Carried {
    pub fn arrival(self) -> Result<()> {
        match self {
            Self::Arrived => Ok(()),
            Self::Delayed(error) => Err(error),
        }
    }
}

/// All four steps, for the mail that waits at `path`. Its new role must have no other copy.
pub(in crate::queue) fn carry(
    locks: &mut Locks,
    (source, target): (&Mailbox, &Mailbox),
    path: &Path,
    step: Move,
) -> Result<Carried> {
    let (store, name, vanished) = (&source.store, layout::file_name(path), || Error::Vanished(path.to_owned()));
    lock_of(locks, target)?;
    let mut moved = store.load(path)?.and_then(std::result::Result::ok).ok_or_else(vanished)?;
    // Its outcome could not find the way back.
    if target.is_elsewhere() && moved.relayed_to().is_some() {
        return Err(Forbidden::RelayedTwice(moved.id().to_owned()).into());
    }
    step.mark(&mut moved, source.clock().now());
    // A target that is full or broken shows now, while the mail can still stay where it is.
    let (copy, new_path) = stage_copy(target, &moved, source.roles().owner(&moved).ok_or_else(vanished)?, &step.to)?;
    if !store.exists(Folder::Moved.path())? {
        store.make_dir(Folder::Moved.path())?;
    }
    // It may have been moved away and back before.
    store.remove_file(&Folder::Moved.join(name))?;
    store.write(&layout::moving_path(name), b"")?;
    // The inbox is synced each time, since whoever made `moved/` may have died before its sync.
    let unsynced = [(&**store, Folder::Outbox.path()), (store, Path::new(layout::INBOX)), copy.sync_target()];
    sync_together(&unsynced).into_iter().collect::<io::Result<()>>()?;
    transition(lock_of(locks, source)?, Mail::File(path), Folder::Moved.path(), &Cause::Moved(step))?;
    let placed = place(lock_of(locks, target)?, copy, &new_path);
    Ok(match placed.and_then(|()| Ok(store.remove_file(&layout::moving_path(name))?)) {
        Ok(()) => Carried::Arrived,
        Err(error) => {
            source.request_recovery();
            Carried::Delayed(error)
        }
    })
}

fn waiting(locked: &mut Locked, copy: &CopyId) -> Result<(PathBuf, Handoff)> {
    repair_inbox(locked)?;
    match locked.index().copy(copy)? {
        Some(HeldCopy { folder: Folder::New, path, headers: Some(headers) }) => {
            elsewhere::check_has_not_left(locked.mailbox, &copy.role, Some(&headers)).map(|()| (path, headers))
        }
        _ => Err(Forbidden::NotWaiting(copy.clone()).into()),
    }
}

fn mailbox_of<'a>(swarm: &'a Swarm, role: &RoleName) -> io::Result<&'a Mailbox> {
    swarm.mailbox_of(role).map(AsRef::as_ref).ok_or_else(|| io::Error::other(format!("there is no role {role}")))
}

pub(in crate::queue) fn lock_of<'a, 'b>(locks: &'b mut Locks<'a>, mailbox: &Mailbox) -> Result<&'b mut Locked<'a>> {
    locks.of(mailbox).map_err(|error| match error {
        Error::Locked(path) => Error::Locked(path.clone()),
        _ => io::Error::other(format!("cannot write to {}: {error}", printable_path(mailbox.path()))).into(),
    })
}

/// Steps 3 and 4, for a move that was interrupted.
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
        held.folder != Folder::Moved
            || held.headers.as_ref().is_some_and(|headers| headers.move_count() > moved.move_count())
    };
    if let Some(held) = locked.index().copy(&CopyId { id: moved.id().to_owned(), role: to.clone() })?.filter(has_had_it)
    {
        return Ok(locked.store.sync(layout::parent(&held.path))?);
    }
    let (copy, path) = stage_copy(locked.mailbox, moved, from, to)?;
    locked.store.sync(copy.sync_target().1)?;
    place(locked, copy, &path)
}

/// Also gives the path that the copy is to have.
fn stage_copy<'a>(
    target: &'a Mailbox,
    moved: &Handoff,
    from: &RoleName,
    to: &RoleName,
) -> io::Result<(Staged<'a>, PathBuf)> {
    let copy = moved.moved_copy(from, to, target.clock().now());
    target.expect_notice_for(&copy)?;
    Ok((target.store.stage(&copy.render())?, Folder::New.join(target.roles().standard_name(&copy, to))))
}

fn place(locked: &mut Locked, copy: Staged, path: &Path) -> Result<()> {
    deliver::place(locked, copy, path)?;
    Ok(locked.store.sync(Folder::New.path())?)
}

/// Carries through the moves from `home` that were interrupted.
pub(in crate::queue) fn finish_interrupted(swarm: &Swarm, home: &Mailbox) -> Result<()> {
    for entry in home.store.list(Folder::Outbox.path())? {
        let Some(name) = layout::subject_of_moving(&entry.name) else { continue };
        let role_now = || Ok::<_, io::Error>(home.read_headers(&Folder::Moved.join(name))?.as_ref().and_then(new_role));
        let role = role_now()?;
        let target = role.as_ref().map_or(Ok(home), |role| mailbox_of(swarm, role))?;
        let mut locks = Locks::take(home, [target], LockWait::Brief)?;
        // Its mover may have been alive, and have got further while we waited for the lock.
        if !is_under_way(home, Path::new(name))? {
            continue;
        }
        if role_now()? != role {
            return Err(Error::Locked(home.path()));
        }
        // It may have been a command, whose changes the daemon has yet to hear of.
        if !target.is_mounted() {
            lock_of(&mut locks, target)?.memory.forget();
        }
        // The commit must be on the disk before the new copy is.
        role.map(|_| home.store.sync(Folder::Moved.path())).transpose()?;
        finish(&mut locks, target, name)?;
    }
    Ok(())
}
