//! Giving waiting mail another priority, or another mailbox. `move` and pools change its mailbox in four steps:
//!
//! 1. Stage the new copy, make an empty `.moving` file in the holder's outbox, and sync both.
//! 2. Stamp the old copy with its new role, and rename it into `inbox/moved/`. **This is the point of no return.**
//! 3. Put the new copy in its `inbox/new/`, unless its role has had one, and sync that.
//! 4. Remove the `.moving` file.
//!
//! Recovery does steps 3 and 4 for any `.moving` file. The copy in `inbox/moved/` stays: it points the sender's
//! outcome to the new role, and keeps a repeated send from being delivered again.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use super::elsewhere;
use super::finish::release;
use crate::handoff::{GIT_HANDOFF, Handoff, Priority, RoleName};
use crate::project::RoleKind;
use crate::queue::follow::state::{is_move_unfinished, moved_to};
use crate::queue::mailbox::transition::{Cause, Mail, Move, move_file, rename, restamp};
use crate::queue::mailbox::{
    CopyId, Error, Forbidden, HeldCopy, Index, LockWait, Locked, Locks, Mailbox, Result, Swarm,
};
use crate::queue::send::deliver;
use crate::store::{Folder, Overwrite, Staged, layout, sync_together};
use crate::sys::text::printable_path;

pub fn reorder(home: &Mailbox, copy: &CopyId, priority: Priority, lock_wait: LockWait) -> Result<()> {
    let locked = &mut home.lock(lock_wait)?;
    let (path, mut headers) = find_waiting(locked, copy)?;
    let mark = |handoff: &mut Handoff| handoff.mark_reordered(priority, home.clock().now());
    mark(&mut headers);
    let new_path = layout::parent(&path).join(locked.roles.standard_name(&headers, &copy.role));
    restamp(locked, &path, mark)?;
    if new_path != path {
        rename(locked, &path, &new_path, Overwrite::No)?;
    }
    Ok(locked.store.sync(layout::parent(&path))?)
}

pub fn redirect(swarm: &Swarm, home: &Mailbox, copy: &CopyId, step: &Move, lock_wait: LockWait) -> Result<()> {
    let to = &step.to;
    let target = mailbox_of(swarm, to)?;
    let mut locks = Locks::take(home, [target], lock_wait)?;
    let earlier = locks.home.index().copy(copy)?.filter(|held| held.folder == Folder::Moved);
    if let Some(held) = earlier.filter(|held| held.headers.as_ref().and_then(moved_to).as_ref() == Some(to)) {
        return finish_move(&mut locks, target, layout::file_name(&held.path));
    }
    let (path, headers) = find_waiting(&mut locks.home, copy)?;
    check_no_own_copy(lock_of(&mut locks, target)?, to, &headers, &copy.role)?;
    if let Some(error) = transfer(&mut locks, home, target, &path, step.clone())? {
        log::warn!("{} reaches {to} later: {error}", printable_path(&path));
    }
    Ok(())
}

/// Moves all the open mail of `role` to `to`, counting no attempt. Returns the ids.
pub fn reassign(swarm: &Swarm, home: &Mailbox, role: &RoleName, to: &RoleName, wait: LockWait) -> Result<Vec<String>> {
    /// The most handoffs to move in one call, since both mailboxes stay locked. The caller repeats until none is left.
    const MAX_AT_ONCE: usize = 50;
    let target = mailbox_of(swarm, to)?;
    let mut locks = Locks::take(home, [target], wait)?;
    locks.home.repair_inbox()?;
    for work in home.work_in_process()?.iter().filter(|work| work.reader.role == *role) {
        release(&mut locks.home, Mail::at(&work.path))?;
    }
    let mut ids = Vec::new();
    for path in [home.store.files_in(Folder::New.path())?, home.store.files_in(Folder::Blocked.path())?].concat() {
        if ids.len() >= MAX_AT_ONCE {
            break;
        }
        let Some(headers) = home.store.read_headers(&path)?.filter(|it| home.roles().owner(it) == Some(role)) else {
            continue;
        };
        check_no_own_copy(lock_of(&mut locks, target)?, to, &headers, role)?;
        let step = Move { to: to.clone(), priority: None, pool: None };
        transfer(&mut locks, home, target, &path, step)?.map_or(Ok(()), Err)?;
        ids.push(headers.id().to_owned());
    }
    Ok(ids)
}

