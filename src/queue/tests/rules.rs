//! The queue's rules for ids, sequence numbers and refusals.

use std::path::Path;

use rustix::io::Errno;

use super::rig::{Rig, draft, sealed, snapshot, worktree, written};
use crate::handoff::Progress;
use crate::queue::send::unsent;
use crate::queue::{CurrentWork, Error, LockWait, RefusalCause, Result, Submission, Sweep, recovery};
use crate::service::Call;
use crate::store::Folder;
use crate::store::memory::{Faults, Machine};

fn started() -> Rig {
    Rig::started(Machine::default())
}

fn refusal<T: std::fmt::Debug>(result: Result<T>) -> RefusalCause {
    match result {
        Err(Error::Refused(refusal)) => refusal.cause,
        other => panic!("it was not refused: {other:?}"),
    }
}

#[test]
fn names_keep_their_order_when_the_clock_has_stepped_back() {
    let rig = started();
    let future = "sent/50_20990101T000000Z_000041_from_coder_to_QA.handoff";
    rig.put("coder", future, "");
    for rig in [Rig::started(rig.machine.after_kill()), Rig::on(rig.machine.after_kill())] {
        assert_eq!(rig.send("coder", &draft("QA", 50, "a")).unwrap().path, Path::new(&future.replace("41", "42")));
    }
}

#[test]
fn a_lost_sequence_is_raised_to_the_highest_number_that_any_inbox_holds() {
    let rig = started();
    let (name, text) = sealed(41, "QA", "a", "recipient: QA\n");
    rig.put("QA", Folder::Completed.join(name), &text);
    rig.put("coder", "sequence", "garbage, and longer than a number");
    assert_eq!(Rig::started(rig.machine.after_kill()).text("coder", Path::new("sequence")), "000041\n");
}

#[test]
fn the_same_id_with_another_body_is_refused_whoever_has_the_first() {
    let rig = started();
    rig.send("coder", &sealed(1, "QA", "a", "").1).unwrap();
    assert_eq!(refusal(rig.send("coder", &sealed(1, "cleaner", "b", "").1)), RefusalCause::Invalid);
    rig.machine.disk(worktree("coder")).remove_file(&rig.only("coder", Folder::Sent)).unwrap();
    assert_eq!(refusal(rig.send("coder", &sealed(1, "QA", "c", "").1)), RefusalCause::Invalid);
    assert_eq!(snapshot(&rig.machine), ["QA inbox/new a", "coder failed b", "coder failed c"]);
}

#[test]
fn an_id_of_any_shape_is_delivered_once_and_stays_out_of_names() {
    let text = sealed(1, "QA", "a", "").1.replace("20260615T140531Z_000001_from_coder", "../../x y");
    let first = started();
    let name = first.send("coder", &text).unwrap().path;
    assert!(name.to_str().unwrap().starts_with("sent/50_20260615T140531Z_000000-"), "{name:?}");
    first.claim("QA", None).unwrap();
    let second = Rig::started(first.machine.after_kill());
    second.send("coder", &text).unwrap();
    assert_eq!(refusal(second.send("coder", &text.replace("priority: 50", "priority: 10"))), RefusalCause::Invalid);
    assert_eq!(
        snapshot(&second.machine).iter().filter(|line| line.starts_with("QA")).collect::<Vec<_>>(),
        ["QA inbox/in_process a"]
    );
}

#[test]
fn a_send_that_reaches_nobody_is_an_error_and_can_be_retried() {
    let rig = started();
    rig.machine.set_missing(worktree("QA"), true);
    assert_eq!(refusal(rig.send("coder", &draft("QA", 50, "a"))), RefusalCause::Unreachable);
    let failed = rig.only("coder", Folder::Failed);
    assert_eq!(refusal(rig.send_file("coder", &failed)), RefusalCause::Unreachable);
    rig.machine.set_missing(worktree("QA"), false);
    rig.send_file("coder", &failed).unwrap();
    assert_eq!(snapshot(&rig.machine), ["QA inbox/new a", "coder sent a"]);
    assert!(rig.machine.files(worktree("coder")).iter().all(|(path, _)| !path.starts_with("failed")));
}

