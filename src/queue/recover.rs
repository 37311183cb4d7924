//! Putting a store in order after a crash, ours or another tool's. Every step is safe to repeat.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::index::{KnownIds, id_at};
use super::mailbox::Locked;
use super::sequence::ABANDONED_AFTER;
use super::{Mailbox, Swarm, Sweep};
use crate::handoff::name::{self, Ticket};
use crate::handoff::{Handoff, RoleName};
use crate::store::layout::{self, SEQUENCE_LOCK};
use crate::store::{FileKind, Folder, Overwrite, if_present};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// The daemon takes the mailbox on. Nothing is mounted yet.
    Start,
    /// Scripts and writers may be at work.
    Repair,
}

/// The highest ticket of each sender.
type Tickets = HashMap<String, Ticket>;

impl Swarm {
    /// Recovers every mailbox that is there, while it is in use.
    pub fn repair(&self) -> io::Result<()> {
        let present: Vec<&Mailbox> =
            self.mailboxes().map(Arc::as_ref).filter(|mailbox| mailbox.reach().is_ok()).collect();
        self.recover(&present, Occasion::Repair).into_iter().next().map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Recovers `mailboxes`, and returns those that could not be, with the cause.
    pub fn recover<'a>(&self, mailboxes: &[&'a Mailbox], occasion: Occasion) -> Vec<(&'a Mailbox, io::Error)> {
        let mut tickets = Tickets::new();
        // Every inbox is put in order before any outbox is sent, as sending looks at who holds what.
        let scanned: Vec<_> = mailboxes.iter().map(|mailbox| mailbox.lock()?.recover(occasion, &mut tickets)).collect();
        let sweep = if occasion == Occasion::Start { Sweep::Everything } else { Sweep::Ready };
        let finish = |mailbox: &Mailbox| {
            let own = mailbox
                .residents()
                .names
                .iter()
                .filter_map(|role| tickets.get(role.as_str()).copied())
                .reduce(Ticket::highest);
            mailbox.lock()?.raise_sequence(own.unwrap_or_default())?;
            self.sweep_outbox(mailbox, sweep)
        };
        let results =
            mailboxes.iter().zip(scanned).map(|(&mailbox, scanned)| (mailbox, scanned.and_then(|()| finish(mailbox))));
        results.filter_map(|(mailbox, result)| Some((mailbox, result.err()?))).collect()
    }
}

