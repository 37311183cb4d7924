//! `send`, `next` and `done`. They run here in the daemon, for a mount, and in the command itself otherwise.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::print;
use super::virtual_file::Suffix;
use crate::handoff::text::{printable_path, quoted};
use crate::handoff::{RoleName, WorkerName};
use crate::project::ReceiveMode;
use crate::queue::{Completion, Mailbox, Reader, Receipt, SendError, Submission, Swarm, Work};
use crate::store::layout;

/// A command and a daemon of different releases may meet, so fields are only ever added, with defaults.
#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub caller: Option<RoleName>,
    pub action: Action,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Action {
    Send {
        name: OsString,
        /// The file's path in the mailbox, if it is there.
        source: Option<OsString>,
        /// Follows the JSON line as it is.
        #[serde(skip)]
        text: Vec<u8>,
    },
    Next {
        worker: Option<WorkerName>,
        json: bool,
    },
    Done {
        worker: Option<WorkerName>,
        only: Option<String>,
        then_next: bool,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    #[default]
    Success,
    NoWork,
    Failure,
    /// An invalid draft or an ambiguous queue.
    Invalid,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Reply {
    pub outcome: Outcome,
    pub stdout: String,
    pub stderr: String,
}

impl Reply {
    fn out(outcome: Outcome, stdout: String) -> Self {
        Self { outcome, stdout, stderr: String::new() }
    }

    fn err(outcome: Outcome, stderr: String) -> Self {
        Self { outcome, stdout: String::new(), stderr }
    }
}

impl Request {
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let mut bytes = serde_json::to_vec(self)?;
        bytes.push(b'\n');
        if let Action::Send { text, .. } = &self.action {
            bytes.extend(text);
        }
        Ok(bytes)
    }

    pub(super) fn decode(bytes: &[u8]) -> serde_json::Result<Self> {
        let mut parts = bytes.splitn(2, |&byte| byte == b'\n');
        let mut request: Self = serde_json::from_slice(parts.next().unwrap_or_default())?;
        if let Action::Send { text, .. } = &mut request.action {
            *text = parts.next().unwrap_or_default().to_vec();
        }
        Ok(request)
    }

    pub fn execute(
        &self,
        swarm: &Swarm,
        mailbox: &Mailbox,
        send: impl FnOnce(Submission) -> Result<Receipt, SendError>,
    ) -> Reply {
        let residents = mailbox.residents();
        let caller = self.caller.as_ref().filter(|role| residents.names.contains(role));
        let with_reader = |worker: &Option<WorkerName>, act: &dyn Fn(&Reader) -> io::Result<Reply>| match residents
            .reader(caller, worker.as_ref())
        {
            Some(reader) => act(&reader),
            None => Ok(Reply::err(
                Outcome::Failure,
                print::role_required(&residents.names, "set SWARMFORGE_ROLE, or pass --worker ROLE"),
            )),
        };
        let reply = match &self.action {
            Action::Send { name, source, text } => {
                let source = source.as_deref().map(Path::new);
                let is_one_name = Path::new(name).file_name() == Some(name);
                match is_one_name && source.is_none_or(layout::may_be_used_up) {
                    true => sent(mailbox, send(Submission { source, caller, ..Submission::new(name, text) })),
                    false => Err(Errno::PERM.into()),
                }
            }
            Action::Next { worker, json } => with_reader(worker, &|reader| next(swarm, mailbox, reader, *json)),
            Action::Done { worker, only, then_next } => {
                with_reader(worker, &|reader| done(swarm, mailbox, reader, only.as_deref(), *then_next))
            }
        };
        reply.unwrap_or_else(|error| {
            Reply::err(Outcome::Failure, format!("handoff-fs: {}: {error}\n", printable_path(mailbox.path())))
        })
    }
}

fn sent(mailbox: &Mailbox, result: Result<Receipt, SendError>) -> io::Result<Reply> {
    match result {
        Ok(Receipt { path, lacking }) => Ok(Reply {
            outcome: Outcome::Success,
            stdout: format!("HANDOFF QUEUED: {}\n", printable_path(mailbox.path().join(&path))),
            stderr: lacking.map(|report| report.render(layout::file_name(&path))).unwrap_or_default(),
        }),
        Err(SendError::Refused { path, report, errno }) => {
            let outcome = if errno == Errno::HOSTUNREACH { Outcome::Failure } else { Outcome::Invalid };
            Ok(Reply::err(outcome, report.render(layout::file_name(&path))))
        }
        Err(SendError::Io(error)) => Err(error),
    }
}

/// The text of `inbox/next`, `wait` or `peek`.
pub(super) fn read_inbox(
    swarm: &Swarm,
    mailbox: &Mailbox,
    suffix: &Suffix,
    get_work: impl FnOnce(&Reader) -> io::Result<Work>,
) -> io::Result<String> {
    let residents = mailbox.residents();
    match suffix.reader(&residents) {
        Some(reader) => print::work(swarm, mailbox, &get_work(&reader)?),
        None => Ok(print::role_required(&residents.names, "read inbox/next@ROLE, with your own role")),
    }
}

fn next(swarm: &Swarm, mailbox: &Mailbox, reader: &Reader, json: bool) -> io::Result<Reply> {
    let work = mailbox.lock()?.claim(reader)?;
    let text = if json { print::work_as_json(swarm, mailbox, &work)? } else { print::work(swarm, mailbox, &work)? };
    Ok(match work {
        Work::Assigned(_) => Reply::out(Outcome::Success, text),
        Work::None => Reply::out(Outcome::NoWork, text),
        Work::Ambiguous(_) => Reply::out(Outcome::Invalid, text),
    })
}

fn done(swarm: &Swarm, mailbox: &Mailbox, reader: &Reader, only: Option<&str>, then_next: bool) -> io::Result<Reply> {
    let is_batch_role =
        mailbox.residents().role(reader.role.as_str()).is_some_and(|role| role.mode == ReceiveMode::Batch);
    let no_current = if is_batch_role { "NO_CURRENT_BATCH" } else { "NO_CURRENT_TASK" };
    let completion = mailbox.lock()?.complete(reader, only)?;
    let mut completed = match completion {
        Completion::Done(finished) => print::completed(mailbox, &finished),
        Completion::NothingInProcess => return Ok(Reply::err(Outcome::Failure, format!("{no_current}\n"))),
        Completion::Ambiguous(paths) => return Ok(Reply::err(Outcome::Invalid, print::ambiguous(mailbox, &paths))),
        Completion::Other(current) => {
            let (named, current) =
                (quoted(only.unwrap_or_default()), printable_path(mailbox.path().join(current.path)));
            return Ok(Reply::err(
                Outcome::Failure,
                format!(
                    "{no_current}: {named} is not the id of work in process, so nothing was completed\nCURRENT: {current}\n"
                ),
            ));
        }
    };
    let after = match then_next {
        true => next(swarm, mailbox, reader, false),
        false => {
            let has_mail = mailbox.inspect().and_then(|mut locked| locked.has_claimable(&reader.role));
            has_mail.map(|has_mail| {
                Reply::out(Outcome::Success, if has_mail { "MAIL_WAITING\n" } else { "NO_TASK\n" }.to_owned())
            })
        }
    };
    // The completion stands whatever follows, and the caller must learn that.
    let after = after.unwrap_or_else(|error| {
        Reply::err(Outcome::Failure, format!("handoff-fs: cannot look for more work: {error}\n"))
    });
    completed.push_str(&after.stdout);
    Ok(Reply { stdout: completed, ..after })
}
