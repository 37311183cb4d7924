//! The commands and their flags. The help, the man page and the completions all come from here.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand};

use super::options::{MountOptions, RoleCommand, RunOptions, SendOptions, TraceOptions};
use crate::agents::Program;
use crate::daemon::{guardian, launch};
use crate::handoff::{Priority, Remark, RoleName, WorkerName};
use crate::project::ReceiveMode;
use crate::setup::init::NewRole;
use crate::sys::text::parse_span;

/// Durable mailboxes for coding agents, in which every task ends and is heard of
#[derive(Parser)]
#[command(name = "handoff-fs", version)]
pub struct Arguments {
    /// Find the project, and the caller's worktree, from DIR
    #[arg(short = 'C', value_name = "DIR", global = true)]
    pub directory: Option<PathBuf>,
    /// Send, claim and finish as this role, or as `human`
    #[arg(long = "as", id = "as_role", value_name = "ROLE", global = true)]
    pub role: Option<RoleName>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Set up roles and worktrees, where there is no SwarmForge
    #[command(
        after_help = "Examples:\n  handoff-fs init --agent claude lead coder QA\n  handoff-fs init lead worker:3 reviewer:batch"
    )]
    Init {
        /// The first gets the main checkout, and each other .worktrees/ROLE; with a count, it is a pool of so many
        #[arg(required = true, value_name = "ROLE[:COUNT][:batch]")]
        roles: Vec<NewRole>,
        /// Also connect this program, and write settings for `run`: claude, codex, gemini or copilot
        #[arg(long, value_name = "NAME", value_parser = Program::named)]
        agent: Option<&'static Program>,
    },
    /// Add hooks to an agent program, so that it gets its mail
    #[command(after_help = "Example:\n  handoff-fs connect claude coder QA")]
    Connect {
        /// claude, codex, gemini or copilot
        #[arg(value_parser = Program::named)]
        program: &'static Program,
        /// All of them if absent
        #[arg(value_name = "ROLE")]
        roles: Vec<RoleName>,
        /// Take the hooks away instead
        #[arg(long)]
        remove: bool,
    },
    /// Start a command for each task, until Ctrl-C
    #[command(after_help = "Examples:\n  handoff-fs run\n  handoff-fs run QA --until-idle -- ./check.sh")]
    Run(RunOptions),
    /// Carry mail to and from other machines, until Ctrl-C
    #[command(hide = !cfg!(feature = "relay"), after_help = "Example:\n  NATS_TOKEN=$(cat ~/.nats-token) handoff-fs relay")]
    Relay {
        /// Take this machine's roles from any other machine that has claimed them
        #[arg(long)]
        take_over: bool,
    },
    /// Print the instructions for a role's agent
    #[command(after_help = "Example:\n  handoff-fs prompt QA")]
    Prompt {
        /// That of the caller if absent
        role: Option<RoleName>,
    },
    /// Answer an agent program's event; `connect` has it run this
    #[command(after_help = "Example:\n  echo \"{\\\"cwd\\\": \\\"$PWD\\\"}\" | handoff-fs hook claude Stop")]
    Hook {
        /// claude, codex, gemini or copilot
        program: String,
        /// The program's own name for the event
        event: String,
    },
    /// Start the daemon, and return once the mailboxes are served
    #[command(after_help = "Examples:\n  handoff-fs mount\n  handoff-fs mount --role coder --role QA")]
    Mount(MountOptions),
    /// Unmount, even when busy or stale, and end the daemon
    #[command(after_help = "Example:\n  handoff-fs unmount --role QA && git worktree remove .worktrees/QA")]
    Unmount {
        /// Unmount only this role's worktree, and leave the daemon running
        #[arg(long = "role", value_name = "ROLE")]
        roles: Vec<RoleName>,
    },
    /// Send a draft and remove its file, or send what the flags describe
    #[command(after_help = "Examples:\n  handoff-fs send --to QA --task cave-setup --commit HEAD\n  \
        handoff-fs send --to human -m 'may I delete it?' --wait\n  \
        printf 'type: note\\nto: QA\\npriority: 50\\nmessage: hello\\n' | handoff-fs send")]
    Send(SendOptions),
    /// Claim the next task, or print the current one again
    #[command(after_help = "Example:\n  handoff-fs next --wait --worker w1")]
    Next {
        /// Block until there is work
        #[arg(long)]
        wait: bool,
        /// Print waiting answers and urgent mail instead, and claim nothing
        #[arg(long, conflicts_with = "wait")]
        urgent: bool,
        /// For SwarmForge's helpers: refuse work in process that is not a `task`, or not a `batch`
        #[arg(long, value_name = "KIND", hide = true)]
        only: Option<ReceiveMode>,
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
        /// One line for its sender
        #[arg(short, long, value_name = "RESULT", allow_hyphen_values = true)]
        message: Option<Remark>,
        /// For SwarmForge's helpers: refuse work in process that is not a `task`, or not a `batch`
        #[arg(long, value_name = "KIND", hide = true)]
        only: Option<ReceiveMode>,
        /// Complete this worker's task
        #[arg(long, value_name = "NAME")]
        worker: Option<WorkerName>,
        /// Then claim and print the next task
        #[arg(long)]
        next: bool,
    },
    /// Give up the current task or batch
    #[command(after_help = "Example:\n  handoff-fs fail -m 'the tests need a database'")]
    Fail {
        /// Give it up only if it has this id, or this file name
        id: Option<String>,
        /// Why, for its sender
        #[arg(short, long, value_name = "REASON", allow_hyphen_values = true)]
        message: Remark,
        /// Give up this worker's task
        #[arg(long, value_name = "NAME")]
        worker: Option<WorkerName>,
        /// Then claim and print the next task
        #[arg(long)]
        next: bool,
    },
    /// Show what has become of the mail that you sent
    #[command(after_help = "Example:\n  handoff-fs sent cave-setup --wait")]
    Sent {
        /// Only this mail, with its answers
        #[arg(value_name = "ID|TASK|last")]
        subject: Option<String>,
        /// Block until none of it is open; exit with 3 if any failed
        #[arg(long)]
        wait: bool,
        /// Ask as this worker
        #[arg(long, value_name = "NAME")]
        worker: Option<WorkerName>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show who works on what, what waits, and what needs attention
    #[command(after_help = "Example:\n  handoff-fs status --watch")]
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Show it again every second
        #[arg(long)]
        watch: bool,
        /// Exit with 3 if anything needs attention
        #[arg(long, conflicts_with = "watch")]
        check: bool,
    },
    /// Show each hop of a task with its waiting and working time
    #[command(after_help = "Examples:\n  handoff-fs trace cave-setup\n  handoff-fs trace --since 8h")]
    Trace(TraceOptions),
    /// Have roles claim nothing more; their mail still arrives
    #[command(after_help = "Example:\n  handoff-fs pause coder QA")]
    Pause {
        /// All of them if absent
        #[arg(value_name = "ROLE")]
        roles: Vec<RoleName>,
    },
    /// End a pause
    #[command(after_help = "Example:\n  handoff-fs resume")]
    Resume {
        /// All of them if absent
        #[arg(value_name = "ROLE")]
        roles: Vec<RoleName>,
    },
    /// Fail mail that is waiting or in process, or dismiss a failure
    #[command(after_help = "Example:\n  handoff-fs cancel cave-setup -m 'wrong cave'")]
    Cancel {
        /// A handoff's id or a task's name
        #[arg(value_name = "ID|TASK", required_unless_present = "all")]
        subject: Option<String>,
        /// All mail
        #[arg(long, conflicts_with = "subject")]
        all: bool,
        /// Only this role's copy
        #[arg(long = "role", value_name = "ROLE")]
        only: Option<RoleName>,
        /// Why, for its reader and its sender
        #[arg(short, long, value_name = "REASON", allow_hyphen_values = true)]
        message: Option<Remark>,
    },
    /// Have mail done again, or delivered to whoever lacks it
    #[command(after_help = "Example:\n  handoff-fs retry cave-setup")]
    Retry {
        /// A handoff's id, or a task's name for the step where it stopped
        #[arg(value_name = "ID|TASK")]
        subject: String,
        /// Only this role's copy
        #[arg(long = "role", value_name = "ROLE")]
        only: Option<RoleName>,
    },
    /// Give waiting mail to another role, or another priority
    #[command(after_help = "Example:\n  handoff-fs move 000042_from_coder --to QA --priority 10")]
    Move {
        /// A handoff's id, or a part of it
        id: String,
        /// The role that is to have it
        #[arg(long, value_name = "ROLE", required_unless_present = "priority")]
        to: Option<RoleName>,
        /// 0 to 99, lowest first
        #[arg(long, value_name = "N")]
        priority: Option<Priority>,
        /// Only this role's copy
        #[arg(long = "role", value_name = "ROLE")]
        only: Option<RoleName>,
    },
    /// Add or remove a role, also while the swarm runs
    #[command(
        subcommand,
        after_help = "Examples:\n  handoff-fs role add worker-4 --pool worker\n  handoff-fs role remove worker-1 --to worker"
    )]
    Role(RoleCommand),
    /// Move old done and sent mail into archive/
    #[command(after_help = "Example:\n  handoff-fs archive --older-than 7d")]
    Archive {
        /// Such as 7d; the setting archive_after if absent
        #[arg(long, value_name = "DURATION", value_parser = parse_span)]
        older_than: Option<Duration>,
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
    #[command(after_help = "Example:\n  handoff-fs uninstall")]
    Uninstall,
    /// Pass work round a throwaway swarm, showing each command
    #[command(after_help = "Example:\n  handoff-fs demo | less -R")]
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
