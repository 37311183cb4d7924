//! The daemon's socket on Linux. It is an abstract Unix socket, so it has no file that could be deleted or go stale.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::net::sockopt::socket_peercred;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, socket_with};
use rustix::process::{Pid, geteuid};

/// A non-blocking listener, whose descriptor is readable when a client is waiting.
pub struct Listener(UnixListener);

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Listener {
    pub fn new(name: &str) -> io::Result<Self> {
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
        listener.set_nonblocking(true).map(|()| Self(listener))
    }

    /// Accepts a client without blocking. Returns its stream, and whether it runs as the same user or as root.
    pub fn accept(&self) -> io::Result<(UnixStream, bool)> {
        let (stream, _) = self.0.accept()?;
        let caller = socket_peercred(&stream)?.uid;
        Ok((stream, caller == geteuid() || caller.is_root()))
    }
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
