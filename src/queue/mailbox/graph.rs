//! An index of which mail descends from which, and of where its copies are. `queue/lines/` fills it and reads it.
//!
//! It is only a cache of headers, and covers only the mail that was sent since the oldest handoff of interest.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;

use super::CopyState;
use super::journal::FileKey;
use crate::handoff::{Failure, RemoteLine, RoleName};
use crate::project::RoleKind;
use crate::store::{Entry, Folder, layout};

/// A handoff's id. Ids sort by the second in which they were sent.
pub type Id = Arc<str>;

/// What all the files of a handoff have in common.
#[derive(Clone, Debug, Default)]
pub struct MailFacts {
    pub sender: String,
    /// The recipients, in lower case.
    pub recipients: Vec<String>,
    pub task: Option<String>,
    pub subject: String,
    pub created_at: Timestamp,
    pub parents: Vec<Id>,
    pub after: Vec<Id>,
    /// For a notice or an answer, the tasks that sent the mail that it is about.
    pub replies_to: Vec<Id>,
    pub is_notice: bool,
    /// Whether it hands work on. A notice, an answer to its parent, and mail to `human` alone do not.
    pub is_work: bool,
    pub is_from_human: bool,
    pub is_from_elsewhere: bool,
    pub hop_count: u32,
    pub commit: Option<String>,
    pub base: Option<String>,
}

/// One file of a handoff: a recipient's copy, or the sender's record, whose state is `NotHeld`.
#[derive(Clone, Debug, PartialEq)]
pub struct FileFacts {
    pub worktree: Arc<Path>,
    pub path: PathBuf,
    pub state: CopyState,
    pub role: RoleName,
    pub role_kind: RoleKind,
    pub is_for_human: bool,
    /// The recipient that the copy was made for, in lower case.
    pub first_holder: String,
    pub failure: Option<Failure>,
    /// When the copy arrived, or was last retried.
    pub started_at: Timestamp,
    /// The time of its latest stamp.
    pub stamped_at: Option<Timestamp>,
    /// When the task last came back, unless it has been retried since.
    pub resumed_at: Option<Timestamp>,
    pub retried_at: Option<Timestamp>,
    /// The times at which the task came back or was retried, oldest first.
    pub restarts: Vec<Timestamp>,
    /// Whether it is a notice or an answer that was given to a deferred task.
    pub is_given: bool,
    /// The id of the notice of this ending, if one is due or has been sent.
    pub notice: Option<Id>,
    pub result_commit: Option<String>,
    pub remote_line: RemoteLine,
    pub retries_by_agents: u32,
}

impl FileFacts {
    pub fn is_copy(&self) -> bool {
        !matches!(self.state, CopyState::NotHeld | CopyState::Moved)
    }

    pub fn is_being_sent(&self) -> bool {
        self.path.starts_with(Folder::Outbox.path())
    }

    /// Whether the copy has failed, and nobody has dealt with that.
    pub fn needs_follow_up(&self) -> bool {
        self.state == CopyState::Failed && !self.failure.is_some_and(Failure::is_dealt_with)
    }
}

#[derive(Default)]
pub struct Node {
    pub id: Id,
    /// Empty for an id that is only named by other mail.
    pub mail: MailFacts,
    pub files: Vec<FileFacts>,
    pub children: BTreeSet<Id>,
    /// The mail that names this in its `after`.
    pub waiters: BTreeSet<Id>,
    /// The notices and answers for the mail that this has sent.
    pub replies: BTreeSet<Id>,
    /// The `first_holder` of each copy that has ever been seen.
    holders: Vec<String>,
}

impl Node {
    pub fn is_known(&self) -> bool {
        !self.mail.sender.is_empty()
    }

    /// Its subject, or its id if it is only named by other mail.
    pub fn name(&self) -> &str {
        if self.is_known() { &self.mail.subject } else { &self.id }
    }

    pub fn copies(&self) -> impl Iterator<Item = &FileFacts> {
        self.files.iter().filter(|file| file.is_copy())
    }

    /// The recipients that should have a copy, and do not.
    pub fn lacking(&self) -> impl Iterator<Item = &String> {
        let has_record = self.files.iter().any(|file| file.state == CopyState::NotHeld);
        let named = self.mail.recipients.iter().filter(move |name| has_record && !self.holders.contains(name));
        named.chain(&self.holders).filter(|&name| self.copies().all(|copy| copy.first_holder != *name))
    }

    /// Whether `child` was sent for `copy`. A `parent` stamp does not say which copy it means, but the sender does.
    fn is_child_for(&self, copy: &FileFacts, child: &Self) -> bool {
        let has_sent = |file: &FileFacts| file.state != CopyState::NotHeld && file.role.as_str() == child.mail.sender;
        has_sent(copy) || self.files.iter().all(|other| other.first_holder == copy.first_holder || !has_sent(other))
    }
}

/// A file that has been read.
pub struct KnownFile {
    /// The inode that a listing showed. A new stamp changes it.
    pub inode: Option<u64>,
    /// `None` if the file is damaged, or is no part of any line.
    pub id: Option<Id>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// Some mail in the line is `in_doubt`.
    Unknown,
    NotYet,
    Good,
    Bad,
}

