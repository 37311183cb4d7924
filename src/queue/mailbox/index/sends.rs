//! The parts of the index that serve a sender: its latest sends, and the answers that it has received.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::{CopyId, Index, is_recipient_copy};
use crate::handoff::{Handoff, RoleName, StandardName, Ticket, header, name};
use crate::store::{DirEntry, Folder, Store, layout};

pub const MAX_RECENT_SENDS: usize = 1000;

/// The few headers that the index keeps of a sent handoff.
#[derive(Debug)]
pub struct SendSummary {
    pub id: String,
    pub to: Vec<String>,
    pub task: Option<String>,
    pub created_at: Option<Timestamp>,
}

impl SendSummary {
    pub fn of(headers: &Handoff) -> Self {
        Self {
            id: headers.id().to_owned(),
            to: headers.recipients().map(str::to_owned).collect(),
            task: headers.get(header::TASK).map(str::to_owned),
            created_at: headers.time(header::CREATED_AT),
        }
    }
}

struct IndexedSend {
    path: PathBuf,
    /// The send's main headers, or `None` until its file has been read.
    summary: Option<Arc<SendSummary>>,
}

/// A cache of each sender's latest sends, in sending order. Notices are left out, since no agent wrote them.
#[derive(Default)]
pub(super) struct RecentSends(HashMap<String, BTreeMap<Vec<u8>, IndexedSend>>);

impl RecentSends {
    fn add(&mut self, dir: &Path, name: &OsStr) {
        if StandardName::parse(name).is_some_and(|standard| name::is_notice_id(standard.id)) {
            return;
        }
        let Some(sender) = name::sender_in(name) else { return };
        let sends = self.0.entry(sender.to_owned()).or_default();
        let key = name::without_priority(name).to_vec();
        sends.entry(key).or_insert_with(|| IndexedSend { path: dir.join(name), summary: None });
        if sends.len() > MAX_RECENT_SENDS {
            sends.pop_first();
        }
    }

