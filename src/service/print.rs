//! Formats the service's results as the text that agents read from a mount's files or from the commands.
//!
//! Keywords such as `TASK:` and `NO_TASK` match SwarmForge's, because agents' prompts rely on them.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use serde_json::json;

use super::{Barrier, Completed, Error, Idle, Message, Next, Outcomes, Refusal, Sent, UnsentDraft, Urgent, Work};
use crate::handoff::{Handoff, Outcome, header, keywords};
use crate::store::layout;
use crate::swarmforge::helpers;
use crate::sys::text::{printable, printable_path};

pub const MERGE_SCRIPT_HINT: &str = "`merge_and_process.sh ROLE COMMIT` in a task asks you to merge that commit.\n";

/// The exit code of a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    Failure = 1,
    /// An invalid draft or an ambiguous queue.
    Invalid = 2,
}

/// A command's exit code, standard output and standard error.
pub struct Reply {
    pub exit: Exit,
    pub stdout: String,
    pub stderr: String,
}

/// Whether a reader completed its work, gave it up or set it aside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum End {
    Done,
    Failed,
    Deferred,
}

impl End {
    /// Returns the ending that a write to the file `name` in a mounted `inbox/` asks for.
    pub fn of_file(name: &str) -> Option<Self> {
        match name {
            "done" => Some(Self::Done),
            "fail" => Some(Self::Failed),
            "defer" => Some(Self::Deferred),
            _ => None,
        }
    }
}

pub fn next(next: &Next) -> String {
    match next {
        Next::Work(Work { batch: Some(dir), messages }) => batch(dir, messages),
        Next::Work(Work { batch: None, messages }) => messages.iter().map(|task| message_text("TASK", task)).collect(),
        Next::Ambiguous(paths) => ambiguous(paths),
        Next::Idle(Idle { barrier: Some(Barrier::Approval(paths)), .. }) => {
            format!("WAITING_FOR_APPROVAL:\n{}", path_list(paths))
        }
        Next::Idle(Idle { barrier: Some(Barrier::Helper), .. }) => {
            format!("MAIL_WAITING: it is about a card of the task board; to claim it, run {}\n", helpers::NEXT)
        }
        Next::Idle(idle) => {
            format!("NO_TASK\n{}{}", if idle.is_paused { "PAUSED\n" } else { "" }, unsent(&idle.unsent))
        }
    }
}

fn message_text(token: &str, message: &Message) -> String {
    text_with(token, message, &what_it_waited_for(&message.handoff))
}

/// Returns what the reader is told of the mail that `handoff` has waited for.
/// The notes are indented, so that none of their lines can pass for a keyword.
fn what_it_waited_for(handoff: &Handoff) -> String {
    let notes = handoff.notes().map(|notes| format!("NOTES: {}\n", keywords::indented(&notes)));
    let intro = if handoff.has_come_back() {
        "RESUMED: you deferred this task, and all that you sent for it has ended\n"
    } else {
        ""
    };
    let merges: String = handoff.awaited_commits().map(|commit| format!("git merge --no-edit {commit}\n")).collect();
    let title = if merges.is_empty() { "" } else { "COMMITS: merge those of them that you lack\n" };
    format!("{intro}{}{}{title}{merges}", notes.unwrap_or_default(), handoff.awaited_results())
}

fn text_with(token: &str, Message { path, handoff, question }: &Message, awaited: &str) -> String {
    let path = printable_path(path);
    let priority = handoff.priority();
    let from = printable(handoff.sender());
    let kind = printable(handoff.kind());
    let name = handoff.get(header::TASK).map(|task| format!("TASK_NAME: {}\n", printable(task))).unwrap_or_default();
    let re = question.as_deref().map(|id| format!("RE: {}\n", printable(id))).unwrap_or_default();
    let body = keywords::disarmed(handoff.body());
    let end = if body.is_empty() || body.ends_with('\n') { "" } else { "\n" };
    format!(
        "{token}: {path}\nFROM: {from}\nTYPE: {kind}\nPRIORITY: {priority}\n{name}{re}{awaited}PAYLOAD:\n{body}{end}"
    )
}

fn batch(dir: &Path, messages: &[Message]) -> String {
    let priority = messages.first().map(|message| message.handoff.priority()).unwrap_or_default();
    let mut text = format!("BATCH: {}\nCOUNT: {}\nPRIORITY: {priority}\n", printable_path(dir), messages.len());
    let mut shown = HashSet::new();
    for (message, number) in messages.iter().zip(1_usize..) {
        // The items of a batch that was deferred have all waited for the same mail.
        let awaited = Some(what_it_waited_for(&message.handoff)).filter(|text| shown.insert(text.clone()));
        text += &format!("\nBATCH_ITEM: {number}\n{}", text_with("TASK", message, &awaited.unwrap_or_default()));
    }
    text
}

