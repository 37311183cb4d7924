//! The stamps of mail that waits for other mail: a handoff with `after`, and a task that is deferred.

use jiff::Timestamp;

use super::message::stamp;
use super::{CommitRef, Handoff, Kinds, header};
use crate::sys::text::printable;

/// The most names in one `after`.
pub const MAX_AFTER: usize = 100;
/// The most returns of a deferred task whose times are kept.
const MAX_RESUMPTIONS: usize = 1000;

/// What the awaited mail has come to. It is stamped on the mail that waited, and shown with it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Results {
    /// The outcomes and the answers, as lines for an agent to read.
    pub text: String,
    /// The commits that the task needs.
    pub commits: Vec<String>,
}

/// Splits the value of an `after` header into its names.
pub(super) fn names_in(after: &str) -> impl Iterator<Item = &str> {
    after.split(',').map(str::trim).filter(|name| !name.is_empty())
}

impl Kinds {
    /// The ids of the mail whose lines `handoff` waits for.
    pub fn after_of<'a>(&self, handoff: &'a Handoff) -> Vec<&'a str> {
        self.optional_header(handoff, header::AFTER).map_or(Vec::new(), |ids| names_in(ids).collect())
    }

    /// Whether `handoff` has to wait for other mail before a reader may claim it.
    pub fn must_wait(&self, handoff: &Handoff) -> bool {
        handoff.is_deferred() || handoff.get(header::UNBLOCKED_AT).is_none() && !self.after_of(handoff).is_empty()
    }
}

impl Handoff {
    pub fn is_deferred(&self) -> bool {
        self.get(header::DEFERRED_AT).is_some()
    }

    /// Whether the task has come back from being deferred, and has not been retried since.
    pub fn has_come_back(&self) -> bool {
        self.get(header::DEFERRED_RESULTS).is_some()
    }

    /// The times at which the task has come back after being deferred, oldest first.
    pub fn resumptions(&self) -> Vec<Timestamp> {
        self.list(header::RESUMED_AT).filter_map(|time| time.parse().ok()).collect()
    }

    /// For a notice or an answer, the ids of the tasks that sent the mail that it is about.
    pub fn replies_to_tasks(&self) -> impl Iterator<Item = &str> {
        self.list(header::RE_PARENT)
    }

    /// The commits of the lines that this mail has waited for.
    pub fn awaited_commits(&self) -> impl Iterator<Item = &str> {
        self.list(header::AWAITED_COMMITS).filter(|commit| CommitRef::is_id(commit))
    }

    /// The `Results::text` of the mail's `after`, and then of its last deferral.
    pub fn awaited_results(&self) -> String {
        let text = |name| serde_json::from_str::<String>(self.get(name)?).ok();
        [header::AFTER_RESULTS, header::DEFERRED_RESULTS].into_iter().filter_map(text).collect()
    }

    /// The notes that the task's reader left when it last deferred the task.
    pub fn notes(&self) -> Option<String> {
        serde_json::from_str(self.get(header::NOTES)?).ok()
    }

    /// How many times an agent has had this copy retried.
    pub fn retries_by_agents(&self) -> u32 {
        self.parsed(header::AGENT_RETRIES).unwrap_or(0)
    }

    pub fn count_retry_by_agent(&mut self) {
        self.set(header::AGENT_RETRIES, self.retries_by_agents().saturating_add(1));
    }

    pub(super) fn mark_reply_to(&mut self, question: &Self, kinds: &Kinds) {
        let tasks = kinds.parents_of(question);
        self.set_or_remove(header::RE_PARENT, (!tasks.is_empty()).then(|| printable(&tasks.join(","))));
    }

    /// Earlier notes stay, unless there are new ones.
    pub fn mark_deferred(&mut self, at: Timestamp, notes: Option<&str>) {
        self.set(header::DEFERRED_AT, stamp(at));
        if let Some(notes) = notes {
            self.set(header::NOTES, one_line(notes));
        }
    }

    /// Marks blocked or deferred mail as free to be claimed.
    pub fn mark_unblocked(&mut self, Results { text, commits }: &Results, now: Timestamp) {
        if self.is_deferred() {
            let times: Vec<String> = self.resumptions().into_iter().chain([now]).map(stamp).collect();
            self.clear_claim();
            self.clear_progress();
            self.set_or_remove(header::LAST_END, (self.attempts() > 0).then_some("it was deferred"));
            self.set(header::RESUMED_AT, times[times.len().saturating_sub(MAX_RESUMPTIONS)..].join(","));
            self.set(header::DEFERRED_RESULTS, one_line(text));
        } else if self.has_come_back() {
            // The task has its stamps already, from a return that a crash has cut short.
            return;
        } else {
            self.set(header::AFTER_RESULTS, one_line(text));
        }
        self.set(header::UNBLOCKED_AT, stamp(now));
        self.set_or_remove(header::AWAITED_COMMITS, (!commits.is_empty()).then(|| printable(&commits.join(","))));
    }

    /// Marks a notice or an answer as given to a deferred task, so that it is no task of its own.
    pub fn mark_given(&mut self, now: Timestamp) {
        self.mark_completed(now);
        self.set(header::GIVEN_AT, stamp(now));
    }

    /// Forgets what the mail has waited for, so that it obeys its `after` again.
    pub(super) fn clear_waits(&mut self) {
        use header::{AFTER_RESULTS, AWAITED_COMMITS, DEFERRED_RESULTS, GIVEN_AT, NOTES, UNBLOCKED_AT};
        self.remove(&[UNBLOCKED_AT, AFTER_RESULTS, AWAITED_COMMITS, NOTES, DEFERRED_RESULTS, GIVEN_AT]);
    }

    fn list(&self, name: &str) -> impl Iterator<Item = &str> {
        names_in(self.get(name).unwrap_or_default())
    }
}

/// Writes `text` as a JSON string, which fits in a header and keeps its line breaks.
fn one_line(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
