//! `failed/`: nothing goes there without an `.error` that says why, and nothing there is overwritten.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::{LockWait, Locked, Mailbox, Result};
use crate::handoff::{Handoff, MAX_DRAFT_BYTES, Report, header};
use crate::store::layout::{self, error_path};
use crate::store::{Folder, Overwrite, Store};

/// Mail that was received, and has failed.
pub struct FailedWork {
    pub path: PathBuf,
    /// `None` if the file is damaged.
    pub headers: Option<Handoff>,
    pub report: Report,
    pub since: SystemTime,
}

/// The file at `path` in `failed/`, unless it is gone or is a send.
pub fn work_at(store: &Store, path: &Path) -> io::Result<Option<FailedWork>> {
    let in_batch = layout::parent(path) != Folder::Failed.path();
    let explained = if in_batch { layout::parent(path) } else { path };
    let (Some(stat), headers) = (store.stat(path)?, store.read_headers(path)?) else { return Ok(None) };
    let was_received = in_batch || headers.as_ref().is_some_and(|headers| headers.get(header::RECIPIENT).is_some());
    // In a plain directory, `mv` writes no `.error`.
    let report = store.report_on(explained)?.or(was_received.then(|| Report::of_given_up("")));
    let Some(report) = report.filter(|report| !report.failure.is_of_a_send()) else { return Ok(None) };
    let since = store.stat(&error_path(explained))?.unwrap_or(stat).modified;
    Ok(Some(FailedWork { path: path.to_owned(), headers, report, since }))
}

/// Stores a text that was not sent. Returns its path in `failed/`.
pub(in crate::queue) fn file_text(
    locked: &mut Locked,
    name: &OsStr,
    text: &[u8],
    report: &Report,
) -> io::Result<PathBuf> {
    let staged = locked.store.stage_durably(text)?;
    let path = make_room(locked, name)?;
    explain(locked.store, &path, report)?;
    staged.place(&path, Overwrite::No)?;
    locked.store.sync(Folder::Failed.path())?;
    Ok(path)
}

/// Writes the `.error` for `path`, durably, so that the file can never be there without it.
pub(in crate::queue) fn explain(store: &Store, path: &Path, report: &Report) -> io::Result<()> {
    let text = report.render(layout::file_name(path));
    store.stage_durably(text.as_bytes())?.place(&error_path(path), Overwrite::Yes)?;
    store.sync(Folder::Failed.path())
}

/// Returns the path for `name` in `failed/`. An earlier failure there is kept, with the time in front of its name.
pub(in crate::queue) fn make_room(locked: &Locked, name: &OsStr) -> io::Result<PathBuf> {
    let path = Folder::Failed.join(layout::fitted(name));
    if locked.store.exists(&path)? {
        let aside = with_time_in_front(locked, &path);
        // Its `.error` is copied first, since a failure that lacked one would no longer be reported.
        if let Some(error) = locked.store.read(&error_path(&path))? {
            locked.store.stage_durably(&error)?.place(&error_path(&aside), Overwrite::Yes)?;
            locked.store.sync(Folder::Failed.path())?;
        }
        locked.store.rename(&path, &aside, Overwrite::No)?;
    }
    Ok(path)
}

pub(in crate::queue) fn with_time_in_front(locked: &Locked, path: &Path) -> PathBuf {
    let time = locked.mailbox.clock().now().strftime("%Y%m%dT%H%M%S%.6fZ_").to_string();
    Folder::Failed.join(layout::joined(time, layout::file_name(path)))
}

pub(in crate::queue) fn drop_error_if_orphaned(store: &Store, path: &Path) -> io::Result<()> {
    let error = error_path(path);
    if store.exists(&error)? && !store.exists(path)? {
        store.remove_file(&error)?;
    }
    Ok(())
}

/// Replaces a refused draft with all that its writer went on to write, unless it has since been changed.
pub fn amend(
    mailbox: &Mailbox,
    path: &Path,
    filed: &[u8],
    whole: &[u8],
    report: &Report,
    lock_wait: LockWait,
) -> Result<()> {
    let mut locked = mailbox.lock(lock_wait)?;
    let whole = whole.get(..MAX_DRAFT_BYTES).unwrap_or(whole);
    if locked.store.read(path)?.is_none_or(|text| text != filed) {
        return Ok(file_text(&mut locked, layout::file_name(path), whole, report).map(drop)?);
    }
    locked.store.stage_durably(whole)?.place(path, Overwrite::Yes)?;
    Ok(explain(locked.store, path, report)?)
}
