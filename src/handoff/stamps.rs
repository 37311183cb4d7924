//! Updates a handoff's stamps: the headers that record its delivery, claim, completion and other transitions.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::message::stamp;
use super::{Handoff, Notify, Priority, RoleName, WorkerName, header};
use crate::sys::text::printable;

/// How far a reader's work on a handoff has got. A field that is `None` leaves its stamp as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Progress {
    /// The worktree's `HEAD`.
    pub commit: Option<String>,
    /// Names a few of the files that have uncommitted changes.
    pub uncommitted: Option<String>,
    /// The role, if the work was an attempt of `run`.
    pub tried_by: Option<RoleName>,
    /// How that attempt ended, if it did not end the task.
    pub attempt_end: Option<String>,
}

impl Handoff {
    pub fn mark_progress(&mut self, Progress { commit, uncommitted, tried_by, attempt_end }: &Progress) {
        let mut roles = self.tried_by();
        let is_new = tried_by.as_ref().is_some_and(|role| !roles.contains(role));
        roles.extend(tried_by.clone());
        let roles = is_new.then(|| RoleName::join(&roles, ","));
        use header::{LAST_END, RESULT_COMMIT, TRIED_BY, UNCOMMITTED};
        for (name, value) in
            [(RESULT_COMMIT, commit), (UNCOMMITTED, uncommitted), (TRIED_BY, &roles), (LAST_END, attempt_end)]
        {
            if let Some(value) = value.as_deref().map(printable).filter(|value| self.get(name) != Some(value)) {
                self.set(name, value);
            }
        }
    }

    /// Forgets what earlier attempts have left, so that the next one starts afresh.
    pub(super) fn clear_progress(&mut self) {
        self.remove(&[header::RESULT_COMMIT, header::TRIED_BY, header::LAST_END]);
    }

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
        self.remove(&[header::RESULT_COMMIT]);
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
        self.clear_progress();
        self.clear_waits();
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
        use header::{ANSWERED_AT, COMPLETED_AT, DEFERRED_AT, DEQUEUED_AT, RESULT, UNCOMMITTED, WORKER};
        self.remove(&[DEQUEUED_AT, WORKER, COMPLETED_AT, RESULT, UNCOMMITTED, ANSWERED_AT, DEFERRED_AT]);
    }
}
