//! What `run` costs: for each task in a large repository, while it waits, with many roles, and confined.

use std::thread;
use std::time::Duration;

use crate::support::{Swarm, eventually};
use crate::timing::{Samples, print_table, timed};
use crate::{status_field, swarm_with};

const ROLES: usize = 200;

pub fn run() {
    large_repository();
    for mode in ["mount", "unmount"] {
        many_roles(mode);
    }
}

/// Times tasks that do nothing, from the start of the first to that of the last, so that `run`'s start-up is left out.
pub fn confinement() {
    const TASKS: u32 = 21;
    for roles in [3, ROLES] {
        let members: Vec<String> = (1..roles).map(|number| format!("m{number}")).collect();
        let swarm = swarm_with(&members.iter().map(String::as_str).collect::<Vec<_>>());
        // Each entry beside a hidden one needs a rule, so give the home directory as many as a real one has.
        swarm.sh("mkdir -p ~/{.ssh,.aws,.config/gh,notes} ~/dir{1..100} ~/.config/dir{1..50}");
        let task = |is_confined: bool| {
            swarm.sh(&format!(
                "settings <<< 'run = {{ confine = {is_confined}, writable = [\"~/notes\"] }}'; : > $NOTES/times"
            ));
            swarm.sh(&format!("give m1 $(seq {TASKS})"));
            swarm.sh("handoff-fs run m1 --until-idle -- sh -c 'date +%s%N >> ~/notes/times'");
            let nanos = swarm.sh("echo $(($(tail -1 $NOTES/times) - $(head -1 $NOTES/times)))");
            Duration::from_nanos(nanos.trim().parse().unwrap()) / (TASKS - 1)
        };
        let rows: [Samples; 2] = Samples::alternating(15, [&|| task(false), &|| task(true)]);
        print_table([&format!("A task among {roles} roles, not confined"), "Confined"], &rows);
    }
}

fn large_repository() {
    const TASKS: u32 = 10;
    let swarm = swarm_with(&["a", "b"]);
    swarm.sh("for dir in {1..200}; do mkdir $dir; for file in {1..100}; do echo $dir $file > $dir/$file; done; done");
    swarm.sh("git -c gc.auto=0 add -A; git -c gc.auto=0 commit -qm many; git branch even; commit 1/1; git branch odd");
    swarm
        .sh("for role in a b; do git -C .worktrees/$role merge -q main; sleep 1; git -C .worktrees/$role status; done");
    let each =
        |script: &str| format!("for n in $(seq {}); do for commit in even odd; do {script}; done; done", TASKS / 2);
    let bare = || {
        let script = each("git checkout -q -B task $commit && git status -s");
        timed(|| drop(swarm.sh(&format!("cd .worktrees/b; {script}")))) / TASKS
    };
    let tasks = |commit: &str, command: &str| {
        swarm.sh(&each(&format!("handoff-fs send --to a --task t --commit {commit}")));
        timed(|| drop(swarm.sh(&format!("handoff-fs run a --until-idle -- {command}")))) / TASKS
    };
    let rows = Samples::interleaved(
        9,
        [&bare, &|| tasks("odd", "true"), &|| tasks("$commit", "true"), &|| tasks("$commit", "touch left")],
    );
    let names = [
        "`git checkout` and `git status`",
        "A task on the same commit as the last",
        "On another commit",
        "On another commit, leaving an uncommitted file",
    ];
    print_table(names, &rows);
}

fn many_roles(mode: &str) {
    let members: Vec<String> = (1..=ROLES).map(|number| format!("m{number}")).collect();
    let swarm = swarm_with(&members.iter().map(String::as_str).collect::<Vec<_>>());
    swarm.sh(&format!("settings <<'END'\npools.crew = {members:?}\ntasks.stale_after = '30m'\nEND\nhandoff-fs {mode}"));
    swarm.sh("mkdir ~/started; echo 'touch ~/started/$SWARMFORGE_ROLE; exec sleep 600' > ~/agent");
    swarm.sh("ulimit -n 1024; handoff-fs run crew -- sh ~/agent > ~/said 2>&1 & echo $! > ~/run.pid");
    report(&swarm, &format!("{ROLES} idle roles, after `{mode}`"));
    let took = timed(|| {
        (0..ROLES).for_each(|_| drop(swarm.sh("handoff-fs --as human send --to crew -m job")));
        eventually("all have started", || swarm.sh("sleep 0.2; ls ~/started | wc -l").trim() == ROLES.to_string());
    });
    report(&swarm, &format!("Each with a task, all started within {:.0} s", took.as_secs_f64()));
    let keepers = "$(pgrep -P $(cat ~/run.pid) | sed 's|.*|/proc/&/smaps_rollup|')";
    println!("- Their keepers together: {:.1} MB", status_field(&swarm, "^Pss", keepers) / 1024.0);
    assert_eq!(swarm.sh("stop_run; grep warning ~/said; true"), "");
}

fn report(swarm: &Swarm, what: &str) {
    let field = |name: &str, files: &str| status_field(swarm, name, &format!("/proc/$(cat ~/run.pid)/{files}"));
    thread::sleep(Duration::from_secs(5));
    let before = field("ctxt_switches", "task/*/status");
    thread::sleep(Duration::from_secs(40));
    let wake_ups = field("ctxt_switches", "task/*/status") - before;
    let descriptors = swarm.sh("ls /proc/$(cat ~/run.pid)/fd | wc -l");
    let megabytes = field("VmHWM", "status") / 1024.0;
    println!("- {what}: {wake_ups} wake-ups in 40 s, {} descriptors, at most {megabytes:.1} MB", descriptors.trim());
}
