//! Scenarios of the ways that work ends: answers, notices, time limits and the controls.

use std::time::Duration;

use jiff::Timestamp;

use super::rig::{MAX_ATTEMPTS, Rig, draft, role};
use super::scenario::{PLAIN, Process, RECOVERY, Scenario, batch_claimed, claimed, send, waiting};
use crate::handoff::{AttemptUsage, Progress, Remark, Usage};
use crate::queue::Result;
use crate::queue::work::finish::Ending;
use crate::service::{Call, Control, MailFilter};
use crate::store::Folder::{Completed, Failed, InProcess, New};

fn remark() -> Remark {
    "no lamp".parse().unwrap()
}

fn fail(rig: &Rig, role: &str, worker: Option<&str>) -> Result<()> {
    rig.call((role, worker), Call::Fail { only: None, reason: remark() }).map(drop)
}

fn claimed_with(rig: &Rig, header: &str) {
    rig.send("coder", &format!("{header}\n{}", draft("QA", 50, "a"))).unwrap();
    rig.claim("QA", None).unwrap();
}

fn asked(rig: &Rig) {
    rig.send("QA", &draft("coder", 50, "a")).unwrap();
}

fn answer(rig: &Rig) -> Result<()> {
    rig.send("coder", &format!("re: {}\n{}", rig.id_of("a"), draft("QA", 50, "b"))).map(drop)
}

fn at_its_last_attempt(rig: &Rig, role: &str) {
    for _ in 1..MAX_ATTEMPTS {
        rig.move_only(role, InProcess, New).unwrap();
        rig.claim(role, None).unwrap();
    }
}

fn time_out(rig: &Rig) -> Result<()> {
    let mailbox = rig.mailbox("QA");
    let path = rig.only("QA", InProcess);
    crate::queue::work::controls::time_out(
        &rig.swarm,
        mailbox,
        &path,
        mailbox.store.disk().stat(&path)?.modified,
        Duration::ZERO,
    )
}

fn cancel(rig: &Rig, role: &str) -> Result<()> {
    rig.control(role, Control::Cancel { ids: vec![rig.id_of("a")], reason: Some(remark()) })
}

fn retry(rig: &Rig, role: &str) -> Result<()> {
    rig.control(role, Control::Retry { ids: vec![rig.id_of("a")], by_agent: false })
}

fn redirect(rig: &Rig, from: &str, to: &str) -> Result<()> {
    rig.control(from, Control::Redirect { id: rig.id_of("a"), to: to.parse().unwrap(), priority: None })
}

fn progress() -> Progress {
    Progress { commit: Some("0123456789".to_owned()), tried_by: Some(role("QA")), ..Progress::default() }
}

