//! `tasks.stale_after`: signs of life, and putting back the work of readers who give none.
//!
//! A sign sets the time of the task's file, so any process can give one. The daemon looks only at whether that time
//! has changed, and counts the silence itself. So time asleep, paused or with no daemon does not count.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use super::{InProcess, Mailbox, Reader};
use crate::handoff::{RoleName, WorkerName};
use crate::store::if_present;

/// Who has given a sign of life.
#[derive(Clone, Copy)]
pub enum Heartbeat<'a> {
    Reader(&'a Reader),
    /// Some reader of the role has sent a draft, perhaps in answer to the mail with this id.
    Send {
        role: &'a RoleName,
        question: Option<&'a str>,
    },
    /// Some reader of the role is blocked until its mail ends.
    Wait(&'a RoleName),
}

/// How often one who is alive for a long time has to give a sign.
pub fn interval(mailbox: &Mailbox) -> Option<Duration> {
    const SHORTEST: Duration = Duration::from_millis(10);
    const LONGEST: Duration = Duration::from_secs(30);
    let roles = mailbox.roles();
    let limit = roles.settings.tasks.stale_after.filter(|_| roles.policy.we_deliver())?;
    Some((limit / 8).clamp(SHORTEST, LONGEST))
}

/// A sign that is lost does no more harm than one that was not given, so this cannot fail.
pub fn record(mailbox: &Mailbox, sign: Heartbeat) {
    let touch = || work_of(mailbox, sign)?.iter().try_for_each(|path| mailbox.store.disk().touch(path));
    if interval(mailbox).is_some()
        && let Err(error) = if_present(touch())
    {
        log::warn!("cannot record a sign of life in {}: {error}", mailbox.path().display());
    }
}

fn work_of(mailbox: &Mailbox, sign: Heartbeat) -> io::Result<Vec<PathBuf>> {
    let mut all = mailbox.index()?.assignments()?;
    match sign {
        Heartbeat::Reader(reader) => all.retain(|(holder, _)| holder == reader),
        Heartbeat::Wait(role) => all.retain(|(holder, _)| holder.role == *role),
        Heartbeat::Send { role, question } => {
            all.retain(|(holder, _)| holder.role == *role);
            // One worker's sends must not keep the task of another, who has died.
            if all.len() > 1 {
                let answerer = holder_of(mailbox, role, question)?;
                all.retain(|(holder, _)| holder.worker == answerer);
            }
        }
    }
    Ok(all.into_iter().map(|(_, path)| path).collect())
}

fn holder_of(mailbox: &Mailbox, role: &RoleName, id: Option<&str>) -> io::Result<Option<WorkerName>> {
    let Some(id) = id else { return Ok(None) };
    let mut all = InProcess::read_all(&mailbox.store, &mailbox.roles())?.assignments.into_iter();
    let work = all.find(|work| work.reader.role == *role && work.items.iter().any(|item| item.handoff.id() == id));
    Ok(work.and_then(|work| work.reader.worker))
}
