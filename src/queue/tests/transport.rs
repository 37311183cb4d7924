//! Scenarios of sending, claiming and moving mail, and of every state that recovery must put in order.

use std::io;
use std::path::Path;

use super::rig::{Rig, TIMEOUT, draft, sealed, worktree, written};
use super::scenario::{PLAIN, Process, RECOVERY, Scenario, batch_claimed, batch_waiting, claimed, send, waiting};
use crate::queue::send::arrive;
use crate::queue::send::outbox::SweepResult;
use crate::queue::work::moves;
use crate::queue::{Error, Result, Submission, Sweep, recovery};
use crate::store::memory::Faults;
use crate::store::{Folder, Overwrite};

use Folder::{Completed, Failed, InProcess, New};

const BATCH: &str = "batch_20260615T140531Z_000001";
const CLAIMED: &str = "dequeued_at: 2026-06-15T14:05:32Z\n";

fn partly_delivered(rig: &Rig) {
    rig.machine.set_missing(worktree("cleaner"), true);
    send(rig, "QA,cleaner", "a");
    rig.machine.set_missing(worktree("cleaner"), false);
}

/// Runs `act`, killing it when it has that many changes left to make.
fn kill_near_the_end(rig: &Rig, act: fn(&Rig) -> Result<()>, changes_left: usize) {
    let trial = Rig::started(rig.machine.after_kill());
    trial.machine.inject(Faults::default());
    act(&trial).unwrap();
    let real = Rig::started(rig.machine.clone());
    real.machine.inject(Faults { die_at: Some(trial.machine.counts().changes - changes_left), ..Faults::default() });
    // The crash cuts this call short, so its result does not matter.
    let _ = act(&real);
    assert!(real.machine.is_dead());
}

fn put_sealed(rig: &Rig, role: &str, dir: impl AsRef<Path>, number: u32, message: &str, extra: &str) {
    let (name, text) = sealed(number, role, message, &format!("recipient: {role}\n{extra}"));
    rig.put(role, dir.as_ref().join(name), &text);
}

