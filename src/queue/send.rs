//! The way in for every send: judge the text, then deliver it or file it under `failed/`.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::deliver::{Letter, Route};
use super::failed::Evidence;
use super::{Mailbox, Swarm, Unsent};
use crate::handoff::text::printable_path;
use crate::handoff::{
    self, Failure, Handoff, MAX_DRAFT_BYTES, MAX_STORED_BYTES, Report, RoleName, Rules, Verdict, name,
};
use crate::store::layout::{self, Slot};
use crate::store::{Folder, Overwrite};

#[derive(Clone, Copy)]
pub struct Submission<'a> {
    /// The name that the writer gave it.
    pub name: &'a OsStr,
    pub text: &'a [u8],
    /// The file in the store that has this text, which a successful send uses up.
    pub source: Option<&'a Path>,
    pub caller: Option<&'a RoleName>,
    /// Stop at the commit, and leave the rest to a daemon that watches the outbox.
    pub hand_over: bool,
}

impl<'a> Submission<'a> {
    pub fn new(name: &'a OsStr, text: &'a [u8]) -> Self {
        Self { name, text, source: None, caller: None, hand_over: false }
    }

    pub fn using_up(self, source: &'a Path) -> Self {
        Self { source: Some(source), ..self }
    }

    pub(super) fn source_in(&self, folder: Folder) -> Option<&'a Path> {
        self.source.filter(|source| Slot::of(source).is_some_and(|slot| slot.folder == folder && !slot.in_batch))
    }

    /// The source, if it is waiting in the outbox to be sent and so must leave it either way.
    pub(super) fn queued_source(&self) -> Option<&'a Path> {
        self.source_in(Folder::Outbox).filter(|source| super::outbox::is_queued(source))
    }
}

/// A send that has been committed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// Where the sender's copy is: in `sent/`, in `failed/` if someone lacks it, or still in `outbox/`.
    pub path: PathBuf,
    pub lacking: Option<Report>,
}

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    /// The text is at `path`, in `failed/`.
    #[error("{}: {}", printable_path(path), report.summary())]
    Refused { path: PathBuf, report: Report, errno: Errno },
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<SendError> for io::Error {
    fn from(error: SendError) -> Self {
        match error {
            SendError::Refused { errno, .. } => errno.into(),
            SendError::Io(error) => error,
        }
    }
}

impl Swarm {
    /// Lends out what a text from `home` is checked against.
    pub fn with_rules<T>(&self, home: &Mailbox, caller: Option<&RoleName>, check: impl FnOnce(&Rules) -> T) -> T {
        check(&Rules {
            roles: &self.role_names,
            local_roles: &home.residents().names,
            caller,
            kinds: &self.project.settings.kinds,
            pass_finished: !self.project.settings.delivers_itself(),
            resolve_commit: &|commit| home.commits.resolve(commit),
        })
    }

    /// This takes no lock, since it may wait for git.
    pub fn judge(&self, home: &Mailbox, submission: &Submission) -> Verdict {
        // Sealing adds to a draft, and what we sealed must pass again.
        let was_stored = submission.queued_source().or(submission.source_in(Folder::Failed)).is_some();
        let limit =
            if was_stored && handoff::is_finished(submission.text) { MAX_STORED_BYTES } else { MAX_DRAFT_BYTES };
        self.with_rules(home, submission.caller, |rules| handoff::judge(submission.text, limit, rules))
    }

    /// Sends a text that will get no more lines, so that an unfinished one is invalid.
    pub fn send(&self, home: &Mailbox, submission: Submission) -> Result<Receipt, SendError> {
        self.act_on(self.judge(home, &submission), home, submission)
    }

    pub fn act_on(&self, verdict: Verdict, home: &Mailbox, submission: Submission) -> Result<Receipt, SendError> {
        let hand_over = submission.hand_over || !self.project.settings.delivers_itself();
        let route = if hand_over { Route::OutboxOnly } else { Route::AllTheWay };
        let outcome = match verdict {
            Verdict::Draft(draft) => self.deliver(home, &submission, Letter::Draft(draft), route),
            Verdict::Finished(sealed) => self.deliver(home, &submission, Letter::Sealed(sealed), route),
            Verdict::Foreign => home.pass_on(&submission).map_err(SendError::from),
            Verdict::TooLarge(report) => Err(home.refuse(&submission, report, Errno::FBIG)),
            Verdict::Empty(report) | Verdict::Unfinished(report) | Verdict::Invalid(report) => {
                Err(home.refuse(&submission, report, Errno::BADMSG))
            }
        };
        home.record(&submission, &outcome);
        outcome
    }
}

impl Mailbox {
    fn refuse(&self, submission: &Submission, report: Report, errno: Errno) -> SendError {
        self.lock().map_or_else(SendError::from, |mut locked| locked.refuse(submission, report, errno))
    }

