//! The errors of filesystem calls on a mount, including the one that asks for the call to be retried later.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::queue::{self, LockWait};
use crate::sys::text::printable_path;

/// The most names in a path. Each call walks its path from the top, so deep nesting would hold up the whole mount.
pub const MAX_DEPTH: usize = 64;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Queue(#[from] queue::Error),
    /// The call cannot finish yet. It has changed nothing, and the dispatcher will retry it later.
    #[error("it has to wait")]
    MustWait(RetryWhen),
    /// The draft has been refused, and every later call on it gets the same error.
    #[error(transparent)]
    DraftRefused(Arc<Error>),
    #[error("the draft lacks a header")]
    Unfinished,
    #[error(transparent)]
    NotAllowed(#[from] NotAllowed),
    #[error("{} is still being written; close it first", printable_path(.0))]
    BeingWritten(PathBuf),
    #[error("a virtual file can only be read; to send, write a draft into outbox/")]
    ReadOnly,
    #[error(transparent)]
    Limit(#[from] Limit),
    #[error("there is no such file")]
    NotFound,
    #[error("the file has changed since it was looked up, or the daemon that had it open has ended")]
    Stale,
    #[error("its writer was killed, so it may be cut short")]
    WriterKilled,
    #[error("there is no response yet")]
    WouldBlock,
    #[error("the handle is not open for that")]
    BadHandle,
    #[error("the control file was given no request that it knows")]
    BadRequest,
    #[error("the time is out of range")]
    BadTime,
    #[error("only plain files can do that")]
    Unsupported,
    #[error("the wait was interrupted")]
    Interrupted,
    #[error("nobody reads the waiter's output")]
    OutputClosed,
    #[error("the mailbox was unmounted")]
    Closed,
    #[error("a fault in handoff-fs; see the log")]
    Panicked,
}

impl Error {
    /// Whether the call that got this error should be retried later instead of failing.
    pub(super) fn should_retry(&self, lock_wait: LockWait) -> bool {
        matches!((self, lock_wait), (Self::MustWait(_), _) | (Self::Queue(queue::Error::Locked(_)), LockWait::Brief))
    }

    /// Whether a rule or a limit refused the call. False for a refused send, which has its own report in `failed/`.
    pub(super) fn is_refusal(&self) -> bool {
        match self {
            Self::Queue(error) => {
                matches!(error, queue::Error::Forbidden(_) | queue::Error::NoMatch(_) | queue::Error::Locked(_))
            }
            Self::DraftRefused(cause) => cause.is_refusal(),
            other => matches!(other, Self::NotAllowed(_) | Self::BeingWritten(_) | Self::ReadOnly | Self::Limit(_)),
        }
    }
}

/// When to retry a filesystem call that has to wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetryWhen {
    /// Retry after a short delay. This polls for things that send no notification, such as another process's lock.
    Soon,
    /// Retry when this mailbox changes, or after the timeout if there is one.
    MailboxChanges(Option<Duration>),
    /// Retry when any mailbox of the project changes, or after the timeout if there is one.
    SwarmChanges(Option<Duration>),
}

#[derive(Debug, thiserror::Error)]
pub enum NotAllowed {
    #[error("the name {} is handoff-fs's own; choose another", printable_path(.0))]
    ReservedName(PathBuf),
    #[error("{} has been sent, so it takes no more text; write a new draft", printable_path(.0))]
    AlreadySent(PathBuf),
    #[error("a mailbox holds only plain files and directories; copy the file instead of linking it")]
    SpecialFile,
    #[error("no task was ended: {0}")]
    CannotEnd(String),
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Limit {
    #[error("a write went past the size limit")]
    Size,
    #[error("directories are nested too deeply; a mailbox takes {MAX_DEPTH} levels")]
    Depth,
    #[error("too many drafts are open")]
    Drafts,
    #[error("too many files are open")]
    Files,
    #[error("too many readers are waiting")]
    Waiters,
    #[error("the open files of this mailbox hold too much")]
    Memory,
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Queue(error.into())
    }
}

impl From<queue::Forbidden> for Error {
    fn from(forbidden: queue::Forbidden) -> Self {
        Self::Queue(forbidden.into())
    }
}
