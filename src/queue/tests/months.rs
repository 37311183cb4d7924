//! Pools and the archive: their crash scenarios, and their rules.

use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;

use super::rig::{POOL, Rig, TIMEOUT, draft, reader, snapshot};
use super::scenario::{PLAIN, Process, RECOVERY, Scenario, batch_claimed, send, waiting};
use crate::daemon::upkeep::ArchiveTimer;
use crate::queue::work::{archive, claim};
use crate::queue::{CurrentWork, Result};
use crate::service::{Call, Control, MailFilter, Response};
use crate::store::Folder::{Failed, InProcess, New};
use crate::store::memory::Machine;

fn taken(rig: &Rig) {
    send(rig, POOL, "a");
    rig.claim("one", None).unwrap();
}

fn done(rig: &Rig) {
    waiting(rig);
    rig.claim("QA", None).unwrap();
    rig.complete("QA", None).unwrap();
}

fn archive_all(rig: &Rig, role: &str) -> Result<()> {
    let paths = archive::candidates(rig.mailbox(role), Timestamp::MAX)?;
    rig.control(role, Control::Archive { paths, before: Timestamp::MAX })
}

const WITH_ONE: &[&str] = &["coder sent a", "crew inbox/moved a", "one inbox/in_process a"];
const GIVEN_BACK: &[&str] = &["coder sent a", "crew inbox/moved a", "crew inbox/new a", "one inbox/moved a"];

pub const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "take from a pool",
        given: |rig| send(rig, POOL, "a"),
        act: |rig| rig.claim("one", None).map(drop),
        then: WITH_ONE,
        part_way: &[GIVEN_BACK],
        ..PLAIN
    },
    Scenario {
        name: "take again what another member gave back, as a command",
        given: |rig| {
            taken(rig);
            rig.move_only("one", InProcess, New).unwrap();
        },
        process: Process::Fresh,
        act: |rig| rig.claim("two", None).map(drop),
        then: &["coder sent a", "crew inbox/moved a", "one inbox/moved a", "two inbox/in_process a"],
        part_way: &[
            &["coder sent a", "crew inbox/new a", "one inbox/moved a"],
            &["coder sent a", "crew inbox/moved a", "crew inbox/new a", "one inbox/moved a", "two inbox/moved a"],
        ],
        // The first take from a pool needs it.
        spare_syncs: &["/crew/inbox"],
        ..PLAIN
    },
    Scenario {
        name: "recover by giving back to a pool",
        given: taken,
        unsynced: |rig| {
            let path = rig.only("one", InProcess);
            let disk = rig.mailbox("one").store.disk();
            disk.rename(&path, &New.join(path.file_name().unwrap()), crate::store::Overwrite::No).unwrap();
            disk.sync(New.path()).unwrap();
        },
        then: GIVEN_BACK,
        ..RECOVERY
    },
    Scenario {
        name: "recover after a put back to a pool",
        given: taken,
        act: |rig| rig.move_only("one", InProcess, New).and_then(|()| rig.recover()),
        then: GIVEN_BACK,
        // A put back that goes no further needs it.
        spare_syncs: &["/one/inbox/new"],
        ..PLAIN
    },
    Scenario {
        name: "hand over the work of a role",
        given: |rig| {
            waiting(rig);
            rig.claim("QA", None).unwrap();
        },
        act: |rig| rig.control("QA", Control::Reassign { to: "two".parse().unwrap() }),
        then: &["QA inbox/moved a", "coder sent a", "two inbox/new a"],
        part_way: &[&["QA inbox/new a", "coder sent a"]],
        // A put back that goes no further needs it.
        spare_syncs: &["/QA/inbox/new"],
        ..PLAIN
    },
    Scenario {
        name: "archive",
        given: done,
        act: |rig| archive_all(rig, "QA"),
        then: &["QA archive a", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "archive a batch",
        given: |rig| {
            batch_claimed(rig);
            rig.complete("cleaner", None).unwrap();
        },
        act: |rig| archive_all(rig, "cleaner"),
        then: &["cleaner archive a", "cleaner archive b", "coder sent a", "coder sent b"],
        part_way: &[
            &["cleaner archive a", "cleaner inbox/completed/batch b", "coder sent a", "coder sent b"],
            &["cleaner archive b", "cleaner inbox/completed/batch a", "coder sent a", "coder sent b"],
        ],
        ..PLAIN
    },
    Scenario {
        name: "retry from the archive",
        given: |rig| {
            done(rig);
            archive_all(rig, "QA").unwrap();
        },
        act: |rig| rig.control("QA", Control::Retry { ids: vec![rig.id_of("a")], by_agent: false }),
        then: &["QA inbox/new a", "coder sent a"],
        ..PLAIN
    },
];

fn claimed(rig: &Rig, role: &str) -> Vec<String> {
    let subjects = |work: CurrentWork| match work {
        CurrentWork::Assigned(work) => work.items.iter().map(|item| item.handoff.subject().to_owned()).collect(),
        _ => Vec::new(),
    };
    let peeked = subjects(claim::peek(&rig.swarm, rig.mailbox(role), &reader(role, None)).unwrap());
    assert_eq!(subjects(rig.claim(role, None).unwrap()), peeked);
    peeked
}

fn outcomes(rig: &Rig, selection: MailFilter) -> Vec<String> {
    let Response::Outcomes(shown) = rig.call(("coder", None), Call::PeekOutcomes(selection)).unwrap() else { panic!() };
    shown.all().iter().map(|one| format!("{} {}", one.recipient(), one.state())).collect()
}

