//! The commands and their flags. The help, the man page and the completions all come from here.

use std::path::PathBuf;

use clap::{Args, CommandFactory, Parser, Subcommand};

use super::init::NewRole;
use crate::daemon::{guardian, launch};
use crate::handoff::{RoleName, WorkerName};

pub const EXAMPLES: &str = "\
Examples:
  handoff-fs init coder QA && handoff-fs mount
  cd .swarmforge/handoffs
  printf 'type: note\\nto: QA\\npriority: 50\\nmessage: hi\\n' > outbox/hi
  cat inbox/next
  mv inbox/in_process/* inbox/completed/

Exit codes:
  0 success, 1 misuse or failure, 2 invalid draft or ambiguous queue";

/// Durable mailboxes for coding agents: send by writing, claim by reading, finish by moving
#[derive(Parser)]
#[command(name = "handoff-fs", version, after_help = EXAMPLES)]
pub struct Arguments {
    /// Find the project, and the caller's worktree, from DIR
    #[arg(short = 'C', value_name = "DIR", global = true)]
    pub directory: Option<PathBuf>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Set up roles and worktrees in a repository that has no SwarmForge
    #[command(after_help = "Example:\n  handoff-fs init lead coder reviewer:batch")]
    Init {
        /// The first gets the main checkout, and each other .worktrees/ROLE
        #[arg(required = true, value_name = "ROLE[:batch]")]
        roles: Vec<NewRole>,
    },
    /// Recover, mount the mailboxes, and return once they are served
    #[command(after_help = "Examples:\n  handoff-fs mount\n  handoff-fs mount --role coder --role QA")]
    Mount(MountOptions),
    /// Unmount, even when busy or stale, and end the daemon
    #[command(after_help = "Example:\n  handoff-fs unmount --role QA && git worktree remove .worktrees/QA")]
    Unmount {
        /// Unmount only this role's worktree, and leave the daemon running
        #[arg(long = "role", value_name = "ROLE")]
        roles: Vec<RoleName>,
    },
    /// Send a draft, and remove its file
    #[command(
        after_help = "Example:\n  printf 'type: note\\nto: QA\\npriority: 50\\nmessage: hello\\n' | handoff-fs send"
    )]
    Send {
        /// The draft; standard input if absent or `-`
        file: Option<PathBuf>,
    },
    /// Claim the next task, or print the current one again
    #[command(after_help = "Example:\n  handoff-fs next --wait --worker w1")]
    Next {
        /// Block until there is work
        #[arg(long)]
        wait: bool,
        /// Read as this worker, which has a current task of its own
        #[arg(long, value_name = "NAME")]
        worker: Option<WorkerName>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Complete the current task or batch
    #[command(after_help = "Example:\n  handoff-fs done 20260615T140531Z_000042_from_coder --next")]
    Done {
        /// Complete it only if it has this id, or this file name
        id: Option<String>,
        /// Complete this worker's task
        #[arg(long, value_name = "NAME")]
        worker: Option<WorkerName>,
        /// Then claim and print the next task
        #[arg(long)]
        next: bool,
    },
    /// Show who is working on what, what waits, and what needs attention
    #[command(after_help = "Example:\n  handoff-fs status --watch")]
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Show it again every second
        #[arg(long)]
        watch: bool,
    },
    /// Show each hop of a task with its waiting and working time
    #[command(after_help = "Example:\n  handoff-fs trace cave-setup")]
    Trace {
        /// A handoff's id or a task's name; recent traffic if absent
        #[arg(value_name = "ID|TASK")]
        subject: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Name each problem and its cure
    #[command(after_help = "Example:\n  handoff-fs doctor --repair")]
    Doctor {
        /// First apply the cures that cannot lose mail
        #[arg(long)]
        repair: bool,
    },
    /// Make SwarmForge's daemon and helper scripts run handoff-fs
    #[command(after_help = "Example:\n  handoff-fs install && ./swarm")]
    Install,
    /// Put SwarmForge's own scripts back
    Uninstall,
    /// Pass work round a throwaway swarm, showing each command
    Demo,
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(handoff-fs completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print the man page
    #[command(after_help = "Example:\n  handoff-fs man | man -l -")]
    Man,
    #[command(name = launch::COMMAND, hide = true)]
    Serve { selection: String },
    #[command(name = guardian::COMMAND, hide = true)]
    Guard { root: PathBuf, git_dir: PathBuf },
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

/// The command line without the daemon's own subcommands, which completions would otherwise offer.
pub fn public_command() -> clap::Command {
    let whole = Arguments::command();
    let public = whole.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    clap::Command::new("handoff-fs")
        .version(env!("CARGO_PKG_VERSION"))
        .args(whole.get_arguments().cloned())
        .subcommands(public)
}
