//! The figures of `docs/performance.md`, through real mounts.
//!
//! Arguments pick sections by name. `BENCH_DIR` picks the disk, and is `target/tmp` by default.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/support/mod.rs"]
mod support;

#[cfg(feature = "relay")]
mod machines;
mod months;
mod operations;
mod plans;
mod tasks;
mod timing;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use operations::{Maildir, claim_and_complete, fill, fill_sent, note, send};
use rustix::process::{Pid, Signal, kill_process};
use support::{BINARY, Swarm};
use timing::{Samples, print_table, timed};

const OTHERS: [&str; 5] = ["a", "b", "c", "d", "e"];
const SAMPLES: usize = 1000;

fn main() {
    let sections: &[(&str, fn())] = &[
        ("latency", latency),
        ("shell", shell),
        ("senders", senders),
        ("waiting", waiting),
        ("commands", commands),
        ("idle", idle),
        ("restart", restart),
        ("growth", growth),
        ("outcomes", outcomes),
        ("plans", plans::plans),
        ("agents", agents),
        ("run", tasks::run),
        ("confinement", tasks::confinement),
        ("pools", months::pools),
        ("history", || history(1)),
        ("archive", months::archive),
        #[cfg(feature = "relay")]
        ("relay", machines::relay),
    ];
    let wanted: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let is_named = |name: &str| wanted.iter().any(|word| word == name);
    sections.iter().filter(|(name, _)| wanted.is_empty() || is_named(name)).for_each(|(_, run)| run());
    if is_named("ten-times") {
        history(10);
    }
}

fn swarm_with(others: &[&str]) -> Swarm {
    Swarm::mounted_in(&std::env::var_os("BENCH_DIR").map_or(env!("CARGO_TARGET_TMPDIR").into(), PathBuf::from), others)
}

/// `fs::write` ignores an error from `close`, so what was timed is counted afterwards.
fn check_sent(mailbox: &Path, count: usize) {
    assert_eq!(fs::read_dir(mailbox.join("sent")).unwrap().count(), count);
}

fn cycle(swarm: &Swarm, to: &str) -> Duration {
    let (from, draft, to) = (swarm.mailbox("coder"), note(to), swarm.mailbox(to));
    timed(|| {
        send(&from, &draft);
        claim_and_complete(&to);
    })
}

fn latency() {
    // Two, because without a journal ext4 makes new files slowly near those that stamps have just replaced.
    let (swarm, cycling) = (swarm_with(&OTHERS), swarm_with(&OTHERS));
    let (coder, maildir) = (swarm.mailbox("coder"), Maildir::new(swarm.root.join("maildir")));
    let review = "type: git_handoff\nto: a,b,c,d\npriority: 50\ntask: cave-setup\ncommit: HEAD\n";
    let rows = Samples::interleaved(
        SAMPLES,
        [
            &|| timed(|| maildir.deliver()),
            &|| timed(|| send(&coder, &note("a"))),
            &|| timed(|| send(&coder, review)),
            &|| cycle(&cycling, "e"),
            &|| timed(|| maildir.cycle()),
        ],
    );
    check_sent(&coder, 2 * SAMPLES);
    let names = [
        "A plain durable write",
        "Send a note",
        "Send a git_handoff to four",
        "Send, claim and complete",
        "A bare maildir cycle",
    ];
    print_table(names, &rows);
}

fn shell() {
    const LOOPS: usize = 20;
    let swarm = swarm_with(&OTHERS);
    swarm.sh("\"$REPOSITORY/mount-scripts/packages.sh\" safecat; mkdir tmp new; note a hello > draft");
    let in_a_loop = |command: &str| {
        let script = format!("for ((n = 0; n < {LOOPS}; n++)); do {command}; done > /dev/null");
        let micros = swarm.sh(&format!("set -e; t=${{EPOCHREALTIME/.}}; {script}; echo $((${{EPOCHREALTIME/.}} - t))"));
        Duration::from_micros(micros.trim().parse().unwrap()) / LOOPS as u32
    };
    let rows = Samples::interleaved(
        100,
        [&|| in_a_loop("safecat tmp new < draft"), &|| in_a_loop("cat draft > .swarmforge/handoffs/outbox/d")],
    );
    print_table(["`safecat` in a shell loop", "`cat draft > outbox/d` in a shell loop"], &rows);
}

