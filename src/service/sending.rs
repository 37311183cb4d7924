//! Serves a sender: sends its drafts exactly once, and lists those that were not sent.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use super::handler::CallError;
use super::request::Caller;
use super::{Error, Request, Response, Sent, Service, UnsentDraft};
use crate::handoff::{StandardName, Verdict, header, unchecked_header};
use crate::queue::send::{self, receipts, unsent};
use crate::queue::{self, Author, Origin, Receipt, Submission, Unsent};
use crate::store::{Entry, layout};

impl Service<'_> {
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

    pub fn unsent(self) -> io::Result<Vec<UnsentDraft>> {
        self.unsent_drafts_matching(|_| true)
    }

    pub(super) fn unsent_drafts_matching(self, is_wanted: impl Fn(&Unsent) -> bool) -> io::Result<Vec<UnsentDraft>> {
        let entries = unsent::list(self.swarm, self.mailbox)?.into_iter().filter(is_wanted);
        let draft = |entry: Unsent| UnsentDraft { path: self.mailbox.absolute_path(&entry.path), reason: entry.reason };
        Ok(entries.map(draft).collect())
    }

    /// Handles a retried send: returns the receipt of the earlier try if that took effect, or else sends now.
    pub(super) fn repeat_send(self, request: &Request) -> Result<Response, CallError> {
        if let Some(receipt) = receipts::result_of_send_at(self.mailbox, request.asked_at, request.lock_wait())? {
            return Ok(Response::Sent(self.sent(receipt)));
        }
        match self.answer(&Request { is_repeat: false, ..request.clone() }) {
            // A missing file may mean that the earlier try sent it: a handoff with its own id records no send time.
            Err(Error::Unreadable { .. }) => Err(Error::AnswerLost { mailbox: self.mailbox.path() }.into()),
            result => Ok(result?),
        }
    }

    pub(super) fn send_draft(self, request: &Request, name: &OsStr, text: &[u8]) -> Result<Receipt, CallError> {
        if Path::new(name).file_name() != Some(name) {
            return Err(Error::not_allowed("a draft's name is one file name").into());
        }
        Ok(self.send_text(request, name, text, Origin::Written)?)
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
    pub(super) fn send_file(self, request: &Request, path: &Path) -> Result<Receipt, CallError> {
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
}
