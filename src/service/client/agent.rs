//! The caller's side of the service. It tries until it has an answer, through locks, unmounts and restarts.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;

use super::daemon::DAEMON_TIMEOUT;
use super::draft_file::DraftFile;
use super::link::{Link, Route, TryError};
use super::waiting::WaitState;
use crate::handoff::outcome::State;
use crate::handoff::{Remark, RoleName, WorkerName};
use crate::project::{Checkout, Project, Role, Settings};
use crate::queue::LOCK_TIMEOUT;
use crate::service::error::Error;
use crate::service::handler::Service;
use crate::service::request::{Call, Caller, Control, MailFilter, Request, Response, Watch};
use crate::service::values::{Completed, Next, Outcomes, ReaderStatus, Sent, Urgent};
use crate::store::layout;
use crate::sys::Clock;
use crate::sys::wait::has_no_reader;

/// One role of a project, or one named worker of that role.
///
/// A call that returns `Ok` has taken effect exactly once, and durably.
#[derive(Debug)]
#[non_exhaustive]
pub struct Agent {
    checkout: Checkout,
    worktree: PathBuf,
    caller: Caller,
    clock: Clock,
    /// What `open` has just read. It serves the first call, and each later one reads the project again.
    fresh: Mutex<Option<Setup>>,
    warnings: Mutex<Vec<String>>,
}

#[derive(Debug)]
struct Setup {
    project: Project,
    /// Why the project has the default settings.
    bad_settings: Option<Error>,
}

impl Setup {
    fn load(checkout: &Checkout) -> Result<Self, Error> {
        match Project::load_and_prepare(checkout.clone()) {
            Ok(project) => Ok(Self { project, bad_settings: None }),
            Err(error) => {
                let project = Project::without_settings(checkout.clone()).map_err(Error::project)?;
                Ok(Self { project, bad_settings: Some(Error::project(error)) })
            }
        }
    }
}

impl Agent {
    /// The role whose worktree `dir` is in.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self, Error> {
        Self::at(&dir.as_ref().canonicalize().map_err(Error::project)?, None, None)
    }

    /// The role named `role`, of the project that `dir` is in.
    pub fn open_as(dir: impl AsRef<Path>, role: &str) -> Result<Self, Error> {
        let role = role.parse().map_err(Error::project)?;
        Self::at(&dir.as_ref().canonicalize().map_err(Error::project)?, Some(role), None)
    }

    /// The same role as a named worker, which has a current task of its own.
    pub fn worker(mut self, name: &str) -> Result<Self, Error> {
        self.caller.worker = Some(name.parse().map_err(Error::project)?);
        Ok(self)
    }

    /// Checks a draft and delivers it. `docs/semantics.md` has the format.
    pub fn send(&self, draft: impl AsRef<[u8]>) -> Result<Sent, Error> {
        let draft =
            DraftFile::from_stream(draft.as_ref()).map_err(|error| Error::unreadable("draft".as_ref(), error))?;
        self.send_by(draft.call)
    }

    /// The current work. If there is none, this claims the next.
    pub fn next(&self) -> Result<Next, Error> {
        self.next_by(Call::Next)
    }

    /// As [`next`](Self::next), but blocks until there is work, also while the daemon is restarted.
    pub fn wait(&self) -> Result<Next, Error> {
        self.wait_for(false)
    }

    /// Completes the current work.
    pub fn done(&self) -> Result<Completed, Error> {
        self.finish_by(Call::Done { only: None, result: None })
    }

    /// Completes the current work with a line that its sender sees.
    pub fn done_with(&self, result: &str) -> Result<Completed, Error> {
        self.finish_by(Call::Done { only: None, result: Some(remark(result)?) })
    }

    /// Gives the current work up.
    pub fn fail(&self, reason: &str) -> Result<Completed, Error> {
        self.finish_by(Call::Fail { only: None, reason: remark(reason)? })
    }

    /// How the latest sends stand, and all that are open.
    pub fn outcomes(&self) -> Result<Outcomes, Error> {
        self.outcomes_by(Call::Outcomes(MailFilter::All))
    }

    /// Blocks until each recipient of a handoff has answered or ended it, or until urgent mail comes.
    pub fn wait_for_outcomes(&self, id: &str) -> Result<Outcomes, Error> {
        self.await_outcomes(MailFilter::Named(id.to_owned()), false)
    }
}

impl Agent {
    /// `dir` is absolute, and has no links in it.
    pub(crate) fn at(dir: &Path, role: Option<RoleName>, worker: Option<WorkerName>) -> Result<Self, Error> {
        let checkout = Checkout::find(dir).map_err(Error::project)?;
        let setup = Setup::load(&checkout)?;
        let worktree = match &role {
            Some(role) => &setup.project.reader(role).map_err(Error::project)?.worktree,
            None => setup.project.worktree_containing(dir).ok_or_else(|| Error::NoRole { dir: dir.to_owned() })?,
        };
        Ok(Self {
            checkout,
            worktree: worktree.to_owned(),
            caller: Caller { role, worker, dir: Some(dir.into()) },
            clock: Clock::system(),
            fresh: Mutex::new(Some(setup)),
            warnings: Mutex::default(),
        })
    }

