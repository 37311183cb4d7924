use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

use crate::cli::{Globals, controls, screen};
use crate::inspect::history::find;
use crate::queue::work::archive::{MAX_FILES_PER_LOCK, candidates, exclude_mail_in_use};
use crate::queue::{kept_refs, lines};
use crate::service::{Agent, Control, Error};
use crate::sys::text::{format_duration, parse_duration};

/// Move old done and sent mail into archive/
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs archive --older-than 7d")]
pub struct ArchiveArgs {
    /// Such as 7d; the setting archive_after if absent
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    older_than: Option<Duration>,
}

/// Archives old mail in small chunks, so that other mail keeps moving and Ctrl-C loses nothing.
pub fn run(globals: &Globals, ArchiveArgs { older_than }: ArchiveArgs) -> Result<()> {
    let project = globals.project()?;
    let age = older_than.or(project.settings.archive_after).context("say how old, as in `--older-than 7d`")?;
    let snapshot = controls::snapshot_for_change(project)?;
    let before = find::time_ago(&snapshot, age);
    // A failure that has been followed up is marked so first, since the mail that shows it may be archived.
    controls::any_agent(&snapshot.swarm.project, Some(&snapshot))?.advance()?;
    let in_use = lines::mail_in_use(&snapshot.swarm).context("cannot tell which lines are open")?;
    let mut work = Vec::new();
    for mailbox in snapshot.readable() {
        let mut paths =
            candidates(mailbox, before).with_context(|| format!("cannot read {}", mailbox.path().display()))?;
        exclude_mail_in_use(&mut paths, &in_use);
        work.extend(mailbox.roles().roles.first().map(|role| (Agent::of_role(&snapshot.swarm.project, role), paths)));
    }
    // The progress bar is drawn only on a terminal.
    let progress = ProgressBar::new(work.iter().map(|(_, paths)| paths.len() as u64).sum());
    progress.set_style(ProgressStyle::with_template("Archiving {wide_bar} {pos}/{len}, {eta} left")?);
    let mut count = 0;
    let mut first_error = None;
    for (agent, paths) in &work {
        let archived = paths.chunks(MAX_FILES_PER_LOCK).try_for_each(|chunk| {
            count += match agent.control(Control::Archive { paths: chunk.to_vec(), before }) {
                // The role has been removed meanwhile. Its history is archived the next time.
                Err(Error::NoRole { .. }) => 0,
                archived => archived?.len(),
            };
            progress.inc(chunk.len() as u64);
            Ok(())
        });
        // Keep the first error and continue, so that one stuck mailbox does not block the others.
        first_error = first_error.or(archived.err());
    }
    progress.finish_and_clear();
    // A day that has been deleted from the archive lets its refs go. If git fails, they go the next time.
    let _ = kept_refs::prune(&snapshot.swarm);
    let files = if count == 1 { "file" } else { "files" };
    screen::print(&format!("ARCHIVED: {count} {files} older than {}\n", format_duration(age)))?;
    first_error.map_or(Ok(()), Err)
}
