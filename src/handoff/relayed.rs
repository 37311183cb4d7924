//! Tracks a handoff relayed to another machine: its relay headers, and the status that the receiver reports back.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::message::stamp;
use super::{AttemptUsage, CommitRef, Failure, Handoff, Remark, Report, RoleName, WorkerName, header};
use crate::sys::text::{printable, truncated};

/// The state of a handoff on the machine that has received it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteStatus {
    pub id: String,
    /// The address that the handoff was relayed to.
    pub address: RoleName,
    /// The role or pool that holds the handoff now. It differs from `address` after a pool claim or a move.
    pub holder: RoleName,
    /// When this status was read, by the receiving machine's clock.
    pub seen_at: Timestamp,
    /// Orders the statuses from one machine, as its clock cannot. A later one has a higher number, and 0 is no number.
    #[serde(default)]
    pub serial: u64,
    pub progress: RemoteState,
    pub claim: Claim,
    #[serde(default)]
    pub result: ResultTransfer,
    #[serde(default)]
    pub line: RemoteLine,
}

/// What has come of the mail that ended work has led to on its machine. The default is that it has led to nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RemoteLine {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_open: bool,
    /// Describes a failure that was not followed up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
    /// The commits of the line, unless they are only the work's own result.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub commits: Vec<String>,
}

impl RemoteLine {
    /// Returns the value of its header, or `None` if it needs none.
    fn to_header(&self) -> Option<String> {
        const MAX_COMMITS: usize = 1000;
        let commits = self.commits.iter().filter(|commit| CommitRef::is_id(commit)).take(MAX_COMMITS);
        let failure = self.failure.as_deref().map(sanitized);
        let line = Self { is_open: self.is_open, failure, commits: commits.cloned().collect() };
        if line == Self::default() { None } else { serde_json::to_string(&line).ok() }
    }
}

/// How far the `result_commit` of ended work is on its way to the sender's machine. It is pushed only on request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ResultTransfer {
    /// The work is open, or was a session's, which shares its commits by itself.
    #[default]
    None,
    Offered,
    /// The commit is on the git remote, if it can be put there at all.
    Pushed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RemoteState {
    Waiting,
    Working,
    Done,
    Failed {
        reason: String,
        is_cancelled: bool,
    },
    /// The receiving machine no longer has a copy.
    Gone,
}

impl RemoteState {
    /// Builds the `.error` report for a relayed handoff that the receiving machine does not have.
    pub fn bounce_report(reason: &str) -> Report {
        Report::new(Failure::GivenUp, vec![sanitized(reason)])
    }

    /// Returns the `.error` report for the sender's copy, if the handoff failed on the receiving machine.
    pub fn report(&self) -> Option<Report> {
        let Self::Failed { reason, is_cancelled } = self else { return None };
        let failure = if *is_cancelled { Failure::Cancelled } else { Failure::GivenUp };
        Some(Report::new(failure, vec![sanitized(reason)]))
    }
}

/// The progress headers of a relayed handoff (worker, attempts, result and times), as reported to its sender.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    worker: Option<WorkerName>,
    attempts: u32,
    result: Option<String>,
    pub result_commit: Option<String>,
    retried_at: Option<Timestamp>,
    dequeued_at: Option<Timestamp>,
    answered_at: Option<Timestamp>,
    completed_at: Option<Timestamp>,
    #[serde(default)]
    usage: Vec<AttemptUsage>,
}

/// Escapes and truncates text from another machine, so that it cannot inject a header or exceed the size limit.
fn sanitized(text: &str) -> String {
    truncated(&printable(text), Remark::MAX_BYTES)
}

impl Handoff {
    /// Returns when this handoff was first sent to the relay server. From then on, the other machine may have it.
    pub fn relayed_at(&self) -> Option<Timestamp> {
        self.time(header::LEFT_AT)
    }

    /// Returns the time of the last status from the receiving machine that changed this copy.
    pub fn remote_status_at(&self) -> Option<Timestamp> {
        self.time(header::HEARD_AT)
    }

