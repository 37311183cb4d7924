//! What must hold whatever bytes the parsers are given. The tests mutate good texts; a fuzzer can call the same checks.

use std::ffi::OsStr;

use jiff::Timestamp;

use super::*;

pub const COMMIT: &str = "a1b2c3d9e8";

pub fn names(names: &[&str]) -> Vec<RoleName> {
    names.iter().map(|name| name.parse().unwrap()).collect()
}

pub fn with_rules<T>(roles: &[&str], local: &[&str], check: impl FnOnce(&Rules) -> T) -> T {
    let mut kinds = Kinds::default();
    let mut review = Kind::new("review").unwrap();
    review.require("pr").unwrap();
    review.set_body("{{Review}} {pr} for {from}.").unwrap();
    kinds.insert(review);
    let mut restricted = Kind::new("verdict").unwrap();
    restricted.senders = Some(names(&["QA"]));
    kinds.insert(restricted);
    let resolve_commit = |commit: &CommitRef| match commit {
        CommitRef::Digits(digits) if !COMMIT.starts_with(digits) => Err("is not in this repository".to_owned()),
        _ => Ok(COMMIT.to_owned()),
    };
    check(&Rules {
        roles: &names(roles),
        local_roles: &names(local),
        caller: None,
        kinds: &kinds,
        skip_sealed_checks: false,
        resolve_commit: &resolve_commit,
        human: None,
        pools: &Default::default(),
        is_audited: false,
        preamble: "Re-read your role and constitution.",
        default_priority: None,
        find_question: &|_, _| Err("there is no mail".to_owned()),
        land: Err("the settings have no [land]"),
        find_awaited: &|_, name| Ok(format!("id-of-{name}")),
        check_send: &|_| Ok(None),
    })
}

pub fn as_coder<T>(check: impl FnOnce(&Rules) -> T) -> T {
    with_rules(&["coder", "QA", "cleaner"], &["coder"], check)
}

fn read_back(handoff: &Handoff) -> Handoff {
    Handoff::parse(&handoff.render()).unwrap()
}

fn check_file_name(sealed: &Sealed) {
    let name = sealed.file_name(sealed.to.first());
    assert!(name.len() <= 224 && !name.contains('/') && !name.contains(char::is_control), "{name:?}");
    assert_eq!(name::sender_in(OsStr::new(&name)), Some(sealed.from.as_str()), "{name:?}");
}

/// What is accepted reads back the same and passes again. What is refused is explained without control codes.
pub fn check_draft(text: &[u8]) {
    let verdict = as_coder(|rules| judge(text, MAX_DRAFT_BYTES, rules));
    let sealed = match verdict {
        Verdict::Draft(draft) => draft.seal(Ticket { time: Timestamp::UNIX_EPOCH, sequence: 1 }, Timestamp::UNIX_EPOCH),
        Verdict::Finished(sealed) => sealed,
        Verdict::Foreign => unreachable!(),
        Verdict::Empty(report) | Verdict::Unfinished(report) | Verdict::Invalid(report) | Verdict::TooLarge(report) => {
            let shown = report.render(OsStr::new("draft"));
            assert!(!shown.contains(|c: char| c.is_control() && c != '\n'), "{shown:?}");
            return assert!(Report::parse(&shown).is_some_and(|report| !report.problems.is_empty()), "{shown:?}");
        }
    };
    check_file_name(&sealed);
    assert_eq!(read_back(&sealed.handoff), sealed.handoff);
    assert_eq!(as_coder(|rules| judge(&sealed.handoff.render(), MAX_STORED_BYTES, rules)), Verdict::Finished(sealed));
    let mut early = EarlyCheck::default();
    assert!(!(0..=text.len()).any(|len| as_coder(|rules| early.is_already_invalid(&text[..len], rules))));
}

