//! Taking mail from a pool, and giving it back. Each is a move between two mailboxes, as `redirect` makes them.
//!
//! A member takes mail only to claim it. So any mail of a pool that waits with a member goes back, whether it was
//! put back, timed out, retried or left there by a crash.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use super::redirect::{carry, lock_of};
use super::selection::{Offer, limit, most_urgent, offers};
use crate::handoff::RoleName;
use crate::queue::mailbox::locks::Locks;
use crate::queue::mailbox::repair::{repair_inbox, tidy_in_process};
use crate::queue::mailbox::transition::{Move, clear_way_for};
use crate::queue::mailbox::{LockWait, Locked, Mailbox, Reader, Result, Swarm, Work};
use crate::store::{Folder, if_present, layout};

/// Locks a reader's mailbox, and brings in whatever of its next claim waits in a pool.
pub(in crate::queue) fn take<'a>(
    swarm: &'a Swarm,
    home: &'a Mailbox,
    reader: &'a Reader,
    lock_wait: LockWait,
) -> Result<Locked<'a>> {
    // A round is repeated only when another member has been quicker.
    while swarm.pools_of(&reader.role).next().is_some() {
        if tidy_in_process(&mut home.lock(lock_wait)?, Some(reader))?.work_of(reader) != Work::None {
            break;
        }
        let offers = offers(swarm, home, &reader.role)?;
        offers.iter().filter(|offer| offer.mailbox.is_pool()).try_for_each(|offer| clear_damaged(offer, lock_wait))?;
        let mut wanted = most_urgent(&offers, limit(home, &reader.role));
        wanted.retain(|(offer, _)| offer.mailbox.is_pool());
        if wanted.is_empty() {
            break;
        }
        let mut locks = Locks::take(home, wanted.iter().map(|(offer, _)| offer.mailbox), lock_wait)?;
        let has_own_mail = offers.first().is_some_and(|own| !own.selection.items.is_empty());
        let mut has_taken = false;
        for (Offer { holder, mailbox, .. }, item) in wanted {
            // A pool that stays locked must not keep a member from its own mail.
            if locks.of(mailbox).is_err() && has_own_mail {
                return Ok(locks.home);
            }
            let step = Move { to: reader.role.clone(), priority: None, pool: Some((*holder).clone()) };
            has_taken |= carry_if_there(&mut locks, (mailbox, home), &item.path, step)?;
        }
        if has_taken {
            return Ok(locks.home);
        }
    }
    home.lock(lock_wait)
}

/// A pool has no reader of its own to take such files out of its queue.
fn clear_damaged(offer: &Offer, lock_wait: LockWait) -> Result<()> {
    offer
        .selection
        .damaged
        .iter()
        .try_for_each(|damaged| clear_way_for(&mut offer.mailbox.lock(lock_wait)?, &damaged.path))
}

/// Returns false if the mail has left `path` since it was seen there, outside the lock.
fn carry_if_there(locks: &mut Locks, (source, target): (&Mailbox, &Mailbox), path: &Path, step: Move) -> Result<bool> {
    let locked = lock_of(locks, source)?;
    if !locked.store.exists(path)? {
        locked.index().refresh(path)?;
        return Ok(false);
    }
    carry(locks, (source, target), path, step)?.arrival().map(|()| true)
}

/// Returns to their pools the handoffs that wait with the members in `home`.
pub(in crate::queue) fn return_to_pool(swarm: &Swarm, home: &Mailbox, lock_wait: LockWait) -> Result<()> {
    for role in &home.roles().names {
        for (name, pool) in swarm.pools_of(role) {
            // A batch that was put back in a plain directory is still a directory.
            if !home.is_mounted() && home.store.list(Folder::New.path())?.iter().any(|entry| entry.is_batch()) {
                let locked = &mut home.lock(lock_wait)?;
                locked.memory.is_repaired = false;
                repair_inbox(locked)?;
            }
            let paths = home.index()?.waiting_from_pool(role, name)?;
            for path in paths {
                let step = Move { to: name.clone(), priority: None, pool: Some(name.clone()) };
                carry_if_there(&mut Locks::take(home, [pool.as_ref()], lock_wait)?, (home, pool), &path, step)?;
            }
        }
    }
    Ok(())
}

/// For whoever has just made mail wait again. What fails now is left to the daemon, or to the next command.
pub fn try_return_to_pool(swarm: &Swarm, home: &Mailbox) {
    if let Err(error) = return_to_pool(swarm, home, LockWait::Brief) {
        log::debug!("mail in {} goes back to its pool later: {error}", home.path().display());
        home.request_recovery();
    }
}

/// How many handoffs wait in the pools of `role`, going by their names.
pub fn waiting_for(swarm: &Swarm, role: &RoleName) -> io::Result<usize> {
    swarm.pools_of(role).map(|(name, pool)| waiting_in(pool, name)).sum()
}

pub fn waiting_in(pool: &Mailbox, name: &RoleName) -> io::Result<usize> {
    Ok(if_present(pool.index().and_then(|mut index| index.waiting_count(name)))?.unwrap_or(0))
}

/// The name of the first handoff that `role` could take from a pool.
pub(in crate::queue) fn first_for(swarm: &Swarm, home: &Mailbox, role: &RoleName) -> io::Result<Option<OsString>> {
    if waiting_for(swarm, role)? == 0 {
        return Ok(None);
    }
    Ok(most_urgent(&offers(swarm, home, role)?, 1).first().map(|(_, item)| layout::file_name(&item.path).to_owned()))
}