    /// The role of a project that has just been read.
    pub(crate) fn of_role(project: &Project, role: &Role) -> Self {
        let fresh = Mutex::new(Some(Setup { project: project.clone(), bad_settings: None }));
        Self { fresh, ..Self::of_role_in(&project.checkout, role) }
    }

    /// The same, where the project may have changed since it was read.
    pub(crate) fn of_role_in(checkout: &Checkout, role: &Role) -> Self {
        Self {
            checkout: checkout.clone(),
            worktree: role.worktree.clone(),
            caller: Caller { role: Some(role.name.clone()), worker: None, dir: None },
            clock: Clock::system(),
            fresh: Mutex::default(),
            warnings: Mutex::default(),
        }
    }

    /// The role that was named, if one was.
    pub(crate) fn role(&self) -> Option<&RoleName> {
        self.caller.role.as_ref()
    }

    pub(crate) fn worktree(&self) -> &Path {
        &self.worktree
    }

    /// The settings as `open` found them, until the first call.
    pub(crate) fn settings(&self) -> Option<Settings> {
        self.fresh.lock().as_ref().map(|setup| setup.project.settings.clone())
    }

    /// The checkout in which this agent's commits are looked up.
    pub(crate) fn checkout_dir(&self) -> &Path {
        if self.worktree.starts_with(&self.checkout.git_dir) { &self.checkout.root } else { &self.worktree }
    }

