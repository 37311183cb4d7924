//! The service of one mailbox: the one implementation behind a mount's files and the commands.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use super::request::{Call, Caller, MailFilter, Request, Response, Watch};
use super::values::Cancellation;
use super::{
    Barrier, Completed, Error, Idle, Inquiry, Message, Next, ReaderStatus, Sent, UnsentDraft, Urgent, Work, controls,
    relaying,
};
use crate::handoff::name::StandardName;
use crate::handoff::{Verdict, header};
use crate::project::ReceiveMode;
use crate::queue::follow::urgent::{self, Which};
use crate::queue::follow::{handoffd_queue, outcomes};
use crate::queue::mailbox::heartbeat::{self, Heartbeat};
use crate::queue::mailbox::pause;
use crate::queue::send::unsent::{self, UnsentState};
use crate::queue::send::{self, notices, receipts};
use crate::queue::work::finish::{self, Completion, Ending, Finished};
use crate::queue::work::pending::PendingWork;
use crate::queue::work::{claim, pools};
use crate::queue::{
    self, Author, Forbidden, Item, LockWait, Mailbox, Origin, Reader, Receipt, Submission, Swarm, Unsent,
};
use crate::store::{Entry, if_present, layout};

#[derive(Clone, Copy)]
pub struct Service<'a> {
    pub swarm: &'a Swarm,
    pub mailbox: &'a Mailbox,
    /// A daemon watches the outbox, so a send stops at its commit.
    pub leave_to_daemon: bool,
}

impl<'a> Service<'a> {
    pub fn new(swarm: &'a Swarm, mailbox: &'a Mailbox) -> Self {
        Self { swarm, mailbox, leave_to_daemon: false }
    }

    /// What a text amounts to. This changes nothing.
    pub fn judge(self, submission: &Submission) -> Verdict {
        send::judge(self.swarm, self.mailbox, submission)
    }

    /// Delivers a text that has been judged, or files it under `failed/`.
    pub fn send(self, verdict: Verdict, submission: &Submission) -> queue::Result<Receipt> {
        send::act_on(verdict, self.swarm, self.mailbox, submission)
    }

    /// The reader's current work, or else the next, which it claims.
    pub fn next(self, reader: &Reader, lock_wait: LockWait) -> queue::Result<Next> {
        heartbeat::record(self.mailbox, Heartbeat::Reader(reader));
        let barred = |barrier: Barrier| Ok(Next::Idle(Idle { barrier: Some(barrier), ..self.idle(reader)? }));
        let held_up_by = handoffd_queue::blocking_claims_of(self.swarm, &reader.role)?;
        if !held_up_by.is_empty() && !self.mailbox.index()?.has_work(reader)? {
            return barred(Barrier::Approval(held_up_by));
        }
        match claim::claim(self.swarm, self.mailbox, reader, lock_wait) {
            Err(queue::Error::Forbidden(Forbidden::NeedsHelper(_))) => barred(Barrier::Helper),
            claimed => Ok(self.describe(claimed?, reader)?),
        }
    }

    fn idle(self, reader: &Reader) -> io::Result<Idle> {
        Ok(Idle { unsent: self.unsent()?, is_paused: pause::is_paused(self.mailbox, &reader.role)?, barrier: None })
    }

    /// The answers and urgent mail that wait for the reader, and its cancelled work. This changes nothing.
    pub fn urgent(self, reader: &Reader) -> io::Result<Urgent> {
        let found = if_present(urgent::list(self.mailbox, reader, Which::All))?;
        Ok(self.describe_urgent(found.unwrap_or_default()))
    }

    fn reader_status(self, reader: &Reader) -> io::Result<ReaderStatus> {
        heartbeat::record(self.mailbox, Heartbeat::Reader(reader));
        let pending = if_present(PendingWork::of(self.swarm, self.mailbox, reader))?.unwrap_or_default();
        let work = match (!pending.work.is_empty()).then(|| self.peek(reader)).transpose()? {
            Some(Next::Work(work)) => Some(work),
            _ => None,
        };
        let list = |which: Which| {
            Ok::<_, io::Error>(if_present(urgent::list(self.mailbox, reader, which))?.unwrap_or_default())
        };
        let cancelled = list(Which::Cancellations)?.cancelled.into_iter().map(|work| work.path).collect();
        Ok(ReaderStatus { pending, work, urgent: self.describe_urgent(list(Which::Unshown)?), cancelled })
    }

