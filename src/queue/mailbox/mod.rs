//! One worktree's mailbox: its store, its roles and its cache.

pub(super) mod accept;
mod arrival;
mod copy_state;
mod error;
pub mod failed;
pub(super) mod graph;
pub mod heartbeat;
pub mod index;
pub(super) mod journal;
mod listeners;
mod local_roles;
mod locks;
pub mod pause;
mod repair;
mod send_log;
pub(super) mod sequence;
pub mod survey;
mod swarm;
pub(super) mod transition;

pub use self::copy_state::CopyState;
pub use self::error::{Error, Forbidden, NoMatch, RefusalCause, RefusedSend, Result};
pub use self::index::{CopyId, HeldCopy, Index};
pub use self::listeners::BlockedReader;
pub use self::local_roles::Reader;
pub use self::locks::{LOCK_TIMEOUT, LockWait, Locked, Locks};
pub(super) use self::send_log::{DraftRename, UnsavedFailure};
pub use self::survey::{Assignment, CurrentWork, Damaged, InProcess, Item};
pub use self::swarm::{Queue, Swarm};

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard, RwLock};
use serde::de::DeserializeOwned;

use self::graph::Graph;
use self::journal::Journal;
use self::listeners::{ChangeSignal, ListenerEntry};
use self::local_roles::{LocalRoles, is_recipient_copy};
use self::send_log::SendLog;
use crate::handoff::{Handoff, Notify, Ticket};
use crate::project::RoleKind;
use crate::store::{Attach, Attachment, Disk, Staged, Store, if_present, layout};
use crate::sys::Clock;

/// The kind of process that has the queue open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessKind {
    /// The daemon is told of every change, so it keeps its cache between operations.
    Daemon,
    /// A command rereads the disk for each operation.
    Command,
}

/// The state that all the mailboxes of a queue share, such as the clock and the change signal.
struct QueueContext {
    process: ProcessKind,
    clock: Clock,
    changes: ChangeSignal,
    journal: Arc<Journal>,
    graph: Mutex<Graph>,
    on_recovery_request: Mutex<Option<Box<dyn Fn() + Send>>>,
}

pub struct Mailbox {
    pub worktree: PathBuf,
    /// `worktree`, in the form that the journal and the graph share.
    pub(super) key: Arc<Path>,
    pub store: Arc<Store>,
    /// A signal that wakes waiting threads after each change to this mailbox.
    pub changes: Arc<ChangeSignal>,
    pub(super) send_log: SendLog,
    /// The readers who are blocked on this mailbox, the longest waiting first.
    listeners: Mutex<Vec<ListenerEntry>>,
    roles: RwLock<Arc<LocalRoles>>,
    pub(super) cache: Mutex<MailboxCache>,
    mounted: AtomicBool,
    /// Whether the mailbox has been mounted since this process last locked it.
    is_newly_mounted: AtomicBool,
    needs_recovery: AtomicBool,
    version: AtomicU64,
    context: Arc<QueueContext>,
}

/// What this process knows of a mailbox's files. Everything here can be rebuilt from the disk.
pub(super) struct MailboxCache {
    index: Index,
    /// Whether `repair_inbox` has run, and so has finished any moves that a crash interrupted.
    pub is_repaired: bool,
    /// Whether `in_process/` has been synced, so that the claims in it will survive a power cut.
    pub are_claims_synced: bool,
    /// Whether the standard directories exist, and interrupted sends are back in the outbox.
    is_prepared: bool,
    /// The highest time and sequence number used in this mailbox's handoff ids, or `None` until they are read.
    highest_ticket: Option<Ticket>,
}

impl MailboxCache {
    fn new(index: Index) -> Self {
        Self { index, is_repaired: false, are_claims_synced: false, is_prepared: false, highest_ticket: None }
    }

    pub fn invalidate(&mut self) {
        self.index.invalidate();
        self.is_repaired = false;
        self.are_claims_synced = false;
        self.is_prepared = false;
    }
}

impl Mailbox {
    fn new(worktree: &Path, disk: Arc<dyn Disk>, roles: Arc<LocalRoles>, context: Arc<QueueContext>) -> Self {
        let key: Arc<Path> = worktree.into();
        let journal = context.journal.clone();
        let key_in_journal = key.clone();
        let store = Arc::new(Store::new(disk, move |path| journal.record(&key_in_journal, path)));
        let index = Index::new(store.clone(), roles.clone());
        Self {
            worktree: worktree.to_owned(),
            key,
            cache: Mutex::new(MailboxCache::new(index)),
            store,
            changes: Arc::default(),
            send_log: SendLog::default(),
            listeners: Mutex::default(),
            roles: RwLock::new(roles),
            mounted: AtomicBool::new(false),
            is_newly_mounted: AtomicBool::new(false),
            needs_recovery: AtomicBool::new(false),
            version: AtomicU64::new(0),
            context,
        }
    }

    fn set_roles(&self, roles: Arc<LocalRoles>) {
        let mut cache = self.cache.lock();
        cache.index.set_roles(roles.clone());
        *self.roles.write() = roles;
        self.announce_change();
    }

    pub fn roles(&self) -> Arc<LocalRoles> {
        self.roles.read().clone()
    }

    pub fn kind(&self) -> RoleKind {
        self.roles.read().roles.first().map_or(RoleKind::Former, |role| role.kind)
    }

