//! Mail that waits for other mail: how soon it goes on, and what much of it costs.

use std::fs;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::operations::{claim_and_complete, complete, note, send};
use crate::support::Swarm;
use crate::timing::{Samples, print_table, timed};
use crate::{OTHERS, megabytes, run, swarm_with};

pub fn plans() {
    release();
    ending_beside_blocked_mail();
    for length in [1_000, 10_000] {
        chain(length);
    }
}

fn claim(mailbox: &Path) -> String {
    fs::read_to_string(mailbox.join("inbox/next")).unwrap()
}

fn release() {
    let swarm = swarm_with(&OTHERS);
    let [coder, a, b] = ["coder", "a", "b"].map(|role| swarm.mailbox(role));
    let until_read = |end: &dyn Fn(&str)| {
        send(&coder, &format!("task: first\n{}", note("a")));
        send(&coder, &format!("after: first\n{}", note("b")));
        let (task, wait) = (claim(&a), b.join("inbox/wait"));
        let reader = thread::spawn(move || fs::read(wait).map(|_| Instant::now()).unwrap());
        thread::sleep(Duration::from_millis(5));
        let start = Instant::now();
        end(&task);
        let latency = reader.join().unwrap() - start;
        claim_and_complete(&b);
        latency
    };
    let by_file = || until_read(&|_| fs::write(a.join("inbox/done"), "ok").unwrap());
    let rows = Samples::interleaved(400, [&|| until_read(&|task| complete(&a, task)), &by_file]);
    print_table(
        [
            "From the start of a `mv` to `completed/` until a reader has the mail that waited",
            "The same for `inbox/done`",
        ],
        &rows,
    );
}

/// Returns a swarm in which `b` has a chain of `count` blocked handoffs. It begins with one that `c` has yet to claim.
fn with_blocked(count: usize) -> Swarm {
    let swarm = swarm_with(&OTHERS);
    swarm.sh("handoff-fs unmount");
    let now = Timestamp::now();
    let id = |number: usize| format!("{}_{:06}_from_coder", now.strftime("%Y%m%dT%H%M%SZ"), number + 1);
    for number in 0..=count {
        let (to, folder, header) = match number {
            0 => ("c", "inbox/new", "task: first".to_owned()),
            _ => ("b", "inbox/blocked", format!("after: {}", id(number - 1))),
        };
        let name = format!("50_{}_to_{to}.handoff", id(number));
        let headers = format!(
            "id: {}\nfrom: coder\nto: {to}\npriority: 50\ntype: note\nmessage: m\n{header}\ncreated_at: {now}\n",
            id(number)
        );
        fs::write(swarm.mailbox("coder").join("sent").join(&name), format!("{headers}\nm\n")).unwrap();
        fs::write(
            swarm.mailbox(to).join(folder).join(&name),
            format!("{headers}recipient: {to}\nenqueued_at: {now}\n\nm\n"),
        )
        .unwrap();
    }
    swarm.sh("sync -f .; handoff-fs mount");
    swarm
}

fn ending_beside_blocked_mail() {
    let [none, many] = [0, 10_000].map(with_blocked);
    let end = |swarm: &Swarm, is_by_mv: bool| {
        let a = swarm.mailbox("a");
        send(&swarm.mailbox("coder"), &note("a"));
        let task = claim(&a);
        timed(|| if is_by_mv { complete(&a, &task) } else { fs::write(a.join("inbox/done"), "ok").unwrap() })
    };
    for (is_by_mv, name) in [(true, "Complete a task by `mv`"), (false, "Complete a task by `inbox/done`")] {
        let rows = Samples::interleaved(1000, [&|| end(&none, is_by_mv), &|| end(&many, is_by_mv)]);
        print_table([name, "With 10,000 blocked"], &rows);
    }
    let [status] = Samples::interleaved(5, [&|| run(&many, &["status"])]);
    println!("\nWith 10,000 blocked: `status` {:.0} ms, {:.1} MB resident", status.median(), megabytes(&many));
}

fn chain(length: usize) {
    for command in ["--as c next && handoff-fs --as c fail -m no", "cancel --all"] {
        let swarm = with_blocked(length);
        let blocked = swarm.mailbox("b").join("inbox/blocked");
        let took = timed(|| {
            swarm.sh(&format!("handoff-fs {command} > /dev/null"));
            while fs::read_dir(&blocked).unwrap().next().is_some() {
                thread::sleep(Duration::from_millis(200));
            }
        });
        println!("\nA chain of {length}, after `{command}`: {:.1} s", took.as_secs_f64());
    }
}
