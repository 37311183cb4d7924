//! Finding unfinished mail whose role has been taken out of `roles.tsv`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use crate::handoff::header;
use crate::project::{Project, Role, RoleKind};
use crate::queue::{Mailbox, Swarm};
use crate::store::{Folder, layout};

const CURE: &str = "put the role back in .swarmforge/roles.tsv with that worktree; or send the work to another role, \
                    and move these files to inbox/completed/";

const CURE_FOR_FORMER: &str = "give it to a role with `handoff-fs move ID --to ROLE`, or `cancel` it";

/// A problem and its cure for each role that has such mail.
pub fn find(project: &Project, readable: &[&Mailbox]) -> Vec<(String, &'static str)> {
    let is_role = |name: &str| project.everyone().any(|role| role.name.as_str() == name);
    let mut problems = Vec::new();
    let (former, present): (Vec<&Mailbox>, Vec<&Mailbox>) =
        readable.iter().partition(|one| one.kind() == RoleKind::Former);
    for mailbox in present {
        problems.extend(unfinished_mail(mailbox, &is_role));
    }
    for worktree in project.worktrees_without_role() {
        // Only a role has a mailbox, so one is lent to this worktree. None of its mail has a reader.
        let roles = project.roles.iter().take(1).map(|role| Role { worktree: worktree.clone(), ..role.clone() });
        let swarm = Swarm::for_command(
            Project { roles: roles.collect(), others: Vec::new(), ..project.clone() },
            Arc::default(),
        );
        for mailbox in swarm.mailboxes().filter(|mailbox| mailbox.locate().is_ok()) {
            problems.extend(unfinished_mail(mailbox, &|_| false));
        }
    }
    let of_former = former.into_iter().flat_map(|mailbox| unfinished_mail(mailbox, &|_| false));
    problems
        .into_iter()
        .map(|problem| (problem, CURE))
        .chain(of_former.map(|problem| (problem, CURE_FOR_FORMER)))
        .collect()
}

fn unfinished_mail(mailbox: &Mailbox, has_reader: &dyn Fn(&str) -> bool) -> Vec<String> {
    let mut counts: BTreeMap<String, (usize, usize)> = BTreeMap::new();
    for folder in [Folder::New, Folder::InProcess] {
        for path in mailbox.handoffs_in(folder).unwrap_or_default() {
            // Going by the name saves opening each file of a long queue.
            if named_recipients(&path).is_some_and(|mut names| names.all(has_reader)) {
                continue;
            }
            let Ok(Some(headers)) = mailbox.read_headers(&path) else { continue };
            let recipients: Vec<&str> = match headers.get(header::RECIPIENT) {
                Some(recipient) => vec![recipient],
                None => headers.recipients().collect(),
            };
            if !recipients.is_empty() && !recipients.iter().copied().any(has_reader) {
                let (waiting, in_process) = counts.entry(recipients.join(", ")).or_default();
                *(if folder == Folder::New { waiting } else { in_process }) += 1;
            }
        }
    }
    let inbox = mailbox.path().join(layout::INBOX);
    let describe = |(role, (waiting, in_process))| {
        format!(
            "{role} is no role of {} any more, but has mail there: {waiting} waiting, {in_process} in process",
            inbox.display()
        )
    };
    counts.into_iter().map(describe).collect()
}

fn named_recipients(path: &Path) -> Option<impl Iterator<Item = &str>> {
    Some(path.file_stem()?.to_str()?.split_once("_to_")?.1.split('_').filter(|&word| word != "for"))
}
