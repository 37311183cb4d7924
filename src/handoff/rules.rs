//! The rules for validating a send: which senders, recipients, types and header values are allowed.

use std::collections::BTreeMap;

use super::plan::names_in;
use super::{Handoff, Kind, Kinds, MAX_AFTER, Priority, RoleName, header};
use crate::sys::text::{printable, quoted, truncated};

/// The error message for features that are unavailable while SwarmForge's daemon delivers the mail.
pub const SWARMFORGE_DELIVERS: &str = "SwarmForge's daemon delivers here, and this would go round its board and approvals; use its helpers or its dashboard";

/// The maximum length of a free-text header value, such as `task` or `message`.
pub const MAX_VALUE_CHARS: usize = 80;

/// A validated reference to a commit. No other text from a draft is ever passed to git.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CommitRef {
    Head,
    /// A full or abbreviated commit id: 7 to 64 lower-case hex digits.
    Digits(String),
}

impl CommitRef {
    pub fn parse(value: &str) -> Option<Self> {
        if value.eq_ignore_ascii_case("HEAD") {
            return Some(Self::Head);
        }
        let is_digits = (7..=64).contains(&value.len()) && value.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_digits.then(|| Self::Digits(value.to_ascii_lowercase()))
    }

    /// Whether `value` is a commit's id, and so is safe in a command line.
    pub fn is_id(value: &str) -> bool {
        matches!(Self::parse(value), Some(Self::Digits(_)))
    }
}

/// The details of a pending send that are needed to check its place among other mail.
#[derive(Clone, Copy)]
pub struct ProposedSend<'a> {
    /// The handoff, if it arrived already sealed.
    pub sealed: Option<&'a Handoff>,
    pub from: &'a RoleName,
    pub to: &'a [RoleName],
    pub kind: &'a str,
    pub task: Option<&'a str>,
    pub question: Option<&'a Handoff>,
    /// The ids of the mail that it waits for.
    pub after: &'a [&'a str],
}

pub struct Rules<'a> {
    pub roles: &'a [RoleName],
    /// The `human` address, which can receive mail but is not listed in `roles`.
    pub human: Option<&'a RoleName>,
    /// The `land` address, which is not listed in `roles` either. The error says why there is none.
    pub land: Result<&'a RoleName, &'a str>,
    pub pools: &'a BTreeMap<RoleName, Vec<RoleName>>,
    pub default_priority: Option<Priority>,
    /// The paragraph that is prepended to the body of each handoff sent to an agent.
    pub preamble: &'a str,
    /// The roles of the sender's worktree.
    pub local_roles: &'a [RoleName],
    /// The role that is known to be sending, if any.
    pub caller: Option<&'a RoleName>,
    pub kinds: &'a Kinds,
    /// Whether to skip validating handoffs that already have an id, because SwarmForge's daemon validates them.
    pub skip_sealed_checks: bool,
    /// Whether `git_handoff` drafts are refused, because they must be sent with SwarmForge's auditing script.
    pub is_audited: bool,
    /// Returns a commit's abbreviated hash. An error completes the sentence "commit X ...".
    pub resolve_commit: &'a dyn Fn(&CommitRef) -> Result<String, String>,
    /// Looks up the handoff that a draft answers, given the sending role and the value of the `re` header.
    pub find_question: &'a dyn Fn(&RoleName, &str) -> Result<Handoff, String>,
    /// Returns the id of the mail that a name in `after` means, given the sending role.
    pub find_awaited: &'a dyn Fn(&RoleName, &str) -> Result<String, String>,
    /// Checks a send for loops, and for waits that could never end. Returns its hop count, if `tasks.max_hops` is set.
    pub check_send: &'a dyn Fn(&ProposedSend) -> Result<Option<u32>, String>,
}

