#!/bin/bash
# Fills a small ext4 image under a mounted swarm: writers get ENOSPC, nothing is lost, and service resumes.
# shellcheck source=tests/as-root/common.sh
. "$(dirname "$0")/common.sh"

make_disk ext4 32M
make_project
handoff-fs -C "$project" mount >/dev/null
cd "$(mailbox coder)"
note QA before | cat >outbox/draft

fill_disk() {
    for block in 1M 1K; do
        dd if=/dev/zero of="$disk/filler-$block" bs=$block conv=fsync 2>/dev/null || sync --file-system "$disk"
    done
}

fill_disk
{ note QA refused | cat >outbox/draft; } 2>"$scratch/error" && fail "a send succeeded on a full disk"
grep -q 'No space left' "$scratch/error" || fail "the writer was told: $(cat "$scratch/error")"
grep -q '^UNSENT: .*No space left' inbox/next || fail "next does not report the send"
cat "$(mailbox QA)/inbox/next" 2>"$scratch/error" && fail "a claim succeeded on a full disk"
grep -q 'No space left' "$scratch/error" || fail "the reader was told: $(cat "$scratch/error")"
cp "$project/.git/info/exclude" "$scratch/exclude"
handoff-fs -C "$project" connect claude >/dev/null 2>&1 && fail "connect succeeded on a full disk"
cmp "$scratch/exclude" "$project/.git/info/exclude" || fail "a full disk has changed info/exclude"

rm "$disk"/filler-*
note QA after | cat >outbox/draft
[ "$(sed -n 's/^message: //p' "$(mailbox QA)"/inbox/new/* | xargs)" = "before after" ] || fail "the wrong mail arrived"
grep -qx before "$(mailbox QA)/inbox/next" || fail "the first handoff cannot be claimed"
handoff-fs -C "$project" unmount && handoff-fs -C "$project" mount >/dev/null
cd "$(mailbox coder)"
grep -q '^UNSENT: .*No space left' inbox/next || fail "the failure has vanished"
rm failed/*
handoff-fs -C "$project" doctor

# The disk fills in the middle of an attempt, which is the only one allowed. `run` waits, and then goes on from it.
cd "$project"
mkdir swarmforge
echo 'tasks.max_attempts = 1' >swarmforge/handoff-fs.toml
handoff-fs send --to cleaner --task cave -m dig >/dev/null
export -f fill_disk
export disk
timeout 60 handoff-fs run cleaner --until-idle -- \
    bash -c '[ -e half ] || { echo dug >half; fill_disk; exit 1; }; git add half; git commit -qm half' >"$scratch/said" 2>&1 &
timeout 30 sh -c "until grep -qs 'trying again' '$scratch/said'; do sleep 0.05; done" || fail "run said: $(cat "$scratch/said")"
sleep 2
rm "$disk"/filler-*
wait $! || fail "run has not gone on: $(cat "$scratch/said")"
handoff-fs trace cave | tail -1 | sh >/dev/null
grep -qx dug half || fail "the first attempt's file is not in the result"

# Confinement names each file beside the project. Deleting one has to free its space even so.
printf '[run]\nconfine = true\nwritable = ["%s"]\n' "$disk/spill" >swarmforge/handoff-fs.toml
mkdir "$disk/spill"
fallocate --length 8M "$disk/download"
handoff-fs send --to cleaner --task lamp -m light >/dev/null
# shellcheck disable=SC2016
timeout 60 handoff-fs run cleaner --until-idle -- \
    bash -c '[ -e lit ] || { touch lit; disk=$disk/spill fill_disk; exit 1; }' >"$scratch/said" 2>&1 &
timeout 30 sh -c "until grep -qs 'trying again' '$scratch/said'; do sleep 0.05; done" || fail "run said: $(cat "$scratch/said")"
rm "$disk/download"
wait $! || fail "a confining run has not gone on: $(cat "$scratch/said")"
echo "full disk: refused with ENOSPC, lost nothing, resumed"
