//! The files `inbox/done`, `inbox/fail` and `inbox/defer`. The text written to one ends the task when the file closes.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Backing, CallContext, Error, HandleId, Limit, NotAllowed, RequestId, Result};
use crate::handoff::Remark;
use crate::queue::work::defer;
use crate::queue::{self, CurrentWork, LockWait};
use crate::service::request::Caller;
use crate::service::{self, Call, End, Request};
use crate::sys::text::without_bom;
use crate::sys::{Close, Opener};

pub(super) const HINT: &str = "Write one line here, in one go, to end your current task with those words.\n";

/// The ledger has all of this, so the next daemon ends the task if this one dies: a shell would not notice an error.
#[derive(Serialize, Deserialize)]
pub(super) struct EndingFile {
    end: End,
    caller: Caller,
    /// The id of the work that was current at the `open`, so that a slow writer cannot end the next task.
    id: String,
    opener: Opener,
    handle: HandleId,
    /// The node's id, and its inode number.
    inodes: [u64; 2],
    text: Vec<u8>,
    /// The call that last added to `text`, which must add nothing if it is repeated.
    last_write: Option<RequestId>,
    stage: Stage,
    /// False if the file has been restored from the ledger of an earlier daemon.
    #[serde(skip)]
    is_opened_here: bool,
}

#[derive(Serialize, Deserialize)]
enum Stage {
    Open,
    /// The writer has closed the file at this time, and the task is to be ended.
    Closed(Timestamp),
    Ended,
    /// This cannot be written to the ledger, which then forgets the file.
    #[serde(skip)]
    Refused(Arc<Error>),
}

impl EndingFile {
    /// Fails if the work cannot be ended so, since most programs ignore an error from `close`.
    pub fn open(
        backing: &Backing,
        end: End,
        caller: Caller,
        handle: HandleId,
        inodes: [u64; 2],
        call: CallContext,
    ) -> Result<Self> {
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
        let file = Self {
            end,
            caller,
            id,
            opener: Opener::new(call.thread),
            handle,
            inodes,
            text: Vec::new(),
            last_write: None,
            stage: Stage::Open,
            is_opened_here: true,
        };
        file.save(backing);
        Ok(file)
    }

    fn save(&self, backing: &Backing) {
        backing.ledger.set(self.handle.0, self);
    }

    pub fn write(&mut self, backing: &Backing, data: &[u8], call: CallContext) -> Result<()> {
        /// Leaves room for a byte order mark and a line break.
        const MAX_BYTES: usize = Remark::MAX_BYTES + 5;
        match self.stage {
            _ if call.is_repeat && self.last_write == Some(call.request) => {}
            Stage::Open if self.text.len() + data.len() > MAX_BYTES => self.refuse(Limit::Size.into()),
            Stage::Open => self.text.extend(data),
            Stage::Closed(_) | Stage::Ended => return Err(refusal("the task has ended, so it takes no more text")),
            Stage::Refused(_) => {}
        }
        self.last_write = Some(call.request);
        self.opener.record_writer(call.thread);
        self.save(backing);
        self.check_not_refused()
    }

    /// Handles a `close` of one descriptor. The opener's last one ends the task.
    pub fn flush(&mut self, backing: &Backing, call: CallContext) -> Result<()> {
        match matches!(self.stage, Stage::Open).then(|| self.opener.judge_close(call.thread, self.inodes)) {
            Some(Close::NotLast) => return Ok(()),
            Some(Close::ByKill) => self.refuse(refusal(Error::WriterKilled.to_string())),
            Some(Close::Last) | None => self.close(backing, call.lock_wait)?,
        }
        self.save(backing);
        self.check_not_refused()
    }

    pub fn close(&mut self, backing: &Backing, lock_wait: LockWait) -> Result<()> {
        let (closed_at, is_repeat) = match self.stage {
            Stage::Open => (backing.clock().now(), false),
            Stage::Closed(at) => (at, !self.is_opened_here),
            Stage::Ended | Stage::Refused(_) => return Ok(()),
        };
        self.stage = Stage::Closed(closed_at);
        self.save(backing);
        let request = |call| Request {
            is_repeat,
            is_last_try: lock_wait == LockWait::LastTry,
            ..Request::new(self.caller.clone(), call, closed_at)
        };
        match self.call().and_then(|call| backing.serve(|service| service.answer(&request(call))).map_err(view_error)) {
            Ok(_) => self.stage = Stage::Ended,
            Err(error) if error.should_retry(lock_wait) => return Err(error),
            Err(error) => self.refuse(error),
        }
        self.save(backing);
        self.check_not_refused()
    }

    /// Returns the call that the text stands for.
    fn call(&self) -> Result<Call> {
        // A command that has failed leaves its redirected output empty.
        if self.text.is_empty() {
            return Err(refusal("nothing was written; write at least a line break"));
        }
        let text = str::from_utf8(&self.text).ok().filter(|text| !text.contains('\0'));
        let text = without_bom(text.ok_or_else(|| refusal("the text is not UTF-8"))?).replace("\r\n", "\n");
        let words = if text.trim().is_empty() { None } else { Some(text.parse().map_err(refusal)?) };
        let only = Some(self.id.clone());
        Ok(match self.end {
            End::Done => Call::Done { only, result: words, uncommitted: None },
            End::Failed => Call::Fail { only, reason: words.ok_or_else(|| refusal("inbox/fail needs a reason"))? },
            End::Deferred => Call::Defer { only, notes: words },
        })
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