fn path_list(paths: &[PathBuf]) -> String {
    paths.iter().map(|path| format!("- {}\n", printable_path(path))).collect()
}

fn ambiguous(paths: &[PathBuf]) -> String {
    let lines = path_list(paths);
    format!("AMBIGUOUS_TASK_STATE: several are in process; move all but one to inbox/new/ or inbox/completed/\n{lines}")
}

pub fn unsent(drafts: &[UnsentDraft]) -> String {
    let line = |draft: &UnsentDraft| format!("UNSENT: {}: {}\n", printable_path(&draft.path), printable(&draft.reason));
    drafts.iter().map(line).collect()
}

pub fn outcomes(all: &Outcomes) -> String {
    let line = |outcome: &Outcome| {
        let detail = outcome.detail().map(|detail| format!(": {}", printable(detail))).unwrap_or_default();
        format!("OUTCOME: {} {} {}{detail}\n", printable(outcome.id()), outcome.recipient(), outcome.state())
    };
    let mut text = format!("OPEN: {}\n", all.open());
    text.extend(all.outcomes.iter().map(line));
    text.extend(all.outputs.iter().map(|path| format!("OUTPUT: {}\n", printable_path(path))));
    text += &unsent(&all.unsent);
    text.extend(all.replies.iter().map(|reply| format!("\n{}", message_text("REPLY", reply))));
    if !all.urgent.is_empty() {
        text += &format!("\nMAIL_WAITING\n{}", urgent(&all.urgent));
    }
    text
}

pub fn outcomes_as_json(all: &Outcomes) -> String {
    let outcome = |outcome: &Outcome| {
        let (reason, result) =
            if outcome.state.is_failure() { (outcome.detail(), None) } else { (None, outcome.detail()) };
        let Outcome { id, recipient, state, task, created_at, .. } = outcome;
        json!({
            "id": id, "recipient": recipient, "state": state, "reason": reason, "result": result,
            "task": task, "created_at": created_at,
        })
    };
    let outcomes: Vec<serde_json::Value> = all.outcomes.iter().map(outcome).collect();
    let replies = messages_as_json(&all.replies);
    let urgent = messages_as_json(&all.urgent.messages);
    let page = json!({
        "open": all.open(), "outcomes": outcomes, "replies": replies, "urgent": urgent,
        "cancelled": all.urgent.cancelled, "unsent": all.unsent, "outputs": all.outputs,
    });
    format!("{page}\n")
}

pub fn urgent(urgent: &Urgent) -> String {
    let cancelled = urgent.cancelled.iter().map(|work| {
        let worker = work.worker.as_ref().map(|worker| format!("WORKER: {worker}\n")).unwrap_or_default();
        let path = printable_path(&work.path);
        let subject = printable(&work.subject);
        let reason = printable(&work.reason);
        format!("CANCELLED: {path}\n{worker}REASON: {reason}\nStop working on \"{subject}\". It needs no `done`.\n")
    });
    let token = |message: &Message| if message.question.is_some() { "ANSWER" } else { "URGENT" };
    let parts: Vec<String> = cancelled.chain(urgent.messages.iter().map(|one| message_text(token(one), one))).collect();
    if parts.is_empty() { "NOTHING_URGENT\n".to_owned() } else { parts.join("\n") }
}

pub fn urgent_mail_as_json(urgent: &Urgent) -> String {
    format!("{}\n", json!({"items": messages_as_json(&urgent.messages), "cancelled": urgent.cancelled}))
}

pub fn role_required(error: &Error, cure: &str) -> String {
    format!("ROLE_REQUIRED: {error}; {cure}\n")
}

fn messages_as_json(messages: &[Message]) -> Vec<serde_json::Value> {
    let item = |Message { path, handoff, .. }: &Message| {
        // Collect the headers in reverse, so that the first value of a repeated header wins, as it does elsewhere.
        let headers: BTreeMap<_, _> =
            handoff.headers().iter().rev().map(|(name, value)| (name, value.trim())).collect();
        let mut item = json!({"path": path, "headers": headers, "body": handoff.body()});
        if handoff.get(header::UNBLOCKED_AT).is_some() {
            let commits = Vec::from_iter(handoff.awaited_commits());
            item["awaited"] =
                json!({"notes": handoff.notes(), "results": handoff.awaited_results(), "commits": commits});
        }
        item
    };
    messages.iter().map(item).collect()
}

