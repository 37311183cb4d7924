//! All the mailboxes of a project.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use super::listeners::ChangeSignal;
use super::local_roles::LocalRoles;
use super::{Mailbox, ProcessKind, Shared};
use crate::handoff::RoleName;
use crate::project::{Commits, Project, Role, RoleKind};
use crate::store::{Directories, Disk};
use crate::swarmforge::Policy;
use crate::sys::Clock;

type OpenDisk = Box<dyn Fn(&Path) -> Arc<dyn Disk> + Send + Sync>;

/// A project's mail, through changes to its roles and settings.
pub struct Queue {
    current: RwLock<Arc<Swarm>>,
    open_disk: OpenDisk,
    shared: Arc<Shared>,
}

impl Queue {
    pub(in crate::queue) fn new(project: Project, runner: ProcessKind, clock: Clock, open_disk: OpenDisk) -> Self {
        let shared =
            Arc::new(Shared { runner, clock, changes: ChangeSignal::default(), on_recovery_request: Mutex::default() });
        let swarm = Swarm::new(project, None, &open_disk, &shared);
        Self { current: RwLock::new(Arc::new(swarm)), open_disk, shared }
    }

    /// The queue in the worktrees' real directories.
    pub fn on_disk(project: Project, runner: ProcessKind, clock: Clock, directories: Arc<Directories>) -> Self {
        Self::new(project, runner, clock, Box::new(move |worktree| directories.of(worktree)))
    }

    /// The roles, settings and mailboxes as they are now. One operation works on one of these.
    pub fn swarm(&self) -> Arc<Swarm> {
        self.current.read().clone()
    }

    pub fn clock(&self) -> &Clock {
        &self.shared.clock
    }

    /// Raised after each change to any mailbox.
    pub fn changes(&self) -> &ChangeSignal {
        &self.shared.changes
    }

    /// Has `tell` called when a mailbox turns out to be in another directory, or has failures left to file.
    pub fn on_recovery_request(&self, tell: impl Fn() + Send + 'static) {
        *self.shared.on_recovery_request.lock() = Some(Box::new(tell));
    }

    /// Takes on new roles and settings. A worktree that stays keeps its mailbox.
    pub fn reconfigure(&self, project: Project) {
        let swarm = Swarm::new(project, Some(&self.swarm()), &self.open_disk, &self.shared);
        *self.current.write() = Arc::new(swarm);
        self.changes().raise();
    }
}

pub struct Swarm {
    pub project: Project,
    pub policy: Policy,
    pub clock: Clock,
    /// By worktree.
    mailboxes: BTreeMap<PathBuf, Arc<Mailbox>>,
    /// By worktree, with the main checkout.
    commits: BTreeMap<PathBuf, Arc<Commits>>,
}

impl Swarm {
    fn new(project: Project, earlier: Option<&Self>, open_disk: &OpenDisk, shared: &Arc<Shared>) -> Self {
        let mailbox_of = |worktree: &Path| {
            let roles = LocalRoles::new(project.roles_in(worktree).cloned().collect(), project.settings.clone());
            let Some(kept) = earlier.and_then(|earlier| earlier.mailbox(worktree)) else {
                return Arc::new(Mailbox::new(worktree, open_disk(worktree), roles, shared.clone()));
            };
            kept.set_roles(roles);
            kept.clone()
        };
        let mut mailboxes = BTreeMap::new();
        for role in project.everyone() {
            mailboxes.entry(role.worktree.clone()).or_insert_with(|| mailbox_of(&role.worktree));
        }
        let mut commits = BTreeMap::new();
        for worktree in project.roles.iter().map(|role| &role.worktree).chain([&project.checkout.root]) {
            let kept = earlier.and_then(|earlier| earlier.commits.get(worktree)).cloned();
            commits.insert(
                worktree.clone(),
                kept.unwrap_or_else(|| Arc::new(Commits::new(worktree, shared.clock.clone()))),
            );
        }
        Self { policy: Policy::of(&project.settings), clock: shared.clock.clone(), project, mailboxes, commits }
    }

    /// The mailboxes of `project` for a command, in the worktrees' real directories.
    pub fn for_command(project: Project, directories: Arc<Directories>) -> Arc<Self> {
        Queue::on_disk(project, ProcessKind::Command, Clock::system(), directories).swarm()
    }

    pub fn mailboxes(&self) -> impl Iterator<Item = &Arc<Mailbox>> {
        self.mailboxes.values()
    }

    pub fn mailbox(&self, worktree: &Path) -> Option<&Arc<Mailbox>> {
        self.mailboxes.get(worktree)
    }

    /// Where the senders of `mailbox` have their commits: its worktree, or the main checkout if no agent works there.
    pub fn commits_of(&self, mailbox: &Mailbox) -> Option<&Arc<Commits>> {
        self.commits.get(if mailbox.has_agents() { &mailbox.worktree } else { &self.project.checkout.root })
    }

    pub fn mailbox_of(&self, role: &RoleName) -> Option<&Arc<Mailbox>> {
        self.mailbox(&self.project.everyone().find(|known| known.name == *role)?.worktree)
    }

    /// As `mailbox_of`, unless the role takes no more mail.
    pub fn address_of(&self, role: &RoleName) -> Option<&Arc<Mailbox>> {
        self.mailbox_of(role).filter(|mailbox| mailbox.kind() != RoleKind::Former)
    }

    /// The pools that `member` takes mail from.
    pub fn pools_of<'a>(&'a self, member: &'a RoleName) -> impl Iterator<Item = (&'a RoleName, &'a Arc<Mailbox>)> {
        let pools = self.project.pools_of(member).filter(|_| self.policy.we_deliver());
        pools.filter_map(|pool| Some((pool, self.mailbox_of(pool)?)))
    }

    /// The recipient that a stored `to` means. It may no longer be a role.
    pub fn role_named(&self, name: &str) -> Option<RoleName> {
        let names = || self.project.everyone().map(|role| &role.name);
        let known = names().find(|role| role.as_str() == name);
        let known = known.or_else(|| names().find(|role| role.as_str().to_lowercase() == name.to_lowercase()));
        known.cloned().or_else(|| name.parse().ok())
    }

    /// Differs after each change to any mailbox.
    pub fn version(&self) -> u64 {
        self.mailboxes().map(|mailbox| mailbox.version()).sum()
    }

    /// The roles, and then the mailboxes that no agent reads.
    pub fn everyone(&self) -> impl Iterator<Item = (&Role, &Arc<Mailbox>)> {
        self.project.everyone().filter_map(|role| Some((role, self.mailbox(&role.worktree)?)))
    }

    /// In the order of `roles.tsv`.
    pub fn roles(&self) -> impl Iterator<Item = (&Role, &Arc<Mailbox>)> {
        self.project.roles.iter().filter_map(|role| Some((role, self.mailbox(&role.worktree)?)))
    }
}
