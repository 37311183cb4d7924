//! Finding open mail that has reached `tasks.max_hops`.

use std::collections::BTreeMap;
use std::io;

use super::{Concern, Topic};
use crate::handoff::{Handoff, header};
use crate::queue::follow::lookup;
use crate::queue::send::hops;
use crate::queue::{Mailbox, Swarm};
use crate::store::Folder;
use crate::sys::text::quoted;

pub(super) fn find(swarm: &Swarm, readable: &[&Mailbox]) -> io::Result<Vec<Concern>> {
    let Some(most) = hops::limit(swarm) else { return Ok(Vec::new()) };
    let mut counts = hops::sends_by_task(swarm, |_| true)?;
    counts.retain(|_, count| *count >= most);
    let concern = |headers: Handoff| {
        let limit = "which is the limit (tasks.max_hops)";
        let (key, text) = match headers.get(header::TASK).and_then(|task| counts.get_key_value(task)) {
            Some((task, count)) => {
                let cure = "`cancel` it, or send it `--as human` to go on";
                (
                    task.as_str(),
                    format!("the task {} is looping: it has been sent {count} times, {limit}; {cure}", quoted(task)),
                )
            }
            None if headers.chain_length() >= most => {
                let (subject, id) = (quoted(headers.subject()), headers.id());
                (
                    id,
                    format!(
                        "{subject} is looping: it ends a chain of {most} handoffs, {limit}; see `handoff-fs trace`"
                    ),
                )
            }
            None => return None,
        };
        Some(Concern::keyed(None, Topic::Other, &format!("loop {key}"), text))
    };
    let with_agents: Vec<&Mailbox> = readable.iter().copied().filter(|mailbox| mailbox.has_agents()).collect();
    let open = lookup::stored_in(&with_agents, &[Folder::New, Folder::InProcess])?;
    let found = lookup::read_all_headers(&open.iter().collect::<Vec<_>>(), |_, headers| concern(headers))?;
    let by_key: BTreeMap<String, Concern> = found.into_iter().map(|concern| (concern.key.clone(), concern)).collect();
    Ok(by_key.into_values().collect())
}
