//! The limits that stop agents that pass work round without end: `tasks.max_hops` and `tasks.max_handoffs`.

use std::collections::HashMap;
use std::io;

use crate::handoff::{Handoff, ProposedSend, WorkerName, header};
use crate::queue::lines::{Lines, Node};
use crate::queue::mailbox::index::MAX_RECENT_SENDS;
use crate::queue::mailbox::{self, Assignment, Forbidden, Item, Mailbox, Swarm};
use crate::store::{Folder, if_present};
use crate::sys::text::quoted;

const CURE: &str = "so stop, and send a note to `human`";

pub fn has_limits(swarm: &Swarm) -> bool {
    swarm.policy.we_deliver() && swarm.project.settings.tasks.max_handoffs.or(limit(swarm)).is_some()
}

/// Returns the hop count of a send with these `parents`, if that is kept, or why the send is refused.
pub(super) fn check(
    swarm: &Swarm,
    home: &Mailbox,
    worker: Option<&WorkerName>,
    send: &ProposedSend,
    parents: &[String],
) -> Result<Option<u32>, String> {
    if !has_limits(swarm) || swarm.project.is_human(send.from) {
        return Ok(limit(swarm).map(|_| 0));
    }
    let unreadable = |error: io::Error| format!("the hops so far cannot be counted: {error}; send it again");
    let was_sent =
        |it: &Handoff| Ok(home.index()?.find(it.id(), &[Folder::Sent], it.id().as_ref(), |_, _| true)?.is_some());
    let refuse = |problem: String| {
        if send.sealed.map_or(Ok(false), was_sent).map_err(unreadable)? { Ok(None) } else { Err(problem) }
    };
    if send.to.iter().all(|role| swarm.project.is_human(role)) {
        return Ok(None);
    }
    let mut before = None;
    if !parents.is_empty() {
        let lines = Lines::around(swarm, parents).map_err(unreadable)?;
        if let Some(problem) = too_many_handoffs(swarm, &lines, parents) {
            drop(lines);
            return refuse(problem);
        }
        let parents = parents.iter().filter_map(|id| lines.nodes.get(id.as_str()));
        let of_same_task = parents.filter(|parent| send.task.is_none() || send.task == parent.mail.task.as_deref());
        let is_from_human = |id: &_| lines.nodes.get(id).is_some_and(|it: &Node| it.mail.is_from_human);
        // A deferred task that the person has answered goes on as if it had come from them.
        let depth = |parent: &Node| if parent.replies.iter().any(is_from_human) { 0 } else { parent.mail.hop_count };
        before = of_same_task.map(depth).max();
    }
    let Some(max_hops) = limit(swarm) else { return Ok(None) };
    let cure = format!("which is the limit (tasks.max_hops); this looks like a loop, {CURE}");
    if parents.is_empty() {
        if let Some(task) = send.task
            && sends_by_task(swarm, |name| name == task).map_err(unreadable)?.values().any(|&count| count >= max_hops)
        {
            return refuse(format!("the task {} has been sent {max_hops} times, {cure}", quoted(task)));
        }
        before = hop_count(home, worker, send).map_err(unreadable)?.max(send.question.map(Handoff::chain_length));
    }
    match before.unwrap_or(0) {
        // A handoff that already has an id can take no header to store the count.
        _ if send.sealed.is_some() => Ok(None),
        length if length >= max_hops => Err(format!("{max_hops} handoffs in a row have each led to the next, {cure}")),
        length => Ok(Some(length + 1)),
    }
}

/// Fails if an agent may not have the mail `ids` retried, since that counts as a handoff.
pub fn check_retry(swarm: &Swarm, ids: &[String]) -> mailbox::Result<()> {
    if swarm.project.settings.tasks.max_handoffs.is_none() {
        return Ok(());
    }
    let problem = too_many_handoffs(swarm, &Lines::around(swarm, ids)?, ids);
    problem.map_or(Ok(()), |problem| Err(Forbidden::OverLimit(problem).into()))
}