    fn latest(&mut self, store: &Store, sender: &RoleName, limit: usize) -> io::Result<Vec<Arc<SendSummary>>> {
        let Some(own) = self.0.get_mut(sender.as_str()) else { return Ok(Vec::new()) };
        let mut recent = Vec::new();
        for IndexedSend { path, summary } in own.values_mut().rev().take(limit) {
            if summary.is_none() {
                *summary = store.read_headers(path)?.map(|headers| Arc::new(SendSummary::of(&headers)));
            }
            recent.extend(summary.clone());
        }
        Ok(recent)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReceivedAnswer {
    pub copy: CopyId,
    pub from: String,
    pub created_at: Option<Timestamp>,
    pub is_notice: bool,
}

/// A cache of received answers, by the id that each answers. Mail older than the ids asked about is not read.
#[derive(Default)]
pub(super) struct AnswerCache {
    /// The cache covers all mail that was sent at or after this time.
    since: Timestamp,
    /// Hashes of the file names that have been read, so that no file is read twice.
    read: HashSet<u64>,
    /// The days of the archive that have been read.
    days: HashSet<PathBuf>,
    by_question: HashMap<String, Vec<ReceivedAnswer>>,
}

impl Index {
    pub(super) fn update_sends(&mut self, path: &Path) -> io::Result<()> {
        match &mut self.cache.sends {
            Some(sends) if self.store.exists(path)? => sends.add(Folder::Sent.path(), layout::file_name(path)),
            // Drop the cached sends when one leaves `sent/`: only a new listing shows which are now the latest.
            _ => {
                self.cache.sends = None;
                self.cache.archived_sends = None;
            }
        }
        Ok(())
    }

    /// The latest sends of `sender` in `sent/`, newest first, up to `limit` of them.
    pub fn recent_sends(&mut self, sender: &RoleName, limit: usize) -> io::Result<Vec<Arc<SendSummary>>> {
        if self.cache.sends.is_none() {
            let mut sends = RecentSends::default();
            self.store.list(Folder::Sent.path())?.iter().for_each(|entry| sends.add(Folder::Sent.path(), &entry.name));
            self.cache.sends = Some(sends);
        }
        self.cache.sends.get_or_insert_default().latest(&self.store, sender, limit)
    }

    /// The latest sends of `sender` in the last few days of the archive, newest first.
    pub fn archived_sends(&mut self, sender: &RoleName, limit: usize) -> io::Result<Vec<Arc<SendSummary>>> {
        const MAX_DAYS: usize = 7;
        let days = self.store.archived_days()?;
        // Drop the cache of archived sends if it refers to an archive day that has been deleted.
        let has_day = |send: &IndexedSend| days.contains(layout::parent(&send.path));
        self.cache.archived_sends.take_if(|sends| !sends.0.values().flat_map(BTreeMap::values).all(has_day));
        if self.cache.archived_sends.is_none() {
            let mut sends = RecentSends::default();
            for day in days.iter().rev().take(MAX_DAYS) {
                let is_own = |name: &OsStr| name::sender_in(name).is_some_and(|it| self.roles.role(it).is_some());
                self.store.list(day)?.iter().filter(|it| is_own(&it.name)).for_each(|it| sends.add(day, &it.name));
            }
            self.cache.archived_sends = Some(sends);
        }
        self.cache.archived_sends.get_or_insert_default().latest(&self.store, sender, limit)
    }

    /// Returns the received answers to each id in `questions`, oldest first. Ids with no answer are left out.
    pub fn answers_to(&mut self, questions: &[&str]) -> io::Result<HashMap<String, Vec<ReceivedAnswer>>> {
        /// How long before a question to start searching for its answers, in case a clock was set back.
        const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(10);
        let asked_at = |id: &&str| Ticket::from_id(id).map_or(Timestamp::UNIX_EPOCH, |(ticket, _)| ticket.time);
        let Some(oldest) = questions.iter().map(asked_at).min() else { return Ok(HashMap::new()) };
        let since = oldest.checked_sub(MAX_CLOCK_SKEW).unwrap_or(oldest);
        if self.cache.answers.as_ref().is_none_or(|answers| answers.since > since) {
            self.read_answers_since(since).inspect_err(|_| self.cache.answers = None)?;
        }
        self.read_archived_answers(questions.iter().map(asked_at)).inspect_err(|_| self.cache.answers = None)?;
        let answers_to = |&id: &&str| {
            let mut answers = self.cache.answers.as_ref()?.by_question.get(id)?.clone();
            answers.sort_by_key(|answer| answer.created_at);
            Some((id.to_owned(), answers))
        };
        Ok(questions.iter().filter_map(answers_to).collect())
    }

    fn read_answers_since(&mut self, since: Timestamp) -> io::Result<()> {
        self.cache.answers.get_or_insert_default().since = since;
        let store = self.store.clone();
        let mut read_if_recent = |dir: &Path, entry: &DirEntry| {
            let is_too_old = StandardName::parse(&entry.name).is_some_and(|name| name.ticket.time < since);
            if is_too_old || !name::is_handoff(&entry.name) { Ok(()) } else { self.read_answer(&dir.join(&entry.name)) }
        };
        Folder::RECEIVED.into_iter().try_for_each(|folder| store.walk(folder, &mut read_if_recent))
    }

    /// Reads answers from the archive, searching only each question's own day and the next.
    fn read_archived_answers(&mut self, times: impl Iterator<Item = Timestamp>) -> io::Result<()> {
        let with_next_day = |time: Timestamp| [time, time.checked_add(SignedDuration::from_hours(24)).unwrap_or(time)];
        for day in times.flat_map(with_next_day).map(layout::archive_dir_at) {
            if self.cache.answers.as_mut().is_some_and(|answers| answers.days.insert(day.clone())) {
                self.store.files_in(&day)?.iter().try_for_each(|path| self.read_answer(path))?;
            }
        }
        Ok(())
    }

    pub(super) fn update_answers(&mut self, path: &Path) -> io::Result<()> {
        /// The answer cache is dropped once it has read this many files, to free answers that are no longer needed.
        const MAX_READ: usize = 200_000;
        self.cache.answers.take_if(|answers| answers.read.len() >= MAX_READ);
        self.read_answer(path)
    }

    fn read_answer(&mut self, path: &Path) -> io::Result<()> {
        let hash = name::fingerprint(layout::file_name(path).as_encoded_bytes());
        let Some(answers) = self.cache.answers.as_mut().filter(|it| !it.read.contains(&hash)) else { return Ok(()) };
        let Some(headers) = self.store.read_headers(path)? else { return Ok(()) };
        let is_own_send = match self.roles.folder_of(path, &headers) {
            Some(Folder::Failed) => !is_recipient_copy(&headers),
            folder => folder == Some(Folder::Sent),
        };
        if is_own_send {
            return Ok(());
        }
        answers.read.insert(hash);
        let Some(question) = self.roles.settings.kinds.question_of(&headers) else { return Ok(()) };
        let Some(role) = self.roles.owner(&headers) else { return Ok(()) };
        let answer = ReceivedAnswer {
            copy: CopyId { id: headers.id().to_owned(), role: role.clone() },
            from: headers.sender().to_owned(),
            created_at: headers.time(header::CREATED_AT),
            is_notice: headers.is_notice(),
        };
        let known = answers.by_question.entry(question.to_owned()).or_default();
        if !known.contains(&answer) {
            known.push(answer);
        }
        Ok(())
    }
}
