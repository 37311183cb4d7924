//! Serving one role: claim, attempt, and see to it that the task ends.

use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::sync::mpsc::{Sender, channel};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail};

use super::Plan;
use super::attempt::{Attempt, Ended, Stop};
use super::crew::Seat;
use crate::State;
use crate::agents::presence::Serving;
use crate::cli::screen::{self, DIM, GOOD, WARNING};
use crate::handoff::header;
use crate::project::{Role, attempt_logs};
use crate::queue::Unsent;
use crate::queue::send::unsent::UnsentState;
use crate::queue::work::put_back;
use crate::service::request::{Call, Control};
use crate::service::{Agent, Error, Message, Next, WaitState, Work, print};
use crate::sys::text::{format_duration, printable, printable_path, truncated};

const DEFAULT_ATTEMPTS: u32 = 3;
/// So many tasks in a row do not fail by chance.
const FAILURES_BEFORE_PAUSE: usize = 3;
const MAX_PAUSE: Duration = Duration::from_secs(5 * 60);
const AFTER_TROUBLE: Duration = Duration::from_secs(1);
const ATTEMPTS_BETWEEN_PRUNINGS: u64 = 50;

/// What has become of a task after an attempt.
enum Fate {
    Done,
    /// Its command has given it up, or a person has cancelled it.
    EndedOtherwise(String),
    PutBack(String),
    /// It has had its last attempt.
    Failed(String),
}

pub(super) struct Runner<'a> {
    plan: &'a Plan,
    role: &'a Role,
    seat: Seat,
    agent: Agent,
    attempts_made: u64,
    failures_in_a_row: usize,
    /// By id, how often the command has itself put a task back.
    given_back: HashMap<String, u32>,
}

impl<'a> Runner<'a> {
    pub fn new(plan: &'a Plan, role: &'a Role, seat: Seat) -> Self {
        let agent = Agent::of_role_in(&plan.project.checkout, role);
        Self { plan, role, seat, agent, attempts_made: 0, failures_in_a_row: 0, given_back: HashMap::new() }
    }

    /// The right to serve the role is given up at the end.
    pub fn serve(mut self, _serving: Serving) -> Result<()> {
        match self.claim_and_attempt() {
            Err(error) if matches!(error.downcast_ref(), Some(Error::NoRole { .. })) => {
                self.seat.leave();
                screen::print(&format!("{} has been removed.\n", self.role.name))
            }
            result => result.inspect_err(|_| self.seat.close()),
        }
    }

    fn claim_and_attempt(&mut self) -> Result<()> {
        let (lookout, mut is_looking_out, mut last_trouble) = (self.start_lookout()?, false, None);
        while let Some(ends) = self.seat.begin_look() {
            match self.agent.next() {
                Ok(Next::Work(work)) => self.attempt(&work)?,
                Ok(Next::Idle(_)) => {
                    is_looking_out = is_looking_out || lookout.send(()).is_ok();
                    is_looking_out &= !self.seat.rest(ends);
                }
                Ok(ambiguous) => bail!("{}: {}", self.role.name, print::next(&ambiguous).trim_end().replace('\n', " ")),
                Err(error) if is_transient(&error) => {
                    if last_trouble.replace(error.to_string()) != Some(error.to_string()) {
                        screen::warn(&format!("{}: {error}; trying again", self.role.name))?;
                    }
                    thread::sleep(AFTER_TROUBLE);
                }
                Err(error) => return Err(error).with_context(|| self.role.name.to_string()),
            }
        }
        Ok(())
    }

    /// A thread that, each time it is asked, rings when there may be mail. It claims nothing, so it can be left behind.
    fn start_lookout(&self) -> Result<Sender<()>> {
        let ((ask, asked), agent, seat) =
            (channel(), Agent::of_role_in(&self.plan.project.checkout, self.role), self.seat.clone());
        thread::Builder::new().name("lookout".to_owned()).spawn(move || {
            let mut wait_state = WaitState::default();
            for () in asked {
                if agent.await_mail(&mut wait_state).is_err() {
                    thread::sleep(AFTER_TROUBLE);
                }
                seat.ring();
            }
        })?;
        Ok(ask)
    }

