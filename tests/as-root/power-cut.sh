#!/bin/bash
# usage: power-cut.sh [CUTS [ext4|xfs|btrfs]]
#
# Cuts the power under running traffic, and checks the promises after each cut. The cut is the
# kernel's shutdown ioctl without a log flush.
# shellcheck source=tests/as-root/common.sh
. "$(dirname "$0")/common.sh"
cuts=${1:-200}
filesystem=${2:-ext4}

"$repository/mount-scripts/packages.sh" xfsprogs:xfs_io
make_disk "$filesystem" 4G
make_project
# The pool has one member on its own filesystem, and one on another.
other_disk=$scratch/other
make_disk "$filesystem" 1G "$other_disk"
git -C "$project" worktree add -q "$other_disk/far"
printf 'far\tfar\t%s\tfar\n' "$other_disk/far" >>"$project/.swarmforge/roles.tsv"
mkdir "$project/swarmforge"
echo 'pools.crew = ["far"]' >"$project/swarmforge/handoff-fs.toml"
handoff-fs -C "$project" role add near --pool crew >/dev/null
pool=$project/.git/handoff-fs/mailboxes/crew
sync --file-system "$disk" "$other_disk"
touch "$scratch"/{sent,claimed,completed,pool-sent,pool-completed}
RANDOM=1

# Each works in the mount that it started in, so it ends with that mount, and records what was acknowledged.
sender() {
    cd "$(mailbox "$1")"
    for ((number = 0; ; number++)); do
        cat >outbox/draft <<<"$(note QA,cleaner "$1-$2-$number")" || return 0
        echo "$1-$2-$number" >>"$scratch/sent"
    done
}

worker() {
    cd "$(mailbox QA)"
    while read -r token path <"inbox/wait@$1" && [ "$token" = TASK: ]; do
        echo "${path##*/}" >>"$scratch/claimed"
        mv "inbox/in_process/${path##*/}" inbox/completed/ || return 0
        echo "${path##*/}" >>"$scratch/completed"
    done
}

pool_sender() {
    cd "$(mailbox coder)"
    for ((number = 0; ; number++)); do
        cat >outbox/for-pool <<<"$(note crew "pool-$1-$number")" || return 0
        echo "pool-$1-$number" >>"$scratch/pool-sent"
        sleep 0.02
    done
}

# It gives back every third task.
member() {
    cd "$(mailbox "$1")"
    while read -r token path <inbox/wait && [ "$token" = TASK: ]; do
        if ((RANDOM % 3 == 0)); then
            mv inbox/in_process/* inbox/new/ || return 0
        else
            mv inbox/in_process/* inbox/completed/ || return 0
            echo "${path##*/}" >>"$scratch/pool-completed"
        fi
    done
}

# copies DIR...: the path of each recipient's copy there that has not been moved on.
copies() {
    find "$@" -name '*.handoff' -not -path '*/inbox/moved/*' -print0 | xargs -0 --no-run-if-empty awk '
        function judge() { if (is_received && (is_done || !is_moved || file !~ /archive/)) print file }
        FNR == 1 { judge(); file = FILENAME; is_received = is_moved = is_done = 0 }
        /^recipient: / { is_received = 1 } /^moved.to: / { is_moved = 1 } /^completed_at: / { is_done = 1 }
        END { judge() }'
}

# messages DIR...: one line for each of those copies.
messages() {
    copies "$@" | xargs --no-run-if-empty grep -h '^message: ' | cut -d' ' -f2 | sort
}

# expect_none PROBLEM: fails if there is any input.
expect_none() {
    if head | grep .; then fail "cut $cut: $1"; fi
}

# await_archiving PID: the archiver reads the open lines before it moves anything, which can outlast the time to the cut.
await_archiving() {
    local deadline=$((SECONDS + 60))
    while kill -0 "$1" 2>/dev/null && [ -z "$(find "$(mailbox QA)/archive" -maxdepth 1 -newer "$scratch/started" 2>/dev/null)" ]; do
        ((SECONDS < deadline)) || fail "the archiver does not start under traffic"
        sleep 0.01
    done
}

check_whole() {
    { grep -rLx --include '*.handoff' 'the end' "$project" "$other_disk" || true; } | expect_none "a handoff is partial"
}

check_promises() {
    local inbox
    inbox=$(mailbox QA)/inbox
    messages "$(mailbox QA)" >"$scratch/held"
    uniq -d "$scratch/held" | expect_none "a handoff is doubled"
    messages "$(mailbox cleaner)" | comm -3 - "$scratch/held" | expect_none "a handoff reached only one recipient"
    sort "$scratch/sent" | comm -23 - "$scratch/held" | expect_none "an acknowledged send is lost"
    find "$inbox/new" -type f -printf '%f\n' | sort | comm -12 - <(sort -u "$scratch/claimed") | expect_none "a claim is undone"
    copies "$project" "$other_disk" | { grep -E '/(completed|archive)/' || true; } | sed 's|.*/||; s/\.[0-9]*\.handoff/.handoff/' | sort -u |
        comm -13 - <(sort "$scratch"/{,pool-}completed) | expect_none "a completion is undone"
    messages "$pool" "$(mailbox near)" "$(mailbox far)" >"$scratch/held"
    uniq -d "$scratch/held" | expect_none "a task of the pool is in two places"
    sort "$scratch/pool-sent" | comm -23 - "$scratch/held" | expect_none "a task of the pool is nowhere"
}

for ((cut = 1; cut <= cuts; cut++)); do
    handoff-fs -C "$project" mount >/dev/null
    daemon=$(cat "$project/.swarmforge/daemon/handoffd.pid")
    holder=$(ps -o ppid= -p "$daemon" | xargs)
    before=$(wc -l <"$scratch/sent")
    touch "$scratch/started"
    { sender coder $cut & sender cleaner $cut & worker w1 & worker w2 & } 2>/dev/null
    { pool_sender $cut & member near & member far & } 2>/dev/null
    handoff-fs -C "$project" archive --older-than 1s >/dev/null 2>&1 &
    archiver=$!
    while [ "$(wc -l <"$scratch/sent")" -eq "$before" ]; do sleep 0.005; done
    # Only the early cuts wait, because mail that is sent during one wait makes the next wait longer.
    ((cut % 2 || cut > 30)) || await_archiving "$archiver"
    sleep "0.$((RANDOM % 200 + 100))"

    cut_power "$disk" "$other_disk"
    kill -STOP "$daemon" 2>/dev/null || true
    kill -9 "$holder" "$daemon" "$archiver" 2>/dev/null || true
    wait 2>/dev/null
    restore_power "$disk" "$other_disk"

    check_whole
    handoff-fs -C "$project" mount --no-fuse >/dev/null
    handoff-fs -C "$project" unmount
    check_whole
    check_promises
    # Mail is archived only once all its copies have ended, and cleaner has no worker.
    find "$(mailbox cleaner)/inbox/new" -type f -exec mv -t "$(mailbox cleaner)/inbox/completed" {} +
    sync --file-system "$disk"
done
for record in completed pool-completed; do
    [ -s "$scratch/$record" ] || fail "nothing was $record"
done
[ -d "$(mailbox QA)/archive" ] || fail "nothing was archived"
echo "$filesystem: $cuts power cuts, $(wc -l <"$scratch/sent") acknowledged sends to roles and" \
    "$(wc -l <"$scratch/pool-sent") to the pool: none lost, doubled or undone"
