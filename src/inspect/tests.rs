//! The checks and the status, on a small project in a temporary directory.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::checks::{self, Depth};
use super::{Problem, ProblemKind, Snapshot, Status};
use crate::Agent;
use crate::project::{Checkout, Project};

/// A project in which `coder` and `QA` share the main checkout, and `coder` has sent `QA` one note.
struct TestProject(TempDir);

impl TestProject {
    fn new() -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        let root = project.0.path();
        assert!(Command::new("git").args(["init", "-q"]).arg(root).status().unwrap().success());
        fs::create_dir(root.join(".swarmforge")).unwrap();
        let row = |role: &str| format!("{role}\tmaster\t{}\t{role}\n", root.display());
        fs::write(root.join(".swarmforge/roles.tsv"), row("coder") + &row("QA")).unwrap();
        Agent::open_as(root, "coder").unwrap().send("type: note\nto: QA\npriority: 50\nmessage: dig\n").unwrap();
        project
    }

    fn waiting(&self, name: &str) -> PathBuf {
        self.0.path().join(".swarmforge/handoffs/inbox/new").join(name)
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot::new(Project::load(Checkout::find(self.0.path()).unwrap()).unwrap()).unwrap()
    }

    fn problems(&self, depth: Depth, kind: ProblemKind) -> Vec<Problem> {
        checks::find(&self.snapshot(), depth).into_iter().filter(|problem| problem.kind == kind).collect()
    }
}

#[test]
fn waiting_mail_is_counted_and_is_no_problem() {
    let status = Status::of(&TestProject::new().snapshot());
    assert!(!status.needs_attention());
    let counts: Vec<_> = status.roles.iter().map(|role| (role.role.as_str(), role.new, role.sent)).collect();
    assert_eq!(counts, [("coder", 0, 1), ("QA", 1, 0)]);
}

#[test]
fn failed_work_is_found_at_both_depths_under_the_key_that_is_on_disk() {
    let project = TestProject::new();
    let qa = Agent::open_as(project.0.path(), "QA").unwrap();
    let crate::Next::Work(work) = qa.next().unwrap() else { panic!("no mail") };
    qa.fail("no spade").unwrap();
    let header = |name| work.messages()[0].header(name).unwrap();
    for depth in [Depth::Cheap, Depth::Deep] {
        let keys: Vec<_> = project.problems(depth, ProblemKind::FailedWork).iter().map(Problem::key).collect();
        assert_eq!(keys, [format!("FailedWork QA {} {} ", header("id"), header("dequeued_at"))]);
    }
}

#[test]
fn only_the_deep_check_opens_the_end_of_a_long_queue() {
    let project = TestProject::new();
    let note = fs::read(fs::read_dir(project.waiting("")).unwrap().next().unwrap().unwrap().path()).unwrap();
    let name = |number: u32| format!("60_20260615T140531Z_{number:06}_from_coder_to_QA@QA.handoff");
    (1..200).for_each(|number| fs::write(project.waiting(&name(number)), &note).unwrap());
    fs::write(project.waiting(&name(200)), "junk").unwrap();
    fs::write(project.waiting("written-by-hand.handoff"), "junk").unwrap();
    let finds = |depth, name: &str| {
        project.problems(depth, ProblemKind::BadFile).iter().any(|it| it.is_repairable && it.text.contains(name))
    };
    assert!(finds(Depth::Cheap, "written-by-hand"));
    assert!(!finds(Depth::Cheap, &name(200)));
    assert!(finds(Depth::Deep, &name(200)));
}

#[test]
fn status_lists_five_stray_files_and_counts_the_rest() {
    let project = TestProject::new();
    (0..8).for_each(|number| fs::write(project.waiting(&format!("draft{number}")), "").unwrap());
    let lines = &Status::of(&project.snapshot()).roles[0].attention;
    assert_eq!(lines[5..], ["3 more files need attention; run `handoff-fs doctor`"]);
}