impl Rules<'_> {
    /// The sender of a draft that has no `from`.
    pub(super) fn implied_sender(&self) -> Option<&RoleName> {
        match self.local_roles {
            [only] => Some(only),
            _ => self.caller,
        }
    }

    pub(super) fn sender(&self, value: &str) -> Result<RoleName, String> {
        find_role(self.local_roles.iter(), value).cloned().ok_or_else(|| {
            let local = RoleName::join(self.local_roles, ", ");
            format!("from {} is not a role of this worktree, which sends as: {local}", quoted(value))
        })
    }

    pub(super) fn recipients(&self, value: &str, sender: Option<&RoleName>) -> Result<Vec<RoleName>, String> {
        let mut recipients = Vec::new();
        let mut unknown = Vec::new();
        for name in value.split(',').map(|name| name.trim_matches([' ', '\t'])).filter(|name| !name.is_empty()) {
            let human = self.human.filter(|human| human.as_str().eq_ignore_ascii_case(name));
            let pool = || find_role(self.pools.keys(), name);
            let named = match find_role(self.roles.iter(), name).or(human).or_else(pool) {
                Some(_) if human.is_some() && self.skip_sealed_checks => {
                    return Err(format!("to human: {SWARMFORGE_DELIVERS}"));
                }
                Some(pool) if self.pools.contains_key(pool) && self.skip_sealed_checks => {
                    return Err(format!("to the pool {pool}: {SWARMFORGE_DELIVERS}"));
                }
                Some(role) => vec![role],
                None if name.eq_ignore_ascii_case(RoleName::LAND) => {
                    vec![self.land.map_err(|why| format!("to land: {why}"))?]
                }
                None if name.eq_ignore_ascii_case("all") => {
                    self.roles.iter().filter(|&role| Some(role) != sender).collect()
                }
                None => {
                    unknown.push(name);
                    continue;
                }
            };
            for role in named {
                if !recipients.contains(role) {
                    recipients.push(role.clone());
                }
            }
        }
        let known = RoleName::join(self.roles.iter().chain(self.pools.keys()), ", ");
        if !unknown.is_empty() {
            let hint = if unknown.iter().any(|name| name.contains([' ', ';'])) { ", with commas between" } else { "" };
            let unknown = unknown.into_iter().take(5).map(quoted).collect::<Vec<_>>().join(" or ");
            return Err(format!("to: no role is named {unknown}; use one or more of these{hint}: {known}"));
        }
        if recipients.is_empty() {
            return Err(format!("to {} names nobody; the roles are: {known}", quoted(value)));
        }
        // Detect a pool whose members are all recipients already: none could take its copy without holding two.
        let has_no_free_member = |pool: &&RoleName| {
            self.pools.get(*pool).is_some_and(|members| members.iter().all(|member| recipients.contains(member)))
        };
        match recipients.iter().find(has_no_free_member) {
            Some(pool) => Err(format!("to: each member of the pool {pool} gets a copy of its own; leave the pool out")),
            None => Ok(recipients),
        }
    }

    /// Returns the value to store for an `after` header: the id that each of its names means.
    pub(super) fn awaited_ids(&self, value: &str, sender: Option<&RoleName>) -> Result<String, String> {
        self.check_after(value)?;
        // Names are looked up in the sender's mail. A draft with no sender is refused for that.
        let Some(sender) = sender else { return Ok(value.to_owned()) };
        let mut ids = Vec::new();
        for name in names_in(value) {
            let id = (self.find_awaited)(sender, name).map_err(|why| format!("after {}: {why}", quoted(name)))?;
            if !ids.contains(&id) {
                ids.push(id);
            }
        }
        Ok(printable(&ids.join(",")))
    }

    pub(super) fn check_after(&self, value: &str) -> Result<(), String> {
        match names_in(value).take(MAX_AFTER + 1).count() {
            _ if self.skip_sealed_checks => Err(format!("after: {SWARMFORGE_DELIVERS}")),
            0 => Err("after names nothing; give tasks or ids, with commas between".to_owned()),
            1..=MAX_AFTER => Ok(()),
            _ => Err(format!("after has over {MAX_AFTER} names; send a task that waits for some, and name that")),
        }
    }

    pub(super) fn kind(&self, value: &str) -> Result<&Kind, String> {
        let known = || self.kinds.iter().map(|kind| kind.name.as_str()).collect::<Vec<_>>().join(", ");
        self.kinds.find(value).ok_or_else(|| format!("type {} is unknown; the types are: {}", quoted(value), known()))
    }

    /// Validates a type-specific header, such as `task` or `commit`, and returns the value to store.
    pub(super) fn stored_value(&self, name: &str, value: &str) -> Result<String, String> {
        if name == header::COMMIT {
            let commit = CommitRef::parse(value).ok_or("must be HEAD, or 7 or more hex digits".to_owned());
            let resolved = commit.and_then(|commit| (self.resolve_commit)(&commit));
            return resolved.map_err(|reason| format!("commit {} {reason}", quoted(value)));
        }
        match value.chars().count() {
            0 => Err(format!("{name} is empty; give it 1 to {MAX_VALUE_CHARS} characters")),
            1..=MAX_VALUE_CHARS => Ok(value.to_owned()),
            length => Err(format!(
                "{name} {} has {length} characters and {MAX_VALUE_CHARS} is the most; put the rest in the body, after a blank line",
                quoted(value)
            )),
        }
    }

    /// Guesses the intended recipients: those in `to` if it is valid, else the most similarly spelled address.
    fn likely_recipients(&self, to: &str) -> Option<String> {
        if let Ok(named) = self.recipients(to, self.implied_sender()) {
            return Some(RoleName::join(&named, ", "));
        }
        let start = truncated(to, 100).to_lowercase();
        let similarity = |role: &&RoleName| strsim::jaro_winkler(&start, &role.as_str().to_lowercase());
        let addresses = self.roles.iter().chain(self.pools.keys());
        let nearest = addresses.max_by(|a, b| similarity(a).total_cmp(&similarity(b)));
        nearest.filter(|role| similarity(role) > 0.8).map(RoleName::to_string)
    }

    /// Returns an example draft of type `kind` for error reports. `to` is the rejected draft's `to` header.
    pub fn example(&self, kind: &Kind, to: Option<&str>) -> String {
        let mut text = format!("type: {}\n", kind.name);
        let permitted = self.local_roles.iter().find(|role| kind.may_be_sent_by(role));
        if self.implied_sender().is_none()
            && let Some(sender) = permitted
        {
            text += &format!("from: {sender}\n");
        }
        let other = self.roles.iter().find(|role| !self.local_roles.contains(role)).or(self.roles.first());
        let to = to.and_then(|to| self.likely_recipients(to));
        text += &format!("to: {}\npriority: 50\n", to.as_deref().unwrap_or(other.map_or("all", RoleName::as_str)));
        for name in &kind.headers {
            let value = match name.as_str() {
                header::COMMIT => "HEAD",
                header::TASK => "short-task-name",
                _ => "one line of up to 80 characters",
            };
            text += &format!("{name}: {value}\n");
        }
        text
    }
}

/// Finds the role with exactly this name, or else the only role that matches it case-insensitively.
fn find_role<'a>(roles: impl Iterator<Item = &'a RoleName> + Clone, name: &str) -> Option<&'a RoleName> {
    roles.clone().find(|role| role.as_str() == name).or_else(|| {
        let name = name.to_lowercase();
        let mut alike = roles.filter(|role| role.as_str().to_lowercase() == name);
        let first = alike.next();
        if alike.next().is_none() { first } else { None }
    })
}
