//! Learning of changes that other programs make, so that nothing has to poll.
//!
//! Mounted stores are watched too, beneath their mounts: a shell that was in the directory before
//! it was covered still works there.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use crate::queue::Swarm;
use crate::store::{Directories, Folder, layout};
use crate::swarmforge::board;
use crate::sys::watch::{Event, Interest, WatchId, Watches};

enum Watched {
    Folder {
        worktree: PathBuf,
        folder: Folder,
    },
    /// It has our own files about pauses and waits, and is on the way to three folders.
    Inbox {
        worktree: PathBuf,
    },
    /// One in which SwarmForge's daemon keeps what needs the person.
    OfBoard {
        worktree: PathBuf,
    },
    /// A directory on the way to something that matters, and the names in it that lead there.
    Way(HashSet<OsString>),
}

#[derive(Default)]
pub(super) struct Changes {
    /// By worktree, paths in its store, and whether the last that was heard of each is that its writer finished.
    pub mail: BTreeMap<PathBuf, BTreeMap<PathBuf, bool>>,
    /// Roles, settings, worktrees or the `stop` file may have changed.
    pub setup: bool,
    /// Events were lost.
    pub overflow: bool,
}

/// What was not watched before, and so may have changed unseen.
#[derive(Default)]
pub(super) struct Fresh {
    /// Those with such a folder.
    pub worktrees: BTreeSet<PathBuf>,
    /// A directory on the way to the roles, the settings or a worktree.
    pub setup: bool,
}

pub(super) struct Watcher {
    watches: Watches,
    watched: HashMap<WatchId, Watched>,
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watches.as_fd()
    }
}

impl Watcher {
    pub fn new() -> io::Result<Self> {
        Ok(Self { watches: Watches::new()?, watched: HashMap::new() })
    }

    /// Watches all that there is of `swarm` now.
    pub fn cover(&mut self, swarm: &Swarm, directories: &Directories) -> io::Result<Fresh> {
        let before = std::mem::take(&mut self.watched);
        let checkout = &swarm.project.checkout;
        let files = [
            checkout.roles_file(),
            checkout.settings_file(),
            checkout.tmux_socket_file(),
            checkout.board_dir(),
            checkout.stop_file(),
        ];
        files.iter().chain(&checkout.board_scripts()).try_for_each(|file| self.watch_way_to(file, &checkout.root))?;

        let mut fresh = Fresh::default();
        for mailbox in swarm.mailboxes() {
            let worktree = &mailbox.worktree;
            let top = worktree
                .ancestors()
                .skip(usize::from(*worktree != checkout.root))
                .find(|dir| dir.is_dir())
                .unwrap_or(worktree);
            self.watch_way_to(&mailbox.path(), top)?;
            if mailbox.has_agents() && !worktree.join(".git").exists() {
                self.watch_way_to(&worktree.join(".git"), top)?;
            }
            if mailbox.locate().is_err() {
                continue;
            }
            let directory = directories.of(worktree);
            if let Ok(watch) = directory.watch(&self.watches, Path::new(layout::INBOX), Interest::MadeAndFinished) {
                self.watched.insert(watch, Watched::Inbox { worktree: worktree.clone() });
            }
            if swarm.policy.has_board && *worktree == checkout.root {
                for dir in board::DIRS.map(Path::new) {
                    match directory.watch(&self.watches, dir, Interest::Finished) {
                        Ok(watch) => _ = self.watched.insert(watch, Watched::OfBoard { worktree: worktree.clone() }),
                        // The store's own directory tells when it is made.
                        Err(_) => {
                            let Ok(watch) = directory.watch(&self.watches, Path::new(""), Interest::Made) else {
                                continue;
                            };
                            self.note_way(watch, dir.as_os_str());
                        }
                    }
                }
            }
            // Only we put mail in `inbox/moved/`, and its leaving `inbox/new/` is seen.
            for folder in Folder::ALL.into_iter().filter(|&folder| folder != Folder::Moved) {
                let interest = if folder == Folder::Outbox { Interest::MadeAndFinished } else { Interest::Finished };
                match directory.watch(&self.watches, folder.path(), interest) {
                    Ok(watch) => {
                        fresh.worktrees.extend((!before.contains_key(&watch)).then(|| worktree.clone()));
                        self.watched.insert(watch, Watched::Folder { worktree: worktree.clone(), folder });
                    }
                    Err(error) if error.kind() == io::ErrorKind::StorageFull => return Err(error),
                    Err(_) if mailbox.is_mounted() => {}
                    Err(_) => self.watch_way_to(&mailbox.path().join(folder.path()), top)?,
                }
            }
        }
        for &unwanted in before.keys().filter(|watch| !self.watched.contains_key(watch)) {
            self.watches.remove(unwanted);
        }
        fresh.setup =
            self.watched.iter().any(|(watch, what)| matches!(what, Watched::Way(_)) && !before.contains_key(watch));
        Ok(fresh)
    }

    /// Watches each directory from `top` down to `target` for the next name on the way.
    fn watch_way_to(&mut self, target: &Path, top: &Path) -> io::Result<()> {
        let mut dir = top.to_owned();
        for name in target.strip_prefix(top).unwrap_or(Path::new("")) {
            // The log is in the `stop` file's directory, and each of its lines ends with a close.
            let interest = if name == "stop" { Interest::Made } else { Interest::MadeAndFinished };
            let watch = match self.watches.add(&dir, interest) {
                Err(error) if error.kind() == io::ErrorKind::StorageFull => return Err(error),
                Err(_) => break,
                Ok(watch) => watch,
            };
            self.note_way(watch, name);
            dir.push(name);
        }
        Ok(())
    }

    fn note_way(&mut self, watch: WatchId, name: &OsStr) {
        if let Watched::Way(names) = self.watched.entry(watch).or_insert_with(|| Watched::Way(HashSet::new())) {
            names.insert(name.to_owned());
        }
    }

    /// Adds all the events that have come to `changes`.
    pub fn read(&self, changes: &mut Changes) -> io::Result<()> {
        self.watches.read(|event| match event {
            Event::Overflow => changes.overflow = true,
            Event::Gone(watch) => changes.setup |= self.watched.contains_key(&watch),
            Event::Name { watch, name, is_finished } => match self.watched.get(&watch) {
                Some(Watched::Folder { worktree, folder }) => {
                    changes.mail.entry(worktree.clone()).or_default().insert(folder.join(name), is_finished);
                }
                Some(Watched::Inbox { worktree }) if layout::is_private(name) => {
                    changes.mail.entry(worktree.clone()).or_default();
                }
                Some(Watched::OfBoard { worktree }) => _ = changes.mail.entry(worktree.clone()).or_default(),
                Some(Watched::Inbox { .. }) => changes.setup = true,
                Some(Watched::Way(names)) => changes.setup |= names.contains(name),
                None => {}
            },
        })
    }
}
