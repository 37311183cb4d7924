//! Parses and renders a handoff file: `name: value` headers in any order, a blank line, and a body.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{MAX_STORED_BYTES, Priority, RoleName, WorkerName};
use crate::sys::text::{quoted, without_bom};

/// The names of the headers that handoff-fs reads or writes.
pub mod header {
    pub const ID: &str = "id";
    pub const FROM: &str = "from";
    pub const TO: &str = "to";
    pub const RECIPIENT: &str = "recipient";
    pub const PRIORITY: &str = "priority";
    pub const TYPE: &str = "type";
    pub const ROLE: &str = "role";
    pub const TASK: &str = "task";
    pub const COMMIT: &str = "commit";
    pub const MESSAGE: &str = "message";
    pub const WORKER: &str = "worker";
    pub const ATTEMPTS: &str = "attempts";
    pub const CREATED_AT: &str = "created_at";
    pub const ENQUEUED_AT: &str = "enqueued_at";
    pub const DEQUEUED_AT: &str = "dequeued_at";
    pub const COMPLETED_AT: &str = "completed_at";

    pub const RE: &str = "re";
    pub const URGENT: &str = "urgent";
    pub const NOTIFY: &str = "notify";
    /// The ids of the mail that this waits for, with commas between. Read it with `Kinds::after_of`.
    pub const AFTER: &str = "after";

    /// The ids of the mail that this was sent for, with commas between. Read it with `Kinds::parents_of`.
    pub const PARENT: &str = "parent";
    /// The commit that a task starts from, if it has no `commit`. Read it with `Kinds::base_of`.
    pub const BASE: &str = "base";
    /// The commit at which the recipient's work stopped.
    pub const RESULT_COMMIT: &str = "result_commit";

    // The names below have a dot, so they cannot clash with the headers of a project's own types.
    pub const RESULT: &str = "done.result";
    pub const UNCOMMITTED: &str = "done.uncommitted";
    /// The roles for which `run` has made an attempt at the mail, with commas between.
    pub const TRIED_BY: &str = "attempt.roles";
    /// How the last attempt ended, if it did not end the task.
    pub const LAST_END: &str = "attempt.end";
    pub const CHAIN_LENGTH: &str = "chain.length";
    pub const NOTICE_STATE: &str = "notice.state";
    pub const ANSWERED_AT: &str = "answered.at";
    pub const SHOWN_AT: &str = "shown.at";
    pub const RETRIED_AT: &str = "retried.at";
    pub const MOVED_AT: &str = "moved.at";
    pub const MOVED_TO: &str = "moved.to";
    pub const MOVED_FROM: &str = "moved.from";
    pub const POOL: &str = "moved.pool";
    pub const MOVE_COUNT: &str = "moved.count";
    pub const ORIGINAL_PRIORITY: &str = "moved.priority";
    pub const LEFT_AT: &str = "relay.left";
    pub const HEARD_AT: &str = "relay.heard";
    pub const SERIAL: &str = "relay.serial";
    pub const HOLDER: &str = "relay.holder";
    pub const RELAYED_TO: &str = "relay.to";
    /// How the line of ended mail stands on the other machine, in JSON.
    pub const REMOTE_LINE: &str = "relay.line";
    /// The `parent` of the mail that `re` names.
    pub const RE_PARENT: &str = "re.parent";
    pub const UNBLOCKED_AT: &str = "unblocked.at";
    pub const AWAITED_COMMITS: &str = "unblocked.commits";
    pub const AFTER_RESULTS: &str = "after.results";
    pub const DEFERRED_AT: &str = "deferred.at";
    pub const NOTES: &str = "deferred.notes";
    pub const DEFERRED_RESULTS: &str = "deferred.results";
    pub const RESUMED_AT: &str = "resumed.at";
    pub const GIVEN_AT: &str = "given.at";
    pub const AGENT_RETRIES: &str = "retried.by_agents";

    /// The optional headers of any draft. A message type may define its own header with one of these names.
    pub const OPTIONAL: [&str; 5] = [TASK, RE, URGENT, NOTIFY, AFTER];

    /// The headers that every draft needs, unless a default supplies the value.
    pub const COMMON: [&str; 4] = [TYPE, TO, PRIORITY, FROM];