#[test]
fn a_writer_that_is_told_of_a_disk_error_has_sent_nothing_even_if_the_power_then_goes() {
    let mut refusals = 0;
    for call in 0..100 {
        let rig = started();
        rig.machine.inject(Faults { fail_at: Some((call, Errno::NOSPC)), ..Faults::default() });
        if rig.send("coder", &draft("QA,cleaner", 50, "a")).is_err_and(|error| matches!(error, Error::Disk(_))) {
            refusals += 1;
            rig.machine.inject(Faults::default());
            assert!(unsent::list(&rig.swarm, rig.mailbox("coder")).unwrap()[0].reason.contains("No space left"));
            for change in 0..=rig.machine.unsynced_changes() {
                let restarted = Rig::started(rig.machine.after_power_cut(|other| other == change, |len| len));
                assert_eq!(snapshot(&restarted.machine), ["coder failed a"], "call {call}");
            }
        }
    }
    assert!(refusals > 10);
}

#[test]
fn a_store_that_cannot_be_read_is_an_error_and_never_no_task() {
    for call in 0..40 {
        let rig = started();
        rig.send("coder", &draft("QA", 50, "a")).unwrap();
        let command = Rig::on(rig.machine.after_kill());
        command.machine.inject(Faults { fail_at: Some((call, Errno::IO)), ..Faults::default() });
        assert!(!matches!(command.claim("QA", None), Ok(CurrentWork::None)), "call {call}");
    }
}

#[test]
fn no_operation_costs_more_calls_as_history_grows() {
    let calls_with = |history: u32| {
        let rig = started();
        for number in 0..history {
            let (name, text) = sealed(number, "QA", "old", "recipient: QA\n");
            rig.put("QA", [Folder::New, Folder::Completed][number as usize % 2].join(name), &text);
        }
        let rig = Rig::started(rig.machine.after_kill());
        rig.machine.inject(Faults::default());
        rig.send("coder", &draft("QA", 10, "a")).unwrap();
        rig.send("coder", &sealed(9999, "QA", "b", "").1).unwrap();
        rig.claim("QA", None).unwrap();
        rig.move_only("QA", Folder::InProcess, Folder::Completed).unwrap();
        let counts = rig.machine.counts();
        (counts.calls, counts.listed)
    };
    assert_eq!(calls_with(2), calls_with(500));
}

#[test]
fn a_task_costs_the_same_calls_however_many_workers_are_busy() {
    let calls_with = |busy: u32| {
        let rig = started();
        for worker in 0..busy {
            rig.send("coder", &draft("QA", 50, "old")).unwrap();
            rig.claim("QA", Some(&format!("w{worker}"))).unwrap();
        }
        rig.machine.inject(Faults::default());
        rig.send("coder", &draft("QA", 10, "a")).unwrap();
        rig.claim("QA", None).unwrap();
        rig.complete("QA", None).unwrap();
        let counts = rig.machine.counts();
        (counts.calls, counts.listed)
    };
    assert_eq!(calls_with(2), calls_with(100));
}

#[test]
fn a_command_sends_without_listing_its_history() {
    let listed_with = |history: u32| {
        let rig = Rig::on(Machine::default());
        (0..history).for_each(|_| drop(rig.send("coder", &draft("QA", 50, "old")).unwrap()));
        let next = Rig::on(rig.machine.after_kill());
        next.send("coder", &draft("QA", 50, "a")).unwrap();
        next.machine.counts().listed
    };
    assert_eq!(listed_with(2), listed_with(100));
}

