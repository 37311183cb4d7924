//! A read-only look at a whole swarm, for `status`, `trace`, `doctor` and the relay.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use crate::agents::serving::is_served;
use crate::agents::wake::Channel;
use crate::handoff::RoleName;
use crate::project::{Deliverer, Project, Role};
use crate::queue::mailbox::pause;
use crate::queue::send::unsent;
use crate::queue::{Mailbox, Swarm, Unsent};
use crate::service::client::daemon::{self, DaemonCall, DaemonError, DaemonStatus};
use crate::service::client::instance;
use crate::store::{Directories, is_covered};
use crate::swarmforge::handoffd;
use crate::sys::{files, mounts};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DaemonState {
    Running,
    /// It runs, but did not answer in time.
    Stuck,
    /// It left its pid file or its mounts behind.
    Dead,
    /// Only SwarmForge's is running.
    Handoffd,
    Stopped,
}

/// How a mailbox was reached, or why not.
pub enum Reach {
    Plain,
    /// Where it cannot be reached beneath its mount, reading is slower and a watch sees nothing.
    Mounted {
        #[cfg_attr(not(feature = "relay"), expect(dead_code, reason = "only the relay watches"))]
        is_beneath: bool,
    },
    StaleMount,
    MissingWorktree,
    /// It is made at the first use.
    NotMadeYet,
    Failed(io::Error),
}

impl Reach {
    pub fn is_readable(&self) -> bool {
        matches!(self, Self::Plain | Self::Mounted { .. })
    }

    pub fn hides_mail(&self) -> bool {
        !self.is_readable() && !matches!(self, Self::NotMadeYet)
    }
}

pub struct Snapshot {
    pub swarm: Arc<Swarm>,
    pub daemon: DaemonState,
    pub pid: Option<i32>,
    pub report: DaemonStatus,
    is_other_build: bool,
    pub mailboxes: Vec<(Arc<Mailbox>, Reach)>,
}

impl Snapshot {
    pub fn new(project: Project) -> Result<Self> {
        Self::attaching(project, &Arc::default())
    }

    /// Leaves `directories` leading to the stores that can be read.
    pub fn attaching(mut project: Project, directories: &Arc<Directories>) -> Result<Self> {
        /// The daemon may be waiting for git.
        const TIMEOUT: Duration = Duration::from_secs(5);
        let checkout = project.checkout.clone();
        let running = instance::running(&checkout)?;
        let pid = running.and_then(|daemon| daemon.pid);
        let answer = running.map(|_| daemon::ask(&checkout, pid, DaemonCall::Status, TIMEOUT));
        let is_stuck = matches!(answer, Some(Err(DaemonError::TimedOut)));
        let is_other_build = answer.as_ref().is_some_and(daemon::is_other_build);
        let report = answer.and_then(Result::ok).unwrap_or_default();
        if report.leaves_delivery {
            project.settings.delivery = Deliverer::Handoffd;
        }

        let swarm = Swarm::for_command(project, directories.clone());
        let reach = |mailbox: &Mailbox| match mailbox.locate() {
            Ok(()) => Reach::Plain,
            Err(error) if is_covered(&error) && is_stuck => {
                Reach::Failed(io::Error::other("its daemon does not answer"))
            }
            Err(error) if is_covered(&error) && mounts::is_dead(&mailbox.path()) => Reach::StaleMount,
            Err(error) if is_covered(&error) => {
                // Beneath the mount is thirty times faster. From a sandbox, the mount itself has to do.
                let beneath = pid
                    .zip(report.mounts.get(&mailbox.worktree))
                    .and_then(|(pid, &fd)| files::path_through(pid.as_raw_pid(), fd));
                let attach = |path: &Path| directories.of(&mailbox.worktree).attach_at(path);
                let is_beneath = beneath.is_some_and(|path| attach(&path).is_ok());
                let attached = if is_beneath { Ok(()) } else { attach(&mailbox.path()) };
                attached.map_or_else(Reach::Failed, |()| Reach::Mounted { is_beneath })
            }
            Err(_) if mailbox.has_agents() && !mailbox.worktree.exists() => Reach::MissingWorktree,
            Err(error) if error.kind() == io::ErrorKind::NotFound => Reach::NotMadeYet,
            Err(error) => Reach::Failed(error),
        };
        let mailboxes: Vec<_> = swarm.mailboxes().map(|mailbox| (mailbox.clone(), reach(mailbox))).collect();

        let has_stale_mount = mailboxes.iter().any(|(_, reach)| matches!(reach, Reach::StaleMount));
        let daemon = match running {
            Some(_) if is_stuck => DaemonState::Stuck,
            Some(_) => DaemonState::Running,
            None if has_stale_mount => DaemonState::Dead,
            None if handoffd::running(&checkout).is_some() => DaemonState::Handoffd,
            None if checkout.pid_file().exists() => DaemonState::Dead,
            None => DaemonState::Stopped,
        };
        Ok(Self { swarm, daemon, pid: pid.map(|pid| pid.as_raw_nonzero().get()), report, is_other_build, mailboxes })
    }

