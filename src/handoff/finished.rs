//! Handoffs that arrive with an id: sealed by another tool, or retried from `failed/`.

use std::collections::{BTreeMap, HashSet};

use super::{Handoff, Hop, Priority, RoleName, Rules, header, name};
use crate::sys::text::{BYTE_ORDER_MARK, quoted};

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
