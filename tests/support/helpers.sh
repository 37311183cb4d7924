# shellcheck shell=bash
# Functions for every shell that a test runs.

# shellcheck source=tests/support/swarmforge.sh
. "$REPOSITORY/tests/support/swarmforge.sh"
# shellcheck source=tests/support/board.sh
. "$REPOSITORY/tests/support/board.sh"
# shellcheck source=tests/support/machines.sh
. "$REPOSITORY/tests/support/machines.sh"
# shellcheck source=tests/support/run.sh
. "$REPOSITORY/tests/support/run.sh"

# mailbox ROLE
mailbox() {
    local tables=("$PROJECT/.swarmforge/roles.tsv")
    [ ! -e "$FAR/.swarmforge/roles.tsv" ] || tables+=("$FAR/.swarmforge/roles.tsv")
    echo "$(awk -F '\t' -v role="$1" '$1 == role { print $3; exit }' "${tables[@]}")/.swarmforge/handoffs"
}

# note TO MESSAGE [PRIORITY]: prints a draft.
note() {
    printf 'type: note\nto: %s\npriority: %s\nmessage: %s\n' "$1" "${3:-50}" "$2"
}

# post TO MESSAGE [PRIORITY]: sends a note from coder.
post() {
    if [ -n "${NO_MOUNTS:-}" ]; then
        note "$@" | handoff-fs -C "$PROJECT" send >/dev/null
    else
        note "$@" | cat >"$PROJECT/.swarmforge/handoffs/outbox/draft"
    fi
}

# finished NUMBER TO MESSAGE: prints a handoff from coder as another tool would seal it.
finished() {
    printf 'id: 20260615T140531Z_%06d_from_coder\nfrom: coder\nto: %s\npriority: 50\ntype: note\n' "$1" "$2"
    printf 'message: %s\ncreated_at: 2026-06-15T14:05:31Z\n\n%s\n' "$3" "$3"
}

# held ROLE: prints the folder and the subject of each handoff that the role has, in order.
held() (
    cd "$(mailbox "$1")" || exit
    find inbox failed -name '*.handoff' | sort | while read -r file; do
        echo "$(dirname "$file" | sed 's/batch_.*/batch/') $(sed -n '/^$/q; s/^\(message\|task\): //p' "$file")"
    done
)

# holds ROLE TEXT: whether a line of `held` has the text.
holds() {
    held "$1" 2>/dev/null | grep -qF -- "$2"
}

# eventually COMMAND...: runs it until it succeeds. The test's own limit ends a wait in vain.
eventually() {
    until "$@" >/dev/null 2>&1; do sleep 0.02; done
}

not() {
    ! "$@"
}

# says TEXT COMMAND...: whether the output has the text, however its lines are broken.
says() {
    "${@:2}" 2>&1 | tr -s ' \n' ' ' | grep -qF -- "$1"
}

is_mounted() {
    grep -qF " $(mailbox "$1") " /proc/self/mountinfo
}

daemon_pid() {
    cat "$PROJECT/.swarmforge/daemon/handoffd.pid"
}

# The holder is the daemon's parent, unless the daemon has had to start another.
holder_pid() {
    pgrep -P "$(daemon_pid)" -f '^handoff-fs hold ' || ps -o ppid= -p "$(daemon_pid)" | xargs
}

