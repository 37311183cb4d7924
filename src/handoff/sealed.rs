//! Handoffs that are ready to deliver: sealed from a draft, or by another tool.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;

use super::message::stamp;
use super::{Handoff, Kinds, Priority, ProposedSend, RoleName, Rules, Ticket, header, name};
use crate::sys::text::{bytes_without_bom, printable, quoted};

/// A validated draft. Sealing adds an id and a creation time, which makes it a handoff.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Draft {
    pub(super) handoff: Handoff,
    from: RoleName,
    to: Vec<RoleName>,
    pub(super) question: Option<String>,
}

impl Draft {
    /// Starts a draft with the headers that every type has.
    pub(super) fn new(from: &RoleName, to: Vec<RoleName>, priority: Priority, kind: &str) -> Self {
        let mut handoff = Handoff { headers: Vec::new(), body: String::new() };
        handoff.set(header::FROM, from);
        handoff.set(header::TO, RoleName::join(&to, ","));
        handoff.set(header::PRIORITY, priority);
        handoff.set(header::TYPE, kind);
        Self { handoff, from: from.clone(), to, question: None }
    }

    pub fn recipients(&self) -> &[RoleName] {
        &self.to
    }

    pub fn sender(&self) -> &RoleName {
        &self.from
    }

    /// The id of the mail that this draft answers.
    pub fn question(&self) -> Option<&str> {
        self.question.as_deref()
    }

    pub fn task(&self) -> Option<&str> {
        self.handoff.get(header::TASK)
    }

    /// Stamps the mail that this draft is sent for, and the commit that its sender is at.
    pub fn mark_parents_and_base(&mut self, kinds: &Kinds, parents: &[String], base: Option<&str>) {
        let parents = (!parents.is_empty()).then(|| printable(&parents.join(",")));
        self.handoff.set_or_remove(&kinds.stamp_header(&self.handoff, header::PARENT), parents);
        self.handoff.set_or_remove(&kinds.stamp_header(&self.handoff, header::BASE), base);
    }

    pub fn seal(mut self, ticket: Ticket, now: Timestamp) -> Sealed {
        self.handoff.headers.insert(0, (header::ID.to_owned(), ticket.id(&self.from)));
        self.handoff.set(header::CREATED_AT, stamp(now));
        Sealed { handoff: self.handoff, from: self.from, to: self.to }
    }
}

/// The headers required of a handoff that is submitted with its id already set.
const REQUIRED: [&str; 6] = [header::ID, header::FROM, header::TO, header::TYPE, header::PRIORITY, header::CREATED_AT];

/// Returns whether `text` starts with an `id:` header, as when another tool made it or it is resent from `failed/`.
pub fn starts_with_id_header(text: &[u8]) -> bool {
    bytes_without_bom(text).starts_with(b"id:")
}

/// Returns whether `text` has an `id` header or is from SwarmForge's dashboard, in any header order.
pub fn is_sealed_externally(text: &[u8]) -> bool {
    let mut head = text.split(|&byte| byte == b'\n').take_while(|line| !line.trim_ascii().is_empty());
    starts_with_id_header(text) || head.any(|line| line.starts_with(b"id: ") || line.starts_with(b"from: ("))
}

/// A handoff that is ready to deliver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sealed {
    pub handoff: Handoff,
    pub from: RoleName,
    pub to: Vec<RoleName>,
}

impl Sealed {
    /// Returns the handoff's file name. `owner` is the recipient, given only if several roles share its worktree.
    pub fn file_name(&self, owner: Option<&RoleName>) -> String {
        name::file_name(&self.handoff, &self.from, &self.to, owner)
    }

    /// Parses a handoff that was validated earlier, without applying the current rules.
    pub fn parse_unchecked(text: &[u8]) -> Option<Self> {
        let handoff = Handoff::parse(text).ok()?;
        let to = handoff.recipients().map(|name| name.parse().ok()).collect::<Option<_>>()?;
        Some(Self { from: handoff.sender().parse().ok()?, to, handoff })
    }

    /// Validates mail from another machine. Its sender must be one of `senders`.
    pub fn check_relayed(text: &[u8], senders: &[RoleName], rules: &Rules) -> Result<Self, Vec<String>> {
        let handoff = Handoff::parse_loosely(text).map_err(|problem| vec![problem])?;
        if !senders.iter().any(|sender| sender.as_str() == handoff.sender()) {
            let senders = RoleName::join(senders, ", ");
            return Err(vec![format!("from {} is not among the roles elsewhere: {senders}", quoted(handoff.sender()))]);
        }
        // Accept every recipient that the handoff names: the sending machine checks those, and the hop limit.
        let named: Vec<RoleName> = handoff.recipients().filter_map(|name| name.parse().ok()).collect();
        let pools = &BTreeMap::new();
        let check_send = &|_: &ProposedSend| Ok(None);
        Self::check(text, &Rules { roles: &named, local_roles: senders, pools, check_send, ..*rules })
    }

    pub(super) fn check(text: &[u8], rules: &Rules) -> Result<Self, Vec<String>> {
        let handoff = Handoff::parse_loosely(text).map_err(|problem| vec![problem])?;
        let from = handoff.get(header::FROM).and_then(|value| rules.sender(value).ok());
        let mut to = None;
        let mut seen = HashSet::new();
        let mut check = |name: &str, raw_value: &str| -> Result<(), String> {
            // Reject repeated headers and lone carriage returns, which could make two parsers see different senders.
            if !seen.insert(name.trim().to_lowercase()) {
                return Err(format!("the header {} is repeated; give it once", quoted(name)));
            }
            if name.contains('\r') || raw_value.contains('\r') {
                return Err(format!("the header {} has a lone carriage return; remove it", quoted(name)));
            }
            if name == header::AFTER && rules.kinds.optional_header(&handoff, name).is_some() {
                return rules.check_after(raw_value);
            }
            let required = REQUIRED.iter().find(|&&required| required == name);
            let Some(value) = required.and_then(|name| handoff.get(name)) else { return Ok(()) };
            match name {
                header::FROM => rules.sender(value).map(drop),
                header::TO => rules.recipients(value, from.as_ref()).map(|roles| to = Some(roles)),
                header::PRIORITY => value.parse::<Priority>().map(drop),
                header::TYPE => rules.kinds.find(value).map_or(Ok(()), |kind| kind.check_sender(from.as_ref())),
                header::CREATED_AT if handoff.time(name).is_none() => {
                    Err(format!("created_at {} must be a time such as 2026-06-15T14:05:31Z", quoted(value)))
                }
                _ => Ok(()),
            }
        };
        let numbered = handoff.headers().iter().zip(1_usize..);
        let wrong =
            numbered.filter_map(|((name, value), line)| Some(format!("line {line}: {}", check(name, value).err()?)));
        let mut problems: Vec<String> = wrong.take(20).collect();

        let missing = REQUIRED.iter().filter(|name| handoff.get(name).is_none());
        problems.extend(missing.map(|name| {
            format!("the `{name}` header is missing; a file that starts with `id:` needs it, so remove that line from a draft")
        }));
        match (from, to) {
            (Some(from), Some(to)) if problems.is_empty() => {
                let send = ProposedSend {
                    sealed: Some(&handoff),
                    from: &from,
                    to: &to,
                    kind: handoff.kind(),
                    task: handoff.get(header::TASK),
                    question: None,
                    after: &rules.kinds.after_of(&handoff),
                };
                (rules.check_send)(&send).map_err(|problem| vec![problem])?;
                Ok(Self { handoff, from, to })
            }
            _ => Err(problems),
        }
    }
}
