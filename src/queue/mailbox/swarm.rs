//! All the mailboxes of a project.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use super::{ChangeSignal, Graph, Journal, LocalRoles, Mailbox, ProcessKind, QueueContext};
use crate::handoff::RoleName;
use crate::project::{CommitResolver, Project, Role, RoleKind};
use crate::store::{Directories, Disk};
use crate::swarmforge::Policy;
use crate::sys::Clock;

type OpenDisk = Box<dyn Fn(&Path) -> Arc<dyn Disk> + Send + Sync>;

/// The long-lived handle on a project's mailboxes. It holds a `Swarm`, and replaces it when roles or settings change.
pub struct Queue {
    current: RwLock<Arc<Swarm>>,
    open_disk: OpenDisk,
    context: Arc<QueueContext>,
}

impl Queue {
    pub(in crate::queue) fn new(project: Project, process: ProcessKind, clock: Clock, open_disk: OpenDisk) -> Self {
        let (changes, journal, graph, on_recovery_request) = Default::default();
        let context = Arc::new(QueueContext { process, clock, changes, journal, graph, on_recovery_request });
        let swarm = Swarm::new(project, None, &open_disk, &context);
        Self { current: RwLock::new(Arc::new(swarm)), open_disk, context }
    }

    /// Opens the queue in the worktrees' real directories.
    pub fn on_disk(project: Project, process: ProcessKind, clock: Clock, directories: Arc<Directories>) -> Self {
        Self::new(project, process, clock, Box::new(move |worktree| directories.of(worktree)))
    }

    /// Returns the current roles, settings and mailboxes. An operation calls this once, for a consistent view.
    pub fn swarm(&self) -> Arc<Swarm> {
        self.current.read().clone()
    }

    pub fn clock(&self) -> &Clock {
        &self.context.clock
    }

    /// The signal that is raised after each change to any mailbox.
    pub fn changes(&self) -> &ChangeSignal {
        &self.context.changes
    }

    /// The signal that is raised after each change that may let blocked or deferred mail go on.
    pub fn line_changes(&self) -> &ChangeSignal {
        &self.context.journal.signal
    }

    /// Sets the function to call when a mailbox needs recovery, as when its directory was replaced or a write failed.
    pub fn on_recovery_request(&self, callback: impl Fn() + Send + 'static) {
        *self.context.on_recovery_request.lock() = Some(Box::new(callback));
    }

    /// Applies new roles and settings. Worktrees that are still in the project keep their `Mailbox` objects.
    pub fn reconfigure(&self, project: Project) {
        let swarm = Swarm::new(project, Some(&self.swarm()), &self.open_disk, &self.context);
        *self.current.write() = Arc::new(swarm);
        self.changes().raise();
        self.line_changes().raise();
    }
}

pub struct Swarm {
    pub project: Project,
    pub policy: Policy,
    pub clock: Clock,
    mailboxes: BTreeMap<PathBuf, Arc<Mailbox>>,
    /// The resolver of git commit names for each worktree, and for the main checkout.
    commits: BTreeMap<PathBuf, Arc<CommitResolver>>,
    /// The id and the commit of each handoff that this process has delivered, until a ref keeps that commit.
    pub(in crate::queue) commits_to_keep: Arc<Mutex<Vec<(String, String)>>>,
    /// How many times the queue's roles or settings had changed before these.
    pub(in crate::queue) generation: u64,
    context: Arc<QueueContext>,
}

