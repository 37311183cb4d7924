//! Working out the state of a recipient's copy. Outcomes, the relay and `trace` all use [`CopyState::of`] for this.

use std::io;
use std::path::Path;

use serde::Serialize;

use crate::handoff::{Handoff, RoleName, State, header};
use crate::queue::mailbox::failed::{self, FailedWork};
use crate::queue::mailbox::{CopyId, HeldCopy, Mailbox, Swarm};
use crate::store::{Folder, layout};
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
    pub fn of(mailbox: &Mailbox, folder: Folder, path: &Path) -> io::Result<(Self, Option<FailedWork>)> {
        let state = match folder {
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
        matches!(self, Self::AwaitingApproval | Self::Waiting | Self::Working)
    }

    /// Converts this internal state to the coarser `State` that the public API shows.
    pub(super) fn public(self) -> State {
        match self {
            Self::AwaitingApproval | Self::Waiting | Self::Moved => State::Waiting,
            Self::Working => State::Working,
            Self::Done => State::Done,
            Self::Failed => State::Failed,
            Self::NotHeld => State::Unknown,
        }
    }
}

/// The current location and state of a copy, which may have been moved from role to role.
pub(in crate::queue) struct Located {
    pub copy: CopyId,
    pub held: Option<HeldCopy>,
    pub state: CopyState,
    pub failure: Option<FailedWork>,
}

/// Finds where `copy` is now, following its moves between roles without a lock. `held` is its first role's file.
pub(in crate::queue) fn locate(swarm: &Swarm, mut copy: CopyId, mut held: Option<HeldCopy>) -> io::Result<Located> {
    let mut moves = 0;
    let mut is_in_transit = false;
    while let Some(HeldCopy { path, headers, .. }) = held.take_if(|held| held.folder == Folder::Moved) {
        // Stop at a record older than the move just followed: the mail is returning to this role and has not arrived.
        let Some(headers) = headers.filter(|headers| headers.move_count() > moves) else { break };
        let Some((mailbox, role)) = swarm.mailbox_of(&copy.role).zip(moved_to(&headers)) else { break };
        moves = headers.move_count();
        is_in_transit = is_move_unfinished(mailbox, &path)?;
        copy.role = role;
        if let Some(next) = swarm.mailbox_of(&copy.role) {
            held = next.query_index(|index| index.copy(&copy))?;
        }
    }
    let (state, failure) = match held.as_ref().zip(swarm.mailbox_of(&copy.role)) {
        Some((held, mailbox)) => CopyState::of(mailbox, held.folder, &held.path)?,
        None if is_in_transit => (CopyState::Waiting, None),
        None => (CopyState::NotHeld, None),
    };
    Ok(Located { copy, held, state, failure })
}

/// Whether the mail at `path` in `inbox/moved/` may not have reached its new role yet.
pub(in crate::queue) fn is_move_unfinished(home: &Mailbox, path: &Path) -> io::Result<bool> {
    home.store.exists(&layout::moving_path(layout::file_name(path)))
}

pub(in crate::queue) fn moved_to(moved: &Handoff) -> Option<RoleName> {
    moved.get(header::MOVED_TO)?.parse().ok()
}
