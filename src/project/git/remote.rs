//! Transfers the commits that handoffs refer to between machines, through a shared git remote.
//!
//! Each copy of a handoff gets a git ref, named the same on both machines and on the remote. The sender keeps its
//! local ref until it has deleted the remote one.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;

use parking_lot::Mutex;

use super::commits::{CommitError, CommitResolver};
use super::{Worktree, carried_submodules};
use crate::handoff::{CommitRef, RoleName, name};
use crate::project::Checkout;
use crate::sys::Clock;
use crate::sys::child::{Output, run_for_output, run_with_timeout};
use crate::sys::text::{quoted, readable, truncated};

const REFS: &str = "refs/handoffs/";
/// The timeout for a transfer is long, since a first push may hold the whole history.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The commit cannot be found. Retrying will not help, so the handoff that refers to it must fail.
    #[error("commit {} {why}", quoted(commit))]
    NoSuchCommit { commit: String, why: String },
    /// The commit cannot be pushed, and will not be taken on a retry either.
    #[error("{0}")]
    Declined(String),
    /// A git command failed, and may succeed on a retry.
    #[error("{0}")]
    Git(String),
}

/// The name of a git ref under `refs/handoffs/`. It consists of hashes, so that no user text reaches git.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct RefName(String);

pub struct GitRemote {
    repository: Worktree,
    swarm: String,
    /// The value of `relay.git_remote`.
    name: String,
    local: CommitResolver,
    /// Environment variables that git and its hooks must not inherit.
    secrets: &'static [&'static str],
    /// A cache of the local repository's refs under `refs/handoffs/`.
    refs: Mutex<BTreeSet<RefName>>,
}

