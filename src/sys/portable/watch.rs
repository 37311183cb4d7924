//! Watches, through `notify`, which uses FSEvents on macOS. That reports no closes, so Linux's are ignored too.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, channel};

use notify::event::{EventKind, ModifyKind};
use notify::{RecommendedWatcher, RecursiveMode, Watcher, WatcherKind};
use parking_lot::Mutex;

use crate::sys::files::Identity;
use crate::sys::watch::{Event, Interest, WatchId};

pub const WATCH_CURE: &str = "raise the limit on open files with `ulimit -n`";

/// It is readable when there are events.
pub struct Watches {
    /// The first end is readable once a byte has been written to the second.
    signal: (UnixStream, UnixStream),
    state: Mutex<State>,
}

struct State {
    watcher: RecommendedWatcher,
    events: Receiver<notify::Result<notify::Event>>,
    /// By path, without links, which is how events name them.
    dirs: HashMap<PathBuf, Watched>,
    last_id: i32,
    has_been_read: bool,
    has_lost_events: bool,
}

struct Watched {
    id: WatchId,
    identity: Identity,
    interest: Interest,
}

impl AsFd for Watches {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.0.as_fd()
    }
}

impl Watches {
    pub fn new() -> io::Result<Self> {
        let (signal, (to_pass_on, events)) = (UnixStream::pair()?, channel());
        [&signal.0, &signal.1].into_iter().try_for_each(|end| end.set_nonblocking(true))?;
        let mut to_raise = signal.1.try_clone()?;
        let watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
            // Our own reading must not wake us.
            let is_news = !matches!(
                event,
                Ok(notify::Event { kind: EventKind::Access(_) | EventKind::Modify(ModifyKind::Metadata(_)), .. })
            );
            if is_news && to_pass_on.send(event).is_ok() {
                let _already_raised = to_raise.write(&[0]);
            }
        });
        let watcher = watcher.map_err(as_io_error)?;
        let state =
            State { watcher, events, dirs: HashMap::new(), last_id: 0, has_been_read: false, has_lost_events: false };
        Ok(Self { signal, state: Mutex::new(state) })
    }

    /// Watching a directory again gives the same id.
    pub fn add(&self, dir: &Path, interest: Interest) -> io::Result<WatchId> {
        let (dir, state) = (dir.canonicalize()?, &mut *self.state.lock());
        if !dir.is_dir() {
            return Err(io::ErrorKind::NotADirectory.into());
        }
        let identity = Identity::at(&dir)?;
        if let Some(known) = state.dirs.get_mut(&dir).filter(|known| known.identity == identity) {
            known.interest = interest;
            return Ok(known.id);
        }
        state.forget(&dir);
        state.watcher.watch(&dir, RecursiveMode::NonRecursive).map_err(as_io_error)?;
        state.last_id += 1;
        state.dirs.insert(dir, Watched { id: WatchId(state.last_id), identity, interest });
        self.note_restart(state);
        Ok(WatchId(state.last_id))
    }

    pub fn remove(&self, watch: WatchId) {
        let state = &mut *self.state.lock();
        if let Some(dir) = state.dirs.iter().find(|(_, known)| known.id == watch).map(|(dir, _)| dir.clone()) {
            state.forget(&dir);
            self.note_restart(state);
        }
    }

    /// FSEvents starts afresh for each change to its list, and misses what happens meanwhile. That does not matter
    /// before the first read, since everyone watches first and then looks.
    fn note_restart(&self, state: &mut State) {
        if state.has_been_read && RecommendedWatcher::kind() == WatcherKind::Fsevent {
            state.has_lost_events = true;
            let _already_raised = (&self.signal.1).write(&[0]);
        }
    }

    /// Visits all the events that have come, without waiting.
    pub fn read(&self, mut visit: impl FnMut(Event)) -> io::Result<()> {
        let state = &mut *self.state.lock();
        while (&self.signal.0).read(&mut [0; 1024]).is_ok_and(|len| len > 0) {}
        state.has_been_read = true;
        while let Ok(event) = state.events.try_recv() {
            let Some(event) = event.ok().filter(|event| !event.need_rescan()) else {
                state.has_lost_events = true;
                continue;
            };
            let is_rename = matches!(event.kind, EventKind::Modify(ModifyKind::Name(_)));
            for path in &event.paths {
                let is_wanted = |dir: &&Watched| dir.interest != Interest::Made || is_rename || !event.kind.is_modify();
                if let Some((dir, name)) =
                    path.parent().and_then(|dir| state.dirs.get(dir)).filter(is_wanted).zip(path.file_name())
                {
                    visit(Event::Name { watch: dir.id, name, is_finished: is_rename });
                }
                if let Some(gone) = (is_rename || event.kind.is_remove()).then(|| state.forget(path)).flatten() {
                    self.note_restart(state);
                    visit(Event::Gone(gone));
                }
            }
        }
        if std::mem::take(&mut state.has_lost_events) {
            visit(Event::Overflow);
        }
        Ok(())
    }
}

impl State {
    fn forget(&mut self, dir: &Path) -> Option<WatchId> {
        let known = self.dirs.remove(dir)?;
        let _gone_with_its_directory = self.watcher.unwatch(dir);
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
