//! What is remembered of a mailbox's files, so that the cost of an operation does not grow with their number.
//!
//! Each part is read from the disk when it is first needed, and can be dropped at any time.

mod answers;
mod copies;
mod ids;
mod sends;
mod working;

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::io;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::answers::Answer;
use self::answers::Answers;
use self::copies::Places;
pub use self::copies::{CopyId, HeldCopy};
pub(in crate::queue) use self::ids::KnownIds;
use self::sends::RecentSends;
pub use self::sends::{MAX_RECENT_SENDS, Sending};
use self::working::Working;
use super::local_roles::LocalRoles;
use crate::handoff::name::{self, StandardName};
use crate::handoff::{Handoff, RoleName};
use crate::project::ReceiveMode;
use crate::store::{Entry, FileKind, Folder, Store, layout};

pub struct Index {
    pub(in crate::queue) store: Arc<Store>,
    pub(in crate::queue) roles: Arc<LocalRoles>,
    /// The names in `inbox/new/`, by role.
    waiting: Option<HashMap<RoleName, BTreeSet<OsString>>>,
    working: Option<Working>,
    ids: Option<KnownIds>,
    places: Option<Places>,
    sends: Option<RecentSends>,
    archived_sends: Option<RecentSends>,
    answers: Option<Answers>,
    /// For each name in `inbox/new/` that has been looked at.
    traits: HashMap<OsString, Traits>,
    /// The paths in `completed/` and `failed/` that have changed since `take_ended`.
    ended: Option<BTreeSet<PathBuf>>,
    /// How many handoffs have left `inbox/new/`, by role.
    departures: HashMap<RoleName, u64>,
}

/// What a waiting handoff's name does not tell.
#[derive(Default)]
struct Traits {
    /// It is urgent, or an answer.
    is_pressing: bool,
    pool: Option<RoleName>,
}

impl Index {
    pub(in crate::queue) fn new(store: Arc<Store>, roles: Arc<LocalRoles>) -> Self {
        Self {
            store,
            roles,
            waiting: None,
            working: None,
            ids: None,
            places: None,
            sends: None,
            archived_sends: None,
            answers: None,
            traits: HashMap::new(),
            ended: None,
            departures: HashMap::new(),
        }
    }

    pub(in crate::queue) fn forget(&mut self) {
        let departures = std::mem::take(&mut self.departures);
        *self = Self { departures, ..Self::new(self.store.clone(), self.roles.clone()) };
    }

    /// No event tells what another process does inside a batch.
    pub(in crate::queue) fn invalidate_batches(&mut self) {
        if self.roles.roles.iter().any(|role| role.mode == ReceiveMode::Batch) {
            self.working = None;
        }
    }

    pub(in crate::queue) fn set_roles(&mut self, roles: Arc<LocalRoles>) {
        let ids = self.ids.take();
        self.roles = roles;
        self.forget();
        self.ids = ids;
    }

    /// Takes the ids from a caller that has just been through all the mail.
    pub(in crate::queue) fn set_ids(&mut self, ids: KnownIds) {
        self.ids = Some(ids);
    }

    /// Takes in that something has come to `path` or left it.
    pub(in crate::queue) fn refresh(&mut self, path: &Path) -> io::Result<()> {
        let noticed = self.update(path);
        if noticed.is_err() {
            self.forget();
        }
        noticed
    }

    fn update(&mut self, path: &Path) -> io::Result<()> {
        let entry = Entry::of(path);
        let (folder, files) = match entry {
            Entry::Mail { folder, .. } => (folder, vec![path.to_owned()]),
            Entry::Batch(folder) if self.store.stat(path)?.is_some_and(|stat| stat.kind == FileKind::Directory) => {
                (folder, self.store.files_in(path)?)
            }
            Entry::Batch(folder) => (folder, Vec::new()),
            Entry::Archived => {
                self.archived_sends = None;
                return Ok(());
            }
            _ => return Ok(()),
        };
        if entry.is_arrival() {
            self.update_waiting(path)?;
        }
        if let Ok(inside) = path.strip_prefix(Folder::InProcess.path()) {
            self.mark_changed(inside.iter().next().unwrap_or_default());
        }
        files.iter().try_for_each(|file| self.update_file(folder, file))
    }

    fn update_file(&mut self, folder: Folder, path: &Path) -> io::Result<()> {
        /// Past this, nobody is taking them, and a search is no dearer.
        const MAX_ENDED: usize = 50_000;
        self.ended.take_if(|ended| ended.len() >= MAX_ENDED);
        if let (Some(ended), Folder::Completed | Folder::Failed) = (&mut self.ended, folder) {
            ended.insert(path.to_owned());
        }
        match folder {
            Folder::Sent => self.update_sends(path)?,
            _ => self.update_answers(path)?,
        }
        let is_wanted = self.ids.is_some() || self.places.is_some();
        if is_wanted && let Some(id) = self.store.id_at(layout::parent(path), layout::file_name(path))? {
            self.ids.iter_mut().for_each(|ids| ids.insert(folder, &id));
            self.places.iter_mut().filter(|_| folder != Folder::Sent).for_each(|places| places.add(&id, path));
        }
        Ok(())
    }

