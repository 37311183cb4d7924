//! `failed/`: nothing goes there without an `.error` that says why, and nothing there is overwritten.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::Mailbox;
use super::mailbox::Locked;
use crate::handoff::text::printable_path;
use crate::handoff::{Failure, MAX_DRAFT_BYTES, Report};
use crate::store::layout::{self, error_path};
use crate::store::{Folder, Overwrite, if_present};

pub(super) enum Evidence<'a> {
    Text(&'a [u8]),
    /// A file or a batch in the store, to be moved.
    File(&'a Path),
}

impl Locked<'_> {
    /// Returns the path in `failed/`.
    pub(super) fn file_failure(&mut self, name: &OsStr, evidence: Evidence, report: &Report) -> io::Result<PathBuf> {
        let path = Folder::Failed.join(layout::fitted(name));
        self.set_aside(&path)?;
        match evidence {
            Evidence::Text(text) => {
                let text = self.store.stage_durably(text)?;
                self.explain_failure(&path, report)?;
                text.place(&path, Overwrite::No)?;
            }
            Evidence::File(source) => {
                self.explain_failure(&path, report)?;
                self.store.rename(source, &path, Overwrite::No)?;
                self.notice(source)?;
                self.notice(&path)?;
            }
        }
        self.store.sync(Folder::Failed.path())?;
        Ok(path)
    }

    /// Writes the `.error` for `path`, durably, so that the file can never be there without it.
    pub(super) fn explain_failure(&self, path: &Path, report: &Report) -> io::Result<()> {
        let error = error_path(path);
        self.store.stage_durably(report.render(layout::file_name(path)).as_bytes())?.place(&error, Overwrite::Yes)?;
        self.store.touch(&error)?;
        self.store.sync(Folder::Failed.path())
    }

    /// Keeps an earlier failure of the same name, under a name with the time in front.
    fn set_aside(&self, path: &Path) -> io::Result<()> {
        if !self.store.exists(path)? {
            return Ok(());
        }
        let time = Timestamp::now().strftime("%Y%m%dT%H%M%S%.6fZ_").to_string();
        let aside = Folder::Failed.join(layout::joined(time, layout::file_name(path)));
        self.store.rename(path, &aside, Overwrite::No)?;
        if_present(self.store.rename(&error_path(path), &error_path(&aside), Overwrite::Yes)).map(drop)
    }

    pub(super) fn drop_error_if_orphaned(&self, path: &Path) -> io::Result<()> {
        let error = error_path(path);
        if self.store.exists(&error)? && !self.store.exists(path)? {
            self.store.remove_file(&error)?;
        }
        Ok(())
    }

    /// Takes a file that is no handoff out of the queue.
    pub(super) fn quarantine(&mut self, path: &Path, reason: &str) -> io::Result<()> {
        let problem = format!("{} was taken out of the queue: {reason}", printable_path(path));
        log::warn!("{}: {problem}", self.mailbox.worktree.display());
        let report = Report::new(Failure::Damaged, vec![problem]);
        self.file_failure(layout::file_name(path), Evidence::File(path), &report).map(drop)
    }

    /// Quarantines a damaged file, such as an interrupted copy, that has the name of mail to be delivered.
    pub(super) fn clear_way_for(&mut self, path: &Path) -> io::Result<()> {
        match self.store.load(path)? {
            Some(Err(reason)) => self.quarantine(path, &reason),
            _ => Ok(()),
        }
    }
}

impl Mailbox {
    /// Replaces a refused draft with all that its writer went on to write, unless it has since been changed.
    pub fn amend_failure(&self, path: &Path, filed: &[u8], whole: &[u8], report: &Report) -> io::Result<()> {
        let mut locked = self.lock()?;
        let whole = whole.get(..MAX_DRAFT_BYTES).unwrap_or(whole);
        if self.store.read(path)?.is_none_or(|text| text != filed) {
            return locked.file_failure(layout::file_name(path), Evidence::Text(whole), report).map(drop);
        }
        self.store.stage_durably(whole)?.place(path, Overwrite::Yes)?;
        locked.explain_failure(path, report)
    }
}
