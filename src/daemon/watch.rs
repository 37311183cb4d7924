//! Learning through inotify of changes that other programs make, so that nothing has to poll.
//!
//! Mounted stores are watched too, beneath their mounts: a shell that was in the directory before
//! it was covered still works there.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use crate::queue::Swarm;
use crate::store::{Directories, Folder};

enum Watched {
    Folder {
        worktree: PathBuf,
        folder: Folder,
    },
    /// A directory on the way to something that matters, and the names in it that lead there.
    Way(HashSet<OsString>),
}

#[derive(Default)]
pub(super) struct Changes {
    /// By worktree, paths in its store.
    pub mail: BTreeMap<PathBuf, BTreeSet<PathBuf>>,
    /// Roles, settings, worktrees or the `stop` file may have changed.
    pub setup: bool,
    /// Events were lost.
    pub overflow: bool,
}

pub(super) struct Watcher {
    inotify: OwnedFd,
    watches: HashMap<i32, Watched>,
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}

impl Watcher {
    pub fn new() -> io::Result<Self> {
        Ok(Self { inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?, watches: HashMap::new() })
    }

    /// Watches all that there is of `swarm` now. Returns the worktrees with a folder that was not watched before.
    pub fn cover(&mut self, swarm: &Swarm, directories: &Directories) -> io::Result<BTreeSet<PathBuf>> {
        let before = std::mem::take(&mut self.watches);
        let checkout = &swarm.project.checkout;
        let files = [
            checkout.roles_file(),
            checkout.settings_file(),
            checkout.tmux_socket_file(),
            checkout.board_dir(),
            checkout.stop_file(),
        ];
        files.iter().try_for_each(|file| self.watch_way_to(file, &checkout.root))?;

        let mut fresh = BTreeSet::new();
        for mailbox in swarm.mailboxes() {
            let worktree = &mailbox.worktree;
            let top = worktree
                .ancestors()
                .skip(usize::from(*worktree != checkout.root))
                .find(|dir| dir.is_dir())
                .unwrap_or(worktree);
            self.watch_way_to(&mailbox.path(), top)?;
            if !worktree.join(".git").exists() {
                self.watch_way_to(&worktree.join(".git"), top)?;
            }
            if mailbox.reach().is_err() {
                continue;
            }
            let directory = directories.of(worktree);
            for folder in Folder::ALL {
                let created = if folder == Folder::Outbox { WatchFlags::CREATE } else { WatchFlags::empty() };
                let gone = WatchFlags::DELETE | WatchFlags::DELETE_SELF | WatchFlags::MOVE_SELF;
                match directory.watch(
                    &self.inotify,
                    folder.path(),
                    WatchFlags::CLOSE_WRITE | WatchFlags::MOVE | gone | created,
                ) {
                    Ok(watch) => {
                        fresh.extend((!before.contains_key(&watch)).then(|| worktree.clone()));
                        self.watches.insert(watch, Watched::Folder { worktree: worktree.clone(), folder });
                    }
                    Err(error) if Errno::from_io_error(&error) == Some(Errno::NOSPC) => return Err(error),
                    Err(_) if mailbox.is_mounted() => {}
                    Err(_) => self.watch_way_to(&mailbox.path().join(folder.path()), top)?,
                }
            }
        }
        for &unwanted in before.keys().filter(|watch| !self.watches.contains_key(watch)) {
            let _gone_with_its_directory = inotify::remove_watch(&self.inotify, unwanted);
        }
        Ok(fresh)
    }

    /// Watches each directory from `top` down to `target` for the next name on the way.
    fn watch_way_to(&mut self, target: &Path, top: &Path) -> io::Result<()> {
        let events =
            WatchFlags::CREATE | WatchFlags::MOVE | WatchFlags::CLOSE_WRITE | WatchFlags::DELETE | WatchFlags::ONLYDIR;
        let mut dir = top.to_owned();
        for name in target.strip_prefix(top).unwrap_or(Path::new("")) {
            // The log is in the `stop` file's directory, and each of its lines ends with a close.
            let events = if name == "stop" { events - WatchFlags::CLOSE_WRITE } else { events };
            let watch = match inotify::add_watch(&self.inotify, &dir, events) {
                Err(Errno::NOSPC) => return Err(Errno::NOSPC.into()),
                Err(_) => break,
                Ok(watch) => watch,
            };
            if let Watched::Way(names) = self.watches.entry(watch).or_insert_with(|| Watched::Way(HashSet::new())) {
                names.insert(name.to_owned());
            }
            dir.push(name);
        }
        Ok(())
    }

    /// Adds all the events that have come to `changes`.
    pub fn read(&self, changes: &mut Changes) -> io::Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        loop {
            let event = match reader.next() {
                Err(Errno::AGAIN) => return Ok(()),
                event => event?,
            };
            changes.overflow |= event.events().contains(ReadFlags::QUEUE_OVERFLOW);
            match (self.watches.get(&event.wd()), event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()))) {
                (Some(Watched::Folder { worktree, folder }), Some(name)) => {
                    changes.mail.entry(worktree.clone()).or_default().insert(folder.join(name));
                }
                (Some(Watched::Way(names)), Some(name)) => changes.setup |= names.contains(name),
                (Some(_), None) => changes.setup = true,
                (None, _) => {}
            }
        }
    }
}
