//! The `sequence` file, which `swarm_handoff.sh` counts on too, under `sequence.lock`.
//!
//! It is never synced: after a crash it is raised to the highest number in any name.

use std::io;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use jiff::Timestamp;

use super::mailbox::Locked;
use crate::handoff::name::{MAX_SEQUENCE, Standard, Ticket};
use crate::store::layout::{SEQUENCE, SEQUENCE_LOCK};
use crate::store::{FileKind, Folder, if_present};

/// A script holds the lock, or has a `.headers.*` file, for milliseconds. After this long it has died.
pub const ABANDONED_AFTER: Duration = Duration::from_secs(5);

impl Locked<'_> {
    /// The next ticket. It never waits for the lock in a mount, where the holder needs us to release it.
    pub(super) fn issue_ticket(&mut self, now: Timestamp) -> io::Result<Ticket> {
        let lock = Path::new(SEQUENCE_LOCK);
        self.floor()?;
        self.break_abandoned_lock()?;
        let took_lock = !self.mailbox.is_mounted() && self.take_lock()?;
        let issued = (|| {
            // The holder is about to take the next number, whatever we write meanwhile.
            let step = if !took_lock && self.store.exists(lock)? { 2 } else { 1 };
            let ticket = self.highest_in_use()?.advance(step, now);
            self.raise_sequence(ticket)?;
            Ok(ticket)
        })();
        if took_lock {
            self.store.remove_dir(lock)?;
        }
        issued
    }

    fn take_lock(&self) -> io::Result<bool> {
        for millis in [0, 1, 2, 4, 8, 16] {
            sleep(Duration::from_millis(millis));
            match self.store.make_dir(Path::new(SEQUENCE_LOCK)) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                made => return made.map(|()| true),
            }
        }
        Ok(false)
    }

    /// Frees scripts that would spin for ever on a lock whose holder was killed.
    pub fn break_abandoned_lock(&mut self) -> io::Result<()> {
        match self.store.stat(Path::new(SEQUENCE_LOCK))? {
            Some(lock) if lock.kind == FileKind::Directory && lock.age() >= ABANDONED_AFTER => {
                if_present(self.release_lock()).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Removes the lock, first undoing its holder's write if that lowered the sequence.
    pub(super) fn release_lock(&mut self) -> io::Result<()> {
        self.raise_sequence(Ticket::default())?;
        self.store.remove_dir(Path::new(SEQUENCE_LOCK))
    }

    /// Makes sure that neither we nor a script issue `ticket`, or one that sorts before it.
    pub(super) fn raise_sequence(&mut self, ticket: Ticket) -> io::Result<()> {
        let written = self.written_sequence()?;
        let highest = self.floor()?.highest(ticket).highest(written);
        self.state.floor = Some(highest);
        if written.sequence < highest.sequence {
            self.store.write(Path::new(SEQUENCE), format!("{:06}\n", highest.sequence).as_bytes())?;
        }
        Ok(())
    }

    fn highest_in_use(&mut self) -> io::Result<Ticket> {
        Ok(self.floor()?.highest(self.written_sequence()?))
    }

    fn written_sequence(&self) -> io::Result<Ticket> {
        let path = Path::new(SEQUENCE);
        if self.store.stat(path)?.is_some_and(|stat| stat.kind == FileKind::Other) {
            self.store.remove_file(path)?;
        }
        let text = self.store.read(path)?.unwrap_or_default();
        let number = str::from_utf8(&text).ok().and_then(|text| text.trim().parse().ok());
        Ok(Ticket { sequence: number.filter(|&number| number < MAX_SEQUENCE).unwrap_or(0), ..Ticket::default() })
    }

    /// The highest ticket in the names of this worktree's own sends.
    fn floor(&mut self) -> io::Result<Ticket> {
        if let Some(floor) = self.state.floor {
            return Ok(floor);
        }
        let mut floor = Ticket::default();
        for folder in [Folder::Outbox, Folder::Failed, Folder::Sent] {
            let entries = self.store.list(folder.path())?;
            let names = entries.iter().filter_map(|entry| Standard::parse(&entry.name));
            let own = names.filter(|name| self.residents.role(name.sender).is_some());
            floor = own.fold(floor, |floor, name| floor.highest(name.ticket));
        }
        Ok(*self.state.floor.insert(floor))
    }
}
