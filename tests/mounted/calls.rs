//! The system calls of agents' file tools, and where errors are reported.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::thread;

use rustix::io::Errno;

use crate::support::Swarm;
use crate::{close, errno, handoffs_in, messages_in, note, write_checked};

#[test]
fn a_tool_that_renames_a_temporary_and_checks_the_size_sends_once() {
    let swarm = Swarm::mounted();
    let outbox = swarm.mailbox("coder").join("outbox");
    // Claude Code's name, and Gemini's.
    for temporary in ["d.tmp.4242.9f3a", "d.0b6c1c1e-5a2d.tmp"] {
        let text = note("QA", temporary);
        write_checked(&outbox.join(temporary), &text).unwrap();
        fs::rename(outbox.join(temporary), outbox.join("d")).unwrap();
        assert_eq!(fs::metadata(outbox.join("d")).unwrap().len(), text.len() as u64);
    }
    assert_eq!(messages_in(&swarm.mailbox("QA").join("inbox/new")), ["d.tmp.4242.9f3a", "d.0b6c1c1e-5a2d.tmp"]);
}

#[test]
fn a_tool_that_creates_exclusively_and_reads_back_sends_once() {
    let swarm = Swarm::mounted();
    let (path, text) = (swarm.mailbox("coder").join("outbox/d"), note("QA", "once"));
    let mut file = File::create_new(&path).unwrap();
    file.write_all(text.as_bytes()).unwrap();
    close(file).unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), text);
    assert_eq!(messages_in(&swarm.mailbox("QA").join("inbox/new")), ["once"]);
}

#[test]
fn a_file_that_is_opened_written_and_closed_on_three_threads_is_judged_at_its_close() {
    let swarm = Swarm::mounted();
    let path = swarm.mailbox("coder").join("outbox/d");
    let send = |text: String| {
        let path = path.clone();
        let mut file = thread::spawn(|| File::create(path).unwrap()).join().unwrap();
        let file = thread::spawn(move || file.write_all(text.as_bytes()).map(|()| file)).join().unwrap()?;
        thread::spawn(|| close(file)).join().unwrap()
    };
    assert_eq!(errno(send("type: note\n".to_owned())), Errno::BADMSG);
    send(note("QA", "whole")).unwrap();
    assert_eq!(messages_in(&swarm.mailbox("QA").join("inbox/new")), ["whole"]);
}

#[test]
fn closing_a_duplicate_descriptor_sends_nothing() {
    let swarm = Swarm::mounted();
    let inbox = swarm.mailbox("QA").join("inbox/new");
    let mut file = File::create(swarm.mailbox("coder").join("outbox/d")).unwrap();
    file.write_all(note("QA", "a").as_bytes()).unwrap();
    close(file.try_clone().unwrap()).unwrap();
    assert_eq!(messages_in(&inbox), [""; 0]);
    file.write_all(b"\nthe body\n").unwrap();
    close(file).unwrap();
    assert!(handoffs_in(&inbox)[0].ends_with("\nthe body\n"));
}

#[test]
fn two_open_drafts_of_one_name_are_two_sends_even_if_it_is_unlinked() {
    let swarm = Swarm::mounted();
    let path = swarm.mailbox("coder").join("outbox/d");
    let files = ["first", "second"].map(|message| (File::create(&path).unwrap(), message));
    fs::remove_file(&path).unwrap();
    for (mut file, message) in files {
        file.write_all(note("QA", message).as_bytes()).unwrap();
        close(file).unwrap();
    }
    assert_eq!(messages_in(&swarm.mailbox("QA").join("inbox/new")), ["first", "second"]);
}

#[test]
fn the_write_that_finishes_a_bad_line_fails_and_so_does_every_call_after_it() {
    let swarm = Swarm::mounted();
    let mut file = File::create(swarm.mailbox("coder").join("outbox/d")).unwrap();
    file.write_all(b"type: note\nto: Q").unwrap();
    assert_eq!(errno(file.write_all(b"B\n")), Errno::BADMSG);
    assert_eq!(errno(file.write_all(b"priority: 50\n")), Errno::BADMSG);
    assert_eq!(errno(file.sync_all()), Errno::BADMSG);
    assert_eq!(errno(close(file)), Errno::BADMSG);
}

#[test]
fn a_draft_is_the_same_wherever_its_writes_are_split() {
    let swarm = Swarm::mounted();
    let text = format!("\u{feff}{}\r\nbody: é€\n", note("QA", "größe").replace('\n', "\r\n"));
    for cut in 1..text.len() {
        let mut file = File::create(swarm.mailbox("coder").join("outbox/d")).unwrap();
        let (start, rest) = text.as_bytes().split_at(cut);
        file.write_all(start).and_then(|()| file.write_all(rest)).and_then(|()| close(file)).unwrap();
    }
    let delivered = handoffs_in(&swarm.mailbox("QA").join("inbox/new"));
    assert_eq!(delivered.len(), text.len() - 1);
    assert!(delivered.iter().all(|text| text.ends_with("\n\ngröße\n\nbody: é€\n")), "{delivered:?}");
}

#[test]
fn a_handle_on_next_keeps_its_text_and_reading_twice_claims_once() {
    let swarm = Swarm::mounted();
    let mailbox = swarm.mailbox("QA");
    let mut file = File::open(mailbox.join("inbox/next")).unwrap();
    swarm.sh("post QA first; post QA second");
    let mut start = [0; 5];
    file.read_exact_at(&mut start, 0).unwrap();
    assert_eq!(&start, b"TASK:");
    let by_another_open = fs::read_to_string(mailbox.join("inbox/next")).unwrap();
    assert!(by_another_open.ends_with("\nfirst\n"));

    swarm.sh("SWARMFORGE_ROLE=QA handoff-fs done");
    let mut again = String::new();
    file.rewind().and_then(|()| file.read_to_string(&mut again)).unwrap();
    assert_eq!(again, by_another_open);
    assert_eq!(messages_in(&mailbox.join("inbox/new")), ["second"]);
}

#[test]
fn a_descriptor_from_before_a_rename_cannot_change_what_was_sent() {
    let swarm = Swarm::mounted();
    let outbox = swarm.mailbox("coder").join("outbox");
    let mut file = File::create(outbox.join("tmp/d")).unwrap();
    file.write_all(note("QA", "a").as_bytes()).unwrap();
    fs::rename(outbox.join("tmp/d"), outbox.join("d")).unwrap();
    assert_eq!(errno(file.write_all(b"\nlate\n")), Errno::PERM);
}