#[derive(Default)]
pub struct Graph {
    pub nodes: HashMap<Id, Node>,
    pub files: BTreeMap<FileKey, KnownFile>,
    /// The `Swarm::generation` whose roles and settings the files were read with.
    pub generation: u64,
    /// Whether `pending` includes failures.
    pub tracks_failures: bool,
    /// The graph has all mail that was sent from this time on. With `None`, it has only blocked and failed mail.
    pub since: Option<Timestamp>,
    /// Whether the folders have been listed since `since` last changed.
    pub is_listed: bool,
    pub size_when_listed: usize,
    /// An upper bound on how often agents have retried the mail in the graph. A file that is read again counts again.
    pub most_retries: u64,
    /// The mail that lacks a file, with the time when that was first seen. It may just be moving, so it counts as open.
    pub in_doubt: HashMap<Id, Instant>,
    /// The mail at which `run` has an attempt.
    pub attempted: HashSet<Id>,
    /// The mail that waits for a line, or has a failure that a line may yet make good.
    pub pending: HashSet<Id>,
    /// The mail that has changed since `advance` last looked.
    pub changed: HashSet<Id>,
    /// The mail that `advance` has yet to look at.
    pub due: BTreeSet<Id>,
    /// How each awaited line stood when `advance` last looked.
    pub endings: HashMap<Id, Ending>,
    /// The directories in which mail has been seen to end. Whoever moved it there may not have synced them yet.
    pub unsynced: BTreeSet<FileKey>,
}

impl Graph {
    pub fn node_mut(&mut self, id: &Id) -> &mut Node {
        self.nodes.entry(id.clone()).or_insert_with(|| Node { id: id.clone(), ..Node::default() })
    }

    /// Adds a file, or replaces the facts of the one at its path. Returns whether anything is new.
    pub fn insert(&mut self, id: &Id, mail: MailFacts, file: FileFacts) -> bool {
        if !self.node_mut(id).is_known() {
            mail.parents.iter().for_each(|parent| _ = self.node_mut(parent).children.insert(id.clone()));
            mail.after.iter().for_each(|awaited| _ = self.node_mut(awaited).waiters.insert(id.clone()));
            mail.replies_to.iter().for_each(|task| _ = self.node_mut(task).replies.insert(id.clone()));
            self.node_mut(id).mail = mail;
        }
        let node = self.node_mut(id);
        if node.files.contains(&file) {
            return false;
        }
        if file.state != CopyState::NotHeld && !node.holders.contains(&file.first_holder) {
            node.holders.push(file.first_holder.clone());
        }
        node.files.retain(|other| (&other.worktree, &other.path) != (&file.worktree, &file.path));
        let has_ended = matches!(file.state, CopyState::Done | CopyState::Failed);
        let dirs = layout::dirs_holding(&file.path).filter(|_| has_ended && Entry::of(&file.path) != Entry::Archived);
        let keys: Vec<FileKey> = dirs.map(|dir| FileKey(file.worktree.clone(), dir.to_owned())).collect();
        let retries = u64::from(file.retries_by_agents);
        node.files.push(file);
        self.unsynced.extend(keys);
        self.most_retries += retries;
        true
    }

    /// Forgets the file at `key`. Returns the id that it had.
    pub fn remove(&mut self, key: &FileKey) -> Option<Id> {
        let id = self.files.remove(key)?.id?;
        self.node_mut(&id).files.retain(|file| (&file.worktree, &file.path) != (&key.0, &key.1));
        Some(id)
    }

    /// Returns `starts` and all that can be reached from them by `links`, each once, nearest first.
    pub fn reachable<'a, Links: IntoIterator<Item = &'a Id>>(
        &'a self,
        starts: impl IntoIterator<Item = impl AsRef<str>>,
        links: impl Fn(&'a Node) -> Links,
    ) -> Vec<&'a Node> {
        let mut seen = HashSet::new();
        let mut unseen = |id: &str| self.nodes.get(id).filter(|node| seen.insert(&node.id));
        let mut found: Vec<&Node> = starts.into_iter().filter_map(|id| unseen(id.as_ref())).collect();
        let mut next = 0;
        while let Some(&node) = found.get(next) {
            found.extend(links(node).into_iter().filter_map(|id| unseen(id)));
            next += 1;
        }
        found
    }

    /// Returns `ids` and all the mail that has led to them.
    pub fn with_ancestors(&self, ids: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<&Node> {
        self.reachable(ids, |node| &node.mail.parents)
    }

    /// Returns `ids` and all the mail that they have led to.
    pub fn with_descendants(&self, ids: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<&Node> {
        self.reachable(ids, |node| &node.children)
    }

    pub fn children_of<'a>(&'a self, node: &'a Node) -> impl DoubleEndedIterator<Item = &'a Node> {
        node.children.iter().filter_map(|id| self.nodes.get(id))
    }

    /// Returns what has been sent for `copy` of `task`, oldest first. The notices of its own endings are left out.
    pub fn sent_for<'a>(&'a self, task: &'a Node, copy: &'a FileFacts) -> impl DoubleEndedIterator<Item = &'a Node> {
        self.children_of(task).filter(move |child| !child.mail.is_notice && task.is_child_for(copy, child))
    }
}
