//! Keeps a role from starting a task while its program has met a limit, or its budget is spent.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;

use super::RunEvent;
use super::decision::Limit;
use super::role::{RoleRunner, RoleState};
use crate::project::holds::{Hold, HoldKey, HoldKind};
use crate::project::{Amount, Launch, Project, RunSettings};
use crate::service::client::instance;
use crate::sys::ProcessLock;
use crate::sys::text::truncated;

/// The longest sleep of a held role. A timer stands still while the machine is suspended, but a reset does not.
const MAX_SLEEP: Duration = Duration::from_secs(60);

/// A role's try of whether a limit has passed. The other roles wait for its result.
pub(super) struct LimitTry {
    hold: Hold,
    /// `None` once the hold is lifted. If the same attempt then meets the limit again, the delay still doubles.
    lock: Option<ProcessLock>,
}

/// Fails if the role has a budget that its program cannot report on, since nothing would ever count towards it.
pub(super) fn check_budgets(settings: &RunSettings) -> Result<()> {
    for budget in &settings.budgets {
        let reason = match (settings.program(), budget.amount) {
            (None, _) => "a command reports no usage; ".to_owned(),
            (Some(program), Amount::Usd(_)) if !program.headless.reports_dollars => {
                format!("{program} reports no dollars; use budget_tokens, or ")
            }
            _ => continue,
        };
        bail!("{} cannot be kept, since {reason}set that key to false under [roles.NAME]", budget.setting());
    }
    Ok(())
}

/// Returns the state in which the role has to wait, or `None` if it may claim a task.
pub(super) fn wait_if_held(
    runner: &mut RoleRunner,
    project: &Project,
    settings: &RunSettings,
    launch: &Launch,
) -> Result<Option<RoleState>> {
    let checkout = runner.context.checkout;
    let now = Timestamp::now();
    let key = HoldKey::of_launch(launch);
    let limit = key.load(checkout);
    let spent_until = budgets_spent_until(runner, project, settings, now)?;
    if limit.is_none() && spent_until.is_none() {
        return Ok(None);
    }
    if !runner.has_work()? {
        return Ok(Some(RoleState::Idle));
    }
    let held = |until: Option<Timestamp>| {
        let delay = until.map_or(MAX_SLEEP, |time| time.duration_since(now).unsigned_abs().min(MAX_SLEEP));
        Ok(Some(RoleState::Held { retry_at: Instant::now() + delay, will_pass: spent_until.is_none() }))
    };
    if let Some(until) = spent_until.or(limit.as_ref().map(|hold| hold.next_try).filter(|&time| time > now)) {
        return held(Some(until));
    }
    let Some(lock) = key.begin_try(checkout)? else { return held(None) };
    match key.load(checkout) {
        // Another role has tried since the hold was read.
        Some(hold) if hold.next_try > now => return held(Some(hold.next_try)),
        hold => runner.limit_try = hold.map(|hold| LimitTry { hold, lock: Some(lock) }),
    }
    Ok(None)
}

/// Updates the holds of the role's budgets. Returns when the last of them ends.
fn budgets_spent_until(
    runner: &RoleRunner,
    project: &Project,
    settings: &RunSettings,
    now: Timestamp,
) -> Result<Option<Timestamp>> {
    let context = runner.context;
    let mut latest = None;
    for budget in &settings.budgets {
        let key = HoldKey::of_budget(budget);
        let until = context.limit_mail_calls(|| context.spending.spent_until(project, budget, now));
        let until = until.context("what has been spent cannot be read")?;
        let _updating = context.updating_holds.lock();
        match until {
            None => key.lift(context.checkout)?,
            Some(_) if key.load(context.checkout).is_some_and(|hold| hold.next_try > now) => {}
            Some(next_try) => {
                let amount = match budget.amount {
                    Amount::Usd(dollars) => dollars.to_string(),
                    Amount::Tokens(count) => format!("{count} tokens"),
                };
                let cause = format!("the budget of {amount} for 24 hours ({}) is spent", budget.setting());
                begin(runner, &Hold { key, kind: HoldKind::Budget, cause, next_try })?;
            }
        }
        latest = latest.max(until);
    }
    Ok(latest)
}

/// Holds every role that uses `launch`, which has met `limit`.
pub(super) fn hold(runner: &mut RoleRunner, launch: &Launch, limit: &Limit) -> Result<()> {
    let now = Timestamp::now();
    let key = HoldKey::of_launch(launch);
    // The try ends only once its result is saved.
    let tried = runner.limit_try.take();
    let _updating = runner.context.updating_holds.lock();
    let earlier = key.load(runner.context.checkout);
    // Attempts that were under way together meet the same limit, and must not lengthen the delay.
    if tried.is_none() && earlier.is_some() && limit.resets_at.is_none() {
        return Ok(());
    }
    let name = match launch {
        Launch::Agent(program) => program.title.to_owned(),
        Launch::Command(words) => format!("`{}`", truncated(&words.join(" "), 60)),
    };
    let what = limit.kind.map_or("has asked to be tried later".to_owned(), |kind| kind.to_string());
    let words = if limit.message.is_empty() { String::new() } else { format!(" ({})", limit.message) };
    let tries = tried.as_ref().map_or(0, |it| it.hold.tries_after_another(now));
    begin(runner, &Hold::for_limit(key, format!("{name} {what}{words}"), tries, limit.resets_at, now))
}

/// Ends the hold that the role was trying, if any: its program works again.
pub(super) fn lift(runner: &mut RoleRunner) {
    let Some(tried) = &mut runner.limit_try else { return };
    let Some(_lock) = tried.lock.take() else { return };
    // If the file stays, the next task is a try again.
    if tried.hold.key.lift(runner.context.checkout).is_ok() {
        runner.emit(RunEvent::LimitPassed);
        instance::request_rescan(runner.context.checkout);
    }
}

fn begin(runner: &RoleRunner, hold: &Hold) -> Result<()> {
    hold.save(runner.context.checkout).context("cannot write the record of `run`")?;
    runner.emit(RunEvent::Held(hold));
    // Have the daemon look for problems, so that it raises the alert.
    instance::request_rescan(runner.context.checkout);
    Ok(())
}
