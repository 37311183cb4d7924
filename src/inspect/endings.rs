//! Finds the person's lines that have just ended, for one alert each. They are no problems, so `status` omits them.

use std::io;

use jiff::{SignedDuration, Timestamp};

use super::{Problem, ProblemKind};
use crate::handoff::{RoleName, Ticket};
use crate::queue::lines::{Lines, Node};
use crate::queue::mailbox::index::MAX_RECENT_SENDS;
use crate::queue::{Mailbox, Swarm};
use crate::sys::text::truncated;

pub(super) const KEY_PREFIX: &str = "LineEnded";
/// Mail that was sent longer ago is not followed, so that the daemon need not keep all mail in view.
const MAX_AGE: SignedDuration = SignedDuration::from_hours(30 * 24);
/// A line that has been still for longer is no news, as when `alert.command` has just been set.
const MAX_TIME_SINCE_END: SignedDuration = SignedDuration::from_hours(24);
const MAX_CHARS: usize = 500;

/// Returns an alert for each line that has just ended, of those that were sent from the person's `mailbox`.
pub fn of_persons_lines(swarm: &Swarm, mailbox: &Mailbox) -> io::Result<Vec<Problem>> {
    let now = swarm.clock.now();
    let sends = mailbox.query_index(|index| index.recent_sends(&RoleName::human(), MAX_RECENT_SENDS))?;
    let ids: Vec<&str> = sends.iter().map(|send| send.id.as_str()).filter(|id| is_followed(id, now)).collect();
    if ids.is_empty() || !swarm.policy.we_deliver() {
        return Ok(Vec::new());
    }
    let lines = Lines::of(swarm, &ids)?;
    let mut evaluation = lines.evaluate();
    let mut endings = Vec::new();
    for root in ids.iter().filter_map(|&id| lines.nodes.get(id)).filter(|_| lines.is_steady) {
        // An answer of the person's is part of the line that asked for it.
        if lines.with_ancestors(&root.mail.parents).iter().any(|above| above.mail.is_from_human) {
            continue;
        }
        let line = lines.with_descendants([&root.id]);
        let copies = || line.iter().flat_map(|mail| mail.copies()).filter(|copy| !copy.is_for_human);
        let has_led_to_more = line.iter().skip(1).any(|mail: &&Node| mail.mail.is_work);
        let is_news = copies().any(|copy| copy.stamped_at > Some(now - MAX_TIME_SINCE_END));
        if has_led_to_more
            && is_news
            && let Some(text) = evaluation.describe_end(root)?
        {
            // A line that is retried ends anew.
            let id = format!("{} {}", root.id, copies().map(|copy| copy.started_at).max().unwrap_or_default());
            let problem = Problem::new(ProblemKind::LineEnded, None, &text, "");
            endings.push(problem.with_summary(truncated(&text, MAX_CHARS)).with_id(id));
        }
    }
    Ok(endings)
}

/// Whether `key` is that of an ending which may be found again.
pub fn may_recur(key: &str, now: Timestamp) -> bool {
    key.strip_prefix(KEY_PREFIX).and_then(|rest| rest.split_whitespace().next()).is_some_and(|id| is_followed(id, now))
}

fn is_followed(id: &str, now: Timestamp) -> bool {
    Ticket::from_id(id).is_some_and(|(ticket, _)| ticket.time > now - MAX_AGE)
}
