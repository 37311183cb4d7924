//! When to wake one role: a pure function of what was seen of its queue, and of the clock.

use std::time::{Duration, Instant, SystemTime};

const MAX_WAKE_UPS: u32 = 12;
const REMINDER_GAP: Duration = Duration::from_secs(15 * 60);
const PANE_RETRY: Duration = Duration::from_secs(2);
const UNSENT_GRACE: Duration = Duration::from_secs(10);

fn gap_after(wake_ups: u32) -> Duration {
    Duration::from_secs(match wake_ups {
        0 | 1 => 15,
        2 => 60,
        _ => 5 * 60,
    })
}

#[derive(Clone, Debug, Default)]
pub struct Observation {
    /// Mail waits, and no reader is blocked for it.
    pub has_mail: bool,
    pub is_working: bool,
    /// Another daemon gives the first wake-up for new mail.
    pub is_woken_already: bool,
    /// Grows with each claim, so that one made and finished between two looks still counts.
    pub departures: u64,
    /// The time and age of each unsent entry, oldest first.
    pub unsent: Vec<(SystemTime, Duration)>,
    /// A number for each urgent handoff or cancellation that a busy reader has not been shown.
    pub urgent: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Mail,
    Unsent,
    Urgent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub reason: Reason,
    /// Whether an earlier call about the same mail has led to no claim.
    pub is_repeat: bool,
    episode: u64,
    /// The newest unsent entry that this call covers.
    unsent_up_to: Option<SystemTime>,
    urgent_count: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// Typing would do harm now, for this reason.
    Held(String),
    Failed(String),
}

/// A stretch of time in which the role has the same mail to attend to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Situation {
    is_working: bool,
    departures: u64,
}

#[derive(Debug, Default)]
pub struct Schedule {
    situation: Option<Situation>,
    episode: u64,
    wake_ups: u32,
    mail_due: Option<Instant>,
    unsent_due: Option<Instant>,
    newest_unsent: Option<SystemTime>,
    told_up_to: Option<SystemTime>,
    urgent_due: Option<Instant>,
    urgent: Vec<u64>,
    /// How often something urgent has come.
    urgent_count: u64,
    not_before: Option<Instant>,
    last_outcome: Option<Outcome>,
}

impl Schedule {
    pub fn observe(&mut self, seen: &Observation, now: Instant) {
        let situation = seen.has_mail.then_some(Situation { is_working: seen.is_working, departures: seen.departures });
        if situation != self.situation {
            (self.situation, self.wake_ups, self.last_outcome) = (situation, 0, None);
            self.episode += 1;
            self.mail_due = situation.map(|situation| match (situation.is_working, seen.is_woken_already) {
                (true, _) => now + REMINDER_GAP,
                (false, true) => now + gap_after(1),
                (false, false) => now,
            });
        }
        let untold = seen.unsent.iter().find(|(since, _)| Some(*since) > self.told_up_to);
        self.unsent_due = untold.map(|&(_, age)| now + UNSENT_GRACE.saturating_sub(age));
        self.newest_unsent = seen.unsent.last().map(|&(since, _)| since);
        if seen.urgent.iter().any(|one| !self.urgent.contains(one)) {
            (self.urgent_due, self.urgent_count) = (Some(now), self.urgent_count + 1);
        }
        self.urgent_due.take_if(|_| seen.urgent.is_empty());
        self.urgent.clone_from(&seen.urgent);
        if situation.is_none() && seen.unsent.is_empty() && seen.urgent.is_empty() {
            self.last_outcome = None;
        }
    }

    /// The next call, and when it is due.
    pub fn next(&self) -> Option<(Instant, Call)> {
        let calls =
            [(self.mail_due, Reason::Mail), (self.unsent_due, Reason::Unsent), (self.urgent_due, Reason::Urgent)];
        let (due, reason) =
            calls.into_iter().filter_map(|(due, reason)| Some((due?, reason))).min_by_key(|&(due, _)| due)?;
        Some((
            self.not_before.map_or(due, |time| due.max(time)),
            Call {
                reason,
                is_repeat: reason == Reason::Mail && self.wake_ups > 0,
                episode: self.episode,
                unsent_up_to: self.newest_unsent,
                urgent_count: self.urgent_count,
            },
        ))
    }

    pub fn record(&mut self, call: Call, outcome: Outcome, now: Instant) {
        match (call.reason, &outcome) {
            (_, Outcome::Held(_)) => self.not_before = Some(now + PANE_RETRY),
            (Reason::Unsent, _) => (self.told_up_to, self.unsent_due) = (call.unsent_up_to, None),
            (Reason::Urgent, _) => _ = self.urgent_due.take_if(|_| call.urgent_count == self.urgent_count),
            // The role moved on while it was being called.
            (Reason::Mail, _) if call.episode != self.episode => return,
            (Reason::Mail, _) if self.situation.is_some_and(|situation| situation.is_working) => {
                self.mail_due = Some(now + REMINDER_GAP)
            }
            (Reason::Mail, _) => {
                self.wake_ups += 1;
                self.mail_due = (self.wake_ups < MAX_WAKE_UPS).then(|| now + gap_after(self.wake_ups));
            }
        }
        self.last_outcome = Some(outcome);
    }

    /// Whether a wake-up for the present mail has been held, has failed, or has had to be repeated.
    pub fn is_slow(&self) -> bool {
        self.wake_ups > 1 || matches!(self.last_outcome, Some(Outcome::Held(_) | Outcome::Failed(_)))
    }