    /// Files a text that its writer could not finish, for a reason that is not in the text.
    pub fn abandon(&self, submission: Submission, reason: &str, errno: Errno) -> SendError {
        let outcome = Err(self.refuse(&submission, Report::new(Failure::Invalid, vec![reason.to_owned()]), errno));
        self.record(&submission, &outcome);
        outcome.map_or_else(|error| error, |_: Receipt| io::Error::from(errno).into())
    }

    /// Leaves a finished handoff in the outbox, byte for byte, for SwarmForge's daemon.
    fn pass_on(&self, submission: &Submission) -> io::Result<Receipt> {
        let suffix = if name::is_handoff(submission.name) { "" } else { name::SUFFIX };
        let path = Folder::Outbox.join(layout::joined(submission.name, suffix));
        let mut locked = self.lock()?;
        locked.check_source(submission)?;
        let id = |text: &[u8]| Handoff::parse(text).ok().map(|handoff| handoff.id().to_owned());
        let is_other_mail = |earlier: Vec<u8>| {
            earlier != submission.text && (id(&earlier).is_none() || id(&earlier) != id(submission.text))
        };
        if self.store.read(&path)?.is_some_and(is_other_mail) {
            return Err(Errno::EXIST.into());
        }
        locked.commit(self.store.stage_durably(submission.text)?, submission.source, &path)?;
        locked.note_success(submission, &path);
        Ok(Receipt { path, lacking: None })
    }

    /// Keeps a draft in the outbox for its writer to finish. Returns where it is stored.
    pub fn keep_unfinished(&self, path: &Path, text: &[u8], report: &Report) -> io::Result<PathBuf> {
        let stored = layout::unfinished_path(path);
        let kept = self.lock().and_then(|_locked| self.store.stage(text)?.place(&stored, Overwrite::Yes));
        kept.inspect_err(|error| self.record_unstored(layout::file_name(path), error))?;
        self.memory().last_send = Some(format!("{} is not sent: {}", printable_path(path), report.summary()));
        Ok(stored)
    }

    /// Removes an unfinished draft, unless another writer's text has replaced `text` there.
    pub fn discard_unfinished(&self, stored: &Path, text: &[u8]) -> io::Result<()> {
        let _locked = self.lock()?;
        if self.store.read(stored)?.is_some_and(|kept| kept == text) {
            self.store.remove_file(stored)?;
        }
        Ok(())
    }

    fn record(&self, submission: &Submission, outcome: &Result<Receipt, SendError>) {
        let name = printable_path(submission.name);
        let result = match outcome {
            Ok(Receipt { path, lacking: None }) => format!("{name} is now {}", printable_path(path)),
            Ok(Receipt { path, lacking: Some(report) }) => {
                format!("{name} is now {}: {}", printable_path(path), report.summary())
            }
            Err(refusal @ SendError::Refused { .. }) => format!("{name} was not sent; see {refusal}"),
            // A file that is still queued is tried again, and reported as long as it stays.
            Err(SendError::Io(_)) if submission.queued_source().is_some() => return,
            Err(SendError::Io(error)) => return self.record_unstored(submission.name, error),
        };
        log::info!("{}: {result}", RoleName::join(&self.residents().names, ","));
        self.memory().last_send = Some(result);
    }

    /// Shells ignore an error from `close`, so a send that left no trace on the disk is remembered here.
    fn record_unstored(&self, name: &OsStr, error: &io::Error) {
        const MOST_REMEMBERED: usize = 100;
        let unsent =
            Unsent::now(Folder::Outbox.join(name), format!("it could not be stored, so write it again: {error}"));
        let mut state = self.memory();
        state.last_send = Some(format!("{} was not sent: {}", printable_path(name), unsent.reason));
        state.unstored.retain(|earlier| earlier.path != unsent.path);
        state.unstored.truncate(MOST_REMEMBERED);
        state.unstored.push(unsent);
        drop(state);
        self.announce_change();
    }

    /// What became of the last send that this process saw.
    pub fn last_send(&self) -> Option<String> {
        self.memory().last_send.clone()
    }
}

impl super::mailbox::Locked<'_> {
    /// Fails if the source has been sent or rewritten since it was read, outside the lock.
    pub(super) fn check_source(&self, submission: &Submission) -> io::Result<()> {
        match submission.source {
            Some(source) if self.store.read(source)?.is_none_or(|text| text != submission.text) => {
                Err(Errno::NOENT.into())
            }
            _ => Ok(()),
        }
    }

    pub(super) fn refuse(&mut self, submission: &Submission, report: Report, errno: Errno) -> SendError {
        let filed = self.check_source(submission).and_then(|()| {
            let cut =
                submission.text.get(..MAX_DRAFT_BYTES).filter(|_| errno == Errno::FBIG).unwrap_or(submission.text);
            match (submission.source_in(Folder::Failed), submission.queued_source()) {
                (Some(retried), _) => self.explain_failure(retried, &report).map(|()| retried.to_owned()),
                (_, Some(queued)) => self.file_failure(submission.name, Evidence::File(queued), &report),
                _ => self.file_failure(submission.name, Evidence::Text(cut), &report),
            }
        });
        filed.map_or_else(SendError::from, |path| SendError::Refused { path, report, errno })
    }
}
