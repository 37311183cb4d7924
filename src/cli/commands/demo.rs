use std::env;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};

use crate::cli::screen::{self, BOLD, DIM, GOOD};
use crate::mount::fuse;
use crate::project::{Checkout, STORE_DIR};
use crate::service::client::daemon;

/// Each runs in a new directory. `ROLE$ ` starts a command in that role's mailbox, and `$ ` one in the main checkout.
/// `> ` continues a command. Any other line is shown as it is.
const SCRIPTS: [&str; 2] = [include_str!("demo-mail.txt"), include_str!("demo-plan.txt")];
const FIRST_ROLE: &str = "coder";
/// The prefix that marks a demo command as expected to fail.
const FAILS: &str = "! ";

/// Pass work round a throwaway swarm, showing each command
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs demo | less -R")]
pub struct DemoArgs {}

pub fn run() -> Result<()> {
    fuse::check_access()?;
    // Catch signals, so that Ctrl-C ends only the current demo command and this process can still unmount.
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    SCRIPTS.into_iter().try_for_each(|script| show_in_new_directory(script, &interrupted))
}

fn show_in_new_directory(script: &str, interrupted: &AtomicBool) -> Result<()> {
    let scratch = tempfile::Builder::new().prefix("handoff-demo-").tempdir()?;
    let root = scratch.path().canonicalize()?;
    let shown = show_script(script, &root, interrupted);
    if let Some(checkout) = Checkout::of_worktree(&root) {
        daemon::stop(&checkout)?;
    }
    scratch.close()?;
    shown
}

fn show_script(script: &str, root: &Path, interrupted: &AtomicBool) -> Result<()> {
    let mut lines = script.lines().peekable();
    while let Some(line) = lines.next() {
        ensure!(!interrupted.load(Relaxed), "interrupted");
        let Some((role, first_line)) = line.split_once("$ ") else {
            screen::print(&format!("{DIM}{line}{DIM:#}\n"))?;
            continue;
        };
        let mut command = first_line.to_owned();
        while let Some(more) = lines.peek().and_then(|line| line.strip_prefix("> ")) {
            command += &format!("\n{more}");
            lines.next();
        }
        show_command(role, &command, root)?;
    }
    screen::print("\n")
}

fn show_command(role: &str, marked: &str, root: &Path) -> Result<()> {
    let dir = match role {
        "" => root.to_owned(),
        FIRST_ROLE => root.join(STORE_DIR),
        _ => root.join(".worktrees").join(role).join(STORE_DIR),
    };
    let command = marked.strip_prefix(FAILS).unwrap_or(marked);
    screen::print(&format!("{GOOD}{role}${GOOD:#} {BOLD}{command}{BOLD:#}\n"))?;
    let output = shell(command, &dir)?.output().context("cannot run bash")?;
    screen::print_raw(&output.stdout)?;
    ensure!(output.status.success() != marked.starts_with(FAILS), "that step did not do what it should");
    Ok(())
}

/// Builds a bash command for `script`, with a clean environment in which `handoff-fs` runs this executable.
fn shell(script: &str, dir: &Path) -> Result<Command> {
    let mut command = Command::new("bash");
    command.arg("-c").arg(format!("exec 2>&1\nhandoff-fs() {{ \"$HANDOFF_FS\" \"$@\"; }}\n{script}"));
    let program = env::current_exe()?;
    // The stand-in must not find another handoff-fs first.
    let own_dir = program.parent().map(Path::to_owned);
    let path = env::join_paths(own_dir.into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap_or_default())))?;
    command.current_dir(dir).stdin(Stdio::null()).env_clear().env("PATH", path);
    command.env("HANDOFF_FS", program).env("GIT_CONFIG_NOSYSTEM", "1");
    for person in ["AUTHOR", "COMMITTER"] {
        command.env(format!("GIT_{person}_NAME"), "demo").env(format!("GIT_{person}_EMAIL"), "demo@example.invalid");
    }
    Ok(command)
}