fn check_no_own_copy(locked: &mut Locked, to: &RoleName, mail: &Handoff, from: &RoleName) -> Result<()> {
    let copy = CopyId { id: mail.id().to_owned(), role: to.clone() };
    if has_own_copy(locked.index(), to, mail, from)? { Err(Forbidden::AlreadyHeld(copy).into()) } else { Ok(()) }
}

/// Whether `to` has ever had a copy of `mail` other than the copy that `from` has now.
/// Two copies of one handoff must never pass through the same role, or their sender could not follow both.
pub(super) fn has_own_copy(index: &mut Index, to: &RoleName, mail: &Handoff, from: &RoleName) -> io::Result<bool> {
    let Some(held) = index.copy(&CopyId { id: mail.id().to_owned(), role: to.clone() })? else { return Ok(false) };
    let is_same_copy = held.headers.is_some_and(|headers| headers.first_holder(to) == mail.first_holder(from));
    Ok(held.folder != Folder::Moved || !is_same_copy)
}

/// An error that only delays a move: the mail has already left its old inbox, and recovery will finish the move.
type Delayed = Option<Error>;

/// Moves the waiting mail at `path` from `home` to `target`, crash-safely. Its new role must have no other copy.
pub fn transfer(locks: &mut Locks, home: &Mailbox, target: &Mailbox, path: &Path, step: Move) -> Result<Delayed> {
    let store = &home.store;
    let name = layout::file_name(path);
    let vanished = || Error::Vanished(path.to_owned());
    lock_of(locks, target)?;
    let mut moved = store.load(path)?.and_then(Result::ok).ok_or_else(vanished)?;
    // Refuse to relay mail that came from another machine: its outcome could not be reported back to its sender.
    if target.is_elsewhere() && moved.relayed_to().is_some() {
        return Err(Forbidden::RelayedTwice(moved.id().to_owned()).into());
    }
    let has_waits = !home.roles().settings.kinds.after_of(&moved).is_empty()
        || moved.is_deferred()
        || !moved.resumptions().is_empty();
    if target.is_elsewhere() && has_waits {
        return Err(Forbidden::WaitsHere(moved.id().to_owned()).into());
    }
    if target.kind() == RoleKind::Land && moved.kind() != GIT_HANDOFF {
        return Err(Forbidden::NoCommit(moved.id().to_owned()).into());
    }
    step.mark(&mut moved, home.clock().now());
    // Write the new copy first, so that a full or broken target mailbox fails the move before anything has changed.
    let (copy, new_path) = stage(target, &moved, home.roles().owner(&moved).ok_or_else(vanished)?, &step.to)?;
    if !store.exists(Folder::Moved.path())? {
        store.make_dir(Folder::Moved.path())?;
    }
    // Remove any old record of this mail in `inbox/moved/`, left if it was moved away and back before.
    store.remove_file(&Folder::Moved.join(name))?;
    store.write(&layout::moving_path(name), b"")?;
    // Always sync the inbox too: the process that created `inbox/moved/` may have crashed before its fsync.
    let unsynced = [(&**store, Folder::Outbox.path()), (store, Path::new(layout::INBOX)), copy.sync_target()];
    sync_together(&unsynced).into_iter().collect::<io::Result<()>>()?;
    move_file(lock_of(locks, home)?, path, &Cause::Moved(step))?;
    let placed = deliver::place_durably(lock_of(locks, target)?, copy, &new_path);
    let finished = placed.and_then(|()| Ok(store.remove_file(&layout::moving_path(name))?));
    Ok(finished.inspect_err(|_| home.request_recovery()).err())
}

