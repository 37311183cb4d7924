//! Shells that send, read and wait while the daemon is killed again and again, and its mounts stay.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Swarm, eventually};
use crate::{handoffs_in, messages_in};

/// Each way of sending has a loop, which notes the exit code of each message. `cat` and `mv` never try again.
const SENDERS: &str = r#"
by_bash() { cat ~/$1 > outbox/$2; }
by_dash() { dash -c "cat ~/$1 > outbox/$2"; }
by_mv() { cp ~/$1 outbox/tmp/$2 && mv outbox/tmp/$2 outbox/$2; }
by_send() { handoff-fs send < ~/$1; }
for way in bash dash mv send; do
    (
        cd "$(mailbox coder)"
        for ((n = 0; ; n++)); do
            [ ! -e ~/stop ] || break
            { note QA $way-$n; printf '\nabout %s\nthe end\n' $way-$n; } > ~/$way
            by_$way $way $way-$n > /dev/null
            echo $way-$n $? >> ~/sent
            sleep 0.01
        done
        touch ~/ended-$way
    ) 2>> ~/errors &
done
"#;

/// Each way of reading has a loop, which notes each task that it has ended with success.
const READERS: &str = r#"
by_mv() { cat inbox/wait@mv > ~/read-mv && mv "$(sed -n 's/^TASK: //p' ~/read-mv)" inbox/completed/; }
by_file() { cat inbox/wait@file > ~/read-file && echo "read by file" | cat > inbox/done@file; }
by_command() { handoff-fs next --wait --worker command > ~/read-command && handoff-fs done --worker command; }
for way in mv file command; do
    (
        cd "$(mailbox QA)"
        until grep -qs '^about last' ~/read-$way; do
            by_$way > /dev/null
            echo $? $(grep -c '^the end$' ~/read-$way) $(sed -n 's/^about //p' ~/read-$way) $way >> ~/read
        done
        touch ~/ended-reader-$way
    ) 2>> ~/errors &
done
cd "$(mailbox cleaner)"
{ until cat inbox/wait@one; do :; done; echo "exit 0"; } > ~/waited-cat 2> ~/wait-errors &
{ handoff-fs next --wait --worker two; echo "exit $?"; } > ~/waited-command 2>&1 &
"#;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kernel {
    Resends,
    Aborts,
}

fn kill_under_load(kills: usize, kernel: Kernel) {
    let swarm = Swarm::mounted_in(&std::env::temp_dir(), &["QA", "cleaner"]);
    if kernel == Kernel::Aborts {
        swarm.sh("handoff-fs unmount; as_on_an_old_kernel; handoff-fs mount");
    }
    let list_mounts = || swarm.sh("grep \"$PROJECT/\" /proc/self/mountinfo");
    let mounts = list_mounts();
    swarm.sh(&format!("{SENDERS}{READERS}"));
    let pid_file = swarm.root.join(".swarmforge/daemon/handoffd.pid");
    let daemon = || Pid::from_raw(fs::read_to_string(&pid_file).unwrap().trim().parse().unwrap()).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for kill in 1..=kills {
        if kill % 100 == 0 {
            swarm.sh("kill -9 $(holder_pid); eventually pgrep -P $(daemon_pid) -f '^handoff-fs hold '");
            swarm.sh("eventually is_blocked $(holder_pid)");
        }
        thread::sleep(Duration::from_micros(random.u64(..20_000)));
        let pid = daemon();
        kill_process(pid, Signal::KILL).unwrap();
        eventually("another daemon serves", || daemon() != pid);
    }
    swarm.sh("touch ~/stop; for way in bash dash mv send; do eventually test -e ~/ended-$way; done");
    swarm.sh("for _ in 1 2 3; do { note QA last 99; printf '\\nabout last\\nthe end\\n'; } | handoff-fs send; done");
    swarm.sh("for way in mv file command; do eventually test -e ~/ended-reader-$way; done");
    swarm.sh("post cleaner a; post cleaner b; for way in cat command; do eventually grep -q ^exit ~/waited-$way; done");
    let waits = swarm.sh("tail -qn1 ~/waited-cat ~/waited-command | xargs");
    assert_eq!(waits, "exit 0 exit 0\n", "{}", swarm.sh("cat ~/waited-*"));
    let aborted_waits = swarm.sh("sed '/Input.output error/d' ~/wait-errors");
    assert_eq!(aborted_waits.is_empty(), kernel == Kernel::Resends, "{aborted_waits}");
    assert_eq!(list_mounts(), mounts);
    swarm.sh("handoff-fs unmount");
    check_mail(&swarm);
    println!("{kills} kills\n{}", swarm.sh("awk '{ print substr($1, 1, 2), $2 }' ~/sent | sort | uniq -c"));
}

