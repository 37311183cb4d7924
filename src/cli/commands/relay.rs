//! `relay`, which only a build with that feature can run.

use anyhow::Result;

use crate::project::Project;

#[cfg(feature = "relay")]
pub fn run(project: Project, take_over: bool) -> Result<()> {
    crate::daemon::logging::start_on_stderr();
    Err(crate::relay::run(project, take_over).into())
}

#[cfg(not(feature = "relay"))]
pub fn run(_: Project, _: bool) -> Result<()> {
    anyhow::bail!("this build has no relay; install handoff-fs again with `--features relay`")
}
