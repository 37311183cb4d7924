//! Keeping the wanted worktrees mounted, and the others unmounted.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::shared::Shared;
use crate::handoff::RoleName;
use crate::mount::fuse::Mount;
use crate::queue::Mailbox;
use crate::service::MountSelection;
use crate::sys::mounts;

pub(super) struct Mounts {
    shared: Arc<Shared>,
    mounts_by_default: bool,
    /// Each worktree's override of `mounts_by_default`: true to mount it, false to leave it unmounted.
    overrides: BTreeMap<PathBuf, bool>,
    live: BTreeMap<PathBuf, (Mount, Arc<Mailbox>)>,
}

impl Mounts {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, mounts_by_default: false, overrides: BTreeMap::new(), live: BTreeMap::new() }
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
            if !mount.is_live_at(&mailbox.path(), &table) && worktree.exists() {
                self.overrides.insert(worktree.clone(), false);
            }
        }
        let swarm = self.shared.queue.swarm();
        let is_obsolete = |worktree: &Path| !self.wants(worktree) || swarm.mailbox(worktree).is_none();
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
        let Shared { queue, directories, wake_errors, alarm, .. } = &*self.shared;
        let directory = directories.of(&mailbox.worktree);
        let alarm = alarm.clone();
        let mount = Mount::new(queue.clone(), mailbox.clone(), directory, wake_errors.clone(), move || alarm.raise())
            .with_context(|| format!("cannot mount {}", mailbox.path().display()))?;
        mailbox.set_mounted(true);
        log::info!("mounted {}", mailbox.path().display());
        self.live.insert(mailbox.worktree.clone(), (mount, mailbox.clone()));
        Ok(())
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
