//! The files `inbox/done`, `inbox/fail` and `inbox/defer`. The text written to one ends the task when the file closes.

use std::sync::Arc;

use super::{Backing, CallContext, Error, Limit, NotAllowed, Result};
use crate::handoff::Remark;
use crate::queue::work::defer;
use crate::queue::{self, CurrentWork, LockWait};
use crate::service::request::Caller;
use crate::service::{self, Call, End, Request};
use crate::sys::Opener;
use crate::sys::text::without_bom;

pub(super) const HINT: &str = "Write one line here, in one go, to end your current task with those words.\n";

pub(super) struct EndingFile {
    end: End,
    caller: Caller,
    /// The id of the work that was current at the `open`, so that a slow writer cannot end the next task.
    id: String,
    opener: Opener,
    /// The node's id, and its inode number.
    inodes: [u64; 2],
    text: Vec<u8>,
    stage: Stage,
}

enum Stage {
    Open,
    /// The writer has closed the file, but a mailbox is locked.
    Closed,
    Ended,
    Refused(Arc<Error>),
}

impl EndingFile {
    /// Fails if the work cannot be ended so, since most programs ignore an error from `close`.
    pub fn open(backing: &Backing, end: End, caller: Caller, inodes: [u64; 2], call: CallContext) -> Result<Self> {
        let id = backing.serve(|service| {
            let reader = service.reader(&caller).map_err(view_error)?;
            let work = service.mailbox.current_work(&reader)?;
            let first = match &work {
                CurrentWork::Assigned(work) => work.items.first(),
                CurrentWork::Ambiguous(paths) => {
                    return Err(view_error(service::Error::Ambiguous { paths: paths.clone() }));
                }
                CurrentWork::None => None,
            };
            let id = first.ok_or_else(|| refusal("nothing is in process"))?.handoff.id().to_owned();
            if end == End::Deferred {
                defer::check(service.swarm, service.mailbox, &reader)?;
            }
            Ok(id)
        })?;
        Ok(Self { end, caller, id, opener: Opener::new(call.thread), inodes, text: Vec::new(), stage: Stage::Open })
    }

    pub fn write(&mut self, data: &[u8]) -> Result<()> {
        /// Leaves room for a byte order mark and a line break.
        const MAX_BYTES: usize = Remark::MAX_BYTES + 5;
        match self.stage {
            Stage::Open if self.text.len() + data.len() > MAX_BYTES => self.refuse(Limit::Size.into()),
            Stage::Open => self.text.extend(data),
            Stage::Closed | Stage::Ended => return Err(refusal("the task has ended, so it takes no more text")),
            Stage::Refused(_) => {}
        }
        self.check_not_refused()
    }

    /// Handles a `close` of one descriptor. The opener's last one ends the task.
    pub fn flush(&mut self, backing: &Backing, call: CallContext) -> Result<()> {
        if matches!(self.stage, Stage::Closed) || self.opener.has_closed_all(call.thread, self.inodes) {
            self.close(backing, call.lock_wait)?;
        }
        self.check_not_refused()
    }

    pub fn close(&mut self, backing: &Backing, lock_wait: LockWait) -> Result<()> {
        if !matches!(self.stage, Stage::Open | Stage::Closed) {
            return Ok(());
        }
        self.stage = Stage::Closed;
        match self.end_work(backing, lock_wait) {
            Ok(()) => self.stage = Stage::Ended,
            Err(error) if error.should_retry(lock_wait) => return Err(error),
            Err(error) => self.refuse(error),
        }
        self.check_not_refused()
    }

    fn end_work(&self, backing: &Backing, lock_wait: LockWait) -> Result<()> {
        // A command that has failed leaves its redirected output empty.
        if self.text.is_empty() {
            return Err(refusal("nothing was written; write at least a line break"));
        }
        let text = str::from_utf8(&self.text).ok().filter(|text| !text.contains('\0'));
        let text = without_bom(text.ok_or_else(|| refusal("the text is not UTF-8"))?).replace("\r\n", "\n");
        let words = if text.trim().is_empty() { None } else { Some(text.parse().map_err(refusal)?) };
        let only = Some(self.id.clone());
        let call = match self.end {
            End::Done => Call::Done { only, result: words, uncommitted: None },
            End::Failed => Call::Fail { only, reason: words.ok_or_else(|| refusal("inbox/fail needs a reason"))? },
            End::Deferred => Call::Defer { only, notes: words },
        };
        let request = Request::new(self.caller.clone(), call, backing.clock().now());
        let request = Request { is_last_try: lock_wait == LockWait::LastTry, ..request };
        backing.serve(|service| service.answer(&request)).map(drop).map_err(view_error)
    }

    fn refuse(&mut self, cause: Error) {
        self.stage = Stage::Refused(Arc::new(cause));
    }

    fn check_not_refused(&self) -> Result<()> {
        if let Stage::Refused(cause) = &self.stage { Err(Error::DraftRefused(cause.clone())) } else { Ok(()) }
    }
}

fn refusal(reason: impl Into<String>) -> Error {
    NotAllowed::CannotEnd(reason.into()).into()
}

fn view_error(error: service::Error) -> Error {
    match error {
        service::Error::Locked { mailbox } => queue::Error::Locked(mailbox).into(),
        service::Error::Disk { cause, .. } => std::io::Error::other(cause).into(),
        service::Error::RoleRequired { .. } => refusal(format!("{error}; add @ROLE to the file's name")),
        other => refusal(other.to_string()),
    }
}