pub const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "fail a batch, with its result commit",
        given: batch_claimed,
        act: |rig| rig.finish("cleaner", None, Ending::Failed { reason: &remark(), progress: &progress() }).map(drop),
        then: &["cleaner failed/batch a, stamped", "cleaner failed/batch b, stamped", "coder sent a", "coder sent b"],
        ..PLAIN
    },
    Scenario {
        name: "record what an attempt has used",
        given: claimed,
        act: |rig| {
            let used = Usage { input_tokens: 1, ..Usage::default() };
            let usage = AttemptUsage { ended_at: Timestamp::UNIX_EPOCH, role: role("QA"), usage: used };
            rig.call(("QA", None), Call::RecordUsage { ids: vec![rig.id_of("a")], usage }).map(drop)
        },
        then: &["QA inbox/in_process a by w, metered", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "record an attempt on work that was completed by mv",
        given: |rig| {
            claimed(rig);
            rig.move_only("QA", InProcess, Completed).unwrap();
        },
        act: |rig| {
            rig.call(("QA", None), Call::RecordAttempt { ids: vec![rig.id_of("a")], progress: progress() }).map(drop)
        },
        then: &["QA inbox/completed a, stamped", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "reject one item of a batch",
        given: batch_claimed,
        act: |rig| rig.call(("cleaner", None), Call::Reject { id: rig.id_of("a"), reason: remark() }).map(drop),
        then: &["cleaner failed a", "cleaner inbox/in_process/batch b", "coder sent a", "coder sent b"],
        ..PLAIN
    },
    Scenario {
        name: "fail, with a notice",
        given: |rig| claimed_with(rig, "notify: failed"),
        act: |rig| fail(rig, "QA", None).and_then(|()| rig.send_notices()),
        then: &["QA failed a", "QA sent notice: failed", "coder inbox/new notice: failed", "coder sent a"],
        // The end is synced by its reader and again for the notice, and either would do.
        spare_syncs: &["/QA/failed", "/QA/failed"],
        ..PLAIN
    },
    Scenario {
        name: "complete with a result, with a notice",
        given: |rig| claimed_with(rig, "notify: ended"),
        act: |rig| {
            rig.call(("QA", None), Call::Done { only: None, result: Some(remark()), uncommitted: None })?;
            rig.send_notices()
        },
        then: &["QA inbox/completed a", "QA sent notice: done", "coder inbox/new notice: done", "coder sent a"],
        // As above.
        spare_syncs: &["/QA/inbox/completed", "/QA/inbox/completed"],
        ..PLAIN
    },
    Scenario {
        name: "recover a notice that is owed after a plain mv",
        given: |rig| {
            claimed_with(rig, "notify: ended");
            rig.move_only("QA", InProcess, Completed).unwrap();
        },
        then: &["QA inbox/completed a", "QA sent notice: done", "coder inbox/new notice: done", "coder sent a"],
        // The first is for a reader that was killed: "fail, with a notice". Recovery would only run again.
        spare_syncs: &["/QA/inbox/completed", "/QA/sent"],
        ..RECOVERY
    },
    Scenario {
        name: "answer a note that is still waiting",
        given: asked,
        act: answer,
        then: &["QA inbox/new b", "QA sent a", "coder inbox/completed a", "coder sent b"],
        // The question could not be read, or the answer could not be stored.
        part_way: &[&["QA sent a", "coder failed b", "coder inbox/new a"]],
        ..PLAIN
    },
    Scenario {
        name: "show an answer",
        given: |rig| {
            asked(rig);
            answer(rig).unwrap();
        },
        act: |rig| rig.call(("QA", None), Call::Outcomes(MailFilter::Last)).map(drop),
        then: &["QA inbox/completed b", "QA sent a", "coder inbox/completed a", "coder sent b"],
        ..PLAIN
    },
    Scenario {
        name: "end a wait with urgent mail",
        given: |rig| {
            waiting(rig);
            rig.send("QA", &format!("urgent: yes\n{}", draft("coder", 50, "b"))).unwrap();
        },
        act: |rig| {
            rig.call(("coder", None), Call::AwaitOutcomes { filter: MailFilter::All, is_for_stdout: false }).map(drop)
        },
        then: &["QA inbox/new a", "QA sent b", "coder inbox/new b", "coder sent a"],
        ..PLAIN
    },
    Scenario { name: "time out", given: claimed, act: time_out, then: &["QA inbox/new a", "coder sent a"], ..PLAIN },
    Scenario {
        name: "put back at the last attempt",
        given: |rig| {
            claimed(rig);
            at_its_last_attempt(rig, "QA");
        },
        act: |rig| rig.move_only("QA", InProcess, New),
        then: &["QA failed a", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "put back a batch at its last attempt",
        given: |rig| {
            batch_claimed(rig);
            at_its_last_attempt(rig, "cleaner");
        },
        act: |rig| rig.move_only("cleaner", InProcess, New),
        then: &["cleaner failed a", "cleaner failed b", "coder sent a", "coder sent b"],
        part_way: &[&["cleaner failed a", "cleaner inbox/in_process/batch b", "coder sent a", "coder sent b"]],
        // The sync for the second file would do for the first: "put back at the last attempt".
        spare_syncs: &["/cleaner/failed"],
        ..PLAIN
    },
    Scenario {
        name: "release a batch",
        given: batch_claimed,
        act: |rig| rig.call(("cleaner", None), Call::PutBack { only: rig.id_of("a"), attempt: None }).map(drop),
        then: &["cleaner inbox/new a", "cleaner inbox/new b", "coder sent a", "coder sent b"],
        part_way: &[
            &["cleaner inbox/in_process/batch b", "cleaner inbox/new a", "coder sent a", "coder sent b"],
            &["cleaner inbox/in_process/batch a", "cleaner inbox/new b", "coder sent a", "coder sent b"],
        ],
        // The second would do for the first: "put back".
        spare_syncs: &["/cleaner/inbox/new"],
        ..PLAIN
    },
    Scenario {
        name: "pause",
        act: |rig| rig.control("QA", Control::Pause { reason: None }),
        then: &["QA paused"],
        ..PLAIN
    },
    Scenario {
        name: "resume",
        given: |rig| rig.control("QA", Control::Pause { reason: None }).unwrap(),
        act: |rig| rig.control("QA", Control::Resume),
        ..PLAIN
    },
    Scenario {
        name: "cancel work in process",
        given: claimed,
        act: |rig| cancel(rig, "QA"),
        then: &["QA failed a cancelled", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "dismiss a failure",
        given: |rig| {
            claimed(rig);
            fail(rig, "QA", Some("w")).unwrap();
        },
        act: |rig| cancel(rig, "QA"),
        then: &["QA failed a cancelled", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "dismiss one failure of a batch",
        given: |rig| {
            batch_claimed(rig);
            fail(rig, "cleaner", None).unwrap();
        },
        act: |rig| cancel(rig, "cleaner"),
        then: &["cleaner failed a cancelled", "cleaner failed/batch b", "coder sent a", "coder sent b"],
        ..PLAIN
    },
    Scenario {
        name: "retry what has failed",
        given: |rig| {
            claimed(rig);
            rig.move_only("QA", InProcess, Failed).unwrap();
        },
        act: |rig| retry(rig, "QA"),
        then: &["QA inbox/new a", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "retry one of a completed batch, by a command",
        given: |rig| {
            batch_claimed(rig);
            rig.complete("cleaner", None).unwrap();
        },
        process: Process::Fresh,
        act: |rig| retry(rig, "cleaner"),
        then: &["cleaner inbox/completed/batch b", "cleaner inbox/new a", "coder sent a", "coder sent b"],
        ..PLAIN
    },
    Scenario {
        name: "reorder",
        given: waiting,
        act: |rig| rig.control("QA", Control::Reorder { id: rig.id_of("a"), priority: "5".parse().unwrap() }),
        then: &["QA inbox/new a, at 05", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "redirect",
        given: waiting,
        act: |rig| redirect(rig, "QA", "lead"),
        then: &["QA inbox/moved a", "coder sent a", "lead inbox/new a"],
        ..PLAIN
    },
    Scenario {
        name: "redirect within a shared worktree, for the second time",
        given: |rig| {
            send(rig, "lead", "a");
            redirect(rig, "lead", "aide").unwrap();
            redirect(rig, "aide", "lead").unwrap();
        },
        act: |rig| redirect(rig, "lead", "aide"),
        then: &["aide inbox/moved a", "aide inbox/new a", "coder sent a", "lead inbox/moved a"],
        part_way: &[&["aide inbox/moved a", "coder sent a", "lead inbox/new a"]],
        // The first redirect needs it.
        spare_syncs: &["/lead/inbox"],
        ..PLAIN
    },
];
