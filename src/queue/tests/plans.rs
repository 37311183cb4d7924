//! Scenarios of mail that waits for other mail: blocking, releasing, passing a failure on, and deferring.

use super::rig::{POOL, Rig, draft};
use super::scenario::{PLAIN, RECOVERY, Scenario, claimed, waiting};
use crate::queue::Result;
use crate::service::{Call, Control};
use crate::store::Folder::{Completed, InProcess};

fn send_after(rig: &Rig, to: &str, message: &str, awaited: &str) -> Result<()> {
    rig.send("coder", &format!("after: {}\n{}", rig.id_of(awaited), draft(to, 50, message)))?;
    rig.settle()
}

/// Makes a call, and lets all happen that follows from it.
fn call(rig: &Rig, who: (&str, Option<&str>), call: Call) -> Result<()> {
    rig.call(who, call).and_then(|_| rig.settle())
}

fn done(rig: &Rig, role: &str, worker: Option<&str>) -> Result<()> {
    call(rig, (role, worker), Call::Done { only: None, result: None, uncommitted: None })
}

fn fail(rig: &Rig, role: &str, worker: Option<&str>) -> Result<()> {
    call(rig, (role, worker), Call::Fail { only: None, reason: "no lamp".parse().unwrap() })
}

fn defer(rig: &Rig, role: &str) -> Result<()> {
    call(rig, (role, None), Call::Defer { only: None, notes: Some("later".parse().unwrap()) })
}

/// `b` waits for `a`, which is in process, and `c` waits for `b`.
fn chain(rig: &Rig) {
    claimed(rig);
    send_after(rig, "cleaner", "b", "a").unwrap();
    send_after(rig, "cleaner", "c", "b").unwrap();
}

/// `role` works on `t`, and has sent `a` for it, which QA has claimed.
fn planned(rig: &Rig, role: &str) {
    rig.send("lead", &draft(role, 50, "t")).unwrap();
    rig.claim(role, None).unwrap();
    rig.send(role, &format!("notify: failed\n{}", draft("QA", 50, "a"))).unwrap();
    rig.claim("QA", None).unwrap();
}

fn deferred(rig: &Rig) {
    planned(rig, "coder");
    defer(rig, "coder").unwrap();
}

pub const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "send mail that is blocked",
        given: waiting,
        act: |rig| send_after(rig, "cleaner", "b", "a"),
        then: &["QA inbox/new a", "cleaner inbox/blocked b", "coder sent a", "coder sent b"],
        ..PLAIN
    },
    Scenario {
        name: "complete what other mail waits for",
        given: chain,
        act: |rig| done(rig, "QA", Some("w")),
        then: &[
            "QA inbox/completed a",
            "cleaner inbox/blocked c",
            "cleaner inbox/new b",
            "coder sent a",
            "coder sent b",
            "coder sent c",
        ],
        // The end is synced by its reader and again before mail goes on, and either would do.
        spare_syncs: &["/QA/inbox/completed", "/QA/inbox/completed"],
        ..PLAIN
    },
    Scenario {
        name: "recover a release for a pool after a plain mv",
        given: |rig| {
            claimed(rig);
            send_after(rig, POOL, "b", "a").unwrap();
            rig.move_only("QA", InProcess, Completed).unwrap();
        },
        then: &["QA inbox/completed a", "coder sent a", "coder sent b", "crew inbox/new b"],
        // The first is for a reader that was killed: "complete what other mail waits for". Recovery would only run again.
        spare_syncs: &["/QA/inbox/completed", "/crew/inbox/new"],
        ..RECOVERY
    },
    Scenario {
        name: "pass a failure on",
        given: chain,
        act: |rig| fail(rig, "QA", Some("w")),
        then: &["QA failed a", "cleaner failed b", "cleaner failed c", "coder sent a", "coder sent b", "coder sent c"],
        // Each end is synced twice, as above.
        spare_syncs: &["/QA/failed", "/QA/failed", "/cleaner/failed", "/cleaner/failed"],
        ..PLAIN
    },
    Scenario {
        name: "retry the cause of a failure that was passed on",
        given: |rig| {
            chain(rig);
            fail(rig, "QA", Some("w")).unwrap();
        },
        act: |rig| {
            call(rig, ("QA", None), Call::Control(Control::Retry { ids: vec![rig.id_of("a")], by_agent: false }))
        },
        then: &[
            "QA inbox/new a",
            "cleaner inbox/blocked b",
            "cleaner inbox/blocked c",
            "coder sent a",
            "coder sent b",
            "coder sent c",
        ],
        // These ends are durable already, unlike those of "pass a failure on".
        spare_syncs: &["/QA/failed", "/cleaner/failed"],
        ..PLAIN
    },
    Scenario {
        name: "defer a task",
        given: |rig| planned(rig, "coder"),
        act: |rig| defer(rig, "coder"),
        then: &["QA inbox/in_process a", "coder inbox/blocked t", "coder sent a", "lead sent t"],
        ..PLAIN
    },
    Scenario {
        name: "defer a batch",
        given: |rig| {
            rig.send("lead", &draft("cleaner", 50, "s")).unwrap();
            planned(rig, "cleaner");
        },
        act: |rig| defer(rig, "cleaner"),
        then: &[
            "QA inbox/in_process a",
            "cleaner inbox/blocked s",
            "cleaner inbox/blocked t",
            "cleaner sent a",
            "lead sent s",
            "lead sent t",
        ],
        // An item that is still in process is deferred with the next call.
        part_way: &[
            &[
                "QA inbox/in_process a",
                "cleaner inbox/blocked s",
                "cleaner inbox/in_process/batch t",
                "cleaner sent a",
                "lead sent s",
                "lead sent t",
            ],
            &[
                "QA inbox/in_process a",
                "cleaner inbox/blocked t",
                "cleaner inbox/in_process/batch s",
                "cleaner sent a",
                "lead sent s",
                "lead sent t",
            ],
        ],
        ..PLAIN
    },
    Scenario {
        name: "bring a deferred task back",
        given: deferred,
        act: |rig| done(rig, "QA", None),
        then: &["QA inbox/completed a", "coder inbox/new t with results", "coder sent a", "lead sent t"],
        // As above.
        spare_syncs: &["/QA/inbox/completed", "/QA/inbox/completed"],
        ..PLAIN
    },
    Scenario {
        name: "bring a deferred task back with a notice",
        given: deferred,
        act: |rig| fail(rig, "QA", None),
        then: &[
            "QA failed a",
            "QA sent notice: failed",
            "coder inbox/completed notice: failed",
            "coder inbox/new t with results",
            "coder sent a",
            "lead sent t",
        ],
        // As above, and once more for the notice.
        spare_syncs: &["/QA/failed", "/QA/failed", "/QA/failed", "/coder/inbox/completed"],
        ..PLAIN
    },
    Scenario {
        name: "cancel a line",
        given: deferred,
        act: |rig| rig.cancel_line(&rig.id_of("t")).and_then(|()| rig.settle()),
        then: &["QA failed a cancelled", "coder failed t cancelled", "coder sent a", "lead sent t"],
        // The command that is cut short is repeated.
        part_way: &[
            &["QA inbox/in_process a", "coder failed t cancelled", "coder sent a", "lead sent t"],
            &["QA failed a cancelled", "coder inbox/new t with results", "coder sent a", "lead sent t"],
        ],
        ..PLAIN
    },
];
