//! `pause`, `resume`, `cancel`, `retry` and `move`: find the copies that are meant, and ask each one's mailbox.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};

use super::screen;
use crate::handoff::{Priority, Remark, RoleName};
use crate::inspect::history::find::{self, Search};
use crate::inspect::history::hops::{Hop, State};
use crate::inspect::snapshot::Snapshot;
use crate::project::Project;
use crate::queue::follow::lookup::{self, Match};
use crate::service::Agent;
use crate::service::request::{Call, Control};
use crate::store::Folder;
use crate::sys::text::{printable, quoted, truncated};

fn observe(project: Project) -> Result<Snapshot> {
    let snapshot = find::observe(project)?;
    snapshot.swarm.policy.require_own_delivery()?;
    Ok(snapshot)
}

fn agent(project: &Project, role: &RoleName) -> Result<Agent> {
    Ok(Agent::of_role(project, project.anyone(role)?))
}

pub fn pause(project: &Project, roles: &[RoleName], is_paused: bool) -> Result<()> {
    let named = project.roles_named(roles)?.into_iter().filter(|role| !roles.is_empty() || role.worktree.exists());
    let (control, token) =
        if is_paused { (Control::Pause { reason: None }, "PAUSED") } else { (Control::Resume, "RESUMED") };
    // One mailbox that is stuck must not keep the others going.
    let obey = |role: &RoleName| {
        agent(project, role)?.control(control.clone())?;
        screen::print(&format!("{token}: {role}\n"))
    };
    let results: Vec<Result<()>> = named.map(|role| obey(&role.name)).collect();
    results.into_iter().collect()
}

pub fn cancel(project: Project, subject: Option<&str>, only: Option<RoleName>, reason: Option<Remark>) -> Result<()> {
    let snapshot = observe(project)?;
    let (hops, found) = match subject {
        Some(subject) => {
            find::about(&snapshot, subject, Search::ArchiveLast).map(|(hops, found)| (hops, Some(found)))?
        }
        None => (find::in_folders(&snapshot, &[Folder::New, Folder::InProcess, Folder::Failed])?, None),
    };
    let hops = narrow(&snapshot, hops, found.as_ref(), only.as_ref())?;
    let is_for_cancelling = |hop: &&Hop| hop.state.is_open() || hop.state == State::GivenUp && !hop.is_cancelled;
    let chosen: Vec<&Hop> = hops.iter().filter(is_for_cancelling).collect();
    match subject {
        Some(_) if chosen.is_empty() && hops.iter().any(|hop| hop.state == State::Undelivered && hop.has_failed()) => {
            bail!(
                "it was not delivered, so there is no copy to cancel; `retry` it, or delete it from its sender's failed/"
            )
        }
        Some(subject) if chosen.is_empty() => bail!("there is nothing to cancel: {}", standing(subject, &hops)),
        None if chosen.is_empty() => screen::print("There is nothing to cancel.\n"),
        _ => apply(
            &snapshot,
            &chosen,
            |ids| Control::Cancel { ids, reason: reason.clone() },
            |hop| {
                if hop.state.is_open() { "CANCELLED" } else { "DISMISSED" }
            },
        ),
    }
}

pub fn retry(project: Project, subject: &str, only: Option<RoleName>) -> Result<()> {
    let snapshot = observe(project)?;
    let (hops, found) = find::about(&snapshot, subject, Search::ArchiveLast)?;
    let hops = narrow(&snapshot, hops, Some(&found), only.as_ref())?;
    let ids = where_it_stopped(&hops);
    let chosen = hops.iter().filter(|hop| ids.contains(&hop.id) && !matches!(hop.state, State::New | State::Moved));
    let (lacking, held): (Vec<&Hop>, Vec<&Hop>) = chosen.partition(|hop| hop.state == State::Undelivered);
    ensure!(!(lacking.is_empty() && held.is_empty()), "there is nothing to retry: {}", standing(subject, &hops));
    apply(&snapshot, &held, |ids| Control::Retry { ids }, |_| "RETRIED")?;
    let sends: BTreeMap<&String, &Hop> = lacking.iter().map(|&hop| (&hop.id, hop)).collect();
    for hop in sends.into_values() {
        let sender = agent(&snapshot.swarm.project, &hop.from.parse().map_err(anyhow::Error::msg)?)?;
        let sent = sender.send_by(Call::SendFile { path: hop.path_in_store.clone().into() })?;
        ensure!(sent.problems().is_empty(), "{} is still not with everyone: {}", hop.id, sent.problems().join("; "));
        lacking.iter().filter(|other| other.id == hop.id).try_for_each(|hop| report("DELIVERED", hop, ""))?;
    }
    Ok(())
}

/// Of a task's many handoffs, those that have failed, or else those in process, or else the last.
fn where_it_stopped(hops: &[Hop]) -> BTreeSet<&String> {
    let ids = |states: &[State]| hops.iter().filter(|hop| states.contains(&hop.state)).map(|hop| &hop.id).collect();
    let choices: [BTreeSet<&String>; 3] = [
        ids(&[State::GivenUp, State::Undelivered]),
        ids(&[State::InProcess]),
        hops.last().map(|hop| &hop.id).into_iter().collect(),
    ];
    choices.into_iter().find(|ids| !ids.is_empty()).unwrap_or_default()
}

