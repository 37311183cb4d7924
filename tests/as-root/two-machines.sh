#!/bin/bash
# two-machines.sh [HANDOFFS] [SECONDS]: two clones and a hub, each in a network namespace, exchange mail while their
# relays, their daemons, the NATS server and the git remote are killed at random. Half way through, one machine is cut
# off for so many seconds. The default outlasts JetStream's duplicate window; a shorter cut shortens the window.
# shellcheck source=tests/as-root/common.sh
. "$(dirname "$0")/common.sh"
"$repository/mount-scripts/packages.sh" iproute2:ip nats-server python3
each=$((${1:-5000} / 2))
partition=${2:-130}
RANDOM=14
declare -A role=([near]=lead [far]=QA) other=([near]=far [far]=near) pid
hub=10.14.0.1

on() {
    nsenter --net="/run/netns/$1" "${@:2}"
}

# at MACHINE ARGUMENTS...: runs handoff-fs there.
at() {
    on "$1" handoff-fs -C "$disk/$1" "${@:2}"
}

# within SECONDS COMMAND...: runs it until it succeeds.
within() {
    local end=$((SECONDS + $1))
    until "${@:2}" >/dev/null 2>&1; do
        [ $SECONDS -lt $end ] || { at near status; at far status; tail "$scratch"/*.log; fail "still not: ${*:2}"; } >&2
        sleep 0.2
    done
}

start() {
    case $1 in
    server) nsenter --net=/run/netns/hub nats-server -a $hub -js -sd "$disk/jetstream" & ;;
    remote) nsenter --net=/run/netns/hub "$(git --exec-path)/git-daemon" --reuseaddr --export-all --enable=receive-pack --base-path="$disk" & ;;
    *) nsenter --net="/run/netns/$1" handoff-fs -C "$disk/$1" relay & ;;
    esac >>"$scratch/$1.log" 2>&1
    pid[$1]=$!
}

stop() {
    kill -9 "${pid[$1]}" || fail "$1 had ended by itself: $(tail -3 "$scratch/$1.log")"
    wait "${pid[$1]}" 2>/dev/null || true
}

make_machines() {
    mkdir -p /run/netns && mount -t tmpfs namespaces /run/netns
    ip netns add hub
    on hub ip link set lo up
    on hub ip link add switch up type bridge
    on hub ip address add $hub/24 dev switch
    git init -q --bare -b main "$disk/origin"
    git init -q -b main "$disk/near"
    mkdir "$disk/near/swarmforge"
    printf '[relay]\nurl = "nats://%s:4222"\nswarm = "cave"\nroles = ["lead", "QA"]\ngit_remote = "origin"\ntrusted_network = true\n' $hub >"$disk/near/swarmforge/handoff-fs.toml"
    (cd "$disk/near" && git add . && git commit -qm settings && git push -q "$disk/origin" main)
    git clone -q --no-local --origin first "$disk/origin" "$disk/far"
    local machine number=2
    for machine in near far; do
        ip netns add $machine
        on hub ip link add $machine up master switch type veth peer name wire netns $machine
        on $machine ip address add "10.14.0.$((number++))/24" dev wire
        on $machine ip link set wire up
        git -C "$disk/$machine" remote add origin "git://$hub/origin"
        at $machine init "${role[$machine]}" >/dev/null
        at $machine mount >/dev/null
        touch "$scratch/$machine."{sent,read}
    done
}

# Each tenth handoff has a new commit. The numbers that were acknowledged are written down.
send_all() {
    local number what
    for ((number = 1; number <= each; number++)); do
        what=(-m "n$number")
        if ((number % 10 == 0)); then
            echo $number >"$disk/$1/$1" && git -C "$disk/$1" add "$1" && git -C "$disk/$1" commit -qm $number
            what=(--task "n$number" --commit HEAD)
        fi
        if at "$1" send --to "${role[${other[$1]}]}" "${what[@]}" >/dev/null; then echo $number >>"$scratch/$1.sent"; fi
        # At this pace the other machine keeps up, so the kills find mail at every stage of its way.
        sleep 0.1
    done 2>>"$scratch/commands.log"
}

read_all() {
    local task number commit
    while [ ! -e "$scratch/over" ]; do
        task=$(at "$1" next --wait --json) || continue
        [[ $task =~ \"n([0-9]+)\" ]] || continue
        number=${BASH_REMATCH[1]}
        if [[ $task =~ \"commit\":\"([0-9a-f]+)\" ]]; then
            commit=${BASH_REMATCH[1]}
            [ "$(git -C "$disk/$1" show "$commit:${other[$1]}")" = "$number" ] || echo "$number" >>"$scratch/early"
            echo "$commit" >>"$scratch/commits"
        fi
        echo "$number" >>"$scratch/$1.read"
        at "$1" "done" -m "r$number" >/dev/null || true
    done 2>>"$scratch/commands.log"
}

break_something() {
    local parts=(near far near far server server remote data daemon daemon) machines=(near far)
    local part=${parts[RANDOM % 10]} machine=${machines[RANDOM % 2]}
    case $part in
    daemon) kill -9 "$(cat "$disk/$machine/.swarmforge/daemon/handoffd.pid")" ;;
    data) stop server && rm -rf "$disk/jetstream" ;;
    *) stop "$part" ;;
    esac
    sleep "0.$((RANDOM % 6))"
    case $part in
    daemon) ;; # The holder starts the next one.
    data) start server ;;
    *) start "$part" ;;
    esac
    echo "$part" >>"$scratch/kills"
    sleep "$((RANDOM % 2)).$((RANDOM % 10))"
}

# request SUBJECT: to JetStream, about the stream.
request() {
    on hub python3 "$repository/tests/support/nats.py" $hub "\$JS.API.STREAM.$1.handoff-fs-cave"
}

has_stream() {
    request INFO </dev/null | grep -q '"config"'
}

cut_off() {
    within 60 has_stream
    if [ "$partition" -le 120 ]; then
        request INFO </dev/null |
            python3 -c 'import json, sys; json.dump(json.load(sys.stdin)["config"] | {"duplicate_window": 10**9}, sys.stdout)' |
            request UPDATE | grep -q '"duplicate_window":1000000000,' || fail "the window was not shortened"
    fi
    on hub ip link set far down
    sleep "$partition"
    at far status | grep -q '^! the relay cannot reach' || fail "status does not tell of the partition"
    on hub ip link set far up
}

is_settled() {
    local machine
    for machine in near far; do
        at $machine status --check || return
        [ -z "$(find "$disk/$machine/.git/handoff-fs/mailboxes" -path '*/inbox/[ni]*' -name '*.handoff')" ] || return
    done
    for machine in near far origin; do
        [ -z "$(git -C "$disk/$machine" for-each-ref refs/handoffs)" ] || return
    done
    request INFO </dev/null | grep -q '"messages":0,'
}

# values DIR HEADERS: prints the number in that header of each handoff, in order.
values() {
    find "$1" -name '*.handoff' -exec sed -sn "/^$/,\$d; s/^\($2\): [nr]//p" {} + | sort -n
}

check() {
    local sender=$1 reader=${other[$1]} held heard
    held=$(values "$disk/$reader/.swarmforge/handoffs/inbox" 'message\|task')
    heard=$(values "$disk/$sender/.git/handoff-fs/mailboxes/${role[$reader]}/.swarmforge/handoffs/inbox/completed" done.result)
    [ "$(wc -l <"$scratch/$sender.sent")" -ge $((each * 9 / 10)) ] || fail "most sends of $sender were not acknowledged"
    [ -z "$(uniq -d <<<"$held")" ] || fail "$reader holds these twice: $(uniq -d <<<"$held")"
    [ -z "$(comm -23 <(sort "$scratch/$sender.sent") <(sort <<<"$held"))" ] || fail "mail from $sender was lost"
    # A reader whose `done` was cut short is given the same task again.
    [ "$(uniq "$scratch/$reader.read")" = "$held" ] || fail "$reader did not read its mail in order"
    [ "$heard" = "$held" ] || fail "$sender has not heard the result of each handoff"
    at "$sender" doctor >&2 || fail "doctor finds fault with $sender"
}

end_machines() {
    # bash would announce each job that is killed here.
    exec 2>/dev/null
    touch "$scratch/over"
    for machine in near far; do at $machine unmount || true; done
    # These are all ours, since nothing else is in the namespaces.
    for machine in near far hub; do ip netns pids $machine | xargs --no-run-if-empty kill -9 || true; done
    clean_up
}

make_machines
trap end_machines EXIT
for part in server remote near far; do start $part; done
read_all near &
read_all far &
send_all near &
senders=($!)
send_all far &
senders+=($!)
is_cut=
while kill -0 "${senders[0]}" 2>/dev/null || kill -0 "${senders[1]}" 2>/dev/null; do
    break_something
    if [ -z "$is_cut" ] && [ "$(wc -l <"$scratch/near.sent")" -ge $((each / 2)) ]; then is_cut=yes && cut_off; fi
done
within $((120 + each / 5)) is_settled
if [ -z "$is_cut" ] || [ ! -s "$scratch/commits" ]; then fail "there was no partition, or no commit"; fi
[ ! -e "$scratch/early" ] || fail "these appeared before their commits: $(cat "$scratch/early")"
check near
check far
echo "$(cat "$scratch"/{near,far}.sent | wc -l) acknowledged handoffs arrived once and in order, through a partition of $partition s and:"
sort "$scratch/kills" | uniq -c
