//! Checks for files that are damaged, stray, left over, repeated or missing.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use crate::handoff::{RoleName, StandardName, header, name};
use crate::inspect::problem::{Problem, ProblemKind, REPAIR, report_unreadable};
use crate::inspect::snapshot::{Contents, Snapshot};
use crate::queue::follow::lookup;
use crate::queue::{Days, Mailbox};
use crate::store::{Entry, Folder, layout};
use crate::swarmforge::leftovers;

/// The most waiting files that the quick check for damage opens in each mailbox.
const MAX_FILES_OPENED: usize = 100;

/// For each role name, the hashes of the ids of the handoffs that the role has received.
type IdHashesByRole = HashMap<String, HashSet<u64>>;

/// Finds damaged, stray and leftover files among a mailbox's waiting and in-process mail.
pub fn bad_files<'a>(_: &Snapshot, contents: &'a Contents) -> io::Result<Vec<Problem>> {
    let Contents { mailbox, in_process, .. } = contents;
    let mut problems: Vec<_> = in_process.damaged.iter().map(|it| damaged(mailbox, &it.path, &it.reason)).collect();
    for path in &contents.temporary {
        problems.extend(check_leftover(mailbox, path)?);
    }
    for path in &contents.strays {
        let (why, cure) = if path.starts_with(Folder::New.path()) {
            ("it is no *.handoff", "if it is a draft, move it into its sender's own outbox/; otherwise delete it")
        } else {
            ("it ends a task only in a mounted mailbox", "delete it, and run the command of that name")
        };
        let text = format!("nobody will read {}, since {why}", mailbox.absolute_path(path).display());
        problems.push(Problem::of_mailbox(ProblemKind::BadFile, mailbox, &text, cure));
    }
    // Check files with non-standard names first, as they are the likeliest to be damaged; then go in claim order.
    let sort_key = |path: &'a PathBuf| Reverse((name::is_sealed(layout::file_name(path)), path.as_os_str()));
    let mut waiting: BinaryHeap<_> = contents.waiting.iter().map(sort_key).collect();
    for Reverse((_, path)) in std::iter::from_fn(|| waiting.pop()).take(MAX_FILES_OPENED) {
        problems.extend(check_waiting(mailbox, Path::new(path))?);
    }
    Ok(problems)
}

fn check_waiting(mailbox: &Mailbox, path: &Path) -> io::Result<Option<Problem>> {
    Ok(mailbox.store.load_headers(path)?.and_then(Result::err).map(|reason| damaged(mailbox, path, &reason)))
}

fn check_leftover(mailbox: &Mailbox, path: &Path) -> io::Result<Option<Problem>> {
    let is_abandoned = leftovers::is_abandoned(&mailbox.store, mailbox.clock(), path)?;
    Ok(is_abandoned.then(|| repairable(mailbox, path, "was left by an interrupted operation", "")))
}

fn damaged(mailbox: &Mailbox, path: &Path, reason: &str) -> Problem {
    repairable(mailbox, path, &format!("is damaged: {reason}"), ", which moves it to failed/")
}

/// Builds a problem for a file that `doctor --repair` can fix. `effect` is appended to the suggested cure.
fn repairable(mailbox: &Mailbox, path: &Path, fault: &str, effect: &str) -> Problem {
    let text = format!("{} {fault}", mailbox.absolute_path(path).display());
    Problem::of_mailbox(ProblemKind::BadFile, mailbox, &text, &format!("{REPAIR}{effect}")).repairable()
}

/// Scans all stored mail for bad files, duplicate ids, and sent handoffs that a recipient has no copy of.
pub fn history(snapshot: &Snapshot) -> Vec<Problem> {
    let mailboxes: Vec<&Mailbox> = snapshot.readable().collect();
    // List the sends before the inboxes, so that mail which is delivered during the scan never seems missing.
    let sends_of = |it: &&Mailbox| Ok([it.handoffs_in(Folder::Sent)?, it.handoffs_in(Folder::Failed)?].concat());
    let sends: Vec<io::Result<Vec<PathBuf>>> = mailboxes.iter().map(sends_of).collect();
    let mut held = IdHashesByRole::new();
    let inboxes: Vec<_> = mailboxes.iter().map(|mailbox| scan_inbox(mailbox, &mut held)).collect();
    // Search only the archive directories for the days of these sends, since a copy is archived by its send date.
    let day_of = |path: &PathBuf| layout::archive_dir_of(StandardName::parse(layout::file_name(path))?.id);
    let days = Days::Only(sends.iter().flatten().flatten().filter_map(day_of).collect());
    for file in lookup::list_archived(&mailboxes, &days).unwrap_or_default() {
        let roles = file.mailbox.roles();
        if let (Some(name), Ok(Some(role))) = (file.name(), roles.owner_at(&file.mailbox.store, &file.path)) {
            held.entry(role.to_string()).or_default().insert(name::fingerprint(name.id));
        }
    }
    let mut problems = Vec::new();
    for ((mailbox, sends), inbox) in mailboxes.into_iter().zip(sends).zip(inboxes) {
        for result in [inbox, sends.and_then(|sends| missing_copies(mailbox, sends, &held))] {
            match result {
                Ok(found) => problems.extend(found),
                Err(error) => report_unreadable(&mut problems, mailbox, &error),
            }
        }
    }
    problems
}

