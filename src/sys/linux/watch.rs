//! Watches directories for changes on Linux, using inotify.

use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use crate::sys::watch::{Interest, WatchEvent, WatchId};

pub const WATCH_CURE: &str = "raise fs.inotify.max_user_instances and max_user_watches with sysctl";

/// A set of directory watches, whose descriptor is readable when there are events.
pub struct Watches(OwnedFd);

impl AsFd for Watches {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Watches {
    pub fn new() -> io::Result<Self> {
        Ok(Self(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?))
    }

    /// Starts watching `dir`, or returns its existing watch id. Fails with `StorageFull` at the user's inotify limit.
    pub fn add(&self, dir: &Path, interest: Interest) -> io::Result<WatchId> {
        let always = WatchFlags::MOVE | WatchFlags::DELETE | WatchFlags::DELETE_SELF | WatchFlags::MOVE_SELF;
        let chosen = match interest {
            Interest::Finished => WatchFlags::CLOSE_WRITE,
            Interest::Created => WatchFlags::CREATE,
            Interest::CreatedAndFinished => WatchFlags::CREATE | WatchFlags::CLOSE_WRITE,
        };
        Ok(WatchId(inotify::add_watch(&self.0, dir, always | chosen | WatchFlags::ONLYDIR)?))
    }

    pub fn remove(&self, watch: WatchId) {
        // Ignore an error: the kernel has already removed the watch if its directory was deleted.
        let _ = inotify::remove_watch(&self.0, watch.0);
    }

    /// Visits all pending events, without blocking.
    pub fn read(&self, mut visit: impl FnMut(WatchEvent)) -> io::Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(&self.0, &mut buffer);
        loop {
            let event = match reader.next() {
                Err(Errno::AGAIN) => return Ok(()),
                event => event?,
            };
            let watch = WatchId(event.wd());
            let flags = event.events();
            visit(match event.file_name() {
                _ if flags.contains(ReadFlags::QUEUE_OVERFLOW) => WatchEvent::Overflow,
                Some(name) => WatchEvent::Name {
                    watch,
                    name: OsStr::from_bytes(name.to_bytes()),
                    is_finished: flags.intersects(ReadFlags::CLOSE_WRITE | ReadFlags::MOVED_TO),
                },
                None => WatchEvent::Gone(watch),
            });
        }
    }
}
