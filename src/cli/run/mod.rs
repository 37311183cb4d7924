//! `run`: a process for each task, with no tmux. Each role has a thread, and they share only the `Crew`.

mod attempt;
mod crew;
mod role;

use std::process::ExitCode;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use signal_hook::iterator::Signals;

use self::crew::Crew;
use self::role::Runner;
use super::NEEDS_ATTENTION;
use super::arguments::RunOptions;
use super::prompt::{self, Audience};
use crate::agents::output;
use crate::agents::presence::Presence;
use crate::agents::serving::Serving;
use crate::handoff::RoleName;
use crate::instance;
use crate::legacy::Policy;
use crate::project::{Project, Role};

/// What is the same for every role.
struct Plan {
    project: Project,
    /// A program and its arguments.
    command: Vec<String>,
    timeout: Option<Duration>,
}

pub fn run(project: Project, options: RunOptions) -> Result<ExitCode> {
    if let Some(refusal) = Policy::of(&project.settings).refusal() {
        bail!(refusal);
    }
    let command = Some(options.command).filter(|words| !words.is_empty()).or(project.settings.run.command.clone());
    let command = command.context(
        "say what to start for each task: `handoff-fs run -- COMMAND`, or `command` under [run] in the settings",
    )?;
    let roles = chosen(&project, &options.roles)?;
    let serving = roles.iter().map(|role| begin(&project, role)).collect::<Result<Vec<_>>>()?;
    output::prune(&project.checkout);
    instance::nudge(&project.checkout);

    let crew = Arc::new(Crew::new(roles.len(), options.until_idle));
    let (mut signals, to_stop) = (Signals::new([libc::SIGINT, libc::SIGTERM, libc::SIGHUP])?, crew.clone());
    thread::Builder::new()
        .name("signals".to_owned())
        .spawn(move || signals.forever().for_each(|_| to_stop.interrupt()))?;
    let plan = Plan { timeout: options.timeout.or(project.settings.run.timeout), project, command };
    let results: Vec<Result<()>> = thread::scope(|scope| {
        let (plan, crew) = (&plan, &crew);
        let serve = |(seat, role)| scope.spawn(move || Runner::new(plan, role, crew.seat(seat)).serve());
        let threads: Vec<_> = roles.iter().enumerate().map(serve).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|_| Err(anyhow!("a thread failed")))).collect()
    });
    drop(serving);
    instance::nudge(&plan.project.checkout);
    results.into_iter().collect::<Result<()>>()?;
    Ok(if options.until_idle && crew.has_failure() { NEEDS_ATTENTION.into() } else { ExitCode::SUCCESS })
}

fn chosen(project: &Project, names: &[RoleName]) -> Result<Vec<Role>> {
    names.iter().try_for_each(|name| project.role(name).map(drop))?;
    Ok(project.roles.iter().filter(|role| names.is_empty() || names.contains(&role.name)).cloned().collect())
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
