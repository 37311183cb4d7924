//! Finding the handoffs that a command's ID or TASK argument refers to. No lock is taken.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::{io, thread};

use jiff::Timestamp;

use crate::handoff::{Handoff, StandardName, Ticket, header};
use crate::queue::mailbox::{Mailbox, NoMatch, Result};
use crate::store::{Folder, layout};

/// The location of a handoff's file: its mailbox, folder and path.
pub struct MailFile<'a> {
    pub mailbox: &'a Mailbox,
    pub folder: Folder,
    pub path: PathBuf,
}

impl MailFile<'_> {
    pub fn name(&self) -> Option<StandardName<'_>> {
        StandardName::parse(layout::file_name(&self.path))
    }
}

/// Lists the handoff files in `folders`. Each folder is read in turn, so mail that moves to a later one is still seen.
pub fn list_files<'a>(mailboxes: &[&'a Mailbox], folders: &[Folder]) -> io::Result<Vec<MailFile<'a>>> {
    let mut files = Vec::new();
    for &folder in folders {
        for &mailbox in mailboxes {
            files.extend(mailbox.handoffs_in(folder)?.into_iter().map(|path| MailFile { mailbox, folder, path }));
        }
    }
    Ok(files)
}

/// Which days of the archive to read.
pub enum Days {
    All,
    Since(Timestamp),
    /// Only the days whose archive directories are in this set.
    Only(BTreeSet<PathBuf>),
}

impl Days {
    /// Returns the archive days to search for a TASK or ID argument: the date in a complete id, or else all days.
    pub fn containing_id_or_task(wanted: &str) -> Self {
        layout::archive_dir_of(id_from_argument(wanted)).map_or(Self::All, |day| Self::Only([day].into()))
    }
}

pub fn list_archived<'a>(mailboxes: &[&'a Mailbox], days: &Days) -> io::Result<Vec<MailFile<'a>>> {
    let is_wanted = |day: &&PathBuf| match days {
        Days::All => true,
        Days::Since(time) => **day >= layout::archive_dir_at(*time),
        Days::Only(days) => days.contains(*day),
    };
    let mut files = Vec::new();
    for &mailbox in mailboxes {
        for day in mailbox.store.archived_days()?.iter().filter(is_wanted) {
            let paths = mailbox.store.files_in(day)?;
            files.extend(paths.into_iter().map(|path| MailFile { mailbox, folder: Folder::Archive, path }));
        }
    }
    Ok(files)
}

/// The handoff ids that a command's TASK or ID argument matched, and whether it matched as a task name.
pub struct Match {
    pub ids: BTreeSet<String>,
    pub is_task: bool,
}

/// Extracts the handoff id from `wanted` if that is a handoff's file name or path. Otherwise returns `wanted`.
pub fn id_from_argument(wanted: &str) -> &str {
    Path::new(wanted).file_name().and_then(StandardName::parse).map_or(wanted, |name| name.id)
}

/// How much of an id a name has to give.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    /// Any part of an id or of a file name will do. This is for looking at mail.
    AnyPart,
    /// See `names_id`. This is for changing mail, where a mistyped task must not match by chance.
    WithNumber,
    /// The same, or `from_ROLE`. This is for the mail that a draft answers or waits for.
    NumberOrSender,
}

/// Whether `wanted` is `id`, its file's name or path, or whole words of it that begin with its time or its number.
pub fn names_id(wanted: &str, id: &str) -> bool {
    let wanted = id_from_argument(wanted);
    let (Some(_), Some((time, from_number))) = (Ticket::from_id(id), id.split_once('_')) else { return wanted == id };
    let part = wanted.strip_prefix(time).and_then(|rest| rest.strip_prefix('_')).unwrap_or(wanted);
    let part = part.split_once("_to_").map_or(part, |(of_id, _recipients)| of_id);
    from_number.strip_prefix(part).is_some_and(|rest| rest.is_empty() || rest.starts_with('_'))
}

/// Returns the id of the one handoff that `wanted` names.
pub fn find_id(files: &[MailFile], wanted: &str, precision: Precision) -> Result<String> {
    match_id(&ids_of(files)?, wanted, precision, "id", &[])
}

/// Returns the ids of the task named `wanted`, or else the one id that it matches. May open one file of each handoff.
pub fn find_task_or_id(files: &[MailFile], wanted: &str, precision: Precision) -> Result<Match> {
    let ids = ids_of(files)?;
    // No task is named like this, so no file has to be opened.
    if wanted.contains("_from_") && ids.iter().any(|(id, _)| names_id(wanted, id)) {
        return Ok(Match { ids: [match_id(&ids, wanted, Precision::WithNumber, "id", &[])?].into(), is_task: false });
    }
    let mut seen = HashSet::new();
    let one_of_each: Vec<&MailFile> = ids.iter().filter(|(id, _)| seen.insert(id)).map(|&(_, file)| file).collect();
    let tasks = read_all_headers(&one_of_each, |_, headers| {
        Some((headers.id().to_owned(), headers.get(header::TASK)?.to_owned()))
    })?;
    let named: BTreeSet<String> = tasks.iter().filter(|(_, task)| task == wanted).map(|(id, _)| id.clone()).collect();
    if !named.is_empty() {
        return Ok(Match { ids: named, is_task: true });
    }
    let names: Vec<&str> = tasks.iter().map(|(_, task)| task.as_str()).collect();
    Ok(Match { ids: [match_id(&ids, wanted, precision, "id or task", &names)?].into(), is_task: false })
}

