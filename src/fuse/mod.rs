//! The kernel's side: mounting, unmounting, and translating its calls for the view. No rules live here.

mod access;
mod adapter;

use std::io;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use fuser::{Config, MountOption, Session};
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};

pub use access::{check_access, explain_refusal};

use self::adapter::Adapter;
use crate::project::child::output_within;
use crate::store::mounts::{self, Mounted};
use crate::view::View;

/// A view, mounted. Only the mounting user gets in.
pub struct Mount {
    view: Arc<Mutex<View>>,
    device: u64,
    has_ended: Arc<AtomicBool>,
}

impl Mount {
    /// `on_end` is called when the kernel lets go of the mount, whoever unmounted it.
    pub fn new(
        view: Arc<Mutex<View>>,
        point: &Path,
        project: &Path,
        on_end: impl FnOnce() + Send + 'static,
    ) -> io::Result<Self> {
        let mut config = Config::default();
        config.mount_options = vec![
            MountOption::FSName(project.to_string_lossy().into_owned()),
            // Not `MountOption::Subtype`, which fuser leaves out when root mounts.
            MountOption::CUSTOM(format!("subtype={}", mounts::SUBTYPE)),
            MountOption::NoDev,
            MountOption::NoSuid,
        ];
        let adapter = Adapter::new(view.clone());
        let notifier = adapter.notifier_slot();
        let session = Session::new(adapter, point, &config)?;
        notifier.get_or_init(|| session.notifier());
        let device = mounts::list()?.into_iter().rfind(|mounted| mounted.point == point).ok_or(Errno::NOENT)?.device;

        let has_ended = Arc::new(AtomicBool::new(false));
        let ended = has_ended.clone();
        thread::Builder::new().name("mount".to_owned()).spawn(move || {
            if let Err(error) = session.run() {
                log::error!("a mount failed: {error}");
            }
            ended.store(true, Relaxed);
            on_end();
        })?;
        Ok(Self { view, device, has_ended })
    }

    /// Whether it is still served, and still at `point`.
    pub fn is_live_at(&self, point: &Path, table: &[Mounted]) -> bool {
        !self.has_ended.load(Relaxed)
            && table.iter().any(|mounted| mounted.device == self.device && mounted.point == point)
    }

    /// Lets the current call finish, then unmounts, even if the mount is busy.
    pub fn unmount(self) -> io::Result<()> {
        let mut view = self.view.lock();
        view.close();
        drop(view);
        let table = mounts::list()?;
        // An ended mount's number may have gone to a newer one.
        let is_ours = |mounted: &&Mounted| {
            mounted.device == self.device && (!self.has_ended.load(Relaxed) || is_dead(&mounted.point))
        };
        table.iter().find(is_ours).map_or(Ok(()), |mounted| detach(&mounted.point))
    }
}

/// Whether the daemon behind a mount is gone. Never ask this of a mount that this thread serves.
pub fn is_dead(point: &Path) -> bool {
    matches!(rustix::fs::statfs(point), Err(Errno::NOTCONN | Errno::CONNABORTED))
}

/// Unmounts at once. Processes that are still inside keep the old mount, not the directory beneath.
pub fn detach(point: &Path) -> io::Result<()> {
    match unmount(point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
        Err(Errno::PERM) => {
            let mut helper = Command::new(access::HELPER);
            output_within(helper.args(["-u", "-z", "--"]).arg(point), Duration::from_secs(5))
                .map(drop)
                .map_err(io::Error::other)
        }
        result => Ok(result?),
    }
}
