//! Resolves a draft's `commit` header to a commit id, by asking git.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};

use super::status::CommitCheck;
use super::{QUERY_TIMEOUT, Worktree, git, worktree};
use crate::handoff::CommitRef;
use crate::project::paths::outside_mailbox;
use crate::sys::Clock;
use crate::sys::child::run_with_timeout;
use crate::sys::text::printable_path;
use crate::sys::wait::is_readable_within;

/// After git times out, lookups fail at once for this long, so that one draft does not wait for git repeatedly.
const RETRY_DELAY_AFTER_HANG: Duration = Duration::from_millis(250);
const MIN_SHORT_ID_LEN: usize = 10;

/// Returns a git command with `GIT_DIR` set, so that git never searches upward and finds another repository.
fn git_in(git_dir: &Path) -> Command {
    let mut command = git(Path::new("/"));
    command.env("GIT_DIR", git_dir);
    command
}

/// Why a commit could not be resolved. Each message completes the sentence "commit X ...".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CommitError {
    #[error("could not be checked: git gave no answer within {} s; send it again", QUERY_TIMEOUT.as_secs())]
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

impl From<io::Error> for CommitError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::TimedOut { Self::Hung } else { Self::GitFailed(error.to_string()) }
    }
}

type Result<T> = std::result::Result<T, CommitError>;

/// Resolves commit ids in one worktree. It reuses one `git cat-file` process, which makes lookups 30 times faster.
pub struct CommitResolver {
    pub status_check: Arc<CommitCheck>,
    worktree: PathBuf,
    clock: Clock,
    state: Mutex<ResolverState>,
}

#[derive(Default)]
struct ResolverState {
    cat_file: Option<CatFile>,
    hung_at: Option<Instant>,
    /// The last known common git directory, used if the worktree's `.git` link breaks.
    common_dir: Option<PathBuf>,
}

/// Identifies the repository that `git cat-file` has open. The process is restarted when this value changes.
#[derive(Clone, PartialEq, Eq)]
struct RepositoryState {
    git_dir: PathBuf,
    common_dir: PathBuf,
    inode: Option<u64>,
    /// The mtime of `objects/pack`. It reveals a `git gc`, after which a running git would still find pruned commits.
    packs_changed: Option<SystemTime>,
}

impl RepositoryState {
    fn new(git_dir: &Path, common_dir: &Path) -> Self {
        Self {
            git_dir: git_dir.to_owned(),
            common_dir: common_dir.to_owned(),
            inode: git_dir.metadata().ok().map(|dir| dir.ino()),
            packs_changed: common_dir.join("objects/pack").metadata().and_then(|dir| dir.modified()).ok(),
        }
    }
}

impl CommitResolver {
    pub fn new(worktree: &Path, clock: Clock) -> Self {
        let status_check = CommitCheck::new(worktree, clock.clone());
        Self { status_check, worktree: worktree.to_owned(), clock, state: Mutex::default() }
    }

    /// Returns the commit's short id. `writer_dir` is the working directory of the draft's writer, if known.
    pub fn resolve(&self, commit: &CommitRef, writer_dir: Option<&Path>) -> Result<String> {
        let mut state = self.state.lock();
        if state.hung_at.is_some_and(|at| self.clock.since(at) < RETRY_DELAY_AFTER_HANG) {
            return Err(CommitError::Hung);
        }
        let repository = self.repository_for(commit, &mut state)?;
        let writer_worktree = writer_dir.filter(|dir| outside_mailbox(dir) != self.worktree).and_then(|dir| {
            let is_same_repository = |other: &Worktree| state.common_dir.as_ref() == Some(&other.common_dir);
            Worktree::enclosing(dir).find(is_same_repository).filter(|other| other.git_dir != repository.git_dir)
        });
        let ask = |cat_file: &mut CatFile| cat_file.resolve(commit, writer_worktree.as_ref());
        let mut cat_file = state.cat_file.take().filter(|running| running.repository == repository);
        let resolved = match cat_file.as_mut().map(ask) {
            Some(resolved @ (Ok(_) | Err(CommitError::Hung))) => resolved,
            // On any other result, start a fresh `git cat-file`: the old one may be dead or have stale caches.
            _ => CatFile::start(repository).and_then(|started| ask(cat_file.insert(started))),
        };
        match resolved {
            Err(CommitError::Hung) => state.hung_at = Some(self.clock.instant()),
            Err(CommitError::GitFailed(_)) => {}
            _ => state.cat_file = cat_file,
        }
        resolved
    }

    /// Returns the repository in which to look up `commit`. With a broken `.git` link, only resolving `HEAD` fails.
    fn repository_for(&self, commit: &CommitRef, state: &mut ResolverState) -> Result<RepositoryState> {
        let is_head = matches!(commit, CommitRef::Head);
        if let Some(own) = Worktree::at(&self.worktree) {
            if is_head && let Some(owner) = own.copied_from() {
                return Err(CommitError::LinkedElsewhere(owner));
            }
            state.common_dir = Some(own.common_dir.clone());
            return Ok(RepositoryState::new(&own.git_dir, &own.common_dir));
        }
        let around = || Worktree::enclosing(&self.worktree).next().map(|around| around.common_dir);
        match state.common_dir.clone().or_else(around) {
            Some(common_dir) if !is_head => Ok(RepositoryState::new(&common_dir, &common_dir)),
            _ => Err(CommitError::NoWorktree(self.worktree.clone())),
        }
    }
}

