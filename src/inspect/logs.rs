//! Finds the logs of `run`'s attempts, and reads them as they grow.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use std::{fs, mem};

use anyhow::Result;

use super::Snapshot;
use super::history::find::{self, ArchiveSearch};
use crate::handoff::RoleName;
use crate::project::run_record::current_attempt;
use crate::project::{Project, attempt_logs};
use crate::queue::follow::lookup::Precision;
use crate::sys::text::readable;

/// Tolerance for comparing file times, which come from a coarser clock than `SystemTime::now`.
const CLOCK_SLACK: Duration = Duration::from_secs(2);

enum Wanted {
    /// The latest attempt of each of these roles, or of all roles, and every later one.
    Roles(Option<BTreeSet<String>>),
    /// Every attempt at a task or a handoff.
    Mail(String),
}

pub struct Logs {
    project: Project,
    wanted: Wanted,
    /// The logs that may still grow, oldest first.
    open: Vec<Log>,
    /// The inodes of all the logs that have been seen. The items of a batch have a name each for one log.
    seen: HashSet<u64>,
    last_search: Option<SystemTime>,
}

pub struct Log {
    pub role: String,
    /// The id of the mail.
    pub id: String,
    /// The mail's subject, unless it has been archived or deleted.
    pub subject: Option<String>,
    pub number: String,
    path: PathBuf,
    /// The length and the time of the file when it was last read.
    version: Option<(u64, SystemTime)>,
    /// How much of the file has been shown, and the end of that.
    shown: (usize, Vec<u8>),
}

impl Logs {
    /// `subject` is a role, a pool, a handoff's id or a task's name. With none, this finds every role's logs.
    pub fn find(project: Project, subject: Option<&str>) -> Self {
        let name = subject.and_then(|name| name.parse::<RoleName>().ok());
        let owner = name.filter(|name| project.mailbox_owner(name).is_ok());
        let wanted = match (owner, subject) {
            (Some(name), _) => {
                Wanted::Roles(Some(project.members_of(&name).iter().chain([&name]).map(ToString::to_string).collect()))
            }
            (None, Some(subject)) => Wanted::Mail(subject.to_owned()),
            (None, None) => Wanted::Roles(None),
        };
        Self { project, wanted, open: Vec::new(), seen: HashSet::new(), last_search: None }
    }

    /// Passes the lines that are new since the last call to `show`, one log after another.
    /// With `is_last_call`, that includes a line which has no line break yet.
    pub fn read(&mut self, is_last_call: bool, mut show: impl FnMut(&Log, &[String]) -> Result<()>) -> Result<()> {
        self.open_new()?;
        let mut open = mem::take(&mut self.open);
        let latest: BTreeMap<String, PathBuf> = open.iter().map(|log| (log.role.clone(), log.path.clone())).collect();
        for log in &mut open {
            let is_running = |role: RoleName| current_attempt(&self.project.checkout, &role).is_some();
            let may_grow = latest.get(&log.role) == Some(&log.path) && log.role.parse().is_ok_and(is_running);
            let lines = log.new_lines(is_last_call || !may_grow);
            if !lines.is_empty() {
                show(log, &lines)?;
            }
        }
        // A role makes one attempt at a time, so its earlier logs are complete.
        open.retain(|log| latest.get(&log.role) == Some(&log.path));
        self.open = open;
        Ok(())
    }

    fn open_new(&mut self) -> Result<()> {
        let checkout = &self.project.checkout;
        let last_search = self.last_search.replace(SystemTime::now());
        let since = last_search.map_or(SystemTime::UNIX_EPOCH, |time| time - CLOCK_SLACK);
        let with_file = |(role, path): (String, PathBuf)| Some((path.metadata().ok()?, role, path));
        let mut new: Vec<_> =
            attempt_logs::log_files_since(checkout, since).into_iter().filter_map(with_file).collect();
        new.retain(|(file, ..)| !self.seen.contains(&file.ino()));
        new.sort_by_key(|(file, ..)| file.modified().ok());
        let inodes: Vec<u64> = new.iter().map(|(file, ..)| file.ino()).collect();
        match &self.wanted {
            Wanted::Roles(roles) => {
                let mut has_later = HashSet::new();
                new.reverse();
                new.retain(|(_, role, _)| has_later.insert(role.clone()) || last_search.is_some());
                new.retain(|(_, role, _)| roles.as_ref().is_none_or(|roles| roles.contains(role)));
                new.reverse();
            }
            Wanted::Mail(_) if new.is_empty() && last_search.is_some() => {}
            Wanted::Mail(subject) => {
                let snapshot = Snapshot::new(self.project.clone())?;
                let ids = find::by_task_or_id(&snapshot, subject, ArchiveSearch::AsFallback, Precision::AnyPart)?.1.ids;
                let files = ids.iter().flat_map(|id| attempt_logs::log_files(checkout, id));
                let paths: HashSet<PathBuf> = files.map(|(_, path)| path).collect();
                new.retain(|(.., path)| paths.contains(path));
            }
        }
        new.retain(|(file, ..)| self.seen.insert(file.ino()));
        self.seen.extend(inodes);
        let mut logs: Vec<Log> = new.into_iter().map(|(_, role, path)| Log::new(role, path)).collect();
        if !logs.is_empty()
            && let Ok(snapshot) = Snapshot::new(self.project.clone())
        {
            let subjects = find::subjects(&snapshot, logs.iter().map(|log| log.id.as_str()).collect());
            logs.iter_mut().for_each(|log| log.subject = subjects.get(&log.id).cloned());
        }
        self.open.extend(logs);
        Ok(())
    }
}

impl Log {
    fn new(role: String, path: PathBuf) -> Self {
        let mut names = path.iter().rev().map(|name| name.to_string_lossy());
        let number = names.next().and_then(|name| Some(name.split_once('-')?.0.to_owned())).unwrap_or_default();
        let id = names.next().unwrap_or_default().into_owned();
        Self { role, id, subject: None, number, path, version: None, shown: (0, Vec::new()) }
    }

    fn new_lines(&mut self, is_complete: bool) -> Vec<String> {
        const REMEMBERED_BYTES: usize = 256;
        let version = self.path.metadata().ok().and_then(|file| Some((file.len(), file.modified().ok()?)));
        let (len, end) = &self.shown;
        let has_rest = is_complete && version.is_some_and(|(file_len, _)| file_len > *len as u64);
        if mem::replace(&mut self.version, version) == version && !has_rest {
            return Vec::new();
        }
        let bytes = fs::read(&self.path).unwrap_or_default();
        // The middle of a long log is cut out while it is written, so the place may have to be found again.
        let start = match bytes.get(..*len) {
            Some(before) if before.ends_with(end) => *len,
            _ => bytes.windows(end.len()).rposition(|it| it == end).map_or(bytes.len() / 2, |at| at + end.len()),
        };
        let after_last_break = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        let stop = if is_complete { bytes.len() } else { after_last_break.max(start) };
        self.shown = (stop, bytes[stop.saturating_sub(REMEMBERED_BYTES)..stop].to_vec());
        // A progress bar overwrites its line after each carriage return, so only its last state is shown.
        let last_state = |line: &str| readable(line.rsplit('\r').find(|state| !state.is_empty()).unwrap_or_default());
        String::from_utf8_lossy(&bytes[start..stop]).lines().map(last_state).collect()
    }
}
