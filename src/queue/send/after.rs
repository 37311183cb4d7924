//! Checks a draft's `after`: which mail its names mean, and whether the wait could ever end.

use std::io;

use crate::handoff::{ProposedSend, RoleName, Ticket};
use crate::queue::follow::lookup::{self, Precision};
use crate::queue::follow::outcomes::Senders;
use crate::queue::lines::Lines;
use crate::queue::mailbox::index::MAX_RECENT_SENDS;
use crate::queue::mailbox::{Error, Mailbox, NoMatch, Result, Swarm};
use crate::store::Folder;
use crate::sys::text::quoted;

/// Returns the id that `name` means to `sender`: its latest mail of that task, or else the handoff with that ID.
pub(super) fn find(swarm: &Swarm, home: &Mailbox, sender: &RoleName, name: &str) -> Result<String> {
    // Another member of the sender's pool may have had its task before, and sent the mail.
    let pools = swarm.project.pools_of(sender);
    let senders = pools.flat_map(|pool| swarm.project.members_of(pool)).filter(|&member| member != sender);
    for role in [sender].into_iter().chain(senders) {
        let Some(mailbox) = swarm.mailbox_of(role) else { continue };
        let recent = match mailbox.query_index(|index| index.recent_sends(role, MAX_RECENT_SENDS)) {
            Err(_) if role != sender => continue,
            recent => recent?,
        };
        if let Some(send) = recent.iter().find(|send| send.task.as_deref() == Some(name) || send.id == name) {
            return Ok(send.id.clone());
        }
    }
    let id = lookup::id_from_argument(name);
    if exists(swarm, id)? {
        return Ok(id.to_owned());
    }
    match (Senders { swarm, home, roles: std::slice::from_ref(sender) }).resolve_ids(name, Precision::NumberOrSender) {
        Err(unknown @ Error::NoMatch(NoMatch::Unknown { .. })) => {
            let readable = swarm.present_mailboxes();
            // A part of an id has its sender's name. Without that, a mistyped task could match a stranger's mail.
            let files = if name.contains("_from_") { lookup::list_files(&readable, &Folder::ALL)? } else { Vec::new() };
            lookup::find_id(&files, name, Precision::WithNumber).map_err(|_| unknown)
        }
        ids => Ok(ids?.pop().ok_or(NoMatch::NothingSent)?),
    }
}

fn exists(swarm: &Swarm, id: &str) -> io::Result<bool> {
    Ok(Ticket::from_id(id).is_some() && Lines::of(swarm, &[id])?.nodes.get(id).is_some_and(|it| !it.files.is_empty()))
}

/// Fails, with the reason, if mail with these `parents` cannot wait as `send` asks.
pub(super) fn check(swarm: &Swarm, send: &ProposedSend, parents: &[String]) -> Result<(), String> {
    if send.after.is_empty() {
        return Ok(());
    }
    if let Some(role) = send.to.iter().find(|role| swarm.project.is_elsewhere(role.as_str())) {
        let cure = "send it once that has ended, which `defer` waits for";
        return Err(format!("after: {role} is on another machine, which the awaited commits would not reach; {cure}"));
    }
    let unreadable = |error: io::Error| format!("after: {error}; send it again");
    // A draft's names have been looked up already, but a finished handoff comes with ids.
    for id in send.after.iter().filter(|_| send.sealed.is_some()) {
        if !exists(swarm, id).map_err(unreadable)? {
            return Err(format!("after: no handoff has the id {}", quoted(id)));
        }
    }
    if parents.is_empty() {
        return Ok(());
    }
    let lines = Lines::of(swarm, send.after).map_err(unreadable)?;
    let is_parent = send.after.iter().find(|id| parents.iter().any(|parent| parent == **id)).map(|id| quoted(id));
    let circle = lines.evaluate().wait_for_itself(parents, send.after).map(|mail| quoted(&mail.mail.subject));
    match circle.or(is_parent) {
        Some(name) => Err(format!("after: {name} cannot end until this mail has, so this would wait for itself")),
        None => Ok(()),
    }
}
