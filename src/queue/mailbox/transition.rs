//! Every move of mail from one folder to another, and the table of allowed moves.
//!
//! The folder is the state. A file is stamped by an atomic replace, so a crash leaves it whole and in one place.
//! A stamp that a crash leaves in the wrong folder is overwritten later.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::{Damaged, Error, Forbidden, Locked, Result, failed};
use crate::handoff::{
    Failure, Handoff, Priority, Progress, Remark, RemoteState, RemoteStatus, Report, Results, RoleName, WorkerName,
    name,
};
use crate::store::{Entry, FileKind, Folder, Overwrite, Store, if_present, layout, sync_together};
use crate::sys::text::printable_path;

/// The mail that a transition moves.
#[derive(Clone, Copy)]
pub enum Mail<'a> {
    File(&'a Path),
    /// Files that are claimed, or archived, together.
    Files(&'a [PathBuf]),
    Batch(&'a Path),
}

/// Why mail is moved. The cause decides how the mail is stamped.
pub enum Cause {
    /// A send has reached everyone, so the sender's copy goes to `sent/`.
    Delivered,
    /// A reader takes waiting mail.
    Claimed { worker: Option<WorkerName> },
    /// A reader has finished its work.
    Completed { at: Timestamp, result: Option<Remark>, progress: Progress },
    /// A waiting note has been answered by its reader.
    Answered,
    /// A waiting note that answers a question has been shown to the asker, and so counts as completed.
    Shown,
    /// Work in process returns to `inbox/new/`, with one more attempt counted.
    PutBack,
    /// Work in process returns to `inbox/new/`, with no attempt counted.
    Released,
    /// Failed mail was moved back to `inbox/new/` with `mv`.
    Restored,
    /// `handoff-fs retry` makes the mail wait again, with its attempts reset. So does a retry of what it waited for.
    Retried { at: Timestamp, by_agent: bool },
    /// A reader sets its work aside until what it has sent has ended.
    Deferred { at: Timestamp, notes: Option<Remark>, progress: Progress },
    /// The wait of blocked or deferred mail is over. The results are listed by each copy's id and role.
    Unblocked(BTreeMap<(String, RoleName), Results>),
    /// A waiting notice or answer will be shown with a deferred task, and so counts as completed.
    Given,
    /// Waiting mail is redirected to another role.
    Moved(Move),
    /// Old mail goes to the archive.
    Archived,
    /// Mail goes to `failed/`. The report says if it was refused, undelivered, given up, cancelled or damaged.
    Failed(Report),
    /// Another machine has reported a new state for mail relayed to it, so the local copy moves to match.
    RemoteUpdate(Box<RemoteStatus>),
    /// Mail for a role on another machine has failed, and that machine is known not to have it.
    Bounced(Report),
}

/// The destination of waiting mail that is redirected.
#[derive(Clone)]
pub struct Move {
    pub to: RoleName,
    pub priority: Option<Priority>,
    /// The pool, if the move is between a pool and one of its members.
    pub pool: Option<RoleName>,
}

impl Move {
    pub fn mark(&self, handoff: &mut Handoff, now: Timestamp) {
        if let Some(priority) = self.priority {
            handoff.mark_reordered(priority, now);
        }
        handoff.mark_moved(&self.to, self.pool.as_ref(), now);
    }
}

impl Cause {
    /// A completion of which nothing is known but its time, as by `mv`.
    pub fn completed_at(at: Timestamp) -> Self {
        Self::Completed { at, result: None, progress: Progress::default() }
    }

    /// Returns the folders that mail may leave for this cause, and the folder that it goes to.
    /// Mail that is retried or restored goes to `inbox/blocked/` in place of `inbox/new/` if it has an `after`.
    fn route(&self) -> (&'static [Folder], Folder) {
        use Folder::{Archive, Blocked, Completed, Failed, InProcess, Moved, New, Outbox, Sent};
        match self {
            Self::Delivered => (&[Outbox], Sent),
            Self::Claimed { .. } => (&[New], InProcess),
            Self::Completed { .. } => (&[InProcess], Completed),
            Self::Answered | Self::Shown | Self::Given => (&[New], Completed),
            Self::Deferred { .. } => (&[InProcess], Blocked),
            Self::Unblocked(_) => (&[Blocked], New),
            Self::Retried { .. } => (&[InProcess, Completed, Failed, Archive], New),
            Self::Moved(_) => (&[Blocked, New], Moved),
            Self::Archived => (&[Completed, Moved, Sent], Archive),
            Self::PutBack | Self::Released => (&[InProcess], New),
            Self::Restored => (&[Failed], New),
            Self::RemoteUpdate(status) => (&[New, InProcess, Completed, Failed, Archive], folder_for(&status.progress)),
            Self::Bounced(_) => (&[New, InProcess, Failed], Failed),
            Self::Failed(report) => match report.failure {
                Failure::GivenUp => (&[Blocked, New, InProcess], Failed),
                Failure::NotStarted => (&[Blocked], Failed),
                Failure::Cancelled => (&[Blocked, New, InProcess, Failed], Failed),
                Failure::FollowedUp => (&[Failed], Failed),
                Failure::Damaged => (&[Blocked, New, InProcess, Completed], Failed),
                _ => (&[Outbox], Failed),
            },
        }
    }

    /// Whether this cause may move `mail` into the directory `to`, which is a folder or a batch in one.
    pub fn allows(&self, mail: Mail, to: &Path) -> bool {
        let (sources, target) = self.route();
        let is_batch = matches!(mail, Mail::Batch(_));
        let may_enter_batch = !is_batch && matches!(self, Self::Claimed { .. } | Self::Completed { .. });
        let is_archive_day = target == Folder::Archive && layout::parent(to) == target.path();
        let enters_batch = may_enter_batch && Entry::of(to) == Entry::Batch(target);
        let waits_again = !is_batch && matches!(self, Self::Retried { .. }) && to == Folder::Blocked.path();
        let is_right_target = to == target.path() || is_archive_day || enters_batch || waits_again;
        let is_right_source = |path: &PathBuf| sources.iter().any(|folder| path.starts_with(folder.path()));
        let is_claim_of_batch = is_batch && matches!(self, Self::Claimed { .. });
        is_right_target && mail.paths().iter().all(is_right_source) && !is_claim_of_batch
    }
}

pub fn folder_for(progress: &RemoteState) -> Folder {
    match progress {
        RemoteState::Waiting => Folder::New,
        RemoteState::Working => Folder::InProcess,
        RemoteState::Done => Folder::Completed,
        RemoteState::Failed { .. } | RemoteState::Gone => Folder::Failed,
    }
}

impl<'a> Mail<'a> {
    /// The task or the batch at `path`.
    pub fn at(path: &'a Path) -> Self {
        if matches!(Entry::of(path), Entry::Batch(_)) { Self::Batch(path) } else { Self::File(path) }
    }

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

/// Moves `mail` into the directory `to`, durably. Returns the new path of its first file, or of the batch.
pub fn transition(locked: &mut Locked, mail: Mail, to: &Path, cause: &Cause) -> Result<PathBuf> {
    let paths = mail.paths();
    let from = paths.first().cloned().unwrap_or_default();
    let target = path_in(to, &from);
    if !cause.allows(mail, to) {
        return Err(Forbidden::NoSuchMove { from, to: target }.into());
    }
    let now = locked.mailbox.clock().now();
    match cause {
        Cause::Delivered => move_to_sent(locked, &from, &target)?,
        Cause::Claimed { worker } => stamp_then_move(locked, &paths, to, |it| it.mark_claimed(worker.as_ref(), now))?,
        Cause::Completed { at, result, progress } => complete(locked, mail, to, |handoff| {
            handoff.mark_progress(progress);
            handoff.mark_completed(*at);
            if let Some(result) = result {
                handoff.mark_result(result.as_str());
            }
        })?,
        Cause::Answered => stamp_then_move(locked, &paths, to, |handoff| handoff.mark_answered(now))?,
        Cause::Shown => stamp_then_move(locked, &paths, to, |handoff| handoff.mark_completed(now))?,
        Cause::Moved(step) => stamp_then_move(locked, &paths, to, |handoff| step.mark(handoff, now))?,
        Cause::Archived => move_to_archive(locked, &paths, to)?,
        Cause::Given => stamp_then_move(locked, &paths, to, |handoff| handoff.mark_given(now))?,
        Cause::Deferred { at, notes, progress } => stamp_then_move(locked, &paths, to, |handoff| {
            handoff.mark_progress(progress);
            handoff.mark_deferred(*at, notes.as_ref().map(Remark::as_str));
        })?,
        Cause::Unblocked(results) => {
            let roles = locked.roles.clone();
            stamp_then_move(locked, &paths, to, |handoff| {
                let copy = roles.owner(handoff).map(|role| (handoff.id().to_owned(), role.clone()));
                copy.and_then(|copy| results.get(&copy)).inspect(|results| handoff.mark_unblocked(results, now));
            })?
        }
        Cause::Retried { at, by_agent } => {
            move_then_stamp(locked, &from, &target, |handoff| {
                handoff.mark_retried(*at);
                if *by_agent {
                    handoff.count_retry_by_agent();
                }
            })?;
            failed::remove_orphaned_report(locked.store, &from)?;
        }
        Cause::PutBack if matches!(mail, Mail::Batch(_)) => put_back_batch(locked, &from, &target)?,
        Cause::PutBack => move_then_stamp(locked, &from, &target, Handoff::mark_put_back)?,
        Cause::Released => move_then_stamp(locked, &from, &target, Handoff::clear_claim)?,
        Cause::Restored => return restore(locked, mail, &from, &target),
        Cause::Failed(report) => return move_to_failed(locked, &from, report),
        Cause::RemoteUpdate(status) => {
            restamp(locked, &from, |handoff| handoff.mark_remote_status(status))?;
            return move_if_needed(locked, &from, to, status.progress.report());
        }
        Cause::Bounced(report) => {
            let failed = if from == target { from } else { move_to_failed(locked, &from, report)? };
            // Drop the relay stamps only after the move: waiting mail without them would be relayed again as new.
            restamp(locked, &failed, Handoff::mark_bounced)?;
            return move_if_needed(locked, &failed, to, None);
        }
    }
    Ok(target)
}

/// Moves one file to the folder that `cause` leads to, and removes any batch that this leaves empty.
pub fn move_file(locked: &mut Locked, path: &Path, cause: &Cause) -> Result<PathBuf> {
    let (_, folder) = cause.route();
    let moved = transition(locked, Mail::File(path), folder.path(), cause)?;
    remove_batch_if_empty(locked, path)?;
    Ok(moved)
}

/// Moves a damaged file to `failed/`, with a report.
pub fn quarantine(locked: &mut Locked, Damaged { path, reason }: &Damaged) -> Result<()> {
    let problem = format!("{} was taken out of the queue: {reason}", printable_path(path));
    log::warn!("{}: {problem}", locked.mailbox.worktree.display());
    let cause = Cause::Failed(Report::new(Failure::Damaged, vec![problem]));
    transition(locked, Mail::File(path), Folder::Failed.path(), &cause).map(drop)
}

/// Moves the file at `path` to `failed/` if it is not a valid handoff, as after an interrupted write.
pub fn quarantine_if_damaged(locked: &mut Locked, path: &Path) -> Result<()> {
    let Some(Err(reason)) = locked.store.load(path)? else { return Ok(()) };
    quarantine(locked, &Damaged { path: path.to_owned(), reason })
}

pub fn damaged_duplicate(path: &Path, original: &Path) -> Damaged {
    Damaged { path: path.to_owned(), reason: format!("it repeats {}", printable_path(original)) }
}

fn path_in(dir: &Path, path: &Path) -> PathBuf {
    dir.join(layout::file_name(path))
}

/// Renames a file and refreshes the index. The rename is durable once the new parent is synced.
pub fn rename(locked: &mut Locked, from: &Path, to: &Path, overwrite: Overwrite) -> io::Result<()> {
    locked.store.rename(from, to, overwrite)?;
    locked.index().refresh(from)?;
    locked.index().refresh(to)
}

/// Renames a file that another tool wrote, syncing the file and its new parent. SwarmForge's tools never sync.
pub fn rename_durably(locked: &mut Locked, from: &Path, to: &Path, overwrite: Overwrite) -> io::Result<()> {
    if locked.store.disk().stat(from)?.kind == FileKind::File {
        locked.store.sync(from)?;
    }
    rename(locked, from, to, overwrite)?;
    locked.store.sync(layout::parent(to))
}

fn move_to_sent(locked: &mut Locked, from: &Path, to: &Path) -> io::Result<()> {
    match rename(locked, from, to, Overwrite::No) {
        // `sent/` already has this send from an earlier try, so keep that file and delete the repeat.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            locked.store.remove_file(from)?;
            locked.store.sync(Folder::Outbox.path())
        }
        renamed => renamed.and_then(|()| locked.store.sync(Folder::Sent.path())),
    }
}

/// Moves `files` into the archive directory `day`. A file whose name is taken there gets a number added.
fn move_to_archive(locked: &mut Locked, files: &[PathBuf], day: &Path) -> io::Result<()> {
    /// People delete days of the archive whenever they like, and take no lock for it.
    const MAX_TRIES: usize = 20;
    for _ in 0..MAX_TRIES {
        if if_present(try_move_to_archive(locked, files, day))?.is_some() {
            return Ok(());
        }
    }
    Err(io::Error::other(format!("{} keeps being deleted; archive again when that is over", printable_path(day))))
}

fn try_move_to_archive(locked: &mut Locked, files: &[PathBuf], day: &Path) -> io::Result<()> {
    for dir in [Folder::Archive.path(), day] {
        if !locked.store.exists(dir)? {
            locked.store.make_dir(dir)?;
        }
        // Sync the parent even if the directory existed: its creator may have died before syncing.
        locked.store.sync(layout::parent(dir))?;
    }
    for file in files {
        if !locked.store.exists(file)? {
            continue;
        }
        let mut target = path_in(day, file);
        let mut number = 1;
        while locked.store.exists(&target)? {
            number += 1;
            target = path_in(day, file).with_extension(format!("{number}{}", name::SUFFIX));
        }
        rename(locked, file, &target, Overwrite::No)?;
    }
    locked.store.sync(day)
}

/// Rewrites the headers of `file` with `mark`, without moving it, and refreshes the index.
pub fn restamp(locked: &mut Locked, file: &Path, mark: impl Fn(&mut Handoff)) -> Result<()> {
    stamp(locked, &[file.to_owned()], mark)?;
    Ok(locked.index().refresh(file)?)
}

/// As `restamp` for files of one directory, and syncs that directory if any of them has changed.
pub fn restamp_durably(locked: &mut Locked, files: &[PathBuf], mark: impl Fn(&mut Handoff)) -> Result<()> {
    let changes_before = locked.store.changes();
    stamp(locked, files, mark)?;
    if let Some(first) = files.first().filter(|_| locked.store.changes() != changes_before) {
        files.iter().try_for_each(|file| locked.index().refresh(file))?;
        locked.store.sync(layout::parent(first))?;
    }
    Ok(())
}

/// Atomically rewrites the headers of each file with `mark`. The caller must sync the directory for durability.
fn stamp(locked: &Locked, files: &[PathBuf], mark: impl Fn(&mut Handoff)) -> Result<()> {
    /// The most files to sync in parallel, since each sync holds a file descriptor.
    const SYNCS_AT_ONCE: usize = 64;
    let mut staged = Vec::new();
    for path in files {
        if let Some(text) = stamped_text(locked, path, &mark)? {
            staged.push((path, locked.store.stage(&text)?));
        }
    }
    for group in staged.chunks(SYNCS_AT_ONCE) {
        let targets: Vec<_> = group.iter().map(|(_, file)| file.sync_target()).collect();
        sync_together(&targets).into_iter().collect::<io::Result<()>>()?;
    }
    for (path, file) in staged {
        // Check that the file is still there: an unmounted `mv` may have moved it, and the rename would recreate it.
        if !locked.store.exists(path)? {
            return Err(Error::Vanished(path.clone()));
        }
        file.place(path, Overwrite::Yes)?;
    }
    Ok(())
}

/// Returns the stamped text of a file, or `None` if the file is damaged or `mark` changes nothing.
fn stamped_text(locked: &Locked, path: &Path, mark: impl Fn(&mut Handoff)) -> Result<Option<Vec<u8>>> {
    let Ok(before) = locked.store.load(path)?.ok_or_else(|| Error::Vanished(path.to_owned()))? else { return Ok(None) };
    let mut handoff = before.clone();
    mark(&mut handoff);
    Ok(if handoff == before { None } else { Some(handoff.render()) })
}

fn stamp_then_move(locked: &mut Locked, files: &[PathBuf], to: &Path, mark: impl Fn(&mut Handoff)) -> Result<()> {
    stamp(locked, files, mark)?;
    if matches!(Entry::of(to), Entry::Batch(_)) && !locked.store.exists(to)? {
        locked.store.make_dir_durably(to)?;
    }
    for file in files {
        rename(locked, file, &path_in(to, file), Overwrite::No)?;
    }
    Ok(locked.store.sync(to)?)
}

/// Moves a file, and only then rewrites its headers, so that a task left in process by a crash keeps its `worker`.
fn move_then_stamp(locked: &mut Locked, from: &Path, to: &Path, mark: impl Fn(&mut Handoff)) -> Result<()> {
    let store = locked.store;
    let staged = stamped_text(locked, from, mark)?.map(|text| store.stage_durably(&text)).transpose()?;
    rename(locked, from, to, Overwrite::No)?;
    if let Some(staged) = staged {
        staged.place(to, Overwrite::Yes)?;
    }
    Ok(store.sync(layout::parent(to))?)
}

fn move_to_failed(locked: &mut Locked, from: &Path, report: &Report) -> Result<PathBuf> {
    let to = failed::free_path_for(locked, &layout::draft_name(layout::file_name(from)))?;
    failed::write_report(locked.store, &to, report)?;
    rename(locked, from, &to, Overwrite::No)?;
    locked.store.sync(Folder::Failed.path())?;
    Ok(to)
}

/// Durably moves a file into `to` unless it is there already, and writes `report` if there is one. Returns its path.
fn move_if_needed(locked: &mut Locked, from: &Path, to: &Path, report: Option<Report>) -> Result<PathBuf> {
    let target = path_in(to, from);
    match report {
        Some(report) if target == from => {
            failed::write_report(locked.store, from, &report)?;
            locked.index().refresh(from)?;
        }
        Some(report) => return move_to_failed(locked, from, &report),
        None if target == from => locked.store.sync(to)?,
        None => {
            rename(locked, from, &target, Overwrite::No)?;
            locked.store.sync(to)?;
            failed::remove_orphaned_report(locked.store, from)?;
        }
    }
    Ok(target)
}

/// Moves `mail` to `completed/`. A batch moves by one rename, unless a SwarmForge script has moved part of it already.
fn complete(locked: &mut Locked, mail: Mail, dir: &Path, mark: impl Fn(&mut Handoff) + Copy) -> Result<()> {
    let Mail::Batch(from) = mail else { return stamp_then_move(locked, &mail.paths(), dir, mark) };
    let to = &path_in(dir, from);
    let files = locked.store.files_in(from)?;
    if locked.store.list(to)?.is_empty() {
        stamp(locked, &files, mark)?;
        locked.store.sync(from)?;
        rename(locked, from, to, Overwrite::Yes)?;
        return Ok(locked.store.sync(Folder::Completed.path())?);
    }
    for file in files {
        if locked.store.exists(&path_in(to, &file))? {
            quarantine(locked, &damaged_duplicate(&file, &path_in(to, &file)))?;
        } else {
            stamp_then_move(locked, &[file], to, mark)?;
        }
    }
    Ok(remove_batch(locked, from)?)
}

/// Returns a batch's mail to `inbox/new/`. Once the directory is renamed there, repair finishes the job after a crash.
fn put_back_batch(locked: &mut Locked, from: &Path, to: &Path) -> Result<()> {
    for file in locked.store.files_in(from)? {
        let target = path_in(Folder::New.path(), &file);
        if locked.store.exists(&target)? {
            return Err(Forbidden::NameTaken(target).into());
        }
    }
    rename(locked, from, to, Overwrite::Yes)?;
    unpack_batch(locked, to)
}

/// Finishes putting back a batch that is in `inbox/new/`, by moving its files out.
pub(super) fn unpack_batch(locked: &mut Locked, batch: &Path) -> Result<()> {
    // Sync the batch's move to `inbox/new/` first, so that a crash cannot leave files in process with no claim.
    locked.store.sync(Folder::New.path())?;
    let files = locked.store.files_in(batch)?;
    stamp(locked, &files, Handoff::mark_put_back_once)?;
    for file in files {
        let target = path_in(Folder::New.path(), &file);
        if locked.store.exists(&target)? {
            quarantine(locked, &damaged_duplicate(&file, &target))?;
        } else {
            rename(locked, &file, &target, Overwrite::No)?;
        }
    }
    // Sync the files' moves before going on: SwarmForge's scripts would not find mail left in a batch in `inbox/new/`.
    locked.store.sync(Folder::New.path())?;
    Ok(remove_batch(locked, batch)?)
}

/// Removes a batch's directory after its mail has left. A directory that still holds other files is left in place.
pub fn remove_batch(locked: &mut Locked, batch: &Path) -> io::Result<()> {
    match locked.store.remove_dir(batch) {
        Err(error) if matches!(error.kind(), io::ErrorKind::DirectoryNotEmpty | io::ErrorKind::NotFound) => Ok(()),
        removed => removed.and_then(|()| locked.index().refresh(batch)),
    }
}

/// Removes the batch directory that `file` was moved out of, and the batch's report, if the directory is now empty.
pub fn remove_batch_if_empty(locked: &mut Locked, file: &Path) -> io::Result<()> {
    let batch = layout::parent(file);
    if matches!(Entry::of(batch), Entry::Batch(_)) {
        remove_batch(locked, batch)?;
        failed::remove_orphaned_report(locked.store, batch)?;
    }
    Ok(())
}

fn restore(locked: &mut Locked, mail: Mail, from: &Path, to: &Path) -> Result<PathBuf> {
    let files = mail.files(locked.store)?;
    let mut to = to.to_owned();
    let now = locked.mailbox.clock().now();
    for file in &files {
        let not_received = || Forbidden::NotReceived(file.clone());
        let handoff = locked.store.load(file)?.ok_or(Error::Vanished(file.clone()))?.map_err(|_| not_received())?;
        let role = locked.roles.addressee(&handoff).ok_or_else(not_received)?.clone();
        // Refuse if the role has another copy of this mail. A record in `inbox/moved/` does not count as one.
        if let Some(held) = locked.index().load_copy(handoff.id(), &role, layout::file_name(file), Some(file))?
            && locked.roles.folder_of(&held.path, &held.handoff) != Some(Folder::Moved)
        {
            return Err(Forbidden::NameTaken(held.path).into());
        }
        if file == from && !handoff.is_deferred() {
            to = path_in(locked.roles.waiting_folder(&handoff).path(), file);
        }
    }
    // Sync the files before requeueing them: anyone may have edited them in `failed/` without syncing.
    files.iter().try_for_each(|file| locked.store.sync(file))?;
    match mail {
        Mail::Batch(_) => put_back_batch(locked, from, &to)?,
        _ => move_then_stamp(locked, from, &to, |handoff| handoff.mark_restored(now))?,
    }
    failed::remove_orphaned_report(locked.store, from)?;
    Ok(to)
}
