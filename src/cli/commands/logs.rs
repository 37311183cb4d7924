use std::thread;
use std::time::Duration;

use anyhow::Result;

use crate::cli::Globals;
use crate::cli::screen::{self, BOLD};
use crate::inspect::logs::{Log, Logs};
use crate::project::Project;
use crate::sys::text::printable;
use crate::sys::wait::has_no_reader;

const MAX_NAME_WIDTH: usize = 24;

/// Show what agents under `run` say and do
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  handoff-fs logs -f\n  handoff-fs logs cave-setup")]
pub struct LogsArgs {
    /// The latest attempt of a role or of a pool's members, or every attempt at some mail; each role's latest if absent
    #[arg(value_name = "ROLE|ID|TASK")]
    subject: Option<String>,
    /// Go on showing new lines and new attempts, until Ctrl-C
    #[arg(short, long)]
    follow: bool,
}

pub fn run(globals: &Globals, LogsArgs { subject, follow }: LogsArgs) -> Result<()> {
    let mut logs = Logs::find(Project::load(globals.checkout()?)?, subject.as_deref());
    let mut last_heading = String::new();
    let mut show = |log: &Log, lines: &[String]| {
        let name = log.subject.as_ref().map(|it| format!("{}, ", screen::cut(it, MAX_NAME_WIDTH))).unwrap_or_default();
        let heading = printable(&format!("== {}: {name}{}, log {}", log.role, log.id, log.number));
        if heading != last_heading {
            screen::print(&format!("{BOLD}{heading}{BOLD:#}\n"))?;
            last_heading = heading;
        }
        screen::print(&(lines.join("\n") + "\n"))
    };
    logs.read(!follow, &mut show)?;
    while follow && !has_no_reader(std::io::stdout()) {
        thread::sleep(Duration::from_millis(200));
        logs.read(false, &mut show)?;
    }
    if last_heading.is_empty() && !follow { screen::print("`run` has kept no output of that yet.\n") } else { Ok(()) }
}
