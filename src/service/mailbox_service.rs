//! The service of one mailbox: the one implementation behind a mount's files and the commands.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use super::error::Error;
use super::request::{Answer, Call, Caller, Request};
use super::values::{Completed, Idle, Message, Next, Sent, UnsentDraft, Work};
use crate::handoff::name::Standard;
use crate::handoff::{Verdict, header};
use crate::project::ReceiveMode;
use crate::queue::claim::{self, Completion, Finished};
use crate::queue::{
    self, Author, Item, Mailbox, Origin, Patience, Reader, Receipt, Submission, Swarm, receipts, send, unsent,
};
use crate::store::{Entry, layout};

#[derive(Clone, Copy)]
pub struct Service<'a> {
    pub swarm: &'a Swarm,
    pub mailbox: &'a Mailbox,
    /// A daemon watches the outbox, so a send stops at its commit.
    pub hands_over: bool,
}

impl<'a> Service<'a> {
    pub fn new(swarm: &'a Swarm, mailbox: &'a Mailbox) -> Self {
        Self { swarm, mailbox, hands_over: false }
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
    pub fn next(self, reader: &Reader, patience: Patience) -> queue::Result<Next> {
        Ok(self.describe(claim::claim(self.mailbox, reader, patience)?)?)
    }

    /// What `next` would give. This changes nothing.
    pub fn peek(self, reader: &Reader) -> io::Result<Next> {
        self.describe(claim::peek(self.mailbox, reader)?)
    }

    pub fn unsent(self) -> io::Result<Vec<UnsentDraft>> {
        let entries = unsent::list(self.swarm, self.mailbox)?.into_iter();
        Ok(entries
            .map(|entry| UnsentDraft { path: self.mailbox.absolute(&entry.path), reason: entry.reason })
            .collect())
    }

    pub fn reader(self, caller: &Caller) -> Result<Reader, Error> {
        let local = self.mailbox.roles();
        let required = || Error::RoleRequired { roles: local.names.iter().map(ToString::to_string).collect() };
        local.reader(caller.role.as_ref(), caller.worker.as_ref()).ok_or_else(required)
    }

    /// Carries out one try of a command's request.
    pub fn answer(self, request: &Request) -> Result<Answer, Error> {
        match &request.call {
            Call::Send { .. } | Call::SendFile { .. } if request.is_repeat => match self.earlier_send(request)? {
                Some(receipt) => Ok(Answer::Sent(self.sent(receipt))),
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
                Ok(Answer::Sent(self.sent(receipt.map_err(self.failed())?)))
            }
            Call::SendFile { path } => Ok(Answer::Sent(self.sent(self.send_file(request, Path::new(path))?))),
            Call::Next | Call::Wait { .. } => {
                self.next(&self.reader(&request.caller)?, request.patience()).map(Answer::Next).map_err(self.failed())
            }
            Call::Done { only } => self.done(request, only.as_deref()).map(Answer::Completed),
        }
    }

    fn failed<E: Into<queue::Error>>(self) -> impl Fn(E) -> Error {
        move |error| Error::of_queue(self.mailbox, error.into())
    }

    fn send_text(self, request: &Request, name: &OsStr, text: &[u8], origin: Origin) -> queue::Result<Receipt> {
        let (Caller { role, dir, .. }, local) = (&request.caller, self.mailbox.roles());
        let submission = Submission {
            author: Author {
                role: role.as_ref().filter(|role| local.names.contains(role)),
                dir: dir.as_deref().map(Path::new),
            },
            created_at: Some(request.asked_at),
            hand_over: self.hands_over,
            ..Submission::new(name, text, origin, request.patience())
        };
        self.send(self.judge(&submission), &submission)
    }

    /// The daemon may be sending a file in the outbox at this moment, or may have done. It is sent once.
    fn send_file(self, request: &Request, path: &Path) -> Result<Receipt, Error> {
        let (name, is_in_outbox) = (layout::file_name(path), Entry::of(path).is_send());
        let unreadable = |cause: &dyn std::fmt::Display| Error::unreadable(&self.mailbox.absolute(path), cause);
        self.mailbox.reach().map_err(self.failed())?;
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
        let stored_name = receipts::stored_name_of(self.mailbox, name, request.patience()).map_err(self.failed())?;
        // An agent that hears only "cannot read" of a draft that has been sent would send it again.
        self.result_of(stored_name.as_deref())?.ok_or_else(|| {
            unreadable(&"there is no such file (writing to outbox/ is a send: look in sent/ and failed/)")
        })
    }

    fn earlier_send(self, request: &Request) -> Result<Option<Receipt>, Error> {
        let name = receipts::name_created_at(self.mailbox, request.asked_at, request.patience());
        self.result_of(name.map_err(self.failed())?.as_deref())
    }

    fn result_of(self, name: Option<&OsStr>) -> Result<Option<Receipt>, Error> {
        name.map_or(Ok(None), |name| receipts::result_of(self.mailbox, name).map_err(self.failed()))
    }

    pub fn sent(self, Receipt { path, lacking }: Receipt) -> Sent {
        // The send stands even if its file cannot be read back.
        let head = self.mailbox.head(&path).ok().flatten();
        let value_of = |name: &str| Some(head.as_ref()?.get(name)?.to_owned());
        let id = value_of(header::ID).or_else(|| Some(Standard::parse(layout::file_name(&path))?.id.to_owned()));
        Sent { path: self.mailbox.absolute(&path), id, commit: value_of(header::COMMIT), lacking }
    }

    fn done(self, request: &Request, only: Option<&str>) -> Result<Completed, Error> {
        let (mailbox, reader) = (self.mailbox, self.reader(&request.caller)?);
        let complete = || {
            if request.is_repeat
                && let Some(earlier) = claim::completed_at(mailbox, request.asked_at, request.patience())?
            {
                return Ok(Completion::Done(earlier));
            }
            claim::complete(mailbox, &reader, only, request.asked_at, request.patience())
        };
        let takes_batches = mailbox.roles().mode_of(&reader.role) == ReceiveMode::Batch;
        match complete().map_err(self.failed())? {
            Completion::Done(Finished { files, batch }) => Ok(Completed {
                files: files.iter().map(|path| mailbox.absolute(path)).collect(),
                batch: batch.map(|path| mailbox.absolute(&path)),
                has_more: claim::claims_available(mailbox, &reader.role).ok().map(|count| count > 0),
            }),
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

    fn describe(self, work: queue::Work) -> io::Result<Next> {
        let message = |Item { path, handoff }: Item| Message { path: self.mailbox.absolute(&path), handoff };
        Ok(match work {
            queue::Work::Assigned(work) => Next::Work(Work {
                batch: work.is_batch().then(|| self.mailbox.absolute(&work.path)),
                messages: work.items.into_iter().map(message).collect(),
            }),
            queue::Work::Ambiguous(paths) => {
                Next::Ambiguous(paths.iter().map(|path| self.mailbox.absolute(path)).collect())
            }
            queue::Work::None => Next::Idle(Idle { unsent: self.unsent()? }),
        })
    }
}
