//! Keeping the wanted worktrees mounted, and the others unmounted.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::shared::Shared;
use crate::handoff::RoleName;
use crate::mount::fuse::{KeptMount, MOUNT_PROTOCOL, Mount, MountFacts, Served};
use crate::queue::Mailbox;
use crate::service::MountSelection;
use crate::service::client::instance;
use crate::sys::files;
use crate::sys::mounts::{self, Mounted};

pub(super) struct Mounts {
    shared: Arc<Shared>,
    mounts_by_default: bool,
    /// Each worktree's override of `mounts_by_default`: true to mount it, false to leave it unmounted.
    overrides: BTreeMap<PathBuf, bool>,
    live: BTreeMap<PathBuf, (Mount, Arc<Mailbox>)>,
    /// How many mounts this daemon has made or taken over.
    count: u64,
}

/// What the next daemon needs to carry on with the mounts. Three files go with each that is live.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedMounts {
    protocol: u32,
    mounts_by_default: bool,
    overrides: BTreeMap<PathBuf, bool>,
    live: Vec<(PathBuf, MountFacts)>,
    /// This tells a new mount from an earlier one of the same worktree, which may have had the same device number.
    count: u64,
}

/// The mounts that an earlier daemon has left and that can be taken over.
pub(super) type KeptMounts = Vec<(Arc<Mailbox>, KeptMount)>;

