//! Helpers for commands such as `cancel` and `retry`: reading the mailboxes, and sending a control to each role.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::screen;
use crate::handoff::RoleName;
use crate::inspect::history::targets;
use crate::inspect::{Hop, Snapshot};
use crate::project::Project;
use crate::project::run_record::AttemptId;
use crate::queue::follow::lookup::names_id;
use crate::service::{Access, Agent, Call, Control, Error, MailFilter};
use crate::sys::text::{printable, truncated};

/// Takes a snapshot, and warns of each mailbox that cannot be read.
pub fn snapshot(project: Project) -> Result<Snapshot> {
    let snapshot = Snapshot::new(project)?;
    for (mailbox, _) in snapshot.mailboxes.iter().filter(|(_, access)| access.hides_mail()) {
        screen::warn(&format!("{} is left out; run `handoff-fs doctor`", mailbox.path().display()))?;
    }
    Ok(snapshot)
}

/// Takes a snapshot for a command that changes mail, which is refused while SwarmForge's daemon delivers.
pub fn snapshot_for_change(project: Project) -> Result<Snapshot> {
    let snapshot = snapshot(project)?;
    snapshot.swarm.policy.require_own_delivery()?;
    Ok(snapshot)
}

/// The mail that `cancel`, `retry` or `move` names.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    All,
    TaskOrId(&'a str),
    Id(&'a str),
}

pub struct Found {
    pub hops: Vec<Hop>,
    /// `None` for a confined agent.
    pub snapshot: Option<Snapshot>,
}

/// Returns the hops of `subject`, or only the role's if `only` is given. A confined agent finds only its own lines.
pub fn find(project: &Project, subject: Subject, only: Option<&RoleName>) -> Result<Found> {
    if let Some(agent) = confined_agent(project)? {
        let name = match subject {
            Subject::All => None,
            Subject::TaskOrId(name) | Subject::Id(name) => Some(name),
        };
        let of_others = agent.others_in_lines(name)?;
        let mut outcomes = match agent.outcomes_by(Call::PeekOutcomes(MailFilter::of(name))) {
            Err(Error::NoMatch { .. }) if !of_others.is_empty() => Vec::new(),
            sent => sent.context(Error::Confined)?.outcomes,
        };
        // A look at outcomes takes any part of an id, which is too little for a change.
        outcomes.retain(|it| name.is_none_or(|name| it.task.as_deref() == Some(name) || names_id(name, &it.id)));
        ensure!(name.is_none() || !(outcomes.is_empty() && of_others.is_empty()), Error::Confined);
        outcomes.extend(of_others);
        outcomes.sort_by_key(|outcome| outcome.created_at);
        let hops = outcomes.into_iter().filter_map(Hop::from_outcome).collect();
        return Ok(Found { hops: targets::only_role(project, hops, only, name.is_some())?, snapshot: None });
    }
    let snapshot = snapshot_for_change(project.clone())?;
    let hops = match subject {
        Subject::All => targets::all(&snapshot, only),
        Subject::TaskOrId(name) => targets::by_task_or_id(&snapshot, name, only),
        Subject::Id(id) => targets::by_id(&snapshot, id, only),
    };
    Ok(Found { hops: hops?, snapshot: Some(snapshot) })
}

/// Returns an agent for a call that is about any mailbox. A mount reaches the daemon even from a sandbox.
pub fn any_agent(project: &Project, snapshot: Option<&Snapshot>) -> Result<Agent> {
    let Some(Snapshot { mailboxes, .. }) = snapshot else { return Ok(Agent::open(&project.checkout.root)?) };
    let readable = mailboxes.iter().filter(|(_, access)| access.is_readable());
    let best = readable.max_by_key(|(_, access)| matches!(access, Access::Mounted { .. }));
    let role = best.and_then(|(mailbox, _)| mailbox.roles().roles.first().cloned()).or(project.roles.first().cloned());
    Ok(Agent::of_role(project, &role.context("there is no role")?))
}

/// Returns the caller's own role, if it is confined.
fn confined_agent(project: &Project) -> Result<Option<Agent>> {
    let is_confined = AttemptId::confining_this_process(&project.checkout).is_some();
    Ok(is_confined.then(|| Agent::open(&project.checkout.root)).transpose()?)
}

/// Applies `control` to mail that `holder` has. A confined agent cannot reach that mailbox, so it asks through its own.
pub fn send(project: &Project, holder: &str, control: Control) -> Result<Vec<String>> {
    Ok(match confined_agent(project)? {
        Some(own) => {
            own.control_by(Call::ControlSent { holder: holder.parse().map_err(anyhow::Error::msg)?, control })?
        }
        None => agent(project, holder)?.control(control)?,
    })
}

pub fn agent(project: &Project, role: &str) -> Result<Agent> {
    Ok(Agent::of_role(project, project.mailbox_owner(&role.parse().map_err(anyhow::Error::msg)?)?))
}

/// Applies a control, such as cancel or retry, to `hops`, role by role. Prints a line starting with `label` for each.
pub fn apply(
    project: &Project,
    hops: &[&Hop],
    control: impl Fn(Vec<String>) -> Control,
    label: impl Fn(&Hop) -> &'static str,
) -> Result<()> {
    /// The most ids to send in one call, which limits how long the role's mailbox stays locked.
    const MAX_AT_ONCE: usize = 100;
    let mut by_role: BTreeMap<&String, Vec<&Hop>> = BTreeMap::new();
    hops.iter().for_each(|&hop| by_role.entry(&hop.to).or_default().push(hop));
    let apply_to = |role: &str, hops: &[&Hop]| -> Result<()> {
        let mut missed = Vec::new();
        // Mail already relayed to another machine fails the whole call, so send each such id alone, after the rest.
        let (left, here): (Vec<&Hop>, Vec<&Hop>) = hops.iter().partition(|hop| hop.has_left && hop.state.is_open());
        for chunk in here.chunks(MAX_AT_ONCE).chain(left.chunks(1)) {
            let done = send(project, role, control(chunk.iter().map(|hop| hop.id.clone()).collect()))?;
            chunk.iter().filter(|hop| done.contains(&hop.id)).try_for_each(|hop| print_hop(label(hop), hop, ""))?;
            missed.extend(chunk.iter().filter(|hop| !done.contains(&hop.id)).map(|hop| hop.id.as_str()));
        }
        let ids = missed.join(", ");
        ensure!(missed.is_empty(), "{role} finished or lost this meanwhile, so it was left alone: {ids}");
        Ok(())
    };
    let results: Vec<Result<()>> = by_role.iter().map(|(role, hops)| apply_to(role, hops)).collect();
    results.into_iter().collect()
}

pub fn print_hop(label: &str, hop: &Hop, change: &str) -> Result<()> {
    print_copy(label, &hop.id, &format!("{}{change}", hop.to), &hop.subject)
}

pub fn print_copy(label: &str, id: &str, role: &str, subject: &str) -> Result<()> {
    let line = format!("{label}: {id} {role} ({})", truncated(subject, 40));
    screen::print(&(printable(&line) + "\n"))
}