    /// What `next` would give. This changes nothing.
    pub fn peek(self, reader: &Reader) -> io::Result<Next> {
        self.describe(claim::peek(self.swarm, self.mailbox, reader)?, reader)
    }

    pub fn unsent(self) -> io::Result<Vec<UnsentDraft>> {
        self.unsent_where(|_| true)
    }

    /// Those that have no outcome, because they never got as far as an id.
    pub(super) fn unsent_drafts(self) -> io::Result<Vec<UnsentDraft>> {
        self.unsent_where(|entry| entry.state == UnsentState::NeedsWriter)
    }

    fn unsent_where(self, is_wanted: impl Fn(&Unsent) -> bool) -> io::Result<Vec<UnsentDraft>> {
        let entries = unsent::list(self.swarm, self.mailbox)?.into_iter().filter(is_wanted);
        Ok(entries
            .map(|entry| UnsentDraft { path: self.mailbox.absolute(&entry.path), reason: entry.reason })
            .collect())
    }

    pub fn inquire(self, caller: &Caller, filter: &MailFilter, waits: bool) -> Result<Inquiry<'a>, Error> {
        let roles = Inquiry::senders(self, caller, filter, waits)?;
        Inquiry::new(self, roles, caller.worker.clone(), filter).map_err(self.failed())
    }

    pub fn reader(self, caller: &Caller) -> Result<Reader, Error> {
        let local = self.mailbox.roles();
        let required = || Error::RoleRequired { roles: local.names.iter().map(ToString::to_string).collect() };
        local.reader(caller.role.as_ref(), caller.worker.as_ref()).ok_or_else(required)
    }

    /// Carries out one try of a command's request.
    pub fn answer(self, request: &Request) -> Result<Response, Error> {
        match &request.call {
            Call::Send { .. } | Call::SendFile { .. } if request.is_repeat => match self.earlier_send(request)? {
                Some(receipt) => Ok(Response::Sent(self.sent(receipt))),
                None => self.answer(&Request { is_repeat: false, ..request.clone() }).map_err(|error| match error {
                    // The earlier try may have used the file up. A finished handoff bears no stamp of that try.
                    Error::Unreadable { .. } => Error::AnswerLost { mailbox: self.mailbox.path() },
                    other => other,
                }),
            },
            Call::Send { name, text } => {
                if Path::new(name).file_name() != Some(name) {
                    return Err(Error::NotAllowed { reason: "a draft's name is one file name".to_owned() });
                }
                let receipt = self.send_text(request, name, text, Origin::Written);
                Ok(Response::Sent(self.sent(receipt.map_err(self.failed())?)))
            }
            Call::SendFile { path } => Ok(Response::Sent(self.sent(self.send_file(request, Path::new(path))?))),
            Call::Next | Call::Wait { .. } => self
                .next(&self.reader(&request.caller)?, request.lock_wait())
                .map(Response::Next)
                .map_err(self.failed()),
            Call::Done { only, result } => self.finish(request, only, Ending::Done { result: result.as_ref() }),
            Call::Fail { only, reason } => self.finish(request, only, Ending::Failed { reason }),
            Call::PutBack { only, attempt } => {
                self.finish(request, &Some(only.clone()), Ending::PutBack(attempt.as_ref()))
            }
            Call::States(ids) => {
                let states = outcomes::of_received(self.mailbox, &self.reader(&request.caller)?.role, ids);
                states.map(Response::States).map_err(self.failed())
            }
            Call::ReaderStatus => {
                self.reader_status(&self.reader(&request.caller)?).map(Response::ReaderStatus).map_err(self.failed())
            }
            Call::Urgent => self.urgent(&self.reader(&request.caller)?).map(Response::Urgent).map_err(self.failed()),
            Call::PeekOutcomes(filter) => {
                self.inquire(&request.caller, filter, false)?.peek(false).map(Response::Outcomes).map_err(self.failed())
            }
            Call::Outcomes(filter) => {
                let shown = self.inquire(&request.caller, filter, false)?.show(request.lock_wait());
                shown.map(Response::Outcomes).map_err(self.failed())
            }
            Call::AwaitOutcomes { filter, .. } => {
                let ended = self.inquire(&request.caller, filter, true)?.end_wait(request.lock_wait());
                Ok(ended.map_err(self.failed())?.map_or(Response::Pending, Response::Outcomes))
            }
            Call::Watch(watch) => {
                Ok(if self.is_met(&request.caller, watch)? { Response::Ready } else { Response::Pending })
            }
            Call::Daemon(_) => Err(Error::NotAllowed { reason: "only the daemon's socket takes this call".to_owned() }),
            Call::Control(control) => {
                let obeyed = controls::obey(self, &self.reader(&request.caller)?.role, control, request);
                obeyed.map(Response::Controlled).map_err(self.failed())
            }
            Call::Relay(call) => {
                let answered = relaying::answer(self, &self.reader(&request.caller)?.role, call, request.lock_wait());
                answered.map(Response::Relay).map_err(self.failed())
            }
        }
    }

    fn is_met(self, caller: &Caller, watch: &Watch) -> Result<bool, Error> {
        let is_met = match watch {
            Watch::Work => if_present(self.peek(&self.reader(caller)?))
                .map(|next| next.is_some_and(|next| !matches!(next, Next::Idle(_)))),
            Watch::Cancellation(ids) => {
                let reader = self.reader(caller)?;
                heartbeat::record(self.mailbox, Heartbeat::Reader(&reader));
                self.mailbox.locate().and_then(|()| self.mailbox.work_in_process()).map(|all| {
                    let own = all.iter().filter(|work| work.reader == reader);
                    let held: Vec<&str> = own.flat_map(|work| &work.items).map(|item| item.handoff.id()).collect();
                    !ids.iter().all(|id| held.contains(&id.as_str()))
                })
            }
            Watch::Outcomes(filter) => self.inquire(caller, filter, true)?.must_wait().map(|must_wait| !must_wait),
        };
        is_met.map_err(self.failed())
    }

    fn failed<E: Into<queue::Error>>(self) -> impl Fn(E) -> Error {
        move |error| Error::of_queue(self.mailbox, error.into())
    }

    fn send_text(self, request: &Request, name: &OsStr, text: &[u8], origin: Origin) -> queue::Result<Receipt> {
        let (Caller { role, worker, dir }, local) = (&request.caller, self.mailbox.roles());
        let reader = local.reader(role.as_ref(), worker.as_ref());
        let submission = Submission {
            author: Author {
                role: reader.as_ref().map(|reader| &reader.role),
                worker: reader.as_ref().and_then(|reader| reader.worker.as_ref()),
                dir: dir.as_deref().map(Path::new),
            },
            created_at: Some(request.asked_at),
            leave_to_daemon: self.leave_to_daemon,
            ..Submission::new(name, text, origin, request.lock_wait())
        };
        self.send(self.judge(&submission), &submission)
    }

    /// The daemon may be sending a file in the outbox at this moment, or may have done. It is sent once.
    fn send_file(self, request: &Request, path: &Path) -> Result<Receipt, Error> {
        let (name, is_in_outbox) = (layout::file_name(path), Entry::of(path).is_send());
        let unreadable = |cause: &dyn std::fmt::Display| Error::unreadable(&self.mailbox.absolute(path), cause);
        self.mailbox.locate().map_err(self.failed())?;
        let stored = send::stored_path(self.mailbox, path).map_err(self.failed())?;
        for place in [Some(stored), is_in_outbox.then(|| layout::taken_path(name))].into_iter().flatten() {
            let Some(text) = self.mailbox.read(&place).map_err(|error| unreadable(&error))? else { continue };
            match self.send_text(request, name, &text, Origin::of_file(&place).unwrap_or(Origin::Written)) {
                Err(queue::Error::Vanished(_)) if is_in_outbox => {}
                result => return result.map_err(self.failed()),
            }
        }
        if !is_in_outbox {
            return Err(unreadable(&"there is no such file"));
        }
        let stored_name = receipts::stored_name_of(self.mailbox, name, request.lock_wait()).map_err(self.failed())?;
        // An agent that hears only "cannot read" of a draft that has been sent would send it again.
        self.result_of(stored_name.as_deref())?.ok_or_else(|| {
            unreadable(&"there is no such file (writing to outbox/ is a send: look in sent/ and failed/)")
        })
    }

    fn earlier_send(self, request: &Request) -> Result<Option<Receipt>, Error> {
        let name = receipts::name_created_at(self.mailbox, request.asked_at, request.lock_wait());
        self.result_of(name.map_err(self.failed())?.as_deref())
    }

    fn result_of(self, name: Option<&OsStr>) -> Result<Option<Receipt>, Error> {
        name.map_or(Ok(None), |name| receipts::result_of(self.mailbox, name).map_err(self.failed()))
    }

    pub fn sent(self, Receipt { path, lacking }: Receipt) -> Sent {
        // The send stands even if its file cannot be read back.
        let headers = self.mailbox.read_headers(&path).ok().flatten();
        let value_of = |name: &str| Some(headers.as_ref()?.get(name)?.to_owned());
        let id = value_of(header::ID).or_else(|| Some(StandardName::parse(layout::file_name(&path))?.id.to_owned()));
        Sent { path: self.mailbox.absolute(&path), id, commit: value_of(header::COMMIT), lacking }
    }

    fn finish(self, request: &Request, only: &Option<String>, ending: Ending) -> Result<Response, Error> {
        let (mailbox, reader, only) = (self.mailbox, self.reader(&request.caller)?, only.as_deref());
        let finish = || {
            if request.is_repeat
                && let Some(earlier) = finish::ended_earlier(mailbox, (ending, request.asked_at), request.lock_wait())?
            {
                return Ok(Completion::Done(earlier));
            }
            finish::finish(mailbox, &reader, only, (ending, request.asked_at), request.lock_wait())
        };
        let takes_batches = mailbox.roles().mode_of(&reader.role) == ReceiveMode::Batch;
        match finish().map_err(self.failed::<queue::Error>())? {
            Completion::Done(Finished { files, batch }) => {
                notices::try_to_send(self.swarm, mailbox, &files, self.leave_to_daemon);
                if matches!(ending, Ending::PutBack(_)) {
                    pools::try_return_to_pool(self.swarm, mailbox);
                }
                Ok(Response::Completed(Completed {
                    files: files.iter().map(|path| mailbox.absolute(path)).collect(),
                    batch: batch.map(|path| mailbox.absolute(&path)),
                    has_more: claim::claims_available(self.swarm, mailbox, &reader.role).ok().map(|count| count > 0),
                }))
            }
            Completion::NothingInProcess => Err(Error::NothingInProcess { takes_batches }),
            Completion::Ambiguous(paths) => {
                Err(Error::Ambiguous { paths: paths.iter().map(|path| mailbox.absolute(path)).collect() })
            }
            Completion::Other(current) => Err(Error::NotCurrent {
                named: only.unwrap_or_default().to_owned(),
                current: mailbox.absolute(&current.path),
                takes_batches,
            }),
        }
    }

    pub(super) fn message(self, Item { path, handoff }: Item) -> Message {
        let question = self.swarm.project.settings.kinds.question_of(&handoff).map(str::to_owned);
        Message { path: self.mailbox.absolute(&path), handoff, question }
    }

    pub(super) fn describe_urgent(self, found: urgent::Urgent) -> Urgent {
        let cancellation = |urgent::Cancelled { path, subject, reason, worker }| Cancellation {
            path: self.mailbox.absolute(&path),
            subject,
            reason,
            worker,
        };
        Urgent {
            cancelled: found.cancelled.into_iter().map(cancellation).collect(),
            messages: found.mail.into_iter().map(|item| self.message(item)).collect(),
        }
    }

    fn describe(self, work: queue::Work, reader: &Reader) -> io::Result<Next> {
        Ok(match work {
            queue::Work::Assigned(work) => Next::Work(Work {
                batch: work.is_batch().then(|| self.mailbox.absolute(&work.path)),
                messages: work.items.into_iter().map(|item| self.message(item)).collect(),
            }),
            queue::Work::Ambiguous(paths) => {
                Next::Ambiguous(paths.iter().map(|path| self.mailbox.absolute(path)).collect())
            }
            queue::Work::None => Next::Idle(self.idle(reader)?),
        })
    }
}
