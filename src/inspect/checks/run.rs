//! Checks of what `run` has put in place for all its roles.

use crate::inspect::problem::{Problem, REPAIR};
use crate::inspect::readiness;
use crate::inspect::snapshot::Snapshot;
use crate::project::git::shared_files;
use crate::project::holds::{self, Hold, HoldKind};
use crate::project::run_record::{RunRecord, is_any_role_served};

/// Finds what would keep `run` from working. One that is running has its own environment, and reports its own trouble.
pub fn machine_lacks(Snapshot { swarm, .. }: &Snapshot) -> Vec<Problem> {
    if is_any_role_served(&swarm.project.checkout) { Vec::new() } else { readiness::before_start(&swarm.project) }
}

/// Finds the limits and the budgets that keep tasks from starting.
pub fn holds(Snapshot { swarm, .. }: &Snapshot) -> Vec<Problem> {
    let now = swarm.clock.now();
    let problem = |hold: &Hold| {
        let cure = match hold.kind {
            HoldKind::Limit { .. } => "`handoff-fs resume` tries at once",
            HoldKind::Budget => "raise it to go on sooner",
        };
        Problem::of_swarm(&hold.describe(now), cure).with_id(format!("{:?}", hold.key))
    };
    holds::in_force(&swarm.project, now).iter().map(problem).collect()
}

pub fn failing_then(Snapshot { swarm, .. }: &Snapshot) -> Vec<Problem> {
    let project = &swarm.project;
    let has_then = project.settings.land.as_ref().is_some_and(|land| land.then.is_some());
    let Some(land) = project.land() else { return Vec::new() };
    if !has_then {
        return Vec::new();
    }
    let failure = RunRecord::load(&project.checkout, &land.name).then_failure;
    Vec::from_iter(failure.map(|text| Problem::stalled(&land.name, &text, "`run` tries it again").with_id("then")))
}

pub fn linked_git_files(Snapshot { swarm, .. }: &Snapshot) -> Vec<Problem> {
    let checkout = &swarm.project.checkout;
    let is_left = shared_files::are_any_linked(&checkout.git_dir) && !is_any_role_served(checkout);
    let text = "a `run` that was killed has left git's `config` and `packed-refs` as links";
    Vec::from_iter(is_left.then(|| Problem::of_swarm(text, REPAIR).repairable()))
}
