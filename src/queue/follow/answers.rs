//! Answers: finding the mail that one is for, and completing the notes that need no more work.

use std::path::PathBuf;

use super::lookup;
use crate::handoff::{Handoff, NOTE, RoleName, Sealed, WorkerName, header};
use crate::queue::mailbox::transition::{Cause, Mail, transition};
use crate::queue::mailbox::{CopyId, Error, HeldCopy, InProcess, Item, LockWait, Locked, Mailbox, Result};
use crate::store::{Folder, layout};
use crate::sys::text::quoted;

const CURRENT: &str = "current";

/// The headers of the mail that `role` means by `re: wanted`, or a sentence that says why there is none.
pub(in crate::queue) fn find_question(
    home: &Mailbox,
    role: &RoleName,
    worker: Option<&WorkerName>,
    wanted: &str,
) -> std::result::Result<Handoff, String> {
    let problem = |cause: &dyn std::fmt::Display| format!("re {}: {cause}", quoted(wanted));
    let (word, named_worker) = wanted.split_once('@').map_or((wanted, None), |(word, name)| (word, Some(name)));
    if !word.eq_ignore_ascii_case(CURRENT) {
        let held = find_held(home, role, wanted).map_err(|error| problem(&error))?;
        return held.ok_or_else(|| problem(&format_args!("{role} does not hold that mail")));
    }
    let worker = named_worker.or(worker.map(WorkerName::as_str));
    match current_work(home, role, worker).map_err(|error| problem(&error))?.as_slice() {
        [] => Err(problem(&"nothing is in process; give the id of the mail that this answers")),
        [only] => Ok(only.clone()),
        several => {
            let ids: Vec<&str> = several.iter().take(5).map(Handoff::id).collect();
            let ids = ids.join(", ");
            Err(problem(&format_args!("{} handoffs are in process; give the id of one: {ids}", several.len())))
        }
    }
}

/// With no worker named, this is the work of all the role's readers. A draft does not say which of them wrote it.
fn current_work(home: &Mailbox, role: &RoleName, worker: Option<&str>) -> Result<Vec<Handoff>> {
    let index = home.index()?;
    let all = InProcess::read_all(&index.store, &index.roles)?.assignments.into_iter();
    let own = all.filter(|work| {
        work.reader.role == *role
            && worker.is_none_or(|name| work.reader.worker.as_ref().is_some_and(|it| it.as_str() == name))
    });
    Ok(own.flat_map(|work| work.items).map(|item| item.handoff).collect())
}

fn find_held(home: &Mailbox, role: &RoleName, wanted: &str) -> Result<Option<Handoff>> {
    let held = |id: &str| -> Result<Option<Handoff>> {
        let copy = home.index()?.copy(&CopyId { id: id.to_owned(), role: role.clone() })?;
        Ok(copy.filter(|copy| copy.folder != Folder::Moved).and_then(|copy| copy.headers))
    };
    if let Some(found) = held(lookup::as_whole_id(wanted))? {
        return Ok(Some(found));
    }
    let folders = [Folder::New, Folder::InProcess, Folder::Completed, Folder::Failed];
    held(&lookup::find_id(&lookup::stored_in(&[home], &folders)?, wanted)?)
}

/// Completes the note that `answer` is for, if that is still waiting and its sender gets the answer.
pub(in crate::queue) fn complete_question(locked: &mut Locked, answer: &Sealed) -> Result<()> {
    let roles = locked.roles.clone();
    let question = roles.settings.kinds.question_of(&answer.handoff).filter(|_| !answer.handoff.is_notice());
    let Some(id) = question else { return Ok(()) };
    let held = locked.index().copy(&CopyId { id: id.to_owned(), role: answer.from.clone() })?;
    let Some(HeldCopy { folder, path, headers: Some(headers) }) = held else { return Ok(()) };
    let is_settled = headers.kind() == NOTE
        && answer.to.iter().any(|role| role.as_str() == headers.sender())
        && headers.is_answered_by_mail_of(answer.handoff.time(header::CREATED_AT));
    match folder {
        Folder::New if is_settled => {
            transition(locked, Mail::File(&path), Folder::Completed.path(), &Cause::Answered).map(drop)
        }
        // An earlier try of this send may have died before its sync.
        Folder::Completed if headers.get(header::ANSWERED_AT).is_some() => {
            Ok(locked.store.sync(Folder::Completed.path())?)
        }
        _ => Ok(()),
    }
}

/// Where an answer will be once it has been shown to the sender who asked.
pub fn path_once_shown(Item { path, handoff }: &Item) -> PathBuf {
    match layout::parent(path) == Folder::New.path() && handoff.kind() == NOTE {
        true => Folder::Completed.join(layout::file_name(path)),
        false => path.clone(),
    }
}

/// Completes those of `answers` that are waiting notes.
pub fn complete_shown(home: &Mailbox, answers: &[Item], lock_wait: LockWait) -> Result<()> {
    for answer in answers.iter().filter(|answer| path_once_shown(answer) != answer.path) {
        match transition(&mut home.lock(lock_wait)?, Mail::File(&answer.path), Folder::Completed.path(), &Cause::Shown)
        {
            // Another reader has claimed it, or has been shown it too.
            Err(Error::Vanished(_)) => {}
            moved => drop(moved?),
        }
    }
    Ok(())
}