    fn attempt(&mut self, work: &Work) -> Result<()> {
        let attempt = Attempt { plan: self.plan, role: self.role, agent: &self.agent, seat: &self.seat, work };
        let (start, began) = (Instant::now(), SystemTime::now());
        let job = attempt.start().inspect_err(|_| _ = self.put_back_work(work, None))?;
        let number = attempts(work).map(|made| format!(", attempt {}", made.saturating_add(1)));
        self.say(DIM, work, &format!("started{}", number.unwrap_or_default()));
        let ended = attempt.follow(job).inspect_err(|_| _ = self.put_back_work(work, None))?;
        let took = format_duration(start.elapsed());
        let fate = self.settle(&attempt, &ended, began).with_context(|| self.role.name.to_string())?;
        match &fate {
            Fate::Done => self.say(GOOD, work, &format!("done in {took}")),
            Fate::EndedOtherwise(why) | Fate::Failed(why) => {
                self.say(WARNING, work, &format!("failed in {took}: {why}"))
            }
            Fate::PutBack(why) => self.say(WARNING, work, &format!("put back after {took}: {why}")),
        }
        self.keep_count(work, &fate)?;
        self.seat.note_end(matches!(fate, Fate::Failed(_) | Fate::EndedOtherwise(_)));
        Ok(())
    }

    /// Ends the task or puts it back, unless its command has.
    fn settle(
        &self,
        attempt: &Attempt,
        Ended { status, last_words }: &Ended,
        began: SystemTime,
    ) -> Result<Fate, Error> {
        let (work, reader_status) = (attempt.work, persist(|| self.agent.reader_status())?);
        let is_held = |held: &Work| held.messages().iter().any(|one| ids(work).contains(&one.id().to_owned()));
        let Some(left) = reader_status.work.filter(is_held) else { return self.fate_by_others(attempt) };
        let cause = match status {
            Err(stop @ (Stop::Interrupted | Stop::Cancelled)) => {
                return self.put_back_work(&left, None).map(|_| Fate::PutBack(stop.to_string()));
            }
            Err(stop) => stop.to_string(),
            Ok(status) if status.success() => match self.left_unsent(reader_status.pending.unsent, began) {
                Some(draft) => format!("it left {} unsent ({})", printable_path(&draft.path), draft.reason),
                None if self.plan.project.settings.run.must_finish => "it exited without ending its task".to_owned(),
                None => {
                    return persist(|| self.agent.finish_by(Call::Done { only: ids(&left).pop(), result: None }))
                        .map_or_else(|error| self.after(error, attempt), |_| Ok(Fate::Done));
                }
            },
            Ok(status) => status
                .code()
                .map_or(format!("signal {}", status.signal().unwrap_or(0)), |code| format!("exit code {code}")),
        };
        let why = if last_words.is_empty() { cause } else { format!("{cause}: {last_words}") };
        let made = attempts(&left).unwrap_or(0);
        if made.saturating_add(1) < self.most_attempts() {
            attempt.pause(pause_after(made));
        }
        match self.put_back_work(&left, Some(why.clone())) {
            Ok(has_failed) => Ok(if has_failed { Fate::Failed(why) } else { Fate::PutBack(why) }),
            Err(error) => self.after(error, attempt),
        }
    }

    /// The task may have been cancelled or retried since we looked.
    fn after(&self, error: Error, attempt: &Attempt) -> Result<Fate, Error> {
        match error {
            Error::NothingInProcess { .. } | Error::NotCurrent { .. } | Error::AnswerLost { .. } => {
                self.fate_by_others(attempt)
            }
            error => Err(error),
        }
    }

    /// What the command, or a person, has done with the task.
    fn fate_by_others(&self, attempt: &Attempt) -> Result<Fate, Error> {
        let states = persist(|| self.agent.states_of(ids(attempt.work)))?;
        if let Some((_, reason)) = states.iter().find(|(state, _)| *state == State::Failed) {
            return Ok(Fate::EndedOtherwise(reason.clone().unwrap_or_default()));
        }
        if !states.iter().any(|(state, _)| state.is_open()) {
            return Ok(Fate::Done);
        }
        let times =
            ids(attempt.work).iter().filter_map(|id| self.given_back.get(id)).max().map_or(1, |times| times + 1);
        let why = "it went back to the queue while its command ran".to_owned();
        // A command that always puts its task back must not be started for ever.
        if times >= self.most_attempts()
            && let Next::Work(again) = persist(|| self.agent.next())?
            && ids(&again) == ids(attempt.work)
            && self.put_back_work(&again, Some(why.clone()))?
        {
            return Ok(Fate::Failed(why));
        }
        attempt.pause(pause_after(times - 1));
        Ok(Fate::PutBack(why))
    }

