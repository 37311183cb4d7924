//! Builds a draft from the flags of `send`, such as `--to` and `-m`. The draft is then validated like any other.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use crate::handoff::{
    BODY_LINE, CommitRef, GIT_HANDOFF, MAX_DRAFT_BYTES, MAX_VALUE_CHARS, NOTE, Priority, header, header_line,
};
use crate::project::Checkout;
use crate::project::git::resolve_revision;
use crate::service::Agent;
use crate::swarmforge::Policy;
use crate::sys::text::{bytes_without_bom, quoted, truncated};

#[derive(clap::Args, Default, PartialEq)]
#[group(conflicts_with = "file")]
pub struct DraftArgs {
    /// The recipients, with commas between
    #[arg(long, value_name = "ROLES")]
    to: Vec<String>,
    /// What to say
    #[arg(short, long, allow_hyphen_values = true)]
    message: Option<String>,
    /// The task that this is part of
    #[arg(long, value_name = "NAME")]
    task: Option<String>,
    /// Send this commit, as a git_handoff
    #[arg(long, value_name = "REV")]
    commit: Option<String>,
    /// 0 to 99, lowest first [default: 50]
    #[arg(long, value_name = "N")]
    priority: Option<String>,
    /// Answer this mail, or `current`
    #[arg(long, value_name = "ID")]
    re: Option<String>,
    /// Hold it until these have ended well, with all that they lead to
    #[arg(long, value_name = "TASKS|IDS")]
    after: Vec<String>,
    /// Show it to a recipient that is busy
    #[arg(long)]
    urgent: bool,
    /// Get a note when it has `failed`, or has `ended` either way
    #[arg(long, value_name = "WHEN")]
    notify: Option<String>,
    /// Add the text of this file, or of standard input
    #[arg(long, value_name = "FILE|-")]
    body: Option<PathBuf>,
}

impl DraftArgs {
    /// Whether the mail is neither an answer nor a commit, so that its work starts from the sender's `HEAD`.
    pub fn starts_from_head(&self) -> bool {
        !self.to.is_empty() && self.re.is_none() && self.commit.is_none()
    }

    pub fn compose(&self, agent: &Agent) -> Result<Vec<u8>> {
        let Self { to, message, task, commit, priority, re, after, urgent, notify, body } = self;
        ensure!(!to.is_empty() || re.is_some(), "say who gets it, with --to ROLES or --re ID");
        let body = body.as_deref().map(read_body).transpose()?.unwrap_or_default();
        let message = message.as_deref().unwrap_or_default().trim();
        let subject =
            if message.is_empty() { first_line(&String::from_utf8_lossy(&body)) } else { first_line(message) };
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
        let priority =
            if has_default { priority.clone() } else { priority.clone().or(Some(Priority::default().to_string())) };
        let (kind, task, words) = match commit {
            None => (NOTE, task.clone(), subject.clone().or(task.clone())),
            // A commit sent as an answer (`--re`) needs no default task name: it inherits the question's.
            Some(_) if re.is_some() => (GIT_HANDOFF, task.clone(), None),
            Some(_) => (GIT_HANDOFF, task.clone().or(subject.clone()), None),
        };
        let headers = [
            (header::TYPE, Some(kind.to_owned())),
            (header::TO, (!to.is_empty()).then(|| to.join(","))),
            (header::PRIORITY, priority),
            (header::TASK, task),
            (header::COMMIT, commit.as_deref().map(|revision| commit_of(revision, agent.checkout_dir())).transpose()?),
            (header::MESSAGE, words),
            (header::RE, re.clone()),
            (header::AFTER, (!after.is_empty()).then(|| after.join(","))),
            (header::URGENT, urgent.then(|| "yes".to_owned())),
            (header::NOTIFY, notify.clone()),
        ];
        let mut text = String::new();
        for (name, value) in headers.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            ensure!(!value.contains(char::is_control), "--{name} {} must be one line of plain text", quoted(&value));
            text += &header_line(name, &value);
        }
        // SwarmForge's helper, which sends commits on a task board, takes only a blank line here.
        let is_for_helper = commit.is_some() && agent.settings().is_some_and(|it| Policy::of(&it).has_board);
        text.extend([if is_for_helper { "" } else { BODY_LINE }, "\n"]);
        if !message.is_empty() && (commit.is_some() || subject.as_deref() != Some(message)) {
            text += &format!("{message}\n{}", if body.is_empty() { "" } else { "\n" });
        }
        Ok([text.as_bytes(), &body].concat())
    }
}

/// The first line of `text` that is not blank, cut to fit in a header.
fn first_line(text: &str) -> Option<String> {
    let line = text.lines().map(|line| line.replace(char::is_control, " ")).find(|line| !line.trim().is_empty())?;
    Some(truncated(line.trim(), MAX_VALUE_CHARS))
}

/// Reads the `--body` file up to one byte past the size limit, so that validation can detect an oversized body.
fn read_body(file: &Path) -> Result<Vec<u8>> {
    let read = || -> io::Result<Vec<u8>> {
        let input: Box<dyn Read> =
            if file == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
        let mut bytes = Vec::new();
        input.take(MAX_DRAFT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        Ok(bytes_without_bom(&bytes).to_vec())
    };
    read().with_context(|| format!("cannot read {}", file.display()))
}

/// Resolves a branch, tag or other revision to a commit id, since a draft accepts only `HEAD` or an id.
fn commit_of(revision: &str, worktree: &Path) -> Result<String> {
    if CommitRef::parse(revision).is_some() {
        return Ok(revision.to_owned());
    }
    // Require a real worktree, or git would resolve the revision in an enclosing checkout.
    ensure!(Checkout::is_worktree(worktree), "{} is no git worktree; give the commit's id", worktree.display());
    resolve_revision(worktree, revision).with_context(|| format!("--commit {} names no commit", quoted(revision)))
}
