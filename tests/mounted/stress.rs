//! Many senders and readers at once, with the daemon and its holder killed under them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::Duration;

use rustix::fs::{FsWord, Mode, OFlags, fstatfs, openat, renameat};

use crate::support::{Swarm, eventually};
use crate::{close, daemon_pid, handoffs_in, messages_in, note, write_checked};

const KILLS: usize = 25;
const LAST_LINE: &str = "the end\n";

/// The mount, or an error while it is away. A write to the plain directory would be acknowledged by nobody.
fn mount_at(mailbox: &Path) -> io::Result<File> {
    const FUSE: FsWord = 0x6573_5546;
    let dir = File::open(mailbox)?;
    if fstatfs(&dir)?.f_type == FUSE { Ok(dir) } else { Err(io::ErrorKind::NotConnected.into()) }
}

fn send(mailbox: &Path, message: &str) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
    let mut file = File::from(openat(mount_at(mailbox)?, "outbox/d", flags, Mode::RWXU)?);
    file.write_all(format!("{}\n{LAST_LINE}", note("QA,cleaner", message)).as_bytes())?;
    close(file)
}

#[derive(Default)]
struct Record {
    claimed: BTreeSet<String>,
    completed: Vec<String>,
}

fn work_once(mailbox: &Path, worker: &str, record: &mut Record) -> io::Result<()> {
    let (mount, mut text) = (mount_at(mailbox)?, String::new());
    File::from(openat(&mount, format!("inbox/next@{worker}"), OFlags::CLOEXEC, Mode::empty())?)
        .read_to_string(&mut text)?;
    let Some(path) = text.lines().next().and_then(|line| line.strip_prefix("TASK: ")) else {
        return Err(io::ErrorKind::NotFound.into());
    };
    assert!(text.ends_with(LAST_LINE), "{text}");
    let name = Path::new(path).file_name().unwrap().to_str().unwrap().to_owned();
    record.claimed.insert(name.clone());
    renameat(&mount, format!("inbox/in_process/{name}"), &mount, format!("inbox/completed/{name}"))?;
    record.completed.push(name);
    Ok(())
}

/// Stops the other threads even if this one fails.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn through_kills_of_the_daemon_with_its_holder_every_acknowledged_handoff_is_held_exactly_once() {
    let swarm = Swarm::mounted();
    let (stop, sent) = (AtomicBool::new(false), AtomicUsize::new(0));
    let pause = || thread::sleep(Duration::from_millis(1));
    let sender = |role: &str| {
        let messages = (0_usize..).map(|number| format!("{:?} {number}", thread::current().id()));
        let is_acknowledged = |message: &String| send(&swarm.mailbox(role), message).inspect_err(|_| pause()).is_ok();
        let acknowledged = messages.take_while(|_| !stop.load(Relaxed)).filter(is_acknowledged);
        acknowledged.inspect(|_| _ = sent.fetch_add(1, Relaxed)).collect::<Vec<_>>()
    };
    let worker = |name: &str| {
        let mut record = Record::default();
        while !stop.load(Relaxed) {
            work_once(&swarm.mailbox("QA"), name, &mut record).unwrap_or_else(|_| pause());
        }
        record
    };
    let (acknowledged, records) = thread::scope(|scope| {
        let senders = ["coder", "coder", "QA", "cleaner"].map(|role| scope.spawn(move || sender(role)));
        let workers = ["w1", "w2"].map(|name| scope.spawn(move || worker(name)));
        let stopper = StopOnDrop(&stop);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..KILLS {
            let enough = sent.load(Relaxed) + random.usize(1..40);
            eventually("mail flows", || sent.load(Relaxed) >= enough);
            swarm.sh("kill_both; handoff-fs mount");
        }
        drop(stopper);
        (senders.map(|sender| sender.join().unwrap()).concat(), workers.map(|worker| worker.join().unwrap()))
    });
    swarm.sh("handoff-fs unmount");

    let copies = |role: &str| {
        let mut copies = BTreeMap::<String, usize>::new();
        for dir in ["new", "in_process", "completed"].map(|state| swarm.mailbox(role).join("inbox").join(state)) {
            assert!(handoffs_in(&dir).iter().all(|text| text.ends_with(LAST_LINE)));
            messages_in(&dir).into_iter().for_each(|message| *copies.entry(message).or_default() += 1);
        }
        copies
    };
    let held = copies("QA");
    assert_eq!(held, copies("cleaner"), "a send reaches all or none");
    assert!(held.values().all(|&count| count == 1));
    assert!(acknowledged.iter().all(|message| held.contains_key(message)));

    let inbox = swarm.mailbox("QA").join("inbox");
    assert!(records[0].claimed.is_disjoint(&records[1].claimed));
    for Record { claimed, completed } in &records {
        assert!(!completed.is_empty());
        assert_eq!(BTreeSet::from_iter(completed).len(), completed.len());
        assert!(claimed.iter().all(|name| !inbox.join("new").join(name).exists()));
        assert!(completed.iter().all(|name| inbox.join("completed").join(name).exists()));
    }
    println!("{KILLS} kills, {} acknowledged, {} held", acknowledged.len(), held.len());
}

#[test]
fn traffic_of_every_kind_leaks_no_descriptor_thread_or_process() {
    let swarm = Swarm::mounted();
    let pid = daemon_pid(&swarm);
    let usage = || {
        let count = |dir: &str| fs::read_dir(format!("/proc/{pid}/{dir}")).unwrap().count();
        (count("fd"), count("task"), swarm.sh(&format!("pgrep -c -P {pid}")).trim().parse::<usize>().unwrap())
    };
    let round = || {
        let review = "type: git_handoff\nto: all\npriority: 50\ntask: t\ncommit: HEAD\n";
        write_checked(&swarm.mailbox("coder").join("outbox/d"), review).unwrap();
        swarm.sh("post nobody bad 2> /dev/null; cd \"$(mailbox QA)\"
             cat inbox/next status README && mv inbox/in_process/* inbox/completed/ && grep -r x . &&
             { cat inbox/wait & eventually is_blocked $!; kill $!; wait $!; handoff-fs next; } &&
             handoff-fs unmount --role cleaner && handoff-fs mount && handoff-fs status");
    };
    // The first round starts what is kept: git, and the threads that sync.
    round();
    let (descriptors, threads, children) = usage();
    (0..20).for_each(|_| round());
    eventually("the daemon is as small as it was", || {
        let now = usage();
        now.0 <= descriptors && now.1 <= threads && now.2 <= children
    });
}
