//! The virtual files of a mount, such as `status` and `inbox/next`, whose contents are generated when they are read.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::backing::MemoryCharged;
use super::waiters::Waiters;
use super::{Attributes, Backing, CallContext, Error, HandleId, ReadRange, Result, RetryWhen, ending, texts};
use crate::handoff::name;
use crate::queue::Reader;
use crate::service::request::{CONTROL_FILE, Caller};
use crate::service::{End, Inquiry, MailFilter, Next, Service, print};
use crate::store::{DirEntry, FileKind, layout};

const README: &str = "README";
const STATUS: &str = "status";

#[derive(Clone, Debug)]
pub(super) enum VirtualName {
    Readme,
    Status,
    Control,
    Next(Caller),
    Wait(Caller),
    Peek(Caller),
    Urgent(Caller),
    Ending(End, Caller),
    Sent(SentStatusFile),
}

impl VirtualName {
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
                (verb, caller) => Some(Self::Ending(End::of_file(verb)?, caller)),
            },
            ("sent", _) => SentStatusFile::named(name).map(Self::Sent),
            _ => None,
        }
    }

    /// Whether directory listings show this file. `next` is hidden, or `grep -r` and `cp -r` would claim mail.
    pub fn is_listed(&self) -> bool {
        matches!(self, Self::Readme | Self::Status)
    }

    pub fn is_wait(&self) -> bool {
        matches!(self, Self::Wait(_) | Self::Sent(SentStatusFile { is_wait: true, .. }))
    }

    pub fn listed_in(dir: &Path) -> impl Iterator<Item = DirEntry> {
        let names: &[&str] = if dir.as_os_str().is_empty() { &[README, STATUS] } else { &[] };
        names.iter().map(|name| DirEntry { name: name.into(), kind: FileKind::File, inode: inode_of(Path::new(name)) })
    }
}

/// Derives a virtual file's inode number from its path. If the number changed, `cp` would report a replaced file.
pub(super) fn inode_of(path: &Path) -> u64 {
    (1 << 51) | (name::fingerprint(path.as_os_str().as_encoded_bytes()) >> 16)
}

/// Splits a name such as `next`, `next@NAME` or `next@ROLE@WORKER` into the part before `@` and the caller it names.
fn split_reader(name: &str) -> Option<(&str, Caller)> {
    let (verb, role, worker) = match *name.split('@').collect::<Vec<_>>().as_slice() {
        [verb] => (verb, None, None),
        [verb, name] => (verb, None, Some(name.parse().ok()?)),
        [verb, role, worker] => (verb, Some(role.parse().ok()?), Some(worker.parse().ok()?)),
        _ => return None,
    };
    Some((verb, Caller { role, worker, ..Caller::default() }))
}

/// The smallest size reported for a hidden virtual file. At size 0, sendfile and splice (busybox `cat`) read nothing.
const MIN_REPORTED_LEN: u64 = 4096;

/// A virtual file's contents, generated at a handle's first read and reused for its later reads.
pub(super) type FileText = Arc<MemoryCharged<Vec<u8>>>;

/// The state of a virtual file. Each lookup by the kernel creates a new one.
pub(super) struct VirtualNode {
    pub name: VirtualName,
    pub saved: SavedVirtualNode,
    /// The contents generated for `stat`, kept so that a backup tool reads exactly as many bytes as `stat` reported.
    snapshot: Option<FileText>,
}

/// The part of a virtual file's state that the ledger keeps, beside its path.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SavedVirtualNode {
    /// The time of the lookup, reported as the file's mtime. It must differ between lookups, or agent tools skip the
    /// file as unchanged, and stay fixed during a read, or `tar` complains.
    looked_up_at: SystemTime,
    /// The size that was last reported to the kernel.
    len: Option<u64>,
    pinned_ids: PinnedIds,
}

/// The ids of the mail that a name in `sent/` first matched, kept so that a later send does not change what `@last` is.
type PinnedIds = Option<Vec<String>>;

impl VirtualNode {
    pub fn new(name: VirtualName, looked_up_at: SystemTime) -> Self {
        Self { name, saved: SavedVirtualNode { looked_up_at, len: None, pinned_ids: None }, snapshot: None }
    }

    pub fn restore(path: &Path, saved: SavedVirtualNode) -> Option<Self> {
        Some(Self { name: VirtualName::at(path)?, saved, snapshot: None })
    }

