//! The limits on open drafts and pages.

use std::fs::{self, File};
use std::io::{Read, Write};

use rustix::io::Errno;

use crate::support::{Swarm, eventually};
use crate::{close, errno, messages_in, note, write_checked};

#[test]
fn past_256_open_drafts_an_open_is_refused_and_the_others_are_sent() {
    let swarm = Swarm::mounted();
    let outbox = swarm.mailbox("coder").join("outbox");
    let files: Vec<File> = (0..256).map(|number| File::create(outbox.join(number.to_string())).unwrap()).collect();
    assert_eq!(errno(File::create(outbox.join("more"))), Errno::MFILE);
    for mut file in files {
        file.write_all(note("QA", "a").as_bytes()).and_then(|()| close(file)).unwrap();
    }
    write_checked(&outbox.join("more"), &note("QA", "a")).unwrap();
    assert_eq!(messages_in(&swarm.mailbox("QA").join("inbox/new")).len(), 257);
}

#[test]
fn past_64_mib_of_open_drafts_a_write_is_refused_and_reported() {
    let swarm = Swarm::mounted();
    let mailbox = swarm.mailbox("coder");
    let mut text = format!("{}\n", note("QA", "large")).into_bytes();
    text.resize(1 << 20, b'x');
    let open = |name: String| {
        let mut file = File::create(mailbox.join("outbox").join(name))?;
        file.write_all(&text).map(|()| file)
    };
    let mut files: Vec<File> = (0..64).map(|number| open(number.to_string()).unwrap()).collect();
    assert_eq!(errno(open("more".to_owned())), Errno::NOMEM);
    assert!(fs::read_to_string(mailbox.join("failed/more.error")).unwrap().contains("write it again"));

    close(files.remove(0)).unwrap();
    eventually("there is room again", || open("more".to_owned()).is_ok());
    // Emptied, so that the test need not wait for 63 MiB to be delivered.
    files.iter().for_each(|file| file.set_len(0).unwrap());
}

#[test]
fn past_64_mib_of_open_pages_a_read_is_refused_until_one_is_closed() {
    let swarm = Swarm::mounted();
    let mut text = format!("{}\n", note("QA", "large"));
    text.extend(std::iter::repeat_n('x', 1_000_000));
    write_checked(&swarm.mailbox("coder").join("outbox/d"), &text).unwrap();
    let open =
        || File::open(swarm.mailbox("QA").join("inbox/next")).and_then(|mut page| page.read(&mut [0]).map(|_| page));
    let mut pages: Vec<File> = std::iter::from_fn(|| open().ok()).take(100).collect();
    assert!((30..=68).contains(&pages.len()), "{}", pages.len());
    assert_eq!(errno(open()), Errno::NOMEM);
    pages.pop();
    eventually("there is room again", || open().is_ok());
}
