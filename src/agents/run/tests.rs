use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, SystemTime};

use super::decision::{self, CommandEnd, Ended, Limit, NextStep};
use super::settle::short_tail;
use crate::programs::{LimitKind, Program};
use crate::queue::{Unsent, UnsentState};

fn exited(code: i32) -> CommandEnd {
    CommandEnd::Exited(ExitStatus::from_raw(code << 8))
}

fn decide(end: CommandEnd, unsent: Option<&Unsent>, must_finish: bool, attempts: u32, limit: u32) -> NextStep {
    let ended = Ended { unsent: unsent.cloned(), ..Ended::new(end) };
    decision::decide(&ended, must_finish, attempts, limit)
}

fn put_back(cause: &str, seconds: u64) -> NextStep {
    NextStep::PutBack { cause: cause.to_owned(), delay: Duration::from_secs(seconds) }
}

#[test]
fn success_completes_the_task_unless_the_command_must_finish_it() {
    assert_eq!(decide(exited(0), None, false, 0, 3), NextStep::Complete);
    assert_eq!(decide(exited(0), None, true, 0, 3), put_back("it exited without ending its task", 1));
}

#[test]
fn an_unsent_draft_is_the_cause_only_after_success() {
    let draft = Unsent {
        path: "outbox/a".into(),
        reason: "no recipient".to_owned(),
        since: SystemTime::UNIX_EPOCH,
        state: UnsentState::NeedsWriter,
    };
    assert_eq!(decide(exited(0), Some(&draft), true, 0, 3), put_back("it left outbox/a unsent (no recipient)", 1));
    assert_eq!(decide(exited(7), Some(&draft), true, 0, 3), put_back("exit code 7", 1));
}

#[test]
fn a_kill_and_a_timeout_count_as_attempts() {
    assert_eq!(decide(CommandEnd::Exited(ExitStatus::from_raw(9)), None, false, 0, 3), put_back("signal 9", 1));
    let timed_out = CommandEnd::TimedOut(Duration::from_secs(5));
    assert_eq!(decide(timed_out, None, false, 0, 3), put_back("it timed out at 5s", 1));
}

#[test]
fn a_cancellation_and_an_interruption_count_no_attempt() {
    assert_eq!(decide(CommandEnd::Cancelled, None, true, 2, 3), NextStep::Release("it was cancelled"));
    assert_eq!(decide(CommandEnd::Interrupted, None, true, 2, 3), NextStep::Release("it was interrupted"));
}

#[test]
fn the_delay_doubles_up_to_five_minutes_and_none_follows_the_last_attempt() {
    for (earlier_attempts, seconds) in [(0, 1), (1, 2), (8, 256), (9, 300), (98, 300), (99, 0), (u32::MAX, 0)] {
        assert_eq!(decide(exited(1), None, false, earlier_attempts, 100), put_back("exit code 1", seconds));
    }
}

#[test]
fn the_last_three_lines_of_output_are_kept_without_colours() {
    assert_eq!(short_tail(b"one\ntwo\r\n\n \x1b[31mthree\x1b[0m\nfour\n"), "two / three / four");
    assert_eq!(short_tail(b"\n"), "");
}

#[test]
fn a_failed_set_up_and_a_killed_run_count_as_attempts() {
    let set_up = CommandEnd::SetupFailed(ExitStatus::from_raw(2 << 8));
    assert_eq!(decide(set_up, None, false, 0, 3), put_back("run.setup failed with exit code 2", 1));
    assert_eq!(decide(CommandEnd::RunKilled, None, false, 0, 3), put_back("`run` was killed", 0));
}

#[test]
fn a_failure_on_a_full_disk_counts_no_attempt_but_a_success_stands() {
    let hindered = |end| Ended { is_hindered: true, ..Ended::new(end) };
    assert!(matches!(decision::decide(&hindered(exited(1)), false, 2, 3), NextStep::Release(_)));
    assert_eq!(decision::decide(&hindered(exited(0)), false, 2, 3), NextStep::Complete);
}

#[test]
fn a_limit_is_met_by_exit_code_or_by_report_and_counts_no_attempt() {
    let gemini = Program::named("gemini").ok();
    let outage = || Some(Limit { kind: Some(LimitKind::Outage), message: String::new(), resets_at: None });
    let kind = |end, program, reported| decision::limit_met(&end, program, reported, "").map(|limit| limit.kind);
    assert_eq!(kind(exited(75), None, None), Some(None));
    assert_eq!(kind(CommandEnd::SetupFailed(ExitStatus::from_raw(75 << 8)), gemini, None), Some(None));
    assert_eq!(kind(exited(173), gemini, outage()), Some(Some(LimitKind::Usage)));
    assert_eq!(kind(CommandEnd::TimedOut(Duration::ZERO), gemini, outage()), Some(Some(LimitKind::Outage)));
    assert_eq!([kind(exited(173), None, None), kind(CommandEnd::Cancelled, gemini, outage())], [None, None]);
    let ended = Ended { has_met_limit: true, ..Ended::new(exited(0)) };
    assert!(matches!(decision::decide(&ended, false, 2, 3), NextStep::Release(_)));
}