fn senders() {
    const EACH: usize = 50;
    let swarm = swarm_with(&[&OTHERS[..], &["u", "v", "w", "x", "y", "z"]].concat());
    let per_send = |pairs: &[(&str, &str)]| {
        let run = |&(from, to): &(&str, &str)| (0..EACH).for_each(|_| send(&swarm.mailbox(from), &note(to)));
        let all = timed(|| thread::scope(|scope| pairs.iter().for_each(|pair| _ = scope.spawn(|| run(pair)))));
        all / (pairs.len() * EACH) as u32
    };
    let six = ["coder", "a", "b", "c", "d", "e"];
    let apart: Vec<_> = six.into_iter().zip(["u", "v", "w", "x", "y", "z"]).collect();
    let ring: Vec<_> = six.into_iter().zip(six.into_iter().cycle().skip(1)).collect();
    let one = || per_send(&apart[..1]);
    let rows = Samples::interleaved(
        20,
        [&one, &|| per_send(&apart), &|| per_send(&ring), &|| per_send(&six.map(|from| (from, "z")))],
    );
    check_sent(&swarm.mailbox("a"), 3 * 20 * EACH);
    print_table(
        ["Time for each send: one sender", "Six, each to its own recipient", "Six in a ring", "Six to one recipient"],
        &rows,
    );
}

/// From the start of a send until a reader that is blocked in the mailbox of `role` has the text.
fn until_read(from: &Path, role: &str, mailbox: &Path) -> Duration {
    let wait = mailbox.join("inbox/wait");
    let reader = thread::spawn(move || fs::read(wait).map(|_| Instant::now()).unwrap());
    thread::sleep(Duration::from_millis(2));
    let start = Instant::now();
    send(from, &note(role));
    let latency = reader.join().unwrap() - start;
    claim_and_complete(mailbox);
    latency
}

fn waiting() {
    let swarm = swarm_with(&OTHERS);
    swarm.sh("cd \"$(mailbox b)\"; for n in {1..100}; do cat inbox/wait@w$n & eventually is_blocked $!; done");
    let (coder, a) = (swarm.mailbox("coder"), swarm.mailbox("a"));
    let until_read = |from: &Path| until_read(from, "a", &a);
    let quiet = swarm_with(&OTHERS);
    swarm.sh("handoff-fs unmount --role c");
    let rows = Samples::interleaved(
        400,
        [&|| cycle(&quiet, "e"), &|| cycle(&swarm, "e"), &|| until_read(&coder), &|| until_read(&swarm.mailbox("c"))],
    );
    let names = [
        "Send, claim and complete",
        "The same, with 100 readers blocked on another role",
        "From the start of a send until a blocked reader has the text",
        "The same, from an outbox that is not mounted",
    ];
    print_table(names, &rows);
}

fn run(swarm: &Swarm, arguments: &[&str]) -> Duration {
    let mut command = Command::new(BINARY);
    command.args(arguments).current_dir(&swarm.root).env_remove("SWARMFORGE_ROLE").stdout(Stdio::null());
    timed(|| assert!(command.status().unwrap().success(), "{arguments:?}"))
}

fn commands() {
    let swarms = ["mount", "mount --no-fuse", "unmount"].map(|mode| {
        let swarm = swarm_with(&OTHERS);
        swarm.sh(&format!("handoff-fs unmount; handoff-fs {mode}"));
        swarm
    });
    let three = |swarm: &Swarm| {
        fs::write(swarm.root.join("draft"), note("a")).unwrap();
        let calls: [&[&str]; 3] =
            [&["send", "draft"], &["-C", ".worktrees/a", "next"], &["-C", ".worktrees/a", "done"]];
        calls.iter().map(|arguments| run(swarm, arguments)).sum()
    };
    let [mounted, plain, alone] = &swarms;
    let rows =
        Samples::interleaved(300, [&|| cycle(mounted, "a"), &|| three(mounted), &|| three(plain), &|| three(alone)]);
    let names = [
        "Send, claim and complete",
        "The same by three commands, mounted",
        "Not mounted, with a daemon",
        "With no daemon",
    ];
    print_table(names, &rows);
}

