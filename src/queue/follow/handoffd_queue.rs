//! Listing the sends in the main checkout that SwarmForge's daemon, `handoffd`, has refused or has yet to deliver.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::lookup::MailFile;
use crate::handoff::{GIT_HANDOFF, Handoff, RoleName, header};
use crate::queue::mailbox::{Mailbox, Swarm};
use crate::store::{FileKind, Folder, if_present, is_covered_by_mount, layout};
use crate::swarmforge::board;

pub struct QueuedSend<'a> {
    pub mailbox: &'a Mailbox,
    pub path: PathBuf,
    pub headers: Handoff,
    pub awaits_approval: bool,
}

impl QueuedSend<'_> {
    pub fn age(&self) -> Option<Duration> {
        self.mailbox.clock().now().duration_since(self.headers.time(header::CREATED_AT)?).try_into().ok()
    }
}

/// Lists the sends that wait for SwarmForge's daemon, oldest first. Returns none when handoff-fs delivers the mail.
pub fn queued_sends(swarm: &Swarm) -> io::Result<Vec<QueuedSend<'_>>> {
    if swarm.policy.we_deliver() {
        return Ok(Vec::new());
    }
    let mut sends = Vec::new();
    for mailbox in swarm.mailboxes() {
        match if_present(mailbox.index().map(drop)) {
            Ok(Some(())) => {}
            // Skip a store that a mount hides, and fail on other errors. Commands get a hidden list from the mount.
            Err(error) if !is_covered_by_mount(&error) => return Err(error),
            _ => continue,
        }
        // List the outbox twice so as to miss no send: mail moves to `pending_approval/` and then back to the outbox.
        let mut paths = BTreeSet::new();
        for dir in [Folder::Outbox.path(), Path::new(board::PENDING_APPROVAL), Folder::Outbox.path()] {
            paths.extend(mailbox.store.files_in(dir)?);
        }
        for path in paths {
            let awaits_approval = path.starts_with(board::PENDING_APPROVAL);
            let Some(headers) = mailbox.store.read_headers(&path)? else { continue };
            sends.push(QueuedSend { mailbox, path, headers, awaits_approval });
        }
    }
    sends.sort_by_key(|send| send.headers.time(header::CREATED_AT));
    Ok(sends)
}

/// Lists the files in `failed/` that are the concern of the roles of `home`.
///
/// SwarmForge's helpers send every role's mail through the main checkout's outbox. So what its daemon refuses ends in
/// that `failed/`, whoever sent it.
pub fn failed_files_of<'a>(swarm: &'a Swarm, home: &'a Mailbox) -> io::Result<Vec<MailFile<'a>>> {
    let root = &swarm.project.checkout.root;
    let main = swarm
        .mailbox(root)
        .filter(|main| !swarm.policy.we_deliver() && home.worktree != *root && main.locate().is_ok());
    let mut files = Vec::new();
    for mailbox in std::iter::once(home).chain(main.map(AsRef::as_ref)) {
        for entry in mailbox.store.list(Folder::Failed.path())? {
            let path = Folder::Failed.join(&entry.name);
            if entry.kind != FileKind::File || layout::strip_error_suffix(&entry.name).is_some() {
                continue;
            }
            let is_in_common_outbox = !swarm.policy.we_deliver() && mailbox.worktree == *root;
            let headers = if is_in_common_outbox { mailbox.store.read_headers(&path)? } else { None };
            let sender =
                headers.filter(|it| it.get(header::RECIPIENT).is_none()).and_then(|it| it.sender().parse().ok());
            let owner = sender.and_then(|sender| swarm.mailbox_of(&sender)).map_or(mailbox, AsRef::as_ref);
            if owner.worktree == home.worktree {
                files.push(MailFile { mailbox, folder: Folder::Failed, path });
            }
        }
    }
    Ok(files)
}

/// Returns the absolute paths of the undelivered `git_handoff` sends that keep `role` from claiming new work.
pub fn sends_blocking_claims(swarm: &Swarm, role: &RoleName) -> io::Result<Vec<PathBuf>> {
    if !swarm.policy.has_board {
        return Ok(Vec::new());
    }
    let is_blocking = |send: &QueuedSend| send.headers.sender() == role.as_str() && send.headers.kind() == GIT_HANDOFF;
    let blocking = queued_sends(swarm)?.into_iter().filter(is_blocking);
    Ok(blocking.map(|send| send.mailbox.absolute_path(&send.path)).collect())
}

pub fn failing_deliveries(mailbox: &Mailbox) -> io::Result<Vec<PathBuf>> {
    if mailbox.roles().policy.has_board { board::failing_deliveries(&mailbox.store) } else { Ok(Vec::new()) }
}
