//! `tasks.max_hops`: detecting agents that pass work round in a loop.

use std::collections::HashMap;
use std::io;

use crate::handoff::{Handoff, ProposedSend, WorkerName, header};
use crate::queue::mailbox::index::MAX_RECENT_SENDS;
use crate::queue::mailbox::{Assignment, Item, Mailbox, Swarm};
use crate::store::{Folder, if_present};
use crate::sys::text::quoted;

/// The result of the loop check: a send's position in its chain of handoffs (if counted), or why it is refused.
type HopVerdict = Result<Option<u32>, String>;

pub(super) fn check(swarm: &Swarm, home: &Mailbox, worker: Option<&WorkerName>, hop: &ProposedSend) -> HopVerdict {
    let Some(max_hops) = limit(swarm) else { return Ok(None) };
    if swarm.project.is_human(hop.from) {
        return Ok(Some(0));
    }
    if hop.to.iter().all(|role| swarm.project.is_human(role)) {
        return Ok(None);
    }
    let unreadable = |error: io::Error| format!("the hops so far cannot be counted: {error}; send it again");
    let cure = "which is the limit (tasks.max_hops); this looks like a loop, so stop, and send a note to `human`";
    let was_sent = |id: &str| Ok(home.index()?.find(id, &[Folder::Sent], id.as_ref(), |_, _| true)?.is_some());
    if let Some(task) = hop.task
        && sends_by_task(swarm, |name| name == task).map_err(unreadable)?.values().any(|&count| count >= max_hops)
        && !hop.id.map_or(Ok(false), was_sent).map_err(unreadable)?
    {
        return Err(format!("the task {} has been sent {max_hops} times, {cure}", quoted(task)));
    }
    // Do not count the chain for a handoff that already has an id: no header can be added to it to store the count.
    if hop.id.is_some() {
        return Ok(None);
    }
    let before = hop_count(home, worker, hop).map_err(unreadable)?.max(hop.question.map(Handoff::chain_length));
    match before.unwrap_or(0) {
        length if length >= max_hops => Err(format!("{max_hops} handoffs in a row have each led to the next, {cure}")),
        length => Ok(Some(length + 1)),
    }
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
