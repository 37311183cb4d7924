//! Opens every mailbox of a project for reading or watching, from outside the daemon. Mounted ones are opened too.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::daemon::{self, DaemonError};
use super::instance;
use crate::project::run_record::AttemptId;
use crate::project::{Deliverer, Project};
use crate::queue::{Mailbox, Swarm};
use crate::service::{DaemonCall, DaemonStatus};
use crate::store::{Directories, is_covered_by_mount};
use crate::sys::{LockOwner, files, mounts};

/// How a mailbox was reached, or why it was not.
pub enum Access {
    Plain,
    Mounted {
        /// Whether reads bypass FUSE and use the real directory. If not, they are slower and inotify sees nothing.
        is_beneath: bool,
    },
    StaleMount,
    MissingWorktree,
    /// The mailbox does not exist yet. It is created on first use.
    NotMadeYet,
    /// This process is confined, and the mailbox is not its own.
    Hidden,
    Failed(io::Error),
}

impl Access {
    pub fn of_error(mailbox: &Mailbox, error: io::Error) -> Self {
        match error.kind() {
            _ if mailbox.has_agents() && !mailbox.worktree.exists() => Self::MissingWorktree,
            io::ErrorKind::NotFound => Self::NotMadeYet,
            _ => Self::Failed(error),
        }
    }

    pub fn is_readable(&self) -> bool {
        matches!(self, Self::Plain | Self::Mounted { .. })
    }

    /// Whether inotify can report the mailbox's changes, once its directories exist.
    pub fn is_watchable(&self) -> bool {
        matches!(self, Self::Plain | Self::NotMadeYet | Self::Mounted { is_beneath: true })
    }

    pub fn hides_mail(&self) -> bool {
        !self.is_readable() && !matches!(self, Self::NotMadeYet)
    }
}

pub struct OpenStores {
    pub swarm: Arc<Swarm>,
    pub mailboxes: Vec<(Arc<Mailbox>, Access)>,
    pub running: Option<LockOwner>,
    pub daemon_status: DaemonStatus,
    /// Whether the daemon is running, but did not respond in time.
    pub is_stuck: bool,
    pub is_other_build: bool,
}

impl OpenStores {
    /// Opens each readable store in `directories`. The daemon must not call this: it would drop its own lock.
    pub fn new(mut project: Project, directories: &Arc<Directories>) -> io::Result<Self> {
        /// How long to wait for the daemon's status. This is generous, because the daemon may be waiting for git.
        const TIMEOUT: Duration = Duration::from_secs(5);
        let checkout = project.checkout.clone();
        let running = instance::running(&checkout)?;
        let pid = running.and_then(|daemon| daemon.pid);
        let response = running.map(|_| daemon::ask(&checkout, pid, DaemonCall::Status, TIMEOUT));
        let is_stuck = matches!(response, Some(Err(DaemonError::TimedOut)));
        let is_other_build = response.as_ref().is_some_and(daemon::is_other_build);
        let daemon_status = response.and_then(Result::ok).unwrap_or_default();
        if daemon_status.leaves_delivery {
            project.settings.delivery = Deliverer::Handoffd;
        }

        let swarm = Swarm::for_command(project, directories.clone());
        let access = |mailbox: &Mailbox| match mailbox.locate() {
            Ok(()) => Access::Plain,
            Err(error) if !is_covered_by_mount(&error) => Access::of_error(mailbox, error),
            Err(_) if is_stuck => Access::Failed(io::Error::other("its daemon does not answer")),
            Err(_) if mounts::is_dead(&mailbox.path()) => Access::StaleMount,
            Err(_) => {
                // Try the daemon's descriptor of the real directory, 30 times faster than FUSE. A sandbox may deny it.
                let fd = daemon_status.mounts.get(&mailbox.worktree);
                let beneath = pid.zip(fd).and_then(|(pid, &fd)| files::proc_fd_path_of(pid.as_raw_pid(), fd));
                let attach = |path: &Path| directories.of(&mailbox.worktree).attach_at(path);
                let is_beneath = beneath.is_some_and(|path| attach(&path).is_ok());
                let attached = if is_beneath { Ok(()) } else { attach(&mailbox.path()) };
                attached.map_or_else(Access::Failed, |()| Access::Mounted { is_beneath })
            }
        };
        let confined_role = AttemptId::confining_this_process(&checkout).and_then(|attempt| attempt.role());
        let is_hidden = |it: &Mailbox| confined_role.as_ref().is_some_and(|role| !it.roles().names.contains(role));
        let open = |it: &Arc<Mailbox>| (it.clone(), if is_hidden(it) { Access::Hidden } else { access(it) });
        let mailboxes: Vec<_> = swarm.mailboxes().map(open).collect();

        Ok(Self { swarm, mailboxes, running, daemon_status, is_stuck, is_other_build })
    }
}
