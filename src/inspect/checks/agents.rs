//! What a role's hooks, or its `run`, have to say to the person.

use std::io;

use super::{Concern, Topic};
use crate::agents::presence::{Activity, Presence};
use crate::handoff::RoleName;
use crate::queue::mailbox::pause;
use crate::queue::work::pending::PendingWork;
use crate::queue::{Mailbox, Reader, Swarm};

pub(super) fn find(swarm: &Swarm, mailbox: &Mailbox, role: &RoleName) -> io::Result<Vec<Concern>> {
    let alarm = pause::alarm(mailbox, role)?
        .map(|alarm| format!("it is paused, since {alarm}; then `handoff-fs resume {role}`"));
    let mut concerns: Vec<Concern> = alarm.into_iter().map(|text| Concern::new(Some(role), text)).collect();
    let Some(presence) = Presence::of(&swarm.project.checkout, role) else { return Ok(concerns) };
    let duties_now = || {
        Ok::<_, io::Error>(PendingWork::of(swarm, mailbox, &Reader { role: role.clone(), worker: None })?.fingerprint())
    };
    let (text, key) = match presence.activity {
        Activity::Asking => {
            ("its agent is asking for permission; answer its dialog".to_owned(), presence.since.to_string())
        }
        Activity::Gone if !pause::is_paused(mailbox, role)? => {
            ("its agent is gone; start it again, or pause the role".to_owned(), presence.since.to_string())
        }
        _ => match presence.ignored_duties() {
            Some(ignored) if duties_now()? == Some(ignored) => {
                let count = Presence::REMINDERS;
                (
                    format!("its agent has stopped with mail or work left, in spite of {count} reminders"),
                    ignored.to_string(),
                )
            }
            _ => return Ok(concerns),
        },
    };
    concerns.push(Concern::keyed(Some(role), Topic::Other, &format!("agent {key}"), text));
    Ok(concerns)
}
