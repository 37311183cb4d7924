//! Sends that SwarmForge's daemon has not delivered yet. Its helper queues them all in the main checkout's outbox.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::handoff::{GIT_HANDOFF, Handoff, RoleName, header};
use crate::queue::mailbox::{Mailbox, Swarm};
use crate::store::{Folder, if_present, is_covered};
use crate::swarmforge::board;

pub struct Held<'a> {
    pub mailbox: &'a Mailbox,
    pub path: PathBuf,
    pub headers: Handoff,
    pub awaits_approval: bool,
}

impl Held<'_> {
    pub fn age(&self) -> Option<Duration> {
        self.mailbox.clock().now().duration_since(self.headers.time(header::CREATED_AT)?).try_into().ok()
    }
}

/// Oldest first. It is empty where we do the delivering.
pub fn all(swarm: &Swarm) -> io::Result<Vec<Held<'_>>> {
    let mut held = Vec::new();
    for mailbox in swarm.mailboxes().filter(|_| !swarm.policy.we_deliver()) {
        match if_present(mailbox.index().map(drop)) {
            Ok(None) => continue,
            // A command cannot see beneath a mount. Where it matters, it asks through one.
            Err(error) if is_covered(&error) => continue,
            reached => reached.map(drop)?,
        }
        // The outbox comes first and last, since mail goes from there to be approved, and then back.
        let mut paths = Vec::new();
        for dir in [Folder::Outbox.path(), Path::new(board::PENDING_APPROVAL), Folder::Outbox.path()] {
            paths.extend(mailbox.store.files_in(dir)?);
        }
        paths.sort_unstable();
        paths.dedup();
        for path in paths {
            let awaits_approval = path.starts_with(board::PENDING_APPROVAL);
            held.extend(mailbox.read_headers(&path)?.map(|headers| Held { mailbox, path, headers, awaits_approval }));
        }
    }
    held.sort_by_key(|one| one.headers.time(header::CREATED_AT));
    Ok(held)
}

/// The absolute paths of the sends that keep `role` from taking new work.
pub fn blocking_claims_of(swarm: &Swarm, role: &RoleName) -> io::Result<Vec<PathBuf>> {
    if !swarm.policy.has_board {
        return Ok(Vec::new());
    }
    let own = all(swarm)?
        .into_iter()
        .filter(|one| one.headers.sender() == role.as_str() && one.headers.kind() == GIT_HANDOFF);
    Ok(own.map(|one| one.mailbox.absolute(&one.path)).collect())
}

pub fn failing_deliveries(mailbox: &Mailbox) -> io::Result<Vec<PathBuf>> {
    if mailbox.roles().policy.has_board { board::failing_deliveries(&mailbox.store) } else { Ok(Vec::new()) }
}
