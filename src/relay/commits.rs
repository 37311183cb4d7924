//! Moving the commits that mail names, by way of the git remote.
//!
//! Each copy has a ref of one name on both machines and on the remote. The sender's own ref is its reminder to
//! delete the remote's.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use parking_lot::Mutex;

use super::server::SECRETS;
use crate::handoff::{CommitRef, RoleName, name};
use crate::project::{self, CommitError, RelaySettings};
use crate::sys::Clock;
use crate::sys::child::{self, run_with_timeout};
use crate::sys::text::quoted;

const REFS: &str = "refs/handoffs/";
/// A first push may hold the whole history.
const TRANSFER_LIMIT: Duration = Duration::from_secs(10 * 60);
const TIME_LIMIT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    /// The mail has to fail.
    #[error("commit {} {why}", quoted(commit))]
    NoSuchCommit { commit: String, why: String },
    /// Trying again later may work.
    #[error("{0}")]
    Git(String),
}

impl From<child::Error> for Failure {
    fn from(error: child::Error) -> Self {
        Self::Git(error.to_string())
    }
}

/// The name of a ref. It is made of hashes, so no text of a user's reaches git.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ref(String);

pub(super) struct Commits {
    root: PathBuf,
    settings: RelaySettings,
    local: project::Commits,
    /// Those that this repository has.
    refs: Mutex<BTreeSet<Ref>>,
}

impl Commits {
    pub fn new(root: PathBuf, settings: &RelaySettings) -> Self {
        let local = project::Commits::new(&root, Clock::system());
        let commits = Self { root, settings: settings.clone(), local, refs: Mutex::default() };
        match commits.git(&["for-each-ref", "--format=%(refname)", REFS], TIME_LIMIT) {
            Ok(names) => commits.refs.lock().extend(names.lines().map(|name| Ref(name.to_owned()))),
            Err(error) => log::warn!("cannot list {REFS}: {error}"),
        }
        commits
    }

    fn prefix(&self, address: &RoleName) -> String {
        format!("{REFS}{:016x}/", name::fingerprint(format!("{} {address}", self.settings.swarm)))
    }

    pub fn ref_of(&self, address: &RoleName, id: &str) -> Ref {
        Ref(format!("{}{:016x}", self.prefix(address), name::fingerprint(id)))
    }

    pub fn refs_of(&self, address: &RoleName) -> BTreeSet<Ref> {
        let prefix = self.prefix(address);
        self.refs.lock().iter().filter(|name| name.0.starts_with(&prefix)).cloned().collect()
    }

    pub fn push(&self, commit: &str, name: &Ref) -> Result<(), Failure> {
        self.keep(&self.find(commit)?, name)?;
        let options = ["push", "--quiet", "--no-follow-tags", "--recurse-submodules=no", "--"];
        self.git(&[&options[..], &[&self.settings.git_remote, &format!("+{0}:{0}", name.0)]].concat(), TRANSFER_LIMIT)?;
        Ok(())
    }

    /// Returns once the commit, and all that it needs, is on this machine's disk.
    pub fn fetch(&self, commit: &str, name: &Ref) -> Result<(), Failure> {
        // A fetch that was killed can leave a commit without its files.
        let is_whole = |found: &String| {
            self.git(&["rev-list", "--objects", "--quiet", found, "--not", "--all"], TRANSFER_LIMIT).is_ok()
        };
        digits_of(commit)?;
        if let Some(found) = self.find(commit).ok().filter(is_whole) {
            return self.keep(&found, name);
        }
        let remote = self.settings.git_remote.as_str();
        let options =
            ["fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules", "--no-auto-gc", "--"];
        if let Err(error) = self.git(&[&options[..], &[remote, &format!("+{0}:{0}", name.0)]].concat(), TRANSFER_LIMIT)
        {
            // Only a remote that answers can show that waiting is in vain.
            let is_missing =
                self.git(&["ls-remote", "--", remote, &name.0], TIME_LIMIT).is_ok_and(|listed| listed.is_empty());
            let why = format!("is not on the remote {}; both machines must use the same one", quoted(remote));
            return Err(if is_missing {
                Failure::NoSuchCommit { commit: commit.to_owned(), why }
            } else {
                error.into()
            });
        }
        self.refs.lock().insert(name.clone());
        self.find(commit).map(drop).inspect_err(|_| self.forget(name))
    }

    /// Deletes refs from the remote, and then here.
    pub fn withdraw(&self, names: &[Ref]) -> Result<(), Failure> {
        let options = ["push", "--quiet", "--no-verify", "--no-follow-tags", "--recurse-submodules=no", "--"];
        let deletions: Vec<String> = names.iter().map(|name| format!(":{}", name.0)).collect();
        let deletions: Vec<&str> = deletions.iter().map(String::as_str).collect();
        self.git(&[&options[..], &[&self.settings.git_remote], &deletions].concat(), TIME_LIMIT)?;
        names.iter().for_each(|name| self.forget(name));
        Ok(())
    }

    /// Deletes a ref here, if there is one.
    pub fn forget(&self, name: &Ref) {
        let is_here = self.refs.lock().remove(name);
        if is_here && let Err(error) = self.git(&["update-ref", "-d", &name.0], TIME_LIMIT) {
            log::warn!("cannot delete {}: {error}", name.0);
        }
    }

    fn keep(&self, commit: &str, name: &Ref) -> Result<(), Failure> {
        self.git(&["update-ref", &name.0, commit], TIME_LIMIT)?;
        self.refs.lock().insert(name.clone());
        Ok(())
    }

    /// Digits that git takes for this commit and no other.
    fn find(&self, commit: &str) -> Result<String, Failure> {
        self.local.resolve(&digits_of(commit)?, None).map_err(|error| match error {
            CommitError::Hung | CommitError::GitFailed(_) => Failure::Git(format!("commit {commit} {error}")),
            _ => Failure::NoSuchCommit { commit: commit.to_owned(), why: error.to_string() },
        })
    }

    fn git(&self, arguments: &[&str], limit: Duration) -> Result<String, child::Error> {
        let mut git = project::git(&self.root);
        SECRETS.iter().for_each(|secret| _ = git.env_remove(secret));
        // Nobody is there to type a password.
        git.env("GIT_TERMINAL_PROMPT", "0").env("SSH_ASKPASS_REQUIRE", "force").env("SSH_ASKPASS", "false");
        // By default git syncs neither loose objects nor refs, and mail must not outlast its commit in a power cut.
        run_with_timeout(git.args(["-c", "core.fsync=all"]).args(arguments), limit)
    }
}

/// `HEAD` would mean another commit on each machine.
fn digits_of(commit: &str) -> Result<CommitRef, Failure> {
    let digits = CommitRef::parse(commit).filter(|parsed| *parsed != CommitRef::Head);
    digits.ok_or_else(|| Failure::NoSuchCommit {
        commit: commit.to_owned(),
        why: "must be 7 or more hex digits".to_owned(),
    })
}
