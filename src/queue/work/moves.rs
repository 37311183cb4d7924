//! What `mv`, `rm`, `mkdir` and `rmdir` may do in a mounted mailbox.

use std::io;
use std::path::Path;

use super::finish::{FailedAttempt, put_back};
use crate::handoff::{Report, starts_with_id_header};
use crate::queue::mailbox::transition::{Cause, Mail, rename_durably, transition};
use crate::queue::mailbox::{Forbidden, LockWait, Locked, Mailbox, Result, pause};
use crate::queue::send::arrive::receive_file;
use crate::store::{Entry, FileKind, Folder, Overwrite, layout};

/// Handles a rename in a mounted mailbox, other than a send. Moving mail makes a state transition, if one is allowed.
pub fn rename(mailbox: &Mailbox, from: &Path, to: &Path, overwrite: Overwrite, lock_wait: LockWait) -> Result<()> {
    let source = Entry::of(from);
    let target = Entry::of(to);
    if source == Entry::StandardDir || target == Entry::StandardDir {
        let dir = if source == Entry::StandardDir { from } else { to };
        return Err(Forbidden::StandardDir(dir.to_owned()).into());
    }
    let locked = &mut mailbox.lock(lock_wait)?;
    let is_dir = locked.store.disk().stat(from)?.kind == FileKind::Directory;
    let touches_mail = if is_dir {
        source.is_among_mail() || target.is_among_mail()
    } else {
        source.is_protected() || target.is_protected() || is_accepted_send(locked, from, source)?
    };
    if !touches_mail {
        if [source, target].iter().any(|entry| matches!(entry, Entry::Outgoing | Entry::Mail { .. })) {
            return Ok(rename_durably(locked, from, to, overwrite)?);
        }
        return Ok(locked.store.rename(from, to, overwrite)?);
    }
    locked.repair_inbox()?;
    let mail = match source {
        Entry::Mail { .. } => Some(Mail::File(from)),
        Entry::Batch(_) if is_dir => Some(Mail::Batch(from)),
        _ => None,
    };
    if from.file_name() == to.file_name()
        && let Some(mail) = mail
        && let Some(cause) = cause_of_move(locked, mail, from, to)
    {
        let is_empty_batch = is_dir && locked.store.exists(to)? && locked.store.list(to)?.is_empty();
        if locked.store.exists(to)? && !is_empty_batch {
            return Err(Forbidden::NameTaken(to.to_owned()).into());
        }
        match cause {
            Cause::PutBack => return put_back(locked, mail, &FailedAttempt::default()).map(drop),
            Cause::Claimed { .. } => check_not_paused(locked, from)?,
            _ => {}
        }
        return transition(locked, mail, layout::parent(to), &cause).map(drop);
    }
    let is_plain_file = !is_dir && !source.is_protected();
    if is_plain_file && target.is_protected() && locked.store.exists(to)? {
        replace_mail(locked, from, to, overwrite)
    } else if is_plain_file && target.is_arrival() {
        receive_file(locked, from, to)
    } else if !locked.roles.policy.we_deliver() {
        Ok(rename_durably(locked, from, to, overwrite)?)
    } else if mail.is_some() && from.starts_with(Folder::Completed.path()) {
        Err(Forbidden::AlreadyDone(from.to_owned()).into())
    } else {
        Err(Forbidden::NoSuchMove { from: from.to_owned(), to: to.to_owned() }.into())
    }
}

fn check_not_paused(locked: &Locked, path: &Path) -> Result<()> {
    match locked.roles.owner_at(locked.store, path)? {
        Some(role) if pause::is_paused(locked.mailbox, role)? => Err(Forbidden::Paused(role.clone()).into()),
        _ => Ok(()),
    }
}

/// Returns the transition (such as a claim) that a `mv` of `mail` stands for, or `None` if the move is not allowed.
fn cause_of_move(locked: &Locked, mail: Mail, from: &Path, to: &Path) -> Option<Cause> {
    let now = locked.mailbox.clock().now();
    let completed = Cause::completed_at(now);
    let failed = Cause::Failed(Report::for_move_to_failed(from, now));
    let causes = [Cause::Claimed { worker: None }, completed, Cause::PutBack, Cause::Restored, failed];
    causes.into_iter().find(|cause| cause.allows(mail, layout::parent(to)))
}

