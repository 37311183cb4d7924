//! What a send is checked against, and the checks that drafts and finished handoffs share.

use super::{Handoff, Kind, Kinds, Priority, RoleName, header};
use crate::sys::text::{quoted, truncated};
use std::collections::BTreeMap;

/// Why much is refused while another daemon does the delivering.
pub const LEFT_TO_THEM: &str = "SwarmForge's daemon delivers here, and this would go round its board and approvals; use its helpers or its dashboard";

/// The most characters in a header that holds text.
pub const MAX_VALUE_CHARS: usize = 80;

/// A commit as a draft may name it. Nothing else is ever passed to git.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CommitRef {
    Head,
    /// 7 to 64 lower-case hex digits.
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
}

/// What the limit on loops needs to know of a send.
pub struct Hop<'a> {
    /// The id, if it came with one.
    pub id: Option<&'a str>,
    pub from: &'a RoleName,
    pub to: &'a [RoleName],
    pub task: Option<&'a str>,
    pub question: Option<&'a Handoff>,
}

pub struct Rules<'a> {
    pub roles: &'a [RoleName],
    /// The person's address, which is no role.
    pub human: Option<&'a RoleName>,
    /// Each with its members.
    pub pools: &'a BTreeMap<RoleName, Vec<RoleName>>,
    pub default_priority: Option<Priority>,
    /// The paragraph that an agent's mail starts with.
    pub preamble: &'a str,
    /// The roles of the sender's worktree.
    pub local_roles: &'a [RoleName],
    /// The role that is known to be sending, if any.
    pub caller: Option<&'a RoleName>,
    pub kinds: &'a Kinds,
    /// Whether finished handoffs are another daemon's to check.
    pub pass_finished: bool,
    /// Whether a `git_handoff` has to go through SwarmForge's audit.
    pub is_audited: bool,
    /// Gives a commit's abbreviation, or the end of a sentence that says what is wrong with it.
    pub resolve_commit: &'a dyn Fn(&CommitRef) -> Result<String, String>,
    /// Gives the mail that a role means by the value of `re`, or a sentence that says why there is none.
    pub find_question: &'a dyn Fn(&RoleName, &str) -> Result<Handoff, String>,
    /// Gives the length of the chain that a send would make, if that is counted, or says why it is a loop.
    pub check_hop: &'a dyn Fn(&Hop) -> Result<Option<u32>, String>,
}

impl Rules<'_> {
    /// Who sends a draft that has no `from`.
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
        let (mut recipients, mut unknown) = (Vec::new(), Vec::new());
        for name in value.split(',').map(|name| name.trim_matches([' ', '\t'])).filter(|name| !name.is_empty()) {
            let human = self.human.filter(|human| human.as_str().eq_ignore_ascii_case(name));
            let pool = || find_role(self.pools.keys(), name);
            let named = match find_role(self.roles.iter(), name).or(human).or_else(pool) {
                Some(_) if human.is_some() && self.pass_finished => return Err(format!("to human: {LEFT_TO_THEM}")),
                Some(pool) if self.pools.contains_key(pool) && self.pass_finished => {
                    return Err(format!("to the pool {pool}: {LEFT_TO_THEM}"));
                }
                Some(role) => vec![role],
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
            let unknown: Vec<String> = unknown.into_iter().take(5).map(quoted).collect();
            return Err(format!(
                "to: no role is named {}; use one or more of these{hint}: {known}",
                unknown.join(" or ")
            ));
        }
        if recipients.is_empty() {
            return Err(format!("to {} names nobody; the roles are: {known}", quoted(value)));
        }
        // No role has two copies of one handoff.
        let lacks_a_taker = |pool: &&RoleName| {
            self.pools.get(*pool).is_some_and(|members| members.iter().all(|member| recipients.contains(member)))
        };
        match recipients.iter().find(lacks_a_taker) {
            Some(pool) => Err(format!("to: each member of the pool {pool} gets a copy of its own; leave the pool out")),
            None => Ok(recipients),
        }
    }

    pub(super) fn kind(&self, value: &str) -> Result<&Kind, String> {
        let known = || self.kinds.iter().map(|kind| kind.name.as_str()).collect::<Vec<_>>().join(", ");
        self.kinds.find(value).ok_or_else(|| format!("type {} is unknown; the types are: {}", quoted(value), known()))
    }

    pub(super) fn permit(kind: &Kind, sender: &RoleName) -> Result<(), String> {
        if kind.may_be_sent_by(sender) {
            return Ok(());
        }
        let senders = RoleName::join(kind.senders.iter().flatten(), ", ");
        let senders = if senders.is_empty() { "nobody" } else { &senders };
        Err(format!("{sender} may not send type `{}`; it is for: {senders}", kind.name))
    }

    /// The stored form of a header that belongs to a type.
    pub(super) fn own_value(&self, name: &str, value: &str) -> Result<String, String> {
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

    /// The recipients that a writer meant: those that it named, or else the role that is spelled most like `to`.
    fn likely_recipients(&self, to: &str) -> Option<String> {
        let start = truncated(to, 100).to_lowercase();
        let likeness = |role: &&RoleName| strsim::jaro_winkler(&start, &role.as_str().to_lowercase());
        let nearest = || {
            self.roles
                .iter()
                .chain(self.pools.keys())
                .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
                .filter(|role| likeness(role) > 0.8)
        };
        let named = self.recipients(to, self.implied_sender()).ok().map(|roles| RoleName::join(&roles, ", "));
        named.or_else(|| nearest().map(RoleName::to_string))
    }

    /// A correct draft of `kind`, from this worktree. `to` is what the writer put there, if anything.
    pub fn example(&self, kind: &Kind, to: Option<&str>) -> String {
        let mut text = format!("type: {}\n", kind.name);
        let permitted = self.local_roles.iter().find(|role| kind.may_be_sent_by(role));
        if let (None, Some(sender)) = (self.implied_sender(), permitted) {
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

/// An exact match, or else the only one that differs in letter case.
fn find_role<'a>(roles: impl Iterator<Item = &'a RoleName> + Clone, name: &str) -> Option<&'a RoleName> {
    roles.clone().find(|role| role.as_str() == name).or_else(|| {
        let name = name.to_lowercase();
        let mut alike = roles.filter(|role| role.as_str().to_lowercase() == name);
        alike.next().filter(|_| alike.next().is_none())
    })
}
