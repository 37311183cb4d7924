//! Mail between machines: the stamps on its two copies, and what one machine tells the other of it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::message::stamp;
use super::{Failure, Handoff, Remark, Report, RoleName, WorkerName, header};
use crate::sys::text::{printable, truncated};

/// How a handoff stands on the machine that has received it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteStatus {
    pub id: String,
    /// The address that it was relayed to.
    pub address: RoleName,
    /// Who has it now: the address, a member of that pool, or whoever it was moved to.
    pub holder: RoleName,
    /// When this was seen, by that machine's clock.
    pub seen_at: Timestamp,
    pub progress: RemoteState,
    pub claim: Claim,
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
    /// That machine has no copy any more.
    Gone,
}

impl RemoteState {
    /// The `.error` for mail that the other machine does not have.
    pub fn given_up(reason: &str) -> Report {
        Report::new(Failure::GivenUp, vec![as_one_line(reason)])
    }

    /// The `.error` for the copy on the sender's machine.
    pub fn report(&self) -> Option<Report> {
        let Self::Failed { reason, is_cancelled } = self else { return None };
        let failure = if *is_cancelled { Failure::Cancelled } else { Failure::GivenUp };
        Some(Report::new(failure, vec![as_one_line(reason)]))
    }
}

/// The stamps that a copy has got since it arrived.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    worker: Option<WorkerName>,
    attempts: u32,
    result: Option<String>,
    retried_at: Option<Timestamp>,
    dequeued_at: Option<Timestamp>,
    answered_at: Option<Timestamp>,
    completed_at: Option<Timestamp>,
}

/// Another machine's text must not add a header, nor outgrow the room that a stored handoff has.
fn as_one_line(text: &str) -> String {
    truncated(&printable(text), Remark::MAX_BYTES)
}

impl Handoff {
    /// When a relay first offered it to the server. From then on, the other machine may have it.
    pub fn left_at(&self) -> Option<Timestamp> {
        self.time(header::LEFT_AT)
    }

    /// The `seen_at` of the last standing that changed this copy.
    pub fn heard_at(&self) -> Option<Timestamp> {
        self.time(header::HEARD_AT)
    }

    /// Who has it on the other machine, if that is not the address that it was sent to.
    pub fn holder_elsewhere(&self) -> Option<&str> {
        self.get(header::HOLDER)
    }

    /// The address at which it came from another machine, if it did.
    pub fn relayed_to(&self) -> Option<RoleName> {
        self.parsed(header::RELAYED_TO)
    }

    pub fn claim(&self) -> Claim {
        Claim {
            worker: self.worker(),
            attempts: self.attempts(),
            result: self.get(header::RESULT).map(as_one_line),
            retried_at: self.time(header::RETRIED_AT),
            dequeued_at: self.time(header::DEQUEUED_AT),
            answered_at: self.time(header::ANSWERED_AT),
            completed_at: self.time(header::COMPLETED_AT),
        }
    }

    pub fn mark_left(&mut self, now: Timestamp) {
        self.set(header::LEFT_AT, stamp(now));
    }

    /// For mail that is known not to be on the other machine. It can then be retried here.
    pub fn mark_bounced(&mut self) {
        [header::LEFT_AT, header::HEARD_AT, header::HOLDER].into_iter().for_each(|name| self.remove(name));
    }

    /// Whether `mark_heard` would change nothing but the time of hearing.
    pub fn agrees_with(&self, standing: &RemoteStatus) -> bool {
        let holder = self.holder_elsewhere().unwrap_or(standing.address.as_str());
        self.heard_at().is_some() && self.claim() == standing.claim && holder == standing.holder.as_str()
    }

    pub fn mark_heard(&mut self, RemoteStatus { address, holder, seen_at, claim, .. }: &RemoteStatus) {
        let stamps = [
            (header::LEFT_AT, Some(stamp(self.left_at().unwrap_or(*seen_at)))),
            (header::HEARD_AT, Some(stamp(*seen_at))),
            (header::HOLDER, (holder != address).then(|| holder.to_string())),
            (header::RETRIED_AT, claim.retried_at.map(stamp)),
            (header::ATTEMPTS, (claim.attempts > 0).then(|| claim.attempts.to_string())),
            (header::DEQUEUED_AT, claim.dequeued_at.map(stamp)),
            (header::WORKER, claim.worker.as_ref().map(WorkerName::to_string)),
            (header::ANSWERED_AT, claim.answered_at.map(stamp)),
            (header::COMPLETED_AT, claim.completed_at.map(stamp)),
            (header::RESULT, claim.result.as_deref().map(as_one_line)),
        ];
        for (name, value) in stamps {
            self.remove(name);
            value.into_iter().for_each(|value| self.set(name, value));
        }
    }

    /// The copy that `address` gets of mail from another machine, whatever stamps that came with.
    pub fn relayed_copy(&self, address: &RoleName, now: Timestamp) -> Self {
        let mut copy = self.copy_for(address, now);
        copy.clear_claim();
        copy.mark_bounced();
        [header::POOL, header::MOVED_TO, header::MOVE_COUNT, header::SHOWN_AT]
            .into_iter()
            .for_each(|name| copy.remove(name));
        copy.set(header::RELAYED_TO, address.to_string());
        copy
    }
}
