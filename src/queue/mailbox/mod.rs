//! One worktree's mailbox, and its lock.
//!
//! A mutex guards what this process remembers, and an `flock` keeps other processes out. Nobody holds
//! either while waiting for an `flock`, so a process that is stuck delays only those who need its mailbox.

pub mod accept;
pub mod error;
pub mod failed;
pub mod heartbeat;
pub mod in_process;
pub mod index;
pub mod listeners;
pub mod local_roles;
pub mod locks;
pub mod pause;
pub mod repair;
pub mod send_log;
pub mod sequence;
pub mod stamping;
pub mod survey;
pub mod swarm;
pub mod transition;

pub use self::error::{Error, Forbidden, NoMatch, Refusal, RefusalCause, Result};
pub use self::in_process::{Assignment, Damaged, InProcess, Item, Work};
pub use self::index::{CopyId, HeldCopy, Index};
pub use self::listeners::BlockedReader;
pub use self::local_roles::Reader;
pub use self::locks::{LOCK_TIMEOUT, LockWait, Locked};
pub use self::swarm::{Queue, Swarm};

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard, RwLock};

use self::listeners::{ChangeSignal, Line};
use self::local_roles::LocalRoles;
use self::send_log::SendLog;
use crate::handoff::name::Ticket;
use crate::handoff::{Handoff, Notify};
use crate::project::RoleKind;
use crate::store::{Attach, Attachment, Disk, Store, layout};
use crate::sys::Clock;

/// The kind of process that has the queue open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessKind {
    /// It hears of every change, so it can remember the files from one operation to the next.
    Daemon,
    /// It reads the disk afresh for each operation.
    Command,
}

/// What all the mailboxes of a queue have in common.
pub(in crate::queue) struct Shared {
    pub runner: ProcessKind,
    pub clock: Clock,
    pub changes: ChangeSignal,
    pub on_recovery_request: Mutex<Option<Box<dyn Fn() + Send>>>,
}

pub struct Mailbox {
    pub worktree: PathBuf,
    pub store: Arc<Store>,
    pub(in crate::queue) sends: Mutex<SendLog>,
    pub(in crate::queue) line: Line,
    /// Raised after each change to this mailbox.
    pub changes: Arc<ChangeSignal>,
    roles: RwLock<Arc<LocalRoles>>,
    memory: Mutex<Memory>,
    mounted: AtomicBool,
    needs_recovery: AtomicBool,

    version: AtomicU64,
    shared: Arc<Shared>,
}

/// All of this can be read from the disk again.
pub(in crate::queue) struct Memory {
    pub index: Index,
    /// Whether interrupted moves have been finished.
    pub is_repaired: bool,
    /// Whether the claims in `in_process/` are known to be on the disk.
    pub are_claims_synced: bool,
    is_prepared: bool,
    highest_ticket: Option<Ticket>,
}

impl Memory {
    pub fn forget(&mut self) {
        self.index.forget();
        (self.is_repaired, self.are_claims_synced, self.is_prepared) = (false, false, false);
    }
}

impl Mailbox {
    pub(in crate::queue) fn new(worktree: &Path, disk: Arc<dyn Disk>, roles: LocalRoles, shared: Arc<Shared>) -> Self {
        let (store, roles) = (Arc::new(Store::new(disk)), Arc::new(roles));
        let index = Index::new(store.clone(), roles.clone());
        let memory =
            Memory { index, is_repaired: false, are_claims_synced: false, is_prepared: false, highest_ticket: None };
        Self {
            worktree: worktree.to_owned(),
            line: Line::default(),
            changes: Arc::default(),
            store,
            sends: Mutex::default(),
            roles: RwLock::new(roles),
            memory: Mutex::new(memory),
            mounted: AtomicBool::new(false),
            needs_recovery: AtomicBool::new(false),

            version: AtomicU64::new(0),
            shared,
        }
    }

    pub(in crate::queue) fn set_roles(&self, roles: LocalRoles) {
        let roles = Arc::new(roles);
        let mut memory = self.memory.lock();
        memory.index.set_roles(roles.clone());
        *self.roles.write() = roles;
        self.announce_change();
    }

    pub fn roles(&self) -> Arc<LocalRoles> {
        self.roles.read().clone()
    }

    pub fn kind(&self) -> RoleKind {
        self.roles.read().roles.first().map_or(RoleKind::Former, |role| role.kind)
    }

