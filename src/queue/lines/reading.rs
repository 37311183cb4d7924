//! Keeps the graph of lines in step with the folders.
//!
//! No mailbox is locked, so mail moves while it is read. A line must never seem to have ended early, so reading is
//! repeated until a whole pass finds no change. The daemon reads only the files that its journal names. A command has
//! no word of other processes' changes, so it lists the folders in each pass.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsStr;
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use parking_lot::MutexGuard;

use super::facts::read_facts;
use crate::handoff::{Failure, Ticket, name};
use crate::project::run_record::current_attempts;
use crate::queue::follow::lookup::read_in_parallel;
use crate::queue::follow::state::is_move_unfinished;
use crate::queue::mailbox::graph::{FileFacts, Graph, Id, KnownFile, Node};
use crate::queue::mailbox::journal::FileKey;
use crate::queue::mailbox::{CopyState, Mailbox, Swarm};
use crate::store::{DirEntry, Entry, Folder, if_present, layout};

/// How long before a handoff to start looking for its descendants, in case a clock was set back.
const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(10);
/// How long the daemon waits for word of a file that is missing, before it lists the folders to make sure.
const TIME_IN_DOUBT: Duration = Duration::from_secs(1);
const MAX_PASSES: usize = 50;
/// A graph of more files than this is dropped once it has doubled, so that it forgets mail that no longer matters.
const MIN_FILES_TO_DROP: usize = 50_000;

/// Which mail is kept in view, with all the lines that it depends on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Mail that is blocked or deferred, or has failed without starting.
    Waits,
    /// Also each failure that may be followed up. For a command, this can mean reading much older mail.
    WaitsAndFailures,
}

/// The graph of a swarm's lines, locked. Never lock it while holding a mailbox's lock. Updating it takes none.
pub struct Lines<'a> {
    pub(in crate::queue) swarm: &'a Swarm,
    pub(in crate::queue) graph: MutexGuard<'a, Graph>,
    /// False if mail kept changing while it was read, so that no line may be taken to have ended.
    pub is_steady: bool,
}

impl Deref for Lines<'_> {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

impl<'a> Lines<'a> {
    /// Locks the graph, which may be out of date until `update` is called.
    pub(in crate::queue) fn lock(swarm: &'a Swarm, scope: Scope) -> Self {
        let tracks_failures = swarm.is_in_daemon() || scope == Scope::WaitsAndFailures;
        let mut lines = Self { swarm, graph: swarm.graph().lock(), is_steady: false };
        let is_too_large = lines.files.len() > MIN_FILES_TO_DROP.max(2 * lines.size_when_listed);
        if lines.generation != swarm.generation || is_too_large || tracks_failures && !lines.tracks_failures {
            lines.graph.tracks_failures |= tracks_failures;
            lines.forget_all();
        }
        lines
    }

    /// Reads the lines of `ids`.
    pub fn of(swarm: &'a Swarm, ids: &[impl AsRef<str>]) -> io::Result<Self> {
        let mut lines = Self::lock(swarm, Scope::Waits);
        lines.update_with(ids, false)?;
        Ok(lines)
    }

    /// Reads every line that any of `ids` is in.
    pub fn around(swarm: &'a Swarm, ids: &[impl AsRef<str>]) -> io::Result<Self> {
        let mut lines = Self::lock(swarm, Scope::Waits);
        lines.update_with(ids, true)?;
        Ok(lines)
    }

    pub(in crate::queue) fn update(&mut self) -> io::Result<()> {
        self.update_with(&[""; 0], false)
    }

    fn update_with(&mut self, ids: &[impl AsRef<str>], with_ancestors: bool) -> io::Result<()> {
        self.is_steady = self.repeat_passes(ids, with_ancestors).inspect_err(|_| self.start_afresh())?;
        Ok(())
    }