# freeze PID: stops a process, and waits for all its threads. A FUSE call that one of them still took could never end.
freeze() {
    kill -STOP "$1" && eventually not grep -q '^State:.[RSD]' /proc/"$1"/task/*/status
}

# Kills the daemon, and waits for the next.
crash() {
    local pid
    pid=$(daemon_pid)
    kill -9 "$pid" && eventually not grep -qx "$pid" "$PROJECT/.swarmforge/daemon/handoffd.pid"
}

# Kills the daemon and its holder, so that neither can replace the other.
kill_both() {
    local daemon holder
    daemon=$(daemon_pid) holder=$(holder_pid)
    kill -STOP "$daemon" && kill -9 "$holder" "$daemon"
    eventually flock --nonblock "$PROJECT/.git" true
}

# Makes the daemons that this shell starts meet a kernel that cannot send requests again, as before Linux 6.9.
as_on_an_old_kernel() {
    cc -shared -fPIC -o "$HOME/no-resend.so" "$REPOSITORY/tests/support/no-resend.c" && export LD_PRELOAD=$HOME/no-resend.so
}

# is_blocked PID: whether the process sleeps in a call to a FUSE daemon or, if it is one of our commands, in `poll`.
is_blocked() {
    grep -q 'request_wait_answer\|fuse\|poll' "/proc/$1/wchan"
}

# waits_in_fuse PID: whether any thread of the process awaits an answer from a FUSE daemon.
waits_in_fuse() {
    grep -q request_wait_answer /proc/"$1"/task/*/wchan
}

# settings: writes standard input to the settings file, and has the daemon read it.
settings() {
    mkdir -p "$PROJECT/swarmforge" && cat >"$PROJECT/swarmforge/handoff-fs.toml" && handoff-fs mount >/dev/null
}

# add_role ROLE WORKTREE
add_role() {
    printf '%s\t%s\t%s\tswarmforge-%s\t%s\tnone\n' "$1" "$1" "$2" "$1" "$1" >>"$PROJECT/.swarmforge/roles.tsv"
}

# The test's own server, never the tester's.
tmux() {
    command tmux -u -f /dev/null -S "$HOME/tmux" "$@"
}

# pane SESSION: starts a session that records what is typed into it in ~/SESSION.
pane() {
    touch "$HOME/$1"
    tmux new-session -d -s "$1" "cat >>'$HOME/$1'"
    echo "$HOME/tmux" >"$PROJECT/.swarmforge/tmux-socket"
}

# typed SESSION [COUNT]: waits for that many wake-ups, and prints all that were typed.
typed() {
    until [ "$(grep -c . "$HOME/$1")" -ge "${2:-1}" ]; do sleep 0.02; done
    grep . "$HOME/$1"
}

clean_up() {
    [ ! -S "$HOME/tmux" ] || tmux kill-server
    [ ! -d "$FAR/.swarmforge" ] || far unmount
    handoff-fs down
}

# review TO [TASK]: prints a draft that hands over HEAD.
review() {
    printf 'type: git_handoff\nto: %s\npriority: 50\ntask: %s\ncommit: HEAD\n' "$1" "${2:-cave}"
}

# stick ROLE: holds the lock of a mailbox until `unstick`, as a suspended command would. It mounts the swarm afresh.
stick() {
    handoff-fs unmount
    (
        exec 9<"$(mailbox "$1")"
        handoff-fs mount >/dev/null 9<&- && flock 9 && touch "$HOME/stuck" && eventually not test -e "$HOME/stuck"
    ) &
    eventually test -e "$HOME/stuck"
}

unstick() {
    rm "$HOME/stuck"
}

# fire PROGRAM EVENT ROLE [FIELDS]: calls a hook as the program would, in the role's worktree.
fire() {
    printf '{"cwd": "%s", "session_id": "%s"%s}' "$(mailbox "$3")/../.." "${SESSION:-s-1}" "${4:+, $4}" | handoff-fs hook "$1" "$2"
}

# without sockets|pidfds COMMAND...: runs it where those system calls are refused.
without() {
    python3 -B "$REPOSITORY/tests/support/without.py" "$@"
}

# killed_at_sync N COMMAND...: runs it quietly, and kills it at its Nth fsync. Succeeds if it ends before that.
killed_at_sync() {
    bash -c 'strace -o /dev/null -e trace=fsync -e "inject=fsync:signal=KILL:when=$0" "$@"; exit $?' "$@" >/dev/null 2>&1
}
