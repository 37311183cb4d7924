//! Implements `handoff-fs run`, which starts a process for each task, without tmux.
//!
//! The supervisor sleeps until a mailbox changes, and then wakes the thread of the role that it concerns. That thread
//! takes each task through a pipeline: choose the start, prepare the worktree, confine and run the command,
//! read its reports, keep the work, decide.

mod attempt;
mod briefing;
mod command;
mod confining;
mod decision;
mod holding;
mod land;
mod launch;
mod output;
mod permits;
mod role;
mod settle;
mod spending;
mod start;
mod supervisor;
#[cfg(test)]
mod tests;
mod then;
mod trouble;
mod watcher;
mod workspace;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result};
use parking_lot::Mutex;

pub use self::launch::check_exists;
use self::permits::{Reservations, Semaphore};
use self::role::RoleState;
pub use self::settle::AttemptOutcome;
use self::spending::Spending;
use self::supervisor::Supervisor;
use crate::handoff::RoleName;
use crate::project::git::leftovers::Saved;
use crate::project::holds::Hold;
use crate::project::{self, Checkout, Confinement, Launch, Project, Role, RoleKind, RunSettings};
use crate::queue::CopyId;
use crate::queue::lines::{FollowUp, Lines};
use crate::service::client::instance;
use crate::service::{OpenStores, Work};
use crate::swarmforge::Policy;
use crate::sys::process;
use crate::sys::wait::Alarm;

pub struct RunOptions {
    /// The roles and pools to serve. An empty list means all roles.
    pub roles: Vec<RoleName>,
    pub until_idle: bool,
    /// Serve only the roles for which a command is set, and wait for those that another `run` is serving.
    pub is_for_up: bool,
    /// Overrides `run.timeout`.
    pub timeout: Option<Duration>,
    /// Overrides `run.agent` and `run.command`, unless it is empty.
    pub command: Vec<String>,
    /// Starts the daemon, through which alone a confined command can send mail.
    pub start_daemon: fn(&Project) -> Result<()>,
}

impl RunOptions {
    /// Whether `role` is one of those to serve.
    pub fn wants(&self, project: &Project, role: &Role) -> bool {
        let is_named = || project.pools_of(&role.name).chain([&role.name]).any(|name| self.roles.contains(name));
        (self.roles.is_empty() || is_named())
            && (!self.is_for_up || project.run_settings(role, &self.command).launch.is_some())
    }
}

fn launch_of(settings: &RunSettings) -> Result<&Launch> {
    let cure = "say what to start for each task: `handoff-fs run -- COMMAND`, or `agent` under [run] in the settings";
    settings.launch.as_ref().context(cure)
}

pub enum RunEvent<'a> {
    Started {
        work: &'a Work,
        attempt: Option<u32>,
    },
    Ended {
        work: &'a Work,
        took: Duration,
        outcome: &'a AttemptOutcome,
    },
    /// The worktree had work that belongs to no attempt, which is now kept under refs.
    Found(&'a Saved),
    /// An attempt has left files that git cannot hold.
    SetAside(&'a Saved),
    WorktreeMade,
    Paused {
        reason: &'a str,
    },
    RoleRemoved,
    Held(&'a Hold),
    LimitPassed,
    /// Describes what confinement seems to have refused a command.
    Refused(&'a str),
    /// The role is not served until this is cured.
    Trouble(&'a str),
    Cured,
    Warning(anyhow::Error),
}

/// A callback for each role's events, called on any thread.
pub type EventHandler<'a> = &'a (dyn Fn(&RoleName, RunEvent) + Sync);

/// What the supervisor and all the roles' threads share.
struct RunContext<'a> {
    checkout: &'a Checkout,
    options: &'a RunOptions,
    on_event: EventHandler<'a>,
    last_project: Mutex<Arc<Project>>,
    /// Set by a signal, or once `--until-idle` is satisfied.
    is_stopping: Arc<AtomicBool>,
    /// Set before `is_stopping`, unless the cause is an error or a terminal that has gone.
    is_stop_wanted: Arc<AtomicBool>,
    mailbox_count: AtomicUsize,
    /// One permit for each descriptor that calls on the mail may have open.
    mail_calls: Semaphore,
    git_calls: Semaphore,
    /// The copies of mail that have an attempt, so that the next one at a copy waits until the last has been saved.
    attempted: Reservations,
    spending: Spending,
    /// The mail that has failed, kept only for `--until-idle`.
    failures: Mutex<Vec<CopyId>>,
    updating_holds: Mutex<()>,
    starting_daemon: Mutex<()>,
    to_supervisor: Sender<(RoleName, RoleState)>,
    /// Wakes the supervisor.
    alarm: Alarm,
}

impl RunContext<'_> {
    /// Reads the roles and the settings afresh. While they are unchanged, all threads share one copy.
    fn project(&self) -> Result<Arc<Project>, project::Error> {
        let mut last = self.last_project.lock();
        let project = Project::load(self.checkout.clone())?;
        if project != **last {
            self.mailbox_count.store(project.everyone().count(), SeqCst);
            *last = Arc::new(project);
        }
        Ok(last.clone())
    }

    fn settings_of(&self, project: &Project, role: &Role) -> RunSettings {
        project.run_settings(role, &self.options.command)
    }

    /// Returns `None` also if the role cannot be confined, which `check_can_serve` reports.
    fn confinement_of(&self, project: &Project, role: &Role) -> Option<Confinement> {
        Confinement::of(project, &role.at_work(self.checkout), &self.settings_of(project, role)).ok()?
    }

    fn ensure_daemon(&self, project: &Project) -> Result<()> {
        let _starting = self.starting_daemon.lock();
        match instance::running(self.checkout)? {
            Some(_) => Ok(()),
            None => {
                (self.options.start_daemon)(project).context("confinement needs the daemon, which cannot be started")
            }
        }
    }

    /// Runs `call` once there are descriptors for it. A call on the mail may open every mailbox, and a few more files.
    fn limit_mail_calls<T>(&self, call: impl FnOnce() -> T) -> T {
        self.mail_calls.with_permits(self.mailbox_count.load(SeqCst) + 16, call)
    }

    /// Runs `work` once few enough roles are running git or starting a command, which takes several descriptors.
    fn limit_git_calls<T>(&self, work: impl FnOnce() -> T) -> T {
        self.git_calls.with_permits(1, work)
    }

    fn is_stopping(&self) -> bool {
        self.is_stopping.load(SeqCst)
    }

    fn report(&self, role: &RoleName, state: RoleState) {
        // The supervisor stops listening only when every role is to stop.
        let _ = self.to_supervisor.send((role.clone(), state));
        self.alarm.raise();
    }
}

/// Returns what to start for `role`, unless its settings cannot be kept to.
fn check_can_serve<'a>(project: &Project, role: &Role, settings: &'a RunSettings) -> Result<&'a Launch> {
    let launch = launch_of(settings)?;
    holding::check_budgets(settings)?;
    Confinement::of(project, &role.at_work(&project.checkout), settings)?.iter().try_for_each(Confinement::check)?;
    Ok(launch)
}

