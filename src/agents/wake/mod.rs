//! Wakes agents that have mail waiting. This runs on background threads, so it never delays delivery.

mod channel;
mod schedule;
mod screen;
pub mod tmux;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::Mutex;

pub use self::channel::{COMMAND_TIMEOUT, WakeChannel, message};
pub use self::schedule::WakeReason;
use self::schedule::{MailboxView, WakeResult, WakeSchedule, WakeUp};
use crate::handoff::{RoleName, name};
use crate::project::Role;
use crate::queue::follow::{handoffd_queue, urgent};
use crate::queue::mailbox::pause;
use crate::queue::send::unsent;
use crate::queue::work::{claim, pools};
use crate::queue::{Mailbox, Queue, Reader, Swarm, UrgentFilter};
use crate::store::if_present;

/// The delay before rechecking mailboxes. It merges bursts of changes, and lets a waiting reader claim first.
const DEBOUNCE: Duration = Duration::from_millis(30);
const CHECK_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The current problem with waking each role, for `status` and `doctor`.
#[derive(Default)]
pub struct WakeErrors(Mutex<BTreeMap<RoleName, String>>);

impl WakeErrors {
    pub fn all(&self) -> BTreeMap<RoleName, String> {
        self.0.lock().clone()
    }
}

/// Watches the queue forever, and wakes each role's agent when it has mail to handle.
pub fn run(queue: &Arc<Queue>, errors: &WakeErrors) -> ! {
    let mut wakers = HashMap::<RoleName, RoleWaker>::new();
    let mut woken_by_pool = BTreeMap::new();
    loop {
        let change_count = queue.changes().count();
        let swarm = queue.swarm();
        wakers.retain(|role, _| swarm.mailbox_of(role).is_some());
        wakers.iter_mut().for_each(|(role, waker)| waker.collect_result(role, swarm.clock.instant()));
        woken_by_pool = members_to_wake(&swarm, &woken_by_pool, &wakers);
        for (role, mailbox) in swarm.roles() {
            let waker = wakers.entry(role.name.clone()).or_default();
            waker.refresh(&swarm, role, mailbox, woken_by_pool.values().any(|members| members.contains(&role.name)));
            waker.wake_if_due(queue, &swarm, role, mailbox.is_mounted());
        }
        let problems = wakers.iter().filter_map(|(role, waker)| Some((role.clone(), waker.schedule.problem()?)));
        let problems: BTreeMap<RoleName, String> = problems.collect();
        if std::mem::replace(&mut *errors.0.lock(), problems.clone()) != problems {
            queue.changes().raise();
        }
        let deadline = wakers.values().filter_map(RoleWaker::next_due).min();
        drop(swarm);
        queue.changes().wait(change_count, deadline.map(|due| due.saturating_duration_since(queue.clock().instant())));
        queue.clock().sleep(DEBOUNCE);
    }
}

#[derive(Default)]
struct RoleWaker {
    schedule: WakeSchedule,
    /// The inputs of the last check, to skip a needless one: the mailbox version, and whether pool mail was waiting.
    seen: Option<(u64, bool)>,
    /// When to read the mailbox again, after a failed read.
    retry_check_at: Option<Instant>,
    in_flight: Option<(WakeUp, Receiver<WakeResult>)>,
}

impl RoleWaker {
    fn next_due(&self) -> Option<Instant> {
        let due = if self.in_flight.is_none() { self.schedule.next() } else { None };
        due.map(|(due, _)| due).into_iter().chain(self.retry_check_at).min()
    }

    fn collect_result(&mut self, role: &RoleName, now: Instant) {
        if let Some((wake_up, result)) = &self.in_flight
            && let Ok(result) = result.try_recv()
        {
            match &result {
                WakeResult::Done => log::info!("{role}: woken"),
                WakeResult::Failed(cause) => log::warn!("{role}: cannot be woken: {cause}"),
                WakeResult::Postponed(_) => {}
            }
            self.schedule.record(*wake_up, result, now);
            self.in_flight = None;
        }
    }

    fn refresh(&mut self, swarm: &Swarm, role: &Role, mailbox: &Mailbox, has_pool_mail: bool) {
        let now = swarm.clock.instant();
        let is_due = self.next_due().is_some_and(|due| due <= now);
        // With a SwarmForge task board, track all mailboxes: an approval in another one can give this role work.
        let version = if swarm.policy.has_board { swarm.version() } else { mailbox.version() };
        let state = (version, has_pool_mail);
        if self.seen.replace(state) == Some(state) && !is_due {
            return;
        }
        // Read the mailbox only if the role can be woken. A missing one is empty; a read error keeps the last view.
        let can_be_woken = WakeChannel::of(swarm, role).is_some();
        let view = if can_be_woken { if_present(observe(swarm, &role.name, mailbox, has_pool_mail)) } else { Ok(None) };
        self.retry_check_at = view.is_err().then(|| now + CHECK_RETRY_DELAY);
        if let Ok(view) = view {
            self.schedule.observe(&view.unwrap_or_default(), now);
        }
    }

