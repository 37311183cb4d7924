//! Random calls on a view, with no kernel, against a model of what its caller should see.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use rustix::fs::OFlags;
use tempfile::TempDir;

use super::{Backing, CallContext, ChildName, Dispatcher, Error, HandleId, NodeId, ReadRange, RequestId, Result, View};
use crate::project::{Checkout, Project, ReceiveMode, Role, Settings};
use crate::queue::recovery::{RecoveryMode, recover};
use crate::queue::{LockWait, ProcessKind, Queue};
use crate::store::{Directories, Overwrite};
use crate::sys::process::scratch_file;
use crate::sys::{Clock, Thread};

/// The calling thread cannot be inspected, so a draft is judged at `release` rather than at `flush`.
const CONTEXT: CallContext = CallContext {
    request: RequestId(0),
    thread: Thread(0),
    lock_wait: LockWait::LastTry,
    is_interrupted: false,
    is_repeat: false,
};
const WHOLE: ReadRange = ReadRange { offset: 0, len: 1 << 20, is_cached: false };

/// The mailbox of one role, `solo`, which writes to itself.
struct TestMount {
    dispatcher: Dispatcher,
    ledger: File,
    worktree: TempDir,
}

impl TestMount {
    fn new() -> Self {
        Self::serving(tempfile::tempdir().unwrap(), scratch_file().unwrap())
    }

    /// Returns the mount as the next daemon would have it, had this one died now.
    fn restart(self) -> Self {
        // A daemon that dies cleans nothing up.
        std::mem::forget(self.dispatcher);
        let next = Self::serving(self.worktree, self.ledger);
        let Backing { queue, mailbox, .. } = &next.dispatcher.backing;
        assert!(recover(&queue.swarm(), &[mailbox], RecoveryMode::Restart).is_empty());
        next
    }

    fn serving(worktree: TempDir, ledger: File) -> Self {
        let root = worktree.path().canonicalize().unwrap();
        let name = "solo".parse().unwrap();
        let roles = vec![Role {
            name,
            kind: crate::project::RoleKind::Agent,
            worktree: root.clone(),
            tmux_session: String::new(),
            mode: ReceiveMode::Task,
        }];
        let checkout = Checkout { root: root.clone(), git_dir: root.join(".git") };
        let project = Project { checkout, roles, other_mailboxes: Vec::new(), settings: Settings::default() };
        let directories = Directories::default();
        let directory = directories.of(&root);
        let queue = Arc::new(Queue::on_disk(project, ProcessKind::Daemon, Clock::system(), Arc::new(directories)));
        let mailbox = queue.swarm().mailbox(&root).unwrap().clone();
        mailbox.lock(LockWait::Brief).unwrap();
        mailbox.set_mounted(true);
        let backing = Backing::new(queue, mailbox, directory, Arc::default(), ledger.try_clone().unwrap()).unwrap();
        Self { dispatcher: Dispatcher::new(backing), ledger, worktree }
    }

    fn call<T>(&self, call: impl FnOnce(&mut View) -> Result<T>) -> Result<T> {
        let mut answer = None;
        self.dispatcher.run_once(call, |result| answer = Some(result));
        answer.unwrap()
    }

    fn node(&self, path: impl AsRef<Path>) -> Result<NodeId> {
        path.as_ref().iter().try_fold(NodeId::ROOT, |dir, name| self.call(|view| Ok(view.tree.lookup(dir, name)?.node)))
    }

    fn child(&self, path: &str) -> ChildName {
        let (dir, name) = path.rsplit_once('/').unwrap();
        ChildName { parent: self.node(dir).unwrap(), name: name.into() }
    }

    /// Opens `path` for writing, as a shell's `>` does.
    fn create(&self, path: &str) -> Result<HandleId> {
        let flags = OFlags::WRONLY | OFlags::TRUNC;
        let name = self.child(path);
        let opened = match self.node(path) {
            Ok(node) => self.call(|view| view.open(node, flags, CONTEXT))?,
            Err(_) => self.call(|view| view.create(&name, flags, 0o644, CONTEXT))?.1,
        };
        Ok(opened.handle)
    }

    fn write(&self, handle: HandleId, offset: usize, text: &str) -> Result<()> {
        self.call(|view| view.write(handle, offset as u64, text.as_bytes(), CONTEXT))
    }

    fn close(&self, handle: HandleId) -> Result<()> {
        self.call(|view| view.release(handle, CONTEXT))
    }

