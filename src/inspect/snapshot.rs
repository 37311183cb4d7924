//! A read-only view of a whole swarm, for `status`, `trace`, `doctor`, alerts and the relay.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use rustix::process::Pid;
use serde::Serialize;

use super::readiness::is_set_up_for_run;
use crate::agents::wake::WakeChannel;
use crate::handoff::{RoleName, name};
use crate::project::run_record::{self, is_any_role_served, is_served_by_run};
use crate::project::{Project, Role};
use crate::queue::follow::handoffd_queue::{self, QueuedSend};
use crate::queue::mailbox::{InProcess, pause};
use crate::queue::send::unsent;
use crate::queue::{Mailbox, Swarm, Unsent};
use crate::service::{Access, DaemonStatus, End, OpenStores};
use crate::store::{Directories, Entry, FileKind, Folder, if_present, is_temporary, layout};
use crate::swarmforge::{handoffd, leftovers};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DaemonState {
    Running,
    /// The daemon is running, but did not respond in time.
    Stuck,
    /// The daemon has gone, and left its pid file or its mounts behind.
    Dead,
    /// Only SwarmForge's daemon is running.
    Handoffd,
    Stopped,
}

impl DaemonState {
    pub fn is_running(self) -> bool {
        matches!(self, Self::Running | Self::Stuck)
    }
}

/// The open mail of one mailbox, read once for all the checks. Paths are relative to the mailbox.
pub struct Contents {
    pub mailbox: Arc<Mailbox>,
    pub waiting: Vec<PathBuf>,
    pub in_process: InProcess,
    pub unsent: Vec<Unsent>,
    /// The files in `inbox/new/` that are not named `*.handoff`, and a plain `inbox/done` or the like.
    pub strays: Vec<PathBuf>,
    /// The files and directories that should exist only while an operation is under way.
    pub temporary: Vec<PathBuf>,
}

pub struct Snapshot {
    pub swarm: Arc<Swarm>,
    pub mailboxes: Vec<(Arc<Mailbox>, Access)>,
    pub(super) daemon: DaemonState,
    pub(super) pid: Option<Pid>,
    pub(super) daemon_status: DaemonStatus,
    pub(super) is_other_build: bool,
    cache: SnapshotCache,
}

/// The parts of a snapshot that are read on first use, since `trace` and the relay do not need them.
#[derive(Default)]
struct SnapshotCache {
    handoffd_pids: OnceLock<Vec<Pid>>,
    contents: OnceLock<Vec<io::Result<Option<Contents>>>>,
}

impl Snapshot {
    /// Takes a snapshot for a command. The daemon must use `in_daemon`: probing its own lock would release the lock.
    pub fn new(project: Project) -> Result<Self> {
        Self::with_directories(project, &Arc::default())
    }

    /// Takes a snapshot, and opens each readable store in `directories`, so that the caller can use them too.
    pub fn with_directories(project: Project, directories: &Arc<Directories>) -> Result<Self> {
        let OpenStores { swarm, mailboxes, running, daemon_status, is_stuck, is_other_build } =
            OpenStores::new(project, directories)?;
        let checkout = swarm.project.checkout.clone();
        let pid = running.and_then(|daemon| daemon.pid);
        let daemon = match running {
            Some(_) if is_stuck => DaemonState::Stuck,
            Some(_) => DaemonState::Running,
            None if mailboxes.iter().any(|(_, access)| matches!(access, Access::StaleMount)) => DaemonState::Dead,
            None if handoffd::running(&checkout).is_some() => DaemonState::Handoffd,
            None if checkout.pid_file().exists() => DaemonState::Dead,
            None => DaemonState::Stopped,
        };
        Ok(Self { swarm, mailboxes, daemon, pid, daemon_status, is_other_build, cache: SnapshotCache::default() })
    }

    /// Takes a snapshot inside the daemon, from its live swarm and what it knows about itself.
    pub fn in_daemon(swarm: Arc<Swarm>, daemon_status: DaemonStatus, handoffd_pids: Vec<Pid>) -> Self {
        let access = |it: &Mailbox| it.index().map_or_else(|error| Access::of_error(it, error), |_| Access::Plain);
        let mailboxes = swarm.mailboxes().map(|mailbox| (mailbox.clone(), access(mailbox))).collect();
        let cache = SnapshotCache { handoffd_pids: handoffd_pids.into(), contents: OnceLock::new() };
        Self { swarm, mailboxes, daemon: DaemonState::Running, pid: None, daemon_status, is_other_build: false, cache }
    }

    pub fn readable(&self) -> impl Iterator<Item = &Mailbox> {
        self.mailboxes.iter().filter(|(_, access)| access.is_readable()).map(|(mailbox, _)| mailbox.as_ref())
    }

