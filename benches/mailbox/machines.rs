//! Two clones, their relays and a real NATS server, on loopback.

use std::fs;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::operations::{note, send};
use crate::support::Swarm;
use crate::timing::{Samples, print_table};
use crate::{status_field, swarm_with, until_read};

const BACKLOG: usize = 10_000;

pub fn relay() {
    let swarm = swarm_with(&["QA"]);
    swarm.sh("\"$REPOSITORY/mount-scripts/packages.sh\" nats-server; two_machines");
    let [coder, qa, builder] =
        ["coder", "QA", "builder"].map(|role| PathBuf::from(swarm.sh(&format!("mailbox {role}")).trim()));
    let rows =
        Samples::interleaved(400, [&|| until_read(&coder, "QA", &qa), &|| until_read(&coder, "builder", &builder)]);
    print_table(
        ["From the start of a send until a blocked reader has the text", "The same, on the other machine"],
        &rows,
    );

    // First they wait for the sender's relay, and then in the stream for the receiver's.
    swarm.sh("stop near far");
    (0..BACKLOG).for_each(|_| send(&coder, &note("builder")));
    swarm.sh("start near");
    let published = time_until(|| swarm.sh("in_stream").trim().parse::<usize>().unwrap() >= BACKLOG);
    swarm.sh("start far");
    let received = time_until(|| fs::read_dir(builder.join("inbox/new")).unwrap().count() == BACKLOG);
    time_until(|| swarm.run(&swarm.root, "handoff-fs status --check").code == 0);
    println!("\nWith {BACKLOG} handoffs waiting:");
    println!(
        "- the sender's relay publishes them in {published:.0?}, and holds at most {:.1} MB",
        peak(&swarm, "near")
    );
    println!("- the receiver's takes them in {received:.0?}, and holds at most {:.1} MB", peak(&swarm, "far"));
}

fn time_until(is_done: impl Fn() -> bool) -> Duration {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < Duration::from_secs(300), "the relay is stuck");
        sleep(Duration::from_millis(500));
    }
    start.elapsed()
}

fn peak(swarm: &Swarm, machine: &str) -> f64 {
    status_field(swarm, "VmHWM", &format!("/proc/$(cat ~/{machine}.pid)/status")) / 1024.0
}
