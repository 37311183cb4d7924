//! Checks each call on a mailbox, and passes it to the code that serves it, for mounts and commands alike.

use std::io;
use std::path::PathBuf;

use super::relaying::RelayCall;
use super::request::Caller;
use super::{Call, Error, Inquiry, MailFilter, Next, Request, Response, Watch, controls, relaying};
use crate::handoff::Progress;
use crate::queue::follow::outcomes;
use crate::queue::lines::own;
use crate::queue::send::{notices, parents};
use crate::queue::work::advance::{self, Again};
use crate::queue::work::finish::{self, Ending};
use crate::queue::work::{cancel_lines, defer};
use crate::queue::{self, CopyId, Mailbox, Reader, Swarm};
use crate::store::if_present;

#[derive(Clone, Copy)]
pub struct Service<'a> {
    pub swarm: &'a Swarm,
    pub mailbox: &'a Mailbox,
    /// Whether a send only queues the mail in the outbox, and leaves delivery to the daemon that watches it.
    pub leave_to_daemon: bool,
}

/// Wraps the errors of each layer so that `?` works. `Service::answer` converts it to the public `Error`.
#[derive(Debug, thiserror::Error)]
pub(super) enum CallError {
    #[error(transparent)]
    Service(#[from] Error),
    #[error(transparent)]
    Queue(#[from] queue::Error),
    #[error(transparent)]
    Disk(#[from] io::Error),
}

impl<'a> Service<'a> {
    pub fn new(swarm: &'a Swarm, mailbox: &'a Mailbox) -> Self {
        Self { swarm, mailbox, leave_to_daemon: false }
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
        let Self { swarm, mailbox, .. } = self;
        let reader = || self.reader(&request.caller);
        let inquire = |filter, waits| self.inquire(&request.caller, filter, waits);
        let lock_wait = request.lock_wait();
        self.check_attempt(request)?;
        Ok(match &request.call {
            Call::Send { .. } | Call::SendFile { .. } if request.is_repeat => self.repeat_send(request)?,
            Call::Send { name, text } => Response::Sent(self.sent(self.send_draft(request, name, text)?)),
            Call::SendFile { path } => Response::Sent(self.sent(self.send_file(request, path.as_ref())?)),
            Call::Next | Call::Wait { .. } => Response::Next(self.next(&reader()?, lock_wait)?),
            Call::Done { only, result, uncommitted } => {
                let progress = &Progress { uncommitted: uncommitted.clone(), ..self.progress_of(&reader()?) };
                self.finish(request, only.as_deref(), Ending::Done { result: result.as_ref(), progress })?
            }
            Call::Fail { only, reason } => {
                let progress = &self.progress_of(&reader()?);
                self.finish(request, only.as_deref(), Ending::Failed { reason, progress })?
            }
            Call::Defer { only, notes } => {
                if !request.is_repeat {
                    defer::check(swarm, mailbox, &reader()?)?;
                }
                let progress = &self.progress_of(&reader()?);
                self.finish(request, only.as_deref(), Ending::Deferred { notes: notes.as_ref(), progress })?
            }
            Call::Advance { lists_folders } => {
                // The end of an attempt may have ended a line, and so call for an alert.
                mailbox.announce_change();
                if advance::catch_up(swarm, *lists_folders)? == Again::Now {
                    Response::Pending
                } else {
                    Response::Ready
                }
            }
            Call::CancelLines { ids, reason, only_own } => {
                if *only_own {
                    self.check_own_lines(request, Some(ids))?;
                }
                let cancellation = cancel_lines::Cancellation {
                    ids,
                    reason: reason.as_ref(),
                    only_own: *only_own,
                    leave_to_daemon: self.leave_to_daemon,
                    lock_wait,
                };
                Response::Cancelled(cancel_lines::cancel(swarm, cancellation)?)
            }
            Call::OthersInLines(name) => {
                Response::OthersInLines(own::sent_by_others(swarm, mailbox, &reader()?.role, name.as_deref())?)
            }
            Call::Reject { id, reason } => {
                let copy = CopyId { id: id.clone(), role: reader()?.role };
                let failed = finish::reject(&mut mailbox.lock(lock_wait)?, &copy, reason)?;
                self.send_notices(failed.as_slice());
                Response::Controlled(vec![copy.id])
            }
            Call::RecordUsage { ids, usage } => {
                finish::record_usage(&mut mailbox.lock(lock_wait)?, &reader()?.role, ids, usage)?;
                Response::Controlled(ids.clone())
            }
            Call::RecordAttempt { ids, progress } => {
                let copies = CopyId::of_each(ids, &reader()?.role);
                Response::ResultCommits(finish::record_attempt(&mut mailbox.lock(lock_wait)?, &copies, progress)?)
            }
            Call::SentFor(ids) => Response::Headers(parents::sent_for(mailbox, &reader()?.role, ids)?),
            Call::PutBack { only, attempt } => self.finish(request, Some(only), Ending::PutBack(attempt.as_ref()))?,
            Call::States(ids) => Response::States(outcomes::received_states(mailbox, &reader()?.role, ids)?),
            Call::ReaderStatus { lists_urgent } => {
                Response::ReaderStatus(self.reader_status(&reader()?, *lists_urgent)?)
            }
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
                let mailbox = swarm.mailbox_of(holder).ok_or(Error::Confined)?;
                self.check_own_lines(request, controls::mail_of(control))?;
                Response::Controlled(controls::apply(Self { mailbox, ..self }, holder, control, request)?)
            }
            Call::Relay(call) => Response::Relay(relaying::answer(self, &reader()?.role, call, lock_wait)?),
            Call::Daemon(_) => return Err(Error::not_allowed("only the daemon's socket takes this call").into()),
        })
    }

    fn check_own_lines(self, request: &Request, ids: Option<&[String]>) -> Result<(), CallError> {
        let role = self.reader(&request.caller)?.role;
        let is_own = own::are_all_in_lines_of(self.swarm, &role, ids.ok_or(Error::Confined)?)?;
        if is_own { Ok(()) } else { Err(Error::Confined.into()) }
    }

    /// Sends the notices for the mail at `paths`, which has just ended. The mailbox must not be locked.
    pub(super) fn send_notices(self, paths: &[PathBuf]) {
        notices::try_to_send(self.swarm, self.mailbox, paths, self.leave_to_daemon);
    }

    /// Lets the mail go on that has waited for the change just made, so that the caller's next call finds it so.
    pub(super) fn advance(self) {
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

    fn is_watch_ready(self, caller: &Caller, watch: &Watch) -> Result<bool, CallError> {
        Ok(match watch {
            Watch::Work => {
                matches!(if_present(self.peek(&self.reader(caller)?))?, Some(Next::Work(_) | Next::Ambiguous(_)))
            }
            Watch::Outcomes(filter) => self.inquire(caller, filter, true)?.can_end_wait()?,
        })
    }
}
