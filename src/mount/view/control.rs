//! The control file, through which a command calls the daemon: it writes a request, then reads the response back.

use std::path::Path;

use super::backing::{Budget, MemoryCharged};
use super::draft::DraftStage;
use super::tree::Tree;
use super::waiters::Waiters;
use super::{CallContext, Error, Limit, Result};
use crate::service::request::join;
use crate::service::{self, Call, MAX_REQUEST_BYTES, Request, Response, Service, Watch, confined};

#[derive(Default)]
pub(super) struct ControlHandle {
    /// The bytes of the request so far, with one element for each `write` call.
    request: Vec<MemoryCharged<Vec<u8>>>,
    response: Option<MemoryCharged<Vec<u8>>>,
}

impl ControlHandle {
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

    pub fn read(&mut self, tree: &mut Tree, waiters: &mut Waiters, call: CallContext) -> Result<&[u8]> {
        if self.response.is_none() {
            let bytes: Vec<u8> = self.request.iter().flat_map(|piece| piece.value.iter().copied()).collect();
            let request = Request::decode(&bytes).map_err(|_| Error::BadRequest)?;
            let response = join(&respond(tree, waiters, &request, call)?, &[]).map_err(std::io::Error::from)?;
            self.response = Some(tree.backing.budget.charge_bytes(response));
            self.request.clear();
        }
        Ok(self.response.as_ref().map_or(&[], |response| &response.value))
    }
}

/// The response or error that a command reads from the control file. A filesystem error fails the `read` instead.
type ServiceResult = std::result::Result<Response, service::Error>;

fn respond(tree: &mut Tree, waiters: &mut Waiters, request: &Request, call: CallContext) -> Result<ServiceResult> {
    // Reject a request that names a worktree: a control file serves only the roles of its own mailbox.
    if request.worktree.is_some() {
        return Err(Error::BadRequest);
    }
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
        Call::AwaitOutcomes { filter, is_for_stdout } => {
            let inquiry = match service.inquire(&request.caller, filter, true) {
                Ok(inquiry) => inquiry,
                Err(error) => return Ok(Err(error)),
            };
            waiters.await_outcomes(&inquiry, call)?;
            if *is_for_stdout {
                call.check_output_is_read()?;
            }
            return Ok(Ok(Response::Outcomes(waiters.take_outcomes(&inquiry, call)?)));
        }
        Call::Watch(Watch::Work) => {
            if let Ok(reader) = service.reader(&request.caller) {
                return waiters.await_work(&tree.backing, &reader, call).map(|()| Ok(Response::Ready));
            }
        }
        Call::Wait { is_for_stdout } => {
            if let Ok(reader) = service.reader(&request.caller) {
                waiters.await_work(&tree.backing, &reader, call)?;
            }
            if *is_for_stdout {
                call.check_output_is_read()?;
            }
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