impl Mounts {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, mounts_by_default: false, overrides: BTreeMap::new(), live: BTreeMap::new(), count: 0 }
    }

    pub fn to_saved(&self) -> (SavedMounts, Vec<Arc<OwnedFd>>) {
        let Self { mounts_by_default, count, .. } = *self;
        let live = self.live.iter().map(|(worktree, (mount, _))| (worktree.clone(), mount.kept().facts)).collect();
        let saved =
            SavedMounts { protocol: MOUNT_PROTOCOL, mounts_by_default, overrides: self.overrides.clone(), live, count };
        (saved, self.live.values().flat_map(|(mount, _)| mount.kept().files.clone()).collect())
    }

    /// Opens the directories beneath the mounts of an earlier daemon, and removes those that cannot be taken over.
    /// Calls on the rest go on waiting until `resume`, so that the stores can be recovered first.
    pub fn restore(&mut self, saved: SavedMounts, files: &[Arc<OwnedFd>]) -> Result<KeptMounts> {
        (self.mounts_by_default, self.overrides) = (saved.mounts_by_default, saved.overrides);
        let swarm = self.shared.queue.swarm();
        let table = mounts::list()?;
        let mut kept = KeptMounts::new();
        for ((worktree, facts), files) in saved.live.into_iter().zip(files.as_chunks::<3>().0) {
            let Some(mailbox) = swarm.mailbox(&worktree) else { continue };
            let mount = KeptMount { facts, files: files.clone() };
            if !table.iter().any(|mounted| is_same(mounted, mailbox, &mount)) {
                // It has been unmounted by hand meanwhile.
                self.overrides.extend(worktree.exists().then_some((worktree, false)));
            } else if saved.protocol == MOUNT_PROTOCOL {
                let [_, beneath, _] = files;
                self.shared.directories.of(&worktree).attach_at(&files::path_to(beneath))?;
                mailbox.set_mounted(true);
                kept.push((mailbox.clone(), mount));
            }
        }
        let is_kept = |mounted: &Mounted| kept.iter().any(|(mailbox, mount)| is_same(mounted, mailbox, mount));
        instance::clear_mounts_except(&swarm.project.checkout, is_kept)?;
        Ok(kept)
    }

    pub fn resume(&mut self, kept: KeptMounts) -> Result<()> {
        for (mailbox, mount) in kept {
            let mount = Mount::resume(self.served(&mailbox), &mount, self.on_end())
                .with_context(|| format!("cannot take over the mount at {}", mailbox.path().display()))?;
            self.add(mount, &mailbox);
        }
        Ok(())
    }

    /// Leaves all calls on the mounts to the next daemon. This one must exit next.
    pub fn freeze(&self) {
        const TIME_FOR_OPEN_DRAFTS: Duration = Duration::from_secs(1);
        let deadline = self.shared.queue.clock().instant() + TIME_FOR_OPEN_DRAFTS;
        self.live.values().for_each(|(mount, _)| mount.freeze(deadline));
    }

    pub fn want(&mut self, selection: &MountSelection) -> Result<()> {
        match selection {
            MountSelection::All | MountSelection::AllIfPossible => {
                self.mounts_by_default = true;
                self.overrides.clear();
            }
            MountSelection::Roles(roles) => {
                let worktrees = self.worktrees_of(roles)?;
                if let Some(missing) = worktrees.iter().find(|worktree| !worktree.is_dir()) {
                    bail!("the worktree {} is missing; restore it with `git worktree add`", missing.display());
                }
                self.overrides.extend(worktrees.into_iter().map(|worktree| (worktree, true)));
            }
            MountSelection::Nothing => {}
        }
        Ok(())
    }

    pub fn exclude(&mut self, roles: &[RoleName]) -> Result<()> {
        self.overrides.extend(self.worktrees_of(roles)?.into_iter().map(|worktree| (worktree, false)));
        Ok(())
    }

    fn wants(&self, worktree: &Path) -> bool {
        self.overrides.get(worktree).copied().unwrap_or(self.mounts_by_default)
    }

    /// Drops the mounts that are no longer wanted. A worktree that was unmounted by hand stays unmounted.
    pub fn drop_unwanted_mounts(&mut self) -> Result<()> {
        let table = mounts::list()?;
        for (worktree, (mount, mailbox)) in &self.live {
            let is_listed = table.iter().any(|mounted| is_same(mounted, mailbox, mount.kept()));
            if (mount.has_ended() || !is_listed) && worktree.exists() {
                self.overrides.insert(worktree.clone(), false);
            }
        }
        let swarm = self.shared.queue.swarm();
        let is_obsolete =
            |worktree: &Path| !self.wants(worktree) || swarm.mailbox(worktree).is_none_or(|it| !it.has_agents());
        let obsolete: Vec<PathBuf> = self.live.keys().filter(|worktree| is_obsolete(worktree)).cloned().collect();
        obsolete.iter().map(|worktree| self.unmount(worktree)).collect::<Vec<_>>().into_iter().collect()
    }

    /// Mounts each wanted worktree that exists. Returns the errors.
    pub fn mount_wanted(&mut self) -> Vec<anyhow::Error> {
        let swarm = self.shared.queue.swarm();
        let needs_mount = |mailbox: &&Arc<Mailbox>| {
            mailbox.has_agents()
                && self.wants(&mailbox.worktree)
                && !self.live.contains_key(&mailbox.worktree)
                && mailbox.locate().is_ok()
        };
        let due: Vec<_> = swarm.mailboxes().filter(needs_mount).collect();
        due.into_iter().filter_map(|mailbox| self.mount(mailbox).err()).collect()
    }

    fn mount(&mut self, mailbox: &Arc<Mailbox>) -> Result<()> {
        let mount = Mount::new(self.served(mailbox), self.on_end())
            .inspect_err(|_| mailbox.set_mounted(false))
            .with_context(|| format!("cannot mount {}", mailbox.path().display()))?;
        log::info!("mounted {}", mailbox.path().display());
        self.add(mount, mailbox);
        Ok(())
    }

    fn served(&self, mailbox: &Arc<Mailbox>) -> Served {
        let Shared { queue, directories, wake_errors, .. } = &*self.shared;
        let directory = directories.of(&mailbox.worktree);
        Served { queue: queue.clone(), mailbox: mailbox.clone(), directory, wake_errors: wake_errors.clone() }
    }

    fn on_end(&self) -> impl FnOnce() + Send + use<> {
        let alarm = self.shared.alarm.clone();
        move || alarm.raise()
    }

    fn add(&mut self, mount: Mount, mailbox: &Arc<Mailbox>) {
        self.count += 1;
        self.live.insert(mailbox.worktree.clone(), (mount, mailbox.clone()));
    }

    fn unmount(&mut self, worktree: &Path) -> Result<()> {
        let Some((mount, mailbox)) = self.live.remove(worktree) else { return Ok(()) };
        mailbox.set_mounted(false);
        mount.unmount().with_context(|| format!("cannot unmount {}", mailbox.path().display()))?;
        log::info!("unmounted {}", mailbox.path().display());
        Ok(())
    }

    pub fn unmount_all(&mut self) -> Result<()> {
        self.mounts_by_default = false;
        self.overrides = BTreeMap::new();
        self.drop_unwanted_mounts()
    }

    /// Returns, for each mounted worktree, the file descriptor of the real directory that the mount hides.
    pub fn descriptors(&self) -> BTreeMap<PathBuf, i32> {
        let descriptor = |worktree: &Path| self.shared.directories.of(worktree).descriptor();
        self.live.keys().filter_map(|worktree| Some((worktree.clone(), descriptor(worktree)?))).collect()
    }

    fn worktrees_of(&self, roles: &[RoleName]) -> Result<Vec<PathBuf>> {
        let swarm = self.shared.queue.swarm();
        let named = if roles.is_empty() { Vec::new() } else { swarm.project.roles_named(roles)? };
        Ok(named.into_iter().map(|role| role.worktree.clone()).collect())
    }
}

fn is_same(mounted: &Mounted, mailbox: &Mailbox, kept: &KeptMount) -> bool {
    mounted.device == kept.facts.device && mounted.point == mailbox.path()
}
