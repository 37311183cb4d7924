//! One attempt at a task, from the claim until its work is kept. `settle.rs` then ends the task or puts it back.

use std::fs::{self, DirBuilder, DirEntry};
use std::os::unix::fs::DirBuilderExt;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use rustix::process::Pid;

use super::command::Commands;
use super::decision::{self, CommandEnd, Ended};
use super::land::{self, Landing};
use super::output::{self, Output};
use super::role::RoleRunner;
use super::start::{self, Start};
use super::workspace::{self, Place};
use super::{AttemptOutcome, RunEvent, briefing, holding, launch, launch_of, settle};
use crate::agents::prompt::{self, Audience};
use crate::handoff::{AttemptUsage, Handoff, Progress, Usage, header};
use crate::project::git::{Worktree, creation, refs};
use crate::project::run_record::{ATTEMPT_VARIABLE, AttemptId, AttemptRecord, Stage, TaskBranch};
use crate::project::{Launch, Project, RoleKind, RunSettings, STORE_DIR};
use crate::queue::{Unsent, UnsentState};
use crate::service::client::instance;
use crate::service::{Agent, Call, Message, Next, Work, print};
use crate::store::{Entry, Folder};
use crate::sys::Clock;
use crate::sys::files::remove_tree;
use crate::sys::keeper;
use crate::sys::text::{printable_path, quoted};

/// Makes an attempt at `work`. An error is the role's trouble, and the task is then back in the queue, uncounted.
pub(super) fn run(
    runner: &mut RoleRunner,
    project: &Project,
    settings: &RunSettings,
    work: &Work,
) -> Result<AttemptOutcome> {
    let context = runner.context;
    let _reserved =
        context.attempted.reserve(work.messages().iter().map(|it| start::ref_dir(&it.handoff, &runner.role)).collect());
    let plan = |runner: &mut RoleRunner, tree: Worktree| {
        let ignored = workspace::take_over(runner, &tree).context("its worktree cannot be cleaned")?;
        Ok(Place { start: start::choose(project, &runner.role, &tree, work)?, tree, ignored })
    };
    let planned = runner.prepare_confinement(project).and_then(|()| {
        let tree = project.own_worktree(&runner.role);
        let top = printable_path(&runner.role.worktree);
        ensure!(tree.is_some() || runner.role.kind != RoleKind::Land, "{top} is in the way; move it");
        tree.map(|tree| runner.with_git(|runner| plan(runner, tree))).transpose()
    });
    let outcome = match planned {
        Ok(Some(Place { start, .. })) if !start.unstartable.is_empty() => reject(runner, work, &start),
        Ok(place) => attempt(runner, project, settings, work, place),
        Err(error) => Err(error),
    };
    // The role's next try repeats whatever fails in giving the task back.
    outcome.inspect_err(|_| _ = give_task_back(runner, work))
}

/// Returns `work` to the queue with no attempt counted, after trouble that is the role's and not the task's.
fn give_task_back(runner: &mut RoleRunner, work: &Work) -> Result<()> {
    conclude(runner, |runner, _| match runner.call(Agent::reader_status)?.work {
        Some(held) if is_same_work(&held, &ids(work)) => settle::put_back(runner, &held, None).map(drop),
        _ => Ok(()),
    })
}

/// Fails the handoffs that cannot be started. The rest of a batch stays in process, and is taken next.
fn reject(runner: &mut RoleRunner, work: &Work, start: &Start) -> Result<AttemptOutcome> {
    let mut outcome = AttemptOutcome::Done;
    for (id, reason) in &start.unstartable {
        runner.call(|agent| agent.reject(id, reason))?;
        outcome = AttemptOutcome::GivenUp(reason.clone());
        let work =
            &Work { batch: None, messages: work.messages().iter().filter(|it| it.id() == id).cloned().collect() };
        runner.note_end(work, Duration::ZERO, &outcome);
    }
    advance(runner);
    Ok(outcome)
}

