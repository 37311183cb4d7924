//! Setting work aside until the mail that was sent for it has ended. `advance.rs` brings it back.

use std::path::{Path, PathBuf};

use crate::queue::lines::Lines;
use crate::queue::mailbox::transition::{Cause, Mail, move_file, remove_batch_if_empty, transition};
use crate::queue::mailbox::{Assignment, CopyState, CurrentWork, Forbidden, Locked, Mailbox, Reader, Result, Swarm};
use crate::store::{Folder, layout};

/// Fails if the reader's work would come back at once, with nothing that it has not been shown.
pub fn check(swarm: &Swarm, mailbox: &Mailbox, reader: &Reader) -> Result<()> {
    if !swarm.policy.we_deliver() {
        return Err(Forbidden::LeftToSwarmForge.into());
    }
    let CurrentWork::Assigned(work) = mailbox.current_work(reader)? else { return Ok(()) };
    let ids: Vec<&str> = work.items.iter().map(|item| item.handoff.id()).collect();
    let lines = Lines::of(swarm, &ids)?;
    let mut evaluation = lines.evaluate();
    let has_news = ids.iter().filter_map(|&id| lines.nodes.get(id)).any(|task| {
        let mut own = task.copies().filter(|copy| copy.role == reader.role && copy.state == CopyState::Working);
        own.any(|copy| evaluation.has_news_for(task, copy))
    });
    if has_news { Ok(()) } else { Err(Forbidden::NothingToWaitFor.into()) }
}

/// Moves each item of `work` to `inbox/blocked/`, and returns their new paths.
pub(super) fn defer(locked: &mut Locked, work: &Assignment, cause: &Cause) -> Result<Vec<PathBuf>> {
    let files: Vec<PathBuf> = work.items.iter().map(|item| item.path.clone()).collect();
    transition(locked, Mail::Files(&files), Folder::Blocked.path(), cause)?;
    files.first().map_or(Ok(()), |file| remove_batch_if_empty(locked, file))?;
    for reply in locked.index().find_waiting(&work.reader.role, |it| it.is_urgent_or_answer)? {
        give_if_awaited(None, locked, &reply)?;
    }
    Ok(files.iter().map(|file| Folder::Blocked.join(layout::file_name(file))).collect())
}

/// Completes the waiting mail at `path` if it is a notice or an answer for a deferred task, which will show it.
pub(super) fn give_if_awaited(swarm: Option<&Swarm>, locked: &mut Locked, path: &Path) -> Result<()> {
    if let Some(reply) = locked.store.read_headers(path)?
        && locked.is_for_deferred_task(swarm, &reply)?
    {
        move_file(locked, path, &Cause::Given)?;
    }
    Ok(())
}
