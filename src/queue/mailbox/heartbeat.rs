//! Heartbeats, which keep a reader's work from being put back after `tasks.stale_after`.
//!
//! A heartbeat touches the task's file, so any process can give one. The daemon checks only whether the file's time
//! has changed, and measures the silence itself. So time asleep, paused or with no daemon does not count.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use super::{Item, Mailbox, Reader};
use crate::handoff::RoleName;
use crate::store::if_present;

/// An event that shows a reader is alive, and so keeps its work from timing out.
#[derive(Clone, Copy)]
pub enum Heartbeat<'a> {
    /// This reader has just acted.
    Reader(&'a Reader),
    /// A reader of `role` has sent a draft. `question` is the id of the mail that the draft answers, if any.
    Send { role: &'a RoleName, question: Option<&'a str> },
    /// A reader of this role is blocked, waiting for mail that it sent to be finished.
    Wait(&'a RoleName),
}

/// How often a long-running reader must give a heartbeat, or `None` if work never goes stale.
pub fn interval(mailbox: &Mailbox) -> Option<Duration> {
    const SHORTEST: Duration = Duration::from_millis(10);
    const LONGEST: Duration = Duration::from_secs(30);
    let roles = mailbox.roles();
    let timeout = roles.settings.tasks.stale_after?;
    roles.policy.we_deliver().then(|| (timeout / 8).clamp(SHORTEST, LONGEST))
}

/// Records a heartbeat by touching the reader's work in process. An error is only logged: it costs one heartbeat.
pub fn record(mailbox: &Mailbox, heartbeat: Heartbeat) {
    let touch = || paths_to_touch(mailbox, heartbeat)?.iter().try_for_each(|path| mailbox.store.disk().touch(path));
    if interval(mailbox).is_some()
        && let Err(error) = if_present(touch())
    {
        log::warn!("cannot record a sign of life in {}: {error}", mailbox.path().display());
    }
}

fn paths_to_touch(mailbox: &Mailbox, heartbeat: Heartbeat) -> io::Result<Vec<PathBuf>> {
    let mut all = mailbox.index()?.assignments()?;
    match heartbeat {
        Heartbeat::Reader(reader) => all.retain(|(holder, _)| holder == reader),
        Heartbeat::Wait(role) => all.retain(|(holder, _)| holder.role == *role),
        Heartbeat::Send { role, question } => {
            all.retain(|(holder, _)| holder.role == *role);
            // With several tasks in process, touch only the likely sender's, so that a dead worker's can time out.
            if all.len() > 1 {
                let is_question = |item: &Item| Some(item.handoff.id()) == question;
                let work = if question.is_some() { mailbox.work_in_process()? } else { Vec::new() };
                let asked = work.into_iter().find(|it| it.reader.role == *role && it.items.iter().any(is_question));
                let answerer = asked.and_then(|work| work.reader.worker);
                all.retain(|(holder, _)| holder.worker == answerer);
            }
        }
    }
    Ok(all.into_iter().map(|(_, path)| path).collect())
}
