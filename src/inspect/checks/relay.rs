//! A relay that is behind, and why.

use std::io;
use std::time::Duration;

use super::{Concern, Topic};
use crate::handoff::{RoleName, header};
use crate::inspect::relay_state::{Connection, RelayState};
use crate::project::Project;
use crate::queue::Mailbox;
use crate::queue::follow::lookup;
use crate::store::Folder;
use crate::sys::text::format_duration;

/// While all is well here, mail that has been on its way for this long is held up at the other end.
const TIME_TO_ARRIVE: Duration = Duration::from_secs(10);

/// What is wrong with this machine's relay.
pub fn faults(project: &Project) -> Vec<String> {
    if project.elsewhere().next().is_none() {
        return Vec::new();
    }
    match RelayState::of(&project.checkout) {
        (Connection::Stopped, RelayState { stopped_by: Some(error), .. }) => {
            vec![format!("the relay has stopped: {error}")]
        }
        (Connection::Stopped, _) => {
            vec!["the relay is not running, so no mail crosses to other machines; run `handoff-fs relay`".to_owned()]
        }
        (_, state) => state.troubles.into_values().map(|trouble| format!("the relay {trouble}")).collect(),
    }
}

/// The mail for a role elsewhere of which its machine has not yet told.
pub(super) fn backlog(project: &Project, mailbox: &Mailbox, role: &RoleName) -> io::Result<Option<Concern>> {
    let files = lookup::stored_in(&[mailbox], &[Folder::New])?;
    let waiting_since = lookup::read_all_headers(&files.iter().collect::<Vec<_>>(), |_, headers| {
        headers.time(header::RETRIED_AT).or(headers.time(header::ENQUEUED_AT)).filter(|_| headers.heard_at().is_none())
    })?;
    let Some(oldest) = waiting_since.iter().min() else { return Ok(None) };
    let age = mailbox.clock().now().duration_since(*oldest).unsigned_abs();
    let advice = match faults(project).is_empty() {
        true if age < TIME_TO_ARRIVE => return Ok(None),
        true => "; run `handoff-fs status` there",
        false => "",
    };
    let count =
        if waiting_since.len() == 1 { "1 handoff".to_owned() } else { format!("{} handoffs", waiting_since.len()) };
    let text = format!(
        "the relay is behind by {count}, which its machine has not confirmed for {}{advice}",
        format_duration(age)
    );
    Ok(Some(Concern::keyed(Some(role), Topic::Other, "relay", text)))
}