pub fn move_mail(
    project: Project,
    id: &str,
    only: Option<RoleName>,
    to: Option<RoleName>,
    priority: Option<Priority>,
) -> Result<()> {
    to.iter().try_for_each(|role| project.addressee(role).map(drop))?;
    let snapshot = observe(project)?;
    let files = find::all_files(&snapshot)?;
    let found = Match::Id(lookup::find_id(&files, id)?);
    let hops = narrow(&snapshot, find::of_ids(&snapshot, files, &found.ids())?, Some(&found), only.as_ref())?;
    let waiting: Vec<&Hop> = hops.iter().filter(|hop| hop.state == State::New).collect();
    ensure!(!waiting.is_empty(), "only waiting mail can be moved, and {}; `retry` makes it wait", standing(id, &hops));
    if to.is_some() && waiting.len() > 1 {
        let roles: Vec<&str> = waiting.iter().map(|hop| hop.to.as_str()).collect();
        bail!("it waits for {}; say whose copy to move, with --role ROLE", roles.join(", "));
    }
    for hop in waiting {
        let (id, role) = (hop.id.clone(), hop.to.parse::<RoleName>().map_err(anyhow::Error::msg)?);
        let control = match (to.clone().filter(|to| *to != role), priority) {
            (Some(to), _) => Control::Redirect { id, to, priority },
            (None, Some(priority)) => Control::Reorder { id, priority },
            (None, None) => bail!("it waits for {role} already"),
        };
        agent(&snapshot.swarm.project, &role)?.control(control)?;
        let changes =
            [to.as_ref().map(|to| format!(" to {to}")), priority.map(|priority| format!(" at priority {priority}"))];
        report("MOVED", hop, &changes.into_iter().flatten().collect::<String>())?;
    }
    Ok(())
}

/// Notices are left out unless one is named, since they are how senders hear of what is done here.
fn narrow(snapshot: &Snapshot, mut hops: Vec<Hop>, found: Option<&Match>, only: Option<&RoleName>) -> Result<Vec<Hop>> {
    hops.retain(|hop| {
        !hop.is_notice || matches!(found, Some(Match::Id(_))) || hop.state == State::GivenUp && found.is_none()
    });
    if let Some(role) = only {
        let project = &snapshot.swarm.project;
        project.anyone(role)?;
        let has = |hop: &Hop, name: &RoleName| hop.to == name.as_str() || hop.holder.as_deref() == Some(name.as_str());
        hops.retain(|hop| project.members_of(role).iter().chain([role]).any(|name| has(hop, name)));
        ensure!(found.is_none() || !hops.is_empty(), "{role} has no copy of that; `handoff-fs trace` shows who has");
    }
    Ok(hops)
}

fn standing(subject: &str, hops: &[Hop]) -> String {
    let latest: Vec<String> =
        hops.iter().rev().take(3).map(|hop| format!("{} at {}", hop.state_word(), hop.to)).collect();
    format!("{} is {}", quoted(subject), latest.join(", "))
}

/// Gives a control to each role that has some of `hops`, and prints what it has done.
fn apply(
    snapshot: &Snapshot,
    hops: &[&Hop],
    control: impl Fn(Vec<String>) -> Control,
    token: impl Fn(&Hop) -> &'static str,
) -> Result<()> {
    /// The role's mailbox is locked for each call.
    const MAX_AT_ONCE: usize = 100;
    let mut by_role: BTreeMap<&String, Vec<&Hop>> = BTreeMap::new();
    hops.iter().for_each(|&hop| by_role.entry(&hop.to).or_default().push(hop));
    let apply_to = |role: &String, hops: &[&Hop]| -> Result<()> {
        let agent = agent(&snapshot.swarm.project, &role.parse().map_err(anyhow::Error::msg)?)?;
        let mut missed = Vec::new();
        // The mailbox would refuse a whole call for one of these, so each is asked for alone, and last.
        let (left, here): (Vec<&Hop>, Vec<&Hop>) = hops.iter().partition(|hop| hop.has_left && hop.state.is_open());
        for some in here.chunks(MAX_AT_ONCE).chain(left.chunks(1)) {
            let done = agent.control(control(some.iter().map(|hop| hop.id.clone()).collect()))?;
            some.iter().filter(|hop| done.contains(&hop.id)).try_for_each(|hop| report(token(hop), hop, ""))?;
            missed.extend(some.iter().filter(|hop| !done.contains(&hop.id)).map(|hop| hop.id.as_str()));
        }
        ensure!(
            missed.is_empty(),
            "{role} finished or lost this meanwhile, so it was left alone: {}",
            missed.join(", ")
        );
        Ok(())
    };
    let results: Vec<Result<()>> = by_role.iter().map(|(role, hops)| apply_to(role, hops)).collect();
    results.into_iter().collect()
}

fn report(token: &str, hop: &Hop, change: &str) -> Result<()> {
    screen::print(
        &(printable(&format!("{token}: {} {}{change} ({})", hop.id, hop.to, truncated(&hop.subject, 40))) + "\n"),
    )
}