    fn repeat_passes(&mut self, ids: &[impl AsRef<str>], with_ancestors: bool) -> io::Result<bool> {
        let mut passes = 0;
        while passes < MAX_PASSES {
            let since = self.since;
            ids.iter().for_each(|id| self.cover(id.as_ref()));
            // Read the attempts before the mail. One that is over by then has sent all that it will.
            self.read_attempts();
            let mut has_changed = self.read_journal()?;
            if self.needs_listing() {
                has_changed |= self.read_listing()?;
            }
            if with_ancestors {
                self.cover_ancestors(ids.iter().map(AsRef::as_ref));
            }
            if self.since == since {
                if !has_changed {
                    return Ok(true);
                }
                passes += 1;
            }
        }
        Ok(false)
    }

    /// As `update`, but the daemon lists the folders too, so that it knows of changes whose events are on their way.
    pub(in crate::queue) fn update_from_folders(&mut self) -> io::Result<()> {
        self.update()?;
        if self.swarm.is_in_daemon() && self.read_listing().inspect_err(|_| self.start_afresh())? {
            self.update()?;
        }
        Ok(())
    }

    /// Takes in what this process has just changed, without listing any folder again.
    pub(in crate::queue) fn update_own_changes(&mut self) -> io::Result<()> {
        self.read_journal().inspect_err(|_| self.start_afresh())?;
        if self.is_listed { Ok(()) } else { self.update() }
    }

    /// A read that has failed leaves the graph without that change. The daemon is woken to read all again.
    fn start_afresh(&mut self) {
        self.forget_all();
        self.swarm.journal().signal.raise();
    }

    fn forget_all(&mut self) {
        *self.graph =
            Graph { generation: self.swarm.generation, tracks_failures: self.tracks_failures, ..Graph::default() };
        self.swarm.journal().set_all_folders(false);
        self.swarm.journal().set_awaited(false);
    }

    /// Has the next pass read all that may descend from `id`.
    fn cover(&mut self, id: &str) {
        let start = earliest_descendant(id);
        if self.since.is_none_or(|since| start < since) {
            self.swarm.journal().set_all_folders(true);
            self.graph.since = Some(start);
            self.graph.is_listed = false;
        }
    }

    /// Has the next pass read the known ancestors of `ids`, and so find theirs. Returns whether that is more to read.
    pub(in crate::queue) fn cover_ancestors(&mut self, ids: impl IntoIterator<Item = impl AsRef<str>>) -> bool {
        let since = self.since;
        let ancestors: Vec<Id> = self.with_ancestors(ids).iter().map(|node| node.id.clone()).collect();
        ancestors.iter().for_each(|id| self.cover(id));
        self.since != since
    }

    fn read_attempts(&mut self) {
        if self.since.is_some() {
            let attempts = current_attempts(&self.swarm.project.checkout);
            let now: HashSet<Id> = attempts.iter().flat_map(|it| &it.mail).map(|id| id.as_str().into()).collect();
            let graph = &mut *self.graph;
            graph.changed.extend(now.symmetric_difference(&graph.attempted).cloned());
            graph.attempted = now;
        }
    }

    fn needs_listing(&self) -> bool {
        let is_overdue = |&since: &_| self.swarm.clock.since(since) >= TIME_IN_DOUBT;
        !(self.is_listed && self.swarm.is_in_daemon()) || self.in_doubt.values().any(is_overdue)
    }

    /// Reads the files that the journal names. Returns whether any has changed.
    fn read_journal(&mut self) -> io::Result<bool> {
        let Some(changed) = self.swarm.journal().take() else {
            self.forget_all();
            return Ok(true);
        };
        let mut keys = BTreeSet::new();
        let mut mailboxes = BTreeMap::new();
        for FileKey(worktree, path) in changed {
            let Some(mailbox) = self.swarm.mailbox(&worktree) else { continue };
            mailboxes.insert(worktree, mailbox);
            match Entry::of(&path) {
                Entry::Batch(_) => keys.extend(self.files_now_and_before(mailbox, &path)?),
                _ => _ = keys.insert(FileKey(mailbox.key.clone(), path)),
            }
        }
        let mut has_changed = self.read_files(keys.into_iter().map(|key| (key, None)).collect())?;
        // A task may have ended while a command's send for it is still in the outbox.
        for mailbox in mailboxes.values() {
            let sends = self.files_now_and_before(mailbox, Folder::Outbox.path())?;
            has_changed |= self.read_files(sends.into_iter().map(|key| (key, None)).collect())?;
        }
        Ok(has_changed)
    }

