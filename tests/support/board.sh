# shellcheck shell=bash
# A project with SwarmForge's task board. `board.py` replays the file operations of its scripts.

board() {
    python3 -B "$REPOSITORY/tests/support/board.py" "$@"
}

# with_board: gives the project stand-ins for the helpers, starts one for the daemon, and mounts beside it.
with_board() {
    local scripts=$PROJECT/swarmforge/scripts
    handoff-fs unmount && mkdir -p "$scripts" && touch "$scripts/pack_board.bb"
    for pair in swarm_handoff:send ready_for_next:next done_with_current:finish; do
        # shellcheck disable=SC2016 # The script expands these when it runs.
        printf '#!/bin/sh\nexec python3 -B %s %s "$SWARMFORGE_ROLE" "$@"\n' "$REPOSITORY/tests/support/board.py" "${pair#*:}" >"$scripts/${pair%:*}.sh"
    done
    chmod +x "$scripts"/* && their_daemon && handoff-fs mount >/dev/null
}

# hand_over FROM TO: passes the audit, and so queues a git_handoff.
hand_over() {
    review "$2" >"$HOME/draft" && board send "$1" "$HOME/draft" >/dev/null && board send "$1" "$HOME/draft" >/dev/null
}
