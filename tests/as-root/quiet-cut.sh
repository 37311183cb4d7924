#!/bin/bash
# usage: quiet-cut.sh [ext4|xfs|btrfs]
#
# Moves one handoff on an idle disk, cuts the power, and checks that the handoff is in its new place alone.
# The disk must be idle, because the syncs for other mail can hide a missing one.
# shellcheck source=tests/as-root/common.sh
. "$(dirname "$0")/common.sh"
filesystem=${1:-btrfs}

"$repository/mount-scripts/packages.sh" xfsprogs:xfs_io
make_disk "$filesystem" 300M
make_project
moves=0

as() {
    handoff-fs -C "$project" --as "$@" >/dev/null
}

# expect_in FOLDER COMMAND...: after the command and a cut, QA's one copy must be there.
expect_in() {
    local places
    sync --file-system "$disk"
    "${@:2}"
    cut_power "$disk"
    restore_power "$disk"
    places=$(find "$(mailbox QA)" -name "*${id%_from_*}*.handoff" -printf '%P\n')
    [[ $places == "$1"/* && $places != *$'\n'* ]] || fail "after '${*:2}' it should be in $1 alone: $places"
    places=$(find "$project" -type f -links +1)
    [ -z "$places" ] || fail "after '${*:2}' a file has two names: $places"
    moves=$((moves + 1))
}

as coder send --to QA -m "the only mail"
id=$(sed -n 's/^id: //p' "$(mailbox QA)"/inbox/new/*)
expect_in failed as human cancel "$id"
expect_in inbox/new as human retry "$id"
expect_in inbox/in_process as QA next
expect_in failed as QA fail -m "it cannot be done"
expect_in inbox/new as human retry "$id"
expect_in inbox/in_process as QA next
expect_in inbox/completed as QA "done"
sleep 1.1
expect_in archive as human archive --older-than 1s

as coder send --to QA -m "for another role"
id=$(sed -n 's/^id: //p' "$(mailbox QA)"/inbox/new/*)
expect_in inbox/moved as human move "$id" --to cleaner
echo "$filesystem: $moves moves, each whole after a power cut"
