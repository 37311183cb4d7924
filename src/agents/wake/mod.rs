//! Waking agents, on threads that delivery never waits for. Wake-ups follow the state of the queue.

mod channel;
mod schedule;
mod screen;
pub mod tmux;
mod typing;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::Mutex;

pub use self::channel::{COMMAND_TIME_LIMIT, Channel, message};
pub use self::schedule::Reason;
use self::schedule::{Call, Observation, Outcome, Schedule};
use crate::handoff::{RoleName, name};
use crate::project::Role;
use crate::queue::follow::handoffd_queue;
use crate::queue::follow::urgent::{self, Which};
use crate::queue::mailbox::pause;
use crate::queue::send::unsent;
use crate::queue::work::{claim, pools};
use crate::queue::{Mailbox, Queue, Reader, Swarm};
use crate::store::if_present;

/// Long enough for a blocked reader to claim its mail, and for a burst of changes to be looked at once.
const SETTLE: Duration = Duration::from_millis(30);
const LOOK_RETRY: Duration = Duration::from_secs(1);

/// What is wrong with waking each role, for `status` and `doctor`.
#[derive(Default)]
pub struct WakeErrors(Mutex<BTreeMap<RoleName, String>>);

impl WakeErrors {
    pub fn all(&self) -> BTreeMap<RoleName, String> {
        self.0.lock().clone()
    }
}

/// Wakes the roles of `queue` for as long as the process lives.
pub fn run(queue: &Arc<Queue>, troubles: &WakeErrors) -> ! {
    let (mut sleepers, mut called) = (HashMap::<RoleName, Sleeper>::new(), Called::default());
    loop {
        let heard = queue.changes().count();
        let swarm = queue.swarm();
        sleepers.retain(|role, _| swarm.mailbox_of(role).is_some());
        sleepers.iter_mut().for_each(|(role, sleeper)| sleeper.take_outcome(role, swarm.clock.instant()));
        let for_pools =
            called.update(&swarm, |role| sleepers.get(role).is_some_and(|sleeper| sleeper.schedule.is_slow()));
        for (role, mailbox) in swarm.roles() {
            let sleeper = sleepers.entry(role.name.clone()).or_default();
            sleeper.catch_up(&swarm, role, mailbox, for_pools.contains(&role.name));
            sleeper.call_if_due(queue, &swarm, role, mailbox.is_mounted());
        }
        let now: BTreeMap<RoleName, String> =
            sleepers.iter().filter_map(|(role, sleeper)| Some((role.clone(), sleeper.schedule.trouble()?))).collect();
        if std::mem::replace(&mut *troubles.0.lock(), now.clone()) != now {
            queue.changes().raise();
        }
        let deadline = sleepers.values().filter_map(Sleeper::next_due).min();
        drop(swarm);
        queue.changes().wait(heard, deadline.map(|due| due.saturating_duration_since(queue.clock().instant())));
        queue.clock().sleep(SETTLE);
    }
}

#[derive(Default)]
struct Sleeper {
    schedule: Schedule,
    /// The mailbox's version at the last look, and whether the role was wanted by a pool.
    seen: Option<(u64, bool)>,
    /// When to look at the mailbox again, after a look that failed.
    look_again_at: Option<Instant>,
    under_way: Option<(Call, Receiver<Outcome>)>,
}

impl Sleeper {
    fn next_due(&self) -> Option<Instant> {
        let call_due = self.schedule.next().filter(|_| self.under_way.is_none()).map(|(due, _)| due);
        call_due.into_iter().chain(self.look_again_at).min()
    }

    fn take_outcome(&mut self, role: &RoleName, now: Instant) {
        if let Some((call, outcome)) = &self.under_way
            && let Ok(outcome) = outcome.try_recv()
        {
            match &outcome {
                Outcome::Done => log::info!("{role}: woken"),
                Outcome::Failed(cause) => log::warn!("{role}: cannot be woken: {cause}"),
                Outcome::Held(_) => {}
            }
            self.schedule.record(*call, outcome, now);
            self.under_way = None;
        }
    }

    fn catch_up(&mut self, swarm: &Swarm, role: &Role, mailbox: &Mailbox, is_called: bool) {
        let now = swarm.clock.instant();
        let (is_due, state) = (self.next_due().is_some_and(|due| due <= now), (version_for(swarm, mailbox), is_called));
        if self.seen.replace(state) == Some(state) && !is_due {
            return;
        }
        // A mailbox that is not there has nothing to claim. One that cannot be read may have, so what we knew stands.
        let can_be_woken = Channel::of(swarm, role).is_some();
        let looked = if can_be_woken { if_present(observe(swarm, &role.name, mailbox, is_called)) } else { Ok(None) };
        self.look_again_at = looked.is_err().then(|| now + LOOK_RETRY);
        if let Ok(seen) = looked {
            self.schedule.observe(&seen.unwrap_or_default(), now);
        }
    }

    /// Each call gets a thread, so that one hung pane delays no other role.
    fn call_if_due(&mut self, queue: &Arc<Queue>, swarm: &Swarm, role: &Role, is_mounted: bool) {
        let due = self.schedule.next().filter(|&(due, _)| due <= queue.clock().instant() && self.under_way.is_none());
        let Some((_, call)) = due else { return };
        let Some(way) = Channel::of(swarm, role) else { return };
        let (report, outcome) = channel();
        let now = queue.clock().instant();
        let queue = queue.clone();
        let spawned = thread::Builder::new().name("wake-call".to_owned()).spawn(move || {
            let _role_is_gone = report.send(way.wake(call, is_mounted));
            queue.changes().raise();
        });
        match spawned {
            Ok(_) => self.under_way = Some((call, outcome)),
            Err(error) => self.schedule.record(call, Outcome::Failed(error.to_string()), now),
        }
    }
}

/// Under a board, an approval in another mailbox can give a role work.
fn version_for(swarm: &Swarm, mailbox: &Mailbox) -> u64 {
    if swarm.policy.has_board { swarm.version() } else { mailbox.version() }
}

fn observe(swarm: &Swarm, role: &RoleName, mailbox: &Mailbox, is_called: bool) -> io::Result<Observation> {
    let is_held_up = !handoffd_queue::blocking_claims_of(swarm, role)?.is_empty();
    let mut index = mailbox.index()?;
    if pause::is_paused(mailbox, role)? {
        return Ok(Observation::default());
    }
    let has_mail = (is_called || index.waiting_count(role)? > 0) && !mailbox.has_listener(role) && !is_held_up;
    let is_working = has_mail && index.is_working(role)?;
    let departures = index.departures(role);
    drop(index);
    let unsent =
        unsent::list(swarm, mailbox)?.iter().map(|entry| (entry.since, swarm.clock.age_of(entry.since))).collect();
    // An idle reader is woken for urgent mail as for any other.
    let reader = Reader { role: role.clone(), worker: None };
    let urgent = urgent::list(mailbox, &reader, if is_working { Which::Unshown } else { Which::UnshownCancellations })?;
    let urgent = urgent.paths().map(|path| name::fingerprint(path.as_os_str().as_encoded_bytes())).collect();
    Ok(Observation { has_mail, is_working, is_woken_already: !swarm.policy.we_deliver(), departures, unsent, urgent })
}

/// By pool, the members that are being woken for it.
#[derive(Default)]
struct Called(BTreeMap<RoleName, Vec<RoleName>>);

impl Called {
    /// Returns all who are to be woken. `is_slow` tells whose wake-ups have so far come to nothing.
    fn update(&mut self, swarm: &Swarm, is_slow: impl Fn(&RoleName) -> bool) -> HashSet<RoleName> {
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
