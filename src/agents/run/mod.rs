//! `run`: a process for each task, with no tmux. Each role has a thread, and they share only the `Crew`.

mod attempt;
mod crew;
mod role;

use std::collections::HashSet;
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use signal_hook::iterator::Signals;

use self::crew::Crew;
use self::role::Runner;
use super::presence::Presence;
use super::presence::Serving;
use super::prompt::{self, Audience};
use crate::cli::commands::run::RunArgs;
use crate::cli::{NEEDS_ATTENTION, screen};
use crate::handoff::RoleName;
use crate::project::{Project, Role, attempt_logs};
use crate::service::client::instance;
use crate::swarmforge::Policy;

/// What is the same for every role.
struct Plan {
    project: Project,
    /// A program and its arguments.
    command: Vec<String>,
    timeout: Option<Duration>,
}

pub fn run(project: Project, options: RunArgs) -> Result<ExitCode> {
    Policy::of(&project.settings).require_own_delivery()?;
    let command = Some(options.command).filter(|words| !words.is_empty()).or(project.settings.run.command.clone());
    let command = command.context(
        "say what to start for each task: `handoff-fs run -- COMMAND`, or `command` under [run] in the settings",
    )?;
    let begun = |role: &Role| Ok((role.clone(), begin(&project, role)?));
    let first = project.roles_named(&options.roles)?.into_iter().map(begun).collect::<Result<Vec<_>>>()?;
    attempt_logs::prune(&project.checkout);
    instance::request_rescan(&project.checkout);

    let crew = Arc::new(Crew::new(options.until_idle));
    let (mut signals, to_stop) = (Signals::new([libc::SIGINT, libc::SIGTERM, libc::SIGHUP])?, crew.clone());
    thread::Builder::new()
        .name("signals".to_owned())
        .spawn(move || signals.forever().for_each(|_| to_stop.interrupt()))?;
    let plan = Plan { timeout: options.timeout.or(project.settings.run.timeout), project, command };
    let results = serve_all(&plan, &crew, first, &options.roles);
    instance::request_rescan(&plan.project.checkout);
    results.into_iter().collect::<Result<()>>()?;
    Ok(if options.until_idle && crew.has_failure() { NEEDS_ATTENTION.into() } else { ExitCode::SUCCESS })
}

/// Serves the roles in `first`, and any that `names` comes to stand for.
fn serve_all(plan: &Plan, crew: &Arc<Crew>, first: Vec<(Role, Serving)>, names: &[RoleName]) -> Vec<Result<()>> {
    const LOOK_FOR_ROLES: Duration = Duration::from_secs(1);
    let (mut new, mut refused) = (first, HashSet::new());
    thread::scope(|scope| {
        let mut threads = Vec::new();
        loop {
            // All have their seats before any starts, or the first could take the whole crew for idle.
            let seats: Vec<_> = new.iter().map(|_| crew.add_seat()).collect();
            for ((role, serving), seat) in new.drain(..).zip(seats) {
                let name = role.name.clone();
                threads.push((name, scope.spawn(move || Runner::new(plan, &role, seat).serve(serving))));
            }
            if crew.ends_within(LOOK_FOR_ROLES) {
                break;
            }
            let Ok(project) = Project::load(plan.project.checkout.clone()) else { continue };
            let is_named = |role: &&Role| {
                names.is_empty() || project.pools_of(&role.name).chain([&role.name]).any(|name| names.contains(name))
            };
            let is_served =
                |role: &Role| threads.iter().any(|(name, thread)| *name == role.name && !thread.is_finished());
            for role in project.roles.iter().filter(is_named).filter(|role| !is_served(role)) {
                match begin(&project, role) {
                    Ok(serving) => new.push((role.clone(), serving)),
                    Err(error) if refused.insert(error.to_string()) => _ = screen::warn(&format!("{error:#}")),
                    Err(_) => {}
                }
            }
        }
        threads
            .into_iter()
            .map(|(_, thread)| thread.join().unwrap_or_else(|_| Err(anyhow!("a thread failed"))))
            .collect()
    })
}

/// Everything that could be wrong with a role, before any task is claimed.
fn begin(project: &Project, role: &Role) -> Result<Serving> {
    ensure!(role.worktree.is_dir(), "the worktree of {} is missing; restore it with `git worktree add`", role.name);
    prompt::instructions(project, role, Audience::OneTask)?;
    let serving =
        Serving::begin(&project.checkout, &role.name).with_context(|| format!("cannot lock the role {}", role.name))?;
    let serving = serving.with_context(|| format!("another `handoff-fs run` is serving {} already", role.name))?;
    Presence::forget(&project.checkout, &role.name)?;
    Ok(serving)
}
