//! Sending the files that wait in an outbox: left by a crash, or written to a directory that is not mounted.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Origin, Submission, receipts};
use crate::handoff::{Sealed, Verdict, header};
use crate::queue::mailbox::{Error, LockWait, Mailbox, Result, Swarm, accept};
use crate::queue::send;
use crate::store::{Entry, FileKind, Folder, Overwrite, Stat, Store, layout};
use crate::sys::files::Writers;

/// Which files to handle in one pass over an outbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sweep {
    /// Only finished handoffs, such as sends that were accepted and then interrupted.
    Finished,
    /// Finished handoffs and complete drafts. Unfinished drafts stay for their writers.
    Ready,
    /// Every file. Unfinished drafts go to `failed/`.
    Everything,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SweepResult {
    Done,
    /// The outbox needs another pass: a file is still being written, or needs a mailbox that is locked.
    TryAgain,
}

/// The files that wait in an outbox, in the order that they were written.
pub(in crate::queue) fn queued(store: &Store) -> io::Result<Vec<(PathBuf, Stat)>> {
    let files = store.list(Folder::Outbox.path())?.into_iter().filter(|entry| entry.kind == FileKind::File);
    let mut queued = Vec::new();
    for path in files.map(|entry| Folder::Outbox.join(entry.name)) {
        if matches!(Entry::of(&path), Entry::Draft | Entry::Outgoing | Entry::Taken) {
            queued.extend(store.stat(&path)?.map(|stat| (path, stat)));
        }
    }
    queued.sort_unstable_by(|(a, a_stat), (b, b_stat)| (a_stat.modified, a).cmp(&(b_stat.modified, b)));
    Ok(queued)
}

/// Records that a writer has closed the file at `path`, or renamed it there.
pub fn record_closed(home: &Mailbox, path: &Path) -> io::Result<()> {
    match home.store.stat(path)? {
        Some(stat) => home.send_log.closed.lock().insert(path.to_owned(), (stat.modified, stat.len)),
        None => home.send_log.closed.lock().remove(path),
    };
    Ok(())
}

