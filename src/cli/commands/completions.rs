use anyhow::Result;

use crate::cli::{help, screen};

/// Print a shell's completion script
#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(handoff-fs completions bash)")]
pub struct CompletionsArgs {
    /// The shell
    shell: clap_complete::Shell,
}

pub fn run(args: CompletionsArgs) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut help::for_completions(), "handoff-fs", &mut script);
    screen::print_raw(&script)
}
