//! Sending what lies in an outbox: left by a crash, or written to a directory that is not mounted.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::refuse;
use super::submission::{Origin, Submission};
use crate::handoff::{Sealed, Verdict, header};
use crate::queue::mailbox::{Error, LockWait, Mailbox, Result, Swarm, accept};
use crate::queue::send;
use crate::store::{Entry, FileKind, Folder, Overwrite, Stat, Store, if_present, layout};
use crate::sys::files::Writers;

/// Where nobody can tell whether a file is still being written, it counts as finished after so long without a change.
const QUIET: Duration = Duration::from_secs(30);

/// Which of an outbox's files to deal with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sweep {
    /// Only finished handoffs, such as sends that were committed and then interrupted.
    Finished,
    /// Drafts too. Unfinished ones stay for their writers.
    Ready,
    /// All: unfinished drafts go to `failed/`.
    Everything,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SweepResult {
    Done,
    /// A file is still being written, or needs a mailbox that is locked.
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

/// Takes in that a writer has closed the file at `path`, or renamed it there.
pub fn note_closed(home: &Mailbox, path: &Path) -> io::Result<()> {
    let stat = home.store.stat(path)?;
    let closed = &mut home.sends.lock().closed;
    match stat {
        Some(stat) => closed.insert(path.to_owned(), (stat.modified, stat.len)),
        None => closed.remove(path),
    };
    Ok(())
}

pub(in crate::queue) fn send_queued(swarm: &Swarm, home: &Mailbox, sweep: Sweep) -> Result<SweepResult> {
    let Some(pledges) = if_present(home.locate().and_then(|()| accept::pledges(&home.store)))? else {
        return Ok(SweepResult::Done);
    };
    let mut progress = if refuse::file_remembered(home) { SweepResult::Done } else { SweepResult::TryAgain };
    // Only the lock tells a send that is under way from one whose sender was killed.
    match (!pledges.is_empty()).then(|| home.lock(LockWait::Brief)) {
        Some(Err(Error::Locked(_))) => progress = SweepResult::TryAgain,
        Some(locked) => accept::redeem_pledges(&mut locked?)?,
        None => {}
    }
    let queued = queued(&home.store)?;
    let mut first_error = None;

    // One file's trouble must not hold up the others.
    for (path, stat) in &queued {
        match serve(swarm, home, path, stat, sweep) {
            Ok(SweepResult::Done) | Err(Error::Refused(_)) => {}
            Ok(SweepResult::TryAgain) | Err(Error::Locked(_)) => progress = SweepResult::TryAgain,
            // Someone else has sent it, or its writer has changed it since we read it.
            Err(error) if error.is_absence() && !home.store.exists(path)? => {}
            Err(Error::Vanished(_)) => progress = SweepResult::TryAgain,
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    home.sends.lock().closed.retain(|closed, _| queued.iter().any(|(path, _)| path == closed));
    first_error.map_or(Ok(progress), Err)
}

fn serve(swarm: &Swarm, home: &Mailbox, path: &Path, stat: &Stat, sweep: Sweep) -> Result<SweepResult> {
    let (entry, name) = (Entry::of(path), layout::draft_name(layout::file_name(path)));
    let Some(text) = home.store.read(path)? else { return Ok(SweepResult::Done) };
    let is_handoff = entry == Entry::Outgoing && swarm.policy.is_handoff(&text);
    let is_to_be_left = match is_handoff {
        true => !swarm.policy.we_deliver(),
        false => sweep == Sweep::Finished || sweep == Sweep::Ready && text.is_empty(),
    };
    if is_to_be_left {
        return Ok(SweepResult::Done);
    }
    let is_committed = is_handoff && was_committed(swarm, home, &name, &text)?;
    if !is_committed && may_be_open(home, path, stat) {
        return Ok(SweepResult::TryAgain);
    }
    let origin = if is_committed { Origin::Recovery(path) } else { Origin::Outbox(path) };
    let submission = Submission::new(&name, &text, origin, LockWait::after(swarm.clock.age_of(stat.modified)));
    let verdict = send::judge(swarm, home, &submission);
    let is_unfinished = matches!(verdict, Verdict::Empty(_) | Verdict::Unfinished(_));
    if entry != Entry::Taken && is_unfinished && sweep != Sweep::Everything {
        return Ok(SweepResult::Done);
    }
    if entry != Entry::Taken && !is_handoff {
        // The draft is renamed away first, so that a second write to its name starts a new file and is not lost.
        let taken = layout::taken_path(&name);
        let locked = home.lock(submission.lock_wait)?;
        match home.store.rename(path, &taken, Overwrite::No) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(SweepResult::TryAgain),
            renamed => renamed?,
        }
        drop(locked);
        return serve(swarm, home, &taken, stat, sweep);
    }
    let result = send::act_on(verdict, swarm, home, &submission);
    if is_committed && !home.store.exists(path)? {
        home.store.remove_file(&layout::accepted_path(&text))?;
    }
    Ok(if result?.is_in_outbox() && swarm.policy.we_deliver() { SweepResult::TryAgain } else { SweepResult::Done })
}

/// Whether a handoff in the outbox has passed its commit, rather than been put there by another tool.
/// Either its sender was told so, or a recipient has it.
fn was_committed(swarm: &Swarm, home: &Mailbox, name: &OsStr, text: &[u8]) -> io::Result<bool> {
    if home.store.exists(&layout::accepted_path(text))? {
        return Ok(true);
    }
    let Some(Sealed { handoff, to, .. }) = Sealed::unchecked(text) else { return Ok(false) };
    for role in &to {
        let Some(Ok(mut index)) = swarm.mailbox_of(role).map(|mailbox| mailbox.index()) else { continue };
        if let Some(held) = index.held(handoff.id(), role, name, None)? {
            return Ok(handoff.is_repeat_of(&held.handoff) && handoff.get(header::TO) == held.handoff.get(header::TO));
        }
    }
    Ok(false)
}

fn may_be_open(home: &Mailbox, path: &Path, stat: &Stat) -> bool {
    match home.store.disk().search_for_writers(path) {
        Writers::Some => true,
        Writers::None => false,
        Writers::Unknown => {
            let was_seen_closed = home.sends.lock().closed.get(path) == Some(&(stat.modified, stat.len));
            !(was_seen_closed || Entry::of(path) == Entry::Taken || home.clock().age_of(stat.modified) >= QUIET)
        }
    }
}

/// Removes the marks of accepted sends that have left the outbox. The caller holds the lock.
pub(in crate::queue) fn drop_spent_marks(store: &Store) -> io::Result<()> {
    let mut in_use = Vec::new();
    for (path, _) in queued(store)? {
        in_use.extend(store.read(&path)?.map(|text| layout::accepted_path(&text)));
    }
    let marks = store.list(Folder::Outbox.path())?.into_iter().filter(|entry| layout::is_accepted_mark(&entry.name));
    let paths = marks.map(|entry| Folder::Outbox.join(entry.name));
    paths.filter(|path| !in_use.contains(path)).try_for_each(|path| store.remove_file(&path))
}
