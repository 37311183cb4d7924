//! Writes notices: the notes that tell a sender how its mail has ended.

use jiff::Timestamp;

use super::{Draft, Handoff, Kinds, MAX_VALUE_CHARS, NOTE, RoleName, Sealed, Ticket, header};
use crate::sys::text::{printable, truncated};

/// The end of one copy of a handoff, of which its sender is to be told.
pub struct Notice<'a> {
    pub copy: &'a Handoff,
    /// The role that has the copy.
    pub holder: RoleName,
    pub sender: RoleName,
    /// Why the copy has failed, or `None` if it is done.
    pub reason: Option<String>,
}

impl Notice<'_> {
    /// The id is derived from the copy's stamps, so a second notice of the same ending is dropped as a duplicate.
    pub fn id(&self) -> String {
        self.ticket().id(&self.holder)
    }

    fn state(&self) -> &'static str {
        if self.reason.is_some() { "failed" } else { "done" }
    }

    fn ticket(&self) -> Ticket {
        let Self { copy, holder, .. } = self;
        let stamps = [header::CREATED_AT, header::ENQUEUED_AT, header::RETRIED_AT, header::DEQUEUED_AT];
        let last_step = stamps.iter().filter_map(|name| copy.time(name)).max().unwrap_or_default();
        let claim = stamps.map(|name| copy.get(name).unwrap_or_default()).join(" ");
        Ticket::for_notice(last_step, &format!("{} {holder} {} {claim}", copy.id(), self.state()))
    }

    /// `base` is the commit at which the work stopped. `advice` is added to the body.
    pub fn seal(&self, kinds: &Kinds, base: Option<&str>, advice: &str, now: Timestamp) -> Sealed {
        let Self { copy, holder, sender, reason } = self;
        let state = self.state();
        let detail = reason.clone().or_else(|| copy.result());
        let outcome = detail.map_or(state.to_owned(), |detail| format!("{state}: {}", printable(&detail)));
        let mut draft = Draft::new(holder, vec![sender.clone()], copy.priority(), NOTE);
        draft.handoff.set(header::MESSAGE, truncated(&outcome, MAX_VALUE_CHARS));
        draft.handoff.set(header::RE, printable(copy.id()));
        draft.handoff.mark_reply_to(copy, kinds);
        draft.handoff.set(header::NOTICE_STATE, state);
        draft.handoff.set(header::PARENT, printable(copy.id()));
        draft.handoff.set_or_remove(header::BASE, base.map(printable));
        let mut notice = draft.seal(self.ticket(), now);
        for inherited in [header::TASK, header::CHAIN_LENGTH] {
            notice.handoff.set_or_remove(inherited, copy.get(inherited).map(printable));
        }
        let subject = printable(copy.subject());
        notice.handoff.body = format!("Your handoff to {holder}, \"{subject}\", has ended.\n{outcome}\n{advice}");
        notice
    }
}