    fn put(&self, path: &str, text: &str) -> Result<()> {
        let handle = self.create(path)?;
        self.write(handle, 0, text).and(self.close(handle))
    }

    fn cat(&self, path: &str) -> String {
        let node = self.node(path).unwrap();
        let handle = self.call(|view| view.open(node, OFlags::RDONLY, CONTEXT)).unwrap().handle;
        let read = self.call(|view| view.read(handle, WHOLE, CONTEXT)).unwrap();
        self.close(handle).unwrap();
        String::from_utf8(read.bytes).unwrap()
    }

    fn rename(&self, from: &str, to: &str) -> Result<()> {
        let from = self.child(from);
        let to = self.child(to);
        self.call(|view| view.tree.rename(&from, &to, Overwrite::Yes, CONTEXT))
    }

    /// The paths of the handoffs in `dir`, sorted.
    fn mail_in(&self, dir: &str) -> Vec<String> {
        let node = self.node(dir).unwrap();
        let entries = self.call(|view| view.tree.list(node)).unwrap();
        let mut paths: Vec<String> = entries.iter().map(|entry| format!("{dir}/{}", entry.name.display())).collect();
        paths.retain(|path| path.ends_with(".handoff"));
        paths.sort();
        paths
    }

    fn messages_in(&self, dir: &str) -> Vec<String> {
        self.mail_in(dir).iter().map(|path| last_line(&self.cat(path))).collect()
    }
}

fn last_line(text: &str) -> String {
    text.lines().last().unwrap().to_owned()
}

fn note(message: &str) -> String {
    format!("type: note\nto: solo\npriority: 50\nmessage: {message}\n")
}

type Name = &'static str;

#[derive(Clone, Debug)]
enum Operation {
    /// Opens a draft and writes the first so many bytes of it.
    Begin(Name, usize),
    /// Writes the rest of an open draft, and closes it.
    Finish(Index),
    Unlink(Name),
    SendByRename(Name),
    SendInvalid,
    Next(Name),
    /// Makes every kind of read that must not claim mail.
    Peek(Name),
    /// Moves a worker's task to this folder.
    Move(Name, Name),
    Tamper(Index),
}

fn call() -> impl Strategy<Value = Operation> {
    let name = || select(vec!["outbox/a", "outbox/b"]);
    let worker = || select(vec!["w1", "w2"]);
    prop_oneof![
        3 => (name(), 0_usize..40).prop_map(|(name, len)| Operation::Begin(name, len)),
        3 => any::<Index>().prop_map(Operation::Finish),
        1 => name().prop_map(Operation::Unlink),
        1 => name().prop_map(Operation::SendByRename),
        1 => Just(Operation::SendInvalid),
        3 => worker().prop_map(Operation::Next),
        1 => worker().prop_map(Operation::Peek),
        3 => (worker(), select(vec!["inbox/completed", "inbox/new"])).prop_map(|(worker, to)| Operation::Move(worker, to)),
        1 => any::<Index>().prop_map(Operation::Tamper),
    ]
}

#[derive(Default)]
struct Model {
    begun: usize,
    /// The open drafts, each with its message and the number of bytes written.
    open: Vec<(HandleId, String, usize)>,
    sent: Vec<String>,
    refused: usize,
    waiting: VecDeque<String>,
    working: BTreeMap<Name, String>,
    completed: Vec<String>,
}

impl Model {
    fn new_message(&mut self) -> String {
        self.begun += 1;
        format!("m{}", self.begun)
    }

    fn send(&mut self, message: String) {
        self.sent.push(message.clone());
        self.waiting.push_back(message);
    }

    fn in_sending_order(&self, messages: impl IntoIterator<Item = String>) -> Vec<String> {
        let mut messages = Vec::from_iter(messages);
        messages.sort_by_key(|message| self.sent.iter().position(|sent| sent == message));
        messages
    }

