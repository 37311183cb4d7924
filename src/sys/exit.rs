//! Waiting for a process to exit, and making it do so.

use std::io;
use std::os::fd::OwnedFd;
use std::process::Child;
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use super::platform::process::{open_pidfd, start_time};
use super::wait::is_readable_within;

/// One process, which is never taken for a later one with the same pid.
pub struct Process {
    pid: Pid,
    identity: Identity,
}

enum Identity {
    Pidfd(OwnedFd),
    /// Where there are no pidfds, as on macOS, the exit is found by polling.
    StartTime(u64),
}

impl Process {
    /// Returns `None` if the process has exited.
    pub fn open(pid: Pid) -> Option<Self> {
        let identity = open_pidfd(pid).map(Identity::Pidfd).or_else(|| start_time(pid).map(Identity::StartTime))?;
        Some(Self { pid, identity })
    }

    pub fn await_exit(&self) -> io::Result<()> {
        self.exits_within(None).map(drop)
    }

    /// Sends SIGTERM, and SIGKILL if the process is still running after `grace`.
    pub fn stop(&self, grace: Duration) -> io::Result<()> {
        for signals in [&[Signal::TERM, Signal::CONT][..], &[Signal::KILL]] {
            for &signal in signals {
                if self.exits_within(Some(Duration::ZERO))? {
                    return Ok(());
                }
                match self.signal(signal) {
                    Err(Errno::SRCH) => return Ok(()),
                    sent => sent?,
                }
            }
            if self.exits_within(Some(grace))? {
                return Ok(());
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }

    /// A pidfd cannot reach a later process that has been given the same pid.
    fn signal(&self, signal: Signal) -> rustix::io::Result<()> {
        #[cfg(target_os = "linux")]
        if let Identity::Pidfd(fd) = &self.identity {
            return rustix::process::pidfd_send_signal(fd, signal);
        }
        kill_process(self.pid, signal)
    }

    fn exits_within(&self, limit: Option<Duration>) -> io::Result<bool> {
        let started_at = match &self.identity {
            Identity::Pidfd(fd) => return is_readable_within(fd, limit),
            Identity::StartTime(time) => Some(*time),
        };
        let asked = Instant::now();
        while start_time(self.pid) == started_at {
            if limit.is_some_and(|limit| asked.elapsed() >= limit) {
                return Ok(false);
            }
            thread::sleep(Duration::from_millis(if limit.is_some() { 5 } else { 500 }));
        }
        Ok(true)
    }
}

/// Returns a descriptor that becomes readable when `child` exits. The child is not reaped.
pub fn exit_fd(child: &Child) -> io::Result<OwnedFd> {
    let pid = Pid::from_child(child);
    if let Some(pidfd) = open_pidfd(pid) {
        return Ok(pidfd);
    }
    let (exit, mut writer) = io::pipe()?;
    thread::Builder::new().name("exit".to_owned()).spawn(move || {
        let wait = || retry_on_intr(|| waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
        // Keep waiting while the child is only stopped, which macOS also reports. An error means that it was reaped.
        while wait().is_ok_and(|status| status.is_some_and(|status| status.stopped())) {
            thread::sleep(Duration::from_millis(50));
        }
        let _ = io::Write::write_all(&mut writer, &[0]);
    })?;
    Ok(exit.into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_process_is_stopped_and_the_next_owner_of_its_pid_is_not() {
        let sleep = || Command::new("sleep").arg("60").spawn().unwrap();
        let mut child = sleep();
        let mut bystander = sleep();
        let mut process = Process::open(Pid::from_child(&child)).unwrap();
        // Pretend that the pid has been reused. Without a pidfd, a signal has only the pid to go by.
        if matches!(process.identity, Identity::Pidfd(_)) {
            process.pid = Pid::from_child(&bystander);
        }
        let stopped = process.stop(Duration::from_secs(10));
        child.kill().unwrap();
        bystander.kill().unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
        assert_eq!(bystander.wait().unwrap().signal(), Some(libc::SIGKILL));
        stopped.unwrap();
    }
}
