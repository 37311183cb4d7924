//! Mail that its sender may wrongly believe to be sent. It is read from the disk, so every mode agrees.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::sequence::ABANDONED_AFTER;
use super::{Mailbox, Swarm, outbox};
use crate::handoff::{Failure, Report, is_finished, missing_headers};
use crate::store::layout::{self, draft_name};
use crate::store::{FileKind, Folder, Store};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unsent {
    pub path: PathBuf,
    pub reason: String,
    pub since: SystemTime,
    /// It was valid, but did not reach every recipient.
    pub is_undelivered: bool,
    /// It lacks only a daemon to send it.
    pub is_ready: bool,
}

impl Unsent {
    pub(super) fn now(path: PathBuf, reason: String) -> Self {
        Self { path, reason, since: SystemTime::now(), is_undelivered: false, is_ready: false }
    }
}

impl Swarm {
    /// Unfinished drafts, and sends that have failed since the last success, oldest first.
    pub fn unsent(&self, home: &Mailbox) -> io::Result<Vec<Unsent>> {
        let mut unsent = home.memory().unstored.clone();
        unsent.extend(self.left_in_outbox(home)?);
        unsent.extend(failed_since_last_success(&home.store)?);
        unsent.sort_by_key(|entry| entry.since);
        Ok(unsent)
    }

    fn left_in_outbox(&self, home: &Mailbox) -> io::Result<Vec<Unsent>> {
        let mut unsent = Vec::new();
        for path in outbox::queued(&home.store)? {
            let (Some(stat), Some(text)) = (home.store.stat(&path)?, home.store.read(&path)?) else { continue };
            let is_under_way = is_finished(&text) || layout::is_private(layout::file_name(&path));
            if is_under_way && (stat.age() < ABANDONED_AFTER || !self.project.settings.delivers_itself()) {
                continue;
            }
            let missing = self.with_rules(home, None, |rules| missing_headers(&text, rules).join("`, `"));
            let is_ready = is_under_way || missing.is_empty();
            let reason = if text.trim_ascii().is_empty() {
                "the draft is empty".to_owned()
            } else if is_ready {
                "no daemon has taken it from the outbox; do not write it again, but see `handoff-fs status`".to_owned()
            } else {
                format!("the draft is unfinished: it lacks `{missing}`")
            };
            unsent.push(Unsent {
                path: Folder::Outbox.join(draft_name(layout::file_name(&path))),
                reason,
                since: stat.modified,
                is_undelivered: false,
                is_ready,
            });
        }
        Ok(unsent)
    }
}

fn failed_since_last_success(store: &Store) -> io::Result<Vec<Unsent>> {
    /// More than the kernel's own file times can lag behind the clock.
    const SLACK: Duration = Duration::from_millis(50);
    let modified =
        |path: &Path| Ok::<_, io::Error>(store.stat(path)?.map_or(SystemTime::UNIX_EPOCH, |stat| stat.modified));
    let last_success = modified(Folder::Sent.path())?;
    if last_success.duration_since(modified(Folder::Failed.path())?).is_ok_and(|gap| gap > SLACK) {
        return Ok(Vec::new());
    }
    let mut unsent = Vec::new();
    // SwarmForge's daemon leaves its `.error` in the outbox.
    for folder in [Folder::Failed, Folder::Outbox] {
        for entry in store.list(folder.path())?.iter().filter(|entry| entry.kind == FileKind::File) {
            let Some(name) = layout::subject_of_error(&entry.name) else { continue };
            let (path, since) = (Folder::Failed.join(name), modified(&folder.join(&entry.name))?);
            if since > last_success
                && let Some(report) =
                    report_on(store, &folder.join(name))?.filter(|report| report.failure.is_of_a_send())
                && store.exists(&path)?
            {
                let is_undelivered = report.failure != Failure::Invalid;
                unsent.push(Unsent { path, reason: report.summary(), since, is_undelivered, is_ready: false });
            }
        }
    }
    Ok(unsent)
}

/// The `.error` beside `path`.
fn report_on(store: &Store, path: &Path) -> io::Result<Option<Report>> {
    Ok(store.read(&layout::error_path(path))?.map(|text| Report::parse(&String::from_utf8_lossy(&text))))
}

impl Mailbox {
    /// Why `path` is in `failed/`.
    pub fn report_on(&self, path: &Path) -> io::Result<Option<Report>> {
        report_on(&self.store, path)
    }
}
