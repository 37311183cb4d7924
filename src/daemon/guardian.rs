//! A small second process that uncovers the plain directories if the daemon is killed.
//!
//! FUSE's own `auto_unmount` fails for ordinary users before fusermount3 3.15.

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

/// The guardian shares the daemon lock, so it can never unmount what a newer daemon has mounted.
pub(super) fn spawn(checkout: &Checkout, instance: &Instance) -> io::Result<Child> {
    let mut command = own_command();
    command.arg(COMMAND).arg(&checkout.root).arg(&checkout.git_dir).process_group(0);
    command.stdin(Stdio::piped()).stdout(instance.share()?).stderr(Stdio::null()).spawn()
}

/// The guardian's main function. However the daemon ends, that closes the guardian's standard input.
pub fn run(checkout: &Checkout) -> Result<()> {
    // `pkill handoff-fs` signals both processes, and the guardian must outlive the daemon.
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
        signal_hook::flag::register(signal, Arc::new(AtomicBool::new(false)))?;
    }
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(instance::clear_mounts(checkout)?)
}
