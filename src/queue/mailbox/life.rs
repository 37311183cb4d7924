//! `tasks.stale_after`: signs of life, and putting back the work of readers who give none.
//!
//! A sign sets the time of the task's file, so any process can give one. The daemon looks only at whether that time
//! has changed, and counts the silence itself. So time asleep, paused or with no daemon does not count.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::error::Result;
use super::in_process::InProcess;
use super::local_roles::Reader;
use super::swarm::Swarm;
use super::transition::Mail;
use super::{Mailbox, Patience, pause};
use crate::handoff::{RoleName, WorkerName};
use crate::queue::send::notices;
use crate::queue::work::pools;
use crate::queue::work::put_back::{Attempt, put_back};
use crate::store::{Entry, if_present};
use crate::sys::text::{printable_path, span};

/// Who has given a sign of life.
#[derive(Clone, Copy)]
pub enum Sign<'a> {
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
pub fn heartbeat(mailbox: &Mailbox) -> Option<Duration> {
    const SHORTEST: Duration = Duration::from_millis(10);
    const LONGEST: Duration = Duration::from_secs(30);
    let roles = mailbox.roles();
    let limit = roles.settings.tasks.stale_after.filter(|_| roles.policy.supervises)?;
    Some((limit / 8).clamp(SHORTEST, LONGEST))
}

/// A sign that is lost does no more harm than one that was not given, so this cannot fail.
pub fn give(mailbox: &Mailbox, sign: Sign) {
    let touch = || work_of(mailbox, sign)?.iter().try_for_each(|path| mailbox.store.disk().touch(path));
    if heartbeat(mailbox).is_some()
        && let Err(error) = if_present(touch())
    {
        log::warn!("cannot record a sign of life in {}: {error}", mailbox.path().display());
    }
}

fn work_of(mailbox: &Mailbox, sign: Sign) -> io::Result<Vec<PathBuf>> {
    let mut all = mailbox.inspect()?.assignments()?;
    match sign {
        Sign::Reader(reader) => all.retain(|(holder, _)| holder == reader),
        Sign::Wait(role) => all.retain(|(holder, _)| holder.role == *role),
        Sign::Send { role, question } => {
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

#[derive(Clone, Copy)]
struct Silence {
    last_sign: SystemTime,
    length: Duration,
}

/// How long the reader of each task or batch has been silent.
#[derive(Default)]
pub struct Silences {
    /// By worktree and path.
    of_work: HashMap<(PathBuf, PathBuf), Silence>,
    /// `None` while nothing is in process.
    last_look: Option<Instant>,
}

impl Silences {
    /// Puts back what has gone stale. Returns when to look again, unless there is nothing to time.
    pub fn look(&mut self, swarm: &Swarm) -> Option<Instant> {
        let gap = swarm.mailboxes().find_map(|mailbox| heartbeat(mailbox));
        let Some((gap, limit)) = gap.zip(swarm.project.settings.tasks.stale_after) else {
            *self = Self::default();
            return None;
        };
        let now = swarm.clock.instant();
        if let Some(due) = self.last_look.map(|last| last + gap).filter(|&due| now < due) {
            return Some(due);
        }
        // A look that is very late means that this process was suspended.
        let passed = self.last_look.map_or(Duration::ZERO, |last| swarm.clock.since(last).min(gap * 4));
        let (earlier, mut has_trouble) = (std::mem::take(&mut self.of_work), false);
        for mailbox in swarm.mailboxes().filter(|mailbox| mailbox.has_agents()) {
            if let Err(error) = self.look_at(swarm, mailbox, &earlier, (passed, limit)) {
                log::debug!("cannot look for stale work in {}: {error}", mailbox.path().display());
                has_trouble |= !error.is_absence();
            }
        }
        self.last_look = (has_trouble || !self.of_work.is_empty()).then_some(now);
        self.last_look.map(|last| last + gap)
    }

    fn look_at(
        &mut self,
        swarm: &Swarm,
        mailbox: &Mailbox,
        earlier: &HashMap<(PathBuf, PathBuf), Silence>,
        (passed, limit): (Duration, Duration),
    ) -> Result<()> {
        let (assignments, mut stale) = (mailbox.inspect()?.assignments()?, Vec::new());
        for (reader, path) in assignments {
            let Some(stat) = mailbox.store.stat(&path)? else { continue };
            let key = (mailbox.worktree.clone(), path.clone());
            let length = match earlier.get(&key).filter(|silence| silence.last_sign == stat.modified) {
                Some(silence) if pause::is_paused(mailbox, &reader.role)? => silence.length,
                Some(silence) => silence.length + passed,
                None => Duration::ZERO,
            };
            self.of_work.insert(key, Silence { last_sign: stat.modified, length });
            stale.extend((length >= limit).then_some((path, stat.modified)));
        }
        // One task that cannot be put back must not keep the others.
        let taken: Vec<Result<()>> =
            stale.iter().map(|(path, sign)| take_away(swarm, mailbox, path, *sign, limit)).collect();
        taken.into_iter().collect()
    }
}

pub(in crate::queue) fn take_away(
    swarm: &Swarm,
    mailbox: &Mailbox,
    path: &Path,
    last_sign: SystemTime,
    limit: Duration,
) -> Result<()> {
    let mut locked = mailbox.lock(Patience::Brief)?;
    if locked.store.stat(path)?.is_none_or(|stat| stat.modified != last_sign) {
        return Ok(());
    }
    let why = format!("its reader gave no sign of life for {}", span(limit));
    let mail = if matches!(Entry::of(path), Entry::Batch(_)) { Mail::Batch(path) } else { Mail::File(path) };
    let failed = put_back(&mut locked, mail, &Attempt { why: Some(why.clone()), default_limit: None })?;
    drop(locked);
    log::warn!("{} was taken away: {why}", printable_path(mailbox.path().join(path)));
    notices::try_to_send(swarm, mailbox, &failed, false);
    pools::try_to_give_back(swarm, mailbox);
    Ok(())
}
