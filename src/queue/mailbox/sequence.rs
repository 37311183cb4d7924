//! Numbering sends. `swarm_handoff.sh` counts on the same `sequence` file.
//!
//! That file is never synced. Whenever it may be behind, it is raised to the highest number in any name.

use std::io;
use std::path::Path;

use super::local_roles::LocalRoles;
use crate::handoff::name::{MAX_SEQUENCE, StandardName, Ticket};
use crate::store::layout::{LAST_TICKET, SEQUENCE};
use crate::store::{FileKind, Folder, Store, if_present};
use crate::swarmforge::{leftovers, sequence_lock};
use crate::sys::Clock;

/// The sequence of a mailbox that is locked.
pub(in crate::queue) struct Sequence<'a> {
    pub store: &'a Store,
    pub roles: &'a LocalRoles,
    pub clock: &'a Clock,
    /// The highest ticket in use, once it is known.
    pub highest: &'a mut Option<Ticket>,
    /// Whether to leave the highest ticket in a file, because this process will not remember it.
    pub saves_highest: bool,
    pub is_mounted: bool,
}

impl Sequence<'_> {
    /// Whether the count has never begun, or has been cleaned away.
    pub fn is_lost(&self) -> io::Result<bool> {
        Ok(self.highest.is_none() && self.written()?.sequence == 0)
    }

    /// The next ticket. In a mount this never waits for `sequence.lock`, whose holder needs us to release it.
    pub fn issue(&mut self) -> io::Result<Ticket> {
        self.remembered()?;
        if self.store.exists(sequence_lock::path())? {
            self.break_abandoned_lock()?;
        } else if self.is_mounted {
            return self.advance(1);
        }
        if self.is_mounted || !sequence_lock::take(self.store, self.clock)? {
            // A script that holds the lock is about to take the next number, whatever we write meanwhile.
            return self.advance(if self.store.exists(sequence_lock::path())? { 2 } else { 1 });
        }
        let issued = self.advance(1);
        self.store.remove_dir(sequence_lock::path())?;
        issued
    }

    fn advance(&mut self, step: u64) -> io::Result<Ticket> {
        let written = self.written()?;
        let ticket = self.remembered()?.highest(written).advance(step, self.clock.now());
        self.raise_from(written, ticket)?;
        Ok(ticket)
    }

    /// Frees scripts that would spin for ever on a lock whose holder was killed.
    pub fn break_abandoned_lock(&mut self) -> io::Result<()> {
        if leftovers::is_abandoned(self.store, self.clock, sequence_lock::path())? {
            if_present(self.release_lock())?;
        }
        Ok(())
    }

    /// Removes the lock, first undoing its holder's write if that lowered the sequence.
    pub fn release_lock(&mut self) -> io::Result<()> {
        self.raise(Ticket::default())?;
        self.store.remove_dir(sequence_lock::path())
    }

    /// Makes sure that neither we nor a script issue `ticket`, or one that sorts before it.
    pub fn raise(&mut self, ticket: Ticket) -> io::Result<()> {
        self.raise_from(self.written()?, ticket)
    }

    fn raise_from(&mut self, written: Ticket, ticket: Ticket) -> io::Result<()> {
        let before = self.remembered()?;
        let highest = *self.highest.insert(before.highest(ticket).highest(written));
        if written.sequence < highest.sequence {
            self.store.write(Path::new(SEQUENCE), format!("{:06}\n", highest.sequence).as_bytes())?;
        }
        if self.saves_highest && highest != before {
            let line = format!("{} {} {}\n", self.store.disk().boot_id()?, highest.time, highest.sequence);
            self.store.write(Path::new(LAST_TICKET), line.as_bytes())?;
        }
        Ok(())
    }

    fn written(&self) -> io::Result<Ticket> {
        let path = Path::new(SEQUENCE);
        if self.store.stat(path)?.is_some_and(|stat| stat.kind == FileKind::Other) {
            self.store.remove_file(path)?;
        }
        let text = self.store.read(path)?.unwrap_or_default();
        let number = str::from_utf8(&text).ok().and_then(|text| text.trim().parse().ok());
        Ok(Ticket { sequence: number.filter(|&number| number < MAX_SEQUENCE).unwrap_or(0), ..Ticket::default() })
    }

    fn remembered(&mut self) -> io::Result<Ticket> {
        if let Some(known) = self.highest.map(Ok).or_else(|| self.saved().transpose()).transpose()? {
            return Ok(*self.highest.insert(known));
        }
        let listed = highest_in(self.store, &[Folder::Outbox, Folder::Failed, Folder::Sent], self.roles)?;
        Ok(*self.highest.insert(listed))
    }

    /// The ticket that the last command left. It holds if nobody has sent since, and no write can have been lost.
    fn saved(&self) -> io::Result<Option<Ticket>> {
        let Some(line) = self.store.read(Path::new(LAST_TICKET))? else { return Ok(None) };
        let (boot_id, written) = (self.store.disk().boot_id()?, self.written()?);
        let parse = || {
            let (time, sequence) = str::from_utf8(&line).ok()?.strip_prefix(&boot_id)?.trim().split_once(' ')?;
            Some(Ticket { time: time.parse().ok()?, sequence: sequence.parse().ok()? })
        };
        Ok(parse().filter(|saved| saved.sequence == written.sequence))
    }
}

/// The highest ticket that one of `senders` has in the names in `folders`.
pub(in crate::queue) fn highest_in(store: &Store, folders: &[Folder], senders: &LocalRoles) -> io::Result<Ticket> {
    let mut highest = Ticket::default();
    for &folder in folders {
        store.walk(folder, |_, entry| {
            if let Some(name) = StandardName::parse(&entry.name)
                && senders.role(name.sender).is_some()
                && name.ticket.is_to_be_followed()
            {
                highest = highest.highest(name.ticket);
            }
            Ok(())
        })?;
    }
    Ok(highest)
}
