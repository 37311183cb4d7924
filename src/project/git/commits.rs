//! Asking git which commit a draft names.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};

use super::git;
use super::status::CommitCheck;
use super::worktree::{self, Worktree};
use crate::handoff::CommitRef;
use crate::project::paths::outside_mailbox;
use crate::sys::Clock;
use crate::sys::child::run_with_timeout;
use crate::sys::text::printable_path;

const TIME_LIMIT: Duration = Duration::from_secs(4);
/// One draft is checked several times, and should wait for a hung git only once.
const REST_AFTER_HANG: Duration = Duration::from_millis(250);
const ABBREVIATION: usize = 10;

/// A git command that is told its git directory, so that it never searches upward and finds another.
fn git_in(git_dir: &Path) -> Command {
    let mut command = git(Path::new("/"));
    command.env("GIT_DIR", git_dir);
    command
}

/// What is wrong with a commit. Each is displayed as the end of a sentence that starts with the commit.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CommitError {
    #[error("could not be checked: git gave no answer within {} s; send it again", TIME_LIMIT.as_secs())]
    Hung,
    #[error("could not be checked: git failed ({0}); see that `git log` works in this worktree")]
    GitFailed(String),
    #[error("names nothing yet; commit first")]
    NoCommitYet,
    #[error("is a {0}, not a commit; use HEAD or a commit's id")]
    NotACommit(String),
    #[error("is not in this repository; commit first, then use HEAD")]
    Unknown,
    #[error("starts {0} commits; give more digits")]
    Ambiguous(usize),
    #[error(
        "cannot be found: {} has no working .git; give the commit's id, or run `handoff-fs doctor` for the cure",
        printable_path(.0)
    )]
    NoWorktree(PathBuf),
    #[error(
        "would be that of {}, where this worktree's .git leads; give the commit's id, \
         or run `handoff-fs doctor` for the cure",
        printable_path(.0)
    )]
    LinkedElsewhere(PathBuf),
    #[error(
        "is {ours} in this mailbox's worktree, but {theirs} in {}, where it was written; \
         send it from that worktree's own mailbox, or give the commit's id",
        printable_path(worktree)
    )]
    WrittenElsewhere { ours: String, theirs: String, worktree: PathBuf },
}

type Answer = Result<String, CommitError>;

/// The commits of one worktree. It keeps git running, which answers thirty times sooner than a new one.
pub struct Commits {
    pub check: Arc<CommitCheck>,
    worktree: PathBuf,
    clock: Clock,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    cat_file: Option<CatFile>,
    hung_at: Option<Instant>,
    /// The worktree's repository when its `.git` last worked.
    common_dir: Option<PathBuf>,
}

/// What a running git has read once and would not read again. It is restarted when this changes.
#[derive(Clone, PartialEq, Eq)]
struct Source {
    git_dir: PathBuf,
    common_dir: PathBuf,
    inode: Option<u64>,
    /// A git that has a pack open still finds the commits in it after `git gc` has dropped them.
    packs_changed: Option<SystemTime>,
}

impl Source {
    fn new(git_dir: &Path, common_dir: &Path) -> Self {
        Self {
            git_dir: git_dir.to_owned(),
            common_dir: common_dir.to_owned(),
            inode: git_dir.metadata().ok().map(|dir| dir.ino()),
            packs_changed: common_dir.join("objects/pack").metadata().and_then(|dir| dir.modified()).ok(),
        }
    }
}

impl Commits {
    pub fn new(worktree: &Path, clock: Clock) -> Self {
        Self {
            check: CommitCheck::new(worktree, clock.clone()),
            worktree: worktree.to_owned(),
            clock,
            state: Mutex::default(),
        }
    }

    /// The commit's abbreviation. `writer_dir` is the working directory of whoever wrote the draft, if it is known.
    pub fn resolve(&self, commit: &CommitRef, writer_dir: Option<&Path>) -> Answer {
        let mut state = self.state.lock();
        if state.hung_at.is_some_and(|at| self.clock.since(at) < REST_AFTER_HANG) {
            return Err(CommitError::Hung);
        }
        let source = self.source(commit, &mut state)?;
        let elsewhere = writer_dir.filter(|dir| outside_mailbox(dir) != self.worktree).and_then(|dir| {
            let is_same_repository = |other: &Worktree| state.common_dir.as_ref() == Some(&other.common_dir);
            Worktree::around(dir).find(is_same_repository).filter(|other| other.git_dir != source.git_dir)
        });
        let mut ask = |mut cat_file: CatFile| {
            let answer = cat_file.resolve(commit, elsewhere.as_ref())?;
            Ok::<_, io::Error>((cat_file, answer))
        };
        let is_timeout = |error: &io::Error| error.kind() == io::ErrorKind::WouldBlock;
        let outcome = match state.cat_file.take().filter(|kept| kept.source == source).map(&mut ask) {
            Some(Ok(found @ (_, Ok(_)))) => Ok(found),
            Some(Err(error)) if is_timeout(&error) => Err(error),
            // A kept git may have died, or may not know of what has changed since it started.
            _ => CatFile::start(source).and_then(ask),
        };
        match outcome {
            Ok((cat_file, answer)) => {
                state.cat_file = Some(cat_file);
                answer
            }
            Err(error) if is_timeout(&error) => {
                state.hung_at = Some(self.clock.instant());
                Err(CommitError::Hung)
            }
            Err(error) => Err(CommitError::GitFailed(error.to_string())),
        }
    }

