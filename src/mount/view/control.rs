//! The control file, through which a command calls the daemon: it writes a request, then reads the response back.
//!
//! A read never waits for mail. A command polls the file first, which unlike a blocked read lets the machine sleep.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::backing::{Budget, MemoryCharged};
use super::draft::DraftStage;
use super::tree::Tree;
use super::waiters::Waiters;
use super::{CallContext, Error, HandleId, Limit, PollId, RequestId, Result};
use crate::service::request::join;
use crate::service::{self, Call, MAX_REQUEST_BYTES, Request, Response, Service, Watch, confined};

/// The ledger's record of a control file on which a command sleeps.
#[derive(Serialize, Deserialize)]
pub(super) enum SavedPoll {
    Polled(PollId),
}

pub(super) struct ControlHandle {
    id: HandleId,
    /// The bytes of the request so far, with one element for each `write` call.
    request: Vec<MemoryCharged<Vec<u8>>>,
    response: Option<MemoryCharged<Vec<u8>>>,
    poll: PollState,
}

enum PollState {
    None,
    /// This call of the dispatcher is waiting on the command's behalf.
    Waiting(RequestId),
    /// The wait has ended, and the next read is to report its result.
    Over(Result<()>),
}

impl ControlHandle {
    pub fn new(id: HandleId) -> Self {
        Self { id, request: Vec::new(), response: None, poll: PollState::None }
    }

    pub fn write(&mut self, budget: &Budget, data: &[u8]) -> Result<()> {
        const MAX_REQUEST_WRITES: usize = 1024;
        let len: usize = self.request.iter().map(|piece| piece.value.len()).sum();
        if self.response.is_some() || len + data.len() > MAX_REQUEST_BYTES || self.request.len() >= MAX_REQUEST_WRITES {
            self.request.clear();
            return Err(Limit::Size.into());
        }
        budget.check()?;
        self.request.push(budget.charge_bytes(data.to_vec()));
        Ok(())
    }

    fn decode(&self) -> Result<Request> {
        let bytes: Vec<u8> = self.request.iter().flat_map(|piece| piece.value.iter().copied()).collect();
        // Reject a request that names a worktree: a control file serves only the roles of its own mailbox.
        Request::decode(&bytes).ok().filter(|request| request.worktree.is_none()).ok_or(Error::BadRequest)
    }

    /// Returns `MustWait` until the request can be answered. This claims nothing, since the command may die meanwhile.
    pub fn await_readable(
        &mut self,
        tree: &Tree,
        waiters: &mut Waiters,
        poll: PollId,
        call: CallContext,
    ) -> Result<()> {
        match self.poll {
            _ if self.response.is_some() => return Ok(()),
            PollState::Over(_) => return Ok(()),
            PollState::Waiting(request) if request != call.request => return Err(Error::WouldBlock),
            PollState::Waiting(_) | PollState::None => {}
        }
        match self.decode().and_then(|request| self.await_ready(tree, waiters, &request, call)) {
            Err(error) if error.should_retry(call.lock_wait) => {
                self.poll = PollState::Waiting(call.request);
                tree.backing.ledger.set(self.id.0, &SavedPoll::Polled(poll));
                Err(error)
            }
            result => {
                self.poll = PollState::Over(result);
                Ok(())
            }
        }
    }

    /// Ends the wait of a command that has gone, so that it no longer counts as a reader.
    pub fn end_wait(&self, waiters: &mut Waiters) {
        if let PollState::Waiting(request) = self.poll {
            waiters.end_wait(request);
        }
    }

    pub fn read(&mut self, tree: &mut Tree, waiters: &mut Waiters, call: CallContext) -> Result<&[u8]> {
        if self.response.is_none() {
            match std::mem::replace(&mut self.poll, PollState::None) {
                PollState::Over(result) => result?,
                PollState::Waiting(request) => waiters.end_wait(request),
                PollState::None => {}
            }
            let request = self.decode()?;
            let response = self.await_ready(tree, waiters, &request, call).and_then(|()| respond(tree, &request, call));
            waiters.end_reservation(self.id);
            let response = match response {
                Err(Error::MustWait(_)) => return Err(Error::WouldBlock),
                response => join(&response?, &[]).map_err(std::io::Error::from)?,
            };
            self.response = Some(tree.backing.budget.charge_bytes(response));
            self.request.clear();
        }
        Ok(self.response.as_ref().map_or(&[], |response| &response.value))
    }

    /// Succeeds once what the request waits for has come, which is then kept for this handle until it is read.
    /// A request that is in error succeeds at once, so that its response can say why.
    fn await_ready(&self, tree: &Tree, waiters: &mut Waiters, request: &Request, call: CallContext) -> Result<()> {
        tree.backing.serve(|service| {
            match &request.call {
                Call::AwaitOutcomes { filter, .. } => {
                    let Ok(inquiry) = service.inquire(&request.caller, filter, true) else { return Ok(()) };
                    waiters.await_outcomes(&inquiry, call)?;
                    waiters.reserve_answers(call.request, self.id);
                }
                Call::Wait { .. } | Call::Watch(Watch::Work) => {
                    let Ok(reader) = service.reader(&request.caller) else { return Ok(()) };
                    waiters.await_work(&tree.backing, &reader, call)?;
                    waiters.reserve_task(&tree.backing, call.request, self.id, reader);
                }
                _ => {}
            }
            Ok(())
        })
    }
}

/// The response or error that a command reads from the control file. A filesystem error fails the `read` instead.
type ServiceResult = std::result::Result<Response, service::Error>;

fn respond(tree: &mut Tree, request: &Request, call: CallContext) -> Result<ServiceResult> {
    let swarm = tree.backing.queue.swarm();
    // The person's commands come this way too, and the kernel has already kept an agent to its own mailbox.
    if !request.call.is_for_agents()
        && let Some(caller) = call.thread.process()
        && let Err(refusal) =
            confined::check_process(&swarm.project, caller, &tree.backing.mailbox.worktree, &request.call)
    {
        return Ok(Err(refusal));
    }
    let service = Service::new(&swarm, &tree.backing.mailbox);
    match &request.call {
        Call::AwaitOutcomes { is_for_stdout: true, .. } | Call::Wait { is_for_stdout: true } => {
            call.check_output_is_read()?;
        }
        // Writing a draft into the mounted `outbox/` already sends it, so `send` on that file must not send it again.
        Call::SendFile { path } => {
            if let Some(draft) = tree.drafts.get(Path::new(path)) {
                return Ok(match &draft.lock().stage {
                    DraftStage::Delivered(Some(receipt)) => Ok(Response::Sent(service.sent(receipt.clone()))),
                    _ => Err(service::Error::NotAllowed { reason: Error::BeingWritten(path.into()).to_string() }),
                });
            }
        }
        _ => {}
    }
    Ok(service.answer(request))
}
