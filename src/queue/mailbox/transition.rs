//! Every move of mail from one folder to another, and the table of those that are allowed.
//!
//! The folder is the state. A file is stamped by replacing it where it is, so a crash leaves it
//! whole in one place. A stamp that a crash leaves in the wrong folder is overwritten later.

use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::stamping::{restamp, stamp, stamped};
use super::{Damaged, Error, Forbidden, Locked, Result, failed};
use crate::handoff::{
    Failure, Handoff, Priority, Remark, RemoteState, RemoteStatus, Report, RoleName, WorkerName, name,
};
use crate::store::{Entry, FileKind, Folder, Overwrite, Store, layout};
use crate::sys::text::printable_path;

/// What is moved.
#[derive(Clone, Copy)]
pub(in crate::queue) enum Mail<'a> {
    File(&'a Path),
    /// Files that are claimed, or archived, together.
    Files(&'a [PathBuf]),
    Batch(&'a Path),
}

/// Why it is moved. That decides how it is stamped.
pub(in crate::queue) enum Cause {
    /// The sender's copy of a send that has reached everyone.
    Delivered,
    Claimed {
        worker: Option<WorkerName>,
    },
    Completed {
        at: Timestamp,
        result: Option<Remark>,
    },
    /// A waiting note, which its reader has answered.
    Answered,
    /// A waiting note that is an answer, and that the sender who asked has been shown.
    Shown,
    PutBack,
    /// Put back without counting an attempt.
    Released,
    Restored,
    Retried {
        at: Timestamp,
    },
    Moved(Move),
    Archived,
    /// Refused, undelivered, given up, cancelled or damaged, as the report says.
    Failed(Report),
    /// The copy for a role elsewhere follows the one on that role's machine.
    Heard(Box<RemoteStatus>),
    /// Such a copy has failed, and that machine is known not to have it.
    Bounced(Report),
}

/// Where waiting mail is sent on to.
#[derive(Clone)]
pub(in crate::queue) struct Move {
    pub to: RoleName,
    pub priority: Option<Priority>,
    /// It is given if the move is between that pool and a member.
    pub pool: Option<RoleName>,
}

impl Move {
    pub fn mark(&self, handoff: &mut Handoff, now: Timestamp) {
        self.priority.iter().for_each(|&priority| handoff.mark_reordered(priority, now));
        handoff.mark_moved(&self.to, self.pool.as_ref(), now);
    }
}

impl Cause {
    /// The table: the folders that mail may leave for this cause, and the folder that it goes to.
    fn route(&self) -> (&'static [Folder], Folder) {
        use Folder::{Archive, Completed, Failed, InProcess, Moved, New, Outbox, Sent};
        match self {
            Self::Delivered => (&[Outbox], Sent),
            Self::Claimed { .. } => (&[New], InProcess),
            Self::Completed { .. } => (&[InProcess], Completed),
            Self::Answered | Self::Shown => (&[New], Completed),
            Self::Retried { .. } => (&[InProcess, Completed, Failed, Archive], New),
            Self::Moved(_) => (&[New], Moved),
            Self::Archived => (&[Completed, Moved, Sent], Archive),
            Self::PutBack | Self::Released => (&[InProcess], New),
            Self::Restored => (&[Failed], New),
            Self::Heard(standing) => (&[New, InProcess, Completed, Failed, Archive], folder_for(&standing.progress)),
            Self::Bounced(_) => (&[New, InProcess, Failed], Failed),
            Self::Failed(report) => match report.failure {
                Failure::GivenUp => (&[New, InProcess], Failed),
                Failure::Cancelled => (&[New, InProcess, Failed], Failed),
                Failure::Damaged => (&[New, InProcess, Completed], Failed),
                _ => (&[Outbox], Failed),
            },
        }
    }

    /// Whether the table lets `mail` go into the directory `to`, which is a folder or a batch in one.
    pub fn allows(&self, mail: Mail, to: &Path) -> bool {
        let (sources, target) = self.route();
        let is_batch = matches!(mail, Mail::Batch(_));
        let may_enter_batch = !is_batch && matches!(self, Self::Claimed { .. } | Self::Completed { .. });
        let is_a_day = target == Folder::Archive && layout::parent(to) == target.path();
        let is_right_target =
            to == target.path() || is_a_day || may_enter_batch && Entry::of(to) == Entry::Batch(target);
        let is_right_source = |path: &PathBuf| sources.iter().any(|folder| path.starts_with(folder.path()));
        let is_claim_of_batch = is_batch && matches!(self, Self::Claimed { .. });
        is_right_target && mail.paths().iter().all(is_right_source) && !is_claim_of_batch
    }
}

pub(in crate::queue) fn folder_for(progress: &RemoteState) -> Folder {
    match progress {
        RemoteState::Waiting => Folder::New,
        RemoteState::Working => Folder::InProcess,
        RemoteState::Done => Folder::Completed,
        RemoteState::Failed { .. } | RemoteState::Gone => Folder::Failed,
    }
}

impl Mail<'_> {
    pub fn files(self, store: &Store) -> io::Result<Vec<PathBuf>> {
        if let Self::Batch(batch) = self { store.files_in(batch) } else { Ok(self.paths()) }
    }

    fn paths(self) -> Vec<PathBuf> {
        match self {
            Self::File(path) | Self::Batch(path) => vec![path.to_owned()],
            Self::Files(paths) => paths.to_vec(),
        }
    }
}

/// Moves `mail` into the directory `to`, durably. Returns where the first of it now is.
pub(in crate::queue) fn transition(locked: &mut Locked, mail: Mail, to: &Path, cause: &Cause) -> Result<PathBuf> {
    let from = mail.paths().into_iter().next().unwrap_or_default();
    let target = inside(to, &from);
    if !cause.allows(mail, to) {
        return Err(Forbidden::NoSuchMove { from, to: target }.into());
    }
    let now = locked.mailbox.clock().now();
    match (cause, mail) {
        (Cause::Delivered, _) => file_as_sent(locked, &from, &target)?,
        (Cause::Claimed { worker }, _) => {
            stamp_then_move(locked, &mail.paths(), to, |handoff| handoff.mark_claimed(worker.as_ref(), now))?
        }
        (Cause::Completed { at, result }, _) => {
            let mark = |handoff: &mut Handoff| {
                handoff.mark_completed(*at);
                result.iter().for_each(|result| handoff.mark_result(result.as_str()));
            };
            match mail {
                Mail::Batch(_) => complete_batch(locked, &from, &target, mark)?,
                _ => stamp_then_move(locked, &mail.paths(), to, mark)?,
            }
        }
        (Cause::Answered, _) => stamp_then_move(locked, &mail.paths(), to, |handoff| handoff.mark_answered(now))?,
        (Cause::Shown, _) => stamp_then_move(locked, &mail.paths(), to, |handoff| handoff.mark_completed(now))?,
        (Cause::Moved(step), _) => stamp_then_move(locked, &mail.paths(), to, |handoff| step.mark(handoff, now))?,
        (Cause::Archived, _) => file_in_archive(locked, &mail.paths(), to)?,
        (Cause::Retried { at }, _) => {
            move_then_stamp(locked, &from, &target, |handoff| handoff.mark_retried(*at))?;
            failed::drop_error_if_orphaned(locked.store, &from)?;
        }
        (Cause::PutBack, Mail::Batch(_)) => put_back_batch(locked, &from, &target)?,
        (Cause::PutBack, _) => move_then_stamp(locked, &from, &target, Handoff::mark_put_back)?,
        (Cause::Released, _) => move_then_stamp(locked, &from, &target, Handoff::clear_claim)?,
        (Cause::Restored, _) => take_back(locked, mail, &from, &target)?,
        (Cause::Failed(report), _) => return Ok(explain_then_move(locked, &from, report)?),
        (Cause::Heard(standing), _) => {
            return mirror(locked, &from, to, standing.progress.report(), |handoff| handoff.mark_heard(standing));
        }
        (Cause::Bounced(report), _) => {
            let failed = if from == target { from } else { explain_then_move(locked, &from, report)? };
            // The stamps go last, since mail that waits without them would be offered as new.
            return mirror(locked, &failed, to, None, Handoff::mark_bounced);
        }
    }
    Ok(target)
}

/// Takes a file that is no handoff out of the queue.
pub(in crate::queue) fn quarantine(locked: &mut Locked, Damaged { path, reason }: &Damaged) -> Result<()> {
    let problem = format!("{} was taken out of the queue: {reason}", printable_path(path));
    log::warn!("{}: {problem}", locked.mailbox.worktree.display());
    let cause = Cause::Failed(Report::new(Failure::Damaged, vec![problem]));
    transition(locked, Mail::File(path), Folder::Failed.path(), &cause).map(drop)
}

/// Quarantines a damaged file, such as an interrupted copy, if one is at `path`.
pub(in crate::queue) fn clear_way_for(locked: &mut Locked, path: &Path) -> Result<()> {
    match locked.store.load(path)? {
        Some(Err(reason)) => quarantine(locked, &Damaged { path: path.to_owned(), reason }),
        _ => Ok(()),
    }
}

pub(in crate::queue) fn repeat_of(path: &Path, original: &Path) -> Damaged {
    Damaged { path: path.to_owned(), reason: format!("it repeats {}", printable_path(original)) }
}

fn inside(dir: &Path, path: &Path) -> PathBuf {
    dir.join(layout::file_name(path))
}

/// Renames, and takes that into the index. It is durable once the new parent is synced.
pub(in crate::queue) fn rename(locked: &mut Locked, from: &Path, to: &Path, overwrite: Overwrite) -> io::Result<()> {
    locked.store.rename(from, to, overwrite)?;
    locked.index().refresh(from)?;
    locked.index().refresh(to)
}

/// As `rename`, for a file that another tool wrote. SwarmForge's tools never sync, so we do on their behalf.
pub(in crate::queue) fn rename_durably(
    locked: &mut Locked,
    from: &Path,
    to: &Path,
    overwrite: Overwrite,
) -> io::Result<()> {
    if locked.store.disk().stat(from)?.kind == FileKind::File {
        locked.store.sync(from)?;
    }
    rename(locked, from, to, overwrite)?;
    locked.store.sync(layout::parent(to))
}

fn file_as_sent(locked: &mut Locked, from: &Path, to: &Path) -> io::Result<()> {
    match rename(locked, from, to, Overwrite::No) {
        // The send was a repeat, and the first record stands.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            locked.store.remove_file(from)?;
            locked.store.sync(Folder::Outbox.path())
        }
        renamed => renamed.and_then(|()| locked.store.sync(Folder::Sent.path())),
    }
}

