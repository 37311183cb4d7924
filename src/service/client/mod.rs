//! The client API, `Agent`: opening a role, and one method for each call.

pub mod daemon;
pub(super) mod draft_file;
pub mod instance;
mod link;
mod retry;
pub(super) mod stores;
mod waiting;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use self::draft_file::DraftFile;
use self::link::{Link, Route};
#[cfg(feature = "relay")]
use super::relaying::{RelayCall, RelayResponse};
use super::request::Caller;
use super::{Call, Completed, Control, Error, MailFilter, Next, Outcomes, ReaderStatus, Response, Sent, Urgent};
use crate::handoff::{AttemptUsage, Handoff, Outcome, Progress, Remark, RoleName, State, WorkerName};
use crate::project::run_record::{AttemptId, running_attempt};
use crate::project::{self, Checkout, Confinement, Project, Role, Settings};
use crate::queue::work::cancel_lines::CancelledCopy;
use crate::store::layout;

/// One role of a project, or one named worker of that role.
///
/// A call that returns `Ok` has taken effect exactly once, and durably.
#[derive(Debug)]
#[non_exhaustive]
pub struct Agent {
    checkout: Checkout,
    worktree: PathBuf,
    caller: Caller,
    /// The project as loaded by `open`, cached for the first call. Each later call loads the project again.
    cached_project: Mutex<Option<LoadedProject>>,
    warnings: Mutex<Vec<String>>,
}

#[derive(Debug)]
struct LoadedProject {
    project: Project,
    /// The error in the settings file, if any. `project` then has the default settings.
    bad_settings: Option<project::Error>,
}

impl LoadedProject {
    fn load(checkout: &Checkout) -> Result<Self, Error> {
        let (project, bad_settings) = Project::load_despite_bad_settings(checkout.clone()).map_err(Error::project)?;
        Ok(Self { project, bad_settings })
    }
}

impl Agent {
    /// Opens the role whose worktree contains `dir`. In a main checkout that has no role, that is `human`.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self, Error> {
        Self::at(&dir.as_ref().canonicalize().map_err(Error::project)?, None, None)
    }

    /// Opens the role named `role` in the project that contains `dir`.
    pub fn open_as(dir: impl AsRef<Path>, role: &str) -> Result<Self, Error> {
        let role = role.parse().map_err(Error::project)?;
        Self::at(&dir.as_ref().canonicalize().map_err(Error::project)?, Some(role), None)
    }

    /// Makes this agent act as the named worker of its role. Each worker has its own current task.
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

    /// Returns the current task or batch, or claims the next one if there is none.
    pub fn next(&self) -> Result<Next, Error> {
        self.next_by(Call::Next)
    }

    /// As [`next`](Self::next), but blocks until there is work, also while the daemon is restarted.
    pub fn wait(&self) -> Result<Next, Error> {
        self.wait_for(false)
    }

    /// Completes the current work.
    pub fn done(&self) -> Result<Completed, Error> {
        self.complete(None, None)
    }

    /// Completes the current work, with a one-line result for its sender.
    pub fn done_with(&self, result: &str) -> Result<Completed, Error> {
        self.complete(None, Some(remark(result)?))
    }

    /// Marks the current work as failed, with a reason for its sender.
    pub fn fail(&self, reason: &str) -> Result<Completed, Error> {
        self.finish_by(Call::Fail { only: None, reason: remark(reason)? })
    }

    /// Sets the current work aside until all that was sent for it has ended. It then comes back, with `notes`.
    pub fn defer(&self, notes: Option<&str>) -> Result<Completed, Error> {
        self.finish_by(Call::Defer { only: None, notes: notes.map(remark).transpose()? })
    }

    /// Returns the states of this role's latest sends, and of all its sends that are still waiting or in process.
    pub fn outcomes(&self) -> Result<Outcomes, Error> {
        self.outcomes_by(Call::Outcomes(MailFilter::All))
    }

    /// Blocks until every recipient has answered or finished the handoff `id`, or until urgent mail arrives.
    pub fn wait_for_outcomes(&self, id: &str) -> Result<Outcomes, Error> {
        self.await_outcomes(MailFilter::Named(id.to_owned()), false)
    }
}

impl Agent {
    /// Opens `role`, or else the role whose worktree contains `dir`. `dir` must be absolute and free of symlinks.
    pub(crate) fn at(dir: &Path, role: Option<RoleName>, worker: Option<WorkerName>) -> Result<Self, Error> {
        let checkout = Checkout::find(dir).map_err(Error::project)?;
        let loaded = LoadedProject::load(&checkout)?;
        let attempt = AttemptId::of_this_process(&checkout);
        let role = match (role, attempt.as_ref().and_then(AttemptId::role)) {
            (Some(named), Some(own)) if named != own => return Err(Error::other_role(&own)),
            (named, own) => named.or(own),
        };
        let worktree = match &role {
            Some(role) => &loaded.project.reader(role).map_err(Error::project)?.worktree,
            None => loaded.project.mailbox_for_caller_in(dir).ok_or_else(|| Error::NoRole { dir: dir.to_owned() })?,
        };
        Ok(Self {
            checkout,
            worktree: worktree.to_owned(),
            caller: Caller { role, worker, dir: Some(dir.into()), attempt },
            cached_project: Mutex::new(Some(loaded)),
            warnings: Mutex::default(),
        })
    }