    /// In the order of `roles.tsv`.
    pub fn paused_roles(&self) -> Vec<&RoleName> {
        let is_readable = |mailbox: &Mailbox| self.readable().any(|readable| readable.worktree == mailbox.worktree);
        let is_paused = |role: &RoleName, mailbox: &Mailbox| {
            is_readable(mailbox) && pause::is_paused(mailbox, role).unwrap_or(false)
        };
        self.swarm
            .roles()
            .filter(|(role, mailbox)| is_paused(&role.name, mailbox))
            .map(|(role, _)| &role.name)
            .collect()
    }

    pub fn readable(&self) -> impl Iterator<Item = &Mailbox> {
        self.mailboxes.iter().filter(|(_, reach)| reach.is_readable()).map(|(mailbox, _)| mailbox.as_ref())
    }

    /// The unfinished drafts and failed sends of a mailbox, with those that only the daemon knows of.
    pub fn unsent(&self, mailbox: &Mailbox) -> io::Result<Vec<Unsent>> {
        let mut entries = unsent::list(&self.swarm, mailbox)?;
        entries.extend(self.report.unsent.get(&mailbox.worktree).into_iter().flatten().cloned());
        Ok(entries)
    }

    /// What is wrong with the daemon, and the cure.
    pub fn daemon_problem(&self) -> Option<(&'static str, &'static str)> {
        match self.daemon {
            DaemonState::Dead => Some(("the daemon has died, so nobody is woken", "run `handoff-fs mount`")),
            DaemonState::Stuck => {
                Some(("the daemon does not answer", "run `handoff-fs unmount`, then `handoff-fs mount`"))
            }
            DaemonState::Running if self.is_other_build => {
                Some(("the daemon is another build than this command", "run `handoff-fs mount`, which replaces it"))
            }
            DaemonState::Running
                if self.report.leaves_delivery && handoffd::all_running(&self.swarm.project.checkout).is_empty() =>
            {
                Some((
                    "delivery is left to SwarmForge's handoffd, which is not running",
                    "start the swarm again, or set `delivery = \"own\"` and run `handoff-fs mount`",
                ))
            }
            _ => None,
        }
    }

    /// Why nobody is woken, where that may be meant.
    pub fn wake_notice(&self) -> Option<&'static str> {
        let Project { checkout, roles, .. } = &self.swarm.project;
        let is_reached = |role: &Role| Channel::of(&self.swarm, role).is_some() || is_served(checkout, &role.name);
        let has_no_means = self.swarm.policy.we_deliver() && !roles.iter().any(is_reached);
        match self.daemon {
            DaemonState::Stopped => Some("Nobody is woken until you run `handoff-fs mount`."),
            DaemonState::Running if has_no_means => Some("Wake-ups are off: there is no .swarmforge/tmux-socket."),
            _ => None,
        }
    }
}

/// Who a mailbox belongs to, for a message.
pub fn names(mailbox: &Mailbox) -> String {
    RoleName::join(&mailbox.roles().names, ", ")
}
