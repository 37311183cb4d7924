#!/bin/bash
# usage: power-cut.sh [CUTS [ext4|xfs|btrfs]]
#
# Cuts the power under running traffic, and checks the four promises after each cut. The cut is the
# kernel's shutdown ioctl without a log flush: from that instant, nothing more reaches the image.
# shellcheck source=tests/as-root/common.sh
. "$(dirname "$0")/common.sh"
cuts=${1:-200}
filesystem=${2:-ext4}

"$repository/mount-scripts/packages.sh" xfsprogs:xfs_io
make_disk "$filesystem" 4G
make_project
sync --file-system "$disk"
touch "$scratch"/{sent,claimed,completed}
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

# messages ROLE: one line for each copy that the role holds.
messages() {
    { grep -rh --include '*.handoff' '^message: ' "$(mailbox "$1")/inbox" || true; } | cut -d' ' -f2 | sort
}

# expect_none PROBLEM: fails if there is any input.
expect_none() {
    if head | grep .; then fail "cut $cut: $1"; fi
}

check_whole() {
    { grep -rLx --include '*.handoff' 'the end' "$project" || true; } | expect_none "a handoff is partial"
}

check_promises() {
    local inbox
    inbox=$(mailbox QA)/inbox
    messages QA >"$scratch/held"
    uniq -d "$scratch/held" | expect_none "a handoff is doubled"
    messages cleaner | comm -3 - "$scratch/held" | expect_none "a handoff reached only one recipient"
    sort "$scratch/sent" | comm -23 - "$scratch/held" | expect_none "an acknowledged send is lost"
    find "$inbox/new" -type f -printf '%f\n' | sort | comm -12 - <(sort -u "$scratch/claimed") | expect_none "a claim is undone"
    find "$inbox/completed" -type f -printf '%f\n' | sort | comm -13 - <(sort "$scratch/completed") | expect_none "a completion is undone"
}

for ((cut = 1; cut <= cuts; cut++)); do
    handoff-fs -C "$project" mount >/dev/null
    daemon=$(cat "$project/.swarmforge/daemon/handoffd.pid")
    before=$(wc -l <"$scratch/sent")
    { sender coder $cut & sender cleaner $cut & worker w1 & worker w2 & } 2>/dev/null
    while [ "$(wc -l <"$scratch/sent")" -eq "$before" ]; do sleep 0.005; done
    sleep "0.0$((RANDOM % 90 + 10))"

    xfs_io -x -c shutdown "$disk"
    kill -9 "$daemon"
    wait
    until umount "$disk" 2>/dev/null; do sleep 0.01; done
    mount -o loop "$scratch/image" "$disk"

    check_whole
    handoff-fs -C "$project" mount --no-fuse >/dev/null
    handoff-fs -C "$project" unmount
    check_whole
    check_promises
done
[ -s "$scratch/completed" ] || fail "nothing was completed"
echo "$filesystem: $cuts power cuts, $(wc -l <"$scratch/sent") acknowledged sends, $(wc -l <"$scratch/completed") completions: none lost, doubled or undone"
