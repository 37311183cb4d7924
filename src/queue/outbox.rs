//! Sending what lies in an outbox: left by a crash, or written to a directory that is not mounted.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use super::mailbox::Locked;
use super::{Mailbox, SendError, Submission, Swarm};
use crate::handoff::{Verdict, is_finished, name};
use crate::store::layout::{self, draft_name};
use crate::store::{FileKind, Folder, Overwrite, Store, if_present};

/// Which of an outbox's files to deal with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sweep {
    /// Only sends that were committed and then interrupted.
    Committed,
    /// Drafts too. Unfinished ones stay for their writers.
    Ready,
    /// All: unfinished drafts go to `failed/`.
    Everything,
}

/// Whether a file is waiting to be sent.
pub(super) fn is_queued(path: &Path) -> bool {
    layout::is_send(path)
        || layout::parent(path) == Folder::Outbox.path() && layout::is_private(layout::file_name(path))
}

/// The files that wait in an outbox, in the order that they were written.
pub(super) fn queued(store: &Store) -> io::Result<Vec<PathBuf>> {
    let files = store.list(Folder::Outbox.path())?.into_iter().filter(|entry| entry.kind == FileKind::File);
    let mut queued = Vec::new();
    for path in files.map(|entry| Folder::Outbox.join(entry.name)).filter(|path| is_queued(path)) {
        queued.extend(store.stat(&path)?.map(|stat| (stat.modified, path)));
    }
    queued.sort_unstable();
    Ok(queued.into_iter().map(|(_, path)| path).collect())
}

impl Swarm {
    /// Returns whether all is done. If not, a later sweep should try again.
    pub fn sweep_outbox(&self, home: &Mailbox, sweep: Sweep) -> io::Result<bool> {
        let Some(paths) = if_present(home.inspect().and_then(|locked| queued(locked.store)))? else { return Ok(true) };
        // One file's trouble must not hold up the others.
        let results: Vec<_> = paths.iter().map(|path| if_present(self.serve(home, path, sweep))).collect();
        results.into_iter().try_fold(true, |all_done, done| Ok(done?.unwrap_or(true) && all_done))
    }

    fn serve(&self, home: &Mailbox, path: &Path, sweep: Sweep) -> io::Result<bool> {
        let name = draft_name(layout::file_name(path));
        let Some(text) = home.inspect()?.store.read(path)? else { return Ok(true) };
        let is_committed = is_finished(&text) && name::is_handoff(layout::file_name(path));
        let is_others_work = is_committed && !self.project.settings.delivers_itself();
        if is_others_work || sweep == Sweep::Committed && !is_committed || sweep == Sweep::Ready && text.is_empty() {
            return Ok(true);
        }
        if home.store.disk().has_writer(path) {
            return Ok(false);
        }
        let submission = Submission::new(&name, &text).using_up(path);
        let verdict = self.judge(home, &submission);
        let is_taken = layout::is_private(layout::file_name(path));
        if matches!(verdict, Verdict::Empty(_) | Verdict::Unfinished(_)) && sweep != Sweep::Everything && !is_taken {
            return Ok(true);
        }
        if !is_committed && !is_taken {
            let taken = home.lock()?.take_draft(path, &name)?;
            return self.serve(home, &taken, sweep);
        }
        match self.act_on(verdict, home, submission) {
            Ok(receipt) => {
                Ok(!self.project.settings.delivers_itself() || !receipt.path.starts_with(Folder::Outbox.path()))
            }
            Err(SendError::Refused { .. }) => Ok(true),
            // Its writer finished it between our reading it and looking for a writer.
            Err(SendError::Io(error)) if error.kind() == io::ErrorKind::NotFound => Ok(!home.store.exists(path)?),
            Err(SendError::Io(error)) => Err(error),
        }
    }
}

impl Locked<'_> {
    /// Renames a draft away, so that a second write to its name starts a new file instead of being lost.
    fn take_draft(&self, path: &Path, name: &OsStr) -> io::Result<PathBuf> {
        let taken = layout::taken_path(name);
        self.store.rename(path, &taken, Overwrite::No)?;
        Ok(taken)
    }
}