    /// The mail that may have ended since the last call. `None` means that any may have.
    pub(in crate::queue) fn take_ended(&mut self) -> Option<BTreeSet<PathBuf>> {
        self.ended.replace(BTreeSet::new())
    }

    fn update_waiting(&mut self, path: &Path) -> io::Result<()> {
        self.traits.remove(layout::file_name(path));
        let (Some(waiting), name) = (&mut self.waiting, layout::file_name(path)) else { return Ok(()) };
        if self.store.exists(path)? {
            let owner = self.roles.owner_at(&self.store, path)?;
            owner.map(|owner| waiting.entry(owner.clone()).or_default().insert(name.to_owned()));
            return Ok(());
        }
        for (role, names) in waiting {
            if names.remove(name) {
                *self.departures.entry(role.clone()).or_default() += 1;
            }
        }
        Ok(())
    }

    fn waiting(&mut self) -> io::Result<&HashMap<RoleName, BTreeSet<OsString>>> {
        if self.waiting.is_none() {
            let mut waiting: HashMap<RoleName, BTreeSet<OsString>> = HashMap::new();
            let names = self.store.disk().list(Folder::New.path())?.into_iter().map(|entry| entry.name);
            for name in names.filter(|name| name::is_handoff(name)) {
                if let Some(owner) = self.roles.owner_at(&self.store, &Folder::New.join(&name))? {
                    waiting.entry(owner.clone()).or_default().insert(name);
                }
            }
            self.waiting = Some(waiting);
        }
        Ok(self.waiting.get_or_insert_default())
    }

    pub fn waiting_count(&mut self, role: &RoleName) -> io::Result<usize> {
        Ok(self.waiting()?.get(role).map_or(0, BTreeSet::len))
    }

    /// The first name that waits for `role`, past `after`.
    pub fn next_waiting(&mut self, role: &RoleName, after: Option<&OsStr>) -> io::Result<Option<OsString>> {
        let range = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        Ok(self.waiting()?.get(role).and_then(|names| names.range::<OsStr, _>(range).next().cloned()))
    }

    /// The paths of the answers and the urgent mail that wait for `role`, in order.
    pub(in crate::queue) fn pressing(&mut self, role: &RoleName) -> io::Result<Vec<PathBuf>> {
        self.waiting_where(role, |traits| traits.is_pressing)
    }

    /// The paths of the mail that waits for `role`, and that it took from `pool`.
    pub(in crate::queue) fn waiting_from_pool(&mut self, role: &RoleName, pool: &RoleName) -> io::Result<Vec<PathBuf>> {
        self.waiting_where(role, |traits| traits.pool.as_ref() == Some(pool))
    }

    fn waiting_where(&mut self, role: &RoleName, is_wanted: impl Fn(&Traits) -> bool) -> io::Result<Vec<PathBuf>> {
        self.waiting()?;
        let (kinds, mut paths) = (&self.roles.settings.kinds, Vec::new());
        let traits_of = |headers: Handoff| Traits {
            is_pressing: kinds.is_urgent(&headers) || kinds.question_of(&headers).is_some(),
            pool: headers.pool(),
        };
        for name in self.waiting.iter().filter_map(|waiting| waiting.get(role)).flatten() {
            if !self.traits.contains_key(name) {
                self.traits.insert(
                    name.clone(),
                    self.store.read_headers(&Folder::New.join(name))?.map(traits_of).unwrap_or_default(),
                );
            }
            paths.extend(self.traits.get(name).is_some_and(&is_wanted).then(|| Folder::New.join(name)));
        }
        Ok(paths)
    }

    /// The copies here that are waiting or in process, and that one of `senders` sent.
    pub(in crate::queue) fn open_from(&mut self, senders: &[RoleName]) -> io::Result<Vec<CopyId>> {
        let (store, roles) = (self.store.clone(), self.roles.clone());
        let is_sender = |name: &str| senders.iter().any(|sender| sender.as_str() == name);
        let id_if_theirs = |dir: &Path, name: &OsStr| -> io::Result<Option<String>> {
            Ok(match StandardName::parse(name) {
                Some(standard) => is_sender(standard.sender).then(|| standard.id.to_owned()),
                None if !name::is_handoff(name) => None,
                None => store
                    .read_headers(&dir.join(name))?
                    .filter(|headers| is_sender(headers.sender()))
                    .map(|it| it.id().into()),
            })
        };
        let mut open = Vec::new();
        for (role, names) in self.waiting()? {
            for name in names {
                open.extend(id_if_theirs(Folder::New.path(), name)?.map(|id| CopyId { id, role: role.clone() }));
            }
        }
        store.walk(Folder::InProcess, |dir, entry| {
            if let Some(id) = id_if_theirs(dir, &entry.name)? {
                let owner = roles.owner_at(&store, &dir.join(&entry.name))?;
                open.extend(owner.map(|role| CopyId { id, role: role.clone() }));
            }
            Ok(())
        })?;
        Ok(open)
    }

    /// A number that grows whenever `role` takes mail from `inbox/new/`.
    pub fn departures(&self, role: &RoleName) -> u64 {
        self.departures.get(role).copied().unwrap_or(0)
    }
}
