//! The starting prompts that `init --agent` writes. The first role plans, the last reviews, and those between build.

use super::init::NewRole;
use crate::handoff::RoleName;

/// Returns the prompt of each role or pool. `has_land` says whether there is the address `land`.
pub(super) fn for_roles(wanted: &[NewRole], has_land: bool) -> Vec<(&RoleName, String)> {
    let names: Vec<&RoleName> = wanted.iter().map(|role| &role.name).collect();
    let destination = if has_land { RoleName::land() } else { RoleName::human() };
    match names.as_slice() {
        [] => Vec::new(),
        [only] => vec![(only, builder(&destination))],
        [first, last] => vec![(first, planner_who_builds(last)), (last, reviewer(&destination))],
        [first, between @ .., last] => {
            let builders = between.iter().map(|&name| (name, builder(last)));
            [(*first, planner(between)), (*last, reviewer(&destination))].into_iter().chain(builders).collect()
        }
    }
}

const WHEN_BACK: &str = "\
When the task comes back, read the results, and check that the whole request is met.
If something is missing or has failed, send more, and defer again. Otherwise end the task with `done`.
If the request is too unclear to start on, ask `human`, and defer.
";

fn planner(builders: &[&RoleName]) -> String {
    format!(
        "\
You plan, and write no code. Split the request into parts that can each be built and tested alone.
Send each part to {} under a task name of its own, and say how to tell that it works.
Use `--after` for a part that needs another's code. Then defer.
{WHEN_BACK}",
        RoleName::join(builders.iter().copied(), " or ")
    )
}

fn planner_who_builds(reviewer: &RoleName) -> String {
    format!(
        "\
You plan and build. Build what is asked, with tests, and run them.
Commit, send the commit to {reviewer}, and defer.
{WHEN_BACK}"
    )
}

fn builder(next: &RoleName) -> String {
    format!(
        "\
You build. Do what the task asks and no more, with tests, and run them.
Commit, send the commit to {next} under the same task name, and end your task with `done`.
If you are told that your work has failed, mend it, and send it again in the same way.
"
    )
}

fn reviewer(destination: &RoleName) -> String {
    format!(
        "\
You review. Read the change, and run the tests.
If it is right, send the commit to {destination} under the same task name, and end your task with `done`.
If it is not, end your task with `fail`, and say what has to change. Its sender mends it.
If you are told that it has failed to land, merge the branch, mend it, and send it again with `--priority 10`,
so that it lands before the branch has moved on.
"
    )
}