/// Finds the bad files among all received mail, and adds its ids to `all_held` if the whole scan succeeds.
fn scan_inbox(mailbox: &Mailbox, all_held: &mut IdHashesByRole) -> io::Result<Vec<Problem>> {
    let store = &mailbox.store;
    let roles = mailbox.roles();
    let mut problems = Vec::new();
    let mut held: IdHashesByRole = roles.names.iter().map(|role| (role.to_string(), HashSet::new())).collect();
    let mut unfinished: HashMap<(u64, &RoleName), PathBuf> = HashMap::new();
    for folder in [Folder::Blocked, Folder::New, Folder::InProcess, Folder::Completed, Folder::Failed, Folder::Moved] {
        store.walk(folder, |dir, entry| {
            let path = dir.join(&entry.name);
            let problem = match Entry::of(&path) {
                Entry::Restamp => check_leftover(mailbox, &path)?,
                Entry::Mail { folder: Folder::New | Folder::Blocked, .. } => check_waiting(mailbox, &path)?,
                _ => None,
            };
            let is_own_send = folder == Folder::Failed
                && store.read_headers(&path)?.is_none_or(|headers| headers.get(header::RECIPIENT).is_none());
            if problem.is_some() || is_own_send {
                problems.extend(problem);
                return Ok(());
            }
            let Some(id) = store.id_at(dir, &entry.name)? else { return Ok(()) };
            let Some(role) = roles.owner_at(store, &path)? else { return Ok(()) };
            let hash = name::fingerprint(&id);
            held.get_mut(role.as_str()).map(|ids| ids.insert(hash));
            if Folder::INBOX.contains(&folder)
                && let Some(earlier) = unfinished.get(&(hash, role))
                && store.exists(earlier)?
                && store.exists(&path)?
            {
                let fault = format!("repeats {}", path.display());
                problems.push(repairable(mailbox, earlier, &fault, ", which keeps the furthest"));
            }
            if Folder::OPEN.contains(&folder) {
                unfinished.insert((hash, role), path);
            }
            Ok(())
        })?;
    }
    all_held.extend(held);
    Ok(problems)
}

fn missing_copies(mailbox: &Mailbox, sends: Vec<PathBuf>, held: &IdHashesByRole) -> io::Result<Vec<Problem>> {
    let lacks = |role: &str, id: &str| held.get(role).is_some_and(|ids| !ids.contains(&name::fingerprint(id)));
    let mut problems = Vec::new();
    // Skip this check under SwarmForge's task board, whose Stop button deletes recipients' copies on purpose.
    if mailbox.roles().policy.has_board {
        return Ok(problems);
    }
    for path in sends {
        // Skip the send without opening it if its file name lists the recipients and each has a copy.
        if let Some(name) = StandardName::parse(layout::file_name(&path))
            && name.recipients().is_some_and(|mut roles| !roles.any(|role| lacks(role, name.id)))
        {
            continue;
        }
        let Some(headers) = mailbox.store.read_headers(&path)? else { continue };
        let lacking: Vec<&str> = headers.recipients().filter(|role| lacks(role, headers.id())).collect();
        // Also skip received mail (it has a `recipient`) and sends with an error report (they are listed as unsent).
        if lacking.is_empty() || headers.get(header::RECIPIENT).is_some() || mailbox.store.read_report(&path)?.is_some()
        {
            continue;
        }
        let text = format!("{} is not held by {}", mailbox.absolute_path(&path).display(), lacking.join(", "));
        let verb = if path.starts_with(Folder::Sent.path()) { "copy" } else { "move" };
        let cure = format!(
            "they may have finished it before their copy was removed; if they have not, {verb} it into {}, which \
             delivers it to them again and so redoes the work",
            mailbox.absolute_path(Folder::Outbox.path()).display()
        );
        problems.push(Problem::of_mailbox(ProblemKind::MissingCopy, mailbox, &text, &cure));
    }
    Ok(problems)
}
