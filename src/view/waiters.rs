//! `inbox/wait`: opens that are answered only when there is work.
//!
//! An open claims nothing, since its process may be killed before it reads. A released reader has a
//! turn instead, which holds one task back from the other waiters until it reads or closes.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::nodes::{Body, NodeId};
use super::virtual_file::Virtual;
use super::{HandleId, Opened, Thread, View};
use crate::project::ReceiveMode;
use crate::queue::{Listener, Queue, Reader};

const MAX_WAITERS: usize = 1024;
/// A reader that opens and then dawdles must not starve the others.
const TURN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestId(pub u64);

struct Waiter {
    request: RequestId,
    node: NodeId,
    reader: Reader,
    listener: Listener,
    answer: Box<dyn FnOnce(io::Result<Opened>) + Send>,
}

struct Turn {
    reader: Reader,
    ends: Instant,
    /// Dropping it rings the bell, so the next waiter is looked at.
    _listener: Listener,
}

#[derive(Default)]
pub(super) struct Waiters {
    /// Longest waiting first.
    parked: Vec<Waiter>,
    turns: HashMap<HandleId, Turn>,
    has_usher: bool,
}

impl Waiters {
    pub fn end_turn(&mut self, handle: HandleId) {
        self.turns.remove(&handle);
    }
}

impl View {
    /// The reader that this open should wait for, if it is one that blocks.
    pub fn blocked_reader(&self, node: NodeId, flags: OFlags) -> Option<Reader> {
        let Body::Virtual { file: Virtual::Wait(suffix), .. } = &self.nodes.get(node).ok()?.body else { return None };
        let blocks = !flags.intersects(OFlags::NONBLOCK | OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC);
        suffix.reader(&self.mailbox.residents()).filter(|_| blocks)
    }

    /// Calls `answer` once, when `reader` has work or the wait has been ended.
    pub fn park(
        &mut self,
        request: RequestId,
        node: NodeId,
        reader: Reader,
        answer: impl FnOnce(io::Result<Opened>) + Send + 'static,
    ) {
        if self.waiters.parked.len() >= MAX_WAITERS {
            return answer(Err(Errno::NFILE.into()));
        }
        if !self.waiters.has_usher {
            let (view, queue) = (self.myself.clone(), self.queue.clone());
            if let Err(error) = thread::Builder::new().name("usher".to_owned()).spawn(move || usher(&view, &queue)) {
                return answer(Err(error));
            }
            self.waiters.has_usher = true;
        }
        let listener = self.mailbox.listen(&reader.role);
        self.waiters.parked.push(Waiter { request, node, reader, listener, answer: Box::new(answer) });
        self.release_waiters();
    }

    /// Ends one wait, whose process has been signalled.
    pub fn interrupt(&mut self, request: RequestId) {
        for waiter in self.waiters.parked.extract_if(.., |waiter| waiter.request == request) {
            (waiter.answer)(Err(Errno::INTR.into()));
        }
    }

    pub(super) fn dismiss_waiters(&mut self) {
        self.turn_away(Errno::NOTCONN);
    }

    fn turn_away(&mut self, errno: Errno) {
        self.waiters.turns.clear();
        for waiter in self.waiters.parked.drain(..) {
            (waiter.answer)(Err(errno.into()));
        }
    }

    /// Who reads a given file depends on the roles, which may change during a wait.
    fn follow_role_changes(&mut self) {
        for mut waiter in std::mem::take(&mut self.waiters.parked) {
            let Some(reader) = self.blocked_reader(waiter.node, OFlags::RDONLY) else {
                // Its read will say why it is nobody's.
                (waiter.answer)(self.open(waiter.node, OFlags::RDONLY, Thread(0)));
                continue;
            };
            if reader != waiter.reader {
                waiter.listener = self.mailbox.listen(&reader.role);
                waiter.reader = reader;
            }
            self.waiters.parked.push(waiter);
        }
    }

    fn release_waiters(&mut self) {
        self.waiters.turns.retain(|_, turn| turn.ends > Instant::now());
        self.follow_role_changes();
        let ready = match self.ready_readers() {
            Ok(ready) => ready,
            Err(error) => return self.turn_away(Errno::from_io_error(&error).unwrap_or(Errno::IO)),
        };
        let released: Vec<Waiter> =
            self.waiters.parked.extract_if(.., |waiter| ready.contains(&waiter.reader)).collect();
        for Waiter { node, reader, listener, answer, .. } in released {
            let opened = self.open(node, OFlags::RDONLY, Thread(0));
            if let Ok(opened) = &opened {
                self.waiters
                    .turns
                    .insert(opened.handle, Turn { reader, ends: Instant::now() + TURN, _listener: listener });
            }
            answer(opened);
        }
    }

    /// The waiting readers that have work in process, and one more for each task that no turn holds back.
    fn ready_readers(&self) -> io::Result<HashSet<Reader>> {
        if self.waiters.parked.is_empty() {
            return Ok(HashSet::new());
        }
        let residents = self.mailbox.residents();
        let mut locked = self.mailbox.inspect()?;
        let mut ready: HashSet<Reader> = locked.assignments()?.into_iter().map(|work| work.reader).collect();
        for role in &residents.roles {
            let mut unclaimed = match role.mode {
                _ if !locked.has_claimable(&role.name)? => continue,
                ReceiveMode::Task => locked.waiting_count(&role.name)?,
                ReceiveMode::Batch => 1,
            };
            let with_turns = self.waiters.turns.values().map(|turn| &turn.reader);
            for reader in with_turns.chain(self.waiters.parked.iter().map(|waiter| &waiter.reader)) {
                if unclaimed > 0 && reader.role == role.name && ready.insert(reader.clone()) {
                    unclaimed -= 1;
                }
            }
        }
        Ok(ready)
    }
}

/// Releases waiters as the mailbox changes, and ends with the last of them.
/// Deliveries cannot do this themselves: two mounts sending to each other would deadlock.
fn usher(view: &Weak<Mutex<View>>, queue: &Arc<Queue>) {
    let mut seen_version = None;
    while let Some(shared) = view.upgrade() {
        let heard = queue.bell().rings();
        let mut view = shared.lock();
        let version = view.mailbox.version();
        let next_end = |view: &View| view.waiters.turns.values().map(|turn| turn.ends).min();
        if seen_version.replace(version) != Some(version) || next_end(&view).is_some_and(|end| end <= Instant::now()) {
            view.release_waiters();
        }
        if view.waiters.parked.is_empty() && view.waiters.turns.is_empty() {
            view.waiters.has_usher = false;
            return;
        }
        let deadline = next_end(&view);
        drop(view);
        queue.bell().wait(heard, deadline);
    }
}