/// Fails if a budget cannot be kept, or none of the roles can be served. Returns whether any of them is confined.
pub fn check_start(project: &Project, options: &RunOptions) -> Result<bool> {
    let mut roles = project.servable_named(&options.roles)?;
    // That `land` could be served is no reason to start, unless it was named.
    roles.retain(|role| (role.kind == RoleKind::Agent || !options.roles.is_empty()) && options.wants(project, role));
    let mut errors = Vec::new();
    let mut is_any_confined = false;
    for role in &roles {
        let settings = project.run_settings(role, &options.command);
        holding::check_budgets(&settings).with_context(|| format!("cannot serve {}", role.name))?;
        match check_can_serve(project, role, &settings) {
            Ok(_) => is_any_confined |= settings.is_confined && role.kind == RoleKind::Agent,
            Err(error) if settings.launch.is_none() => errors.push(error),
            Err(error) => errors.push(error.context(format!("cannot serve {}", role.name))),
        }
    }
    if errors.len() == roles.len() {
        errors.into_iter().try_for_each(Err)?;
    }
    Ok(is_any_confined)
}

/// Whether `run` may work in this project at all.
pub fn can_run(project: &Project) -> bool {
    Policy::of(&project.settings).we_deliver()
}

/// Serves the roles until a signal arrives, or until all are idle if `until_idle`.
/// Returns true if a task failed and was not followed up, or a role could not be served.
pub fn run(project: &Project, options: &RunOptions, on_event: EventHandler) -> Result<bool> {
    /// The descriptors that calls on the mail may use together.
    const DESCRIPTORS_FOR_CALLS: usize = 256;
    const MAX_GIT_CALLS: usize = 8;
    Policy::of(&project.settings).require_own_delivery()?;
    process::limit_malloc_arenas();

    let (to_supervisor, reports) = channel();
    let context = RunContext {
        checkout: &project.checkout,
        options,
        on_event,
        last_project: Mutex::new(Arc::new(project.clone())),
        is_stopping: Arc::default(),
        is_stop_wanted: Arc::default(),
        mailbox_count: project.everyone().count().into(),
        mail_calls: Semaphore::new(DESCRIPTORS_FOR_CALLS),
        git_calls: Semaphore::new(MAX_GIT_CALLS),
        attempted: Reservations::default(),
        spending: Spending::default(),
        failures: Mutex::default(),
        updating_holds: Mutex::default(),
        starting_daemon: Mutex::default(),
        to_supervisor,
        alarm: Alarm::new()?,
    };
    if check_start(project, options)? {
        context.ensure_daemon(project)?;
    }
    for signal in process::stop_signals() {
        if signal != libc::SIGHUP {
            signal_hook::flag::register(signal, context.is_stop_wanted.clone())?;
        }
        signal_hook::flag::register(signal, context.is_stopping.clone())?;
        context.alarm.raise_on_signal(signal)?;
    }
    let needs_attention = thread::scope(|scope| Supervisor::new(scope, &context, reports)?.run());
    let restored = project.checkout.restore_git_files().context("run `handoff-fs doctor --repair`");
    let needs_attention = needs_attention.and_then(|needs_attention| restored.map(|()| needs_attention))?;
    Ok(needs_attention || !are_followed_up(&context.last_project.lock(), &context.failures.lock()).unwrap_or(false))
}

fn are_followed_up(project: &Project, failures: &[CopyId]) -> io::Result<bool> {
    if failures.is_empty() {
        return Ok(true);
    }
    let stores = OpenStores::new(project.clone(), &Arc::default())?;
    let lines = Lines::around(&stores.swarm, &failures.iter().map(|copy| &copy.id).collect::<Vec<_>>())?;
    let mut evaluation = lines.evaluate();
    Ok(failures.iter().all(|copy| matches!(evaluation.follow_up_by_id(copy), FollowUp::Done | FollowUp::UnderWay)))
}
