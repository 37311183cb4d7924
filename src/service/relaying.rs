//! What a relay asks of a mailbox. Every build serves these calls, so the daemon need not have the feature `relay`.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Service;
use crate::handoff::{RemoteStatus, RoleName};
use crate::queue::send::notices;
use crate::queue::work::elsewhere;
use crate::queue::{self, CopyId, Forbidden, LockWait, Reception};
use crate::store::Entry;

/// Every call is idempotent.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum RelayCall {
    /// Stamp the mail at this path, which waits for a role elsewhere, before it is offered to the server.
    Depart(PathBuf),
    /// Fail mail for a role elsewhere that cannot be sent, or that was refused when it left at `left_at`.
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
    /// False if the mail had been cancelled or moved.
    Departed(bool),
    Received(Reception),
    Standings(Vec<RemoteStatus>),
}

pub(super) fn answer(
    service: Service,
    role: &RoleName,
    call: &RelayCall,
    lock_wait: LockWait,
) -> queue::Result<RelayResponse> {
    let Service { swarm, mailbox, leave_to_daemon } = service;
    let fits_mailbox = match call {
        RelayCall::Depart(_) | RelayCall::GiveUp { .. } | RelayCall::Hear(_) => mailbox.is_elsewhere(),
        RelayCall::Receive { .. } => {
            swarm.receiving_mailbox_of(role).is_some_and(|it| !it.is_elsewhere())
                && swarm.project.elsewhere().next().is_some()
        }
        RelayCall::Standings(_) => true,
    };
    // The relay and the daemon do not read the settings at the same moment.
    if !fits_mailbox {
        return Err(Forbidden::NotRelayed(role.clone()).into());
    }
    let send_notice = |changed: Option<PathBuf>| {
        notices::try_to_send(swarm, mailbox, changed.as_slice(), leave_to_daemon);
        RelayResponse::Noted
    };
    Ok(match call {
        RelayCall::Depart(path) => {
            RelayResponse::Departed(Entry::of(path).is_arrival() && elsewhere::mark_departed(mailbox, path, lock_wait)?)
        }
        RelayCall::GiveUp { id, left_at, reason } => {
            let copy = CopyId { id: id.clone(), role: role.clone() };
            send_notice(elsewhere::bounce(mailbox, &copy, *left_at, reason, lock_wait)?)
        }
        RelayCall::Hear(standings) => {
            let hear = |standing: &RemoteStatus| {
                // After `mv` to `failed/`, the reader may yet add its reason. The daemon waits for that.
                let may_get_a_reason = standing.progress.report().is_some_and(|report| report.lacks_reason());
                let changed = elsewhere::apply_status(mailbox, standing, lock_wait)?;
                if !may_get_a_reason {
                    send_notice(changed);
                }
                Ok(())
            };
            // An error for one copy must not stop the others from being updated.
            let heard: Vec<queue::Result<()>> = standings.iter().map(hear).collect();
            heard.into_iter().collect::<queue::Result<()>>().map(|()| RelayResponse::Noted)?
        }
        RelayCall::Receive { has_commit, text } => {
            RelayResponse::Received(elsewhere::receive(swarm, mailbox, role, text, *has_commit, lock_wait)?)
        }
        RelayCall::Standings(ids) => RelayResponse::Standings(elsewhere::statuses(swarm, mailbox, role, ids)?),
    })
}
