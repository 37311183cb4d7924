//! What a relay asks of a mailbox. Every build answers, so the daemon need not have the feature.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Service;
use crate::handoff::{RemoteStatus, RoleName};
use crate::queue::send::notices;
use crate::queue::work::elsewhere;
use crate::queue::work::relayed::{self, Reception};
use crate::queue::{self, CopyId, Forbidden, LockWait};
use crate::store::Entry;

/// Doing any of these twice is as doing it once.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum RelayCall {
    /// The mail that waits at this path for a role elsewhere is about to be offered.
    Depart(PathBuf),
    /// Such mail cannot go, or was refused when it went at `left_at`.
    GiveUp { id: String, left_at: Option<Timestamp>, reason: String },
    /// This is how such mail stands on the other machine.
    Hear(Vec<RemoteStatus>),
    /// Mail has come for a role of this machine.
    Receive {
        has_commit: bool,
        #[serde(skip)]
        text: Vec<u8>,
    },
    /// How the mail with these ids stands that came for such a role.
    Standings(Vec<String>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum RelayResponse {
    Noted,
    /// False if it had been cancelled or moved.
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
    let is_in_its_place = match call {
        RelayCall::Depart(_) | RelayCall::GiveUp { .. } | RelayCall::Hear(_) => mailbox.is_elsewhere(),
        RelayCall::Receive { .. } => {
            swarm.address_of(role).is_some_and(|it| !it.is_elsewhere()) && swarm.project.elsewhere().next().is_some()
        }
        RelayCall::Standings(_) => true,
    };
    // The relay and the daemon do not read the settings at the same moment.
    if !is_in_its_place {
        return Err(Forbidden::NotRelayed(role.clone()).into());
    }
    let tell_of_end = |changed: Option<PathBuf>| {
        notices::try_to_send(swarm, mailbox, changed.as_slice(), leave_to_daemon);
        RelayResponse::Noted
    };
    Ok(match call {
        RelayCall::Depart(path) => {
            RelayResponse::Departed(Entry::of(path).is_arrival() && elsewhere::depart(mailbox, path, lock_wait)?)
        }
        RelayCall::GiveUp { id, left_at, reason } => {
            let copy = CopyId { id: id.clone(), role: role.clone() };
            tell_of_end(elsewhere::give_up(mailbox, &copy, *left_at, reason, lock_wait)?)
        }
        RelayCall::Hear(standings) => {
            let hear = |standing: &RemoteStatus| {
                // After `mv` to `failed/`, the reader may yet add its reason. The daemon waits for that.
                let may_get_a_reason = standing.progress.report().is_some_and(|report| report.lacks_reason());
                tell_of_end(elsewhere::hear(mailbox, standing, lock_wait)?.filter(|_| !may_get_a_reason));
                Ok(())
            };
            // One that fails must not keep the others from being heard.
            let heard: Vec<queue::Result<()>> = standings.iter().map(hear).collect();
            heard.into_iter().collect::<queue::Result<()>>().map(|()| RelayResponse::Noted)?
        }
        RelayCall::Receive { has_commit, text } => {
            RelayResponse::Received(relayed::receive(swarm, mailbox, role, text, *has_commit, lock_wait)?)
        }
        RelayCall::Standings(ids) => RelayResponse::Standings(relayed::standings(swarm, mailbox, role, ids)?),
    })
}
