//! The guardian: a small second process that removes the daemon's mounts if the daemon is killed.
//!
//! It replaces FUSE's own `auto_unmount`, which fails for ordinary users before fusermount3 3.15.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;

use crate::project::Checkout;
use crate::service::Instance;
use crate::service::client::instance;
use crate::sys::process::own_command;

pub const COMMAND: &str = "guard";

/// Starts the guardian process. It shares the daemon lock, so it can never unmount what a newer daemon has mounted.
pub(super) fn spawn(checkout: &Checkout, instance: &Instance) -> io::Result<Child> {
    let mut command = own_command();
    command.arg(COMMAND).arg(&checkout.root).arg(&checkout.git_dir).process_group(0);
    command.stdin(Stdio::piped()).stdout(instance.clone_lock_fd()?).stderr(Stdio::null()).spawn()
}

/// Runs the guardian: waits for standard input to close, which happens however the daemon ends, and then unmounts.
pub fn run(checkout: &Checkout) -> Result<()> {
    // Ignore termination signals: `pkill handoff-fs` signals both processes, and the guardian must outlive the daemon.
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
        signal_hook::flag::register(signal, Arc::new(AtomicBool::new(false)))?;
    }
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(instance::clear_mounts(checkout)?)
}
