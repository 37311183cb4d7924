# shellcheck shell=bash
# The file operations of SwarmForge's scripts, in their order. Each runs in a mailbox, and never syncs.

# their_send TO MESSAGE: as swarm_handoff.sh does for coder.
their_send() {
    local number id name
    until mkdir sequence.lock 2>/dev/null; do sleep 0.01; done
    number=$(printf %06d $((10#$(cat sequence 2>/dev/null || echo 0) + 1)))
    echo "$number" >sequence
    rmdir sequence.lock
    id=$(date -u +%Y%m%dT%H%M%SZ)_${number}_from_coder
    name=50_${id}_to_${1//,/_}.handoff
    finished 0 "$1" "$2" | sed "1s/.*/id: $id/" >"outbox/tmp/$name.tmp"
    mv "outbox/tmp/$name.tmp" "outbox/$name"
}

# their_restamp_start FILE HEADER: all of a restamp but its last step. Prints the temporary's path.
their_restamp_start() {
    local temporary
    temporary=$(mktemp "$(dirname "$1")/.headers.XXXXXX") &&
        { sed "/^\$/,\$d; /^$2: /d" "$1" && date -u "+$2: %FT%T.%NZ" && sed -n '/^$/,$p' "$1"; } >"$temporary" &&
        rm "$1" && echo "$temporary"
}

their_restamp() {
    local temporary
    temporary=$(their_restamp_start "$1" "$2") && [ ! -e "$1" ] && mv "$temporary" "$1"
}

# their_move FILE DIR
their_move() {
    [ ! -e "$2/${1##*/}" ] && mv "$1" "$2/"
}

# their_next [BATCH]: claims the first handoff, or all of them into the batch.
their_next() {
    local file dir=inbox/in_process${1:+/$1}
    [ $# -eq 0 ] || mkdir "$dir" || return
    for file in inbox/new/*.handoff; do
        their_move "$file" "$dir" && their_restamp "$dir/${file##*/}" dequeued_at || return
        [ $# -eq 1 ] || break
    done
}

# their_done [BATCH]
their_done() {
    local file from=inbox/in_process${1:+/$1} to=inbox/completed${1:+/$1}
    [ $# -eq 0 ] || mkdir "$to" || return
    for file in "$from"/*.handoff; do
        their_restamp "$file" completed_at && their_move "$file" "$to" || return
    done
    [ $# -eq 0 ] || rmdir "$from"
}

# their_delivery RECIPIENT: one round of handoffd.
their_delivery() {
    local file
    for file in outbox/*.handoff; do
        sed "/^to: /a recipient: $1" "$file" >"$(mailbox "$1")/inbox/new/${file##*/}" && mv "$file" sent/ || return
    done
}

# their_daemon: starts a process that looks like handoffd, and records its pid.
their_daemon() {
    printf '#!/bin/sh\nwhile sleep 0.1; do :; done\n' >"$HOME/handoffd.bb"
    chmod +x "$HOME/handoffd.bb"
    "$HOME/handoffd.bb" "$PROJECT" >/dev/null 2>&1 &
    echo $! >"$PROJECT/.swarmforge/daemon/handoffd.pid"
    echo $! >"$HOME/handoffd.pid"
    eventually grep -q handoffd "/proc/$!/comm"
}

# A process that has ended may linger unreaped.
their_daemon_runs() {
    grep -qs '^State:.[^Z]' "/proc/$(cat "$HOME/handoffd.pid")/status"
}
