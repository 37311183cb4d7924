#!/bin/sh
# Installed by handoff-fs. `handoff-fs uninstall` removes it.
# Merges the commit of a git_handoff, unless this branch has it already. Exits 1 on a conflict.
set -eu

if [ $# -ne 2 ]; then
    echo "usage: merge_and_process.sh ROLE COMMIT" >&2
    exit 1
fi
role=$1
case $2 in
'' | *[!0-9a-fA-F]*)
    echo "merge_and_process.sh: the commit must be hex digits" >&2
    exit 1
    ;;
esac

# By id alone: git would prefer a branch that is named like the digits.
commit=$(git rev-parse --disambiguate="$2" | git cat-file --batch-check='%(objecttype) %(objectname)' | sed -n 's/^commit //p')
if [ "$(echo "$commit" | wc -w)" -ne 1 ]; then
    echo "merge_and_process.sh: $2 does not name one commit in this repository" >&2
    exit 1
fi

if git merge-base --is-ancestor "$commit" HEAD; then
    echo "Commit $2 from $role is already merged."
elif ! git merge --no-edit -m "Merge $2 from $role" "$commit"; then
    echo "merge_and_process.sh: the merge stopped; resolve what git reports above, then commit" >&2
    exit 1
fi
