//! The roles that share one mailbox, and which of them a handoff or a caller belongs to.

use std::io;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::handoff::{Handoff, RoleName, StandardName, WorkerName, header, name};
use crate::project::{Project, ReceiveMode, Role, Settings};
use crate::store::{Entry, Folder, Store, layout};
use crate::swarmforge::Policy;

/// The holder of one current task: a role, or one named worker of a role.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Reader {
    pub role: RoleName,
    pub worker: Option<WorkerName>,
}

/// The roles of a worktree, and the settings that they work under.
#[derive(PartialEq, Eq)]
pub struct LocalRoles {
    pub roles: Vec<Role>,
    pub names: Vec<RoleName>,
    pub settings: Arc<Settings>,
    pub policy: Policy,
}

impl LocalRoles {
    pub(super) fn of(project: &Project, settings: &Arc<Settings>, worktree: &Path) -> Arc<Self> {
        let roles: Vec<Role> = project.roles_in(worktree).cloned().collect();
        let names = roles.iter().map(|role| role.name.clone()).collect();
        Arc::new(Self { roles, names, policy: Policy::of(settings), settings: settings.clone() })
    }

    pub fn is_shared(&self) -> bool {
        self.roles.len() > 1
    }

    pub fn role(&self, name: &str) -> Option<&Role> {
        self.roles.iter().find(|role| role.name.as_str() == name)
    }

    pub fn mode_of(&self, role: &RoleName) -> ReceiveMode {
        self.role(role.as_str()).map(|role| role.mode).unwrap_or_default()
    }

    /// Resolves a role or worker `name` to a reader. In a shared worktree, `name` or `caller` must be a local role.
    pub fn reader(&self, caller: Option<&RoleName>, name: Option<&WorkerName>) -> Option<Reader> {
        if !self.is_shared() {
            return Some(Reader { role: self.names.first()?.clone(), worker: name.cloned() });
        }
        match name.and_then(|name| self.role(name.as_str())) {
            Some(role) => Some(Reader { role: role.name.clone(), worker: None }),
            None => Some(Reader { role: self.role(caller?.as_str())?.name.clone(), worker: name.cloned() }),
        }
    }

    /// The local role that a handoff is addressed to, if any.
    pub fn addressee(&self, handoff: &Handoff) -> Option<&RoleName> {
        let mut named = handoff.get(header::RECIPIENT).into_iter().chain(handoff.recipients());
        named.find_map(|name| self.role(name)).map(|role| &role.name)
    }

    /// Returns the local role that a handoff is addressed to, or else the first local role, so that someone sees it.
    pub fn owner(&self, handoff: &Handoff) -> Option<&RoleName> {
        self.addressee(handoff).or(self.names.first())
    }

    /// Returns the local role that owns the handoff at `path`. Opens the file only if its name does not show the role.
    pub fn owner_at(&self, store: &Store, path: &Path) -> io::Result<Option<&RoleName>> {
        if !self.is_shared() {
            return Ok(self.names.first());
        }
        if let Some(role) = StandardName::parse(layout::file_name(path)).and_then(|name| self.role(name.owner?)) {
            return Ok(Some(&role.name));
        }
        Ok(store.read_headers(path)?.and_then(|headers| self.addressee(&headers)).or(self.names.first()))
    }

    /// The folder of the mail at `path`. For archived mail, this is the folder that it came from.
    pub fn folder_of(&self, path: &Path, handoff: &Handoff) -> Option<Folder> {
        let has = |name: &str| handoff.get(name).is_some();
        Some(match Entry::of(path) {
            Entry::Mail { folder, .. } => folder,
            Entry::Archived if has(header::COMPLETED_AT) => Folder::Completed,
            Entry::Archived if has(header::MOVED_TO) => Folder::Moved,
            Entry::Archived if !has(header::RECIPIENT) && self.role(handoff.sender()).is_some() => Folder::Sent,
            Entry::Archived => Folder::Completed,
            _ => return None,
        })
    }

    /// The folder in which `handoff` waits to be claimed.
    pub fn waiting_folder(&self, handoff: &Handoff) -> Folder {
        if self.policy.we_deliver() && self.settings.kinds.must_wait(handoff) { Folder::Blocked } else { Folder::New }
    }

    /// The file name that handoff-fs would give to `owner`'s copy of a handoff.
    pub(in crate::queue) fn standard_name(&self, handoff: &Handoff, owner: &RoleName) -> String {
        let sender = handoff.sender().parse().unwrap_or_else(|_| owner.clone());
        let to: Vec<RoleName> = handoff.recipients().filter_map(|name| name.parse().ok()).collect();
        name::file_name(handoff, &sender, &to, self.is_shared().then_some(owner))
    }
}

/// Whether a handoff is a recipient's copy, rather than the sender's record or a draft.
pub(super) fn is_recipient_copy(handoff: &Handoff) -> bool {
    handoff.get(header::RECIPIENT).is_some()
}
