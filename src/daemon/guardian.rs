//! A small second process that uncovers the plain directories if the daemon is killed.
//!
//! FUSE's own `auto_unmount` fails for ordinary users before fusermount3 3.15.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};

use super::instance::Instance;
use super::launch::myself;
use crate::fuse;
use crate::project::Checkout;
use crate::store::mounts::{self, Mounted};

pub const COMMAND: &str = "guard";

/// It holds the instance lock too, so it can never unmount what a newer daemon has mounted.
pub(super) fn spawn(checkout: &Checkout, instance: &Instance) -> io::Result<Child> {
    let mut command = myself();
    command.arg(COMMAND).arg(&checkout.root).arg(&checkout.git_dir).process_group(0);
    command.stdin(Stdio::piped()).stdout(instance.share()?).stderr(Stdio::null()).spawn()
}

/// The guardian's life: the daemon's end, however it comes, closes our standard input.
pub fn run(checkout: &Checkout) -> Result<()> {
    // `pkill handoff-fs` reaches us both, and we must outlive the daemon.
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
        signal_hook::flag::register(signal, Arc::new(AtomicBool::new(false)))?;
    }
    io::copy(&mut io::stdin(), &mut io::sink())?;
    clear_mounts(checkout).map(drop)
}

/// The mounts of a project, including dead ones from before it was moved.
pub fn mounts_of(checkout: &Checkout) -> io::Result<Vec<Mounted>> {
    let is_ours = |mounted: &Mounted| {
        mounted.project == checkout.root || mounted.point.starts_with(&checkout.root) && fuse::is_dead(&mounted.point)
    };
    Ok(mounts::list()?.into_iter().filter(is_ours).collect())
}

/// Unmounts all that a dead daemon left, and says how many. The caller holds the instance lock.
pub fn clear_mounts(checkout: &Checkout) -> Result<usize> {
    let stale = mounts_of(checkout)?;
    let detach = |Mounted { point, .. }: &Mounted| {
        fuse::detach(point).with_context(|| format!("cannot unmount {}", point.display()))
    };
    // Try them all before giving up on any.
    stale.iter().rev().map(detach).collect::<Vec<_>>().into_iter().collect::<Result<()>>()?;
    Ok(stale.len())
}
