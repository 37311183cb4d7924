#!/bin/bash
# Does the git work of a night in which all goes well, with no handoff-fs, in a project that has WANTED.tsv.
#
#   bare.sh same|least CHECK...
#
# With `same`, each step of a part does what `run` does with git: it looks for leftovers before and after, works on a
# branch of its own, and keeps its result under a synced ref. With `least`, a step only checks out what it needs.
set -euo pipefail
work=$1
check=("${@:2}")

synced_git() {
    git -c core.fsync=committed,reference -c gc.auto=0 -c maintenance.auto=false "$@"
}

require_clean() {
    [ -z "$(git --no-optional-locks status --porcelain)" ]
}

# begin ROLE COMMIT
begin() {
    cd "$root/.worktrees/$1"
    if [ "$work" = least ]; then
        git checkout -q --detach "$2"
    else
        require_clean
        synced_git checkout -q -B task "$2"
    fi
}

# end REF
end() {
    synced_git update-ref "$1" HEAD
    if [ "$work" = same ]; then
        require_clean
        synced_git update-ref --no-deref HEAD HEAD
        synced_git update-ref -d refs/heads/task
    fi
}

root=$PWD
git config gc.auto 0
git config maintenance.auto false
git branch swarm
for role in coder QA land; do git worktree add -q --detach ".worktrees/$role"; done
while IFS=$'\t' read -r task _ needs path definition length; do
    # Each landing contains the earlier ones, so the last that is needed is enough.
    last=
    for need in ${needs//[,-]/ }; do [[ $need < $last ]] || last=$need; done
    if [ -n "$last" ]; then begin coder "refs/landed/$last"; else begin coder main; fi
    mkdir -p "${path%/*}"
    printf '%s\n' "define: $definition" "example: $length" >"$path"
    git add -A
    git commit -q -m "Add $task"
    end "refs/built/$task"

    begin QA "refs/built/$task"
    [[ $(<"$path") != *TODO* ]]
    end "refs/reviewed/$task"

    begin land swarm
    synced_git merge -q --no-edit "refs/reviewed/$task"
    "${check[@]}"
    synced_git update-ref refs/heads/swarm HEAD
    end "refs/landed/$task"
done <WANTED.tsv
