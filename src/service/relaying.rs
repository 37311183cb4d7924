//! Serves the calls of the relay, which carries mail between machines. They work even without the `relay` feature.

use std::collections::BTreeMap;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Service;
use crate::handoff::{RemoteStatus, RoleName};
use crate::queue::work::elsewhere::{self, Heard};
use crate::queue::{self, CopyId, Forbidden, LockWait, Reception};
use crate::store::Entry;

/// A call from the relay to a mailbox. Every call is idempotent.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum RelayCall {
    /// Mark the mail at this path as having left for another machine, before it is published to the server.
    Depart(PathBuf),
    /// Move mail for another machine to `failed/`: it cannot be sent, or its departure at `left_at` was refused.
    GiveUp { id: String, left_at: Option<Timestamp>, reason: String },
    /// Update the local copies to the states that the other machine reports.
    Hear(Vec<RemoteStatus>),
    /// Store mail that has come for a role of this machine.
    Receive {
        has_commit: bool,
        #[serde(skip)]
        text: Vec<u8>,
    },
    /// Get the states of the relayed mail with these ids.
    Statuses(Vec<String>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum RelayResponse {
    Noted,
    /// The statuses of these ids were older than what is known, whose highest `serial` is `after`.
    Outdated {
        ids: Vec<String>,
        after: u64,
    },
    /// Whether the mail was marked as departed. False if it had been cancelled or moved.
    Departed(bool),
    Received(Reception),
    Statuses(Vec<RemoteStatus>),
}

pub fn answer(service: Service, role: &RoleName, call: &RelayCall, wait: LockWait) -> queue::Result<RelayResponse> {
    let Service { swarm, mailbox, .. } = service;
    let fits_mailbox = match call {
        RelayCall::Depart(_) | RelayCall::GiveUp { .. } | RelayCall::Hear(_) => mailbox.is_elsewhere(),
        RelayCall::Receive { .. } => {
            swarm.receiving_mailbox_of(role).is_some_and(|it| !it.is_elsewhere())
                && swarm.project.elsewhere().next().is_some()
        }
        RelayCall::Statuses(_) => true,
    };
    // Refuse a call that does not suit this mailbox: the relay may have read older or newer settings than the daemon.
    if !fits_mailbox {
        return Err(Forbidden::NotRelayed(role.clone()).into());
    }
    Ok(match call {
        RelayCall::Depart(path) if !Entry::of(path).is_arrival() => RelayResponse::Departed(false),
        RelayCall::Depart(path) => RelayResponse::Departed(elsewhere::mark_departed(&mut mailbox.lock(wait)?, path)?),
        RelayCall::GiveUp { id, left_at, reason } => {
            let copy = CopyId { id: id.clone(), role: role.clone() };
            let failed = elsewhere::bounce(&mut mailbox.lock(wait)?, &copy, *left_at, reason)?;
            service.send_notices(failed.as_slice());
            RelayResponse::Noted
        }
        RelayCall::Hear(statuses) => hear(service, statuses, wait)?,
        RelayCall::Receive { has_commit, text } => {
            RelayResponse::Received(elsewhere::receive(swarm, mailbox, role, text, *has_commit, wait)?)
        }
        RelayCall::Statuses(ids) => RelayResponse::Statuses(elsewhere::statuses(swarm, mailbox, role, ids)?),
    })
}

fn hear(service: Service, statuses: &[RemoteStatus], wait: LockWait) -> queue::Result<RelayResponse> {
    let mut outdated = BTreeMap::new();
    let mut first_error = None;
    for status in statuses {
        // A failure with no reason may still get one from its reader, so the daemon sends that notice later.
        let may_get_a_reason = status.progress.report().is_some_and(|report| report.lacks_reason());
        match service.mailbox.lock(wait).and_then(|mut locked| elsewhere::apply_status(&mut locked, status)) {
            Ok(Heard::News(path)) if !may_get_a_reason => service.send_notices(&[path]),
            Ok(Heard::Outdated(serial)) => _ = outdated.insert(status.id.clone(), serial),
            Ok(_) => {}
            // An error for one copy must not stop the others from being updated.
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    match (first_error, outdated.values().max()) {
        (Some(error), _) => Err(error),
        (None, Some(&after)) => Ok(RelayResponse::Outdated { ids: outdated.into_keys().collect(), after }),
        (None, None) => Ok(RelayResponse::Noted),
    }
}
