//! Random plans, controls, restarts and power cuts. After each step, the files are checked against the rules for lines.
//!
//! The rules are written here afresh, by plain recursion. At the end every reader does its work, and nothing may stay open.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::rig::{HUMAN, POOL, Rig, draft, header, worktrees};
use crate::service::{Call, Control};
use crate::store::memory::Machine;

type Name = &'static str;

/// `cleaner` takes batches, and `one` and `two` are in the pool.
const READERS: [Name; 5] = ["coder", "QA", "cleaner", "one", "two"];

#[derive(Clone, Debug)]
enum Operation {
    Send { from: Name, to: Name, after: Vec<Index>, wants_notice: bool },
    Claim(Name),
    Done(Name),
    Fail(Name),
    Defer(Name),
    CancelLine(Index),
    Retry(Index),
    Restart { power_cut: bool, as_command: bool },
}

fn operation() -> impl Strategy<Value = Operation> {
    let reader = || prop::sample::select(READERS.to_vec());
    let to = prop::sample::select(vec!["coder", "QA", "cleaner", POOL]);
    let after = prop_oneof![Just(Vec::new()), prop::collection::vec(any::<Index>(), 1..3)];
    let send = (prop_oneof![5 => reader(), 1 => Just(HUMAN)], to, after, any::<bool>());
    prop_oneof![
        8 => send.prop_map(|(from, to, after, wants_notice)| Operation::Send { from, to, after, wants_notice }),
        8 => reader().prop_map(Operation::Claim),
        4 => reader().prop_map(Operation::Done),
        2 => reader().prop_map(Operation::Fail),
        4 => reader().prop_map(Operation::Defer),
        1 => any::<Index>().prop_map(Operation::CancelLine),
        1 => any::<Index>().prop_map(Operation::Retry),
        1 => any::<(bool, bool)>().prop_map(|(power_cut, as_command)| Operation::Restart { power_cut, as_command }),
    ]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    Blocked,
    Deferred,
    Waiting,
    Working,
    Done,
    NotStarted,
    Failed,
}

#[derive(Debug)]
struct Mail {
    role: String,
    place: Place,
    parents: Vec<String>,
    after: Vec<String>,
    is_notice: bool,
    /// Whether it has come back or been retried, after which what it sends follows earlier failures up.
    has_restarted: bool,
}

/// The recipient's copy of each handoff, by id. Mail to `human` is no part of a line.
#[derive(Debug)]
struct Files(BTreeMap<String, Mail>);

impl Files {
    fn read(rig: &Rig) -> Self {
        let mut all = BTreeMap::new();
        for files in worktrees().into_iter().map(|worktree| BTreeMap::from_iter(rig.machine.files(worktree))) {
            for (path, bytes) in files.iter().filter(|(path, _)| path.extension() == Some("handoff".as_ref())) {
                let text = str::from_utf8(bytes).unwrap();
                let report = files.get(&path.with_extension("handoff.error"));
                let place = match path.to_str().unwrap().split('/').collect::<Vec<_>>()[..] {
                    ["inbox", "blocked", _] if header(text, "deferred.at").is_some() => Place::Deferred,
                    ["inbox", "blocked", _] => Place::Blocked,
                    ["inbox", "new", _] => Place::Waiting,
                    ["inbox", "in_process", ..] => Place::Working,
                    ["inbox", "completed", ..] => Place::Done,
                    _ if report.is_some_and(|text| text.starts_with(b"HANDOFF NOT STARTED")) => Place::NotStarted,
                    ["failed", ..] => Place::Failed,
                    _ => continue,
                };
                let Some(role) = header(text, "recipient").filter(|&role| role != HUMAN) else { continue };
                let list = |name| header(text, name).iter().flat_map(|ids| ids.split(',')).map(str::to_owned).collect();
                let mail = Mail {
                    role: role.to_owned(),
                    place,
                    parents: list("parent"),
                    after: list("after"),
                    is_notice: header(text, "notice.state").is_some(),
                    has_restarted: header(text, "resumed.at").or(header(text, "retried.at")).is_some(),
                };
                assert!(all.insert(header(text, "id").unwrap().to_owned(), mail).is_none(), "two copies of {path:?}");
            }
        }
        Self(all)
    }

    fn children<'a>(&'a self, id: &'a String) -> impl Iterator<Item = &'a String> {
        self.0.iter().filter(|(_, mail)| mail.parents.contains(id)).map(|(child, _)| child)
    }

    fn line_has(&self, id: &String, places: &[Place]) -> bool {
        places.contains(&self.0[id].place) || self.children(id).any(|child| self.line_has(child, places))
    }

    fn is_open(&self, id: &String) -> bool {
        self.line_has(id, &[Place::Blocked, Place::Deferred, Place::Waiting, Place::Working])
    }

    fn has_failure(&self, id: &String) -> bool {
        self.line_has(id, &[Place::Failed, Place::NotStarted])
    }

