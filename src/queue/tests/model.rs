//! Random operations, deaths, controls, restarts and power cuts, checked against a simple model.
//!
//! At the end of each run, all time limits expire. No task may be open then, and each failure must have had one notice.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::rig::{BATCH_LIMIT, HUMAN, MAX_ATTEMPTS, ROLES, Rig, draft, header, reader, snapshot, worktree};
use crate::State;
use crate::queue::work::claim;
use crate::queue::{CopyId, CurrentWork};
use crate::service::{Call, Control, MailFilter, Response};
use crate::store::Folder::{self, Completed, Failed, InProcess, Moved, New};
use crate::store::memory::Machine;

type Name = &'static str;
type Who = (Name, Option<Name>);

#[derive(Clone, Debug)]
enum Operation {
    /// The person asks to be told of failures, and gets no other mail.
    Send {
        from: Name,
        to: BTreeSet<Name>,
        priority: u8,
    },
    /// Sends an earlier handoff again, sealed.
    Repeat(Index),
    Claim(Who),
    Complete(Who),
    PutBack(Who),
    GiveUp(Who),
    TakeBack(Index),
    /// Every reader except these dies, and the time limit expires.
    TimeOut(Vec<Who>),
    Pause(Name, bool),
    Cancel(Index),
    Retry(Index),
    Redirect(Index, Name),
    Restart {
        power_cut: bool,
        as_command: bool,
    },
}

fn operation() -> impl Strategy<Value = Operation> {
    let role = || prop::sample::select(ROLES.map(|(name, _)| name).to_vec());
    let who = || (role(), prop::option::weighted(0.3, prop::sample::select(vec!["w1", "w2"])));
    let send = (prop_oneof![role(), Just(HUMAN)], prop::collection::btree_set(role(), 1..4), 9_u8..12);
    prop_oneof![
        5 => send.prop_map(|(from, to, priority)| Operation::Send { from, to, priority }),
        1 => any::<Index>().prop_map(Operation::Repeat),
        8 => who().prop_map(Operation::Claim),
        3 => who().prop_map(Operation::Complete),
        2 => who().prop_map(Operation::PutBack),
        2 => who().prop_map(Operation::GiveUp),
        1 => any::<Index>().prop_map(Operation::TakeBack),
        2 => prop::collection::vec(who(), 0..4).prop_map(Operation::TimeOut),
        1 => (role(), prop::bool::weighted(0.3)).prop_map(|(role, is_paused)| Operation::Pause(role, is_paused)),
        1 => any::<Index>().prop_map(Operation::Cancel),
        1 => any::<Index>().prop_map(Operation::Retry),
        2 => (any::<Index>(), role()).prop_map(|(index, to)| Operation::Redirect(index, to)),
        1 => any::<(bool, bool)>().prop_map(|(power_cut, as_command)| Operation::Restart { power_cut, as_command }),
    ]
}

struct Sent {
    from: Name,
    path: PathBuf,
    id: String,
    priority: u8,
}

/// One recipient's copy. Its message is `m` and the number of its send.
#[derive(Clone)]
struct Mail {
    send: usize,
    first_role: Name,
    role: Name,
    folder: Folder,
    worker: Option<Name>,
    is_in_batch: bool,
    is_claimed: bool,
    is_cancelled: bool,
    attempts: u32,
}

#[derive(Default)]
struct Model {
    sent: Vec<Sent>,
    mail: Vec<Mail>,
    /// The sends that each role has had moved away, with the role that first had that copy.
    moved: BTreeMap<(Name, usize), Name>,
    paused: BTreeSet<Name>,
    /// The path that the queue gave each reader's task or batch.
    paths: BTreeMap<Who, PathBuf>,
    /// The id and the role of each failure of the person's mail.
    to_be_told: Vec<(String, String)>,
}

impl Model {
    fn work_of(&self, who: Who) -> Vec<usize> {
        self.in_order(|mail| mail.folder == InProcess && (mail.role, mail.worker) == who)
    }

