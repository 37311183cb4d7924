//! Serves a reader: claims its work, shows it what is urgent, and ends its work.

use std::io;
use std::path::PathBuf;

use super::handler::CallError;
use super::{Barrier, Completed, Error, Idle, Message, Next, ReaderStatus, Request, Response, Service, Urgent, Work};
use crate::handoff::Progress;
use crate::project::ReceiveMode;
use crate::project::git::head_of;
use crate::project::run_record::{current_attempt, running_attempt};
use crate::queue::follow::handoffd_queue;
use crate::queue::follow::urgent::{self, UrgentItems};
use crate::queue::mailbox::{heartbeat, pause};
use crate::queue::work::finish::{self, Ending};
use crate::queue::work::{claim, pools};
use crate::queue::{self, CurrentWork, Forbidden, Heartbeat, Item, LockWait, PendingWork, Reader, UrgentFilter};
use crate::store::{Entry, if_present, layout};

impl Service<'_> {
    /// Returns the reader's current work. If there is none, this claims the next.
    pub fn next(self, reader: &Reader, lock_wait: LockWait) -> queue::Result<Next> {
        heartbeat::record(self.mailbox, Heartbeat::Reader(reader));
        let blocked_by = |barrier: Barrier| Ok(Next::Idle(Idle { barrier: Some(barrier), ..self.idle(reader)? }));
        // An attempt has the code of its own task, so the next task has to wait for an attempt of its own.
        if self.is_between_tasks_of_run(reader)? {
            return blocked_by(Barrier::Attempt);
        }
        let unapproved = handoffd_queue::sends_blocking_claims(self.swarm, &reader.role)?;
        if !unapproved.is_empty() && !self.mailbox.index()?.has_work(reader)? {
            return blocked_by(Barrier::Approval(unapproved));
        }
        match claim::claim(self.swarm, self.mailbox, reader, lock_wait) {
            Err(queue::Error::Forbidden(Forbidden::NeedsHelper(_))) => blocked_by(Barrier::Helper),
            claimed => Ok(self.describe(claimed?, reader)?),
        }
    }

    /// Whether a command that `run` has started for `reader` has ended its task, and is still running.
    fn is_between_tasks_of_run(self, reader: &Reader) -> io::Result<bool> {
        let has_attempt =
            reader.worker.is_none() && running_attempt(&self.swarm.project.checkout, &reader.role).is_some();
        Ok(has_attempt && !self.mailbox.index()?.has_work(reader)?)
    }

    fn idle(self, reader: &Reader) -> io::Result<Idle> {
        Ok(Idle { unsent: self.unsent()?, is_paused: pause::is_paused(self.mailbox, &reader.role)?, barrier: None })
    }

    /// Lists the reader's waiting answers, urgent mail and cancelled work, without changing anything.
    pub fn urgent(self, reader: &Reader) -> io::Result<Urgent> {
        self.list_urgent(reader, UrgentFilter::All)
    }

    fn list_urgent(self, reader: &Reader, which: UrgentFilter) -> io::Result<Urgent> {
        Ok(self.describe_urgent(if_present(urgent::list(self.mailbox, reader, which))?.unwrap_or_default()))
    }

    pub(super) fn reader_status(self, reader: &Reader, lists_urgent: bool) -> io::Result<ReaderStatus> {
        heartbeat::record(self.mailbox, Heartbeat::Reader(reader));
        let pending = if_present(PendingWork::of(self.swarm, self.mailbox, reader))?.unwrap_or_default();
        let work = if !pending.work.is_empty()
            && let Next::Work(work) = self.peek(reader)?
        {
            Some(work)
        } else {
            None
        };
        let cancellations = self.list_urgent(reader, UrgentFilter::Cancellations)?;
        let cancelled = cancellations.cancelled.into_iter().map(|work| work.path).collect();
        let urgent = if lists_urgent { self.list_urgent(reader, UrgentFilter::Unshown)? } else { Urgent::default() };
        Ok(ReaderStatus { pending, work, urgent, cancelled })
    }

    /// Returns the work that `next` would return, without claiming it.
    pub fn peek(self, reader: &Reader) -> io::Result<Next> {
        self.describe(claim::peek(self.swarm, self.mailbox, reader)?, reader)
    }

    /// Returns how far the work of `reader` has got, for the stamps of `done`, `fail` and `defer`.
    pub(super) fn progress_of(self, reader: &Reader) -> Progress {
        if !(self.mailbox.has_agents() && self.swarm.policy.we_deliver()) {
            return Progress::default();
        }
        let is_attempt =
            reader.worker.is_none() && current_attempt(&self.swarm.project.checkout, &reader.role).is_some();
        Progress {
            commit: head_of(&self.mailbox.worktree),
            tried_by: is_attempt.then(|| reader.role.clone()),
            ..Progress::default()
        }
    }

    pub(super) fn finish(self, request: &Request, only: Option<&str>, ending: Ending) -> Result<Response, CallError> {
        let Self { swarm, mailbox, .. } = self;
        let reader = self.reader(&request.caller)?;
        let files = self.end_work(request, &reader, only, ending)?;
        self.send_notices(&files);
        if matches!(ending, Ending::PutBack(_)) {
            pools::try_return_to_pool(swarm, mailbox);
        }
        self.advance();
        let dir = files.first().map(|file| layout::parent(file));
        let batch = dir.filter(|dir| matches!(Entry::of(dir), Entry::Batch(_)));
        Ok(Response::Completed(Completed {
            files: self.absolute_paths(&files),
            batch: batch.map(|path| mailbox.absolute_path(path)),
            has_more: claim::claims_available(swarm, mailbox, &reader.role).ok().map(|count| count > 0),
        }))
    }

    /// Ends the reader's current work, and returns its new paths. If `only` is given, it has to name that work.
    fn end_work(
        self,
        request: &Request,
        reader: &Reader,
        only: Option<&str>,
        ending: Ending,
    ) -> Result<Vec<PathBuf>, CallError> {
        let locked = &mut self.mailbox.lock(request.lock_wait())?;
        if request.is_repeat
            && let Some(files) = finish::find_ended(locked, ending, request.asked_at)?
        {
            return Ok(files);
        }
        let takes_batches = self.mailbox.roles().mode_of(&reader.role) == ReceiveMode::Batch;
        let work = match locked.repair_in_process(Some(reader))?.work_of(reader) {
            CurrentWork::Assigned(work) => work,
            CurrentWork::Ambiguous(paths) => return Err(Error::Ambiguous { paths: self.absolute_paths(&paths) }.into()),
            CurrentWork::None => return Err(Error::NothingInProcess { takes_batches }.into()),
        };
        if let Some(named) = only
            && !finish::id_matches_work(self.mailbox, &work, named)?
        {
            let current = self.mailbox.absolute_path(&work.path);
            return Err(Error::NotCurrent { named: named.to_owned(), current, takes_batches }.into());
        }
        Ok(finish::finish(locked, &work, ending, request.asked_at)?)
    }

    fn absolute_paths(self, paths: &[PathBuf]) -> Vec<PathBuf> {
        paths.iter().map(|path| self.mailbox.absolute_path(path)).collect()
    }

    pub(super) fn message(self, Item { path, handoff }: Item) -> Message {
        let question = self.swarm.project.settings.kinds.question_of(&handoff).map(str::to_owned);
        Message { path: self.mailbox.absolute_path(&path), handoff, question }
    }

    pub(super) fn describe_urgent(self, UrgentItems { mut cancelled, mail }: UrgentItems) -> Urgent {
        for work in &mut cancelled {
            work.path = self.mailbox.absolute_path(&work.path);
        }
        Urgent { cancelled, messages: mail.into_iter().map(|item| self.message(item)).collect() }
    }

    fn describe(self, work: CurrentWork, reader: &Reader) -> io::Result<Next> {
        Ok(match work {
            CurrentWork::Assigned(work) => Next::Work(Work {
                batch: work.is_batch().then(|| self.mailbox.absolute_path(&work.path)),
                messages: work.items.into_iter().map(|item| self.message(item)).collect(),
            }),
            CurrentWork::Ambiguous(paths) => Next::Ambiguous(self.absolute_paths(&paths)),
            CurrentWork::None => Next::Idle(self.idle(reader)?),
        })
    }
}
