//! Asking git which commit a draft names.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};

use super::child::output_within;
use crate::handoff::CommitRef;

const TIME_LIMIT: Duration = Duration::from_secs(4);
/// One draft is checked several times, and should wait for a hung git only once.
const REST_AFTER_HANG: Duration = Duration::from_millis(250);
const ABBREVIATION: usize = 10;

/// A git command about `worktree`, whichever repository our own caller was working in.
pub fn git(worktree: &Path) -> Command {
    let mut command = Command::new("git");
    for variable in ["GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY"] {
        command.env_remove(variable);
    }
    command.current_dir(worktree).env("GIT_NO_LAZY_FETCH", "1");
    command
}

/// The commits of one worktree. It keeps git running, which answers thirty times sooner than a new one.
pub struct Commits {
    worktree: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    cat_file: Option<CatFile>,
    hung_at: Option<Instant>,
}

impl Commits {
    pub fn new(worktree: &Path) -> Self {
        Self { worktree: worktree.to_owned(), state: Mutex::default() }
    }

    /// The commit's abbreviation, or the end of a sentence that says what is wrong with it.
    pub fn resolve(&self, commit: &CommitRef) -> Result<String, String> {
        let hung =
            || format!("could not be checked: git gave no answer within {} s; send it again", TIME_LIMIT.as_secs());
        let mut state = self.state.lock();
        if state.hung_at.is_some_and(|at| at.elapsed() < REST_AFTER_HANG) {
            return Err(hung());
        }
        let mut ask = |mut cat_file: CatFile| {
            let answer = cat_file.resolve(commit, &self.worktree)?;
            Ok::<_, io::Error>((cat_file, answer))
        };
        let is_timeout = |error: &io::Error| error.kind() == io::ErrorKind::WouldBlock;
        let outcome = match state.cat_file.take().map(&mut ask) {
            Some(Ok(found @ (_, Ok(_)))) => Ok(found),
            Some(Err(error)) if is_timeout(&error) => Err(error),
            // A kept git may have died, or may not know of what has changed since it started.
            _ => CatFile::start(&self.worktree).and_then(ask),
        };
        match outcome {
            Ok((cat_file, answer)) => {
                state.cat_file = Some(cat_file);
                answer
            }
            Err(error) if is_timeout(&error) => {
                state.hung_at = Some(Instant::now());
                Err(hung())
            }
            Err(error) => {
                Err(format!("could not be checked: git failed ({error}); see that `git log` works in this worktree"))
            }
        }
    }
}

struct Object {
    id: String,
    kind: String,
}

struct CatFile {
    child: Child,
    /// A socket rather than pipes, for its read timeout.
    stream: BufReader<UnixStream>,
}

impl CatFile {
    fn start(worktree: &Path) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(TIME_LIMIT))?;
        let theirs = OwnedFd::from(theirs);
        let mut command = git(worktree);
        command.args(["cat-file", "--batch-check=%(objectname) %(objecttype)"]).process_group(0);
        let child = command.stdin(theirs.try_clone()?).stdout(theirs).stderr(Stdio::null()).spawn()?;
        Ok(Self { child, stream: BufReader::new(ours) })
    }

    fn look_up(&mut self, name: &str) -> io::Result<Option<Object>> {
        self.stream.get_ref().write_all(format!("{name}\n").as_bytes())?;
        let mut line = String::new();
        self.stream.read_line(&mut line)?;
        match line.trim_end().split_once(' ') {
            Some((_, "missing" | "ambiguous")) => Ok(None),
            Some((id, kind)) => Ok(Some(Object { id: id.to_owned(), kind: kind.to_owned() })),
            None => Err(io::Error::other("it ended without an answer")),
        }
    }

    fn resolve(&mut self, commit: &CommitRef, worktree: &Path) -> io::Result<Result<String, String>> {
        let id = match commit {
            CommitRef::Head => {
                self.look_up("HEAD")?.map(|head| head.id).ok_or("names nothing yet; commit first".to_owned())
            }
            CommitRef::Digits(digits) => match self.look_up(digits)? {
                // Git prefers a branch that is named like the digits.
                Some(object) if object.kind == "commit" && object.id.starts_with(digits) => Ok(object.id),
                _ => self.only_commit_starting(digits, worktree)?,
            },
        };
        id.map_or_else(|reason| Ok(Err(reason)), |id| self.abbreviate(id).map(Ok))
    }

    fn only_commit_starting(&mut self, digits: &str, worktree: &Path) -> io::Result<Result<String, String>> {
        let candidates =
            output_within(git(worktree).arg("rev-parse").arg(format!("--disambiguate={digits}")), TIME_LIMIT);
        let mut objects = Vec::new();
        for id in candidates.map_err(io::Error::other)?.lines().filter(|id| id.starts_with(digits)) {
            objects.extend(self.look_up(id)?);
        }
        let (commits, others): (Vec<_>, Vec<_>) = objects.into_iter().partition(|object| object.kind == "commit");
        Ok(match (commits.as_slice(), others.first()) {
            ([only], _) => Ok(only.id.clone()),
            ([], Some(other)) => Err(format!("is a {}, not a commit; use HEAD or a commit's id", other.kind)),
            ([], None) => Err("is not in this repository; commit first, then use HEAD".to_owned()),
            (several, _) => Err(format!("starts {} commits; give more digits", several.len())),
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
