//! Serves the calls on one mailbox. A mount's files and the CLI commands share this implementation.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use super::relaying::RelayCall;
use super::request::Caller;
use super::values::Cancellation;
use super::{
    Barrier, Call, Completed, Error, Idle, Inquiry, MailFilter, Message, Next, ReaderStatus, Request, Response, Sent,
    UnsentDraft, Urgent, Watch, Work, controls, relaying,
};
use crate::handoff::{Progress, StandardName, Verdict, header, unchecked_header};
use crate::project::ReceiveMode;
use crate::project::git::head_of;
use crate::project::run_record::{current_attempt, running_attempt};
use crate::queue::follow::{handoffd_queue, outcomes, urgent};
use crate::queue::lines::own;
use crate::queue::mailbox::{heartbeat, pause};
use crate::queue::send::{self, notices, parents, receipts, unsent};
use crate::queue::work::advance::{self, Again};
use crate::queue::work::finish::{self, Completion, Ending, Finished};
use crate::queue::work::{cancel_lines, claim, defer, pools};
use crate::queue::{
    self, Author, CopyId, Forbidden, Heartbeat, Item, LockWait, Mailbox, Origin, PendingWork, Reader, Receipt,
    Submission, Swarm, Unsent, UrgentFilter,
};
use crate::store::{Entry, if_present, layout};

#[derive(Clone, Copy)]
pub struct Service<'a> {
    pub swarm: &'a Swarm,
    pub mailbox: &'a Mailbox,
    /// Whether a send only queues the mail in the outbox, and leaves delivery to the daemon that watches it.
    pub leave_to_daemon: bool,
}

