//! One call on the service, in a form that can cross into the daemon through a mount's control file.
//!
//! The caller writes a line of JSON and then any draft's text. It reads one line of JSON from the same handle.

use std::ffi::OsString;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::relaying::{RelayCall, RelayResponse};
use super::{Completed, Next, Outcomes, ReaderStatus, Sent, Urgent};
use crate::handoff::outcome::State;
use crate::handoff::{Priority, Remark, RoleName, WorkerName};
use crate::project::Settings;
use crate::queue::LockWait;
use crate::queue::work::put_back::FailedAttempt;
use crate::swarmforge::Policy;

/// Where commands reach the daemon, even from a sandbox that allows only the worktree's files.
pub const CONTROL_FILE: &str = ".control";

/// A daemon refuses what it does not know, rather than do part of it. So a field that is added later must
/// have a default, and be left out when it has that value.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    pub caller: Caller,
    pub call: Call,
    /// It is stamped on whatever the call changes, so that a repeat can find that again.
    pub asked_at: Timestamp,
    /// An earlier try may have taken effect, though its answer never came.
    pub is_repeat: bool,
    /// The caller has waited long enough for locks.
    pub is_last_try: bool,
    /// The caller's worktree, if it asks through the mount of another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worktree: Option<OsString>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Caller {
    pub role: Option<RoleName>,
    pub worker: Option<WorkerName>,
    /// The directory that it works in.
    pub dir: Option<OsString>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Call {
    Send {
        name: OsString,
        #[serde(skip)]
        text: Vec<u8>,
    },
    /// Send the file that has this path in the caller's mailbox.
    SendFile {
        path: OsString,
    },
    Next,
    /// As `Next`, but a mount holds the answer back until there is work.
    Wait {
        is_for_stdout: bool,
    },
    Done {
        only: Option<String>,
        result: Option<Remark>,
    },
    Fail {
        only: Option<String>,
        reason: Remark,
    },
    /// Give the current work back. With no attempt, none is counted.
    PutBack {
        only: String,
        attempt: Option<FailedAttempt>,
    },
    Urgent,
    /// How the copies of these ids stand that the caller has received.
    States(Vec<String>),
    /// What the caller has to attend to. It is a sign of life, and changes nothing else.
    ReaderStatus,
    /// How the caller's mail stands. This changes nothing.
    PeekOutcomes(MailFilter),
    /// The same, but the answers count as shown.
    Outcomes(MailFilter),
    /// The same, once nothing is open. A mount holds the answer back until then.
    AwaitOutcomes {
        filter: MailFilter,
        is_for_stdout: bool,
    },
    Control(Control),
    Relay(RelayCall),
}

/// Which of a sender's mail is meant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MailFilter {
    All,
    Last,
    /// A TASK or an ID.
    Named(String),
    Ids(Vec<String>),
}

impl MailFilter {
    pub fn of(name: Option<&str>) -> Self {
        match name {
            None => Self::All,
            Some("last") => Self::Last,
            Some(name) => Self::Named(name.to_owned()),
        }
    }
}

/// What a person does to the mail of the caller's role.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Control {
    /// A pause with a reason needs the person's attention.
    Pause {
        reason: Option<Remark>,
    },
    Resume,
    Cancel {
        ids: Vec<String>,
        reason: Option<Remark>,
    },
    Retry {
        ids: Vec<String>,
    },
    Reorder {
        id: String,
        priority: Priority,
    },
    Redirect {
        id: String,
        to: RoleName,
        priority: Option<Priority>,
    },
    /// Give some of the open mail to another role.
    Reassign {
        to: RoleName,
    },
    /// Archive those of these files to which nothing has happened since `before`.
    Archive {
        paths: Vec<PathBuf>,
        before: Timestamp,
    },
}

impl Call {
    /// Whether carrying it out takes a look into mailboxes other than the caller's.
    pub(super) fn needs_other_mailboxes(&self, settings: &Settings) -> bool {
        match self {
            Self::Send { .. } | Self::SendFile { .. } => {
                settings.tasks.max_hops.is_some() || Policy::of(settings).has_board
            }
            Self::PeekOutcomes(_) | Self::Outcomes(_) | Self::AwaitOutcomes { .. } => true,
            Self::Next | Self::Wait { .. } | Self::ReaderStatus => Policy::of(settings).has_board,
            Self::Control(control) => matches!(control, Control::Redirect { .. } | Control::Reassign { .. }),
            // Few of these do, but the daemon remembers where mail is, and a command would have to search.
            Self::Relay(_) => true,
            _ => false,
        }
    }

    /// Whether it does no harm to tell the caller that it failed, though it may have taken effect.
    pub(super) fn is_harmless(&self) -> bool {
        use Call::{AwaitOutcomes, Next, Outcomes, PeekOutcomes, ReaderStatus, States, Urgent, Wait};
        matches!(
            self,
            Next | Wait { .. }
                | Urgent
                | ReaderStatus
                | States(_)
                | PeekOutcomes(_)
                | Outcomes(_)
                | AwaitOutcomes { .. }
        )
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Response {
    Sent(Sent),
    Next(Next),
    Completed(Completed),
    Urgent(Urgent),
    ReaderStatus(ReaderStatus),
    /// Each with the reason for a failure.
    States(Vec<(State, Option<String>)>),
    Outcomes(Outcomes),
    /// To `AwaitOutcomes`, where there is no mount to do the waiting.
    StillOpen,
    /// The ids of the copies that are now as a control asked.
    Controlled(Vec<String>),
    Relay(RelayResponse),
}

impl Request {
    pub fn new(caller: Caller, call: Call, asked_at: Timestamp) -> Self {
        Self { caller, call, asked_at, is_repeat: false, is_last_try: false, worktree: None }
    }

    /// The caller does the waiting for locks. If the daemon did, suspending it then would hang the caller.
    pub fn lock_wait(&self) -> LockWait {
        if self.is_last_try { LockWait::LastTry } else { LockWait::Brief }
    }

    pub fn encode(&self) -> serde_json::Result<Vec<u8>> {
        match &self.call {
            Call::Send { text, .. } | Call::Relay(RelayCall::Receive { text, .. }) => join(self, text),
            _ => join(self, &[]),
        }
    }

    pub fn decode(bytes: &[u8]) -> serde_json::Result<Self> {
        let (mut request, rest): (Self, &[u8]) = split(bytes)?;
        if let Call::Send { text, .. } | Call::Relay(RelayCall::Receive { text, .. }) = &mut request.call {
            *text = rest.to_vec();
        }
        Ok(request)
    }
}

/// A line of JSON, and then `text` as it is.
pub fn join(head: &impl Serialize, text: &[u8]) -> serde_json::Result<Vec<u8>> {
    Ok([&serde_json::to_vec(head)?, b"\n".as_slice(), text].concat())
}

pub fn split<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> serde_json::Result<(T, &'a [u8])> {
    let mut parts = bytes.splitn(2, |&byte| byte == b'\n');
    Ok((serde_json::from_slice(parts.next().unwrap_or_default())?, parts.next().unwrap_or_default()))
}