/// Sends the outbox files of the kinds that `sweep` selects. Call `Mailbox::locate` first, to open the store.
pub(in crate::queue) fn send_queued(swarm: &Swarm, home: &Mailbox, sweep: Sweep) -> Result<SweepResult> {
    let pledges = accept::pledges(&home.store)?;
    let mut progress = if receipts::save_unsaved_failures(home) { SweepResult::Done } else { SweepResult::TryAgain };
    // Lock the mailbox before recovering pledges: without the lock, a pledge may belong to a send still under way.
    if !pledges.is_empty() {
        match home.lock(LockWait::Brief) {
            Err(Error::Locked(_)) => progress = SweepResult::TryAgain,
            locked => accept::requeue_pledges(&mut locked?)?,
        }
    }
    let queued = queued(&home.store)?;
    let mut first_error = None;
    // An error with one file must not hold up the others.
    for (path, stat) in &queued {
        match send_file(swarm, home, path, stat, sweep) {
            Ok(SweepResult::Done) | Err(Error::Refused(_)) => {}
            Ok(SweepResult::TryAgain) | Err(Error::Locked(_)) => progress = SweepResult::TryAgain,
            // A missing file is no error: another process has sent it. A file that was rewritten is tried again.
            Err(error) if error.is_not_found() && !home.store.exists(path)? => {}
            Err(Error::Vanished(_)) => progress = SweepResult::TryAgain,
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    home.send_log.closed.lock().retain(|closed, _| queued.iter().any(|(path, _)| path == closed));
    first_error.map_or(Ok(progress), Err)
}

fn send_file(swarm: &Swarm, home: &Mailbox, path: &Path, stat: &Stat, sweep: Sweep) -> Result<SweepResult> {
    let entry = Entry::of(path);
    let name = layout::draft_name(layout::file_name(path));
    let Some(text) = home.store.read(path)? else { return Ok(SweepResult::Done) };
    let is_handoff = entry == Entry::Outgoing && swarm.policy.is_handoff(&text);
    let skips_draft = sweep == Sweep::Finished || sweep == Sweep::Ready && text.is_empty();
    if is_handoff && !swarm.policy.we_deliver() || !is_handoff && skips_draft {
        return Ok(SweepResult::Done);
    }
    let is_accepted = is_handoff && was_accepted(swarm, home, &name, &text)?;
    if !is_accepted && may_have_open_writer(home, path, stat) {
        return Ok(SweepResult::TryAgain);
    }
    let origin = if is_accepted { Origin::Recovery(path) } else { Origin::Outbox(path) };
    let submission = Submission::new(&name, &text, origin, LockWait::after(swarm.clock.age_of(stat.modified)));
    let verdict = send::judge(swarm, home, &submission);
    let is_unfinished = matches!(verdict, Verdict::Empty(_) | Verdict::Unfinished(_));
    if entry != Entry::Taken && is_unfinished && sweep != Sweep::Everything {
        return Ok(SweepResult::Done);
    }
    if entry != Entry::Taken && !is_handoff {
        // Rename the draft to a private name first, so that a second write to its old name starts a new file.
        let taken = layout::sending_draft_path(&name);
        let locked = home.lock(submission.lock_wait)?;
        match home.store.rename(path, &taken, Overwrite::No) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(SweepResult::TryAgain),
            renamed => renamed?,
        }
        drop(locked);
        return send_file(swarm, home, &taken, stat, sweep);
    }
    let result = send::apply_verdict(verdict, swarm, home, &submission);
    if is_accepted && !home.store.exists(path)? {
        home.store.remove_file(&layout::accepted_path(&text))?;
    }
    Ok(if result?.is_in_outbox() && swarm.policy.we_deliver() { SweepResult::TryAgain } else { SweepResult::Done })
}

/// Whether a handoff in the outbox is an accepted send, rather than a file that another tool put there.
/// It is accepted if a marker file says that its sender was told so, or if a recipient has it.
fn was_accepted(swarm: &Swarm, home: &Mailbox, name: &OsStr, text: &[u8]) -> io::Result<bool> {
    if home.store.exists(&layout::accepted_path(text))? {
        return Ok(true);
    }
    let Some(Sealed { handoff, to, .. }) = Sealed::parse_unchecked(text) else { return Ok(false) };
    for role in &to {
        let Some(Ok(mut index)) = swarm.mailbox_of(role).map(|mailbox| mailbox.index()) else { continue };
        if let Some(held) = index.load_copy(handoff.id(), role, name, None)? {
            return Ok(handoff.is_repeat_of(&held.handoff) && handoff.get(header::TO) == held.handoff.get(header::TO));
        }
    }
    Ok(false)
}

fn may_have_open_writer(home: &Mailbox, path: &Path, stat: &Stat) -> bool {
    /// If open writers cannot be detected, a file counts as finished after this long without a change.
    const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
    match home.store.disk().search_for_writers(path) {
        Writers::Present => true,
        Writers::Absent => false,
        Writers::Unknown => {
            let was_seen_closed = home.send_log.closed.lock().get(path) == Some(&(stat.modified, stat.len));
            !(was_seen_closed || Entry::of(path) == Entry::Taken || home.clock().age_of(stat.modified) >= IDLE_TIMEOUT)
        }
    }
}

/// Removes the marker files of accepted sends that have left the outbox. The caller holds the lock.
pub(in crate::queue) fn remove_stale_markers(store: &Store) -> io::Result<()> {
    let mut in_use = Vec::new();
    for (path, _) in queued(store)? {
        in_use.extend(store.read(&path)?.map(|text| layout::accepted_path(&text)));
    }
    let names = store.list(Folder::Outbox.path())?.into_iter().map(|entry| entry.name);
    let markers = names.filter(|name| layout::is_accepted_marker(name)).map(|name| Folder::Outbox.join(name));
    markers.filter(|path| !in_use.contains(path)).try_for_each(|path| store.remove_file(&path))
}
