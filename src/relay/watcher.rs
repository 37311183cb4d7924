//! Watching this machine's mailboxes with inotify, and turning each change into a job for an outgoing task.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep_until};

use super::session::{self, Session};
use super::{Error, Result};
use crate::handoff::name;
use crate::inspect::Snapshot;
use crate::project::RoleKind;
use crate::queue::{LockWait, Mailbox};
use crate::service::Access;
use crate::store::{Directories, Entry, Folder, layout};
use crate::sys::watch::{Interest, WatchEvent, WatchId, Watches};

const WATCHED_FOLDERS: [Folder; 4] = [Folder::New, Folder::InProcess, Folder::Completed, Folder::Failed];
/// The wait before retrying a mailbox that cannot be watched.
const REWATCH_DELAY: Duration = Duration::from_secs(5);
/// The delay before reloading changed roles or settings, so that the program writing them can finish.
const SETTINGS_DEBOUNCE: Duration = Duration::from_millis(100);

pub(super) struct MailWatcher {
    session: Arc<Session>,
    watches: Watches,
    folders: Mutex<HashMap<WatchId, (Arc<Mailbox>, Folder)>>,
    /// When the next rescan is due, if one is scheduled. A rescan reloads the project and adds missing watches.
    next_rescan: watch::Sender<Option<Instant>>,
}

impl MailWatcher {
    pub fn new(session: Arc<Session>) -> io::Result<Self> {
        Ok(Self { session, watches: Watches::new()?, folders: Mutex::default(), next_rescan: watch::Sender::new(None) })
    }

    /// Handles inotify events and scheduled rescans in a loop. Returns an error when the roles or the settings change.
    pub async fn run(&self) -> Result<Infallible> {
        let descriptor = self.watches.as_fd().try_clone_to_owned()?;
        // SAFETY: `events` owns the descriptor, which therefore stays open and the same for as long as it lives.
        let events = unsafe { AsyncFd::register_with_interest(descriptor, tokio::io::Interest::READABLE) };
        let events = events.map_err(io::Error::from)?;
        let mut next_rescan = self.next_rescan.subscribe();
        loop {
            let due = *next_rescan.borrow_and_update();
            tokio::select! {
                ready = events.readable() => {
                    ready?.clear_ready();
                    self.handle_events()?;
                }
                _ = next_rescan.changed() => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => self.rescan()?,
            }
        }
    }

    fn schedule_rescan(&self, delay: Duration) {
        let time = Instant::now() + delay;
        self.next_rescan.send_modify(|due| *due = Some(due.map_or(time, |due| due.min(time))));
    }

    /// Adds the missing watches, and scans each folder that was not watched before. Fails if the project has changed.
    pub fn rescan(&self) -> Result<()> {
        let session = &*self.session;
        let checkout = &session.project.checkout;
        self.next_rescan.send_replace(None);
        for file in [checkout.roles_file(), checkout.settings_file()] {
            // Watch the config file's directory. Ignore a failure, since `git clean` may have removed the directory.
            let _ = self.watches.add(layout::parent(&file), Interest::Finished);
        }
        if session::reload_if_changed(&session.project).is_some() {
            return Err(Error::ProjectChanged);
        }
        let directories = Arc::new(Directories::default());
        let snapshot = Snapshot::with_directories(session.project.clone(), &directories).map_err(io::Error::other)?;
        let mut folders = self.folders.lock();
        for (mailbox, access) in &snapshot.mailboxes {
            if matches!(access, Access::Plain | Access::NotMadeYet) {
                // Take and drop the lock to create the store's directories. If the lock is busy, they exist already.
                drop(mailbox.lock(LockWait::Brief));
            }
            // Report moved mail to its senders without being asked, since a removed role answers no polls.
            if matches!(mailbox.kind(), RoleKind::Elsewhere | RoleKind::Former) {
                let _ = scan(session, mailbox, Folder::Moved);
            }

            let directory = directories.of(&mailbox.worktree);
            let watch = |folder: Folder| {
                let watch = directory.watch(&self.watches, folder.path(), Interest::Finished)?;
                let is_new = folders.insert(watch, (mailbox.clone(), folder)).is_none();
                // Scan a newly watched folder, except `completed/`: senders learn of completed mail by polling.
                if is_new && folder != Folder::Completed { scan(session, mailbox, folder) } else { Ok(()) }
            };
            if !access.is_watchable() || WATCHED_FOLDERS.into_iter().try_for_each(watch).is_err() {
                self.schedule_rescan(REWATCH_DELAY);
            }
        }
        Ok(())
    }

    /// Turns all pending inotify events into jobs for the outgoing tasks, without blocking.
    pub fn handle_events(&self) -> Result<()> {
        let mut has_overflowed = false;
        block_in_place(|| {
            let mut folders = self.folders.lock();
            self.watches.read(|event| match event {
                WatchEvent::Name { watch, name, .. } => match folders.get(&watch) {
                    Some((mailbox, folder)) => {
                        let name = layout::strip_error_suffix(name).unwrap_or(name);
                        queue_jobs(&self.session, mailbox, &folder.join(name));
                    }
                    None => self.schedule_rescan(SETTINGS_DEBOUNCE),
                },
                WatchEvent::Gone(watch) => {
                    folders.remove(&watch);
                    self.schedule_rescan(SETTINGS_DEBOUNCE);
                }
                WatchEvent::Overflow => has_overflowed = true,
            })
        })?;
        if has_overflowed { Err(Error::EventsLost) } else { Ok(()) }
    }
}

fn scan(session: &Session, mailbox: &Mailbox, folder: Folder) -> io::Result<()> {
    mailbox.handoffs_in(folder)?.iter().for_each(|path| queue_jobs(session, mailbox, path));
    Ok(())
}

/// Queues the relay's jobs for a change at `path`: sending new mail, reporting its state, or cleaning up git refs.
fn queue_jobs(session: &Session, mailbox: &Mailbox, path: &Path) {
    let roles = mailbox.roles();
    let elsewhere = roles.names.first().filter(|role| session.queues.contains_key(role));
    match (Entry::of(path), elsewhere) {
        (Entry::Mail { folder: Folder::New, .. }, Some(address)) => {
            session.add_job(address, |jobs| jobs.arrivals.insert(path.to_owned()))
        }
        (Entry::Mail { folder: Folder::Completed | Folder::Failed, .. }, Some(address)) => {
            session.add_job(address, |jobs| jobs.has_mail_ended = true)
        }
        (Entry::Batch(_), None) => {
            mailbox.store.files_in(path).iter().flatten().for_each(|file| queue_jobs(session, mailbox, file))
        }
        (Entry::Mail { .. }, _) => {
            if let Some(Ok(sender)) = name::sender_in(layout::file_name(path)).map(str::parse)
                && session.queues.contains_key(&sender)
                && let Ok(Some(copy)) = mailbox.copy_at(path)
            {
                session.add_job(&sender, |jobs| jobs.to_report.insert(copy));
            }
        }
        _ => {}
    }
}
