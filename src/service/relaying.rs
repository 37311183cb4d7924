//! Serves the calls of the relay, which carries mail between machines. They work even without the `relay` feature.

use std::collections::BTreeMap;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Service;
use crate::handoff::{RemoteStatus, RoleName};
use crate::queue::send::notices;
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
    Standings(Vec<String>),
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
    Standings(Vec<RemoteStatus>),
}

pub fn answer(service: Service, role: &RoleName, call: &RelayCall, wait: LockWait) -> queue::Result<RelayResponse> {
    let Service { swarm, mailbox, leave_to_daemon } = service;
    let fits_mailbox = match call {
        RelayCall::Depart(_) | RelayCall::GiveUp { .. } | RelayCall::Hear(_) => mailbox.is_elsewhere(),
        RelayCall::Receive { .. } => {
            swarm.receiving_mailbox_of(role).is_some_and(|it| !it.is_elsewhere())
                && swarm.project.elsewhere().next().is_some()
        }
        RelayCall::Standings(_) => true,
    };
    // Refuse a call that does not suit this mailbox: the relay may have read older or newer settings than the daemon.
    if !fits_mailbox {
        return Err(Forbidden::NotRelayed(role.clone()).into());
    }
    let send_notice = |changed: Option<PathBuf>| {
        notices::try_to_send(swarm, mailbox, changed.as_slice(), leave_to_daemon);
        RelayResponse::Noted
    };
    Ok(match call {
        RelayCall::Depart(path) => {
            RelayResponse::Departed(Entry::of(path).is_arrival() && elsewhere::mark_departed(mailbox, path, wait)?)
        }
        RelayCall::GiveUp { id, left_at, reason } => {
            let copy = CopyId { id: id.clone(), role: role.clone() };
            send_notice(elsewhere::bounce(mailbox, &copy, *left_at, reason, wait)?)
        }
        RelayCall::Hear(standings) => {
            let mut outdated = BTreeMap::new();
            let hear = |standing: &RemoteStatus| {
                // A failure with no reason may still get one from its reader, so the daemon sends that notice later.
                let may_get_a_reason = standing.progress.report().is_some_and(|report| report.lacks_reason());
                match elsewhere::apply_status(mailbox, standing, wait)? {
                    Heard::News(path) if !may_get_a_reason => _ = send_notice(Some(path)),
                    Heard::Outdated(serial) => _ = outdated.insert(standing.id.clone(), serial),
                    _ => {}
                }
                Ok(())
            };
            // An error for one copy must not stop the others from being updated.
            let heard: Vec<queue::Result<()>> = standings.iter().map(hear).collect();
            heard.into_iter().collect::<queue::Result<()>>()?;
            match outdated.values().max() {
                Some(&after) => RelayResponse::Outdated { ids: outdated.into_keys().collect(), after },
                None => RelayResponse::Noted,
            }
        }
        RelayCall::Receive { has_commit, text } => {
            RelayResponse::Received(elsewhere::receive(swarm, mailbox, role, text, *has_commit, wait)?)
        }
        RelayCall::Standings(ids) => RelayResponse::Standings(elsewhere::statuses(swarm, mailbox, role, ids)?),
    })
}