    /// Whether only handoff-fs may write this header.
    pub fn is_reserved(name: &str) -> bool {
        [ID, ROLE, RECIPIENT, WORKER, ATTEMPTS, RESULT_COMMIT].contains(&name) || name.ends_with("_at")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handoff {
    pub(super) headers: Vec<(String, String)>,
    pub(super) body: String,
}

impl Handoff {
    /// Parses a stored file. The error says why the file is not a handoff.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let handoff = Self::parse_loosely(bytes)?;
        // SwarmForge's dashboard, whose sender name is in parentheses, may omit the id: its Retry note has none.
        let may_lack = |name: &str| name == header::ID && handoff.sender().starts_with('(');
        let required = [header::ID, header::FROM, header::TYPE];
        match required.iter().find(|name| handoff.get(name).is_none() && !may_lack(name)) {
            Some(name) => Err(format!("the `{name}` header is missing")),
            None => Ok(handoff),
        }
    }

    /// Parses headers and a body, without requiring any particular header.
    pub(super) fn parse_loosely(bytes: &[u8]) -> Result<Self, String> {
        if bytes.is_empty() {
            return Err("the file is empty".to_owned());
        }
        if bytes.len() > MAX_STORED_BYTES {
            return Err(format!("the file is over {} MiB", MAX_STORED_BYTES >> 20));
        }
        let text = str::from_utf8(bytes).map_err(|error| format!("the text is not UTF-8: {error}"))?;
        let text = without_bom(text);
        let (head, body) = text.split_at(Self::head_len(text.as_bytes()).unwrap_or(text.len()));
        let mut headers = Vec::new();
        for (line, number) in head.lines().take_while(|line| !line.is_empty()).zip(1_usize..) {
            let Some((name, value)) = line.split_once(':').filter(|(name, _)| !name.is_empty()) else {
                return Err(format!("line {number}: {} is not `name: value`", quoted(line)));
            };
            // Drop trailing carriage returns, which would become part of the line ending when the file is rewritten.
            headers.push((name.to_owned(), value.strip_prefix(' ').unwrap_or(value).trim_end_matches('\r').to_owned()));
        }
        Ok(Self { headers, body: body.to_owned() })
    }

    /// Returns the byte length of the headers and the blank line after them, or `None` without a blank line.
    pub fn head_len(bytes: &[u8]) -> Option<usize> {
        let mut len = 0;
        bytes.split_inclusive(|&byte| byte == b'\n').find_map(|line| {
            len += line.len();
            matches!(line, b"\n" | b"\r\n").then_some(len)
        })
    }

    pub fn render(&self) -> Vec<u8> {
        let mut text = String::with_capacity(self.body.len() + 512);
        for (name, value) in &self.headers {
            text.extend([name, ": ", value, "\n"]);
        }
        text.extend(["\n", &self.body]);
        text.into_bytes()
    }

    pub fn headers(&self) -> &[(String, String)] {
        &self.headers
    }

    /// Returns a header's value. An empty value counts as absent.
    pub fn get(&self, name: &str) -> Option<&str> {
        Some(value_of(&self.headers, name)?.trim_matches([' ', '\t'])).filter(|value| !value.is_empty())
    }

    pub fn id(&self) -> &str {
        self.get(header::ID).unwrap_or_default()
    }

    pub fn sender(&self) -> &str {
        self.get(header::FROM).unwrap_or_default()
    }

    pub fn kind(&self) -> &str {
        self.get(header::TYPE).unwrap_or_default()
    }

    pub fn recipients(&self) -> impl Iterator<Item = &str> {
        self.get(header::TO).unwrap_or_default().split(',').map(str::trim).filter(|name| !name.is_empty())
    }

    pub fn priority(&self) -> Priority {
        self.parsed(header::PRIORITY).unwrap_or_default()
    }

    pub fn worker(&self) -> Option<WorkerName> {
        self.parsed(header::WORKER)
    }

    pub fn attempts(&self) -> u32 {
        self.parsed(header::ATTEMPTS).unwrap_or(0)
    }

    pub fn time(&self, name: &str) -> Option<Timestamp> {
        self.parsed(name)
    }

    /// Whether the header `name` holds exactly `time`.
    pub fn has_stamp(&self, name: &str, time: Timestamp) -> bool {
        self.get(name) == Some(&stamp(time))
    }

    /// Whether this is a duplicate of `earlier`, which has the same id. The comparison ignores stamps, headers that
    /// a tool has since added to `earlier`, and `to`, because a retry may name other recipients.
    pub fn is_repeat_of<'a>(&'a self, earlier: &'a Self) -> bool {
        let original_priority = |mail: &'a Self| mail.get(header::ORIGINAL_PRIORITY).or(mail.get(header::PRIORITY));
        let is_same = |name: &str| match name {
            header::TO | header::RECIPIENT | header::WORKER | header::ATTEMPTS | header::RESULT_COMMIT => true,
            header::ENQUEUED_AT | header::DEQUEUED_AT | header::COMPLETED_AT => true,
            header::PRIORITY => original_priority(self) == original_priority(earlier),
            _ => name.contains('.') || self.get(name) == earlier.get(name),
        };
        // Skip the content check for two notices: their text may differ between tries, and the id identifies them.
        let are_notices = self.is_notice() && earlier.is_notice();
        are_notices || self.body == earlier.body && self.headers.iter().all(|(name, _)| is_same(name))
    }

