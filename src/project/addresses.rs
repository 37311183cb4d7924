//! Who has a mailbox in a project, and what a name that someone has typed stands for.

use std::path::PathBuf;

use super::{Checkout, Deliverer, Error, Project, ReceiveMode, Role, RoleKind, Settings};
use crate::handoff::RoleName;

/// The mailboxes that are not in `roles.tsv`. None can be made where git's directory is read-only.
pub(super) fn without_agents(checkout: &Checkout, roles: &[Role], settings: &Settings) -> Vec<Role> {
    let mut others: Vec<Role> = Vec::new();
    let mut add = |name: RoleName, kind: RoleKind, worktree: PathBuf| {
        let is_free = !roles.iter().chain(&others).any(|role| role.name.is_like(&name));
        if is_free && checkout.can_have_state_dir(&worktree) {
            others.push(Role { name, kind, worktree, tmux_session: String::new(), mode: ReceiveMode::Task });
        }
    };
    // Nothing may be relayed past the board and the approvals of SwarmForge's daemon.
    let shared = if settings.delivery == Deliverer::Own { settings.shared_addresses() } else { &[] };
    let is_elsewhere = |name: &RoleName| {
        let is_here = |name: &RoleName| roles.iter().any(|role| role.name == *name);
        shared.contains(name)
            && !is_here(name)
            && !settings.pools.get(name).is_some_and(|members| members.iter().any(is_here))
    };
    // The person is at the machine of the first role.
    let human = if shared.first().is_some_and(is_elsewhere) { RoleKind::Elsewhere } else { RoleKind::Human };
    add(RoleName::human(), human, checkout.home_of_human());
    for name in shared.iter().filter(|name| is_elsewhere(name)) {
        add(name.clone(), RoleKind::Elsewhere, checkout.home_of(name));
    }
    for pool in settings.pools.keys() {
        add(pool.clone(), RoleKind::Pool, checkout.home_of(pool));
    }
    for name in checkout.names_with_a_home() {
        add(name.clone(), RoleKind::Former, checkout.home_of(&name));
    }
    others
}

impl Project {
    /// The agents' roles, and then the other mailboxes.
    pub fn everyone(&self) -> impl Iterator<Item = &Role> {
        self.roles.iter().chain(&self.others)
    }

    pub fn human(&self) -> Option<&Role> {
        self.others.iter().find(|role| role.name == RoleName::human())
    }

    /// The addresses that are on other machines.
    pub fn elsewhere(&self) -> impl Iterator<Item = &Role> {
        self.others.iter().filter(|role| role.kind == RoleKind::Elsewhere)
    }

    pub fn is_elsewhere(&self, name: &str) -> bool {
        self.elsewhere().any(|role| role.name.as_str() == name)
    }

    /// The roles of the agents of every machine, which is who `all` stands for.
    pub fn agents_everywhere(&self) -> impl Iterator<Item = &RoleName> {
        let far = self
            .elsewhere()
            .map(|role| &role.name)
            .filter(|name| !self.is_human(name) && self.members_of(name).is_empty());
        self.roles.iter().map(|role| &role.name).chain(far)
    }

    pub fn is_human(&self, name: &RoleName) -> bool {
        self.human().is_some_and(|human| human.name == *name)
    }

    /// An agent's role.
    pub fn role(&self, name: &RoleName) -> Result<&Role, Error> {
        self.find(name, |kind| kind == RoleKind::Agent)
    }

    /// Someone who can send and claim.
    pub fn reader(&self, name: &RoleName) -> Result<&Role, Error> {
        self.find(name, |kind| matches!(kind, RoleKind::Agent | RoleKind::Human))
    }

    /// Someone who can be given mail.
    pub fn addressee(&self, name: &RoleName) -> Result<&Role, Error> {
        self.find(name, |kind| kind != RoleKind::Former)
    }

    /// Someone who has a mailbox.
    pub fn anyone(&self, name: &RoleName) -> Result<&Role, Error> {
        self.find(name, |_| true)
    }

    /// The roles that `names` stand for, where a pool stands for its members, and no names for all.
    pub fn roles_named(&self, names: &[RoleName]) -> Result<Vec<&Role>, Error> {
        let is_a_pool = |name: &RoleName| self.find(name, |kind| kind == RoleKind::Pool).is_ok();
        names.iter().filter(|name| !is_a_pool(name)).try_for_each(|name| self.role(name).map(drop))?;
        let is_named = |role: &RoleName| names.iter().any(|name| name == role || self.members_of(name).contains(role));
        Ok(self.roles.iter().filter(|role| names.is_empty() || is_named(&role.name)).collect())
    }

    /// This is empty unless `name` is a pool.
    pub fn members_of(&self, name: &RoleName) -> &[RoleName] {
        self.settings.pools.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn pools_of<'a>(&'a self, member: &'a RoleName) -> impl Iterator<Item = &'a RoleName> {
        self.settings.pools.iter().filter(|(_, members)| members.contains(member)).map(|(pool, _)| pool)
    }

    fn find(&self, name: &RoleName, is_wanted: impl Fn(RoleKind) -> bool) -> Result<&Role, Error> {
        self.everyone().find(|role| role.name == *name && is_wanted(role.kind)).ok_or_else(|| {
            let (name, known) = (name.clone(), self.roles.iter().map(|role| &role.name));
            match self.members_of(&name) {
                _ if self.is_elsewhere(name.as_str()) => Error::IsElsewhere(name),
                [] => Error::UnknownRole { name, known: RoleName::join(known, ", ") },
                members => Error::IsPool { members: RoleName::join(members, ", "), name },
            }
        })
    }
}