fn next_as_json(next: &Next) -> String {
    let (state, paths, messages, unsent): (&str, Vec<&PathBuf>, &[Message], &[UnsentDraft]) = match next {
        Next::Work(Work { batch: Some(dir), messages }) => ("batch", vec![dir], messages, &[]),
        Next::Work(Work { messages, .. }) => ("task", messages.iter().map(|task| &task.path).collect(), messages, &[]),
        Next::Ambiguous(paths) => ("ambiguous", paths.iter().collect(), &[], &[]),
        Next::Idle(idle) => ("no_task", Vec::new(), &[], &idle.unsent),
    };
    let mut page = json!({"state": state, "paths": paths, "items": messages_as_json(messages), "unsent": unsent});
    if matches!(next, Next::Idle(idle) if idle.is_paused) {
        page["paused"] = true.into();
    }
    format!("{page}\n")
}

/// Builds a command's reply: the rendered value on stdout, or the error on stderr.
pub fn reply<T>(result: Result<&T, &Error>, render: impl FnOnce(&T) -> String) -> Reply {
    result.map_or_else(failure, |value| stdout_reply(Exit::Success, render(value)))
}

fn stdout_reply(exit: Exit, stdout: String) -> Reply {
    Reply { exit, stdout, stderr: String::new() }
}

/// Builds the output and exit code of `handoff-fs send`.
pub fn reply_to_send(result: &Result<Sent, Error>) -> Reply {
    result.as_ref().map_or_else(failure, |Sent { path, lacking, .. }| Reply {
        exit: Exit::Success,
        stdout: format!("HANDOFF QUEUED: {}\n", printable_path(path)),
        stderr: lacking.as_ref().map(|report| report.render(layout::file_name(path))).unwrap_or_default(),
    })
}

/// Builds the output and exit code of `handoff-fs next`.
pub fn reply_to_next(result: &Result<Next, Error>, wants_json: bool) -> Reply {
    let render = if wants_json { next_as_json } else { next };
    match result {
        // When the task board blocks a claim, give the same exit code and output as SwarmForge's helper script.
        Ok(found @ Next::Idle(Idle { barrier: Some(Barrier::Approval(_) | Barrier::Helper), .. })) => {
            Reply { exit: Exit::Invalid, stdout: String::new(), stderr: next(found) }
        }
        Ok(found @ Next::Ambiguous(_)) => stdout_reply(Exit::Invalid, render(found)),
        other => reply(other.as_ref(), render),
    }
}

/// Builds the output and exit code of `done`, `fail` or `defer`. `then` is the result of the claim made for `--next`.
pub fn reply_to_finish(end: End, result: &Result<Completed, Error>, then: Option<&Result<Next, Error>>) -> Reply {
    let Completed { files, batch, has_more } = match result {
        Ok(completed) => completed,
        Err(error) => return failure(error),
    };
    let (token, word) = match end {
        End::Done => ("COMPLETED", "completed"),
        End::Failed => ("FAILED", "given up"),
        End::Deferred => ("DEFERRED", "deferred"),
    };
    let mut text: String = files.iter().map(|path| format!("{token}: {}\n", printable_path(path))).collect();
    text.extend(batch.iter().map(|path| format!("{token}_BATCH: {}\n", printable_path(path))));
    // The work has already ended, so a failure to look for more work is only a warning.
    let with_warning = |text: String, cause: String| Reply {
        stderr: format!("handoff-fs: it is {word}, but looking for more work failed{cause}\n"),
        ..stdout_reply(Exit::Success, text)
    };
    match (then, has_more) {
        (Some(Ok(found)), _) => stdout_reply(Exit::Success, text + &next(found)),
        (Some(Err(error)), _) => with_warning(text, format!(": {}", printable(&error.to_string()))),
        (None, Some(true)) => stdout_reply(Exit::Success, text + "MAIL_WAITING\n"),
        (None, Some(false)) => stdout_reply(Exit::Success, text + "NO_TASK\n"),
        (None, None) => with_warning(text, String::new()),
    }
}

/// Builds the error message and exit code for a failed call.
pub fn failure(error: &Error) -> Reply {
    let no_current = |takes_batches: bool| if takes_batches { "NO_CURRENT_BATCH" } else { "NO_CURRENT_TASK" };
    let stderr = match error {
        Error::Invalid(Refusal { path, report }) | Error::Unreachable(Refusal { path, report }) => {
            report.render(layout::name_of_refused(path))
        }
        Error::Ambiguous { paths } => ambiguous(paths),
        Error::RoleRequired { .. } => role_required(error, "set SWARMFORGE_ROLE, or pass --worker ROLE"),
        Error::NothingInProcess { takes_batches } => format!("{}\n", no_current(*takes_batches)),
        Error::NotCurrent { current, takes_batches, .. } => {
            let token = no_current(*takes_batches);
            format!("{token}: {error}, so nothing was completed\nCURRENT: {}\n", printable_path(current))
        }
        _ => format!("handoff-fs: {}\n", printable(&error.to_string())),
    };
    let is_invalid = matches!(error, Error::Invalid(_) | Error::Ambiguous { .. });
    Reply { exit: if is_invalid { Exit::Invalid } else { Exit::Failure }, stdout: String::new(), stderr }
}
