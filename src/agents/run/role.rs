//! The thread that `run` has for each role: claim a task, make an attempt at it, and repeat.

use std::cell::RefCell;
use std::collections::HashMap;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::attempt::{self, ids};
use super::holding::{self, LimitTry};
use super::permits::Reservation;
use super::trouble::is_removal;
use super::{AttemptOutcome, RunContext, RunEvent, check_can_serve, land, launch, then, workspace};
use crate::agents::hooks::connect;
use crate::agents::prompt::{self, Audience};
use crate::handoff::Usage;
use crate::project::git::creation;
use crate::project::run_record::{self, RunRecord, Stage};
use crate::project::{Confinement, Launch, Project, Role, RoleKind, RunSettings};
use crate::queue::CopyId;
use crate::service::client::instance;
use crate::service::{Agent, Control, Error, Next, Work, print};
use crate::sys::ProcessLock;
use crate::sys::confine::Ruleset;
use crate::sys::text::printable_path;

/// A role is paused after this many tasks fail in a row, since that suggests a broken setup.
const MAX_FAILURE_STREAK: usize = 3;

/// What wakes a role's thread.
pub(super) enum Signal {
    /// Look for work. The supervisor sends this only to a role that is idle, held or in trouble.
    Check,
    MailChanged,
    ModelAnswered,
    /// What the attempt's program has used so far.
    Used(Usage),
    CommandEnded,
    Stop,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RoleState {
    Idle,
    Checking,
    Working,
    /// `will_pass` is true for trouble such as a full disk, which even `--until-idle` waits out.
    Troubled {
        retry_at: Instant,
        will_pass: bool,
    },
    /// The role has work, which waits for a limit to pass or, if not `will_pass`, for a budget or `land.then`.
    Held {
        retry_at: Instant,
        will_pass: bool,
    },
    Removed,
}

impl RoleState {
    pub fn retry_at(self) -> Option<Instant> {
        if let Self::Troubled { retry_at, .. } | Self::Held { retry_at, .. } = self { Some(retry_at) } else { None }
    }

    pub fn is_at_rest(self) -> bool {
        matches!(self, Self::Idle | Self::Troubled { will_pass: false, .. } | Self::Held { will_pass: false, .. })
    }
}

pub(super) struct RoleRunner<'a> {
    pub context: &'a RunContext<'a>,
    /// The role, with the worktree in which its commands run.
    pub role: Role,
    /// The role, with the place of its mailbox. That differs only for `land`.
    address: Role,
    pub record: RunRecord,
    /// `None` if the role is not confined.
    pub confinement: Option<Confinement>,
    /// The kernel's form of `confinement`. It is kept only until a command starts, since files may be replaced meanwhile.
    pub ruleset: Option<Ruleset>,
    pub limit_try: Option<LimitTry>,
    pub then_retry: Option<then::Retry>,
    pub signal_sender: Sender<Signal>,
    pub signals: Receiver<Signal>,
    /// How many times each task has returned to the queue, keyed by handoff id.
    pub put_backs: HashMap<String, u32>,
    /// The git tree of files that were saved but could not be removed, so that a retry does not save them again.
    pub uncleaned_files: RefCell<Option<String>>,
    /// After a killed attempt, keeps other pool members off its task until this role has tried to save the work.
    unsaved: Option<Reservation<'a>>,
    /// How many tries in a row have met trouble.
    pub failed_tries: u32,
    failure_streak: usize,
    lock: ProcessLock,
}

impl<'a> RoleRunner<'a> {
    pub fn new(
        context: &'a RunContext<'a>,
        role: Role,
        lock: ProcessLock,
        (signal_sender, signals): (Sender<Signal>, Receiver<Signal>),
    ) -> Self {
        let record = RunRecord::load(context.checkout, &role.name);
        let put_backs = HashMap::new();
        let ref_names = record.attempt.iter().flat_map(|attempt| &attempt.branch).flat_map(|branch| &branch.refs);
        let dirs = ref_names.filter_map(|name| Some(name[..=name.rfind('/')?].to_owned()));
        let unsaved = Some(context.attempted.reserve_at_once(dirs.collect()));
        Self {
            context,
            confinement: context.confinement_of(&context.last_project.lock(), &role),
            ruleset: None,
            limit_try: None,
            then_retry: None,
            role: role.at_work(context.checkout),
            address: role,
            record,
            signal_sender,
            signals,
            put_backs,
            uncleaned_files: RefCell::default(),
            unsaved,
            failed_tries: 0,
            failure_streak: 0,
            lock,
        }
    }

