//! Selects the mail that the commands `cancel`, `retry` and `move` act on.
//! Open notices are left out unless one is named by its id, since they are how senders learn of a cancellation.

use anyhow::{Context, Result, bail, ensure};

use super::Hop;
use super::find::{self, ArchiveSearch};
use crate::handoff::{Failure, RoleName};
use crate::inspect::snapshot::Snapshot;
use crate::inspect::waits;
use crate::project::Project;
use crate::queue::CopyState::{Blocked, Deferred, Failed, Moved, NotHeld, Waiting, Working};
use crate::queue::follow::lookup::{self, Precision};
use crate::queue::{CopyId, Swarm};
use crate::store::Folder;
use crate::sys::text::quoted;

/// Returns the hops of all open and failed mail. `only` limits them to one role's.
pub fn all(snapshot: &Snapshot, only: Option<&RoleName>) -> Result<Vec<Hop>> {
    let mut hops = find::in_folders(snapshot, &[Folder::Blocked, Folder::New, Folder::InProcess, Folder::Failed])?;
    hops.retain(|hop| !hop.is_notice || hop.state == Failed);
    only_role(&snapshot.swarm.project, hops, only, false)
}

/// Returns the hops for `subject`, a task name or a handoff id. `only` limits them to one role's.
pub fn by_task_or_id(snapshot: &Snapshot, subject: &str, only: Option<&RoleName>) -> Result<Vec<Hop>> {
    let (mut hops, found) = find::by_task_or_id(snapshot, subject, ArchiveSearch::AsFallback, Precision::WithNumber)?;
    hops.retain(|hop| !hop.is_notice || !found.is_task);
    only_role(&snapshot.swarm.project, hops, only, true)
}

pub fn by_id(snapshot: &Snapshot, id: &str, only: Option<&RoleName>) -> Result<Vec<Hop>> {
    let files = find::current_files(snapshot)?;
    let id = lookup::find_id(&files, id, Precision::WithNumber)?;
    only_role(&snapshot.swarm.project, find::hops_with_ids(snapshot, files, &[id].into())?, only, true)
}

/// Keeps the hops of the role `only`, or of its members if it is a pool.
pub fn only_role(project: &Project, mut hops: Vec<Hop>, only: Option<&RoleName>, must_match: bool) -> Result<Vec<Hop>> {
    let Some(role) = only else { return Ok(hops) };
    project.mailbox_owner(role)?;
    let has = |hop: &Hop, name: &RoleName| hop.to == name.as_str() || hop.holder.as_deref() == Some(name.as_str());
    hops.retain(|hop| project.members_of(role).iter().chain([role]).any(|name| has(hop, name)));
    ensure!(!must_match || !hops.is_empty(), "{role} has no copy of that; `handoff-fs trace` shows who has");
    Ok(hops)
}

/// Picks the hops to cancel: open mail, and failures not yet dismissed. Fails if `subject` is given and has none.
pub fn to_cancel<'a>(hops: &'a [Hop], subject: Option<&str>) -> Result<Vec<&'a Hop>> {
    let can_cancel =
        |hop: &&Hop| hop.state.is_open() || hop.state == Failed && !hop.is_cancelled && !hop.is_followed_up();
    let chosen: Vec<&Hop> = hops.iter().filter(can_cancel).collect();
    if chosen.is_empty()
        && let Some(subject) = subject
    {
        ensure!(
            !hops.iter().any(|hop| hop.state == NotHeld && hop.has_failed()),
            "it was not delivered, so there is no copy to cancel; `retry` it, or delete it from its sender's failed/"
        );
        bail!("there is nothing to cancel: {}", describe(subject, hops));
    }
    Ok(chosen)
}

/// Picks the hops to retry: the copies that failed, or else those in process, or else those of the last handoff.
/// Mail that never started comes back with the failure that stopped it, so it is picked only if nothing else has failed.
pub fn to_retry<'a>(hops: &'a [Hop], subject: &str) -> Result<Vec<&'a Hop>> {
    let is_last = |hop: &Hop| hops.last().is_some_and(|last| last.id == hop.id);
    let choices: [&dyn Fn(&Hop) -> bool; 5] = [
        &|hop| matches!(hop.state, Failed | NotHeld) && !hop.is_followed_up() && !is_not_started(hop),
        &is_not_started,
        &|hop| hop.state == Working,
        &|hop| is_last(hop) && hop.state == Failed,
        &|hop| is_last(hop) && !(is_queued(hop) || hop.state == Moved),
    ];
    let mut chosen = choices.iter().map(|is_wanted| Vec::from_iter(hops.iter().filter(|hop| is_wanted(hop))));
    chosen
        .find(|hops| !hops.is_empty())
        .with_context(|| format!("there is nothing to retry: {}", describe(subject, hops)))
}

fn is_not_started(hop: &Hop) -> bool {
    hop.failure() == Some(Failure::NotStarted)
}

fn is_queued(hop: &Hop) -> bool {
    matches!(hop.state, Waiting | Blocked | Deferred)
}

/// Picks the hops that have a `!` line for failing: failed work that nobody has in hand, and undelivered mail.
/// A confined agent has no `swarm` to look at.
pub fn all_failed<'a>(swarm: Option<&Swarm>, hops: &'a [Hop]) -> Result<Vec<&'a Hop>> {
    let mut failed: Vec<&Hop> = hops.iter().filter(|hop| hop.needs_attention() && !is_not_started(hop)).collect();
    let copies: Vec<CopyId> = failed.iter().filter(|hop| hop.state == Failed).filter_map(|hop| hop.copy()).collect();
    let in_hand = swarm.map(|swarm| waits::in_hand(swarm, &copies)).transpose()?.unwrap_or_default();
    failed.retain(|hop| hop.copy().is_none_or(|copy| !in_hand.contains(&copy)));
    if failed.is_empty() {
        failed.extend(hops.iter().filter(|hop| is_not_started(hop)));
    }
    Ok(failed)
}

/// Picks the hops that `move` acts on: those still waiting. With `changes_role`, there must be exactly one.
pub fn to_move<'a>(hops: &'a [Hop], id: &str, changes_role: bool) -> Result<Vec<&'a Hop>> {
    let waiting: Vec<&Hop> = hops.iter().filter(|hop| is_queued(hop)).collect();
    ensure!(!waiting.is_empty(), "only waiting mail can be moved, and {}; `retry` makes it wait", describe(id, hops));
    if changes_role && waiting.len() > 1 {
        let roles: Vec<&str> = waiting.iter().map(|hop| hop.to.as_str()).collect();
        bail!("it waits for {}; say whose copy to move, with --role ROLE", roles.join(", "));
    }
    Ok(waiting)
}

/// Describes the latest hops of `subject`, for an error message.
fn describe(subject: &str, hops: &[Hop]) -> String {
    let latest = hops.iter().rev().take(3).map(|hop| format!("{} at {}", hop.state_word(), hop.to));
    format!("{} is {}", quoted(subject), latest.collect::<Vec<_>>().join(", "))
}
