#!/bin/bash
# Does one task of a night, as the starting prompts ask of each role. It knows only its input and its worktree.
# plan.py says what the kinds of part mean. Any command that fails ends the attempt.
set -euo pipefail
input=$(cat)

was_sent() {
    [[ $input == *": task \"$1\""* ]]
}

# hand_to ROLE [FLAG...]
hand_to() {
    was_sent "$task" || handoff-fs send --to "$1" --task "$task" --commit HEAD "${@:2}"
    handoff-fs 'done'
}

commit() {
    git add -A
    git commit -q -m "$1" || git diff --cached --quiet
}

# Merges what `run` could not. Only NEWS can conflict, and both sides' lines are kept.
merge_the_rest() {
    local rest=${input%%$'\n'TASK: *}
    local pattern='git merge --no-edit ([0-9a-f]+)(.*)'
    while [[ $rest =~ $pattern ]]; do
        rest=${BASH_REMATCH[2]}
        git merge -q --no-edit "${BASH_REMATCH[1]}" && continue
        git rev-parse -q --verify MERGE_HEAD
        sed -i '/^[<=>]\{7\}/d' NEWS
        git commit -q -a --no-edit
    done
}

# write_unit EXAMPLE [LINE]
write_unit() {
    mkdir -p "${path%/*}"
    printf '%s\n' "define: $definition" "example: $1" "${@:2}" >"$path"
}

plan() {
    if [[ $input == *$'\n'RESUMED:* ]]; then
        handoff-fs 'done' -m "$(grep -c '^AWAITED: .* ended badly' <<<"$input") parts have failed"
        return
    fi
    local name needs after
    local -A sent
    while read -r name; do sent[$name]=yes; done < <(sed -n 's/^- .*: task "\([^"]*\)".*/\1/p' <<<"$input")
    while IFS=$'\t' read -r name _ needs _; do
        after=()
        [ "$needs" = - ] || after=(--after "$needs")
        [ -n "${sent[$name]:-}" ] || handoff-fs send --to coder --task "$name" -m "Add the unit $name" "${after[@]}" >/dev/null
    done <WANTED.tsv
    handoff-fs defer -m 'Count what has failed'
}

build() {
    case $kind in
    gives-up) write_unit "$length" 'TODO: half done'; commit "Begin $task"; exec handoff-fs fail -m "$task has no known length" ;;
    crashes) write_unit "$length" 'TODO: half done'; echo 'out of memory' >&2; exit 1 ;;
    rejected | always-rejected) write_unit "$length" 'TODO: look it up' ;;
    fails-check | never-passes) write_unit 0 ;;
    conflicts) write_unit "$length"; grep -q "$task" NEWS || echo "Added $task." >>NEWS ;;
    *) write_unit "$length" ;;
    esac
    commit "Add $task"
    hand_to QA
}

review() {
    [[ $(<"$path") != *TODO* ]] || exec handoff-fs fail -m "$path has a TODO"
    hand_to land
}

mend() {
    [[ $kind != always-rejected && $kind != never-passes ]] || exec handoff-fs fail -m "$task cannot be mended"
    write_unit "$length"
    commit "Mend $task"
    hand_to "$@"
}

if [ "$SWARMFORGE_ROLE" = lead ]; then
    plan
    exit
fi
[[ $input =~ TASK_NAME:\ (u[0-9]+) ]]
task=${BASH_REMATCH[1]}
IFS=$'\t' read -r _ kind _ path definition length <<<"$(grep -m1 "^$task" WANTED.tsv)"
# A killed attempt may have left half a merge, which `run` puts back in place.
if [[ $input == *'This is attempt '* ]]; then
    git reset -q --hard
    git clean -qfd
fi
merge_the_rest
case "$SWARMFORGE_ROLE $input" in
QA*$'\n''FROM: land'*) mend land --priority 10 ;;
QA*) review ;;
*$'\n''FROM: QA'*) mend QA ;;
*) build ;;
esac