    /// Returns the handoffs that are in `dir`, and those that were.
    fn files_now_and_before(&self, mailbox: &Mailbox, dir: &Path) -> io::Result<BTreeSet<FileKey>> {
        let now = mailbox.store.files_in(dir)?.into_iter().map(|path| FileKey(mailbox.key.clone(), path));
        let from_dir = self.files.range(FileKey(mailbox.key.clone(), dir.join(""))..).map(|(key, _)| key);
        let before = from_dir.take_while(|FileKey(worktree, path)| *worktree == mailbox.key && path.starts_with(dir));
        Ok(before.cloned().chain(now).collect())
    }

    /// Lists the folders, and reads the files that differ from the graph's. Returns whether there were any.
    fn read_listing(&mut self) -> io::Result<bool> {
        let was_in_doubt = self.in_doubt.clone();
        let mut listed = BTreeMap::new();
        let mut is_whole = !self.swarm.project.checkout.is_changing_roles();
        for mailbox in self.swarm.mailboxes() {
            // One mailbox that cannot be read must not stop the lines that do not pass through it.
            is_whole &= if_present(mailbox.locate().and_then(|()| self.list(mailbox, &mut listed))).is_ok();
        }
        if !std::mem::replace(&mut self.graph.is_listed, true) {
            self.graph.size_when_listed = listed.len();
        }
        let gone: Vec<FileKey> = self.files.keys().filter(|key| !listed.contains_key(key)).cloned().collect();
        let mut has_changed = !gone.is_empty();
        for key in gone {
            self.graph.remove(&key).into_iter().for_each(|id| self.note_change(&id));
        }
        listed.retain(|key, inode| self.files.get(key).is_none_or(|known| known.inode != *inode));
        has_changed |= self.read_files(listed.into_iter().collect())?;

        for (id, since) in was_in_doubt {
            if self.in_doubt.get(&id) != Some(&since) {
                continue;
            }
            if is_whole && !self.is_between_mailboxes(&id)? {
                self.graph.in_doubt.remove(&id);
                self.graph.changed.insert(id);
            } else {
                self.graph.in_doubt.insert(id, self.swarm.clock.instant());
            }
        }
        Ok(has_changed)
    }

    fn list(&self, mailbox: &Mailbox, listed: &mut BTreeMap<FileKey, Option<u64>>) -> io::Result<()> {
        let earliest = self.since.map(name::sortable_time);
        let mut add = |dir: &Path, entry: &DirEntry| {
            if name::is_handoff(&entry.name) && is_in_view(dir, &entry.name, earliest.as_deref()) {
                listed.insert(FileKey(mailbox.key.clone(), dir.join(&entry.name)), Some(entry.inode));
            }
            Ok(())
        };
        let Some(since) = self.since else {
            return ALWAYS_IN_VIEW.into_iter().try_for_each(|folder| mailbox.store.walk(folder, &mut add));
        };
        Folder::ALL.into_iter().try_for_each(|folder| mailbox.store.walk(folder, &mut add))?;
        for day in mailbox.store.archived_days()?.range::<PathBuf, _>(layout::archive_dir_at(since)..) {
            mailbox.store.list(day)?.iter().try_for_each(|entry| add(day, entry))?;
        }
        Ok(())
    }

