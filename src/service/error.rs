//! The error type of every service call.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Refusal;
use crate::handoff::RoleName;
use crate::queue::{self, Forbidden, Mailbox, RefusalCause};
use crate::sys::text::{printable_path, quoted};

/// Why a call failed. A failed call has changed no mail, except after [`Error::AnswerLost`] or an
/// [`Error::Disk`] whose message says otherwise.
#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message says what its fields are")]
pub enum Error {
    /// The project, its roles or its settings cannot be used.
    #[error(transparent)]
    #[serde(skip)]
    Project(Box<dyn std::error::Error + Send + Sync>),
    /// The directory is in no role's worktree.
    #[error("this worktree belongs to no role; set SWARMFORGE_ROLE")]
    #[non_exhaustive]
    NoRole { dir: PathBuf },
    /// Several roles share the worktree, and the caller did not say which it is.
    #[error("this worktree is shared by {}", roles.join(", "))]
    #[non_exhaustive]
    RoleRequired { roles: Vec<String> },
    /// The draft failed validation.
    #[error("{}: {}", printable_path(&.0.path), .0.report.summary())]
    Invalid(Refusal),
    /// The draft is valid, but none of its recipients could be reached.
    #[error("{}: {}", printable_path(&.0.path), .0.report.summary())]
    Unreachable(Refusal),
    /// The reader has no task in process to complete or fail.
    #[error("nothing is in process")]
    #[non_exhaustive]
    NothingInProcess { takes_batches: bool },
    /// The id that the caller gave is not that of its current task or batch.
    #[error("{} is not the id of work in process", quoted(named))]
    #[non_exhaustive]
    NotCurrent { named: String, current: PathBuf, takes_batches: bool },
    /// The reader has several tasks in process.
    #[error("several are in process; move all but one to inbox/new/ or inbox/completed/")]
    #[non_exhaustive]
    Ambiguous { paths: Vec<PathBuf> },
    /// The mail rules forbid this call, for the given reason.
    #[error("{reason}")]
    #[non_exhaustive]
    NotAllowed { reason: String },
    /// The caller was started by `handoff-fs run`, for an attempt that has ended.
    #[error("the attempt that this command belongs to is over, so nothing was done; exit now")]
    AttemptOver,
    /// The caller was started by `handoff-fs run`, and is confined.
    #[error("a confined agent acts only as its own role, and can change only the mail in its own lines; ask `human`")]
    Confined,
    /// The mail is about a card of SwarmForge's task board, so only its helper script may do this.
    #[error("this mail is about a card of SwarmForge's task board; run {script}")]
    #[non_exhaustive]
    NeedsHelper { script: String },
    /// The given id or task name matches no handoff, or is ambiguous.
    #[error("{reason}")]
    #[non_exhaustive]
    NoMatch { reason: String },
    /// Another process has held a mailbox's lock for ten seconds.
    #[error("{}", queue::Error::Locked(mailbox.clone()))]
    #[non_exhaustive]
    Locked { mailbox: PathBuf },
    /// The file that was to be sent cannot be read.
    #[error("cannot read {}: {cause}", printable_path(file))]
    #[non_exhaustive]
    Unreadable { file: PathBuf, cause: String },
    /// The disk has failed or is full.
    #[error("{}: {cause}", printable_path(mailbox))]
    #[non_exhaustive]
    Disk { mailbox: PathBuf, cause: String },
    /// The daemon is suspended or stuck, and did not take the call.
    #[error(
        "the mount at {} does not answer ({cause}), so nothing was done; run `handoff-fs status`",
        printable_path(mailbox)
    )]
    #[non_exhaustive]
    NoAnswer { mailbox: PathBuf, cause: String },
    /// The daemon ended during the call, and the mailbox does not tell whether the call took effect.
    #[error("the daemon ended before it answered; look in {} to see what was done", printable_path(mailbox))]
    #[non_exhaustive]
    AnswerLost { mailbox: PathBuf },
    /// The running daemon is another build of handoff-fs, and does not know this call.
    #[error("the running daemon is another build than this command; run `handoff-fs mount`, which replaces it")]
    OlderDaemon,
    /// A blocking call gave up, because the reader of the command's standard output has gone.
    #[error("nobody reads this command's output any more, so nothing was claimed")]
    Unheard,
}

impl Error {
    pub(crate) fn project(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Project(cause.into())
    }

    pub(crate) fn not_allowed(reason: impl Display) -> Self {
        Self::NotAllowed { reason: reason.to_string() }
    }

    /// The refusal for a command that `run` has started for the role `own`.
    pub(crate) fn other_role(own: &RoleName) -> Self {
        Self::not_allowed(format!("`run` has started this command for {own}, so it cannot act as another role"))
    }

    pub(crate) fn disk(mailbox: &Mailbox, cause: impl Display) -> Self {
        Self::Disk { mailbox: mailbox.path(), cause: cause.to_string() }
    }

    pub(crate) fn unreadable(file: &Path, cause: impl Display) -> Self {
        Self::Unreadable { file: file.to_string_lossy().into_owned().into(), cause: cause.to_string() }
    }

    /// Converts an error of the queue layer into the public error for a caller of `mailbox`.
    pub(crate) fn from_queue(mailbox: &Mailbox, error: queue::Error) -> Self {
        match error {
            queue::Error::Disk(cause) => Self::disk(mailbox, cause),
            queue::Error::InDoubt(_) => Self::disk(mailbox, error),
            queue::Error::Locked(mailbox) => Self::Locked { mailbox },
            queue::Error::Forbidden(Forbidden::NeedsHelper(script)) => Self::NeedsHelper { script: script.to_owned() },
            queue::Error::Forbidden(_) | queue::Error::Vanished(_) => Self::not_allowed(error),
            queue::Error::NoMatch(_) => Self::NoMatch { reason: error.to_string() },
            queue::Error::Refused(queue::RefusedSend { path, report, cause }) => {
                let refusal = Refusal { path: mailbox.absolute_path(&path), report };
                match cause {
                    RefusalCause::Invalid | RefusalCause::TooLarge => Self::Invalid(refusal),
                    RefusalCause::Unreachable => Self::Unreachable(refusal),
                }
            }
        }
    }
}
