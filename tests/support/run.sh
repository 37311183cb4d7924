# shellcheck shell=bash
# Functions for the tests of `run`, and for the shell scripts that stand in for its agents.

# agent: writes standard input to ~/agent. There $input is all that it was given, and $task the name of its task.
agent() {
    {
        cat <<'END'
input=$(cat)
task=$(sed -n 's/^TASK_NAME: //p' <<<"$input" | tail -1)
END
        cat
    } >"$HOME/agent"
}

# night [ROLE...]: runs ~/agent until the roles are idle. What `run` prints is added to ~/said.
night() {
    handoff-fs run "$@" --until-idle -- bash "$HOME/agent" >>"$HOME/said" 2>&1 || [ $? = 3 ]
}

# serve [ROLE...]: the same in the background, until `stop_run`.
serve() {
    handoff-fs run "$@" -- bash "$HOME/agent" >>"$HOME/said" 2>&1 &
    echo $! >"$HOME/run.pid"
    disown
}

# stop_run [SIGNAL]
stop_run() {
    kill "-${1:-TERM}" "$(cat "$HOME/run.pid")"
    eventually not is_alive "$(cat "$HOME/run.pid")"
}

is_alive() {
    grep -qs '^State:.[^Z]' "/proc/$1/status"
}

# give ROLE TASK...: sends each task as the person.
give() {
    local task
    for task in "${@:2}"; do handoff-fs --as human send --to "$1" --task "$task" -m "$task" >/dev/null; done
}

# commit FILE [TEXT]: writes the file, and commits all that git sees.
commit() {
    echo "${2:-$1}" >"$1" && git add -A && git commit -qm "$1"
}

# give_change ROLE TASK FILE [TEXT]: commits the file on a new branch, and sends that commit as the person.
give_change() {
    git checkout -q -b "$2" && commit "$3" "${4:-$2}" && git checkout -q - &&
        handoff-fs --as human send --to "$1" --task "$2" --commit "$2" >/dev/null
}

# hop TASK KEY [NUMBER]: prints a key of the task's first hop, or of another. A list takes one line for each item.
hop() {
    handoff-fs trace "$1" --json | python3 -c '
import json, sys
value = json.load(sys.stdin)["hops"][int(sys.argv[2])][sys.argv[1]]
print(*value if isinstance(value, list) else [value], sep="\n")' "$2" "${3:-0}"
}

# is_task TASK STATE
is_task() {
    [ "$(hop "$1" state)" = "$2" ]
}

# files_of REVISION: on one line.
files_of() {
    git ls-tree -r --name-only "$1" | xargs
}

# first_time NAME: succeeds once for each name.
first_time() {
    mkdir "$HOME/once-$1" 2>/dev/null
}

collect_garbage() {
    git reflog expire --expire=now --all && git gc -q --prune=now
}

kept_refs() {
    git for-each-ref --format='%(refname:lstrip=2)' "refs/handoff-fs/${1:-}"
}

# A swarm for confined agents, in the current test's project: every role has a worktree, and `claude` is the agent.
# Stand-ins may write to $NOTES. More lines for [run], or more tables, come on standard input.
NOTES=$HOME/notes
confined_swarm() {
    mkdir -p "$NOTES" "$HOME/bin" && handoff-fs role add coder >/dev/null &&
        { printf '[run]\nagent = "claude"\nwritable = ["~/notes"]\n' && cat; } | settings
}

# stand_in PROGRAM: as `agent`, but the script takes the place of that program.
stand_in() {
    agent && { echo '#!/bin/bash' && cat "$HOME/agent"; } >"$HOME/bin/$1" && chmod +x "$HOME/bin/$1"
}

# run_agents [ROLE...], serve_agents [ROLE...]: as `night` and `serve`, but they start what the settings name.
run_agents() {
    PATH=$HOME/bin:$PATH handoff-fs run "$@" --until-idle >>"$HOME/said" 2>&1 || [ $? = 3 ]
}

serve_agents() {
    PATH=$HOME/bin:$PATH handoff-fs run "$@" >>"$HOME/said" 2>&1 &
    echo $! >"$HOME/run.pid"
    disown
}

# probe: runs each line of standard input, and notes in $NOTES/probes whether it has worked.
probe() {
    local line
    while read -r line; do
        if (eval "$line") </dev/null >&2; then echo "yes: $line"; else echo "no: $line"; fi >>"$NOTES/probes"
    done
}

# first_try NAME: as `first_time`, for a confined stand-in.
first_try() {
    mkdir "$NOTES/once-$1" 2>/dev/null
}

# claude_result [FIELDS]: prints the last report of Claude Code, for 1,000 tokens in, 50 out and 25 cents.
claude_result() {
    printf '{"type": "result", "total_cost_usd": 0.25, "usage": {"input_tokens": 1000, "output_tokens": 50}%s}\n' "${1:+, $1}"
}

# claude_limit [RESET]: prints its reports of a usage limit, which resets at that time in Unix seconds.
claude_limit() {
    [ -z "${1:-}" ] || printf '{"type": "rate_limit_event", "rate_limit_info": {"status": "rejected", "resetsAt": %s}}\n' "$1"
    echo '{"type": "result", "is_error": true, "api_error_status": 429, "result": "No more today"}'
}

# problems: prints the `!` lines of `status`.
problems() {
    handoff-fs status | sed -n 's/^! //p'
}

# ask ROLE TASK [FLAG...]: sends a task as coder.
ask() {
    handoff-fs --as coder send --to "$1" --task "$2" -m "$2" "${@:3}" >/dev/null
}

# work ROLE [SCRIPT]: waits for the role's next task, and ends it with `done` or the script.
work() {
    (cd "$(mailbox "$1")/../.." && handoff-fs next --wait >"$HOME/task" && eval "${2:-handoff-fs done}" >/dev/null)
}

# states [ROLE]: prints the task and the state of all that coder, or the role, has sent.
states() {
    handoff-fs --as "${1:-coder}" sent --json | python3 -c '
import json, sys
print(", ".join("{task} {state}".format(**it) for it in json.load(sys.stdin)["outcomes"]))'
}

# states_become TEXT [ROLE]
states_become() {
    eventually says "$1" states "${2:-coder}"
}

# with_land [CHECK]: adds `land`. More lines for [land], or more tables, come on standard input.
with_land() {
    echo swarmforge >>"$PROJECT/.git/info/exclude"
    { printf '[land]\nbranch = "swarm"\ncheck = ["sh", "-c", %s]\n' "'''${1:-true}'''" && cat; } | settings
}

# run_pid ROLE
run_pid() {
    handoff-fs status --json | python3 -c '
import json, sys
print(*(it["run_pid"] for it in json.load(sys.stdin)["roles"] if it["role"] == sys.argv[1]))' "$1"
}

# Prints the pid of the supervisor of `up`, if there is one.
up_pid() {
    lsof -t "$PROJECT/.git/handoff-fs/up.lock" 2>/dev/null
}
