//! The control file: a command writes its request, then reads the reply from offset 0 of the same handle.

use std::io;

use rustix::io::Errno;

use super::command::{Reply, Request};
use super::draft::Stage;
use super::{Handle, HandleId, Span, View};
use crate::handoff::MAX_STORED_BYTES;
use crate::queue::{Receipt, SendError, Submission, Swarm};
use crate::store::layout;

#[derive(Default)]
pub(super) struct Control {
    request: Vec<u8>,
    reply: Option<Vec<u8>>,
}

impl Control {
    pub fn write(&mut self, data: &[u8]) -> io::Result<()> {
        const MAX_REQUEST_BYTES: usize = MAX_STORED_BYTES + (64 << 10);
        if self.reply.is_some() || self.request.len() + data.len() > MAX_REQUEST_BYTES {
            self.request.clear();
            return Err(Errno::FBIG.into());
        }
        self.request.extend(data);
        Ok(())
    }
}

impl View {
    pub(super) fn read_control(&mut self, handle: HandleId, span: Span) -> io::Result<Vec<u8>> {
        let Some(Handle::Control(control)) = self.handles.get_mut(&handle) else { return Err(Errno::BADF.into()) };
        if let Some(reply) = &control.reply {
            return Ok(span.of(reply).to_vec());
        }
        let request = Request::decode(&control.request).map_err(|_| Errno::PROTO)?;
        let (swarm, mailbox) = (self.queue.swarm(), self.mailbox.clone());
        let reply: Reply = request.execute(&swarm, &mailbox, |submission| self.send_for_command(&swarm, submission));
        let reply = serde_json::to_vec(&reply)?;
        let bytes = span.of(&reply).to_vec();
        self.handles.insert(handle, Handle::Control(Control { request: Vec::new(), reply: Some(reply) }));
        Ok(bytes)
    }

    fn send_for_command(&mut self, swarm: &Swarm, submission: Submission) -> Result<Receipt, SendError> {
        let Some(path) = submission.source.filter(|path| layout::is_send(path)) else {
            return swarm.send(&self.mailbox, submission);
        };
        // An agent that writes its draft into `outbox/` and then runs the script has sent it already.
        if let Some(draft) = self.drafts.at(path) {
            return match &draft.lock().stage {
                Stage::Delivered(Some(receipt)) => Ok(receipt.clone()),
                _ => Err(io::Error::from(Errno::BUSY).into()),
            };
        }
        let stored = self.stored_path(path);
        swarm.send(&self.mailbox, Submission { source: Some(&stored), ..submission })
    }
}