impl GitRemote {
    pub fn new(checkout: &Checkout, swarm: String, name: String, secrets: &'static [&'static str]) -> Self {
        let local = CommitResolver::new(&checkout.root, Clock::system());
        let remote = Self { repository: checkout.repository(), swarm, name, local, secrets, refs: Mutex::default() };
        match remote.git(&["for-each-ref", "--format=%(refname)", REFS], TIMEOUT) {
            Ok(names) => remote.refs.lock().extend(names.lines().map(|name| RefName(name.to_owned()))),
            Err(error) => log::warn!("cannot list {REFS}: {error}"),
        }
        remote
    }

    /// Whether `git_remote` names a remote, or is a path or a URL. A swarm that sends only notes needs none.
    pub fn exists(&self) -> bool {
        let remote = self.name.as_str();
        self.git(&["ls-remote", "--get-url", "--", remote], TIMEOUT)
            .is_ok_and(|url| url.trim() != remote || remote.contains(['/', ':']))
    }

    fn prefix(&self, address: &RoleName) -> String {
        format!("{REFS}{:016x}/", name::fingerprint(format!("{} {address}", self.swarm)))
    }

    pub fn ref_for(&self, address: &RoleName, id: &str) -> RefName {
        RefName(format!("{}{:016x}", self.prefix(address), name::fingerprint(id)))
    }

    /// The ref that carries the result of the mail `id` back to its sender.
    pub fn ref_for_result(&self, address: &RoleName, id: &str) -> RefName {
        self.ref_for(address, &format!("result of {id}"))
    }

    pub fn refs_for(&self, address: &RoleName) -> BTreeSet<RefName> {
        let prefix = self.prefix(address);
        self.refs.lock().iter().filter(|name| name.0.starts_with(&prefix)).cloned().collect()
    }

    pub fn push(&self, commit: &str, name: &RefName) -> Result<(), Error> {
        let wrapped = carried_submodules::wrap(&self.repository, &self.resolve(commit)?);
        let not_carried = |error| Error::Declined(format!("a new commit of a submodule cannot go along: {error}"));
        self.set_ref(&wrapped.map_err(not_carried)?, name)?;
        let mut push = self.command(&["push", "--porcelain", "--no-follow-tags", "--recurse-submodules=no", "--"]);
        // A partial clone has to fetch the files that the remote no longer has a ref for.
        push.env_remove("GIT_NO_LAZY_FETCH").arg(&self.name).arg(format!("+{0}:{0}", name.0));
        let output = run_for_output(&mut push, TRANSFER_TIMEOUT).map_err(|error| Error::Git(error.to_string()))?;
        if let Some(reason) = reason_for_declining(&output) {
            self.delete_locally(name);
            return Err(Error::Declined(format!("the remote {} has declined its commit {reason}", quoted(&self.name))));
        }
        output.result.map_err(|error| Error::Git(error.to_string()))
    }

    /// Fetches a commit, and returns once it and all of its objects are synced to this machine's disk.
    pub fn fetch(&self, commit: &str, name: &RefName) -> Result<(), Error> {
        parse_commit_id(commit)?;
        match self.find_whole(commit) {
            Some(found) if carried_submodules::has_all(&self.repository, &found) => self.set_ref(&found, name)?,
            whole => match (self.fetch_ref(commit, name), whole) {
                (Err(Error::NoSuchCommit { .. }), Some(found)) => self.set_ref(&found, name)?,
                (fetched, _) => fetched?,
            },
        }
        let found = self.resolve(commit).inspect_err(|_| self.delete_locally(name))?;
        // The mail is still worth having, and `run` says what a task lacks.
        if let Err(error) = carried_submodules::unwrap(&self.repository, &found) {
            log::warn!("cannot keep the submodule commits of {found}: {error}");
        }
        Ok(())
    }

    fn fetch_ref(&self, commit: &str, name: &RefName) -> Result<(), Error> {
        // Fetch the files too. A partial clone could not get them once the ref has gone.
        let fetch = "fetch --quiet --no-filter --no-tags --no-write-fetch-head --no-recurse-submodules --no-auto-gc";
        if let Err(error) = self.transfer(fetch, &[format!("+{0}:{0}", name.0)], TRANSFER_TIMEOUT) {
            // The fetch failed. Report a permanent error only if the remote is reachable and lacks the ref.
            let remote = self.name.as_str();
            if self.git(&["ls-remote", "--", remote, &name.0], TIMEOUT).is_ok_and(|listed| listed.is_empty()) {
                let why = format!("is not on the remote {}; both machines must use the same one", quoted(remote));
                return Err(Error::NoSuchCommit { commit: commit.to_owned(), why });
            }
            return Err(error);
        }
        self.refs.lock().insert(name.clone());
        Ok(())
    }

    /// Whether this machine has `commit`, its files, and the commits of its submodules.
    pub fn has(&self, commit: &str) -> bool {
        self.find_whole(commit).is_some_and(|found| carried_submodules::has_all(&self.repository, &found))
    }

    /// Returns the commit's id if all of its objects are here. A killed fetch can leave a commit without its files.
    fn find_whole(&self, commit: &str) -> Option<String> {
        let is_complete = |found: &String| {
            self.git(
                &["rev-list", "--objects", "--missing=allow-promisor", "--quiet", found, "--not", "--all"],
                TRANSFER_TIMEOUT,
            )
            .is_ok()
        };
        self.resolve(commit).ok().filter(is_complete)
    }

    /// Deletes refs from the remote, and then from the local repository.
    pub fn delete_everywhere(&self, names: &[RefName]) -> Result<(), Error> {
        let deletions: Vec<String> = names.iter().map(|name| format!(":{}", name.0)).collect();
        self.transfer("push --quiet --no-verify --no-follow-tags --recurse-submodules=no", &deletions, TIMEOUT)?;
        names.iter().for_each(|name| self.delete_locally(name));
        Ok(())
    }

    /// Deletes a ref from the local repository, if it exists.
    pub fn delete_locally(&self, name: &RefName) {
        let is_here = self.refs.lock().remove(name);
        if is_here && let Err(error) = self.git(&["update-ref", "-d", &name.0], TIMEOUT) {
            log::warn!("cannot delete {}: {error}", name.0);
        }
    }

    fn set_ref(&self, commit: &str, name: &RefName) -> Result<(), Error> {
        self.git(&["update-ref", &name.0, commit], TIMEOUT)?;
        self.refs.lock().insert(name.clone());
        Ok(())
    }

    /// Resolves `commit` to hex digits that are unambiguous in the local repository.
    fn resolve(&self, commit: &str) -> Result<String, Error> {
        self.local.resolve(&parse_commit_id(commit)?, None).map_err(|error| match error {
            CommitError::Hung | CommitError::GitFailed(_) => Error::Git(format!("commit {commit} {error}")),
            _ => Error::NoSuchCommit { commit: commit.to_owned(), why: error.to_string() },
        })
    }

    /// Runs a `git push` or `git fetch` command, with its options, against the remote.
    fn transfer(&self, command: &str, refspecs: &[String], timeout: Duration) -> Result<(), Error> {
        let mut arguments: Vec<&str> = command.split(' ').chain(["--", &self.name]).collect();
        arguments.extend(refspecs.iter().map(String::as_str));
        self.git(&arguments, timeout).map(drop)
    }

    fn git(&self, arguments: &[&str], timeout: Duration) -> Result<String, Error> {
        run_with_timeout(&mut self.command(arguments), timeout).map_err(|error| Error::Git(error.to_string()))
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut git = super::git(&self.repository.top);
        for secret in self.secrets {
            git.env_remove(secret);
        }
        // Make git fsync objects and refs, so that a power cut cannot keep a handoff but lose its commit.
        super::without_prompts(&mut git).args(["-c", "core.fsync=all"]).args(arguments);
        git
    }
}

/// Returns why the remote has declined a push, in its own words, unless that is for trouble of its own.
fn reason_for_declining(Output { stdout, stderr, .. }: &Output) -> Option<String> {
    const PASSING: [&str; 5] =
        ["cannot lock", "failed to lock", "failed to update ref", "unable to migrate", "Internal Server Error"];
    let (_, reason) = stdout.lines().find_map(|line| line.split_once("\t[remote rejected] "))?;
    let words = stderr.lines().filter_map(|line| line.strip_prefix("remote:")).flat_map(str::split_whitespace);
    let said = format!("{reason}: {}", Vec::from_iter(words).join(" "));
    let is_passing = PASSING.iter().any(|it| reason.contains(it));
    (!is_passing).then(|| truncated(&readable(said.trim_end_matches([':', ' '])), 1000))
}

/// Parses a commit id. `HEAD` is rejected, since it means a different commit on each machine.
fn parse_commit_id(commit: &str) -> Result<CommitRef, Error> {
    match CommitRef::parse(commit) {
        Some(id) if id != CommitRef::Head => Ok(id),
        _ => Err(Error::NoSuchCommit { commit: commit.to_owned(), why: "must be 7 or more hex digits".to_owned() }),
    }
}
