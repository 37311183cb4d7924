//! Setting up scratch repositories, with real git and no daemon.

use std::cell::RefCell;
use std::fs;

use anyhow::Result;

use super::init;
use super::roles::{self, RoleEvent};
use crate::agents::hooks::connect;
use crate::handoff::RoleName;
use crate::programs::Program;
use crate::project::git::exclude;
use crate::project::tests::Repository;
use crate::project::{Project, ReceiveMode};
use crate::service::{Agent, Next};

fn name(text: &str) -> RoleName {
    text.parse().unwrap()
}

fn init(repository: &Repository, roles: &str) -> Result<Project> {
    let wanted: Vec<_> = roles.split(' ').map(|role| role.parse().unwrap()).collect();
    Ok(init::run(&repository.checkout(), &wanted, None, None)?.project)
}

/// Removes a role, and returns a word for each event.
fn remove(project: &Project, role: &str, heir: Option<&str>) -> Result<Vec<String>> {
    let events = RefCell::new(Vec::new());
    roles::remove(&project.checkout, &name(role), heir.map(name).as_ref(), &|event| {
        events.borrow_mut().push(match event {
            RoleEvent::Reassigned(ids, to) => format!("{} to {to}", ids.len()),
            RoleEvent::Removed => "role".to_owned(),
            RoleEvent::WorktreeRemoved(_) => "worktree".to_owned(),
            _ => "unexpected".to_owned(),
        });
    })?;
    Ok(events.into_inner())
}

#[test]
fn the_first_role_gets_the_main_checkout_unless_it_is_in_a_pool() {
    for (wanted, expected) in [
        ("lead w:2:batch", ["main", "main/.worktrees/w-1", "main/.worktrees/w-2"]),
        ("w:2:batch lead", ["main/.worktrees/w-1", "main/.worktrees/w-2", "main/.worktrees/lead"]),
    ] {
        let repository = Repository::new();
        let project = init(&repository, wanted).unwrap();
        let worktrees: Vec<_> = project.roles.iter().map(|role| role.worktree.clone()).collect();
        assert_eq!(worktrees, expected.map(|dir| repository.path(dir)));
        assert_eq!(project.members_of(&name("w")), [name("w-1"), name("w-2")]);
        assert_eq!(project.role(&name("w-2")).unwrap().mode, ReceiveMode::Batch);
        assert_eq!(repository.sh("main", "git status --short"), "");
    }
}

#[test]
fn a_refused_init_changes_nothing() {
    let repository = Repository::new();
    repository.sh("main", "mkdir -p .worktrees/taken && touch .worktrees/taken/file");
    let before = repository.sh("", "find . | sort; cat main/.git/info/exclude");
    for (wanted, cause) in
        [("a b a", "twice"), ("w-1 w:2", "twice"), ("a b taken", "in the way"), ("a b.lock", "branch")]
    {
        let error = init(&repository, wanted).unwrap_err().to_string();
        assert!(error.contains(cause), "{wanted}: {error}");
        assert_eq!(repository.sh("", "find . | sort; cat main/.git/info/exclude"), before);
    }
}

#[test]
fn init_can_be_repeated_only_with_the_same_roles_and_keeps_the_settings() {
    let repository = Repository::new();
    let run =
        |agent: &str| init::run(&repository.checkout(), &["a".parse().unwrap()], Program::named(agent).ok(), None);
    assert!(!run("claude").unwrap().had_settings);
    let again = run("codex").unwrap();
    let program = again.project.run_settings(&again.roles[0], &[]).program();
    assert!(again.had_settings && program.is_some_and(|program| program.name == "claude"));
    assert!(init(&repository, "a b").unwrap_err().to_string().contains("other roles"));
}

#[test]
fn an_added_role_joins_its_pool_and_gets_the_hooks_of_the_others() {
    let repository = Repository::new();
    let project = init(&repository, "lead w:1").unwrap();
    let program = Program::named("gemini").unwrap();
    connect::connect(&project, program, &[]).unwrap();
    let add = |role: &str| roles::add(&project.checkout, &role.parse().unwrap(), Some(&name("w")), &|_| ());
    assert!(add("LEAD").unwrap_err().to_string().contains("is taken"));
    assert_eq!(add("w-2").unwrap().members_of(&name("w")), [name("w-1"), name("w-2")]);
    assert!(repository.path("main/.worktrees/w-2").join(program.settings_file).is_file());
}

