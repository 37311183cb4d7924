//! Following a copy through `inbox/moved/` to the role that has it now.

use std::io;
use std::path::Path;

use crate::handoff::{Handoff, RoleName, header};
use crate::queue::mailbox::{CopyId, HeldCopy, Mailbox, Swarm};
use crate::store::{Folder, if_present, layout};

/// Where a copy has got to, through any number of moves.
pub(in crate::queue) struct Trail {
    pub copy: CopyId,
    pub held: Option<HeldCopy>,
    /// The last move may not have been finished.
    pub is_under_way: bool,
}

/// `held` is what the mailbox of `copy` has of it. This takes no lock.
pub(in crate::queue) fn follow(swarm: &Swarm, copy: CopyId, held: Option<HeldCopy>) -> io::Result<Trail> {
    let (mut trail, mut moves) = (Trail { copy, held, is_under_way: false }, 0);
    while let Some(HeldCopy { path, headers, .. }) = trail.held.take_if(|held| held.folder == Folder::Moved) {
        // An older move than the one that led here means that the mail has not come back yet.
        let Some(headers) = headers.filter(|headers| headers.move_count() > moves) else { break };
        let Some((mailbox, role)) = swarm.mailbox_of(&trail.copy.role).zip(new_role(&headers)) else { break };
        (moves, trail.is_under_way, trail.copy.role) = (headers.move_count(), is_under_way(mailbox, &path)?, role);
        if let Some(next) = swarm.mailbox_of(&trail.copy.role) {
            trail.held = if_present(next.index().and_then(|mut index| index.copy(&trail.copy)))?.flatten();
        }
    }
    Ok(trail)
}

/// Whether the mail at `path` in `inbox/moved/` may still be on its way.
pub(in crate::queue) fn is_under_way(home: &Mailbox, path: &Path) -> io::Result<bool> {
    home.store.exists(&layout::moving_path(layout::file_name(path)))
}

pub(in crate::queue) fn new_role(moved: &Handoff) -> Option<RoleName> {
    moved.get(header::MOVED_TO)?.parse().ok()
}