/// The sum of a field of `/proc/…/status` over `files`, where `$pid` is the daemon.
fn status_field(swarm: &Swarm, field: &str, files: &str) -> f64 {
    let script =
        format!("pid=$(daemon_pid 2> /dev/null); awk '/{field}:/ {{ sum += $2 }} END {{ print sum }}' {files}");
    swarm.sh(&script).trim().parse().unwrap()
}

fn megabytes(swarm: &Swarm) -> f64 {
    status_field(swarm, "VmRSS", "/proc/$pid/status") / 1024.0
}

fn idle() {
    let swarm = swarm_with(&OTHERS);
    let tasks = "archive_after = '7d'\n[tasks]\nnotify = 'ended'\nstale_after = '1s'\nmax_attempts = 3\nmax_hops = 9\n";
    swarm.sh(&format!("settings <<'END'\n{tasks}[alert]\ncommand = ['true']\nEND"));
    print_idleness(&swarm, "Six idle mounts, with every limit set");
}

fn print_idleness(swarm: &Swarm, what: &str) {
    let switches = || status_field(swarm, "ctxt_switches", "/proc/$pid/task/*/status");
    thread::sleep(Duration::from_secs(1));
    let before = switches();
    thread::sleep(Duration::from_secs(10));
    println!("\n{what}: {} wake-ups in 10 s, {:.1} MB resident", switches() - before, megabytes(swarm));
}

/// Times the gap after `kill -9`, and looks at what `up` keeps running while nothing happens.
fn restart() {
    let [empty, full] = [(0, 0), (10_000, 50_000)].map(|(waiting, completed)| {
        let swarm = swarm_with(&OTHERS);
        swarm.sh("handoff-fs unmount");
        fill(&swarm.mailbox("a"), waiting, completed);
        swarm.sh("handoff-fs mount");
        swarm
    });
    let gap = |swarm: &Swarm| {
        let pid = swarm.sh("sleep 0.05; daemon_pid").trim().parse().unwrap();
        timed(|| {
            kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
            // The last mount to be taken over is the one that comes last by its path.
            fs::read(swarm.mailbox("e").join("inbox/peek")).unwrap();
        })
    };
    let rows = Samples::interleaved(100, [&|| gap(&empty), &|| gap(&full)]);
    print_table(["From `kill -9` until a read is answered, with six mounts", "The same, with 60000 handoffs"], &rows);

    empty.sh("settings <<< \"run.command = ['true']\"; handoff-fs up; sleep 2");
    let all = "$(pgrep -f \"^handoff-fs .*$PROJECT\" | sed 's|.*|/proc/&/task/*/status|')";
    let switches = || status_field(&empty, "ctxt_switches", all);
    let before = switches();
    thread::sleep(Duration::from_secs(10));
    let resident = |pid: &str| status_field(&empty, "VmRSS", &format!("/proc/$({pid})/status")) / 1024.0;
    println!("\nAll that `up` has started: {} wake-ups in 10 s", switches() - before);
    println!("Resident: the holder {:.1} MB, the supervisor {:.1} MB", resident("holder_pid"), resident("up_pid"));
}

fn growth() {
    let [few, many] = [20, 400].map(|workers| {
        let swarm = swarm_with(&OTHERS);
        for number in 1..workers {
            send(&swarm.mailbox("coder"), &note("a"));
            fs::read(swarm.mailbox("a").join(format!("inbox/next@w{number}"))).unwrap();
        }
        swarm
    });
    let rows = Samples::interleaved(SAMPLES, [&|| cycle(&few, "a"), &|| cycle(&many, "a")]);
    print_table(["Send, claim and complete among 20 busy workers", "Among 400"], &rows);

    let [new, old] = [0, 50_000].map(|sent| {
        let swarm = swarm_with(&OTHERS);
        swarm.sh("handoff-fs unmount");
        fill_sent(&swarm.mailbox("coder"), sent);
        swarm
    });
    let unmounted = |swarm: &Swarm| {
        fs::write(swarm.root.join("draft"), note("a")).unwrap();
        run(swarm, &["send", "draft"])
    };
    let rows = Samples::interleaved(300, [&|| unmounted(&new), &|| unmounted(&old)]);
    print_table(["`send` with no daemon", "The same, after 50,000"], &rows);
}

