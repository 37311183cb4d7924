//! The refs under `refs/handoff-fs/`, which keep the commits of mail and the work of attempts from `git gc`.
//!
//! | Below `refs/handoff-fs/` | Keeps |
//! |---|---|
//! | `start/ID` | The commit or the base of a handoff |
//! | `work/ID/RECIPIENT/attempt-N…` | What an attempt left. `leftovers.rs` has the endings |
//! | `found/ROLE/TIME…` | What `run` found in a worktree outside an attempt |

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use jiff::Timestamp;

use super::shared_files::PACKED_REFS;
use super::{Result, TreeResult, Worktree, locks, output_of};
use crate::handoff::{CommitRef, RoleName, name};
use crate::project::checkout::Checkout;
use crate::project::state::ASIDE_DIR;
use crate::sys::files;

const ROOT: &str = "refs/handoff-fs/";
/// The start of the name of each task's branch. It has no slash, so that it cannot clash with a branch of the person's.
const TASK_BRANCH_PREFIX: &str = "handoff-fs-task-";

/// Turns any text into one part of a ref name. A name that is not plain keeps its plain start, and gains a hash.
pub fn component(text: &str) -> String {
    /// The length of the time and the number at the start of an id.
    const KEPT_CHARS: usize = 23;
    let is_plain = |c: &char| c.is_ascii_alphanumeric() || "-_".contains(*c);
    if (1..=100).contains(&text.len()) && text.chars().all(|c| is_plain(&c)) {
        return text.to_owned();
    }
    let start: String = text.chars().take_while(is_plain).take(KEPT_CHARS).collect();
    format!("{start}_from_{:016x}", name::fingerprint(text))
}

pub fn start_ref(id: &str) -> String {
    format!("{ROOT}start/{}", component(id))
}

/// The directory of the refs of one copy of a handoff. `recipient` is its first holder, which a move does not change.
pub fn work_dir(id: &str, recipient: &str) -> String {
    format!("{ROOT}work/{}/{}/", component(id), component(recipient))
}

pub fn found_ref(role: &RoleName, now: Timestamp) -> String {
    format!("{ROOT}found/{}/{}", component(role.as_str()), now.strftime("%Y%m%dT%H%M%S-%6f"))
}

/// Returns the `component` of the id that a ref belongs to.
pub fn mail_of(name: &str) -> Option<&str> {
    let mut parts = name.strip_prefix(ROOT)?.split('/');
    if matches!(parts.next()?, "start" | "work") { parts.next() } else { None }
}

pub fn task_branch(role: &RoleName, id: &str) -> String {
    format!("{TASK_BRANCH_PREFIX}{}-{}", component(role.as_str()), component(id))
}

pub fn is_task_branch(branch: &str) -> bool {
    branch.starts_with(TASK_BRANCH_PREFIX)
}

/// Commit ids by ref name.
pub type Refs = BTreeMap<String, String>;

impl Checkout {
    /// The main checkout, for commands that read and write only objects and refs.
    pub fn repository(&self) -> Worktree {
        Worktree { top: self.root.clone(), git_dir: self.git_dir.clone(), common_dir: self.git_dir.clone() }
    }

    /// Whether `branch` exists. It starts no git, so with the reftable format it can only guess that it does.
    pub fn may_have_branch(&self, branch: &str) -> bool {
        let name = format!("refs/heads/{branch}");
        let is_packed = |refs: String| refs.lines().any(|line| line.split(' ').nth(1) == Some(&name));
        self.git_dir.join(&name).is_file()
            || self.git_dir.join("reftable").exists()
            || files::read_to_string(self.git_dir.join(PACKED_REFS)).is_ok_and(is_packed)
    }

    /// The directory for the files that belong with the ref `name`, but that git cannot hold.
    pub fn aside_dir(&self, name: &str) -> PathBuf {
        self.state_path(ASIDE_DIR).join(name.strip_prefix(ROOT).unwrap_or(name))
    }

    /// The directory that has the `aside_dir` of every attempt at the mail whose `component` is `mail`.
    pub fn aside_dir_of_mail(&self, mail: &str) -> PathBuf {
        self.aside_dir(&format!("work/{mail}"))
    }
}

impl Worktree {
    pub fn all_kept_refs(&self) -> Result<Refs> {
        self.list_refs(&[ROOT.to_owned()])
    }

    pub fn task_branches(&self) -> Result<Refs> {
        self.list_refs(&[format!("refs/heads/{TASK_BRANCH_PREFIX}*")])
    }

    /// Lists the refs that match `patterns`: whole names, directories, or globs.
    pub fn list_refs(&self, patterns: &[String]) -> Result<Refs> {
        let mut command = self.command(&["for-each-ref", "--format=%(refname) %(objectname)"]);
        let listing = output_of(command.args(patterns), b"")?;
        Ok(listing.lines().filter_map(|line| line.split_once(' ')).map(|(name, id)| (name.into(), id.into())).collect())
    }