/// Copies of one handoff, such as the sender's and its own as a recipient, are told apart by a number.
fn file_in_archive(locked: &mut Locked, files: &[PathBuf], day: &Path) -> io::Result<()> {
    for dir in [Folder::Archive.path(), day] {
        if !locked.store.exists(dir)? {
            locked.store.make_dir(dir)?;
        }
        // Whoever made it may have died before its sync.
        locked.store.sync(layout::parent(dir))?;
    }
    for file in files {
        let (mut target, mut number) = (inside(day, file), 1);
        while locked.store.exists(&target)? {
            number += 1;
            target = inside(day, file).with_extension(format!("{number}{}", name::SUFFIX));
        }
        rename(locked, file, &target, Overwrite::No)?;
    }
    locked.store.sync(day)
}

fn stamp_then_move(locked: &mut Locked, files: &[PathBuf], to: &Path, mark: impl Fn(&mut Handoff)) -> Result<()> {
    stamp(locked, files, mark)?;
    if matches!(Entry::of(to), Entry::Batch(_)) && !locked.store.exists(to)? {
        locked.store.make_dir_durably(to)?;
    }
    for file in files {
        rename(locked, file, &inside(to, file), Overwrite::No)?;
    }
    Ok(locked.store.sync(to)?)
}

/// The move comes first, because a task that stays in process after a crash must keep its worker.
fn move_then_stamp(locked: &mut Locked, from: &Path, to: &Path, mark: impl Fn(&mut Handoff)) -> Result<()> {
    let store = locked.store;
    let stamped = stamped(locked, &[from.to_owned()], mark)?;
    let staged = stamped.first().map(|item| store.stage_durably(&item.handoff.render())).transpose()?;
    rename(locked, from, to, Overwrite::No)?;
    staged.map(|staged| staged.place(to, Overwrite::Yes)).transpose()?;
    Ok(store.sync(layout::parent(to))?)
}

