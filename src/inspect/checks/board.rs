//! What needs the person while SwarmForge's daemon does the delivering.

use std::io;

use super::{Concern, Topic};
use crate::handoff::{Notify, header};
use crate::queue::follow::handoffd_queue;
use crate::queue::{Mailbox, Swarm};
use crate::sys::text::{format_duration, printable_path, quoted};

/// The sends of a mailbox's roles that await approval.
pub(super) fn approvals(swarm: &Swarm, mailbox: &Mailbox) -> io::Result<Vec<Concern>> {
    let roles = mailbox.roles();
    let concern = |one: handoffd_queue::Held| {
        let (role, headers) = (&roles.role(one.headers.sender())?.name, &one.headers);
        let (to, age) = (
            headers.get(header::TO).unwrap_or_default(),
            one.age().map(|age| format!(" for {}", format_duration(age))),
        );
        let text = format!(
            "{} to {to} is awaiting approval{}; see SwarmForge's dashboard",
            quoted(headers.subject()),
            age.unwrap_or_default()
        );
        Some(Concern::keyed(Some(role), Topic::Other, &format!("approval {}", headers.id()), text))
    };
    Ok(handoffd_queue::all(swarm)?.into_iter().filter(|one| one.awaits_approval).filter_map(concern).collect())
}

/// Each with its cure.
pub fn faults(swarm: &Swarm, readable: &[&Mailbox]) -> Vec<(String, &'static str)> {
    let tasks = &swarm.project.settings.tasks;
    let limits = [
        ("stale_after", tasks.stale_after.is_some()),
        ("max_attempts", tasks.max_attempts.is_some()),
        ("max_hops", tasks.max_hops.is_some()),
        ("notify", tasks.notify != Notify::None),
    ];
    let set: Vec<String> =
        limits.iter().filter(|(_, is_set)| *is_set).map(|(name, _)| format!("tasks.{name}")).collect();
    let unused = (!set.is_empty() && !swarm.policy.we_deliver()).then(|| {
        let why = "SwarmForge's daemon delivers here, and they would go round its board and approvals";
        (format!("these settings are not applied, since {why}: {}", set.join(", ")), "remove them from the settings")
    });
    let failing = readable.iter().flat_map(|mailbox| {
        handoffd_queue::failing_deliveries(mailbox).unwrap_or_default().into_iter().map(|path| {
            let problem = format!(
                "SwarmForge's daemon keeps failing to deliver a handoff: {}",
                printable_path(mailbox.absolute(&path))
            );
            (problem, "that file has the cause; the daemon goes on trying")
        })
    });
    unused.into_iter().chain(failing).collect()
}
