//! `hook`: what an agent program runs at each of its events. On any trouble it says nothing, and the agent goes on.

pub mod settings_file;

use std::io::{self, Read};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::presence::is_served;
use super::presence::{self, Activity, Presence, ReportedPane};
use super::programs::{Event, Moment, NativeWake, Program, Shape};
use super::prompt::{self, Audience};
use super::wake::{self, Reason};
use crate::cli::agent::ROLE_VARIABLE;
use crate::cli::screen;
use crate::handoff::name;
use crate::project::{Checkout, Project, Role, STORE_DIR};
use crate::service::client::instance;
use crate::service::{Agent, Next, ReaderStatus, Urgent, print};
use crate::swarmforge::Policy;
use crate::sys::text::{BYTE_ORDER_MARK, printable, printable_path, truncated};
use crate::sys::wait::with_timeout;

/// A daemon that is suspended, or a mailbox that is locked, must not hold the agent up.
const TIME_LIMIT: Duration = Duration::from_millis(800);
/// It holds a tool's whole result.
const MAX_INPUT_BYTES: u64 = 64 << 20;
/// The programs cut a longer text themselves, or put it in a file.
const MAX_MAIL_CHARS: usize = 6000;
/// With this exit code, Claude Code wakes the agent and gives it what was printed on standard error.
const WAKE: u8 = 2;

#[derive(Deserialize)]
struct Input {
    cwd: PathBuf,
    #[serde(alias = "sessionId")]
    session_id: Option<String>,
    #[serde(alias = "notificationType")]
    notification_type: Option<String>,
    /// Why a session has ended.
    reason: Option<Value>,
}

enum Reply {
    Nothing,
    Json(Value),
    Wake(String),
}

pub fn run(program: String, event: String) -> ExitCode {
    let reply = with_timeout(TIME_LIMIT, move || answer(&program, &event).map_err(io::Error::other));
    match reply {
        Ok(Reply::Json(reply)) => _ = screen::print_raw(format!("{reply}\n").as_bytes()),
        Ok(Reply::Wake(message)) if screen::print_error(&message).is_ok() => return WAKE.into(),
        Err(error) if std::env::var_os("HANDOFF_FS_LOG").is_some() => _ = screen::warn(&format!("{error:#}")),
        _ => {}
    }
    ExitCode::SUCCESS
}

fn answer(program: &str, event: &str) -> Result<Reply> {
    let mut text = String::new();
    io::stdin().take(MAX_INPUT_BYTES).read_to_string(&mut text)?;
    let input: Input = serde_json::from_str(text.trim_start_matches(BYTE_ORDER_MARK))?;
    let program = Program::named(program).map_err(anyhow::Error::msg)?;
    let event = program.event(event).context("the program has no such event")?;
    if program.is_borrowed_if_set.is_some_and(|variable| std::env::var_os(variable).is_some()) {
        return Ok(Reply::Nothing);
    }
    let dir = input.cwd.canonicalize()?;
    let checkout = Checkout::find(&dir)?;
    let project = Project::load_and_prepare(checkout.clone()).or_else(|_| Project::without_settings(checkout))?;
    let local: Vec<&Role> =
        project.roles_in(project.worktree_containing(&dir).context("no role works here")?).collect();
    // The variable may be another session's, so it counts only where the directory does not tell.
    let is_meant =
        |role: &&&Role| local.len() == 1 || std::env::var(ROLE_VARIABLE).is_ok_and(|name| name == role.name.as_str());
    let role = local.iter().find(is_meant).context("several roles work here")?;
    Hook {
        program,
        event,
        input: &input,
        project: &project,
        role,
        is_under_run: is_served(&project.checkout, &role.name),
    }
    .answer()
}

struct Hook<'a> {
    program: &'static Program,
    event: Event,
    input: &'a Input,
    project: &'a Project,
    role: &'a Role,
    /// `run` has given it its instructions, and starts another process for the next task.
    is_under_run: bool,
}