/// `place` is `None` for a role that runs in place.
fn attempt(
    runner: &mut RoleRunner,
    project: &Project,
    settings: &RunSettings,
    work: &Work,
    place: Option<Place>,
) -> Result<AttemptOutcome> {
    let name = &runner.role.name;
    let id = AttemptId::new(&project.checkout, name);
    let first = work.messages().first().context("the batch is empty")?;
    let branch = place.as_ref().map(|Place { start, tree, .. }| TaskBranch {
        name: refs::task_branch(name, first.id()),
        start: start.commits.first().cloned().unwrap_or_default(),
        is_resumed: !start.resumed.is_empty(),
        was_sparse: tree.is_sparse(),
        refs: start.ref_names.clone(),
    });
    let claimed_at = first.header(header::DEQUEUED_AT).map(str::to_owned);
    let temp_dir = if settings.is_confined || settings.program().is_some() { Some(id.temp_dir()?) } else { None };
    runner.record.attempt = Some(AttemptRecord {
        id,
        stage: Stage::Preparing,
        mail: ids(work),
        claimed_at,
        branch: branch.clone(),
        temp_dir: temp_dir.clone(),
        usage: None,
    });
    runner.save_record()?;
    if let Some(dir) = &temp_dir {
        DirBuilder::new().mode(0o700).create(dir).with_context(|| format!("cannot make {}", printable_path(dir)))?;
    }

    let timeout = runner.context.options.timeout.or(settings.timeout);
    let started_at = SystemTime::now();
    let daemon = daemon_if_needed(runner);
    let output = Output::new(settings.is_confined);
    let mut commands = Commands { work, settings, started: Instant::now(), timeout, output };
    let mut worktree_text = String::new();
    let mut landing = None;
    let mut end_without_command = None;
    if let Some((place, branch)) = place.zip(branch) {
        for base in &place.start.missing_bases {
            let warning =
                anyhow!("{}: the base {} is not here, so the task starts without it", runner.role.name, quoted(base));
            runner.emit(RunEvent::Warning(warning));
        }
        match (
            runner.with_git(|runner| workspace::prepare(runner, &place, &branch)),
            land::settings_of(runner, project),
        ) {
            (Ok(prepared), Some(land)) => {
                end_without_command = landing.insert(Landing::new(land, place, prepared)?).without_check();
            }
            (Ok(prepared), None) => worktree_text = briefing::of_worktree(&prepared, branch.is_resumed),
            (Err(error), _) => {
                let reason = format!("its worktree could not be prepared: {error:#}");
                end_without_command = Some(CommandEnd::NotStarted(reason));
            }
        }
    }
    let mut end = end_without_command.map_or_else(|| run_commands(runner, project, &mut commands, &worktree_text), Ok);
    let took = commands.started.elapsed();
    let findings = commands.output.finish();
    note_usage(runner, findings.usage);
    if let Some(usage) = runner.record.attempt.as_ref().and_then(|attempt| attempt.usage.as_ref()) {
        runner.context.spending.add(usage);
    }
    if let Some(landing) = landing {
        end = landing.conclude(runner, work, end?, &findings.tail);
    }
    let mut ended = Ended { output: settle::short_tail(&findings.tail), ..Ended::new(end?) };
    let limit = decision::limit_met(&ended.end, settings.program(), findings.limit, &ended.output);
    ended.has_met_limit = limit.is_some();
    // Save the hold before the task is back in the queue, where another role would take it.
    match limit.zip(settings.launch.as_ref()) {
        Some((limit, launch)) => holding::hold(runner, launch, &limit)?,
        None if matches!(ended.end, CommandEnd::Exited(_) | CommandEnd::TimedOut(_)) => holding::lift(runner),
        None => {}
    }
    if let Some(line) = findings.refusal {
        let refusal = output::describe_refusal(&line);
        runner.emit(RunEvent::Refused(&refusal));
        if let CommandEnd::NotLanded(reason) = &mut ended.end {
            *reason += &format!("; {refusal}");
        }
        ended.output = if ended.output.ends_with(&line) { refusal } else { format!("{}; {refusal}", ended.output) };
    }
    ended.is_hindered = (!ended.end.is_success() || settings.must_finish) && is_hindered(runner, daemon);
    let status = runner.call(Agent::reader_status)?;
    ended.unsent = send_leftover_drafts(runner, status.pending.unsent, started_at);
    wait_for_taken_drafts(runner);
    let held = status.work.filter(|held| is_same_work(held, &ids(work)));
    conclude(runner, |runner, progress| {
        let outcome = settle::settle(runner, project, work, held, &ended, progress)?;
        runner.note_end(work, took, &outcome);
        Ok(outcome)
    })
}

/// Whether a command that has failed is not to blame, since it could not write, or could not call `send` or `done`.
fn is_hindered(runner: &RoleRunner, daemon_at_start: Option<Pid>) -> bool {
    runner.is_disk_full() || runner.context.project().is_err() || daemon_if_needed(runner) != daemon_at_start
}

/// Returns the daemon's process if the role is confined, and so depends on it.
fn daemon_if_needed(runner: &RoleRunner) -> Option<Pid> {
    if runner.needs_daemon() { instance::running(runner.context.checkout).ok()??.pid } else { None }
}

/// Puts what the command has used in the role's record, from where it reaches the mail even if `run` is killed.
pub(super) fn note_usage(runner: &mut RoleRunner, usage: Usage) {
    let Some(attempt) = &mut runner.record.attempt else { return };
    if usage != attempt.usage.as_ref().map(|noted| noted.usage).unwrap_or_default() {
        attempt.usage = Some(AttemptUsage { ended_at: Timestamp::now(), role: runner.role.name.clone(), usage });
        let _saved_again_with_the_next_stage = runner.save_record();
    }
}