    fn is_between_mailboxes(&self, id: &str) -> io::Result<bool> {
        for file in self.nodes.get(id).iter().flat_map(|node| &node.files) {
            if let Some(mailbox) = self.swarm.mailbox(&file.worktree).filter(|_| file.state == CopyState::Moved)
                && is_move_unfinished(mailbox, &file.path)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Reads each file, which comes with its inode if that is known. Returns whether any has changed.
    fn read_files(&mut self, mut files: Vec<(FileKey, Option<u64>)>) -> io::Result<bool> {
        let swarm = self.swarm;
        let earliest = self.since.map(name::sortable_time);
        files.retain(|(FileKey(_, path), _)| {
            is_in_view(layout::parent(path), layout::file_name(path), earliest.as_deref())
        });
        let all_facts = read_in_parallel(&files, |(FileKey(worktree, path), _)| {
            Ok(Some(swarm.mailbox(worktree).map_or(Ok(None), |mailbox| read_facts(swarm, mailbox, path))?))
        })?;
        let mut changed = Vec::new();
        for ((key, inode), facts) in files.into_iter().zip(all_facts) {
            let id = facts.as_ref().map(|(id, ..)| id.clone());
            if self.files.get(&key).is_some_and(|known| known.id != id || id.is_none()) {
                changed.extend(self.graph.remove(&key));
            }
            if let Some((id, mail, file)) = facts {
                changed.extend(self.graph.insert(&id, mail, file).then_some(id));
            }
            if id.is_some() || inode.is_some() {
                self.graph.files.insert(key, KnownFile { inode, id });
            }
        }
        for id in changed.iter().collect::<BTreeSet<_>>() {
            self.forget_batch_items_that_have_left(id)?;
            self.note_change(id);
        }
        Ok(!changed.is_empty())
    }

    /// inotify does not report that a file has left a batch, but only that it has arrived elsewhere.
    fn forget_batch_items_that_have_left(&mut self, id: &Id) -> io::Result<()> {
        let files = &self.graph.node_mut(id).files;
        let keys: Vec<FileKey> = files.iter().map(|file| FileKey(file.worktree.clone(), file.path.clone())).collect();
        for key in keys.iter().filter(|FileKey(_, path)| matches!(Entry::of(path), Entry::Mail { in_batch: true, .. }))
        {
            if !self.swarm.mailbox(&key.0).map_or(Ok(false), |mailbox| mailbox.store.exists(&key.1))? {
                self.graph.remove(key);
            }
        }
        Ok(())
    }

    fn note_change(&mut self, id: &Id) {
        let now = self.swarm.clock.instant();
        let tracks_failures = self.tracks_failures;
        let graph = &mut *self.graph;
        let node = &*graph.node_mut(id);
        let lacks_a_file = node.files.is_empty() || node.lacking().next().is_some();
        let is_pending = node.copies().any(|copy| is_pending(node, copy, tracks_failures));
        let awaited = if is_pending { node.mail.after.clone() } else { Vec::new() };
        graph.changed.insert(id.clone());
        _ = if lacks_a_file { graph.in_doubt.insert(id.clone(), now) } else { graph.in_doubt.remove(id) };
        _ = if is_pending { graph.pending.insert(id.clone()) } else { graph.pending.remove(id) };
        if is_pending {
            awaited.iter().chain([id]).for_each(|id| self.cover(id));
        }
        // The awaited mail may have been sent a moment ago, with its files still to be read.
        for id in awaited {
            if !self.graph.node_mut(&id).is_known() {
                self.graph.in_doubt.insert(id, now);
            }
        }
        self.swarm.journal().set_awaited(!self.pending.is_empty());
    }
}

/// Returns the earliest time that the id of any descendant of `id` can have.
pub fn earliest_descendant(id: &str) -> Timestamp {
    let sent_at = Ticket::from_id(id).and_then(|(ticket, _)| ticket.time.checked_sub(MAX_CLOCK_SKEW).ok());
    sent_at.unwrap_or(Timestamp::UNIX_EPOCH)
}

const ALWAYS_IN_VIEW: [Folder; 2] = [Folder::Blocked, Folder::Failed];

/// Whether the graph keeps the file `name` in `dir`. `earliest` is its start, as file names write it.
fn is_in_view(dir: &Path, name: &OsStr, earliest: Option<&str>) -> bool {
    earliest.is_some_and(|earliest| !name::is_sealed(name) || name::without_priority(name) >= earliest.as_bytes())
        || ALWAYS_IN_VIEW.iter().any(|folder| dir.starts_with(folder.path()))
}

fn is_pending(node: &Node, copy: &FileFacts, tracks_failures: bool) -> bool {
    let may_be_followed_up = copy.needs_follow_up() && (copy.notice.is_some() || !node.mail.parents.is_empty());
    matches!(copy.state, CopyState::Blocked | CopyState::Deferred)
        || copy.failure == Some(Failure::NotStarted)
        || may_be_followed_up && tracks_failures
}