/// Wraps the errors of each layer so that `?` works. `Service::answer` converts it to the public `Error`.
#[derive(Debug, thiserror::Error)]
enum CallError {
    #[error(transparent)]
    Service(#[from] Error),
    #[error(transparent)]
    Queue(#[from] queue::Error),
    #[error(transparent)]
    Disk(#[from] io::Error),
}

fn not_allowed(reason: &str) -> CallError {
    Error::NotAllowed { reason: reason.to_owned() }.into()
}

impl<'a> Service<'a> {
    pub fn new(swarm: &'a Swarm, mailbox: &'a Mailbox) -> Self {
        Self { swarm, mailbox, leave_to_daemon: false }
    }

    /// Checks a text against the rules for drafts. This changes nothing.
    pub fn judge(self, submission: &Submission) -> Verdict {
        send::judge(self.swarm, self.mailbox, submission)
    }

    /// Acts on `verdict`: delivers a valid submission, or files a refused one under `failed/`.
    pub fn send(self, verdict: Verdict, submission: &Submission) -> queue::Result<Receipt> {
        let receipt = send::apply_verdict(verdict, self.swarm, self.mailbox, submission)?;
        if [header::AFTER, header::RE].iter().any(|name| unchecked_header(submission.text, name).is_some()) {
            self.advance();
        }
        Ok(receipt)
    }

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

    fn reader_status(self, reader: &Reader) -> io::Result<ReaderStatus> {
        heartbeat::record(self.mailbox, Heartbeat::Reader(reader));
        let pending = if_present(PendingWork::of(self.swarm, self.mailbox, reader))?.unwrap_or_default();
        let work = if !pending.work.is_empty()
            && let Next::Work(work) = self.peek(reader)?
        {
            Some(work)
        } else {
            None
        };
        let cancelled = self
            .list_urgent(reader, UrgentFilter::Cancellations)?
            .cancelled
            .into_iter()
            .map(|work| work.path)
            .collect();
        Ok(ReaderStatus { pending, work, urgent: self.list_urgent(reader, UrgentFilter::Unshown)?, cancelled })
    }

    /// Returns the work that `next` would return, without claiming it.
    pub fn peek(self, reader: &Reader) -> io::Result<Next> {
        self.describe(claim::peek(self.swarm, self.mailbox, reader)?, reader)
    }

    pub fn unsent(self) -> io::Result<Vec<UnsentDraft>> {
        self.unsent_drafts_matching(|_| true)
    }

    pub(super) fn unsent_drafts_matching(self, is_wanted: impl Fn(&Unsent) -> bool) -> io::Result<Vec<UnsentDraft>> {
        let entries = unsent::list(self.swarm, self.mailbox)?.into_iter().filter(is_wanted);
        let draft = |entry: Unsent| UnsentDraft { path: self.mailbox.absolute_path(&entry.path), reason: entry.reason };
        Ok(entries.map(draft).collect())
    }

    pub fn inquire(self, caller: &Caller, filter: &MailFilter, waits: bool) -> Result<Inquiry<'a>, Error> {
        let roles = Inquiry::senders(self, caller, filter, waits)?;
        Inquiry::new(self, roles, caller.worker.clone(), filter).map_err(|error| Error::from_queue(self.mailbox, error))
    }

    pub fn reader(self, caller: &Caller) -> Result<Reader, Error> {
        let local = self.mailbox.roles();
        let required = || Error::RoleRequired { roles: local.names.iter().map(ToString::to_string).collect() };
        local.reader(caller.role.as_ref(), caller.worker.as_ref()).ok_or_else(required)
    }

    /// Handles one request and returns its response. Any retrying is up to the caller.
    pub fn answer(self, request: &Request) -> Result<Response, Error> {
        let response = self.dispatch(request);
        if request.call.is_control() || matches!(request.call, Call::Reject { .. } | Call::Relay(RelayCall::Hear(_))) {
            self.advance();
        }
        response.map_err(|error| match error {
            CallError::Service(error) => error,
            CallError::Queue(error) => Error::from_queue(self.mailbox, error),
            CallError::Disk(error) => Error::disk(self.mailbox, error),
        })
    }

    fn dispatch(self, request: &Request) -> Result<Response, CallError> {
        let reader = || self.reader(&request.caller);
        let inquire = |filter, waits| self.inquire(&request.caller, filter, waits);
        let lock_wait = request.lock_wait();
        self.check_attempt(request)?;
        Ok(match &request.call {
            Call::Send { .. } | Call::SendFile { .. } if request.is_repeat => self.repeat_send(request)?,
            Call::Send { name, .. } if Path::new(name).file_name() != Some(name) => {
                return Err(not_allowed("a draft's name is one file name"));
            }
            Call::Send { name, text } => {
                Response::Sent(self.sent(self.send_text(request, name, text, Origin::Written)?))
            }
            Call::SendFile { path } => Response::Sent(self.sent(self.send_file(request, Path::new(path))?)),
            Call::Next | Call::Wait { .. } => Response::Next(self.next(&reader()?, lock_wait)?),
            Call::Done { only, result, uncommitted } => {
                let progress = &Progress { uncommitted: uncommitted.clone(), ..self.progress_of(&reader()?) };
                self.finish(request, only.as_deref(), Ending::Done { result: result.as_ref(), progress })?
            }
            Call::Fail { only, reason } => self.finish(
                request,
                only.as_deref(),
                Ending::Failed { reason, progress: &self.progress_of(&reader()?) },
            )?,
            Call::Defer { only, notes } => {
                if !request.is_repeat {
                    defer::check(self.swarm, self.mailbox, &reader()?)?;
                }
                let progress = &self.progress_of(&reader()?);
                self.finish(request, only.as_deref(), Ending::Deferred { notes: notes.as_ref(), progress })?
            }
            Call::Advance => {
                // The end of an attempt may have ended a line, and so call for an alert.
                self.mailbox.announce_change();
                if advance::catch_up(self.swarm)? == Again::Now { Response::Pending } else { Response::Ready }
            }
            Call::CancelLines { ids, reason, only_own } => {
                if *only_own {
                    self.check_own_lines(request, Some(ids))?;
                }
                let (reason, only_own, leave_to_daemon) = (reason.as_ref(), *only_own, self.leave_to_daemon);
                let request = cancel_lines::Cancellation { ids, reason, only_own, leave_to_daemon, lock_wait };
                Response::Cancelled(cancel_lines::cancel(self.swarm, request)?)
            }
            Call::OthersInLines(name) => Response::OthersInLines(own::sent_by_others(
                self.swarm,
                self.mailbox,
                &reader()?.role,
                name.as_deref(),
            )?),
            Call::Reject { id, reason } => {
                let copy = CopyId { id: id.clone(), role: reader()?.role };
                let failed = finish::reject(self.mailbox, &copy, reason, lock_wait)?;
                notices::try_to_send(self.swarm, self.mailbox, failed.as_slice(), self.leave_to_daemon);
                Response::Controlled(vec![copy.id])
            }
            Call::RecordUsage { ids, usage } => {
                finish::record_usage(self.mailbox, &reader()?.role, ids, usage, lock_wait)?;
                Response::Controlled(ids.clone())
            }
            Call::RecordAttempt { ids, progress } => {
                let role = reader()?.role;
                let copies: Vec<CopyId> = ids.iter().map(|id| CopyId { id: id.clone(), role: role.clone() }).collect();
                Response::ResultCommits(finish::record_attempt(self.mailbox, &copies, progress, lock_wait)?)
            }
            Call::SentFor(ids) => Response::Headers(parents::sent_for(self.mailbox, &reader()?.role, ids)?),
            Call::PutBack { only, attempt } => self.finish(request, Some(only), Ending::PutBack(attempt.as_ref()))?,
            Call::States(ids) => Response::States(outcomes::received_states(self.mailbox, &reader()?.role, ids)?),
            Call::ReaderStatus => Response::ReaderStatus(self.reader_status(&reader()?)?),
            Call::Urgent => Response::Urgent(self.urgent(&reader()?)?),
            Call::PeekOutcomes(filter) => Response::Outcomes(inquire(filter, false)?.peek(false)?),
            Call::Outcomes(filter) => Response::Outcomes(inquire(filter, false)?.show(lock_wait)?),
            Call::AwaitOutcomes { filter, .. } => {
                inquire(filter, true)?.end_wait(lock_wait)?.map_or(Response::Pending, Response::Outcomes)
            }
            Call::Watch(watch) if self.is_watch_ready(&request.caller, watch)? => Response::Ready,
            Call::Watch(_) => Response::Pending,
            Call::Control(control) => Response::Controlled(controls::apply(self, &reader()?.role, control, request)?),
            Call::ControlSent { holder, control } => {
                let mailbox = self.swarm.mailbox_of(holder).ok_or(Error::Confined)?;
                self.check_own_lines(request, controls::mail_of(control))?;
                Response::Controlled(controls::apply(Self { mailbox, ..self }, holder, control, request)?)
            }
            Call::Relay(call) => Response::Relay(relaying::answer(self, &reader()?.role, call, lock_wait)?),
            Call::Daemon(_) => return Err(not_allowed("only the daemon's socket takes this call")),
        })
    }

    fn check_own_lines(self, request: &Request, ids: Option<&[String]>) -> Result<(), CallError> {
        let role = self.reader(&request.caller)?.role;
        let is_own = own::are_all_in_lines_of(self.swarm, &role, ids.ok_or(Error::Confined)?)?;
        if is_own { Ok(()) } else { Err(Error::Confined.into()) }
    }

    /// Lets the mail go on that has waited for the change just made, so that the caller's next call finds it so.
    fn advance(self) {
        if !self.leave_to_daemon {
            advance::try_to_advance(self.swarm);
        }
    }

    /// Refuses to send, claim or end work for a process whose attempt is over, or is another role's.
    fn check_attempt(self, request: &Request) -> Result<(), Error> {
        let call = &request.call;
        let is_change = call.is_send()
            || call.ends_work()
            || matches!(call, Call::Next | Call::Wait { .. } | Call::ControlSent { .. } | Call::CancelLines { .. });
        let Some(attempt) = request.caller.attempt.as_ref().filter(|_| is_change) else { return Ok(()) };
        match attempt.role() {
            _ if !attempt.is_running(&self.swarm.project.checkout) => Err(Error::AttemptOver),
            Some(own) if own != self.reader(&request.caller)?.role => Err(Error::other_role(&own)),
            _ => Ok(()),
        }
    }

    /// Returns how far the work of `reader` has got, for the stamps of `done`, `fail` and `defer`.
    fn progress_of(self, reader: &Reader) -> Progress {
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

    fn is_watch_ready(self, caller: &Caller, watch: &Watch) -> Result<bool, CallError> {
        Ok(match watch {
            Watch::Work => {
                matches!(if_present(self.peek(&self.reader(caller)?))?, Some(Next::Work(_) | Next::Ambiguous(_)))
            }
            Watch::Outcomes(filter) => self.inquire(caller, filter, true)?.can_end_wait()?,
        })
    }

    /// Handles a retried send: returns the receipt of the earlier try if that took effect, or else sends now.
    fn repeat_send(self, request: &Request) -> Result<Response, CallError> {
        if let Some(receipt) = receipts::result_of_send_at(self.mailbox, request.asked_at, request.lock_wait())? {
            return Ok(Response::Sent(self.sent(receipt)));
        }
        match self.answer(&Request { is_repeat: false, ..request.clone() }) {
            // A missing file may mean that the earlier try sent it: a handoff with its own id records no send time.
            Err(Error::Unreadable { .. }) => Err(Error::AnswerLost { mailbox: self.mailbox.path() }.into()),
            result => Ok(result?),
        }
    }

    fn send_text(self, request: &Request, name: &OsStr, text: &[u8], origin: Origin) -> queue::Result<Receipt> {
        let Caller { role, worker, dir, .. } = &request.caller;
        let local = self.mailbox.roles();
        let reader = local.reader(role.as_ref(), worker.as_ref());
        let submission = Submission {
            author: Author {
                role: reader.as_ref().map(|reader| &reader.role),
                worker: reader.as_ref().and_then(|reader| reader.worker.as_ref()),
                dir: dir.as_deref().map(Path::new),
            },
            created_at: Some(request.asked_at),
            leave_to_daemon: self.leave_to_daemon,
            writer_is_told: true,
            ..Submission::new(name, text, origin, request.lock_wait())
        };
        self.send(self.judge(&submission), &submission)
    }

    /// Sends a file of this mailbox exactly once, even if the daemon is sending it now or has done so.
    fn send_file(self, request: &Request, path: &Path) -> Result<Receipt, CallError> {
        let name = layout::file_name(path);
        let is_in_outbox = Entry::of(path).is_send();
        let unreadable = |cause: &dyn std::fmt::Display| Error::unreadable(&self.mailbox.absolute_path(path), cause);
        self.mailbox.locate()?;
        let mut places = vec![send::stored_path(self.mailbox, path)?];
        if is_in_outbox {
            places.push(layout::sending_draft_path(name));
        }
        for place in places {
            let Some(text) = self.mailbox.store.read(&place).map_err(|error| unreadable(&error))? else { continue };
            match self.send_text(request, name, &text, Origin::of_file(&place).unwrap_or(Origin::Written)) {
                Err(queue::Error::Vanished(_)) if is_in_outbox => {}
                result => return Ok(result?),
            }
        }
        if !is_in_outbox {
            return Err(unreadable(&"there is no such file").into());
        }
        // The file is gone, so look for its receipt: "cannot read" would make the agent send the draft twice.
        if let Some(receipt) = receipts::result_of_draft(self.mailbox, name, request.lock_wait())? {
            return Ok(receipt);
        }
        Err(unreadable(&"there is no such file (writing to outbox/ is a send: look in sent/ and failed/)").into())
    }

    /// Converts the queue's `Receipt` into the public `Sent`, adding the handoff's id and commit.
    pub fn sent(self, Receipt { path, partial_failure: lacking }: Receipt) -> Sent {
        // Ignore errors in reading the headers back, since the send has already succeeded.
        let headers = self.mailbox.store.read_headers(&path).ok().flatten();
        let value_of = |name: &str| Some(headers.as_ref()?.get(name)?.to_owned());
        let id = value_of(header::ID).or_else(|| Some(StandardName::parse(layout::file_name(&path))?.id.to_owned()));
        Sent { path: self.mailbox.absolute_path(&path), id, commit: value_of(header::COMMIT), lacking }
    }

    fn finish(self, request: &Request, only: Option<&str>, ending: Ending) -> Result<Response, CallError> {
        let mailbox = self.mailbox;
        let reader = self.reader(&request.caller)?;
        let completion = if request.is_repeat
            && let Some(earlier) = finish::find_ended(mailbox, ending, request.asked_at, request.lock_wait())?
        {
            Completion::Done(earlier)
        } else {
            finish::finish(mailbox, &reader, only, ending, request.asked_at, request.lock_wait())?
        };
        let takes_batches = mailbox.roles().mode_of(&reader.role) == ReceiveMode::Batch;
        let Finished { files, batch } = match completion {
            Completion::Done(finished) => finished,
            Completion::NothingInProcess => return Err(Error::NothingInProcess { takes_batches }.into()),
            Completion::Ambiguous(paths) => return Err(Error::Ambiguous { paths: self.absolute_paths(&paths) }.into()),
            Completion::OtherWork(work) => {
                let named = only.unwrap_or_default().to_owned();
                return Err(
                    Error::NotCurrent { named, current: mailbox.absolute_path(&work.path), takes_batches }.into()
                );
            }
        };
        notices::try_to_send(self.swarm, mailbox, &files, self.leave_to_daemon);
        if matches!(ending, Ending::PutBack(_)) {
            pools::try_return_to_pool(self.swarm, mailbox);
        }
        self.advance();
        Ok(Response::Completed(Completed {
            files: self.absolute_paths(&files),
            batch: batch.map(|path| mailbox.absolute_path(&path)),
            has_more: claim::claims_available(self.swarm, mailbox, &reader.role).ok().map(|count| count > 0),
        }))
    }

    fn absolute_paths(self, paths: &[PathBuf]) -> Vec<PathBuf> {
        paths.iter().map(|path| self.mailbox.absolute_path(path)).collect()
    }

    pub(super) fn message(self, Item { path, handoff }: Item) -> Message {
        let question = self.swarm.project.settings.kinds.question_of(&handoff).map(str::to_owned);
        Message { path: self.mailbox.absolute_path(&path), handoff, question }
    }

    pub(super) fn describe_urgent(self, found: urgent::UrgentItems) -> Urgent {
        let cancellation = |urgent::CancelledWork { path, subject, reason, worker }| Cancellation {
            path: self.mailbox.absolute_path(&path),
            subject,
            reason,
            worker,
        };
        Urgent {
            cancelled: found.cancelled.into_iter().map(cancellation).collect(),
            messages: found.mail.into_iter().map(|item| self.message(item)).collect(),
        }
    }

    fn describe(self, work: queue::CurrentWork, reader: &Reader) -> io::Result<Next> {
        Ok(match work {
            queue::CurrentWork::Assigned(work) => Next::Work(Work {
                batch: work.is_batch().then(|| self.mailbox.absolute_path(&work.path)),
                messages: work.items.into_iter().map(|item| self.message(item)).collect(),
            }),
            queue::CurrentWork::Ambiguous(paths) => Next::Ambiguous(self.absolute_paths(&paths)),
            queue::CurrentWork::None => Next::Idle(self.idle(reader)?),
        })
    }
}