    /// The `serial` of that status.
    pub fn remote_serial(&self) -> u64 {
        self.parsed(header::SERIAL).unwrap_or(0)
    }

    /// The role that holds the handoff on the other machine, if that is not the address it was sent to.
    pub fn holder_elsewhere(&self) -> Option<&str> {
        self.get(header::HOLDER)
    }

    /// The address at which this handoff arrived, if it came from another machine.
    pub fn relayed_to(&self) -> Option<RoleName> {
        self.parsed(header::RELAYED_TO)
    }

    pub fn remote_line(&self) -> RemoteLine {
        self.get(header::REMOTE_LINE).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    pub fn claim(&self) -> Claim {
        Claim {
            worker: self.worker(),
            attempts: self.attempts(),
            result: self.result().as_deref().map(sanitized),
            result_commit: self.get(header::RESULT_COMMIT).map(sanitized),
            retried_at: self.time(header::RETRIED_AT),
            dequeued_at: self.time(header::DEQUEUED_AT),
            answered_at: self.time(header::ANSWERED_AT),
            completed_at: self.time(header::COMPLETED_AT),
            usage: self.usage(),
        }
    }

    pub fn mark_relayed(&mut self, now: Timestamp) {
        self.set(header::LEFT_AT, stamp(now));
    }

    /// Clears the `relay.*` progress headers of a handoff that the other machine lacks, so it can be retried here.
    pub fn mark_bounced(&mut self) {
        self.remove(&[header::LEFT_AT, header::HEARD_AT, header::SERIAL, header::HOLDER, header::REMOTE_LINE]);
    }

    /// Returns whether this copy's headers already reflect `status`, apart from the time of the report.
    pub fn matches_remote_status(&self, status: &RemoteStatus) -> bool {
        let holder = self.holder_elsewhere().unwrap_or(status.address.as_str());
        self.remote_status_at().is_some()
            && self.claim() == status.claim
            && holder == status.holder.as_str()
            && self.get(header::REMOTE_LINE) == status.line.to_header().as_deref()
    }

    pub fn mark_remote_status(
        &mut self,
        RemoteStatus { address, holder, seen_at, serial, claim, line, .. }: &RemoteStatus,
    ) {
        self.set(header::LEFT_AT, stamp(self.relayed_at().unwrap_or(*seen_at)));
        self.set(header::HEARD_AT, stamp(*seen_at));
        self.set(header::SERIAL, serial);
        self.set_or_remove(header::HOLDER, (holder != address).then_some(holder));
        self.set_or_remove(header::RETRIED_AT, claim.retried_at.map(stamp));
        self.set_or_remove(header::ATTEMPTS, (claim.attempts > 0).then_some(claim.attempts));
        self.set_or_remove(header::DEQUEUED_AT, claim.dequeued_at.map(stamp));
        self.set_or_remove(header::WORKER, claim.worker.as_ref());
        self.set_or_remove(header::ANSWERED_AT, claim.answered_at.map(stamp));
        self.set_or_remove(header::COMPLETED_AT, claim.completed_at.map(stamp));
        self.set_or_remove(header::RESULT, claim.result.as_deref().map(sanitized));
        self.set_or_remove(header::RESULT_COMMIT, claim.result_commit.as_deref().map(sanitized));
        self.set_or_remove(header::REMOTE_LINE, line.to_header());
        self.set_usage(&claim.usage);
    }

    /// Returns the local copy of a relayed handoff for `address`, without the sending machine's progress headers.
    pub fn relayed_copy(&self, address: &RoleName, now: Timestamp) -> Self {
        let mut copy = self.copy_for(address, now);
        copy.clear_claim();
        copy.clear_progress();
        copy.mark_bounced();
        copy.remove(&[header::POOL, header::MOVED_TO, header::MOVE_COUNT, header::SHOWN_AT]);
        copy.set(header::RELAYED_TO, address);
        copy
    }
}
