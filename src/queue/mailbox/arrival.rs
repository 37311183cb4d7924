//! Chooses the folder in which a new copy is put.

use std::io;

use super::{CopyId, HeldCopy, Locked, Mailbox, Swarm};
use crate::handoff::{Handoff, RoleName};
use crate::store::Folder;

impl Locked<'_> {
    /// Returns the folder for `copy`, and stamps the copy if it is to be no task of its own.
    pub(in crate::queue) fn folder_for_arrival(&mut self, swarm: &Swarm, copy: &mut Handoff) -> io::Result<Folder> {
        if self.is_for_deferred_task(Some(swarm), copy)? {
            copy.mark_given(self.mailbox.clock().now());
            return Ok(Folder::Completed);
        }
        Ok(self.roles.waiting_folder(copy))
    }

    /// Whether `copy` is a notice or an answer for mail that its recipient has sent for a task which is now deferred.
    /// With a `swarm`, the task is followed to any role that has it now, such as another member of a pool.
    pub(in crate::queue) fn is_for_deferred_task(&mut self, swarm: Option<&Swarm>, copy: &Handoff) -> io::Result<bool> {
        let roles = self.roles.clone();
        let Some(role) = roles.owner(copy).filter(|_| roles.settings.kinds.after_of(copy).is_empty()) else {
            return Ok(false);
        };
        for id in copy.replies_to_tasks() {
            let held = self.index().copy(&CopyId { id: id.to_owned(), role: role.clone() })?;
            let is_deferred = match held {
                Some(HeldCopy { folder: Folder::Blocked, headers: Some(task), .. }) => task.is_deferred(),
                // A mailbox that cannot be read only makes the copy a task of its own.
                Some(HeldCopy { folder: Folder::Moved, headers: Some(task), .. }) => swarm
                    .into_iter()
                    .flat_map(Swarm::mailboxes)
                    .any(|it| has_deferred(it, &task, role).unwrap_or(false)),
                _ => false,
            };
            if is_deferred {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Whether `mailbox` has, deferred, the copy that has left `role` as `moved`. It takes no lock, since the caller has one.
fn has_deferred(mailbox: &Mailbox, moved: &Handoff, role: &RoleName) -> io::Result<bool> {
    let (store, dir) = (&mailbox.store, Folder::Blocked.path());
    mailbox.locate()?;
    for entry in store.list(dir)? {
        if store.id_at(dir, &entry.name)?.as_deref() == Some(moved.id())
            && let Some(task) = store.read_headers(&dir.join(&entry.name))?
            && task.is_deferred()
            && mailbox.roles().owner(&task).is_some_and(|owner| task.first_holder(owner) == moved.first_holder(role))
        {
            return Ok(true);
        }
    }
    Ok(false)
}
