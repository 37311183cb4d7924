//! Following a copy through its moves between roles, and finding the notice of its end.

use std::io;
use std::path::Path;

use crate::handoff::{Handoff, Notice, Notify, Report, RoleName, header};
use crate::project::RoleKind;
use crate::queue::mailbox::failed::FailedWork;
use crate::queue::mailbox::{CopyId, CopyState, HeldCopy, Mailbox, Swarm};
use crate::store::{Folder, layout};

/// The current location and state of a copy, which may have been moved from role to role.
pub(in crate::queue) struct Located {
    pub copy: CopyId,
    pub held: Option<HeldCopy>,
    pub state: CopyState,
    pub failure: Option<FailedWork>,
}

/// Finds where `copy` is now, following its moves between roles without a lock. `held` is its first role's file.
pub(in crate::queue) fn locate(swarm: &Swarm, mut copy: CopyId, mut held: Option<HeldCopy>) -> io::Result<Located> {
    let mut moves = 0;
    let mut is_in_transit = false;
    while let Some(HeldCopy { path, headers, .. }) = held.take_if(|held| held.folder == Folder::Moved) {
        // Stop at a record older than the move just followed: the mail is returning to this role and has not arrived.
        let Some(headers) = headers.filter(|headers| headers.move_count() > moves) else { break };
        let Some((mailbox, role)) = swarm.mailbox_of(&copy.role).zip(moved_to(&headers)) else { break };
        moves = headers.move_count();
        is_in_transit = is_move_unfinished(mailbox, &path)?;
        copy.role = role;
        if let Some(next) = swarm.mailbox_of(&copy.role) {
            held = next.query_index(|index| index.copy(&copy))?;
        }
    }
    let (state, failure) = match held.as_ref().zip(swarm.mailbox_of(&copy.role)) {
        Some((held, mailbox)) => CopyState::of(mailbox, held.folder, &held.path, held.headers.as_ref())?,
        None if is_in_transit => (CopyState::Waiting, None),
        None => (CopyState::NotHeld, None),
    };
    Ok(Located { copy, held, state, failure })
}

/// Whether the mail at `path` in `inbox/moved/` may not have reached its new role yet.
pub(in crate::queue) fn is_move_unfinished(home: &Mailbox, path: &Path) -> io::Result<bool> {
    home.store.exists(&layout::moving_path(layout::file_name(path)))
}

pub(in crate::queue) fn moved_to(moved: &Handoff) -> Option<RoleName> {
    moved.get(header::MOVED_TO)?.parse().ok()
}

/// Returns the notice that the end of `copy` calls for, if any. `failure` is its report, or `None` if it is done.
pub fn notice_of<'a>(
    swarm: &Swarm,
    mailbox: &Mailbox,
    copy: &'a Handoff,
    failure: Option<&Report>,
) -> Option<Notice<'a>> {
    let is_wanted = match (swarm.project.settings.kinds.notify_of(copy), failure) {
        (notify, None) => notify == Notify::Ended,
        (_, Some(report)) if report.is_cancelled_with_line() => false,
        (Notify::None, Some(_)) => mailbox.kind() == RoleKind::Land && !copy.is_notice(),
        (_, Some(_)) => true,
    };
    if !(is_wanted && swarm.policy.we_deliver()) {
        return None;
    }
    // Notify only senders on this machine. A remote sender's own machine notifies it, once the result is relayed there.
    let is_here = |sender: &RoleName| swarm.receiving_mailbox_of(sender).is_some_and(|mailbox| !mailbox.is_elsewhere());
    let sender = copy.sender().parse().ok().filter(is_here)?;
    Some(Notice { copy, holder: mailbox.roles().owner(copy)?.clone(), sender, reason: failure.map(Report::reason) })
}
