//! The daemon's Unix socket on systems other than Linux. It lives in a directory that only its user can enter.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::process::{Pid, geteuid};

const SOCKET: &str = "socket";

/// Returns the socket's directory, in `/tmp`: a project's path may be too long for a socket, and `TMPDIR` varies.
fn dir_of(name: &str) -> PathBuf {
    Path::new("/tmp").join(name.replace('/', "-"))
}

pub struct Listener {
    socket: UnixListener,
    dir: PathBuf,
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Listener {
    pub fn new(name: &str) -> io::Result<Self> {
        let dir = dir_of(name);
        // Remove any directory that a killed daemon with the same pid left behind.
        let _ = fs::remove_dir_all(&dir);
        DirBuilder::new().mode(0o700).create(&dir)?;
        let socket = UnixListener::bind(dir.join(SOCKET))?;
        socket.set_nonblocking(true).map(|()| Self { socket, dir })
    }

    /// Accepts a client without blocking, and always reports it as trusted: only this user and root can connect.
    pub fn accept(&self) -> io::Result<(UnixStream, bool)> {
        let (stream, _) = self.socket.accept()?;
        // Make the stream blocking, since on macOS it inherits the listener's non-blocking flag.
        stream.set_nonblocking(false).map(|()| (stream, true))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.dir);
    }
}

pub fn connect(name: &str, _listener: Pid) -> io::Result<UnixStream> {
    let dir = dir_of(name);
    if dir.symlink_metadata()?.uid() != geteuid().as_raw() && !geteuid().is_root() {
        return Err(io::Error::other("another user has its socket"));
    }
    UnixStream::connect(dir.join(SOCKET))
}
