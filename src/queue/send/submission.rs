//! A text on its way out, and where it came from.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::hops;
use crate::handoff::{Report, RoleName, Rules, WorkerName};
use crate::queue::follow::answers;
use crate::queue::mailbox::{LockWait, Mailbox, Swarm};
use crate::store::{Entry, Folder};

/// Where a send's text came from. A successful send consumes the file that it came from, if any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin<'a> {
    /// The text was written through a mount or given to a command, and is only in memory.
    Written,
    /// A plain file in the store, such as one in `outbox/tmp/`. If refused, the file stays there.
    Renamed(&'a Path),
    /// A file in `failed/`. If refused again, the file gets a new report.
    Retry(&'a Path),
    /// A file that waits in the outbox. If refused, the file moves to `failed/`.
    Outbox(&'a Path),
    /// A send in the outbox that was accepted earlier, and so is delivered without being judged again.
    Recovery(&'a Path),
}

impl<'a> Origin<'a> {
    /// The origin of a stored file that someone asks to send. Mail and private files cannot be sent, and have none.
    pub fn of_file(path: &'a Path) -> Option<Self> {
        match Entry::of(path) {
            Entry::Draft | Entry::Outgoing | Entry::Taken => Some(Self::Outbox(path)),
            Entry::FailedDraft | Entry::Mail { folder: Folder::Failed, in_batch: false } => Some(Self::Retry(path)),
            Entry::Plain | Entry::AmongMail | Entry::Batch(_) => Some(Self::Renamed(path)),
            _ => None,
        }
    }

    pub(super) fn file(self) -> Option<&'a Path> {
        match self {
            Self::Written => None,
            Self::Renamed(path) | Self::Retry(path) | Self::Outbox(path) | Self::Recovery(path) => Some(path),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Submission<'a> {
    /// The file name that the writer chose.
    pub name: &'a OsStr,
    pub text: &'a [u8],
    pub origin: Origin<'a>,
    pub author: Author<'a>,
    /// The `created_at` to give a draft, if not the present time. A command uses it to find its send again.
    pub created_at: Option<Timestamp>,
    /// Only accept the send, and leave its delivery to the daemon, which watches the outbox.
    pub leave_to_daemon: bool,
    pub lock_wait: LockWait,
}

impl<'a> Submission<'a> {
    pub fn new(name: &'a OsStr, text: &'a [u8], origin: Origin<'a>, lock_wait: LockWait) -> Self {
        Self { name, text, origin, author: Author::default(), created_at: None, leave_to_daemon: false, lock_wait }
    }
}

/// A send that has been accepted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// Where the sender's copy is: in `sent/`, in `failed/` if someone lacks it, or still in `outbox/`.
    pub path: PathBuf,
    /// The report on the recipients that did not get their copies, if any.
    pub partial_failure: Option<Report>,
}

impl Receipt {
    pub fn is_in_outbox(&self) -> bool {
        self.path.starts_with(Folder::Outbox.path())
    }
}

impl Swarm {
    /// Calls `check` with the rules for a text that `author` sends from `home`.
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
            skip_sealed_checks: !self.policy.we_deliver(),
            resolve_commit: &|commit| match self.commits_of(home) {
                Some(commits) => commits.resolve(commit, author.dir).map_err(|error| error.to_string()),
                None => Err("cannot be checked: this worktree belongs to no role any more".to_owned()),
            },
        })
    }
}

/// What is known of who is sending.
#[derive(Clone, Copy, Default)]
pub struct Author<'a> {
    pub role: Option<&'a RoleName>,
    pub worker: Option<&'a WorkerName>,
    /// The sender's working directory, which decides whose worktree `HEAD` refers to.
    pub dir: Option<&'a Path>,
}
