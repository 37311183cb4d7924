//! A role's own lines: the mail that it has sent, and what that has led to. A confined agent may control only these.

use std::io;

use super::{Lines, Node};
use crate::handoff::{Failure, Outcome, RoleName};
use crate::queue::follow::lookup;
use crate::queue::mailbox::{Mailbox, Swarm};

/// How many of a role's latest sends are searched for the mail that they have led to.
const MAX_SENDS: usize = 100;

/// Whether each of `ids` is in a line of `role`. Mail from `human` is not, nor is what follows a notice from `role`.
pub fn are_all_in_lines_of(swarm: &Swarm, role: &RoleName, ids: &[String]) -> io::Result<bool> {
    let lines = Lines::around(swarm, ids)?;
    let is_own = |mail: &&Node| mail.mail.sender == role.as_str() && !mail.mail.is_notice;
    let above = |id| lines.reachable([id], |it| if it.mail.is_from_human { &[][..] } else { &it.mail.parents });
    Ok(ids.iter().all(|id| above(id).iter().any(is_own)))
}

/// Returns `ids` and what they have led to, as far as the next mail from `human`.
pub fn with_descendants<'a>(lines: &'a Lines, ids: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<&'a Node> {
    let is_from_agent = |id: &&_| lines.nodes.get(*id).is_some_and(|it| !it.mail.is_from_human);
    lines.reachable(ids, |mail| mail.children.iter().filter(is_from_agent))
}

/// Returns the outcomes of what others have sent in the lines of `role`. `name` is a task's, or names an id.
pub fn sent_by_others(swarm: &Swarm, home: &Mailbox, role: &RoleName, name: Option<&str>) -> io::Result<Vec<Outcome>> {
    let sends = home.query_index(|index| index.recent_sends(role, MAX_SENDS))?;
    let ids: Vec<&str> = sends.iter().map(|send| send.id.as_str()).collect();
    let lines = Lines::of(swarm, &ids)?;
    let own = ids.iter().filter(|&&id| lines.nodes.get(id).is_some_and(|it| !it.mail.is_notice));
    let mut found = with_descendants(&lines, own);
    let has_name = |mail: &Node, name: &str| {
        mail.mail.task.as_deref() == Some(name) || name.contains("_from_") && lookup::names_id(name, &mail.id)
    };
    found.retain(|it| {
        it.mail.sender != role.as_str() && !it.mail.is_notice && name.is_none_or(|name| has_name(it, name))
    });
    let copies =
        found.iter().flat_map(|mail| mail.copies().filter(|it| !it.is_for_human).map(move |copy| (mail, copy)));
    let outcomes = copies.map(|(mail, copy)| Outcome {
        id: mail.id.to_string(),
        recipient: copy.role.to_string(),
        state: copy.state.public(),
        detail: copy.failure.map(|_| String::new()),
        task: mail.mail.task.clone(),
        created_at: Some(mail.mail.created_at),
        failed_at: None,
        is_cancelled: copy.failure.is_some_and(Failure::is_dealt_with),
    });
    Ok(outcomes.collect())
}
