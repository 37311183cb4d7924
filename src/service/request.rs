//! The one request that a command makes of the service, and its response.
//!
//! Both cross into the daemon in the same form, through a mount's control file or the daemon's socket. A request is a
//! line of JSON followed by any draft's text. A response is a line of JSON.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::relaying::{RelayCall, RelayResponse};
use super::{Completed, Next, Outcomes, ReaderStatus, Sent, Urgent};
use crate::handoff::{MAX_STORED_BYTES, Priority, Remark, RoleName, State, WorkerName};
use crate::queue::{FailedAttempt, LockWait, Unsent};

/// The file in each mount that takes requests. It works even from a sandbox that allows only the worktree's files.
pub const CONTROL_FILE: &str = ".control";
pub const MAX_REQUEST_BYTES: usize = MAX_STORED_BYTES + (64 << 10);

/// Unknown fields are refused, so that a daemon of another build never carries out only part of a request.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    pub caller: Caller,
    pub call: Call,
    /// This time is stamped on whatever the call changes, so that a repeated call can find its own change.
    pub asked_at: Timestamp,
    /// An earlier try may have taken effect, though its response never came.
    pub is_repeat: bool,
    /// The caller has waited long enough for locks.
    pub is_last_try: bool,
    /// The caller's worktree, for the socket only. A control file speaks only for the roles of its own mailbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worktree: Option<OsString>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Caller {
    pub role: Option<RoleName>,
    pub worker: Option<WorkerName>,
    /// The caller's working directory.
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
    /// Like `Next`, but a mount holds the response back until there is work.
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
    /// Put the current work back in the queue. If `attempt` is `None`, no attempt is counted.
    PutBack {
        only: String,
        attempt: Option<FailedAttempt>,
    },
    Urgent,
    /// Get the states of the caller's own copies of these ids.
    States(Vec<String>),
    /// Get what the caller has to attend to. This counts as a heartbeat, and changes nothing else.
    ReaderStatus,
    /// Get the outcomes of the mail that the caller has sent, and change nothing.
    PeekOutcomes(MailFilter),
    /// Like `PeekOutcomes`, but the answers are then marked as shown.
    Outcomes(MailFilter),
    /// Like `Outcomes`, once no mail is open. A mount holds the response back until then.
    AwaitOutcomes {
        filter: MailFilter,
        is_for_stdout: bool,
    },
    Watch(Watch),
    Control(Control),
    Relay(RelayCall),
    /// Only the daemon's socket takes these calls.
    Daemon(DaemonCall),
}

/// A condition to wait for. Watching changes no mail, and the daemon holds the response back until the condition is met.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Watch {
    /// The caller has work in process, or could claim some.
    Work,
    /// One of the caller's handoffs with these ids has left `in_process/`: it was cancelled, or it has ended in another
    /// way. `Call::ReaderStatus` tells which. This watch counts as a heartbeat, and returns when the next one is due.
    Cancellation(Vec<String>),
    /// `AwaitOutcomes` may succeed now. This watch counts as a heartbeat in the same way.
    Outcomes(MailFilter),
}

/// Which of a sender's mail is meant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MailFilter {
    All,
    Last,
    /// A task's name or an id.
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
    /// A pause with a reason is reported to the person as a problem.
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
    /// Give some of the open mail to another role. The caller repeats this until no mail is left.
    Reassign {
        to: RoleName,
    },
    /// Archive each of these files that has not changed since `before`.
    Archive {
        paths: Vec<PathBuf>,
        before: Timestamp,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DaemonCall {
    Mount(MountSelection),
    Unmount(Vec<RoleName>),
    Repair,
    Status,
}

/// Which worktrees a `mount` command asks for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MountSelection {
    /// Every role's, including roles that are added later.
    All,
    /// Like `All`, but a failure to mount is only a warning.
    AllIfPossible,
    Roles(Vec<RoleName>),
    Nothing,
}

/// The daemon's response to every `DaemonCall`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DaemonStatus {
    /// For each mounted worktree, the daemon's descriptor of the directory beneath the mount.
    pub mounts: BTreeMap<PathBuf, i32>,
    /// The errors in spite of which the daemon keeps running.
    pub warnings: Vec<String>,
    pub wake_errors: BTreeMap<RoleName, String>,
    /// For each worktree, the failed sends that a full disk could not record.
    pub unsent: BTreeMap<PathBuf, Vec<Unsent>>,
    /// The daemon leaves delivery to SwarmForge's `handoffd`, even if the settings have changed since.
    pub leaves_delivery: bool,
    pub build_id: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Response {
    Sent(Sent),
    Next(Next),
    Completed(Completed),
    Urgent(Urgent),
    ReaderStatus(ReaderStatus),
    /// Each state comes with the reason, if it is a failure.
    States(Vec<(State, Option<String>)>),
    Outcomes(Outcomes),
    /// The condition of a `Watch` is met.
    Ready,
    /// What `Watch` or `AwaitOutcomes` waits for has not happened yet.
    Pending,
    /// The ids of the copies that are now in the state that a control asked for.
    Controlled(Vec<String>),
    Relay(RelayResponse),
    Daemon(DaemonStatus),
}

impl Request {
    pub fn new(caller: Caller, call: Call, asked_at: Timestamp) -> Self {
        Self { caller, call, asked_at, is_repeat: false, is_last_try: false, worktree: None }
    }

    /// The caller retries for locks itself. If the daemon waited for them, a suspended daemon would hang the caller.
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

/// Encodes `header` as a line of JSON, followed by `text` unchanged.
pub fn join(header: &impl Serialize, text: &[u8]) -> serde_json::Result<Vec<u8>> {
    Ok([&serde_json::to_vec(header)?, b"\n".as_slice(), text].concat())
}

/// The reverse of `join`.
pub fn split<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> serde_json::Result<(T, &'a [u8])> {
    let mut parts = bytes.splitn(2, |&byte| byte == b'\n');
    Ok((serde_json::from_slice(parts.next().unwrap_or_default())?, parts.next().unwrap_or_default()))
}
