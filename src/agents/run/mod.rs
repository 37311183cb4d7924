//! Implements `handoff-fs run`, which starts a process for each task, without tmux. Each role has its own thread.

mod attempt;
mod coordinator;
mod decision;
mod role;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::sync::Arc;
use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use signal_hook::iterator::Signals;

pub use self::attempt::AttemptOutcome;
use self::coordinator::Coordinator;
use super::presence::{self, Presence};
use super::prompt::{self, Audience};
use crate::handoff::RoleName;
use crate::project::{Project, Role, attempt_logs};
use crate::service::client::instance;
use crate::service::{Error, Work};
use crate::swarmforge::Policy;
use crate::sys::ProcessLock;

pub struct RunOptions {
    /// The roles and pools to serve. An empty list means all roles.
    pub roles: Vec<RoleName>,
    pub until_idle: bool,
    pub timeout: Option<Duration>,
    /// The command to run for each task: a program and its arguments.
    pub command: Vec<String>,
}

pub enum RunEvent<'a> {
    Started { work: &'a Work, attempt: Option<u32> },
    Ended { work: &'a Work, took: Duration, outcome: &'a AttemptOutcome },
    Paused { reason: &'a str },
    RoleRemoved,
    Retrying(&'a Error),
    Warning(anyhow::Error),
}

/// A callback for each role's events, called on any thread. Failing on `Paused`, `RoleRemoved` or `Retrying` is fatal.
pub type EventHandler<'a> = &'a (dyn Fn(&RoleName, RunEvent) -> Result<()> + Sync);

/// The project, options and state that all role threads share.
struct RunContext<'a> {
    project: &'a Project,
    options: &'a RunOptions,
    coordinator: Arc<Coordinator>,
    on_event: EventHandler<'a>,
}

/// Runs the roles' tasks until a signal arrives, or until all are idle if `until_idle`. Returns true if any failed.
pub fn run(project: &Project, options: &RunOptions, on_event: EventHandler) -> Result<bool> {
    Policy::of(&project.settings).require_own_delivery()?;
    ensure!(
        !options.command.is_empty(),
        "say what to start for each task: `handoff-fs run -- COMMAND`, or `command` under [run] in the settings"
    );
    let roles = project.roles_named(&options.roles)?;
    let locked = roles.into_iter().map(|role| check_and_lock(project, role)).collect::<Result<_>>()?;
    attempt_logs::prune(&project.checkout);
    instance::request_rescan(&project.checkout);

    let coordinator = Arc::new(Coordinator::default());
    let context = RunContext { project, options, coordinator: coordinator.clone(), on_event };
    let mut signals = Signals::new([libc::SIGINT, libc::SIGTERM, libc::SIGHUP])?;
    let forward_signals = move || signals.forever().for_each(|_| coordinator.interrupt());
    thread::Builder::new().name("signals".to_owned()).spawn(forward_signals)?;
    let results = thread::scope(|scope| serve_all(scope, &context, locked));
    instance::request_rescan(&project.checkout);
    Ok(results.into_iter().collect::<Result<Vec<bool>>>()?.contains(&true))
}

/// Starts a thread for each role, including roles added while running, and returns each thread's result.
fn serve_all<'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    context: &'scope RunContext,
    mut new_roles: Vec<(Role, ProcessLock)>,
) -> Vec<Result<bool>> {
    const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
    let wanted = &context.options.roles;
    let mut threads: Vec<(RoleName, ScopedJoinHandle<_>)> = Vec::new();
    let mut reported_errors = HashSet::new();
    loop {
        // Mark all new roles busy before starting any, or the first idle one would conclude that all are idle.
        new_roles.iter().for_each(|(role, _)| context.coordinator.mark_busy(&role.name));
        for (role, lock) in new_roles.drain(..) {
            threads.push((role.name.clone(), scope.spawn(move || role::serve(context, &role, lock))));
        }
        if context.coordinator.stops_within(RELOAD_INTERVAL) {
            break;
        }
        let Ok(project) = Project::load(context.project.checkout.clone()) else { continue };
        for role in &project.roles {
            let mut addresses = project.pools_of(&role.name).chain([&role.name]);
            let is_wanted = wanted.is_empty() || addresses.any(|name| wanted.contains(name));
            if !is_wanted || threads.iter().any(|(name, thread)| *name == role.name && !thread.is_finished()) {
                continue;
            }
            match check_and_lock(&project, role) {
                Ok(locked) => new_roles.push(locked),
                Err(error) if reported_errors.insert(error.to_string()) => {
                    let _ = (context.on_event)(&role.name, RunEvent::Warning(error));
                }
                Err(_) => {}
            }
        }
    }
    threads.into_iter().map(|(_, thread)| thread.join().unwrap_or_else(|_| Err(anyhow!("a thread failed")))).collect()
}

/// Checks that the role's worktree and prompt are usable, and locks the role against another `handoff-fs run`.
fn check_and_lock(project: &Project, role: &Role) -> Result<(Role, ProcessLock)> {
    let name = &role.name;
    ensure!(role.worktree.is_dir(), "the worktree of {name} is missing; restore it with `git worktree add`");
    prompt::instructions(project, role, Audience::OneTask)?;
    let lock = presence::lock_for_run(&project.checkout, name)
        .with_context(|| format!("cannot lock the role {name}"))?
        .with_context(|| format!("another `handoff-fs run` is serving {name} already"))?;
    Presence::forget(&project.checkout, name)?;
    Ok((role.clone(), lock))
}
