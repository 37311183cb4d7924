//! Sending, claiming, moving and recovering mail: the same code for the mount and the commands.
//!
//! `docs/durability.md` lists the states on disk and says why each sync is there.

mod arrive;
pub mod audit;
mod bell;
mod claim;
mod deliver;
mod failed;
mod index;
mod mailbox;
mod moves;
mod outbox;
mod recover;
mod send;
mod sequence;
pub mod survey;
mod unsent;
mod work;

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;

pub use bell::Bell;
pub use claim::{Completion, Finished};
pub use mailbox::{Listener, Mailbox, Residents};
pub use outbox::Sweep;
pub use recover::Occasion;
pub use send::{Receipt, SendError, Submission};
pub use sequence::ABANDONED_AFTER;
pub use unsent::Unsent;
pub use work::{Assignment, Item, Reader, Work};

use crate::handoff::RoleName;
use crate::project::{Project, Role};
use crate::store::{Directories, Disk};

type OpenDisk = Box<dyn Fn(&Path) -> Arc<dyn Disk> + Send + Sync>;

/// A project's mail, through changes to its roles and settings.
pub struct Queue {
    current: RwLock<Arc<Swarm>>,
    open_disk: OpenDisk,
    bell: Arc<Bell>,
}

impl Queue {
    fn new(project: Project, open_disk: impl Fn(&Path) -> Arc<dyn Disk> + Send + Sync + 'static) -> Self {
        let empty = Swarm { project: project.clone(), role_names: Vec::new(), mailboxes: BTreeMap::new() };
        let queue =
            Self { current: RwLock::new(Arc::new(empty)), open_disk: Box::new(open_disk), bell: Arc::default() };
        queue.reconfigure(project);
        queue
    }

    /// The queue in the worktrees' real directories.
    pub fn on_disk(project: Project, directories: Arc<Directories>) -> Self {
        Self::new(project, move |worktree| directories.of(worktree))
    }

    /// The roles, settings and mailboxes as they are now. One operation works on one of these.
    pub fn swarm(&self) -> Arc<Swarm> {
        self.current.read().clone()
    }

    /// Rings after each change to any mailbox.
    pub fn bell(&self) -> &Bell {
        &self.bell
    }

    /// Takes on new roles and settings. A worktree that stays keeps its mailbox.
    pub fn reconfigure(&self, project: Project) {
        let before = self.swarm();
        let mut mailboxes = BTreeMap::new();
        for worktree in project.roles.iter().map(|role| &role.worktree) {
            mailboxes.entry(worktree.clone()).or_insert_with(|| {
                let new = || Arc::new(Mailbox::new(worktree, (self.open_disk)(worktree), self.bell.clone()));
                let mailbox = before.mailboxes.get(worktree).cloned().unwrap_or_else(new);
                mailbox.configure(project.roles_in(worktree).cloned().collect(), project.settings.clone());
                mailbox
            });
        }
        let role_names = project.roles.iter().map(|role| role.name.clone()).collect();
        *self.current.write() = Arc::new(Swarm { project, role_names, mailboxes });
        self.bell.ring();
    }
}

pub struct Swarm {
    pub project: Project,
    role_names: Vec<RoleName>,
    /// By worktree. Whoever locks several locks them in this order.
    mailboxes: BTreeMap<PathBuf, Arc<Mailbox>>,
}

impl Swarm {
    pub fn mailboxes(&self) -> impl Iterator<Item = &Arc<Mailbox>> {
        self.mailboxes.values()
    }

    pub fn mailbox(&self, worktree: &Path) -> Option<&Arc<Mailbox>> {
        self.mailboxes.get(worktree)
    }

    pub fn mailbox_of(&self, role: &RoleName) -> Option<&Arc<Mailbox>> {
        self.mailbox(&self.project.role(role).ok()?.worktree)
    }

    /// In the order of `roles.tsv`.
    pub fn roles(&self) -> impl Iterator<Item = (&Role, &Arc<Mailbox>)> {
        self.project.roles.iter().filter_map(|role| Some((role, self.mailbox(&role.worktree)?)))
    }
}
