//! The state of a handoff at one of its recipients.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// How far one recipient has got with a handoff.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// Nobody has claimed the handoff.
    Waiting,
    /// The handoff is in process.
    Working,
    /// The recipient has sent an answer.
    Answered,
    /// The recipient has completed the handoff.
    Done,
    /// The handoff was given up or cancelled, or has used its last attempt.
    Failed,
    /// The handoff could not be put in the recipient's inbox.
    Undelivered,
    /// The recipient's copy has been deleted.
    Unknown,
    /// The handoff waits for the mail that its `after` names.
    Blocked,
    /// The recipient has set the handoff aside until the mail that it has sent for it has ended.
    Deferred,
}

impl State {
    /// Returns whether the handoff is unfinished: waiting, blocked, deferred or in process.
    pub fn is_open(self) -> bool {
        matches!(self, Self::Waiting | Self::Working | Self::Blocked | Self::Deferred)
    }

    pub(crate) fn is_failure(self) -> bool {
        matches!(self, Self::Failed | Self::Undelivered)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Print through serde, so that the text matches the state's name in JSON.
        self.serialize(f)
    }
}

/// What has become of one handoff at one recipient.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    pub(crate) id: String,
    pub(crate) recipient: String,
    pub(crate) state: State,
    pub(crate) detail: Option<String>,
    pub(crate) task: Option<String>,
    pub(crate) created_at: Option<Timestamp>,
    pub(crate) failed_at: Option<Timestamp>,
    pub(crate) is_cancelled: bool,
}

impl Outcome {
    /// The handoff's id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The role that has the handoff now. After a move, this is not the role that the sender named.
    pub fn recipient(&self) -> &str {
        &self.recipient
    }

    /// How far the recipient has got.
    pub fn state(&self) -> State {
        self.state
    }

    /// The reason for a failure, or the result of work that is done.
    pub fn detail(&self) -> Option<&str> {
        self.detail.as_deref()
    }
}
