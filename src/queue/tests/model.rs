//! Random operations, restarts and power cuts, against a model that is too simple to be wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::rig::{BATCH_LIMIT, ROLES, Rig, draft, reader, snapshot, worktree};
use crate::queue::Work;
use crate::queue::claim::{self, Completion};
use crate::store::Folder;
use crate::store::memory::Machine;

type Name = &'static str;
type Who = (Name, Option<Name>);

#[derive(Clone, Debug)]
enum Operation {
    Send {
        from: Name,
        to: BTreeSet<Name>,
        priority: u8,
    },
    /// Sends an earlier handoff again, sealed.
    Repeat(prop::sample::Index),
    Claim(Who),
    Complete(Who),
    PutBack(Who),
    GiveUp(Who),
    TakeBack(prop::sample::Index),
    Restart {
        power_cut: bool,
        as_command: bool,
    },
}

fn operation() -> impl Strategy<Value = Operation> {
    let role = || prop::sample::select(ROLES.map(|(name, _)| name).to_vec());
    let who = || (role(), prop::option::weighted(0.3, prop::sample::select(vec!["w1", "w2"])));
    prop_oneof![
        5 => (role(), prop::collection::btree_set(role(), 1..4), 9_u8..12).prop_map(|(from, to, priority)| Operation::Send { from, to, priority }),
        1 => any::<prop::sample::Index>().prop_map(Operation::Repeat),
        5 => who().prop_map(Operation::Claim),
        3 => who().prop_map(Operation::Complete),
        2 => who().prop_map(Operation::PutBack),
        2 => who().prop_map(Operation::GiveUp),
        1 => any::<prop::sample::Index>().prop_map(Operation::TakeBack),
        1 => any::<(bool, bool)>().prop_map(|(power_cut, as_command)| Operation::Restart { power_cut, as_command }),
    ]
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Mail {
    /// The sender's name for it, which sets the order.
    name: OsString,
    priority: u8,
    message: String,
}

#[derive(Default)]
struct Model {
    sent: Vec<(Name, PathBuf, Mail)>,
    waiting: BTreeMap<Name, BTreeSet<Mail>>,
    /// With the path that the queue gave the task or batch.
    working: BTreeMap<Who, (PathBuf, Vec<Mail>)>,
    completed: Vec<(Name, Mail)>,
    given_up: Vec<(Name, PathBuf, Vec<Mail>)>,
}

impl Model {
    fn take_next(&mut self, role: Name) -> Vec<Mail> {
        let waiting = self.waiting.entry(role).or_default();
        let first = waiting.first().map(|mail| mail.priority);
        let most = if role == "cleaner" { BATCH_LIMIT } else { 1 };
        let taken: Vec<Mail> =
            waiting.iter().take_while(|mail| Some(mail.priority) == first).take(most).cloned().collect();
        waiting.retain(|mail| !taken.contains(mail));
        taken
    }

    fn snapshot(&self) -> Vec<String> {
        let line = |role: Name, folder: &str, mail: &Mail| {
            format!("{role} {folder}{} {}", if role == "cleaner" { "/batch" } else { "" }, mail.message)
        };
        let mut lines: Vec<String> = self
            .sent
            .iter()
            .map(|(from, _, mail)| format!("{} sent {}", &worktree(from).to_str().unwrap()[1..], mail.message))
            .collect();
        for (role, waiting) in &self.waiting {
            lines.extend(waiting.iter().map(|mail| format!("{role} inbox/new {}", mail.message)));
        }
        for ((role, worker), (_, mails)) in &self.working {
            let by = worker.map(|worker| format!(" by {worker}")).unwrap_or_default();
            lines.extend(mails.iter().map(|mail| line(role, "inbox/in_process", mail) + &by));
        }
        lines.extend(self.completed.iter().map(|(role, mail)| line(role, "inbox/completed", mail)));
        lines.extend(
            self.given_up.iter().flat_map(|(role, _, mails)| mails.iter().map(|mail| line(role, "failed", mail))),
        );
        lines.sort();
        lines
    }
}

fn move_to(rig: &Rig, role: Name, path: &std::path::Path, folder: Folder) -> PathBuf {
    let target = folder.join(path.file_name().unwrap());
    rig.rename(role, path, &target).unwrap();
    target
}

fn apply(operation: Operation, rig: &mut Rig, model: &mut Model) {
    match operation {
        Operation::Send { from, to, priority } => {
            let message = format!("m{}", model.sent.len());
            let receipt =
                rig.send(from, &draft(&Vec::from_iter(to.iter().copied()).join(","), priority, &message)).unwrap();
            let mail = Mail { name: receipt.path.file_name().unwrap().to_owned(), priority, message };
            let mut alike =
                model.sent.iter().filter(|(sender, _, earlier)| *sender == from && earlier.priority == priority);
            assert!(alike.all(|(_, _, earlier)| earlier.name < mail.name), "names must sort in sending order");
            for role in to {
                model.waiting.entry(role).or_default().insert(mail.clone());
            }
            model.sent.push((from, receipt.path, mail));
        }
        Operation::Repeat(index) if !model.sent.is_empty() => {
            let (from, path, _) = index.get(&model.sent);
            assert_eq!(rig.send(from, &rig.text(from, path)).unwrap().path, *path);
        }
        Operation::Claim(who @ (role, worker)) => {
            let expected =
                model.working.get(&who).map(|(_, mails)| mails.clone()).unwrap_or_else(|| model.take_next(role));
            let peeked = claim::peek(rig.mailbox(role), &reader(role, worker)).unwrap();
            let claimed = rig.claim(role, worker).unwrap();
            for work in [&peeked, &claimed] {
                let items = if let Work::Assigned(assignment) = work { assignment.items.as_slice() } else { &[] };
                assert!(
                    items.iter().map(|item| item.handoff.subject()).eq(expected.iter().map(|mail| &mail.message)),
                    "{work:?}"
                );
            }
            if let Work::Assigned(assignment) = claimed {
                model.working.insert(who, (assignment.path, expected));
            }
        }
        Operation::Complete(who @ (role, worker)) => {
            let completion = rig.complete(role, worker).unwrap();
            let mails = model.working.remove(&who).map(|(_, mails)| mails);
            assert_eq!(matches!(completion, Completion::Done(_)), mails.is_some());
            model.completed.extend(mails.into_iter().flatten().map(|mail| (role, mail)));
        }
        Operation::PutBack(who @ (role, _)) => {
            if let Some((path, mails)) = model.working.remove(&who) {
                move_to(rig, role, &path, Folder::New);
                model.waiting.entry(role).or_default().extend(mails);
            }
        }
        Operation::GiveUp(who @ (role, _)) => {
            if let Some((path, mails)) = model.working.remove(&who) {
                model.given_up.push((role, move_to(rig, role, &path, Folder::Failed), mails));
            }
        }
        Operation::TakeBack(index) if !model.given_up.is_empty() => {
            let (role, path, mails) = model.given_up.remove(index.index(model.given_up.len()));
            move_to(rig, role, &path, Folder::New);
            model.waiting.entry(role).or_default().extend(mails);
        }
        Operation::Restart { power_cut, as_command } => {
            let machine =
                if power_cut { rig.machine.after_power_cut(|_| false, |_| 0) } else { rig.machine.after_kill() };
            *rig = if as_command { Rig::on(machine) } else { Rig::started(machine) };
        }
        Operation::Repeat(_) | Operation::TakeBack(_) => {}
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_queue_agrees_with_the_model(operations in prop::collection::vec(operation(), 1..100)) {
        let (mut rig, mut model) = (Rig::started(Machine::default()), Model::default());
        for operation in operations {
            apply(operation, &mut rig, &mut model);
            prop_assert_eq!(snapshot(&rig.machine), model.snapshot());
        }
    }
}
