//! The request and response types of the service, and their wire format.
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
use crate::handoff::{
    AttemptUsage, Handoff, MAX_STORED_BYTES, Outcome, Priority, Progress, Remark, RoleName, State, WorkerName,
};
use crate::project::run_record::AttemptId;
use crate::queue::work::cancel_lines::CancelledCopy;
use crate::queue::{FailedAttempt, LockWait, Unsent};

/// The file in each mount that takes requests. It works even from a sandbox that allows only the worktree's files.
pub const CONTROL_FILE: &str = ".control";
pub const MAX_REQUEST_BYTES: usize = MAX_STORED_BYTES + (64 << 10);

/// One call to the service. Unknown fields are refused, so that a daemon of another build never does only part of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    pub caller: Caller,
    pub call: Call,
    /// When the call was first made. Changed mail is stamped with this time, so that a retry can find its own change.
    pub asked_at: Timestamp,
    /// Whether this is a retry of a request that may have taken effect, though its response was lost.
    pub is_repeat: bool,
    /// Whether the caller's lock timeout has passed, so that it will not retry if a mailbox is locked.
    pub is_last_try: bool,
    /// The caller's worktree. Only socket requests set it: a mount's control file already implies its mailbox.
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
    /// The attempt of `run` that the caller belongs to.
    pub attempt: Option<AttemptId>,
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
    /// Claim work as `Next` does. Through a mount, the response is delayed until there is work.
    Wait {
        is_for_stdout: bool,
    },
    Done {
        only: Option<String>,
        result: Option<Remark>,
        /// Names a few of the files that have uncommitted changes.
        uncommitted: Option<String>,
    },
    Fail {
        only: Option<String>,
        reason: Remark,
    },
    Defer {
        only: Option<String>,
        notes: Option<Remark>,
    },
    /// Let the blocked and deferred mail go on whose wait is over. The caller repeats this while it is `Pending`.
    Advance {
        /// Also see the changes whose events have yet to reach the daemon. That takes time on a large store.
        lists_folders: bool,
    },
    /// Cancel some of what is open in the lines of these ids. The caller repeats this until nothing changes.
    CancelLines {
        ids: Vec<String>,
        reason: Option<Remark>,
        /// Whether to refuse lines that are not the caller's own. A confined agent has to set this.
        only_own: bool,
    },
    /// Get the outcomes of what other roles have sent in the caller's lines, or of those with this task or id.
    OthersInLines(Option<String>),
    /// Put the current work back in the queue. If `attempt` is `None`, no attempt is counted.
    PutBack {
        only: String,
        attempt: Option<FailedAttempt>,
    },
    /// Fail one handoff in process that `run` cannot start, even if it is part of a batch.
    Reject {
        id: String,
        reason: Remark,
    },
    /// Stamp what an attempt of `run` has left on the handoffs with these ids.
    RecordAttempt {
        ids: Vec<String>,
        progress: Progress,
    },
    /// Stamp what an attempt of `run` has used, shared among the handoffs with these ids.
    RecordUsage {
        ids: Vec<String>,
        usage: AttemptUsage,
    },
    /// Get the headers of what the caller has sent for the handoffs with these ids.
    SentFor(Vec<String>),
    Urgent,
    /// Get the state of each of these handoffs in the caller's own inbox.
    States(Vec<String>),
    /// Get the caller's pending work and cancellations. This only records a heartbeat.
    ReaderStatus {
        /// Also get the urgent mail. Outside a mount, that reads all the mail that is waiting.
        lists_urgent: bool,
    },
    /// Get the outcomes of the mail that the caller has sent, and change nothing.
    PeekOutcomes(MailFilter),
    /// Get the outcomes of the caller's sent mail, and mark the answers as shown.
    Outcomes(MailFilter),
    /// Get the outcomes once all the selected mail has finished. A mount delays the response until then.
    AwaitOutcomes {
        filter: MailFilter,
        is_for_stdout: bool,
    },
    Watch(Watch),
    Control(Control),
    /// Cancel, retry or move mail that is in the caller's own lines, and that `holder` has.
    ControlSent {
        holder: RoleName,
        control: Control,
    },
    Relay(RelayCall),
    /// Manage the daemon itself. These calls are accepted only on its socket.
    Daemon(DaemonCall),
}