    fn in_order(&self, is_wanted: impl Fn(&Mail) -> bool) -> Vec<usize> {
        let name = |&at: &usize| -> OsString { self.sent[self.mail[at].send].path.file_name().unwrap().to_owned() };
        let mut found: Vec<usize> = (0..self.mail.len()).filter(|&at| is_wanted(&self.mail[at])).collect();
        found.sort_by_key(name);
        found
    }

    fn claim(&mut self, who @ (role, worker): Who) -> Vec<usize> {
        if self.work_of(who).is_empty() && !self.paused.contains(role) {
            let waiting = self.in_order(|mail| mail.folder == New && mail.role == role);
            let priority = |at: usize| self.sent[self.mail[at].send].priority;
            let most = if role == "cleaner" { BATCH_LIMIT } else { 1 };
            let taken: Vec<usize> =
                waiting.iter().copied().take_while(|&at| priority(at) == priority(waiting[0])).take(most).collect();
            for at in taken {
                let mail = &mut self.mail[at];
                (mail.folder, mail.worker, mail.is_claimed, mail.is_in_batch) =
                    (InProcess, worker, true, role == "cleaner");
            }
        }
        self.work_of(who)
    }

    fn fail(&mut self, at: usize) {
        let mail = &mut self.mail[at];
        let sent = &self.sent;
        mail.folder = Failed;
        if sent[mail.send].from == HUMAN {
            self.to_be_told.extend([(sent[mail.send].id.clone(), mail.role.to_owned())]);
        }
    }

    fn wait_again(&mut self, at: usize, attempts: u32) {
        let Mail { send, role, first_role, .. } = self.mail[at];
        self.mail[at] = Mail { attempts, first_role, ..waiting(send, role) };
    }

    fn put_back(&mut self, who: Who) {
        for at in self.work_of(who) {
            self.mail[at].attempts += 1;
            self.mail[at].is_in_batch = false;
            match self.mail[at].attempts {
                MAX_ATTEMPTS.. => self.fail(at),
                attempts => self.wait_again(at, attempts),
            }
        }
    }

    fn snapshot(&self) -> Vec<String> {
        let sent = self
            .sent
            .iter()
            .zip(0..)
            .map(|(sent, send)| format!("{} sent m{send}", &worktree(sent.from).to_str().unwrap()[1..]));
        let held = self.mail.iter().map(|mail| {
            let worker = if mail.folder == InProcess { mail.worker } else { None };
            let by = worker.map(|worker| format!(" by {worker}"));
            let batch = if mail.is_in_batch { "/batch" } else { "" };
            let cancelled = if mail.is_cancelled { " cancelled" } else { "" };
            format!(
                "{} {}{batch} m{}{}{cancelled}",
                mail.role,
                mail.folder.path().display(),
                mail.send,
                by.unwrap_or_default()
            )
        });
        let moved = self.moved.keys().map(|(role, send)| format!("{role} {} m{send}", Moved.path().display()));
        let mut lines: Vec<String> =
            sent.chain(held).chain(moved).chain(self.paused.iter().map(|role| format!("{role} paused"))).collect();
        lines.sort();
        lines
    }
}

fn waiting(send: usize, role: Name) -> Mail {
    Mail {
        send,
        first_role: role,
        role,
        folder: New,
        worker: None,
        is_in_batch: false,
        is_claimed: false,
        is_cancelled: false,
        attempts: 0,
    }
}

fn move_to(rig: &Rig, role: Name, path: &Path, folder: Folder) {
    rig.rename(role, path, &folder.join(path.file_name().unwrap())).unwrap();
}

