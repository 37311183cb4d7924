# shellcheck shell=bash
# A second machine, which is a clone in ~/far, and a real NATS server between the two.

FAR=$HOME/far

far() {
    handoff-fs -C "$FAR" "$@"
}

# An address of the loopback device that is this test's alone, so the usual port is free on it.
server_host() {
    [ -e "$HOME/host" ] || echo "127.$((($$ >> 16) + 1)).$(($$ >> 8 & 255)).$(($$ & 255))" >"$HOME/host"
    cat "$HOME/host"
}

# second_machine [MORE SETTINGS]: sets it up with `builder` and the pool `crew`, and starts neither server nor relay.
second_machine() {
    settings <<END
${1:-}
[pools]
crew = ["crew-1", "crew-2"]

[relay]
url = "nats://$(server_host):4222"
swarm = "cave"
roles = ["coder", "QA", "builder", "crew"]
git_remote = "origin"
END
    git add swarmforge && git commit -qm settings
    git clone -q --bare . "$HOME/origin" && git remote add origin "$HOME/origin"
    git clone -q --no-local "$HOME/origin" "$FAR"
    far init builder crew:2 >/dev/null && far mount >/dev/null
}

# start PART [ARGUMENTS]: the `server`, or the relay of `near` or of `far`. Its output goes to ~/PART.log.
start() {
    local part=$1
    shift
    case $part in
    server) PATH=$PATH:/usr/sbin nats-server -a "$(server_host)" -js -sd "$HOME/jetstream" "$@" & ;;
    near) handoff-fs -C "$PROJECT" relay "$@" & ;;
    far) handoff-fs -C "$FAR" relay "$@" & ;;
    esac >>"$HOME/$part.log" 2>&1
    echo $! >"$HOME/$part.pid"
    disown
    [ "$part" != server ] || eventually bash -c ": </dev/tcp/$(server_host)/4222"
}

# stop PART...: with kill -9.
stop() {
    local part pid
    for part; do
        pid=$(cat "$HOME/$part.pid")
        kill -9 "$pid"
        eventually not grep -q '^State:.[^Z]' "/proc/$pid/status"
    done
}

# is_connected near|far
is_connected() {
    handoff-fs -C "$([ "$1" = far ] && echo "$FAR" || echo "$PROJECT")" status --json | grep -q '"relay":"connected"'
}

# two_machines [MORE SETTINGS]: all of it, running.
two_machines() {
    second_machine "$@" && start server && start near && start far
    eventually is_connected near && eventually is_connected far
}

# publish ROLE: puts standard input on the stream for that role, as any client of the server could.
publish() {
    python3 "$REPOSITORY/tests/support/nats.py" "$(server_host)" "handoff-fs.cave.$(printf %s "$1" | od -An -tx1 | tr -d ' \n').$RANDOM"
}

# in_stream: prints how many messages the server holds.
in_stream() {
    python3 "$REPOSITORY/tests/support/nats.py" "$(server_host)" "\$JS.API.STREAM.INFO.handoff-fs-cave" </dev/null |
        sed 's/.*"messages":\([0-9]*\).*/\1/'
}

handoff_refs() {
    git -C "$1" for-each-ref refs/handoffs | wc -l
}

# server_with SETTINGS [ARGUMENTS]: starts the server afresh with that configuration.
server_with() {
    [ ! -e "$HOME/server.pid" ] || stop server
    rm -rf "$HOME/jetstream"
    echo "$1" >"$HOME/server.conf" && start server -c "$HOME/server.conf" "${@:2}"
}

# server_behind slow|tls: starts the server behind such a line.
server_behind() {
    python3 -B "$REPOSITORY/tests/support/line.py" "$(server_host)" "$1" &
    disown
    start server -p 4223
}

# long_note TO BYTES: prints a draft with a body of that length.
long_note() {
    note "$1" long && echo && yes 'bats and more bats' | head -c "$2"
}