fn both_kinds_of_process() -> [Rig; 2] {
    [Rig::started(Machine::default()), Rig::on(Rig::started(Machine::default()).machine)]
}

#[test]
fn a_member_takes_the_most_urgent_of_its_own_and_its_pools_mail() {
    for rig in both_kinds_of_process() {
        for (to, priority, message) in [("one", 50, "b"), (POOL, 50, "c"), (POOL, 10, "a"), ("one", 90, "d")] {
            rig.send("coder", &draft(to, priority, message)).unwrap();
        }
        for expected in ["a", "b", "c", "d"] {
            assert_eq!(claimed(&rig, "one"), [expected]);
            rig.complete("one", None).unwrap();
        }
        for (to, priority, message) in [(POOL, 50, "e"), ("stacker", 50, "f"), (POOL, 50, "g"), (POOL, 50, "h")] {
            rig.send("coder", &draft(to, priority, message)).unwrap();
        }
        assert_eq!(claimed(&rig, "stacker"), ["e", "f", "g"]);
        rig.move_only("stacker", InProcess, New).unwrap();
        assert_eq!(claimed(&rig, "two"), ["e"]);
    }
}

#[test]
fn a_member_never_gets_a_second_copy_nor_anything_while_paused() {
    for rig in both_kinds_of_process() {
        send(&rig, "crew, one", "a");
        assert_eq!(claimed(&rig, "one"), ["a"]);
        rig.complete("one", None).unwrap();
        rig.control("two", Control::Pause { reason: None }).unwrap();
        assert_eq!([claimed(&rig, "one"), claimed(&rig, "two")], [[""; 0]; 2]);
        assert_eq!(claimed(&rig, "stacker"), ["a"]);
        assert!(rig.send("coder", &draft("all, crew", 50, "b")).is_err());
    }
}

#[test]
fn the_outcome_follows_a_task_round_the_pool_until_its_last_attempt() {
    for rig in both_kinds_of_process() {
        rig.send("coder", &format!("notify: failed\n{}", draft(POOL, 50, "a"))).unwrap();
        for member in ["one", "two", "one"] {
            assert_eq!(outcomes(&rig, MailFilter::All), ["crew waiting"]);
            assert_eq!(claimed(&rig, member), ["a"]);
            assert_eq!(outcomes(&rig, MailFilter::All), [format!("{member} working")]);
            rig.let_time_pass(&[]);
        }
        assert_eq!(outcomes(&rig, MailFilter::All), ["one failed"]);
        assert_eq!(snapshot(&rig.machine).iter().filter(|line| *line == "coder inbox/new notice: failed").count(), 1);
        rig.move_only("one", Failed, New).unwrap();
        assert_eq!(outcomes(&rig, MailFilter::All), ["crew waiting"]);
    }
}

#[test]
fn archived_mail_keeps_its_outcome_and_its_id_until_its_day_is_deleted() {
    for rig in both_kinds_of_process() {
        let path = rig.send("coder", &format!("notify: ended\n{}", draft("coder, crew", 50, "a"))).unwrap().path;
        let text = rig.text("coder", &path);
        for role in ["coder", "one"] {
            claimed(&rig, role);
            rig.complete(role, None).unwrap();
        }
        rig.send_notices().unwrap();
        [POOL, "one", "coder"].iter().for_each(|role| archive_all(&rig, role).unwrap());
        let archived = snapshot(&rig.machine);
        assert!(
            archived.iter().all(|line| line.contains(" archive ") || line == "coder inbox/new notice: done"),
            "{archived:?}"
        );
        for rig in [Rig::on(rig.machine.after_kill()), Rig::started(rig.machine.after_kill()), rig] {
            for selection in [MailFilter::All, MailFilter::Last, MailFilter::Named(rig.id_of("a"))] {
                assert_eq!(outcomes(&rig, selection), ["coder done", "one done"]);
            }
            rig.send("coder", &text).unwrap();
            assert_eq!(claimed(&rig, "two"), [""; 0]);
            for (file, _) in
                rig.machine.files(Path::new("/crew")).iter().filter(|(file, _)| file.starts_with("archive"))
            {
                crate::queue::work::moves::unlink(rig.mailbox(POOL), file, || true, TIMEOUT).unwrap_err();
                crate::queue::work::moves::unlink(rig.mailbox(POOL), file, || false, TIMEOUT).unwrap();
            }
            rig.send("coder", &text).unwrap();
            assert!(snapshot(&rig.machine).contains(&"crew inbox/new a".to_owned()));
        }
    }
}

#[test]
fn the_daemon_archives_what_has_grown_old_and_then_has_no_timer() {
    const WEEK: Duration = Duration::from_secs(7 * 24 * 60 * 60);
    let rig = Rig::with_settings(Machine::default(), |settings| settings.archive_after = Some(WEEK));
    let mut archivist = ArchiveTimer::default();
    let clock = &rig.swarm.clock;
    let start = clock.instant();
    assert_eq!(archivist.poll(&rig.swarm), None);
    done(&rig);
    send(&rig, "QA", "b");
    while let Some(due) = archivist.poll(&rig.swarm) {
        assert!(clock.since(start) >= WEEK || !snapshot(&rig.machine).iter().any(|line| line.contains("archive")));
        assert!(clock.since(start) < 2 * WEEK);
        clock.sleep(due.saturating_duration_since(clock.instant()));
    }
    assert_eq!(snapshot(&rig.machine), ["QA archive a", "QA inbox/new b", "coder archive a", "coder sent b"]);
}