pub fn ids_of<'a, 'b>(files: &'a [MailFile<'b>]) -> io::Result<Vec<(String, &'a MailFile<'b>)>> {
    let mut ids = Vec::new();
    for file in files {
        let id = file.mailbox.store.id_at(layout::parent(&file.path), layout::file_name(&file.path))?;
        ids.extend(id.map(|id| (id, file)));
    }
    Ok(ids)
}

/// Returns the one id that matches `wanted` in whole or in part. `what` and `tasks` only go into the error message.
fn match_id(
    ids: &[(String, &MailFile)],
    wanted: &str,
    precision: Precision,
    what: &'static str,
    tasks: &[&str],
) -> Result<String> {
    const MAX_LISTED_MATCHES: usize = 5;
    let whole = id_from_argument(wanted);
    if ids.iter().any(|(id, _)| id == whole) {
        return Ok(whole.to_owned());
    }
    // Match a path by its file name only, since the file may have moved since the path was printed.
    let part = wanted.rsplit('/').next().unwrap_or(wanted);
    let is_named = |(id, file): &&(String, &MailFile)| {
        let name = layout::file_name(&file.path);
        match precision {
            Precision::AnyPart => !part.is_empty() && (id.contains(wanted) || name.to_string_lossy().contains(part)),
            Precision::NumberOrSender if wanted.starts_with("from_") && id.ends_with(wanted) => true,
            Precision::NumberOrSender | Precision::WithNumber => name == part || names_id(wanted, id),
        }
    };
    let matching: BTreeSet<&String> = ids.iter().filter(is_named).map(|(id, _)| id).collect();
    let latest: Vec<String> = matching.iter().rev().take(MAX_LISTED_MATCHES).map(|&id| id.clone()).collect();
    let known = || ids.iter().map(|(id, _)| id.as_str()).chain(tasks.iter().copied()).collect();
    match latest.as_slice() {
        [only] => Ok(only.clone()),
        [] => Err(NoMatch::Unknown { what, wanted: wanted.to_owned(), near: similar_names(whole, known()) }.into()),
        _ => Err(NoMatch::Ambiguous { wanted: wanted.to_owned(), count: matching.len(), latest }.into()),
    }
}

fn similar_names(wanted: &str, known: HashSet<&str>) -> Vec<String> {
    const MAX_SUGGESTIONS: usize = 3;
    const MAX_COMPARED_CHARS: usize = 200;
    let wanted: String = wanted.chars().take(MAX_COMPARED_CHARS).collect::<String>().to_lowercase();
    let similarity = |name: &str| if name.contains(&wanted) { 1.0 } else { strsim::jaro_winkler(&wanted, name) };
    let scored = known.into_iter().map(|name| (similarity(&name.to_lowercase()), name));
    let mut near: Vec<(f64, &str)> = scored.filter(|(score, _)| *score > 0.75).collect();
    near.sort_by(|a, b| b.0.total_cmp(&a.0).then_with(|| b.1.cmp(a.1)));
    near.into_iter().take(MAX_SUGGESTIONS).map(|(_, name)| name.to_owned()).collect()
}

/// Reads each file's headers and collects what `keep` returns, in order.
pub fn read_all_headers<T: Send>(
    files: &[&MailFile],
    keep: impl Fn(&MailFile, Handoff) -> Option<T> + Sync,
) -> io::Result<Vec<T>> {
    read_in_parallel(files, |file| Ok(file.mailbox.store.read_headers(&file.path)?.and_then(|found| keep(file, found))))
}

/// Collects what `read_one` returns for each of `files`, in order. Threads overlap the slow reads of old mail.
pub(in crate::queue) fn read_in_parallel<File: Sync, T: Send>(
    files: &[File],
    read_one: impl Fn(&File) -> io::Result<Option<T>> + Sync,
) -> io::Result<Vec<T>> {
    const THREADS: usize = 16;
    const MIN_FILES_PER_THREAD: usize = 256;
    let read =
        |part: &[File]| -> io::Result<Vec<T>> { part.iter().filter_map(|it| read_one(it).transpose()).collect() };
    if files.len() <= MIN_FILES_PER_THREAD {
        return read(files);
    }
    thread::scope(|scope| {
        let parts = files.chunks(files.len().div_ceil(THREADS).max(MIN_FILES_PER_THREAD));
        let readers: Vec<_> = parts.map(|part| scope.spawn(|| read(part))).collect();
        let mut all = Vec::new();
        for reader in readers {
            all.extend(reader.join().map_err(|_| io::Error::other("a reading thread failed"))??);
        }
        Ok(all)
    })
}

#[cfg(test)]
mod tests {
    use super::names_id;

    #[test]
    fn a_change_needs_the_whole_number_of_an_id() {
        let id = "20260615T140531Z_000042_from_coder";
        let file = format!("inbox/new/50_{id}_to_QA.handoff");
        for name in [id, &file, "000042", "000042_from_coder", "20260615T140531Z_000042", "000042_from_coder_to_QA"] {
            assert!(names_id(name, id), "{name}");
        }
        for name in ["", "hand", "42", "0000", "coder", "from_coder", "2026", "20260615T140531Z", "000042_from_cod"] {
            assert!(!names_id(name, id), "{name}");
        }
    }
}
