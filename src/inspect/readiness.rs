//! Finds what would spoil a night under `run`, so that the person hears of it in the evening.

use super::{Problem, count_by_key};
use crate::agents::run::check_exists;
use crate::project::run_record::is_any_role_served;
use crate::project::{Launch, Project, changed_files, git, name_some};

/// Whether the settings say what to start for any role, so that `up` is the way to start the swarm.
pub fn is_set_up_for_run(project: &Project) -> bool {
    launches(project).next().is_some()
}

fn launches(project: &Project) -> impl Iterator<Item = Launch> {
    project.roles.iter().filter_map(|role| project.run_settings(role, &[]).launch)
}

/// Returns what this machine lacks for the agent programs that the settings name.
pub fn before_start(project: &Project) -> Vec<Problem> {
    let agents = launches(project).filter_map(|launch| match launch {
        Launch::Agent(program) => Some(program),
        Launch::Command(_) => None,
    });
    let programs = count_by_key(agents, |program| program.name.to_owned());
    let mut problems = Vec::new();
    for (program, _) in programs.iter().filter(|(program, _)| check_exists(&Launch::Agent(program)).is_err()) {
        let text = format!("there is no `{}` on PATH, so no task can start", program.name);
        problems.push(Problem::of_swarm(&text, &format!("install {program}, and log in to it")));
    }
    if !programs.is_empty() && !git::has_identity(&project.checkout.root) {
        let cure = "set user.name and user.email with `git config --global`";
        problems.push(Problem::of_swarm("git does not know who you are, so no agent can commit", cure));
    }
    problems
}

/// Returns why a request that the person sends now would not start, or would start from other code than they see.
pub fn for_request(project: &Project) -> Vec<Problem> {
    let checkout = &project.checkout;
    let mut problems = Vec::new();
    if !is_any_role_served(checkout) {
        problems.push(Problem::of_swarm("no agent is running", "it waits until you run `handoff-fs up`"));
    }
    let cure = "if it needs that, `cancel` it, and send it again afterwards";
    if let Some(files) = changed_files(&checkout.root, None).ok().and_then(|changes| name_some(&changes)) {
        let text = format!("it starts from your HEAD, without what you have yet to commit in {files}");
        problems.push(Problem::of_swarm(&text, cure));
    }
    if let Some(land) = &project.settings.land
        && BranchState::of(project, &land.branch) == BranchState::Unmerged
    {
        let text = format!("it starts from your HEAD, without what you have yet to merge from {}", land.branch);
        problems.push(Problem::of_swarm(&text, cure));
    }
    problems
}

/// How the branch of `land` stands to the person's `HEAD`.
#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum BranchState {
    Missing,
    Unmerged,
    Merged,
}

impl BranchState {
    pub(super) fn of(project: &Project, branch: &str) -> Self {
        let repository = project.checkout.repository();
        match repository.commit_of_branch(branch) {
            Ok(Some(tip)) if repository.contains(&tip).unwrap_or(false) => Self::Merged,
            Ok(Some(_)) => Self::Unmerged,
            Ok(None) | Err(_) => Self::Missing,
        }
    }
}