    /// Whether the line has a failure that nothing can have followed up.
    fn has_plain_failure(&self, id: &String) -> bool {
        let mail = &self.0[id];
        let is_answered = self.children(id).any(|it| self.0[it].is_notice && self.children(it).next().is_some());
        matches!(mail.place, Place::Failed | Place::NotStarted) && !is_answered
            || !mail.has_restarted && self.children(id).any(|child| self.has_plain_failure(child))
    }

    fn check(&self, before: &Self) {
        for (id, mail) in &self.0 {
            let was = before.0.get(id).map(|it| it.place);
            let has_ended_badly = |line| !self.is_open(line) && self.has_plain_failure(line);
            let is_sent_open = || self.children(id).any(|child| !self.0[child].is_notice && self.is_open(child));
            let is_right = match mail.place {
                Place::Blocked => {
                    mail.after.iter().any(|it| self.is_open(it)) && !mail.after.iter().any(has_ended_badly)
                }
                Place::NotStarted => mail.after.iter().any(|it| !self.is_open(it) && self.has_failure(it)),
                Place::Deferred => is_sent_open(),
                Place::Waiting if was == Some(Place::Deferred) => !is_sent_open(),
                Place::Waiting if matches!(was, None | Some(Place::Blocked | Place::NotStarted)) => {
                    !mail.after.iter().any(|it| self.is_open(it) || self.has_plain_failure(it))
                }
                _ => true,
            };
            assert!(is_right, "{id} was {was:?}, in {self:#?}");
        }
        assert!(before.0.keys().all(|id| self.0.contains_key(id)), "mail is lost");
    }
}

fn apply(operation: Operation, rig: &mut Rig, files: &Files) {
    let ids: Vec<&String> = files.0.keys().collect();
    let is_working = |role: Name| files.0.values().any(|mail| mail.role == role && mail.place == Place::Working);
    let end = |role, call| assert_eq!(rig.call((role, None), call).is_ok(), is_working(role));
    match operation {
        Operation::Send { from, to, after, wants_notice } => {
            let after: Vec<&str> = after.iter().filter(|_| !ids.is_empty()).map(|it| it.get(&ids).as_str()).collect();
            let after = if after.is_empty() { String::new() } else { format!("after: {}\n", after.join(",")) };
            let notify = if wants_notice { "notify: failed\n" } else { "" };
            if let Err(error) = rig.send(from, &format!("{after}{notify}{}", draft(to, 50, "m"))) {
                assert!(is_working(from) && format!("{error:?}").contains("would wait for itself"), "{error:?}");
            }
        }
        Operation::Claim(role) => _ = rig.claim(role, None).unwrap(),
        Operation::Done(role) => end(role, Call::Done { only: None, result: None, uncommitted: None }),
        Operation::Fail(role) => end(role, Call::Fail { only: None, reason: "no".parse().unwrap() }),
        Operation::Defer(role) => {
            let is_own_task = |id: &String| files.0[id].role == role && files.0[id].place == Place::Working;
            let mut sent = files.0.iter().filter(|(_, mail)| !mail.is_notice && mail.parents.iter().any(is_own_task));
            let result = rig.call((role, None), Call::Defer { only: None, notes: None });
            assert!(result.is_ok() || !sent.any(|(id, _)| files.is_open(id)), "{result:?}");
        }
        Operation::CancelLine(_) | Operation::Retry(_) if ids.is_empty() => {}
        Operation::CancelLine(index) => {
            let id = *index.get(&ids);
            rig.cancel_line(id).unwrap();
            let after = Files::read(rig);
            let is_over = |child: &String| after.0[child].is_notice || !after.is_open(child);
            assert!(after.children(id).all(is_over), "{id} in {after:#?}");
        }
        Operation::Retry(index) => {
            let id = *index.get(&ids);
            rig.control(&files.0[id].role, Control::Retry { ids: vec![id.clone()], by_agent: false }).unwrap();
        }
        Operation::Restart { power_cut, as_command } => {
            let machine =
                if power_cut { rig.machine.after_power_cut(|_| false, |_| 0) } else { rig.machine.after_kill() };
            *rig = Rig::restarted(machine, as_command);
        }
    }
}

fn step(operation: Operation, rig: &mut Rig, before: &Files) -> Files {
    apply(operation, rig, before);
    rig.settle().unwrap();
    let files = Files::read(rig);
    files.check(before);
    files
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_time: 20_000, ..ProptestConfig::default() })]

    #[test]
    fn mail_goes_on_when_its_lines_have_ended_and_no_sooner(operations in prop::collection::vec(operation(), 1..80)) {
        let mut rig = Rig::started(Machine::default());
        let mut files = Files::read(&rig);
        for operation in operations {
            files = step(operation, &mut rig, &files);
        }
        while files.0.values().any(|mail| matches!(mail.place, Place::Waiting | Place::Working)) {
            for operation in READERS.into_iter().flat_map(|role| [Operation::Claim(role), Operation::Done(role)]) {
                files = step(operation, &mut rig, &files);
            }
        }
        prop_assert!(files.0.keys().all(|id| !files.is_open(id)), "{files:#?}");
    }
}
