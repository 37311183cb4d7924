//! A reader ending its current work, as done or as failed, or giving it back.

use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;

use super::put_back::{FailedAttempt, put_back, release};
use crate::handoff::{Failure, Remark, Report, header, name};
use crate::queue::follow::lookup;
use crate::queue::mailbox::repair::tidy_in_process;
use crate::queue::mailbox::transition::{Cause, Mail, transition};
use crate::queue::mailbox::{
    Assignment, Error, Forbidden, LockWait, Locked, Mailbox, NoMatch, Reader, Result, Work, failed,
};
use crate::store::{Folder, layout};
use crate::swarmforge::{board, helpers};

#[derive(Clone, Copy)]
pub enum Ending<'a> {
    Done {
        result: Option<&'a Remark>,
    },
    Failed {
        reason: &'a Remark,
    },
    /// It goes back to the queue, unless that was its last attempt. With none, no attempt is counted.
    PutBack(Option<&'a FailedAttempt>),
}

pub enum Completion {
    Done(Finished),
    /// The current work is not the one that was named.
    Other(Assignment),
    Ambiguous(Vec<PathBuf>),
    NothingInProcess,
}

/// Paths in `completed/` or `failed/`. What has gone back to the queue is not among them.
pub struct Finished {
    pub files: Vec<PathBuf>,
    pub batch: Option<PathBuf>,
}

/// Ends the reader's current work, if `only` is absent or is an ID of it.
pub fn finish(
    mailbox: &Mailbox,
    reader: &Reader,
    only: Option<&str>,
    (ending, at): (Ending, Timestamp),
    lock_wait: LockWait,
) -> Result<Completion> {
    let locked = &mut mailbox.lock(lock_wait)?;
    let current = match tidy_in_process(locked, Some(reader))?.work_of(reader) {
        Work::Assigned(current) => current,
        Work::Ambiguous(paths) => return Ok(Completion::Ambiguous(paths)),
        Work::None => return Ok(Completion::NothingInProcess),
    };
    if let Some(wanted) = only
        && !is_named(mailbox, &current, wanted)?
    {
        return Ok(Completion::Other(current));
    }
    if locked.roles.policy.has_board && current.items.iter().any(|item| board::is_of_a_card(&item.handoff)) {
        let is_done = matches!(ending, Ending::Done { .. });
        return Err(if is_done { Forbidden::NeedsHelper(helpers::DONE) } else { Forbidden::NotOurs }.into());
    }
    let mail = if current.is_batch() { Mail::Batch(&current.path) } else { Mail::File(&current.path) };
    let (folder, cause) = match ending {
        Ending::PutBack(attempt) => {
            let files = match attempt {
                Some(attempt) => put_back(locked, mail, attempt)?,
                None => release(locked, mail).map(|()| Vec::new())?,
            };
            return Ok(Completion::Done(Finished { files, batch: None }));
        }
        Ending::Done { result } => (Folder::Completed, Cause::Completed { at, result: result.cloned() }),
        Ending::Failed { reason } => (Folder::Failed, Cause::Failed(given_up(reason))),
    };
    let target = transition(locked, mail, folder.path(), &cause)?;
    Ok(Completion::Done(match mail {
        Mail::Batch(_) => {
            let files = current.items.iter().map(|item| target.join(layout::file_name(&item.path))).collect();
            Finished { files, batch: Some(target) }
        }
        _ => Finished { files: vec![target], batch: None },
    }))
}

fn given_up(reason: &Remark) -> Report {
    Report::new(Failure::GivenUp, vec![reason.as_str().to_owned()])
}

fn is_named(mailbox: &Mailbox, work: &Assignment, wanted: &str) -> Result<bool> {
    let is_file = |path: &Path| Path::new(wanted).file_name() == path.file_name();
    let has_id = |id: &str| work.items.iter().any(|item| item.handoff.id() == id);
    if is_file(&work.path) || has_id(wanted) || work.items.iter().any(|item| is_file(&item.path)) {
        return Ok(true);
    }
    match lookup::find_id(&lookup::stored_in(&[mailbox], &Folder::RECEIVED)?, wanted) {
        Err(Error::NoMatch(NoMatch::Unknown { .. })) => Ok(false),
        found => Ok(has_id(&found?)),
    }
}

/// What an earlier try of this `finish` ended. This searches a whole folder, so it is only for a lost answer.
pub fn ended_earlier(
    mailbox: &Mailbox,
    (ending, at): (Ending, Timestamp),
    lock_wait: LockWait,
) -> Result<Option<Finished>> {
    let locked = mailbox.lock(lock_wait)?;
    let folder = if matches!(ending, Ending::Done { .. }) { Folder::Completed } else { Folder::Failed };
    let mut files = Vec::new();
    locked.store.walk(folder, |dir, entry| {
        let path = dir.join(&entry.name);
        if name::is_handoff(&entry.name) && was_ended(&locked, &path, ending, at)? {
            files.push(path);
        }
        Ok(())
    })?;
    files.sort_unstable();
    let Some(dir) = files.first().map(|file| layout::parent(file).to_owned()) else { return Ok(None) };
    // The process that ended it may have died before its sync.
    locked.store.sync(folder.path())?;
    Ok(Some(Finished { files, batch: (dir != folder.path()).then_some(dir) }))
}

fn was_ended(locked: &Locked, path: &Path, ending: Ending, at: Timestamp) -> std::io::Result<bool> {
    /// The kernel takes the time of a file from a coarser clock than ours.
    const TICK: Duration = Duration::from_millis(10);
    Ok(match ending {
        Ending::PutBack(_) => false,
        Ending::Done { .. } => {
            locked.store.read_headers(path)?.is_some_and(|headers| headers.has_stamp(header::COMPLETED_AT, at))
        }
        Ending::Failed { reason } => failed::work_at(locked.store, path)?.is_some_and(|work| {
            Timestamp::try_from(work.since + TICK).is_ok_and(|since| since >= at)
                && work.report.summary() == given_up(reason).summary()
        }),
    })
}
