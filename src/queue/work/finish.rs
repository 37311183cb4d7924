//! Ending a reader's current work: as done, as failed, by deferring it, or by putting it back.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::defer;
use crate::handoff::{AttemptUsage, Failure, Handoff, Progress, Remark, Report, RoleName, header};
use crate::queue::follow::lookup;
use crate::queue::mailbox::transition::{Cause, Mail, move_file, restamp, restamp_durably, transition};
use crate::queue::mailbox::{Assignment, CopyId, Error, Forbidden, HeldCopy, Locked, Mailbox, NoMatch, Result, failed};
use crate::store::{Folder, layout};
use crate::swarmforge::{board, helpers};

/// How a reader ends its work. `PutBack(Some)` counts an attempt, and fails after the last; `PutBack(None)` does not.
#[derive(Clone, Copy)]
pub enum Ending<'a> {
    Done { result: Option<&'a Remark>, progress: &'a Progress },
    Failed { reason: &'a Remark, progress: &'a Progress },
    Deferred { notes: Option<&'a Remark>, progress: &'a Progress },
    PutBack(Option<&'a FailedAttempt>),
}

/// Ends `work`. Returns its new paths in `completed/`, `failed/` or `blocked/`, and none for what returns to the queue.
pub fn finish(locked: &mut Locked, work: &Assignment, ending: Ending, at: Timestamp) -> Result<Vec<PathBuf>> {
    if locked.roles.policy.has_board && work.items.iter().any(|item| board::belongs_to_card(&item.handoff)) {
        let is_done = matches!(ending, Ending::Done { .. });
        return Err(if is_done { Forbidden::NeedsHelper(helpers::DONE) } else { Forbidden::LeftToSwarmForge }.into());
    }
    let mail = Mail::at(&work.path);
    let (folder, cause) = match ending {
        Ending::PutBack(Some(attempt)) => return put_back(locked, mail, attempt),
        Ending::PutBack(None) => return release(locked, mail).map(|()| Vec::new()),
        Ending::Deferred { notes, progress } => {
            let cause = Cause::Deferred { at, notes: notes.cloned(), progress: progress.clone() };
            return defer::defer(locked, work, &cause);
        }
        Ending::Done { result, progress } => {
            (Folder::Completed, Cause::Completed { at, result: result.cloned(), progress: progress.clone() })
        }
        Ending::Failed { reason, progress } => {
            restamp_durably(locked, &mail.files(locked.store)?, |handoff| handoff.mark_progress(progress))?;
            (Folder::Failed, Cause::Failed(given_up_report(reason)))
        }
    };
    let target = transition(locked, mail, folder.path(), &cause)?;
    if !work.is_batch() {
        return Ok(vec![target]);
    }
    Ok(work.items.iter().map(|item| target.join(layout::file_name(&item.path))).collect())
}

/// Stamps what an attempt of `run` has left on each of `copies`. Returns the result commits that they then have.
///
/// The commit that `done`, `fail` or `defer` has stamped stays. Mail that has been retried meanwhile is left alone.
pub fn record_attempt(locked: &mut Locked, copies: &[CopyId], progress: &Progress) -> Result<Vec<String>> {
    let mut commits = Vec::new();
    for HeldCopy { folder, path, headers } in locked.index().copies(copies)?.into_values() {
        let was_claimed = |headers: &Handoff| headers.get(header::DEQUEUED_AT).is_some() || headers.attempts() > 0;
        let Some(headers) = headers.filter(|headers| was_claimed(headers) && folder != Folder::Moved) else { continue };
        let has_ended = matches!(folder, Folder::Completed | Folder::Failed | Folder::Blocked | Folder::Archive);
        let stamped = headers.get(header::RESULT_COMMIT).filter(|_| has_ended).map(str::to_owned);
        let progress = Progress {
            commit: stamped.or(progress.commit.clone()),
            uncommitted: progress.uncommitted.clone().filter(|_| folder == Folder::Completed),
            ..progress.clone()
        };
        restamp_durably(locked, &[path], |handoff| handoff.mark_progress(&progress))?;
        commits.extend(progress.commit);
    }
    Ok(commits)
}

/// Stamps its share of an attempt's `usage` on the copy that `role` has of each of `ids`, wherever that now is.
pub fn record_usage(locked: &mut Locked, role: &RoleName, ids: &[String], usage: &AttemptUsage) -> Result<()> {
    for (id, share) in usage.shares(ids) {
        if let Some(HeldCopy { path, .. }) = locked.index().copy(&CopyId { id: id.clone(), role: role.clone() })? {
            restamp_durably(locked, &[path], |handoff| handoff.add_usage(&share))?;
        }
    }
    Ok(())
}