    /// Opens a role of a project that has just been loaded.
    pub(crate) fn of_role(project: &Project, role: &Role) -> Self {
        let cached_project = Mutex::new(Some(LoadedProject { project: project.clone(), bad_settings: None }));
        Self { cached_project, ..Self::for_role_in_checkout(&project.checkout, role) }
    }

    /// Opens a role, and loads the project at the first call.
    pub(crate) fn for_role_in_checkout(checkout: &Checkout, role: &Role) -> Self {
        let caller = Caller { role: Some(role.name.clone()), ..Caller::default() };
        Self {
            checkout: checkout.clone(),
            worktree: role.worktree.clone(),
            caller,
            cached_project: None.into(),
            warnings: Mutex::default(),
        }
    }

    /// Returns the role that the caller named, or `None` if the role is inferred from the worktree.
    pub(crate) fn role(&self) -> Option<&RoleName> {
        self.caller.role.as_ref()
    }

    /// Returns a warning if `commit` is the worktree's `HEAD`, and there is uncommitted work.
    pub(crate) fn uncommitted_work(&self, commit: &str) -> Option<String> {
        // The person may be sending from a confined role's worktree. An attempt's git inherits its confinement.
        let project = if self.caller.attempt.is_none() { Project::load(self.checkout.clone()).ok() } else { None };
        let confinement = project.and_then(|project| Confinement::in_worktree(&project, &self.worktree));
        project::uncommitted_work(&self.worktree, commit, confinement.as_ref())
    }

    pub(crate) fn worktree(&self) -> &Path {
        &self.worktree
    }

    /// Returns the settings that `open` loaded, or `None` once the first call has been made.
    pub(crate) fn settings(&self) -> Option<Settings> {
        self.cached_project.lock().as_ref().map(|loaded| loaded.project.settings.clone())
    }

    /// The checkout in which this agent's commits are looked up.
    pub(crate) fn checkout_dir(&self) -> &Path {
        if self.worktree.starts_with(&self.checkout.git_dir) { &self.checkout.root } else { &self.worktree }
    }

    /// Returns and clears the warnings: errors that did not make a call fail.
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

    /// Completes the current work. Under `run`, its outcome also names any uncommitted changes, and so does a warning.
    pub(crate) fn complete(&self, only: Option<String>, result: Option<Remark>) -> Result<Completed, Error> {
        let attempt = self.caller.attempt.as_ref().and_then(|id| running_attempt(&self.checkout, &id.role()?));
        let has_own_branch = attempt.is_some_and(|attempt| attempt.branch.is_some());
        let tree = if has_own_branch { self.checkout.linked_worktree(&self.worktree) } else { None };
        let uncommitted = tree.and_then(|tree| project::name_some(&tree.status().ok()?.changes));
        let completed = self.finish_by(Call::Done { only, result, uncommitted: uncommitted.clone() })?;
        if let Some(files) = uncommitted {
            self.warn(&format_args!(
                "the task is done, but its result lacks the uncommitted changes to {files}; its sender is told so"
            ));
        }
        Ok(completed)
    }

    pub(crate) fn reject(&self, id: &str, reason: &str) -> Result<(), Error> {
        self.ask(Call::Reject { id: id.to_owned(), reason: remark(reason)? }).map(drop)
    }

    /// Stamps `progress` on the handoffs with these ids, and returns the result commits that they then have.
    pub(crate) fn record_attempt(&self, ids: &[String], progress: &Progress) -> Result<Vec<String>, Error> {
        let call = Call::RecordAttempt { ids: ids.to_vec(), progress: progress.clone() };
        let Response::ResultCommits(commits) = self.ask(call)? else { return Err(self.answer_lost()) };
        Ok(commits)
    }

    pub(crate) fn record_usage(&self, ids: &[String], usage: &AttemptUsage) -> Result<(), Error> {
        self.ask(Call::RecordUsage { ids: ids.to_vec(), usage: usage.clone() }).map(drop)
    }

    pub(crate) fn sent_for(&self, ids: &[String]) -> Result<Vec<Handoff>, Error> {
        let Response::Headers(sent) = self.ask(Call::SentFor(ids.to_vec()))? else { return Err(self.answer_lost()) };
        Ok(sent)
    }

    pub(crate) fn control(&self, control: Control) -> Result<Vec<String>, Error> {
        self.control_by(Call::Control(control))
    }