impl Locked<'_> {
    fn recover(&mut self, occasion: Occasion, tickets: &mut Tickets) -> io::Result<()> {
        self.forget();
        self.mend_inbox()?;
        for restamp in self.take_stock(tickets)? {
            if !self.restore_restamp(&restamp)? && self.is_abandoned(&restamp, occasion)? {
                self.store.remove_file(&restamp)?;
            }
        }
        if self.is_abandoned(Path::new(SEQUENCE_LOCK), occasion)? {
            if_present(self.release_lock())?;
        }
        for entry in self.store.list(Folder::InProcess.path())?.into_iter().filter(|entry| entry.is_batch()) {
            let (batch, completed) = (Folder::InProcess.join(&entry.name), Folder::Completed.join(&entry.name));
            if self.store.stat(&completed)?.is_some_and(|stat| stat.kind == FileKind::Directory) {
                self.merge_batch(&batch, &completed)?;
            }
        }
        let in_process = self.tidy_in_process()?;
        self.remove_empty_batches(&in_process)?;
        for role in self.residents.clone().names.iter() {
            self.clear_damaged_waiting(role, occasion)?;
        }
        self.move_stray_errors()
    }

    /// Finishes what would otherwise hide mail from its reader. It is cheap enough for every command.
    pub(super) fn mend_inbox(&mut self) -> io::Result<()> {
        if self.state.inbox_mended {
            return Ok(());
        }
        for entry in self.store.list(Folder::New.path())?.into_iter().filter(|entry| entry.is_batch()) {
            self.dissolve(&Folder::New.join(entry.name))?;
        }
        let mut restamps = Vec::new();
        self.store.walk(Folder::InProcess, |dir, entry| {
            restamps.extend(layout::is_restamp(&entry.name).then(|| dir.join(&entry.name)));
            Ok(())
        })?;
        for restamp in restamps {
            self.restore_restamp(&restamp)?;
        }
        self.state.inbox_mended = true;
        Ok(())
    }

    /// SwarmForge's restamp unlinks a task before it renames the new text in. Killed there, that text is the task.
    fn restore_restamp(&mut self, restamp: &Path) -> io::Result<bool> {
        let Some(Ok(handoff)) = self.store.load(restamp)? else { return Ok(false) };
        let Some(role) = self.residents.owner(&handoff).cloned() else { return Ok(false) };
        let name = self.standard_name(&handoff, &role);
        if self.held(handoff.id(), &role, OsStr::new(&name), None)?.is_some() {
            return Ok(false);
        }
        let path = layout::parent(restamp).join(name);
        self.clear_way_for(&path)?;
        self.rename_durably(restamp, &path, Overwrite::No)?;
        Ok(true)
    }

    pub(super) fn standard_name(&self, handoff: &Handoff, owner: &RoleName) -> String {
        let sender = handoff.sender().parse().unwrap_or_else(|_| owner.clone());
        let to: Vec<RoleName> = handoff.recipients().filter_map(|name| name.parse().ok()).collect();
        name::file_name(handoff, &sender, &to, self.residents.is_shared().then_some(owner))
    }

    /// Whether a script's temporary has outlived it. At start, a fresh one is given a moment to go.
    fn is_abandoned(&self, path: &Path, occasion: Occasion) -> io::Result<bool> {
        const MOMENT: Duration = Duration::from_millis(200);
        let Some(stat) = self.store.stat(path)? else { return Ok(false) };
        if occasion == Occasion::Repair {
            return Ok(stat.age() >= ABANDONED_AFTER);
        }
        std::thread::sleep(MOMENT.saturating_sub(stat.age()));
        Ok(self.store.stat(path)?.is_some_and(|now| now.modified == stat.modified))
    }

    /// The one pass over history: learns every id and ticket, and leaves each id in its furthest state only.
    /// Returns the `.headers.*` files that it met.
    fn take_stock(&mut self, tickets: &mut Tickets) -> io::Result<Vec<PathBuf>> {
        let mut ids = KnownIds::default();
        let mut unfinished: HashMap<String, Vec<PathBuf>> = HashMap::new();
        let (mut repeats, mut restamps) = (Vec::new(), Vec::new());
        for folder in Folder::ALL {
            self.store.walk(folder, |dir, entry| {
                let path = || dir.join(&entry.name);
                let is_inbox = Folder::INBOX.contains(&folder);
                restamps
                    .extend((is_inbox && layout::is_restamp(&entry.name) && entry.kind == FileKind::File).then(path));
                let Some(id) = id_at(self.store, dir, &entry.name)? else { return Ok(()) };
                ids.insert(&id);
                if let Some((ticket, sender)) = Ticket::from_id(&id) {
                    match tickets.get_mut(sender) {
                        Some(highest) => *highest = highest.highest(ticket),
                        None => _ = tickets.insert(sender.to_owned(), ticket),
                    }
                }
                if is_inbox {
                    repeats.extend(unfinished.get(&id).into_iter().flatten().map(|earlier| (earlier.clone(), path())));
                    if folder != Folder::Completed {
                        unfinished.entry(id).or_insert_with(|| Vec::with_capacity(1)).push(path());
                    }
                }
                Ok(())
            })?;
        }
        self.state.ids = Some(ids);
        repeats.iter().try_for_each(|(earlier, further)| self.drop_repeat(earlier, further))?;
        Ok(restamps)
    }

    fn drop_repeat(&mut self, earlier: &Path, further: &Path) -> io::Result<()> {
        let (Some(Ok(first)), Some(Ok(second))) = (self.store.load(earlier)?, self.store.load(further)?) else {
            return Ok(());
        };
        if first.id() != second.id() || self.residents.owner(&first) != self.residents.owner(&second) {
            return Ok(());
        }
        if first.body() != second.body() {
            return self.quarantine(earlier, &format!("{} has the same id and another body", further.display()));
        }
        // The copy that stays must be on the disk before the other goes.
        self.store.sync(further)?;
        self.store.sync(layout::parent(further))?;
        self.store.remove_file(earlier)?;
        self.notice(earlier)
    }

    /// A start leaves this to claims, so that it need not open every file. It only loads the names.
    fn clear_damaged_waiting(&mut self, role: &RoleName, occasion: Occasion) -> io::Result<()> {
        let mut next = self.next_waiting(role, None)?;
        while let Some(name) = next.filter(|_| occasion == Occasion::Repair) {
            let path = Folder::New.join(&name);
            if !self.store.disk().has_writer(&path) {
                self.clear_way_for(&path)?;
            }
            next = self.next_waiting(role, Some(&name))?;
        }
        Ok(())
    }

    /// SwarmForge's daemon moves a handoff to `failed/` but leaves its `.error` in the outbox.
    fn move_stray_errors(&self) -> io::Result<()> {
        for entry in self.store.list(Folder::Outbox.path())? {
            if let Some(subject) = layout::subject_of_error(&entry.name).filter(|subject| name::is_handoff(subject))
                && self.store.exists(&Folder::Failed.join(subject))?
            {
                self.store.rename(
                    &Folder::Outbox.join(&entry.name),
                    &Folder::Failed.join(&entry.name),
                    Overwrite::Yes,
                )?;
            }
        }
        Ok(())
    }
}