struct GitObject {
    id: String,
    kind: String,
}

struct CatFile {
    child: Child,
    repository: RepositoryState,
    questions: ChildStdin,
    answers: BufReader<ChildStdout>,
    /// The full and the abbreviated id of the last commit that was resolved.
    last_found: Option<(String, String)>,
}

impl CatFile {
    fn start(repository: RepositoryState) -> Result<Self> {
        let mut command = git_in(&repository.git_dir);
        command.args(["cat-file", "--batch-check=%(objectname) %(objecttype)"]).process_group(0);
        // Use pipes, since a sandbox with no network may refuse every call on a socket.
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let (questions, answers) = child.stdin.take().zip(child.stdout.take()).ok_or(io::Error::other("no pipes"))?;
        Ok(Self { child, repository, questions, answers: BufReader::new(answers), last_found: None })
    }

    fn look_up(&mut self, name: &str) -> io::Result<Option<GitObject>> {
        self.questions.write_all(format!("{name}\n").as_bytes())?;
        let mut line = String::new();
        while !line.ends_with('\n') {
            if self.answers.buffer().is_empty() && !is_readable_within(self.answers.get_ref(), Some(QUERY_TIMEOUT))? {
                return Err(io::ErrorKind::TimedOut.into());
            }
            let Some(&byte) = self.answers.fill_buf()?.first() else { break };
            self.answers.consume(1);
            line.push(byte.into());
        }
        match line.trim_end().rsplit_once(' ') {
            Some((_, "missing" | "ambiguous")) => Ok(None),
            Some((id, kind)) => Ok(Some(GitObject { id: id.to_owned(), kind: kind.to_owned() })),
            None => Err(io::Error::other("it ended without an answer")),
        }
    }

    /// Returns the short id of `commit`. `writer_worktree` is set if the draft was written in another worktree.
    fn resolve(&mut self, commit: &CommitRef, writer_worktree: Option<&Worktree>) -> Result<String> {
        // Reuse the cached short id if `HEAD` still points at the last commit that was resolved.
        if let (CommitRef::Head, None, Some((id, short))) = (commit, writer_worktree, &self.last_found)
            && worktree::read_unpacked_head(&self.repository.git_dir, &self.repository.common_dir).as_ref() == Some(id)
        {
            return Ok(short.clone());
        }
        let id = match commit {
            CommitRef::Head => self.head(writer_worktree)?,
            CommitRef::Digits(digits) => match self.look_up(digits)? {
                // Check that the id starts with the digits, since git would prefer a branch with that name.
                Some(object) if object.kind == "commit" && object.id.starts_with(digits) => object.id,
                _ => self.commit_with_prefix(digits)?,
            },
        };
        let short = self.abbreviate(id.clone())?;
        self.last_found = Some((id, short.clone()));
        Ok(short)
    }

    fn head(&mut self, writer_worktree: Option<&Worktree>) -> Result<String> {
        let ours = self.look_up("HEAD")?.ok_or(CommitError::NoCommitYet)?;
        let Some(other) = writer_worktree else { return Ok(ours.id) };
        let prefix = other.name().map_or("main-worktree".into(), |name| format!("worktrees/{}", printable_path(name)));
        match self.look_up(&format!("{prefix}/HEAD"))? {
            Some(theirs) if theirs.id != ours.id => Err(CommitError::WrittenElsewhere {
                ours: self.abbreviate(ours.id)?,
                theirs: self.abbreviate(theirs.id)?,
                worktree: other.top.clone(),
            }),
            _ => Ok(ours.id),
        }
    }

    fn commit_with_prefix(&mut self, digits: &str) -> Result<String> {
        let arguments = ["rev-parse", &format!("--disambiguate={digits}")];
        let candidates = run_with_timeout(git_in(&self.repository.git_dir).args(arguments), QUERY_TIMEOUT);
        let mut objects = Vec::new();
        for id in candidates.map_err(io::Error::other)?.lines().filter(|id| id.starts_with(digits)) {
            objects.extend(self.look_up(id)?);
        }
        let (commits, others): (Vec<_>, Vec<_>) = objects.into_iter().partition(|object| object.kind == "commit");
        match (commits.as_slice(), others.first()) {
            ([only], _) => Ok(only.id.clone()),
            ([], Some(other)) => Err(CommitError::NotACommit(other.kind.clone())),
            ([], None) => Err(CommitError::Unknown),
            (several, _) => Err(CommitError::Ambiguous(several.len())),
        }
    }

    /// Returns the shortest unambiguous prefix of `id` that has at least ten digits.
    fn abbreviate(&mut self, id: String) -> io::Result<String> {
        for short in (MIN_SHORT_ID_LEN..id.len()).filter_map(|len| id.get(..len)) {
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
            let _ = self.child.wait();
        }
    }
}
