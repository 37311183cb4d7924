//! The values that service calls return. Every path in them is absolute.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::handoff::{Handoff, Outcome, Report};
use crate::queue::PendingWork;
use crate::queue::follow::urgent::CancelledWork;

/// A handoff, and where it is stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    pub(crate) path: PathBuf,
    pub(crate) handoff: Handoff,
    /// The id of the mail that this message answers, if any.
    pub(crate) question: Option<String>,
}

impl Message {
    /// The path of the message's file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The message's id, which is the same in every recipient's copy.
    pub fn id(&self) -> &str {
        self.handoff.id()
    }

    /// The value of a header, such as `from`, `type` or `task`.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.handoff.get(name)
    }

    /// The text after the headers.
    pub fn body(&self) -> &str {
        self.handoff.body()
    }
}

/// The result of asking for the next task.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Next {
    /// The reader's current task or batch. Every call returns the same work until the reader ends it.
    Work(Work),
    /// There is nothing to do.
    Idle(Idle),
    /// The paths of several tasks that are in process for one reader. All but one must be moved away.
    Ambiguous(Vec<PathBuf>),
}

/// One task, or a batch of tasks.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Work {
    /// The batch's directory, or `None` for a single task.
    pub(crate) batch: Option<PathBuf>,
    pub(crate) messages: Vec<Message>,
}

impl Work {
    /// One message for a task, and one or more for a batch.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }
}

/// The details given to a reader that has no work: unsent drafts, a pause, or a barrier.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Idle {
    pub(crate) unsent: Vec<UnsentDraft>,
    pub(crate) is_paused: bool,
    pub(crate) barrier: Option<Barrier>,
}

/// What keeps a reader from claiming, although mail may be waiting.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Barrier {
    /// The paths of the reader's sends that must first be approved or delivered.
    Approval(Vec<PathBuf>),
    /// Only SwarmForge's helper script may claim the next mail.
    Helper,
    /// The reader is a command of `run`, which gets only one task.
    Attempt,
}

impl Idle {
    /// The drafts of this mailbox that are unfinished or have failed, each with the reason.
    pub fn unsent(&self) -> impl Iterator<Item = (&Path, &str)> {
        self.unsent.iter().map(|draft| (draft.path.as_path(), draft.reason.as_str()))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UnsentDraft {
    pub path: PathBuf,
    pub reason: String,
}

/// A send that has taken effect, and must not be repeated.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sent {
    pub(crate) path: PathBuf,
    pub(crate) id: Option<String>,
    pub(crate) commit: Option<String>,
    pub(crate) lacking: Option<Report>,
}

impl Sent {
    /// The path of the sender's copy of the handoff.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The handoff's id. It is `None` only if the file was handed to SwarmForge's daemon without being parsed.
    pub fn id(&self) -> Option<&str> {
        self.id.as_deref()
    }

    /// A sentence for each recipient that could not be reached. The others have the mail.
    pub fn problems(&self) -> &[String] {
        self.lacking.as_ref().map_or(&[], |report| &report.problems)
    }
}

/// A send that no recipient has received.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Refusal {
    pub(crate) path: PathBuf,
    pub(crate) report: Report,
}

impl Refusal {
    /// Where the text is kept: in `outbox/tmp/` if it is invalid, and in `failed/` if nobody could be reached.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The reasons for the refusal, one sentence each.
    pub fn problems(&self) -> &[String] {
        &self.report.problems
    }
}

/// A task or batch that its reader has just completed, given up or deferred.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Completed {
    pub(crate) files: Vec<PathBuf>,
    pub(crate) batch: Option<PathBuf>,
    /// Whether more mail waits, if that could be found out.
    pub(crate) has_more: Option<bool>,
}

impl Completed {
    /// The new paths of the finished handoffs, in `inbox/completed/`, `failed/` or `inbox/blocked/`.
    pub fn paths(&self) -> &[PathBuf] {
        &self.files
    }
}

/// What has become of a sender's mail.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcomes {
    pub(crate) outcomes: Vec<Outcome>,
    pub(crate) replies: Vec<Message>,
    /// The urgent mail or the cancellation that ended a wait early.
    pub(crate) urgent: Urgent,
    /// The log files of `handoff-fs run` for this mail. Empty unless specific mail was selected.
    pub(crate) outputs: Vec<PathBuf>,
    pub(crate) unsent: Vec<UnsentDraft>,
}

impl Outcomes {
    /// The outcomes, one for each handoff and recipient, oldest first.
    pub fn all(&self) -> &[Outcome] {
        &self.outcomes
    }

    /// The answers to the mail. Empty unless specific mail was selected.
    pub fn replies(&self) -> &[Message] {
        &self.replies
    }

    pub(crate) fn has_failure(&self) -> bool {
        self.outcomes.iter().any(|outcome| outcome.state.is_failure())
    }

    /// Counts the outcomes whose mail has not ended.
    pub fn open(&self) -> usize {
        self.outcomes.iter().filter(|outcome| outcome.state.is_open()).count()
    }
}

/// A reader's pending work, urgent mail and cancellations, as the hooks and `handoff-fs run` need them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReaderStatus {
    pub pending: PendingWork,
    pub work: Option<Work>,
    /// The urgent mail and cancellations that the reader has not been shown yet, if they were asked for.
    pub urgent: Urgent,
    /// The paths of all the reader's cancelled work, including work that it has already been told about.
    pub cancelled: Vec<PathBuf>,
}

/// The cancellations, answers and urgent mail that a reader should see even while it is busy.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Urgent {
    pub cancelled: Vec<CancelledWork>,
    pub messages: Vec<Message>,
}

impl Urgent {
    pub fn is_empty(&self) -> bool {
        self.cancelled.is_empty() && self.messages.is_empty()
    }
}
