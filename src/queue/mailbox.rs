//! One worktree's mailbox, its lock, and what we remember of it.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard, RwLock};

use super::index::{KnownIds, Waiting};
use super::{Bell, Unsent};
use crate::handoff::name::{Standard, Ticket};
use crate::handoff::{Handoff, RoleName, header};
use crate::project::{Commits, Role, Settings};
use crate::store::{Attachment, Disk, IfMissing, Store, layout};

pub struct Mailbox {
    pub worktree: PathBuf,
    pub(super) store: Store,
    pub(super) commits: Commits,
    residents: RwLock<Arc<Residents>>,
    state: Mutex<State>,
    mounted: AtomicBool,
    listeners: Mutex<HashMap<RoleName, usize>>,
    version: AtomicU64,
    bell: Arc<Bell>,
}

/// The roles of a worktree, and the settings that they live under.
#[derive(Default, PartialEq, Eq)]
pub struct Residents {
    pub roles: Vec<Role>,
    pub names: Vec<RoleName>,
    pub settings: Settings,
}

impl Residents {
    pub fn is_shared(&self) -> bool {
        self.roles.len() > 1
    }

    pub fn role(&self, name: &str) -> Option<&Role> {
        self.roles.iter().find(|role| role.name.as_str() == name)
    }

    /// The role that a handoff is addressed to, if it is one of these.
    pub fn addressee(&self, handoff: &Handoff) -> Option<&RoleName> {
        let named = handoff.get(header::RECIPIENT).into_iter().chain(handoff.recipients());
        named.into_iter().find_map(|name| self.role(name)).map(|role| &role.name)
    }

    /// Whose mail a handoff here is. What is addressed to none of them goes to the first, so that it is seen.
    pub fn owner(&self, handoff: &Handoff) -> Option<&RoleName> {
        self.addressee(handoff).or(self.names.first())
    }

    /// As `owner`, opening the file only if its name does not tell.
    pub(super) fn owner_at(&self, store: &Store, path: &Path) -> io::Result<Option<&RoleName>> {
        if !self.is_shared() {
            return Ok(self.names.first());
        }
        if let Some(role) = Standard::parse(layout::file_name(path)).and_then(|name| self.role(name.owner?)) {
            return Ok(Some(&role.name));
        }
        Ok(store.load_head(path)?.and_then(Result::ok).and_then(|head| self.addressee(&head)).or(self.names.first()))
    }
}

/// All but the last two can be read from the disk again.
#[derive(Default)]
pub(super) struct State {
    prepared: bool,
    /// Whether interrupted moves have been finished.
    pub inbox_mended: bool,
    /// Whether the claims in `in_process/` are known to be on the disk.
    pub claims_synced: bool,
    pub waiting: Option<Waiting>,
    pub ids: Option<KnownIds>,
    /// The highest ticket in use.
    pub floor: Option<Ticket>,
    /// How many handoffs have left `new/`, by role.
    pub departures: HashMap<RoleName, u64>,
    pub last_send: Option<String>,
    /// Sends that could not even be put in `failed/`.
    pub unstored: Vec<Unsent>,
}

impl State {
    fn distrust(&mut self) {
        (self.prepared, self.inbox_mended, self.claims_synced, self.waiting) = (false, false, false, None);
    }
}

impl Mailbox {
    pub(super) fn new(worktree: &Path, disk: Arc<dyn Disk>, bell: Arc<Bell>) -> Self {
        Self {
            worktree: worktree.to_owned(),
            store: Store::new(disk),
            commits: Commits::new(worktree),
            residents: RwLock::default(),
            state: Mutex::default(),
            mounted: AtomicBool::new(false),
            listeners: Mutex::default(),
            version: AtomicU64::new(0),
            bell,
        }
    }

    pub(super) fn configure(&self, roles: Vec<Role>, settings: Settings) {
        let residents = Residents { names: roles.iter().map(|role| role.name.clone()).collect(), roles, settings };
        let mut state = self.state.lock();
        if self.residents().names != residents.names {
            state.waiting = None;
        }
        *self.residents.write() = Arc::new(residents);
        self.version.fetch_add(1, Relaxed);
    }

    pub fn residents(&self) -> Arc<Residents> {
        self.residents.read().clone()
    }

    /// The store's directory, which is also the mount point.
    pub fn path(&self) -> PathBuf {
        self.worktree.join(layout::STORE_DIR)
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

    pub(super) fn announce_change(&self) {
        self.version.fetch_add(1, Relaxed);
        self.bell.ring();
    }

    /// Notes that `role` is blocked until mail comes, for as long as the result lives.
    pub fn listen(self: &Arc<Self>, role: &RoleName) -> Listener {
        *self.listeners.lock().entry(role.clone()).or_default() += 1;
        Listener { mailbox: self.clone(), role: role.clone() }
    }

    pub fn has_listener(&self, role: &RoleName) -> bool {
        self.listeners.lock().get(role).is_some_and(|&count| count > 0)
    }

    /// Locks the mailbox for a change, first making its directories and clearing up after any failure.
    pub fn lock(&self) -> io::Result<Locked<'_>> {
        let mut locked = self.lock_as_it_is(IfMissing::Create)?;
        // A directory that is not mounted can lose parts at any time.
        if !(locked.state.prepared && (self.is_mounted() || self.store.is_whole()?)) {
            self.store.prepare()?;
            locked.state.prepared = true;
        }
        Ok(locked)
    }

    /// Locks the mailbox to look at it. This makes nothing, so it never fights a `git worktree remove`.
    pub fn inspect(&self) -> io::Result<Locked<'_>> {
        self.lock_as_it_is(IfMissing::Fail)
    }

    fn lock_as_it_is(&self, if_missing: IfMissing) -> io::Result<Locked<'_>> {
        let mut state = self.state.lock();
        let is_new = self.store.disk().attach(if_missing)? == Attachment::New;
        if is_new {
            state.ids = None;
        }
        if self.store.take_trouble() || is_new {
            state.distrust();
        }
        self.store.disk().lock()?;
        Ok(Locked {
            mailbox: self,
            store: &self.store,
            residents: self.residents(),
            changes_before: self.store.changes(),
            state,
        })
    }

    /// For what is kept only in memory, which must work when the disk does not.
    pub(super) fn memory(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

pub struct Listener {
    mailbox: Arc<Mailbox>,
    role: RoleName,
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.mailbox.listeners.lock().entry(self.role.clone()).and_modify(|count| *count -= 1);
        self.mailbox.announce_change();
    }
}

/// Sole use of a mailbox, among all threads and handoff-fs processes.
pub struct Locked<'a> {
    pub(super) mailbox: &'a Mailbox,
    pub(super) store: &'a Store,
    pub(super) residents: Arc<Residents>,
    pub(super) state: MutexGuard<'a, State>,
    changes_before: u64,
}

impl Locked<'_> {
    /// Drops all that is remembered of the files, after changes that nobody saw.
    pub fn forget(&mut self) {
        self.state.distrust();
        self.state.ids = None;
        self.mailbox.announce_change();
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.state.distrust();
        }
        self.store.disk().unlock();
        if self.store.changes() != self.changes_before {
            self.mailbox.announce_change();
        }
    }
}
