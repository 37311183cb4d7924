//! Mounts and unmounts a mailbox with FUSE, and explains why a mount fails.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use std::{io, thread};

use fuser::{Config, MountOption, PollHandle, Session};

use super::adapter::Adapter;
use super::{CannotMount, KeptMount, MountFacts, Served, resume};
use crate::mount::view::{Backing, Dispatcher, View};
use crate::sys::mounts::{self, HELPER, Mounted};
use crate::sys::process::{has_cap_sys_admin, scratch_file};

/// A mailbox that is mounted with FUSE. Only the user who mounted it has access.
pub struct Mount {
    dispatcher: Dispatcher,
    kept: KeptMount,
    has_ended: Arc<AtomicBool>,
}

impl Mount {
    /// Mounts a mailbox. `on_end` is called when the kernel ends the mount, whoever unmounted it.
    pub fn new(served: Served, on_end: impl FnOnce() + Send + 'static) -> Result<Self, CannotMount> {
        check_access()?;
        Self::start(served, on_end).map_err(|error| explain_refusal(&error))
    }

    fn start(served: Served, on_end: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let point = served.mailbox.path();
        let mut config = Config::default();
        config.mount_options = vec![
            MountOption::FSName(served.queue.swarm().project.checkout.root.to_string_lossy().into_owned()),
            // Set the subtype as a custom option, because fuser drops `MountOption::Subtype` when root mounts.
            MountOption::CUSTOM(format!("subtype={}", mounts::SUBTYPE)),
            MountOption::NoDev,
            MountOption::NoSuid,
        ];
        // Open the directory anew: a copy of the daemon's own descriptor would keep its `flock` after its death.
        let beneath = served.directory.open_path_only(Path::new(""))?;
        let ledger = OwnedFd::from(scratch_file()?);
        let adapter = adapter(served, &ledger)?;
        let session = Session::new(adapter.clone(), &point, &config)?;
        let ours = mounts::list()?.into_iter().rfind(|mounted| mounted.point == point);
        let (ours, &offer) = ours.zip(adapter.offer.get()).ok_or(io::ErrorKind::NotFound)?;
        let files = [session.as_fd().try_clone_to_owned()?, beneath.into(), ledger].map(Arc::new);
        adapter.view.backing.mailbox.set_newly_mounted();
        Self::serve(session, adapter, KeptMount { facts: MountFacts { device: ours.device, offer }, files }, on_end)
    }

    /// Takes over the mount of a daemon that has died. The mailbox must be open at the directory beneath it.
    pub fn resume(served: Served, kept: &KeptMount, on_end: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let KeptMount { facts, files: [connection, beneath, ledger] } = kept.clone();
        let connection = resume::take_over(&connection)?;
        let adapter = adapter(served, &ledger)?;
        let session = resume::session(adapter.clone(), &connection, facts.offer)?;
        let notifier = session.notifier();
        let wake = |view: &mut View| {
            view.wake_earlier_polls(|poll| _ = notifier.poll(PollHandle(poll.0)));
            Ok(())
        };
        adapter.view.run_once(wake, drop);
        Self::serve(session, adapter, KeptMount { facts, files: [Arc::new(connection), beneath, ledger] }, on_end)
    }

    fn serve(
        session: Session<Adapter>,
        adapter: Adapter,
        kept: KeptMount,
        on_end: impl FnOnce() + Send + 'static,
    ) -> io::Result<Self> {
        adapter.notifier.get_or_init(|| session.notifier());
        let has_ended = Arc::new(AtomicBool::new(false));
        let ended = has_ended.clone();
        thread::Builder::new().name("mount".to_owned()).spawn(move || {
            if let Err(error) = session.run() {
                log::error!("a mount failed: {error}");
            }
            ended.store(true, Relaxed);
            on_end();
        })?;
        Ok(Self { dispatcher: adapter.view, kept, has_ended })
    }

    pub fn kept(&self) -> &KeptMount {
        &self.kept
    }

    /// Leaves all calls to the next daemon, once the open drafts are closed or `deadline` has passed.
    pub fn freeze(&self, deadline: Instant) {
        self.dispatcher.freeze(deadline);
    }

    /// Whether the thread that served this mount has ended.
    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }

    /// Waits for the running filesystem call to finish, then unmounts, even if processes still use the mount.
    pub fn unmount(self) -> io::Result<()> {
        self.dispatcher.close();
        // Match by device number. If our mount has ended, a newer one may reuse the number, so match only a dead one.
        let is_ours = |mounted: &Mounted| {
            mounted.device == self.kept.facts.device && (!self.has_ended() || mounts::is_dead(&mounted.point))
        };
        mounts::list()?.into_iter().find(is_ours).map_or(Ok(()), |mounted| mounts::detach(&mounted.point))
    }
}

fn adapter(Served { queue, mailbox, directory, wake_errors }: Served, ledger: &OwnedFd) -> io::Result<Adapter> {
    let backing = Backing::new(queue, mailbox, directory, wake_errors, ledger.try_clone()?.into())?;
    Ok(Adapter { view: Dispatcher::new(backing), notifier: Arc::default(), offer: Arc::default() })
}

pub(super) const DEVICE: &str = "/dev/fuse";
const CONTAINER_HINT: &str =
    "start the container with `--device /dev/fuse --cap-add SYS_ADMIN --security-opt apparmor=unconfined`";

fn is_in_container() -> bool {
    ["/.dockerenv", "/run/.containerenv"].iter().any(|marker| Path::new(marker).exists())
        || ["container", "KUBERNETES_SERVICE_HOST"].iter().any(|variable| std::env::var_os(variable).is_some())
}

/// Checks what mounting needs, without mounting: access to `/dev/fuse`, and `fusermount3` or CAP_SYS_ADMIN.
pub fn check_access() -> Result<(), CannotMount> {
    if let Err(error) = File::options().read(true).write(true).open(DEVICE) {
        let cure = match error.raw_os_error() {
            Some(libc::EACCES) => "have it made usable with `sudo chmod 666 /dev/fuse`",
            _ if is_in_container() => CONTAINER_HINT,
            _ => "load the kernel's module with `sudo modprobe fuse`; in a container, pass `--device /dev/fuse`",
        };
        return Err(CannotMount::new(format!("cannot open {DEVICE}: {error}"), cure));
    }
    let path = std::env::var_os("PATH").unwrap_or_default();
    let has_helper = std::env::split_paths(&path).any(|dir| dir.join(HELPER).is_file());
    let is_root = rustix::process::geteuid().is_root();
    if !has_helper && !is_root {
        let problem = format!("{HELPER} is not on the PATH, and only root can mount without it");
        return Err(CannotMount::new(problem, "install the `fuse3` package"));
    }
    if is_root && !has_cap_sys_admin() {
        return Err(CannotMount::new("this process lacks CAP_SYS_ADMIN, which mounting needs", CONTAINER_HINT));
    }
    Ok(())
}

/// Guesses why the kernel or fusermount3 refused a mount, and suggests the fix.
fn explain_refusal(error: &io::Error) -> CannotMount {
    let has_apparmor =
        fs::read_to_string("/sys/module/apparmor/parameters/enabled").is_ok_and(|enabled| enabled.starts_with('Y'));
    let cure = if is_in_container() {
        CONTAINER_HINT
    } else if has_apparmor {
        "AppArmor may allow fusermount3 only under your home, /mnt, /media and /tmp: move the project there, \
         or allow its path in /etc/apparmor.d/local/fusermount3"
    } else {
        "see that you own the directory, and that fusermount3 is setuid root"
    };
    CannotMount::new(error.to_string().trim(), cure)
}
