//! The flags of the commands that have many.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Subcommand};

use crate::handoff::{RoleName, WorkerName};
use crate::setup::init::NewRole;
use crate::sys::text::parse_span;

#[derive(Args)]
#[command(group = ArgGroup::new("headers").multiple(true).conflicts_with("file"))]
pub struct SendOptions {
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

#[derive(Args)]
pub struct RunOptions {
    /// All of them if absent
    #[arg(value_name = "ROLE")]
    pub roles: Vec<RoleName>,
    /// Exit when none of the roles has work; with 3 if any failed
    #[arg(long)]
    pub until_idle: bool,
    /// End an attempt that takes longer, such as 30m
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    pub timeout: Option<Duration>,
    /// It gets the instructions and the task on standard input; the setting run.command if absent
    #[arg(last = true)]
    pub command: Vec<String>,
}

#[derive(Args)]
pub struct TraceOptions {
    /// A handoff's id or a task's name; recent traffic if absent
    #[arg(value_name = "ID|TASK")]
    pub subject: Option<String>,
    /// All that happened in this time, such as 8h, with a summary
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    pub since: Option<Duration>,
    /// Only what has failed, and why
    #[arg(long)]
    pub failed: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct MountOptions {
    /// Be the daemon, until SIGTERM or SIGINT
    #[arg(long)]
    pub foreground: bool,
    /// Mount only this role's worktree; the others are served as plain directories
    #[arg(long = "role", value_name = "ROLE")]
    pub roles: Vec<RoleName>,
    /// Mount nothing; only deliver and wake
    #[arg(long, conflicts_with = "roles")]
    pub no_fuse: bool,
    /// Where FUSE cannot be used, warn and carry on as with --no-fuse
    #[arg(long, conflicts_with_all = ["roles", "no_fuse"])]
    pub fuse_optional: bool,
}

#[derive(Subcommand)]
pub enum RoleCommand {
    /// Add a role, with a worktree of its own
    Add {
        /// Its name
        #[arg(value_name = "ROLE[:batch]")]
        role: NewRole,
        /// Make it a member of this pool, which may be a new one
        #[arg(long, value_name = "NAME")]
        pool: Option<RoleName>,
    },
    /// Remove a role and its worktree; its history and its branch stay
    Remove {
        /// Its name
        role: RoleName,
        /// The role or pool that gets its open mail
        #[arg(long, value_name = "ROLE")]
        to: Option<RoleName>,
    },
}
