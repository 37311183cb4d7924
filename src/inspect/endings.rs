//! Finds the person's lines that have just ended, for one alert each. They are no problems, so `status` omits them.

use std::collections::HashSet;
use std::io;

use jiff::{SignedDuration, Timestamp};

use super::{Problem, ProblemKind};
use crate::handoff::{RoleName, Ticket};
use crate::queue::lines::{Id, Lines, Node};
use crate::queue::mailbox::index::MAX_RECENT_SENDS;
use crate::queue::{Mailbox, Swarm};
use crate::sys::text::truncated;

pub(super) const KEY_PREFIX: &str = "LineEnded";
/// Mail that was sent longer ago is not followed, so that the daemon need not keep all mail in view.
const MAX_AGE: SignedDuration = SignedDuration::from_hours(30 * 24);
/// A line that has been still for longer is no news, as when `alert.command` has just been set.
const MAX_TIME_SINCE_END: SignedDuration = SignedDuration::from_hours(24);
const MAX_CHARS: usize = 500;

#[derive(Default)]
pub struct Endings {
    /// An alert for each line that has just ended.
    pub alerts: Vec<Problem>,
    /// The mail of those lines.
    ended: HashSet<Id>,
    /// The mail of the lines in which no work is left, but whose last attempt or notice is still to end.
    about_to_end: HashSet<Id>,
}

impl Endings {
    /// Adds the lines that were sent from the person's `mailbox`.
    pub fn add(&mut self, swarm: &Swarm, mailbox: &Mailbox) -> io::Result<()> {
        let now = swarm.clock.now();
        let sends = mailbox.query_index(|index| index.recent_sends(&RoleName::human(), MAX_RECENT_SENDS))?;
        let ids: Vec<&str> = sends.iter().map(|send| send.id.as_str()).filter(|id| is_followed(id, now)).collect();
        if ids.is_empty() || !swarm.policy.we_deliver() {
            return Ok(());
        }
        let lines = Lines::of(swarm, &ids)?;
        if !lines.is_steady {
            return Ok(());
        }
        let mut evaluation = lines.evaluate();
        for root in ids.iter().filter_map(|&id| lines.nodes.get(id)).filter(|mail| is_request(&lines, mail)) {
            let line = lines.with_descendants([&root.id]);
            let copies = || line.iter().flat_map(|mail| mail.copies()).filter(|copy| !copy.is_for_human);
            let has_led_to_more = line.iter().skip(1).any(|mail| mail.mail.is_work);
            let is_news = copies().any(|copy| copy.stamped_at > Some(now - MAX_TIME_SINCE_END));
            if !has_led_to_more || !is_news || copies().any(|copy| copy.state.is_open()) {
                continue;
            }
            let ids_in_line = line.iter().map(|mail| mail.id.clone());
            let Some(text) = evaluation.describe_end(root)? else {
                self.about_to_end.extend(ids_in_line);
                continue;
            };
            self.ended.extend(ids_in_line);
            let mut summary = truncated(&text, MAX_CHARS);
            if evaluation.state(root).is_bad() {
                summary += "; see `handoff-fs report`";
            }
            // A line that is retried ends anew.
            let id = format!("{} {}", root.id, copies().map(|copy| copy.started_at).max().unwrap_or_default());
            self.alerts.push(Problem::new(ProblemKind::LineEnded, None, &text, "").with_summary(summary).with_id(id));
        }
        Ok(())
    }

    /// Whether `problem` is a failure or a notice in a line that has ended, so that the line's alert stands for it.
    pub fn cover(&self, problem: &Problem) -> bool {
        is_outcome_in(&self.ended, problem)
    }

    pub fn are_about_to_cover(&self, problem: &Problem) -> bool {
        is_outcome_in(&self.about_to_end, problem)
    }
}

fn is_outcome_in(ids: &HashSet<Id>, problem: &Problem) -> bool {
    let Some(mail) = &problem.mail else { return false };
    (problem.kind == ProblemKind::FailedWork || mail.is_notice) && ids.contains(mail.id.as_str())
}

/// Whether `mail` is a request of the person's. An answer of theirs is part of the line that asked for it.
pub(super) fn is_request(lines: &Lines, mail: &Node) -> bool {
    mail.mail.is_from_human
        && !mail.mail.is_notice
        && !lines.with_ancestors(&mail.mail.parents).iter().any(|above| above.mail.is_from_human)
}

/// Whether `key` is that of an ending which may be found again.
pub fn may_recur(key: &str, now: Timestamp) -> bool {
    key.strip_prefix(KEY_PREFIX).and_then(|rest| rest.split_whitespace().next()).is_some_and(|id| is_followed(id, now))
}

fn is_followed(id: &str, now: Timestamp) -> bool {
    Ticket::from_id(id).is_some_and(|(ticket, _)| ticket.time > now - MAX_AGE)
}