impl Hook<'_> {
    fn answer(&self) -> Result<Reply> {
        let (checkout, moment) = (&self.project.checkout, self.event.1);
        // What the agent is doing is recorded even if its mailbox cannot be read.
        let reader_status = Agent::of_role(self.project, self.role).reader_status().ok();
        let (reply, has_news) = Presence::update(checkout, &self.role.name, |presence| {
            let before = presence.clone();
            self.note_session(presence);
            let reply = self.reply(presence, reader_status.as_ref());
            let activity = self.activity(matches!(reply, Ok(Reply::Json(_)))).unwrap_or(presence.activity);
            if activity != presence.activity || moment == Moment::Dialog && activity == Activity::Asking {
                (presence.activity, presence.since) = (activity, Timestamp::now());
            }
            let needs_person = |it: &Presence| {
                (matches!(it.activity, Activity::Asking | Activity::Gone).then_some(it.since), it.ignored_duties())
            };
            (
                reply,
                needs_person(&before) != needs_person(presence)
                    || before.session != presence.session
                    || before.program != presence.program,
            )
        })?;
        if has_news && !self.is_under_run {
            instance::request_rescan(checkout);
        }
        reply
    }

    /// What the agent does after this event, if that tells.
    fn activity(&self, has_replied: bool) -> Option<Activity> {
        let is_a_dialog =
            |kind: &String| ["permission", "elicitation"].iter().any(|word| kind.to_lowercase().contains(word));
        match self.event.1 {
            // `/clear` ends one session and starts the next.
            Moment::SessionEnd if self.input.reason.as_ref().is_some_and(|reason| reason == "clear") => None,
            Moment::SessionEnd => Some(Activity::Gone),
            Moment::Dialog => self.input.notification_type.as_ref().is_none_or(is_a_dialog).then_some(Activity::Asking),
            Moment::Stop if has_replied => Some(Activity::Working),
            Moment::SessionStart | Moment::Stop | Moment::Interrupted => Some(Activity::Idle),
            Moment::Prompt | Moment::AfterTool => Some(Activity::Working),
            Moment::WakeFile => None,
        }
    }

    /// Records how the agent can be reached.
    fn note_session(&self, presence: &mut Presence) {
        // The id becomes an argument of a command.
        let is_plain = |id: &String| {
            id.starts_with(char::is_alphanumeric) && id.chars().all(|c| c.is_alphanumeric() || "-_".contains(c))
        };
        let session = self.input.session_id.clone().filter(is_plain);
        if presence.session != session || self.event.1 == Moment::SessionStart {
            (presence.given, presence.stops) = (Vec::new(), None);
        }
        (presence.program, presence.session) = (self.program.name.to_owned(), session);
        presence.is_under_run = self.is_under_run;
        let id = std::env::var("TMUX_PANE").ok().filter(|_| self.program.hooks_know_their_pane);
        // The variable is the socket's path, and then two numbers, with commas between.
        let socket = std::env::var("TMUX").ok().and_then(|tmux| Some(PathBuf::from(tmux.rsplitn(3, ',').nth(2)?)));
        let pane = id.map(|id| ReportedPane { id, socket, at: Timestamp::now() });
        let place = |pane: &Option<ReportedPane>| pane.clone().map(|pane| (pane.id, pane.socket));
        if place(&pane) != place(&presence.pane) || self.event.1 == Moment::SessionStart {
            presence.pane = pane;
        }
    }

    fn reply(&self, presence: &mut Presence, reader_status: Option<&ReaderStatus>) -> Result<Reply> {
        Ok(match (self.event.1, reader_status) {
            (Moment::SessionStart, _) if !self.is_under_run => self.greeting(reader_status)?,
            (Moment::AfterTool, Some(reader_status)) => {
                news(presence, reader_status).map_or(Reply::Nothing, |text| Reply::Json(self.context(&text)))
            }
            (Moment::Stop, Some(reader_status)) => {
                let reasons: Vec<String> =
                    news(presence, reader_status).into_iter().chain(self.reminder(presence, reader_status)).collect();
                match reasons.is_empty() {
                    true => Reply::Nothing,
                    false => Reply::Json(json!({"decision": "block", "reason": reasons.join("\n")})),
                }
            }
            (Moment::WakeFile, Some(reader_status)) if !self.is_under_run => self.wake_up(presence, reader_status),
            _ => Reply::Nothing,
        })
    }

    fn context(&self, text: &str) -> Value {
        match self.program.shape {
            Shape::Grouped { .. } => {
                json!({"hookSpecificOutput": {"hookEventName": self.event.0, "additionalContext": text}})
            }
            Shape::Flat => json!({"additionalContext": text}),
        }
    }

    fn greeting(&self, reader_status: Option<&ReaderStatus>) -> Result<Reply> {
        let mut text = prompt::instructions(self.project, self.role, Audience::Session)
            .unwrap_or_else(|error| format!("{error:#}\n"));
        match reader_status.map(|reader_status| (reader_status.work.clone(), &reader_status.pending.waiting)) {
            Some((Some(work), _)) => {
                text += &format!("\nYou have this task in process:\n{}", cut(&print::next(&Next::Work(work)), "next"))
            }
            Some((None, Some(_))) => text += "\nMail is waiting for you.\n",
            _ => {}
        }
        let mut reply = self.context(&text);
        if self.program.native_wake == Some(NativeWake::WatchedFile) {
            let file = presence::wake_file(&self.project.checkout, &self.role.name);
            std::fs::File::options().append(true).create(true).open(&file)?;
            reply["hookSpecificOutput"]["watchPaths"] = json!([file]);
        }
        Ok(Reply::Json(reply))
    }

    /// Why the agent should not stop yet, unless it has been told that often enough.
    fn reminder(&self, presence: &mut Presence, reader_status: &ReaderStatus) -> Option<String> {
        let mut pending = reader_status.pending.clone();
        // `run` gives out the mail, and sees for itself what is left.
        pending.waiting.take_if(|_| self.is_under_run);
        let Some(now) = pending.fingerprint() else {
            presence.stops = None;
            return None;
        };
        let count = presence.stops.filter(|&(before, _)| before == now).map_or(1, |(_, count)| count.saturating_add(1));
        presence.stops = Some((now, count.min(Presence::REMINDERS + 1)));
        let absolute = |path: &PathBuf| printable_path(self.role.worktree.join(STORE_DIR).join(path));
        let how = match Policy::of(&self.project.settings).has_board {
            true => "Finish it, and run swarm_handoff.sh or done_with_current.sh.",
            false => {
                "Finish it and run `handoff-fs done -m RESULT`, or run `handoff-fs fail -m REASON`. \
                      To wait for an answer first, run `handoff-fs sent last --wait`."
            }
        };
        let work = pending.work.iter().map(|path| format!("Your task {} is not ended. {how}", absolute(path)));
        let unsent = pending.unsent.iter().take(5).map(|entry| {
            let path = absolute(&entry.path);
            format!(
                "UNSENT: {path}: {}. Send it correctly if it is still wanted, and delete that file.",
                printable(&entry.reason)
            )
        });
        let waiting = pending.waiting.iter().map(|_| self.message(Reason::Mail));
        (count <= Presence::REMINDERS).then(|| work.chain(unsent).chain(waiting).collect::<Vec<_>>().join("\n"))
    }

    /// The mail may have been dealt with since the daemon changed the file.
    fn wake_up(&self, presence: &mut Presence, reader_status: &ReaderStatus) -> Reply {
        let pending = &reader_status.pending;
        let has_mail = pending.waiting.is_some() || !pending.work.is_empty() && presence.activity == Activity::Idle;
        let reason = has_mail.then_some(Reason::Mail).or((!pending.unsent.is_empty()).then_some(Reason::Unsent));
        news(presence, reader_status)
            .or(reason.map(|reason| self.message(reason) + "\n"))
            .map_or(Reply::Nothing, Reply::Wake)
    }

    /// The commands work with and without a mount.
    fn message(&self, reason: Reason) -> String {
        wake::message(&self.project.settings.wake, self.role, reason, false).to_owned()
    }
}