    pub fn trouble(&self) -> Option<String> {
        match self.last_outcome.as_ref()? {
            Outcome::Failed(cause) => Some(format!("the wake-up failed: {cause}")),
            Outcome::Held(reason) => Some(format!("the wake-up waits, since {reason}")),
            Outcome::Done if self.wake_ups >= MAX_WAKE_UPS => {
                Some(format!("it has not claimed its mail after {MAX_WAKE_UPS} wake-ups"))
            }
            Outcome::Done => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Run {
        schedule: Schedule,
        start: Instant,
        now: Instant,
    }

    impl Run {
        fn seeing(seen: &Observation) -> Self {
            let start = Instant::now();
            let mut run = Self { schedule: Schedule::default(), start, now: start };
            run.see(seen);
            run
        }

        fn see(&mut self, seen: &Observation) {
            self.schedule.observe(seen, self.now);
        }

        /// The seconds at which up to `most` calls are made, each with `outcome`.
        fn calls(&mut self, most: usize, outcome: &Outcome) -> Vec<u64> {
            let call = || {
                let (due, call) = self.schedule.next()?;
                self.now = due.max(self.now);
                self.schedule.record(call, outcome.clone(), self.now);
                Some((self.now - self.start).as_secs())
            };
            std::iter::from_fn(call).take(most).collect()
        }
    }

    fn mail() -> Observation {
        Observation { has_mail: true, ..Observation::default() }
    }

    #[test]
    fn an_idle_role_is_woken_twelve_times_and_then_reported() {
        let mut run = Run::seeing(&mail());
        assert_eq!(run.calls(99, &Outcome::Done), [0, 15, 75, 375, 675, 975, 1275, 1575, 1875, 2175, 2475, 2775]);
        assert!(run.schedule.trouble().unwrap().contains("12 wake-ups"));
        run.see(&Observation::default());
        assert_eq!((run.schedule.next(), run.schedule.trouble()), (None, None));
    }

    #[test]
    fn a_busy_role_is_told_once_of_each_urgent_handoff() {
        let urgent = |numbers: &[u64]| Observation { urgent: numbers.to_vec(), ..Observation::default() };
        let mut run = Run::seeing(&urgent(&[1]));
        assert_eq!(run.calls(9, &Outcome::Done), [0]);
        run.see(&urgent(&[1]));
        assert_eq!(run.schedule.next(), None);
        run.see(&urgent(&[1, 2]));
        assert_eq!(run.calls(9, &Outcome::Done), [0]);
    }

    #[test]
    fn another_daemons_wake_up_is_only_repeated() {
        assert_eq!(Run::seeing(&Observation { is_woken_already: true, ..mail() }).calls(2, &Outcome::Done), [15, 30]);
    }

    #[test]
    fn a_burst_is_one_wake_up() {
        let mut run = Run::seeing(&mail());
        run.calls(1, &Outcome::Done);
        run.see(&mail());
        assert_eq!(run.calls(1, &Outcome::Done), [15]);
    }

    #[test]
    fn a_working_role_is_reminded_each_quarter_hour_and_woken_when_it_finishes() {
        let mut run = Run::seeing(&Observation { is_working: true, ..mail() });
        assert_eq!(run.calls(20, &Outcome::Done), (1..=20).map(|n| n * 900).collect::<Vec<_>>());
        run.see(&mail());
        assert_eq!(run.calls(2, &Outcome::Done), [18_000, 18_015]);
    }

    #[test]
    fn a_task_done_between_two_looks_starts_the_schedule_again() {
        let mut run = Run::seeing(&mail());
        run.calls(3, &Outcome::Done);
        run.see(&Observation { departures: 1, ..mail() });
        assert_eq!(run.calls(2, &Outcome::Done), [75, 90]);
    }

    #[test]
    fn a_call_that_ends_after_the_claim_does_not_count_for_the_next_mail() {
        let mut run = Run::seeing(&mail());
        let (_, late) = run.schedule.next().unwrap();
        run.see(&Observation { departures: 1, ..mail() });
        run.schedule.record(late, Outcome::Done, run.now);
        assert_eq!(run.calls(1, &Outcome::Done), [0]);
    }

    #[test]
    fn a_scrolled_pane_is_tried_every_two_seconds_without_using_up_wake_ups() {
        let mut run = Run::seeing(&mail());
        assert_eq!(
            run.calls(50, &Outcome::Held("it is in copy mode".to_owned())),
            (0..50).map(|n| n * 2).collect::<Vec<_>>()
        );
        assert_eq!(run.calls(99, &Outcome::Done).len(), 12);
    }

    #[test]
    fn a_failure_is_reported_until_a_wake_up_works() {
        let mut run = Run::seeing(&mail());
        run.calls(1, &Outcome::Failed("no session".to_owned()));
        assert!(run.schedule.trouble().unwrap().contains("no session"));
        assert_eq!((run.calls(1, &Outcome::Done), run.schedule.trouble()), (vec![15], None));
    }

    #[test]
    fn a_sender_is_told_once_of_each_unsent_entry_when_it_is_ten_seconds_old() {
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        let unsent = |entries: &[(u64, u64)]| Observation {
            unsent: entries.iter().map(|&(since, age)| (at(since), Duration::from_secs(age))).collect(),
            ..Observation::default()
        };
        let mut run = Run::seeing(&unsent(&[(100, 3)]));
        assert_eq!(run.calls(9, &Outcome::Done), [7]);
        run.see(&unsent(&[(100, 10)]));
        assert_eq!(run.schedule.next(), None);
        run.see(&unsent(&[(100, 10), (110, 0)]));
        assert_eq!(run.calls(9, &Outcome::Done), [17]);
    }
}