    fn apply(&mut self, call: Operation, mount: &TestMount) {
        match call {
            Operation::Begin(name, len) => {
                let handle = mount.create(name).unwrap();
                let message = self.new_message();
                mount.write(handle, 0, &note(&message)[..len]).unwrap();
                self.open.push((handle, message, len));
            }
            Operation::Finish(index) if !self.open.is_empty() => {
                let (handle, message, len) = self.open.remove(index.index(self.open.len()));
                mount.write(handle, len, &note(&message)[len..]).and(mount.close(handle)).unwrap();
                self.send(message);
            }
            Operation::Unlink(name) => {
                let name = mount.child(name);
                mount.call(|view| view.tree.unlink(&name, CONTEXT)).unwrap();
            }
            Operation::SendByRename(name) => {
                let message = self.new_message();
                mount.put("outbox/tmp/d", &note(&message)).and(mount.rename("outbox/tmp/d", name)).unwrap();
                self.send(message);
            }
            Operation::SendInvalid => {
                assert!(matches!(mount.put("outbox/bad", "type: nonsense\n"), Err(Error::DraftRefused(_))));
                self.refused += 1;
            }
            Operation::Next(worker) => {
                let expected = self.working.get(worker).cloned().or_else(|| self.waiting.pop_front());
                assert_shows(&mount.cat(&format!("inbox/next@{worker}")), expected.as_ref(), self.refused);
                self.working.extend(expected.map(|message| (worker, message)));
            }
            Operation::Peek(worker) => {
                let expected = self.working.get(worker).or(self.waiting.front());
                assert_shows(&mount.cat(&format!("inbox/peek@{worker}")), expected, self.refused);
                let next = mount.node(format!("inbox/next@{worker}")).unwrap();
                assert!(mount.call(|view| view.tree.attributes(next)).unwrap().len >= 4096);
                assert!(mount.cat("status").contains(&format!("WAITING: {}\n", self.waiting.len())));
            }
            Operation::Move(worker, folder) => {
                let Some(message) = self.working.remove(worker) else { return };
                let is_its_task = |path: &String| last_line(&mount.cat(path)) == message;
                let path = mount.mail_in("inbox/in_process").into_iter().find(is_its_task).unwrap();
                mount.rename(&path, &path.replace("inbox/in_process", folder)).unwrap();
                match folder {
                    "inbox/new" => {
                        self.waiting = self.in_sending_order(self.waiting.iter().cloned().chain([message])).into()
                    }
                    _ => self.completed.push(message),
                }
            }
            Operation::Tamper(index) if !self.sent.is_empty() => {
                let folders = ["sent", "inbox/new", "inbox/in_process", "inbox/completed"];
                let paths: Vec<String> = folders.iter().flat_map(|folder| mount.mail_in(folder)).collect();
                let path: &String = index.get(&paths);
                let name = mount.child(path);
                assert!(mount.create(path).is_err() && mount.rename(path, "outbox/tmp/stolen").is_err());
                assert!(mount.call(|view| view.tree.unlink(&name, CONTEXT)).is_err());
            }
            Operation::Finish(_) | Operation::Tamper(_) => {}
        }
    }
}

