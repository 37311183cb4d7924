//! What a relay asks of the mailboxes: its crash scenarios, and its rules.

use jiff::Timestamp;

use super::rig::{FAR, Rig, role, sealed, snapshot};
use super::scenario::{PLAIN, Scenario, send};
use crate::handoff::{RemoteState, RemoteStatus};
use crate::queue::Result;
use crate::service::relaying::RelayCall;
use crate::service::{Call, Control};
use crate::store::Folder::New;
use crate::store::memory::Machine;

fn relay(rig: &Rig, name: &str, call: RelayCall) -> Result<()> {
    rig.call((name, None), Call::Relay(call)).map(drop)
}

fn depart(rig: &Rig) -> Result<()> {
    relay(rig, FAR, RelayCall::Depart(rig.only(FAR, New)))
}

fn left(rig: &Rig) {
    send(rig, FAR, "a");
    depart(rig).unwrap();
}

fn failed() -> RemoteState {
    RemoteState::Failed { reason: "bats".to_owned(), is_cancelled: false }
}

fn hear(rig: &Rig, serial: u32, progress: RemoteState) -> Result<()> {
    let id = rig.id_of("a");
    // The other machine's clock runs backwards.
    let seen_at = Timestamp::from_second(1000 - i64::from(serial)).unwrap();
    let status = RemoteStatus {
        line: Default::default(),
        id,
        address: role(FAR),
        holder: role(FAR),
        seen_at,
        serial: serial.into(),
        progress,
        result: Default::default(),
        claim: Default::default(),
    };
    relay(rig, FAR, RelayCall::Hear(vec![status]))
}

fn refuse(rig: &Rig, left_at: Option<Timestamp>) -> Result<()> {
    relay(rig, FAR, RelayCall::GiveUp { id: rig.id_of("a"), left_at, reason: "no".to_owned() })
}

fn left_at(rig: &Rig) -> Option<Timestamp> {
    super::rig::header(&rig.text(FAR, &rig.only(FAR, New)), "relay.left").map(|time| time.parse().unwrap())
}

fn receive(rig: &Rig) -> Result<()> {
    let text = sealed(1, "QA", "a", "").1.replace("coder", FAR).into_bytes();
    relay(rig, "QA", RelayCall::Receive { has_commit: false, text })
}

pub const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "leave for another machine",
        given: |rig| send(rig, FAR, "a"),
        act: depart,
        then: &["builder inbox/new a, left", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "hear that it is done",
        given: left,
        act: |rig| hear(rig, 1, RemoteState::Done),
        then: &["builder inbox/completed a, left", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "hear that it has failed",
        given: left,
        act: |rig| hear(rig, 1, failed()),
        then: &["builder failed a, left", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "hear that it has been retried",
        given: |rig| {
            left(rig);
            hear(rig, 1, failed()).unwrap();
        },
        act: |rig| hear(rig, 2, RemoteState::Waiting),
        then: &["builder inbox/new a, left", "coder sent a"],
        ..PLAIN
    },
    Scenario {
        name: "hear that it was refused",
        given: left,
        act: |rig| refuse(rig, left_at(rig)),
        then: &["builder failed a", "coder sent a"],
        part_way: &[&["builder failed a, left", "coder sent a"]],
        // Hearing of a failure needs the one that follows the move.
        spare_syncs: &["/builder/failed"],
        ..PLAIN
    },
    Scenario { name: "receive from another machine", act: receive, then: &["QA inbox/new a"], ..PLAIN },
    Scenario {
        name: "receive again what a killed daemon had stored",
        unsynced: |rig| {
            let (name, text) = sealed(1, "QA", "a", "recipient: QA\n");
            let path = New.join(name.replace("coder", FAR));
            rig.put("QA", &path, &text.replace("coder", FAR));
            rig.mailbox("QA").store.sync(&path).unwrap();
        },
        act: receive,
        then: &["QA inbox/new a"],
        ..PLAIN
    },
];

#[test]
fn an_old_report_or_an_old_refusal_changes_nothing() {
    let rig = Rig::started(Machine::default());
    left(&rig);
    let first_try = left_at(&rig);
    refuse(&rig, first_try).unwrap();
    rig.control(FAR, Control::Retry { ids: vec![rig.id_of("a")], by_agent: false }).unwrap();
    depart(&rig).unwrap();
    refuse(&rig, first_try).unwrap();
    hear(&rig, 1, RemoteState::Gone).unwrap();
    assert_eq!(snapshot(&rig.machine), ["builder inbox/new a, left", "coder sent a"]);

    hear(&rig, 3, RemoteState::Done).unwrap();
    hear(&rig, 2, RemoteState::Working).unwrap();
    hear(&rig, 4, RemoteState::Gone).unwrap();
    assert_eq!(snapshot(&rig.machine), ["builder inbox/completed a, left", "coder sent a"]);
}

#[test]
fn mail_that_comes_again_is_dropped_in_whatever_state_the_first_is() {
    let rig = Rig::started(Machine::default());
    receive(&rig).unwrap();
    rig.claim("QA", None).unwrap();
    receive(&rig).unwrap();
    rig.complete("QA", None).unwrap();
    receive(&rig).unwrap();
    assert_eq!(snapshot(&rig.machine), ["QA inbox/completed a"]);
}
