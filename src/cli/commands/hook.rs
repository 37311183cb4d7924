use std::io::{self, Read};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use crate::agents::hooks::{self, HookReply};
use crate::cli::screen;
use crate::sys::wait::with_timeout;

/// The time limit for a hook, so that a suspended daemon or a locked mailbox cannot delay the agent.
const TIMEOUT: Duration = Duration::from_millis(800);
/// The most hook input that is read. The limit is large because the input can include a tool's whole output.
const MAX_INPUT_BYTES: u64 = 64 << 20;
/// With this exit code, Claude Code wakes the agent and gives it the hook's standard error.
const EXIT_TO_WAKE: u8 = 2;

/// Answer an agent program's event; `connect` has it run this
#[derive(clap::Args)]
#[command(after_help = "Example:\n  echo \"{\\\"cwd\\\": \\\"$PWD\\\"}\" | handoff-fs hook claude Stop")]
pub struct HookArgs {
    /// claude, codex, gemini or copilot
    program: String,
    /// The program's own name for the event
    event: String,
}

/// Handles one hook event from an agent program. Errors still exit with 0, so that the agent continues.
pub fn run(args: HookArgs) -> Result<ExitCode> {
    let reply = with_timeout(TIMEOUT, move || {
        let input = io::read_to_string(io::stdin().take(MAX_INPUT_BYTES))?;
        hooks::handle(&args.program, &args.event, &input, |name| std::env::var_os(name)).map_err(io::Error::other)
    });
    match reply {
        Ok(Some(HookReply::Json(json))) => _ = screen::print_raw(format!("{json}\n").as_bytes()),
        Ok(Some(HookReply::Wake(text))) if screen::print_error(&text).is_ok() => return Ok(EXIT_TO_WAKE.into()),
        Err(error) if std::env::var_os("HANDOFF_FS_LOG").is_some() => _ = screen::warn(&format!("{error:#}")),
        _ => {}
    }
    Ok(ExitCode::SUCCESS)
}