    /// A draft that the command wrote and that is not sent. One that lacks only a daemon is sent now.
    fn left_unsent(&self, unsent: Vec<Unsent>, began: SystemTime) -> Option<Unsent> {
        /// The kernel takes the time of a file from a coarser clock than ours.
        const TICK: Duration = Duration::from_millis(10);
        let is_sent_now = |draft: &Unsent| {
            draft.state == UnsentState::NeedsDaemon
                && self.agent.send_by(Call::SendFile { path: draft.path.clone().into() }).is_ok()
        };
        // Mail that some recipient lacks has been sent, and another attempt would send it again.
        let is_its_fault = |draft: &Unsent| draft.since + TICK >= began && draft.state != UnsentState::Undelivered;
        let mut unsent: Vec<Unsent> =
            unsent.into_iter().filter(is_its_fault).filter(|draft| !is_sent_now(draft)).collect();
        unsent.pop()
    }

    /// With no reason, no attempt is counted. Returns whether the task has failed instead.
    fn put_back_work(&self, work: &Work, why: Option<String>) -> Result<bool, Error> {
        let attempt = why.map(|why| put_back::FailedAttempt { why: Some(why), default_limit: Some(DEFAULT_ATTEMPTS) });
        let call = Call::PutBack { only: ids(work).pop().unwrap_or_default(), attempt };
        Ok(!persist(|| self.agent.finish_by(call.clone()))?.paths().is_empty())
    }

    fn most_attempts(&self) -> u32 {
        self.plan.project.settings.tasks.max_attempts.unwrap_or(DEFAULT_ATTEMPTS)
    }

    fn keep_count(&mut self, work: &Work, fate: &Fate) -> Result<()> {
        self.attempts_made += 1;
        if self.attempts_made.is_multiple_of(ATTEMPTS_BETWEEN_PRUNINGS) {
            attempt_logs::prune(&self.plan.project.checkout);
        }
        for id in ids(work) {
            match fate {
                Fate::PutBack(_) => *self.given_back.entry(id).or_default() += 1,
                _ => _ = self.given_back.remove(&id),
            }
        }
        match fate {
            Fate::Failed(why) if self.failures_in_a_row + 1 >= FAILURES_BEFORE_PAUSE => {
                self.failures_in_a_row = 0;
                let alarm =
                    format!("{FAILURES_BEFORE_PAUSE} tasks in a row have failed, the last with: {why}; put that right");
                let control = Control::Pause { reason: Some(alarm.parse().map_err(anyhow::Error::msg)?) };
                persist(|| self.agent.control(control.clone()))?;
                screen::warn(&format!("{0} is paused, since {alarm}; then `handoff-fs resume {0}`", self.role.name))?;
            }
            Fate::Failed(_) => self.failures_in_a_row += 1,
            Fate::Done | Fate::EndedOtherwise(_) => self.failures_in_a_row = 0,
            Fate::PutBack(_) => {}
        }
        Ok(())
    }

    /// The work goes on whether or not anyone reads this.
    fn say(&self, style: anstyle::Style, work: &Work, what: &str) {
        let Some((first, rest)) = work.messages().split_first() else { return };
        let more = if rest.is_empty() { String::new() } else { format!(" (+{})", rest.len()) };
        let line = printable(&format!("{}: {}{more}: {what}", self.role.name, truncated(first.handoff.subject(), 40)));
        let time = jiff::Timestamp::now().strftime("%TZ");
        let _nobody_may_be_reading = screen::print(&format!("{DIM}{time}{DIM:#} {style}{line}{style:#}\n"));
    }
}

fn ids(work: &Work) -> Vec<String> {
    work.messages().iter().map(Message::id).map(str::to_owned).collect()
}

/// How many attempts it has had, if any.
fn attempts(work: &Work) -> Option<u32> {
    work.messages().iter().filter_map(|message| message.header(header::ATTEMPTS)?.parse().ok()).min()
}

fn pause_after(earlier_attempts: u32) -> Duration {
    Duration::from_secs(2_u64.saturating_pow(earlier_attempts)).min(MAX_PAUSE)
}

/// A night's run must outlast a restart of the daemon, a full disk, or a slip in editing the settings.
fn is_transient(error: &Error) -> bool {
    matches!(error, Error::Locked { .. } | Error::NoAnswer { .. } | Error::Disk { .. } | Error::Project(_))
}

fn persist<T>(call: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
    const MAX_TRIES: usize = 30;
    for _ in 1..MAX_TRIES {
        match call() {
            Err(error) if is_transient(&error) => thread::sleep(AFTER_TROUBLE),
            result => return result,
        }
    }
    call()
}
