//! Handoffs that are ready to deliver: sealed from a draft, sealed by another tool, or written as a notice.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;

use super::message::stamp;
use super::name::{self, Ticket};
use super::{Handoff, Hop, Kind, MAX_VALUE_CHARS, NOTE, Priority, RoleName, Rules, header};
use crate::sys::text::{BYTE_ORDER_MARK, printable, quoted, truncated};

/// A valid draft, which lacks only an id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Draft {
    pub(super) kind: Kind,
    pub(super) from: RoleName,
    pub(super) to: Vec<RoleName>,
    pub(super) priority: Priority,
    /// Those of its type, and then the optional ones.
    pub(super) own_headers: Vec<(String, String)>,
    /// With the blank line after it, unless it is empty.
    pub(super) preamble: String,
    pub(super) body: String,
}

impl Draft {
    pub fn recipients(&self) -> &[RoleName] {
        &self.to
    }

    pub fn sender(&self) -> &RoleName {
        &self.from
    }

    /// The id of the mail that it answers.
    pub fn question(&self) -> Option<&str> {
        self.own_header(header::RE).filter(|_| !self.kind.has_header(header::RE))
    }

    pub(super) fn own_header(&self, name: &str) -> Option<&str> {
        self.own_headers.iter().find(|(found, _)| found == name).map(|(_, value)| value.as_str())
    }

    pub fn seal(self, ticket: Ticket, now: Timestamp) -> Sealed {
        let mut headers = vec![
            (header::ID.to_owned(), ticket.id(&self.from)),
            (header::FROM.to_owned(), self.from.to_string()),
            (header::TO.to_owned(), RoleName::join(&self.to, ",")),
            (header::PRIORITY.to_owned(), self.priority.to_string()),
            (header::TYPE.to_owned(), self.kind.name.clone()),
        ];
        if self.kind.has_role_header() {
            headers.push((header::ROLE.to_owned(), self.from.to_string()));
        }
        headers.extend(self.own_headers);
        headers.push((header::CREATED_AT.to_owned(), stamp(now)));

        let mut body = format!("{}{}\n", self.preamble, self.kind.fill(&headers));
        if !self.body.trim_ascii().is_empty() {
            body.extend(["\n", &self.body, if self.body.ends_with('\n') { "" } else { "\n" }]);
        }
        Sealed { handoff: Handoff::new(headers, body), from: self.from, to: self.to }
    }
}

const REQUIRED: [&str; 6] = [header::ID, header::FROM, header::TO, header::TYPE, header::PRIORITY, header::CREATED_AT];

pub fn is_finished(text: &[u8]) -> bool {
    text.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(text).starts_with(b"id:")
}

/// As `is_finished`, for the handoffs of SwarmForge's dashboard too, whose headers may come in any order.
pub fn is_sealed_by_another(text: &[u8]) -> bool {
    let mut head = text.split(|&byte| byte == b'\n').take_while(|line| !line.trim_ascii().is_empty());
    is_finished(text) || head.any(|line| line.starts_with(b"id: ") || line.starts_with(b"from: ("))
}

/// A handoff that is ready to deliver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sealed {
    pub handoff: Handoff,
    pub from: RoleName,
    pub to: Vec<RoleName>,
}

impl Sealed {
    /// `owner` is the recipient, where it shares a worktree.
    pub fn file_name(&self, owner: Option<&RoleName>) -> String {
        name::file_name(&self.handoff, &self.from, &self.to, owner)
    }

    /// Reads a handoff that has passed the rules before, whatever they say now.
    pub fn unchecked(text: &[u8]) -> Option<Self> {
        let handoff = Handoff::parse(text).ok()?;
        let to = handoff.recipients().map(|name| name.parse().ok()).collect::<Option<_>>()?;
        Some(Self { from: handoff.sender().parse().ok()?, to, handoff })
    }

