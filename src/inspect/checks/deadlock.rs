//! Finding roles that are blocked, each until another of them ends its mail.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::Concern;
use crate::handoff::RoleName;
use crate::queue::follow::outcomes::Senders;
use crate::queue::follow::waits;
use crate::queue::{Mailbox, Swarm};

pub(super) fn find(swarm: &Swarm, readable: &[&Mailbox]) -> io::Result<Vec<Concern>> {
    let mut awaited: BTreeMap<RoleName, BTreeSet<RoleName>> = BTreeMap::new();
    for &home in readable {
        let waits = waits::under_way(home)?;
        let work = if waits.is_empty() { Vec::new() } else { home.work_in_process()? };
        for wait in &waits {
            let role = &wait.reader.role;
            // A worker that is not blocked will come to the waiting mail.
            let blocked = waits.iter().filter(|other| other.reader.role == *role).count();
            if blocked >= work.iter().filter(|work| work.reader.role == *role).count() {
                let open =
                    Senders { swarm, home, roles: std::slice::from_ref(role) }.surely_open(wait.ids.as_deref())?;
                awaited.entry(role.clone()).or_default().extend(open.into_iter().map(|copy| copy.role));
            }
        }
    }
    let stuck = in_circles(awaited);
    let cure = "answer or `cancel` the mail of one, which `handoff-fs --as ROLE sent` lists";
    let problem = match stuck.as_slice() {
        [] => return Ok(Vec::new()),
        [only] => format!("{only} waits on its own mail"),
        [others @ .., last] => format!("{} and {last} wait on each other", RoleName::join(others, ", ")),
    };
    Ok(vec![Concern::new(None, format!("{problem}; {cure}"))])
}

/// What is left after taking out, again and again, whoever awaits none of the rest or is awaited by none.
fn in_circles(mut awaited: BTreeMap<RoleName, BTreeSet<RoleName>>) -> Vec<RoleName> {
    loop {
        let is_outside = |(role, others): &(&RoleName, &BTreeSet<RoleName>)| {
            !others.iter().any(|other| awaited.contains_key(other)) || !awaited.values().any(|all| all.contains(*role))
        };
        let Some(outside) = awaited.iter().find(is_outside).map(|(role, _)| role.clone()) else {
            return awaited.into_keys().collect();
        };
        awaited.remove(&outside);
    }
}
