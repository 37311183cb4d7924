//! Issuing the sequence numbers in handoff ids. SwarmForge's `swarm_handoff.sh` shares the counter file, `sequence`.
//!
//! That file is never synced. Whenever it may be behind, it is raised to the highest number in any file name.

use std::io;
use std::path::Path;

use super::{LocalRoles, Locked, ProcessKind};
use crate::handoff::name::MAX_SEQUENCE;
use crate::handoff::{StandardName, Ticket};
use crate::store::layout::{LAST_ID_FILE, SEQUENCE};
use crate::store::{FileKind, Folder, Store, if_present};
use crate::swarmforge::leftovers;

impl Locked<'_> {
    /// Whether the counter that numbers sends is missing: its `sequence` file was never written, or has been deleted.
    pub fn is_sequence_lost(&self) -> io::Result<bool> {
        Ok(self.cache.highest_ticket.is_none() && self.read_counter()?.sequence == 0)
    }

    /// Issues the time and number for a new id. A mount never waits for `sequence.lock`: its holder needs the mount.
    pub fn issue_ticket(&mut self) -> io::Result<Ticket> {
        self.highest_ticket()?;
        if self.store.exists(leftovers::sequence_lock())? {
            self.break_abandoned_lock()?;
        } else if self.mailbox.is_mounted() {
            return self.advance_sequence(1);
        }
        if self.mailbox.is_mounted() || !leftovers::take_sequence_lock(self.store, self.mailbox.clock())? {
            // Skip a number if a script holds `sequence.lock`: the script will use the next one, whatever we write.
            return self.advance_sequence(if self.store.exists(leftovers::sequence_lock())? { 2 } else { 1 });
        }
        let issued = self.advance_sequence(1);
        self.store.remove_dir(leftovers::sequence_lock())?;
        issued
    }

    fn advance_sequence(&mut self, step: u64) -> io::Result<Ticket> {
        let written = self.read_counter()?;
        let ticket = self.highest_ticket()?.highest(written).advance(step, self.mailbox.clock().now());
        self.write_raised_counter(written, ticket)?;
        Ok(ticket)
    }

    /// Removes a `sequence.lock` whose holder was killed, since scripts would spin on it for ever.
    pub fn break_abandoned_lock(&mut self) -> io::Result<()> {
        if leftovers::is_abandoned(self.store, self.mailbox.clock(), leftovers::sequence_lock())? {
            if_present(self.release_sequence_lock())?;
        }
        Ok(())
    }

    /// Removes `sequence.lock`, first raising the `sequence` counter again if the lock's holder lowered it.
    pub fn release_sequence_lock(&mut self) -> io::Result<()> {
        self.raise_sequence(Ticket::default())?;
        self.store.remove_dir(leftovers::sequence_lock())
    }

    /// Raises the send counter to at least `ticket` (an id's time and number), so that no later id reuses that number.
    pub fn raise_sequence(&mut self, ticket: Ticket) -> io::Result<()> {
        self.write_raised_counter(self.read_counter()?, ticket)
    }

    fn write_raised_counter(&mut self, written: Ticket, ticket: Ticket) -> io::Result<()> {
        let before = self.highest_ticket()?;
        let highest = *self.cache.highest_ticket.insert(before.highest(ticket).highest(written));
        if written.sequence < highest.sequence {
            self.store.write(Path::new(SEQUENCE), format!("{:06}\n", highest.sequence).as_bytes())?;
        }
        // Save the highest time and number to a file, since a command exits and the next would have to scan for them.
        if self.mailbox.context.process == ProcessKind::Command && highest != before {
            let line = format!("{} {} {}\n", self.store.disk().boot_id()?, highest.time, highest.sequence);
            self.store.write(Path::new(LAST_ID_FILE), line.as_bytes())?;
        }
        Ok(())
    }

    fn read_counter(&self) -> io::Result<Ticket> {
        let path = Path::new(SEQUENCE);
        if self.store.stat(path)?.is_some_and(|stat| stat.kind == FileKind::Other) {
            self.store.remove_file(path)?;
        }
        let text = self.store.read(path)?.unwrap_or_default();
        let number = str::from_utf8(&text).ok().and_then(|text| text.trim().parse().ok());
        Ok(Ticket { sequence: number.filter(|&number| number < MAX_SEQUENCE).unwrap_or(0), ..Ticket::default() })
    }

    fn highest_ticket(&mut self) -> io::Result<Ticket> {
        let cached = self.cache.highest_ticket;
        let known = if cached.is_some() { cached } else { self.read_saved_ticket()? };
        let scan = || max_ticket_in(self.store, &[Folder::Outbox, Folder::Failed, Folder::Sent], &self.roles);
        Ok(*self.cache.highest_ticket.insert(known.map_or_else(scan, Ok)?))
    }

    /// Reads the id time and number that the last command saved. Returns `None` after a later send or a reboot.
    fn read_saved_ticket(&self) -> io::Result<Option<Ticket>> {
        let Some(line) = self.store.read(Path::new(LAST_ID_FILE))? else { return Ok(None) };
        let boot_id = self.store.disk().boot_id()?;
        let written = self.read_counter()?;
        let parse = || {
            let (time, sequence) = str::from_utf8(&line).ok()?.strip_prefix(&boot_id)?.trim().split_once(' ')?;
            Some(Ticket { time: time.parse().ok()?, sequence: sequence.parse().ok()? })
        };
        Ok(parse().filter(|saved| saved.sequence == written.sequence))
    }
}

/// Returns the highest time and sequence number in the ids of `senders`, read from the file names in `folders`.
pub fn max_ticket_in(store: &Store, folders: &[Folder], senders: &LocalRoles) -> io::Result<Ticket> {
    let mut highest = Ticket::default();
    for &folder in folders {
        store.walk(folder, |_, entry| {
            if let Some(name) = StandardName::parse(&entry.name)
                && senders.role(name.sender).is_some()
                && name.ticket.continues_sequence()
            {
                highest = highest.highest(name.ticket);
            }
            Ok(())
        })?;
    }
    Ok(highest)
}
