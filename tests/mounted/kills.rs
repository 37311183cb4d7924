//! Kills `run` at each step of a task and of a landing, and checks that no work is lost, and that no more lands.

use crate::support::Swarm;

/// Stands in for git. It kills `run` at its Nth call: before the call, leaving git's lock, or after it.
const KILLING_GIT: &str = r#"#!/bin/sh
[ -z "$HANDOFF_FS_ATTEMPT" ] && [ "$PPID" = "$(cat ~/run.pid)" ] || exec "$REAL_GIT" "$@"
[ "$(flock ~/calls sh -c 'echo >> ~/calls; wc -l < ~/calls')" = "$KILL_AT" ] || exec "$REAL_GIT" "$@"
if [ "$WHEN" = before ]; then : > "$PROJECT/.git/$LOCK"; else "$REAL_GIT" "$@"; fi
kill -9 "$PPID"
"#;

/// The first attempt leaves work of every kind, and is interrupted. Each piece of work is a word in `~/written`.
const AGENT: &str = r#"
write() { echo "word-$$-$1" > "$1" && echo "word-$$-$1" >> ~/written; }
commit_word() { write "$1" && git add "$1" && git commit -qm "$1"; }
if ! first_time "$task"; then
    commit_word "second-$$"
    write "loose-$$"
    exit
fi
commit_word conflict
git merge other
write tracked
write untracked
kill -TERM "$(cat ~/run.pid)"
sleep 600
"#;

/// The person leaves work in the worktree, and `run` is started twice: for the first attempt, and for the second.
const ROUND: &str = r#"
task=$WHEN-$KILL_AT
(cd .worktrees/QA; for file in tracked notes; do echo "word-$task-$file" | tee -a ~/written > $file; done)
give QA $task
: > ~/calls
for attempt in 1 2; do
    PATH=~/bin:$PATH bash -c 'echo $$ > ~/run.pid; exec handoff-fs run QA --until-idle -- bash ~/agent' >> ~/said || break
done 2> /dev/null
handoff-fs run QA --until-idle -- bash ~/agent >> ~/said
handoff-fs run QA --until-idle -- bash ~/agent >> ~/said
handoff-fs --as human sent last | grep -c 'QA done'
git -C .worktrees/QA status -sb
wc -l < ~/calls
"#;

fn kill_at_each_step(when: &str) {
    let swarm = Swarm::empty_in(&std::env::temp_dir());
    swarm.sh("git init -q -b main; commit tracked; git checkout -q -b other; commit conflict; git checkout -q main");
    swarm
        .sh("handoff-fs init coder QA; commit newer; echo private > notes; git rev-parse main swarmforge-QA > ~/heads");
    swarm.sh(&format!("mkdir ~/bin; cat > ~/bin/git <<'END'\n{KILLING_GIT}END\nchmod +x ~/bin/git"));
    swarm.sh(&format!("agent <<'END'\necho $(ps -o ppid= $PPID) > ~/run.pid{AGENT}END"));
    let mut step = 1;
    loop {
        let said = swarm.sh(&format!(
            "export REAL_GIT=$(type -P git) WHEN={when} LOCK=worktrees/QA/index.lock KILL_AT={step}{ROUND}"
        ));
        let calls = said.strip_prefix("1\n## swarmforge-QA\n").and_then(|calls| calls.trim().parse::<u32>().ok());
        let calls = calls.unwrap_or_else(|| panic!("{when} call {step}:\n{said}{}", swarm.sh("tail ~/said")));
        if calls < step {
            break;
        }
        step += 1;
    }
    assert!(step > 50, "only {step} calls of git were seen");

    let kept = "git rev-list --objects --all | cut -d' ' -f1 | git cat-file --batch | grep -a '^word-' | sort -u";
    assert_eq!(swarm.sh(&format!("collect_garbage; sort -u ~/written | comm -23 - <({kept})")), "");
    assert_eq!(swarm.sh("git branch --format='%(refname:short)' | xargs"), "main other swarmforge-QA\n");
    assert_eq!(
        swarm.sh("git rev-parse main swarmforge-QA | cmp - ~/heads; git fsck --no-dangling; git status -s"),
        "?? notes\n"
    );
}

#[test]
fn no_work_is_lost_if_run_and_git_are_killed_before_any_call_of_git() {
    kill_at_each_step("before");
}

#[test]
fn no_work_is_lost_if_run_is_killed_after_any_call_of_git() {
    kill_at_each_step("after");
}

/// The check notes each commit that passes.
const LAND_SETTINGS: &str = r#"
tasks.max_attempts = 2
land.branch = "swarm"
land.check = ["sh", "-c", "! ls bad-* && git rev-parse HEAD >> ~/passed"]
land.then = ["sh", "-c", "git rev-parse swarm > ~/pushed"]
"#;

/// A commit that passes and one that does not, each of which needs a merge.
const LAND_ROUND: &str = r#"
give_change land good-$KILL_AT good-$KILL_AT; give_change land bad-$KILL_AT bad-$KILL_AT
: > ~/calls
(PATH=~/bin:$PATH bash -c 'echo $$ > ~/run.pid; exec handoff-fs run land --until-idle' >> ~/said; true) 2> /dev/null
handoff-fs run land --until-idle >> ~/said
for task in good bad; do handoff-fs --as human sent $task-$KILL_AT | grep -o 'land done: landed\|land failed: the check failed'; done
git rev-parse swarm | cmp - ~/pushed
wc -l < ~/calls
"#;

fn kill_land_at_each_step(when: &str) {
    let swarm = Swarm::empty_in(&std::env::temp_dir());
    swarm.sh("git init -q -b main; commit first; handoff-fs init coder; echo swarmforge >> .git/info/exclude");
    swarm.sh(&format!("mkdir swarmforge; cat > swarmforge/handoff-fs.toml <<'END'{LAND_SETTINGS}END"));
    swarm.sh(&format!("mkdir ~/bin; cat > ~/bin/git <<'END'\n{KILLING_GIT}END\nchmod +x ~/bin/git"));
    let mut step = 1;
    loop {
        let said = swarm.sh(&format!(
            "export REAL_GIT=$(type -P git) WHEN={when} LOCK=refs/heads/swarm.lock KILL_AT={step}{LAND_ROUND}"
        ));
        let calls = said.strip_prefix("land done: landed\nland failed: the check failed\n");
        let calls = calls.and_then(|calls| calls.trim().parse::<u32>().ok());
        if calls.unwrap_or_else(|| panic!("{when} call {step}:\n{said}{}", swarm.sh("tail ~/said"))) < step {
            break;
        }
        step += 1;
    }
    assert!(step > 40, "only {step} calls of git were seen");
    // The branch has moved once for each commit that passes, and only to commits that the check has seen.
    assert_eq!(swarm.sh("git reflog --format=%H swarm | tee ~/moves | wc -l"), format!("{step}\n"));
    assert_eq!(
        swarm.sh("grep -cvxFf ~/passed ~/moves; files_of swarm | xargs -n1 | grep -c good"),
        format!("0\n{step}\n")
    );
}

#[test]
fn a_commit_lands_once_and_only_if_it_passes_if_run_and_git_are_killed_before_any_call_of_git() {
    kill_land_at_each_step("before");
}

#[test]
fn a_commit_lands_once_and_only_if_it_passes_if_run_is_killed_after_any_call_of_git() {
    kill_land_at_each_step("after");
}
