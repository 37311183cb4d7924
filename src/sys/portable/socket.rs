//! The daemon's Unix socket on systems other than Linux. It lives in a directory that only its user can enter.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use rustix::process::{Pid, geteuid};
use tempfile::{Builder, TempDir};

const SOCKET: &str = "socket";
/// Where sockets are kept. A project's path may be too long for a socket, and `TMPDIR` differs between callers.
const PARENT: &str = "/tmp";

fn dir_name(socket_name: &str) -> String {
    socket_name.replace('/', "-")
}

/// Listens on the socket `name`. Dropping the returned directory removes the socket.
pub fn listen(name: &str) -> io::Result<(UnixListener, Option<TempDir>)> {
    // A killed daemon may have had the same pid.
    remove(name);
    let private = Permissions::from_mode(0o700);
    let dir = Builder::new().prefix(&dir_name(name)).rand_bytes(0).permissions(private).tempdir_in(PARENT)?;
    Ok((UnixListener::bind(dir.path().join(SOCKET))?, Some(dir)))
}

/// Removes what a killed process has left of the socket `name`.
pub fn remove(name: &str) {
    let _ = fs::remove_dir_all(Path::new(PARENT).join(dir_name(name)));
}

/// Every client is trusted, since only this user and root can enter the socket's directory.
pub fn is_trusted(_client: &UnixStream) -> io::Result<bool> {
    Ok(true)
}

pub fn client_pid(_client: &UnixStream) -> io::Result<Option<Pid>> {
    Ok(None)
}

pub fn connect(name: &str, _listener: Pid) -> io::Result<UnixStream> {
    let dir = Path::new(PARENT).join(dir_name(name));
    if dir.symlink_metadata()?.uid() != geteuid().as_raw() && !geteuid().is_root() {
        return Err(io::Error::other("another user has its socket"));
    }
    UnixStream::connect(dir.join(SOCKET))
}