fn outcomes() {
    let [few, many] = [100, 50_000].map(|count| {
        let swarm = swarm_with(&OTHERS);
        swarm.sh("handoff-fs unmount");
        fill_sent(&swarm.mailbox("coder"), count);
        fill(&swarm.mailbox("a"), 0, count);
        swarm.sh("handoff-fs mount");
        swarm
    });
    let status = |swarm: &Swarm| {
        timed(|| {
            assert_eq!(fs::read_to_string(swarm.mailbox("coder").join("sent/status")).unwrap().lines().count(), 101)
        })
    };
    let rows = Samples::interleaved(400, [&|| status(&few), &|| status(&many)]);
    print_table(["`sent/status` after 100 handoffs", "After 50,000"], &rows);

    let until_heard = |name: &str| {
        send(&many.mailbox("coder"), &note("a"));
        let wait = many.mailbox("coder").join("sent").join(name);
        let sender = thread::spawn(move || fs::read(wait).map(|_| Instant::now()).unwrap());
        thread::sleep(Duration::from_millis(5));
        claim_and_complete(&many.mailbox("a"));
        let ended = Instant::now();
        sender.join().unwrap().saturating_duration_since(ended)
    };
    let rows = Samples::interleaved(200, [&|| until_heard("wait@last"), &|| until_heard("wait")]);
    print_table(["From a completion until `sent/wait@last` has given it", "The same for `sent/wait`"], &rows);
}

fn agents() {
    let swarm = swarm_with(&OTHERS);
    let event = swarm.root.join("event");
    fs::write(&event, format!(r#"{{"cwd": "{}", "session_id": "s"}}"#, swarm.root.display())).unwrap();
    let hook = || {
        let mut command = Command::new(BINARY);
        command.args(["hook", "claude", "PostToolUse"]).stdin(fs::File::open(&event).unwrap());
        timed(|| assert!(command.output().unwrap().stdout.is_empty()))
    };
    // Opening the pipe returns when the command has opened its other end.
    swarm.sh("mkfifo started; handoff-fs run a -- cp /dev/null \"$PWD/started\" > /dev/null &");
    let until_started = || {
        thread::sleep(Duration::from_millis(20));
        send(&swarm.mailbox("coder"), &note("a"));
        timed(|| drop(fs::read(swarm.root.join("started")).unwrap()))
    };
    let rows = Samples::interleaved(200, [&hook, &until_started]);
    assert!(swarm.sh("handoff-fs status").contains("coder working"));
    print_table(["A hook with nothing to say", "From a delivery until the command of `run` is running"], &rows);
}

fn history(scale: usize) {
    let (empty, full) = (swarm_with(&OTHERS), swarm_with(&OTHERS));
    let (waiting, completed) = (10_000 * scale, 50_000 * scale);
    full.sh("handoff-fs unmount");
    fill(&full.mailbox("a"), waiting, completed);
    let mount = || {
        full.sh("handoff-fs unmount");
        run(&full, &["mount"])
    };
    let [mounting] = Samples::interleaved(5, [&mount]);
    let memory = megabytes(&full);
    let rows = Samples::interleaved(SAMPLES, [&|| cycle(&empty, "a"), &|| cycle(&full, "a")]);
    print_table(
        ["Send, claim and complete", &format!("The same, with {waiting} waiting and {completed} completed")],
        &rows,
    );
    println!("\nWith that history: mount {:.0} ms, {memory:.1} MB resident", mounting.median());
    for arguments in [&["status"][..], &["doctor"], &["trace"], &["trace", "task-7"]] {
        let [samples] = Samples::interleaved(3, [&|| run(&full, arguments)]);
        println!("- `{}`: {:.0} ms", arguments.join(" "), samples.median());
    }
}
