//! Reading and writing `failed/`. Each file there has an `.error` report that says why, and is never overwritten.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::{LockWait, Locked, Mailbox, Result, is_recipient_copy};
use crate::handoff::{Handoff, Report};
use crate::store::layout::{self, error_path};
use crate::store::{Folder, Overwrite, Store};

/// A recipient's copy in `failed/`, with the report that says why it failed.
pub struct FailedWork {
    pub path: PathBuf,
    /// The handoff's headers, or `None` if the file is damaged.
    pub headers: Option<Handoff>,
    pub report: Report,
    pub since: SystemTime,
}

/// Reads the failed work at `path`. Returns `None` if the file is gone, or is a failed send.
pub fn read_failed_work(store: &Store, path: &Path) -> io::Result<Option<FailedWork>> {
    let in_batch = layout::parent(path) != Folder::Failed.path();
    let reported = if in_batch { layout::parent(path) } else { path };
    let Some(stat) = store.stat(path)? else { return Ok(None) };
    let headers = store.read_headers(path)?;
    let was_received = in_batch || headers.as_ref().is_some_and(is_recipient_copy);
    // Use an empty report for received mail that has none: outside a mount, `mv` to `failed/` writes no report.
    let report = store.read_report(reported)?.or(was_received.then(|| Report::from_reader_text("")));
    let Some(report) = report.filter(|report| !report.failure.is_send_failure()) else { return Ok(None) };
    let since = store.stat(&error_path(reported))?.unwrap_or(stat).modified;
    Ok(Some(FailedWork { path: path.to_owned(), headers, report, since }))
}

/// Saves an unsent text in `failed/` with its report, and returns its path.
pub(in crate::queue) fn save(locked: &Locked, name: &OsStr, text: &[u8], report: &Report) -> io::Result<PathBuf> {
    let staged = locked.store.stage_durably(text)?;
    let path = free_path_for(locked, name)?;
    write_report(locked.store, &path, report)?;
    staged.place(&path, Overwrite::No)?;
    locked.store.sync(Folder::Failed.path())?;
    Ok(path)
}

/// Writes and syncs the `.error` report for `path`. Call this before moving the file there, so it never lacks one.
pub(in crate::queue) fn write_report(store: &Store, path: &Path, report: &Report) -> io::Result<()> {
    let text = report.render(layout::file_name(path));
    store.stage_durably(text.as_bytes())?.place(&error_path(path), Overwrite::Yes)?;
    store.sync(Folder::Failed.path())
}

/// Returns a free path for `name` in `failed/`. An earlier file of that name is renamed with a timestamp prefix.
pub(super) fn free_path_for(locked: &Locked, name: &OsStr) -> io::Result<PathBuf> {
    let path = Folder::Failed.join(layout::truncated_name(name));
    if locked.store.exists(&path)? {
        let aside = timestamped_path(locked, &path);
        // Copy the old file's report before renaming that file, since a failure without a report is not listed.
        if let Some(error) = locked.store.read(&error_path(&path))? {
            locked.store.stage_durably(&error)?.place(&error_path(&aside), Overwrite::Yes)?;
            locked.store.sync(Folder::Failed.path())?;
        }
        locked.store.rename(&path, &aside, Overwrite::No)?;
    }
    Ok(path)
}

pub(in crate::queue) fn timestamped_path(locked: &Locked, path: &Path) -> PathBuf {
    let time = locked.mailbox.clock().now().strftime("%Y%m%dT%H%M%S%.6fZ_").to_string();
    Folder::Failed.join(layout::joined(time, layout::file_name(path)))
}

pub(in crate::queue) fn remove_orphaned_report(store: &Store, path: &Path) -> io::Result<()> {
    let error = error_path(path);
    if store.exists(&error)? && !store.exists(path)? {
        store.remove_file(&error)?;
    }
    Ok(())
}

/// Replaces a refused draft's partial text in `failed/` with the whole text. If the file has changed, saves a new one.
pub fn update(home: &Mailbox, path: &Path, saved: &[u8], whole: &[u8], report: &Report, wait: LockWait) -> Result<()> {
    let locked = home.lock(wait)?;
    let whole = locked.roles.policy.cut_to_limit(whole);
    if locked.store.read(path)?.is_none_or(|text| text != saved) {
        return Ok(save(&locked, layout::file_name(path), whole, report).map(drop)?);
    }
    locked.store.stage_durably(whole)?.place(path, Overwrite::Yes)?;
    Ok(write_report(locked.store, path, report)?)
}