impl Swarm {
    fn new(project: Project, earlier: Option<&Self>, open_disk: &OpenDisk, context: &Arc<QueueContext>) -> Self {
        let settings = Arc::new(project.settings.clone());
        let mailbox_of = |worktree: &Path| {
            let roles = LocalRoles::of(&project, &settings, worktree);
            let Some(kept) = earlier.and_then(|earlier| earlier.mailbox(worktree)) else {
                return Arc::new(Mailbox::new(worktree, open_disk(worktree), roles, context.clone()));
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
            let open = || Arc::new(CommitResolver::new(worktree, context.clock.clone()));
            commits.insert(worktree.clone(), kept.unwrap_or_else(open));
        }
        let commits_to_keep = earlier.map(|earlier| earlier.commits_to_keep.clone()).unwrap_or_default();
        Self {
            policy: Policy::of(&settings),
            clock: context.clock.clone(),
            project,
            mailboxes,
            commits,
            commits_to_keep,
            generation: earlier.map_or(0, |earlier| earlier.generation + 1),
            context: context.clone(),
        }
    }

    /// Returns the mailboxes whose directories can be opened.
    pub fn present_mailboxes(&self) -> Vec<&Mailbox> {
        self.mailboxes().map(Arc::as_ref).filter(|mailbox| mailbox.locate().is_ok()).collect()
    }

    pub fn is_in_daemon(&self) -> bool {
        self.context.process == ProcessKind::Daemon
    }

    pub(in crate::queue) fn journal(&self) -> &Journal {
        &self.context.journal
    }

    pub(in crate::queue) fn graph(&self) -> &Mutex<Graph> {
        &self.context.graph
    }

    /// Opens the mailboxes of `project` for a command, in the worktrees' real directories.
    pub fn for_command(project: Project, directories: Arc<Directories>) -> Arc<Self> {
        Queue::on_disk(project, ProcessKind::Command, Clock::system(), directories).swarm()
    }

    pub fn mailboxes(&self) -> impl Iterator<Item = &Arc<Mailbox>> {
        self.mailboxes.values()
    }

    pub fn mailbox(&self, worktree: &Path) -> Option<&Arc<Mailbox>> {
        self.mailboxes.get(worktree)
    }

    /// Returns the git commit resolver for sends from `mailbox`: its worktree's, or without agents the main checkout's.
    pub fn commit_resolver(&self, mailbox: &Mailbox) -> Option<&Arc<CommitResolver>> {
        self.commits.get(if mailbox.has_agents() { &mailbox.worktree } else { &self.project.checkout.root })
    }

    pub fn mailbox_of(&self, role: &RoleName) -> Option<&Arc<Mailbox>> {
        self.mailbox(&self.project.everyone().find(|known| known.name == *role)?.worktree)
    }

    /// The mailbox that takes new mail for `role`. A removed role has none.
    pub fn receiving_mailbox_of(&self, role: &RoleName) -> Option<&Arc<Mailbox>> {
        self.mailbox_of(role).filter(|mailbox| mailbox.kind() != RoleKind::Former)
    }

    pub fn pools_of<'a>(&'a self, member: &'a RoleName) -> impl Iterator<Item = (&'a RoleName, &'a Arc<Mailbox>)> {
        let pools = self.policy.we_deliver().then(|| self.project.pools_of(member));
        pools.into_iter().flatten().filter_map(|pool| Some((pool, self.mailbox_of(pool)?)))
    }

    /// Resolves a name from a stored `to` header to a role, ignoring case. The role may have been removed since.
    pub fn role_named(&self, name: &str) -> Option<RoleName> {
        let names = || self.project.everyone().map(|role| &role.name);
        let known = names().find(|role| role.as_str() == name);
        let known = known.or_else(|| names().find(|role| role.as_str().to_lowercase() == name.to_lowercase()));
        known.cloned().or_else(|| name.parse().ok())
    }

    /// A counter that grows with each change to any mailbox.
    pub fn version(&self) -> u64 {
        self.mailboxes().map(|mailbox| mailbox.version()).sum()
    }

    /// Lists every role and pool with its mailbox: first the agents' roles, then those that no agent reads.
    pub fn everyone(&self) -> impl Iterator<Item = (&Role, &Arc<Mailbox>)> {
        self.project.everyone().filter_map(|role| Some((role, self.mailbox(&role.worktree)?)))
    }

    /// The agents' roles with their mailboxes, in the order of `roles.tsv`.
    pub fn roles(&self) -> impl Iterator<Item = (&Role, &Arc<Mailbox>)> {
        self.project.roles.iter().filter_map(|role| Some((role, self.mailbox(&role.worktree)?)))
    }
}
