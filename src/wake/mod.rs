//! Waking agents, on threads that delivery never waits for. Wake-ups follow the state of the queue.

mod channel;
mod schedule;
pub mod tmux;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::channel::Channel;
use self::schedule::{Call, Observation, Outcome, Schedule};
use crate::handoff::RoleName;
use crate::project::Role;
use crate::queue::{Mailbox, Queue, Swarm};

/// Long enough for a blocked reader to claim its mail, and for a burst of changes to be looked at once.
const SETTLE: Duration = Duration::from_millis(30);

/// What is wrong with waking each role, for `status` and `doctor`.
#[derive(Default)]
pub struct Troubles(Mutex<BTreeMap<RoleName, String>>);

impl Troubles {
    pub fn all(&self) -> BTreeMap<RoleName, String> {
        self.0.lock().clone()
    }
}

/// Wakes the roles of `queue` for as long as the process lives.
pub fn run(queue: &Arc<Queue>, troubles: &Troubles) -> ! {
    let mut sleepers: HashMap<RoleName, Sleeper> = HashMap::new();
    let mut last_channel = None;
    loop {
        let heard = queue.bell().rings();
        let swarm = queue.swarm();
        // `git clean` takes `tmux-socket` together with `roles.tsv`, and the last of each stays in force.
        let was_cleaned = || swarm.project.settings.delivers_itself() && !swarm.project.checkout.roles_file().exists();
        let channel = Channel::of(&swarm.project).or_else(|| last_channel.clone().filter(|_| was_cleaned()));
        last_channel = channel.clone().or(last_channel);
        sleepers.retain(|role, _| channel.is_some() && swarm.mailbox_of(role).is_some());
        if let Some(channel) = &channel {
            for (role, mailbox) in swarm.roles() {
                let sleeper = sleepers.entry(role.name.clone()).or_default();
                sleeper.catch_up(&swarm, role, mailbox);
                sleeper.call_if_due(queue, channel, role, mailbox.is_mounted());
            }
        }
        *troubles.0.lock() =
            sleepers.iter().filter_map(|(role, sleeper)| Some((role.clone(), sleeper.schedule.trouble()?))).collect();
        let idle = sleepers.values().filter(|sleeper| sleeper.under_way.is_none());
        let deadline = idle.filter_map(|sleeper| sleeper.schedule.next()).map(|(due, _)| due).min();
        drop(swarm);
        queue.bell().wait(heard, deadline);
        thread::sleep(SETTLE);
    }
}

#[derive(Default)]
struct Sleeper {
    schedule: Schedule,
    seen_version: Option<u64>,
    under_way: Option<(Call, Receiver<Outcome>)>,
}

impl Sleeper {
    fn catch_up(&mut self, swarm: &Swarm, role: &Role, mailbox: &Mailbox) {
        if let Some((call, outcome)) = &self.under_way
            && let Ok(outcome) = outcome.try_recv()
        {
            match &outcome {
                Outcome::Done => log::info!("{}: woken", role.name),
                Outcome::Failed(cause) => log::warn!("{}: cannot be woken: {cause}", role.name),
                Outcome::PaneInUse => {}
            }
            self.schedule.record(*call, outcome, Instant::now());
            self.under_way = None;
        }
        let is_due = self.schedule.next().is_some_and(|(due, _)| due <= Instant::now());
        let version = mailbox.version();
        if self.seen_version.replace(version) != Some(version) || is_due {
            // A mailbox that cannot be read has nothing that its agent could claim.
            self.schedule.observe(&observe(swarm, &role.name, mailbox).unwrap_or_default(), Instant::now());
        }
    }

    /// Each call gets a thread, so that one hung pane delays no other role.
    fn call_if_due(&mut self, queue: &Arc<Queue>, way: &Channel, role: &Role, is_mounted: bool) {
        let due = self.schedule.next().filter(|&(due, _)| due <= Instant::now() && self.under_way.is_none());
        let Some((_, call)) = due else { return };
        let (report, outcome) = channel();
        let (queue, way, role) = (queue.clone(), way.clone(), role.clone());
        let spawned = thread::Builder::new().name("wake-call".to_owned()).spawn(move || {
            let _role_is_gone = report.send(way.wake(&role, call.reason, is_mounted));
            queue.bell().ring();
        });
        match spawned {
            Ok(_) => self.under_way = Some((call, outcome)),
            Err(error) => self.schedule.record(call, Outcome::Failed(error.to_string()), Instant::now()),
        }
    }
}

fn observe(swarm: &Swarm, role: &RoleName, mailbox: &Mailbox) -> io::Result<Observation> {
    let mut locked = mailbox.inspect()?;
    let has_mail = locked.waiting_count(role)? > 0 && !mailbox.has_listener(role);
    let is_working = has_mail && locked.assignments()?.iter().any(|work| work.reader.role == *role);
    let departures = locked.departures(role);
    drop(locked);
    let unsent =
        swarm.unsent(mailbox)?.iter().map(|entry| (entry.since, entry.since.elapsed().unwrap_or_default())).collect();
    Ok(Observation { has_mail, is_working, departures, unsent })
}
