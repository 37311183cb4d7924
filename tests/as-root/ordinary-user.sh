#!/bin/bash
# Mounts, sends and unmounts as `nobody`, with a /dev/fuse that exists only in this check's namespace.
# shellcheck source=tests/as-root/common.sh
. "$(dirname "$0")/common.sh"

as_nobody() {
    setpriv --reuid nobody --regid nogroup --clear-groups env HOME="$disk" bash -euc "$1"
}

# refused_with WORDS SCRIPT
refused_with() {
    as_nobody "$2" 2>"$scratch/error" && fail "this succeeded: $2"
    grep -qF "$1" "$scratch/error" || fail "the refusal lacks '$1': $(cat "$scratch/error")"
}

mount -t tmpfs -o mode=777 none "$disk"
mknod -m 600 "$disk/fuse" c 10 229
mount --bind "$disk/fuse" /dev/fuse
cd "$disk"
unset SUDO_UID
export project
export -f make_project mailbox note
as_nobody make_project
cd "$project"

refused_with 'cannot open /dev/fuse' 'handoff-fs mount'
chmod 666 "$disk/fuse"
refused_with 'fuse3' "PATH=$scratch/bin handoff-fs mount"
[ ! -e .swarmforge/daemon ] || fail "a refused mount changed something"

# shellcheck disable=SC2016 # For the other shell.
as_nobody '
    handoff-fs mount
    note QA hello | cat > .swarmforge/handoffs/outbox/draft
    grep -qx hello "$(mailbox QA)/inbox/next"
    handoff-fs status'
# Permissions bind this user: `run` has to clean up after a task that leaves read-only and unreadable files.
# shellcheck disable=SC2016 # For the other shell.
as_nobody '
    mkdir kept && echo a >kept/file && git add kept && git commit -qm kept
    for task in locked next; do handoff-fs send --to cleaner --task $task --commit HEAD --priority ${#task} >/dev/null; done
    timeout 60 handoff-fs run cleaner --until-idle -- sh -ec "test -z \"\$(git status -s)\"
        echo b >>kept/file; mkdir new; touch new/file secret; chmod 555 kept new; chmod 0 secret"'
ls .swarmforge/handoffs/ >/dev/null 2>&1 && fail "another user got into the mount"

# The next daemon takes over the mounts, on a kernel that can send requests again and on one that cannot.
cc -shared -fPIC -o "$scratch/bin/no-resend.so" "$repository/tests/support/no-resend.c"
for library in "" "$scratch/bin/no-resend.so"; do
    as_nobody "handoff-fs unmount; LD_PRELOAD=$library handoff-fs mount
        cd .swarmforge/handoffs/outbox; kill -9 \$(cat $project/.swarmforge/daemon/handoffd.pid)
        handoff-fs status >/dev/null; note cleaner again | cat >draft"
done
[ "$(as_nobody "ls $(mailbox cleaner)/inbox/new | wc -l")" = 2 ] || fail "mail was lost after kill -9"
as_nobody 'handoff-fs mount && cd .swarmforge/handoffs && handoff-fs unmount'
grep -q " $project/" /proc/self/mountinfo && fail "unmount left mounts"
grep -qx hello "$(mailbox QA)"/inbox/in_process/* || fail "the mail is not there as a plain file"

handoff-fs mount 2>"$scratch/error" && fail "root served another user's project"
grep -qF safe.directory "$scratch/error" || fail "the refusal lacks its cure: $(cat "$scratch/error")"
SUDO_UID=$(id -u nobody) handoff-fs status >/dev/null || fail "the project of the user who ran sudo was refused"
chown daemon .swarmforge/roles.tsv
refused_with 'belongs to another user' 'handoff-fs status'
as_nobody "export GIT_CONFIG_GLOBAL=$disk/gitconfig; git config --global safe.directory $project; handoff-fs status"
echo "ordinary user: mounted, sent, claimed and unmounted"