    /// Returns what the recipient said of its completed work, and whether it left changes uncommitted.
    pub fn result(&self) -> Option<String> {
        let uncommitted = self.get(header::UNCOMMITTED).map(|files| format!("(uncommitted changes to {files})"));
        let parts: Vec<&str> = self.get(header::RESULT).into_iter().chain(uncommitted.as_deref()).collect();
        (!parts.is_empty()).then(|| parts.join(" "))
    }

    /// Returns the roles for which `run` has made an attempt at this handoff.
    pub fn tried_by(&self) -> Vec<RoleName> {
        self.get(header::TRIED_BY).unwrap_or_default().split(',').filter_map(|name| name.parse().ok()).collect()
    }

    pub fn is_notice(&self) -> bool {
        self.get(header::NOTICE_STATE).is_some()
    }

    /// Returns the number of handoffs in the chain that ends with this one. Tracked only if `tasks.max_hops` is set.
    pub fn chain_length(&self) -> u32 {
        self.parsed(header::CHAIN_LENGTH).unwrap_or(1)
    }

    /// Returns the role that first received this copy. That is the current `holder`, unless the copy was moved.
    pub fn first_holder<'a>(&'a self, holder: &'a RoleName) -> &'a str {
        self.get(header::MOVED_FROM).unwrap_or(holder.as_str())
    }

    /// Returns the pool involved in this copy's last move, if it moved between a pool and one of its members.
    pub fn pool(&self) -> Option<RoleName> {
        self.parsed(header::POOL)
    }

    /// The latest of the timestamps in the headers.
    pub fn last_stamped_at(&self) -> Option<Timestamp> {
        use header::{COMPLETED_AT, CREATED_AT, DEQUEUED_AT, ENQUEUED_AT, MOVED_AT, RETRIED_AT};
        let stamps = [CREATED_AT, ENQUEUED_AT, DEQUEUED_AT, COMPLETED_AT, MOVED_AT, RETRIED_AT];
        stamps.iter().filter_map(|name| self.time(name)).max()
    }

    /// How many times this copy has been moved to another role.
    pub fn move_count(&self) -> u32 {
        self.parsed(header::MOVE_COUNT).unwrap_or(0)
    }

    /// Returns whether an answer written at `time` is still valid. Retrying a handoff invalidates earlier answers.
    pub fn is_answer_valid_at(&self, time: Option<Timestamp>) -> bool {
        self.time(header::RETRIED_AT) <= time
    }

    /// Returns whether an answer written at `time` belongs to the current attempt at this handoff.
    pub fn is_answer_to_this_attempt(&self, time: Option<Timestamp>) -> bool {
        let is_of_this_attempt =
            self.attempts() == 0 || self.time(header::DEQUEUED_AT).is_some_and(|claim| Some(claim) <= time);
        is_of_this_attempt && self.is_answer_valid_at(time)
    }

    /// Returns a short label for the handoff: its `task` header, else its `message`, else its type.
    pub fn subject(&self) -> &str {
        self.get(header::TASK).or(self.get(header::MESSAGE)).unwrap_or(self.kind())
    }

    pub fn body(&self) -> &str {
        &self.body
    }

    pub(super) fn parsed<T: std::str::FromStr>(&self, name: &str) -> Option<T> {
        self.get(name)?.parse().ok()
    }

    /// Sets a header, removing any old value and placing the header last.
    pub(super) fn set(&mut self, name: &str, value: impl ToString) {
        self.set_or_remove(name, Some(value));
    }

    pub(super) fn set_or_remove(&mut self, name: &str, value: Option<impl ToString>) {
        self.remove(&[name]);
        self.headers.extend(value.map(|value| (name.to_owned(), value.to_string())));
    }

    pub(super) fn remove(&mut self, names: &[&str]) {
        self.headers.retain(|(name, _)| !names.contains(&name.as_str()));
    }
}

pub(super) fn value_of<'a>(headers: &'a [(String, String)], name: &str) -> Option<&'a str> {
    headers.iter().find(|(found, _)| found == name).map(|(_, value)| value.as_str())
}

/// Formats a time for a header.
pub(super) fn stamp(time: Timestamp) -> String {
    format!("{time:.6}")
}
