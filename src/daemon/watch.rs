//! Watches the project with inotify for changes that other programs make, so that the daemon need not poll.
//!
//! The real directory under each mount is watched too, because a shell that entered it before the mount
//! can still write there.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

use crate::project::run_record;
use crate::queue::Swarm;
use crate::store::{Directories, Folder, layout};
use crate::swarmforge::board;
use crate::sys::watch::{Interest, WatchEvent, WatchId, Watches};

enum Watched {
    Folder {
        worktree: PathBuf,
        folder: Folder,
    },
    /// `inbox/` itself, which holds the pause and wait files as well as `new/`, `in_process/` and `completed/`.
    Inbox {
        worktree: PathBuf,
    },
    /// A directory in which SwarmForge's daemon keeps approvals or failed deliveries.
    BoardDir {
        worktree: PathBuf,
    },
    /// The directory of `run`'s locks. One is closed when its `run` ends, however it does.
    RunLocks,
    /// A directory above a watched path, with the names in it that lead to that path.
    Ancestor(HashSet<OsString>),
}

#[derive(Default)]
pub(super) struct Changes {
    /// For each worktree, the changed paths in its store, each with whether its writer has finished with it.
    pub mail: BTreeMap<PathBuf, BTreeMap<PathBuf, bool>>,
    /// Roles, settings, worktrees or the `stop` file may have changed.
    pub setup: bool,
    /// Whether the inotify queue overflowed, so that events were lost.
    pub overflow: bool,
}

pub(super) struct Watcher {
    /// The inotify descriptor, which is readable when events are waiting.
    pub watches: Watches,
    watched: HashMap<WatchId, Watched>,
}

impl Watcher {
    pub fn new() -> io::Result<Self> {
        Ok(Self { watches: Watches::new()?, watched: HashMap::new() })
    }

    /// Watches every directory of `swarm` that exists now, and drops the other watches.
    /// Returns the newly watched places as `Changes`, since they may have changed before they were watched.
    pub fn watch_all(&mut self, swarm: &Swarm, directories: &Directories) -> io::Result<Changes> {
        let before = std::mem::take(&mut self.watched);
        let checkout = &swarm.project.checkout;
        let files = [
            checkout.roles_file(),
            checkout.settings_file(),
            checkout.tmux_socket_file(),
            checkout.board_dir(),
            checkout.stop_file(),
            checkout.root.join(".git"),
        ];
        files.iter().chain(&checkout.board_scripts()).try_for_each(|file| self.watch_path_to(file, &checkout.root))?;

        // A `run` that makes this directory asks for a rescan.
        let run_locks = self.watches.add(&run_record::dir(checkout), Interest::Finished);
        self.watched.extend(run_locks.ok().map(|watch| (watch, Watched::RunLocks)));

        let mut newly_watched = Changes::default();
        for mailbox in swarm.mailboxes() {
            let worktree = &mailbox.worktree;
            let mut above = worktree.ancestors().skip(usize::from(*worktree != checkout.root));
            let top = above.find(|dir| dir.is_dir()).unwrap_or(worktree);
            self.watch_path_to(&mailbox.path(), top)?;
            if mailbox.has_agents() && !worktree.join(".git").exists() {
                self.watch_path_to(&worktree.join(".git"), top)?;
            }
            if mailbox.locate().is_err() {
                continue;
            }
            let directory = directories.of(worktree);
            if let Ok(watch) = directory.watch(&self.watches, Path::new(layout::INBOX), Interest::CreatedAndFinished) {
                self.watched.insert(watch, Watched::Inbox { worktree: worktree.clone() });
            }
            if swarm.policy.has_board && *worktree == checkout.root {
                for dir in board::DIRS.map(Path::new) {
                    if let Ok(watch) = directory.watch(&self.watches, dir, Interest::Finished) {
                        self.watched.insert(watch, Watched::BoardDir { worktree: worktree.clone() });
                    } else if let Ok(watch) = directory.watch(&self.watches, Path::new(""), Interest::Created) {
                        // The directory does not exist yet, so watch the store for its creation.
                        self.add_expected_name(watch, dir.as_os_str());
                    }
                }
            }
            // `inbox/moved/` needs no watch: mail gets there only from `inbox/new/`, which has one.
            for folder in Folder::ALL.into_iter().filter(|&folder| folder != Folder::Moved) {
                let interest = if folder == Folder::Outbox { Interest::CreatedAndFinished } else { Interest::Finished };
                match directory.watch(&self.watches, folder.path(), interest) {
                    Ok(watch) => {
                        if !before.contains_key(&watch) {
                            newly_watched.mail.entry(worktree.clone()).or_default();
                        }
                        self.watched.insert(watch, Watched::Folder { worktree: worktree.clone(), folder });
                    }
                    Err(error) if error.kind() == io::ErrorKind::StorageFull => return Err(error),
                    Err(_) if mailbox.is_mounted() => {}
                    Err(_) => self.watch_path_to(&mailbox.path().join(folder.path()), top)?,
                }
            }
        }
        for &unwanted in before.keys().filter(|watch| !self.watched.contains_key(watch)) {
            self.watches.remove(unwanted);
        }
        let mut added = self.watched.iter().filter(|(watch, _)| !before.contains_key(watch));
        newly_watched.setup = added.any(|(_, watched)| matches!(watched, Watched::Ancestor(_)));
        Ok(newly_watched)
    }

    /// Watches each directory from `top` down to `target`, for changes to the next name in that path.
    fn watch_path_to(&mut self, target: &Path, top: &Path) -> io::Result<()> {
        let mut dir = top.to_owned();
        for name in target.strip_prefix(top).unwrap_or(Path::new("")) {
            // In the `stop` file's directory, ignore close events: the log there is closed after every line.
            let interest = if name == "stop" { Interest::Created } else { Interest::CreatedAndFinished };
            let watch = match self.watches.add(&dir, interest) {
                Err(error) if error.kind() == io::ErrorKind::StorageFull => return Err(error),
                Err(_) => break,
                Ok(watch) => watch,
            };
            self.add_expected_name(watch, name);
            dir.push(name);
        }
        Ok(())
    }

    fn add_expected_name(&mut self, watch: WatchId, name: &OsStr) {
        let watched = self.watched.entry(watch).or_insert_with(|| Watched::Ancestor(HashSet::new()));
        if let Watched::Ancestor(names) = watched {
            names.insert(name.to_owned());
        }
    }

    /// Reads all pending inotify events into `changes`.
    pub fn read(&self, changes: &mut Changes) -> io::Result<()> {
        self.watches.read(|event| match event {
            WatchEvent::Overflow => changes.overflow = true,
            WatchEvent::Gone(watch) => changes.setup |= self.watched.contains_key(&watch),
            WatchEvent::Name { watch, name, is_finished } => match self.watched.get(&watch) {
                Some(Watched::Folder { worktree, folder }) => {
                    changes.mail.entry(worktree.clone()).or_default().insert(folder.join(name), is_finished);
                }
                Some(Watched::Inbox { worktree }) if layout::is_private(name) => {
                    changes.mail.entry(worktree.clone()).or_default();
                }
                Some(Watched::BoardDir { worktree }) => _ = changes.mail.entry(worktree.clone()).or_default(),
                Some(Watched::Inbox { .. }) => changes.setup = true,
                Some(Watched::RunLocks) => {
                    changes.setup |= Path::new(name).extension().is_some_and(|it| it == run_record::LOCK_EXTENSION);
                }
                Some(Watched::Ancestor(names)) => changes.setup |= names.contains(name),
                None => {}
            },
        })
    }
}