#[test]
fn a_locked_mailbox_delays_only_the_sends_that_need_it() {
    let rig = started();
    rig.machine.set_locked_by_another(worktree("cleaner"), true);
    rig.send("coder", &draft("QA", 50, "a")).unwrap();
    let both = draft("QA,cleaner", 50, "b");
    let first_try = rig.submit("coder", Submission { lock_wait: LockWait::Brief, ..written(&both) });
    assert!(matches!(first_try, Err(Error::Locked(_))), "{first_try:?}");
    assert_eq!(snapshot(&rig.machine), ["QA inbox/new a", "coder sent a"]);
    let lacking = rig.send("coder", &both).unwrap().partial_failure.unwrap();
    assert!(lacking.summary().contains("cleaner lacks it"), "{lacking:?}");
}

#[test]
fn a_send_that_fails_on_a_full_disk_is_reported_after_later_sends_and_a_restart() {
    let rig = started();
    rig.machine.inject(Faults { is_full: true, ..Faults::default() });
    assert!(matches!(rig.send("coder", &draft("QA", 50, "a")), Err(Error::Disk(_))));
    rig.machine.inject(Faults::default());
    rig.send("coder", &draft("QA", 50, "b")).unwrap();
    let restarted = Rig::started(rig.machine.after_power_cut(|_| false, |_| 0));
    let unsent = unsent::list(&restarted.swarm, restarted.mailbox("coder")).unwrap();
    assert_eq!(Vec::from_iter(unsent.iter().map(|entry| entry.path.as_path())), [Path::new("failed/draft")]);
}

#[test]
fn a_committed_send_is_carried_through_though_the_rules_would_now_refuse_it() {
    let rig = started();
    let (name, text) = sealed(1, "QA,cleaner", "a", "");
    let text = text.replace("type: note", "type: retired");
    rig.put("coder", Folder::Outbox.join(&name), &text);
    rig.put("QA", Folder::New.join(&name), &text.replace("priority", "recipient: QA\npriority"));
    let command = Rig::on(rig.machine.after_kill());
    recovery::sweep(&command.swarm, command.mailbox("coder"), Sweep::Finished).unwrap();
    assert_eq!(snapshot(&command.machine), ["QA inbox/new a", "cleaner inbox/new a", "coder sent a"]);
}

#[test]
fn a_disk_that_fails_for_good_never_gets_a_wrong_answer_to_the_writer() {
    let text = draft("QA", 50, "a");
    let is_held = |machine: Machine| snapshot(&Rig::started(machine).machine).contains(&"QA inbox/new a".to_owned());
    let mut doubts = 0;
    // One send is accepted by a pledge, and the other by a rename.
    for leave_to_daemon in [false, true] {
        for change in 0.. {
            let rig = started();
            // From that change on, every call fails, as after an error that aborts a journal.
            rig.machine.inject(Faults { die_at: Some(change), ..Faults::default() });
            let answer = rig.submit("coder", Submission { leave_to_daemon, ..written(&text) });
            match answer {
                Ok(_) => assert!(is_held(rig.machine.after_power_cut(|_| false, |_| 0)), "change {change}"),
                Err(Error::InDoubt(_)) => doubts += 1,
                Err(_) => assert!(!is_held(rig.machine.after_power_cut(|_| true, |len| len)), "change {change}"),
            }
            if !rig.machine.is_dead() {
                break;
            }
        }
    }
    assert!(doubts > 0);
}

#[test]
fn an_attempt_is_not_recorded_on_the_copy_of_another_role_in_the_same_worktree() {
    let rig = started();
    rig.send("coder", &draft("lead,aide", 50, "a")).unwrap();
    for role in ["lead", "aide"] {
        rig.claim(role, None).unwrap();
        rig.complete(role, None).unwrap();
    }
    let progress = Progress { commit: Some("a".repeat(40)), ..Progress::default() };
    rig.call(("lead", None), Call::RecordAttempt { ids: vec![rig.id_of("a")], progress }).unwrap();
    assert_eq!(snapshot(&rig.machine), ["aide inbox/completed a", "coder sent a", "lead inbox/completed a, stamped"]);
}