/// Runs the set-up, if there is one, and then the task's command.
fn run_commands(
    runner: &mut RoleRunner,
    project: &Project,
    commands: &mut Commands,
    worktree_text: &str,
) -> Result<CommandEnd> {
    let work = commands.work;
    let settings = commands.settings;
    let is_check = runner.role.kind == RoleKind::Land;
    let input = if is_check { String::new() } else { input_for(runner, project, work, worktree_text)? };
    let input = match settings.program() {
        Some(program) => program.headless.literal(input),
        None => input,
    };
    if runner.context.is_stopping() {
        return Ok(CommandEnd::Interrupted);
    }
    runner.set_stage(Stage::Running)?;
    runner
        .emit(RunEvent::Started { work, attempt: settle::earlier_attempts(work).map(|count| count.saturating_add(1)) });
    let command = launch_of(settings)?;
    let has_own_branch = runner.record.attempt.as_ref().is_some_and(|attempt| attempt.branch.is_some());
    let mut run = |launch: &Launch, input: &str| match commands.run(runner, launch, input) {
        // A script that this task's commit lacks must not hold up the tasks behind it.
        Err(error) if has_own_branch && launch::is_in_worktree(launch) => {
            Ok(CommandEnd::NotStarted(format!("{error:#}")))
        }
        end => end,
    };
    match settings.setup.clone().map(|words| run(&Launch::Command(words), "")).transpose()? {
        Some(CommandEnd::Exited(status)) if !status.success() => Ok(CommandEnd::SetupFailed(status)),
        None | Some(CommandEnd::Exited(_)) => run(command, &input),
        Some(stopped) => Ok(stopped),
    }
}

fn input_for(runner: &mut RoleRunner, project: &Project, work: &Work, worktree_text: &str) -> Result<String> {
    let instructions = prompt::instructions(project, &runner.role, Audience::OneTask)?;
    let history = if briefing::is_repeat(work) {
        briefing::of_earlier_attempts(work, &sent_for(runner, project, work)?)
    } else {
        String::new()
    };
    Ok(format!("{instructions}\n{worktree_text}{history}\n{}", print::next(&Next::Work(work.clone()))))
}

/// Returns what the earlier attempts at `work` have sent, whichever members of a pool made them.
fn sent_for(runner: &mut RoleRunner, project: &Project, work: &Work) -> Result<Vec<Handoff>> {
    let mut sent = runner.call(|agent| agent.sent_for(&ids(work)))?;
    let tried_by: Vec<_> = work.messages().iter().flat_map(|message| message.handoff.tried_by()).collect();
    for other in project.everyone().filter(|role| role.name != runner.role.name && tried_by.contains(&role.name)) {
        // Another member's trouble must not stop this one.
        sent.extend(runner.try_call(|_| Agent::of_role(project, other).sent_for(&ids(work))).unwrap_or_default());
    }
    let retried_at = work.messages().iter().map(|message| message.handoff.time(header::RETRIED_AT)).min().flatten();
    sent.retain(|mail| mail.time(header::CREATED_AT) >= retried_at);
    Ok(sent)
}

/// Sends drafts that the command left waiting for a daemon, while `HEAD` is still the attempt's.
/// Returns the newest draft that remains unsent.
fn send_leftover_drafts(runner: &RoleRunner, mut drafts: Vec<Unsent>, started_at: SystemTime) -> Option<Unsent> {
    /// Tolerance for comparing file times, which come from a coarser clock than `SystemTime::now`.
    const CLOCK_SLACK: Duration = Duration::from_millis(10);
    // Keep only this attempt's drafts. Skip undelivered mail: it counts as sent, and a retry would duplicate it.
    drafts.retain(|draft| draft.since + CLOCK_SLACK >= started_at && draft.state != UnsentState::Undelivered);
    drafts.retain_mut(|draft| {
        if draft.state != UnsentState::NeedsDaemon {
            return true;
        }
        let sent = runner.try_call(|agent| agent.send_by(Call::SendFile { path: draft.path.clone().into() }));
        sent.inspect_err(|error| draft.reason = error.to_string()).is_err()
    });
    drafts.pop()
}