    /// Returns this virtual file's attributes without generating its contents, so the size may be a placeholder.
    pub fn attributes(&self, path: &Path) -> Attributes {
        let permissions = match self.name {
            VirtualName::Control => 0o600,
            VirtualName::Ending(..) => 0o644,
            _ => 0o444,
        };
        Attributes::in_memory(inode_of(path), permissions, self.reported_len(), self.saved.looked_up_at)
    }

    fn reported_len(&self) -> u64 {
        self.saved.len.unwrap_or_else(kernel_page_len)
    }

    fn record_len(&mut self, text: &[u8]) {
        self.saved.len = Some((text.len() as u64).max(if self.name.is_listed() { 0 } else { MIN_REPORTED_LEN }));
    }

    /// Generates the virtual file's contents to learn their size, unless the size is already known.
    pub fn measure(&mut self, backing: &Backing) -> Result<()> {
        if self.saved.len.is_none() {
            match self.preview(backing) {
                Ok(text) => self.record_len(&text.value),
                Err(error @ Error::MustWait(_)) => return Err(error),
                // Let `stat` succeed even if the store is unreadable. The `read` that follows reports the error.
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Fails if this is a virtual file such as `sent/status@ID` whose suffix matches no sent mail.
    pub fn check_exists(&mut self, backing: &Backing) -> Result<()> {
        let VirtualName::Sent(file) = &self.name else { return Ok(()) };
        file.inquire(backing, &mut self.saved.pinned_ids, |_| Ok(String::new())).map(drop)
    }

    /// Handles the `open` of `inbox/wait` or `sent/wait`. Returns `MustWait` until there is something to read.
    pub fn wait(&mut self, backing: &Backing, waiters: &mut Waiters, id: HandleId, call: CallContext) -> Result<()> {
        if let VirtualName::Sent(file) = &self.name {
            file.inquire(backing, &mut self.saved.pinned_ids, |inquiry| {
                waiters.await_outcomes(inquiry, call)?;
                call.check_output_is_read()?;
                Ok(String::new())
            })?;
            waiters.reserve_answers(call.request, id);
        } else if let Some(reader) = self.waiting_reader(backing) {
            waiters.await_work(backing, &reader, call)?;
            call.check_output_is_read()?;
            waiters.reserve_task(backing, call.request, id, reader);
        }
        Ok(())
    }

    /// Returns the text for a handle's first read. For `next` and `wait`, this claims mail.
    /// `waiters` is given if the read may block.
    pub fn read(&mut self, backing: &Backing, waiters: Option<&mut Waiters>, call: CallContext) -> Result<FileText> {
        if self.snapshot.is_none() {
            backing.budget.check()?;
        }
        let blocks = waiters.is_some();
        let text = match &self.name {
            VirtualName::Next(caller) | VirtualName::Wait(caller) => backing.serve(|service| {
                text_for_reader(service, caller, |reader| match service.next(reader, call.lock_wait)? {
                    // Keep waiting if a blocking read finds no task: another pool member claimed it first.
                    Next::Idle(idle) if blocks && idle.barrier.is_none() => Err(Error::MustWait(RetryWhen::Soon)),
                    next => Ok(print::next(&next)),
                })
            })?,
            VirtualName::Sent(file) => file.inquire(backing, &mut self.saved.pinned_ids, |inquiry| {
                let outcomes = match waiters {
                    Some(waiters) => waiters.take_outcomes(inquiry, call)?,
                    None => inquiry.show(call.lock_wait)?,
                };
                Ok(print::outcomes(&outcomes))
            })?,
            _ => {
                let text = self.preview(backing);
                // Drop the cached contents, so that reopening this file through `/proc` generates fresh ones.
                self.snapshot = None;
                return text;
            }
        };
        Ok(Arc::new(backing.budget.charge_bytes(text.into_bytes())))
    }

    /// Returns the text that a read would get, without claiming or changing anything.
    fn preview(&mut self, backing: &Backing) -> Result<FileText> {
        if let Some(snapshot) = &self.snapshot {
            return Ok(snapshot.clone());
        }
        backing.budget.check()?;
        let text = backing.serve(|service| match &self.name {
            VirtualName::Readme => Ok(texts::readme(service)),
            VirtualName::Status => match service.swarm.commit_resolver(service.mailbox) {
                Some(commits) if commits.status_check.is_pending() => Err(Error::MustWait(RetryWhen::Soon)),
                _ => Ok(texts::status(service, &backing.wake_errors)?),
            },
            VirtualName::Control => Ok(String::new()),
            VirtualName::Ending(..) => Ok(ending::HINT.to_owned()),
            VirtualName::Next(caller) | VirtualName::Wait(caller) | VirtualName::Peek(caller) => {
                text_for_reader(service, caller, |reader| Ok(print::next(&service.peek(reader)?)))
            }
            VirtualName::Urgent(caller) => {
                text_for_reader(service, caller, |reader| Ok(print::urgent(&service.urgent(reader)?)))
            }
            VirtualName::Sent(file) => file.inquire(backing, &mut self.saved.pinned_ids, |inquiry| {
                Ok(print::outcomes(&inquiry.peek(file.is_wait)?))
            }),
        })?;
        let text = Arc::new(backing.budget.charge_bytes(text.into_bytes()));
        self.snapshot = self.name.is_listed().then(|| text.clone());
        Ok(text)
    }

    /// Returns the reader whose mail this file waits for, if the file is `inbox/wait`.
    pub fn waiting_reader(&self, backing: &Backing) -> Option<Reader> {
        let VirtualName::Wait(caller) = &self.name else { return None };
        backing.serve(|service| service.reader(caller)).ok()
    }

    /// Returns the text's last byte and its offset, if the text is longer than the size that the kernel has cached.
    /// Pushing that byte into the page cache grows the cached size, so that sendfile and splice do not stop early.
    pub fn byte_to_cache(&mut self, text: &[u8], range: ReadRange) -> Result<Option<(u64, u8)>> {
        let reported = self.reported_len();
        let to_store = match text.split_last().map(|(&byte, before)| (before.len() as u64, byte)) {
            Some((offset, _)) if offset < reported || !range.is_cached => None,
            // Fail if mail changed after `stat` and the text now ends later in its last page. This read locks that
            // page, so pushing a byte into it would deadlock. Failing avoids a short read, and the next open works.
            Some((offset, _)) if offset < reported.next_multiple_of(kernel_page_len()) => return Err(Error::Stale),
            last => last,
        };
        self.record_len(text);
        Ok(to_store)
    }
}

/// Calls `find` with the reader that `caller` names. If no role can be chosen, returns a hint to name one instead.
fn text_for_reader(service: Service, caller: &Caller, find: impl FnOnce(&Reader) -> Result<String>) -> Result<String> {
    Ok(match service.reader(caller) {
        Ok(reader) => find(&reader)?,
        Err(error) => print::role_required(&error, "read inbox/next@ROLE, with your own role"),
    })
}

fn kernel_page_len() -> u64 {
    rustix::param::page_size() as u64
}

/// The virtual file `sent/status` or `sent/wait`, which tells a sender what has become of its mail.
#[derive(Clone, Debug)]
pub(super) struct SentStatusFile {
    is_wait: bool,
    /// The part of the file name after the first `@`.
    suffix: String,
}

impl SentStatusFile {
    fn named(name: &str) -> Option<Self> {
        let (verb, suffix) = name.split_once('@').unwrap_or((name, ""));
        let is_wait = verb == "wait";
        (is_wait || verb == "status").then(|| Self { is_wait, suffix: suffix.to_owned() })
    }

    /// Parses the file name's `@` suffix, `[ROLE@]MAIL[@WORKER]`, into the caller and a filter on its sent mail.
    fn parse_suffix(&self, service: Service) -> (Caller, MailFilter) {
        let local = service.mailbox.roles();
        let mut parts: Vec<&str> = self.suffix.split('@').collect();
        let mut caller = Caller::default();
        if local.is_shared()
            && let Some(role) = local.role(parts[0])
        {
            caller.role = Some(role.name.clone());
            parts.remove(0);
        }
        if let [_, .., last] = parts[..]
            && let Ok(worker) = last.parse()
        {
            caller.worker = Some(worker);
            parts.pop();
        }
        let name = parts.join("@");
        (caller, MailFilter::of(Some(name.as_str()).filter(|name| !name.is_empty())))
    }

    /// Calls `act` on the sent mail that this file's name selects. If a role must be named, returns a hint instead.
    fn inquire(
        &self,
        backing: &Backing,
        pinned: &mut PinnedIds,
        act: impl FnOnce(&Inquiry) -> Result<String>,
    ) -> Result<String> {
        backing.serve(|service| {
            let (caller, filter) = self.parse_suffix(service);
            let hint = "put your role first, as in sent/wait@ROLE@last";
            let roles = match Inquiry::senders(service, &caller, &filter, self.is_wait) {
                Ok(roles) => roles,
                Err(error) => return Ok(print::role_required(&error, hint)),
            };
            let filter = pinned.clone().map_or(filter, MailFilter::Ids);
            let inquiry = Inquiry::new(service, roles, caller.worker, &filter)?;
            pinned.clone_from(&inquiry.ids);
            act(&inquiry)
        })
    }
}