    /// Returns the open mail of each mailbox that can be read.
    pub fn contents(&self) -> impl Iterator<Item = &Contents> {
        self.read_all().iter().flatten().flatten()
    }

    /// Reads and caches the open mail of every mailbox, in order. An unreachable mailbox gives `None`.
    pub(super) fn read_all(&self) -> &[io::Result<Option<Contents>>] {
        let read = |mailbox, access: &Access| {
            if access.is_readable() { if_present(self.read(mailbox)) } else { Ok(None) }
        };
        self.cache
            .contents
            .get_or_init(|| self.mailboxes.iter().map(|(mailbox, access)| read(mailbox, access)).collect())
    }

    fn read(&self, mailbox: &Arc<Mailbox>) -> io::Result<Contents> {
        let store = &mailbox.store;
        let in_process = InProcess::read_all(store, &mailbox.roles())?;
        let mut waiting = Vec::new();
        let mut strays = Vec::new();
        let mut temporary = in_process.empty_batches.clone();
        temporary.extend(store.stat(leftovers::sequence_lock())?.map(|_| leftovers::sequence_lock().to_owned()));
        for folder in [Folder::New, Folder::InProcess] {
            store.walk(folder, |dir, entry| {
                let path = dir.join(&entry.name);
                let is_in_new = folder == Folder::New;
                if is_in_new && name::is_handoff(&entry.name) {
                    waiting.push(path);
                } else if is_in_new && entry.is_batch() || Entry::of(&path) == Entry::Restamp {
                    temporary.push(path);
                } else if is_in_new && entry.kind == FileKind::File && !is_temporary(&entry.name) {
                    strays.push(path);
                }
                Ok(())
            })?;
        }
        let is_ending = |name: &str| name.split('@').next().and_then(End::of_file).is_some();
        let in_inbox = if mailbox.has_agents() { store.list(layout::INBOX.as_ref())? } else { Vec::new() };
        let endings = in_inbox.iter().filter(|entry| entry.name.to_str().is_some_and(is_ending));
        strays.extend(endings.map(|entry| Path::new(layout::INBOX).join(&entry.name)));
        Ok(Contents { mailbox: mailbox.clone(), waiting, in_process, unsent: self.unsent(mailbox)?, strays, temporary })
    }

    /// Returns the unfinished drafts and failed sends of a mailbox, including any that only the daemon knows of.
    pub fn unsent(&self, mailbox: &Mailbox) -> io::Result<Vec<Unsent>> {
        let mut entries = unsent::list(&self.swarm, mailbox)?;
        entries.extend(self.daemon_status.unsent.get(&mailbox.worktree).into_iter().flatten().cloned());
        Ok(entries)
    }

    pub(super) fn awaiting_approval(&self) -> io::Result<Vec<QueuedSend<'_>>> {
        Ok(handoffd_queue::queued_sends(&self.swarm)?.into_iter().filter(|send| send.awaits_approval).collect())
    }

    /// Returns the paused roles, in the order of `roles.tsv`.
    pub fn paused_roles(&self) -> Vec<&RoleName> {
        self.swarm.project.servable().filter(|role| self.is_paused(role)).map(|role| &role.name).collect()
    }

    pub(super) fn is_paused(&self, role: &Role) -> bool {
        let mailbox = self.readable().find(|mailbox| mailbox.worktree == role.worktree && role.kind.is_servable());
        mailbox.is_some_and(|mailbox| pause::is_paused(mailbox, &role.name).unwrap_or(false))
    }

    /// Returns the pids of SwarmForge's daemons for this project.
    pub(super) fn handoffd_pids(&self) -> &[Pid] {
        self.cache.handoffd_pids.get_or_init(|| handoffd::all_running(&self.swarm.project.checkout))
    }

    /// Returns a hint if no agent would learn of its mail, since nothing is started or set up. That may be intended.
    pub(super) fn wake_hint(&self) -> Option<&'static str> {
        let project = &self.swarm.project;
        let Project { checkout, roles, .. } = project;
        let can_be_woken =
            |role: &Role| WakeChannel::of(&self.swarm, role).is_some() || is_served_by_run(checkout, &role.name);
        let is_nobody_woken = match self.daemon {
            DaemonState::Stopped => !is_any_role_served(checkout),
            DaemonState::Running => self.swarm.policy.we_deliver() && !roles.iter().any(can_be_woken),
            _ => false,
        };
        if !is_nobody_woken {
            None
        } else if is_set_up_for_run(project) {
            Some("No task starts until you run `handoff-fs up`.")
        } else if run_record::dir(checkout).exists() {
            Some("No `handoff-fs run` is running.")
        } else if self.daemon == DaemonState::Stopped {
            Some("Nobody is woken until you run `handoff-fs mount`.")
        } else {
            Some("Wake-ups are off: there is no .swarmforge/tmux-socket.")
        }
    }
}
