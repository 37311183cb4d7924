//! What `next` and `done` print. The tokens are SwarmForge's, which agents' prompts rely on.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::handoff::text::{printable, printable_path};
use crate::handoff::{RoleName, header};
use crate::queue::{Assignment, Finished, Item, Mailbox, Swarm, Unsent, Work};

fn absolute(mailbox: &Mailbox, path: &Path) -> String {
    printable_path(mailbox.path().join(path))
}

pub(super) fn work(swarm: &Swarm, mailbox: &Mailbox, work: &Work) -> io::Result<String> {
    Ok(match work {
        Work::Assigned(assignment) if assignment.is_batch() => batch(mailbox, assignment),
        Work::Assigned(assignment) => assignment.items.iter().map(|item| task(mailbox, item)).collect(),
        Work::Ambiguous(paths) => ambiguous(mailbox, paths),
        Work::None => format!("NO_TASK\n{}", unsent(mailbox, &swarm.unsent(mailbox)?)),
    })
}

fn task(mailbox: &Mailbox, Item { path, handoff }: &Item) -> String {
    let (path, from, kind) = (absolute(mailbox, path), printable(handoff.sender()), printable(handoff.kind()));
    let name = handoff.get(header::TASK).map(|task| format!("TASK_NAME: {}\n", printable(task))).unwrap_or_default();
    let body = handoff.body();
    let end = if body.is_empty() || body.ends_with('\n') { "" } else { "\n" };
    format!("TASK: {path}\nFROM: {from}\nTYPE: {kind}\nPRIORITY: {}\n{name}PAYLOAD:\n{body}{end}", handoff.priority())
}

fn batch(mailbox: &Mailbox, Assignment { path, items, .. }: &Assignment) -> String {
    let priority = items.first().map(|item| item.handoff.priority()).unwrap_or_default();
    let mut text = format!("BATCH: {}\nCOUNT: {}\nPRIORITY: {priority}\n", absolute(mailbox, path), items.len());
    text.extend(
        items.iter().zip(1_usize..).map(|(item, number)| format!("\nBATCH_ITEM: {number}\n{}", task(mailbox, item))),
    );
    text
}

pub(super) fn ambiguous(mailbox: &Mailbox, paths: &[PathBuf]) -> String {
    let mut text =
        "AMBIGUOUS_TASK_STATE: several are in process; move all but one to inbox/new/ or inbox/completed/\n".to_owned();
    text.extend(paths.iter().map(|path| format!("- {}\n", absolute(mailbox, path))));
    text
}

pub(super) fn unsent(mailbox: &Mailbox, entries: &[Unsent]) -> String {
    entries
        .iter()
        .map(|entry| format!("UNSENT: {}: {}\n", absolute(mailbox, &entry.path), printable(&entry.reason)))
        .collect()
}

pub(super) fn completed(mailbox: &Mailbox, finished: &Finished) -> String {
    let files = finished.files.iter().map(|path| format!("COMPLETED: {}\n", absolute(mailbox, path)));
    files.chain(finished.batch.iter().map(|path| format!("COMPLETED_BATCH: {}\n", absolute(mailbox, path)))).collect()
}

pub(super) fn role_required(roles: &[RoleName], cure: &str) -> String {
    format!("ROLE_REQUIRED: this worktree is shared by {}; {cure}\n", RoleName::join(roles, ", "))
}

pub(super) fn work_as_json(swarm: &Swarm, mailbox: &Mailbox, work: &Work) -> io::Result<String> {
    let absolute = |path: &Path| mailbox.path().join(path).to_string_lossy().into_owned();
    let item = |Item { path, handoff }: &Item| {
        // In reverse, so that the first of a repeated header wins, as it does everywhere.
        let headers: BTreeMap<_, _> =
            handoff.headers().iter().rev().map(|(name, value)| (name, value.trim())).collect();
        json!({"path": absolute(path), "headers": headers, "body": handoff.body()})
    };
    let (state, paths, items, unsent) = match work {
        Work::Assigned(assignment) => {
            let state = if assignment.is_batch() { "batch" } else { "task" };
            (state, std::slice::from_ref(&assignment.path), assignment.items.as_slice(), Vec::new())
        }
        Work::Ambiguous(paths) => ("ambiguous", paths.as_slice(), [].as_slice(), Vec::new()),
        Work::None => ("no_task", [].as_slice(), [].as_slice(), swarm.unsent(mailbox)?),
    };
    let answer = json!({
        "state": state,
        "paths": paths.iter().map(|path| absolute(path)).collect::<Vec<_>>(),
        "items": items.iter().map(item).collect::<Vec<_>>(),
        "unsent": unsent.iter().map(|entry| json!({"path": absolute(&entry.path), "reason": entry.reason})).collect::<Vec<_>>(),
    });
    Ok(format!("{answer}\n"))
}