    /// Serves the role until `run` stops or the role is removed. Returns whether anything needs attention.
    pub fn serve(mut self) -> bool {
        let _only_for_status = run_record::set_meant_to_serve(&self.lock, true);
        let mut state = RoleState::Idle;
        while state != RoleState::Removed && !self.context.is_stopping() {
            if !matches!(self.signals.recv(), Ok(Signal::Check)) {
                continue;
            }
            let worked = catch_unwind(AssertUnwindSafe(|| self.work_until_idle()));
            self.limit_try = None;
            self.ruleset = None;
            state = match worked.unwrap_or_else(|_| Err(anyhow!("handoff-fs has met a bug of its own"))) {
                Ok(state) => {
                    self.clear_trouble();
                    state
                }
                Err(error) if is_removal(&error) => RoleState::Removed,
                Err(error) => {
                    let retry_at = Instant::now() + self.note_trouble(&error);
                    RoleState::Troubled { retry_at, will_pass: self.will_pass(&error) }
                }
            };
            if state != RoleState::Removed {
                self.set_held(matches!(state, RoleState::Held { .. }));
                self.context.report(&self.role.name, state);
            }
        }
        self.unsaved = None;
        if let Err(error) = workspace::give_back(&mut self) {
            self.emit(RunEvent::Warning(
                error.context(format!("the worktree of {} is not back on its branch", self.role.name)),
            ));
        }
        if state == RoleState::Removed {
            self.record = RunRecord::default();
            let _best_effort = self.save_record();
            self.emit(RunEvent::RoleRemoved);
            self.context.report(&self.role.name, state);
        }
        if state == RoleState::Removed || self.context.is_stop_wanted.load(SeqCst) {
            let _only_for_status = run_record::set_meant_to_serve(&self.lock, false);
        }
        !self.record.is_ready()
    }

    fn work_until_idle(&mut self) -> Result<RoleState> {
        while !self.context.is_stopping() {
            let unsaved = self.unsaved.take();
            let project = self.load_project()?;
            if let Some(outcome) = attempt::recover(self, &project)? {
                self.count(&outcome)?;
            }
            drop(unsaved);
            ensure!(!self.is_disk_full(), "the disk is full");
            if let Some(land) = land::settings_of(self, &project) {
                then::run_if_due(self, land)?;
                if !self.has_work()? || self.context.is_stopping() {
                    break;
                }
                land::check_branch_is_free(self.context.checkout, land)?;
                if creation::is_broken(self.context.checkout, &self.role) {
                    self.make_worktree().context("its worktree cannot be made")?;
                }
            }
            prompt::instructions(&project, &self.role, Audience::OneTask)?;
            let settings = self.context.settings_of(&project, &self.role);
            let launch = check_can_serve(&project, &self.role, &settings)?;
            settings.setup.clone().map(Launch::Command).iter().chain([launch]).try_for_each(launch::check_exists)?;
            if let Some(state) = holding::wait_if_held(self, &project, &settings, launch)? {
                return Ok(state);
            }
            self.set_held(false);
            match self.try_call(Agent::next)? {
                Next::Work(work) => self.attempt(&project, &settings, &work)?,
                Next::Idle(_) => break,
                ambiguous => bail!("{}", print::next(&ambiguous).trim_end().replace('\n', " ")),
            }
            self.limit_try = None;
        }
        Ok(self.then_retry.map_or(RoleState::Idle, |retry| RoleState::Held { retry_at: retry.at, will_pass: false }))
    }

    pub fn has_work(&self) -> Result<bool> {
        let pending = self.try_call(Agent::reader_status)?.pending;
        Ok(!pending.work.is_empty() || pending.waiting.is_some())
    }

    /// Records whether the role is held, so that its pool leaves no mail for it meanwhile.
    fn set_held(&mut self, is_held: bool) {
        if mem::replace(&mut self.record.is_held, is_held) != is_held {
            let _saved_with_the_next_change = self.save_record();
        }
    }

