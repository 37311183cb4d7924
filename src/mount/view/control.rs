//! The control file: a command writes its request, then reads the response from offset 0 of the same handle.

use std::path::Path;
use std::time::Duration;

use super::backing::{Budget, Budgeted};
use super::draft::{DraftStage, NamedDrafts};
use super::error::Later;
use super::waiters::Waiters;
use super::{Backing, CallContext, Error, Limit, ReadRange, Result};
use crate::queue::mailbox::heartbeat;
use crate::service::request::join;
use crate::service::{self, Call, MAX_REQUEST_BYTES, Request, Response, Service, Watch};

#[derive(Default)]
pub(super) struct Control {
    /// The request, in the pieces in which it was written.
    request: Vec<Budgeted<Vec<u8>>>,
    response: Option<Budgeted<Vec<u8>>>,
}

/// The parts of the view that a request may need.
pub(super) struct Surroundings<'a> {
    pub backing: &'a Backing,
    pub drafts: &'a mut NamedDrafts,
    pub waiters: &'a mut Waiters,
    pub budget: &'a Budget,
}

impl Control {
    pub fn write(&mut self, budget: &Budget, data: &[u8]) -> Result<()> {
        const MAX_PIECES: usize = 1024;
        let len: usize = self.request.iter().map(|piece| piece.len()).sum();
        if self.response.is_some() || len + data.len() > MAX_REQUEST_BYTES || self.request.len() >= MAX_PIECES {
            self.request.clear();
            return Err(Limit::Size.into());
        }
        budget.check()?;
        self.request.push(budget.charge_bytes(data.to_vec()));
        Ok(())
    }

    pub fn read(&mut self, mut around: Surroundings, span: ReadRange, context: CallContext) -> Result<Vec<u8>> {
        if self.response.is_none() {
            let bytes: Vec<u8> = self.request.iter().flat_map(|piece| piece.iter().copied()).collect();
            let request = Request::decode(&bytes).map_err(|_| Error::BadRequest)?;
            let response = join(&around.answer(&request, context)?, &[]);
            self.response = Some(around.budget.charge_bytes(response.map_err(std::io::Error::from)?));
            self.request.clear();
        }
        Ok(self.response.as_ref().map(|response| span.slice(response).to_vec()).unwrap_or_default())
    }
}

impl Surroundings<'_> {
    fn answer(
        &mut self,
        request: &Request,
        context: CallContext,
    ) -> Result<std::result::Result<Response, service::Error>> {
        let swarm = self.backing.queue.swarm();
        // A control file speaks only for the roles of its own mailbox.
        if request.worktree.is_some() {
            return Err(Error::BadRequest);
        }
        let service = Service::new(&swarm, &self.backing.mailbox);
        match &request.call {
            Call::AwaitOutcomes { filter, is_for_stdout } => {
                let inquiry = match service.inquire(&request.caller, filter, true) {
                    Ok(inquiry) => inquiry,
                    Err(error) => return Ok(Err(error)),
                };
                if !inquiry.must_wait()? {
                    if *is_for_stdout {
                        context.check_output_is_read()?;
                    }
                    if let Some(outcomes) = inquiry.end_wait(context.lock_wait)? {
                        return Ok(Ok(Response::Outcomes(outcomes)));
                    }
                }
                return Err(self.waiters.block_sender(&inquiry, context));
            }
            Call::Watch(Watch::Work) => {
                if let Ok(reader) = service.reader(&request.caller) {
                    return self.waiters.await_work(&reader, context).map(|()| Ok(Response::Ready));
                }
            }
            Call::Watch(Watch::Cancellation(_)) => {
                let response = service.answer(request);
                let waited = swarm.clock.now().duration_since(request.asked_at).unsigned_abs();
                let time_left = heartbeat::interval(service.mailbox).map(|interval| interval.saturating_sub(waited));
                if matches!(response, Ok(Response::Pending))
                    && time_left != Some(Duration::ZERO)
                    && !context.is_interrupted
                {
                    return Err(Error::Later(Later::Mail(time_left)));
                }
                return Ok(response);
            }
            Call::Wait { is_for_stdout } => {
                if let Ok(reader) = service.reader(&request.caller) {
                    self.waiters.await_work(&reader, context)?;
                }
                if *is_for_stdout {
                    context.check_output_is_read()?;
                }
            }
            // An agent that writes its draft into `outbox/` and then runs `send` has sent it already.
            Call::SendFile { path } => {
                if let Some(draft) = self.drafts.get(Path::new(path)) {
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
}
