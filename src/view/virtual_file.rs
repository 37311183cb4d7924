//! The files that the mount adds. A handle keeps the text of its first read, at any offset.

use std::io;
use std::path::Path;

use rustix::io::Errno;

use super::attributes::LEAST_VIRTUAL_LEN;
use super::control::Control;
use super::files::{Read, Span};
use super::nodes::{Body, NodeId};
use super::{Attributes, Handle, HandleId, View, command, pages};
use crate::handoff::{RoleName, WorkerName};
use crate::queue::{Reader, Residents};
use crate::store::{Entry, FileKind, layout};

/// Where `send`, `next` and `done` reach the daemon from a sandbox that allows only the worktree's files.
pub const CONTROL_FILE: &str = ".control";
const README: &str = "README";
const STATUS: &str = "status";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Virtual {
    Readme,
    Status,
    Control,
    Next(Suffix),
    Wait(Suffix),
    Peek(Suffix),
}

/// What follows `next`, `wait` or `peek`: nothing, `@NAME`, or `@ROLE@WORKER` in a shared worktree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Suffix {
    role: Option<RoleName>,
    name: Option<WorkerName>,
}

impl Suffix {
    pub fn reader(&self, residents: &Residents) -> Option<Reader> {
        residents.reader(self.role.as_ref(), self.name.as_ref())
    }
}

impl Virtual {
    pub fn at(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        match (path.parent()?.to_str()?, name) {
            ("", README) => Some(Self::Readme),
            ("", STATUS) => Some(Self::Status),
            ("", CONTROL_FILE) => Some(Self::Control),
            (layout::INBOX, _) => {
                let (verb, reader) = match *name.split('@').collect::<Vec<_>>().as_slice() {
                    [verb] => (verb, Suffix { role: None, name: None }),
                    [verb, name] => (verb, Suffix { role: None, name: Some(name.parse().ok()?) }),
                    [verb, role, name] => {
                        (verb, Suffix { role: Some(role.parse().ok()?), name: Some(name.parse().ok()?) })
                    }
                    _ => return None,
                };
                match verb {
                    "next" => Some(Self::Next(reader)),
                    "wait" => Some(Self::Wait(reader)),
                    "peek" => Some(Self::Peek(reader)),
                    _ => None,
                }
            }
            _ => None,
        }
    }

    /// `next` is not listed, or `grep -r` and `cp -r` would claim mail.
    pub fn listed_in(dir: &Path) -> impl Iterator<Item = Entry> {
        let names = [README, STATUS].into_iter().filter(|_| dir.as_os_str().is_empty());
        names.map(|name| Entry {
            name: name.into(),
            kind: FileKind::File,
            inode: Attributes::virtual_inode(Path::new(name)),
        })
    }
}

/// An open virtual file.
pub(super) struct Page {
    file: Virtual,
    node: NodeId,
    text: Option<Vec<u8>>,
}

impl View {
    pub(super) fn open_virtual(&mut self, node: NodeId, file: Virtual, writes: bool) -> io::Result<HandleId> {
        match file {
            Virtual::Control => self.add_handle(Handle::Control(Control::default())),
            _ if writes => Err(Errno::ACCESS.into()),
            file => self.add_handle(Handle::Page(Page { file, node, text: None })),
        }
    }

    /// What a read would give, changing nothing.
    pub(super) fn preview(&self, file: &Virtual) -> io::Result<String> {
        let swarm = self.queue.swarm();
        match file {
            Virtual::Readme => Ok(pages::readme(&swarm, &self.mailbox)),
            Virtual::Status => pages::status(&swarm, &self.mailbox, &self.wake_troubles.all()),
            Virtual::Control => Ok(String::new()),
            Virtual::Next(name) | Virtual::Wait(name) | Virtual::Peek(name) => {
                command::read_inbox(&swarm, &self.mailbox, name, |reader| self.mailbox.inspect()?.peek(reader))
            }
        }
    }

    pub(super) fn read_page(&mut self, handle: HandleId, span: Span) -> io::Result<Read> {
        if let Some(Handle::Page(Page { file, text: None, .. })) = self.handles.get(&handle) {
            let text = match file {
                Virtual::Next(suffix) | Virtual::Wait(suffix) => {
                    command::read_inbox(&self.queue.swarm(), &self.mailbox, suffix, |reader| {
                        self.mailbox.lock()?.claim(reader)
                    })
                }
                other => self.preview(other),
            };
            self.waiters.end_turn(handle);
            if let Some(Handle::Page(page)) = self.handles.get_mut(&handle) {
                page.text = Some(text?.into_bytes());
            }
        }
        let Some(Handle::Page(Page { node, text: Some(text), .. })) = self.handles.get(&handle) else {
            return Err(Errno::BADF.into());
        };
        let Body::Virtual { len, .. } = &mut self.nodes.get_mut(*node)?.body else { return Err(Errno::BADF.into()) };
        let believed = len.map_or(unmeasured_len(), |len| len.max(LEAST_VIRTUAL_LEN));
        let last_byte = if span.is_cached { byte_to_store(text, believed)? } else { None };
        *len = Some(text.len() as u64);
        Ok(Read { bytes: span.of(text).to_vec(), last_byte })
    }
}

/// The size that a lookup gives. Only `stat` is worth the work of finding the real one.
pub(super) fn unmeasured_len() -> u64 {
    rustix::param::page_size() as u64
}

/// sendfile and splice read through the kernel's cache, and stop at the size that it believes.
/// Storing the last byte there raises that size.
fn byte_to_store(text: &[u8], believed_len: u64) -> io::Result<Option<(u64, u8)>> {
    let Some((&byte, before)) = text.split_last() else { return Ok(None) };
    match before.len() as u64 {
        offset if offset < believed_len => Ok(None),
        // This read has that page locked, so a store would deadlock. Failing beats cutting the text short,
        // and the next open reads it whole. It takes mail that changes between `stat` and `read`.
        offset if offset < believed_len.next_multiple_of(unmeasured_len()) => Err(Errno::STALE.into()),
        offset => Ok(Some((offset, byte))),
    }
}
