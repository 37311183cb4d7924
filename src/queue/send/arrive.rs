//! Mail that another tool puts straight into `inbox/new/`.

use std::path::{Path, PathBuf};

use crate::handoff::{Handoff, MAX_STORED_BYTES, RoleName, header};
use crate::queue::mailbox::{Error, Forbidden, LockWait, Locked, Mailbox, Result, Swarm};
use crate::store::{Folder, Overwrite, layout};

/// Stores `text` at `path`, atomically and durably. If the text is not a handoff, the next claim quarantines it.
pub fn receive(swarm: &Swarm, mailbox: &Mailbox, path: &Path, text: &[u8], lock_wait: LockWait) -> Result<()> {
    if let Ok(handoff) = Handoff::parse(text)
        && let Some(holder) = other_holder(swarm, mailbox, &handoff, path)
    {
        return Err(Forbidden::HeldElsewhere(holder).into());
    }
    store_in_inbox(&mut mailbox.lock(lock_wait)?, path, text)
}

/// Receives a file that is already in this store, and removes the original.
pub(in crate::queue) fn receive_file(locked: &mut Locked, from: &Path, to: &Path) -> Result<()> {
    let text = locked.store.read(from)?.ok_or_else(|| Error::Vanished(from.to_owned()))?;
    if text.len() > MAX_STORED_BYTES {
        return Err(Forbidden::TooLarge(from.to_owned()).into());
    }
    store_in_inbox(locked, to, &text)?;
    Ok(locked.store.remove_file(from)?)
}

/// The role in another worktree that still has this copy in its inbox, if any.
/// `mv` between two mailboxes copies and then deletes. The deletion would be refused, so the copy must be too.
fn other_holder(swarm: &Swarm, mailbox: &Mailbox, handoff: &Handoff, path: &Path) -> Option<RoleName> {
    let local = mailbox.roles();
    let addressees = handoff.get(header::RECIPIENT).map_or_else(|| handoff.recipients().collect(), |one| vec![one]);
    if !swarm.policy.protects_mail || addressees.iter().any(|name| local.role(name).is_some()) {
        return None;
    }
    let name = layout::file_name(path);
    let held_by =
        |role: &RoleName| swarm.mailbox_of(role)?.index().ok()?.load_copy(handoff.id(), role, name, None).ok()?;
    let mut roles = addressees.into_iter().filter_map(|name| name.parse().ok());
    roles.find(|role| held_by(role).is_some_and(|held| held.path.starts_with(layout::INBOX)))
}

fn store_in_inbox(locked: &mut Locked, path: &Path, text: &[u8]) -> Result<()> {
    let mut path = path.to_owned();
    if let Ok(handoff) = Handoff::parse(text)
        && !handoff.id().is_empty()
        && let Some(role) = locked.roles.owner(&handoff).cloned()
    {
        match locked.index().load_copy(handoff.id(), &role, layout::file_name(&path), None)? {
            Some(held) if handoff.is_repeat_of(&held.handoff) || !locked.roles.policy.we_deliver() => return Ok(()),
            Some(held) => return Err(Forbidden::NameTaken(held.path).into()),
            None => path = usable_path(locked, &path, &handoff, &role)?,
        }
    }
    // Some tools create a file, close it, and only then write it.
    if locked.store.stat(&path)?.is_some_and(|stat| stat.len > 0) {
        return Err(Forbidden::NameTaken(path).into());
    }
    locked.store.stage_durably(text)?.place(&path, Overwrite::Yes)?;
    locked.index().refresh(&path)?;
    Ok(locked.store.sync(Folder::New.path())?)
}

/// Returns `path`, or the handoff's standard name if other mail already uses the given name.
fn usable_path(locked: &Locked, path: &Path, handoff: &Handoff, role: &RoleName) -> Result<PathBuf> {
    let store = locked.store;
    let name = layout::file_name(path);
    // Mail with the name of earlier mail could never be claimed or completed.
    let is_reused = store.exists(&Folder::InProcess.join(name))? || store.exists(&Folder::Completed.join(name))?;
    // SwarmForge's daemon gives every copy one name, even for roles that share this inbox.
    let is_other_roles = locked.roles.is_shared()
        && store.stat(path)?.is_some_and(|stat| stat.len > 0)
        && locked.roles.owner_at(store, path)? != Some(role);
    if is_reused || is_other_roles {
        return Ok(Folder::New.join(locked.roles.standard_name(handoff, role)));
    }
    Ok(path.to_owned())
}
