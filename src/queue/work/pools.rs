//! Taking mail from a pool, and returning it. Both are moves between two mailboxes, made by `redirect`.
//!
//! A member takes mail only in order to claim it. So pool mail that is waiting in a member's inbox always returns
//! to the pool, whether it was put back, timed out, retried or left there by a crash.

use std::io;
use std::path::Path;

use super::redirect::{lock_of, transfer};
use super::selection::{Offer, claim_limit, most_urgent, offers};
use crate::handoff::RoleName;
use crate::queue::follow::state::query_index;
use crate::queue::mailbox::repair::{repair_in_process, repair_inbox};
use crate::queue::mailbox::transition::{Move, quarantine_if_damaged};
use crate::queue::mailbox::{LockWait, Locked, Locks, Mailbox, Reader, Result, Swarm, Work};
use crate::store::Folder;

/// Locks a reader's mailbox, and moves into it any mail for its next claim that is waiting in a pool.
pub(super) fn fetch<'a>(swarm: &'a Swarm, home: &'a Mailbox, reader: &'a Reader, wait: LockWait) -> Result<Locked<'a>> {
    // The loop repeats only when another member took the mail first.
    while swarm.pools_of(&reader.role).next().is_some() {
        if repair_in_process(&mut home.lock(wait)?, Some(reader))?.work_of(reader) != Work::None {
            break;
        }
        let offers = offers(swarm, home, &reader.role)?;
        // A pool has no reader of its own to quarantine its damaged files.
        for offer in offers.iter().filter(|offer| offer.mailbox.is_pool()) {
            for damaged in &offer.candidates.damaged {
                quarantine_if_damaged(&mut offer.mailbox.lock(wait)?, &damaged.path)?;
            }
        }
        let mut wanted = most_urgent(&offers, claim_limit(home, &reader.role));
        wanted.retain(|(offer, _)| offer.mailbox.is_pool());
        if wanted.is_empty() {
            break;
        }
        let mut locks = Locks::take(home, wanted.iter().map(|(offer, _)| offer.mailbox), wait)?;
        let has_own_mail = offers.first().is_some_and(|own| !own.candidates.items.is_empty());
        let mut has_taken = false;
        for (Offer { holder, mailbox, .. }, item) in wanted {
            // A pool that stays locked must not keep a member from its own mail.
            if locks.of(mailbox).is_err() && has_own_mail {
                return Ok(locks.home);
            }
            let step = Move { to: reader.role.clone(), priority: None, pool: Some((*holder).clone()) };
            has_taken |= transfer_if_present(&mut locks, mailbox, home, &item.path, step)?;
        }
        if has_taken {
            return Ok(locks.home);
        }
    }
    home.lock(wait)
}

/// Moves the mail at `path`. Returns false if it has gone since it was selected, which was done without the lock.
fn transfer_if_present(locks: &mut Locks, home: &Mailbox, target: &Mailbox, path: &Path, step: Move) -> Result<bool> {
    let locked = lock_of(locks, home)?;
    if !locked.store.exists(path)? {
        locked.index().refresh(path)?;
        return Ok(false);
    }
    transfer(locks, home, target, path, step)?.map_or(Ok(true), Err)
}

/// Returns to their pools the handoffs that wait with the members in `home`.
pub(in crate::queue) fn return_to_pool(swarm: &Swarm, home: &Mailbox, lock_wait: LockWait) -> Result<()> {
    for role in &home.roles().names {
        for (name, pool) in swarm.pools_of(role) {
            // A batch that was put back in a plain directory is still a directory.
            if !home.is_mounted() && home.store.list(Folder::New.path())?.iter().any(|entry| entry.is_batch()) {
                let locked = &mut home.lock(lock_wait)?;
                locked.cache.is_repaired = false;
                repair_inbox(locked)?;
            }
            let paths = home.index()?.waiting_from_pool(role, name)?;
            for path in paths {
                let step = Move { to: name.clone(), priority: None, pool: Some(name.clone()) };
                transfer_if_present(&mut Locks::take(home, [pool.as_ref()], lock_wait)?, home, pool, &path, step)?;
            }
        }
    }
    Ok(())
}

/// Returns mail to its pools after a put back or a retry. On an error, the daemon or the next command tries again.
pub fn try_return_to_pool(swarm: &Swarm, home: &Mailbox) {
    if let Err(error) = return_to_pool(swarm, home, LockWait::Brief) {
        log::debug!("mail in {} goes back to its pool later: {error}", home.path().display());
        home.request_recovery();
    }
}

/// Counts the handoffs that are waiting in the pools of `role`, by their file names.
pub fn count_for_role(swarm: &Swarm, role: &RoleName) -> io::Result<usize> {
    swarm.pools_of(role).map(|(name, pool)| count_in_pool(pool, name)).sum()
}

pub fn count_in_pool(pool: &Mailbox, name: &RoleName) -> io::Result<usize> {
    query_index(pool, |index| index.waiting_count(name))
}
