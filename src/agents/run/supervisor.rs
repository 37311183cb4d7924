//! The main thread of `run`. It starts a thread for each role, and wakes one only when there may be work for it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};
use std::{fs, io, mem};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags};

use super::role::{RoleRunner, RoleState, Signal};
use super::watcher::{Change, Watcher};
use super::{RunContext, RunEvent, check_can_serve};
use crate::agents::presence::Presence;
use crate::handoff::{RoleName, name};
use crate::project::git::creation;
use crate::project::run_record::{self, RunRecord};
use crate::project::{Project, Role, STORE_DIR, attempt_logs};
use crate::queue::{Mailbox, kept_refs};
use crate::service::client::instance;
use crate::service::{Agent, OpenStores};
use crate::store::{Directories, Folder};
use crate::sys::ProcessLock;
use crate::sys::wait::poll_within;
use crate::sys::watch::WATCH_CURE;

/// The delay before a rescan, so that another program can finish rewriting the roles or the settings.
const RESCAN_DELAY: Duration = Duration::from_millis(50);
/// How often a mailbox is read if it cannot be watched, as when a container hides the daemon.
const UNWATCHED_INTERVAL: Duration = Duration::from_secs(1);
const ATTEMPTS_BETWEEN_PRUNINGS: u32 = 50;

struct Served<'scope> {
    signals: Sender<Signal>,
    /// Its result says whether the role was left in trouble.
    thread: ScopedJoinHandle<'scope, bool>,
    state: RoleState,
    /// Whether the mailbox has changed since the role last began to look for work.
    is_due: bool,
}

impl Served<'_> {
    fn signal(&self, signal: Signal) {
        // A thread that has ended has reported that it was removed.
        let _ = self.signals.send(signal);
    }

    fn mark_due_if_held(&mut self) {
        self.is_due |= matches!(self.state, RoleState::Held { .. });
    }

    fn wake(&mut self) {
        self.state = RoleState::Checking;
        self.is_due = false;
        self.signal(Signal::Check);
    }
}

pub(super) struct Supervisor<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    context: &'env RunContext<'env>,
    reports: Receiver<(RoleName, RoleState)>,
    project: Arc<Project>,
    watcher: Watcher,
    served: BTreeMap<RoleName, Served<'scope>>,
    /// For each pool, the members that have not been woken since its mail changed.
    unasked: BTreeMap<RoleName, BTreeSet<RoleName>>,
    rescan_at: Option<Instant>,
    has_worked_since_rescan: bool,
    attempts_since_pruning: u32,
    warnings: HashSet<String>,
    needs_attention: bool,
}

impl<'scope, 'env> Supervisor<'scope, 'env> {
    pub fn new(
        scope: &'scope Scope<'scope, 'env>,
        context: &'env RunContext<'env>,
        reports: Receiver<(RoleName, RoleState)>,
    ) -> Result<Self> {
        Ok(Self {
            scope,
            context,
            reports,
            project: context.last_project.lock().clone(),
            watcher: Watcher::new(context.checkout)
                .with_context(|| format!("cannot watch the project; {WATCH_CURE}"))?,
            served: BTreeMap::new(),
            unasked: BTreeMap::new(),
            rescan_at: None,
            has_worked_since_rescan: false,
            attempts_since_pruning: 0,
            warnings: HashSet::new(),
            needs_attention: false,
        })
    }

    /// Serves the roles until it is time to stop. Returns whether anything needs the person's attention.
    pub fn run(mut self) -> Result<bool> {
        let result = self.start().and_then(|()| self.event_loop());
        self.context.is_stopping.store(true, SeqCst);
        self.served.values().for_each(|served| served.signal(Signal::Stop));
        for served in mem::take(&mut self.served).into_values() {
            self.needs_attention |= served.thread.join().unwrap_or(true);
        }
        self.prune();
        instance::request_rescan(self.context.checkout);
        result.map(|()| self.needs_attention)
    }

