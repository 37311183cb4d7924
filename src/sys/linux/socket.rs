//! The daemon's socket on Linux. It is an abstract Unix socket, so it has no file that could be deleted or go stale.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::net::sockopt::socket_peercred;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, socket_with};
use rustix::process::{Pid, geteuid};
use tempfile::TempDir;

/// Listens on the socket `name`. An abstract socket needs no directory.
pub fn listen(name: &str) -> io::Result<(UnixListener, Option<TempDir>)> {
    Ok((UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?, None))
}

/// Does nothing: an abstract socket ends with its process.
pub fn remove(_name: &str) {}

/// Whether the client runs as this user or as root.
pub fn is_trusted(client: &UnixStream) -> io::Result<bool> {
    let user = socket_peercred(client)?.uid;
    Ok(user == geteuid() || user.is_root())
}

/// Returns the process that has connected, or `None` if the system does not say.
pub fn client_pid(client: &UnixStream) -> io::Result<Option<Pid>> {
    Ok(Some(socket_peercred(client)?.pid))
}

/// Connects to the socket `name`, and checks that the process `listener` owns it. A full backlog gives `WouldBlock`.
pub fn connect(name: &str, listener: Pid) -> io::Result<UnixStream> {
    let socket =
        socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    let stream = UnixStream::from(socket);
    stream.set_nonblocking(false)?;
    if socket_peercred(&stream)?.pid != listener {
        return Err(io::Error::other("another process has its socket"));
    }
    Ok(stream)
}
