//! Writing the draft that the flags of `send` describe. It is then judged like any other.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::commands::send::SendArgs;
use crate::handoff::{CommitRef, GIT_HANDOFF, MAX_DRAFT_BYTES, MAX_VALUE_CHARS, NOTE, Priority, header};
use crate::project::{Checkout, git};
use crate::service::Agent;
use crate::sys::child::run_with_timeout;
use crate::sys::text::{BYTE_ORDER_MARK, quoted, truncated};

pub fn is_described(options: &SendArgs) -> bool {
    let SendArgs { to, message, task, commit, priority, re, urgent, notify, body, .. } = options;
    let has_value = [message, task, commit, priority, re, notify].iter().any(|value| value.is_some());
    has_value || !to.is_empty() || *urgent || body.is_some()
}

pub fn draft(options: &SendArgs, agent: &Agent) -> Result<Vec<u8>> {
    let SendArgs { to, message, task, commit, priority, re, urgent, notify, body, .. } = options;
    ensure!(!to.is_empty() || re.is_some(), "say who gets it, with --to ROLES or --re ID");
    let body = body.as_deref().map(read_body).transpose()?.unwrap_or_default();
    let (message, from_body) = (message.as_deref().unwrap_or_default().trim(), String::from_utf8_lossy(&body));
    let subject = one_line(if message.is_empty() { &from_body } else { message });
    match commit {
        None => ensure!(
            subject.is_some() || task.is_some(),
            "say what to send, with -m MESSAGE, --body FILE or --commit REV"
        ),
        Some(_) if task.is_none() && re.is_none() && subject.is_none() => {
            bail!("name the commit's task, with --task NAME")
        }
        Some(_) => {}
    }
    let has_default = re.is_some() || agent.settings().is_some_and(|settings| settings.default_priority.is_some());
    let headers = [
        (header::TYPE, Some(if commit.is_some() { GIT_HANDOFF } else { NOTE }.to_owned())),
        (header::TO, (!to.is_empty()).then(|| to.join(","))),
        (header::PRIORITY, priority.clone().or((!has_default).then(|| Priority::default().to_string()))),
        (header::TASK, task.clone().or(subject.clone().filter(|_| commit.is_some() && re.is_none()))),
        (header::COMMIT, commit.as_deref().map(|revision| commit_of(revision, agent.checkout_dir())).transpose()?),
        (header::MESSAGE, subject.clone().or(task.clone()).filter(|_| commit.is_none())),
        (header::RE, re.clone()),
        (header::URGENT, urgent.then(|| "yes".to_owned())),
        (header::NOTIFY, notify.clone()),
    ];
    let mut text = String::new();
    for (name, value) in headers.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        ensure!(!value.contains(char::is_control), "--{name} {} must be one line of plain text", quoted(&value));
        text += &format!("{name}: {value}\n");
    }
    text.push('\n');
    if !message.is_empty() && (commit.is_some() || subject.as_deref() != Some(message)) {
        text += &format!("{message}\n{}", if body.is_empty() { "" } else { "\n" });
    }
    Ok([text.as_bytes(), &body].concat())
}

/// As much of the start of `text` as a header can hold.
fn one_line(text: &str) -> Option<String> {
    let line = text.lines().map(|line| line.replace(char::is_control, " ")).find(|line| !line.trim().is_empty())?;
    Some(truncated(line.trim(), MAX_VALUE_CHARS))
}

/// One byte past the limit is how the judge knows that a text is too large.
fn read_body(file: &Path) -> Result<Vec<u8>> {
    let read = || -> io::Result<Vec<u8>> {
        let input: Box<dyn Read> =
            if file == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
        let mut bytes = Vec::new();
        input.take(MAX_DRAFT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        Ok(bytes.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(&bytes).to_vec())
    };
    read().with_context(|| format!("cannot read {}", file.display()))
}

/// A draft names only `HEAD` or an id, so git is asked about a branch, a tag or the like.
fn commit_of(revision: &str, worktree: &Path) -> Result<String> {
    const TIME_LIMIT: Duration = Duration::from_secs(10);
    if CommitRef::parse(revision).is_some() {
        return Ok(revision.to_owned());
    }
    // Git would otherwise answer for the checkout around it.
    ensure!(Checkout::is_worktree(worktree), "{} is no git worktree; give the commit's id", worktree.display());
    let mut command = git(worktree);
    command.args(["rev-parse", "--verify", "--end-of-options", &format!("{revision}^{{commit}}")]);
    let id = run_with_timeout(&mut command, TIME_LIMIT);
    Ok(id.with_context(|| format!("--commit {} names no commit", quoted(revision)))?.trim().to_owned())
}