    /// Where to look for `commit`. Only `HEAD` needs the worktree itself to be in order.
    fn source(&self, commit: &CommitRef, state: &mut State) -> Result<Source, CommitError> {
        let is_head = matches!(commit, CommitRef::Head);
        if let Some(own) = Worktree::at(&self.worktree) {
            if is_head && let Some(owner) = own.true_owner() {
                return Err(CommitError::LinkedElsewhere(owner));
            }
            state.common_dir = Some(own.common_dir.clone());
            return Ok(Source::new(&own.git_dir, &own.common_dir));
        }
        let around = || Worktree::around(&self.worktree).next().map(|around| around.common_dir);
        match state.common_dir.clone().or_else(around) {
            Some(common_dir) if !is_head => Ok(Source::new(&common_dir, &common_dir)),
            _ => Err(CommitError::NoWorktree(self.worktree.clone())),
        }
    }
}

struct Object {
    id: String,
    kind: String,
}

struct CatFile {
    child: Child,
    source: Source,
    /// A socket rather than pipes, for its read timeout.
    stream: BufReader<UnixStream>,
    /// The id of the last commit that was found, and its abbreviation.
    last_found: Option<(String, String)>,
}

impl CatFile {
    fn start(source: Source) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(TIME_LIMIT))?;
        let theirs = OwnedFd::from(theirs);
        let mut command = git_in(&source.git_dir);
        command.args(["cat-file", "--batch-check=%(objectname) %(objecttype)"]).process_group(0);
        let child = command.stdin(theirs.try_clone()?).stdout(theirs).stderr(Stdio::null()).spawn()?;
        Ok(Self { child, source, stream: BufReader::new(ours), last_found: None })
    }

    fn look_up(&mut self, name: &str) -> io::Result<Option<Object>> {
        self.stream.get_ref().write_all(format!("{name}\n").as_bytes())?;
        let mut line = String::new();
        self.stream.read_line(&mut line)?;
        match line.trim_end().rsplit_once(' ') {
            Some((_, "missing" | "ambiguous")) => Ok(None),
            Some((id, kind)) => Ok(Some(Object { id: id.to_owned(), kind: kind.to_owned() })),
            None => Err(io::Error::other("it ended without an answer")),
        }
    }

    /// `elsewhere` is the worktree that the draft was written in, if that is another one.
    fn resolve(&mut self, commit: &CommitRef, elsewhere: Option<&Worktree>) -> io::Result<Answer> {
        // While HEAD stays where it is, git need not be asked again.
        if let (CommitRef::Head, None, Some((id, short))) = (commit, elsewhere, &self.last_found)
            && worktree::loose_head(&self.source.git_dir, &self.source.common_dir).as_ref() == Some(id)
        {
            return Ok(Ok(short.clone()));
        }
        let id = match commit {
            CommitRef::Head => self.head(elsewhere)?,
            CommitRef::Digits(digits) => match self.look_up(digits)? {
                // Git prefers a branch that is named like the digits.
                Some(object) if object.kind == "commit" && object.id.starts_with(digits) => Ok(object.id),
                _ => self.only_commit_starting(digits)?,
            },
        };
        let Ok(id) = id else { return Ok(id) };
        let short = self.abbreviate(id.clone())?;
        self.last_found = Some((id, short.clone()));
        Ok(Ok(short))
    }

    fn head(&mut self, elsewhere: Option<&Worktree>) -> io::Result<Answer> {
        let Some(ours) = self.look_up("HEAD")? else { return Ok(Err(CommitError::NoCommitYet)) };
        let Some(other) = elsewhere else { return Ok(Ok(ours.id)) };
        let prefix =
            other.name().map_or("main-worktree".to_owned(), |name| format!("worktrees/{}", printable_path(name)));
        Ok(match self.look_up(&format!("{prefix}/HEAD"))? {
            Some(theirs) if theirs.id != ours.id => Err(CommitError::WrittenElsewhere {
                ours: self.abbreviate(ours.id)?,
                theirs: self.abbreviate(theirs.id)?,
                worktree: other.top.clone(),
            }),
            _ => Ok(ours.id),
        })
    }

    fn only_commit_starting(&mut self, digits: &str) -> io::Result<Answer> {
        let mut command = git_in(&self.source.git_dir);
        let candidates = run_with_timeout(command.arg("rev-parse").arg(format!("--disambiguate={digits}")), TIME_LIMIT);
        let mut objects = Vec::new();
        for id in candidates.map_err(io::Error::other)?.lines().filter(|id| id.starts_with(digits)) {
            objects.extend(self.look_up(id)?);
        }
        let (commits, others): (Vec<_>, Vec<_>) = objects.into_iter().partition(|object| object.kind == "commit");
        Ok(match (commits.as_slice(), others.first()) {
            ([only], _) => Ok(only.id.clone()),
            ([], Some(other)) => Err(CommitError::NotACommit(other.kind.clone())),
            ([], None) => Err(CommitError::Unknown),
            (several, _) => Err(CommitError::Ambiguous(several.len())),
        })
    }

    /// Ten digits, or as many more as it takes for git to find this commit by them.
    fn abbreviate(&mut self, id: String) -> io::Result<String> {
        for short in (ABBREVIATION..id.len()).filter_map(|len| id.get(..len)) {
            if self.look_up(short)?.is_some_and(|found| found.id == id) {
                return Ok(short.to_owned());
            }
        }
        Ok(id)
    }
}

impl Drop for CatFile {
    fn drop(&mut self) {
        if kill_process_group(Pid::from_child(&self.child), Signal::KILL).is_ok() {
            let _reaped = self.child.wait();
        }
    }
}