fn check_mail(swarm: &Swarm) {
    let errors = swarm.sh("sed 's/[0-9]\\+/N/g' ~/errors | sort | uniq -c");
    let inbox = swarm.mailbox("QA").join("inbox");
    assert_eq!(swarm.sh("cd \"$(mailbox QA)\"; find inbox/new inbox/in_process failed -type f"), "");
    assert!(handoffs_in(&inbox.join("completed")).iter().all(|text| text.ends_with("\nthe end\n")));
    let mut held = BTreeMap::<String, usize>::new();
    messages_in(&inbox.join("completed")).into_iter().for_each(|message| *held.entry(message).or_default() += 1);
    assert_eq!(held.remove("last"), Some(3));

    // How many calls have failed although they took effect.
    let mut misreported = 0;
    for line in swarm.sh("cat ~/sent").lines() {
        let (message, code) = line.split_once(' ').unwrap();
        let kept = fs::read_to_string(swarm.mailbox("coder").join("failed").join(message)).ok();
        let copies = held.remove(message).unwrap_or(0);
        let is_right = match (message.split('-').next().unwrap(), code, copies) {
            (_, "0", 1) => kept.is_none(),
            // dash ignores an error from its own `close`, so the text has to be in `failed/`.
            ("dash", "0", 0) => kept.is_some_and(|text| text.ends_with("\nthe end\n")),
            ("send", ..) | (_, "0", _) => false,
            (_, _, 0) => true,
            (_, _, 1) => {
                misreported += 1;
                kept.is_none()
            }
            _ => false,
        };
        assert!(is_right, "{message} has exit code {code} and {copies} copies\n{errors}");
    }
    assert_eq!(held, BTreeMap::new(), "mail that nobody sent");

    let read = swarm.sh("grep -v ' last ' ~/read");
    let (ended, failed): (Vec<&str>, Vec<&str>) = read.lines().partition(|line| line.starts_with("0 "));
    assert!(ended.iter().all(|line| line.starts_with("0 1 ")), "a task was read in part");
    let messages: BTreeSet<_> = ended.iter().map(|line| line.split(' ').nth(2)).collect();
    assert_eq!(messages.len(), ended.len(), "a task was ended twice");
    assert!(failed.iter().all(|line| !line.ends_with(" command")), "{failed:?}\n{errors}");
    misreported += messages_in(&inbox.join("completed")).len() - 3 - ended.len();
    // That is allowed only where the kernel has ended a call by itself, and so has not sent it again.
    let ended_by_kernel = swarm.sh("grep -c 'Input.output error\\|connection abort' ~/errors || true");
    assert!(misreported <= ended_by_kernel.trim().parse().unwrap(), "{misreported} calls: {failed:?}\n{errors}");
    println!("{} tasks ended, {} reads failed, {misreported} misreported\n{errors}", ended.len(), failed.len());
}

#[test]
fn through_a_thousand_kills_no_mail_is_lost_or_doubled_and_no_call_hangs() {
    kill_under_load(1000, Kernel::Resends);
}

#[test]
fn the_same_holds_on_a_kernel_that_cannot_send_requests_again() {
    kill_under_load(200, Kernel::Aborts);
}