/// Waits while the daemon sends a draft that it has taken from a plain outbox. The draft gets its parent and its base
/// from the running attempt, so it would have neither if the attempt ended first.
fn wait_for_taken_drafts(runner: &RoleRunner) {
    const TIMEOUT: Duration = Duration::from_secs(10);
    let outbox = runner.role.worktree.join(STORE_DIR).join(Folder::Outbox.path());
    let is_taken = |file: DirEntry| Entry::of(&Folder::Outbox.join(file.file_name())) == Entry::Taken;
    let has_taken = || fs::read_dir(&outbox).is_ok_and(|files| files.flatten().any(is_taken));
    let has_daemon = || instance::running(runner.context.checkout).is_ok_and(|daemon| daemon.is_some());
    let clock = Clock::system();
    let start = clock.instant();
    while has_taken() && has_daemon() && clock.since(start) < TIMEOUT {
        clock.back_off(start, Duration::from_millis(20));
    }
}

/// Finishes the attempt that the role's record still names, because `run` was killed or its work could not be kept.
/// Returns the outcome, if its task was still in process.
pub(super) fn recover(runner: &mut RoleRunner, project: &Project) -> Result<Option<AttemptOutcome>> {
    let Some(record) = runner.record.attempt.clone() else { return Ok(None) };

    if record.stage == Stage::Running {
        runner.set_stage(Stage::Over)?;
    }
    keeper::end_processes_with(ATTEMPT_VARIABLE, record.id.as_str())?;
    let is_same_claim =
        |held: &Work| held.messages().iter().any(|it| it.header(header::DEQUEUED_AT) == record.claimed_at.as_deref());
    let held =
        runner.call(Agent::reader_status)?.work.filter(|held| is_same_work(held, &record.mail) && is_same_claim(held));
    conclude(runner, |runner, progress| match held {
        // No command has started, so the task is simply taken up again.
        _ if record.stage == Stage::Preparing => Ok(None),
        Some(work) => {
            let land = land::settings_of(runner, project);
            let landed = land.map(|land| land::find_landed(runner.context.checkout, land, &work)).transpose()?;
            let ended = Ended::new(landed.flatten().map_or(CommandEnd::RunKilled, CommandEnd::Landed));
            let outcome = settle::settle(runner, project, &work, Some(work.clone()), &ended, progress)?;
            runner.note_end(&work, Duration::ZERO, &outcome);
            Ok(Some(outcome))
        }
        None => settle::record_progress(runner, &record.mail, &progress).map(|()| None),
    })
}

/// Keeps the attempt's work, has `settle` deal with its task, and removes the attempt from the role's record.
fn conclude<T>(runner: &mut RoleRunner, settle: impl FnOnce(&mut RoleRunner, Progress) -> Result<T>) -> Result<T> {
    let context = runner.context;
    let has_started = runner.record.attempt.as_ref().is_some_and(|attempt| attempt.stage != Stage::Preparing);
    let kept = runner.persevere(|runner| {
        if runner.record.attempt.as_ref().is_some_and(|attempt| attempt.stage == Stage::Running) {
            // On a full disk the stage changes only in memory, which is enough: every process of the attempt has ended.
            let _ = runner.set_stage(Stage::Over);
        }
        // The agent may have deleted its worktree's `.git` file.
        if runner.role.worktree.exists() && creation::is_broken(context.checkout, &runner.role) {
            runner.make_worktree()?;
        }
        runner.with_git(workspace::leave_branch)
    });
    if let Some(AttemptRecord { mail, usage, temp_dir, .. }) = runner.record.attempt.clone() {
        if let Some(usage) = usage {
            runner.call(|agent| agent.record_usage(&mail, &usage))?;
            // The mail may have been read afresh since the command ended, when it lacked this stamp.
            context.spending.add(&usage);
        }
        if let Some(Err(error)) = temp_dir.as_deref().map(remove_tree) {
            runner.emit(RunEvent::Warning(anyhow!("the temporary files of {} stay: {error}", runner.role.name)));
        }
    }
    // Settle the task even if its work could not be kept. The work stays in the worktree until a later try succeeds.
    let progress = match &kept {
        Ok(progress) if has_started => progress.clone(),
        _ => Progress::default(),
    };
    let settled = settle(runner, Progress { tried_by: Some(runner.role.name.clone()), ..progress })?;
    kept.context("the work in its worktree cannot be kept")?;
    runner.record.attempt = None;
    runner.persevere(|runner| runner.save_record())?;
    advance(runner);
    Ok(settled)
}

/// Unblocks the mail that has waited for this attempt. The daemon gets no event when an attempt ends.
fn advance(runner: &RoleRunner) {
    let _done_by_the_daemon_or_the_next_call =
        runner.try_call(|agent| agent.advance_by(Call::Advance { lists_folders: false }));
}

pub(super) fn ids(work: &Work) -> Vec<String> {
    work.messages().iter().map(Message::id).map(str::to_owned).collect()
}

pub(super) fn is_same_work(held: &Work, ids: &[String]) -> bool {
    held.messages().iter().any(|message| ids.iter().any(|id| id == message.id()))
}