    /// Whether this mailbox belongs to agents. Only agents' mailboxes are mounted, and have time limits on work.
    pub fn has_agents(&self) -> bool {
        self.kind() == RoleKind::Agent
    }

    pub fn is_pool(&self) -> bool {
        self.kind() == RoleKind::Pool
    }

    pub fn is_elsewhere(&self) -> bool {
        self.kind() == RoleKind::Elsewhere
    }

    pub fn clock(&self) -> &Clock {
        &self.context.clock
    }

    /// The store's directory, which is also the mount point.
    pub fn path(&self) -> PathBuf {
        self.worktree.join(layout::STORE_DIR)
    }

    /// The absolute form of a path in the store, for display. Bytes that are not UTF-8 are replaced.
    pub fn absolute_path(&self, path: &Path) -> PathBuf {
        self.path().join(path).to_string_lossy().into_owned().into()
    }

    /// Whether this process has the mailbox mounted, and so sees every change that other programs make.
    pub fn is_mounted(&self) -> bool {
        self.mounted.load(Relaxed)
    }

    pub fn set_mounted(&self, mounted: bool) {
        self.mounted.store(mounted, Relaxed);
    }

    /// Records that a mount has just covered the plain directory, where a command may still be at work.
    pub fn set_newly_mounted(&self) {
        self.is_newly_mounted.store(true, Relaxed);
        self.set_mounted(true);
    }

    /// A counter that grows with each change to this mailbox.
    pub fn version(&self) -> u64 {
        self.version.load(Relaxed)
    }

    pub fn announce_change(&self) {
        self.version.fetch_add(1, Relaxed);
        self.changes.raise();
        self.context.changes.raise();
        if self.is_pool() {
            self.wake_next_listener();
        }
    }

    /// Opens the store's directory without creating it, so as not to race with `git worktree remove`.
    pub fn locate(&self) -> io::Result<()> {
        self.attach(Attach::Find)
    }

    fn attach(&self, how: Attach) -> io::Result<()> {
        if self.store.attach(if self.is_mounted() { Attach::Keep } else { how })? == Attachment::New {
            self.request_recovery();
        }
        Ok(())
    }

    /// Asks the daemon to run recovery on this mailbox soon.
    pub(super) fn request_recovery(&self) {
        self.needs_recovery.store(true, Relaxed);
        if let Some(callback) = &*self.context.on_recovery_request.lock() {
            callback();
        }
    }

    /// Whether recovery has been requested since the last call.
    pub fn take_recovery_request(&self) -> bool {
        self.needs_recovery.swap(false, Relaxed)
    }

    /// Borrows the index for reading. No `flock` is taken, so a stuck process cannot delay the caller.
    pub fn index(&self) -> io::Result<MappedMutexGuard<'_, Index>> {
        if !self.is_mounted() {
            self.locate()?;
        }
        Ok(MutexGuard::map(self.invalidate_if_stale(self.cache.lock()), |cache| &mut cache.index))
    }

    /// Runs `query` on the index. A mailbox that has not been created yet gives an empty result.
    pub fn query_index<T: Default>(&self, query: impl FnOnce(&mut Index) -> io::Result<T>) -> io::Result<T> {
        Ok(if_present(self.index().and_then(|mut index| query(&mut index)))?.unwrap_or_default())
    }

    /// Updates the index for paths that another process changed.
    pub fn refresh<'a>(&self, paths: impl IntoIterator<Item = &'a Path>) -> io::Result<()> {
        let refreshed = self.index().and_then(|mut index| {
            if !self.is_mounted() {
                index.invalidate_batches();
            }
            paths.into_iter().try_for_each(|path| index.refresh_external(path))
        });
        self.announce_change();
        refreshed.inspect_err(|_| self.context.journal.mark_incomplete())
    }

    /// Drops the whole cache and wakes waiters. Call this when changes may have been missed.
    pub fn invalidate(&self) {
        self.cache.lock().invalidate();
        self.context.journal.mark_incomplete();
        self.announce_change();
    }

    fn invalidate_if_stale<'a>(&self, mut cache: MutexGuard<'a, MailboxCache>) -> MutexGuard<'a, MailboxCache> {
        let is_command = self.context.process == ProcessKind::Command;
        if is_command {
            cache.highest_ticket = None;
        }
        let is_stale = self.store.take_stale_flag();
        if is_stale || is_command {
            cache.invalidate();
        }
        if is_stale && !is_command {
            self.context.journal.mark_incomplete();
        }
        cache
    }

    /// Writes a recipient's copy to a temporary file. If it asks for a completion notice, first creates a marker file,
    /// which tells the daemon to search all of this mailbox's `completed/` for unsent notices after a crash.
    pub(super) fn stage_copy(&self, copy: &Handoff) -> io::Result<Staged<'_>> {
        let marker = Path::new(layout::NOTIFY_ENDED_MARKER);
        if self.roles().settings.kinds.notify_of(copy) == Notify::Ended && !self.store.exists(marker)? {
            self.store.write(marker, b"")?;
            self.store.sync(layout::parent(marker))?;
        }
        self.store.stage(&copy.render())
    }

    /// Reads one of the mailbox's JSON files. These files are never synced, so a damaged one counts as missing.
    pub(super) fn read_json<T: DeserializeOwned>(&self, path: impl AsRef<Path>) -> io::Result<Option<T>> {
        Ok(self.store.read(path.as_ref())?.and_then(|text| serde_json::from_slice(&text).ok()))
    }
}