fn explain_then_move(locked: &mut Locked, from: &Path, report: &Report) -> io::Result<PathBuf> {
    let to = failed::make_room(locked, &layout::draft_name(layout::file_name(from)))?;
    failed::explain(locked.store, &to, report)?;
    rename(locked, from, &to, Overwrite::No)?;
    locked.store.sync(Folder::Failed.path())?;
    Ok(to)
}

/// Stamps a file and takes it into `to`, unless it is there already. Returns where it is.
fn mirror(
    locked: &mut Locked,
    from: &Path,
    to: &Path,
    report: Option<Report>,
    mark: impl Fn(&mut Handoff),
) -> Result<PathBuf> {
    restamp(locked, from, mark)?;
    let target = inside(to, from);
    match report {
        Some(report) if target == from => failed::explain(locked.store, from, &report)?,
        Some(report) => return Ok(explain_then_move(locked, from, &report)?),
        None if target == from => locked.store.sync(to)?,
        None => {
            rename(locked, from, &target, Overwrite::No)?;
            locked.store.sync(to)?;
            failed::drop_error_if_orphaned(locked.store, from)?;
        }
    }
    Ok(target)
}

/// One rename completes them all, unless SwarmForge's script has begun to complete the batch file by file.
fn complete_batch(locked: &mut Locked, from: &Path, to: &Path, mark: impl Fn(&mut Handoff) + Copy) -> Result<()> {
    let files = locked.store.files_in(from)?;
    if locked.store.list(to)?.is_empty() {
        stamp(locked, &files, mark)?;
        locked.store.sync(from)?;
        rename(locked, from, to, Overwrite::Yes)?;
        return Ok(locked.store.sync(Folder::Completed.path())?);
    }
    for file in files {
        match locked.store.exists(&inside(to, &file))? {
            true => quarantine(locked, &repeat_of(&file, &inside(to, &file)))?,
            false => stamp_then_move(locked, &[file], to, mark)?,
        }
    }
    Ok(remove_batch(locked, from)?)
}