#[track_caller]
fn assert_shows(text: &str, message: Option<&String>, refused: usize) {
    match message {
        Some(message) => assert!(text.starts_with("TASK: ") && last_line(text) == *message, "{text}"),
        None => assert!(text.starts_with("NO_TASK\n") && text.matches("UNSENT: ").count() == refused, "{text}"),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_view_agrees_with_the_model(calls in prop::collection::vec(call(), 1..60)) {
        let mount = TestMount::new();
        let mut model = Model::default();
        for call in calls {
            model.apply(call, &mount);
            prop_assert_eq!(mount.messages_in("sent"), model.sent.clone());
            prop_assert_eq!(mount.messages_in("inbox/new"), Vec::from(model.waiting.clone()));
            prop_assert_eq!(mount.messages_in("inbox/in_process"), model.in_sending_order(model.working.values().cloned()));
            prop_assert_eq!(mount.messages_in("inbox/completed"), model.in_sending_order(model.completed.clone()));
        }
    }
}

#[test]
fn a_parked_open_is_answered_by_mail_or_an_interrupt_or_the_end_of_the_mount() {
    let mount = TestMount::new();
    let (answer, answers) = channel();
    for number in 1..=3 {
        let node = mount.node(format!("inbox/wait@w{number}")).unwrap();
        let answer = answer.clone();
        let open = move |view: &mut View, context: CallContext| {
            let handle = view.open(node, OFlags::RDONLY, context)?.handle;
            view.read(handle, WHOLE, context).map(|read| read.bytes)
        };
        let respond = move |result| answer.send((number, result)).unwrap();
        mount.dispatcher.serve(CallContext { request: RequestId(number), ..CONTEXT }, respond, open);
    }
    let next_answer = || answers.recv_timeout(Duration::from_secs(60)).unwrap();
    assert!(answers.try_recv().is_err());
    mount.put("outbox/d", &note("hello")).unwrap();
    assert!(matches!(next_answer(), (1, Ok(text)) if text.ends_with(b"hello\n")));
    mount.dispatcher.interrupt(RequestId(3));
    assert!(matches!(next_answer(), (3, Err(Error::Interrupted))));
    mount.dispatcher.close();
    assert!(matches!(next_answer(), (2, Err(Error::Closed))));
}

const REPEAT: CallContext = CallContext { is_repeat: true, ..CONTEXT };
const NOTE: &str = "type: note\nto: solo\npriority: 50\nmessage: once\n";

/// The view's own process makes the call, and has no draft open, so its `flush` is the last.
fn as_this_thread(call: CallContext) -> CallContext {
    CallContext { thread: Thread(rustix::thread::gettid().as_raw_pid().cast_unsigned()), ..call }
}

#[test]
fn a_change_to_a_directory_that_is_repeated_after_a_restart_succeeds_and_takes_effect_once() {
    let mut mount = TestMount::new();
    mount.put("outbox/tmp/d", NOTE).unwrap();
    let [dir, file, draft, sent] =
        ["outbox/tmp/dir", "outbox/tmp/file", "outbox/tmp/d", "outbox/d"].map(|it| mount.child(it));
    type Change<'a> = &'a dyn Fn(&mut View, CallContext) -> Result<()>;
    let changes: [Change; 5] = [
        &|view, call| view.tree.make_dir(&dir, 0o755, call).map(drop),
        &|view, call| view.tree.remove_dir(&dir, call),
        &|view, call| view.create(&file, OFlags::WRONLY | OFlags::EXCL, 0o644, call).map(drop),
        &|view, call| view.tree.unlink(&file, call),
        &|view, call| view.tree.rename(&draft, &sent, Overwrite::Yes, call),
    ];
    for change in changes {
        mount.call(|view| change(view, CONTEXT)).unwrap();
        mount = mount.restart();
        mount.call(|view| change(view, CONTEXT)).unwrap_err();
        mount.call(|view| change(view, REPEAT)).unwrap();
    }
    assert_eq!(mount.messages_in("inbox/new"), ["once"]);
    let nowhere = mount.child("outbox/tmp/nowhere");
    mount.call(|view| view.tree.rename(&file, &nowhere, Overwrite::Yes, REPEAT)).unwrap_err();
}

#[test]
fn a_close_after_a_restart_succeeds_only_if_the_draft_was_sent() {
    let mount = TestMount::new();
    let [sent, open] = ["outbox/sent", "outbox/open"].map(|path| {
        let (name, call) = (mount.child(path), as_this_thread(CONTEXT));
        let handle = mount.call(|view| view.create(&name, OFlags::WRONLY, 0o644, call)).unwrap().1.handle;
        mount.write(handle, 0, NOTE).map(|()| handle).unwrap()
    });
    mount.call(|view| view.flush(sent, as_this_thread(CONTEXT))).unwrap();
    let mount = mount.restart().restart();
    mount.call(|view| view.flush(sent, REPEAT)).unwrap();
    assert!(matches!(mount.call(|view| view.flush(open, REPEAT)), Err(Error::Stale)));
    [sent, open].into_iter().for_each(|handle| mount.close(handle).unwrap());
    assert_eq!(mount.messages_in("inbox/new"), ["once"]);
    assert_eq!(mount.cat("failed/open"), NOTE);
    assert!(mount.node("failed/sent").is_err());
}

#[test]
fn an_ending_that_is_repeated_after_a_restart_ends_one_task_with_its_text_once() {
    let mount = TestMount::new();
    (0..2).for_each(|_| mount.put("outbox/d", NOTE).unwrap());
    mount.cat("inbox/next");
    let done = mount.node("inbox/done").unwrap();
    let handle = mount.call(|view| view.open(done, OFlags::WRONLY, as_this_thread(CONTEXT))).unwrap().handle;
    mount.write(handle, 0, "well").unwrap();
    let mount = mount.restart();
    mount.call(|view| view.write(handle, 0, b"well", REPEAT)).unwrap();
    mount.call(|view| view.flush(handle, as_this_thread(CONTEXT))).unwrap();
    let mount = mount.restart();
    mount.cat("inbox/next");
    mount.call(|view| view.flush(handle, as_this_thread(REPEAT))).unwrap();
    mount.close(handle).unwrap();
    let [completed] = mount.mail_in("inbox/completed").try_into().unwrap();
    assert!(mount.cat(&completed).contains("\ndone.result: well\n"));
    assert_eq!(mount.messages_in("inbox/in_process"), ["once"]);
}
