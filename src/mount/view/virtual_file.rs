//! The files that the mount adds: their names, and what `stat`, `open` and `read` do with them.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use super::backing::{Budget, Held};
use super::error::Later;
use super::waiters::Waiters;
use super::{Attributes, Backing, CallContext, Error, HandleId, Result, Span, texts};
use crate::handoff::{WorkerName, name};
use crate::queue::Reader;
use crate::service::request::{CONTROL_FILE, Caller, MailFilter};
use crate::service::{Inquiry, Next, Service, print};
use crate::store::{DirEntry, FileKind, layout};

const README: &str = "README";
const STATUS: &str = "status";

#[derive(Clone, Debug)]
pub(super) enum Virtual {
    Readme,
    Status,
    Control,
    Next(Caller),
    Wait(Caller),
    Peek(Caller),
    Urgent(Caller),
    Sent(SentFile),
}

impl Virtual {
    pub fn at(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        match (path.parent()?.to_str()?, name) {
            ("", README) => Some(Self::Readme),
            ("", STATUS) => Some(Self::Status),
            ("", CONTROL_FILE) => Some(Self::Control),
            (layout::INBOX, _) => match split_reader(name)? {
                ("next", caller) => Some(Self::Next(caller)),
                ("wait", caller) => Some(Self::Wait(caller)),
                ("peek", caller) => Some(Self::Peek(caller)),
                ("urgent", caller) => Some(Self::Urgent(caller)),
                _ => None,
            },
            ("sent", _) => SentFile::named(name).map(Self::Sent),
            _ => None,
        }
    }

    /// `next` is not listed, or `grep -r` and `cp -r` would claim mail.
    pub fn is_listed(&self) -> bool {
        matches!(self, Self::Readme | Self::Status)
    }

    pub fn listed_in(dir: &Path) -> impl Iterator<Item = DirEntry> {
        let names = [README, STATUS].into_iter().filter(|_| dir.as_os_str().is_empty());
        names.map(|name| DirEntry { name: name.into(), kind: FileKind::File, inode: Self::inode(Path::new(name)) })
    }

    /// The same at every lookup, or `cp` would say that the file was replaced while being copied.
    pub fn inode(path: &Path) -> u64 {
        (1 << 51) | (name::fingerprint(path.as_os_str().as_encoded_bytes()) >> 16)
    }
}

/// A name may end in `@NAME`, or in `@ROLE@WORKER` in a shared worktree.
fn split_reader(name: &str) -> Option<(&str, Caller)> {
    let (verb, role, worker) = match *name.split('@').collect::<Vec<_>>().as_slice() {
        [verb] => (verb, None, None),
        [verb, name] => (verb, None, Some(name.parse().ok()?)),
        [verb, role, worker] => (verb, Some(role.parse().ok()?), Some(worker.parse().ok()?)),
        _ => return None,
    };
    Some((verb, Caller { role, worker, dir: None }))
}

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

#[derive(Clone, Debug)]
pub(super) struct SentFile {
    is_a_wait: bool,
    /// What follows the first `@` of its name.
    suffix: Option<String>,
    /// What that stood for at first. A later send must not change what `last` means to a waiter.
    pinned: Option<Vec<String>>,
}

impl SentFile {
    pub fn named(name: &str) -> Option<Self> {
        let (verb, suffix) =
            name.split_once('@').map_or((name, None), |(verb, suffix)| (verb, Some(suffix.to_owned())));
        matches!(verb, "status" | "wait").then_some(Self { is_a_wait: verb == "wait", suffix, pinned: None })
    }

    /// Fails if the name stands for no mail, and waits if it is to.
    pub fn open(&mut self, backing: &Backing, waiters: &mut Waiters, blocks: bool, context: CallContext) -> Result<()> {
        let waits = self.is_a_wait && blocks;
        let opened = self.inquire(backing, |inquiry| match waits {
            true if inquiry.must_wait()? => Err(waiters.block_sender(inquiry, context)),
            true => context.check_heard().map(|()| String::new()),
            false => Ok(String::new()),
        });
        opened.map(drop)
    }

    /// What a read would give, changing nothing.
    pub fn preview(&mut self, backing: &Backing) -> Result<String> {
        let is_a_wait = self.is_a_wait;
        self.inquire(backing, |inquiry| Ok(print::outcomes(&inquiry.peek(is_a_wait)?)))
    }

    pub fn read(
        &mut self,
        backing: &Backing,
        waiters: &mut Waiters,
        blocks: bool,
        context: CallContext,
    ) -> Result<String> {
        let waits = self.is_a_wait && blocks;
        self.inquire(backing, |inquiry| {
            let outcomes = match waits {
                true => inquiry.end_wait(context.lock_wait)?.ok_or_else(|| waiters.block_sender(inquiry, context))?,
                false => inquiry.show(context.lock_wait)?,
            };
            Ok(print::outcomes(&outcomes))
        })
    }

    /// The suffix is a selection. A role may come before it in a shared worktree, and a worker after it.
    fn meaning(&self, service: Service) -> (Caller, MailFilter) {
        let (local, mut parts) =
            (service.mailbox.roles(), Vec::from_iter(self.suffix.iter().flat_map(|all| all.split('@'))));
        let role = parts.first().and_then(|&first| local.role(first)).filter(|_| local.is_shared());
        parts.drain(..usize::from(role.is_some()));
        let worker: Option<WorkerName> = parts.last().filter(|_| parts.len() > 1).and_then(|last| last.parse().ok());
        parts.truncate(parts.len() - usize::from(worker.is_some()));
        let name = parts.join("@");
        let filter = MailFilter::of(Some(name.as_str()).filter(|name| !name.is_empty()));
        (Caller { role: role.map(|role| role.name.clone()), worker, dir: None }, filter)
    }

    fn inquire(&mut self, backing: &Backing, act: impl FnOnce(&Inquiry) -> Result<String>) -> Result<String> {
        backing.serve(|service| {
            let (caller, filter) = self.meaning(service);
            let roles = match Inquiry::senders(service, &caller, &filter, self.is_a_wait) {
                Ok(roles) => roles,
                Err(error) => {
                    return Ok(print::role_required(&error, "put your role first, as in sent/wait@ROLE@last"));
                }
            };
            let inquiry =
                Inquiry::new(service, roles, caller.worker, &self.pinned.clone().map_or(filter, MailFilter::Ids))?;
            self.pinned.clone_from(&inquiry.ids);
            act(&inquiry)
        })
    }
}
