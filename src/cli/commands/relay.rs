use anyhow::Result;

use crate::cli::Globals;

/// Carry mail to and from other machines, until Ctrl-C
#[derive(clap::Args)]
#[command(hide = !cfg!(feature = "relay"), after_help = "Example:\n  NATS_TOKEN=$(cat ~/.nats-token) handoff-fs relay")]
pub struct RelayArgs {
    /// Take this machine's roles from any other machine that has claimed them
    #[arg(long)]
    take_over: bool,
}

#[cfg(feature = "relay")]
pub fn run(globals: &Globals, RelayArgs { take_over }: RelayArgs) -> Result<()> {
    let project = globals.project()?;
    crate::daemon::logging::start_on_stderr();
    Err(crate::relay::run(project, take_over).into())
}

#[cfg(not(feature = "relay"))]
pub fn run(_: &Globals, _: RelayArgs) -> Result<()> {
    anyhow::bail!("this build has no relay; install handoff-fs again with `--features relay`")
}
