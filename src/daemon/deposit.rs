//! What the daemon and the holder tell each other.
//!
//! A holder outlasts upgrades of the daemon, so the messages and the two commands must keep their form.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::Arc;

use rustix::process::{Pid, RawPid, getpid};
use serde::{Deserialize, Serialize};

use crate::project::Checkout;
use crate::service::Instance;
use crate::sys::channel::Channel;
use crate::sys::process::{command_of, own_command};

/// The hidden commands that start each of the two. They take the main checkout and git's directory.
pub const DAEMON_COMMAND: &str = "daemon";
pub const HOLDER_COMMAND: &str = "hold";

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// Comes with the daemon lock. Whichever process starts the other sends this, with its pid, and then `Deposit`.
    Lock(RawPid),
    /// Comes with the deposit's files, and replaces the last deposit.
    Deposit { note: String, alert_command: Option<Vec<String>> },
    /// The daemon is serving. The text is for whoever has started the holder.
    Ready(String),
    /// The daemon is ending with this error.
    Failed(String),
    /// The daemon is ending on purpose, and no other is wanted.
    Stopping,
    /// The daemon is ending, and the next is to run this program.
    Replace(OsString),
}

/// What the holder keeps for the next daemon. It looks into neither the note nor the files.
#[derive(Clone, Default)]
pub(super) struct Deposit {
    pub note: String,
    pub files: Vec<Arc<OwnedFd>>,
    /// `alert.command`, for when no daemon can start.
    pub alert_command: Option<Vec<String>>,
}

impl Deposit {
    pub fn new(note: String, alert_command: Option<Vec<String>>, files: Vec<OwnedFd>) -> Self {
        Self { note, alert_command, files: files.into_iter().map(Arc::new).collect() }
    }

    pub fn send(&self, channel: &Channel) -> io::Result<()> {
        let message = Message::Deposit { note: self.note.clone(), alert_command: self.alert_command.clone() };
        channel.send(&message, self.files.iter().map(AsFd::as_fd))
    }

    /// Starts the other process with the hidden command `name`, and passes it the lock and this deposit.
    /// `program` is this very program unless it is given and still there.
    pub fn start_partner(
        &self,
        program: Option<&Path>,
        name: &str,
        checkout: &Checkout,
        instance: &Instance,
    ) -> io::Result<(Channel, Child)> {
        let mut command = program.filter(|program| program.exists()).map_or_else(own_command, command_of);
        command.arg(name).args([&checkout.root, &checkout.git_dir]).stdout(Stdio::null()).stderr(Stdio::null());
        let (channel, child) = Channel::to_child(command)?;
        // If the process has died already, the caller's first `receive` finds that out.
        let _ = channel
            .send(&Message::Lock(getpid().as_raw_pid()), [instance.lock_fd()])
            .and_then(|()| self.send(&channel));
        Ok((channel, child))
    }

    /// Receives what `start_partner` has sent to this process.
    pub fn receive_from_parent(checkout: &Checkout) -> io::Result<(Channel, Instance, Self, Pid)> {
        let channel = Channel::to_parent()?;
        let unexpected = || io::Error::from(io::ErrorKind::InvalidData);
        let (Message::Lock(parent), mut lock) = channel.receive()? else { return Err(unexpected()) };
        let instance = Instance::shared(checkout, lock.pop().ok_or_else(unexpected)?)?;
        let (Message::Deposit { note, alert_command }, files) = channel.receive()? else { return Err(unexpected()) };
        Ok((channel, instance, Self::new(note, alert_command, files), Pid::from_raw(parent).ok_or_else(unexpected)?))
    }
}
