//! One mount, from its start to its end.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, thread};

use fuser::{Config, MountOption, Session};

use super::access::{check_access, explain_refusal};
use super::adapter::Adapter;
use super::obstacle::Obstacle;
use crate::agents::wake::WakeErrors;
use crate::mount::view::{Backing, Dispatcher};
use crate::queue::{Mailbox, Queue};
use crate::store::Directory;
use crate::sys::mounts::{self, Mounted};

/// A view, mounted. Only the mounting user gets in.
pub struct Mount {
    dispatcher: Dispatcher,
    device: u64,
    has_ended: Arc<AtomicBool>,
}

impl Mount {
    /// `on_end` is called when the kernel lets go of the mount, whoever unmounted it.
    pub fn new(
        queue: Arc<Queue>,
        mailbox: Arc<Mailbox>,
        directory: Arc<Directory>,
        wake_errors: Arc<WakeErrors>,
        on_end: impl FnOnce() + Send + 'static,
    ) -> Result<Self, Obstacle> {
        check_access()?;
        Self::start(Backing { queue, mailbox, directory, wake_errors }, on_end).map_err(|error| explain_refusal(&error))
    }

    fn start(backing: Backing, on_end: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let (point, swarm) = (backing.mailbox.path(), backing.queue.swarm());
        let mut config = Config::default();
        config.mount_options = vec![
            MountOption::FSName(swarm.project.checkout.root.to_string_lossy().into_owned()),
            // Not `MountOption::Subtype`, which fuser leaves out when root mounts.
            MountOption::CUSTOM(format!("subtype={}", mounts::SUBTYPE)),
            MountOption::NoDev,
            MountOption::NoSuid,
        ];
        let dispatcher = Dispatcher::new(backing);
        let adapter = Adapter::new(dispatcher.clone());
        let notifier = adapter.notifier_slot();
        let session = Session::new(adapter, &point, &config)?;
        notifier.get_or_init(|| session.notifier());
        let ours = mounts::list()?.into_iter().rfind(|mounted| mounted.point == point);
        let device = ours.ok_or(io::ErrorKind::NotFound)?.device;

        let has_ended = Arc::new(AtomicBool::new(false));
        let ended = has_ended.clone();
        thread::Builder::new().name("mount".to_owned()).spawn(move || {
            if let Err(error) = session.run() {
                log::error!("a mount failed: {error}");
            }
            ended.store(true, Relaxed);
            on_end();
        })?;
        Ok(Self { dispatcher, device, has_ended })
    }

    /// Whether it is still served, and still at `point`.
    pub fn is_live_at(&self, point: &Path, table: &[Mounted]) -> bool {
        !self.has_ended.load(Relaxed)
            && table.iter().any(|mounted| mounted.device == self.device && mounted.point == point)
    }

    /// Lets the current call finish, then unmounts, even if the mount is busy.
    pub fn unmount(self) -> io::Result<()> {
        self.dispatcher.close();
        // An ended mount's number may have gone to a newer one.
        let is_ours = |mounted: &Mounted| {
            mounted.device == self.device && (!self.has_ended.load(Relaxed) || mounts::is_dead(&mounted.point))
        };
        mounts::list()?.into_iter().find(is_ours).map_or(Ok(()), |mounted| mounts::detach(&mounted.point))
    }
}