/// The urgent mail and the cancellations that this session has not been given.
fn news(presence: &mut Presence, reader_status: &ReaderStatus) -> Option<String> {
    let Urgent { mut cancelled, mut messages } = reader_status.urgent.clone();
    let hash = |path: &PathBuf| name::fingerprint(path.as_os_str().as_encoded_bytes());
    let all = cancelled.iter().map(|work| &work.path).chain(messages.iter().map(|message| &message.path));
    let given = std::mem::replace(&mut presence.given, all.map(hash).collect());
    cancelled.retain(|work| !given.contains(&hash(&work.path)));
    messages.retain(|message| !given.contains(&hash(&message.path)));
    let fresh = Some(Urgent { cancelled, messages }).filter(|fresh| !fresh.is_empty())?;
    let how = "To answer without dropping your task, run `handoff-fs send --re PATH -m ANSWER`.\n";
    let how = if fresh.messages.is_empty() { "" } else { how };
    Some(format!("Urgent handoff mail:\n{}{how}", cut(&print::urgent(&fresh), "next --urgent")))
}

fn cut(text: &str, command: &str) -> String {
    match truncated(text, MAX_MAIL_CHARS) {
        whole if whole == text => whole,
        start => format!("{start}\nFor the rest, run `handoff-fs {command}`.\n"),
    }
}