/// The directory's rename is the commit: whoever finds a batch in `inbox/new/` dissolves it.
fn put_back_batch(locked: &mut Locked, from: &Path, to: &Path) -> Result<()> {
    for file in locked.store.files_in(from)? {
        let target = inside(Folder::New.path(), &file);
        if locked.store.exists(&target)? {
            return Err(Forbidden::NameTaken(target).into());
        }
    }
    rename(locked, from, to, Overwrite::Yes)?;
    dissolve(locked, to)
}

/// Finishes putting back a batch that is in `inbox/new/`.
pub(in crate::queue) fn dissolve(locked: &mut Locked, batch: &Path) -> Result<()> {
    // The batch must be in `inbox/new/` for good before its files lose their claim.
    locked.store.sync(Folder::New.path())?;
    let files = locked.store.files_in(batch)?;
    stamp(locked, &files, Handoff::mark_put_back_once)?;
    for file in files {
        let target = inside(Folder::New.path(), &file);
        match locked.store.exists(&target)? {
            true => quarantine(locked, &repeat_of(&file, &target))?,
            false => rename(locked, &file, &target, Overwrite::No)?,
        }
    }
    // SwarmForge's scripts would not look for mail in a batch there.
    locked.store.sync(Folder::New.path())?;
    Ok(remove_batch(locked, batch)?)
}

/// Removes a batch whose mail has left. If other files keep it there, it is ignored as empty.
pub(in crate::queue) fn remove_batch(locked: &mut Locked, batch: &Path) -> io::Result<()> {
    match locked.store.remove_dir(batch) {
        Err(error) if matches!(error.kind(), io::ErrorKind::DirectoryNotEmpty | io::ErrorKind::NotFound) => Ok(()),
        removed => removed.and_then(|()| locked.index().refresh(batch)),
    }
}

/// Clears up after `file` has left, if it was the last of a batch.
pub(in crate::queue) fn remove_batch_if_empty(locked: &mut Locked, file: &Path) -> io::Result<()> {
    let batch = layout::parent(file);
    if matches!(Entry::of(batch), Entry::Batch(_)) {
        remove_batch(locked, batch)?;
        failed::drop_error_if_orphaned(locked.store, batch)?;
    }
    Ok(())
}

fn take_back(locked: &mut Locked, mail: Mail, from: &Path, to: &Path) -> Result<()> {
    let is_batch = matches!(mail, Mail::Batch(_));
    let (files, now) = (mail.files(locked.store)?, locked.mailbox.clock().now());
    for file in &files {
        let not_received = || Forbidden::NotReceived(file.clone());
        let handoff = locked.store.load(file)?.ok_or(Error::Vanished(file.clone()))?.map_err(|_| not_received())?;
        let role = locked.roles.addressee(&handoff).ok_or_else(not_received)?.clone();

        // What it left behind when it was moved away earlier is no second copy.
        if let Some(held) = locked.index().held(handoff.id(), &role, layout::file_name(file), Some(file))?
            && locked.roles.folder_of(&held.path, &held.handoff) != Some(Folder::Moved)
        {
            return Err(Forbidden::NameTaken(held.path).into());
        }
    }
    // Anyone may have edited it in `failed/`, without a sync.
    files.iter().try_for_each(|file| locked.store.sync(file))?;
    match is_batch {
        true => put_back_batch(locked, from, to)?,
        false => move_then_stamp(locked, from, to, |handoff| handoff.mark_restored(now))?,
    }
    Ok(failed::drop_error_if_orphaned(locked.store, from)?)
}
