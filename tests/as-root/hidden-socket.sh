#!/bin/bash
# The person has no mount. From a network namespace, which hides the daemon's socket, they still send and follow mail.
# shellcheck source=tests/as-root/common.sh
. "$(dirname "$0")/common.sh"

make_disk ext4 32M
make_project
mkdir "$project/swarmforge"
echo 'tasks.max_hops = 5' >"$project/swarmforge/handoff-fs.toml"
cd "$project"
handoff-fs mount >/dev/null

as_human() {
    timeout 30 unshare --net handoff-fs --as human "$@"
}

as_human send --to QA --task cave -m dig >/dev/null
as_human sent | grep -q 'QA waiting' || fail "the mail is not seen waiting"
as_human sent cave --wait >"$scratch/waited" &
handoff-fs --as QA next >/dev/null
handoff-fs --as QA "done" -m dug >/dev/null
wait $! || fail "the wait has failed"
grep -q 'QA done: dug' "$scratch/waited" || fail "the wait ended with: $(cat "$scratch/waited")"

# `run` cannot watch beneath a mount from there, and has to find the mail by itself.
unshare --net handoff-fs run QA -- true >/dev/null &
for task in first second; do
    as_human send --to QA -m $task --wait >/dev/null || fail "run has not served the $task task"
done
kill $!
wait $! || fail "run has not stopped cleanly"
echo "hidden socket: the person sent, followed and awaited mail, and run served it"