    /// Reads the project afresh, and makes the role's worktree again if it is not whole.
    fn load_project(&mut self) -> Result<Arc<Project>> {
        /// How long a worktree is left alone at first, since whatever is making or deleting it may not have finished.
        const SETTLING_TIME: Duration = Duration::from_secs(1);
        let checkout = self.context.checkout;
        if creation::is_broken(checkout, &self.address) {
            self.sleep(SETTLING_TIME);
        }
        let project = self.context.project()?;
        self.address = project.servable_role(&self.role.name)?.clone();
        self.role = self.address.at_work(checkout);
        self.confinement = self.context.confinement_of(&project, &self.role);
        self.ruleset = None;
        // `land` has no worktree until it first has mail.
        if self.role.kind == RoleKind::Land {
            return Ok(project);
        }
        if creation::is_broken(checkout, &self.role) {
            self.make_worktree().context("its worktree cannot be made again")?;
            connect::connect_new_role(&project, &self.role)?;
            instance::request_rescan(checkout);
            self.emit(RunEvent::WorktreeMade);
        }
        let worktree = &self.role.worktree;
        ensure!(
            worktree.is_dir(),
            "its worktree {} is missing; restore it with `git worktree add`",
            printable_path(worktree)
        );
        Ok(project)
    }

    fn attempt(&mut self, project: &Project, settings: &RunSettings, work: &Work) -> Result<()> {
        self.context.report(&self.role.name, RoleState::Working);
        let outcome = attempt::run(self, project, settings, work)?;
        for id in ids(work) {
            match outcome {
                AttemptOutcome::PutBack(_) => *self.put_backs.entry(id).or_default() += 1,
                _ => _ = self.put_backs.remove(&id),
            }
        }
        self.count(&outcome)
    }

    fn count(&mut self, outcome: &AttemptOutcome) -> Result<()> {
        match outcome {
            AttemptOutcome::OutOfAttempts(last) if self.failure_streak + 1 >= MAX_FAILURE_STREAK => self.pause(last)?,
            AttemptOutcome::OutOfAttempts(_) => self.failure_streak += 1,
            AttemptOutcome::Done | AttemptOutcome::Deferred | AttemptOutcome::GivenUp(_) => self.failure_streak = 0,
            AttemptOutcome::PutBack(_) => {}
        }
        Ok(())
    }

    /// Pauses the role after a streak of failures. `last` is the reason for the last failure.
    fn pause(&mut self, last: &str) -> Result<()> {
        self.failure_streak = 0;
        let reason = format!("{MAX_FAILURE_STREAK} tasks in a row have failed, the last with: {last}; put that right");
        let pause = Control::Pause { reason: Some(reason.parse().map_err(anyhow::Error::msg)?) };
        self.call(|agent| agent.control(pause.clone()))?;
        self.emit(RunEvent::Paused { reason: &reason });
        Ok(())
    }

    pub fn emit(&self, event: RunEvent) {
        (self.context.on_event)(&self.role.name, event);
    }

    pub fn note_end(&self, work: &Work, took: Duration, outcome: &AttemptOutcome) {
        if self.context.options.until_idle
            && matches!(outcome, AttemptOutcome::GivenUp(_) | AttemptOutcome::OutOfAttempts(_))
        {
            self.context
                .failures
                .lock()
                .extend(ids(work).into_iter().map(|id| CopyId { id, role: self.role.name.clone() }));
        }
        self.emit(RunEvent::Ended { work, took, outcome });
    }

    pub fn save_record(&self) -> Result<()> {
        self.record.save(self.context.checkout, &self.role.name).context("cannot write the record of `run`")
    }

    pub fn set_stage(&mut self, stage: Stage) -> Result<()> {
        self.record.attempt.iter_mut().for_each(|attempt| attempt.stage = stage);
        self.save_record()
    }

    /// Makes one call on the role's mailbox.
    pub fn try_call<T>(&self, call: impl FnOnce(&Agent) -> Result<T, Error>) -> Result<T, Error> {
        self.context.limit_mail_calls(|| call(&Agent::for_role_in_checkout(self.context.checkout, &self.address)))
    }

    /// Sleeps for `delay`, or until `run` is stopping.
    pub fn sleep(&self, delay: Duration) {
        self.sleep_until(delay, || false);
    }

    /// As `sleep`, but also returns once `is_over` holds, which is tested after each signal.
    pub fn sleep_until(&self, delay: Duration, is_over: impl Fn() -> bool) {
        let start = Instant::now();
        while !self.context.is_stopping()
            && self.signals.recv_timeout(delay.saturating_sub(start.elapsed())).is_ok()
            && !is_over()
        {}
    }
}