fn apply(operation: Operation, rig: &mut Rig, model: &mut Model) {
    let pick = |index: &Index, model: &Model, is_wanted: &dyn Fn(&Mail) -> bool| {
        let found = model.in_order(is_wanted);
        let at = *(!found.is_empty()).then(|| index.get(&found))?;
        Some((at, model.mail[at].clone(), model.sent[model.mail[at].send].id.clone()))
    };
    match operation {
        Operation::Send { from, to, priority } => {
            let send = model.sent.len();
            let notify = if from == HUMAN { "notify: failed\n" } else { "" };
            let text = draft(&Vec::from_iter(to.iter().copied()).join(","), priority, &format!("m{send}"));
            let path = rig.send(from, &format!("{notify}{text}")).unwrap().path;
            let mut alike = model.sent.iter().filter(|earlier| (earlier.from, earlier.priority) == (from, priority));
            assert!(alike.all(|earlier| earlier.path < path), "names must sort in sending order");
            model.mail.extend(to.into_iter().map(|role| waiting(send, role)));
            model.sent.push(Sent {
                from,
                id: header(&rig.text(from, &path), "id").unwrap().to_owned(),
                path,
                priority,
            });
        }
        Operation::Repeat(index) if !model.sent.is_empty() => {
            let Sent { from, path, .. } = index.get(&model.sent);
            assert_eq!(rig.send(from, &rig.text(from, path)).unwrap().path, *path);
        }
        Operation::Repeat(_) => {}
        Operation::Claim(who @ (role, worker)) => {
            let expected: Vec<String> =
                model.claim(who).iter().map(|&at| format!("m{}", model.mail[at].send)).collect();
            let peeked = claim::peek(&rig.swarm, rig.mailbox(role), &reader(role, worker)).unwrap();
            let claimed = rig.claim(role, worker).unwrap();
            for work in [&peeked, &claimed] {
                let items =
                    if let CurrentWork::Assigned(assignment) = work { assignment.items.as_slice() } else { &[] };
                assert!(items.iter().map(|item| item.handoff.subject()).eq(&expected), "{work:?}");
            }
            if let CurrentWork::Assigned(assignment) = claimed {
                model.paths.insert(who, assignment.path);
            }
        }
        Operation::Complete(who @ (role, worker)) => {
            let had_work = rig.complete(role, worker).unwrap();
            let work = model.work_of(who);
            assert_eq!(had_work, !work.is_empty());
            work.into_iter().for_each(|at| model.mail[at].folder = Completed);
        }
        Operation::PutBack(who) | Operation::GiveUp(who) if model.work_of(who).is_empty() => {}
        Operation::PutBack(who) => {
            move_to(rig, who.0, &model.paths[&who], New);
            model.put_back(who);
        }
        Operation::GiveUp(who) => {
            move_to(rig, who.0, &model.paths[&who], Failed);
            model.work_of(who).into_iter().for_each(|at| model.fail(at));
        }
        Operation::TakeBack(index) => {
            let Some((at, mail, id)) = pick(&index, model, &|mail| mail.folder == Failed) else { return };
            // A failure that is restored within the second gets no notice.
            rig.send_notices().unwrap();
            let copy = CopyId { id, role: mail.role.parse().unwrap() };
            let path = rig.mailbox(mail.role).index().unwrap().copy(&copy).unwrap().unwrap().path;
            move_to(rig, mail.role, &path, New);
            model.wait_again(at, mail.attempts + u32::from(mail.is_claimed));
        }
        Operation::TimeOut(alive) => {
            rig.let_time_pass(&alive.iter().map(|&(role, worker)| reader(role, worker)).collect::<Vec<_>>());
            let dead: Vec<Who> = model
                .paths
                .keys()
                .copied()
                .filter(|who| !alive.contains(who) && !model.paused.contains(who.0))
                .collect();
            dead.into_iter().for_each(|who| model.put_back(who));
        }
        Operation::Pause(role, is_paused) => {
            rig.control(role, if is_paused { Control::Pause { reason: None } } else { Control::Resume }).unwrap();
            _ = if is_paused { model.paused.insert(role) } else { model.paused.remove(role) };
        }
        Operation::Cancel(index) => {
            let Some((at, mail, id)) = pick(&index, model, &|_| true) else { return };
            rig.control(mail.role, Control::Cancel { ids: vec![id], reason: None }).unwrap();
            if matches!(mail.folder, New | InProcess) {
                model.fail(at);
            }
            if mail.folder != Completed {
                model.mail[at].is_cancelled = true;
                model.mail[at].is_in_batch = false;
            }
        }
        Operation::Retry(index) => {
            let Some((at, mail, id)) = pick(&index, model, &|mail| mail.folder != New) else { return };
            rig.control(mail.role, Control::Retry { ids: vec![id], by_agent: false }).unwrap();
            model.wait_again(at, 0);
        }
        Operation::Redirect(index, to) => {
            let Some((at, mail, id)) = pick(&index, model, &|mail| mail.role != to) else { return };
            let has_it = model.mail.iter().any(|other| (other.send, other.role) == (mail.send, to))
                || model.moved.get(&(to, mail.send)).is_some_and(|&first_role| first_role != mail.first_role);
            let moved = rig.control(mail.role, Control::Redirect { id, to: to.parse().unwrap(), priority: None });
            assert_eq!(moved.is_ok(), mail.folder == New && !has_it, "{moved:?}");
            if moved.is_ok() {
                model.moved.insert((mail.role, mail.send), mail.first_role);
                model.mail[at].role = to;
            }
        }
        Operation::Restart { power_cut, as_command } => {
            let machine =
                if power_cut { rig.machine.after_power_cut(|_| false, |_| 0) } else { rig.machine.after_kill() };
            *rig = Rig::restarted(machine, as_command);
        }
    }
}

