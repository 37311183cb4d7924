//! A stored handoff: headers in any order, a blank line, a body.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{MAX_STORED_BYTES, Priority, RoleName, WorkerName};
use crate::sys::text::{BYTE_ORDER_MARK, quoted};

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

    // These have a dot, which no header of a project's own type can have.
    pub const RESULT: &str = "done.result";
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
    pub const FIRST_PRIORITY: &str = "moved.priority";
    pub const LEFT_AT: &str = "relay.left";
    pub const HEARD_AT: &str = "relay.heard";
    pub const HOLDER: &str = "relay.holder";
    pub const RELAYED_TO: &str = "relay.to";

    /// The headers that a draft may add, unless its type has its own use for the name.
    pub const OPTIONAL: [&str; 4] = [TASK, RE, URGENT, NOTIFY];

    /// The headers that a draft of any type needs, unless they are implied.
    pub const COMMON: [&str; 4] = [TYPE, TO, PRIORITY, FROM];

    /// Whether only handoff-fs may write this header.
    pub fn is_reserved(name: &str) -> bool {
        [ID, ROLE, RECIPIENT, WORKER, ATTEMPTS].contains(&name) || name.ends_with("_at")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handoff {
    pub(super) headers: Vec<(String, String)>,
    body: String,
}

impl Handoff {
    pub(super) fn new(headers: Vec<(String, String)>, body: String) -> Self {
        Self { headers, body }
    }

    /// Reads a stored file, or says why it is no handoff.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let handoff = Self::parse_loosely(bytes)?;
        // SwarmForge's dashboard writes as a name in brackets, and gives the note of its Retry no id.
        let may_lack = |name: &str| name == header::ID && handoff.sender().starts_with('(');
        match [header::ID, header::FROM, header::TYPE]
            .iter()
            .find(|name| handoff.get(name).is_none() && !may_lack(name))
        {
            Some(name) => Err(format!("the `{name}` header is missing")),
            None => Ok(handoff),
        }
    }

    /// Reads headers and a body, whichever headers they are.
    pub(super) fn parse_loosely(bytes: &[u8]) -> Result<Self, String> {
        if bytes.is_empty() {
            return Err("the file is empty".to_owned());
        }
        if bytes.len() > MAX_STORED_BYTES {
            return Err(format!("the file is over {} MiB", MAX_STORED_BYTES >> 20));
        }
        let text = str::from_utf8(bytes).map_err(|error| format!("the text is not UTF-8: {error}"))?;
        let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
        let (head, body) = text.split_at(Self::head_len(text.as_bytes()).unwrap_or(text.len()));
        let lines = head.lines().take_while(|line| !line.is_empty());
        let headers = lines.zip(1..).map(|(line, number): (&str, usize)| match line.split_once(':') {
            Some((name, value)) if !name.is_empty() => {
                // A carriage return that stayed at its end would be taken for part of the line's end once it was rewritten.
                Ok((name.to_owned(), value.strip_prefix(' ').unwrap_or(value).trim_end_matches('\r').to_owned()))
            }
            _ => Err(format!("line {number}: {} is not `name: value`", quoted(line))),
        });
        Ok(Self { headers: headers.collect::<Result<_, _>>()?, body: body.to_owned() })
    }

    /// The length of the headers and the blank line after them, if `bytes` reaches that far.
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

    /// A header's value. An empty one counts as absent.
    pub fn get(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.iter().find(|(found, _)| found == name)?;
        Some(value.trim_matches([' ', '\t'])).filter(|value| !value.is_empty())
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

    /// Whether the header `name` is the stamp that `time` gives.
    pub fn has_stamp(&self, name: &str, time: Timestamp) -> bool {
        self.get(name) == Some(&stamp(time))
    }

    /// Whether this says nothing that `earlier`, which has the same id, does not. Stamps do not count, nor do
    /// headers that a tool has since added to `earlier`, nor `to`, since a retry may name other recipients.
    pub fn is_repeat_of(&self, earlier: &Self) -> bool {
        let is_same = |name: &str| match name {
            header::TO | header::RECIPIENT | header::WORKER | header::ATTEMPTS => true,
            header::ENQUEUED_AT | header::DEQUEUED_AT | header::COMPLETED_AT => true,
            header::PRIORITY => self.first_priority() == earlier.first_priority(),
            _ => name.contains('.') || self.get(name) == earlier.get(name),
        };
        // A notice is written afresh at each try, but its id says all that it is about.
        let are_notices = self.is_notice() && earlier.is_notice();
        are_notices || self.body == earlier.body && self.headers.iter().all(|(name, _)| is_same(name))
    }

    /// The priority that its sender gave it.
    fn first_priority(&self) -> Option<&str> {
        self.get(header::FIRST_PRIORITY).or(self.get(header::PRIORITY))
    }

    pub fn is_notice(&self) -> bool {
        self.get(header::NOTICE_STATE).is_some()
    }

    /// How many handoffs led to this one, itself included. It is counted only under `tasks.max_hops`.
    pub fn chain_length(&self) -> u32 {
        self.parsed(header::CHAIN_LENGTH).unwrap_or(1)
    }

    /// The role that this copy, which `holder` has, was first delivered to.
    pub fn first_holder<'a>(&'a self, holder: &'a RoleName) -> &'a str {
        self.get(header::MOVED_FROM).unwrap_or(holder.as_str())
    }

    /// The pool that it was taken from. In `inbox/moved/`, it may also be the pool that it was given back to.
    pub fn pool(&self) -> Option<RoleName> {
        self.parsed(header::POOL)
    }

    /// When it was last stamped on its way.
    pub fn last_step(&self) -> Option<Timestamp> {
        use header::{COMPLETED_AT, CREATED_AT, DEQUEUED_AT, ENQUEUED_AT, MOVED_AT, RETRIED_AT};
        [CREATED_AT, ENQUEUED_AT, DEQUEUED_AT, COMPLETED_AT, MOVED_AT, RETRIED_AT]
            .iter()
            .filter_map(|name| self.time(name))
            .max()
    }

    /// How often it has been redirected to another role.
    pub fn move_count(&self) -> u32 {
        self.parsed(header::MOVE_COUNT).unwrap_or(0)
    }

    /// Whether an answer that was written at `time` still counts. A retry asks for a new one.
    pub fn is_answered_by_mail_of(&self, time: Option<Timestamp>) -> bool {
        self.time(header::RETRIED_AT) <= time
    }

    /// The same, but what was answered in an attempt that has been put back does not count either.
    pub fn stands_answered_by_mail_of(&self, time: Option<Timestamp>) -> bool {
        let is_of_this_attempt =
            self.attempts() == 0 || self.time(header::DEQUEUED_AT).is_some_and(|claim| Some(claim) <= time);
        is_of_this_attempt && self.is_answered_by_mail_of(time)
    }

    /// A few words that tell this handoff from others.
    pub fn subject(&self) -> &str {
        self.get(header::TASK).or(self.get(header::MESSAGE)).unwrap_or(self.kind())
    }

    pub fn body(&self) -> &str {
        &self.body
    }

    pub(super) fn parsed<T: std::str::FromStr>(&self, name: &str) -> Option<T> {
        self.get(name)?.parse().ok()
    }

    pub(super) fn set(&mut self, name: &str, value: String) {
        self.remove(name);
        self.headers.push((name.to_owned(), value));
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.headers.retain(|(found, _)| found != name);
    }
}

pub(super) fn stamp(time: Timestamp) -> String {
    format!("{time:.6}")
}
