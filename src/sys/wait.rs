//! Waiting, with a limit.

use std::os::fd::AsFd;
use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

/// Waits for `fd` to have something to read. A pidfd does when its process has ended.
pub fn is_readable_within(fd: impl AsFd, limit: Option<Duration>) -> io::Result<bool> {
    poll_within(&mut [PollFd::new(&fd, PollFlags::IN)], limit)
}

/// `poll`, carrying on through signals. False means that the time ran out.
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
    // macOS reports nothing unless something is asked for.
    let mut fds = [PollFd::new(&output, PollFlags::OUT)];
    poll_within(&mut fds, Some(Duration::ZERO)).is_ok() && fds[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
}

/// Runs `call`, which may enter a mount whose daemon is suspended, and gives up on it after `limit`.
///
/// No signal ends such a call, so it is left behind on a thread. It must be one that changes nothing.
pub fn with_timeout<T: Send + 'static>(
    limit: Duration,
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (done, result) = sync_channel(1);
    thread::Builder::new().name("call".to_owned()).spawn(move || done.send(call()).is_ok())?;
    result
        .recv_timeout(limit)
        .map_err(|_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {} s", limit.as_secs())))?
}
