//! Accepting mail that another tool writes or moves straight into `inbox/new/`, bypassing the outbox.

use std::path::{Path, PathBuf};

use crate::handoff::{Handoff, MAX_STORED_BYTES, RoleName, header};
use crate::queue::mailbox::{Error, Forbidden, LockWait, Locked, Mailbox, Result, Swarm};
use crate::store::{Folder, Overwrite, layout};

/// Stores `text` at the inbox path `path`, atomically and durably. The next claim moves an invalid text to `failed/`.
pub fn receive(swarm: &Swarm, mailbox: &Mailbox, path: &Path, text: &[u8], lock_wait: LockWait) -> Result<()> {
    if let Ok(handoff) = Handoff::parse(text)
        && let Some(holder) = holder_in_other_worktree(swarm, mailbox, &handoff, path)
    {
        return Err(Forbidden::HeldElsewhere(holder).into());
    }
    store_in_inbox(&mut mailbox.lock(lock_wait)?, path, text)
}

/// Moves a file from elsewhere in this store into `inbox/new/`, with the same checks as for newly arrived mail.
pub(in crate::queue) fn receive_file(locked: &mut Locked, from: &Path, to: &Path) -> Result<()> {
    let text = locked.store.read(from)?.ok_or_else(|| Error::Vanished(from.to_owned()))?;
    if text.len() > MAX_STORED_BYTES {
        return Err(Forbidden::TooLarge(from.to_owned()).into());
    }
    store_in_inbox(locked, to, &text)?;
    Ok(locked.store.remove_file(from)?)
}

/// Returns the role in another worktree that still has this handoff in its inbox, if any. The caller then refuses it:
/// `mv` between mailboxes copies and then deletes, and since mail cannot be deleted, both roles would have it.
fn holder_in_other_worktree(swarm: &Swarm, mailbox: &Mailbox, handoff: &Handoff, path: &Path) -> Option<RoleName> {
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
            None => path = unique_inbox_path(locked, &path, &handoff, &role)?,
        }
    }
    // Only a non-empty file counts as a name clash: some tools create an empty file, close it, and write it later.
    if locked.store.stat(&path)?.is_some_and(|stat| stat.len > 0) {
        return Err(Forbidden::NameTaken(path).into());
    }
    locked.store.stage_durably(text)?.place(&path, Overwrite::Yes)?;
    locked.index().refresh(&path)?;
    Ok(locked.store.sync(Folder::New.path())?)
}

/// Returns `path`, or the handoff's standard name if other mail already uses the given name.
fn unique_inbox_path(locked: &Locked, path: &Path, handoff: &Handoff, role: &RoleName) -> Result<PathBuf> {
    let store = locked.store;
    let name = layout::file_name(path);
    // Check if claimed or completed mail has this name: the clash would keep the new mail from moving there.
    let is_reused = store.exists(&Folder::InProcess.join(name))? || store.exists(&Folder::Completed.join(name))?;
    // Check if another role's copy has this name: SwarmForge's daemon names all copies alike, even in a shared inbox.
    let is_other_roles = locked.roles.is_shared()
        && store.stat(path)?.is_some_and(|stat| stat.len > 0)
        && locked.roles.owner_at(store, path)? != Some(role);
    if is_reused || is_other_roles {
        return Ok(Folder::New.join(locked.roles.standard_name(handoff, role)));
    }
    Ok(path.to_owned())
}