#[test]
fn a_removal_loses_neither_mail_nor_uncommitted_work() {
    let repository = Repository::new();
    let project = init(&repository, "lead coder").unwrap();
    let lead = || Agent::open_as(repository.path("main"), "lead").unwrap();
    lead().send("type: note\nto: coder\npriority: 50\nmessage: hello\n").unwrap();
    assert!(remove(&project, "coder", None).unwrap_err().to_string().contains("has open mail (1)"));
    repository.sh("main", "touch .worktrees/coder/work");
    assert!(remove(&project, "coder", Some("lead")).unwrap_err().to_string().contains("uncommitted work"));
    repository.sh("main", "rm .worktrees/coder/work");

    assert_eq!(remove(&project, "coder", Some("lead")).unwrap(), ["1 to lead", "role", "worktree"]);
    assert!(matches!(lead().next().unwrap(), Next::Work(_)));
    assert!(!repository.path("main/.worktrees/coder").exists());
    repository.sh("main", "git rev-parse --verify swarmforge-coder");
}

#[test]
fn disconnecting_undoes_connecting_and_a_tracked_file_is_left_alone() {
    let repository = Repository::new();
    let project = init(&repository, "lead coder").unwrap();
    let program = Program::named("gemini").unwrap();
    repository.sh("main", r#"mkdir .gemini && echo '{"theme": "dark"}' > .gemini/settings.json && git add .gemini"#);
    let exclude_before = repository.sh("main", "cat .git/info/exclude");
    let connected = connect::connect(&project, program, &[]).unwrap();
    assert_eq!((&connected.left_out[0].name, &connected.roles[0].name), (&name("lead"), &name("coder")));
    assert_eq!(repository.sh("main", "git diff"), "");

    assert_eq!(connect::disconnect(&project, program, &[]).unwrap().len(), 2);
    let settings: serde_json::Value = repository.sh("main", "cat .gemini/settings.json").parse().unwrap();
    assert_eq!(settings, serde_json::json!({"theme": "dark"}));
    assert!(!repository.path("main/.worktrees/coder/.gemini").exists());
    repository.sh("main", "rm .gemini/settings.json");
    connect::disconnect(&project, program, &[]).unwrap();
    assert_eq!(repository.sh("main", "cat .git/info/exclude"), exclude_before);
}

#[test]
fn a_linked_exclude_file_stays_a_link_and_keeps_the_persons_lines() {
    let repository = Repository::new();
    let checkout = repository.checkout();
    repository.sh("", "printf /b > shared && ln -sf ../../../shared main/.git/info/exclude");
    let shared = || fs::read_to_string(repository.path("shared")).unwrap();
    exclude::add(&checkout, "/b\n# ours\n/a\n").unwrap();
    exclude::remove(&checkout, "# ours\n/b\n").unwrap();
    assert_eq!(shared(), "/b\n# ours\n/a\n");
    exclude::remove(&checkout, "# ours\n/a\n").unwrap();
    assert_eq!(shared(), "/b\n");
    assert!(checkout.git_dir.join("info/exclude").is_symlink());
}

/// A limit on file size stands in for a full disk. The limit is per process, so this test runs itself in a child.
#[test]
fn a_failed_write_leaves_the_exclude_file_whole() {
    const ROOT_VARIABLE: &str = "HANDOFF_TEST_FULL_DISK_ROOT";
    if let Some(root) = std::env::var_os(ROOT_VARIABLE) {
        let checkout = crate::project::Checkout::nearest(root.as_ref()).unwrap();
        println!("{}", exclude::add(&checkout, "/new\n").unwrap_err());
        return;
    }
    let repository = Repository::new();
    let file = repository.path("main/.git/info/exclude");
    let text = "/mine\n".repeat(1000);
    fs::write(&file, &text).unwrap();
    let mut child = std::process::Command::new("sh");
    child.args(["-c", r#"trap '' XFSZ; ulimit -f 1; exec "$0" --nocapture leaves_the_exclude_file_whole"#]);
    let output =
        child.arg(std::env::current_exe().unwrap()).env(ROOT_VARIABLE, repository.path("main")).output().unwrap();
    assert!(
        output.status.success() && String::from_utf8_lossy(&output.stdout).contains("info/exclude: File too large"),
        "{output:?}"
    );
    assert_eq!(fs::read_to_string(&file).unwrap(), text);
    assert_eq!(repository.sh("main", "ls -A .git/info"), "exclude");
}