fn find_waiting(locked: &mut Locked, copy: &CopyId) -> Result<(PathBuf, Handoff)> {
    locked.repair_inbox()?;
    let Some(HeldCopy { folder: Folder::New | Folder::Blocked, path, headers: Some(headers) }) =
        locked.index().copy(copy)?
    else {
        return Err(Forbidden::NotWaiting(copy.clone()).into());
    };
    elsewhere::reject_if_relayed(locked.mailbox, &copy.role, Some(&headers))?;
    Ok((path, headers))
}

fn mailbox_of<'a>(swarm: &'a Swarm, role: &RoleName) -> io::Result<&'a Mailbox> {
    swarm.mailbox_of(role).map(AsRef::as_ref).ok_or_else(|| io::Error::other(format!("there is no role {role}")))
}

pub(super) fn lock_of<'a, 'b>(locks: &'b mut Locks<'a>, mailbox: &Mailbox) -> Result<&'b mut Locked<'a>> {
    locks.of(mailbox).map_err(|error| match error {
        Error::Locked(path) => Error::Locked(path.clone()),
        _ => io::Error::other(format!("cannot write to {}: {error}", printable_path(mailbox.path()))).into(),
    })
}

/// Finishes an interrupted move: gives the new role its copy if it has none, and removes the `.moving` marker file.
fn finish_move(locks: &mut Locks, target: &Mailbox, name: &OsStr) -> Result<()> {
    let store = locks.home.store;
    if let Some(Ok(moved)) = store.load(&Folder::Moved.join(name))?
        && let Some((from, to)) = locks.home.roles.clone().owner(&moved).zip(moved_to(&moved))
    {
        let locked = lock_of(locks, target)?;
        let is_later = |headers: Handoff| headers.move_count() > moved.move_count();
        if let Some(held) = locked.index().copy(&CopyId { id: moved.id().to_owned(), role: to.clone() })?
            && (held.folder != Folder::Moved || held.headers.is_some_and(is_later))
        {
            locked.store.sync(layout::parent(&held.path))?;
        } else {
            let (copy, path) = stage(locked.mailbox, &moved, from, &to)?;
            locked.store.sync(copy.sync_target().1)?;
            deliver::place_durably(locked, copy, &path)?;
        }
    }
    Ok(store.remove_file(&layout::moving_path(name))?)
}

/// Stages the copy of `mail` for its new role. Returns it with the path that it will have.
fn stage<'a>(target: &'a Mailbox, mail: &Handoff, from: &RoleName, to: &RoleName) -> Result<(Staged<'a>, PathBuf)> {
    let copy = mail.moved_copy(from, to, target.clock().now());
    Ok((target.stage_copy(&copy)?, target.roles().waiting_folder(&copy).join(target.roles().standard_name(&copy, to))))
}

/// Finishes each move of mail from `home` to another role that a crash or an error interrupted.
pub(in crate::queue) fn finish_interrupted(swarm: &Swarm, home: &Mailbox) -> Result<()> {
    for entry in home.store.list(Folder::Outbox.path())? {
        let Some(name) = layout::mail_name_of_move_marker(&entry.name) else { continue };
        let new_role = || home.store.read_headers(&Folder::Moved.join(name)).map(|headers| moved_to(&headers?));
        let role = new_role()?;
        let target = role.as_ref().map_or(Ok(home), |role| mailbox_of(swarm, role))?;
        let mut locks = Locks::take(home, [target], LockWait::Brief)?;
        // Check again now that the locks are held: the process that began the move may have finished it meanwhile.
        if !is_move_unfinished(home, Path::new(name))? {
            continue;
        }
        if new_role()? != role {
            return Err(Error::Locked(home.path()));
        }
        // Drop the target's cache, since a command may have begun the move without the daemon's index seeing it.
        if !target.is_mounted() {
            lock_of(&mut locks, target)?.cache.invalidate();
        }
        // Sync `inbox/moved/` before placing the new copy, so that a crash cannot leave the mail in both inboxes.
        if role.is_some() {
            home.store.sync(Folder::Moved.path())?;
        }
        finish_move(&mut locks, target, name)?;
    }
    Ok(())
}