/// Returns why nothing more may descend from the mail `ids`, if a handoff that has led to it has reached the limit.
fn too_many_handoffs(swarm: &Swarm, lines: &Lines, ids: &[String]) -> Option<String> {
    let limit = swarm.project.settings.tasks.max_handoffs?;
    // Counting a large plan at each send would take quadratic time, so first see whether the limit is in reach at all.
    if lines.nodes.len() as u64 + lines.most_retries < u64::from(limit) {
        return None;
    }
    let is_first = |mail: &Node| mail.mail.is_from_human || mail.mail.parents.is_empty();
    let ancestors = lines.reachable(ids, |mail| if is_first(mail) { &[][..] } else { &mail.mail.parents });
    let count = |first: &Node| {
        let is_counted =
            |id: &&_| lines.nodes.get(*id).is_some_and(|child| !is_first(child) && !child.files.is_empty());
        let line = lines.reachable([&first.id], |mail| mail.children.iter().filter(is_counted));
        let children = line.iter().flat_map(|mail| lines.children_of(mail));
        let restart = children.filter(|it| it.mail.is_from_human).map(|it| it.mail.created_at).max();
        let sends = line.iter().skip(1).filter(|mail| Some(mail.mail.created_at) > restart).count() as u64;
        let retried = line.iter().flat_map(|mail| mail.copies()).filter(|copy| copy.retried_at > restart);
        sends + retried.map(|copy| u64::from(copy.retries_by_agents)).sum::<u64>()
    };
    let first = ancestors.into_iter().find(|mail| is_first(mail) && count(mail) >= u64::from(limit))?;
    let name = quoted(first.name());
    Some(format!(
        "{name} has led to {limit} handoffs, which is the limit (tasks.max_handoffs); this looks like a runaway, {CURE}"
    ))
}

pub fn limit(swarm: &Swarm) -> Option<u32> {
    if swarm.policy.we_deliver() { swarm.project.settings.tasks.max_hops } else { None }
}

/// Returns how many handoffs in a row led to the sender's current task. Of several tasks, uses the likeliest one.
fn hop_count(home: &Mailbox, worker: Option<&WorkerName>, hop: &ProposedSend) -> io::Result<Option<u32>> {
    let Some(index) = if_present(home.index())? else { return Ok(None) };
    let own = index.role_work(hop.from, worker.map(WorkerName::as_str))?;
    let length = |work: &Assignment| work.items.iter().map(|item| item.handoff.chain_length()).max();
    let is_related = |Item { handoff, .. }: &Item| {
        hop.to.iter().any(|role| role.as_str() == handoff.sender())
            || hop.task.is_some() && hop.task == handoff.get(header::TASK)
    };
    // Prefer a task related to this send, then the shortest chain, so that nobody is refused for another worker's loop.
    let likeliness = |work: &&Assignment| (!work.items.iter().any(is_related), length(work));
    Ok(own.iter().min_by_key(likeliness).and_then(length))
}

/// Counts, for each task name that `is_wanted` accepts, the sends between agents since the person last sent that task.
pub fn sends_by_task(swarm: &Swarm, is_wanted: impl Fn(&str) -> bool) -> io::Result<HashMap<String, u32>> {
    let mut restarts = HashMap::new();
    let mut sends = Vec::new();
    for (role, mailbox) in swarm.everyone() {
        let recent = mailbox.query_index(|index| index.recent_sends(&role.name, MAX_RECENT_SENDS))?;
        let wanted = recent.into_iter().filter(|send| send.task.as_deref().is_some_and(&is_wanted));
        if swarm.project.is_human(&role.name) {
            restarts.extend(wanted.rev().map(|send| (send.task.clone(), send.created_at)));
        } else {
            sends.extend(wanted);
        }
    }
    let is_human = |name: &String| swarm.project.human().is_some_and(|human| human.name.as_str() == name);
    let mut counts: HashMap<String, u32> = HashMap::new();
    for send in sends.iter().filter(|send| !send.to.iter().all(is_human)) {
        if restarts.get(&send.task).is_none_or(|&restart| send.created_at > restart) {
            *counts.entry(send.task.clone().unwrap_or_default()).or_default() += 1;
        }
    }
    Ok(counts)
}
