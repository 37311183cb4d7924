use super::targets::{to_cancel, to_move, to_retry};
use crate::inspect::Hop;
use crate::queue::CopyState;
use crate::queue::CopyState::{AwaitingApproval, Done, Failed, Moved, NotHeld, Waiting, Working};

fn hop(id: &str, to: &str, state: CopyState) -> Hop {
    Hop { id: id.to_owned(), to: to.to_owned(), state, ..Hop::default() }
}

/// Returns the chosen copies as `id@role`, or the error.
fn shown(chosen: anyhow::Result<Vec<&Hop>>) -> String {
    match chosen {
        Ok(hops) => hops.iter().map(|hop| format!("{}@{}", hop.id, hop.to)).collect::<Vec<_>>().join(" "),
        Err(error) => error.to_string(),
    }
}

#[test]
fn cancel_takes_open_copies_and_failures_that_are_not_dismissed() {
    let mut dismissed = hop("e", "QA", Failed);
    dismissed.is_cancelled = true;
    let hops =
        [hop("a", "QA", Done), hop("b", "QA", Waiting), hop("c", "QA", Working), hop("d", "QA", Failed), dismissed];
    assert_eq!(shown(to_cancel(&hops, Some("cave"))), "b@QA c@QA d@QA");
}

#[test]
fn finding_nothing_to_cancel_is_an_error_only_for_named_mail() {
    let mut hops = [hop("a", "QA", Done), hop("a", "coder", NotHeld)];
    assert_eq!(shown(to_cancel(&hops, None)), "");
    assert!(shown(to_cancel(&hops, Some("cave"))).ends_with("is not held at coder, done at QA"));
    hops[1].reason = Some("its disk is full".to_owned());
    assert!(shown(to_cancel(&hops, Some("cave"))).starts_with("it was not delivered"));
}

#[test]
fn retry_prefers_a_failure_then_work_in_process_then_the_last_handoff() {
    let hops = [hop("a", "QA", Failed), hop("b", "QA", Working), hop("c", "QA", Done), hop("d", "QA", Done)];
    assert_eq!(shown(to_retry(&hops, "cave")), "a@QA");
    assert_eq!(shown(to_retry(&hops[1..], "cave")), "b@QA");
    assert_eq!(shown(to_retry(&hops[2..], "cave")), "d@QA");
}

#[test]
fn retry_leaves_waiting_and_moved_copies_alone() {
    let hops = [hop("a", "QA", Moved), hop("a", "coder", Waiting), hop("a", "writer", NotHeld)];
    assert_eq!(shown(to_retry(&hops, "cave")), "a@writer");
    assert!(shown(to_retry(&hops[..2], "cave")).starts_with("there is nothing to retry"));
}

#[test]
fn a_move_to_another_role_needs_exactly_one_waiting_copy() {
    let hops = [hop("a", "QA", Waiting), hop("a", "coder", Waiting), hop("a", "writer", Working)];
    assert_eq!(shown(to_move(&hops, "a", false)), "a@QA a@coder");
    assert!(shown(to_move(&hops, "a", true)).starts_with("it waits for QA, coder;"));
    assert_eq!(shown(to_move(&hops[1..], "a", true)), "a@coder");
    assert!(shown(to_move(&hops[2..], "a", true)).starts_with("only waiting mail can be moved"));
}

#[test]
fn states_keep_their_words_in_json() {
    let json = serde_json::to_string(&[Waiting, Working, Done, Failed, NotHeld, Moved, AwaitingApproval]).unwrap();
    assert_eq!(json, r#"["new","in_process","completed","given_up","undelivered","moved","awaiting_approval"]"#);
}
