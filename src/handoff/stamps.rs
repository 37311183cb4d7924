//! Updates a handoff's stamps: the headers that record its delivery, claim, completion and other transitions.

use jiff::Timestamp;

use super::message::stamp;
use super::{Handoff, Notify, Priority, RoleName, WorkerName, header};
use crate::sys::text::printable;

impl Handoff {
    /// Returns the copy to deliver to `recipient`, with its `recipient` and `enqueued_at` headers set.
    pub fn copy_for(&self, recipient: &RoleName, now: Timestamp) -> Self {
        let mut copy = self.clone();
        copy.remove(&[header::RECIPIENT]);
        let after_to = copy.headers.iter().position(|(name, _)| name == header::TO).map_or(0, |at| at + 1);
        copy.headers.insert(after_to, (header::RECIPIENT.to_owned(), recipient.to_string()));
        copy.set(header::ENQUEUED_AT, stamp(now));
        copy
    }

    /// Sets the `dequeued_at` and `worker` headers, after clearing any that an interrupted claim left.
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

    /// Marks the handoff as completed and answered, for a note that got a reply without being claimed.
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
        // Update `retried.at` so that the next notice to the sender gets a new id, and is not dropped as a duplicate.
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

    /// Records a move to the role `to` in the headers. `pool` is set for a move between a pool and its member.
    pub fn mark_moved(&mut self, to: &RoleName, pool: Option<&RoleName>, now: Timestamp) {
        self.set_or_remove(header::POOL, pool);
        self.set(header::MOVED_TO, to);
        self.set(header::MOVE_COUNT, self.move_count().saturating_add(1));
        self.set(header::MOVED_AT, stamp(now));
    }

    /// Returns the copy to deliver when this handoff moves from role `from` to role `to`. Call `mark_moved` first.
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

    /// Clears the claim and counts an attempt, but only if the handoff is claimed, so repeating the call is safe.
    pub fn mark_put_back_once(&mut self) {
        if self.get(header::DEQUEUED_AT).is_some() {
            self.mark_put_back();
        }
    }

    pub fn clear_claim(&mut self) {
        self.remove(&[header::DEQUEUED_AT, header::WORKER, header::COMPLETED_AT, header::RESULT, header::ANSWERED_AT]);
    }
}
