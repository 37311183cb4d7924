//! The errors that queue operations return.

use std::io;
use std::path::PathBuf;

use super::CopyId;
use crate::handoff::{Report, RoleName, SWARMFORGE_DELIVERS};
use crate::sys::files::LOCK_FINDER;
use crate::sys::text::{printable, printable_path, quoted};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error from the queue. Its paths are relative to the mailbox, except the path of a mailbox itself.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Disk(#[from] io::Error),
    /// The send may or may not be delivered: the disk failed while accepting it, and again while undoing that.
    #[error(
        "the send could be neither committed nor taken back ({0}), so it may yet arrive; look in sent/ before you repeat it"
    )]
    InDoubt(io::Error),
    /// Another process holds the mailbox's lock. A later retry may work.
    #[error("another process keeps {} locked; find it with `{LOCK_FINDER}`, and resume or end it", printable_path(.0))]
    Locked(PathBuf),
    #[error(transparent)]
    Forbidden(#[from] Forbidden),
    #[error(transparent)]
    Refused(#[from] RefusedSend),
    #[error("{} was sent, moved or rewritten by someone else meanwhile", printable_path(.0))]
    Vanished(PathBuf),
    #[error(transparent)]
    NoMatch(#[from] NoMatch),
}

impl Error {
    /// Whether the error means that a file was not found, or was moved or changed by another process.
    pub fn is_not_found(&self) -> bool {
        match self {
            Self::Disk(error) => error.kind() == io::ErrorKind::NotFound,
            other => matches!(other, Self::Vanished(_)),
        }
    }
}

/// A send that reached nobody. Its text is at `path`, in `failed/`.
#[derive(Debug, thiserror::Error)]
#[error("{}: {}", printable_path(path), report.summary())]
pub struct RefusedSend {
    pub path: PathBuf,
    pub report: Report,
    pub cause: RefusalCause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalCause {
    Invalid,
    TooLarge,
    /// The send is valid, but none of the recipients that still need a copy could be given one.
    Unreachable,
}

/// A change that the rules for mail do not allow. Nothing has been changed.
#[derive(Debug, thiserror::Error)]
pub enum Forbidden {
    #[error("{} is one of the mailbox's own directories, and stays where it is", printable_path(.0))]
    StandardDir(PathBuf),
    #[error("{} is mail, which cannot be changed or deleted; to be rid of it, move it to failed/", printable_path(.0))]
    ProtectedMail(PathBuf),
    #[error("only a send or a move can put mail at {}; write a draft into outbox/", printable_path(.0))]
    ReservedForMail(PathBuf),
    #[error(
        "{} cannot become {}; mail keeps its name, and goes from inbox/new/ to inbox/in_process/, \
         and from there to inbox/completed/, failed/ or back",
        printable_path(from),
        printable_path(to)
    )]
    NoSuchMove { from: PathBuf, to: PathBuf },
    #[error("{} is there already, and other mail never replaces it", printable_path(.0))]
    NameTaken(PathBuf),
    #[error("{} is no handoff for a role of this worktree; to send it, move it into outbox/", printable_path(.0))]
    NotReceived(PathBuf),
    #[error("{} was received, not sent; to take it back, move it into inbox/new/", printable_path(.0))]
    NotASend(PathBuf),
    #[error("the priority of {} is part of its name, so editing the header would not reorder it; use `handoff-fs move`", printable_path(.0))]
    PriorityEdit(PathBuf),
    #[error(
        "{0} has this mail and would keep it, so it would be done twice; use `handoff-fs move`, or send a new handoff"
    )]
    HeldElsewhere(RoleName),
    #[error("{} is done, and mv does not undo that; to have it done again, run `handoff-fs retry` with its name", printable_path(.0))]
    AlreadyDone(PathBuf),
    #[error("{0} is paused, so nothing is claimed; `handoff-fs resume` ends that")]
    Paused(RoleName),
    #[error("{} is not waiting for {}, so it cannot be moved; `handoff-fs retry` makes it wait again", printable(&.0.id), .0.role)]
    NotWaiting(CopyId),
    #[error("{} has had its own copy of {}; `handoff-fs retry` has one done again", .0.role, printable(&.0.id))]
    AlreadyHeld(CopyId),
    #[error("{} has left for the machine of {}; run this there", printable(&.0.id), .0.role)]
    HasLeft(CopyId),
    #[error("{} has led to mail that is open on the machine of {}; run this there", printable(&.0.id), .0.role)]
    GoesOnElsewhere(CopyId),
    #[error("there is nothing to wait for: this task has sent nothing that is open or new; send first, or end it")]
    NothingToWaitFor,
    #[error("{0}")]
    OverLimit(String),
    #[error("{} came from another machine, so it can go only to a role of this one", printable(.0))]
    RelayedTwice(String),
    #[error("{} depends on mail of this machine, so it can go only to a role of this one", printable(.0))]
    WaitsHere(String),
    #[error("{} is no git_handoff, and land takes nothing else", printable(.0))]
    NoCommit(String),
    #[error("the daemon's settings do not have {0} where the relay's do; run `handoff-fs mount`")]
    NotRelayed(RoleName),
    #[error("{SWARMFORGE_DELIVERS}")]
    LeftToSwarmForge,
    #[error("this mail is about a card of SwarmForge's task board; run {0}")]
    NeedsHelper(&'static str),
    #[error("{} is too large to be a handoff", printable_path(.0))]
    TooLarge(PathBuf),
}

/// The error for a task name or id that matches no handoff, or several.
#[derive(Debug, thiserror::Error)]
pub enum NoMatch {
    #[error("no handoff has the {what} {}; {}", quoted(wanted), did_you_mean(near))]
    Unknown { what: &'static str, wanted: String, near: Vec<String> },
    #[error("{} matches {count} handoffs; {}", quoted(wanted), did_you_mean(latest))]
    Ambiguous { wanted: String, count: usize, latest: Vec<String> },
    #[error("nothing has been sent from here yet")]
    NothingSent,
}

fn did_you_mean(names: &[String]) -> String {
    match names.iter().map(|name| format!("{name:?}")).collect::<Vec<_>>() {
        names if names.is_empty() => "`handoff-fs trace` alone lists recent ones".to_owned(),
        names => format!("did you mean {}?", names.join(" or ")),
    }
}