    /// What went wrong along the way without stopping a call.
    pub(crate) fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.warnings.lock())
    }

    pub(crate) fn send_by(&self, call: Call) -> Result<Sent, Error> {
        let Response::Sent(sent) = self.ask(call)? else { return Err(self.answer_lost()) };
        Ok(sent)
    }

    fn next_by(&self, call: Call) -> Result<Next, Error> {
        let Response::Next(next) = self.ask(call)? else { return Err(self.answer_lost()) };
        Ok(next)
    }

    pub(crate) fn finish_by(&self, call: Call) -> Result<Completed, Error> {
        let Response::Completed(completed) = self.ask(call)? else { return Err(self.answer_lost()) };
        Ok(completed)
    }

    pub(crate) fn control(&self, control: Control) -> Result<Vec<String>, Error> {
        let Response::Controlled(ids) = self.ask(Call::Control(control))? else { return Err(self.answer_lost()) };
        Ok(ids)
    }

    #[cfg(feature = "relay")]
    pub(crate) fn relay(
        &self,
        call: crate::service::relaying::RelayCall,
    ) -> Result<crate::service::relaying::RelayResponse, Error> {
        let Response::Relay(answer) = self.ask(Call::Relay(call))? else { return Err(self.answer_lost()) };
        Ok(answer)
    }

    pub(crate) fn urgent(&self) -> Result<Urgent, Error> {
        let Response::Urgent(urgent) = self.ask(Call::Urgent)? else { return Err(self.answer_lost()) };
        Ok(urgent)
    }

    pub(crate) fn reader_status(&self) -> Result<ReaderStatus, Error> {
        let Response::ReaderStatus(reader_status) = self.ask(Call::ReaderStatus)? else {
            return Err(self.answer_lost());
        };
        Ok(reader_status)
    }

    pub(crate) fn states_of(&self, ids: Vec<String>) -> Result<Vec<(State, Option<String>)>, Error> {
        let Response::States(states) = self.ask(Call::States(ids))? else { return Err(self.answer_lost()) };
        Ok(states)
    }

    /// Blocks until the condition is met, and returns true. It may return false before that, and is then called again.
    pub(crate) fn watch(&self, state: &mut WaitState, watch: Watch) -> Result<bool, Error> {
        let response = self.ask_with(Call::Watch(watch), |link, request| state.watch_here(link, request))?;
        Ok(matches!(response, Response::Ready))
    }

    pub(crate) fn await_mail(&self, state: &mut WaitState) -> Result<(), Error> {
        self.watch(state, Watch::Work).map(drop)
    }

    pub(crate) fn outcomes_by(&self, call: Call) -> Result<Outcomes, Error> {
        let Response::Outcomes(outcomes) = self.ask(call)? else { return Err(self.answer_lost()) };
        Ok(outcomes)
    }

    /// Blocks until there is work. A wait for standard output claims nothing once nobody can read that.
    pub(crate) fn wait_for(&self, is_for_stdout: bool) -> Result<Next, Error> {
        let mut state = WaitState::default();
        loop {
            match check_stdout(is_for_stdout).and_then(|()| self.next_by(Call::Wait { is_for_stdout })) {
                Ok(Next::Idle(idle)) if idle.barrier.is_none() => ignore_busy(self.watch(&mut state, Watch::Work))?,
                Ok(next) => return Ok(next),
                failed => ignore_busy(failed)?,
            }
        }
    }

    /// Blocks until none of the mail is open, or until urgent mail comes.
    pub(crate) fn await_outcomes(&self, filter: MailFilter, is_for_stdout: bool) -> Result<Outcomes, Error> {
        let mut state = WaitState::default();
        loop {
            let call = Call::AwaitOutcomes { filter: filter.clone(), is_for_stdout };
            match check_stdout(is_for_stdout).and_then(|()| self.ask(call)) {
                Ok(Response::Outcomes(outcomes)) => return Ok(outcomes),
                Ok(_) => {
                    if state.registration.is_none() {
                        let link = self.link()?;
                        let inquiry = Service::new(&link.swarm, &link.mailbox).inquire(&self.caller, &filter, true);
                        state.registration = inquiry.ok().and_then(|inquiry| inquiry.begin_wait());
                    }
                    ignore_busy(self.watch(&mut state, Watch::Outcomes(filter.clone())))?;
                }
                failed => ignore_busy(failed)?,
            }
        }
    }

    fn link(&self) -> Result<Link, Error> {
        let fresh = self.fresh.lock().take();
        let Setup { project, bad_settings } = fresh.map_or_else(|| Setup::load(&self.checkout), Ok)?;
        // A role that has been removed must not pass for another that shared its worktree.
        if self.caller.role.as_ref().is_some_and(|role| project.roles_in(&self.worktree).all(|it| it.name != *role)) {
            return Err(Error::NoRole { dir: self.worktree.clone() });
        }
        let link = Link::new(project, &self.worktree)?;
        match (bad_settings, link.route) {
            // A mount has its last good settings, so a slip in editing them need not stop the swarm.
            (Some(error), Route::Mount) => self.warn(&error),
            (Some(error), _) => return Err(error),
            (None, Route::NoDaemon) => link.finish_interrupted_sends().iter().for_each(|error| self.warn(error)),
            (None, _) => {}
        }
        Ok(link)
    }

    fn warn(&self, error: &Error) {
        const MAX_KEPT: usize = 100;
        let (warnings, warning) = (&mut self.warnings.lock(), error.to_string());
        if warnings.len() < MAX_KEPT && !warnings.contains(&warning) {
            warnings.push(warning);
        }
    }

    fn ask(&self, call: Call) -> Result<Response, Error> {
        self.ask_with(call, Link::serve_here)
    }

    /// Retries `call` until it has a response. `serve_here` serves it if the daemon does not.
    fn ask_with(
        &self,
        call: Call,
        mut serve_here: impl FnMut(&Link, &Request) -> Result<Response, Error>,
    ) -> Result<Response, Error> {
        let mut request = Request::new(self.caller.clone(), call, self.clock.now());
        let start = self.clock.instant();
        let mut link = self.link()?;
        let mut disconnected_at = None;
        loop {
            request.is_last_try = self.clock.since(start) >= LOCK_TIMEOUT;
            match link
                .ask_daemon(&request)
                .and_then(|response| Ok(response.map_or_else(|| serve_here(&link, &request), Ok)?))
            {
                Ok(response) => return Ok(response),
                Err(TryError::Failed(Error::Locked { .. })) if !request.is_last_try => {}
                Err(TryError::Failed(error)) => return Err(self.after_repeat(&request, error)),
                Err(TryError::Disconnected { was_sent }) => {
                    if was_sent {
                        request.is_repeat = true;
                        disconnected_at = None;
                    }
                    if self.clock.since(*disconnected_at.get_or_insert(self.clock.instant())) > DAEMON_TIMEOUT {
                        let error = Error::NoAnswer { mailbox: link.mailbox.path(), cause: "it has ended".to_owned() };
                        return Err(self.after_repeat(&request, error));
                    }
                    let relinked = link.clear_dead_mounts().and_then(|()| self.link());
                    link = relinked.map_err(|error| self.after_repeat(&request, error))?;
                }
            }
            self.clock.back_off(start, Duration::from_millis(20));
        }
    }

    /// If a repeated change could not even read the mail, nobody knows what its first try did.
    fn after_repeat(&self, request: &Request, error: Error) -> Error {
        use Call::{Control, Done, Fail, PutBack, Relay, Send, SendFile};
        let is_change = matches!(
            request.call,
            Send { .. } | SendFile { .. } | Done { .. } | Fail { .. } | PutBack { .. } | Control(_) | Relay(_)
        );
        let could_not_read = matches!(error, Error::Project(_) | Error::Locked { .. } | Error::NoAnswer { .. });
        if request.is_repeat && is_change && could_not_read { self.answer_lost() } else { error }
    }

    fn answer_lost(&self) -> Error {
        Error::AnswerLost { mailbox: self.worktree.join(layout::STORE_DIR) }
    }
}

fn remark(text: &str) -> Result<Remark, Error> {
    text.parse().map_err(|reason| Error::NotAllowed { reason })
}

/// A wait goes on through a locked mailbox or a suspended daemon.
fn ignore_busy<T>(result: Result<T, Error>) -> Result<(), Error> {
    match result {
        Err(Error::Locked { .. } | Error::NoAnswer { .. }) => Ok(()),
        result => result.map(drop),
    }
}

fn check_stdout(is_for_stdout: bool) -> Result<(), Error> {
    if is_for_stdout && has_no_reader(io::stdout()) { Err(Error::Unheard) } else { Ok(()) }
}
