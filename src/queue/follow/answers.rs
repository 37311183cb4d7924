//! Finding the mail that a draft answers (its `re` header), and completing notes once they are answered or shown.

use std::path::PathBuf;

use super::lookup;
use crate::handoff::{Handoff, NOTE, RoleName, Sealed, WorkerName, header};
use crate::queue::mailbox::transition::{Cause, move_file};
use crate::queue::mailbox::{CopyId, Error, HeldCopy, Item, LockWait, Locked, Mailbox, Reader, Result};
use crate::store::{Folder, layout};
use crate::sys::text::quoted;

/// Returns the headers of the mail that the header `re: <wanted>` refers to, or an error message for the sender.
pub(in crate::queue) fn find_question(home: &Mailbox, reader: &Reader, wanted: &str) -> Result<Handoff, String> {
    let Reader { role, worker } = reader;
    let problem = |cause: &dyn std::fmt::Display| format!("re {}: {cause}", quoted(wanted));
    let (word, named_worker) = wanted.split_once('@').map_or((wanted, None), |(word, name)| (word, Some(name)));
    if !word.eq_ignore_ascii_case("current") {
        let held = find_received_mail(home, role, wanted).map_err(|error| problem(&error))?;
        return held.ok_or_else(|| problem(&format_args!("{role} does not hold that mail")));
    }
    // If no worker is named, search the work of all the role's workers: a draft does not say which one wrote it.
    let worker = named_worker.or(worker.as_ref().map(WorkerName::as_str));
    let work = home.index().and_then(|index| index.role_work(role, worker)).map_err(|error| problem(&error))?;
    match work.iter().flat_map(|work| &work.items).map(|item| &item.handoff).collect::<Vec<_>>()[..] {
        [] => Err(problem(&"nothing is in process; give the id of the mail that this answers")),
        [only] => Ok(only.clone()),
        ref several => {
            let ids = several.iter().take(5).map(|handoff| handoff.id()).collect::<Vec<_>>().join(", ");
            Err(problem(&format_args!("{} handoffs are in process; give the id of one: {ids}", several.len())))
        }
    }
}

fn find_received_mail(home: &Mailbox, role: &RoleName, wanted: &str) -> Result<Option<Handoff>> {
    let held = |id: &str| -> Result<Option<Handoff>> {
        let copy = home.index()?.copy(&CopyId { id: id.to_owned(), role: role.clone() })?;
        Ok(copy.filter(|copy| copy.folder != Folder::Moved).and_then(|copy| copy.headers))
    };
    if let Some(found) = held(lookup::id_from_argument(wanted))? {
        return Ok(Some(found));
    }
    let folders = [Folder::Blocked, Folder::New, Folder::InProcess, Folder::Completed, Folder::Failed];
    held(&lookup::find_id(&lookup::list_files(&[home], &folders)?, wanted, lookup::Precision::NumberOrSender)?)
}

/// Moves the note that `answer` replies to into `completed/`, if it still waits and the answer goes to its sender.
pub(in crate::queue) fn complete_question(locked: &mut Locked, answer: &Sealed) -> Result<()> {
    let roles = locked.roles.clone();
    let Some(id) = roles.settings.kinds.question_of(&answer.handoff) else { return Ok(()) };
    if answer.handoff.is_notice() {
        return Ok(());
    }
    let held = locked.index().copy(&CopyId { id: id.to_owned(), role: answer.from.clone() })?;
    let Some(HeldCopy { folder, path, headers: Some(headers) }) = held else { return Ok(()) };
    let is_settled = headers.kind() == NOTE
        && answer.to.iter().any(|role| role.as_str() == headers.sender())
        && headers.is_answer_valid_at(answer.handoff.time(header::CREATED_AT));
    if folder == Folder::New && is_settled {
        move_file(locked, &path, &Cause::Answered)?;
    } else if folder == Folder::Completed && headers.get(header::ANSWERED_AT).is_some() {
        // Sync `completed/`: an earlier try of this send may have moved the note there and crashed before its fsync.
        locked.store.sync(Folder::Completed.path())?;
    }
    Ok(())
}

/// Returns an answer's path once it has been shown to the asker: showing moves a waiting note to `completed/`.
pub fn path_after_showing(Item { path, handoff }: &Item) -> PathBuf {
    let is_waiting_note = layout::parent(path) == Folder::New.path() && handoff.kind() == NOTE;
    if is_waiting_note { Folder::Completed.join(layout::file_name(path)) } else { path.clone() }
}

/// Moves the notes among `answers` from `inbox/new/` to `completed/`, now that the asker has been shown them.
pub fn complete_shown_notes(home: &Mailbox, answers: &[Item], lock_wait: LockWait) -> Result<()> {
    for answer in answers.iter().filter(|answer| path_after_showing(answer) != answer.path) {
        match move_file(&mut home.lock(lock_wait)?, &answer.path, &Cause::Shown) {
            // A missing note is no error: another reader has claimed it, or was shown it first.
            Err(Error::Vanished(_)) => {}
            moved => drop(moved?),
        }
    }
    Ok(())
}
