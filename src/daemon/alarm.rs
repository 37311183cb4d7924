//! Waking the daemon's main thread, which sleeps in `poll`, from another thread.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

/// Its descriptor is readable from `raise` until `reset`.
#[derive(Clone)]
pub(super) struct Alarm(Arc<(UnixStream, UnixStream)>);

impl Alarm {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        Ok(Self(Arc::new((reader, writer))))
    }

    pub fn raise(&self) {
        let _ = (&self.0.1).write(&[0]);
    }

    pub fn reset(&self) {
        while (&self.0.0).read(&mut [0; 256]).is_ok_and(|len| len > 0) {}
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}
