use std::ffi::OsStr;

use jiff::Timestamp;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::any_input::{COMMIT, as_coder, names, with_rules};
use super::{StandardName, Ticket, *};

const NOTE: &str = "type: note\nto: QA\npriority: 50\nmessage: hello\n";
const FINISHED: &str = "id: 20260615T140531Z_000042_from_coder\nfrom: coder\nto: QA\npriority: 50\ntype: note\ncreated_at: 2026-06-15T14:05:31Z\n\nhi\n";

fn verdict(text: impl AsRef<[u8]>) -> Verdict {
    as_coder(|rules| judge(text.as_ref(), MAX_DRAFT_BYTES, rules))
}

fn time() -> Timestamp {
    "2026-06-15T14:05:31.402113Z".parse().unwrap()
}

fn seal(verdict: Verdict) -> Sealed {
    match verdict {
        Verdict::Draft(draft) => draft.seal(Ticket { time: time(), sequence: 42 }, time()),
        Verdict::Finished(sealed) => sealed,
        other => panic!("{other:?}"),
    }
}

fn problems(text: impl AsRef<[u8]>) -> String {
    match verdict(text) {
        Verdict::Invalid(report) => report.summary(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_draft_is_stored_in_swarmforges_format() {
    let sealed = seal(verdict(
        "type: git_handoff\nto: cleaner,QA\npriority: 5\ntask: cave-setup\ncommit: HEAD\n\n  body\r\nend",
    ));
    assert_eq!(sealed.file_name(None), "05_20260615T140531Z_000042_from_coder_to_cleaner_QA.handoff");
    assert_eq!(
        String::from_utf8(sealed.handoff.copy_for(&sealed.to[0], time()).render()).unwrap(),
        "id: 20260615T140531Z_000042_from_coder\nfrom: coder\nto: cleaner,QA\nrecipient: cleaner\npriority: 05\n\
         type: git_handoff\nrole: coder\ntask: cave-setup\ncommit: a1b2c3d9e8\n\
         created_at: 2026-06-15T14:05:31.402113Z\nenqueued_at: 2026-06-15T14:05:31.402113Z\n\n\
         Re-read your role and constitution.\n\nmerge_and_process.sh coder a1b2c3d9e8\n\n  body\r\nend\n"
    );
}

#[test]
fn each_mistake_is_named_with_its_line_its_value_and_what_is_right() {
    let long = format!("message: {}", "é".repeat(81));
    for (wrong, right, expected) in [
        ("type: ping", "type: note", "line 1: type \"ping\" is unknown; the types are: note, git_handoff, review"),
        ("type: verdict", "type: note", "line 1: coder may not send type `verdict`; it is for: QA"),
        (
            "to: QA cleaner",
            "to: QA",
            "line 2: to: no role is named \"QA cleaner\"; use one or more of these, with commas between: coder, QA, cleaner",
        ),
        ("to:\u{a0}QA", "to: QA", "\\u{a0}QA"),
        ("to: ,", "to: QA", "line 2: to \",\" names nobody"),
        ("priority: 100", "priority: 50", "line 3: priority \"100\" must be a whole number from 0 to 99"),
        ("priority: +5", "priority: 50", "line 3: priority \"+5\""),
        ("priority: -0", "priority: 50", "line 3: priority \"-0\""),
        ("message:", "message: hello", "line 4: message is empty"),
        (&long, "message: hello", "has 81 characters and 80 is the most"),
        ("message: a\u{1b}[0m", "message: hello", "line 4: \"message: a\\u{1b}[0m\" has the control character"),
        ("message: a\rfrom: QA", "message: hello", "control character '\\r'"),
        ("message: hello\nto: QA", "message: hello", "line 5: the header \"to\" repeats line 2"),
        ("message: hello\nfrom: QA", "message: hello", "line 5: from \"QA\" is not a role of this worktree"),
        ("message: hello\nsent_at: now", "message: hello", "line 5: the header \"sent_at\" is written by handoff-fs"),
        (
            "message: hello\ncommit: HEAD",
            "message: hello",
            "line 5: the header `commit` belongs to type git_handoff (task, commit), not note",
        ),
        (
            "message: hello\nsubject: x",
            "message: hello",
            "line 5: the header \"subject\" is unknown; use type, to, priority, from, message",
        ),
        ("message: hello\nPlease merge.", "message: hello", "line 5: \"Please merge.\" is not `name: value`"),
        (
            "\nPlease merge.",
            "message: hello",
            "line 5: the body starts at \"Please merge.\" before all the headers are given; the `message` header is missing",
        ),
    ] {
        let found = problems(NOTE.replace(right, wrong));
        assert!(found.contains(expected), "{wrong:?}: {found}");
    }
}

/// Returns the headers that a draft's writer chose, and its own part of the body, with a default priority of 50.
fn understood(text: &str) -> (String, String) {
    let default_priority = Some(Priority::default());
    let judged = as_coder(|rules| judge(text.as_bytes(), MAX_DRAFT_BYTES, &Rules { default_priority, ..*rules }));
    let handoff = seal(judged).handoff;
    let names = [header::PRIORITY, header::MESSAGE, header::TASK, header::URGENT, header::AFTER];
    let values: Vec<&str> = names.iter().filter_map(|name| handoff.get(name)).collect();
    (values.join(" "), handoff.body().splitn(3, "\n\n").nth(2).unwrap_or_default().to_owned())
}

#[test]
fn a_draft_gives_what_its_writer_plainly_meant() {
    for (text, headers, body) in [
        ("HEAD# Details\n\nPits.\n", "50 hi", "# Details\n\nPits.\n"),
        ("HEAD# why\nurgent: yes\n", "50 hi yes", ""),
        ("HEAD\n#42 comes first\n", "50 hi", "#42 comes first\n"),
        ("type: note\n\nto: QA\n\nmessage: hi\n\npriority: 5\n\nurgent: yes\n\nPits.", "05 hi yes", "Pits.\n"),
        ("HEAD\nPriority: 5\n", "05 hi", ""),
        ("HEAD\ntask: cave\nafter: map", "50 hi cave id-of-map", ""),
        ("Type: note\nTo: QA\nMessage: hi\n\nUrgent: yes\n", "50 hi yes", ""),
        ("HEAD\nTask: dig\n", "50 hi", "Task: dig\n"),
        ("HEAD\nPriority: high, I think\n", "50 hi", "Priority: high, I think\n"),
        ("HEAD\ntask: dig\nwith care\n", "50 hi", "task: dig\nwith care\n"),
        ("HEAD\nto: cleaner\nfrom: QA\n", "50 hi", "to: cleaner\nfrom: QA\n"),
        ("HEADbody:\npriority: 5\n\nHEAD", "50 hi", "priority: 5\n\nHEAD"),
        ("HEAD\n---\nPits.\n", "50 hi", "---\nPits.\n"),
        ("type: 'note'\nto: \"QA\"\nmessage: 'it''s'\ntask: `cave`\npriority: “5”\n", "05 it's cave", ""),
        ("type: note\nto: QA\nmessage: \"a\" or \"b\"\ntask: \"a \\\"b\\\"\"\n", "50 \"a\" or \"b\" a \"b\"", ""),
        ("```text\nHEAD```\n", "50 hi", ""),
        ("\n~~~\r\nHEAD\r\n~~~\r\n", "50 hi", ""),
        ("```\nHEAD```\nPits.\n", "50 hi", "Pits.\n"),
        ("```\nHEAD\nRun:\n```sh\nls\n```\n```\nThanks.\n", "50 hi", "Run:\n```sh\nls\n```\nThanks.\n"),
        ("```\nHEAD\n```sh\nls\n```\n", "50 hi", "```sh\nls\n```\n"),
        ("````\nHEAD\n```\nls\n````", "50 hi", "```\nls\n"),
        ("---\nHEAD---\nPits.\n---\n", "50 hi", "Pits.\n---\n"),
        ("---\nHEAD\nurgent: yes\n---\n\ntask: dig\n", "50 hi yes", "\ntask: dig\n"),
        ("```markdown\n---\nHEAD---\nPits.\n```\n", "50 hi", "Pits.\n"),
        ("HEAD# Details\nPits.\n", "50 hi", "# Details\nPits.\n"),
        ("---\nHEAD# First\n---\nPits.\n", "50 hi", "# First\nPits.\n"),
        ("HEAD# First\n\ntask: dig\n", "50 hi dig", "# First\n"),
        ("HEAD# First\n\npriority: '5'\n\nPits.\n", "05 hi", "# First\n\nPits.\n"),
        ("HEAD\nTo: a friend\nMessage: hello\n", "50 hi", "To: a friend\nMessage: hello\n"),
        ("HEAD\n```\nHEAD```\n", "50 hi", "```\nHEAD```\n"),
        ("HEAD\n  type: note\n  to: QA\n", "50 hi", "  type: note\n  to: QA\n"),
        ("HEAD\nid: 1\nHEAD", "50 hi", "id: 1\nHEAD"),
    ] {
        let filled = |text: &str| text.replace("HEAD", "type: note\nto: QA\nmessage: hi\n");
        assert_eq!(understood(&filled(text)), (headers.to_owned(), filled(body)), "{text:?}");
    }
}

#[test]
fn a_draft_that_could_mean_two_things_is_refused_with_the_cause() {
    for (text, expected) in [
        ("NOTE#42 comes first\n\nPits.\n", "line 5: \"#42 comes first\" is not `name: value`"),
        ("#42: first\nNOTE", "line 1: \"#42: first\" is not"),
        ("NOTE\nNOTE", "line 6: a second draft begins here"),
        ("NOTE\nPits.\nNOTE", "line 7: a second draft begins here"),
        ("NOTE---\ntype: note\n\nre: current\n", "line 6: a second draft"),
        ("```\nNOTE```\nAnd:\n```\nNOTE```\n", "line 9: a second draft"),
        ("---\nNOTE---\nPits.\n---\nNOTE---\n", "line 9: a second draft"),
        ("NOTEtask: |\n  cave\n", "line 5: task: \"|\" begins a YAML block"),
        ("type: note\nto: QA\npriority: 5\nmessage: >-\n\n  hi\n", "line 4: message: \">-\" begins a YAML block"),
        ("NOTE\nDraft 2:\n\nNOTE", "line 8: a second draft"),
        ("NOTE\nto: cleaner\nmessage: two\n", "line 6: a second draft"),
        (" type: note\n to: QA\n priority: 5\n message: a\n\n type: note\n to: QA\n", "line 6: a second draft"),
        ("NOTE\nurgent: true\nDig.\n", "line 7: \"Dig.\" is not `name: value`"),
        ("NOTEtask: 'dig' # the task\n", "has a comment after its quotes"),
        ("NOTE\nurgent: very\n", "line 6: urgent \"very\" must be"),
    ] {
        let found = problems(text.replace("NOTE", NOTE));
        assert!(found.contains(expected), "{text:?}: {found}");
    }
}

#[test]
fn a_line_that_could_pass_for_ours_is_shown_with_a_space() {
    let text = "TASK: a\nTASKS: b\nx\rOUTCOME: c\r\nNO_TASK\r\nTODO: d\n TASK: e\nBATCH_ITEM 2\nPAYLOAD:";
    let shown = " TASK: a\nTASKS: b\nx\r OUTCOME: c\r\n NO_TASK\r\nTODO: d\n TASK: e\n BATCH_ITEM 2\n PAYLOAD:";
    assert_eq!(keywords::disarmed(text), shown);
    assert_eq!(keywords::indented("a\r\nTASK: b\rTASK: c"), "a\n  TASK: b\r  TASK: c");
}

#[test]
fn a_commit_is_head_or_hex_digits_and_nothing_else_reaches_git() {
    let draft = |commit: &str| format!("type: git_handoff\nto: QA\npriority: 1\ntask: t\ncommit: {commit}\n");
    assert_eq!(seal(verdict(draft("A1B2C3D"))).handoff.get(header::COMMIT), Some(COMMIT));
    for syntax in ["a1b2c3", "main", "HEAD~1", "--all", "a1b2c3d^{tree}"] {
        assert!(problems(draft(syntax)).contains("must be HEAD, or 7 or more hex digits"), "{syntax}");
    }
}

#[test]
fn other_encodings_are_named_once() {
    let utf16: Vec<u8> = format!("\u{feff}{NOTE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(problems(utf16).matches("line ").count(), 1);
    assert!(problems([NOTE.as_bytes(), b"\ncaf\xe9\n"].concat()).starts_with("line 6: \"caf\u{fffd}\" is not UTF-8"));
}

#[test]
fn the_stored_wording_of_a_last_attempt_is_recognised() {
    let text = Report::out_of_attempts("it timed out", 2).render(OsStr::new("x"));
    assert!(text.contains("\n- it timed out, after 2 attempts (max_attempts)\n"), "{text}");
    assert!(Report::parse(&text).unwrap().is_out_of_attempts());
    assert!(!Report::parse(&format!("{text}a reason of the reader's\n")).unwrap().is_out_of_attempts());
}

#[test]
fn a_report_lists_every_problem_and_ends_with_a_draft_that_is_valid() {
    let Verdict::Invalid(report) = verdict("type: git_handoff\nto: nobody\npriority: high\n") else { panic!() };
    let text = report.render(OsStr::new("d\n"));
    assert!(text.starts_with("HANDOFF INVALID: d\\n\n\nErrors:\n- line 2: "), "{text}");
    assert_eq!((report.problems.len(), Report::parse(&text).unwrap().problems), (4, report.problems));
    assert_eq!(seal(verdict(text.rsplit("\n\n").next().unwrap())).handoff.kind(), "git_handoff");
}

#[test]
fn empty_unfinished_and_oversized_texts_are_told_apart() {
    assert!(matches!(verdict("\u{feff} \r\n"), Verdict::Empty(_)));
    assert!(matches!(verdict("type: note\nto: QA\n\n"), Verdict::Unfinished(report) if report.problems.len() == 2));
    let padded = |len: usize| format!("{NOTE}\n{}", "x".repeat(len - NOTE.len() - 1));
    assert!(matches!(verdict(padded(MAX_DRAFT_BYTES)), Verdict::Draft(_)));
    assert!(matches!(verdict(padded(MAX_DRAFT_BYTES + 1)), Verdict::TooLarge(_)));
}

#[test]
fn roles_match_exactly_first_and_all_is_everyone_else_unless_it_is_a_role() {
    let to = |roles: &[&str], to: &str| match with_rules(roles, &["coder"], |rules| {
        judge(NOTE.replace("QA", to).as_bytes(), 999, rules)
    }) {
        Verdict::Draft(draft) => RoleName::join(draft.recipients(), ","),
        _ => "refused".to_owned(),
    };
    assert_eq!(to(&["coder", "QA", "qa"], "qa,QA"), "qa,QA");
    assert_eq!(to(&["coder", "QA", "qa"], "Qa"), "refused");
    assert_eq!(to(&["a", "coder", "b"], "b, ALL"), "b,a");
    assert_eq!(to(&["a", "coder", "all"], "all"), "all");
    assert_eq!(to(&["coder"], "all"), "refused");
}

#[test]
fn a_shared_worktree_needs_from() {
    let judged = |text: &str| {
        with_rules(&["coder", "lead", "QA"], &["coder", "lead"], |rules| judge(text.as_bytes(), 999, rules))
    };
    assert!(matches!(judged(NOTE), Verdict::Unfinished(report) if report.summary().contains("which of coder, lead")));
    assert_eq!(seal(judged(&format!("{NOTE}\nfrom: LEAD\n"))).from.as_str(), "lead");
}

#[test]
fn a_configured_body_is_filled_in_one_pass() {
    let sealed = seal(verdict("type: Review\nto: QA\npriority: 1\nPR: {from} $(id)\n"));
    assert!(sealed.handoff.body().ends_with("\n\n{Review} {from} $(id) for coder.\n"));
}

#[test]
fn a_finished_handoff_keeps_its_headers_and_cannot_forge_a_sender() {
    let text = FINISHED.replace("type: note", "type: future\nnon-forwarding: true");
    assert_eq!(seal(verdict(&text)).handoff.render(), text.as_bytes());
    for (right, wrong, expected) in [
        ("from: coder", "from: QA", "not a role of this worktree"),
        ("to: QA", "to: QA\nFrom: QA", "repeated"),
        ("to: QA", "to: QA\nx: y\rfrom: QA", "carriage return"),
        ("to: QA", "to: ghost", "ghost"),
        ("type: note", "type: verdict", "may not send"),
        ("priority: 50\n", "", "`priority` header is missing"),
        ("2026-06-15T14:05:31Z", "yesterday", "created_at"),
    ] {
        assert!(problems(FINISHED.replace(right, wrong)).contains(expected), "{wrong}");
    }
}

#[test]
fn stamps_are_read_with_up_to_nine_fraction_digits() {
    for fraction in ["", ".4", ".402113", ".402113999"] {
        let handoff = Handoff::parse(FINISHED.replace("31Z\n\n", &format!("31{fraction}Z\n\n")).as_bytes()).unwrap();
        assert_eq!(handoff.time(header::CREATED_AT).map(Timestamp::as_second), Some(time().as_second()));
    }
}

#[test]
fn the_stand_in_for_a_foreign_id_never_changes_between_releases() {
    let sealed = seal(verdict(FINISHED.replace("20260615T140531Z_000042_from_coder", "a")));
    assert_eq!(sealed.file_name(None), "50_20260615T140531Z_000000-af63dc4c8601ec8c_from_coder_to_QA.handoff");
}

/// The lines of a note, saved in any of the ways that change nothing.
fn respelled_note() -> impl Strategy<Value = String> {
    let fields = vec![
        ("type", "(?i)note"),
        ("to", "(?i)qa([ \t]?,[ \t]?qa)?,?"),
        ("priority", "0{0,4}50"),
        ("message", "hello"),
    ];
    let line = |(name, value): (&str, &str)| {
        // (?-u) keeps to ASCII letters, which Unicode's case folding would not.
        let name = format!("(?i-u:{name})");
        let value = value.replace("(?i)", "(?i-u)");
        prop::string::string_regex(&format!(
            "(# [a-z:]{{0,5}}\n|[ \t]?\n){{0,2}}[ \t]{{0,2}}{name}[ \t]?:[ \t]{{0,2}}({value})[ \t]{{0,2}}"
        ))
        .unwrap()
    };
    let lines =
        Just(fields).prop_shuffle().prop_flat_map(move |fields| fields.into_iter().map(line).collect::<Vec<_>>());
    ("\u{feff}?", lines, "(\n[ \t]?){0,3}", "\r?\n")
        .prop_map(|(mark, lines, end, newline)| format!("{mark}{}{end}", lines.join("\n")).replace('\n', &newline))
}

/// Arbitrary bytes, mixed with pieces that get a parser further in.
fn noise() -> impl Strategy<Value = Vec<u8>> {
    let pieces = NOTE.split_inclusive('\n').chain(FINISHED.split_inclusive('\n')).chain([
        "\n",
        "\r\n",
        "#",
        ":",
        "\u{feff}",
        "commit: HEAD\n",
    ]);
    let piece = prop::sample::select(pieces.map(|piece| piece.as_bytes().to_vec()).collect::<Vec<_>>());
    prop::collection::vec(prop_oneof![6 => piece, 1 => prop::collection::vec(any::<u8>(), 0..12)], 0..10)
        .prop_map(|pieces| pieces.concat())
}

fn any_text() -> impl Strategy<Value = Vec<u8>> {
    let start = prop_oneof![Just(String::new()), respelled_note(), Just(FINISHED.to_owned())];
    (start, noise()).prop_map(|(start, noise)| [start.into_bytes(), noise].concat())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn how_a_draft_was_saved_changes_nothing(text in respelled_note()) {
        prop_assert_eq!(seal(verdict(text)).handoff, seal(verdict(NOTE)).handoff);
    }

    #[test]
    fn a_value_that_a_command_writes_is_read_back(value in "([a'\"`“”|>+\\\\ -]| # ){0,5}[a'\"`”|>]") {
        let text = NOTE.replace("message: hello\n", &header_line(header::MESSAGE, &value));
        let handoff = seal(verdict(text)).handoff;
        prop_assert_eq!(handoff.get(header::MESSAGE), Some(value.trim()));
    }

    #[test]
    fn a_body_is_kept_byte_for_byte(body in "(?s).{0,40}[a-z](?s).{0,40}") {
        let stored = Handoff::parse(&seal(verdict(format!("{NOTE}\n{body}"))).handoff.render()).unwrap();
        let end = if body.ends_with('\n') { "" } else { "\n" };
        prop_assert_eq!(stored.body(), format!("Re-read your role and constitution.\n\nhello\n\n{body}{end}"));
    }

    #[test]
    fn any_bytes_are_either_sealed_for_good_or_refused_with_a_harmless_reason(text in any_text()) {
        match verdict(&text) {
            Verdict::Empty(report) | Verdict::Unfinished(report) | Verdict::Invalid(report) | Verdict::TooLarge(report) => {
                prop_assert!(!report.problems.is_empty());
                prop_assert!(!report.render(OsStr::new("d")).contains(|c: char| c.is_control() && c != '\n'));
            }
            accepted => {
                // Recovery judges what was sealed again, and must make the same of it.
                let sealed = seal(accepted);
                prop_assert_eq!(seal(verdict(sealed.handoff.render())), sealed);
            }
        }
        if let Ok(stored) = Handoff::parse(&text) {
            prop_assert_eq!(Handoff::parse(&stored.render()).map(|again| again.body().to_owned()), Ok(stored.body().to_owned()));
        }
    }

    #[test]
    fn where_writes_are_split_changes_nothing(text in any_text(), cuts in prop::collection::vec(any::<prop::sample::Index>(), 0..8)) {
        let mut ends: Vec<usize> = cuts.iter().map(|cut| cut.index(text.len() + 1)).chain([text.len()]).collect();
        ends.sort_unstable();
        let mut check = EarlyCheck::default();
        let in_pieces = as_coder(|rules| ends.iter().any(|&end| check.is_already_invalid(&text[..end], rules)));
        prop_assert_eq!(in_pieces, as_coder(|rules| EarlyCheck::default().is_already_invalid(&text, rules)));
        let is_invalid = matches!(verdict(&text), Verdict::Invalid(_));
        prop_assert!(is_invalid || !in_pieces, "a write was refused though the whole text is not invalid");
        prop_assert!(in_pieces || !is_invalid || !text.ends_with(b"\n") || starts_with_id_header(&text), "no write was refused");
    }

    #[test]
    fn a_name_fits_and_gives_back_its_id(roles in prop::collection::btree_set("[a-zé][a-z0-9.-]{0,62}", 1..12), is_shared: bool) {
        let roles: Vec<&str> = roles.iter().map(String::as_str).collect();
        let text = NOTE.replace("QA", &roles.join(","));
        let sealed = seal(with_rules(&roles, &roles[..1], |rules| judge(text.as_bytes(), 9999, rules)));
        let name = sealed.file_name(if is_shared { sealed.to.last() } else { None });
        let standard = StandardName::parse(OsStr::new(&name)).unwrap();
        prop_assert!(name.len() <= 200);
        prop_assert_eq!((standard.id, standard.sender, standard.owner), (sealed.handoff.id(), roles[0], if is_shared { roles.last().copied() } else { None }));
        prop_assert!(standard.recipients().is_none_or(|names| names.eq(roles.iter().copied())));
    }

    #[test]
    fn ids_sort_in_issuing_order_whatever_the_clock_does(start in 999_990_u64..1_000_000, jumps in prop::collection::vec(-3_i64..3, 1..20)) {
        let mut ticket = Ticket { time: time(), sequence: start };
let sender = &names(&["coder"])[0];
        for jump in jumps {
            let next = ticket.advance(1, time() + jiff::SignedDuration::from_secs(jump));
            prop_assert!(ticket.id(sender) < next.id(sender));
            ticket = next;
        }
    }
}

#[test]
fn the_parsers_keep_their_promises_for_any_bytes() {
    let seeds =
        [NOTE, FINISHED, "type: git_handoff\nto: all\npriority: 5\ntask: t\ncommit: HEAD\nurgent: yes\n\nmore\n"];
    for check in [any_input::check_draft, any_input::check_stored, any_input::check_relayed] {
        any_input::mutate(&seeds, check);
    }
}

#[test]
fn an_id_that_ends_in_carriage_returns_stays_the_same_through_stamps() {
    any_input::check_stored(b"id: 7\r\r\r\r\nfrom: coder\ntype: note\n");
}
