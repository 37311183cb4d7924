//! Lists the owners of a project's mailboxes (roles, pools and the human), and looks them up by name.

use std::path::PathBuf;

use super::{Checkout, Deliverer, Error, Project, ReceiveMode, Role, RoleKind, RunSettings, Settings};
use crate::handoff::{Handoff, RoleName, header};

impl RoleKind {
    /// Whether `run` can serve it.
    pub fn is_servable(self) -> bool {
        matches!(self, Self::Agent | Self::Land)
    }
}

impl Role {
    /// Returns this role with the worktree in which its commands run. Only for `land` is that not its mailbox's.
    pub fn at_work(&self, checkout: &Checkout) -> Self {
        let is_land = self.kind == RoleKind::Land;
        Self {
            worktree: if is_land { checkout.default_worktree(&self.name) } else { self.worktree.clone() },
            ..self.clone()
        }
    }
}

impl Project {
    /// Builds a project, adding the mailboxes not in `roles.tsv`. Skips any that a read-only `.git` cannot hold.
    pub(super) fn new(checkout: Checkout, mut roles: Vec<Role>, settings: Settings) -> Self {
        for role in roles.iter_mut().filter(|role| role.worktree == checkout.root) {
            role.worktree = checkout.worktree_after_addition(&role.name).unwrap_or(checkout.root.clone());
        }
        let mut others: Vec<Role> = Vec::new();
        let mut add = |name: &RoleName, kind: RoleKind, worktree: PathBuf| {
            let is_free = !roles.iter().chain(&others).any(|role| role.name.eq_ignore_case(name));
            if is_free && checkout.can_create_state_dir(&worktree) {
                others.push(Role::new(name, kind, worktree, ReceiveMode::Task));
            }
        };
        // Ignore relay addresses if SwarmForge's daemon delivers, since relaying would bypass its approvals.
        let shared = if settings.delivery == Deliverer::Own { settings.shared_addresses() } else { &[] };
        let is_here = |name: &RoleName| roles.iter().any(|role| role.name == *name);
        let has_member_here = |name: &RoleName| settings.pools.get(name).is_some_and(|pool| pool.iter().any(is_here));
        let is_elsewhere = |name: &RoleName| shared.contains(name) && !is_here(name) && !has_member_here(name);
        // The `human` mailbox is on the same machine as the first role listed in `relay.roles`.
        let human = if shared.first().is_some_and(is_elsewhere) { RoleKind::Elsewhere } else { RoleKind::Human };
        add(&RoleName::human(), human, checkout.human_dir());
        for name in shared.iter().filter(|name| is_elsewhere(name)) {
            add(name, RoleKind::Elsewhere, checkout.mailbox_dir(name));
        }
        for pool in settings.pools.keys() {
            add(pool, RoleKind::Pool, checkout.mailbox_dir(pool));
        }
        // Each machine would have a branch of its own, so only the person's has `land`.
        if settings.land.is_some() && settings.delivery == Deliverer::Own && human == RoleKind::Human {
            add(&RoleName::land(), RoleKind::Land, checkout.mailbox_dir(&RoleName::land()));
        }
        for name in checkout.names_with_mailbox_dir() {
            let place = checkout.place_of_former_role(&name);
            let is_in_use = roles.iter().any(|role| role.worktree == place);
            add(&name, RoleKind::Former, if is_in_use { checkout.mailbox_dir(&name) } else { place });
        }
        Self { checkout, roles, other_mailboxes: others, settings }
    }

    /// Returns every mailbox owner: the agents' roles first, then the human, remote roles, pools and former roles.
    pub fn everyone(&self) -> impl Iterator<Item = &Role> {
        self.roles.iter().chain(&self.other_mailboxes)
    }

    pub fn human(&self) -> Option<&Role> {
        self.other_mailboxes.iter().find(|role| role.name == RoleName::human())
    }

    pub fn land(&self) -> Option<&Role> {
        self.other_mailboxes.iter().find(|role| role.kind == RoleKind::Land)
    }

    /// Returns all that `run` can serve: the agents' roles, and `land`.
    pub fn servable(&self) -> impl Iterator<Item = &Role> {
        self.roles.iter().chain(self.land())
    }

    /// Finds a role that `run` can serve.
    pub fn servable_role(&self, name: &RoleName) -> Result<&Role, Error> {
        self.find(name, RoleKind::is_servable)
    }