/// Counts a refusal that has been filed as done, since the writer is then told where its text is.
fn refused(result: Result<impl Sized>) -> Result<()> {
    match result {
        Ok(_) => panic!("it was accepted"),
        Err(Error::Refused(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

pub const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "send to one",
        act: |rig| rig.send("coder", &draft("QA", 50, "a")).map(drop),
        then: &["QA inbox/new a", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "broadcast, to the sender and a shared worktree too",
        act: |rig| rig.send("coder", &draft("coder,QA,lead,aide", 50, "a")).map(drop),
        then: &["QA inbox/new a", "aide inbox/new a", "coder inbox/new a", "coder sent a", "lead inbox/new a"],
        // One for each of the two recipients there, and either would do: "send to one".
        spare_syncs: &["/lead/inbox/new", "/lead/inbox/new"],
        ..PLAIN
    },
    Scenario {
        name: "send by a command, to a store that is not made yet",
        given: |rig| {
            let disk = rig.machine.disk(worktree("QA"));
            ["inbox/blocked", "inbox/new", "inbox/in_process", "inbox/completed", "inbox"]
                .iter()
                .for_each(|dir| disk.remove_dir(Path::new(dir)).unwrap());
        },
        process: Process::Fresh,
        act: |rig| rig.send("coder", &draft("QA", 50, "a")).map(drop),
        then: &["QA inbox/new a", "coder sent a"],
        // One for each folder made, and any would do. The same line's sync for `inbox` itself is needed here.
        spare_syncs: &["/QA/inbox", "/QA/inbox", "/QA/inbox", "/QA/inbox"],
        ..PLAIN
    },
    Scenario {
        name: "send by rename from outbox/tmp",
        given: |rig| rig.put("coder", "outbox/tmp/d", &draft("QA,cleaner", 50, "a")),
        act: |rig| rig.send_file("coder", Path::new("outbox/tmp/d")).map(drop),
        then: &["QA inbox/new a", "cleaner inbox/new a", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "send from a plain outbox",
        given: |rig| rig.put("coder", "outbox/d", &draft("QA,cleaner", 50, "a")),
        process: Process::Fresh,
        act: |rig| match recovery::sweep(&rig.swarm, rig.mailbox("coder"), Sweep::Ready)? {
            SweepResult::Done => Ok(()),
            SweepResult::TryAgain => Err(io::Error::other("to be tried again").into()),
        },
        then: &["QA inbox/new a", "cleaner inbox/new a", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "hand a send over to the daemon",
        process: Process::Fresh,
        act: |rig| {
            rig.submit("coder", Submission { leave_to_daemon: true, ..written(&draft("QA", 50, "a")) }).map(drop)
        },
        then: &["coder outbox a"],
        recovered: Some(&["QA inbox/new a", "coder sent a"]),
        ..PLAIN
    },
    Scenario {
        name: "leave a draft's send for SwarmForge's daemon",
        process: Process::BesideHandoffd,
        act: |rig| rig.send("coder", &draft("QA", 50, "a")).map(drop),
        then: &["coder outbox a"],
        recovered: Some(&["QA inbox/new a", "coder sent a"]),
        ..PLAIN
    },
    Scenario {
        name: "pass a finished handoff on to SwarmForge's daemon",
        given: |rig| rig.put("coder", "outbox/tmp/d.handoff", &sealed(1, "QA", "a", "").1),
        process: Process::BesideHandoffd,
        act: |rig| rig.send_file("coder", Path::new("outbox/tmp/d.handoff")).map(drop),
        then: &["coder outbox a"],
        recovered: Some(&["QA inbox/new a", "coder sent a"]),
        ..PLAIN
    },
    Scenario {
        name: "refuse a draft in a plain outbox",
        given: |rig| rig.put("coder", "outbox/d", &draft("nobody", 50, "a")),
        process: Process::Fresh,
        act: |rig| recovery::sweep(&rig.swarm, rig.mailbox("coder"), Sweep::Ready).map(drop),
        then: &["coder failed a"],
        ..PLAIN
    },
    Scenario {
        name: "refuse a draft whose name has failed before",
        given: |rig| refused(rig.send("coder", &draft("nobody", 50, "a"))).unwrap(),
        act: |rig| refused(rig.send("coder", &draft("nobody", 50, "b"))),
        then: &["coder failed a", "coder failed b"],
        // The earlier `.error` would stand in for the new one: "refuse a draft".
        spare_syncs: &["/coder/failed"],
        ..PLAIN
    },
    Scenario {
        name: "send while one worktree is missing",
        given: |rig| rig.machine.set_missing(worktree("cleaner"), true),
        act: |rig| rig.send("coder", &draft("QA,cleaner", 50, "a")).map(drop),
        then: &["QA inbox/new a", "coder failed a"],
        // "recover a send that was killed before its first round", and "recover a pledge whose second recipient has gone".
        spare_syncs: &["/coder/outbox/pledge", "/coder/sent"],
        ..PLAIN
    },
    Scenario {
        name: "retry from failed",
        given: partly_delivered,
        act: |rig| rig.send_file("coder", &rig.only("coder", Failed)).map(drop),
        then: &["QA inbox/new a", "cleaner inbox/new a", "coder sent a"],
        // "recover a send that was killed before its copy was synced".
        spare_syncs: &["/QA/inbox/new"],
        ..PLAIN
    },
    Scenario {
        name: "repeat a send",
        given: waiting,
        act: |rig| rig.send("coder", &rig.text("coder", &rig.only("coder", Folder::Sent))).map(drop),
        then: &["QA inbox/new a", "coder sent a"],
        // "send by rename from outbox/tmp", and "recover a send that was killed before its copy was synced".
        spare_syncs: &["/coder/outbox", "/QA/inbox/new"],
        ..PLAIN
    },
    Scenario {
        name: "refuse a draft",
        act: |rig| refused(rig.send("coder", &draft("nobody", 50, "a"))),
        then: &["coder failed a"],
        ..PLAIN
    },
    Scenario {
        name: "claim",
        given: waiting,
        act: |rig| rig.claim("QA", Some("w")).map(drop),
        then: &["QA inbox/in_process a by w", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "claim again after a kill",
        given: waiting,
        unsynced: |rig| kill_near_the_end(rig, |rig| rig.claim("QA", None).map(drop), 1),
        process: Process::Fresh,
        act: |rig| rig.claim("QA", None).map(drop),
        then: &["QA inbox/in_process a", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "claim a batch",
        given: batch_waiting,
        act: |rig| rig.claim("cleaner", None).map(drop),
        then: &["cleaner inbox/in_process/batch a", "cleaner inbox/in_process/batch b", "coder sent a", "coder sent b"],
        part_way: &[
            &["cleaner inbox/in_process/batch a", "cleaner inbox/new b", "coder sent a", "coder sent b"],
            &["cleaner inbox/in_process/batch b", "cleaner inbox/new a", "coder sent a", "coder sent b"],
        ],
        ..PLAIN
    },
    Scenario {
        name: "claim by mv",
        given: waiting,
        act: |rig| rig.move_only("QA", New, InProcess),
        then: &["QA inbox/in_process a", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "claim by mv, into a batch made by mkdir",
        given: |rig| send(rig, "cleaner", "a"),
        act: |rig| {
            let batch = InProcess.join(BATCH);
            let task = rig.only("cleaner", New);
            moves::make_dir(rig.mailbox("cleaner"), &batch, TIMEOUT, || {
                rig.machine.disk(worktree("cleaner")).make_dir(&batch)
            })?;
            rig.rename("cleaner", &task, &batch.join(task.file_name().unwrap()))
        },
        then: &["cleaner inbox/in_process/batch a", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "complete",
        given: claimed,
        act: |rig| rig.complete("QA", Some("w")).map(drop),
        then: &["QA inbox/completed a", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "complete a batch",
        given: batch_claimed,
        act: |rig| rig.move_only("cleaner", InProcess, Completed),
        then: &["cleaner inbox/completed/batch a", "cleaner inbox/completed/batch b", "coder sent a", "coder sent b"],
        ..PLAIN
    },
    Scenario {
        name: "put back",
        given: claimed,
        act: |rig| rig.move_only("QA", InProcess, New),
        then: &["QA inbox/new a", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "put back a batch",
        given: batch_claimed,
        act: |rig| rig.move_only("cleaner", InProcess, New),
        then: &["cleaner inbox/new a", "cleaner inbox/new b", "coder sent a", "coder sent b"],
        ..PLAIN
    },
    Scenario {
        name: "give up",
        given: claimed,
        act: |rig| rig.move_only("QA", InProcess, Failed),
        then: &["QA failed a", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "give up a batch",
        given: batch_claimed,
        act: |rig| rig.move_only("cleaner", InProcess, Failed),
        then: &["cleaner failed/batch a", "cleaner failed/batch b", "coder sent a", "coder sent b"],
        ..PLAIN
    },
    Scenario {
        name: "take back what was just edited",
        given: |rig| {
            waiting(rig);
            rig.move_only("QA", New, Failed).unwrap();
        },
        unsynced: |rig| {
            let path = rig.only("QA", Failed);
            rig.put("QA", "failed/sed1234", &rig.text("QA", &path));
            rig.machine.disk(worktree("QA")).rename(Path::new("failed/sed1234"), &path, Overwrite::Yes).unwrap();
        },
        act: |rig| rig.move_only("QA", Failed, New),
        then: &["QA inbox/new a", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "restamp by a script",
        given: claimed,
        unsynced: |rig| {
            rig.put(
                "QA",
                "inbox/in_process/.headers.1",
                &rig.text("QA", &rig.only("QA", InProcess)).replace("worker: w", "worker: v"),
            )
        },
        act: |rig| rig.rename("QA", Path::new("inbox/in_process/.headers.1"), &rig.only("QA", InProcess)),
        then: &["QA inbox/in_process a by v", "coder sent a"],
        process: Process::Fresh,
        ..PLAIN
    },
    Scenario {
        name: "mail written into inbox/new",
        act: |rig| {
            let (name, text) = sealed(1, "QA", "a", "recipient: QA\n");
            arrive::receive(&rig.swarm, rig.mailbox("QA"), &New.join(name), text.as_bytes(), TIMEOUT)
        },
        then: &["QA inbox/new a"],
        ..PLAIN
    },
    Scenario {
        name: "a claim meets a damaged file",
        given: |rig| rig.put("QA", "inbox/new/00_junk.handoff", "junk"),
        act: |rig| rig.claim("QA", None).map(drop),
        then: &["QA failed junk"],
        ..PLAIN
    },
    Scenario {
        name: "recover a send that was killed before its first round",
        unsynced: |rig| kill_near_the_end(rig, |rig| rig.send("coder", &draft("QA", 50, "a")).map(drop), 8),
        then: &["QA inbox/new a", "coder sent a"],
        // "recover a pledge whose second recipient has gone", and "send by rename from outbox/tmp".
        spare_syncs: &["/coder/sent", "/coder/sent"],
        ..RECOVERY
    },
    Scenario {
        name: "recover a send that was killed before its copy was synced",
        unsynced: |rig| kill_near_the_end(rig, |rig| rig.send("coder", &draft("QA", 50, "a")).map(drop), 3),
        then: &["QA inbox/new a", "coder sent a"],
        // The scenario above, "recover a pledge whose second recipient has gone", and "send by rename from outbox/tmp".
        spare_syncs: &["/coder/outbox/pledge", "/coder/sent", "/coder/outbox", "/coder/sent"],
        ..RECOVERY
    },
    Scenario {
        name: "recover a pledge whose second recipient has gone",
        unsynced: |rig| {
            kill_near_the_end(rig, |rig| rig.send("coder", &draft("QA,cleaner", 50, "a")).map(drop), 1);
            rig.machine.inject(Faults::default());
            rig.machine.disk(worktree("cleaner")).remove_file(&rig.only("cleaner", New)).unwrap();
            rig.machine.disk(worktree("cleaner")).sync(New.path()).unwrap();
            rig.machine.set_missing(worktree("cleaner"), true);
        },
        then: &["QA inbox/new a", "coder failed a"],
        // The two scenarios above, "send by rename from outbox/tmp" and "give up".
        spare_syncs: &["/coder/outbox/pledge", "/coder/outbox", "/QA/inbox/new", "/coder/failed"],
        ..RECOVERY
    },
    Scenario {
        name: "recover a send that was renamed into the outbox, as earlier releases did with every send",
        given: |rig| rig.put("coder", "outbox/tmp/d", &draft("QA", 50, "a")),
        unsynced: |rig| kill_near_the_end(rig, |rig| rig.send_file("coder", Path::new("outbox/tmp/d")).map(drop), 3),
        then: &["QA inbox/new a", "coder sent a"],
        // Recovery would only run again: "send by rename from outbox/tmp".
        spare_syncs: &["/coder/outbox", "/coder/sent"],
        ..RECOVERY
    },
    Scenario {
        name: "recover what SwarmForge's script left in the outbox",
        given: |rig| {
            let (name, text) = sealed(7, "QA,cleaner", "a", "");
            rig.put("coder", Folder::Outbox.join(name), &text);
            rig.machine.disk(worktree("coder")).make_dir(Path::new("sequence.lock")).unwrap();
        },
        then: &["QA inbox/new a", "cleaner inbox/new a", "coder sent a"],
        // Recovery would only run again: "send by rename from outbox/tmp".
        spare_syncs: &["/coder/outbox", "/coder/sent"],
        ..RECOVERY
    },
    Scenario {
        name: "recover an unfinished draft",
        given: |rig| rig.put("coder", "outbox/d", "type: note\nmessage: a\n# the end\n"),
        then: &["coder failed a"],
        part_way: &[&["coder outbox a"]],
        // Recovery would only run again: "give up".
        spare_syncs: &["/coder/failed"],
        ..RECOVERY
    },
    Scenario {
        name: "recover a task that only a .headers file holds",
        unsynced: |rig| {
            rig.put("QA", "inbox/in_process/.headers.1", &sealed(1, "QA", "a", &format!("recipient: QA\n{CLAIMED}")).1)
        },
        then: &["QA inbox/in_process a"],
        ..RECOVERY
    },
    Scenario {
        name: "recover one id in two states",
        given: |rig| put_sealed(rig, "QA", New.path(), 1, "a", ""),
        unsynced: |rig| put_sealed(rig, "QA", InProcess.path(), 1, "a", CLAIMED),
        then: &["QA inbox/in_process a"],
        ..RECOVERY
    },
    Scenario {
        name: "recover a batch that is half completed",
        given: |rig| {
            put_sealed(rig, "cleaner", Completed.join(BATCH), 1, "a", "completed_at: 2026-06-15T14:05:33Z\n");
            put_sealed(rig, "cleaner", InProcess.join(BATCH), 2, "b", CLAIMED);
        },
        then: &["cleaner inbox/completed/batch a", "cleaner inbox/completed/batch b"],
        // Recovery would only run again: "complete".
        spare_syncs: &["/cleaner/inbox/completed/batch_20260615T140531Z_000001"],
        ..RECOVERY
    },
];
