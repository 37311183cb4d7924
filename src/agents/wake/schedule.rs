//! Decides when to wake one role, from views of its mailbox and the clock. Nothing here does I/O.

use std::time::{Duration, Instant, SystemTime};

const MAX_WAKE_UPS: u32 = 12;
const REMINDER_INTERVAL: Duration = Duration::from_secs(15 * 60);
const POSTPONE_DELAY: Duration = Duration::from_secs(2);
const UNSENT_GRACE: Duration = Duration::from_secs(10);

/// Returns the delay before the next wake-up, given how many `wake_ups` have gone unanswered.
fn wake_retry_delay(wake_ups: u32) -> Duration {
    Duration::from_secs(match wake_ups {
        0 | 1 => 15,
        2 => 60,
        _ => 5 * 60,
    })
}

#[derive(Clone, Debug, Default)]
pub struct MailboxView {
    /// Whether the role has waiting mail and no reader is already listening for it.
    pub has_mail: bool,
    pub is_working: bool,
    /// Whether SwarmForge's daemon sends the first wake-up for new mail, leaving only the repeats to handoff-fs.
    pub is_woken_by_other_daemon: bool,
    /// How many claims the role has made. This reveals a task that was claimed and finished between two checks.
    pub claim_count: u64,
    /// The timestamp and age of each draft that has not been sent, oldest first.
    pub unsent: Vec<(SystemTime, Duration)>,
    /// A hash of each urgent handoff or cancellation that a busy reader has not been shown.
    pub urgent: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WakeReason {
    Mail,
    Unsent,
    Urgent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WakeUp {
    pub reason: WakeReason,
    /// Whether an earlier wake-up for the same mail led to no claim.
    pub is_repeat: bool,
    restart_count: u64,
    /// The timestamp of the newest unsent draft when this wake-up was scheduled.
    newest_unsent: Option<SystemTime>,
    urgent_count: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WakeResult {
    Done,
    /// The wake-up was put off because typing into the pane is unsafe now. The string says why.
    Postponed(String),
    Failed(String),
}

/// The state of a role that has mail waiting. When this state changes, the wake-up retries start over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct WaitingMail {
    is_working: bool,
    claim_count: u64,
}

#[derive(Debug, Default)]
pub struct WakeSchedule {
    waiting: Option<WaitingMail>,
    restart_count: u64,
    wake_ups: u32,
    mail_due: Option<Instant>,
    unsent_due: Option<Instant>,
    newest_unsent: Option<SystemTime>,
    unsent_announced: Option<SystemTime>,
    urgent_due: Option<Instant>,
    urgent: Vec<u64>,
    /// Counts arrivals of urgent mail, to detect any that arrives during a wake-up.
    urgent_count: u64,
    not_before: Option<Instant>,
    last_result: Option<WakeResult>,
}

impl WakeSchedule {
    pub fn observe(&mut self, view: &MailboxView, now: Instant) {
        let waiting =
            view.has_mail.then_some(WaitingMail { is_working: view.is_working, claim_count: view.claim_count });
        if waiting != self.waiting {
            self.waiting = waiting;
            self.wake_ups = 0;
            self.last_result = None;
            self.restart_count += 1;
            self.mail_due = waiting.map(|waiting| match (waiting.is_working, view.is_woken_by_other_daemon) {
                (true, _) => now + REMINDER_INTERVAL,
                (false, true) => now + wake_retry_delay(1),
                (false, false) => now,
            });
        }
        let unannounced = view.unsent.iter().find(|(since, _)| Some(*since) > self.unsent_announced);
        self.unsent_due = unannounced.map(|&(_, age)| now + UNSENT_GRACE.saturating_sub(age));
        self.newest_unsent = view.unsent.last().map(|&(since, _)| since);
        if view.urgent.iter().any(|hash| !self.urgent.contains(hash)) {
            self.urgent_due = Some(now);
            self.urgent_count += 1;
        } else if view.urgent.is_empty() {
            self.urgent_due = None;
        }
        self.urgent.clone_from(&view.urgent);
        if waiting.is_none() && view.unsent.is_empty() && view.urgent.is_empty() {
            self.last_result = None;
        }
    }

    pub fn next(&self) -> Option<(Instant, WakeUp)> {
        let mail = self.mail_due.map(|due| (due, WakeReason::Mail));
        let unsent = self.unsent_due.map(|due| (due, WakeReason::Unsent));
        let urgent = self.urgent_due.map(|due| (due, WakeReason::Urgent));
        let (due, reason) = [mail, unsent, urgent].into_iter().flatten().min_by_key(|&(due, _)| due)?;
        let is_repeat = reason == WakeReason::Mail && self.wake_ups > 0;
        let Self { restart_count, newest_unsent, urgent_count, .. } = *self;
        let due = self.not_before.map_or(due, |time| due.max(time));
        Some((due, WakeUp { reason, is_repeat, restart_count, newest_unsent, urgent_count }))
    }

    pub fn record(&mut self, wake_up: WakeUp, result: WakeResult, now: Instant) {
        let is_working = self.waiting.is_some_and(|waiting| waiting.is_working);
        match (wake_up.reason, &result) {
            (_, WakeResult::Postponed(_)) => self.not_before = Some(now + POSTPONE_DELAY),
            (WakeReason::Unsent, _) => {
                self.unsent_announced = wake_up.newest_unsent;
                self.unsent_due = None;
            }
            (WakeReason::Urgent, _) if wake_up.urgent_count == self.urgent_count => self.urgent_due = None,
            // More urgent mail arrived during the wake-up, so another is due.
            (WakeReason::Urgent, _) => {}
            // Ignore a stale result: the role claimed or finished mail while the wake-up was running.
            (WakeReason::Mail, _) if wake_up.restart_count != self.restart_count => return,
            (WakeReason::Mail, _) if is_working => self.mail_due = Some(now + REMINDER_INTERVAL),
            (WakeReason::Mail, _) => {
                self.wake_ups += 1;
                self.mail_due = (self.wake_ups < MAX_WAKE_UPS).then(|| now + wake_retry_delay(self.wake_ups));
            }
        }
        self.last_result = Some(result);
    }

    /// Returns whether a wake-up for the waiting mail was postponed, failed, or had to be repeated.
    pub fn is_unresponsive(&self) -> bool {
        self.wake_ups > 1 || matches!(self.last_result, Some(WakeResult::Postponed(_) | WakeResult::Failed(_)))
    }

    pub fn problem(&self) -> Option<String> {
        match self.last_result.as_ref()? {
            WakeResult::Failed(cause) => Some(format!("the wake-up failed: {cause}")),
            WakeResult::Postponed(reason) => Some(format!("the wake-up waits, since {reason}")),
            WakeResult::Done if self.wake_ups >= MAX_WAKE_UPS => {
                Some(format!("it has not claimed its mail after {MAX_WAKE_UPS} wake-ups"))
            }
            WakeResult::Done => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Run {
        schedule: WakeSchedule,
        start: Instant,
        now: Instant,
    }

    impl Run {
        fn seeing(view: &MailboxView) -> Self {
            let start = Instant::now();
            let mut run = Self { schedule: WakeSchedule::default(), start, now: start };
            run.see(view);
            run
        }

        fn see(&mut self, view: &MailboxView) {
            self.schedule.observe(view, self.now);
        }

        /// The seconds at which up to `most` calls are made, each with `outcome`.
        fn calls(&mut self, most: usize, result: &WakeResult) -> Vec<u64> {
            let wake_up = || {
                let (due, wake_up) = self.schedule.next()?;
                self.now = due.max(self.now);
                self.schedule.record(wake_up, result.clone(), self.now);
                Some((self.now - self.start).as_secs())
            };
            std::iter::from_fn(wake_up).take(most).collect()
        }
    }

    fn mail() -> MailboxView {
        MailboxView { has_mail: true, ..MailboxView::default() }
    }

    #[test]
    fn an_idle_role_is_woken_twelve_times_and_then_reported() {
        let mut run = Run::seeing(&mail());
        assert_eq!(run.calls(99, &WakeResult::Done), [0, 15, 75, 375, 675, 975, 1275, 1575, 1875, 2175, 2475, 2775]);
        assert!(run.schedule.problem().unwrap().contains("12 wake-ups"));
        run.see(&MailboxView::default());
        assert_eq!((run.schedule.next(), run.schedule.problem()), (None, None));
    }

    #[test]
    fn a_busy_role_is_told_once_of_each_urgent_handoff() {
        let urgent = |numbers: &[u64]| MailboxView { urgent: numbers.to_vec(), ..MailboxView::default() };
        let mut run = Run::seeing(&urgent(&[1]));
        assert_eq!(run.calls(9, &WakeResult::Done), [0]);
        run.see(&urgent(&[1]));
        assert_eq!(run.schedule.next(), None);
        run.see(&urgent(&[1, 2]));
        assert_eq!(run.calls(9, &WakeResult::Done), [0]);
    }

    #[test]
    fn another_daemons_wake_up_is_only_repeated() {
        assert_eq!(
            Run::seeing(&MailboxView { is_woken_by_other_daemon: true, ..mail() }).calls(2, &WakeResult::Done),
            [15, 30]
        );
    }

    #[test]
    fn a_burst_is_one_wake_up() {
        let mut run = Run::seeing(&mail());
        run.calls(1, &WakeResult::Done);
        run.see(&mail());
        assert_eq!(run.calls(1, &WakeResult::Done), [15]);
    }

    #[test]
    fn a_working_role_is_reminded_each_quarter_hour_and_woken_when_it_finishes() {
        let mut run = Run::seeing(&MailboxView { is_working: true, ..mail() });
        assert_eq!(run.calls(20, &WakeResult::Done), (1..=20).map(|n| n * 900).collect::<Vec<_>>());
        run.see(&mail());
        assert_eq!(run.calls(2, &WakeResult::Done), [18_000, 18_015]);
    }

    #[test]
    fn a_task_done_between_two_looks_starts_the_schedule_again() {
        let mut run = Run::seeing(&mail());
        run.calls(3, &WakeResult::Done);
        run.see(&MailboxView { claim_count: 1, ..mail() });
        assert_eq!(run.calls(2, &WakeResult::Done), [75, 90]);
    }

    #[test]
    fn a_call_that_ends_after_the_claim_does_not_count_for_the_next_mail() {
        let mut run = Run::seeing(&mail());
        let (_, late) = run.schedule.next().unwrap();
        run.see(&MailboxView { claim_count: 1, ..mail() });
        run.schedule.record(late, WakeResult::Done, run.now);
        assert_eq!(run.calls(1, &WakeResult::Done), [0]);
    }

    #[test]
    fn a_scrolled_pane_is_tried_every_two_seconds_without_using_up_wake_ups() {
        let mut run = Run::seeing(&mail());
        assert_eq!(
            run.calls(50, &WakeResult::Postponed("it is in copy mode".to_owned())),
            (0..50).map(|n| n * 2).collect::<Vec<_>>()
        );
        assert_eq!(run.calls(99, &WakeResult::Done).len(), 12);
    }

    #[test]
    fn a_failure_is_reported_until_a_wake_up_works() {
        let mut run = Run::seeing(&mail());
        run.calls(1, &WakeResult::Failed("no session".to_owned()));
        assert!(run.schedule.problem().unwrap().contains("no session"));
        assert_eq!((run.calls(1, &WakeResult::Done), run.schedule.problem()), (vec![15], None));
    }

    #[test]
    fn a_sender_is_told_once_of_each_unsent_entry_when_it_is_ten_seconds_old() {
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        let unsent = |entries: &[(u64, u64)]| MailboxView {
            unsent: entries.iter().map(|&(since, age)| (at(since), Duration::from_secs(age))).collect(),
            ..MailboxView::default()
        };
        let mut run = Run::seeing(&unsent(&[(100, 3)]));
        assert_eq!(run.calls(9, &WakeResult::Done), [7]);
        run.see(&unsent(&[(100, 10)]));
        assert_eq!(run.schedule.next(), None);
        run.see(&unsent(&[(100, 10), (110, 0)]));
        assert_eq!(run.calls(9, &WakeResult::Done), [17]);
    }
}