impl Call {
    /// Whether a confined agent may make this call on its own mailbox. The others are the person's, or `run`'s.
    pub fn is_for_agents(&self) -> bool {
        match self {
            Self::Send { .. } | Self::SendFile { .. } | Self::Next | Self::Wait { .. } | Self::Watch(_) => true,
            Self::Done { .. } | Self::Fail { .. } | Self::Defer { .. } | Self::Urgent | Self::ReaderStatus { .. } => {
                true
            }
            Self::PeekOutcomes(_) | Self::Outcomes(_) | Self::AwaitOutcomes { .. } => true,
            Self::ControlSent { .. } | Self::OthersInLines(_) => true,
            Self::CancelLines { only_own, .. } => *only_own,
            Self::Control(control) => matches!(control, Control::Pause { .. } | Control::Resume),
            Self::PutBack { .. } | Self::Reject { .. } | Self::RecordAttempt { .. } | Self::RecordUsage { .. } => false,
            Self::SentFor(_) | Self::States(_) | Self::Advance { .. } | Self::Relay(_) | Self::Daemon(_) => false,
        }
    }

    /// Whether this is a reader's own call to end its current work.
    pub fn ends_work(&self) -> bool {
        matches!(self, Self::Done { .. } | Self::Fail { .. } | Self::Defer { .. })
    }

    /// Whether a mount delays the response until there is something to tell.
    pub fn may_wait(&self) -> bool {
        matches!(self, Self::Wait { .. } | Self::AwaitOutcomes { .. } | Self::Watch(Watch::Work))
    }

    pub fn is_send(&self) -> bool {
        matches!(self, Self::Send { .. } | Self::SendFile { .. })
    }

    /// Whether this cancels, retries or otherwise controls mail or a role.
    pub fn is_control(&self) -> bool {
        matches!(self, Self::Control(_) | Self::ControlSent { .. } | Self::CancelLines { .. })
    }
}

/// A condition to wait for. Watching changes no mail, and the daemon responds only once the condition is met.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Watch {
    /// The caller has work in process, or could claim some.
    Work,
    /// The selected sent mail may have finished, so `AwaitOutcomes` is worth trying. This counts as a heartbeat.
    Outcomes(MailFilter),
}

/// Selects some of the mail that a role has sent.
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

/// A person's command on one role's mail, such as pause, cancel or retry.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Control {
    /// Stop the role from claiming mail. If there is a reason, `status` reports the pause as a problem.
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
        /// Whether this counts towards `tasks.max_handoffs`.
        by_agent: bool,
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
    /// Mount every role's worktree, including those of roles that are added later.
    All,
    /// Like `All`, but a failure to mount is only a warning.
    AllIfPossible,
    Roles(Vec<RoleName>),
    Nothing,
}

/// The daemon's response to every `DaemonCall`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DaemonStatus {
    /// For each mounted worktree, the daemon's file descriptor for the real directory that the mount hides.
    pub mounts: BTreeMap<PathBuf, i32>,
    /// The current errors that are not fatal to the daemon.
    pub warnings: Vec<String>,
    pub wake_errors: BTreeMap<RoleName, String>,
    /// For each worktree, the failed sends that a full disk could not record.
    pub unsent: BTreeMap<PathBuf, Vec<Unsent>>,
    /// Whether the daemon leaves delivery to SwarmForge's `handoffd`. This may differ from the current settings file.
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
    /// The state of each requested handoff, with the reason if it has failed.
    States(Vec<(State, Option<String>)>),
    Outcomes(Outcomes),
    Headers(Vec<Handoff>),
    ResultCommits(Vec<String>),
    /// The condition of a `Watch` is met.
    Ready,
    /// The condition that a `Watch` or `AwaitOutcomes` call waits for is not met yet.
    Pending,
    /// The ids of the mail that a `Control` call, such as cancel or retry, has left in the requested state.
    Controlled(Vec<String>),
    Cancelled(Vec<CancelledCopy>),
    OthersInLines(Vec<Outcome>),
    Relay(RelayResponse),
    Daemon(DaemonStatus),
}

impl Request {
    pub fn new(caller: Caller, call: Call, asked_at: Timestamp) -> Self {
        Self { caller, call, asked_at, is_repeat: false, is_last_try: false, worktree: None }
    }

    /// Returns the short lock wait for one try. The caller does the retrying, so a suspended daemon cannot hang it.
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

/// Decodes the first line of `bytes` as JSON, and returns it with the remaining bytes. The reverse of `join`.
pub fn split<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> serde_json::Result<(T, &'a [u8])> {
    let mut parts = bytes.splitn(2, |&byte| byte == b'\n');
    Ok((serde_json::from_slice(parts.next().unwrap_or_default())?, parts.next().unwrap_or_default()))
}
