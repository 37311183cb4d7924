//! The headers that are added to a handoff as it moves.

use jiff::Timestamp;

use super::message::stamp;
use super::{Handoff, Notify, Priority, RoleName, WorkerName, header};
use crate::sys::text::printable;

impl Handoff {
    /// The copy that `recipient` gets.
    pub fn copy_for(&self, recipient: &RoleName, now: Timestamp) -> Self {
        let mut copy = self.clone();
        copy.remove(&[header::RECIPIENT]);
        let after_to = copy.headers.iter().position(|(name, _)| name == header::TO).map_or(0, |at| at + 1);
        copy.headers.insert(after_to, (header::RECIPIENT.to_owned(), recipient.to_string()));
        copy.set(header::ENQUEUED_AT, stamp(now));
        copy
    }

    /// Stamps a claim, replacing any stamps that an interrupted move left.
    pub fn mark_claimed(&mut self, worker: Option<&WorkerName>, now: Timestamp) {
        self.clear_claim();
        self.set(header::DEQUEUED_AT, stamp(now));
        self.set_or_remove(header::WORKER, worker);
    }

    pub fn mark_completed(&mut self, now: Timestamp) {
        if self.get(header::COMPLETED_AT).is_none() {
            self.set(header::COMPLETED_AT, stamp(now));
        }
    }

    pub fn mark_result(&mut self, result: &str) {
        self.set(header::RESULT, printable(result));
    }

    /// Completes a note that its reader has answered without claiming it.
    pub fn mark_answered(&mut self, now: Timestamp) {
        self.mark_completed(now);
        self.set(header::ANSWERED_AT, stamp(now));
    }

    pub fn mark_shown(&mut self, now: Timestamp) {
        self.set(header::SHOWN_AT, stamp(now));
    }

    /// Resets the claim and the attempts, as if the handoff had just arrived.
    pub fn mark_retried(&mut self, now: Timestamp) {
        self.clear_claim();
        self.remove(&[header::ATTEMPTS, header::SHOWN_AT]);
        self.set(header::RETRIED_AT, stamp(now));
    }

    pub fn mark_restored(&mut self, now: Timestamp) {
        self.mark_put_back_once();
        // A new stamp gives the next notice a new id, so that it is not dropped as a duplicate.
        if self.get(header::NOTIFY).is_some() {
            self.set(header::RETRIED_AT, stamp(now));
        }
    }

    pub fn mark_reordered(&mut self, priority: Priority, now: Timestamp) {
        if self.get(header::ORIGINAL_PRIORITY).is_none()
            && let Some(first) = self.get(header::PRIORITY).map(str::to_owned)
        {
            self.set(header::ORIGINAL_PRIORITY, first);
        }
        for (_, value) in self.headers.iter_mut().filter(|(name, _)| name == header::PRIORITY) {
            *value = priority.to_string();
        }
        self.set(header::MOVED_AT, stamp(now));
    }

    /// Stamps a move to another role. `pool` is given if the move is between that pool and a member.
    pub fn mark_moved(&mut self, to: &RoleName, pool: Option<&RoleName>, now: Timestamp) {
        self.set_or_remove(header::POOL, pool);
        self.set(header::MOVED_TO, to);
        self.set(header::MOVE_COUNT, self.move_count().saturating_add(1));
        self.set(header::MOVED_AT, stamp(now));
    }

    /// Makes the copy that `to` gets when mail is moved away from `from`. Call `mark_moved` first.
    pub fn moved_copy(&self, from: &RoleName, to: &RoleName, now: Timestamp) -> Self {
        // A move within a pool keeps `enqueued_at`, so the waiting time is not reset.
        let mut copy = self.copy_for(to, self.pool().and(self.time(header::ENQUEUED_AT)).unwrap_or(now));
        if self.pool().as_ref() == Some(to) {
            copy.remove(&[header::POOL]);
        }
        copy.remove(&[header::MOVED_TO, header::SHOWN_AT]);
        copy.set(header::MOVED_FROM, self.first_holder(from));
        copy
    }

    /// Sets `notify` to the project's default, unless the sender has set it.
    pub fn apply_default_notify(&mut self, default: Notify) {
        if default != Notify::None && self.get(header::NOTIFY).is_none() && !self.is_notice() {
            self.set(header::NOTIFY, default);
        }
    }

    pub fn mark_put_back(&mut self) {
        self.clear_claim();
        self.count_attempt();
    }

    pub fn count_attempt(&mut self) {
        self.set(header::ATTEMPTS, self.attempts().saturating_add(1));
    }

    /// An idempotent `mark_put_back`: the attempt is counted only if a claim is still stamped.
    pub fn mark_put_back_once(&mut self) {
        if self.get(header::DEQUEUED_AT).is_some() {
            self.mark_put_back();
        }
    }

    pub fn clear_claim(&mut self) {
        self.remove(&[header::DEQUEUED_AT, header::WORKER, header::COMPLETED_AT, header::RESULT, header::ANSWERED_AT]);
    }
}
