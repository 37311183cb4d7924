//! Large pools, many mounts and a long archive.

use std::fs;
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use crate::operations::{claim_and_complete, complete, fill_archive, note, send};
use crate::support::Swarm;
use crate::timing::{Samples, print_table, timed};
use crate::{OTHERS, print_idleness, run, swarm_with};

fn with_pool(size: usize) -> (Swarm, Vec<String>) {
    let members: Vec<String> = (1..=size).map(|number| format!("m{number}")).collect();
    let swarm = swarm_with(&members.iter().map(String::as_str).collect::<Vec<_>>());
    swarm.sh(&format!("settings <<'END'\npools.crew = {members:?}\nEND"));
    (swarm, members)
}

pub fn pools() {
    let [small, large] = [3, 50].map(with_pool);
    let by_next = |(swarm, _): &(Swarm, Vec<String>)| {
        let (coder, member) = (swarm.mailbox("coder"), swarm.mailbox("m1"));
        timed(|| {
            send(&coder, &note("crew"));
            claim_and_complete(&member);
        })
    };
    let rows = Samples::interleaved(400, [&|| by_next(&small), &|| by_next(&large)]);
    print_table(["A task through a pool of 3", "Of 50"], &rows);
    print_idleness(&large.0, "51 idle mounts");

    let [through_small, through_large] = [&small, &large].map(|(swarm, members)| {
        let (report, done) = channel();
        for mailbox in members.iter().map(|member| swarm.mailbox(member)) {
            let report = report.clone();
            // The unmount ends it.
            thread::spawn(move || {
                while let Ok(text) = fs::read_to_string(mailbox.join("inbox/wait")) {
                    complete(&mailbox, &text);
                    report.send(()).unwrap();
                }
            });
        }
        let coder = swarm.mailbox("coder");
        move || {
            timed(|| {
                send(&coder, &note("crew"));
                done.recv_timeout(Duration::from_secs(10)).unwrap();
            })
        }
    });
    let rows = Samples::interleaved(400, [&through_small, &through_large]);
    print_table(["A task through a pool of 3 that are all blocked in `wait`", "Of 50"], &rows);
}

pub fn archive() {
    let (empty, full) = (swarm_with(&OTHERS), swarm_with(&OTHERS));
    full.sh("handoff-fs unmount");
    fill_archive(&full.mailbox("a"), 100, 5_000);
    let mount = |swarm: &Swarm| {
        swarm.sh("handoff-fs unmount");
        run(swarm, &["mount"])
    };
    print_table(["`mount`", "With 500,000 archived"], &Samples::interleaved(40, [&|| mount(&empty), &|| mount(&full)]));
    let rows = Samples::interleaved(100, [&|| run(&empty, &["status"]), &|| run(&full, &["status"])]);
    print_table(["`status`", "With 500,000 archived"], &rows);
    let [trace] = Samples::interleaved(5, [&|| run(&full, &["trace", "task-7", "--since", "1d"])]);
    println!("\n`trace TASK --since 1d`, with 5,000 archived each day: {:.0} ms", trace.median());
}
