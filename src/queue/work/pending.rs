//! What a reader still has to attend to.

use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::pools;
use crate::handoff::name;
use crate::queue::follow::handoffd_queue;
use crate::queue::mailbox::{Mailbox, Reader, Swarm, pause};
use crate::queue::send::unsent::{self, Unsent};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PendingWork {
    /// Its task or batch in process. There are several only if the queue is ambiguous.
    pub work: Vec<PathBuf>,
    /// The name of the first handoff that it could claim.
    pub waiting: Option<String>,
    pub unsent: Vec<Unsent>,
}

impl PendingWork {
    pub fn of(swarm: &Swarm, mailbox: &Mailbox, reader: &Reader) -> io::Result<Self> {
        let is_held_up = !handoffd_queue::blocking_claims_of(swarm, &reader.role)?.is_empty();
        let mut index = mailbox.index()?;
        let work = index.assignments()?.into_iter().filter(|(holder, _)| holder == reader).map(|(_, path)| path);
        let work: Vec<PathBuf> = work.collect();
        let may_claim = work.is_empty() && !is_held_up && !pause::is_paused(mailbox, &reader.role)?;
        let waiting = if may_claim { index.next_waiting(&reader.role, None)? } else { None };
        drop(index);
        let waiting =
            if may_claim && waiting.is_none() { pools::first_for(swarm, mailbox, &reader.role)? } else { waiting };
        let waiting = waiting.map(|name| name.to_string_lossy().into_owned());
        Ok(Self { work, waiting, unsent: unsent::list(swarm, mailbox)? })
    }

    /// It changes when the reader does any of them. `None` if there are none.
    pub fn fingerprint(&self) -> Option<u64> {
        let unsent = self.unsent.iter().map(|entry| &entry.path);
        let paths = self.work.iter().chain(unsent).map(|path| path.to_string_lossy().into_owned());
        let all: Vec<String> = paths.chain(self.waiting.clone()).collect();
        (!all.is_empty()).then(|| name::fingerprint(all.join("/")))
    }
}
