//! Takes over the FUSE connection of a daemon that has died, so that its mount lives on.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

use fuser::{Config, Filesystem, InitFlags, Session, SessionACL};

use super::KernelOffer;
use super::mount::DEVICE;

/// Returns the descriptor to serve on, and deals with the calls that the dead daemon had read and not answered.
///
/// Since Linux 6.9, the kernel can send them again. Before that, they fail with ECONNABORTED once `connection` is
/// closed everywhere, and a clone of it keeps the mount alive.
pub(super) fn take_over(connection: &OwnedFd) -> io::Result<OwnedFd> {
    const NOTIFY_RESEND: u32 = 7;
    const IOC_CLONE: u32 = rustix::ioctl::opcode::read::<u32>(229, 0) as _;
    // A notification is a reply's header alone: its length, a code in place of the error, and the request id 0.
    let mut same = File::from(connection.try_clone()?);
    if same.write_all(&words(&[16, NOTIFY_RESEND, 0, 0])).is_ok() {
        return Ok(same.into());
    }
    let clone = File::options().read(true).write(true).open(DEVICE)?;
    // SAFETY: this ioctl reads one integer, the number of an open descriptor, through the pointer.
    match unsafe { libc::ioctl(clone.as_raw_fd(), IOC_CLONE as _, &connection.as_raw_fd()) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(clone.into()),
    }
}

/// Makes a session for a connection on which the kernel's INIT has been answered already.
///
/// fuser insists on an INIT of its own. It gets one over a socket, whose descriptor is then replaced.
pub(super) fn session<F: Filesystem>(
    filesystem: F,
    connection: &OwnedFd,
    offer: KernelOffer,
) -> io::Result<Session<F>> {
    const OPCODE_INIT: u32 = 26;
    const MAX_READAHEAD: u32 = 128 << 10;
    let KernelOffer { major, minor, flags } = offer;
    let flags = flags | InitFlags::FUSE_INIT_EXT.bits();
    // `fuse_in_header` has 10 words, and `fuse_init_in` 16. Only the length and the opcode matter in the header.
    let mut request = [0; 26];
    request[..2].copy_from_slice(&[26 * 4, OPCODE_INIT]);
    request[10..15].copy_from_slice(&[major, minor, MAX_READAHEAD, flags as u32, (flags >> 32) as u32]);
    let (kernel, ours) = UnixDatagram::pair()?;
    kernel.send(&words(&request))?;
    let session = Session::from_fd(filesystem, ours.into(), SessionACL::Owner, Config::default())?;
    // SAFETY: both descriptors are open, and the session, which owns the second, is not using it meanwhile.
    match unsafe { libc::dup3(connection.as_raw_fd(), session.as_fd().as_raw_fd(), libc::O_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(session),
    }
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}
