//! `tasks.stale_after`: putting back the work of readers that have gone silent.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::pools;
use super::put_back::{FailedAttempt, put_back};
use crate::queue::mailbox::transition::Mail;
use crate::queue::mailbox::{LockWait, Mailbox, Result, Swarm, heartbeat, pause};
use crate::queue::send::notices;
use crate::store::Entry;
use crate::sys::text::{format_duration, printable_path};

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
        let gap = swarm.mailboxes().find_map(|mailbox| heartbeat::interval(mailbox));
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
        let (assignments, mut stale) = (mailbox.index()?.assignments()?, Vec::new());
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
    let mut locked = mailbox.lock(LockWait::Brief)?;
    if locked.store.stat(path)?.is_none_or(|stat| stat.modified != last_sign) {
        return Ok(());
    }
    let why = format!("its reader gave no sign of life for {}", format_duration(limit));
    let mail = if matches!(Entry::of(path), Entry::Batch(_)) { Mail::Batch(path) } else { Mail::File(path) };
    let failed = put_back(&mut locked, mail, &FailedAttempt { why: Some(why.clone()), default_limit: None })?;
    drop(locked);
    log::warn!("{} was taken away: {why}", printable_path(mailbox.path().join(path)));
    notices::try_to_send(swarm, mailbox, &failed, false);
    pools::try_return_to_pool(swarm, mailbox);
    Ok(())
}
