//! Watches directories with the `notify` crate. Close events are ignored everywhere, since macOS does not report them.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, channel};

use notify::event::{EventKind, ModifyKind};
use notify::{RecommendedWatcher, RecursiveMode, Watcher, WatcherKind};
use parking_lot::Mutex;
use rustix::io::ioctl_fionbio;

use crate::sys::files::FileId;
use crate::sys::watch::{Interest, WatchEvent, WatchId};

pub const WATCH_CURE: &str = "raise the limit on open files with `ulimit -n`";

pub struct Watches {
    /// The pipe that callers poll. It becomes readable when there are events, through a write to `wake_writer`.
    wake_reader: io::PipeReader,
    wake_writer: io::PipeWriter,
    state: Mutex<WatchState>,
}

struct WatchState {
    watcher: RecommendedWatcher,
    events: Receiver<notify::Result<notify::Event>>,
    /// The watched directories by canonical path, which is how events name them.
    dirs: HashMap<PathBuf, WatchedDir>,
    last_id: i32,
    has_been_read: bool,
    has_lost_events: bool,
}

struct WatchedDir {
    id: WatchId,
    identity: FileId,
    interest: Interest,
}

impl AsFd for Watches {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wake_reader.as_fd()
    }
}

impl Watches {
    pub fn new() -> io::Result<Self> {
        // Use a pipe, since a sandbox with no network may refuse every call on a socket.
        let (wake_reader, wake_writer) = io::pipe()?;
        ioctl_fionbio(&wake_reader, true)?;
        ioctl_fionbio(&wake_writer, true)?;
        let mut waker = wake_writer.try_clone()?;
        let (sender, events) = channel();
        let watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
            // Drop access and metadata events, or our own reads of the directory would wake us.
            let kind = event.as_ref().map(|event| event.kind);
            let is_access = matches!(kind, Ok(EventKind::Access(_) | EventKind::Modify(ModifyKind::Metadata(_))));
            if !is_access && sender.send(event).is_ok() {
                let _ = waker.write(&[0]);
            }
        });
        let watcher = watcher.map_err(as_io_error)?;
        let dirs = HashMap::new();
        let state = WatchState { watcher, events, dirs, last_id: 0, has_been_read: false, has_lost_events: false };
        Ok(Self { wake_reader, wake_writer, state: Mutex::new(state) })
    }

    /// Starts watching `dir`, or returns its existing watch id if it is watched already.
    pub fn add(&self, dir: &Path, interest: Interest) -> io::Result<WatchId> {
        let dir = dir.canonicalize()?;
        let state = &mut *self.state.lock();
        if !dir.is_dir() {
            return Err(io::ErrorKind::NotADirectory.into());
        }
        let identity = FileId::at(&dir)?;
        if let Some(known) = state.dirs.get_mut(&dir).filter(|known| known.identity == identity) {
            known.interest = interest;
            return Ok(known.id);
        }
        state.forget(&dir);
        state.watcher.watch(&dir, RecursiveMode::NonRecursive).map_err(as_io_error)?;
        state.last_id += 1;
        state.dirs.insert(dir, WatchedDir { id: WatchId(state.last_id), identity, interest });
        self.flag_lost_events(state);
        Ok(WatchId(state.last_id))
    }

    pub fn remove(&self, watch: WatchId) {
        let state = &mut *self.state.lock();
        if let Some(dir) = state.dirs.iter().find(|(_, known)| known.id == watch).map(|(dir, _)| dir.clone()) {
            state.forget(&dir);
            self.flag_lost_events(state);
        }
    }

    /// Reports lost events after a watch is added or removed, since FSEvents then restarts and misses some. Before the
    /// first read nothing is reported, because every caller adds its watches first and then scans.
    fn flag_lost_events(&self, state: &mut WatchState) {
        if state.has_been_read && RecommendedWatcher::kind() == WatcherKind::Fsevent {
            state.has_lost_events = true;
            let _ = (&self.wake_writer).write(&[0]);
        }
    }

    pub fn read(&self, mut visit: impl FnMut(WatchEvent)) -> io::Result<()> {
        let state = &mut *self.state.lock();
        while (&self.wake_reader).read(&mut [0; 1024]).is_ok_and(|len| len > 0) {}
        state.has_been_read = true;
        while let Ok(event) = state.events.try_recv() {
            let Some(event) = event.ok().filter(|event| !event.need_rescan()) else {
                state.has_lost_events = true;
                continue;
            };
            let is_rename = matches!(event.kind, EventKind::Modify(ModifyKind::Name(_)));
            for path in &event.paths {
                let is_wanted =
                    |dir: &&WatchedDir| dir.interest != Interest::Created || is_rename || !event.kind.is_modify();
                let dir = path.parent().and_then(|dir| state.dirs.get(dir)).filter(is_wanted);
                if let Some((dir, name)) = dir.zip(path.file_name()) {
                    visit(WatchEvent::Name { watch: dir.id, name, is_finished: is_rename });
                }
                if (is_rename || event.kind.is_remove())
                    && let Some(gone) = state.forget(path)
                {
                    self.flag_lost_events(state);
                    visit(WatchEvent::Gone(gone));
                }
            }
        }
        if std::mem::take(&mut state.has_lost_events) {
            visit(WatchEvent::Overflow);
        }
        Ok(())
    }
}

impl WatchState {
    fn forget(&mut self, dir: &Path) -> Option<WatchId> {
        let known = self.dirs.remove(dir)?;
        let _ = self.watcher.unwatch(dir);
        Some(known.id)
    }
}

fn as_io_error(error: notify::Error) -> io::Error {
    match error.kind {
        notify::ErrorKind::Io(cause) => cause,
        notify::ErrorKind::PathNotFound => io::ErrorKind::NotFound.into(),
        notify::ErrorKind::MaxFilesWatch => io::ErrorKind::StorageFull.into(),
        _ => io::Error::other(error),
    }
}
