//! Watching this machine's mailboxes, and telling each lane what has changed for its address.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep_until};

use super::Error;
use super::error::Result;
use super::session::{self, Session};
use crate::handoff::name;
use crate::inspect::snapshot::{Reach, Snapshot};
use crate::project::RoleKind;
use crate::queue::{LockWait, Mailbox};
use crate::store::{Directories, Entry, Folder, layout};
use crate::sys::watch::{Event, Interest, WatchId, Watches};

const FOLDERS: [Folder; 4] = [Folder::New, Folder::InProcess, Folder::Completed, Folder::Failed];
/// A mailbox that cannot be watched is tried again after so long.
const RETRY_GAP: Duration = Duration::from_secs(5);
/// For a program to finish rewriting the roles or the settings.
const SETUP_SETTLE: Duration = Duration::from_millis(100);

pub(super) struct Lookout {
    watches: Watches,
    state: Mutex<State>,
    /// Raised when `State::due` changes.
    rescheduled: Notify,
}

#[derive(Default)]
struct State {
    folders: HashMap<WatchId, (Arc<Mailbox>, Folder)>,
    /// When to read the project again, and watch whatever is not watched.
    due: Option<Instant>,
}

impl Lookout {
    pub fn new() -> io::Result<Self> {
        Ok(Self { watches: Watches::new()?, state: Mutex::default(), rescheduled: Notify::new() })
    }

    /// Returns when the roles or the settings have changed.
    pub async fn run(&self, session: &Session) -> Result<Infallible> {
        let descriptor = self.watches.as_fd().try_clone_to_owned()?;
        // SAFETY: `events` owns the descriptor, which therefore stays open and the same for as long as it lives.
        let events = unsafe { AsyncFd::register_with_interest(descriptor, tokio::io::Interest::READABLE) };
        let events = events.map_err(io::Error::from)?;
        loop {
            let due = self.state.lock().due;
            tokio::select! {
                ready = events.readable() => {
                    ready?.clear_ready();
                    self.take_events(session)?;
                }
                () = self.rescheduled.notified() => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => self.cover(session)?,
            }
        }
    }

    fn look_again_after(&self, state: &mut State, gap: Duration) {
        state.due = state.due.into_iter().chain([Instant::now() + gap]).min();
        self.rescheduled.notify_one();
    }

    /// Watches all that can be, and takes in the mail of each folder that was not watched before.
    pub fn cover(&self, session: &Session) -> Result<()> {
        let checkout = &session.project.checkout;
        self.state.lock().due = None;
        for file in [checkout.roles_file(), checkout.settings_file()] {
            let _may_be_cleaned_away = self.watches.add(layout::parent(&file), Interest::Finished);
        }
        if session::changed(&session.project).is_some() {
            return Err(Error::ProjectChanged);
        }
        let directories = Arc::new(Directories::default());
        let snapshot = Snapshot::attaching(session.project.clone(), &directories).map_err(io::Error::other)?;
        let state = &mut *self.state.lock();
        for (mailbox, reach) in &snapshot.mailboxes {
            if matches!(reach, Reach::Plain | Reach::NotMadeYet) {
                // Locking a store makes its directories. One that is locked already has them.
                drop(mailbox.lock(LockWait::Brief));
            }
            // Nobody answers questions to a role that has been removed, so what it has passed on is told unasked.
            if matches!(mailbox.kind(), RoleKind::Elsewhere | RoleKind::Former) {
                mailbox
                    .handoffs_in(Folder::Moved)
                    .iter()
                    .flatten()
                    .for_each(|path| note_change(session, mailbox, path));
            }
            let can_be_seen = matches!(reach, Reach::Plain | Reach::NotMadeYet | Reach::Mounted { is_beneath: true });
            let watch = |folder: Folder| {
                let watch =
                    directories.of(&mailbox.worktree).watch(&self.watches, folder.path(), Interest::Finished)?;
                let is_new = state.folders.insert(watch, (mailbox.clone(), folder)).is_none();
                // What has been completed meanwhile is asked about by its sender.
                if is_new && folder != Folder::Completed {
                    mailbox.handoffs_in(folder)?.iter().for_each(|path| note_change(session, mailbox, path));
                }
                io::Result::Ok(())
            };
            if !can_be_seen || FOLDERS.into_iter().try_for_each(watch).is_err() {
                self.look_again_after(state, RETRY_GAP);
            }
        }
        Ok(())
    }

    /// Passes on all the events that have come, without waiting.
    pub fn take_events(&self, session: &Session) -> Result<()> {
        let mut has_overflowed = false;
        block_in_place(|| {
            let state = &mut *self.state.lock();
            self.watches.read(|event| match event {
                Event::Name { watch, name, .. } if state.folders.contains_key(&watch) => {
                    let name = layout::subject_of_error(name).unwrap_or(name);
                    state
                        .folders
                        .get(&watch)
                        .into_iter()
                        .for_each(|(mailbox, folder)| note_change(session, mailbox, &folder.join(name)));
                }
                Event::Name { .. } => self.look_again_after(state, SETUP_SETTLE),
                Event::Gone(watch) => {
                    state.folders.remove(&watch);
                    self.look_again_after(state, SETUP_SETTLE);
                }
                Event::Overflow => has_overflowed = true,
            })
        })?;
        if has_overflowed { Err(Error::EventsLost) } else { Ok(()) }
    }
}

/// Something has come to `path`, or left it.
fn note_change(session: &Session, mailbox: &Mailbox, path: &Path) {
    let roles = mailbox.roles();
    match (Entry::of(path), roles.names.first().and_then(|role| session.chores.get(role))) {
        (Entry::Mail { folder: Folder::New, .. }, Some(chores)) => {
            chores.add(|todo| todo.arrivals.insert(path.to_owned()))
        }
        (Entry::Mail { folder: Folder::Completed | Folder::Failed, .. }, Some(chores)) => {
            chores.add(|todo| todo.has_mail_ended = true)
        }
        (Entry::Batch(_), None) => {
            mailbox.files_in(path).iter().flatten().for_each(|file| note_change(session, mailbox, file))
        }
        (Entry::Mail { .. }, _) => {
            let name = layout::file_name(path);
            let Some(chores) = name::sender_in(name).and_then(|sender| session.chores.get(&sender.parse().ok()?))
            else {
                return;
            };
            if let Ok(Some(copy)) = mailbox.copy_at(path) {
                chores.add(|todo| todo.to_report.insert(copy));
            }
        }
        _ => {}
    }
}
