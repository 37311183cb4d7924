use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::ArgGroup;

use crate::cli::{Globals, agent};
use crate::handoff::WorkerName;

/// Send a draft and remove its file, or send what the flags describe
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  handoff-fs send --to QA --task cave-setup --commit HEAD\n  \
    handoff-fs send --to human -m 'may I delete it?' --wait\n  \
    printf 'type: note\\nto: QA\\npriority: 50\\nmessage: hello\\n' | handoff-fs send")]
#[command(group = ArgGroup::new("headers").multiple(true).conflicts_with("file"))]
pub struct SendArgs {
    /// The draft; standard input if absent or `-`, unless flags describe it
    pub file: Option<PathBuf>,
    /// The recipients, with commas between
    #[arg(long, value_name = "ROLES", group = "headers")]
    pub to: Vec<String>,
    /// What to say
    #[arg(short, long, group = "headers", allow_hyphen_values = true)]
    pub message: Option<String>,
    /// The task that this is part of
    #[arg(long, value_name = "NAME", group = "headers")]
    pub task: Option<String>,
    /// Send this commit, as a git_handoff
    #[arg(long, value_name = "REV", group = "headers")]
    pub commit: Option<String>,
    /// 0 to 99, lowest first [default: 50]
    #[arg(long, value_name = "N", group = "headers")]
    pub priority: Option<String>,
    /// Answer this mail, or `current`
    #[arg(long, value_name = "ID", group = "headers")]
    pub re: Option<String>,
    /// Show it to a recipient that is busy
    #[arg(long, group = "headers")]
    pub urgent: bool,
    /// Get a note when it has `failed`, or has `ended` either way
    #[arg(long, value_name = "WHEN", group = "headers")]
    pub notify: Option<String>,
    /// Add the text of this file, or of standard input
    #[arg(long, value_name = "FILE|-", group = "headers")]
    pub body: Option<PathBuf>,
    /// Then block until it is answered or has ended; exit with 3 if it failed
    #[arg(long)]
    pub wait: bool,
    /// Send as this worker, whose task `--re current` then means
    #[arg(long, value_name = "NAME")]
    pub worker: Option<WorkerName>,
}

pub fn run(globals: &Globals, args: SendArgs) -> Result<ExitCode> {
    agent::send(&globals.caller(args.worker.clone())?, &args)
}