    pub(crate) fn control_by(&self, call: Call) -> Result<Vec<String>, Error> {
        let Response::Controlled(ids) = self.ask(call)? else { return Err(self.answer_lost()) };
        Ok(ids)
    }

    /// Returns once all the blocked and deferred mail whose wait is over has gone on.
    pub(crate) fn advance(&self) -> Result<(), Error> {
        self.advance_by(Call::Advance { lists_folders: true })
    }

    pub(crate) fn advance_by(&self, call: Call) -> Result<(), Error> {
        /// In a busy swarm there may always be more to do, which the daemon then does by itself.
        const MAX_CALLS: usize = 100;
        for _ in 0..MAX_CALLS {
            if !matches!(self.ask(call.clone())?, Response::Pending) {
                break;
            }
        }
        Ok(())
    }

    pub(crate) fn cancel_lines(&self, ids: &[String], reason: Option<&Remark>) -> Result<Vec<CancelledCopy>, Error> {
        let only_own = AttemptId::confining_this_process(&self.checkout).is_some();
        let call = Call::CancelLines { ids: ids.to_vec(), reason: reason.cloned(), only_own };
        let Response::Cancelled(copies) = self.ask(call)? else { return Err(self.answer_lost()) };
        Ok(copies)
    }

    pub(crate) fn others_in_lines(&self, name: Option<&str>) -> Result<Vec<Outcome>, Error> {
        let call = Call::OthersInLines(name.map(str::to_owned));
        let Response::OthersInLines(outcomes) = self.ask(call)? else { return Err(self.answer_lost()) };
        Ok(outcomes)
    }

    #[cfg(feature = "relay")]
    pub(crate) fn relay(&self, call: RelayCall) -> Result<RelayResponse, Error> {
        let Response::Relay(response) = self.ask(Call::Relay(call))? else { return Err(self.answer_lost()) };
        Ok(response)
    }

    pub(crate) fn urgent(&self) -> Result<Urgent, Error> {
        let Response::Urgent(urgent) = self.ask(Call::Urgent)? else { return Err(self.answer_lost()) };
        Ok(urgent)
    }

    pub(crate) fn reader_status(&self) -> Result<ReaderStatus, Error> {
        self.ask_for_status(false)
    }

    pub(crate) fn reader_status_with_urgent(&self) -> Result<ReaderStatus, Error> {
        self.ask_for_status(true)
    }

    fn ask_for_status(&self, lists_urgent: bool) -> Result<ReaderStatus, Error> {
        let call = Call::ReaderStatus { lists_urgent };
        let Response::ReaderStatus(status) = self.ask(call)? else { return Err(self.answer_lost()) };
        Ok(status)
    }

    pub(crate) fn states_of(&self, ids: Vec<String>) -> Result<Vec<(State, Option<String>)>, Error> {
        let Response::States(states) = self.ask(Call::States(ids))? else { return Err(self.answer_lost()) };
        Ok(states)
    }

    pub(crate) fn outcomes_by(&self, call: Call) -> Result<Outcomes, Error> {
        let Response::Outcomes(outcomes) = self.ask(call)? else { return Err(self.answer_lost()) };
        Ok(outcomes)
    }

    fn link(&self) -> Result<Link, Error> {
        let cached_project = self.cached_project.lock().take();
        let LoadedProject { project, bad_settings } =
            cached_project.map_or_else(|| LoadedProject::load(&self.checkout), Ok)?;
        // Fail if the role has been removed, or the caller would act as another role of the same worktree.
        if self.caller.role.as_ref().is_some_and(|role| project.roles_in(&self.worktree).all(|it| it.name != *role)) {
            return Err(Error::NoRole { dir: self.worktree.clone() });
        }
        let link = Link::new(project, &self.worktree)?;
        match (bad_settings.map(Error::project), link.route) {
            // Only warn about a bad settings file when mounted, since the daemon keeps its last good settings.
            (Some(error), Route::Mount) => self.warn(&error),
            (Some(error), _) => return Err(error),
            (None, Route::NoDaemon) => link.finish_interrupted_sends().iter().for_each(|error| self.warn(error)),
            (None, _) => {}
        }
        Ok(link)
    }

    fn warn(&self, error: &dyn Display) {
        const MAX_WARNINGS: usize = 100;
        let warnings = &mut self.warnings.lock();
        let warning = error.to_string();
        if warnings.len() < MAX_WARNINGS && !warnings.contains(&warning) {
            warnings.push(warning);
        }
    }

    fn answer_lost(&self) -> Error {
        Error::AnswerLost { mailbox: self.worktree.join(layout::STORE_DIR) }
    }
}

fn remark(text: &str) -> Result<Remark, Error> {
    text.parse().map_err(|reason| Error::NotAllowed { reason })
}
