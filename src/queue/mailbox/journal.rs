//! A list of the mail files that have changed, from which the graph of lines is kept up to date.
//!
//! Each store reports its own changes here. The graph is read with no mailbox locked, so it must hear of every step.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::ChangeSignal;
use crate::store::{Entry, Folder, layout};

/// With this many uncollected paths, the list is dropped: reading the mail afresh costs no more.
const MAX_PATHS: usize = 50_000;

/// A path in a store, with the store's worktree.
#[derive(Clone, PartialEq, Eq)]
pub struct FileKey(pub Arc<Path>, pub PathBuf);

/// Compares bytes. Comparing paths part by part would double the time that it takes to read much mail.
impl Ord for FileKey {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.0.as_os_str(), self.1.as_os_str()).cmp(&(other.0.as_os_str(), other.1.as_os_str()))
    }
}

impl PartialOrd for FileKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[derive(Default)]
pub struct Journal {
    state: Mutex<JournalState>,
    /// Raised by each change that may let blocked mail go on. Other traffic does not raise it.
    pub signal: ChangeSignal,
}

#[derive(Default)]
struct JournalState {
    paths: BTreeSet<FileKey>,
    is_incomplete: bool,
    /// Whether to record every folder. If not, only blocked and failed mail is recorded.
    has_all_folders: bool,
    is_awaited: bool,
}

impl Journal {
    pub(super) fn record(&self, worktree: &Arc<Path>, path: &Path) {
        let is_notable = [Folder::Blocked, Folder::Failed].iter().any(|folder| path.starts_with(folder.path()));
        let mut state = self.state.lock();
        if !(is_notable || state.has_all_folders) {
            return;
        }
        let path = layout::strip_error_suffix(path.as_os_str()).map_or(path, Path::new);
        if !matches!(Entry::of(path), Entry::Mail { .. } | Entry::Batch(_) | Entry::Archived | Entry::Outgoing) {
            return;
        }
        if state.paths.len() >= MAX_PATHS {
            state.paths.clear();
            state.is_incomplete = true;
        }
        state.paths.insert(FileKey(worktree.clone(), path.to_owned()));
        if is_notable || state.is_awaited {
            self.signal.raise();
        }
    }

    /// Records that changes may have been missed.
    pub(in crate::queue) fn mark_incomplete(&self) {
        self.state.lock().is_incomplete = true;
        self.signal.raise();
    }

    /// Returns the paths that have changed since the last call, or `None` if some may be missing.
    pub(in crate::queue) fn take(&self) -> Option<BTreeSet<FileKey>> {
        let state = &mut *self.state.lock();
        let paths = std::mem::take(&mut state.paths);
        if std::mem::take(&mut state.is_incomplete) { None } else { Some(paths) }
    }

    pub(in crate::queue) fn set_all_folders(&self, has_all_folders: bool) {
        self.state.lock().has_all_folders = has_all_folders;
    }

    /// Sets whether any mail waits for a line, so that every change has to raise the signal.
    pub(in crate::queue) fn set_awaited(&self, is_awaited: bool) {
        let mut state = self.state.lock();
        if is_awaited && !state.is_awaited {
            self.signal.raise();
        }
        state.is_awaited = is_awaited;
    }
}
