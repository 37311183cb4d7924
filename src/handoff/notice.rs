//! The note that tells a sender how its mail has ended.

use jiff::Timestamp;

use super::message::stamp;
use super::name::Ticket;
use super::{Handoff, MAX_VALUE_CHARS, NOTE, RoleName, Sealed, header};
use crate::sys::text::{printable, truncated};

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