    /// Starts the role's wake-up if one is due, on its own thread so that a hung pane delays no other role.
    fn wake_if_due(&mut self, queue: &Arc<Queue>, swarm: &Swarm, role: &Role, is_mounted: bool) {
        let now = queue.clock().instant();
        let due = self.schedule.next().filter(|&(due, _)| due <= now && self.in_flight.is_none());
        let Some((_, wake_up)) = due else { return };
        let Some(wake_channel) = WakeChannel::of(swarm, role) else { return };
        let (sender, result) = channel();
        let queue = queue.clone();
        let spawned = thread::Builder::new().name("wake-call".to_owned()).spawn(move || {
            // Ignore a send error, which only means that the role has been removed meanwhile.
            let _ = sender.send(wake_channel.wake(wake_up, is_mounted));
            queue.changes().raise();
        });
        match spawned {
            Ok(_) => self.in_flight = Some((wake_up, result)),
            Err(error) => self.schedule.record(wake_up, WakeResult::Failed(error.to_string()), now),
        }
    }
}

fn observe(swarm: &Swarm, role: &RoleName, mailbox: &Mailbox, has_pool_mail: bool) -> io::Result<MailboxView> {
    let is_blocked = !handoffd_queue::sends_blocking_claims(swarm, role)?.is_empty();
    let mut index = mailbox.index()?;
    if pause::is_paused(mailbox, role)? {
        return Ok(MailboxView::default());
    }
    let has_mail = (has_pool_mail || index.waiting_count(role)? > 0) && !mailbox.has_listener(role) && !is_blocked;
    let is_working = has_mail && index.is_working(role)?;
    let claim_count = index.taken_count(role);
    drop(index);
    let unsent = unsent::list(swarm, mailbox)?.iter().map(|it| (it.since, swarm.clock.age_of(it.since))).collect();
    // List this reader's urgent mail. If it is idle, list only cancellations: the ordinary wake-up covers the rest.
    let reader = Reader { role: role.clone(), worker: None };
    let filter = if is_working { UrgentFilter::Unshown } else { UrgentFilter::UnshownCancellations };
    let urgent = urgent::list(mailbox, &reader, filter)?;
    let urgent = urgent.paths().map(|path| name::fingerprint(path.as_os_str().as_encoded_bytes())).collect();
    let is_woken_by_other_daemon = !swarm.policy.we_deliver();
    Ok(MailboxView { has_mail, is_working, is_woken_by_other_daemon, claim_count, unsent, urgent })
}

type MembersByPool = BTreeMap<RoleName, Vec<RoleName>>;

/// Chooses one free pool member to wake per waiting handoff, plus a substitute for each unresponsive member.
fn members_to_wake(swarm: &Swarm, earlier: &MembersByPool, wakers: &HashMap<RoleName, RoleWaker>) -> MembersByPool {
    let mut chosen = MembersByPool::new();
    for (name, members) in &swarm.project.settings.pools {
        let Some(pool) = swarm.mailbox_of(name) else { continue };
        // Wake one member per handoff, minus the readers already waiting. If the pool is unreadable, assume one.
        let mut wanted = pools::count_in_pool(pool, name).unwrap_or(1).saturating_sub(pool.listener_count());
        // Order the members so that those chosen last time are chosen first again.
        let mut in_order: Vec<&RoleName> = members.iter().collect();
        let earlier_turn = |member: &RoleName| earlier.get(name)?.iter().position(|woken| woken == member);
        in_order.sort_by_key(|member| earlier_turn(member).unwrap_or(usize::MAX));
        for member in in_order {
            if wanted > 0
                && !chosen.values().any(|members| members.contains(member))
                && let (Ok(role), Some(mailbox)) = (swarm.project.role(member), swarm.mailbox_of(member))
                && is_available(swarm, role, mailbox).unwrap_or(false)
            {
                wanted -= usize::from(wakers.get(member).is_none_or(|waker| !waker.schedule.is_unresponsive()));
                chosen.entry(name.clone()).or_default().push(member.clone());
            }
        }
    }
    chosen
}

/// Returns whether a member is free to take pool mail: it can be woken, and has no task or mail of its own.
fn is_available(swarm: &Swarm, role: &Role, mailbox: &Mailbox) -> io::Result<bool> {
    let mut index = mailbox.index()?;
    let is_free =
        !index.is_working(&role.name)? && index.waiting_count(&role.name)? == 0 && !mailbox.has_listener(&role.name);
    drop(index);
    Ok(is_free && WakeChannel::of(swarm, role).is_some() && claim::claims_available(swarm, mailbox, &role.name)? > 0)
}