/// Renames a new file over mail with the same id, which is how other tools edit headers.
fn replace_mail(locked: &mut Locked, from: &Path, to: &Path, overwrite: Overwrite) -> Result<()> {
    let load = |path: &Path| Ok::<_, io::Error>(locked.store.load(path)?.and_then(Result::ok));
    match load(from)?.zip(load(to)?).filter(|(new, old)| new.id() == old.id()) {
        Some((new, old)) if new.priority() != old.priority() && Entry::of(to).is_arrival() => {
            Err(Forbidden::PriorityEdit(to.to_owned()).into())
        }
        Some(_) => Ok(rename_durably(locked, from, to, overwrite)?),
        None if from.file_name() == to.file_name() => Err(Forbidden::NameTaken(to.to_owned()).into()),
        None => Err(Forbidden::ProtectedMail(to.to_owned()).into()),
    }
}

/// Deletes a file. Archived mail may be deleted, but not by git: `git clean` would delete it by accident.
pub fn unlink(mailbox: &Mailbox, path: &Path, is_by_git: impl Fn() -> bool, lock_wait: LockWait) -> Result<()> {
    let locked = &mut mailbox.lock(lock_wait)?;
    let entry = Entry::of(path);
    let is_protected = if entry == Entry::Archived { is_by_git() } else { entry.is_protected() };
    if locked.roles.policy.protects_mail && (is_protected || is_accepted_send(locked, path, entry)?) {
        return Err(Forbidden::ProtectedMail(path.to_owned()).into());
    }
    locked.store.disk().stat(path)?;
    locked.store.remove_file(path)?;
    Ok(locked.index().refresh(path)?)
}

/// Whether `path` is an accepted send that a disk error has kept in the outbox.
fn is_accepted_send(locked: &Locked, path: &Path, entry: Entry) -> io::Result<bool> {
    Ok(entry == Entry::Outgoing
        && locked.roles.policy.we_deliver()
        && locked.store.disk().stat(path)?.kind == FileKind::File
        && locked.store.read(path)?.is_some_and(|text| starts_with_id_header(&text)))
}

/// Whether another tool may create a mail file at `path`, and write it in place.
pub fn may_write_in_place(mailbox: &Mailbox, path: &Path) -> bool {
    matches!(Entry::of(path), Entry::Mail { folder: Folder::Sent | Folder::InProcess, in_batch: false })
        && !mailbox.roles().policy.we_deliver()
}

/// Syncs a mail file that another tool wrote in place, since that tool is about to delete the only other copy.
pub fn sync_written_file(mailbox: &Mailbox, path: &Path) -> Result<()> {
    mailbox.store.sync(path)?;
    mailbox.store.sync(layout::parent(path))?;
    Ok(mailbox.refresh([path])?)
}

/// Calls `make` to create the directory `path`, if a directory is allowed there.
pub fn make_dir(mailbox: &Mailbox, path: &Path, wait: LockWait, make: impl FnOnce() -> io::Result<()>) -> Result<()> {
    let entry = Entry::of(path);
    if entry.is_protected() || entry == Entry::Batch(Folder::New) {
        return Err(Forbidden::ReservedForMail(path.to_owned()).into());
    }
    let mut locked = mailbox.lock(wait)?;
    make()?;
    if let Entry::Batch(folder) = entry {
        locked.index().refresh(path)?;
        locked.store.sync(folder.path())?;
    }
    Ok(())
}

pub fn remove_dir(mailbox: &Mailbox, path: &Path, lock_wait: LockWait) -> Result<()> {
    match Entry::of(path) {
        Entry::StandardDir => Err(Forbidden::StandardDir(path.to_owned()).into()),
        Entry::SequenceLock => Ok(mailbox.lock(lock_wait)?.release_sequence_lock()?),
        _ => {
            let mut locked = mailbox.lock(lock_wait)?;
            locked.store.remove_dir(path)?;
            Ok(locked.index().refresh(path)?)
        }
    }
}

/// Removes a `sequence.lock` whose holder has died, so that a script which is waiting for the lock can go on.
pub fn break_abandoned_lock(mailbox: &Mailbox, lock_wait: LockWait) -> Result<()> {
    Ok(mailbox.lock(lock_wait)?.break_abandoned_lock()?)
}