    /// Judges mail from another machine, where one of `senders` must have sent it.
    pub fn check_relayed(text: &[u8], senders: &[RoleName], rules: &Rules) -> Result<Self, Vec<String>> {
        let handoff = Handoff::parse_loosely(text).map_err(|problem| vec![problem])?;
        if !senders.iter().any(|sender| sender.as_str() == handoff.sender()) {
            let senders = RoleName::join(senders, ", ");
            return Err(vec![format!("from {} is not among the roles elsewhere: {senders}", quoted(handoff.sender()))]);
        }
        // Its other recipients are the business of its sender's machine, and so is the count of its hops.
        let named: Vec<RoleName> = handoff.recipients().filter_map(|name| name.parse().ok()).collect();
        let (pools, check_hop) = (&BTreeMap::new(), &|_: &Hop| Ok(None));
        Self::check(text, &Rules { roles: &named, local_roles: senders, pools, check_hop, ..*rules })
    }

    pub(super) fn check(text: &[u8], rules: &Rules) -> Result<Self, Vec<String>> {
        let handoff = Handoff::parse_loosely(text).map_err(|problem| vec![problem])?;
        let from = handoff.get(header::FROM).and_then(|value| rules.sender(value).ok());
        let mut to = None;
        let mut seen = HashSet::new();
        let mut check = |name: &str, raw_value: &str| -> Result<(), String> {
            // Readers that differ on these could be shown different senders.
            if !seen.insert(name.trim().to_lowercase()) {
                return Err(format!("the header {} is repeated; give it once", quoted(name)));
            }
            if name.contains('\r') || raw_value.contains('\r') {
                return Err(format!("the header {} has a lone carriage return; remove it", quoted(name)));
            }
            let Some(value) = REQUIRED.contains(&name).then(|| handoff.get(name)).flatten() else {
                return Ok(());
            };
            match name {
                header::FROM => rules.sender(value).map(drop),
                header::TO => rules.recipients(value, from.as_ref()).map(|roles| to = Some(roles)),
                header::PRIORITY => value.parse::<Priority>().map(drop),
                header::TYPE => {
                    rules.kinds.find(value).zip(from.as_ref()).map_or(Ok(()), |(kind, from)| Rules::permit(kind, from))
                }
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
                let (id, task) = (Some(handoff.id()), handoff.get(header::TASK));
                (rules.check_hop)(&Hop { id, from: &from, to: &to, task, question: None })
                    .map_err(|problem| vec![problem])?;
                Ok(Self { handoff, from, to })
            }
            _ => Err(problems),
        }
    }
}

/// How a handoff has ended, with its result or its reason.
pub enum End<'a> {
    Done(Option<&'a str>),
    Failed(&'a str),
}

impl Sealed {
    /// The notice about `copy`, which `holder` had from `sender`.
    ///
    /// Its id follows from the copy's stamps. So a second notice about one end is a repeat, and is dropped.
    pub fn notice(copy: &Handoff, holder: &RoleName, sender: &RoleName, end: &End, now: Timestamp) -> Self {
        let (state, detail) = match *end {
            End::Done(result) => ("done", result),
            End::Failed(reason) => ("failed", Some(reason)),
        };
        let stamps = [header::CREATED_AT, header::ENQUEUED_AT, header::RETRIED_AT, header::DEQUEUED_AT];
        let last_step = stamps.iter().filter_map(|name| copy.time(name)).max().unwrap_or_default();
        let claim = stamps.map(|name| copy.get(name).unwrap_or_default()).join(" ");
        let ticket = Ticket::of_notice(last_step, &format!("{} {holder} {state} {claim}", copy.id()));

        let outcome = detail.map_or(state.to_owned(), |detail| format!("{state}: {}", printable(detail)));
        let headers = [
            (header::ID, ticket.id(holder)),
            (header::FROM, holder.to_string()),
            (header::TO, sender.to_string()),
            (header::PRIORITY, copy.priority().to_string()),
            (header::TYPE, NOTE.to_owned()),
            (header::MESSAGE, truncated(&outcome, MAX_VALUE_CHARS)),
            (header::RE, printable(copy.id())),
            (header::NOTICE_STATE, state.to_owned()),
            (header::CREATED_AT, stamp(now)),
        ];
        let inherited = [header::TASK, header::CHAIN_LENGTH]
            .into_iter()
            .filter_map(|name| Some((name, printable(copy.get(name)?))));
        let headers = headers.into_iter().chain(inherited).map(|(name, value)| (name.to_owned(), value)).collect();
        let body = format!("Your handoff to {holder}, \"{}\", has ended.\n{outcome}\n", printable(copy.subject()));
        Self { handoff: Handoff::new(headers, body), from: holder.clone(), to: vec![sender.clone()] }
    }
}
