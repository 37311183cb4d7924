//! Choosing which members to wake for a pool's mail: one for each handoff, and another if one does not come.

use std::collections::{BTreeMap, HashSet};
use std::io;

use super::Channel;
use crate::handoff::RoleName;
use crate::project::Role;
use crate::queue::work::{claim, pools};
use crate::queue::{Mailbox, Swarm};

/// By pool, the members that are being woken for it.
#[derive(Default)]
pub(super) struct Called(BTreeMap<RoleName, Vec<RoleName>>);

impl Called {
    /// Returns all who are to be woken. `is_slow` tells whose wake-ups have so far come to nothing.
    pub fn update(&mut self, swarm: &Swarm, is_slow: impl Fn(&RoleName) -> bool) -> HashSet<RoleName> {
        let (earlier, mut all) = (std::mem::take(&mut self.0), HashSet::new());
        for (name, members) in &swarm.project.settings.pools {
            let Some(pool) = swarm.mailbox_of(name) else { continue };
            // A reader that is blocked on the pool needs no waking. One that cannot be read may have mail.
            let mut wanted = pools::waiting_in(pool, name).unwrap_or(1).saturating_sub(pool.listener_count());
            let mut in_order: Vec<&RoleName> = members.iter().collect();
            in_order.sort_by_key(|member| {
                earlier.get(name).and_then(|called| called.iter().position(|it| it == *member)).unwrap_or(usize::MAX)
            });
            for member in in_order {
                if wanted > 0
                    && !all.contains(member)
                    && let (Ok(role), Some(mailbox)) = (swarm.project.role(member), swarm.mailbox_of(member))
                    && can_come(swarm, role, mailbox).unwrap_or(false)
                {
                    wanted -= usize::from(!is_slow(member));
                    self.0.entry(name.clone()).or_default().push(member.clone());
                    all.insert(member.clone());
                }
            }
        }
        all
    }
}

/// A member that has mail of its own is being woken for that, and may well take that first.
fn can_come(swarm: &Swarm, role: &Role, mailbox: &Mailbox) -> io::Result<bool> {
    let mut index = mailbox.index()?;
    let is_free =
        !index.is_working(&role.name)? && index.waiting_count(&role.name)? == 0 && !mailbox.has_listener(&role.name);
    drop(index);
    Ok(is_free && Channel::of(swarm, role).is_some() && claim::claims_available(swarm, mailbox, &role.name)? > 0)
}