    fn start(&mut self) -> Result<()> {
        let project = self.project.clone();
        let locks: Vec<_> = self.wanted(&project).map(|role| Ok((role, self.lock(role)?))).collect::<Result<_>>()?;
        locks.into_iter().try_for_each(|(role, lock)| self.serve(role, lock))?;
        instance::request_rescan(self.context.checkout);
        self.prune();
        self.rescan();
        // With no daemon, any call finishes the sends and the notices that a crash has left.
        self.served.values_mut().take(1).for_each(|served| served.is_due = true);
        Ok(())
    }

    fn event_loop(&mut self) -> Result<()> {
        loop {
            self.context.alarm.reset();
            if self.context.is_stopping() {
                return Ok(());
            }
            while let Ok((role, state)) = self.reports.try_recv() {
                self.take_report(&role, state);
            }
            self.watcher.read()?.into_iter().for_each(|change| self.take_change(change));
            if self.rescan_at.is_some_and(|due| due <= Instant::now()) {
                self.rescan();
            }
            self.wake_roles();
            if self.context.options.until_idle && self.served.values().all(|served| served.state.is_at_rest()) {
                // Read the mailboxes once more, since the event for mail that an attempt has sent may be on its way.
                if !self.has_worked_since_rescan {
                    self.context.is_stop_wanted.store(true, SeqCst);
                    return Ok(());
                }
                self.advance_blocked_mail();
                self.rescan();
                continue;
            }
            let retries = self.served.values().filter_map(|served| served.state.retry_at());
            let timeout = retries.chain(self.rescan_at).min().map(|due| due.saturating_duration_since(Instant::now()));
            let descriptors = [self.context.alarm.reader.as_fd(), self.watcher.watches.as_fd()];
            poll_within(&mut descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)), timeout)?;
        }
    }

    /// Makes sure that no mail is about to be unblocked. Any mailbox that works can take the call.
    fn advance_blocked_mail(&self) {
        let mut served = self.project.servable().filter(|role| self.served.contains_key(&role.name));
        let advance = |role: &Role| Agent::for_role_in_checkout(self.context.checkout, role).advance();
        let _done_by_the_daemon_or_the_next_call = served.any(|role| advance(role).is_ok());
    }

    fn take_report(&mut self, role: &RoleName, state: RoleState) {
        match state {
            RoleState::Working => self.attempts_since_pruning += 1,
            // Mail that was left for this member is now for the others to take.
            RoleState::Troubled { .. } | RoleState::Held { .. } => self.ask_pools_of(role),
            RoleState::Removed => {
                self.needs_attention |=
                    self.served.remove(role).is_some_and(|served| served.thread.join().unwrap_or(true));
                self.schedule_rescan(Duration::ZERO);
            }
            RoleState::Checking | RoleState::Idle => {}
        }
        if let Some(served) = self.served.get_mut(role) {
            self.has_worked_since_rescan |= mem::replace(&mut served.state, state) == RoleState::Working;
        }
        if self.attempts_since_pruning >= ATTEMPTS_BETWEEN_PRUNINGS {
            self.prune();
        }
    }

    fn take_change(&mut self, change: Change) {
        match change {
            Change::Mail(pool) | Change::Outbox(pool) if !self.project.members_of(&pool).is_empty() => {
                // A member that is held may have nothing to wait for any more.
                let members = self.served.iter_mut().filter(|(name, _)| self.project.members_of(&pool).contains(name));
                members.for_each(|(_, served)| served.mark_due_if_held());
                self.ask_members_of(&pool)
            }
            Change::Mail(role) => {
                self.served.get(&role).into_iter().for_each(|served| served.signal(Signal::MailChanged));
                self.mark_due(&role);
            }
            Change::Outbox(role) => self.mark_due(&role),
            Change::Pause(role) => {
                self.mark_due(&role);
                self.ask_members_of(&role);
                self.ask_pools_of(&role);
            }
            Change::Served { role, .. } if self.served.contains_key(&role) => {}
            Change::Served { role, has_stopped } => {
                self.context.spending.forget();
                if has_stopped { self.schedule_rescan(RESCAN_DELAY) } else { self.ask_pools_of(&role) }
            }
            Change::Hold => {
                // A role that is still checking may have read the hold before it changed.
                let is_affected = |it: &&mut Served| {
                    matches!(it.state, RoleState::Held { .. } | RoleState::Checking | RoleState::Working)
                };
                self.served.values_mut().filter(is_affected).for_each(|served| served.is_due = true);
            }
            Change::TryEnded => self.served.values_mut().for_each(Served::mark_due_if_held),
            Change::Setup => self.schedule_rescan(RESCAN_DELAY),
        }
    }

    fn mark_due(&mut self, role: &RoleName) {
        self.served.get_mut(role).into_iter().for_each(|served| served.is_due = true);
    }

    fn ask_members_of(&mut self, pool: &RoleName) {
        self.unasked.insert(pool.clone(), self.project.members_of(pool).iter().cloned().collect());
    }

    fn ask_pools_of(&mut self, member: &RoleName) {
        self.project.clone().pools_of(member).for_each(|pool| self.ask_members_of(pool));
    }

    fn schedule_rescan(&mut self, delay: Duration) {
        self.rescan_at = self.rescan_at.into_iter().chain([Instant::now() + delay]).min();
    }

    /// Wakes each role that is due, and as many members of each pool as it has mail.
    fn wake_roles(&mut self) {
        for served in self.served.values_mut() {
            let is_retry_due = served.state.retry_at().is_some_and(|due| due <= Instant::now());
            if is_retry_due || served.is_due && matches!(served.state, RoleState::Idle | RoleState::Held { .. }) {
                served.wake();
            }
        }
        self.unasked.retain(|pool, unasked| {
            let members = self.project.members_of(pool);
            let is_in =
                |state: RoleState, member: &RoleName| self.served.get(member).is_some_and(|it| it.state == state);
            let waiting = count_waiting(&self.project, pool, members.len());
            let wanted = waiting.saturating_sub(members.iter().filter(|it| is_in(RoleState::Checking, it)).count());
            let chosen: Vec<&RoleName> =
                members.iter().filter(|it| unasked.contains(it) && is_in(RoleState::Idle, it)).take(wanted).collect();
            for member in chosen {
                unasked.remove(member);
                self.served.get_mut(member).into_iter().for_each(Served::wake);
            }
            waiting > 0
        });
    }

    /// Reloads the project, serves the roles that are new, renews the watches, and finds the roles that have work.
    fn rescan(&mut self) {
        self.rescan_at = None;
        self.has_worked_since_rescan = false;
        self.watcher.watch_setup(self.context.checkout);
        // Keep the last good settings. A role that has work finds the bad ones by itself, and says so.
        self.project = self.context.project().unwrap_or_else(|_| self.project.clone());
        let project = self.project.clone();
        for role in self.wanted(&project).filter(|role| !self.served.contains_key(&role.name)).collect::<Vec<_>>() {
            if let Err(error) = self.lock(role).and_then(|lock| self.serve(role, lock))
                && self.warnings.insert(error.to_string())
            {
                (self.context.on_event)(&role.name, RunEvent::Warning(error));
            }
        }
        for (name, served) in &mut self.served {
            served.signal(Signal::MailChanged);
            served.is_due |= project.servable_role(name).map_or(true, |role| needs_care(self.context, &project, role));
        }
        project.settings.pools.keys().for_each(|pool| self.ask_members_of(pool));
        if !self.context.limit_mail_calls(|| self.watch_mailboxes()).unwrap_or(false) {
            self.schedule_rescan(UNWATCHED_INTERVAL);
        }
    }

    /// Watches the mailboxes, and then marks the roles that have mail as due. Returns whether all are watched.
    fn watch_mailboxes(&mut self) -> io::Result<bool> {
        let directories = Arc::new(Directories::default());
        let stores = OpenStores::new((*self.project).clone(), &directories)?;
        let pools: Vec<&RoleName> = self
            .served
            .keys()
            .flat_map(|role| self.project.pools_of(role))
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect();
        // A member that another `run` serves is watched too: if it is paused, the mail that was left for it is ours.
        let is_relevant =
            |name: &RoleName| pools.iter().any(|&pool| pool == name || self.project.members_of(pool).contains(name));
        let mut are_all_watched = true;
        let mut due = Vec::new();
        for (mailbox, access) in &stores.mailboxes {
            let names = &mailbox.roles().names;
            if names.iter().any(|name| self.served.contains_key(name) || is_relevant(name)) {
                are_all_watched &= self.watcher.watch_mailbox(mailbox, access, &directories);
                due.extend(names.iter().filter(|name| has_mail(mailbox, name).unwrap_or(true)).cloned());
            }
        }
        due.iter().for_each(|role| self.mark_due(role));
        Ok(are_all_watched)
    }

    /// Deletes old logs and the refs that are no longer needed. What fails is left for the next time.
    fn prune(&mut self) {
        self.attempts_since_pruning = 0;
        attempt_logs::prune(self.context.checkout);
        let _ = self.context.limit_mail_calls(|| {
            let stores = OpenStores::new((*self.project).clone(), &Arc::default())?;
            if stores.running.is_none() {
                kept_refs::keep_open(&stores.swarm)?;
            }
            kept_refs::prune(&stores.swarm)
        });
    }

    fn wanted<'a>(&self, project: &'a Project) -> impl Iterator<Item = &'a Role> + use<'a, 'env> {
        let (options, checkout) = (self.context.options, self.context.checkout);
        let is_left_to_another =
            move |role: &Role| options.is_for_up && run_record::is_served_by_run(checkout, &role.name);
        project.servable().filter(move |role| options.wants(project, role) && !is_left_to_another(role))
    }

    fn lock(&self, Role { name, .. }: &Role) -> Result<ProcessLock> {
        let checkout = self.context.checkout;
        let is_served = || format!("another `handoff-fs run` is serving {name} already");
        // Test the lock first: a failed try to take it would look to every `run` as if the holder had stopped.
        ensure!(!run_record::is_served_by_run(checkout, name), is_served());
        run_record::lock_for_run(checkout, name)
            .with_context(|| format!("cannot lock the role {name}"))?
            .with_context(is_served)
    }

    fn serve(&mut self, role: &Role, lock: ProcessLock) -> Result<()> {
        Presence::forget(self.context.checkout, &role.name)?;
        let (signals, receiver) = channel();
        let runner = RoleRunner::new(self.context, role.clone(), lock, (signals.clone(), receiver));
        let thread = thread::Builder::new().name("role".to_owned()).spawn_scoped(self.scope, || runner.serve())?;
        self.served.insert(role.name.clone(), Served { signals, thread, state: RoleState::Idle, is_due: false });
        Ok(())
    }
}

/// Whether the role has something to put right even if it has no mail.
fn needs_care(context: &RunContext, project: &Project, role: &Role) -> bool {
    let record = RunRecord::load(&project.checkout, &role.name);
    record.attempt.is_some()
        || !record.is_ready()
        || creation::is_broken(&project.checkout, role)
        || check_can_serve(project, role, &context.settings_of(project, role)).is_err()
}

fn has_mail(mailbox: &Mailbox, role: &RoleName) -> io::Result<bool> {
    let mut index = mailbox.index()?;
    Ok(index.waiting_count(role)? > 0 || index.is_working(role)?)
}

/// Counts the mail that waits in `pool`, up to `limit`. A pool is never mounted, so its directory can simply be listed.
fn count_waiting(project: &Project, pool: &RoleName, limit: usize) -> usize {
    let dir = project.checkout.mailbox_dir(pool).join(STORE_DIR).join(Folder::New.path());
    fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| name::is_handoff(&entry.file_name()))
        .take(limit)
        .count()
}