/// Checks that each sender sees the outcomes that the model has.
fn check_outcomes(rig: &Rig, model: &Model) {
    for sender in ROLES.map(|(name, _)| name).into_iter().chain([HUMAN]) {
        let Response::Outcomes(shown) = rig.call((sender, None), Call::PeekOutcomes(MailFilter::All)).unwrap() else {
            panic!()
        };
        let mut shown: Vec<String> =
            shown.all().iter().map(|one| format!("{} {} {}", one.id(), one.recipient(), one.state())).collect();
        let state = |folder: Folder| match folder {
            New => State::Waiting,
            InProcess => State::Working,
            Completed => State::Done,
            _ => State::Failed,
        };
        let own = model.mail.iter().filter(|mail| model.sent[mail.send].from == sender);
        let mut expected: Vec<String> =
            own.map(|mail| format!("{} {} {}", model.sent[mail.send].id, mail.role, state(mail.folder))).collect();
        [&mut shown, &mut expected].into_iter().for_each(|lines| lines.sort());
        assert_eq!(shown, expected);
    }
}

/// Every reader claims and then dies, for as long as there is mail.
fn check_the_promise(rig: &mut Rig, model: &mut Model) {
    ROLES.iter().for_each(|&(role, _)| apply(Operation::Pause(role, false), rig, model));
    while model.mail.iter().any(|mail| matches!(mail.folder, New | InProcess)) {
        let readers = ROLES.iter().flat_map(|&(role, _)| [None, Some("w1"), Some("w2")].map(|worker| (role, worker)));
        readers.for_each(|who| apply(Operation::Claim(who), rig, model));
        apply(Operation::TimeOut(Vec::new()), rig, model);
    }
    rig.send_notices().unwrap();
    check_outcomes(rig, model);
    let inbox = rig.machine.files(worktree(HUMAN)).into_iter().filter(|(path, _)| path.starts_with(New.path()));
    let value = |bytes: &[u8], name: &str| header(str::from_utf8(bytes).unwrap(), name).unwrap().to_owned();
    let mut told: Vec<(String, String)> = inbox.map(|(_, text)| (value(&text, "re"), value(&text, "from"))).collect();
    [&mut told, &mut model.to_be_told].into_iter().for_each(|failures| failures.sort());
    assert_eq!(told, model.to_be_told);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_time: 20_000, ..ProptestConfig::default() })]

    #[test]
    fn the_queue_agrees_with_the_model_and_every_task_ends(operations in prop::collection::vec(operation(), 1..100)) {
        let mut rig = Rig::started(Machine::default());
let mut model = Model::default();
        for (operation, step) in operations.into_iter().zip(0..) {
            apply(operation, &mut rig, &mut model);
            let mut found = snapshot(&rig.machine);
            found.retain(|line| !line.contains("notice: "));
            prop_assert_eq!(found, model.snapshot());
            if step % 5 == 0 {
                check_outcomes(&rig, &model);
            }
        }
        check_the_promise(&mut rig, &mut model);
    }
}