/// A stored handoff stays the same mail through every stamp.
pub fn check_stored(text: &[u8]) {
    Report::parse(&String::from_utf8_lossy(text))
        .inspect(|report| assert!(!report.reason().contains(char::is_control)));
    let Ok(stored) = Handoff::parse(text) else { return };
    let role = &names(&["QA"])[0];
    let now = Timestamp::UNIX_EPOCH;
    let mut copy = read_back(&stored).copy_for(role, now);
    let marks: [&dyn Fn(&mut Handoff); 7] = [
        &|mail| mail.mark_claimed(Some(&"w".parse().unwrap()), now),
        &Handoff::mark_put_back,
        &|mail| mail.mark_moved(role, None, now),
        &|mail| mail.mark_result("a\nb: c"),
        &|mail| mail.mark_deferred(now, Some("a\n\nb: c")),
        &|mail| mail.mark_unblocked(&Results { text: "a\n\nb: c".to_owned(), commits: vec!["d\ne".to_owned()] }, now),
        &|mail| mail.mark_retried(now),
    ];
    for mark in marks {
        mark(&mut copy);
        copy = read_back(&copy);
        assert_eq!((copy.id(), copy.sender(), copy.body()), (stored.id(), stored.sender(), stored.body()));
    }
    let notice = Notice { copy: &copy, holder: role.clone(), sender: role.clone(), reason: Some("no".to_owned()) };
    let notice = as_coder(|rules| notice.seal(rules.kinds, copy.get("commit"), "", now));
    check_file_name(&notice);
    assert_eq!(read_back(&notice.handoff), notice.handoff);
}

/// Relayed mail is unclaimed, is for its address, and is recognised as a duplicate when it comes again.
pub fn check_relayed(text: &[u8]) {
    let senders = names(&["coder"]);
    let address = &names(&["QA"])[0];
    let Ok(sealed) = as_coder(|rules| Sealed::check_relayed(text, &senders, rules)) else { return };
    check_file_name(&sealed);
    let copy = read_back(&sealed.handoff.relayed_copy(address, Timestamp::UNIX_EPOCH));
    assert_eq!((copy.sender(), copy.get(header::RECIPIENT), copy.worker()), ("coder", Some("QA"), None));
    assert!(sealed.handoff.is_repeat_of(&copy));
}

/// Applying a status twice changes nothing, and no text from the other machine adds a header.
#[cfg(feature = "relay")]
pub fn check_remote_status(status: &RemoteStatus) {
    let mut copy = Handoff::parse(b"id: 1\nfrom: coder\ntype: note\n\nhi\n").unwrap();
    copy.mark_remote_status(status);
    let stored = read_back(&copy);
    assert_eq!((stored.headers().len(), stored.body()), (copy.headers().len(), "hi\n"));
    copy = stored.clone();
    copy.mark_remote_status(status);
    assert_eq!(read_back(&copy), stored);
    status
        .progress
        .report()
        .inspect(|report| assert_eq!(Report::parse(&report.render(OsStr::new("x"))).unwrap().problems.len(), 1));
}

/// Calls `check` with each of `seeds`, and with 5,000 seeded mutations of them.
pub fn mutate(seeds: &[&str], check: impl Fn(&[u8])) {
    const PIECES: [&str; 16] = [
        "\n```\n", "\n---\n", "\n", "\r", "\r\n", ":", " ", "\t", ",", "#", "\0", "\u{1b}", "\u{feff}", "\u{2028}",
        "\"", "\\",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    seeds.iter().for_each(|seed| check(seed.as_bytes()));
    for _ in 0..5000 {
        let mut text = seeds[random.usize(..seeds.len())].as_bytes().to_vec();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..=text.len());
            let other = seeds[random.usize(..seeds.len())].as_bytes();
            let new = match random.u8(..4) {
                0 => vec![random.u8(..)],
                1 => random
                    .choice(other.split_inclusive(|&byte| byte == b'\n').collect::<Vec<_>>())
                    .unwrap_or_default()
                    .to_vec(),
                _ => PIECES[random.usize(..PIECES.len())].into(),
            };
            text.splice(at..text.len().min(at + random.usize(..3)), new);
        }
        check(&text);
    }
}