    /// As `roles_named`, but `land` may be named too, and an empty list includes it.
    pub fn servable_named(&self, names: &[RoleName]) -> Result<Vec<&Role>, Error> {
        let land = self.land().filter(|land| names.is_empty() || names.contains(&land.name));
        let others: Vec<RoleName> =
            names.iter().filter(|&name| land.is_none_or(|it| it.name != *name)).cloned().collect();
        let agents = if others.is_empty() && !names.is_empty() { Vec::new() } else { self.roles_named(&others)? };
        Ok(agents.into_iter().chain(land).collect())
    }

    /// Returns the settings with which `run` serves `role`. `command` is the one given to `run`, if any.
    pub fn run_settings(&self, role: &Role, command: &[String]) -> RunSettings {
        match role.kind {
            RoleKind::Land => self.settings.run_for_land(self.roles.iter().map(|role| &role.name), command),
            _ => self.settings.run_for(&role.name, command),
        }
    }

    /// The addresses that are on other machines.
    pub fn elsewhere(&self) -> impl Iterator<Item = &Role> {
        self.other_mailboxes.iter().filter(|role| role.kind == RoleKind::Elsewhere)
    }

    pub fn is_elsewhere(&self, name: &str) -> bool {
        self.elsewhere().any(|role| role.name.as_str() == name)
    }

    /// Returns the commit that has to travel with `mail` to the machine of `to`. The person needs no base.
    pub fn commit_to_relay<'a>(&self, mail: &'a Handoff, to: &RoleName) -> Option<&'a str> {
        if self.is_human(to) { mail.get(header::COMMIT) } else { self.settings.kinds.start_of(mail) }
    }

    /// Returns the names of the agents on every machine, which is what `to: all` expands to.
    pub fn agents_everywhere(&self) -> impl Iterator<Item = &RoleName> {
        let is_agent = |role: &&Role| !self.is_human(&role.name) && self.members_of(&role.name).is_empty();
        self.roles.iter().chain(self.elsewhere().filter(is_agent)).map(|role| &role.name)
    }

    pub fn is_human(&self, name: &RoleName) -> bool {
        self.human().is_some_and(|human| human.name == *name)
    }

    /// Finds the role of an agent on this machine.
    pub fn role(&self, name: &RoleName) -> Result<&Role, Error> {
        self.find(name, |kind| kind == RoleKind::Agent)
    }

    /// Finds a role that can send and claim mail: an agent or the human.
    pub fn reader(&self, name: &RoleName) -> Result<&Role, Error> {
        self.find(name, |kind| matches!(kind, RoleKind::Agent | RoleKind::Human))
    }

    /// Finds an address that can receive mail: any but a removed role or pool.
    pub fn recipient(&self, name: &RoleName) -> Result<&Role, Error> {
        self.find(name, |kind| kind != RoleKind::Former)
    }

    /// Finds any address that has a mailbox, even a removed role.
    pub fn mailbox_owner(&self, name: &RoleName) -> Result<&Role, Error> {
        self.find(name, |_| true)
    }

    /// Expands `names` to roles. A pool stands for its members, and an empty list for every role.
    pub fn roles_named(&self, names: &[RoleName]) -> Result<Vec<&Role>, Error> {
        let is_a_pool = |name: &RoleName| self.find(name, |kind| kind == RoleKind::Pool).is_ok();
        names.iter().filter(|name| !is_a_pool(name)).try_for_each(|name| self.role(name).map(drop))?;
        let is_named = |role: &RoleName| names.iter().any(|name| name == role || self.members_of(name).contains(role));
        Ok(self.roles.iter().filter(|role| names.is_empty() || is_named(&role.name)).collect())
    }

    /// Returns a pool's members, or nothing if `name` is not a pool.
    pub fn members_of(&self, name: &RoleName) -> &[RoleName] {
        self.settings.pools.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn pools_of<'a>(&'a self, member: &'a RoleName) -> impl Iterator<Item = &'a RoleName> {
        self.settings.pools.iter().filter(|(_, members)| members.contains(member)).map(|(pool, _)| pool)
    }

    fn find(&self, name: &RoleName, is_wanted: impl Fn(RoleKind) -> bool) -> Result<&Role, Error> {
        self.everyone().find(|role| role.name == *name && is_wanted(role.kind)).ok_or_else(|| {
            let name = name.clone();
            let known = self.roles.iter().map(|role| &role.name);
            match self.members_of(&name) {
                _ if self.is_elsewhere(name.as_str()) => Error::IsElsewhere(name),
                [] => Error::UnknownRole { name, known: RoleName::join(known, ", ") },
                members => Error::IsPool { members: RoleName::join(members, ", "), name },
            }
        })
    }
}
