//! Taking mail from a pool, and returning it. Both are moves between two mailboxes, made by `redirect`.
//!
//! A member takes mail only in order to claim it. So pool mail that is waiting in a member's inbox always returns
//! to the pool, whether it was put back, timed out, retried or left there by a crash.

use std::io;
use std::path::Path;

use super::redirect::{lock_of, transfer};
use crate::handoff::RoleName;
use crate::queue::mailbox::transition::Move;
use crate::queue::mailbox::{LockWait, Locks, Mailbox, Result, Swarm};
use crate::store::Folder;

/// Moves the mail at `path` from one mailbox to another. Returns false if another process has taken it already.
pub(super) fn try_transfer(locks: &mut Locks, from: &Mailbox, to: &Mailbox, path: &Path, step: Move) -> Result<bool> {
    let locked = lock_of(locks, from)?;
    if !locked.store.exists(path)? {
        locked.index().refresh_external(path)?;
        return Ok(false);
    }
    transfer(locks, from, to, path, step)?.map_or(Ok(true), Err)
}

/// Moves unclaimed pool mail from the members' inbox in `home` back to the pool that it came from.
pub(in crate::queue) fn return_to_pool(swarm: &Swarm, home: &Mailbox, lock_wait: LockWait) -> Result<()> {
    for role in &home.roles().names {
        for (name, pool) in swarm.pools_of(role) {
            // Without a mount, a batch that was put back stays a directory, so unpack it to find the mail inside.
            if !home.is_mounted() && home.store.list(Folder::New.path())?.iter().any(|entry| entry.is_batch()) {
                let locked = &mut home.lock(lock_wait)?;
                locked.cache.is_repaired = false;
                locked.repair_inbox()?;
            }
            let paths = home.index()?.find_waiting(role, |facts| facts.pool.as_ref() == Some(name))?;
            for path in paths {
                let step = Move { to: name.clone(), priority: None, pool: Some(name.clone()) };
                try_transfer(&mut Locks::take(home, [pool.as_ref()], lock_wait)?, home, pool, &path, step)?;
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
    pool.query_index(|index| index.waiting_count(name))
}
