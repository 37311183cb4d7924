//! What the service returns. Every path is absolute.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::handoff::{Handoff, Outcome, Report, WorkerName};
use crate::queue::PendingWork;

/// A handoff, and where it is stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    pub(crate) path: PathBuf,
    pub(crate) handoff: Handoff,
    /// The id of the mail that it answers.
    pub(crate) question: Option<String>,
}

impl Message {
    /// Its file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its id, which is the same in every recipient's copy.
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

/// What a reader is to do next.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Next {
    /// The reader's current work. It is given again until it is done.
    Work(Work),
    /// There is nothing to do.
    Idle(Idle),
    /// These are all in process for one reader. Somebody has to move all but one away.
    Ambiguous(Vec<PathBuf>),
}

/// A task, or a batch of them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Work {
    /// The batch's directory.
    pub(crate) batch: Option<PathBuf>,
    pub(crate) messages: Vec<Message>,
}

impl Work {
    /// One message for a task, and one or more for a batch.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }
}

/// What a reader with no work should know.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Idle {
    pub(crate) unsent: Vec<UnsentDraft>,
    pub(crate) is_paused: bool,
    pub(crate) barrier: Option<Barrier>,
}

/// Why SwarmForge's task board keeps a reader from claiming.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Barrier {
    /// These sends of the reader have yet to be approved or delivered.
    Approval(Vec<PathBuf>),
    /// Only SwarmForge's helper script may claim the next mail.
    Helper,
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
    /// The sender's copy.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The handoff's id. Only a file that was passed on unread to SwarmForge's daemon can lack one.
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
    /// Where its text is kept, in `failed/`.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A sentence for each thing that is wrong.
    pub fn problems(&self) -> &[String] {
        &self.report.problems
    }
}

/// Work that its reader has ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Completed {
    pub(crate) files: Vec<PathBuf>,
    pub(crate) batch: Option<PathBuf>,
    /// Whether more mail waits, if that could be found out.
    pub(crate) has_more: Option<bool>,
}

impl Completed {
    /// The files, in `inbox/completed/` or in `failed/`.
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
    /// The files with the output of `run`, if the mail was asked for by name.
    pub(crate) outputs: Vec<PathBuf>,
    pub(crate) unsent: Vec<UnsentDraft>,
}

impl Outcomes {
    /// One for each handoff and recipient, the oldest first.
    pub fn all(&self) -> &[Outcome] {
        &self.outcomes
    }

    /// The answers, if the mail was asked for by name.
    pub fn replies(&self) -> &[Message] {
        &self.replies
    }

    pub(crate) fn has_failure(&self) -> bool {
        self.outcomes.iter().any(|outcome| outcome.state.is_failure())
    }

    /// How many of the outcomes are waiting or being worked on.
    pub fn open(&self) -> usize {
        self.outcomes.iter().filter(|outcome| outcome.state.is_open()).count()
    }
}

/// All that a hook, or `run`, needs to know of a reader.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReaderStatus {
    pub pending: PendingWork,
    pub work: Option<Work>,
    /// The urgent mail and the cancellations that no wait has shown yet.
    pub urgent: Urgent,
    /// The files of its cancelled work, shown or not.
    pub cancelled: Vec<PathBuf>,
}

/// What a busy reader should see at once.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Urgent {
    pub cancelled: Vec<Cancellation>,
    pub messages: Vec<Message>,
}

impl Urgent {
    pub fn is_empty(&self) -> bool {
        self.cancelled.is_empty() && self.messages.is_empty()
    }
}

/// Work that was cancelled while its reader had it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cancellation {
    pub path: PathBuf,
    pub subject: String,
    pub reason: String,
    pub worker: Option<WorkerName>,
}