    /// Points each ref at its commit, durably.
    pub fn set_refs(&self, refs: &Refs) -> TreeResult<()> {
        self.update_refs("update", refs)
    }

    /// Deletes each ref. If one no longer has its commit, none is deleted.
    pub fn delete_refs(&self, refs: &Refs) -> TreeResult<()> {
        self.update_refs("delete", refs)
    }

    fn update_refs(&self, verb: &str, refs: &Refs) -> TreeResult<()> {
        let commands: String = refs.iter().map(|(name, id)| format!("{verb} {name} {id}\n")).collect();
        let update = || output_of(&mut self.command(&["update-ref", "--stdin"]), commands.as_bytes()).map(drop);
        if refs.is_empty() || update().is_ok() {
            return Ok(());
        }
        // These refs are handoff-fs's own, so a lock that git has waited for in vain was left by a crash.
        refs.keys().try_for_each(|name| locks::remove_for_ref(self, name))?;
        locks::remove_stale_shared(&self.common_dir)?;
        Ok(update()?)
    }

    /// Returns the full id for each of the ids in `commits`, or `None` where that is no commit of this repository.
    pub fn find_commits(&self, commits: &[&str]) -> Result<Vec<Option<String>>> {
        let digits = |commit: &&str| match CommitRef::parse(commit) {
            Some(CommitRef::Digits(digits)) => digits,
            _ => "0".repeat(64),
        };
        let names: Vec<String> = commits.iter().map(digits).collect();
        let found = self.find_objects(names.iter().map(|name| format!("{name}^{{commit}}")))?;
        // Check that the id starts with the digits, since git would prefer a branch with that name.
        Ok(found.into_iter().zip(names).map(|(id, name)| id.filter(|id| id.starts_with(&name))).collect())
    }

    pub(super) fn find_objects(&self, names: impl Iterator<Item = String>) -> Result<Vec<Option<String>>> {
        let input: String = names.map(|name| name + "\n").collect();
        let mut command = self.command(&["cat-file", "--batch-check=%(objectname)"]);
        let answers = output_of(command.env("GIT_NO_LAZY_FETCH", "1"), input.as_bytes())?;
        Ok(answers.lines().map(|answer| (!answer.contains(' ')).then(|| answer.to_owned())).collect())
    }

    /// Leaves out those of the commit ids that another of them contains. If git cannot tell, all stay.
    pub fn without_ancestors(&self, commits: &[&str]) -> Vec<String> {
        // `COMMIT^!` is the commit without its ancestors. `merge-base --independent` is quadratic in their number.
        let input: String = commits.iter().map(|commit| format!("{commit}^!\n")).collect();
        let ask_git = || output_of(&mut self.command(&["rev-list", "--stdin"]), input.as_bytes()).ok();
        let tips = if commits.len() > 1 { ask_git() } else { None };
        let is_tip =
            |commit: &&&str| tips.as_ref().is_none_or(|tips| tips.lines().any(|tip| tip.starts_with(**commit)));
        commits.iter().filter(is_tip).map(|&commit| commit.to_owned()).collect()
    }

    /// Returns those of `refs` whose commit is on a branch. Task branches do not count, nor do those in `ignored`.
    pub fn refs_on_a_branch(&self, mut refs: Refs, ignored: &[String]) -> Result<Refs> {
        if refs.is_empty() {
            return Ok(refs);
        }
        let mut command = self.command(&["rev-list", "--stdin", "--not", &format!("--exclude={TASK_BRANCH_PREFIX}*")]);
        command.args(ignored.iter().map(|branch| format!("--exclude={branch}"))).arg("--branches");
        let input: String = refs.values().map(|id| format!("{id}\n")).collect();
        let listing = output_of(&mut command, input.as_bytes())?;
        let on_no_branch: HashSet<&str> = listing.lines().collect();
        refs.retain(|_, id| !on_no_branch.contains(id.as_str()));
        Ok(refs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_gives_a_plain_and_distinct_part_of_a_ref_name() {
        let long = "x".repeat(300);
        let texts = ["", "QA", "a..b", "a.lock", "a/b", "a b", "a\nb", "@{", "é", "è", "-f", &long];
        let parts: HashSet<String> = texts.into_iter().map(component).collect();
        assert_eq!(parts.len(), texts.len());
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        assert!(parts.iter().all(|part| (1..=100).contains(&part.len()) && part.bytes().all(is_plain)));
    }

    #[test]
    fn an_id_that_is_not_plain_keeps_its_date() {
        let name = start_ref("20260615T140531Z_000001_from_josé");
        let (ticket, _) = name::Ticket::from_id(mail_of(&name).unwrap()).unwrap();
        assert_eq!(ticket.time.to_string(), "2026-06-15T14:05:31Z");
    }
}
