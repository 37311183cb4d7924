//! Loading a project, commits and uncommitted work, against real git.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::git::commits::CommitError;
use super::{Checkout, CommitResolver, Error, Project, git, uncommitted_work};
use crate::handoff::CommitRef;
use crate::sys::Clock;

fn commits_of(worktree: &Path) -> CommitResolver {
    CommitResolver::new(worktree, Clock::system())
}

/// A checkout `main` with one commit and the worktree `main/qa`.
pub struct Repository(tempfile::TempDir);

impl Repository {
    pub fn new() -> Self {
        let repository = Self(tempfile::tempdir().unwrap());
        repository.sh("", "git init -q -b main main && cd main && echo qa > .git/info/exclude");
        repository.commit("main", "first");
        repository.sh("main", "git worktree add -q qa");
        repository
    }

    pub fn path(&self, dir: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(dir)
    }

    pub fn sh(&self, dir: &str, script: &str) -> String {
        let mut command = Command::new("sh");
        command
            .args(["-c", script])
            .current_dir(self.path(dir))
            .env_clear()
            .env("PATH", std::env::var("PATH").unwrap());
        for person in ["AUTHOR", "COMMITTER"] {
            command.env(format!("GIT_{person}_NAME"), "test").env(format!("GIT_{person}_EMAIL"), "t@example.invalid");
        }
        let output = command.output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    pub fn checkout(&self) -> Checkout {
        Checkout::nearest(&self.path("main")).unwrap()
    }

    fn commit(&self, dir: &str, text: &str) -> String {
        self.sh(
            dir,
            &format!("echo {text} > map && git add map && git commit -qm {text} && git rev-parse --short=10 @"),
        )
    }
}

#[test]
fn head_is_refused_if_the_writer_is_in_a_worktree_with_another_head() {
    let repository = Repository::new();
    let main = repository.path("main");
    let qa = repository.path("main/qa");
    let head = |of: &Path, writer: &Path| commits_of(of).resolve(&CommitRef::Head, Some(writer));
    let first = head(&main, &qa).unwrap();
    let work = repository.commit("main/qa", "work");
    let refusal = CommitError::WrittenElsewhere { ours: first.clone(), theirs: work.clone(), worktree: qa.clone() };
    assert_eq!(head(&main, &qa.join(".swarmforge/handoffs/outbox")), Err(refusal));
    assert!(head(&qa, &main).unwrap_err().to_string().contains(&first));
    assert_eq!(head(&qa, &qa.join("src")), Ok(work.clone()));
    assert_eq!(head(&qa, Path::new("/")), Ok(work.clone()));
    assert_eq!(commits_of(&main).resolve(&CommitRef::Digits(work.clone()), Some(&qa)), Ok(work));
}

#[test]
fn head_follows_the_worktrees_own_git_directory_or_is_refused() {
    let repository = Repository::new();
    let commits = commits_of(&repository.path("main/qa"));
    let head = || commits.resolve(&CommitRef::Head, None);
    head().unwrap();
    repository.sh("main", "git worktree move qa ../old && git worktree add -q -b again qa");
    let work = repository.commit("main/qa", "work");
    assert_eq!(head(), Ok(work.clone()));
    repository.sh("main", "cp ../old/.git qa/.git");
    assert_eq!(head(), Err(CommitError::LinkedElsewhere(repository.path("old"))));
    repository.sh("main", "echo 'gitdir: ../.git' > qa/.git");
    assert_eq!(head(), Err(CommitError::LinkedElsewhere(repository.path("main"))));
    repository.sh("main", "rm qa/.git");
    assert_eq!(head(), Err(CommitError::NoWorktree(repository.path("main/qa"))));
    assert_eq!(commits.resolve(&CommitRef::Digits(work.clone()), None), Ok(work));
}

#[test]
fn a_commit_that_gc_has_dropped_is_not_found_any_more() {
    let repository = Repository::new();
    let commits = commits_of(&repository.path("main"));
    let dropped = CommitRef::Digits(repository.commit("main", "dropped"));
    repository.sh("main", "git gc -q");
    commits.resolve(&dropped, None).unwrap();
    repository.sh("main", "git reset -q --hard @~ && git reflog expire --expire=now --all && git gc -q --prune=now");
    assert_eq!(commits.resolve(&dropped, None), Err(CommitError::Unknown));
}

#[test]
fn uncommitted_work_is_named_only_for_head() {
    let repository = Repository::new();
    let older = repository.commit("main/qa", "older");
    let head = repository.commit("main/qa", "head");
    let qa = repository.path("main/qa");
    let said = |commit: &str| uncommitted_work(&qa, commit, None);
    repository.sh("main/qa", "for dir in .swarmforge .worktrees swarmforge; do mkdir $dir; touch $dir/x; done");
    assert_eq!(said(&head), None);
    fs::write(qa.join("map"), "changed").unwrap();
    fs::write(qa.join("a b\n\x1b"), "").unwrap();
    assert!(
        said(&head)
            .unwrap()
            .starts_with(&format!(r"commit {head} lacks uncommitted changes to map and a b\n\u{{1b}};"))
    );
    repository.sh("main/qa", "touch x y z");
    assert!(said(&head).unwrap().contains(" and 3 more; commit them"));
    assert_eq!(said(&older), None);
}

#[test]
fn an_unfinished_operation_is_named() {
    let repository = Repository::new();
    repository.commit("main", "theirs");
    repository.commit("main/qa", "ours");
    for operation in ["merge", "rebase", "cherry-pick", "revert"] {
        let head = repository.sh("main/qa", &format!("! git {operation} main > /dev/null && git rev-parse @"));
        let said = uncommitted_work(&repository.path("main/qa"), &head, None).unwrap();
        assert!(said.contains(&format!("unfinished {operation};")), "{said}");
        repository.sh("main/qa", &format!("git {operation} --abort"));
    }
}

#[test]
fn loading_writes_nothing_but_preparing_does() {
    let repository = Repository::new();
    repository
        .sh("main", r#"mkdir .swarmforge swarmforge; printf 'a\tmaster\t%s\ts\n' "$PWD" > .swarmforge/roles.tsv"#);
    repository.sh("main", r#"echo 'pools.p = ["a"]' > swarmforge/handoff-fs.toml"#);
    let every_file = || repository.sh("", "find . | sort; find . -type f -exec cksum {} + | sort");
    let before = every_file();
    let project = Project::load(repository.checkout()).unwrap();
    assert_eq!(every_file(), before);
    assert_eq!(Project::load_and_prepare(repository.checkout()).unwrap(), project);
    assert!(project.other_mailboxes.len() == 2 && project.other_mailboxes.iter().all(|role| role.worktree.is_dir()));
}

#[test]
fn a_byte_order_mark_before_a_role_or_a_comment_changes_nothing() {
    let repository = Repository::new();
    let checkout = repository.checkout();
    repository.sh("main", "mkdir .swarmforge");
    let load = |start: &str| {
        fs::write(checkout.roles_file(), format!("{start}a\tmaster\t{}\ts\n", checkout.root.display())).unwrap();
        Project::load(checkout.clone()).unwrap()
    };
    assert_eq!(load("\u{feff}"), load(""));
    assert_eq!(load("\u{feff}# Who does what\n"), load(""));
    assert_eq!(load("# Two files, joined\n\u{feff}# The second\n"), load(""));
    load("\u{feff}");
    assert!(super::SetupEdit::read(&checkout).unwrap().roles_text.starts_with('\u{feff}'), "an edit keeps the mark");
}

#[test]
fn a_submodule_belongs_to_the_role_around_it_but_a_copy_of_one_does_not() {
    let repository = Repository::new();
    repository.sh("main", r#"mkdir .swarmforge; printf 'a\tmaster\t%s\ts\n' "$PWD" > .swarmforge/roles.tsv"#);
    repository.sh("", "git clone -q main library");
    repository.sh("main", "git -c protocol.file.allow=always submodule add -q ../library && cp -R library copy");
    let project = Project::load(repository.checkout()).unwrap();
    assert_eq!(project.worktree_containing(&repository.path("main/library")), Some(&*repository.path("main")));
    assert_eq!(project.worktree_containing(&repository.path("main/copy")), None);
}

#[test]
fn configuration_is_read_as_git_reads_it() {
    let repository = Repository::new();
    repository.sh("", "git clone -q --bare main store.git && echo '[core] bare = On ; a comment' > store.git/config");
    assert!(matches!(Checkout::nearest(&repository.path("store.git")), Err(Error::Bare(_))));
    repository.sh("main", r#"git remote add origin '../a "b" #c'"#);
    assert_eq!(git::config(&repository.path("main/.git"), "remote.origin.url", &[]).unwrap(), r#"../a "b" #c"#);
}
