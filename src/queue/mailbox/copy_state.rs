//! The state of a recipient's copy. Outcomes, lines, the relay and `trace` all use [`CopyState::of`] for this.

use std::io;
use std::path::Path;

use serde::Serialize;

use super::Mailbox;
use super::failed::{self, FailedWork};
use crate::handoff::{Handoff, State};
use crate::store::Folder;
use crate::swarmforge::board;

/// The state of one recipient's copy of a handoff. `trace --json` prints the serialized names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CopyState {
    /// SwarmForge's daemon is holding the send until a person approves it.
    AwaitingApproval,
    /// The recipient has no copy: it was never delivered, or has been deleted.
    #[default]
    #[serde(rename = "undelivered")]
    NotHeld,
    Blocked,
    Deferred,
    #[serde(rename = "new")]
    Waiting,
    #[serde(rename = "in_process")]
    Working,
    #[serde(rename = "completed")]
    Done,
    #[serde(rename = "given_up")]
    Failed,
    /// The mail was redirected to another role, which has its own copy.
    Moved,
}

impl CopyState {
    /// Returns the state of the copy at `path`, with its report if it failed. For archived mail, pass its old `folder`.
    /// A file in `failed/` comes without a report if it is a failed send, or has just been retried.
    pub fn of(
        mailbox: &Mailbox,
        folder: Folder,
        path: &Path,
        headers: Option<&Handoff>,
    ) -> io::Result<(Self, Option<FailedWork>)> {
        let state = match folder {
            Folder::Blocked if headers.is_some_and(Handoff::is_deferred) => Self::Deferred,
            Folder::Blocked => Self::Blocked,
            Folder::New => Self::Waiting,
            Folder::InProcess => Self::Working,
            Folder::Completed => Self::Done,
            Folder::Moved => Self::Moved,
            Folder::Failed => return Ok((Self::Failed, failed::read_failed_work(&mailbox.store, path)?)),
            _ if path.starts_with(board::PENDING_APPROVAL) => Self::AwaitingApproval,
            Folder::Outbox | Folder::Sent | Folder::Archive => Self::NotHeld,
        };
        Ok((state, None))
    }

    pub fn is_open(self) -> bool {
        matches!(self, Self::AwaitingApproval | Self::Blocked | Self::Deferred | Self::Waiting | Self::Working)
    }

    /// Converts this internal state to the coarser `State` that the public API shows.
    pub(in crate::queue) fn public(self) -> State {
        match self {
            Self::AwaitingApproval | Self::Waiting | Self::Moved => State::Waiting,
            Self::Blocked => State::Blocked,
            Self::Deferred => State::Deferred,
            Self::Working => State::Working,
            Self::Done => State::Done,
            Self::Failed => State::Failed,
            Self::NotHeld => State::Unknown,
        }
    }
}
