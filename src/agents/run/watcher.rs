//! Watches the mailboxes that `run` serves, the roles and the settings, so that `run` need not poll.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use crate::handoff::RoleName;
use crate::project::{Checkout, holds, run_record};
use crate::queue::{LockWait, Mailbox};
use crate::service::Access;
use crate::store::{Directories, Folder, layout};
use crate::sys::watch::{Interest, WatchEvent, WatchId, Watches};

pub(super) enum Change {
    /// Mail has come to this role or pool, or has moved within its mailbox.
    Mail(RoleName),
    /// A draft has been written, which has to be sent if there is no daemon.
    Outbox(RoleName),
    /// The role may have been paused or resumed.
    Pause(RoleName),
    /// A `run` has changed its record of this role or, if `has_stopped`, has let go of it.
    Served { role: RoleName, has_stopped: bool },
    /// A hold has begun, changed or ended.
    Hold,
    /// A role has stopped trying whether a limit has passed.
    TryEnded,
    /// The roles, the settings or a mailbox's directories have changed, or events were lost.
    Setup,
}

/// Says what an event in one directory of a mailbox means for a role.
type ChangeOf = fn(RoleName) -> Change;

enum Watched {
    Mailbox(Vec<RoleName>, ChangeOf),
    RunRecords,
    /// A directory on the way to the roles and the settings.
    Setup,
}

pub(super) struct Watcher {
    pub watches: Watches,
    watched: HashMap<WatchId, Watched>,
    setup_files: [PathBuf; 2],
}

impl Watcher {
    pub fn new(checkout: &Checkout) -> io::Result<Self> {
        Ok(Self {
            watches: Watches::new()?,
            watched: HashMap::new(),
            setup_files: [checkout.roles_file(), checkout.settings_file()],
        })
    }

    pub fn watch_setup(&mut self, checkout: &Checkout) {
        let [roles_dir, settings_dir] = self.setup_files.each_ref().map(|file| layout::parent(file));
        for (dir, interest, watched) in [
            (checkout.root.as_path(), Interest::Created, Watched::Setup),
            (roles_dir, Interest::Finished, Watched::Setup),
            (settings_dir, Interest::Finished, Watched::Setup),
            (&run_record::dir(checkout), Interest::Finished, Watched::RunRecords),
        ] {
            // A directory may be missing, as after `git clean`. The watch on the main checkout tells when it is back.
            self.watched.extend(self.watches.add(dir, interest).ok().map(|watch| (watch, watched)));
        }
    }

    /// Watches the real directories of `mailbox`, which outlast any mount. Returns false if that is not possible.
    pub fn watch_mailbox(&mut self, mailbox: &Mailbox, access: &Access, directories: &Directories) -> bool {
        let dirs: [(&Path, ChangeOf); 5] = [
            (Folder::New.path(), Change::Mail),
            (Folder::InProcess.path(), Change::Mail),
            // Only this folder shows that one item of a batch has been cancelled.
            (Folder::Failed.path(), Change::Mail),
            (Folder::Outbox.path(), Change::Outbox),
            (Path::new(layout::INBOX), Change::Pause),
        ];
        if matches!(access, Access::Plain | Access::NotMadeYet) && !mailbox.store.has_standard_dirs().unwrap_or(false) {
            // Taking the lock makes the directories.
            drop(mailbox.lock(LockWait::Brief));
        }
        let directory = directories.of(&mailbox.worktree);
        let mut watch = |(dir, change)| {
            let watch = directory.watch(&self.watches, dir, Interest::Finished);
            watch
                .map(|watch| self.watched.insert(watch, Watched::Mailbox(mailbox.roles().names.clone(), change)))
                .is_ok()
        };
        access.is_watchable() && dirs.into_iter().all(&mut watch)
    }

    /// Returns the pending changes, without blocking.
    pub fn read(&mut self) -> io::Result<Vec<Change>> {
        let mut changes = Vec::new();
        let leads_to_setup =
            |name: &OsStr| self.setup_files.iter().any(|file| file.iter().rev().take(2).any(|part| part == name));
        self.watches.read(|event| match event {
            WatchEvent::Name { watch, name, .. } => match self.watched.get(&watch) {
                Some(Watched::Mailbox(roles, change)) => changes.extend(roles.iter().cloned().map(change)),
                Some(Watched::RunRecords) => changes.extend(change_of_record(Path::new(name))),
                Some(Watched::Setup) if leads_to_setup(name) => changes.push(Change::Setup),
                _ => {}
            },
            WatchEvent::Gone(watch) => changes.extend(self.watched.remove(&watch).map(|_| Change::Setup)),
            WatchEvent::Overflow => changes.push(Change::Setup),
        })?;
        Ok(changes)
    }
}

fn change_of_record(name: &Path) -> Option<Change> {
    if name.to_str()?.starts_with(holds::FILE_PREFIX) {
        return Some(if name.extension()? == run_record::LOCK_EXTENSION { Change::TryEnded } else { Change::Hold });
    }
    let role = name.file_stem()?.to_str()?.parse().ok()?;
    if name.extension()? == run_record::STOP_EXTENSION {
        return Some(Change::Mail(role));
    }
    Some(Change::Served { role, has_stopped: name.extension()? == run_record::LOCK_EXTENSION })
}