    /// Any other mailbox is never mounted, and its work is never timed.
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
        &self.shared.clock
    }

    fn runner(&self) -> ProcessKind {
        self.shared.runner
    }

    /// The store's directory, which is also the mount point.
    pub fn path(&self) -> PathBuf {
        self.worktree.join(layout::STORE_DIR)
    }

    /// A path in the store, as text for others to read. Bytes that are not UTF-8 are replaced.
    pub fn absolute(&self, path: &Path) -> PathBuf {
        self.path().join(path).to_string_lossy().into_owned().into()
    }

    /// Whether every other program's changes pass through this process.
    pub fn is_mounted(&self) -> bool {
        self.mounted.load(Relaxed)
    }

    pub fn set_mounted(&self, mounted: bool) {
        self.mounted.store(mounted, Relaxed);
    }

    /// Differs after each change.
    pub fn version(&self) -> u64 {
        self.version.load(Relaxed)
    }

    pub fn announce_change(&self) {
        self.version.fetch_add(1, Relaxed);
        self.changes.raise();
        self.shared.changes.raise();
        if self.is_pool() {
            self.call_next_in_line();
        }
    }

    /// What became of the last send that this process saw.
    pub fn last_send(&self) -> Option<String> {
        self.sends.lock().last.clone()
    }

    /// A caller of the mount gets only an errno, so the reason is kept for `status`.
    pub fn note_refusal(&self, reason: String) {
        self.sends.lock().last_refusal = Some((reason, self.clock().instant()));
    }

    /// With its age.
    pub fn last_refusal(&self) -> Option<(String, Duration)> {
        self.sends.lock().last_refusal.clone().map(|(reason, at)| (reason, self.clock().since(at)))
    }

    /// Finds the store's directory. It makes nothing, so it never fights a `git worktree remove`.
    pub fn locate(&self) -> io::Result<()> {
        self.attach(Attach::Find)
    }

    fn attach(&self, how: Attach) -> io::Result<()> {
        if self.store.attach(if self.is_mounted() { Attach::Keep } else { how })? == Attachment::New {
            self.request_recovery();
        }
        Ok(())
    }

    /// Has the daemon look at this mailbox soon.
    pub(in crate::queue) fn request_recovery(&self) {
        self.needs_recovery.store(true, Relaxed);
        self.shared.on_recovery_request.lock().iter().for_each(|tell| tell());
    }

    /// Whether it has asked for care since the last call.
    pub fn take_recovery_request(&self) -> bool {
        self.needs_recovery.swap(false, Relaxed)
    }

    /// Lends the index for a look. Other processes are not kept out, so one that is stuck does not delay this.
    pub fn index(&self) -> io::Result<MappedMutexGuard<'_, Index>> {
        if !self.is_mounted() {
            self.locate()?;
        }
        Ok(MutexGuard::map(self.trusted(self.memory.lock()), |memory| &mut memory.index))
    }

    /// Takes in that another program has changed these paths.
    pub fn refresh<'a>(&self, paths: impl IntoIterator<Item = &'a Path>) -> io::Result<()> {
        let noticed = self.index().and_then(|mut index| {
            if !self.is_mounted() {
                index.invalidate_batches();
            }
            paths.into_iter().try_for_each(|path| index.refresh(path))
        });
        self.announce_change();
        noticed
    }

    /// Drops all that is remembered of the files, after changes that nobody saw.
    pub fn forget(&self) {
        self.invalidate_quietly();
        self.announce_change();
    }

    pub(in crate::queue) fn invalidate_quietly(&self) {
        self.memory.lock().forget();
    }

    /// Call this before `copy` arrives. After a crash, only a mailbox with this mark has all of `completed/` searched.
    pub(in crate::queue) fn expect_notice_for(&self, copy: &Handoff) -> io::Result<()> {
        let mark = Path::new(layout::ASKED_FOR_NOTICES);
        if self.roles().settings.kinds.notify_of(copy) == Notify::Ended && !self.store.exists(mark)? {
            self.store.write(mark, b"")?;
            self.store.sync(layout::parent(mark))?;
        }
        Ok(())
    }

    fn trusted<'a>(&self, mut memory: MutexGuard<'a, Memory>) -> MutexGuard<'a, Memory> {
        if self.runner() == ProcessKind::Command {
            memory.highest_ticket = None;
        }
        if self.store.take_trouble() || self.runner() == ProcessKind::Command {
            memory.forget();
        }
        memory
    }
}
