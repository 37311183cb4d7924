//! The entry point for every send: validate the text, then deliver it or save it in `failed/`.

mod after;
pub mod arrive;
pub(super) mod deliver;
pub mod hops;
pub mod notices;
pub mod open_drafts;
pub mod outbox;
pub mod parents;
pub mod receipts;
pub mod unsent;

use std::ffi::OsStr;
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use self::deliver::{ValidText, deliver};
use self::parents::Sender;
use self::receipts::{check_unchanged, clear_earlier_failures, refuse};
use super::follow::answers;
use super::mailbox::heartbeat::{self, Heartbeat};
use super::mailbox::{Error, Forbidden, LockWait, Mailbox, Reader, RefusalCause, Result, Swarm, accept};
use crate::handoff::{
    self, Failure, GIT_HANDOFF, Handoff, ProposedSend, Report, RoleName, Rules, SWARMFORGE_DELIVERS, Sealed, Verdict,
    WorkerName, name,
};
use crate::project::Confinement;
use crate::store::{Entry, Folder, Overwrite, layout};
use crate::sys::text::printable_path;

/// Where a send's text came from. A successful send consumes the file that it came from, if any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin<'a> {
    /// The text was written through a mount or given to a command, and is only in memory.
    Written,
    /// The text is an ordinary file in the store, such as one in `outbox/tmp/`. If refused, the file stays there.
    Renamed(&'a Path),
    /// A file in `failed/`. If refused again, the file gets a new report.
    Retry(&'a Path),
    /// A file that waits in the outbox. If refused, the file moves to `failed/`.
    Outbox(&'a Path),
    /// A send in the outbox that was accepted earlier, and so is delivered without being validated again.
    Recovery(&'a Path),
}

impl<'a> Origin<'a> {
    /// Classifies the file at `path` as the source of a send. Returns `None` for delivered mail and internal files.
    pub fn of_file(path: &'a Path) -> Option<Self> {
        match Entry::of(path) {
            Entry::Draft | Entry::Outgoing | Entry::Taken => Some(Self::Outbox(path)),
            Entry::FailedDraft | Entry::Mail { folder: Folder::Failed, in_batch: false } => Some(Self::Retry(path)),
            Entry::Plain | Entry::AmongMail | Entry::Batch(_) => Some(Self::Renamed(path)),
            _ => None,
        }
    }

    pub(super) fn file(self) -> Option<&'a Path> {
        match self {
            Self::Written => None,
            Self::Renamed(path) | Self::Retry(path) | Self::Outbox(path) | Self::Recovery(path) => Some(path),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Submission<'a> {
    /// The file name that the writer chose.
    pub name: &'a OsStr,
    pub text: &'a [u8],
    pub origin: Origin<'a>,
    pub author: Author<'a>,
    /// The `created_at` for the draft, or `None` for now. A command finds its send by this time if a response is lost.
    pub created_at: Option<Timestamp>,
    /// Only accept the send, and leave its delivery to the daemon, which watches the outbox.
    pub leave_to_daemon: bool,
    /// Whether the writer is certain to be told of a refusal, as by a command. It then needs no record in `failed/`.
    pub writer_is_told: bool,
    pub lock_wait: LockWait,
}

impl<'a> Submission<'a> {
    pub fn new(name: &'a OsStr, text: &'a [u8], origin: Origin<'a>, lock_wait: LockWait) -> Self {
        Self {
            name,
            text,
            origin,
            author: Author::default(),
            created_at: None,
            leave_to_daemon: false,
            writer_is_told: false,
            lock_wait,
        }
    }
}

/// The sender's role, worker name and working directory, as far as they are known.
#[derive(Clone, Copy, Default)]
pub struct Author<'a> {
    pub role: Option<&'a RoleName>,
    pub worker: Option<&'a WorkerName>,
    /// The sender's working directory, which decides whose worktree `HEAD` refers to.
    pub dir: Option<&'a Path>,
}

/// A send that has been accepted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// Where the sender's copy is: in `sent/`, in `failed/` if someone lacks it, or still in `outbox/`.
    pub path: PathBuf,
    /// The report on the recipients that did not get their copies, if any.
    pub partial_failure: Option<Report>,
}

impl Receipt {
    pub fn is_in_outbox(&self) -> bool {
        self.path.starts_with(Folder::Outbox.path())
    }
}

impl Swarm {
    /// Builds the validation rules for a text that `author` sends from the mailbox `home`, and passes them to `check`.
    pub fn with_rules<T>(&self, home: &Mailbox, author: Author, check: impl FnOnce(&Rules) -> T) -> T {
        let reader = |role: &RoleName| Reader { role: role.clone(), worker: author.worker.cloned() };
        check(&Rules {
            roles: &self.project.agents_everywhere().cloned().collect::<Vec<_>>(),
            human: self.project.human().map(|human| &human.name),
            land: self.project.land().map(|land| &land.name).ok_or(match self.project.settings.land {
                None => "the settings have no table [land]",
                Some(_) if !self.policy.we_deliver() => SWARMFORGE_DELIVERS,
                Some(_) => "it is on the machine of `human`, and takes no mail from others; send to a role there",
            }),
            pools: &self.project.settings.pools,
            is_audited: self.policy.has_board,
            preamble: &self.project.settings.preamble,
            default_priority: self.project.settings.default_priority,
            find_question: &|role, wanted| answers::find_question(home, &reader(role), wanted),
            find_awaited: &|role, name| {
                after::find(self, home, role, name).map_err(|error| match error {
                    Error::NoMatch(_) => error.to_string(),
                    _ => format!("{error}; send it again"),
                })
            },
            check_send: &|send| check_send(self, home, author.worker, send),
            local_roles: &home.roles().names,
            caller: author.role,
            kinds: &self.project.settings.kinds,
            skip_sealed_checks: !self.policy.we_deliver(),
            resolve_commit: &|commit| match self.commit_resolver(home) {
                Some(commits) => commits.resolve(commit, author.dir).map_err(|error| error.to_string()),
                None => Err("cannot be checked: this worktree belongs to no role any more".to_owned()),
            },
        })
    }
}

/// Checks a send's place among other mail. Returns its hop count, if that is kept.
fn check_send(
    swarm: &Swarm,
    home: &Mailbox,
    worker: Option<&WorkerName>,
    send: &ProposedSend,
) -> Result<Option<u32>, String> {
    if swarm.project.land().is_some_and(|land| send.to.contains(&land.name)) && send.kind != GIT_HANDOFF {
        return Err(format!("to land: it takes only a {GIT_HANDOFF}; send a commit"));
    }
    if send.after.is_empty() && !hops::has_limits(swarm) {
        return Ok(None);
    }
    let parents = match send.sealed {
        Some(handoff) => swarm.project.settings.kinds.parents_of(handoff).into_iter().map(str::to_owned).collect(),
        None => {
            let sender = Sender { role: send.from, worker, question: send.question.map(Handoff::id), task: send.task };
            let unreadable = |error| format!("its task cannot be read: {error}; send it again");
            parents::of(swarm, home, sender).map(|(parents, _)| parents).map_err(unreadable)?
        }
    };
    after::check(swarm, send, &parents)?;
    hops::check(swarm, home, worker, send, &parents)
}

/// Checks a submission against the rules. No lock is taken, since the check may wait for git.
pub fn judge(swarm: &Swarm, home: &Mailbox, submission: &Submission) -> Verdict {
    // Skip validation of an accepted send: the rules may have changed, but its sender was told that it was sent.
    if matches!(submission.origin, Origin::Recovery(_))
        && let Some(sealed) = Sealed::parse_unchecked(submission.text)
    {
        return Verdict::Finished(sealed);
    }
    let limit = swarm.policy.size_limit(submission.text);
    swarm.with_rules(home, submission.author, |rules| handoff::judge(submission.text, limit, rules))
}

/// Delivers or refuses a submission, as `verdict` says. An incomplete draft is refused: no more text will come.
pub fn apply_verdict(verdict: Verdict, swarm: &Swarm, home: &Mailbox, submission: &Submission) -> Result<Receipt> {
    if let Origin::Retry(path) = submission.origin
        && let Some(report) = home.store.read_report(path)?
        && !(report.failure.is_send_failure() || report.failure == Failure::Damaged)
    {
        return Err(Forbidden::NotASend(path.to_owned()).into());
    }
    // Refuse to send from a mailbox with no agent while SwarmForge's daemon delivers: it reads only agents' outboxes.
    if !(home.has_agents() || swarm.policy.we_deliver()) {
        return Err(Forbidden::LeftToSwarmForge.into());
    }
    let refused = |report, cause| refuse(&mut home.lock(submission.lock_wait)?, submission, report, cause);
    record_heartbeat(home, submission, &verdict);
    let commit = verdict.commit().map(str::to_owned);
    let result = match verdict {
        Verdict::Draft(mut draft) => parents::stamp(swarm, home, submission.author.worker, &mut draft)
            .map_err(Error::from)
            .and_then(|()| deliver(swarm, home, submission, ValidText::Draft(draft))),
        Verdict::Finished(sealed) => deliver(swarm, home, submission, ValidText::Sealed(sealed)),
        Verdict::Foreign => leave_for_swarmforge(home, submission),
        Verdict::TooLarge(report) => refused(report, RefusalCause::TooLarge),
        Verdict::Empty(report) | Verdict::Unfinished(report) | Verdict::Invalid(report) => {
            refused(report, RefusalCause::Invalid)
        }
    };
    log_result(home, submission, result.as_ref());
    if result.is_ok()
        && home.is_mounted()
        && let Some((commit, commits)) = commit.zip(swarm.commit_resolver(home))
    {
        commits.status_check.start(&commit, Confinement::in_worktree(&swarm.project, &home.worktree).is_some());
    }
    result
}

fn record_heartbeat(home: &Mailbox, submission: &Submission, verdict: &Verdict) {
    let roles = home.roles();
    let (role, question) = match verdict {
        _ if matches!(submission.origin, Origin::Recovery(_)) => return,
        Verdict::Draft(draft) => (Some(draft.sender()), draft.question()),
        Verdict::Finished(sealed) => (Some(&sealed.from), None),
        _ if roles.is_shared() => (submission.author.role, None),
        _ => (submission.author.role.or(roles.names.first()), None),
    };
    let Some(role) = role else { return };
    match submission.author.worker.cloned() {
        None => heartbeat::record(home, Heartbeat::Send { role, question }),
        worker => heartbeat::record(home, Heartbeat::Reader(&Reader { role: role.clone(), worker })),
    }
}

/// Leaves a finished handoff in the outbox, byte for byte, for SwarmForge's daemon.
fn leave_for_swarmforge(home: &Mailbox, submission: &Submission) -> Result<Receipt> {
    let suffix = if name::is_handoff(submission.name) { "" } else { name::SUFFIX };
    let path = Folder::Outbox.join(layout::joined(submission.name, suffix));
    let locked = home.lock(submission.lock_wait)?;
    check_unchanged(&locked, submission)?;
    let id = |text: &[u8]| Handoff::parse(text).ok().map(|handoff| handoff.id().to_owned());
    let has_same_id = |earlier: &[u8]| id(earlier).is_some_and(|earlier| Some(earlier) == id(submission.text));
    if home.store.read(&path)?.is_some_and(|earlier| earlier != submission.text && !has_same_id(&earlier)) {
        return Err(Forbidden::NameTaken(path).into());
    }
    receipts::record_stored_name(&locked, submission, layout::file_name(&path))?;
    accept::by_rename(&home.store, home.store.stage_durably(submission.text)?, submission.origin.file(), &path)?;
    let receipt = Receipt { path, partial_failure: None };
    clear_earlier_failures(&locked, submission, &receipt);
    Ok(receipt)
}

fn log_result(home: &Mailbox, submission: &Submission, result: Result<&Receipt, &Error>) {
    let name = printable_path(submission.name);
    let sentence = match result {
        Ok(Receipt { path, partial_failure }) => {
            let problem = partial_failure.as_ref().map(|report| format!(": {}", report.summary())).unwrap_or_default();
            format!("{name} is now {}{problem}", printable_path(path))
        }
        Err(Error::Refused(refusal)) => format!("{name} was not sent; see {refusal}"),
        Err(Error::Locked(_)) if submission.lock_wait == LockWait::Brief => return,
        Err(error @ Error::InDoubt(_)) => {
            home.request_recovery();
            format!("{name}: {error}")
        }
        Err(error) => match submission.origin {
            Origin::Written if !submission.writer_is_told => {
                return abandon(home, submission, &format_args!("it could not be stored: {error}"));
            }
            Origin::Written | Origin::Renamed(_) | Origin::Retry(_) => format!("{name} was not sent: {error}"),
            // Record nothing for a file in the outbox: it will be retried, and is listed as unsent meanwhile.
            Origin::Outbox(_) | Origin::Recovery(_) => return,
        },
    };
    set_last_send(home, sentence);
}

fn set_last_send(home: &Mailbox, sentence: String) {
    log::info!("{}: {sentence}", RoleName::join(&home.roles().names, ","));
    *home.send_log.last_result.lock() = Some(sentence);
}

/// Saves in `failed/` a send that failed through no fault in its text, since shells ignore an error from `close`.
/// If the disk will not take the text now, it stays in memory until `save_unsaved_failures` succeeds.
pub fn abandon(home: &Mailbox, submission: &Submission, reason: &dyn Display) {
    let report = Report::new(Failure::NotStored, vec![format!("{reason}; write it again")]);
    set_last_send(home, format!("{} was not sent: {}", printable_path(submission.name), report.summary()));
    home.keep_failure_in_memory(submission.name, home.roles().policy.cut_to_limit(submission.text), report);
    if !receipts::save_unsaved_failures(home) {
        home.request_recovery();
    }
    home.announce_change();
}

/// Keeps a draft in the outbox for its writer to finish. Returns where it is stored.
pub fn keep_unfinished(home: &Mailbox, submission: &Submission, report: &Report) -> Result<PathBuf> {
    let path = Folder::Outbox.join(submission.name);
    let stored = layout::unfinished_path(&path);
    let keep = || -> Result<()> {
        let _locked = home.lock(submission.lock_wait)?;
        Ok(home.store.stage(submission.text)?.place(&stored, Overwrite::Yes)?)
    };
    keep().inspect_err(|error| log_result(home, submission, Err(error)))?;
    *home.send_log.last_result.lock() = Some(format!("{} is not sent: {}", printable_path(&path), report.summary()));
    Ok(stored)
}

/// Deletes the unfinished draft at `stored` if it still contains `text`, and so was not rewritten by another writer.
pub fn discard_unfinished(home: &Mailbox, stored: &Path, text: &[u8], lock_wait: LockWait) -> Result<()> {
    let _locked = home.lock(lock_wait)?;
    if home.store.read(stored)?.is_some_and(|kept| kept == text) {
        home.store.remove_file(stored)?;
    }
    Ok(())
}

/// Maps a path as its writer sees it to the path on disk. The two differ for an unfinished `*.handoff` draft.
pub fn stored_path(home: &Mailbox, path: &Path) -> io::Result<PathBuf> {
    let is_stored_as_unfinished = Entry::of(path) == Entry::Outgoing && !home.store.exists(path)?;
    Ok(if is_stored_as_unfinished { layout::unfinished_path(path) } else { path.to_owned() })
}
