//! Finds the mail that must stay out of the archive.

use std::collections::HashSet;
use std::io;

use super::Lines;
use crate::project::run_record::current_attempts;
use crate::queue::follow::lookup;
use crate::queue::mailbox::graph::Id;
use crate::queue::mailbox::{Mailbox, Swarm};
use crate::store::Folder;

/// Returns the ids of all the mail in the lines that are open or waited for.
pub fn mail_in_use(swarm: &Swarm) -> io::Result<HashSet<Id>> {
    let readable = swarm.present_mailboxes().into_iter();
    let (elsewhere, here): (Vec<&Mailbox>, Vec<&Mailbox>) = readable.partition(|mailbox| mailbox.is_elsewhere());
    let mut files = lookup::list_files(&[here, elsewhere.clone()].concat(), &Folder::OPEN)?;
    files.extend(lookup::list_files(&elsewhere, &[Folder::Completed, Folder::Failed])?);
    let mut open = lookup::read_all_headers(&files.iter().collect::<Vec<_>>(), |file, headers| {
        (Folder::OPEN.contains(&file.folder) || headers.remote_line().is_open).then(|| headers.id().to_owned())
    })?;
    open.extend(current_attempts(&swarm.project.checkout).into_iter().flat_map(|attempt| attempt.mail));

    let lines = Lines::around(swarm, &open)?;
    let mut evaluation = lines.evaluate();
    let mut roots = lines.with_ancestors(&open);
    roots.retain(|root| evaluation.state(root).is_open());
    let pending = lines.pending.iter().filter_map(|id| lines.nodes.get(id));
    let awaited = pending.flat_map(|waiter| &waiter.mail.after);
    let in_use = lines.with_descendants(roots.iter().map(|root| &root.id).chain(awaited));
    Ok(in_use.into_iter().map(|node| node.id.clone()).collect())
}
