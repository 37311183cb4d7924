//! Helpers that wait, with a timeout, for a descriptor to become ready or for a blocking call to return.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::sync_channel;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

/// Waits until `fd` is readable, and returns false on timeout. A pidfd becomes readable when its process exits.
pub fn is_readable_within(fd: impl AsFd, limit: Option<Duration>) -> io::Result<bool> {
    poll_within(&mut [PollFd::new(&fd, PollFlags::IN)], limit)
}

/// Calls `poll`, retrying after signals. Returns false on timeout.
pub fn poll_within(fds: &mut [PollFd], limit: Option<Duration>) -> io::Result<bool> {
    let start = Instant::now();
    loop {
        let left = limit.and_then(|limit| Timespec::try_from(limit.saturating_sub(start.elapsed())).ok());
        match poll(fds, left.as_ref()) {
            Err(Errno::INTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}

/// Whether `output` is a pipe, a socket or a terminal whose other end has gone.
pub fn has_no_reader(output: impl AsFd) -> bool {
    // Poll for `OUT`, although only a hang-up matters: macOS reports none unless some event is requested.
    let mut fds = [PollFd::new(&output, PollFlags::OUT)];
    poll_within(&mut fds, Some(Duration::ZERO)).is_ok() && fds[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
}

/// Runs `call`, which may enter a mount whose daemon is suspended, and gives up on it after `limit`.
///
/// No signal interrupts such a call, so it is abandoned on its thread. `call` must therefore change nothing.
pub fn with_timeout<T: Send + 'static>(
    limit: Duration,
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (done, result) = sync_channel(1);
    thread::Builder::new().name("call".to_owned()).spawn(move || done.send(call()).is_ok())?;
    let timed_out = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {} s", limit.as_secs()));
    result.recv_timeout(limit).map_err(timed_out)?
}

/// Wakes another thread from `poll`: `reader` is readable from `raise` until `reset`.
pub struct Alarm {
    pub reader: UnixStream,
    writer: UnixStream,
}

impl Alarm {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        Ok(Self { reader, writer })
    }

    pub fn raise(&self) {
        let _ = (&self.writer).write(&[0]);
    }

    pub fn raise_on_signal(&self, signal: libc::c_int) -> io::Result<()> {
        signal_hook::low_level::pipe::register(signal, self.writer.try_clone()?).map(drop)
    }

    /// Returns an alarm that any of `signals` raises.
    pub fn for_signals(signals: impl IntoIterator<Item = libc::c_int>) -> io::Result<Self> {
        let alarm = Self::new()?;
        signals.into_iter().try_for_each(|signal| alarm.raise_on_signal(signal)).map(|()| alarm)
    }

    pub fn reset(&self) {
        while (&self.reader).read(&mut [0; 256]).is_ok_and(|len| len > 0) {}
    }
}
