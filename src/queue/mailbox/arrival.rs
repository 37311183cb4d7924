//! Chooses the folder in which a new copy is put.

use std::io;

use super::Locked;
use crate::handoff::Handoff;
use crate::store::Folder;

impl Locked<'_> {
    /// Returns the folder for `copy`, and stamps the copy if it is to be no task of its own.
    pub(in crate::queue) fn folder_for_arrival(&self, copy: &mut Handoff) -> io::Result<Folder> {
        if self.is_for_deferred_task(copy)? {
            copy.mark_given(self.mailbox.clock().now());
            return Ok(Folder::Completed);
        }
        Ok(self.roles.waiting_folder(copy))
    }

    /// Whether `copy` is a notice or an answer for mail that was sent by a task that its recipient has deferred.
    pub(in crate::queue) fn is_for_deferred_task(&self, copy: &Handoff) -> io::Result<bool> {
        if copy.replies_to_tasks().next().is_none() || !self.roles.settings.kinds.after_of(copy).is_empty() {
            return Ok(false);
        }
        let dir = Folder::Blocked.path();
        for entry in self.store.list(dir)? {
            if self.store.id_at(dir, &entry.name)?.is_some_and(|id| copy.replies_to_tasks().any(|task| task == id))
                && let Some(task) = self.store.read_headers(&dir.join(&entry.name))?
                && task.is_deferred()
                && self.roles.owner(&task) == self.roles.owner(copy)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
