//! A text on its way out, and where it came from.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::hops;
use crate::handoff::{Report, RoleName, Rules, WorkerName};
use crate::queue::follow::answers;
use crate::queue::mailbox::{LockWait, Mailbox, Swarm};
use crate::store::{Entry, Folder};

/// Where a send's text came from. A file that it came from is used up by a successful send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin<'a> {
    /// It was written through a mount or given to a command, and is only in memory.
    Written,
    /// A plain file in the store, such as one in `outbox/tmp/`. It stays there if it is refused.
    Renamed(&'a Path),
    /// A file in `failed/`. If it is refused again, it gets a new `.error`.
    Retry(&'a Path),
    /// A file that waits in the outbox. If it is refused, it moves to `failed/`.
    Outbox(&'a Path),
    /// A send in the outbox that was committed earlier. It has been judged, and is only carried through.
    Recovery(&'a Path),
}

impl<'a> Origin<'a> {
    /// The origin of a file in the store that someone asks to have sent. Mail and our own files have none.
    pub fn of_file(path: &'a Path) -> Option<Self> {
        match Entry::of(path) {
            Entry::Draft | Entry::Outgoing | Entry::Taken => Some(Self::Outbox(path)),
            Entry::FailedDraft | Entry::Mail { folder: Folder::Failed, in_batch: false } => Some(Self::Retry(path)),
            Entry::Plain | Entry::AmongMail | Entry::Batch(_) => Some(Self::Renamed(path)),
            _ => None,
        }
    }

    pub(in crate::queue) fn file(self) -> Option<&'a Path> {
        match self {
            Self::Written => None,
            Self::Renamed(path) | Self::Retry(path) | Self::Outbox(path) | Self::Recovery(path) => Some(path),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Submission<'a> {
    /// The name that the writer gave it.
    pub name: &'a OsStr,
    pub text: &'a [u8],
    pub origin: Origin<'a>,
    pub author: Author<'a>,
    /// The `created_at` to give a draft, if not the present time. A command knows its send again by it.
    pub created_at: Option<Timestamp>,
    /// Stop at the commit, and leave the rest to the daemon, which watches the outbox.
    pub leave_to_daemon: bool,
    pub lock_wait: LockWait,
}

impl<'a> Submission<'a> {
    pub fn new(name: &'a OsStr, text: &'a [u8], origin: Origin<'a>, lock_wait: LockWait) -> Self {
        Self { name, text, origin, author: Author::default(), created_at: None, leave_to_daemon: false, lock_wait }
    }
}

/// A send that has been committed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// Where the sender's copy is: in `sent/`, in `failed/` if someone lacks it, or still in `outbox/`.
    pub path: PathBuf,
    pub lacking: Option<Report>,
}

impl Receipt {
    pub fn is_in_outbox(&self) -> bool {
        self.path.starts_with(Folder::Outbox.path())
    }
}

impl Swarm {
    /// Lends out what a text that `author` sends from `home` is checked against.
    pub fn with_rules<T>(&self, home: &Mailbox, author: Author, check: impl FnOnce(&Rules) -> T) -> T {
        check(&Rules {
            roles: &self.project.agents_everywhere().cloned().collect::<Vec<_>>(),
            human: self.project.human().map(|human| &human.name),
            pools: &self.project.settings.pools,
            is_audited: self.policy.has_board,
            preamble: &self.project.settings.preamble,
            default_priority: self.project.settings.default_priority,
            find_question: &|role, wanted| answers::find_question(home, role, author.worker, wanted),
            check_hop: &|hop| hops::check(self, home, author.worker, hop),
            local_roles: &home.roles().names,
            caller: author.role,
            kinds: &self.project.settings.kinds,
            pass_finished: !self.policy.we_deliver(),
            resolve_commit: &|commit| {
                let commits =
                    self.commits_of(home).ok_or("cannot be checked: this worktree belongs to no role any more")?;
                commits.resolve(commit, author.dir).map_err(|error| error.to_string())
            },
        })
    }
}

/// What is known of who is sending.
#[derive(Clone, Copy, Default)]
pub struct Author<'a> {
    pub role: Option<&'a RoleName>,
    pub worker: Option<&'a WorkerName>,
    /// Its working directory, which tells which worktree it means by `HEAD`.
    pub dir: Option<&'a Path>,
}
