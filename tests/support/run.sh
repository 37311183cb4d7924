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
