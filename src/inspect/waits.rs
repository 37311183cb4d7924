//! What blocked and deferred mail waits for, and which failures are in hand, for `status` and its checks.

use std::collections::HashSet;
use std::io;

use serde::Serialize;

use super::Snapshot;
use crate::handoff::RoleName;
use crate::project::run_record::is_served_by_run;
use crate::queue::follow::state::notice_of;
use crate::queue::lines::{FollowUp, Lines, Node};
use crate::queue::mailbox::failed::FailedWork;
use crate::queue::{CopyId, CopyState, Mailbox, Swarm};

#[derive(Serialize)]
pub struct WaitingMail {
    #[serde(skip)]
    pub role: RoleName,
    #[serde(flatten)]
    pub mail: NamedMail,
    pub state: CopyState,
    /// The first handoff of each line that it still waits for.
    pub waits_for: Vec<NamedMail>,
}

#[derive(Serialize)]
pub struct NamedMail {
    id: String,
    pub subject: String,
}

impl NamedMail {
    fn of(mail: &Node) -> Self {
        Self { id: mail.id.to_string(), subject: mail.name().to_owned() }
    }
}

/// Returns all the blocked and deferred mail, oldest first.
pub(super) fn all(swarm: &Swarm) -> io::Result<Vec<WaitingMail>> {
    let lines = Lines::of(swarm, &[""; 0])?;
    let mut evaluation = lines.evaluate();
    let mut pending: Vec<&Node> = lines.pending.iter().filter_map(|id| lines.nodes.get(id)).collect();
    pending.sort_by_key(|mail| (mail.mail.created_at, &mail.id));
    let mut found = Vec::new();
    for mail in pending {
        for copy in mail.copies().filter(|copy| matches!(copy.state, CopyState::Blocked | CopyState::Deferred)) {
            let waits_for = evaluation.still_awaited_by(mail, copy).into_iter().map(NamedMail::of).collect();
            found.push(WaitingMail {
                role: copy.role.clone(),
                mail: NamedMail::of(mail),
                state: copy.state,
                waits_for,
            });
        }
    }
    Ok(found)
}

/// Removes from `failures`, which are in `mailbox`, those that need nothing of the person.
pub(super) fn retain_unattended(
    snapshot: &Snapshot,
    mailbox: &Mailbox,
    failures: &mut Vec<FailedWork>,
) -> io::Result<()> {
    failures.retain(|work| !work.report.failure.is_dealt_with());
    let roles = mailbox.roles();
    let kinds = &roles.settings.kinds;
    // Finding a line reads all the mail since it began, so leave out what no agent can hear of.
    let copy_if_heard = |work: &FailedWork| {
        let headers = work.headers.as_ref()?;
        let is_from_agent = headers.sender() != RoleName::human().as_str();
        let may_be_heard = is_from_agent && !kinds.parents_of(headers).is_empty()
            || notice_of(&snapshot.swarm, mailbox, headers, Some(&work.report)).is_some();
        may_be_heard.then_some(CopyId { id: headers.id().to_owned(), role: roles.owner(headers)?.clone() })
    };
    let in_hand = in_hand(&snapshot.swarm, &failures.iter().filter_map(copy_if_heard).collect::<Vec<_>>())?;
    failures.retain(|work| copy_if_heard(work).is_none_or(|copy| !in_hand.contains(&copy)));
    Ok(())
}

/// Returns those of the failed `copies` that have been followed up, or that an agent under `run` is still to see.
pub fn in_hand(swarm: &Swarm, copies: &[CopyId]) -> io::Result<HashSet<CopyId>> {
    if copies.is_empty() {
        return Ok(HashSet::new());
    }
    let project = &swarm.project;
    let lines = Lines::around(swarm, &copies.iter().map(|copy| &copy.id).collect::<Vec<_>>())?;
    let mut evaluation = lines.evaluate();
    let is_served =
        |name| project.members_of(name).iter().chain([name]).any(|it| is_served_by_run(&project.checkout, it));
    let is_in_hand = |copy: &&CopyId| match evaluation.follow_up_by_id(copy) {
        FollowUp::Done | FollowUp::UnderWay => true,
        FollowUp::Awaited(role) => is_served(role),
        FollowUp::None => false,
    };
    Ok(copies.iter().filter(is_in_hand).cloned().collect())
}
