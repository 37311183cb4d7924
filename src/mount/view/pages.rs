//! What `stat` and `read` give for a virtual file.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use super::budget::{Budget, Held};
use super::error::Later;
use super::virtual_file::Virtual;
use super::waiters::Waiters;
use super::{Attributes, Backing, CallContext, Error, HandleId, Result, Span, texts};
use crate::queue::Reader;
use crate::service::request::Caller;
use crate::service::{Next, Service, print};

/// With a size of 0, readers that use sendfile or splice (busybox `cat`) read nothing and succeed.
const MIN_LEN: u64 = 4096;

/// A handle keeps the text of its first read, and gives that at any offset.
pub(super) type Text = Arc<Held<Vec<u8>>>;

/// A virtual file, as one lookup found it.
pub(super) struct Page {
    pub file: Virtual,
    /// Agent tools skip reading a file whose time has not changed, and `tar` complains of one whose time has.
    looked_up: SystemTime,
    /// The size that the kernel has been told.
    len: Option<u64>,
    /// Backup tools read listed files, and need them to be exactly as long as `stat` said.
    snapshot: Option<Text>,
}

impl Page {
    pub fn new(file: Virtual, looked_up: SystemTime) -> Self {
        Self { file, looked_up, len: None, snapshot: None }
    }

    /// What a lookup gives. Only `stat` is worth the work of finding the real size.
    pub fn attributes(&self, path: &Path) -> Attributes {
        let permissions = if matches!(self.file, Virtual::Control) { 0o600 } else { 0o444 };
        Attributes::in_memory(Virtual::inode(path), permissions, self.believed_len(), self.looked_up)
    }

    fn believed_len(&self) -> u64 {
        self.len.unwrap_or_else(kernel_page_len)
    }

    fn note_len(&mut self, text: &[u8]) {
        self.len = Some((text.len() as u64).max(if self.file.is_listed() { 0 } else { MIN_LEN }));
    }

    /// Finds the real size.
    pub fn measure(&mut self, backing: &Backing, budget: &Budget) -> Result<()> {
        if self.len.is_none() {
            match self.preview(backing, budget) {
                Ok(text) => self.note_len(&text),
                Err(later @ Error::Later(_)) => return Err(later),
                // A store that cannot be read fails the read, not the `stat`.
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Waits, if this is a file that does and `blocks` allows it.
    pub fn open(
        &mut self,
        (backing, waiters): (&Backing, &mut Waiters),
        handle: HandleId,
        blocks: bool,
        context: CallContext,
    ) -> Result<()> {
        if let Virtual::Sent(file) = &mut self.file {
            return file
                .open(backing, waiters, blocks, context)
                .map(|()| waiters.release_sender(context.request, handle));
        }
        if let Some(reader) = self.waiting_reader(backing).filter(|_| blocks) {
            waiters.await_work(&reader, context).and_then(|()| context.check_heard())?;
            waiters.give_turn(context.request, handle, reader);
        }
        Ok(())
    }

    /// The text of a first read. For `next` and `wait`, this claims.
    pub fn read(
        &mut self,
        (backing, waiters): (&Backing, &mut Waiters),
        budget: &Budget,
        blocks: bool,
        context: CallContext,
    ) -> Result<Text> {
        if self.snapshot.is_none() {
            budget.check()?;
        }
        let waits = blocks && matches!(self.file, Virtual::Wait(_));
        let text = match &mut self.file {
            Virtual::Next(caller) | Virtual::Wait(caller) => backing.serve(|service| {
                inbox(service, caller, |reader| match service.next(reader, context.lock_wait)? {
                    // Another member of its pool has been quicker.
                    Next::Idle(idle) if waits && idle.barrier.is_none() => Err(Error::Later(Later::Soon)),
                    next => Ok(print::next(&next)),
                })
            })?,
            Virtual::Sent(file) => file.read(backing, waiters, blocks, context)?,
            _ => {
                let text = self.preview(backing, budget);
                // A program that keeps the file open and opens it again through `/proc` gets a new text.
                self.snapshot = None;
                return text;
            }
        };
        Ok(Arc::new(budget.hold_text(text.into_bytes())))
    }

    /// What a read would give, changing nothing.
    fn preview(&mut self, backing: &Backing, budget: &Budget) -> Result<Text> {
        if let Some(snapshot) = &self.snapshot {
            return Ok(snapshot.clone());
        }
        budget.check()?;
        let text = backing.serve(|service| match &mut self.file {
            Virtual::Readme => Ok(texts::readme(service)),
            Virtual::Status
                if service
                    .swarm
                    .commits_of(service.mailbox)
                    .is_some_and(|commits| commits.check.is_about_to_answer()) =>
            {
                Err(Error::Later(Later::Soon))
            }
            Virtual::Status => Ok(texts::status(service, &backing.wake_errors)?),
            Virtual::Control => Ok(String::new()),
            Virtual::Next(caller) | Virtual::Wait(caller) | Virtual::Peek(caller) => {
                inbox(service, caller, |reader| Ok(print::next(&service.peek(reader)?)))
            }
            Virtual::Urgent(caller) => inbox(service, caller, |reader| Ok(print::urgent(&service.urgent(reader)?))),
            Virtual::Sent(file) => file.preview(backing),
        })?;
        let text = Arc::new(budget.hold_text(text.into_bytes()));
        self.snapshot = self.file.is_listed().then(|| text.clone());
        Ok(text)
    }

    /// The reader for whom this file blocks, if it is one that does.
    pub fn waiting_reader(&self, backing: &Backing) -> Option<Reader> {
        let Virtual::Wait(caller) = &self.file else { return None };
        backing.serve(|service| service.reader(caller)).ok()
    }

    /// sendfile and splice read through the kernel's cache, and stop at the size that it believes.
    /// Storing the last byte there raises that size. Returns that byte and its offset, if it is needed.
    pub fn byte_to_store(&mut self, text: &[u8], span: Span) -> Result<Option<(u64, u8)>> {
        let believed = self.believed_len();
        let to_store = match text.split_last().map(|(&byte, before)| (before.len() as u64, byte)) {
            Some((offset, _)) if offset < believed || !span.is_cached => None,
            // This read has that page locked, so a store would deadlock. Failing beats cutting the text short,
            // and the next open reads it whole. It takes mail that changes between `stat` and `read`.
            Some((offset, _)) if offset < believed.next_multiple_of(kernel_page_len()) => return Err(Error::Stale),
            last => last,
        };
        self.note_len(text);
        Ok(to_store)
    }
}

fn inbox(service: Service, caller: &Caller, find: impl FnOnce(&Reader) -> Result<String>) -> Result<String> {
    Ok(match service.reader(caller) {
        Ok(reader) => find(&reader)?,
        Err(error) => print::role_required(&error, "read inbox/next@ROLE, with your own role"),
    })
}

fn kernel_page_len() -> u64 {
    rustix::param::page_size() as u64
}