/// Fails one handoff that is in process and cannot be started. The rest of its batch stays. Returns its new path.
pub fn reject(locked: &mut Locked, copy: &CopyId, reason: &Remark) -> Result<Option<PathBuf>> {
    let Some(HeldCopy { folder: Folder::InProcess, path, .. }) = locked.index().copy(copy)? else { return Ok(None) };
    move_file(locked, &path, &Cause::Failed(given_up_report(reason))).map(Some)
}

fn given_up_report(reason: &Remark) -> Report {
    Report::new(Failure::GivenUp, vec![reason.as_str().to_owned()])
}

/// Whether `wanted`, an id or a file's name that a reader has given, means `work`.
pub fn id_matches_work(mailbox: &Mailbox, work: &Assignment, wanted: &str) -> Result<bool> {
    let is_file = |path: &Path| Path::new(wanted).file_name() == path.file_name();
    let has_id = |id: &str| work.items.iter().any(|item| item.handoff.id() == id);
    if is_file(&work.path) || has_id(wanted) || work.items.iter().any(|item| is_file(&item.path)) {
        return Ok(true);
    }
    match lookup::find_id(&lookup::list_files(&[mailbox], &Folder::RECEIVED)?, wanted, lookup::Precision::WithNumber) {
        Err(Error::NoMatch(NoMatch::Unknown { .. })) => Ok(false),
        found => Ok(has_id(&found?)),
    }
}

/// Finds the work that an earlier `finish` call ended, for a caller that lost the response. Slow: it scans a folder.
pub fn find_ended(locked: &Locked, ending: Ending, at: Timestamp) -> io::Result<Option<Vec<PathBuf>>> {
    let folder = match ending {
        Ending::Done { .. } => Folder::Completed,
        Ending::Deferred { .. } => Folder::Blocked,
        Ending::Failed { .. } | Ending::PutBack(_) => Folder::Failed,
    };
    let mut files = Vec::new();
    for path in locked.mailbox.handoffs_in(folder)? {
        if was_ended(locked, &path, ending, at)? {
            files.push(path);
        }
    }
    if files.is_empty() {
        return Ok(None);
    }
    // Sync the folder before reporting success: the process that ended the work may have crashed before its fsync.
    locked.store.sync(folder.path())?;
    files.sort_unstable();
    Ok(Some(files))
}

fn was_ended(locked: &Locked, path: &Path, ending: Ending, at: Timestamp) -> io::Result<bool> {
    /// The tolerance for comparing a file's time with ours, since the kernel sets file times from a coarser clock.
    const CLOCK_TICK: Duration = Duration::from_millis(10);
    let has_stamp =
        |name| Ok::<_, io::Error>(locked.store.read_headers(path)?.is_some_and(|it| it.has_stamp(name, at)));
    Ok(match ending {
        Ending::PutBack(_) => false,
        Ending::Done { .. } => has_stamp(header::COMPLETED_AT)?,
        Ending::Deferred { .. } => has_stamp(header::DEFERRED_AT)?,
        Ending::Failed { reason, .. } => failed::read_failed_work(locked.store, path)?.is_some_and(|work| {
            Timestamp::try_from(work.since + CLOCK_TICK).is_ok_and(|since| since >= at)
                && work.report.summary() == given_up_report(reason).summary()
        }),
    })
}

/// An attempt that stopped without completing or failing its task.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FailedAttempt {
    /// How the attempt ended, if that is known.
    pub why: Option<String>,
    /// The most attempts to allow if `tasks.max_attempts` is not set.
    pub default_limit: Option<u32>,
}

/// Puts `mail` back, counting an attempt. Files with no attempts left go to `failed/`, and their paths are returned.
pub(super) fn put_back(locked: &mut Locked, mail: Mail, attempt: &FailedAttempt) -> Result<Vec<PathBuf>> {
    let files = mail.files(locked.store)?;
    let mut failed = Vec::new();
    if locked.roles.policy.we_deliver()
        && let Some(limit) = locked.roles.settings.tasks.max_attempts.or(attempt.default_limit)
    {
        for file in &files {
            let Some(headers) = locked.store.read_headers(file)? else { continue };
            let attempts = headers.attempts().saturating_add(1);
            if attempts >= limit {
                restamp(locked, file, Handoff::count_attempt)?;
                let why = attempt.why.as_deref().unwrap_or("its reader put it back");
                let cause = Cause::Failed(Report::out_of_attempts(why, attempts));
                failed.push(move_file(locked, file, &cause)?);
            }
        }
    }
    if failed.is_empty() || failed.len() < files.len() {
        transition(locked, mail, Folder::New.path(), &Cause::PutBack)?;
    }
    Ok(failed)
}

/// Returns interrupted work to the queue without counting an attempt.
pub(super) fn release(locked: &mut Locked, mail: Mail) -> Result<()> {
    for file in mail.files(locked.store)? {
        move_file(locked, &file, &Cause::Released)?;
    }
    Ok(())
}
